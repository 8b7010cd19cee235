//! Makes one op of the rotations before an attention.

use shardwright_plan::Op;
use shardwright_plan::op::Decode;

use crate::ir::{Graph, OpId};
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
    let before = needed_for(graph, [q.x, k.x].into_iter().flat_map(|x| graph.origins(x)).collect());
    let is_apart = first != second && !before.contains(&first) && !before.contains(&second);
    (is_apart && q.is_like(&k) && graph.dtype(q.x) == graph.dtype(k.x)).then_some(())?;
    graph.remove(first);
    graph.replace(second, Op::Decode(Decode::Rotate { q, k }));
    Some(())
}
