//! The patterns that put a formula into its gradient, or into the epilogue of a GEMM.

use shardwright_plan::Op;
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Map, Matmul};

use super::{absorb, sole_reader};
use crate::ir::{Graph, OpId, Purpose, ValueId};

/// The end of the label of a gradient that writes its formula's result too.
pub const RECOMPUTED: &str = " (and its result)";

/// A formula's result that only weight gradients would need saved is written again by the formula's own gradient.
pub fn result_recomputed(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Map(forward) = graph.peek(id) else { return None };
    let (&[result], Purpose::Forward) = (&forward.outputs[..], graph.step(id).purpose) else { return None };
    let mut readers = graph.readers(result);
    readers.retain(|&reader| graph.step(reader).purpose == Purpose::Backward);
    let is_weight_gradient =
        |&reader: &OpId| matches!(graph.peek(reader), Op::Matmul(Matmul { accumulate: true, .. }));
    (!readers.is_empty() && readers.iter().all(is_weight_gradient) && graph.whole(result).is_none())
        .then_some(())?;
    let (at, gradient) = graph.readers(forward.inputs[0].x).into_iter().find_map(|reader| {
        let (Op::Map(op), step) = (graph.op(reader), graph.step(reader)) else { return None };
        let is_own = step.purpose == Purpose::Backward
            && step.label == graph.step(id).label
            && op.cols == forward.cols;
        is_own.then(|| with_result(&op, forward)).flatten().map(|formula| (reader, Map { formula, ..op }))
    })?;
    let recomputed = graph.like(result, format!("{}*", graph.value(result).name));
    graph.replace(at, Op::Map(Map { outputs: [&gradient.outputs[..], &[recomputed]].concat(), ..gradient }));
    graph.step_mut(at).label += RECOMPUTED;
    readers.into_iter().for_each(|reader| graph.substitute(reader, result, recomputed));
    Some(())
}

/// The gradient's formula with the forward result after its other outputs, if it reads all that this needs.
fn with_result(gradient: &Map<ValueId>, forward: &Map<ValueId>) -> Option<Formula> {
    let places = forward.inputs.iter().map(|input| gradient.inputs.iter().position(|own| own == input));
    let places: Vec<_> = places.collect::<Option<_>>()?;
    Some(Formula::of(gradient.inputs.len(), |builder, inputs| {
        let mut results = builder.call(&gradient.formula, inputs);
        let recomputed =
            builder.call(&forward.formula, &Vec::from_iter(places.iter().map(|&place| inputs[place])));
        results.insert(gradient.outputs.len(), recomputed[0]);
        results
    }))
}

pub fn gated_matmul(graph: &mut Graph, id: OpId) -> Option<()> {
    let (op, inputs) = graph.plain_map(id)?;
    if let (&[gate, up], &[out], Purpose::Forward) = (&inputs[..], &op.outputs[..], graph.step(id).purpose) {
        let gate_up = graph.halves_of(gate, up)?;
        let (product, Matmul { a: x, b: weight, .. }) = plain_product(graph, gate_up, true)?;
        return absorb(graph, product, id, Op::GatedMatmul { formula: op.formula, x, weight, gate_up, out });
    }
    let (&[gate, up, dy], &[dgate, dup, ref recomputed @ ..]) = (&inputs[..], &op.outputs[..]) else {
        return None;
    };
    let (gate_up, dgate_up) = (graph.halves_of(gate, up)?, graph.halves_of(dgate, dup)?);
    let forward = graph.writers(gate_up).into_iter().find_map(|writer| match graph.op(writer) {
        Op::GatedMatmul { formula, .. } => Some(Map::plain(formula, op.cols, [gate, up], Vec::new())),
        _ => None,
    })?;
    let (product, Matmul { a, b: weight, .. }) =
        sole_reader(graph, dy).and(plain_product(graph, dy, false))?;
    // The op always writes the forward result, even if a frozen down projection has no use for it.
    let (formula, out) = match *recomputed {
        [out] => (op.formula, out),
        [] => (with_result(&op, &forward)?, graph.like(dy, "activation*")),
        _ => return None,
    };
    absorb(graph, product, id, Op::GatedMatmulGrad { formula, dy: a, weight, gate_up, dgate_up, out })
}

/// The GEMM that writes `value`, if it does nothing else, stays out of FP8, and reads whole vectors.
fn plain_product(graph: &Graph, value: ValueId, transpose_b: bool) -> Option<(OpId, Matmul<ValueId>)> {
    let &id = graph.writers(value).first()?;
    let Op::Matmul(op @ Matmul { transpose_a: false, bias: None, addend: None, accumulate: false, .. }) =
        graph.op(id)
    else {
        return None;
    };
    let in_vectors = graph.shape(op.a).col_count().is_multiple_of(crate::layout::WIDTH_MULTIPLE);
    (op.transpose_b == transpose_b && in_vectors && crate::passes::fp8::module(graph, &op).is_none())
        .then_some((id, op))
}
