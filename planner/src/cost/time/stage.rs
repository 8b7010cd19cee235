//! What a pipeline stage's programs and transfers take, from which `step` plays the schedule.

use std::collections::BTreeMap;

use shardwright_plan::{
    Action, Call, Flow, Listing, Paging, Program, Routine, Schedule, Stage, Stream, Work,
};

use super::{OVERLAP_SLOWDOWN, Orders, Prices, Spent};

/// The share of their time that sums cost the kernels which leave them no room, and so run in two waves.
const SECOND_WAVE: f64 = 0.5;

const TRANSFERS: [Work; 4] = [
    Work::Send(Flow::Activations),
    Work::Send(Flow::Gradients),
    Work::Receive(Flow::Activations),
    Work::Receive(Flow::Gradients),
];

/// What the work of one stage takes.
#[derive(Clone, Debug, Default)]
pub struct StageTimes {
    /// For each chunk, by `Program`.
    pub(super) programs: Vec<[Option<Spent>; Program::ALL.len()]>,
    /// For each chunk, as in `TRANSFERS`.
    pub(super) transfers: Vec<[Option<f64>; 4]>,
    /// For each chunk.
    pub(super) sums: Vec<Sums>,
    /// By the forward pass's chunk and then the backward pass's: the seconds that running together saves.
    pub(super) savings: BTreeMap<[u32; 2], f64>,
    pub(super) slots: u32,
    /// Its index, and the count of stages.
    pub(super) place: [u32; 2],
    /// Whether the step starts by counting the routers' load.
    pub(super) counts: bool,
    /// Whether its passes have collectives, which NCCL starts in one order with the transfers.
    pub(super) in_order: bool,
}

/// The sums of gradients that a chunk's closing program leaves running.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub(super) seconds: f64,
    /// How long after the program they end, if no earlier ones are in their way.
    pub(super) late: f64,
}

impl StageTimes {
    /// `routines` has the time of each of `all`.
    pub fn all(
        prices: &Prices,
        stages: &[Stage],
        (all, routines): (&[Routine], &[Spent]),
        counts: bool,
    ) -> Vec<Self> {
        Self::starting_at(0, (prices, &Orders::default()), stages, (all, routines), counts)
    }

    /// As `all`, of some of a pipeline's stages.
    pub fn starting_at(
        first: u32,
        (prices, orders): (&Prices, &Orders),
        stages: &[Stage],
        (all, routines): (&[Routine], &[Spent]),
        counts: bool,
    ) -> Vec<Self> {
        let stages = stages.iter().zip(prices.pair_times(all, (first, stages), orders));
        (first..)
            .zip(stages)
            .map(|(index, stage)| Self::of(prices, index, stage, (all, routines), counts))
            .collect()
    }

    fn of(
        prices: &Prices,
        index: u32,
        (stage, pairs): (&Stage, Vec<([u32; 2], Spent)>),
        (all, routines): (&[Routine], &[Spent]),
        counts: bool,
    ) -> Self {
        let mut programs = vec![[None; Program::ALL.len()]; stage.ports.len().max(1)];
        let mut sums = vec![Sums::default(); programs.len()];
        for Listing { program, chunk, calls } in stage.programs.iter().filter(|one| !one.calls.is_empty()) {
            let (mut spent, spans) = prices.play(calls, &Paging::of(all, stage, *program, calls), routines);
            if stage.leaves_sums_running(*program, *chunk) {
                let on = |stream| calls.iter().zip(&spans).filter(move |(call, _)| call.stream == stream);
                let after = spent.total() - on(Stream::Compute).next_back().map_or(0.0, |(_, span)| span.1);
                // What runs on slows the next programs' kernels instead. None follow the first chunk's.
                let slows =
                    if *chunk > 0 && !prices.library_kernels { SECOND_WAVE } else { OVERLAP_SLOWDOWN };
                let late = (1.0 - slows) * after;
                let seconds = on(Stream::Communication).map(|(_, (start, end))| end - start).sum();
                spent.communication -= late;
                sums[*chunk as usize] = Sums { seconds, late };
            }
            programs[*chunk as usize][*program as usize] = Some(spent);
        }
        let transfers = stage.ports.iter().map(|ports| {
            TRANSFERS.map(|work| {
                Some(prices.transfer(index, work.peer(index, prices.mesh.pp)?, ports.of(work)?.bytes))
            })
        });
        let talks = |call: &Call| routines[call.routine.0 as usize].communication > 0.0;
        let in_order = prices.keeps_order()
            && stage.calls(Program::Backward, 0).iter().chain(stage.calls(Program::Forward, 0)).any(talks);
        let alone =
            |chunk: u32, program: Program| programs[chunk as usize][program as usize].unwrap_or_default();
        let savings = pairs.into_iter().map(|(chunks @ [forward, backward], together)| {
            let apart = alone(forward, Program::Forward) + alone(backward, Program::Backward);
            (chunks, apart.total() - together.total())
        });
        StageTimes {
            savings: savings.collect(),
            programs,
            transfers: transfers.collect(),
            sums,
            slots: stage.slots,
            place: [index, prices.mesh.pp],
            counts,
            in_order,
        }
    }

