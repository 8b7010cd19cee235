//! Plays a step: each stage's actions in the schedule's order, with the programs' times and the transfers'.
//!
//! A transfer starts once both its ends are ready. The update starts once every stage has ended, since it needs the norm
//! of all gradients. Where a balancing loss needs the whole step's load, a pass of forwards alone comes first.

use std::collections::VecDeque;
use std::sync::Arc;

use shardwright_plan::{Action, Program, Schedule, Work};

use super::stage::{StageTimes, Sums};
use super::{Orders, Spent};
use crate::base::memo::Memo;

#[derive(Clone, Debug, Default)]
pub struct StepTime {
    pub seconds: f64,
    /// What is left of `seconds` is the stage's bubble.
    pub stages: Vec<Spent>,
}

impl StepTime {
    /// Over the stages.
    pub fn mean(&self) -> Spent {
        self.stages.iter().copied().sum::<Spent>() * (1.0 / self.stages.len().max(1) as f64)
    }
}

/// An action, with the program that really runs.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub action: Action,
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// Fewer than the step's, if it has many.
    pub micro_batches: u64,
    pub seconds: f64,
    pub stages: Vec<Vec<Event>>,
}

/// Chunks, the kind of schedule, stages and micro-batches.
type ScheduleKey = (u32, [bool; 2], u32, u32);

/// Keeps the schedule's lists and the pairs' times from one step to the next.
#[derive(Default)]
pub struct Timer {
    actions: Memo<ScheduleKey, Arc<[Vec<Action>]>>,
    pub orders: Orders,
}

/// The most rounds that are played, where a round has a micro-batch for each stage. By then the pipeline is full, and
/// each further round takes as long as the last.
const ROUNDS: u64 = 4;

impl Timer {
    pub fn step(&self, schedule: Schedule, stages: &[StageTimes], micro_batches: u64) -> StepTime {
        let mut step = self.pass(schedule, stages, micro_batches);
        if let Some(first) = counting(stages).map(|stages| self.pass(schedule, &stages, micro_batches)) {
            step.seconds += first.seconds;
            step.stages.iter_mut().zip(first.stages).for_each(|(spent, more)| *spent = *spent + more);
        }
        step
    }

    fn pass(&self, schedule: Schedule, stages: &[StageTimes], micro_batches: u64) -> StepTime {
        let (round, played) = (stages.len() as u64, shortened(stages, micro_batches));
        let (mut seconds, mut waits) = self.play(schedule, stages, played, |_, _| ());
        if played < micro_batches {
            let (fewer, rounds) =
                (self.play(schedule, stages, played - round, |_, _| ()), (micro_batches - played) / round);
            let extended = |all: &mut f64, fewer: f64| *all += (*all - fewer) * rounds as f64;
            extended(&mut seconds, fewer.0);
            waits
                .iter_mut()
                .zip(fewer.1)
                .filter(|_| schedule.paired)
                .for_each(|(all, fewer)| extended(all, fewer));
        }
        let spent = stages.iter().zip(waits).map(|(stage, communication)| {
            stage.busy(micro_batches)
                + Spent { communication, ..Spent::default() }
                + stage.program(Program::Update, 0)
        });
        let least = Self::least_pass(schedule, stages, micro_batches);
        debug_assert!(
            played < micro_batches || least <= seconds * (1.0 + 1e-9),
            "{least} s is no bound on {seconds} s"
        );
        StepTime { seconds: seconds.max(least), stages: spent.collect() }
    }

    /// Weight gradients that are put off fill the wait for the last gradient to pass down.
    fn least_pass(schedule: Schedule, stages: &[StageTimes], micro_batches: u64) -> f64 {
        let (mut wait, mut tail, mut least) = (0.0, 0.0, 0.0f64);
        for stage in stages {
            least = least.max(stage.least_pass(schedule, micro_batches, [wait, tail]));
            wait += stage.program(Program::Forward, 0).total();
            tail += if schedule.zero_bubble { 0.0 } else { stage.program(Program::Backward, 0).total() };
        }
        least + update(stages)
    }

    /// Plays up to `most` micro-batches, or as many as fill the pipeline.
    pub fn timeline(&self, schedule: Schedule, stages: &[StageTimes], asked: u64, most: u64) -> Timeline {
        let micro_batches = if asked <= most { asked } else { shortened(stages, asked) };
        let (mut events, mut seconds) = (vec![Vec::new(); stages.len()], 0.0);
        for pass in counting(stages).as_deref().into_iter().chain([stages]) {
            let record = |stage: usize, Event { action, start, end }| {
                events[stage].push(Event { action, start: seconds + start, end: seconds + end })
            };
            seconds += self.play(schedule, pass, micro_batches, record).0;
        }
        Timeline { micro_batches, seconds, stages: events }
    }

