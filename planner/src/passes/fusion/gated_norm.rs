//! The pattern that joins an RMSNorm to a formula of its result and one other value, so that its result is never stored.

use shardwright_plan::Op;
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Gate, GateGrad, Norm, NormGrad, NormKind};

use super::{absorb, is_alone, sole_reader};
use crate::ir::{Graph, OpId, Purpose, ValueId};

pub fn rewrite(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Norm(norm @ Norm { bias: None, addend: None, gate: None, .. }) = graph.peek(id) else {
        return None;
    };
    let (norm, normed) = (norm.clone(), norm.out);
    (norm.kind != NormKind::Layer && is_alone(graph, normed)).then_some(())?;
    let (forward, backward): (Vec<_>, Vec<_>) =
        graph.readers(normed).into_iter().partition(|&id| graph.step(id).purpose == Purpose::Forward);
    let (&[reader], [] | [_]) = (&forward[..], &backward[..]) else { return None };
    let (map, inputs) = graph.plain_map(reader)?;
    let (&[first, second], &[out]) = (&inputs[..], &map.outputs[..]) else { return None };
    let gate = if first == normed { second } else { first };
    let formula = reordered(&map.formula, &inputs, &[normed, gate], &[0])?;
    if let [map] = backward[..] {
        let (own, op) = gradient(graph, map, &norm, gate)?;
        absorb(graph, map, own, Op::NormGrad(op));
    }
    absorb(graph, id, reader, Op::Norm(Norm { gate: Some(Gate { formula, x: gate }), out, ..norm }))
}

/// The norm's gradient, and what it becomes with the formula's gradient `id` in it.
fn gradient(
    graph: &Graph,
    id: OpId,
    norm: &Norm<ValueId>,
    gate: ValueId,
) -> Option<(OpId, NormGrad<ValueId>)> {
    let (map, inputs) = graph.plain_map(id)?;
    let (at, own, op) = map.outputs.iter().enumerate().find_map(|(at, &output)| {
        let reader = sole_reader(graph, output)?;
        let Op::NormGrad(op @ NormGrad { addend: None, gate: None, .. }) = graph.op(reader) else {
            return None;
        };
        let is_own =
            (op.kind, op.eps, op.x, op.weight, op.dy) == (norm.kind, norm.eps, norm.x, norm.weight, output);
        is_own.then_some((at, reader, op))
    })?;
    let &dy = inputs.iter().find(|&&input| input != norm.out && input != gate)?;
    let order = Vec::from_iter([at].into_iter().chain((0..map.outputs.len()).filter(|&other| other != at)));
    let (dx, out) = match order[1..] {
        [dx] => (map.outputs[dx], None),
        [dx, out] => (map.outputs[dx], Some(map.outputs[out])),
        _ => return None,
    };
    let formula = reordered(&map.formula, &inputs, &[norm.out, gate, dy], &order)?;
    Some((own, NormGrad { dy, gate: Some(GateGrad { formula, x: gate, dx, out }), ..op }))
}

/// A formula of `given` as one of `wanted`, with its outputs in the `order` of their places.
fn reordered(formula: &Formula, given: &[ValueId], wanted: &[ValueId], order: &[usize]) -> Option<Formula> {
    let places = given.iter().map(|value| wanted.iter().position(|own| own == value));
    let places: Vec<_> = places.collect::<Option<_>>()?;
    Some(Formula::of(wanted.len(), |builder, inputs| {
        let results = builder.call(formula, &Vec::from_iter(places.iter().map(|&place| inputs[place])));
        order.iter().map(|&at| results[at]).collect()
    }))
}
