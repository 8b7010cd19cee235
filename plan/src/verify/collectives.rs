//! All members of a group issue the same collectives in the same order. The ranks of a stage run the same calls, so only
//! groups that cross stages need comparing. Those are kept to `Update`, when no transfer is left to wait for.

use std::collections::BTreeMap;

use super::calls::routine;
use super::{Checked, Within, ensure, ranks};
use crate::ops::op::CollectiveKind;
use crate::{Body, DType, Group, Op, Program, Stage, Stream};

/// What the members must agree on, besides the group.
type Signature = (CollectiveKind, Stream, DType, [u64; 2]);

struct Crossing<'a> {
    group: &'a Group,
    /// Its digits above a stage.
    across: Group,
    signature: Signature,
    unit: &'a str,
}

fn crossings<'a>(body: &'a Body, index: u32, stage: &'a Stage) -> Checked<Vec<Crossing<'a>>> {
    let mut found = Vec::new();
    for listing in &stage.programs {
        for call in &listing.calls {
            for op in &routine(body, call).ops {
                let Op::Collective(op) = op else { continue };
                let (group, unit) = (&op.group, call.unit.as_str());
                if group.0.iter().all(|span| span.end() <= body.mesh.stage_ranks().into()) {
                    continue;
                }
                ensure!(
                    listing.program == Program::Update,
                    "program {}: {unit}: group {group} crosses stages",
                    listing.program
                );
                let across = ranks::stages(&body.mesh, group, index).within(unit)?;
                let sizes = [op.x.map_or(0, |x| x.elements()), op.out.elements()];
                found.push(Crossing {
                    group,
                    across,
                    signature: (op.kind, call.stream, op.out.dtype, sizes),
                    unit,
                });
            }
        }
    }
    Ok(found)
}

fn first_member(across: &Group, stage: u32) -> u32 {
    across.0.iter().fold(stage, |first, span| first - span.index(stage) * span.stride)
}

/// Runs them, each blocking until all of its stages have come to it.
pub fn check(body: &Body) -> Checked {
    let mut left = Vec::new();
    for (index, stage) in (0..).zip(&body.stages) {
        left.push(crossings(body, index, stage).within(format_args!("stage {index}"))?.into_iter());
    }
    let (mut awake, mut waiting) = ((0..body.mesh.pp).rev().collect::<Vec<_>>(), BTreeMap::new());
    while let Some(stage) = awake.pop() {
        let Some(next) = left[stage as usize].next() else { continue };
        let (signature, unit) = (next.signature, next.unit);
        let key = (next.group, first_member(&next.across, stage));
        let (first, Crossing { group, across, signature: due, .. }, arrived) =
            waiting.entry(key).or_insert((stage, next, 0));
        ensure!(
            signature == *due,
            "stage {stage}: {unit}: its collective over group {group} differs from that of stage {first}"
        );
        *arrived += 1;
        if *arrived == across.size() {
            awake.extend(across.members(stage));
            waiting.remove(&key);
        }
    }
    match waiting.into_values().next() {
        Some((stage, Crossing { group, unit, .. }, _)) => {
            Err(format!("stage {stage}: {unit}: it waits for ever for the rest of group {group}"))
        }
        None => Ok(()),
    }
}