    /// The step's seconds, and how long each stage waits for its sums at the end, less what its pairs save.
    fn play(
        &self,
        schedule: Schedule,
        stages: &[StageTimes],
        micro_batches: u64,
        mut record: impl FnMut(usize, Event),
    ) -> (f64, Vec<f64>) {
        let (count, micro_batches) = (stages.len() as u32, micro_batches as u32);
        let key = (schedule.chunks, [schedule.zero_bubble, schedule.paired], count, micro_batches);
        let actions = self.actions.get(key, || schedule.actions(count, micro_batches).into());
        let once = |stage: &StageTimes, program, start: f64| Event {
            action: Action { work: Work::Run(program), chunk: 0, micro_batch: 0, slot: 0, paired: false },
            start,
            end: start + stage.program(program, 0).total(),
        };
        let mut clocks = Vec::new();
        for (index, stage) in stages.iter().enumerate() {
            let prepare = once(stage, Program::Prepare, 0.0);
            clocks.push(Clock {
                next: 0,
                programs: prepare.end,
                sums: 0.0,
                saved: 0.0,
                transfers: 0.0,
                launched: stage.in_order.then_some(0.0),
                slots: vec![0.0; stage.slots as usize],
            });
            record(index, prepare);
        }
        let mut awake: VecDeque<_> = (0..stages.len()).collect();
        while let Some(index) = awake.pop_front() {
            while let Some(&action) = actions[index].get(clocks[index].next) {
                let (stage, clock) = (&stages[index], &mut clocks[index]);
                if action.paired && !stage.savings.is_empty() {
                    let other = actions[index][clock.next + 1];
                    let start = clock.programs.max(clock.free(action)).max(clock.free(other));
                    let [forward, backward] = [(Program::Forward, action), (Program::Backward, other)]
                        .map(|(program, run)| stage.program(program, run.chunk).total());
                    let saved = stage.savings[&[action.chunk, other.chunk]];
                    let end = start + forward + backward - saved;
                    (clock.programs, clock.launched, clock.saved) =
                        (end, clock.launched.and(Some(end)), clock.saved + saved);
                    // A timeline shows them one after the other, each in its share of the time.
                    let middle =
                        start + (end - start) * forward / (forward + backward).max(f64::MIN_POSITIVE);
                    for (action, from, to) in [(action, start, middle), (other, middle, end)] {
                        clock.pass(action, end);
                        record(index, Event { action, start: from, end: to });
                    }
                    continue;
                }
                if let Work::Run(program) = action.work {
                    let program =
                        stage.closing(program, action.chunk, action.micro_batch + 1 == micro_batches);
                    let start = clock.programs.max(clock.free(action));
                    clock.programs = start + stage.program(program, action.chunk).total();
                    clock.launched = clock.launched.and(Some(clock.programs));
                    if matches!(program, Program::LastBackward | Program::LastWeightGradient) {
                        let Sums { seconds, late } = stage.sums[action.chunk as usize];
                        clock.sums = (clock.sums + seconds).max(clock.programs + late);
                    }
                    clock.pass(action, clock.programs);
                    let action = Action { work: Work::Run(program), ..action };
                    record(index, Event { action, start, end: clock.programs });
                    continue;
                }
                let peer = action.work.peer(index as u32, count).expect("a transfer has a peer") as usize;
                let Some(seconds) = stage.transfer(action) else {
                    clock.next += 1;
                    continue;
                };
                // Both ends list their transfers in one order, so the peer's next with this stage is the match.
                let theirs = actions[peer].get(clocks[peer].next).copied().filter(|&theirs| {
                    theirs.work.peer(peer as u32, count) == Some(index as u32)
                        && stages[peer].transfer(theirs).is_some()
                });
                let Some(theirs) = theirs else { break };
                let ends = [(index, action), (peer, theirs)];
                let start = clocks[index].ready(action).max(clocks[peer].ready(theirs));
                for (stage, action) in ends {
                    clocks[stage].launched = clocks[stage].launched.and(Some(clocks[stage].ready(action)));
                    clocks[stage].transfers = start + seconds;
                    clocks[stage].pass(action, start + seconds);
                    record(stage, Event { action, start, end: start + seconds });
                }
                awake.push_back(peer);
            }
        }
        let end = clocks.iter().map(|clock| clock.programs.max(clock.sums)).fold(0.0, f64::max);
        stages.iter().enumerate().for_each(|(index, stage)| record(index, once(stage, Program::Update, end)));
        (
            end + update(stages),
            clocks.iter().map(|clock| (clock.sums - clock.programs).max(0.0) - clock.saved).collect(),
        )
    }
}

fn counting(stages: &[StageTimes]) -> Option<Vec<StageTimes>> {
    stages.first()?.counts.then(|| stages.iter().map(StageTimes::counting).collect())
}

