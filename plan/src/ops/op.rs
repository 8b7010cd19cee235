//! The closed set of instructions. These comments are the contract that every back end keeps.
//!
//! `T` is the operand type: a `Tensor` in a plan, a value's id inside the planner. Below, `n` is the tokens of a
//! micro-batch. Arithmetic is FP32 whatever the operands' types, and a result is rounded once, to nearest even.
//! Activations may be column ranges of a wider matrix; parameters and batch columns are dense. Vectors are `[1, len]`,
//! batch columns `[n, 1]`. Outputs overlap no other operand, except exactly where `Op::may_alias` allows.
//! Shapes are those of one rank. Where ranks do different things, the op names a `Span`, and `i` is the rank's index in it.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
pub use crate::ops::collective::*;
pub use crate::ops::decode::*;
pub use crate::ops::dropout::*;
pub use crate::ops::experts::*;
pub use crate::ops::fp8::*;
pub use crate::ops::fp8_attention::*;
pub use crate::ops::fp8_experts::*;
pub use crate::ops::fp8_head::*;
pub use crate::ops::halo::{Ring, Route, Splice};
pub use crate::ops::latent::*;
pub use crate::ops::long::*;
pub use crate::ops::map::*;
pub use crate::ops::muon::*;
pub use crate::ops::norm::*;
pub use crate::ops::recurrent::*;
pub use crate::ops::relay::{Fill, Frame, Relay, RelayGradients};
pub use crate::ops::rounds::Ferry;
pub use crate::ops::routing::*;
use crate::ops::task::Rule;
use crate::{Codec, Column, Slice, Span, Tensor};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Op<T = Tensor> {
    /// `out = 0`. Dense.
    Zero {
        out: T,
    },
    /// `out = x`, converting the type if they differ.
    Copy {
        x: T,
        out: T,
    },
    /// `out = a + b`, where `b` has `a`'s shape or is one row that is added to each. Of any floating types.
    Add {
        a: T,
        b: T,
        out: T,
    },
    /// `out = factor x`.
    Scale {
        factor: f32,
        x: T,
        out: T,
    },
    /// `out` is `x` under the mask. Its gradient is the same op.
    Dropout {
        mask: Mask<T>,
        x: T,
        out: T,
    },
    /// `out` is `x`'s columns from `first` on. With `spread`, `x` is those of `out`, which is dense, and the rest is zeros.
    Columns {
        first: u64,
        spread: bool,
        /// Both are dense, and each of their rows counts as this many.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        heads: Option<u64>,
        x: T,
        out: T,
    },
    /// `out += ` the sum of `x`'s rows.
    ColumnSum {
        x: T,
        out: T,
    },
    /// `out[j] = table[ids[j] - i table.rows]`, or zeros if another of `ranks` holds that row.
    Embed {
        ranks: Span,
        ids: T,
        table: T,
        out: T,
    },
    /// Adds `dy[j]` to the row that `Embed` read, if any. `order` lists the rows sorted by id, so that each id is summed
    /// once, in FP32.
    EmbedGrad {
        ranks: Span,
        ids: T,
        order: T,
        dy: T,
        table: T,
    },
    Fp8(Fp8<T>),
    Matmul(Matmul<T>),
    Norm(Norm<T>),
    NormGrad(NormGrad<T>),
    Rope(Rope<T>),
    RopeGrad(RopeGrad<T>),
    LatentHeads(LatentHeads<T>),
    Attention(Attention<T>),
    AttentionGrad(AttentionGrad<T>),
    Convolve(Convolve<T>),
    Delta(Delta<T>),
    /// Only in a `Sampler`.
    Decode(Decode<T>),
    Map(Map<T>),
    /// Fused. `gate_up = x weightᵀ`, gate's columns first; `out` is the formula of the halves, rounded or not.
    GatedMatmul {
        formula: Formula,
        x: T,
        weight: T,
        gate_up: T,
        out: T,
    },
    /// Fused. The formula takes gate, up and `dy weight` (rounded to `out`'s type), where `weight` is the down projection.
    /// It gives the halves of `dgate_up`, and `out`: the forward result again, which then need not be saved.
    GatedMatmulGrad {
        formula: Formula,
        dy: T,
        weight: T,
        gate_up: T,
        dgate_up: T,
        out: T,
    },
    Head(Head<T>),
    /// `x` (I32) is whole blocks of the codec, and `out` gets their values. Both are one row.
    Dequantize {
        codec: Codec,
        x: T,
        out: T,
    },
    /// Fills `partials` (F32, `[1, SQUARE_PARTIALS]`) with numbers whose sum is that of `x`'s squares over `copies`, the
    /// count of ranks that hold the same `x`. Dense.
    SumSquares {
        copies: u32,
        x: T,
        partials: T,
    },
    /// `max_norm` holds the norm to clip to, and then `c`, which the gradients have yet to be multiplied by.
    /// `out[0] = c sqrt(sum(partials))`, the gradient norm, and `out[1] = c min(1, max_norm[0] / (out[0] + 1e-6))`.
    ClipScale {
        partials: T,
        max_norm: T,
        out: T,
    },
    AdamW(AdamW<T>),
    Muon(Muon<T>),
    Routing(Routing<T>),
    Experts(Experts<T>),
    Collective(Collective<T>),
    /// `out` is range `i` of `x`'s rows, of as many as `ranks` has. With `spread`, `x` is that range of `out`, and the
    /// rest is zeros.
    Piece {
        ranks: Span,
        spread: bool,
        x: T,
        out: T,
    },
    Splice(Splice<T>),
    Ferry(Ferry<T>),
    Frame(Frame<T>),
    Relay(Relay<T>),
    /// Copies `x` to `out`, of the same type, with its blocks in other places.
    Shuffle {
        how: Shuffle,
        parts: u32,
        x: T,
        out: T,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shuffle {
    /// Column range `j` of `x`'s `parts` becomes row range `j` of `out`.
    Stack,
    Unstack,
    /// Of `2 parts` row ranges, `out` takes `x`'s first, its last, its second, and so on: the shares of a fold, end to end.
    Fold,
    Unfold,
}

impl Shuffle {
    pub fn inverse(self) -> Self {
        match self {
            Shuffle::Stack => Shuffle::Unstack,
            Shuffle::Unstack => Shuffle::Stack,
            Shuffle::Fold => Shuffle::Unfold,
            Shuffle::Unfold => Shuffle::Fold,
        }
    }

    /// The op as plain copies, each from a block of `x` to one of `out`.
    pub fn copies(self, parts: u32, x: &Tensor, out: &Tensor) -> Vec<(Tensor, Tensor)> {
        let count = u64::from(parts);
        let rows = |of: &Tensor, at: u64, count: u64| of.row_range(at * (of.rows / count), of.rows / count);
        let folded = |at: u64| if at.is_multiple_of(2) { at / 2 } else { 2 * count - 1 - at / 2 };
        match self {
            Shuffle::Stack => {
                (0..count).map(|at| (x.columns(at * out.cols, out.cols), rows(out, at, count))).collect()
            }
            Shuffle::Fold => {
                (0..2 * count).map(|at| (rows(x, folded(at), 2 * count), rows(out, at, 2 * count))).collect()
            }
            Shuffle::Unstack | Shuffle::Unfold => {
                self.inverse().copies(parts, out, x).into_iter().map(|(to, from)| (from, to)).collect()
            }
        }
    }
}

/// The width of `SumSquares::partials`.
pub const SQUARE_PARTIALS: u64 = 1024;

/// `out = op(a) op(b) + bias + addend`, or with `accumulate`, `out += op(a) op(b)` (and neither of the others).
/// `a` and `b` share a type; `out` has that type or F32; `bias` and `addend` have `out`'s. With `scales`, `a` and `b`
/// are FP8 and stand for themselves times their factors, `b` is transposed, and `out` is BF16 or F32. With one scale a
/// side `a` may be transposed too: its padding is then no part of `out`, and `b`'s is not summed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matmul<T = Tensor> {
    pub a: T,
    pub b: T,
    pub transpose_a: bool,
    pub transpose_b: bool,
    pub bias: Option<T>,
    pub addend: Option<T>,
    pub accumulate: bool,
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    pub scales: Option<Scales<T>>,
    pub out: T,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionShape {
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub scale: f32,
    /// A scaled score `s` becomes `cap tanh(s / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cap: Option<f32>,
    /// How many keys a query sees at most, its own included.
    pub window: Option<u64>,
    /// The queries are the rank's share of a fold over these ranks (see `Share`); keys and values are always whole.
    #[serde(default, skip_serializing_if = "Span::is_one")]
    pub folded: Span,
}

impl AttentionShape {
    /// Two for each of Hopper's multiprocessors, which lets a long and a short one even out.
    pub const ENOUGH_TILES: u64 = 256;

    /// Whether its heads are too wide for the fastest of Hopper's kernels, given the columns of V.
    pub fn is_wide(&self, value_cols: u64) -> bool {
        self.head_dim > 192 || value_cols / self.kv_heads > 128
    }

    pub fn fits_hopper(&self, value_cols: u64) -> bool {
        // The gradient of heads between 128 and 192 has no registers left for a cap.
        let takes_cap = self.cap.is_none() || self.head_dim <= 128 || self.is_wide(value_cols);
        self.head_dim.max(value_cols / self.kv_heads) <= 256 && takes_cap
    }

    /// For wide heads, the shape of a number for each of 128 `keys` and each query that may see one of them.
    pub fn pairs(&self, keys: u64, value_cols: u64, seq: u64) -> Option<[u64; 2]> {
        let reach = self.window.map_or(seq, |window| window.min(seq)).saturating_add(127);
        let queries = if seq.is_multiple_of(128) { reach.min(seq) } else { reach };
        let shape =
            [keys.div_ceil(128).saturating_mul(self.heads), queries.div_ceil(64).saturating_mul(64 * 128)];
        (self.is_wide(value_cols) && self.fits_hopper(value_cols) && self.folded.is_one()).then_some(shape)
    }

    /// The fewest shares of a key head's queries that give the gradient enough tiles, each of 128 of the `keys`.
    pub fn shares(&self, keys: u64) -> u64 {
        let (group, tiles) = (self.heads / self.kv_heads, keys.div_ceil(128).saturating_mul(self.kv_heads));
        let least = Self::ENOUGH_TILES.div_ceil(tiles);
        (least..group).find(|&shares| group.is_multiple_of(shares)).unwrap_or(group)
    }
}

/// Causal attention within documents: the query of place `j` sees keys `j - positions[j] ..= j`, cut to the window.
/// `positions` and `remaining` have a row for each key.
/// Query head `h` uses key head `h / (heads / kv_heads)`. The heads of `v` and `out` may have a width of their own.
///
/// `stats` (F32, dense `[heads, stats_cols(q.rows)]`) carries the softmax statistics to the gradient, in a form that is
/// the back end's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention<T = Tensor> {
    pub shape: AttentionShape,
    /// Of the probabilities, after the softmax. Its `noise` has a row for each key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropout: Option<Mask<T>>,
    pub positions: T,
    pub q: T,
    pub k: T,
    pub v: T,
    /// For each query and head, a score that joins the softmax and has no value. It is not scaled, capped or dropped.
    pub sinks: Option<T>,
    pub out: T,
    pub stats: T,
    /// Dense F32 scratch for a `LongAttention`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long: Option<T>,
}

pub fn stats_cols(tokens: u64) -> u64 {
    tokens.next_multiple_of(128)
}

/// The gradients of `Attention`. `dq` is always F32 and dense, since many key tiles add to it; the op that reads it
/// next does the rounding. `dk` and `dv` are overwritten whole with the terms of the rank's queries. `scratch` has the
/// shape of `stats`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionGrad<T = Tensor> {
    pub shape: AttentionShape,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropout: Option<Mask<T>>,
    pub positions: T,
    pub remaining: T,
    pub q: T,
    pub k: T,
    pub v: T,
    pub out: T,
    pub stats: T,
    pub dy: T,
    pub dq: T,
    pub dk: T,
    pub dv: T,
    /// The sinks, and their gradient.
    pub sinks: Option<[T; 2]>,
    pub scratch: T,
    /// Lets a back end take each key head's queries in equal shares of heads, and sum their terms of `dk` and `dv`
    /// afterwards: dense `[k.rows, shares (k.cols + v.cols)]`, of their type. It may round each term.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partial_kv: Option<T>,
    /// Dense scratch of `AttentionShape::pairs` and of their type, which saves computing each score three times.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pairs: Option<T>,
    /// Dense F32 scratch for a `LongAttention`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub long: Option<T>,
}

