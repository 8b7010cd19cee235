//! What lets the delta rule run on a context-parallel rank's own tokens, so that ranks exchange only states.
//!
//! Each run of tokens gets `key_dim` more rows at either end. Those before it have the unit vectors as keys, and so write
//! their values as the state. Those after it have them as queries, and so read the state out. A run takes a state `S` to
//! `M S + E`. A first pass finds `[E | M]`, by starting from `[0 | I]` with values that are padded with zeros. From those of
//! all runs follows the state at each one's start, which a second pass starts from.

use serde::{Deserialize, Serialize};

use crate::ops::halo::Ring;
use crate::{Access, Span, Tensor};

/// Each of `runs` equal row ranges of `whole` is that range of `before`, of `own` and of `after`. The outer two have `margin`
/// rows a run. A part has the first columns of each of `heads`, and `fill` has all that no part has. With `splits`, the parts
/// are written from `whole` instead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame<T = Tensor> {
    pub runs: u32,
    pub margin: u64,
    pub heads: u64,
    pub splits: bool,
    pub fill: Fill,
    /// `before`, `own` and `after`.
    pub parts: [Option<T>; 3],
    pub whole: T,
}

/// What is not zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "with", rename_all = "snake_case")]
pub enum Fill {
    Zeros,
    /// The rows before a run.
    Ones,
    /// The diagonal of each head's last `margin` columns, in the rows before a run or in those after it.
    Diagonal {
        after: bool,
        value: f32,
    },
}

impl<T> Frame<T> {
    pub const PARTS: [&str; 3] = ["before", "own", "after"];

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Frame<U> {
        let &Frame { runs, margin, heads, splits, fill, .. } = self;
        let (part, whole) =
            if splits { (Access::Write, Access::Read) } else { (Access::Read, Access::Write) };
        let parts = [0, 1, 2].map(|at| self.parts[at].as_ref().map(|own| f(Self::PARTS[at], part, own)));
        Frame { runs, margin, heads, splits, fill, parts, whole: f("whole", whole, &self.whole) }
    }
}

/// The state at the start of each of a rank's runs. The first run of all starts from zeros, and a run takes `S` to
/// `scale (M S + E)`. Every operand has `key_dim` rows for each run, and a range of columns for each of `heads`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Relay<T = Tensor> {
    pub ranks: Span,
    /// The factor of `ranks` that a `Share` has as `folded`.
    pub folded: u32,
    pub key_dim: u64,
    pub heads: u64,
    pub scale: f32,
    /// `[E | M]` of each member's runs.
    pub ends: T,
    /// With `gradients`, this is the gradient of the rank's own rows of `ends`.
    pub out: T,
    pub gradients: Option<RelayGradients<T>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelayGradients<T = Tensor> {
    /// The forward op's result.
    pub states: T,
    /// Its gradient, of each member.
    pub dstates: T,
}

impl<T> Relay<T> {
    pub fn ring(&self) -> Ring {
        Ring { folded: self.folded, parts: self.ranks.size / self.folded }
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Relay<U> {
        let &Relay { ranks, folded, key_dim, heads, scale, .. } = self;
        let (ends, out) = (f("ends", Access::Read, &self.ends), f("out", Access::Write, &self.out));
        let gradients = self.gradients.as_ref().map(|own| RelayGradients {
            states: f("states", Access::Read, &own.states),
            dstates: f("dstates", Access::Read, &own.dstates),
        });
        Relay { ranks, folded, key_dim, heads, scale, ends, out, gradients }
    }
}
