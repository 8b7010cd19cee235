//! The gated delta rule and its gradients, a token at a time, as its contract has it.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::op::{Delta, DeltaGradients};

use super::math::dot;
use super::memory::{View, pieces};

/// The gradient keeps a state for each run of this many tokens, and computes those within one run again.
const RUN: usize = 32;

pub fn delta(op: &Delta<View>) {
    let (tokens, key_heads) = (op.v.rows(), op.k.cols() / op.key_dim as usize);
    let starts = (0..tokens).filter(|&token| token == 0 || op.positions.index(token) == 0);
    let bounds: Vec<_> = starts.chain([tokens]).collect();
    (0..(bounds.len() - 1) * key_heads).into_par_iter().for_each(|task| {
        let (document, key_head) = (bounds[task / key_heads]..bounds[task / key_heads + 1], task % key_heads);
        let group = op.beta.cols() / key_heads;
        let [q, k] = [op.q, op.k].map(|x| Units::of(op, x, document.clone(), key_head));
        let heads = (key_head * group..(key_head + 1) * group).map(|index| Head {
            op,
            index,
            first: document.start,
            q: &q,
            k: &k,
            value_dim: op.v.cols() / op.beta.cols(),
            scale: if op.corrects { 1.0 / (op.key_dim as f32).sqrt() } else { 1.0 },
        });
        let Some(gradients) = &op.gradients else { return heads.for_each(|head| head.forward()) };
        let mut sums = [vec![0.0; q.values.len()], vec![0.0; k.values.len()]];
        heads.for_each(|head| head.backward(gradients, &mut sums));
        let [dq, dk] = sums;
        q.backward(dq, gradients.dqueries.row_range(document.clone()), key_head);
        k.backward(dk, gradients.dkeys.row_range(document), key_head);
    });
}

fn add_scaled(sum: &mut [f32], by: f32, x: &[f32]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += by * x);
}

/// One head of a document's queries or keys, each divided by its length if the rule `corrects`.
struct Units {
    corrects: bool,
    width: usize,
    values: Vec<f32>,
    factors: Vec<f32>,
}

impl Units {
    fn of(op: &Delta<View>, x: View, document: Range<usize>, head: usize) -> Self {
        let (corrects, width) = (op.corrects, op.key_dim as usize);
        let mut values = vec![0.0; document.len() * width];
        let shorten = |(row, token): (&mut [f32], usize)| {
            x.load(token, head * width, row);
            let factor = if corrects { 1.0 / (dot(row, row) + Delta::EPS).sqrt() } else { 1.0 };
            row.iter_mut().for_each(|value| *value *= factor);
            factor
        };
        let factors = values.chunks_mut(width).zip(document).map(shorten).collect();
        Units { corrects, width, values, factors }
    }

    fn row(&self, token: usize) -> &[f32] {
        &self.values[token * self.width..][..self.width]
    }

    fn backward(&self, mut gradients: Vec<f32>, out: View, head: usize) {
        for (token, row) in gradients.chunks_mut(self.width).enumerate() {
            let along = if self.corrects { dot(row, self.row(token)) } else { 0.0 };
            add_scaled(row, -along, self.row(token));
            row.iter_mut().for_each(|value| *value *= self.factors[token]);
            out.store(token, head * self.width, row);
        }
    }
}

/// One head of values in one document. Tokens count from the document's start.
struct Head<'a> {
    op: &'a Delta<View<'a>>,
    index: usize,
    first: usize,
    q: &'a Units,
    k: &'a Units,
    value_dim: usize,
    scale: f32,
}

impl Head<'_> {
    fn tokens(&self) -> Range<usize> {
        0..self.k.factors.len()
    }

    fn read(&self, all: View, token: usize) -> Vec<f32> {
        let mut row = vec![0.0; self.value_dim];
        all.load(self.first + token, self.index * self.value_dim, &mut row);
        row
    }

    /// What the state is multiplied by, and beta.
    fn gates(&self, token: usize) -> (f32, f32) {
        let [decay, beta] = [self.op.decay, self.op.beta].map(|all| all.get(self.first + token, self.index));
        (libm::expf(decay), beta)
    }

    /// Adds `by` times `stateᵀ x`.
    fn recall(&self, sum: &mut [f32], by: f32, state: &[f32], x: &[f32]) {
        state.chunks(self.value_dim).zip(x).for_each(|(row, x)| add_scaled(sum, by * x, row));
    }

    /// Adds `by` times `x yᵀ`.
    fn write(&self, state: &mut [f32], by: f32, x: &[f32], y: &[f32]) {
        state.chunks_mut(self.value_dim).zip(x).for_each(|(row, x)| add_scaled(row, by * x, y));
    }

    /// Takes the state past a token, and returns how far the token's value was from what the state recalled.
    fn step(&self, state: &mut [f32], token: usize) -> Vec<f32> {
        let ((kept, beta), key, mut miss) =
            (self.gates(token), self.k.row(token), self.read(self.op.v, token));
        state.iter_mut().for_each(|value| *value *= kept);
        if self.op.corrects {
            self.recall(&mut miss, -1.0, state, key);
        }
        self.write(state, beta, key, &miss);
        miss
    }

    fn forward(&self) {
        let mut state = vec![0.0; self.k.width * self.value_dim];
        for token in self.tokens() {
            self.step(&mut state, token);
            let mut out = vec![0.0; self.value_dim];
            self.recall(&mut out, self.scale, &state, self.q.row(token));
            self.op.out.store(self.first + token, self.index * self.value_dim, &out);
        }
    }

    /// Adds to the gradients of the unit queries and keys.
    fn backward(&self, gradients: &DeltaGradients<View>, [dq, dk]: &mut [Vec<f32>; 2]) {
        let mut state = vec![0.0; self.k.width * self.value_dim];
        let (mut dstate, mut runs) = (state.clone(), Vec::new());
        for run in pieces(self.tokens(), RUN) {
            runs.push((run.clone(), state.clone()));
            run.for_each(|token| _ = self.step(&mut state, token));
        }
        for (run, mut state) in runs.into_iter().rev() {
            let steps: Vec<_> =
                run.map(|token| (token, state.clone(), self.step(&mut state, token))).collect();
            for (token, before, miss) in steps.into_iter().rev() {
                let ((kept, beta), dy) = (self.gates(token), self.read(gradients.dy, token));
                let (key, mut dwritten) = (self.k.row(token), vec![0.0; self.value_dim]);
                self.write(&mut dstate, self.scale, self.q.row(token), &dy);
                self.recall(&mut dwritten, 1.0, &dstate, key);
                let dv: Vec<_> = dwritten.iter().map(|value| beta * value).collect();
                let recalled = f32::from(self.op.corrects);
                let rows = [&state, &before, &dstate].map(|all| all.chunks(self.value_dim));
                let [afters, befores, dstates] = rows;
                for (at, ((after, before), dstate)) in
                    (token * key.len()..).zip(afters.zip(befores).zip(dstates))
                {
                    dq[at] += self.scale * dot(after, &dy);
                    dk[at] += beta * dot(dstate, &miss) - recalled * kept * dot(before, &dv);
                }
                self.write(&mut dstate, -recalled, key, &dv);
                dstate.iter_mut().for_each(|value| *value *= kept);
                let place = self.first + token;
                gradients.ddecay.store(place, self.index, &[dot(&dstate, &before)]);
                gradients.dbeta.store(place, self.index, &[dot(&dwritten, &miss)]);
                self.op.out.store(place, self.index * self.value_dim, &dv);
                state = before;
            }
        }
    }
}
