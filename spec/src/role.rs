//! Roles: the heads of one plan, and the loss that trains them.
//!
//! In the formulas, `t` runs over a step's unmasked targets on all ranks, `n` is their number, and `logp` is the
//! target's entry of `log_softmax(logits / temperature)`. Names in backticks are per-token columns of the batch.

use crate::{Mlp, Model};

#[derive(Clone, Debug, PartialEq)]
pub struct Role {
    pub name: String,
    /// `[Lm]`, `[Lm, Mtp]` or `[Value]`.
    pub heads: Vec<Head>,
    /// Of the first head. MTP and the routers add their own terms, unless the role is forward-only.
    pub loss: Loss,
    /// Whether the trunk's routers take each token's experts from `routing`, and only weigh them.
    pub replay_routing: bool,
}

impl Role {
    pub fn actor() -> Self {
        let loss = Loss::CrossEntropy { z_loss: 0.0, label_smoothing: 0.0 };
        Role { name: "actor".into(), heads: vec![Head::Lm], loss, replay_routing: false }
    }

    pub fn critic() -> Self {
        Role {
            name: "critic".into(),
            heads: vec![Head::Value],
            loss: Loss::ValueMse { clip: None },
            replay_routing: false,
        }
    }

    /// False for a forward-only role, whose plan holds no training state.
    pub fn trains(&self) -> bool {
        !matches!(self.loss, Loss::None { .. })
    }

    /// The terms whose sum the role minimises.
    pub fn terms(&self, model: &Model) -> Vec<Term> {
        let balanced =
            model.blocks_with(&self.heads).any(|block| block.mlp.moe().is_some_and(|moe| moe.has_loss()));
        let terms =
            [(Term::Main, true), (Term::Mtp, self.heads.contains(&Head::Mtp)), (Term::Balance, balanced)];
        terms.into_iter().filter(|&(_, present)| present && self.trains()).map(|(term, _)| term).collect()
    }

    /// The keys of the role's log that an assertion can bound.
    pub fn metrics(&self, model: &Model) -> Vec<String> {
        let own: &[&str] = match self.loss {
            Loss::None { .. } => return Vec::new(),
            Loss::CrossEntropy { .. } | Loss::Dpo { .. } => &["accuracy"],
            Loss::Policy(_) => &["clip_fraction", "kl", "entropy"],
            Loss::ValueMse { clip: Some(_) } => &["clip_fraction"],
            Loss::Distill(_) => &["accuracy", "kl"],
            Loss::ValueMse { clip: None } | Loss::Custom { .. } => &[],
        };
        let mut metrics: Vec<String> =
            ["loss", "grad_norm"].iter().chain(own).map(|&name| name.into()).collect();
        if let Some(mtp) = model.mtp.filter(|_| self.heads.contains(&Head::Mtp)) {
            for name in ["mtp_loss", "mtp_accuracy"] {
                metrics.push(name.into());
                metrics.extend((0..mtp.depth).map(|depth| format!("{name}_{depth}")));
            }
        }
        if model.blocks_with(&self.heads).any(|block| matches!(block.mlp, Mlp::Moe(_))) {
            metrics.push("expert_load".into());
        }
        if self.terms(model).contains(&Term::Balance) {
            metrics.push("balance_loss".into());
        }
        metrics
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    Lm,
    /// A linear map from `hidden` to 1 after the final norm, with a bias and an FP32 output.
    Value,
    /// See [`crate::Mtp`].
    Mtp,
}

impl Head {
    pub const ALL: [Head; 3] = [Head::Lm, Head::Mtp, Head::Value];

    pub fn name(self) -> &'static str {
        match self {
            Head::Lm => "lm",
            Head::Value => "value",
            Head::Mtp => "mtp",
        }
    }
}

/// One part of a role's total loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// [`Role::loss`].
    Main,
    Mtp,
    /// The routers' auxiliary losses and z-losses.
    Balance,
}

