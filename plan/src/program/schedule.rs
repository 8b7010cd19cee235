//! The pipeline's schedule as a rule, so that the number of micro-batches can change from step to step.
//!
//! The model is cut into `stages * chunks` parts, and part `i` is chunk `i / stages` of stage `i % stages`. Each stage
//! runs some forwards ahead and then alternates. Transfers take their places from one simulated clock, so all stages
//! agree on their order, and the lists can run to their end even if every action blocks.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::Program;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// On each stage. One is 1F1B, and more are interleaved.
    pub chunks: u32,
    /// ZB-H1: stage `s` puts each weight gradient off for `s` backward passes, to fill its wait at the step's end.
    pub zero_bubble: bool,
    /// Once a stage alternates, each forward pass runs together with an earlier micro-batch's backward pass, so that each
    /// hides the other's collectives. Not with `zero_bubble`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paired: bool,
}

/// What passes between neighbouring parts: activations up, gradients down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Flow {
    Activations,
    Gradients,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Work {
    /// `Forward`, then `Backward`; or `InputGradient` and later `WeightGradient`.
    Run(Program),
    Send(Flow),
    Receive(Flow),
}

/// A stage's programs run in order, as do its transfers, and so does all the work on one slot. The rest may overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Action {
    pub work: Work,
    pub chunk: u32,
    pub micro_batch: u32,
    pub slot: u32,
    /// It is a `Forward` that runs together with the next action, a `Backward`.
    pub paired: bool,
}

impl Work {
    /// The stage at the other end of a transfer.
    pub fn peer(self, stage: u32, stages: u32) -> Option<u32> {
        match self {
            Work::Run(_) => None,
            Work::Send(Flow::Activations) | Work::Receive(Flow::Gradients) => Some((stage + 1) % stages),
            Work::Send(Flow::Gradients) | Work::Receive(Flow::Activations) => {
                Some((stage + stages - 1) % stages)
            }
        }
    }
}

impl Schedule {
    pub const SINGLE: Schedule = Schedule { chunks: 1, zero_bubble: false, paired: false };

    /// How many backward passes a stage's weight gradients wait. With none, it runs `Backward` whole.
    pub fn delay(&self, stage: u32) -> u32 {
        if self.zero_bubble { stage } else { 0 }
    }

    /// The forwards that a stage runs before it starts to alternate. A pair needs both its inputs before it starts, and
    /// gives its results only at its end.
    fn ahead(&self, stage: u32, stages: u32) -> u32 {
        let later = stages - 1 - stage;
        if self.chunks == 1 && !self.paired {
            later
        } else {
            2 * later + (self.chunks - 1) * stages + u32::from(self.paired)
        }
    }

    /// The most that a stage holds at once, however many micro-batches the step has. Interleaving and pairing have slack in which
    /// to receive an input early, and one more slot for it.
    pub fn slots(&self, stage: u32, stages: u32) -> u32 {
        self.ahead(stage, stages)
            + 1
            + self.delay(stage)
            + u32::from(self.chunks > 1 || (self.paired && stages > 1))
    }

    /// How many of a chunk's forward passes end before the stage starts a backward pass, and how many of its backward
    /// passes start after the stage's last forward pass has ended. None of those has a partner.
    pub fn outside(&self, stage: u32, stages: u32, chunk: u32, micro_batches: u64) -> [u64; 2] {
        let [lead, size, chunks, chunk] =
            [self.ahead(stage, stages) + u32::from(!self.paired), stages, self.chunks, chunk].map(u64::from);
        // Of the turns of the chunk that is so far into each group, how many come before `end`.
        let before = |nth: u64, end: u64| {
            let (groups, rest) = (end / (size * chunks), end % (size * chunks));
            micro_batches.min(groups * size + rest.saturating_sub(nth * size).min(size))
        };
        let turns = micro_batches.div_ceil(size) * size * (chunks - 1) + micro_batches;
        [before(chunk, lead), micro_batches - before(chunks - 1 - chunk, turns.saturating_sub(lead))]
    }

