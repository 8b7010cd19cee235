//! Norms and rotary positions.

use serde::{Deserialize, Serialize};

use crate::Tensor;
use crate::formula::Formula;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NormKind {
    Rms,
    /// Multiplies by 1 + the weight, which it adds in FP32.
    OffsetRms,
    Layer,
}

/// Normalises each run of `weight.cols` columns: a whole row, or one head of it; and adds `addend`. Saves no statistics.
/// `x` and `out` each have `weight`'s type or F32.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm<T = Tensor> {
    pub kind: NormKind,
    pub eps: f32,
    pub x: T,
    pub weight: T,
    pub bias: Option<T>,
    pub addend: Option<T>,
    /// Never with `bias` or `addend`.
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate<T>>,
    pub out: T,
}

/// Fused. The norm's `out` is the formula of its result and `x`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gate<T = Tensor> {
    pub formula: Formula,
    pub x: T,
}

/// Fused. The formula takes the norm's result, `x` and `dy`. It gives what stands for `dy` in the norm's gradient, then `dx`,
/// and any `out`: the forward op's again, which then need not be saved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GateGrad<T = Tensor> {
    pub formula: Formula,
    pub x: T,
    pub dx: T,
    pub out: Option<T>,
}

/// `dx = ` the norm's input gradient `+ addend`. `x` and `dy` each have `dx`'s type or F32.
///
/// `partials` (F32, `[partial_rows(n), weight.cols]`) is overwritten with rows whose sum is the weight's gradient,
/// for a `ColumnSum` in the weight-gradient phase. The bias's gradient is a `ColumnSum` of `dy`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NormGrad<T = Tensor> {
    pub kind: NormKind,
    pub eps: f32,
    pub x: T,
    pub weight: T,
    pub dy: T,
    pub addend: Option<T>,
    /// Not of a LayerNorm.
    #[serde(default = "Option::default", skip_serializing_if = "Option::is_none")]
    pub gate: Option<GateGrad<T>>,
    pub dx: T,
    pub partials: Option<T>,
}

/// The rows of a norm's `partials` for a micro-batch of `tokens`: a whole number of thread blocks per Hopper SM.
pub fn partial_rows(tokens: u64) -> u64 {
    tokens.div_ceil(8).min(4 * 132)
}

/// An RMSNorm over each head, fused in front of the rotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadNorm<T = Tensor> {
    pub eps: f32,
    /// As in `NormKind::OffsetRms`.
    pub offset: bool,
    pub weight: T,
}

/// Rotates the first `r = table.cols` elements of each head, pairing `j` with `j + r/2`, or if `interleaved`, `2 j`
/// with `2 j + 1`; the rest pass through.
/// Row `p` of `table` (F32) holds the `r/2` cosines of position `p`, then the sines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope<T = Tensor> {
    pub head_dim: u64,
    pub interleaved: bool,
    pub norm: Option<HeadNorm<T>>,
    pub positions: T,
    pub table: T,
    pub x: T,
    pub out: T,
}

impl<T: PartialEq> Rope<T> {
    /// Whether the two differ only in what they rotate, and in their norms' weights.
    pub fn is_like(&self, other: &Self) -> bool {
        let settings =
            |op: &Self| (op.head_dim, op.interleaved, op.norm.as_ref().map(|own| (own.eps, own.offset)));
        settings(self) == settings(other) && self.positions == other.positions && self.table == other.table
    }
}

/// The gradient of `Rope`. `dy` has `dx`'s type or F32. `x` is given exactly when `norm` is; `partials` is as in
/// `NormGrad`, and needs `norm`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RopeGrad<T = Tensor> {
    pub head_dim: u64,
    pub interleaved: bool,
    pub norm: Option<HeadNorm<T>>,
    pub positions: T,
    pub table: T,
    pub x: Option<T>,
    pub dy: T,
    pub dx: T,
    pub partials: Option<T>,
}
