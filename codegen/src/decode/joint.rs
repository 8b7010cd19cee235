//! Neighbouring ops that one launch does. A small pass takes as long as its chain of kernels, whatever they compute.

use shardwright_plan::op::{Matmul, Norm, NormKind, Rope};
use shardwright_plan::{BaseRole, Footprint, Op, Routine, Tensor};

use crate::base::kernels::is_vectorised;

fn meets(a: &Tensor, b: &Tensor) -> bool {
    a.base == b.base && Footprint::of(0, a).overlaps(&Footprint::of(0, b))
}

/// Op `at` and the next, if they start a run of rotations, as those of queries and keys are, and one launch can do both.
pub fn rotations(routine: &Routine, at: usize) -> Option<[&Rope; 2]> {
    let rope = |at: usize| if let Op::Rope(op) = routine.ops.get(at)? { Some(op) } else { None };
    let (first, second) = (rope(at)?, rope(at + 1)?);
    let kind = |op: &Rope| {
        let norm = op.norm.as_ref().map(|norm| (norm.eps, norm.offset, norm.weight.dtype));
        let types = [op.x, op.out].map(|own| (own.dtype, is_vectorised(&own)));
        (op.head_dim, op.interleaved, op.positions, op.table, norm, types)
    };
    let clashes = [(&first.out, &second.x), (&first.out, &second.out), (&second.out, &first.x)];
    let is_alone = at.checked_sub(1).and_then(rope).is_none();
    (is_alone && kind(first) == kind(second) && !clashes.iter().any(|(a, b)| meets(a, b)))
        .then_some([first, second])
}

/// The op before `at`, if it is a plain RMSNorm whose result the product reads, and whose input outlasts the product.
pub fn norm_before<'a>(
    routine: &'a Routine,
    at: usize,
    op: &Matmul,
    activated: Option<&Tensor>,
) -> Option<&'a Norm> {
    let Op::Norm(norm @ Norm { bias: None, addend: None, gate: None, .. }) =
        &routine.ops[at.checked_sub(1)?]
    else {
        return None;
    };
    let is_apart = |own: &Tensor| {
        !meets(own, &norm.x) && routine.bases[usize::from(own.base.0)].role != BaseRole::Output
    };
    let is_plain = norm.kind != NormKind::Layer && norm.weight.cols == norm.x.cols;
    let reads_once =
        norm.out == op.a && ![Some(op.b), op.addend].iter().flatten().any(|own| meets(own, &op.a));
    let in_vectors = is_vectorised(&norm.x) && is_vectorised(&norm.weight);
    (is_plain && reads_once && in_vectors && is_apart(&op.out) && activated.is_none_or(is_apart))
        .then_some(norm)
}
