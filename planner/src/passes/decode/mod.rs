//! A unit's routine in a sampler: its forward graph over a pass's places, in which each mixer keeps a cache and the head
//! draws tokens.

mod latent;
mod rotate;
mod split;

use shardwright_plan::op::{
    Attention, Collective, CollectiveKind, Convolve, Decode, Delta, Draw, Head, HeadAdapter, MAX_TOP, Matmul,
    PAGE, Routing, RunPlace,
};
use shardwright_plan::{BaseRole, DType, Feed, Op, Pool, Tensor};

use super::lower::{Key, Lowering, Unbound};
use super::precision::Policy;
use super::schedule::{Section, needed_for, schedule};
use super::storage::Storage;
use super::{Checkpoint, experts, fused, memory};
use crate::base::bytes::align;
use crate::ir::{Graph, Home, Purpose};
use crate::model::units::Kind;
use crate::{Context, Error};

/// In the ops of training, over the trainer's `storage`.
pub fn forward(context: &Context, name: &str, kind: &Kind, storage: &Storage) -> Result<Unbound, Error> {
    let mut after = Checkpoint { kind: name, checks: false, log: None };
    let mut graph = fused(context, kind, &mut after)?;
    let own = Storage::of(context, &graph, Policy::of(context.layout));
    let joins_alike = |slots: &Vec<usize>| {
        let places = |of: &Storage| {
            let (bucket, first) = of.homes[&slots[0]];
            Vec::from_iter(
                slots.iter().map(|slot| (of.homes[slot].0 == bucket, of.homes[slot].1.wrapping_sub(first))),
            )
        };
        places(&own) == places(storage)
    };
    latent::absorb(&mut graph);
    keep_what_a_token_needs(&mut graph);
    rotate::join(&mut graph);
    split::norms(&mut graph);
    graph.sweep();
    if graph
        .values()
        .any(|value| matches!(&graph.value(value).home, Home::Weight(slots) if !joins_alike(slots)))
    {
        return Err(after.fault("sampler", "it joins weights that the trainer holds apart"));
    }
    // With room for the worst routing, no pass waits for the host.
    experts::size(&mut graph, f64::INFINITY, false);
    let timeline = schedule(&graph, false, kind.recompute, false);
    let memory = memory::place(&graph, &timeline, Default::default(), false);
    let mut routines =
        Lowering { graph: &graph, memory: &memory, storage }.routines(&format!("{name}.sampler"), &timeline);
    Ok(routines.remove(&Section::Forward).expect("a unit has an op"))
}

fn keep_what_a_token_needs(graph: &mut Graph) {
    let mut wanted =
        Vec::from_iter(graph.boundaries(BaseRole::Output).into_iter().flat_map(|(y, _)| graph.origins(y)));
    for id in graph.ops() {
        match graph.op(id) {
            Op::Head(head) if head.depth == 0 && head.gradients.is_none() => wanted.push(id),
            Op::Dropout { x, out, .. } => graph.replace(id, Op::Copy { x, out }),
            Op::Attention(op) => graph.replace(id, Op::Attention(Attention { dropout: None, ..op })),
            Op::Routing(Routing::Route { rule, logits, balance, live, choices, weights, .. }) => {
                let op = Routing::Route { rule, logits, balance, replay: None, live, choices, weights };
                graph.replace(id, Op::Routing(op));
            }
            _ => {}
        }
    }
    let needed = needed_for(graph, wanted);
    for id in graph.ops() {
        if needed.contains(&id) { graph.step_mut(id).purpose = Purpose::Forward } else { graph.remove(id) }
    }
    graph.sweep();
}

/// A window that no sequence outgrows is none.
pub fn window(op: &Attention, seq: u64) -> Option<u64> {
    op.shape.window.filter(|&window| window < seq)
}

pub struct Caches<'a> {
    pub seq: u64,
    pub sequences: u64,
    pub pools: &'a [Pool],
}

