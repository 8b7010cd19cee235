//! Gives the output layer its quantised weight. Its op casts each chunk itself.

use shardwright_plan::op::{Head, HeadFp8, Scaling};
use shardwright_plan::{DType, Op};

use super::TensorRole;
use super::casts::{Casts, Use};
use crate::Error;
use crate::ir::{Axis, Home, OpId, Shape, ValueId};

/// Nothing, unless its weight is FP8.
pub fn quantise(casts: &mut Casts, id: OpId, op: Head<ValueId>) -> Result<(), Error> {
    let slot = casts.slot_of(op.weight);
    let Some(fp8) = casts.graph.slots[slot].fp8 else { return Ok(()) };
    if op.adapter.is_some() {
        return Err(Error::Invalid(
            "FP8 for `lm` needs it to have no adapter; add `lm = bf16` to the `precision` section".into(),
        ));
    }
    let by = |part| Use { gemm: id, slot, fp8, part };
    let mut weight = |transpose| casts.operand(by(TensorRole::Weight), op.weight, transpose);
    let (weight, transposed) = (weight(false)?, op.gradients.is_some().then(|| weight(true)).transpose()?);
    let cast = [by(TensorRole::Input), by(TensorRole::Gradient)];
    let recipe = casts.inner(&cast[..1 + usize::from(op.gradients.is_some())]);
    // `head::size_chunks` sets its size.
    let scratch =
        casts.value("casts".into(), Home::Temporary, Shape::new(&[], &[Axis::Scratch.of(0)]), DType::F32);
    let shape = casts.graph.shape(op.weight);
    let (vocab, hidden) = (shape.row_count(), shape.col_count());
    // A bias's gradient is summed from the logits' in BF16.
    let in_place = op.bias.is_none()
        && vocab.is_multiple_of(Scaling::Tensor.run())
        && casts.reads_untransposed(by(TensorRole::Gradient), vocab, hidden);
    let fp8 = Some(Box::new(HeadFp8 { recipe, weight, transposed, in_place, scratch }));
    casts.graph.replace(id, Op::Head(Head { fp8, ..op }));
    Ok(())
}
