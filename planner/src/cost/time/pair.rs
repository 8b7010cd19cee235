//! Orders and plays the turns of a forward and a backward pass that run together.

use std::collections::BTreeMap;

use shardwright_plan::rounds::{RoundStep, Rounds, collectives};
use shardwright_plan::{
    Call, Lane, Op, Pair, Phase, Program, Routine, Stage, Stream, forks, spared_by_calls,
};

use super::{OVERLAP_SLOWDOWN, Prices, Spent};
use crate::cost::traffic::as_sent;

/// How many turns one pass may be ahead of an even pace.
const MOST_LEAD: usize = 48;

/// Seconds of computing, and of the collective that it then starts. One that starts none runs beside its pass's last.
type Turn<T = f64> = (T, Option<f64>);

#[derive(Default, PartialEq)]
struct Pass {
    turns: Vec<Turn>,
    /// With all of the GPU.
    compute: f64,
    /// Of the communication stream: all its seconds, and those before the first turn and after the last.
    exchanges: [f64; 2],
}

/// When the compute stream and the collectives' stream are next free, and when each pass can go on.
#[derive(Clone, Copy, Default)]
struct Clock {
    computing: f64,
    sending: f64,
    ready: [f64; 2],
}

/// One instruction, where `f64::max` takes several to look for NaN.
fn later(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

impl Clock {
    fn after(mut self, side: usize, (compute, collective): Turn) -> Self {
        let Some(collective) = collective else {
            return Clock { computing: self.computing + compute, ..self };
        };
        self.computing = later(self.computing, self.ready[side]) + compute;
        self.sending = later(self.sending, self.computing) + collective;
        self.ready[side] = self.sending;
        self
    }

    /// Of two that have done the same turns, the lower has mostly waited less.
    fn lateness(&self) -> f64 {
        let [forward, backward] = self.ready;
        self.computing
            + self.sending
            + later(if forward < backward { forward } else { backward }, self.computing)
    }
}

impl Prices<'_> {
    /// For each stage, each chunk's forward pass with each chunk's backward pass, if the schedule pairs them.
    pub fn pairs(&self, routines: &[Routine], stages: &[Stage]) -> Vec<Vec<(Pair, Spent)>> {
        if !self.paired {
            return vec![Vec::new(); stages.len()];
        }
        let turns = Vec::from_iter(routines.iter().map(|routine| self.turns(routine)));
        // Most chunks are alike, so each pair of passes that differ is ordered once.
        let (mut passes, mut ordered) = (Vec::new(), BTreeMap::new());
        let of_stage = |stage: &Stage| {
            let chunks = 0..stage.ports.len() as u32;
            let numbers = [Program::Forward, Program::Backward].map(|program| {
                let number = |chunk| {
                    let pass = self.pass(stage.calls(program, chunk), &turns);
                    passes.iter().position(|known| *known == pass).unwrap_or_else(|| {
                        passes.push(pass);
                        passes.len() - 1
                    })
                };
                Vec::from_iter(chunks.clone().map(number))
            });
            let pair = |chunks: [u32; 2]| {
                let both = [0, 1].map(|side| numbers[side][chunks[side] as usize]);
                let (spent, turns) =
                    ordered.entry(both).or_insert_with(|| self.pair(both.map(|at| &passes[at]))).clone();
                (Pair { chunks, turns }, spent)
            };
            chunks
                .clone()
                .flat_map(|first| chunks.clone().map(move |second| [first, second]))
                .map(pair)
                .collect()
        };
        stages.iter().map(of_stage).collect()
    }

    /// For each turn that ends in a routine, and for what follows the last: its kernels, the collectives among them, and its own.
    fn turns(&self, Routine { ops, phase, .. }: &Routine) -> Vec<Turn<Spent>> {
        let (mut turns, mut work) = (Vec::new(), Spent::default());
        let lane = if *phase == Phase::Exchange { Lane::Communication } else { Lane::Side };
        let windows = Vec::from_iter(forks(ops));
        for (at, op) in ops.iter().enumerate() {
            match (op, op.rounds().filter(|rounds| collectives(&rounds.first).next().is_some())) {
                (Op::Collective(op), _) => {
                    turns.push((std::mem::take(&mut work), Some(self.collective_on(op, lane))))
                }
                (whole, Some(Rounds { first: steps, .. })) => {
                    // Nearly all of the experts' time is in the GEMMs, which lie between two collectives.
                    let mut kernels = self.kernels(op);
                    let gaps = steps.split(|step| matches!(step, RoundStep::Collective(_)));
                    let longest = gaps.enumerate().max_by_key(|(_, gap)| gap.len()).map_or(0, |(at, _)| at);
                    for (at, op) in collectives(&steps).enumerate() {
                        work.compute += if at == longest { std::mem::take(&mut kernels) } else { 0.0 };
                        turns.push((
                            std::mem::take(&mut work),
                            Some(self.collective_on(&as_sent(whole, op), lane)),
                        ));
                    }
                    work.compute += kernels;
                }
                (op, None) => work = work + self.op(op),
            }
            turns.extend(
                windows.iter().any(|ops| ops.end == at + 1).then(|| (std::mem::take(&mut work), None)),
            );
        }
        turns.push((work, None));
        turns
    }

    /// `routines` has the `turns` of each routine.
    fn pass(&self, calls: &[Call], routines: &[Vec<Turn<Spent>>]) -> Pass {
        let (mut pass, mut open) = (Pass::default(), 0.0);
        let computes = |call: &Call| call.stream == Stream::Compute;
        let (first, last) = (calls.iter().position(computes), calls.iter().rposition(computes));
        // The calls that clear gradients come first, and wait for no weights.
        let awaited =
            calls.iter().filter(|call| computes(call)).find_map(|call| call.after.map(|at| at as usize));
        for (index, (call, spared)) in calls.iter().zip(spared_by_calls(&self.mesh, calls)).enumerate() {
            let turns = &routines[call.routine.0 as usize];
            if !computes(call) {
                let seconds: f64 =
                    turns.iter().map(|(work, collective)| work.total() + collective.unwrap_or(0.0)).sum();
                let is_awaited = Some(index) <= awaited && awaited < first;
                pass.exchanges[0] += seconds;
                pass.exchanges[1] += seconds * f64::from(is_awaited || Some(index) > last);
                continue;
            }
            for (at, (work, collective)) in turns.iter().enumerate() {
                open += work.total() + work.compute * self.narrowing(spared + Lane::Side.spared(true));
                pass.compute += work.compute;
                pass.turns.extend((at + 1 < turns.len()).then(|| (std::mem::take(&mut open), *collective)));
            }
        }
        pass.turns.push((open, Some(0.0)));
        pass
    }

    /// The time of both, and their `Pair::turns`. Of the ways to each count of turns of the two, only the best is followed.
    fn pair(&self, passes: [&Pass; 2]) -> (Spent, String) {
        let [forward, backward] = passes.map(|pass| &pass.turns[..]);
        let paced = |done: usize| done * backward.len() / forward.len();
        let span = |done: usize| {
            paced(done.saturating_sub(1)).saturating_sub(MOST_LEAD)
                ..=backward.len().min(paced(done) + MOST_LEAD)
        };
        // For each count of forward turns, and then of backward turns: whether the last turn was the backward pass's.
        let (mut rows, mut above, mut clocks) = (Vec::<Vec<bool>>::new(), Vec::<Clock>::new(), Vec::new());
        for done in 0..=forward.len() {
            let (start, mut row) =
                (*span(done.saturating_sub(1)).start(), Vec::with_capacity(span(done).count()));
            for other in span(done) {
                let down = above.get(other - start).map(|clock| clock.after(0, forward[done - 1]));
                let across = clocks.last().map(|clock: &Clock| clock.after(1, backward[other - 1]));
                let across = across.filter(|own| down.is_none_or(|down| own.lateness() < down.lateness()));
                row.push(across.is_some());
                clocks.push(across.or(down).unwrap_or_default());
            }
            rows.push(row);
            std::mem::swap(&mut above, &mut clocks);
            clocks.clear();
        }
        let (mut done, mut turns) = ([forward.len(), backward.len()], Vec::new());
        let seconds = above.last().map_or(0.0, |clock| clock.sending);
        while done != [0, 0] {
            let side = usize::from(rows[done[0]][done[1] - span(done[0]).start()]);
            turns.push(['f', 'b'][side]);
            done[side] -= 1;
        }

        let sum = |of: fn(&Pass) -> f64| of(passes[0]) + of(passes[1]);
        let all = || forward.iter().chain(backward);
        let (working, sending): (f64, f64) =
            (all().map(|turn| turn.0).sum(), all().flat_map(|turn| turn.1).sum());
        let compute = sum(|pass| pass.compute);
        let slowed = (OVERLAP_SLOWDOWN * (working + sending - seconds) - (working - compute)).max(0.0);
        let seconds = (seconds + slowed + sum(|pass| pass.exchanges[1])).max(sum(|pass| pass.exchanges[0]));
        (Spent { compute, communication: seconds - compute }, turns.into_iter().rev().collect())
    }
}

