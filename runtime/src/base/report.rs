//! What passes and updates report.

use std::collections::BTreeMap;
use std::fmt;

use shardwright_plan::task::Bound;

use crate::base::bytes::floats;
use crate::{Error, Result, TopTokens};

/// The outcome of [`Trainer::step`](crate::Trainer::step).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    pub pass: Pass,
    pub update: Update,
}

/// The outcome of a forward and backward pass.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pass {
    /// The role's loss, with the terms of the MTP head and the routers.
    pub loss: f64,
    /// The share of the targets that the model ranked first; under DPO, of the pairs. 0 for a value head.
    pub accuracy: f64,
    /// The places that examples filled: `n - 1` for `n` tokens, and none for padding.
    pub tokens: u64,
    /// The unmasked targets among them.
    pub targets: u64,
    /// What `loss` is a mean over: the targets, the examples that have any, or DPO's pairs.
    pub count: u64,
    /// What else this model and loss report, under the names that the log uses.
    pub metrics: BTreeMap<String, f64>,
    pub notices: Vec<Notice>,
}

/// All that the head gives for one example: an entry for each token after the first.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// Log-probabilities, or a value head's values.
    pub scores: Vec<f32>,
    /// Of the distribution at the loss's temperature. None for a value head and for `cross_entropy`.
    pub entropy: Option<Vec<f32>>,
    /// The likeliest first, if the role has `loss = none(top_k = K)`.
    pub top: Option<Vec<TopTokens>>,
}

/// The outcome of an optimizer step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// Counted from 1.
    pub step: u64,
    /// The scheduled rate, before any parameter's own factor.
    pub lr: f64,
    /// Before clipping.
    pub grad_norm: f64,
    /// The norm was not finite, so nothing changed, and the next update has the same `step`.
    pub skipped: bool,
}

/// Something that is no error, but that the user should hear of.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// Every token was masked.
    NoTargets,
    /// The weights had nothing for this head, `value` or `mtp`.
    NewHead(&'static str),
    /// The weights had none of the plan's adapters.
    NewAdapters,
    /// Something that a tool which loads the export will do otherwise than was trained, or will need.
    Export(String),
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Notice::NoTargets => {
                f.write_str("every token of the step is masked, so its loss and gradients are zero")
            }
            Notice::NewAdapters => {
                f.write_str("the weights have no adapters, so new ones start, which change nothing yet")
            }
            Notice::Export(text) => f.write_str(text),
            Notice::NewHead(head) => {
                write!(f, "the weights have no {head} head, so a new one starts from random weights")
            }
        }
    }
}

/// Fails if what a pass or an update reports breaks one of the spec's bounds. A skipped step breaks none.
pub(crate) fn check_bounds(bounds: &[Bound], pass: Option<&Pass>, update: Option<Update>) -> Result<()> {
    let broken = |&Bound { ref metric, limit, below, equal }: &Bound| {
        let value = match metric.as_str() {
            "grad_norm" => update?.grad_norm,
            "loss" => pass?.loss,
            "accuracy" => pass?.accuracy,
            _ => *pass?.metrics.get(metric)?,
        };
        let holds = if below { value < limit } else { value > limit } || (equal && value == limit);
        let (side, or_equal) = (if below { "<" } else { ">" }, if equal { "=" } else { "" });
        (!holds)
            .then(|| format!("{metric} is {value}, and the spec asserts `{metric} {side}{or_equal} {limit}`"))
    };
    let broken: Vec<_> = bounds.iter().filter_map(broken).collect();
    if broken.is_empty() || update.is_some_and(|update| update.skipped) {
        return Ok(());
    }
    let step = pass.cloned().zip(update).map(|(pass, update)| Box::new(Step { pass, update }));
    Err(Error::Bound { cause: broken.join("; "), step })
}

impl Update {
    /// The gradient norm is the last thing fetched.
    pub(crate) fn new(step: u64, lr: f64, fetched: &[Vec<u8>]) -> Self {
        let norm = fetched.last().and_then(|bytes| floats(bytes).next());
        let grad_norm = norm.map_or(f64::NAN, f64::from);
        Self { step, lr, grad_norm, skipped: !grad_norm.is_finite() }
    }
}
