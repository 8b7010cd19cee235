//! Between stages: each send has a receive of its size, and the schedule runs to its end even if every transfer blocks.

use std::collections::{BTreeMap, BTreeSet};

use super::stage::check_binding;
use super::{Checked, Within, ensure};
use crate::{Action, Body, Category, Flow, Port, Ports, Program, Schedule, Stage, Work};

pub fn check_ports(body: &Body, stage: &Stage) -> Checked {
    for (chunk, ports) in stage.ports.iter().enumerate() {
        let Ports { input, output, output_gradient, input_gradient } = *ports;
        for Port { at, bytes } in [input, output, output_gradient, input_gradient].into_iter().flatten() {
            ensure!(bytes > 0 && at.piece.is_none(), "a port of chunk {chunk} is empty or cut into pieces");
            ensure!(at.offset < stage.arena_bytes, "a port of chunk {chunk} is in host memory");
            check_binding(body, stage, at, bytes, &[Category::Activations])
                .within(format_args!("a port of chunk {chunk}"))?;
        }
    }
    // A slot may take its next input while the last one's gradient has yet to leave.
    let ranges = |port: fn(&Ports) -> Option<Port>| {
        stage.ports.iter().filter_map(port).map(|port| port.at.offset..port.at.offset + port.bytes)
    };
    for input in ranges(|ports| ports.input) {
        let apart = ranges(|ports| ports.input_gradient)
            .all(|other| other.end <= input.start || input.end <= other.start);
        ensure!(apart, "the port of an input overlaps that of an input's gradient");
    }
    Ok(())
}

pub fn check(body: &Body) -> Checked {
    let (stages, schedule) = (body.mesh.pp, body.schedule);
    let parts = stages * schedule.chunks;
    let ports = |part: Option<u32>| match part.filter(|&part| part < parts) {
        Some(part) => body.stages[(part % stages) as usize].ports[(part / stages) as usize],
        None => Ports::default(),
    };
    for upper in 0..=parts {
        let (below, above) = (ports(upper.checked_sub(1)), ports(Some(upper)));
        let links = [
            ("activations", below.output, above.input),
            ("gradients", above.input_gradient, below.output_gradient),
        ];
        for (name, send, receive) in links {
            let [sent, received] = [send, receive].map(|port| port.map_or(0, |port| port.bytes));
            ensure!(
                sent == received,
                "below part {upper}, {sent} bytes of {name} are sent and {received} received"
            );
        }
    }
    // The rule repeats every `stages` micro-batches, so these have each sort of short, full and further round.
    let rounds = [stages - 1, stages, stages + 1, 2 * stages + 1];
    for count in (1..=8).chain(rounds).collect::<BTreeSet<_>>() {
        let lists = schedule.actions(stages, count);
        let check = || {
            for ((index, stage), list) in (0..).zip(&body.stages).zip(&lists) {
                check_slots(
                    schedule,
                    [index, stages],
                    stage.slots.min(schedule.slots(index, stages)),
                    count,
                    list,
                )
                .within(format_args!("stage {index}"))?;
            }
            run_blocking(&lists)
        };
        check().within(format_args!("{count} micro-batches"))?;
    }
    Ok(())
}

/// Each chunk of each micro-batch takes a slot that no other holds, and does all of its work there, in order. Only
/// its last send may wait until the slot has received its next input.
fn check_slots(
    schedule: Schedule,
    [stage, stages]: [u32; 2],
    slots: u32,
    count: u32,
    list: &[Action],
) -> Checked {
    let split = schedule.delay(stage) > 0;
    let work = |chunk: u32| {
        let part = chunk * stages + stage;
        let (below, above) = (part > 0, part + 1 < stages * schedule.chunks);
        let all = [
            (Work::Receive(Flow::Activations), below),
            (Work::Run(Program::Forward), true),
            (Work::Send(Flow::Activations), above),
            (Work::Receive(Flow::Gradients), above),
            (Work::Run(if split { Program::InputGradient } else { Program::Backward }), true),
            (Work::Run(Program::WeightGradient), split),
            (Work::Send(Flow::Gradients), below),
        ];
        all.into_iter().rev().filter_map(|(work, due)| due.then_some(work)).collect::<Vec<_>>()
    };
    let (mut held, mut started) =
        (vec![((0, 0), Vec::new()); slots as usize], vec![0; schedule.chunks as usize]);
    let mut leaving = BTreeMap::new();
    for (at, &Action { work: next, chunk, micro_batch, slot, paired }) in list.iter().enumerate() {
        let is_partner = |other: &Action| other.work == Work::Run(Program::Backward) && other.slot != slot;
        ensure!(
            !paired || list.get(at + 1).is_some_and(is_partner),
            "micro-batch {micro_batch} has no partner"
        );
        let (holder, left) =
            held.get_mut(slot as usize).ok_or_else(|| format!("slot {slot} does not exist"))?;
        let send = Work::Send(Flow::Gradients);
        if let Some(waiting) = leaving.remove(&slot) {
            ensure!(
                (next, (chunk, micro_batch)) == (send, waiting),
                "slot {slot} is used before its gradient has left"
            );
            continue;
        }
        if next == Work::Receive(Flow::Activations) && *left == [send] {
            leaving.insert(slot, *holder);
            left.clear();
        }
        if left.is_empty() {
            let due = started.get_mut(chunk as usize).filter(|due| **due == micro_batch);
            *due.ok_or_else(|| format!("micro-batch {micro_batch} starts chunk {chunk} out of turn"))? += 1;
            (*holder, *left) = ((chunk, micro_batch), work(chunk));
        }
        ensure!(
            *holder == (chunk, micro_batch),
            "micro-batch {micro_batch} takes slot {slot} while it is held"
        );
        // An input's gradient may leave before the weights' is computed.
        if *left == [next, Work::Run(Program::WeightGradient)] {
            left.reverse();
        }
        ensure!(left.pop() == Some(next), "micro-batch {micro_batch} comes to {next:?} out of turn");
    }
    ensure!(
        started.iter().all(|&started| started == count) && held.iter().all(|(_, left)| left.is_empty()),
        "some work is never done"
    );
    Ok(())
}

