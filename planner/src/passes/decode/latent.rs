//! Latent attention over its small cache. Keys and values are linear in the latent, so their projection moves to the queries and
//! to the result, and all heads attend to the latent itself. An adapter on the projection adds its rank to the latent.

use shardwright_plan::Op;
use shardwright_plan::op::{Attention, AttentionShape, Decode, LatentHeads, Matmul, Rope};

use crate::ir::{Axis, Graph, Home, OpId, Shape, ValueId};
use crate::layout::WIDTH_MULTIPLE;

/// The widest head of the cached attention's kernel.
const MAX_WIDTH: u64 = 1024;

/// Leaves an attention whose `v` is its `k`, of which the values are the last columns. It keeps whole heads where those are
/// smaller, or where a layer has made them of more than products.
pub fn absorb(graph: &mut Graph) {
    for id in graph.ops() {
        if let Op::Attention(op) = graph.op(id) {
            absorb_one(graph, id, op);
        }
    }
}

/// The inputs and the weights of the products whose sum a value is.
fn terms(graph: &Graph, value: ValueId) -> Option<Vec<[ValueId; 2]>> {
    match graph.op(*graph.writers(value).first()?) {
        Op::Add { a, b, .. } => Some([terms(graph, a)?, terms(graph, b)?].concat()),
        Op::Matmul(Matmul { a, b, transpose_b: true, bias: None, addend, .. }) => {
            let earlier = addend.map_or(Some(Vec::new()), |addend| terms(graph, addend))?;
            let is_alone = matches!(&graph.value(b).home, Home::Weight(slots) if slots.len() == 1);
            is_alone.then(|| [earlier, vec![[a, b]]].concat())
        }
        _ => None,
    }
}

fn absorb_one(graph: &mut Graph, id: OpId, op: Attention<ValueId>) -> Option<()> {
    let Op::LatentHeads(whole) = graph.op(*graph.writers(op.q).first()?) else { return None };
    let LatentHeads { head_dim, interleaved, positions, table, queries, keys_values, shared, .. } = whole;
    let (terms, heads) = (terms(graph, keys_values)?, op.shape.heads);
    let cols = |value| graph.shape(value).col_count();
    let widths = Vec::from_iter([shared].into_iter().chain(terms.iter().map(|[x, _]| *x)).map(cols));
    let (turned, width) = (widths[0], widths.iter().sum::<u64>());
    let suits = [op.k, op.v] == [whole.k, whole.v]
        && terms.len() <= 2
        && widths.iter().all(|own| own.is_multiple_of(WIDTH_MULTIPLE))
        && width <= MAX_WIDTH.min(cols(op.k) + cols(op.v));
    suits.then_some(())?;

    let mut value = |name, cols| {
        let made = graph.like(queries, name);
        graph.value_mut(made).shape = Some(Shape::new(&graph.shape(queries).rows, &[Axis::Joined.of(cols)]));
        made
    };
    let parts = Vec::from_iter(widths.iter().map(|&own| value("latent_part", own)));
    let [plain, q, k, out] = [
        ("q_absorbed", heads * width),
        ("q", heads * width),
        ("latent", width),
        ("attended", heads * (width - turned)),
    ]
    .map(|(name, cols)| value(name, cols));
    graph.join(&parts, k);

    let rotate =
        |head_dim, x, out| Op::Rope(Rope { head_dim, interleaved, norm: None, positions, table, x, out });
    let (key_rows, weight, adapter) = (head_dim - turned, terms[0][1], terms.get(1).map(|[_, own]| *own));
    let project =
        |values, x, out| Op::Decode(Decode::Absorb { heads, key_rows, values, x, weight, adapter, out });
    let copies = terms.iter().zip(&parts[1..]).map(|(&[x, _], &out)| Op::Copy { x, out });
    let others = [
        rotate(turned, shared, parts[0]),
        project(false, queries, plain),
        rotate(width, plain, q),
        project(true, out, op.out),
    ];
    for own in copies.chain(others) {
        graph.add_beside(id, own);
    }
    let shape = AttentionShape { kv_heads: 1, head_dim: width, ..op.shape };
    graph.replace(id, Op::Attention(Attention { shape, q, k, v: k, out, ..op }));
    Some(())
}