    /// In the pass that counts, which has the schedule's order and nothing to do with gradients.
    pub(super) fn counting(&self) -> Self {
        let mut stage = StageTimes { counts: false, savings: BTreeMap::new(), ..self.clone() };
        for program in
            Program::ALL.into_iter().filter(|one| !matches!(one, Program::Prepare | Program::Forward))
        {
            stage.programs.iter_mut().for_each(|chunk| chunk[program as usize] = None);
        }
        for (work, seconds) in stage.transfers.iter_mut().flat_map(|chunk| TRANSFERS.into_iter().zip(chunk)) {
            seconds.take_if(|_| matches!(work, Work::Send(Flow::Gradients) | Work::Receive(Flow::Gradients)));
        }
        stage.sums.fill(Sums::default());
        stage
    }

    pub(super) fn program(&self, program: Program, chunk: u32) -> Spent {
        self.programs[chunk as usize][program as usize].unwrap_or_default()
    }

    /// As `Stage::closing`, on the last micro-batch.
    pub(super) fn closing(&self, program: Program, chunk: u32, last: bool) -> Program {
        let closing = match program {
            Program::Backward if last => Program::LastBackward,
            Program::WeightGradient if last => Program::LastWeightGradient,
            other => other,
        };
        if self.programs[chunk as usize][closing as usize].is_some() { closing } else { program }
    }

    pub(super) fn transfer(&self, action: Action) -> Option<f64> {
        self.transfers.get(action.chunk as usize)?[TRANSFERS.iter().position(|&work| work == action.work)?]
    }

    /// All its programs before the update.
    pub(super) fn busy(&self, micro_batches: u64) -> Spent {
        let each = [Program::Forward, Program::Backward, Program::InputGradient, Program::WeightGradient];
        let runs = (0..self.programs.len() as u32).flat_map(|chunk| {
            each.map(|program| {
                self.program(program, chunk) * (micro_batches - 1) as f64
                    + self.program(self.closing(program, chunk, true), chunk)
            })
        });
        self.program(Program::Prepare, 0) + runs.sum()
    }

    /// No step with this stage is shorter, if the earlier stages take at least `waits` as in `least_pass`.
    pub fn least(&self, schedule: Schedule, micro_batches: u64, [wait, tail]: [f64; 2]) -> f64 {
        let first = self.counts.then(|| self.counting().least_pass(schedule, micro_batches, [wait, 0.0]));
        let update = self.program(Program::Update, 0).total();
        first.unwrap_or(0.0) + self.least_pass(schedule, micro_batches, [wait, tail]) + update
    }

    /// It waits for the first activations, and does all its work. Its last gradient then takes `tail` to pass down through
    /// the earlier stages, while its last sums end.
    pub(super) fn least_pass(&self, schedule: Schedule, micro_batches: u64, [wait, tail]: [f64; 2]) -> f64 {
        let (prepare, work) = (self.program(Program::Prepare, 0).total(), self.busy(micro_batches));
        let pairs = schedule.pairs(self.place[0], self.place[1], micro_batches);
        let saved: f64 = self.savings.iter().map(|(chunks, seconds)| pairs[chunks] as f64 * seconds).sum();
        prepare.max(wait) - prepare + work.compute.max(work.total() - saved) + self.sums[0].late.max(tail)
    }
}
