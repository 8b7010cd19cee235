//! The ops of generation: those that mix tokens, over a cache that lasts from pass to pass, and the choice of a token.
//!
//! A pass holds runs of consecutive tokens, at most one of each sequence. No result depends on the other runs, or on where
//! a sequence was cut into runs. An idle place gets zeros.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::ops::op::{AttentionShape, NormKind, Rope};
use crate::{Access, Tensor};

/// The tokens of a page of keys and values.
pub const PAGE: u64 = 16;
/// The most of a place's likeliest tokens that can be asked for.
pub const MAX_TOP: u64 = 64;

/// A row of `places`, which is dense I32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RunPlace {
    /// Its row of page tables and of states. None for an idle place.
    pub sequence: Option<u32>,
    pub position: u32,
    /// In a run's first place: the row of states that it starts from, if not from zeros; and its length, which is
    /// elsewhere 0.
    pub source: Option<u32>,
    pub length: u32,
}

impl RunPlace {
    pub const WORDS: u64 = 4;
    pub const IDLE: Self = RunPlace { sequence: None, position: 0, source: None, length: 0 };

    pub fn words(self) -> [u32; 4] {
        [self.sequence.unwrap_or(u32::MAX), self.position, self.source.unwrap_or(u32::MAX), self.length]
    }

    pub fn of([sequence, position, source, length]: [u32; 4]) -> Self {
        let [sequence, source] = [sequence, source].map(|row| (row != u32::MAX).then_some(row));
        RunPlace { sequence, position, source, length }
    }
}

/// A row of `draws`, which is dense I32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Draw {
    None,
    /// Only this token's log-probability is wanted.
    Given(u32),
    /// Token `t` has the weight `exp((z[t] - max z) / temperature)`. The `top_k` heaviest are kept, and of those the
    /// fewest that hold `top_p` of their weight; so is any as heavy as a kept one. The winner has the most weight for its
    /// `-ln(1 - u)`, where `u` is the high half of output `t` of SplitMix64 from `key`, plus a half, over 2^32.
    /// At a temperature of 0 it is the first of the likeliest.
    Random {
        temperature: f32,
        top_k: u32,
        top_p: f32,
        key: u64,
    },
}

impl Draw {
    pub const WORDS: u64 = 8;

    pub fn words(self) -> [u32; 8] {
        match self {
            Draw::None => [0; 8],
            Draw::Given(token) => [1, token, 0, 0, 0, 0, 0, 0],
            Draw::Random { temperature, top_k, top_p, key } => {
                [2, top_k, temperature.to_bits(), top_p.to_bits(), key as u32, (key >> 32) as u32, 0, 0]
            }
        }
    }

    pub fn of([kind, number, temperature, top_p, low, high, ..]: [u32; 8]) -> Self {
        let ([temperature, top_p], key) =
            ([temperature, top_p].map(f32::from_bits), u64::from(high) << 32 | u64::from(low));
        match kind {
            1 => Draw::Given(number),
            2 => Draw::Random { temperature, top_k: number, top_p, key },
            _ => Draw::None,
        }
    }
}

/// Each `cache` is dense, and its arrangement within a row is the back end's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "decode", rename_all = "snake_case")]
pub enum Decode<T = Tensor> {
    /// Stores each place's `k` and `v`, and then does as `Attention` does, with `reach` for its `positions`. Position `p`
    /// of a sequence has the row `PAGE pages[sequence, p / PAGE] + p % PAGE` of `cache`, of `k.cols + v.cols`. Where
    /// there is one key head and `v` is its last columns, a row can be `k` alone.
    Attention {
        shape: AttentionShape,
        places: T,
        reach: T,
        pages: T,
        q: T,
        k: T,
        v: T,
        sinks: Option<T>,
        cache: T,
        out: T,
    },
    /// Fused. Two rotations that are alike.
    Rotate { q: Rope<T>, k: Rope<T> },
    /// As `Norm`, over whole rows. `out` (BF16) is twice as wide as `x`: the result, and then what its rounding left.
    SplitNorm { kind: NormKind, eps: f32, x: T, weight: T, bias: Option<T>, out: T },
    /// `out = (the sum of x's halves) weightᵀ + bias`. With `activated` it has no `bias`, and goes on as `GatedMatmul` does.
    SplitProduct { x: T, weight: T, bias: Option<T>, out: T, activated: Option<(Formula, T)> },
    /// As `Convolve`. A sequence's row of `cache` has its last inputs, `weight.cols` for each column.
    Convolve { activation: Formula, places: T, x: T, weight: T, bias: Option<T>, cache: T, out: T },
    /// As `Delta`. A sequence's row of `cache` (F32) has its states.
    Delta { key_dim: u64, corrects: bool, places: T, q: T, k: T, v: T, decay: T, beta: T, cache: T, out: T },
    /// Moves latent attention's projection of keys and values to its two ends. The projection is `weight`, and then the columns
    /// of any `adapter`. Each of its `heads` has `key_rows` rows for keys, and the rest for values.
    ///
    /// A head of `out` is what follows the first `key_rows` elements of that of `x`, and then those times the rows for keys.
    /// With `values`, it is the rows for values times the head of `x`.
    Absorb { heads: u64, key_rows: u64, values: bool, x: T, weight: T, adapter: Option<T>, out: T },
    /// `logits` (dense F32) has all places' rows for one part of the vocabulary, and then for the next. They become
    /// `z`, as in `Head`. `out` (dense F32) gets each place's token, and its entry of `log softmax(z / temperature)`.
    Sample { vocab: u64, temperature: f32, transform: Option<Formula>, draws: T, logits: T, out: T },
    /// After `Sample`. A place's row of `out` (dense F32) gets a token and its log-probability for each of its `counts`
    /// (I32) likeliest tokens, the lower id first among equals, and then zeros.
    Top { vocab: u64, temperature: f32, counts: T, logits: T, out: T },
}

