//! Causal attention by square blocks of one document, with a running softmax. `stats` holds each query's
//! log-sum-exp, from which the gradient computes a block's probabilities again. Tokens are counted by their places in
//! the micro-batch, of which a rank's queries may be only some.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::Share;
use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape, Mask};

use super::Checked;
use super::dropout::Lane;
use super::math::{add_to, combine, dot, exp, larger, tanh, update, vectorised};
use super::matmul::{Factor, multiply};
use super::memory::{View, pieces};
use super::sums::rows_of;
use super::tile::Tile;

const BLOCK: usize = 64;

type Tokens = Range<usize>;

#[derive(Clone, Copy)]
struct Geometry {
    heads: usize,
    /// Query heads to a key head.
    group: usize,
    head_dim: usize,
    value_dim: usize,
    scale: f32,
    cap: Option<f32>,
    window: usize,
    /// The queries are `run` places from each of these, as far as there are places.
    starts: [usize; 2],
    run: usize,
    rank: u32,
}

impl Geometry {
    fn of(shape: AttentionShape, values: View, rank: u32) -> Self {
        let tokens = values.rows();
        let (starts, run) = if shape.folded.is_one() {
            ([0, tokens], tokens)
        } else {
            let [low, high] = Share { folded: shape.folded, ..Share::ALL }.places(tokens as u64, rank);
            ([low.start as usize, high.start as usize], (low.end - low.start) as usize)
        };
        Geometry {
            heads: shape.heads as usize,
            group: (shape.heads / shape.kv_heads) as usize,
            head_dim: shape.head_dim as usize,
            value_dim: values.cols() / shape.kv_heads as usize,
            scale: shape.scale,
            cap: shape.cap,
            window: shape.window.unwrap_or(u64::MAX).min(tokens as u64) as usize,
            starts,
            run,
            rank,
        }
    }

    fn dropout<'a>(self, mask: &Option<Mask<View<'a>>>, head: usize) -> Option<Lane<'a>> {
        mask.as_ref().and_then(|mask| Lane::of(mask, mask.run(self.rank) as usize * self.heads + head))
    }

    /// The blocks of a document's queries.
    fn queries(self, document: &Tokens) -> impl Iterator<Item = Tokens> + use<> {
        let runs = self.starts.map(|start| start.max(document.start)..(start + self.run).min(document.end));
        runs.into_iter().flat_map(|run| pieces(run, BLOCK))
    }

    /// The rows that hold a block of queries.
    fn rows(self, queries: &Tokens) -> Range<usize> {
        let run = usize::from(queries.start >= self.starts[1]);
        let first = queries.start - self.starts[run] + run * self.run;
        first..first + queries.len()
    }

    fn query_head<'a>(self, view: View<'a>, queries: &Tokens, head: usize) -> View<'a> {
        block(view, &self.rows(queries), head, self.heads)
    }

    /// Of keys or values.
    fn head<'a>(self, view: View<'a>, tokens: &Tokens, head: usize) -> View<'a> {
        block(view, tokens, head, self.heads / self.group)
    }

    /// Whether any of the queries sees any of the keys, both being blocks of one document.
    fn meet(self, queries: &Tokens, keys: &Tokens) -> bool {
        keys.start < queries.end && queries.start + 1 < keys.end + self.window
    }
}

fn block<'a>(view: View<'a>, rows: &Tokens, head: usize, heads: usize) -> View<'a> {
    let width = view.cols() / heads;
    view.block(rows.clone(), head * width..(head + 1) * width)
}

/// The part of `wanted` that lies in `block`, counted from the block's start.
#[inline(always)]
fn within(block: &Tokens, wanted: Tokens) -> Range<usize> {
    let place = |token: usize| token.clamp(block.start, block.end) - block.start;
    place(wanted.start)..place(wanted.end)
}

#[inline(always)]
fn fill_outside(values: &mut [f32], kept: Range<usize>, value: f32) {
    values[..kept.start].fill(value);
    values[kept.end..].fill(value);
}

