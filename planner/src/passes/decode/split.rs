//! Hands a norm of an FP32 residual stream to a gated MLP or the head in two BF16 terms. That reads no more weights, and
//! brings samples closer to their scores.
//!
//! Attention's inputs stay rounded. In the first layers a training pass rounds them the same way, so there the errors cancel.

use shardwright_plan::op::{Decode, Head, Norm};
use shardwright_plan::{DType, Op};

use crate::ir::{Graph, OpId};
use crate::passes::fusion::sole_reader;

pub fn norms(graph: &mut Graph) {
    for id in graph.ops() {
        split(graph, id);
    }
}

fn split(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Norm(Norm { kind, eps, x, weight, bias, addend: None, gate: None, out }) = graph.op(id) else {
        return None;
    };
    let (rows, cols) = (graph.shape(x).row_count(), graph.shape(x).col_count());
    let is_rounded = graph.dtype(x) == DType::F32 && graph.dtype(out) == DType::Bf16;
    let reader = sole_reader(graph, out).filter(|_| is_rounded && graph.shape(weight).col_count() == cols)?;
    let terms = graph.scratch("terms", DType::Bf16, rows, 2 * cols);
    let product = match graph.op(reader) {
        Op::GatedMatmul { formula, x, weight, gate_up, out: activated } if x == out => {
            let activated = Some((formula, activated));
            Op::Decode(Decode::SplitProduct { x: terms, weight, bias: None, out: gate_up, activated })
        }
        Op::Head(head) if head.x == out => Op::Head(Head { x: terms, ..head }),
        _ => return None,
    };
    graph.replace(id, Op::Decode(Decode::SplitNorm { kind, eps, x, weight, bias, out: terms }));
    graph.replace(reader, product);
    Some(())
}
