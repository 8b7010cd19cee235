//! The ops of Muon that are not products or collectives: `torch.optim.Muon`, with Nesterov's momentum.
//!
//! A *stack* holds a parameter's direction whole, in the activations' type: one matrix, or one for each of the rank's
//! experts, each padded with zeros to `Slice::stack`. All operands are dense.

use serde::{Deserialize, Serialize};

use crate::ops::op::ShardedSlice;
use crate::{Access, Slice, Span, Tensor};

/// Of the Newton-Schulz iteration `x = (a + b g + c g²) x`, where `g = x xᵀ`.
pub const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
pub const NEWTON_SCHULZ_STEPS: usize = 5;
/// A direction is divided by no less.
pub const LEAST_NORM: f32 = 1e-7;

/// `hyper`, `clip` and the rounding of BF16 state are as in `AdamW`. If the norm is not finite, no state is written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "muon", rename_all = "snake_case")]
pub enum Muon<T = Tensor> {
    /// With `g = gradient * clip[1]` and `[β, 1 - β] = hyper.first`: `momentum = β momentum + (1 - β) g`. The ranks that
    /// are first in both of `copies` write `β momentum + (1 - β) g` to their elements of `stack`.
    Momentum { part: ShardedSlice, copies: [Span; 2], hyper: T, clip: T, gradient: T, momentum: T, stack: T },
    /// `out = x / max(sqrt(sum(partials)), LEAST_NORM)`.
    Normalize { partials: T, x: T, out: T },
    /// `out = a I + b gram + c square`, where `square` is F32.
    Polynomial { gram: T, square: T, out: T },
    /// `weight = weight (1 - hyper.decay) - hyper.step_size stack`, for the rank's elements.
    Apply { part: ShardedSlice, hyper: T, clip: T, stack: T, weight: T, compute: Option<T> },
}

impl Slice {
    /// Its stack's matrices, and their rows and columns.
    pub fn stack(&self) -> [u64; 3] {
        let mut extents = self.0.iter().rev();
        let [cols, rows] =
            [(); 2].map(|()| extents.next().map_or(1, |extent| extent.size).div_ceil(8).saturating_mul(8));
        [extents.next().map_or(1, |experts| experts.local), rows, cols]
    }

    /// The ranks that have parts of the same matrices.
    pub fn cuts(&self) -> impl Iterator<Item = Span> + '_ {
        self.0.iter().rev().take(2).map(|extent| extent.ranks)
    }
}

impl<T> Muon<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Muon::Momentum { .. } => "muon_momentum",
            Muon::Normalize { .. } => "muon_normalize",
            Muon::Polynomial { .. } => "muon_polynomial",
            Muon::Apply { .. } => "muon_apply",
        }
    }

    pub fn part(&self) -> Option<&ShardedSlice> {
        match self {
            Muon::Momentum { part, .. } | Muon::Apply { part, .. } => Some(part),
            Muon::Normalize { .. } | Muon::Polynomial { .. } => None,
        }
    }

    /// Those in which it takes the rank's index: the shards, each dimension's, and the copies.
    pub fn spans(&self) -> Vec<Span> {
        let of_part = |part: &ShardedSlice| {
            [vec![part.shards], part.slice.0.iter().map(|extent| extent.ranks).collect()].concat()
        };
        let copies = if let Muon::Momentum { copies, .. } = self { &copies[..] } else { &[] };
        [&self.part().map(of_part).unwrap_or_default(), copies].concat()
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Muon<U> {
        use Access::*;
        match self {
            Muon::Momentum { part, copies, hyper, clip, gradient, momentum, stack } => Muon::Momentum {
                part: part.clone(),
                copies: *copies,
                hyper: f("hyper", Read, hyper),
                clip: f("clip", Read, clip),
                gradient: f("gradient", Read, gradient),
                momentum: f("momentum", Update, momentum),
                stack: f("stack", Update, stack),
            },
            Muon::Normalize { partials, x, out } => Muon::Normalize {
                partials: f("partials", Read, partials),
                x: f("x", Read, x),
                out: f("out", Write, out),
            },
            Muon::Polynomial { gram, square, out } => Muon::Polynomial {
                gram: f("gram", Read, gram),
                square: f("square", Read, square),
                out: f("out", Write, out),
            },
            Muon::Apply { part, hyper, clip, stack, weight, compute } => Muon::Apply {
                part: part.clone(),
                hyper: f("hyper", Read, hyper),
                clip: f("clip", Read, clip),
                stack: f("stack", Read, stack),
                weight: f("weight", Update, weight),
                compute: compute.as_ref().map(|t| f("compute", Write, t)),
            },
        }
    }
}
