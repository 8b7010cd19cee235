//! Orders and plays the turns of a forward and a backward pass that run together.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::quality::FixedState;
use shardwright_plan::op::{Collective, Experts, Fp8Step};
use shardwright_plan::rounds::RoundStep;
use shardwright_plan::{
    Call, Lane, Op, Pair, Phase, Program, PutOff, Routine, Schedule, Stage, Stream, forks, hoists, pauses,
    rides, spared_by_calls,
};

use super::{OVERLAP_SLOWDOWN, Prices, Spent};
use crate::base::memo::Memo;
use crate::cost::traffic::{self, as_sent};

/// How many turns one pass may be ahead of an even pace.
const MOST_LEAD: usize = 20;
/// Seconds from the compute stream to a lane and back, as an H100 takes.
const HANDOVER: f64 = 16e-6;

/// Seconds of computing, and then of any collective.
#[derive(Clone, Copy, Default, PartialEq)]
struct Turn<T = f64> {
    work: T,
    /// It does not wait for its pass's last collective.
    is_beside: bool,
    sending: f64,
    on_ferry: bool,
}

impl<T> Turn<T> {
    fn of(work: T, is_beside: bool) -> Self {
        Turn { work, is_beside, sending: 0.0, on_ferry: false }
    }
}

impl Hash for Turn {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.work.to_bits(), self.is_beside, self.sending.to_bits(), self.on_ferry).hash(state);
    }
}

/// The seconds that the turns of two passes take, by their digests. Many layouts have the same passes.
#[derive(Default)]
pub struct Orders(Memo<[[u64; 2]; 2], f64>);

#[derive(Default, PartialEq)]
struct Pass {
    /// Of its turns.
    digest: [u64; 2],
    turns: Vec<Turn>,
    /// With all of the GPU.
    alone: Spent,
    /// What its collectives cost the kernels, if all run beside some.
    slowing: f64,
    /// Of the communication stream: all its seconds, and those before the first turn and after the last.
    exchanges: [f64; 2],
}

/// When the compute stream and the two lanes are next free, when the last collective started, and when each pass can go on.
#[derive(Clone, Copy, Default)]
struct Clock {
    computing: f64,
    lanes: [f64; 2],
    started: f64,
    ready: [f64; 2],
}

/// The share of their time that kernels lose while a collective of a pair holds its lane's multiprocessors.
pub fn slowdown(lane: Lane) -> f64 {
    OVERLAP_SLOWDOWN * f64::from(lane.spared(true)) / f64::from(Lane::Side.spared(true))
}