/// A stage passes a transfer only together with its peer.
fn run_blocking(lists: &[Vec<Action>]) -> Checked {
    let stages = lists.len() as u32;
    let mut left: Vec<_> = lists
        .iter()
        .map(|list| list.iter().filter(|action| !matches!(action.work, Work::Run(_))).peekable())
        .collect();
    let mut awake: Vec<_> = (0..stages).collect();
    while let Some(stage) = awake.pop() {
        let Some(&&mine) = left[stage as usize].peek() else { continue };
        let Some(peer) = mine.work.peer(stage, stages) else { continue };
        let Some(&&theirs) = left[peer as usize].peek() else { continue };
        let [here, there] =
            [(mine, stage), (theirs, peer)].map(|(action, stage)| action.chunk * stages + stage);
        let meets = match (mine.work, theirs.work) {
            (Work::Send(Flow::Activations), Work::Receive(Flow::Activations))
            | (Work::Receive(Flow::Gradients), Work::Send(Flow::Gradients)) => here + 1 == there,
            (Work::Receive(Flow::Activations), Work::Send(Flow::Activations))
            | (Work::Send(Flow::Gradients), Work::Receive(Flow::Gradients)) => there + 1 == here,
            _ => false,
        };
        if meets && mine.micro_batch == theirs.micro_batch {
            for stage in [stage, peer] {
                left[stage as usize].next();
                awake.push(stage);
            }
        }
    }
    match left.iter_mut().enumerate().find_map(|(stage, left)| Some((stage, left.next()?))) {
        Some((stage, Action { work, micro_batch, .. })) => {
            Err(format!("stage {stage} waits for ever at {work:?} of micro-batch {micro_batch}"))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(schedule: Schedule, stages: u32, count: u32, damage: impl FnOnce(&mut [Vec<Action>])) -> Checked {
        let mut lists = schedule.actions(stages, count);
        damage(&mut lists);
        for (stage, list) in (0..).zip(&lists) {
            check_slots(schedule, [stage, stages], schedule.slots(stage, stages), count, list)?;
        }
        run_blocking(&lists)
    }

    #[test]
    fn every_small_schedule_runs_to_its_end() {
        for (stages, chunks) in (2..=7).flat_map(|stages| (1..=3).map(move |chunks| (stages, chunks))) {
            for (count, kind) in (0..=3 * stages + 1).flat_map(|count| [0, 1, 2].map(|kind| (count, kind))) {
                let schedule = Schedule { chunks, zero_bubble: kind == 1, paired: kind == 2 };
                assert_eq!(run(schedule, stages, count, |_| ()), Ok(()), "{schedule:?} {stages} {count}");
            }
        }
    }

    /// The first stage does `F0 x>0 F1 x>1 dx<0 B0 dx<1 B1`.
    #[test]
    fn a_damaged_schedule_is_refused() {
        let check = |damage: fn(&mut Vec<Action>), expected: &str| {
            assert_eq!(run(Schedule::SINGLE, 2, 2, |lists| damage(&mut lists[0])), Err(expected.into()));
        };
        check(|list| list.swap(3, 4), "stage 0 waits for ever at Receive(Gradients) of micro-batch 0");
        check(|list| list[2].slot = 0, "micro-batch 1 takes slot 0 while it is held");
        check(|list| list[2].slot = 2, "slot 2 does not exist");
        check(|list| list[2].micro_batch = 0, "micro-batch 0 starts chunk 0 out of turn");
        check(|list| list.swap(4, 5), "micro-batch 0 comes to Run(Backward) out of turn");
        check(|list| list.truncate(7), "some work is never done");
    }
}
