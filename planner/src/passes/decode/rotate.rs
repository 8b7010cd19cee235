//! Makes one op of the rotations before an attention, and leaves out the roundings around them. Those of queries and keys are
//! a quarter of the noise in a BF16 model's scores, and with so few tokens FP32 costs no time.

use std::collections::BTreeSet;

use shardwright_plan::op::{Attention, Decode, Matmul};
use shardwright_plan::{DType, Op};

use crate::ir::{Graph, Home, OpId, ValueId};
use crate::passes::fusion::sole_reader;
use crate::passes::schedule::needed_for;

pub fn join(graph: &mut Graph) {
    for id in
        graph.ops().into_iter().filter(|&id| matches!(graph.op(id), Op::Attention(_))).collect::<Vec<_>>()
    {
        join_before(graph, id);
    }
}

fn join_before(graph: &mut Graph, id: OpId) -> Option<()> {
    let Op::Attention(op) = graph.op(id) else { return None };
    let rotation = |value| {
        let &writer = graph.writers(value).first()?;
        if let Op::Rope(own) = graph.op(writer) { Some((writer, own)) } else { None }
    };
    let ((first, q), (second, k)) = (rotation(op.q)?, rotation(op.k)?);
    let before = needed_for(graph, [q.x, k.x, op.v].into_iter().flat_map(|x| graph.origins(x)).collect());
    (first != second && q.is_like(&k) && !before.contains(&first) && !before.contains(&second))
        .then_some(())?;

    let mut v = None;
    if let Some(products) = products(graph, [(q.x, first), (k.x, second), (op.v, id)], q.head_dim) {
        if products.contains(&op.v) {
            let out = graph.like(op.v, "v_rounded");
            graph.replace(id, Op::Attention(Attention { v: out, ..op }));
            v = Some([op.v, out]);
        }
        products.into_iter().for_each(|value| graph.value_mut(value).dtype = Some(DType::F32));
    }
    if sole_reader(graph, q.out).is_some() && op.sinks != Some(q.out) {
        graph.value_mut(q.out).dtype = Some(DType::F32);
    }
    graph.remove(first);
    graph.replace(second, Op::Decode(Decode::Rotate { q, k, v }));
    Some(())
}

/// The values that must have one type with the queries and the keys: their wholes, parts and addends. None unless they are
/// rounded results of products, which nothing else reads. `ends` are queries, keys and values, each with its reader.
fn products(graph: &Graph, ends: [(ValueId, OpId); 3], head_dim: u64) -> Option<BTreeSet<ValueId>> {
    let (mut found, mut open) = (BTreeSet::new(), vec![ends[0].0, ends[1].0]);
    while let Some(value) = open.pop() {
        if !found.insert(value) {
            continue;
        }
        let is_whole_heads = graph.shape(value).col_count().is_multiple_of(head_dim);
        let is_rounded = graph.value(value).home == Home::Temporary && graph.dtype(value) != DType::F32;
        (is_whole_heads && is_rounded).then_some(())?;
        open.extend(graph.whole(value).into_iter().chain(graph.parts(value)));
        let readers = graph.readers(value).into_iter().filter(|&reader| !ends.contains(&(value, reader)));
        for id in readers.chain(graph.writers(value)) {
            let Op::Matmul(Matmul { a, b, bias, addend, out, .. }) = graph.op(id) else { return None };
            (![Some(a), Some(b), bias].contains(&Some(value))).then_some(())?;
            open.extend(addend.into_iter().chain([out]));
        }
    }
    Some(found)
}