pub fn documents(positions: View) -> Checked<Vec<Tokens>> {
    let mut documents: Vec<Tokens> = Vec::new();
    for token in 0..positions.rows() {
        match (positions.index(token), documents.last_mut()) {
            (0, _) => documents.push(token..token + 1),
            (position, Some(last)) if position == last.len() => last.end += 1,
            _ => return Err(format!("`positions[{token}]` neither starts a document nor continues one")),
        }
    }
    Ok(documents)
}

/// Calls `f(tiles, document, block, head)` on all threads.
fn for_each_block<T: Default, Blocks: Iterator<Item = Tokens>>(
    documents: &[Tokens],
    blocks: impl Fn(&Tokens) -> Blocks,
    heads: usize,
    f: impl Fn(&mut T, &Tokens, &Tokens, usize) + Sync,
) {
    let blocks = documents.iter().flat_map(|tokens| blocks(tokens).map(move |block| (tokens, block)));
    let blocks: Vec<_> = blocks.collect();
    (0..heads * blocks.len()).into_par_iter().for_each_init(T::default, |tiles, task| {
        let (document, block) = &blocks[task % blocks.len()];
        f(tiles, document, block, task / blocks.len());
    });
}

pub fn forward(op: &Attention<View>, rank: u32) -> Checked {
    let geometry = Geometry::of(op.shape, op.v, rank);
    let Geometry { heads, group, value_dim, scale, cap, window, .. } = geometry;
    let (documents, blocks) = (documents(op.positions)?, |document: &Tokens| geometry.queries(document));
    // A query is a column of each tile, so the softmax needs no sums across the lanes of a vector.
    for_each_block(&documents, blocks, heads, |tiles: &mut [Tile; 4], document, queries, head| {
        let ([q, scores, out, spare], width) = (tiles, queries.len());
        q.load_transposed(geometry.query_head(op.q, queries, head));
        out.shape(value_dim, width).fill(0.0);
        // The lowest finite number, so that a query that sees no key of a block subtracts no infinity.
        let (mut top, mut total) = ([f32::MIN; BLOCK], [0.0; BLOCK]);
        if let Some(sinks) = op.sinks {
            top.iter_mut().zip(geometry.rows(queries)).for_each(|(top, row)| *top = sinks.get(row, head));
            total.fill(1.0);
        }
        for keys in pieces(document.clone(), BLOCK).filter(|keys| geometry.meet(queries, keys)) {
            let k = spare.widened(geometry.head(op.k, &keys, head / group));
            multiply(
                scores.shape(keys.len(), width).view(),
                Factor::plain(k),
                Factor::plain(q.view()),
                false,
            );
            update(scores, move |score| score * scale);
            cap.inspect(|&cap| update(scores, move |score| cap * tanh(score / cap)));
            for (key, row) in keys.clone().zip(scores.chunks_exact_mut(width)) {
                fill_outside(row, within(queries, key..key + window), f32::NEG_INFINITY);
            }
            softmax_step(scores, out, &mut top[..width], &mut total[..width]);
            if let Some(lane) = geometry.dropout(&op.dropout, head) {
                for (col, query) in queries.clone().enumerate() {
                    let (factor, column) = (lane.factors(query), scores.iter_mut().skip(col).step_by(width));
                    column
                        .zip(keys.clone())
                        .for_each(|(weight, key)| *weight *= factor(query.wrapping_sub(key)));
                }
            }
            let v = spare.widened(geometry.head(op.v, &keys, head / group));
            multiply(out.view(), Factor::transposed(v), Factor::plain(scores.view()), true);
        }
        out.chunks_exact_mut(width).for_each(|row| combine(row, &total, |out, total| out / total));
        spare.load_transposed(out.view()).store(geometry.query_head(op.out, queries, head));
        combine(&mut top[..width], &total, |top, total| top + total.ln());
        op.stats.store(head, geometry.rows(queries).start, &top[..width]);
    });
    Ok(())
}