#[cfg(test)]
mod tests {
    use shardwright_plan::{Batch, Mesh};

    use super::*;

    fn pair(forward: &[Turn], backward: &[Turn]) -> (f64, String) {
        let prices = Prices {
            gpu: &crate::target::gpu::find("h100-80gb").unwrap(),
            mesh: Mesh::SINGLE,
            batch: Batch { seq: 1, micro_batch: 1, global_batch: 1, vocab: 1 },
            deterministic: false,
            library_kernels: false,
            paired: true,
        };
        let passes = [forward, backward].map(|turns| Pass { turns: turns.into(), ..Pass::default() });
        let (spent, turns) = prices.pair(passes.each_ref());
        (spent.total(), turns)
    }

    #[test]
    fn each_pass_computes_while_the_other_sends() {
        let turn = |compute, collective| (compute, Some(collective));
        let even = [turn(2.0, 1.0), turn(2.0, 1.0), turn(2.0, 0.0)];
        assert!(matches!(pair(&even, &even), (12.0, turns) if ["fbfbfb", "bfbfbf"].contains(&&*turns)));
        // The link binds: all but the first and the last kernels hide under it.
        let slow = [turn(1.0, 5.0), turn(1.0, 5.0), turn(1.0, 0.0)];
        assert_eq!(pair(&slow, &slow).0, 22.0);
        // A pass's own kernels hide its fork.
        assert_eq!(pair(&[turn(0.0, 0.0)], &[turn(1.0, 3.0), (3.0, None), turn(1.0, 0.0)]).0, 5.0);
        assert_eq!(pair(&[turn(1.0, 0.0)], &[turn(1.0, 1.0); 500]).1.len(), 501);
        assert_eq!(pair(&[turn(1.0, 1.0); 700], &[turn(1.0, 1.0); 300]).1.matches('b').count(), 300);
    }
}