impl<T> Decode<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Decode::Attention { .. } => "cached_attention",
            Decode::Rotate { .. } => "rotate",
            Decode::SplitNorm { .. } => "split_norm",
            Decode::SplitProduct { .. } => "split_product",
            Decode::Convolve { .. } => "cached_convolve",
            Decode::Delta { .. } => "cached_delta",
            Decode::Absorb { .. } => "absorb",
            Decode::Sample { .. } => "sample",
            Decode::Top { .. } => "likeliest",
        }
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Decode<U> {
        use Access::*;
        match self {
            Decode::Attention { shape, places, reach, pages, q, k, v, sinks, cache, out } => {
                Decode::Attention {
                    shape: *shape,
                    places: f("places", Read, places),
                    reach: f("reach", Read, reach),
                    pages: f("pages", Read, pages),
                    q: f("q", Read, q),
                    k: f("k", Read, k),
                    v: f("v", Read, v),
                    sinks: sinks.as_ref().map(|t| f("sinks", Read, t)),
                    cache: f("cache", Update, cache),
                    out: f("out", Write, out),
                }
            }
            Decode::Rotate { q, k } => Decode::Rotate { q: q.map(&mut f), k: k.map(f) },
            Decode::SplitNorm { kind, eps, x, weight, bias, out } => Decode::SplitNorm {
                kind: *kind,
                eps: *eps,
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                bias: bias.as_ref().map(|t| f("bias", Read, t)),
                out: f("out", Write, out),
            },
            Decode::SplitProduct { x, weight, bias, out, activated } => Decode::SplitProduct {
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                bias: bias.as_ref().map(|t| f("bias", Read, t)),
                out: f("out", Write, out),
                activated: activated.as_ref().map(|(formula, t)| (formula.clone(), f("activated", Write, t))),
            },
            Decode::Convolve { activation, places, x, weight, bias, cache, out } => Decode::Convolve {
                activation: activation.clone(),
                places: f("places", Read, places),
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                bias: bias.as_ref().map(|t| f("bias", Read, t)),
                cache: f("cache", Update, cache),
                out: f("out", Write, out),
            },
            Decode::Delta { key_dim, corrects, places, q, k, v, decay, beta, cache, out } => Decode::Delta {
                key_dim: *key_dim,
                corrects: *corrects,
                places: f("places", Read, places),
                q: f("q", Read, q),
                k: f("k", Read, k),
                v: f("v", Read, v),
                decay: f("decay", Read, decay),
                beta: f("beta", Read, beta),
                cache: f("cache", Update, cache),
                out: f("out", Write, out),
            },
            Decode::Absorb { heads, key_rows, values, x, weight, adapter, out } => Decode::Absorb {
                heads: *heads,
                key_rows: *key_rows,
                values: *values,
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                adapter: adapter.as_ref().map(|t| f("adapter", Read, t)),
                out: f("out", Write, out),
            },
            Decode::Sample { vocab, temperature, transform, draws, logits, out } => Decode::Sample {
                vocab: *vocab,
                temperature: *temperature,
                transform: transform.clone(),
                draws: f("draws", Read, draws),
                logits: f("logits", Update, logits),
                out: f("drawn", Write, out),
            },
            Decode::Top { vocab, temperature, counts, logits, out } => Decode::Top {
                vocab: *vocab,
                temperature: *temperature,
                counts: f("counts", Read, counts),
                logits: f("logits", Read, logits),
                out: f("drawn", Write, out),
            },
        }
    }
}
