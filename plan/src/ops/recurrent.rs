//! The ops besides attention that mix tokens. Each starts afresh at a document's first token, and takes all the places
//! of a micro-batch, in order.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::{Access, DType, Tensor};

/// `out[t, c] = activation(bias[c] + Σ_i weight[c, i] x[t - (taps - 1) + i, c])`, where `x` is 0 before the document. `weight` is
/// dense `[x.cols, taps]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Convolve<T = Tensor> {
    /// Of one number. It gives its result and its slope.
    pub activation: Formula,
    pub positions: T,
    pub x: T,
    pub weight: T,
    pub bias: Option<T>,
    /// With `dy`, this is `dx`.
    pub out: T,
    pub dy: Option<T>,
    /// These two gradients are added to, and need `dy`.
    pub dweight: Option<T>,
    pub dbias: Option<T>,
    /// Given with either: dense F32, of `scratch_elements`.
    pub scratch: Option<T>,
}

impl Convolve {
    pub const MAX_TAPS: u64 = 8;
    /// A back end may sum the parameters' gradients over each run of this many tokens first.
    pub const RUN: u64 = 64;

    pub fn scratch_elements(&self) -> u64 {
        let sums =
            self.dweight.iter().chain(&self.dbias).fold(0, |sum, one| one.elements().saturating_add(sum));
        self.x.rows.div_ceil(Self::RUN).saturating_mul(sums)
    }
}

impl<T> Convolve<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Convolve<U> {
        use Access::*;
        Convolve {
            activation: self.activation.clone(),
            positions: f("positions", Read, &self.positions),
            x: f("x", Read, &self.x),
            weight: f("weight", Read, &self.weight),
            out: f("out", Write, &self.out),
            dy: self.dy.as_ref().map(|t| f("dy", Read, t)),
            bias: self.bias.as_ref().map(|t| f("bias", Read, t)),
            dweight: self.dweight.as_ref().map(|t| f("dweight", Update, t)),
            dbias: self.dbias.as_ref().map(|t| f("dbias", Update, t)),
            scratch: self.scratch.as_ref().map(|t| f("scratch", Scratch, t)),
        }
    }
}

/// The gated delta rule. Each head of `q` and `k`, of `key_dim` elements, is divided by `sqrt(Σx² + EPS)`, and `q` by
/// `sqrt(key_dim)` too. `decay` and `beta` have a column for each head of `v`, and those heads share the key heads as
/// attention's queries do. Each has a state `S` of `[key_dim, value_dim]`, which starts at 0. For each token,
///
/// `S *= exp(decay)`, then `S += k (beta (v - Sᵀk))ᵀ`, and `out = Sᵀq`.
///
/// Without `corrects` it is Mamba-2's scan: `q` and `k` are taken as they are, and `S += k (beta v)ᵀ`.
///
/// `decay` is at most 0. A back end may round the state and other products to `v`'s type where a product reads them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delta<T = Tensor> {
    pub key_dim: u64,
    pub corrects: bool,
    /// Whether `saved` holds the states too. If not, the gradient computes them again.
    pub keeps_states: bool,
    pub positions: T,
    pub remaining: T,
    pub q: T,
    pub k: T,
    pub v: T,
    pub decay: T,
    pub beta: T,
    /// With `gradients`, this is `dv`.
    pub out: T,
    /// Dense F32, from the forward op to its gradient. `DeltaMemory` has its size, and that of the gradient's scratch.
    pub saved: T,
    pub gradients: Option<DeltaGradients<T>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeltaGradients<T = Tensor> {
    pub dy: T,
    pub dqueries: T,
    pub dkeys: T,
    pub ddecay: T,
    pub dbeta: T,
    pub scratch: T,
}

/// Where the chunked form keeps its results, in bytes.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct DeltaMemory {
    /// Saved, for each token and head: eight F32 factors, and a row of each of its chunk's square matrices. Only
    /// a rule that corrects has an inverse.
    pub factors: u64,
    pub inverse: u64,
    pub scores: u64,
    pub saved_bytes: u64,
    /// With `keeps_states` in `saved`, and else in the scratch: what each token writes to the state, and each state
    /// between two chunks.
    pub updates: u64,
    pub states: u64,
    /// In the scratch: those states' gradients.
    pub dstates: u64,
    pub scratch_bytes: u64,
}

impl Delta {
    pub const EPS: f32 = 1e-6;
    pub const MAX_KEY_DIM: u64 = 128;
    /// Chunks count from each document's start, so no bit of a document's results depends on where it lies.
    pub const CHUNK: u64 = 64;

    pub fn heads(&self) -> u64 {
        self.beta.cols
    }

    pub fn key_heads(&self) -> u64 {
        self.k.cols / self.key_dim
    }

    pub fn value_dim(&self) -> u64 {
        self.v.cols / self.heads()
    }

    /// A state between two chunks follows a whole chunk, so their number is bounded however short the documents are.
    pub fn memory(&self) -> DeltaMemory {
        let (tokens, heads, element) = (self.v.rows, self.heads(), self.v.dtype.bytes());
        let bytes = |sizes: [u64; 4]| {
            sizes.into_iter().fold(1, u64::saturating_mul).min(1 << 58).next_multiple_of(256)
        };
        let (factors, square) =
            (bytes([tokens, heads, 8, DType::F32.bytes()]), bytes([tokens, heads, Self::CHUNK, element]));
        let updates = bytes([1, tokens, self.v.cols, element]);
        let states = bytes([tokens / Self::CHUNK, self.key_dim, self.v.cols, element]);
        let scores = factors + square * u64::from(self.corrects);
        let (of_chunks, both) = (scores + square, updates + states);
        let (first, saved_bytes, dstates) =
            if self.keeps_states { (of_chunks, of_chunks + both, 0) } else { (0, of_chunks, both) };
        DeltaMemory {
            factors: 0,
            inverse: factors,
            scores,
            saved_bytes,
            updates: first,
            states: first + updates,
            dstates,
            scratch_bytes: (dstates + states).max(256),
        }
    }
}

impl<T> Delta<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Delta<U> {
        use Access::*;
        Delta {
            key_dim: self.key_dim,
            corrects: self.corrects,
            keeps_states: self.keeps_states,
            positions: f("positions", Read, &self.positions),
            remaining: f("remaining", Read, &self.remaining),
            q: f("q", Read, &self.q),
            k: f("k", Read, &self.k),
            v: f("v", Read, &self.v),
            decay: f("decay", Read, &self.decay),
            beta: f("beta", Read, &self.beta),
            out: f("out", Write, &self.out),
            saved: f("saved", if self.gradients.is_some() { Read } else { Write }, &self.saved),
            gradients: self.gradients.as_ref().map(|g| DeltaGradients {
                dy: f("dy", Read, &g.dy),
                dqueries: f("dqueries", Write, &g.dqueries),
                dkeys: f("dkeys", Write, &g.dkeys),
                ddecay: f("ddecay", Write, &g.ddecay),
                dbeta: f("dbeta", Write, &g.dbeta),
                scratch: f("scratch", Scratch, &g.scratch),
            }),
        }
    }
}
