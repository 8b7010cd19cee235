//! A stage's arena: its regions tile it, and all that the host reads or writes lies in a region of the right sort.

use std::collections::BTreeSet;
use std::ops::Range;

use super::shapes::MAX_BYTES;
use super::{Checked, Within, ensure, ranks};
use crate::{
    ALIGNMENT, Binding, Body, Call, Category, Constant, Region, Routine, Share, Stage, VIEW_ALIGNMENT,
};

pub fn check(body: &Body, index: u32, stage: &Stage) -> Checked {
    let (slots, chunks) = (body.schedule.slots(index, body.mesh.pp), body.schedule.chunks);
    ensure!(stage.slots >= slots, "the schedule needs {slots} slots, and has {}", stage.slots);
    ensure!(
        stage.ports.len() == chunks as usize,
        "it has ports for {} chunks of {chunks}",
        stage.ports.len()
    );
    ensure!(stage.arena_bytes <= MAX_BYTES, "the arena is too large");
    let (mut end, mut on_device) = (0u64, 0);
    for Region { category, offset, bytes } in &stage.regions {
        ensure!(*offset == end, "the {category} region starts at {offset}, and the one before ends at {end}");
        ensure!(offset.is_multiple_of(ALIGNMENT), "the {category} region is not aligned");
        end = end.saturating_add(*bytes);
        if *offset < stage.arena_bytes {
            on_device = end;
        } else {
            use Category::*;
            let can_leave = matches!(category, Weights | ComputeWeights | Gradients | Moments | Activations);
            ensure!(can_leave, "the {category} region lies in host memory");
        }
    }
    ensure!(
        on_device == stage.arena_bytes,
        "the regions end at {on_device}, and the arena at {}",
        stage.arena_bytes
    );
    ensure!(end <= MAX_BYTES, "host memory is too large");
    ensure!(stage.regions_of(Category::Workspace).count() <= 1, "there are several workspaces");

    let (mut taken, mut seen, tokens) = (Vec::new(), BTreeSet::new(), body.batch.tokens());
    for place in &stage.columns {
        let name = format!("column {}", place.column);
        ensure!(seen.insert((place.column, place.share)), "{name} has two places");
        check_share(body, place.share).within(&name)?;
        let counts = matches!(place.column, crate::Column::Position | crate::Column::Remaining);
        let more = [place.share.halo, place.share.margin].into_iter().filter(|&rows| rows > 0).count();
        ensure!(more <= usize::from(counts), "{name} has a halo or margins");
        ensure!(place.at.piece.is_none(), "{name} is cut into pieces");
        let bytes = place.share.count(tokens) * body.task.width(place.column) * place.column.dtype().bytes();
        taken.push((check_binding(body, stage, place.at, bytes, &[Category::Batch]).within(&name)?, name));
    }
    for table @ Constant::RopeTable { offset, frequencies, long, .. } in &stage.constants {
        ensure!(long.is_empty() || long.len() == frequencies.len(), "a RoPE table's halves differ in width");
        let bytes = table.rows().saturating_mul(8 * frequencies.len() as u64);
        ensure!(bytes > 0, "a RoPE table is empty");
        region_of(stage, *offset, bytes, &[Category::Constants]).within("a RoPE table")?;
        taken.push((*offset..offset + bytes, "a RoPE table".into()));
    }
    for (name, offset) in [("max_norm", stage.max_norm), ("gradient_norm", stage.gradient_norm)] {
        region_of(stage, offset, 8, &[Category::Control]).within(name)?;
        taken.push((offset..offset + 8, name.into()));
    }
    disjoint(taken)
}

fn check_share(
    body: &Body,
    share @ Share { folded, parts, depth, counting, halo, margin }: Share,
) -> Checked {
    ensure!(counting != crate::Counting::Chunks(0), "its chunks are empty");
    ensure!((depth as usize) < body.task.heads(), "there is no head of depth {depth}");
    ranks::inside_stage(&body.mesh, folded).and(ranks::inside_stage(&body.mesh, parts))?;
    let (tokens, ranks) = (body.batch.tokens(), ranks::independent([folded, parts])?.size());
    ensure!(
        tokens.is_multiple_of(ranks.into())
            && (folded.is_one() || tokens.is_multiple_of(2 * u64::from(folded.size))),
        "its {ranks} shares do not divide {tokens} tokens"
    );
    let runs = u64::from(ranks) * u64::from(share.run_count());
    ensure!(
        halo == 0 || tokens.is_multiple_of(runs) && halo <= tokens / runs,
        "a halo of {halo} is no part of a run"
    );
    let has_runs = tokens.is_multiple_of(runs) && margin <= crate::op::Delta::MAX_KEY_DIM;
    ensure!(margin == 0 || has_runs, "its runs cannot have margins of {margin}");
    Ok(())
}