/// One instruction, where `f64::max` takes several to look for NaN.
fn later(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

impl Clock {
    fn after(mut self, side: usize, turn: &Turn) -> Self {
        self.computing =
            later(self.computing, if turn.is_beside { 0.0 } else { self.ready[side] }) + turn.work;
        if turn.sending > 0.0 {
            let lane = &mut self.lanes[usize::from(turn.on_ferry)];
            self.started = later(later(*lane, self.started), self.computing);
            *lane = self.started + turn.sending;
            self.ready[side] = *lane;
        }
        self
    }

    /// Of two that have done the same turns, the lower has mostly waited less. A wait that is still to come can often be filled.
    fn lateness(&self) -> f64 {
        self.computing + 0.1 * self.ready.iter().map(|&ready| later(ready - self.computing, 0.0)).sum::<f64>()
    }
}

impl Prices<'_> {
    /// From the end of a turn to that of its collective.
    fn in_turn(&self, one: &Collective, lane: Lane) -> f64 {
        self.collective_on(one, lane) + HANDOVER * f64::from(lane != Lane::Communication)
    }

    /// Of all the collectives that one of `ops` starts on a lane of a pair.
    pub fn in_turns(&self, ops: &[Op], at: usize) -> f64 {
        let all = if ops[at].sends() { traffic::collective(&ops[at]) } else { Vec::new() };
        let handovers = HANDOVER * f64::from(rides(ops, at));
        all.iter().map(|(one, _)| self.in_turn(one, Lane::in_pair(ops, at)) - handovers).sum()
    }

    /// For each stage, those that the schedule can form.
    pub fn pairs(&self, routines: &[Routine], stages: &[Stage]) -> Vec<Vec<Pair>> {
        let all = self
            .each_pair(routines, (0, stages), |passes| order(passes.map(|pass| &pass.turns[..])).1)
            .into_iter();
        all.map(|own| own.into_iter().map(|(chunks, turns)| Pair { chunks, turns }).collect()).collect()
    }

    /// The time of each of those, for the stages from `first` on.
    pub fn pair_times(
        &self,
        routines: &[Routine],
        (first, stages): (u32, &[Stage]),
        known: &Orders,
    ) -> Vec<Vec<([u32; 2], Spent)>> {
        self.each_pair(routines, (first, stages), |passes| {
            let seconds = || order(passes.map(|pass| &pass.turns[..])).0;
            together(passes, known.0.get(passes.map(|pass| pass.digest), seconds))
        })
    }

    fn each_pair<T: Clone>(
        &self,
        routines: &[Routine],
        (first, stages): (u32, &[Stage]),
        of: impl Fn([&Pass; 2]) -> T,
    ) -> Vec<Vec<([u32; 2], T)>> {
        if self.paired_lanes == 0 {
            return vec![Vec::new(); stages.len()];
        }
        let turns = Vec::from_iter(routines.iter().map(|routine| self.turns(routine)));
        let put_off = PutOff::of(routines);
        // Most chunks are alike, so each pair of passes that differ is ordered once.
        let (mut passes, mut ordered) = (Vec::new(), BTreeMap::new());
        let of_stage = |(index, stage): (u32, &Stage)| {
            let chunks = 0..stage.ports.len() as u32;
            let numbers = [Program::Forward, Program::Backward].map(|program| {
                let number = |chunk| {
                    let pass = self.pass(stage.calls(program, chunk), &turns, &put_off);
                    passes.iter().position(|known| *known == pass).unwrap_or_else(|| {
                        passes.push(pass);
                        passes.len() - 1
                    })
                };
                Vec::from_iter(chunks.clone().map(number))
            });
            let pair = |chunks: [u32; 2]| {
                let both = [0, 1].map(|side| numbers[side][chunks[side] as usize]);
                (chunks, ordered.entry(both).or_insert_with(|| of(both.map(|at| &passes[at]))).clone())
            };
            let schedule = Schedule { chunks: chunks.end, zero_bubble: false, paired: true };
            schedule.pairs(index, self.mesh.pp, 0).into_keys().map(pair).collect()
        };
        (first..).zip(stages).map(of_stage).collect()
    }

    /// Each turn that ends in a routine, and what follows the last.
    fn turns(&self, Routine { ops, phase, .. }: &Routine) -> Vec<Turn<Spent>> {
        let (windows, hoists, pauses) =
            (Vec::from_iter(forks(ops)), Vec::from_iter(hoists(ops)), pauses(ops));
        let (mut turns, mut work) = (Vec::new(), Spent::default());
        for (at, op) in ops.iter().enumerate() {
            let lane = if *phase == Phase::Exchange { Lane::Communication } else { Lane::in_pair(ops, at) };
            let rider =
                at.checked_sub(1).filter(|&at| rides(ops, at)).map_or(0.0, |at| self.in_turns(ops, at));
            let sending = |work, one: &Collective| Turn {
                work,
                is_beside: false,
                sending: rider + self.in_turn(one, lane),
                on_ferry: lane == Lane::Ferry,
            };
            match (op, op.sends().then(|| op.rounds()).flatten()) {
                _ if rides(ops, at) => {}
                (Op::Collective(one), _) => turns.push(sending(std::mem::take(&mut work), one)),
                (_, Some(rounds)) => {
                    let weight =
                        |step| if let Op::Experts(op) = op { self.step_weight(op, step) } else { 1.0 };
                    let each = self.computing(op) * rounds.first.iter().map(weight).sum::<f64>().recip();
                    let hoisted = hoists
                        .iter()
                        .find(|window| window.start == at)
                        .map(|window| &ops[at + 1..window.end]);
                    let mut hoisted =
                        hoisted.map(|ops| Turn::of(ops.iter().map(|op| self.op(op)).sum(), true));
                    for step in &rounds.first {
                        work = work + each * weight(step);
                        turns.extend(match *step {
                            RoundStep::Collective(ref one) => {
                                Some(sending(std::mem::take(&mut work), &as_sent(op, one)))
                            }
                            RoundStep::Pause { beside } => Some(Turn::of(std::mem::take(&mut work), beside)),
                            _ => None,
                        });
                        turns.extend(
                            hoisted.take_if(
                                |_| matches!(step, RoundStep::Collective(one) if one.kind.is_routed()),
                            ),
                        );
                    }
                }
                _ if hoists.iter().any(|window| window.contains(&at)) => {}
                (_, None) => work = work + self.op(op),
            }
            let is_beside = windows.iter().any(|ops| ops.end == at + 1);
            turns.extend(
                (is_beside || pauses.contains(&at)).then(|| Turn::of(std::mem::take(&mut work), is_beside)),
            );
        }
        turns.push(Turn::of(work, false));
        turns
    }

    /// A step's rough seconds for each row, by which the experts' time is divided.
    fn step_weight(&self, op: &Experts, step: &RoundStep) -> f64 {
        let (hidden, width) = (op.x.cols as f64, op.down.cols as f64);
        let product = 2.0 * hidden * width / self.gpu.gemm_rate(op.up.dtype.bytes());
        let moving = |cols: f64| cols * op.x.dtype.bytes() as f64 / self.gpu.byte_rate();
        match step {
            RoundStep::Grouped { .. } => product,
            RoundStep::Fp8(Fp8Step::Product { b, .. }) => product * b.len() as f64,
            RoundStep::Scatter { x, .. } | RoundStep::Collect { x, .. } => moving(1.3 * x.cols as f64),
            RoundStep::Fp8(_) => moving(hidden),
            _ => 0.0,
        }
    }

    /// `routines` has the `turns` of each routine.
    fn pass(&self, calls: &[Call], routines: &[Vec<Turn<Spent>>], put_off: &PutOff) -> Pass {
        let (mut pass, mut open, mut owed) = (Pass::default(), 0.0, None);
        let computes = |call: &Call| call.stream == Stream::Compute;
        let (first, last) = (calls.iter().position(computes), calls.iter().rposition(computes));
        // The calls that clear gradients come first, and wait for no weights.
        let awaited =
            calls.iter().filter(|call| computes(call)).find_map(|call| call.after.map(|at| at as usize));
        for (index, (call, spared)) in calls.iter().zip(spared_by_calls(&self.mesh, calls)).enumerate() {
            let turns = &routines[call.routine.0 as usize];
            if !computes(call) {
                let seconds: f64 = turns.iter().map(|turn| turn.work.total() + turn.sending).sum();
                let is_awaited = Some(index) <= awaited && awaited < first;
                pass.exchanges[0] += seconds;
                pass.exchanges[1] += seconds * f64::from(is_awaited || Some(index) > last);
                continue;
            }
            let seconds = |work: Spent| work.total() + self.narrowed(work, spared + self.paired_lanes);
            let all: Spent = turns.iter().map(|turn| turn.work).sum();
            let lane = |turn: &Turn<Spent>| if turn.on_ferry { Lane::Ferry } else { Lane::Side };
            pass.alone = pass.alone + all;
            pass.slowing +=
                all.lent_share() * turns.iter().map(|turn| slowdown(lane(turn)) * turn.sending).sum::<f64>();
            if put_off.includes(calls, index) {
                owed = Some(Turn::of(seconds(all), true));
                continue;
            }
            for (at, &Turn { work, is_beside, sending, on_ferry }) in turns.iter().enumerate() {
                open += seconds(work);
                let ends = at + 1 < turns.len();
                pass.turns.extend(ends.then(|| Turn {
                    work: std::mem::take(&mut open),
                    is_beside,
                    sending,
                    on_ferry,
                }));
                pass.turns.extend(owed.take_if(|_| sending > 0.0 && !on_ferry));
            }
        }
        pass.turns.push(Turn::of(open, false));
        Pass { digest: [0, 1].map(|seed| FixedState::with_seed(seed).hash_one(&pass.turns)), ..pass }
    }
}

