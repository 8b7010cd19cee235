//! Gives attention's gradient room: to divide a group of heads, where too few key heads would leave the GPU idle; and
//! with wide heads, to keep its scores from one kernel to the next. Gives both passes room for the library, where that is faster.

use shardwright_plan::op::{Attention, AttentionGrad, LongAttention};
use shardwright_plan::{BaseId, DType, Op, Tensor};

use crate::Context;
use crate::ir::{Axis, Graph, OpId, Shape};

pub fn add_scratch(context: &Context, graph: &mut Graph) {
    for id in graph.ops() {
        if context.gpu.target().library_attention && !context.layout.deterministic {
            add_long(graph, id, context.layout.seq);
        }
        let Op::AttentionGrad(op) = graph.peek(id) else { continue };
        let mut op = op.clone();
        if graph.dtype(op.k) != DType::Bf16 {
            continue;
        }
        let (k, v) = (graph.shape(op.k).clone(), graph.shape(op.v).col_count());
        let shares = op.shape.shares(k.row_count());
        op.partial_kv = (shares > 1).then(|| {
            let value = graph.like(op.k, "key_partial_kv");
            graph.value_mut(value).shape =
                Some(Shape::new(&k.rows, &[Axis::Scratch.of(shares * (k.col_count() + v))]));
            value
        });
        // The head's scratch is idle by then, so on its stage this adds nothing to the peak.
        let fits = |[rows, cols]: &[u64; 2]| {
            rows.saturating_mul(*cols) <= context.layout.head_scratch_bytes / DType::Bf16.bytes()
        };
        let is_tuned = context.gpu.target().wgmma && op.dropout.is_none();
        let pairs =
            op.shape.pairs(k.row_count(), v, context.layout.seq).filter(|shape| is_tuned && fits(shape));
        op.pairs = pairs.map(|[rows, cols]| graph.scratch("pairs", DType::Bf16, rows, cols));
        graph.replace(id, Op::AttentionGrad(op));
    }
}

fn add_long(graph: &mut Graph, id: OpId, seq: u64) -> Option<()> {
    let shaped = Some(graph.shaped(id)).filter(|op| LongAttention::suits(op, seq))?;
    let bytes = LongAttention::of(&shaped, Tensor::dense(BaseId(0), 0, DType::F32, 1, 1), seq)?.bytes;
    let long = Some(graph.scratch("long_documents", DType::F32, bytes / 256, 64));
    let op = match graph.op(id) {
        Op::Attention(op) => Op::Attention(Attention { long, ..op }),
        Op::AttentionGrad(op) => Op::AttentionGrad(AttentionGrad { long, ..op }),
        _ => return None,
    };
    graph.replace(id, op);
    Some(())
}
