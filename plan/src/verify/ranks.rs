//! Spans and groups: each is made of whole digits of a rank's number, and names only ranks that exist.

use super::{Checked, ensure};
use crate::{Group, MAX_RANKS, Mesh, Op, Slice, Span};

/// The span of the first and the last stage ends past the last rank.
const MAX_END: u64 = 2 * MAX_RANKS;

pub fn well_formed(span: Span) -> Checked {
    let Span { stride, size } = span;
    ensure!(
        (1..=MAX_END).contains(&span.end()) && span == Span::new(stride, size),
        "{size} ranks, {stride} apart, are not a span"
    );
    Ok(())
}

pub fn well_formed_group(group: &Group) -> Checked {
    let mut end = 1;
    for &span in &group.0 {
        well_formed(span)?;
        ensure!(
            !span.is_one() && u64::from(span.stride).is_multiple_of(end),
            "the spans of group {group} are not separate digits in order"
        );
        end = span.end();
    }
    Ok(())
}

pub fn inside_stage(mesh: &Mesh, span: Span) -> Checked {
    well_formed(span)?;
    let ranks = mesh.stage_ranks();
    ensure!(
        u64::from(ranks).is_multiple_of(span.end()),
        "span {} does not divide a stage's {ranks} ranks",
        Group::from(span)
    );
    Ok(())
}

/// The digits of a group that lie above a stage's ranks, as a group of stages.
pub fn across_stages(mesh: &Mesh, group: &Group) -> Checked<Group> {
    well_formed_group(group)?;
    let (ranks, mut across) = (mesh.stage_ranks(), Vec::new());
    for &span in &group.0 {
        if span.end() <= ranks.into() {
            inside_stage(mesh, span)?;
            continue;
        }
        let start = span.stride.max(ranks);
        ensure!(
            start.is_multiple_of(span.stride.min(ranks)) && span.end().is_multiple_of(start.into()),
            "group {group} does not divide a stage's {ranks} ranks"
        );
        across.push(Span::new(start / ranks, (span.end() / u64::from(start)) as u32));
    }
    Ok(Group(across))
}

/// `across_stages`, for a group that a rank of `stage` uses.
pub fn stages(mesh: &Mesh, group: &Group, stage: u32) -> Checked<Group> {
    let across = across_stages(mesh, group)?;
    let last =
        across.0.iter().fold(stage, |last, span| last + (span.size - 1 - span.index(stage)) * span.stride);
    ensure!(last < mesh.pp, "group {group} reaches stage {last}, which does not exist");
    Ok(across)
}

/// Such ranks as `spans` name are all different: no two share a digit.
pub fn independent(spans: impl IntoIterator<Item = Span>) -> Checked<Group> {
    let mut spans: Vec<_> = spans.into_iter().filter(|span| !span.is_one()).collect();
    spans.sort();
    well_formed_group(&Group(spans.clone()))?;
    Ok(Group::of(spans))
}

pub fn slice_spans(slice: &Slice) -> impl Iterator<Item = Span> {
    slice.0.iter().map(|extent| extent.ranks)
}

/// The spans in which an op takes the rank's index.
pub fn spans(op: &Op) -> Vec<Span> {
    let mut spans = match op {
        Op::Embed { ranks, .. } | Op::EmbedGrad { ranks, .. } | Op::Piece { ranks, .. } => vec![*ranks],
        Op::Attention(op) => vec![op.shape.folded],
        Op::Fp8(crate::ops::op::Fp8::Attention(op)) => vec![op.shape.folded],
        Op::AttentionGrad(op) => vec![op.shape.folded],
        Op::Map(op) => op.padding.iter().map(|padding| padding.ranks).collect(),
        Op::Head(op) => vec![op.ranks],
        Op::Relay(op) => vec![op.ranks],
        Op::Ferry(op) => vec![op.nodes],
        Op::Experts(op) => vec![op.dispatch.ranks, op.dispatch.nodes],
        Op::Fp8(
            crate::ops::op::Fp8::MeasurePiece { shard, .. }
            | crate::ops::op::Fp8::QuantizePiece { shard, .. },
        ) => {
            vec![shard.shards]
        }
        Op::Muon(op) => op.spans(),
        Op::AdamW(op) => {
            op.part.iter().flat_map(|part| slice_spans(&part.slice).chain([part.shards])).collect()
        }
        Op::Zero { .. }
        | Op::Copy { .. }
        | Op::Add { .. }
        | Op::ColumnSum { .. }
        | Op::Matmul(_)
        | Op::Norm(_)
        | Op::NormGrad(_)
        | Op::Rope(_)
        | Op::RopeGrad(_)
        | Op::GatedMatmul { .. }
        | Op::GatedMatmulGrad { .. }
        | Op::Dequantize { .. }
        | Op::SumSquares { .. }
        | Op::ClipScale { .. }
        | Op::Routing(_)
        | Op::Fp8(_)
        | Op::Scale { .. }
        | Op::Columns { .. }
        | Op::LatentHeads(_)
        | Op::Convolve(_)
        | Op::Delta(_)
        | Op::Decode(_)
        | Op::Collective(_)
        | Op::Dropout { .. }
        | Op::Splice(_)
        | Op::Frame(_)
        | Op::Shuffle { .. } => Vec::new(),
    };
    spans.extend(op.mask().into_iter().flat_map(|mask| mask.ranks));
    spans
}

/// The ranks' slices cover the tensor, and each element is in one of them.
pub fn tiles(slice: &Slice) -> Checked {
    let shape: Vec<_> = slice.0.iter().map(|extent| extent.size).collect();
    ensure!((1..=3).contains(&shape.len()) && !shape.contains(&0), "its shape is {shape:?}");
    slice_spans(slice).try_for_each(well_formed)?;
    let mut padded = 1u64;
    for extent in &slice.0 {
        let (ranks, covered) = (extent.ranks.size, extent.local.saturating_mul(extent.ranks.size.into()));
        ensure!(covered >= extent.size, "{ranks} slices of {} do not cover {}", extent.local, extent.size);
        padded = padded.saturating_mul(covered);
    }
    ensure!(padded <= super::shapes::MAX_BYTES, "it is too large");
    independent(slice_spans(slice)).map(drop)
}
