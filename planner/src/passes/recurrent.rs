//! Sizes what the convolution and the delta rule keep and work in, once their types and shapes are a rank's.

use shardwright_plan::op::{Convolve, Delta};
use shardwright_plan::{DType, Op, Recompute};

use crate::ir::{Axis, Graph, Purpose, Shape};

/// The states are saved where nothing is recomputed, and where the rule itself runs again just before its gradient.
fn keep_states(graph: &mut Graph, policy: Recompute) {
    for id in graph.ops() {
        let Op::Delta(Delta { saved, gradients: Some(_), .. }) = *graph.peek(id) else { continue };
        let forward = graph.writers(saved)[0];
        let keeps_states = policy == Recompute::None || graph.step(forward).purpose == Purpose::Recompute;
        for own in [forward, id] {
            if let Op::Delta(op) = graph.op(own) {
                graph.replace(own, Op::Delta(Delta { keeps_states, ..op }));
            }
        }
    }
}

pub fn size(graph: &mut Graph, policy: Recompute) {
    keep_states(graph, policy);
    for id in graph.ops() {
        let op = graph.peek(id);
        let shaped = matches!(op, Op::Convolve(_) | Op::Delta(_)).then(|| graph.shaped(id));
        let (value, elements) = match (op, shaped) {
            (Op::Convolve(Convolve { scratch: Some(scratch), .. }), Some(Op::Convolve(shaped))) => {
                (*scratch, shaped.scratch_elements())
            }
            (Op::Delta(op), Some(Op::Delta(shaped))) => match &op.gradients {
                Some(gradients) => (gradients.scratch, shaped.memory().scratch_bytes / DType::F32.bytes()),
                None => (op.saved, shaped.memory().saved_bytes / DType::F32.bytes()),
            },
            _ => continue,
        };
        graph.value_mut(value).shape = Some(Shape::new(&[], &[Axis::Scratch.of(elements)]));
    }
}
