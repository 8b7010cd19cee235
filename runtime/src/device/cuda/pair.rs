//! A forward and a backward pass that take turns. Each one's collectives go to the side stream, and it waits for them when
//! its next turn starts.

use shardwright_plan::cuda::Launch;
use shardwright_plan::{Op, Paging, Stream};

use super::CudaBackend;
use super::cluster::Cluster;
use super::launch::Chunk;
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
                (Work::Join, _) => {
                    side.steps = &side.steps[1..];
                    return Ok(());
                }
                (&Work::Mark(call), Some(cluster)) => cluster.mark(event(call), step.stream)?,
                (&Work::Await(call), Some(cluster)) => cluster.await_call(event(call), step.stream)?,
                _ => self.step((side.calls, &Paging::default()), step, side.turn)?,
            }
            (side.steps, side.launched) = (&side.steps[1..], 0);
        }
        Ok(())
    }

    /// Goes on with an op, and returns whether it has stopped at a collective.
    fn pauses_in(&mut self, side: &mut Side, at: OpIndex) -> Result<bool, DeviceError> {
        let (body, frame) = (self.body.clone(), side.calls.frame(at, side.turn.slot));
        let is_head = matches!(body.routines[frame.call.routine.0 as usize].ops[at.1], Op::Head(_));
        for launch in &lowering(&body, frame.call, at.1).launches[side.launched..] {
            side.launched += 1;
            let collective =
                if let (Launch::Collective(op), false) = (launch, is_head) { Some(op) } else { None };
            let pauses = collective.filter(|_| self.cluster().is_some());
            let parts =
                pauses.map(|op| self.parts(op, (at.1, side.launched - 1), frame, 0)).transpose()?.flatten();
            match pauses.zip(self.cluster()) {
                Some((op, cluster)) => {
                    cluster.pause(side.number, &self.launcher, (op, parts.as_ref()), frame)?;
                    self.fetch_counts(launch, (at.1, side.launched - 1), frame, Some(side.number))?
                }
                None => self.launch_parts(
                    std::slice::from_ref(launch),
                    (at.1, side.launched - 1),
                    frame,
                    Chunk::default(),
                )?,
            }
            if collective.is_some() {
                return Ok(true);
            }
        }
        self.repeat(frame, at.1, side.turn).map(|()| false)
    }
}
