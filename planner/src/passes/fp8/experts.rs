//! Gives routed experts their quantised weights. Their op casts the rows itself, since only it knows where they go.

use shardwright_plan::op::{EXPERT_RUN, Experts, ExpertsFp8, Ferry};
use shardwright_plan::{DType, Op};

use super::TensorRole;
use super::casts::{Casts, Use};
use crate::Error;
use crate::ir::{OpId, ValueId};

/// Nothing, unless its weights are FP8.
pub fn quantise(casts: &mut Casts, id: OpId, op: Experts<ValueId>) -> Result<(), Error> {
    let matrices = [op.gate.unwrap_or(op.up), op.up, op.down];
    let slots = matrices.map(|weight| casts.slot_of(weight));
    let recipes = slots.map(|slot| casts.graph.slots[slot].fp8);
    if recipes != [recipes[0]; 3] {
        return Err(Error::Invalid(
            "the routed experts' gate, up and down need one precision; set it for all of `mlp.experts`"
                .into(),
        ));
    }
    let Some(fp8) = recipes[0] else { return Ok(()) };
    if op.gate.is_none() || op.adapters.is_some() {
        let refusal = "FP8 for routed experts needs a gate, and no adapters on them; add `mlp.experts = bf16` to the `precision` section";
        return Err(Error::Invalid(refusal.into()));
    }
    let [hidden, width] = [op.up, op.down].map(|weight| casts.graph.shape(weight).col_count());
    if !(hidden.is_multiple_of(EXPERT_RUN) && width.is_multiple_of(EXPERT_RUN)) {
        return Err(Error::Invalid(format!(
            "FP8 for routed experts needs widths that are multiples of {EXPERT_RUN}, and a rank's experts are \
             {width} x {hidden}; lower etp, or add `mlp.experts = bf16` to the `precision` section"
        )));
    }
    let by = |matrix: usize, part| Use { gemm: id, slot: slots[matrix], fp8, part };
    let mut all = |transpose| {
        let mut one = |matrix, weight| casts.operand(by(matrix, TensorRole::Weight), weight, transpose);
        Ok::<_, Error>([one(0, matrices[0])?, one(1, op.up)?, one(2, op.down)?])
    };
    let (weights, transposed) = (all(false)?, op.gradients.is_some().then(|| all(true)).transpose()?);

    let rows = [
        by(0, TensorRole::Input),
        by(2, TensorRole::Input),
        by(2, TensorRole::Gradient),
        by(0, TensorRole::Gradient),
    ];
    let recipe = casts.inner(&rows[..if op.gradients.is_some() { 4 } else { 2 }]);
    let (sent, format) =
        op.gradients.as_ref().map_or((op.x, DType::E4m3), |own| (own.dy, recipe.gradient_format));
    for writer in casts.graph.writers(sent) {
        if let Op::Ferry(ferry) = casts.graph.op(writer) {
            casts.graph.replace(writer, Op::Ferry(Ferry { format: Some(format), ..ferry }));
        }
    }
    let fp8 = ExpertsFp8 { recipe, factors: weights.map(|weight| weight.factors), transposed };
    let [gate, up, down] = weights.map(|weight| weight.values);
    casts
        .graph
        .replace(id, Op::Experts(Experts { gate: Some(gate), up, down, fp8: Some(Box::new(fp8)), ..op }));
    Ok(())
}