impl Caches<'_> {
    /// The routine of `forward`, with the ops of generation.
    pub fn give(&self, plain: &Unbound) -> Unbound {
        let mut wide = plain.clone();
        let mut ops = Vec::new();
        for (at, (op, label)) in plain.routine.ops.iter().zip(&plain.routine.labels).enumerate() {
            let own = match op {
                Op::Head(head) => draw(&mut wide, head),
                op => vec![self.cached(&mut wide, at, op).map_or(op.clone(), Op::Decode)],
            };
            ops.extend(own.into_iter().map(|op| (label, op)));
        }
        // Only the bases that are still used.
        let mut narrow = Unbound::new("", Section::Forward);
        narrow.routine.name = wide.routine.name;
        for (label, op) in ops {
            let op = op.map(|_, _, tensor| {
                let at = usize::from(tensor.base.0);
                let key = match wide.keys[at].clone() {
                    Key::Column(column, share) => Key::Feed(Feed::Column(column, share)),
                    key => key,
                };
                Tensor { base: narrow.base(key, wide.routine.bases[at].bytes), ..*tensor }
            });
            narrow.push(label, op);
        }
        narrow
    }

    fn cached(&self, routine: &mut Unbound, at: usize, op: &Op) -> Option<Decode> {
        let (Op::Attention(Attention { out, .. })
        | Op::Convolve(Convolve { out, .. })
        | Op::Delta(Delta { out, .. })) = *op
        else {
            return None;
        };
        let places = routine.dense(Key::Feed(Feed::Places), 0, DType::I32, out.rows, RunPlace::WORDS);
        let mut cache = |dtype, rows, cols| routine.dense(Key::Cache(at), 0, dtype, rows, cols);
        Some(match op.clone() {
            Op::Attention(op @ Attention { shape, positions, q, k, v, sinks, .. }) => {
                let pool = self.pools.iter().find(|pool| pool.window == window(&op, self.seq))?;
                // As `latent` leaves it.
                let own = out.cols / shape.heads * shape.kv_heads;
                let (v, cols) =
                    if v == k { (k.columns(k.cols - own, own), k.cols) } else { (v, k.cols + v.cols) };
                let cache = cache(v.dtype, pool.pages * PAGE, cols);
                let table = Key::Feed(Feed::Pages(pool.window));
                let pages = routine.dense(table, 0, DType::I32, self.sequences, self.seq.div_ceil(PAGE));
                Decode::Attention { shape, places, reach: positions, pages, q, k, v, sinks, cache, out }
            }
            Op::Convolve(Convolve { activation, x, weight, bias, .. }) => {
                let cache = cache(x.dtype, self.sequences, weight.elements());
                Decode::Convolve { activation, places, x, weight, bias, cache, out }
            }
            Op::Delta(Delta { key_dim, corrects, q, k, v, decay, beta, .. }) => {
                let cache = cache(DType::F32, self.sequences, v.cols * key_dim);
                Decode::Delta { key_dim, corrects, places, q, k, v, decay, beta, cache, out }
            }
            _ => return None,
        })
    }
}

/// Every rank gets all the logits, and draws the same tokens.
fn draw(routine: &mut Unbound, head: &Head) -> Vec<Op> {
    let (places, cols) = (head.x.rows, head.weight.rows);
    let mut scratch = |rows| {
        let key = Key::Own(BaseRole::Scratch);
        routine.dense(key.clone(), align(routine.bytes(&key)), DType::F32, rows, cols)
    };
    let (bias, own) = (head.bias.map(|bias| (bias, scratch(1))), scratch(places));
    let mut ops = Vec::from_iter(bias.map(|(x, out)| Op::Copy { x, out }));
    let product = Matmul {
        a: head.x,
        b: head.weight,
        transpose_a: false,
        transpose_b: true,
        bias: bias.map(|(_, wide)| wide),
        addend: None,
        accumulate: false,
        scales: None,
        out: own,
    };
    let adapted = |adapter: HeadAdapter| Matmul {
        a: adapter.x,
        b: adapter.weight,
        bias: None,
        addend: Some(own),
        ..product.clone()
    };
    // As `split` leaves it.
    ops.push(if head.x.cols == 2 * head.weight.cols {
        let Matmul { a: x, b: weight, bias, out, .. } = product;
        Op::Decode(Decode::SplitProduct { x, weight, bias, out, activated: None })
    } else {
        Op::Matmul(product.clone())
    });
    ops.extend(head.adapter.map(adapted).map(Op::Matmul));
    let logits = if head.ranks.is_one() { own } else { scratch(places * u64::from(head.ranks.size)) };
    let gather = Collective::new(CollectiveKind::AllGather, head.ranks.into(), Some(own), logits);
    ops.extend((logits != own).then_some(Op::Collective(gather)));
    let (vocab, temperature) = (head.vocab, head.rule.score_temperature());
    let mut feed = |feed, dtype, cols| routine.dense(Key::Feed(feed), 0, dtype, places, cols);
    let (draws, out) = (feed(Feed::Draws, DType::I32, Draw::WORDS), feed(Feed::Drawn, DType::F32, 2));
    ops.push(Op::Decode(Decode::Sample {
        vocab,
        temperature,
        transform: head.transform.clone(),
        draws,
        logits,
        out,
    }));
    let (counts, out) = (feed(Feed::TopCounts, DType::I32, 1), feed(Feed::Top, DType::F32, 2 * MAX_TOP));
    ops.push(Op::Decode(Decode::Top { vocab, temperature, counts, logits, out }));
    ops
}
