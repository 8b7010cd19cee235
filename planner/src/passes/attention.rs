//! Gives attention's gradient room to divide a group of heads, where too few key heads would leave the GPU idle.

use shardwright_plan::op::AttentionGrad;
use shardwright_plan::{DType, Op};

use crate::ir::{Axis, Graph, Shape};

pub fn share_groups(graph: &mut Graph) {
    for id in graph.ops() {
        let Op::AttentionGrad(op) = graph.op(id) else { continue };
        let (k, v) = (graph.shape(op.k), graph.shape(op.v));
        let shares = op.shape.shares(k.row_count());
        if shares > 1 && graph.dtype(op.k) == DType::Bf16 {
            let shape = Shape::new(&k.rows, &[Axis::Scratch.of(shares * (k.col_count() + v.col_count()))]);
            let partial_kv = graph.like(op.k, "key_partial_kv");
            graph.value_mut(partial_kv).shape = Some(shape);
            graph.replace(id, Op::AttentionGrad(AttentionGrad { partial_kv: Some(partial_kv), ..op }));
        }
    }
}
