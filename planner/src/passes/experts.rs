//! Sizes the experts' rounds, and the memory that they keep and work in.

use shardwright_plan::op::Dispatch;
use shardwright_plan::{DType, Op};

use crate::ir::{Axis, Graph, Shape};

/// A round holds `imbalance` times a rank's even share of another's tokens. Without a bound, as for a sampler's
/// few rows, it is sent whole. `regathers` is as in `Experts`, where it can be.
pub fn size(graph: &mut Graph, imbalance: f64, regathers: bool) {
    for id in graph.ops() {
        if !matches!(graph.peek(id), Op::Experts(_) | Op::Ferry(_)) {
            continue;
        }
        let mut op = graph.op(id);
        let [saved, scratch] = match &mut op {
            Op::Experts(op) => {
                op.dispatch.capacity = capacity(op.dispatch, graph.shape(op.x).row_count(), imbalance);
                op.regathers = regathers && op.can_regather();
                op.dispatch.pads = imbalance.is_infinite();
                [op.saved, op.scratch]
            }
            Op::Ferry(op) => {
                op.pads = imbalance.is_infinite();
                [op.saved, op.scratch]
            }
            _ => continue,
        };
        graph.replace(id, op);
        let rounds = graph.shaped(id).rounds().expect("it is the same op");
        for (value, bytes) in [(saved, rounds.saved_bytes), (scratch, rounds.scratch_bytes)] {
            graph.value_mut(value).shape =
                Some(Shape::new(&[], &[Axis::Scratch.of(bytes / DType::F32.bytes())]));
        }
    }
}

fn capacity(dispatch: Dispatch, tokens: u64, imbalance: f64) -> u64 {
    ((dispatch.even(tokens) * imbalance).ceil() as u64).min(dispatch.worst(tokens))
}