impl Term {
    pub const ALL: [Term; 3] = [Term::Main, Term::Mtp, Term::Balance];

    pub fn name(self) -> &'static str {
        match self {
            Term::Main => "main",
            Term::Mtp => "mtp",
            Term::Balance => "balance",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// PyTorch's cross-entropy with label smoothing, plus `z_loss * logsumexp(logits)²` for each target.
    CrossEntropy {
        z_loss: f64,
        label_smoothing: f64,
    },
    /// `Σ_t (v - returns)² / 2n`, where `v` is the value at the position that predicts `t`. With `clip`, each
    /// square is the larger of that of `v` and that of `old_values + clamp(v - old_values, -clip, clip)`.
    ValueMse {
        clip: Option<f64>,
    },
    /// PPO and GRPO, which differ only in their defaults.
    Policy(Policy),
    /// Examples come in pairs, the chosen one first. With `m` an example's sum of `logp - ref_logprobs`, the loss
    /// is the mean over the step's pairs of `-log sigmoid(beta * (m_chosen - m_rejected))`.
    Dpo {
        beta: f64,
    },
    Distill(Distill),
    /// The caller gets each `logp` or value, and hands back the gradient of its own loss for it.
    Custom {
        temperature: f64,
    },
    /// Forward only, as for a reference or a teacher.
    None {
        temperature: f64,
        /// How many of the likeliest tokens scoring gives for each target; 0 for none.
        top_k: u64,
    },
}

impl Loss {
    /// The others compare a pass with scores that were taken before it, and dropout would make the two differ for no
    /// reason in the weights.
    pub fn takes_dropout(&self) -> bool {
        match self {
            Loss::CrossEntropy { .. } | Loss::Distill(_) | Loss::ValueMse { clip: None } => true,
            Loss::ValueMse { clip: Some(_) }
            | Loss::Policy(_)
            | Loss::Dpo { .. }
            | Loss::Custom { .. }
            | Loss::None { .. } => false,
        }
    }
}

/// With `r = exp(logp - old_logprobs)`, `A = advantages` and `d = ref_logprobs - logp`, a target's loss is
///
/// `w * max(-A r, -A clamp(r, 1 - clip_low, 1 + clip_high)) + kl * (exp(d) - d - 1) - entropy * H`,
///
/// where `H` is the entropy of the distribution at `temperature`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    pub clip_low: f64,
    pub clip_high: f64,
    /// At 0, the batch needs no `ref_logprobs`.
    pub kl: f64,
    pub entropy: f64,
    /// `w` is the column `importance_weights`, and otherwise 1.
    pub importance_weights: bool,
    pub average: Average,
    pub temperature: f64,
}

impl Policy {
    pub const PPO: Policy = Policy {
        clip_low: 0.2,
        clip_high: 0.2,
        kl: 0.0,
        entropy: 0.0,
        importance_weights: false,
        average: Average::Token,
        temperature: 1.0,
    };
    pub const GRPO: Policy = Policy { average: Average::Sequence, ..Policy::PPO };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Average {
    /// The sum over targets, divided by `n`.
    Token,
    /// The mean over each example's unmasked targets, then over the step's examples that have any.
    Sequence,
}

/// The batch gives each target up to `top_k` tokens and the teacher's log-probabilities of them at temperature 1.
/// With `T = temperature`, `p` is the softmax of those over `T`, which shares the mass outside the top k among
/// them, and `q = softmax(logits / T)` over the whole vocabulary. The loss is
///
/// `Σ_t ((1 - cross_entropy) * T² * Σ_k p_k log(p_k / q_k) - cross_entropy * log softmax(logits)[target]) / n`,
///
/// where a term with `p_k = 0` is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distill {
    /// At most `vocab`.
    pub top_k: u64,
    pub temperature: f64,
    /// From 0 to 1.
    pub cross_entropy: f64,
}
