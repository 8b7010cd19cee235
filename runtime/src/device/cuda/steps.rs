//! A program on one slot as what the host issues: graphs over the static runs of ops, the ops between them, and the
//! events that order the streams.

use std::collections::BTreeSet;
use std::ops::Range;

use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::{Body, Call, Listing, Paging, PutOff, Stage, Stream, forks, hoists, pauses};

use super::driver::Graph;
use super::launch::{Chunk, Frame, Launcher};
use crate::device::backend::DeviceError;

/// An op, as its call's index in the program and its own in that call's routine.
pub type OpIndex = (usize, usize);

#[derive(Debug, PartialEq)]
pub enum Work {
    /// Ops whose launches are the same in every run.
    Static(Vec<OpIndex>),
    /// Such ops, which a pair runs once their pass has started its next collective.
    PutOff(Vec<OpIndex>),
    /// And those that it runs while the rows of the step before them travel.
    Hoisted(Vec<OpIndex>),
    /// A head, whose launches depend on the count of targets, or a collective.
    Direct(OpIndex),
    /// A collective that runs beside the steps up to the next `Join`.
    Fork(OpIndex),
    Join,
    /// Ends a turn of a pair.
    Pause,
    /// Marks the end of a call that another waits for.
    Mark(usize),
    Await(usize),
    /// Issues one of the program's moves.
    Move(usize),
    /// As `Mark`, for a move.
    Release(usize),
    AwaitMove(usize),
}

pub struct ScriptStep {
    pub stream: Stream,
    pub work: Work,
    /// Of static work. A graph runs on any stream, whichever it was captured on.
    pub graph: Option<Graph>,
}

/// A program on one slot.
pub struct Script {
    pub steps: Vec<ScriptStep>,
    pub spared: Vec<Vec<u32>>,
    pub paging: Paging,
}

/// A program's calls, and for each op the multiprocessors that it leaves to NCCL.
#[derive(Clone, Copy)]
pub struct Calls<'a>(pub &'a [Call], pub &'a [Vec<u32>]);

impl<'a> Calls<'a> {
    pub fn frame(self, (call, op): OpIndex, slot: u32) -> Frame<'a> {
        Frame { call: &self.0[call], slot, spared: self.1[call][op], side: None }
    }
}

/// Without `overlap`, nothing runs beside a kernel.
pub fn spared(body: &Body, calls: &[Call], overlap: bool) -> Vec<Vec<u32>> {
    let none = |call: &Call| vec![0; body.routines[call.routine.0 as usize].ops.len()];
    if overlap { body.spared(calls) } else { calls.iter().map(none).collect() }
}

pub fn lowering<'a>(body: &'a Body, call: &Call, op: usize) -> &'a Lowering {
    &body.cuda.routines[call.routine.0 as usize][op]
}

/// For each of a call's ops whether it is static; and the call's `forks`.
#[derive(Default)]
struct Ops {
    statics: Vec<bool>,
    windows: Vec<Range<usize>>,
    /// These are for pairs.
    hoists: Vec<Range<usize>>,
    pauses: Vec<usize>,
    is_put_off: bool,
}

/// Without `overlap`, all is on the compute stream.
fn divide(calls: &[Call], paging: &Paging, overlap: bool, ops: impl Fn(usize) -> Ops) -> Vec<(Stream, Work)> {
    let after = |call: &Call| call.after.filter(|_| overlap).map(|index| index as usize);
    let awaited: BTreeSet<_> = calls.iter().filter_map(after).collect();
    let released: BTreeSet<_> = paging.moves.iter().flat_map(|one| &one.calls).collect();
    let moves = |before| paging.before(before).map(|at| (Stream::Compute, Work::Move(at)));
    let mut steps = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        let stream = if overlap { call.stream } else { Stream::Compute };
        steps.extend(
            moves(index).chain(paging.awaited(index).iter().map(|&at| (stream, Work::AwaitMove(at)))),
        );
        steps.extend(after(call).map(|earlier| (stream, Work::Await(earlier))));
        let Ops { statics, mut windows, hoists, pauses, is_put_off } = ops(index);
        if is_put_off {
            steps.push((stream, Work::PutOff((0..statics.len()).map(|op| (index, op)).collect())));
            continue;
        }
        windows.retain(|_| overlap && stream == Stream::Compute);
        for (op, is_static) in statics.into_iter().enumerate() {
            let is_hoisted = hoists.iter().any(|ops| ops.start < op && op < ops.end);
            match steps.last_mut() {
                Some((_, Work::Hoisted(ops))) if is_hoisted => ops.push((index, op)),
                _ if is_hoisted => steps.push((stream, Work::Hoisted(vec![(index, op)]))),
                _ if windows.iter().any(|ops| ops.start == op) => {
                    steps.push((stream, Work::Fork((index, op))))
                }
                _ if !is_static => steps.push((stream, Work::Direct((index, op)))),
                Some((last, Work::Static(ops))) if *last == stream => ops.push((index, op)),
                _ => steps.push((stream, Work::Static(vec![(index, op)]))),
            }
            steps.extend(windows.iter().any(|ops| ops.end == op + 1).then_some((stream, Work::Join)));
            steps
                .extend((stream == Stream::Compute && pauses.contains(&op)).then_some((stream, Work::Pause)));
        }
        steps.extend(awaited.contains(&index).then_some((stream, Work::Mark(index))));
        steps.extend(released.contains(&index).then_some((stream, Work::Release(index))));
    }
    steps.extend(moves(calls.len()));
    steps
}

