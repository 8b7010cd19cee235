//! A mixture of experts: how tokens are routed, and what keeps the experts' loads even.

use shardwright_formula::Formula;

/// For each token `x`, with the router in FP32:
///
/// 1. `logits = router x`, and the scores `s` are their softmax, or `scores` of each.
/// 2. The keys are `s + router.balance` with `selection_bias`, and `s` without.
/// 3. Of the experts that `groups` leaves, the `top_k` with the largest keys are chosen. Ties go to the lower index.
/// 4. A chosen expert's weight is `w = s`; with `normalize`, `w = s / (the sum of the chosen s + 1e-20)`.
/// 5. `y = scale * Σ w * down_e(activation(gate_e x, up_e x))`, where `expert_scales` multiplies `w` by `router.scales[e]`.
///
/// No gradient passes through the choice, and no token is dropped.
#[derive(Clone, Debug, PartialEq)]
pub struct Mixture {
    /// The router's module, such as `mlp.router`.
    pub router: String,
    pub experts: u64,
    pub top_k: u64,
    /// Of each expert.
    pub ffn: u64,
    /// Of gate and up; or of up alone, in experts that have no gate.
    pub activation: Formula,
    /// Whether each expert's three matrices have biases.
    pub bias: bool,
    pub scores: Option<Formula>,
    pub router_bias: bool,
    pub groups: Option<ExpertGroups>,
    pub normalize: bool,
    pub scale: f64,
    pub expert_scales: bool,
    /// The one chosen expert's weight multiplies its input, and not its result.
    pub weighs_input: bool,
    /// Whether `router.balance` exists. Always so under [`Balance::Bias`].
    pub selection_bias: bool,
    pub balance: Balance,
    /// Each layer adds `z_loss / N * Σ logsumexp(logits)²` to the loss, over the tokens of [`Balance`].
    pub z_loss: f64,
    /// One round of dispatch holds this many times a rank's even share of the routed tokens, and a greater
    /// imbalance takes more rounds. At least 1. It never changes the result.
    pub capacity: f64,
}

impl Mixture {
    pub const DEFAULT_CAPACITY: f64 = 2.0;

    pub fn is_gated(&self) -> bool {
        self.activation.inputs == 2
    }

    /// Whether the router adds a term of its own to the loss.
    pub fn has_loss(&self) -> bool {
        matches!(self.balance, Balance::Aux { .. }) || self.z_loss > 0.0
    }
}

/// The experts form `count` equal runs of consecutive indices. A token chooses only within its `top` groups of
/// the highest score, ties going to the lower index. These hold at least `top_k` experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: u64,
    pub top: u64,
    pub score: GroupScore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupScore {
    /// The group's largest key.
    Max,
    /// The sum of its two largest keys. Groups have two experts or more.
    TopTwo,
}

/// Balancing counts every input token of a step's documents, masked or not, and no padding: n - 1 for a document
/// of n tokens. `N` is their number over all ranks and micro-batches. In an MTP block, they are the positions that
/// [`crate::Mtp`] defines for its depth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Balance {
    None,
    /// Each layer adds `weight / N * Σ_t Σ_e f[e] * s[t, e] / Σ_j s[t, j]` to the loss. `f[e]` is
    /// `experts / (top_k * |T|)` times the number of tokens of `T` that chose `e`, and carries no gradient. `T` is
    /// the set that `per` names around token `t`. Even routing adds `weight`.
    Aux {
        weight: f64,
        per: BalanceOver,
    },
    /// Each update adds `rate * sign(mean load - load[e])` to `mlp.router.balance[e]`, where `load[e]` is the number
    /// of the step's tokens that chose `e`, and `sign(0) = 0`. Read it through [`crate::Spec::balance_rate`].
    Bias {
        rate: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BalanceOver {
    /// The token's document, however rows are packed.
    Sequence,
    /// All `N` tokens of the step.
    Batch,
}