/// The region, of one of these categories, that holds an aligned range.
pub fn region_of<'a>(
    stage: &'a Stage,
    offset: u64,
    bytes: u64,
    categories: &[Category],
) -> Checked<&'a Region> {
    let end = offset.saturating_add(bytes);
    let region = stage.regions[stage.regions.partition_point(|region| region.offset + region.bytes < end)..]
        .iter()
        // An empty range between two regions is in both.
        .take(2)
        .find(|region| categories.contains(&region.category) && region.offset <= offset);
    let region = region
        .ok_or_else(|| format!("bytes {offset}..{end} are not inside a region of {}", categories[0]))?;
    ensure!(offset.is_multiple_of(VIEW_ALIGNMENT), "byte {offset} is not aligned");
    Ok(region)
}

/// Slots divide a region of batch columns or activations evenly, so what holds for the first holds for them all.
/// Returns the bytes that any rank may touch in the first.
pub fn check_binding(
    body: &Body,
    stage: &Stage,
    at: Binding,
    mut bytes: u64,
    categories: &[Category],
) -> Checked<Range<u64>> {
    if let Some((shards, piece)) = at.piece {
        ranks::inside_stage(&body.mesh, shards)?;
        ensure!(
            bytes <= piece && piece.is_multiple_of(ALIGNMENT),
            "{bytes} bytes do not fit aligned pieces of {piece}"
        );
        bytes = piece.saturating_mul(shards.size.into());
    }
    let region = region_of(stage, at.offset, bytes, categories)?;
    if let Some(buffer) = at.staged {
        ensure!(stage.is_on_host(region), "it has a buffer, and is not in host memory");
        ensure!(buffer.is_multiple_of(ALIGNMENT), "byte {buffer} is not aligned");
        region_of(stage, buffer, bytes, &[Category::Staging])?;
    }
    ensure!(at.offset.is_multiple_of(ALIGNMENT), "byte {} is not aligned", at.offset);
    let per_slot = matches!(region.category, Category::Batch | Category::Activations);
    let (slots, stride) = (u64::from(stage.slots), at.slot_stride);
    ensure!(per_slot || stride == 0, "all slots share {}, and the stride is {stride}", region.category);
    if per_slot && slots > 1 {
        let even = stride.checked_mul(slots) == Some(region.bytes) && stride.is_multiple_of(ALIGNMENT);
        ensure!(even && at.offset + bytes <= region.offset + stride, "the slots do not fit their region");
    }
    Ok(at.offset..at.offset + bytes)
}

pub fn disjoint<Name: std::fmt::Display>(mut ranges: Vec<(Range<u64>, Name)>) -> Checked {
    ranges.retain(|(range, _)| !range.is_empty());
    ranges.sort_by_key(|(range, _)| range.start);
    match ranges.windows(2).find(|pair| pair[1].0.start < pair[0].0.end) {
        Some(pair) => Err(format!("{} overlaps {}", pair[0].1, pair[1].1)),
        None => Ok(()),
    }
}

/// Only ops that stream use host memory in place, and a call's buffers lie apart.
pub fn check_buffers(stage: &Stage, routine: &Routine, call: &Call) -> Checked {
    if stage.host_bytes() == 0 {
        return Ok(());
    }
    let mut taken = Vec::new();
    for ((base, at), usage) in routine.bases.iter().zip(&call.bindings).zip(routine.usage()) {
        let is_at_hand = at.offset < stage.arena_bytes || at.staged.is_some() || !usage.needs_buffer;
        ensure!(is_at_hand, "base {} is in host memory, and has no buffer", base.role);
        taken.extend(at.staged.map(|buffer| (buffer..buffer + at.span(base.bytes), base.role)));
    }
    disjoint(taken)
}