/// When the last turn ends, and the `Pair::turns`. Of the ways to each count of turns of the two, only the best is followed.
fn order([forward, backward]: [&[Turn]; 2]) -> (f64, String) {
    let paced = |done: usize| done * backward.len() / forward.len();
    let span = |done: usize| {
        paced(done.saturating_sub(1)).saturating_sub(MOST_LEAD)..=backward.len().min(paced(done) + MOST_LEAD)
    };
    // For each count of forward turns, and then of backward turns: whether the last turn was the backward pass's.
    let (mut rows, mut above, mut clocks) = (Vec::<Vec<bool>>::new(), Vec::<Clock>::new(), Vec::new());
    for done in 0..=forward.len() {
        let (start, mut row) =
            (*span(done.saturating_sub(1)).start(), Vec::with_capacity(span(done).count()));
        for other in span(done) {
            let down = above.get(other - start).map(|clock| clock.after(0, &forward[done - 1]));
            let across = clocks.last().map(|clock: &Clock| clock.after(1, &backward[other - 1]));
            let across = across.filter(|own| down.is_none_or(|down| own.lateness() < down.lateness()));
            row.push(across.is_some());
            clocks.push(across.or(down).unwrap_or_default());
        }
        rows.push(row);
        std::mem::swap(&mut above, &mut clocks);
        clocks.clear();
    }
    let (mut done, mut turns) = ([forward.len(), backward.len()], Vec::new());
    let seconds = above.last().map_or(0.0, |clock| clock.computing);
    while done != [0, 0] {
        let side = usize::from(rows[done[0]][done[1] - span(done[0]).start()]);
        turns.push(['f', 'b'][side]);
        done[side] -= 1;
    }
    (seconds, turns.into_iter().rev().collect())
}