    /// The chunks of each forward and backward pass that a stage can run together, and how often it does so in a step.
    pub fn pairs(&self, stage: u32, stages: u32, micro_batches: u64) -> BTreeMap<[u32; 2], u64> {
        let (ahead, period) = (self.ahead(stage, stages), stages * self.chunks);
        let mut counts = BTreeMap::new();
        for turn in (0..period).filter(|_| self.paired) {
            let turns = [turn + ahead, turn];
            let [forward, backward] = turns.map(|turn| turn / stages % self.chunks);
            // In each period, both passes have micro-batches that are `stages` later.
            let first = turns.map(|turn| turn / period * stages + turn % stages).into_iter().max();
            *counts.entry([forward, self.chunks - 1 - backward]).or_default() +=
                micro_batches.saturating_sub(first.unwrap_or(0).into()).div_ceil(stages.into());
        }
        counts
    }

    /// A stage's programs alone. Interleaving takes micro-batches `stages` at a time; a short last group leaves gaps.
    fn runs(&self, stage: u32, stages: u32, micro_batches: u32) -> Vec<Action> {
        let turns = u64::from(micro_batches.div_ceil(stages)) * u64::from(stages * self.chunks);
        let (ahead, delay) = (u64::from(self.ahead(stage, stages)), u64::from(self.delay(stage)));
        let phases: &[_] = match delay {
            0 => &[(Program::Forward, 0), (Program::Backward, ahead)],
            _ => &[
                (Program::Forward, 0),
                (Program::InputGradient, ahead),
                (Program::WeightGradient, ahead + delay),
            ],
        };
        let mut free: VecDeque<_> = (0..self.slots(stage, stages)).collect();
        let (mut held, mut runs, mut last_turn) = (BTreeMap::new(), Vec::<Action>::new(), None);
        for (turn, &(program, lag)) in
            (0..turns + ahead + delay).flat_map(|turn| phases.iter().map(move |p| (turn, p)))
        {
            let (now, Some(turn)) = (turn, turn.checked_sub(lag)) else { continue };
            let (round, stages) = (turn / u64::from(stages), u64::from(stages));
            let micro_batch = round / u64::from(self.chunks) * stages + turn % stages;
            let Some(micro_batch) = u32::try_from(micro_batch).ok().filter(|&at| at < micro_batches) else {
                continue;
            };
            let up = (round % u64::from(self.chunks)) as u32;
            let chunk = if program == Program::Forward { up } else { self.chunks - 1 - up };
            let take = || free.pop_front().expect("`slots` bounds what a stage holds");
            let slot = *held.entry((chunk, micro_batch)).or_insert_with(take);
            if matches!(program, Program::Backward | Program::WeightGradient) {
                free.extend(held.remove(&(chunk, micro_batch)));
            }
            if let Some(forward) = runs.last_mut().filter(|_| last_turn == Some(now)) {
                forward.paired = self.paired;
            }
            last_turn = Some(now);
            runs.push(Action { work: Work::Run(program), chunk, micro_batch, slot, paired: false });
        }
        runs
    }

    /// What each stage does between `Prepare` and `Update`. A transfer that has no port is to be skipped at both ends.
    pub fn actions(&self, stages: u32, micro_batches: u32) -> Vec<Vec<Action>> {
        let runs: Vec<_> = (0..stages).map(|stage| self.runs(stage, stages, micro_batches)).collect();
        let mut clock = Clock {
            stages,
            parts: stages * self.chunks,
            sent: BTreeMap::new(),
            timed: vec![Vec::new(); stages as usize],
        };
        // For each stage: its next run, when the last one ended, and when each slot was last used.
        let mut states: Vec<_> =
            (0..stages).map(|stage| (0, 0, vec![0; self.slots(stage, stages) as usize])).collect();
        let mut awake: VecDeque<_> = (0..stages).collect();
        while let Some(stage) = awake.pop_front() {
            let (next, now, used) = &mut states[stage as usize];
            while let Some(first) = runs[stage as usize].get(*next) {
                let together = &runs[stage as usize][*next..=*next + usize::from(first.paired)];
                let Some(end) = clock.run(stage, together, *now, used, &mut awake) else { break };
                (*next, *now) = (*next + together.len(), end);
                together.iter().for_each(|run| used[run.slot as usize] = end);
            }
        }
        let ordered = |mut timed: Vec<(Moment, Action)>| {
            timed.sort_by_key(|&(moment, _)| moment);
            timed.into_iter().map(|(_, action)| action).collect()
        };
        clock.timed.into_iter().map(ordered).collect()
    }
}

