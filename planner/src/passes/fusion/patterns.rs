//! The patterns that fold an op into its neighbour, to save a pass over the activations.

use shardwright_plan::Op;
use shardwright_plan::op::{HeadNorm, Matmul, Norm, NormGrad, NormKind, Rope, RopeGrad};

use super::{absorb, sole_reader, sole_sum};
use crate::ir::{Graph, OpId, ValueId};

pub fn bias(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Matmul(op @ Matmul { bias: None, accumulate: false, .. }) = graph.peek(id) else { return None };
    let (sum, bias, out) = sole_sum(graph, op.out).filter(|&(_, other, _)| is_row(graph, other))?;
    absorb(graph, id, sum, Op::Matmul(Matmul { bias: Some(bias), out, ..op.clone() }))
}

pub fn residual(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Matmul(op @ Matmul { addend: None, accumulate: false, .. }) = graph.peek(id) else { return None };
    let (sum, addend, out) = sole_sum(graph, op.out).filter(|&(_, other, _)| !is_row(graph, other))?;
    absorb(graph, id, sum, Op::Matmul(Matmul { addend: Some(addend), out, ..op.clone() }))
}

pub fn norm_residual(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Norm(op @ Norm { addend: None, .. }) = graph.peek(id) else { return None };
    let (sum, addend, out) = sole_sum(graph, op.out).filter(|&(_, other, _)| !is_row(graph, other))?;
    absorb(graph, id, sum, Op::Norm(Norm { addend: Some(addend), out, ..op.clone() }))
}

pub fn residual_gradient(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::NormGrad(op @ NormGrad { addend: None, .. }) = graph.peek(id) else { return None };
    let (sum, addend, dx) = sole_sum(graph, op.dx)?;
    let op = Op::NormGrad(NormGrad { addend: Some(addend), dx, ..op.clone() });
    graph.remove(sum);
    graph.replace(id, op);
    Some(())
}

pub fn late_rounding(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Copy { x, out } = *graph.peek(id) else { return None };
    let reader = sole_reader(graph, out)?;
    let (Op::RopeGrad(RopeGrad { dy, .. }) | Op::NormGrad(NormGrad { dy, .. })) = *graph.peek(reader) else {
        return None;
    };
    (dy == out).then(|| {
        graph.remove(id);
        graph.substitute(reader, out, x);
    })
}

pub fn qk_norm_rope(graph: &mut Graph, id: OpId) -> Option<()> {
    let head_norm = |graph: &Graph, kind, eps, weight, head_dim| {
        let per_head = matches!(graph.shape(weight).cols[..], [dim] if dim.size == head_dim);
        (kind != NormKind::Layer && per_head).then_some(HeadNorm {
            eps,
            offset: kind == NormKind::OffsetRms,
            weight,
        })
    };
    if let Op::Norm(norm) = graph.peek(id) {
        let reader = sole_reader(graph, norm.out).filter(|_| norm.bias.or(norm.addend).is_none())?;
        let Op::Rope(rope @ Rope { norm: None, .. }) = graph.peek(reader) else { return None };
        let fused = Some(head_norm(graph, norm.kind, norm.eps, norm.weight, rope.head_dim)?);
        return absorb(graph, reader, id, Op::Rope(Rope { norm: fused, x: norm.x, ..rope.clone() }));
    }
    let Op::RopeGrad(rope @ RopeGrad { norm: None, .. }) = graph.peek(id) else { return None };
    let reader = sole_reader(graph, rope.dx)?;
    let Op::NormGrad(NormGrad { kind, eps, x, weight, addend: None, dx, partials, .. }) = *graph.peek(reader)
    else {
        return None;
    };
    let norm = Some(head_norm(graph, kind, eps, weight, rope.head_dim)?);
    absorb(graph, id, reader, Op::RopeGrad(RopeGrad { norm, x: Some(x), dx, partials, ..rope.clone() }))
}

fn is_row(graph: &Graph, value: ValueId) -> bool {
    graph.shape(value).rows.is_empty()
}
