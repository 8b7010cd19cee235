//! Holds the residual stream in FP32 in the forward pass. Its roundings are most of the noise in a BF16 model's scores,
//! since each stays in the stream to the end. Its gradient keeps the compute type.

use std::collections::BTreeSet;

use shardwright_plan::op::{Matmul, Norm};
use shardwright_plan::{Access, BaseRole, DType, Op};

use crate::base::bytes::align;
use crate::ir::{Graph, Home, OpId, Purpose, ValueId};

/// `narrow` is the compute type.
pub fn widen(graph: &mut Graph, narrow: DType) {
    let [input, output] =
        [BaseRole::Input, BaseRole::Output].map(|role| graph.find(&Home::Boundary(role, 0)));
    let mut stream = BTreeSet::from_iter(input);
    if let Some(output) = output {
        follow(graph, output, &mut stream, &mut BTreeSet::new());
        stream.insert(output);
    }
    for &value in &stream {
        make_room(graph, value);
        graph.value_mut(value).dtype = Some(DType::F32);
        if let Some(writer) = graph.writers(value).pop().filter(|&writer| !writes_any(graph, writer, &stream))
        {
            let own = rounded(graph, value, narrow);
            write_apart(graph, writer, own, value, &stream);
        }
    }
    stream.into_iter().for_each(|value| round_for_readers(graph, value, narrow));
}

/// The operands that an op's result is a sum or a formula of.
fn terms(op: &Op<ValueId>) -> Vec<ValueId> {
    match *op {
        Op::Add { a, b, .. } => vec![a, b],
        Op::Copy { x, .. } => vec![x],
        Op::Matmul(Matmul { addend, .. }) | Op::Norm(Norm { addend, .. }) => Vec::from_iter(addend),
        Op::Map(ref op) if op.sums.is_empty() => op.inputs.iter().map(|input| input.x).collect(),
        _ => Vec::new(),
    }
}

/// Adds the values by which `value` has something of `stream` among its terms, and says whether it has.
fn follow(
    graph: &Graph,
    value: ValueId,
    stream: &mut BTreeSet<ValueId>,
    seen: &mut BTreeSet<ValueId>,
) -> bool {
    if seen.insert(value) && graph.whole(value).is_none() && graph.parts(value).is_empty() {
        for term in graph.writers(value).into_iter().flat_map(|writer| terms(&graph.op(writer))) {
            if follow(graph, term, stream, seen) {
                stream.insert(value);
            }
        }
    }
    stream.contains(&value)
}

/// Moves what a unit takes or gives after `value`, which is about to grow.
fn make_room(graph: &mut Graph, value: ValueId) {
    let Home::Boundary(role, _) = graph.value(value).home else { return };
    let elements = graph.shape(value).row_count().saturating_mul(graph.shape(value).col_count());
    let [before, after] =
        [graph.dtype(value), DType::F32].map(|own| align(elements.saturating_mul(own.bytes())));
    for (other, offset) in graph.boundaries(role).into_iter().filter(|own| own.0 != value) {
        graph.value_mut(other).home = Home::Boundary(role, offset.saturating_add(after - before));
    }
}

/// Whether the op can give FP32.
fn writes_any(graph: &Graph, id: OpId, stream: &BTreeSet<ValueId>) -> bool {
    match graph.op(id) {
        Op::Add { .. } | Op::Copy { .. } | Op::Map(_) => true,
        Op::Matmul(Matmul { addend, bias: None, .. }) | Op::Norm(Norm { addend, .. }) => {
            addend.is_some_and(|addend| stream.contains(&addend))
        }
        _ => false,
    }
}

/// Has an op give `narrow`, and another make `wide` of it. That one also takes over the adding of the stream.
fn write_apart(graph: &mut Graph, id: OpId, narrow: ValueId, wide: ValueId, stream: &BTreeSet<ValueId>) {
    graph.substitute(id, wide, narrow);
    match graph.op(id) {
        Op::Matmul(op @ Matmul { addend: Some(a), .. }) if stream.contains(&a) => {
            graph.replace(id, Op::Matmul(Matmul { addend: None, ..op }));
            graph.add_beside(id, Op::Add { a, b: narrow, out: wide });
        }
        _ => _ = graph.add_beside(id, Op::Copy { x: narrow, out: wide }),
    }
}

/// Gives a rounded copy to the ops that cannot read FP32.
fn round_for_readers(graph: &mut Graph, wide: ValueId, narrow: DType) {
    let reads_any = |op: &Op<ValueId>, field| match (op, field) {
        (Op::Add { .. } | Op::Copy { .. } | Op::Map(_), _) | (Op::Norm(_) | Op::NormGrad(_), "x") => true,
        (Op::Matmul(Matmul { out, .. }) | Op::Norm(Norm { out, .. }), "addend") => {
            graph.dtype(*out) == DType::F32
        }
        _ => false,
    };
    let narrow_fields = |id| {
        let op = graph.op(id);
        let fields =
            op.operands().into_iter().filter(|&(_, access, &value)| access == Access::Read && value == wide);
        let fields = Vec::from_iter(fields.map(|(field, ..)| field).filter(|field| !reads_any(&op, *field)));
        (!fields.is_empty()).then_some((id, fields))
    };
    let readers = Vec::from_iter(graph.readers(wide).into_iter().filter_map(narrow_fields));
    let Some(&(first, _)) = readers.first() else { return };
    let out = rounded(graph, wide, narrow);
    let cast = graph.add_beside(first, Op::Copy { x: wide, out });
    graph.step_mut(cast).purpose = Purpose::Forward;
    for (id, fields) in readers {
        graph.replace(
            id,
            graph.op(id).map(|field, _, &value| if fields.contains(&field) { out } else { value }),
        );
    }
}

fn rounded(graph: &mut Graph, wide: ValueId, narrow: DType) -> ValueId {
    let value = graph.like(wide, format!("{}_{narrow}", graph.value(wide).name));
    graph.value_mut(value).dtype = Some(narrow);
    value
}