/// Raises each column's `top` to cover `scores`, rescales `total` and `out` to it, and turns the scores into weights.
fn softmax_step(scores: &mut [f32], out: &mut [f32], top: &mut [f32], total: &mut [f32]) {
    let (width, mut shrink) = (top.len(), [0.0; BLOCK]);
    shrink[..width].copy_from_slice(top);
    scores.chunks_exact(width).for_each(|row| combine(top, row, larger));
    combine(&mut shrink, top, |old, new| exp(old - new));
    for row in out.chunks_exact_mut(width).chain([&mut *total]) {
        combine(row, &shrink, |value, shrink| value * shrink);
    }
    for row in scores.chunks_exact_mut(width) {
        combine(
            row,
            top,
            #[inline(always)]
            |score, top| exp(score - top),
        );
        add_to(total, row);
    }
}

#[derive(Default)]
struct GradientTiles {
    /// The transposes of the keys and values in hand.
    k: Tile,
    v: Tile,
    probabilities: Tile,
    dscores: Tile,
    dk: Tile,
    dv: Tile,
    spare: Tile,
}

struct Backward<'a> {
    op: &'a AttentionGrad<View<'a>>,
    geometry: Geometry,
}

impl Backward<'_> {
    fn take_keys(&self, tiles: &mut GradientTiles, keys: &Tokens, kv_head: usize) {
        tiles.k.load_transposed(self.geometry.head(self.op.k, keys, kv_head));
        tiles.v.load_transposed(self.geometry.head(self.op.v, keys, kv_head));
    }

    /// The probabilities of the keys in hand after any dropout, and the gradient of `q kᵀ`. A query is a row.
    fn scores(&self, tiles: &mut GradientTiles, queries: &Tokens, keys: &Tokens, head: usize) {
        let (op, Geometry { scale, cap, window, .. }) = (self.op, self.geometry);
        let GradientTiles { k, v, probabilities, dscores, spare, .. } = tiles;
        for (out, left, right) in [(&mut *probabilities, op.q, k), (&mut *dscores, op.dy, v)] {
            let left = Factor::plain(spare.widened(self.geometry.query_head(left, queries, head)));
            multiply(out.shape(queries.len(), keys.len()).view(), left, Factor::plain(right.view()), false);
        }
        let lane = self.geometry.dropout(&op.dropout, head);
        let rows = probabilities.chunks_exact_mut(keys.len()).zip(dscores.chunks_exact_mut(keys.len()));
        for ((query, row), (probabilities, dscores)) in
            queries.clone().zip(self.geometry.rows(queries)).zip(rows)
        {
            let (lse, delta) = (op.stats.get(head, row), op.scratch.get(head, row));
            let seen = within(keys, (query + 1).saturating_sub(window)..query + 1);
            let factor = lane.map(|lane| lane.factors(query));
            vectorised! {
                for (key, (p, ds)) in keys.clone().zip(probabilities.iter_mut().zip(&mut *dscores)) {
                    let kept = factor.as_ref().map_or(1.0, |factor| factor(query.wrapping_sub(key)));
                    let (score, slope) = cap.map_or((*p * scale, scale), |cap| {
                        let share = tanh(*p * scale / cap);
                        (cap * share, scale * (1.0 - share * share))
                    });
                    let probability = exp(score - lse);
                    (*p, *ds) = (probability * kept, probability * (*ds * kept - delta) * slope);
                }
                fill_outside(probabilities, seen.clone(), 0.0);
                fill_outside(dscores, seen, 0.0);
            }
        }
    }

    fn add_to_dq(&self, tiles: &mut GradientTiles, queries: &Tokens, keys: &Tokens, head: usize) {
        let k = tiles.spare.widened(self.geometry.head(self.op.k, keys, head / self.geometry.group));
        let dq = self.geometry.query_head(self.op.dq, queries, head);
        multiply(dq, Factor::plain(tiles.dscores.view()), Factor::plain(k), true);
    }

    /// Writes `dk` and `dv` of a block, and adds its share to `dq` if asked.
    fn key_block(
        &self,
        tiles: &mut GradientTiles,
        document: &Tokens,
        keys: &Tokens,
        kv_head: usize,
        dq: bool,
    ) {
        let Backward { op, geometry } = *self;
        self.take_keys(tiles, keys, kv_head);
        tiles.dk.shape(keys.len(), geometry.head_dim).fill(0.0);
        tiles.dv.shape(keys.len(), geometry.value_dim).fill(0.0);
        for head in kv_head * geometry.group..(kv_head + 1) * geometry.group {
            for queries in geometry.queries(document).filter(|queries| geometry.meet(queries, keys)) {
                self.scores(tiles, &queries, keys, head);
                let GradientTiles { probabilities, dscores, dk, dv, spare, .. } = tiles;
                for (out, left, right) in [(dv, probabilities, op.dy), (dk, dscores, op.q)] {
                    let right = Factor::plain(spare.widened(geometry.query_head(right, &queries, head)));
                    multiply(out.view(), Factor::transposed(left.view()), right, true);
                }
                if dq {
                    self.add_to_dq(tiles, &queries, keys, head);
                }
            }
        }
        tiles.dk.store(geometry.head(op.dk, keys, kv_head));
        tiles.dv.store(geometry.head(op.dv, keys, kv_head));
    }

    fn query_block(&self, tiles: &mut GradientTiles, document: &Tokens, queries: &Tokens, head: usize) {
        for keys in pieces(document.clone(), BLOCK).filter(|keys| self.geometry.meet(queries, keys)) {
            self.take_keys(tiles, &keys, head / self.geometry.group);
            self.scores(tiles, queries, &keys, head);
            self.add_to_dq(tiles, queries, &keys, head);
        }
    }
}

