//! The turns of a forward and a backward pass that run together, and the time that the two then take.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use shardwright_plan::op::{Collective, Experts, Fp8Step};
use shardwright_plan::rounds::RoundStep;
use shardwright_plan::{
    Call, Lane, Op, Pair, Phase, Program, PutOff, Routine, Schedule, Stage, Stream, forks, hoists, pauses,
    rides, spared_by_calls,
};

use super::order::{Turn, order, seconds};
use super::{OVERLAP_SLOWDOWN, Prices, Spent};
use crate::base::memo::Memo;
use crate::cost::traffic::{self, as_sent};

/// Seconds from the compute stream to a lane and back, as an H100 takes.
const HANDOVER: f64 = 16e-6;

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

/// The share of their time that kernels lose while a collective of a pair holds its lane's multiprocessors.
pub fn slowdown(lane: Lane) -> f64 {
    OVERLAP_SLOWDOWN * f64::from(lane.spared(true)) / f64::from(Lane::Side.spared(true))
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
            .each_pair(routines, (0, stages), |passes| order(passes.map(|pass| &pass.turns[..])))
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
            let played = || seconds(passes.map(|pass| &pass.turns[..]));
            together(passes, known.0.get(passes.map(|pass| pass.digest), played))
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