/// A time, and what breaks its ties. Transfers come before the runs that need them; every other link goes first, so
/// that the transfers of one moment do not queue along the whole pipeline.
type Moment = (u64, u32, u32, Option<Flow>, u32);

/// Each of forward, input gradient and weight gradient takes one tick, and a transfer none.
struct Clock {
    stages: u32,
    parts: u32,
    /// What waits for its receiver, by flow, receiving part and micro-batch: when it was ready, its stage and its send.
    sent: BTreeMap<(Flow, u32, u32), (u64, u32, Action)>,
    timed: Vec<Vec<(Moment, Action)>>,
}

impl Clock {
    /// A run's part, what passes through it, and the parts that this comes from and goes to.
    fn route(&self, stage: u32, run: &Action) -> (u32, Flow, Option<u32>, Option<u32>) {
        let part = run.chunk * self.stages + stage;
        let (below, above) = (part.checked_sub(1), Some(part + 1).filter(|&above| above < self.parts));
        match run.work {
            Work::Run(Program::Forward) => (part, Flow::Activations, below, above),
            Work::Run(Program::WeightGradient) => (part, Flow::Gradients, None, None),
            _ => (part, Flow::Gradients, above, below),
        }
    }

    /// Returns when a run or a pair ends, or None if an input has yet to be made. `used` has when each slot is free.
    fn run(
        &mut self,
        stage: u32,
        runs: &[Action],
        now: u64,
        used: &[u64],
        awake: &mut VecDeque<u32>,
    ) -> Option<u64> {
        let has_input = |run: &Action| {
            let (part, flow, from, _) = self.route(stage, run);
            from.is_none() || self.sent.contains_key(&(flow, part, run.micro_batch))
        };
        runs.iter().all(has_input).then_some(())?;
        let (mut start, mut ticks) = (now, 0);
        for run in runs {
            ticks += if run.work == Work::Run(Program::Backward) { 2 } else { 1 };
            let (part, flow, Some(from), _) = self.route(stage, run) else { continue };
            let (ready, sender, send) = self.sent.remove(&(flow, part, run.micro_batch))?;
            let (time, link) = (ready.max(used[run.slot as usize]), from.min(part));
            let moment = (time, link % 2, link, Some(flow), run.micro_batch);
            self.timed[sender as usize].push((moment, send));
            self.timed[stage as usize]
                .push((moment, Action { work: Work::Receive(flow), paired: false, ..*run }));
            start = start.max(time);
        }
        for run in runs {
            self.timed[stage as usize].push(((start, 2, 0, None, 0), *run));
            let (_, flow, _, Some(to)) = self.route(stage, run) else { continue };
            let send = Action { work: Work::Send(flow), paired: false, ..*run };
            self.sent.insert((flow, to, run.micro_batch), (start + ticks, stage, send));
            awake.push_back(to % self.stages);
        }
        Some(start + ticks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run is its letter, its micro-batch, a prime for each chunk before its own, and its slot.
    fn text(actions: &[Action], transfers: bool) -> String {
        let word = |action: &Action| {
            let letter = match action.work {
                Work::Run(Program::Forward) => "F",
                Work::Run(Program::InputGradient) => "I",
                Work::Run(Program::WeightGradient) => "W",
                Work::Run(_) => "B",
                _ if !transfers => return None,
                Work::Send(flow) => ["x>", "<dx"][flow as usize],
                Work::Receive(flow) => [">x", "dx<"][flow as usize],
            };
            Some(format!(
                "{letter}{}{}@{}{}",
                action.micro_batch,
                "'".repeat(action.chunk as usize),
                action.slot,
                if action.paired { " +" } else { "" }
            ))
        };
        actions.iter().filter_map(word).collect::<Vec<_>>().join(" ")
    }

    fn check(schedule: Schedule, stage: usize, stages: u32, micro_batches: u32, expected: &str) {
        assert_eq!(text(&schedule.actions(stages, micro_batches)[stage], false), expected);
    }

    #[test]
    fn pairs_and_the_passes_at_a_steps_ends_are_counted() {
        for at in 0..2 * 3 * 4 * 13 {
            let (paired, chunks, stages, count) = (at % 2 == 1, 1 + at / 2 % 3, 1 + at / 6 % 4, 1 + at / 24);
            let schedule = Schedule { chunks, zero_bubble: false, paired };
            for (stage, chunk) in (0..stages * chunks).map(|part| (part % stages, part / stages)) {
                let runs = schedule.runs(stage, stages, count);
                let is_forward = |run: &Action| run.work == Work::Run(Program::Forward);
                let first = runs.iter().position(|run| run.paired || !is_forward(run)).unwrap();
                let last = runs.iter().rposition(is_forward).unwrap();
                let ends = [&runs[..first], &runs[last + 1 + usize::from(runs[last].paired)..]];
                let expected = ends.map(|runs| runs.iter().filter(|run| run.chunk == chunk).count() as u64);
                assert_eq!(
                    schedule.outside(stage, stages, chunk, count.into()),
                    expected,
                    "{schedule:?}, {count}"
                );
                let mut pairs = schedule.pairs(stage, stages, count.into());
                for both in runs.windows(2).filter(|both| both[0].paired) {
                    *pairs.get_mut(&[both[0].chunk, both[1].chunk]).unwrap() -= 1;
                }
                assert!(pairs.values().all(|&left| left == 0), "{schedule:?}, {count}");
            }
        }
    }

    #[test]
    fn one_stage_alternates_in_one_slot() {
        check(Schedule::SINGLE, 0, 1, 2, "F0@0 B0@0 F1@0 B1@0");
        check(Schedule::SINGLE, 0, 1, 0, "");
    }

    #[test]
    fn an_early_stage_runs_ahead_within_its_slots() {
        check(Schedule::SINGLE, 0, 3, 4, "F0@0 F1@1 F2@2 B0@0 F3@0 B1@1 B2@2 B3@0");
        check(Schedule::SINGLE, 0, 3, 1, "F0@0 B0@0");
    }

    #[test]
    fn interleaving_takes_any_number_of_micro_batches() {
        let schedule = Schedule { chunks: 2, ..Schedule::SINGLE };
        check(schedule, 1, 2, 3, "F0@0 F1@1 F0'@2 B0'@2 F1'@3 B1'@3 F2@2 B0@0 B1@1 F2'@3 B2'@3 B2@2");
    }

    #[test]
    fn zero_bubble_puts_weight_gradients_off_within_the_first_stages_slots() {
        let schedule = Schedule { zero_bubble: true, ..Schedule::SINGLE };
        check(schedule, 2, 3, 4, "F0@0 I0@0 F1@1 I1@1 F2@2 I2@2 W0@0 F3@0 I3@0 W1@1 W2@2 W3@0");
        assert_eq!([0, 1, 2].map(|stage| schedule.slots(stage, 3)), [3; 3]);
    }

    #[test]
    fn a_forward_pass_is_paired_with_an_earlier_backward_pass() {
        let schedule = Schedule { paired: true, ..Schedule::SINGLE };
        check(schedule, 0, 1, 3, "F0@0 F1@1 + B0@0 F2@0 + B1@1 B2@0");
        check(schedule, 0, 2, 4, "F0@0 F1@1 F2@2 F3@3 + B0@0 B1@1 B2@2 B3@3");
        check(schedule, 0, 1, 1, "F0@0 B0@0");
    }

    #[test]
    fn both_ends_list_their_transfers_in_one_order() {
        let actions = Schedule::SINGLE.actions(2, 2);
        assert_eq!(text(&actions[0], true), "F0@0 x>0@0 F1@1 x>1@1 dx<0@0 B0@0 dx<1@1 B1@1");
        assert_eq!(text(&actions[1], true), ">x0@0 F0@0 B0@0 >x1@0 <dx0@0 F1@0 B1@0 <dx1@0");
    }
}
