//! A forward and a backward pass that take turns. Each one's collectives go to a lane of their own, and it waits for them when
//! its next turn starts.

use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::CollectiveKind;
use shardwright_plan::{Lane, Paging, Stream, rides};

use super::CudaBackend;
use super::cluster::Cluster;
use super::launch::{Chunk, Frame};
use super::steps::{Calls, OpIndex, ScriptStep, Work, lowering};
use crate::device::backend::{DeviceError, Turn, stage_of};

/// What is left of a pass.
struct Side<'a> {
    /// 0 for the forward pass.
    number: usize,
    turn: Turn,
    calls: Calls<'a>,
    steps: &'a [ScriptStep],
    /// The launches of the first step's op that have been made.
    launched: usize,
    /// Whether its next turn is the ops beside a fork.
    is_beside: bool,
    /// What has been put off, until a collective starts.
    put_off: Option<&'a ScriptStep>,
    /// The next turns, which run beside the last collective.
    due: Vec<&'a ScriptStep>,
}

impl CudaBackend {
    pub(super) fn pair(&mut self, turns: [Turn; 2]) -> Result<(), DeviceError> {
        let (body, scripts) = (self.body.clone(), self.steps.clone());
        let stage = stage_of(&body, self.launcher.rank)?;
        let mut sides = [0, 1].map(|number| {
            let turn @ Turn { program, chunk, slot, .. } = turns[number];
            let script = scripts.get(&(program, chunk, slot));
            let calls = Calls(stage.calls(program, chunk), script.map_or(&[], |script| &script.spared));
            Side {
                number,
                turn,
                calls,
                steps: script.map_or(&[], |script| &script.steps),
                launched: 0,
                is_beside: false,
                put_off: None,
                due: Vec::new(),
            }
        });
        turns.iter().try_for_each(|&turn| self.cluster().map_or(Ok(()), |cluster| cluster.begin(turn)))?;
        stage.turns(turns.map(|turn| turn.chunk)).try_for_each(|side| self.advance(&mut sides[side]))?;
        for side in &mut sides {
            while !side.steps.is_empty() {
                self.advance(side)?;
            }
            // Its last step may have been the end of a fork.
            self.cluster().map_or(Ok(()), |cluster| cluster.resume(side.number))?;
        }
        turns.iter().try_for_each(|&turn| self.cluster().map_or(Ok(()), |cluster| cluster.end(stage, turn)))
    }

    /// One turn.
    fn advance(&mut self, side: &mut Side) -> Result<(), DeviceError> {
        if let Some(step) = side.due.pop() {
            return self.step((side.calls, &Paging::default()), step, side.turn);
        }
        if !std::mem::take(&mut side.is_beside) {
            self.cluster().map_or(Ok(()), |cluster| cluster.resume(side.number))?;
        }
        while let Some(step) = side.steps.first() {
            let event = |call| Cluster::event(side.number, call);
            match (&step.work, self.cluster()) {
                (&Work::Direct(at), _) if step.stream == Stream::Compute => {
                    if self.pauses_in(side, at)? {
                        return Ok(());
                    }
                }
                (&Work::Fork(at), _) => {
                    self.pauses_in(side, at)?;
                    (side.steps, side.launched, side.is_beside) = (&side.steps[1..], 0, true);
                    return Ok(());
                }
                (Work::Join | Work::Pause, _) => {
                    side.steps = &side.steps[1..];
                    return Ok(());
                }
                (Work::PutOff(_), _) => side.put_off = Some(step),
                (Work::Hoisted(_), _) => {}
                (&Work::Mark(call), Some(cluster)) => cluster.mark(event(call), step.stream)?,
                (&Work::Await(call), Some(cluster)) => cluster.await_call(event(call), step.stream)?,
                _ => self.step((side.calls, &Paging::default()), step, side.turn)?,
            }
            (side.steps, side.launched) = (&side.steps[1..], 0);
        }
        Ok(())
    }

    /// Goes on with an op, and returns whether a turn has ended in it.
    fn pauses_in(&mut self, side: &mut Side, at: OpIndex) -> Result<bool, DeviceError> {
        let (body, frame) =
            (self.body.clone(), Frame { side: Some(side.number), ..side.calls.frame(at, side.turn.slot) });
        let (ops, Lowering { launches, pauses, .. }) =
            (&body.routines[frame.call.routine.0 as usize].ops, lowering(&body, frame.call, at.1));
        let (op, lane) = (&ops[at.1], Lane::in_pair(ops, at.1));
        let is_collective = |launch: &Launch| op.sends() && matches!(launch, Launch::Collective(_));
        let carries_rows = |launch: &Launch| matches!(launch, Launch::Collective(one) if one.kind != CollectiveKind::AllGather);
        while let Some(launch) = launches.get(side.launched) {
            let (part, pause) = (side.launched, pauses.iter().find(|pause| pause.0 >= side.launched));
            side.launched += 1;
            match launch {
                Launch::Collective(one) if op.sends() && self.cluster().is_some() => {
                    let parts = self.parts(one, (at.1, part), frame, 0)?;
                    let cluster = self.cluster().ok_or_else(DeviceError::alone)?;
                    cluster.pause(side.number, &self.launcher, (one, parts.as_ref()), (frame, lane))?;
                    self.fetch_counts(launch, (at.1, part), frame)?;
                    let is_next =
                        |end: usize| !launches.iter().take(end + 1).skip(part + 1).any(is_collective);
                    side.is_beside = pause.is_some_and(|&(end, beside)| beside && is_next(end));
                }
                _ => {
                    self.launch_parts(std::slice::from_ref(launch), (at.1, part), frame, Chunk::default())?
                }
            }
            if is_collective(launch) && lane == Lane::Side {
                side.due.extend(side.put_off.take());
            }
            if launches.iter().position(carries_rows) == Some(part) {
                side.due.extend(side.steps.get(1).filter(|next| matches!(next.work, Work::Hoisted(_))));
            }
            if is_collective(launch) && !rides(ops, at.1) || pause.is_some_and(|pause| pause.0 == part) {
                return Ok(true);
            }
        }
        self.repeat(frame, at.1, side.turn).map(|()| false)
    }
}
