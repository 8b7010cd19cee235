//! Gives the three GEMMs of each FP8 module quantised operands, with the summed dimension along their rows.
//!
//! Weights are quantised in the prepare phase, unless ZeRO 3 has them only while their unit runs. An activation that the
//! backward pass needs only for FP8 GEMMs is quantised for them at once, and saved so.

mod attention;
mod casts;
mod experts;
mod gather;
mod head;
mod producers;
mod tokens;

use shardwright_plan::op::{Matmul, Scales, Scaling};
use shardwright_plan::{DType, Op};
use shardwright_spec as spec;

use self::casts::{Casts, Use};
use crate::ir::{Graph, Home, OpId, ValueId};
use crate::{Context, Error};

/// What one of a module's tensors is to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TensorRole {
    Input,
    Weight,
    Gradient,
}

/// The first slot of a GEMM's weight, and the module's recipe, if that is FP8.
pub fn module(graph: &Graph, op: &Matmul<ValueId>) -> Option<(usize, spec::Fp8)> {
    let ((Home::Weight(slots), _) | (_, Home::Gradient(slots))) =
        (&graph.value(op.b).home, &graph.value(op.out).home)
    else {
        return None;
    };
    Some((slots[0], graph.slots[slots[0]].fp8?))
}

/// Returns the tensors under delayed scaling, in the order of their indices.
pub fn quantise(context: &Context, graph: &mut Graph) -> Result<Vec<(usize, TensorRole)>, Error> {
    let gemms = graph.ops().into_iter().filter_map(|id| {
        let Op::Matmul(op) = graph.op(id) else { return None };
        Some((id, module(graph, &op)?, op))
    });
    let (gemms, layout): (Vec<_>, _) = (gemms.collect(), context.layout);
    if graph.slots.iter().all(|slot| !slot.has_fp8()) {
        return Ok(Vec::new());
    }
    let mut casts = Casts::new(context, graph, gemms.iter().map(|(id, ..)| *id).collect());
    for (gemm, (slot, fp8), op) in gemms {
        let parts = match (op.transpose_a, op.transpose_b) {
            (false, true) => [TensorRole::Input, TensorRole::Weight],
            (false, false) => [TensorRole::Gradient, TensorRole::Weight],
            (true, _) => [TensorRole::Gradient, TensorRole::Input],
        };
        let uses = parts.map(|part| Use { gemm, slot, fp8, part });
        let out = casts.graph.shape(op.out);
        let transpose_a = op.transpose_a
            && casts.is_widest(uses[0], op.a)
            && casts.reads_untransposed(uses[0], out.row_count(), out.col_count());
        let (a, b) = (
            casts.operand(uses[0], op.a, op.transpose_a && !transpose_a)?,
            casts.operand(uses[1], op.b, !op.transpose_b)?,
        );
        let scalings = uses.map(|operand| operand.scaling().0);
        // A weight's gradient sums many terms that may share a sign, and a short accumulator would drop the late ones.
        let fast = scalings[0] == Scaling::Tensor && !op.transpose_a;
        let scales =
            Some(Scales { scalings, fast, a_factors: a.factors, b_factors: b.factors, packed: None });
        let product = Matmul { a: a.values, b: b.values, transpose_a, transpose_b: true, scales, ..op };
        casts.graph.replace(gemm, Op::Matmul(product));
        add_packing(casts.graph, gemm);
    }
    for id in casts.graph.ops() {
        match casts.graph.op(id) {
            Op::Attention(op) => attention::quantise(&mut casts, id, op)?,
            Op::Experts(op) => experts::quantise(&mut casts, id, op)?,
            Op::Head(op) => head::quantise(&mut casts, id, op)?,
            _ => {}
        }
    }
    tokens::cast_before_gathering(&mut casts);
    let delayed = casts.delayed;
    if layout.fusion {
        producers::fuse(graph, context.gpu.target());
    }
    Ok(delayed)
}

/// Gives an MXFP8 product room for its factors as cuBLASLt reads them.
fn add_packing(graph: &mut Graph, id: OpId) -> Option<()> {
    let (Op::Matmul(mut op), Op::Matmul(Matmul { scales: Some(scales), out, .. })) =
        (graph.op(id), graph.shaped(id))
    else {
        return None;
    };
    (scales.scalings[0] == Scaling::Runs32).then_some(())?;
    let [a, b] = scales.packed_factors(out);
    op.scales.as_mut()?.packed = Some(graph.scratch("packed_factors", DType::I32, a.rows + b.rows, a.cols));
    graph.replace(id, Op::Matmul(op));
    Some(())
}
