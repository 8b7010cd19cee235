//! Sizes the experts' rounds, and the memory that they keep and work in.

use shardwright_plan::op::Dispatch;
use shardwright_plan::rounds::Rounds;
use shardwright_plan::{DType, Op};

use crate::ir::{Axis, Graph, Shape};

/// A round holds `imbalance` times a rank's even share of another's tokens. Without a bound, as for a sampler's
/// few rows, it is sent whole.
pub fn size(graph: &mut Graph, imbalance: f64) {
    for id in graph.ops() {
        let Op::Experts(mut op) = graph.op(id) else { continue };
        op.dispatch.capacity = capacity(op.dispatch, graph.shape(op.x).row_count(), imbalance);
        op.dispatch.pads = imbalance.is_infinite();
        graph.replace(id, Op::Experts(op.clone()));
        let Op::Experts(shaped) = graph.shaped(id) else { unreachable!("it is the same op") };
        let rounds = Rounds::of(&shaped);
        for (value, bytes) in [(op.saved, rounds.saved_bytes), (op.scratch, rounds.scratch_bytes)] {
            graph.value_mut(value).shape =
                Some(Shape::new(&[], &[Axis::Scratch.of(bytes / DType::F32.bytes())]));
        }
    }
}

fn capacity(dispatch: Dispatch, tokens: u64, imbalance: f64) -> u64 {
    ((dispatch.even(tokens) * imbalance).ceil() as u64).min(dispatch.worst(tokens))
}