impl AttentionGrad {
    pub fn shares(&self) -> u64 {
        self.partial_kv.map_or(1, |partial_kv| partial_kv.cols / (self.k.cols + self.v.cols).max(1))
    }
}

/// The output layer and its loss, `chunk_rows` targets at a time. The host gives the count of targets at each run,
/// and only that many entries of the target and result columns are touched.
///
/// For target `j`, with `t = targets[j]`: `z = x[rows[j]] weightᵀ + bias` over the first `vocab` rows of `weight`,
/// then `z = transform(z)`; `logprobs[j] = z[t] - lse`; `correct[j]` is 1 if `z[t]` is above every other logit;
/// `losses[j] = lse - (1 - smoothing) z[t] - smoothing mean(z) + z_loss lse²`. Another `rule` changes the results as it says.
///
/// Each of `ranks` has the same targets, and rows `i weight.rows..` of the whole weight and bias, which may all be padding.
/// For each chunk they gather `HEAD_EXCHANGE` numbers a target, and all get the same results. `dx` is then the
/// rank's term of a sum that is left to later ops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head<T = Tensor> {
    pub rule: Rule,
    /// As in `Share`. The host counts each depth's targets apart.
    pub depth: u32,
    pub ranks: Span,
    pub vocab: u64,
    pub chunk_rows: u64,
    /// From a logit to what becomes of it, and the slope of that.
    pub transform: Option<Formula>,
    /// Given exactly where the rule has `inputs`. From a target's score, its entropy and its inputs, to its loss and the
    /// loss's slopes by the first two.
    pub loss: Option<Formula>,
    pub z_loss: f32,
    pub label_smoothing: f32,
    pub x: T,
    /// `[stored rows, hidden]`, where the stored rows are a multiple of 64; for a value head, whose `vocab` is 1, of 8.
    pub weight: T,
    pub bias: Option<T>,
    pub rows: T,
    pub targets: T,
    pub logprobs: T,
    pub losses: T,
    pub correct: T,
    /// One for each of the rule's columns.
    pub extras: [Option<T>; 4],
    /// Dense F32, carved up by `HeadScratch`.
    pub scratch: T,
    pub gradients: Option<HeadGradients<T>>,
    pub fp8: Option<Box<HeadFp8<T>>>,
    /// Never in a plan: the planner first joins its columns to those of `x` and `weight`.
    #[serde(skip, default = "Option::default")]
    pub adapter: Option<HeadAdapter<T>>,
}

