//! Sizes what the convolution and the delta rule keep and work in, once their types and shapes are a rank's.

use shardwright_plan::op::Convolve;
use shardwright_plan::{DType, Op};

use crate::ir::{Axis, Graph, Shape};

pub fn size(graph: &mut Graph) {
    for id in graph.ops() {
        let op = graph.op(id);
        let shaped = matches!(op, Op::Convolve(_) | Op::Delta(_)).then(|| graph.shaped(id));
        let (value, elements) = match (op, shaped) {
            (Op::Convolve(Convolve { scratch: Some(scratch), .. }), Some(Op::Convolve(shaped))) => {
                (scratch, shaped.scratch_elements())
            }
            (Op::Delta(op), Some(Op::Delta(shaped))) => match op.gradients {
                Some(gradients) => (gradients.scratch, shaped.memory().scratch_bytes / DType::F32.bytes()),
                None => (op.saved, shaped.memory().saved_bytes / DType::F32.bytes()),
            },
            _ => continue,
        };
        graph.value_mut(value).shape = Some(Shape::new(&[], &[Axis::Scratch.of(elements)]));
    }
}
