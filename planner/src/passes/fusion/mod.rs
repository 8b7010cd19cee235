//! Fusion, as a list of patterns over the forward and backward graph together. Each is tried at every op, in order.

mod formulas;
mod gated_norm;
mod join;
mod patterns;

use shardwright_plan::Op;

use crate::ir::{Graph, Home, OpId, ValueId};

pub struct Pattern {
    pub name: &'static str,
    pub description: &'static str,
    /// Rewrites the graph around an op, or gives None and leaves it as it was.
    rewrite: fn(&mut Graph, OpId) -> Option<()>,
    /// Whether an op of a plan, with this label, is the pattern's work.
    pub made: fn(&Op, &str) -> bool,
}

pub const PATTERNS: &[Pattern] = &[
    Pattern {
        name: "bias",
        description: "a bias is added by its GEMM",
        rewrite: patterns::bias,
        made: |op, _| matches!(op, Op::Matmul(op) if op.bias.is_some()),
    },
    Pattern {
        name: "joined_projections",
        description: "Q, K and V are one matrix, as are gate and up",
        rewrite: join::projections,
        made: |op, label| {
            matches!(op, Op::Matmul(_) | Op::GatedMatmul { .. })
                && (label.contains(".qkv") || label.contains(".gate_up"))
        },
    },
    Pattern {
        name: "residual",
        description: "a residual, or another term of a gradient, is added by a GEMM",
        rewrite: patterns::residual,
        made: |op, _| matches!(op, Op::Matmul(op) if op.addend.is_some()),
    },
    Pattern {
        name: "norm_residual",
        description: "a residual is added by the norm of a part's result",
        rewrite: patterns::norm_residual,
        made: |op, _| matches!(op, Op::Norm(op) if op.addend.is_some()),
    },
    Pattern {
        name: "residual_gradient",
        description: "a residual's gradient is added by the norm's",
        rewrite: patterns::residual_gradient,
        made: |op, _| matches!(op, Op::NormGrad(op) if op.addend.is_some()),
    },
    Pattern {
        name: "late_rounding",
        description: "attention's FP32 query gradient is rounded by the op that reads it",
        rewrite: patterns::late_rounding,
        made: |op, _| {
            matches!(op, Op::RopeGrad(op) if op.dy.dtype != op.dx.dtype)
                || matches!(op, Op::NormGrad(op) if op.dy.dtype != op.dx.dtype)
        },
    },
    Pattern {
        name: "qk_norm_rope",
        description: "QK norm and RoPE are one pass, as are their gradients",
        rewrite: patterns::qk_norm_rope,
        made: |op, _| {
            matches!(op, Op::Rope(op) if op.norm.is_some())
                || matches!(op, Op::RopeGrad(op) if op.norm.is_some())
        },
    },
    Pattern {
        name: "result_recomputed",
        description: "a formula's result is not saved: its gradient writes it again",
        rewrite: formulas::result_recomputed,
        made: |op, label| matches!(op, Op::GatedMatmulGrad { .. }) || label.ends_with(formulas::RECOMPUTED),
    },
    Pattern {
        name: "gated_norm",
        description: "a norm and the gate on its result are one pass, as are their gradients",
        rewrite: gated_norm::rewrite,
        made: |op, _| {
            matches!(op, Op::Norm(op) if op.gate.is_some())
                || matches!(op, Op::NormGrad(op) if op.gate.is_some())
        },
    },
    Pattern {
        name: "gated_matmul",
        description: "a gated activation and its gradient are the epilogues of GEMMs",
        rewrite: formulas::gated_matmul,
        made: |op, _| matches!(op, Op::GatedMatmul { .. } | Op::GatedMatmulGrad { .. }),
    },
];

pub fn fuse(graph: &mut Graph) {
    let mut ops = graph.ops();
    for pattern in PATTERNS {
        while ops.iter().any(|&id| (pattern.rewrite)(graph, id).is_some()) {
            graph.sweep();
            ops = graph.ops();
        }
    }
}

/// The one op that reads a temporary, if the value can vanish into it.
pub fn sole_reader(graph: &Graph, value: ValueId) -> Option<OpId> {
    match graph.readers(value)[..] {
        [reader] if is_alone(graph, value) => Some(reader),
        _ => None,
    }
}

/// Whether it is a temporary, and neither a whole nor a part.
fn is_alone(graph: &Graph, value: ValueId) -> bool {
    graph.value(value).home == Home::Temporary
        && graph.whole(value).is_none()
        && graph.parts(value).is_empty()
}

/// If `value` is read only by an addition: that op, its other operand and its result.
fn sole_sum(graph: &Graph, value: ValueId) -> Option<(OpId, ValueId, ValueId)> {
    let id = sole_reader(graph, value)?;
    let Op::Add { a, b, out } = *graph.peek(id) else { return None };
    (a != b).then_some((id, if a == value { b } else { a }, out))
}

/// Replaces two ops by one, which has the label of the first and runs in the place of the second.
fn absorb(graph: &mut Graph, first: OpId, second: OpId, op: Op<ValueId>) -> Option<()> {
    graph.step_mut(first).rank = graph.step(second).rank;
    graph.remove(second);
    graph.replace(first, op);
    Some(())
}