fn shortened(stages: &[StageTimes], micro_batches: u64) -> u64 {
    let round = stages.len() as u64;
    micro_batches.min(ROUNDS * round + micro_batches % round)
}

fn update(stages: &[StageTimes]) -> f64 {
    stages.iter().map(|stage| stage.program(Program::Update, 0).total()).fold(0.0, f64::max)
}

/// A stage's next action, and when its last program, its sums, its last transfer and the last work on each slot end.
struct Clock {
    next: usize,
    programs: f64,
    sums: f64,
    /// By its pairs so far.
    saved: f64,
    transfers: f64,
    /// When the last of NCCL's kernels so far starts, if the next must wait for that.
    launched: Option<f64>,
    slots: Vec<f64>,
}

impl Clock {
    fn free(&self, action: Action) -> f64 {
        self.slots[action.slot as usize].max(self.launched.unwrap_or(0.0))
    }

    fn ready(&self, transfer: Action) -> f64 {
        self.transfers.max(self.free(transfer))
    }

    fn pass(&mut self, action: Action, end: f64) {
        self.slots[action.slot as usize] = end;
        self.next += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of forward and the two gradients takes 1 over a stage's chunks.
    fn even(schedule: Schedule, count: u32, transfer: f64) -> Vec<StageTimes> {
        let stage = |index| {
            let mut programs = [None; Program::ALL.len()];
            let runs: &[_] = match schedule.delay(index) {
                0 => &[(Program::Forward, 1.0), (Program::Backward, 2.0)],
                _ => {
                    &[(Program::Forward, 1.0), (Program::InputGradient, 1.0), (Program::WeightGradient, 1.0)]
                }
            };
            for &(program, seconds) in runs {
                let compute = seconds / f64::from(schedule.chunks);
                programs[program as usize] = Some(Spent { compute, ..Spent::default() });
            }
            let chunks = schedule.chunks as usize;
            let transfers = vec![[Some(transfer); 4]; chunks];
            let (sums, slots) = (vec![Sums::default(); chunks], schedule.slots(index, count));
            StageTimes {
                programs: vec![programs; chunks],
                transfers,
                sums,
                savings: Default::default(),
                slots,
                place: [index, count],
                counts: false,
                in_order: false,
            }
        };
        (0..count).map(stage).collect()
    }

    #[test]
    fn bubbles_are_the_textbooks() {
        let bubble = |chunks, zero_bubble, micro_batches: u64| {
            let schedule = Schedule { chunks, zero_bubble, paired: false };
            Timer::default().step(schedule, &even(schedule, 4, 0.0), micro_batches).seconds
                - 3.0 * micro_batches as f64
        };
        for micro_batches in [8, 16, 4000] {
            let found =
                [(1, false), (2, false), (1, true)].map(|(chunks, zero)| bubble(chunks, zero, micro_batches));
            assert_eq!(found, [9.0, 4.5, 3.0]);
        }
    }

    #[test]
    fn counting_the_load_takes_a_pipeline_of_forwards() {
        let mut stages = even(Schedule::SINGLE, 4, 0.0);
        stages.iter_mut().for_each(|stage| stage.counts = true);
        let played = Timer::default().timeline(Schedule::SINGLE, &stages, 8, 8).seconds;
        let step = Timer::default().step(Schedule::SINGLE, &stages, 8);
        assert_eq!((played, step.seconds, step.mean().compute), (11.0 + 33.0, 11.0 + 33.0, 8.0 + 24.0));
    }

    #[test]
    fn the_sums_of_a_chunk_run_beside_the_next_ones() {
        let schedule = Schedule { chunks: 4, ..Schedule::SINGLE };
        let mut stages = even(schedule, 4, 0.0);
        let without = Timer::default().step(schedule, &stages, 8).seconds;
        for stage in &mut stages {
            for programs in &mut stage.programs {
                programs[Program::LastBackward as usize] = programs[Program::Backward as usize];
            }
            stage.sums.fill(Sums { seconds: 1.0, late: 1.0 });
        }
        // Only the first stage's last are waited for, of sixteen.
        assert_eq!(Timer::default().step(schedule, &stages, 8).seconds, without + 1.0);
    }

    #[test]
    fn a_long_step_takes_what_playing_all_of_it_does() {
        for (chunks, zero_bubble, count) in [(1, false, 5), (3, false, 4), (1, true, 3), (2, true, 2)] {
            let schedule = Schedule { chunks, zero_bubble, paired: false };
            let mut stages = even(schedule, count, 0.07);
            stages[1].programs[0][Program::Forward as usize] =
                Some(Spent { compute: 1.1, ..Spent::default() });
            let whole = Timer::default().timeline(schedule, &stages, 203, 203).seconds;
            let step = Timer::default().step(schedule, &stages, 203).seconds;
            assert!((step / whole - 1.0).abs() <= 0.005, "{schedule:?}: {step} against {whole}");
        }
    }
}
