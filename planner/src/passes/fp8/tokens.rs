//! Tokens that are gathered only to be cast are cast first: each rank casts its own, and half as many bytes travel.
//! Under current scaling the ranks first exchange their amaxes. The bytes are those of casting the whole, so no result changes.

use shardwright_plan::op::{Cast, Collective, CollectiveKind, Fp8, Quantized, Scaling, Shuffle, Source};
use shardwright_plan::{DType, Op};

use super::casts::Casts;
use super::producers::Readers;
use crate::ir::{Axis, Graph, Home, OpId, Purpose, Shape, ValueId};

/// Casts that agree in this have the same bytes: the scaling, powers of two, the format, and the home of the amax.
type Recipe = (Scaling, bool, DType, Option<Home>);
/// A rank's own tokens, and their cast. The backward pass gathers that again.
type Piece = ((ValueId, Recipe), Quantized<ValueId>);

pub fn cast_before_gathering(casts: &mut Casts) {
    let mut pieces = Vec::new();
    for id in casts.graph.ops().into_iter().filter(|&id| casts.graph.peek(id).sends()).collect::<Vec<_>>() {
        rewrite(casts, id, &mut pieces);
    }
    casts.graph.sweep();
}

fn recipe(graph: &Graph, cast: &Cast<ValueId>) -> Option<Recipe> {
    // Runs along the tokens would need a second gather.
    (cast.scaling == Scaling::Tensor || cast.transposed.is_none()).then_some(())?;
    let format = graph.dtype(cast.plain.or(cast.transposed)?.values);
    Some((cast.scaling, cast.power_of_two, format, cast.amax.map(|amax| graph.value(amax).home.clone())))
}

fn rewrite(casts: &mut Casts, id: OpId, pieces: &mut Vec<Piece>) -> Option<()> {
    let Op::Collective(gather @ Collective { kind: CollectiveKind::AllGather, x: Some(own), out, .. }) =
        casts.graph.op(id)
    else {
        return None;
    };
    let readers = Readers::only_casts(casts.graph, out)?;
    let first = readers.casts[0].1.clone();
    let how @ (scaling, _, format, _) = &recipe(casts.graph, &first)?;
    let is_alike = readers.casts.iter().all(|(_, cast)| recipe(casts.graph, cast).as_ref() == Some(how));
    let has_whole_vectors =
        *scaling == Scaling::Tensor || casts.graph.shape(own).row_count().is_multiple_of(8);
    (is_alike && has_whole_vectors).then_some(())?;

    let (key, seen) = ((own, how.clone()), readers.casts.iter().find_map(|(_, cast)| cast.seen));
    // A unit's input is saved anyway.
    let may_share = seen.is_none() && casts.graph.value(own).home == Home::Temporary;
    let piece = pieces.iter().find(|known| may_share && known.0 == key).map(|known| known.1);
    let piece = piece.unwrap_or_else(|| {
        let amax = readers.measure.map(|_| amaxes(casts, id, own, &gather)).or(first.amax);
        let piece = casts.room(own, *scaling, *format, false);
        let cast = Cast { amax, seen, plain: Some(piece), transposed: None, ..first };
        let op = Fp8::Quantize { source: Source::Matrix { x: own }, cast, recomputed: None };
        casts.graph.add_beside(id, Op::Fp8(op));
        pieces.push((key, piece));
        piece
    });

    let mut whole = casts.room(out, *scaling, *format, false);
    if *scaling == Scaling::Tensor {
        whole.factors = piece.factors;
    } else {
        let (parts, stacked) = (gather.group.size(), gathered(casts, id, piece.factors, &gather));
        casts
            .graph
            .add_beside(id, Op::Shuffle { how: Shuffle::Unstack, parts, x: stacked, out: whole.factors });
    }
    casts
        .graph
        .replace(id, Op::Collective(Collective { x: Some(piece.values), out: whole.values, ..gather }));
    readers.measure.into_iter().for_each(|(measure, _)| casts.graph.remove(measure));
    for (reader, cast) in readers.casts {
        if let Some(out) = cast.transposed {
            casts.add(reader, Purpose::Recompute, Fp8::Transpose { scaling: *scaling, x: whole, out });
        }
        casts.graph.remove(reader);
        if let Some(Quantized { values, factors }) = cast.plain {
            casts.graph.merge(values, whole.values);
            casts.graph.merge(factors, whole.factors);
        }
    }
    Some(())
}

/// Those of each member's tokens.
fn amaxes(casts: &mut Casts, beside: OpId, own: ValueId, gather: &Collective<ValueId>) -> ValueId {
    let amax = casts.scalar(format!("{}.amax", casts.graph.value(own).name), Home::Temporary);
    let measure = Fp8::Measure { source: Source::Matrix { x: own }, amax: Some(amax), recomputed: None };
    casts.graph.add_beside(beside, Op::Fp8(measure));
    gathered(casts, beside, amax, gather)
}

/// Each member's `numbers`, one below the other.
fn gathered(casts: &mut Casts, beside: OpId, numbers: ValueId, like: &Collective<ValueId>) -> ValueId {
    let (own, name) = (casts.graph.shape(numbers), format!("{}.all_gather", casts.graph.value(numbers).name));
    let [rows, cols] = [own.row_count() * u64::from(like.group.size()), own.col_count()];
    let shape = Shape::new(&[Axis::Scratch.of(rows)], &[Axis::Scratch.of(cols)]);
    let all = casts.value(name, Home::Temporary, shape, DType::F32);
    let gather = Collective::new(CollectiveKind::AllGather, like.group.clone(), Some(numbers), all);
    casts.graph.add_beside(beside, Op::Collective(gather));
    all
}
