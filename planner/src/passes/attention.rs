//! Gives attention's gradient room: to divide a group of heads, where too few key heads would leave the GPU idle; and
//! with wide heads, to keep its scores from one kernel to the next.

use shardwright_plan::{DType, Op};

use crate::Context;
use crate::ir::{Axis, Graph, Shape};

pub fn add_scratch(context: &Context, graph: &mut Graph) {
    for id in graph.ops() {
        let Op::AttentionGrad(mut op) = graph.op(id) else { continue };
        if graph.dtype(op.k) != DType::Bf16 {
            continue;
        }
        let (k, v) = (graph.shape(op.k).clone(), graph.shape(op.v).col_count());
        let mut scratch = |name: &str, shape| {
            let value = graph.like(op.k, name);
            graph.value_mut(value).shape = Some(shape);
            value
        };
        let shares = op.shape.shares(k.row_count());
        op.partial_kv = (shares > 1).then(|| {
            scratch("key_partial_kv", Shape::new(&k.rows, &[Axis::Scratch.of(shares * (k.col_count() + v))]))
        });
        // The head's scratch is idle by then, so on its stage this adds nothing to the peak.
        let fits = |[rows, cols]: &[u64; 2]| {
            rows.saturating_mul(*cols) <= context.layout.head_scratch_bytes / DType::Bf16.bytes()
        };
        let is_tuned = context.gpu.target().wgmma && op.dropout.is_none();
        op.pairs =
            op.shape.pairs(k.row_count(), v, context.layout.seq).filter(|shape| is_tuned && fits(shape)).map(
                |[rows, cols]| {
                    scratch("pairs", Shape::new(&[Axis::Scratch.of(rows)], &[Axis::Scratch.of(cols)]))
                },
            );
        graph.replace(id, Op::AttentionGrad(op));
    }
}
