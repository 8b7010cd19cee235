//! Routed experts in FP8: what their op has besides, and the steps that take the place of its products.
//!
//! A quantised operand is *spread*: each expert's rows start on a multiple of 128, and zeros fill up its last 128. So no
//! run of a transposed operand has rows of two experts.

use serde::{Deserialize, Serialize};

use crate::ops::op::{Cast, InnerCasts, Quantized, Scaling};
use crate::ops::rounds::Grouped;
use crate::{Access, Tensor};

/// Both widths of FP8 experts are multiples of this, so that no tile has weights of two experts.
pub const EXPERT_RUN: u64 = 128;

/// Where the rows of an expert, which start at `first`, start in a spread matrix. For the end of all, its height.
pub fn spread(first: u64, expert: u64) -> u64 {
    (first / EXPERT_RUN).saturating_add(expert).saturating_mul(EXPERT_RUN)
}

/// With this, the op's `gate`, `up` and `down` are E4M3. Each is one matrix to its scaling, whatever its experts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExpertsFp8<T = Tensor> {
    /// It casts the input and the activation, and with `gradients` also the gradients of the result and of `gate_up`.
    pub recipe: InnerCasts<T>,
    /// Those of `gate`, `up` and `down`.
    pub factors: [T; 3],
    /// The same three, given exactly with `gradients`.
    pub transposed: Option<[Quantized<T>; 3]>,
}

impl<T> ExpertsFp8<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> ExpertsFp8<U> {
        use Access::*;
        ExpertsFp8 {
            recipe: self.recipe.map(&mut f),
            factors: self.factors.each_ref().map(|t| f("factors", Read, t)),
            transposed: self
                .transposed
                .as_ref()
                .map(|all| all.each_ref().map(|one| one.map(["transposed", "factors_t"], Read, &mut f))),
        }
    }
}

/// The experts' rows, which are rounded to BF16 and never reach memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    /// Row `i` is `x[picks[i]]`. With `factors`, `x` is what `Fp8Step::Send` made.
    Picked { x: Tensor, factors: Option<Tensor>, picks: Tensor },
    /// The result of `Step::Activate`.
    Activate { gate_up: Tensor, weights: Tensor },
    /// The `dgate_up` of `Step::ActivateGrad`, and again the activation. It writes `dweights`.
    ActivateGrad { gate_up: Tensor, weights: Tensor, dy: Tensor, dweights: Tensor },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fp8Step {
    /// `picks[index[i, j]] = i`.
    Invert { index: Tensor, picks: Tensor },
    /// `RoundStep::Scatter`, and a cast of each run of 128 by a power of two. The factors have a row for each row too.
    Send { index: Tensor, copies: u32, x: Tensor, out: Quantized },
    /// Those rows in BF16, for a `Ferry`: of each sender's piece, as many as its row of `counts` has for this rank.
    Receive { counts: Tensor, x: Quantized, out: Tensor },
    /// To spread operands: `casts` has one for the rows, and may have one for what they give again. With `measures`, it
    /// first writes their amaxes.
    Quantize { starts: Tensor, rows: Rows, measures: bool, casts: Vec<Cast> },
    /// The summed dimension lies along the rows of both operands: `Input` has its `b` transposed, and `Weight` both. `out`
    /// is not spread. An `Input` never adds, but may have two `b`, each for half of `a`'s columns.
    Product {
        form: Grouped,
        starts: Tensor,
        scalings: [Scaling; 2],
        a: Quantized,
        b: Vec<Quantized>,
        out: Tensor,
    },
}