/// Adds `x weightᵀ` to a head's logits. The head's `dweight` is then this weight's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadAdapter<T = Tensor> {
    pub x: T,
    pub weight: T,
    pub dx: Option<T>,
}

impl<T: Copy> Head<T> {
    pub fn extra(&self, column: Column) -> Option<T> {
        self.extras[self.rule.columns().iter().position(|&own| own == column)?]
    }
}

/// The FP32 numbers that each rank of a vocabulary-parallel head contributes for a target: under `Rule::CrossEntropy`,
/// and under the others.
pub const HEAD_EXCHANGE: u64 = 4;
pub const RULE_EXCHANGE: u64 = 6;

/// The gradients of `sum(weights[j] losses[j])`. `dx` is overwritten whole, with zeros in rows that have no target.
/// `dweight` and `dbias` are added to, and are always F32: a BF16 sum over many chunks would stall.
/// A `dweight` that is narrower than `weight` is the gradient of its last columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadGradients<T = Tensor> {
    pub weights: T,
    pub dx: T,
    pub dweight: Option<T>,
    pub dbias: Option<T>,
}

/// PyTorch's AdamW on `gradient * clip[1]`, with the step's numbers in `hyper` (see `Hyper`). All dense.
///
/// `weight` and the moments share a type. If it is BF16 they are rounded stochastically, by `rounding_noise`.
/// Or the moments are I32: blocks of `BaseRole::moment_codec`, which `Codec::encode_by` rounds with that noise.
/// `compute` receives the new weight, rounded to nearest. If the norm, `clip[0]`, is not finite, nothing is written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdamW<T = Tensor> {
    /// None where the operands are one parameter, whole.
    pub part: Option<ShardedSlice>,
    pub hyper: T,
    pub clip: T,
    pub gradient: T,
    pub weight: T,
    pub first_moment: T,
    pub second_moment: T,
    pub compute: Option<T>,
}

/// The operands of an `AdamW` are piece `i` of the `shards` of a bucket. The op touches only those of its elements that
/// hold `slice`, which starts at the bucket's element `first`; there may be none. Their noise is that of their index
/// in the logical tensor. `first` is a multiple of 8.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardedSlice {
    pub shards: Span,
    pub first: u64,
    pub slice: Slice,
}