pub fn capture(
    launcher: &Launcher,
    (body, stage): (&Body, &Stage),
    Listing { program, calls, .. }: &Listing,
    slot: u32,
    overlap: bool,
) -> Result<Script, DeviceError> {
    let spared = spared(body, calls, overlap);
    let is_collective = |launch: &Launch| matches!(launch, Launch::Collective(_));
    let put_off = body.schedule.paired.then(|| PutOff::of(&body.routines));
    let ops = |index: usize| {
        let call = &calls[index];
        let routine = call.routine.0 as usize;
        // A graph's memset is for the device's memory.
        let is_direct = |launch: &Launch| match launch {
            Launch::Zero(out) => {
                call.bindings[usize::from(out.base.0)].at(slot, 0) >= stage.arena_bytes
                    && stage.host_bytes() > 0
            }
            other => is_collective(other),
        };
        let is_static = |op: &Lowering| op.per_chunk.is_empty() && !op.launches.iter().any(is_direct);
        Ops {
            statics: body.cuda.routines[routine].iter().map(is_static).collect(),
            windows: forks(&body.routines[routine].ops).collect(),
            pauses: if body.schedule.paired { pauses(&body.routines[routine].ops) } else { Vec::new() },
            hoists: hoists(&body.routines[routine].ops).filter(|_| body.schedule.paired).collect(),
            is_put_off: put_off.as_ref().is_some_and(|all| all.includes(calls, index)),
        }
    };
    let step = |(stream, work)| {
        let mut graph = None;
        match &work {
            Work::Static(ops) | Work::PutOff(ops) | Work::Hoisted(ops) => {
                let mut is_in_chain = false;
                let record = |&(call, op): &OpIndex| {
                    let (frame, launches) = (
                        Calls(calls, &spared).frame((call, op), slot),
                        &lowering(body, &calls[call], op).launches,
                    );
                    launches.iter().try_for_each(|launch| {
                        let chained = body.cuda.is_chained(launch);
                        let early = std::mem::replace(&mut is_in_chain, chained) && chained;
                        launcher.start(launch, frame, Chunk::default(), early)
                    })
                };
                graph = Some(launcher.gpu.capture(|| ops.iter().try_for_each(record))?);
            }
            &Work::Direct((call, op)) if stream == Stream::Communication => {
                let Lowering { launches, per_chunk, .. } = lowering(body, &calls[call], op);
                if !launches.iter().chain(per_chunk).all(is_collective) {
                    return Err(DeviceError::Failed(format!(
                        "{} has a head on the communication stream",
                        calls[call].unit
                    )));
                }
            }
            _ => {}
        }
        Ok(ScriptStep { stream, work, graph })
    };
    let paging = Paging::of(&body.routines, stage, *program, calls);
    let steps = divide(calls, &paging, overlap, ops).into_iter().map(step).collect::<Result<_, _>>()?;
    Ok(Script { steps, spared, paging })
}

#[cfg(test)]
mod tests {
    use shardwright_plan::RoutineId;

    use super::{Stream::*, Work::*, *};

    #[test]
    fn graphs_end_at_collectives_and_at_events() {
        // Each letter is an op: `s` is static, and `f` runs beside the next one.
        let call = |ops: &str, stream, after| Call {
            routine: RoutineId(0),
            unit: ops.into(),
            bindings: vec![],
            stream,
            after,
        };
        let calls = [
            call("c", Communication, None),
            call("s", Compute, None),
            call("ss", Compute, Some(0)),
            call("scsfss", Compute, None),
        ];
        let ops = |index: usize| Ops {
            statics: calls[index].unit.chars().map(|op| op == 's').collect(),
            windows: calls[index].unit.match_indices('f').map(|(at, _)| at..at + 2).collect(),
            ..Ops::default()
        };
        let steps = |overlap| divide(&calls, &Paging::default(), overlap, ops);
        let expected = [
            (Communication, Direct((0, 0))),
            (Communication, Mark(0)),
            (Compute, Static(vec![(1, 0)])),
            (Compute, Await(0)),
            (Compute, Static(vec![(2, 0), (2, 1), (3, 0)])),
            (Compute, Direct((3, 1))),
            (Compute, Static(vec![(3, 2)])),
            (Compute, Fork((3, 3))),
            (Compute, Static(vec![(3, 4)])),
            (Compute, Join),
            (Compute, Static(vec![(3, 5)])),
        ];
        assert_eq!(steps(true), expected);
        assert_eq!(
            steps(false)[..2],
            [(Compute, Direct((0, 0))), (Compute, Static(vec![(1, 0), (2, 0), (2, 1), (3, 0)]))]
        );
    }
}