/// The time of two passes whose turns end after `seconds`.
fn together(passes: [&Pass; 2], seconds: f64) -> Spent {
    let sum = |of: fn(&Pass) -> f64| of(passes[0]) + of(passes[1]);
    let all = || passes[0].turns.iter().chain(&passes[1].turns);
    let (working, alone) = (all().map(|turn| turn.work).sum::<f64>(), passes[0].alone + passes[1].alone);
    let sending: f64 = all().map(|turn| turn.sending).sum();
    let hidden = (1.0 - (seconds - working) / sending.max(f64::MIN_POSITIVE)).max(0.0);
    let slowed = hidden * sum(|pass| pass.slowing);
    let seconds = (seconds + slowed + sum(|pass| pass.exchanges[1])).max(sum(|pass| pass.exchanges[0]));
    Spent { communication: seconds - alone.compute, ..alone }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each turn's kernels, and its collective unless it runs beside the last.
    fn pair(forward: &[(f64, Option<f64>)], backward: &[(f64, Option<f64>)]) -> (f64, String) {
        let turn = |&(work, sending): &(f64, Option<f64>)| Turn {
            sending: sending.unwrap_or(0.0),
            ..Turn::of(work, sending.is_none())
        };
        let [forward, backward] = [forward, backward].map(|turns| Vec::from_iter(turns.iter().map(turn)));
        order([&forward, &backward])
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
