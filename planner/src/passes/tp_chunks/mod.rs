//! Hides a collective of tensor parallelism under the GEMM that makes its tokens or takes them: both go a chunk at a time, and one
//! chunk travels while the GEMM works on another.
//!
//! A gather in chunks gives the tokens in another order, which a scatter in chunks undoes. So under sequence parallelism only
//! ops that treat each token by itself may lie between the two, as an MLP's do. The weight gradients still take all tokens at once.

mod interleave;

use std::collections::BTreeSet;

use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{Mesh, Op};
use shardwright_spec::Recipe;

pub use self::interleave::interleave;
use self::interleave::{chunked, sites};
use crate::Context;
use crate::cost::time::Prices;
use crate::ir::{Axis, Graph, Home, OpId, ValueId};
use crate::passes::schedule::Timeline;
use crate::passes::token_chunks::divisible;

/// The counts that the cost model chooses from.
const COUNTS: [u32; 2] = [2, 4];
/// A chunk of fewer rows would leave too much of a GEMM's tiles empty.
const LEAST_ROWS: u64 = 1024;
/// Wider groups span nodes, and would give the verifier too many parts to follow.
const MOST_RANKS: u32 = 16;
/// The share of their time that the ops in chunks must be estimated to save.
const LEAST_GAIN: f64 = 0.05;

/// Gives the most chunks that they could have to the collectives that may have any. It comes before the passes that copy and cast them.
pub fn mark(context: &Context, graph: &mut Graph) {
    let layout = context.layout;
    let most = layout.tp_chunks.unwrap_or(COUNTS[COUNTS.len() - 1]);
    // The factors of a range of rows are no dense matrix.
    let has_runs = |slot: &crate::model::units::Slot| {
        slot.fp8.is_some_and(|fp8| matches!(fp8.recipe, Recipe::Blockwise { .. } | Recipe::Mxfp8))
    };
    let is_off = layout.chunk_tokens.is_some() || context.megatron || graph.slots.iter().any(has_runs);
    if layout.tp == 1 || most == 1 || is_off {
        return;
    }
    let own = |graph: &Graph, id| {
        let (op, wide) = wide_side(graph, id)?;
        let (rows, is_sum) = (graph.shape(wide).row_count(), op.kind == CollectiveKind::AllReduce);
        let parts = u64::from(most) * u64::from(if is_sum { 1 } else { layout.tp });
        let may_pay = rows >= LEAST_ROWS * u64::from(most) && layout.tp <= MOST_RANKS;
        let suits = rows.is_multiple_of(parts) && (may_pay || layout.tp_chunks.is_some());
        (suits && op.group == context.mesh().tensor().into()).then_some((is_sum, wide))
    };
    for id in graph.ops() {
        let members = match own(graph, id) {
            Some((true, _)) => vec![id],
            Some((false, wide)) => around(graph, wide).unwrap_or_default(),
            None => continue,
        };
        if members.iter().all(|&id| own(graph, id).is_some()) {
            members.into_iter().for_each(|id| set(graph, id, most));
        }
    }
}

/// A gather, a scatter or a sum of tokens, and its operand that has them all.
fn wide_side(graph: &Graph, id: OpId) -> Option<(&Collective<ValueId>, ValueId)> {
    let Op::Collective(op) = graph.peek(id) else { return None };
    let wide = match op.kind {
        CollectiveKind::AllGather | CollectiveKind::AllReduce => op.x.and(Some(op.out))?,
        CollectiveKind::ReduceScatter => op.x?,
        _ => return None,
    };
    matches!(graph.shape(wide).rows[..], [dim] if dim.axis == Axis::Tokens).then_some((op, wide))
}

/// The gathers and scatters that bound all that must have a value's order of tokens. None if something there needs their own order.
fn around(graph: &Graph, start: ValueId) -> Option<Vec<OpId>> {
    let (mut open, mut seen, mut bounds) = (vec![start], BTreeSet::new(), Vec::new());
    while let Some(value) = open.pop() {
        if !seen.insert(value) {
            continue;
        }
        (graph.value(value).home == Home::Temporary).then_some(())?;
        open.extend(graph.parts(value).into_iter().chain(graph.whole(value)));
        for id in graph.writers(value).into_iter().chain(graph.readers(value)) {
            if wide_side(graph, id)
                .is_some_and(|(op, wide)| wide == value && op.kind != CollectiveKind::AllReduce)
            {
                bounds.push(id);
                continue;
            }
            divisible(graph, id)?;
            let operands = graph.peek(id).operands().into_iter().map(|(.., &operand)| operand);
            open.extend(operands.filter(|&operand| graph.shape(operand).has(Axis::Tokens)));
        }
    }
    Some(bounds)
}

fn set(graph: &mut Graph, id: OpId, chunks: u32) {
    let Op::Collective(op) = graph.op(id) else { unreachable!("only collectives are marked") };
    graph.replace(id, Op::Collective(Collective { chunks, ..op }));
}

/// Gives the marked collectives the count that is estimated to be the quickest, unless the layout names one.
pub fn choose(context: &Context, graph: &mut Graph, timeline: &Timeline) {
    let is_marked = |&id: &OpId| matches!(graph.peek(id), Op::Collective(op) if op.chunks > 1);
    let marked = Vec::from_iter(timeline.0.iter().map(|&(_, id)| id).filter(is_marked));
    if marked.is_empty() || context.layout.tp_chunks.is_some() {
        return;
    }
    // Layouts that differ in their other sizes share this result.
    let mesh = Mesh { tp: context.layout.tp, ..Mesh::SINGLE };
    let prices = Prices { mesh, paired_lanes: 0, ..context.prices() };
    let mut seconds = [0.0; 1 + COUNTS.len()];
    let counts = || [1].into_iter().chain(COUNTS);
    for section in timeline.0.chunk_by(|a, b| a.0 == b.0).filter(|ops| ops.iter().any(|op| is_marked(&op.1)))
    {
        let ops = Vec::from_iter(section.iter().map(|&(_, id)| graph.apart(id)));
        for site in sites(&ops, (0..ops.len()).filter(|&at| is_marked(&section[at].1))) {
            for (sum, count) in seconds.iter_mut().zip(counts()) {
                let own = Vec::from_iter(chunked(&ops, &site, count).into_iter().map(|(_, op)| op));
                let hiding = if site.product.is_none() { &ops[site.ops.end..site.hidden_until] } else { &[] };
                *sum += prices.ops(&[&own[..], hiding].concat()).total();
            }
        }
    }
    seconds[0] *= 1.0 - LEAST_GAIN;
    let (_, best) =
        seconds.into_iter().zip(counts()).min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are counts");
    marked.into_iter().for_each(|id| set(graph, id, best));
}
