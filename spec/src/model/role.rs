//! Roles: the heads of one plan, and the loss that trains them.
//!
//! In the formulas, `t` runs over a step's unmasked targets on all ranks, `n` is their number, and `logp` is the
//! target's entry of `log_softmax(logits / temperature)`. Names in backticks are per-token columns of the batch.

use std::sync::Arc;

use shardwright_formula::Formula;

use crate::{Call, Model};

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

    /// False for a forward-only role, whose plan holds no training state.
    pub fn trains(&self) -> bool {
        !matches!(self.loss, Loss::None { .. })
    }

    /// The terms whose sum the role minimises.
    pub fn terms(&self, model: &Model) -> Vec<Term> {
        let balanced =
            model.blocks_with(&self.heads).any(|block| block.mixture().is_some_and(|moe| moe.has_loss()));
        let terms =
            [(Term::Main, true), (Term::Mtp, self.heads.contains(&Head::Mtp)), (Term::Balance, balanced)];
        terms.into_iter().filter(|&(_, present)| present && self.trains()).map(|(term, _)| term).collect()
    }

    /// The keys of the role's log that an assertion can bound.
    pub fn metrics(&self, model: &Model) -> Vec<String> {
        let own = match &self.loss {
            Loss::None { .. } => return Vec::new(),
            Loss::CrossEntropy { .. } | Loss::Dpo { .. } => vec!["accuracy"],
            Loss::Formula(loss) => loss.metrics.iter().map(String::as_str).collect(),
            Loss::Distill(_) => vec!["accuracy", "kl"],
            Loss::Custom { .. } => vec![],
        };
        let mut metrics: Vec<String> =
            ["loss", "grad_norm"].into_iter().chain(own).map(String::from).collect();
        if let Some(mtp) = model.mtp.filter(|_| self.heads.contains(&Head::Mtp)) {
            for name in ["mtp_loss", "mtp_accuracy"] {
                metrics.push(name.into());
                metrics.extend((0..mtp.depth).map(|depth| format!("{name}_{depth}")));
            }
        }
        if model.blocks_with(&self.heads).any(|block| block.mixture().is_some()) {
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

#[derive(Clone, Debug, PartialEq)]
pub enum Loss {
    /// PyTorch's cross-entropy with label smoothing, plus `z_loss * logsumexp(logits)²` for each target.
    CrossEntropy {
        z_loss: f64,
        label_smoothing: f64,
    },
    Formula(Arc<LossFormula>),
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
            Loss::CrossEntropy { .. } | Loss::Distill(_) => true,
            Loss::Formula(loss) => {
                !loss.columns.iter().any(|name| name.starts_with("old_") || name.starts_with("ref_"))
            }
            Loss::Dpo { .. } | Loss::Custom { .. } | Loss::None { .. } => false,
        }
    }
}

/// A loss that a spec or the library defines.
#[derive(Clone, Debug)]
pub struct LossFormula {
    pub call: Call,
    /// `Lm` or `Value`.
    pub head: Head,
    pub columns: Vec<String>,
    pub metrics: Vec<String>,
    /// From a target's `logp` or value, its entropy at `temperature`, and its columns, to its loss and its metrics.
    pub formula: Formula,
    pub average: Average,
    pub temperature: f64,
}

impl PartialEq for LossFormula {
    fn eq(&self, other: &Self) -> bool {
        let meaning = |loss: &Self| (loss.head, loss.average, loss.temperature, loss.formula.clone());
        meaning(self) == meaning(other) && (&self.columns, &self.metrics) == (&other.columns, &other.metrics)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Average {
    /// The sum over targets, divided by `n`.
    Token,
    /// The mean over each example's unmasked targets, then over the step's examples that have any.
    Sequence,
    /// The sum over targets.
    Sum,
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