pub fn backward(op: &AttentionGrad<View>, rank: u32) -> Checked {
    let (documents, geometry) = (documents(op.positions)?, Geometry::of(op.shape, op.v, rank));
    let Geometry { heads, group, value_dim, window, .. } = geometry;
    // The softmax's gradient subtracts `dy · out` from each of a query's scores.
    rows_of(op.out).for_each_init(<[Tile; 2]>::default, |[out, dy], token| {
        let out = out.load(op.out.row_range(token..token + 1)).chunks_exact(value_dim);
        let dy = dy.load(op.dy.row_range(token..token + 1)).chunks_exact(value_dim);
        out.zip(dy).enumerate().for_each(|(head, (out, dy))| op.scratch.store(head, token, &[dot(out, dy)]));
        for (head, [sinks, dsinks]) in
            op.sinks.into_iter().flat_map(|both| (0..heads).map(move |head| (head, both)))
        {
            let share = exp(sinks.get(token, head) - op.stats.get(head, token));
            dsinks.store(token, head, &[-share * op.scratch.get(head, token)]);
        }
    });
    op.dq.zero();

    // One task for each document and key head needs five products a block. Where such tasks are too few for the
    // threads, `dq` gets a pass of its own, for seven. Both ways add the same terms in the same order.
    let (pass, kv_heads) = (Backward { op, geometry }, heads / group);
    let work = documents.iter().map(|document| document.len() * document.len().min(window));
    let (longest, all) = (work.clone().max().unwrap_or(0), work.sum::<usize>() * kv_heads);
    if 5 * longest * rayon::current_num_threads() <= 7 * all {
        let tasks = (0..documents.len() * kv_heads).into_par_iter();
        tasks.for_each_init(GradientTiles::default, |tiles, task| {
            let (document, kv_head) = (&documents[task / kv_heads], task % kv_heads);
            pieces(document.clone(), BLOCK)
                .for_each(|keys| pass.key_block(tiles, document, &keys, kv_head, true));
        });
    } else {
        let (keys, queries) = (
            |document: &Tokens| pieces(document.clone(), BLOCK),
            |document: &Tokens| geometry.queries(document),
        );
        for_each_block(&documents, keys, kv_heads, |tiles, document, keys, kv_head| {
            pass.key_block(tiles, document, keys, kv_head, false)
        });
        for_each_block(&documents, queries, heads, |tiles, document, queries, head| {
            pass.query_block(tiles, document, queries, head)
        });
    }
    Ok(())
}
