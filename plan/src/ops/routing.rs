//! The ops of a mixture's router, which all work a token at a time but for `DocumentLoad`.
//!
//! Rows over the experts are padded to `expert_cols`, and rows over a token's choices to `choice_cols`. Results have zeros
//! there. `choices` holds experts' indices as F32, and -1 for none. `live` is the column `Live`. `logits` and their
//! gradient have any floating type, as has the `wide` side of `Spread`; all else is dense F32.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::{Access, Tensor};

pub fn expert_cols(experts: u64) -> u64 {
    experts.next_multiple_of(8)
}

pub fn choice_cols(top_k: u64) -> u64 {
    top_k.next_multiple_of(8)
}

/// A router's statistics: the tokens that chose each expert, then its term of the loss, then zeros.
pub fn statistics_cols(experts: u64) -> u64 {
    expert_cols(experts) + 8
}

/// The columns of a matrix that has one number a token.
pub const SCALAR_COLS: u64 = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouterRule {
    pub experts: u64,
    pub top_k: u64,
    /// From a logit to its score `s`, and the score's slope. Without it, a token's scores are the softmax of its logits.
    pub scores: Option<Formula>,
    pub groups: Option<ExpertGroups>,
    pub normalize: bool,
    pub scale: f32,
    pub aux_loss: f32,
    pub z_loss: f32,
}

/// Only the `top` of `count` equal runs of experts are chosen from. A run's score is its largest key, or the sum of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: u64,
    pub top: u64,
    pub top_two: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Routing<T = Tensor> {
    /// Chooses the `top_k` largest of the keys `s + balance`, the largest first; of equals, the lower index. A weight is
    /// `scale s`, with `normalize` over the chosen scores' sum plus 1e-20. Padding chooses nothing.
    ///
    /// `replay` is the column `Replay` and one number, which is where this router's entries start in a row of it. They
    /// replace the choice of each token for which they are all experts.
    Route {
        rule: RouterRule,
        logits: T,
        balance: Option<T>,
        replay: Option<[T; 2]>,
        live: T,
        choices: T,
        weights: T,
    },
    RouteGrad {
        rule: RouterRule,
        logits: T,
        choices: T,
        dweights: T,
        dlogits: T,
    },
    /// For each token, `experts` times the share of its document's choices that fell on each expert.
    DocumentLoad {
        rule: RouterRule,
        choices: T,
        positions: T,
        remaining: T,
        out: T,
    },
    /// Each token's row of the router's statistics. Its loss is `live (aux_loss Σ load s / Σ s + z_loss lse²)`, where
    /// `load` is one row or has one for each token, and is given exactly if `aux_loss` is not 0.
    Loss {
        rule: RouterRule,
        logits: T,
        choices: T,
        live: T,
        load: Option<T>,
        out: T,
    },
    LossGrad {
        rule: RouterRule,
        logits: T,
        live: T,
        load: Option<T>,
        dlogits: T,
    },
    /// Puts each choice's number from `narrow` at its expert in `wide`, and zeros at the others. With `gradient`, it takes
    /// them back from there.
    Spread {
        rule: RouterRule,
        gradient: bool,
        choices: T,
        narrow: T,
        wide: T,
    },
}

impl<T> Routing<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Routing::Route { .. } => "route",
            Routing::RouteGrad { .. } => "route_grad",
            Routing::DocumentLoad { .. } => "document_load",
            Routing::Loss { .. } => "router_loss",
            Routing::LossGrad { .. } => "router_loss_grad",
            Routing::Spread { gradient: false, .. } => "spread",
            Routing::Spread { gradient: true, .. } => "spread_grad",
        }
    }

    pub fn rule(&self) -> &RouterRule {
        match self {
            Routing::Route { rule, .. }
            | Routing::RouteGrad { rule, .. }
            | Routing::DocumentLoad { rule, .. }
            | Routing::Loss { rule, .. }
            | Routing::LossGrad { rule, .. }
            | Routing::Spread { rule, .. } => rule,
        }
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Routing<U> {
        use Access::*;
        match self {
            Routing::Route { rule, logits, balance, replay, live, choices, weights } => Routing::Route {
                rule: rule.clone(),
                logits: f("logits", Read, logits),
                balance: balance.as_ref().map(|t| f("balance", Read, t)),
                replay: replay
                    .as_ref()
                    .map(|[routing, first]| [f("routing", Read, routing), f("first", Read, first)]),
                live: f("live", Read, live),
                choices: f("choices", Write, choices),
                weights: f("weights", Write, weights),
            },
            Routing::RouteGrad { rule, logits, choices, dweights, dlogits } => Routing::RouteGrad {
                rule: rule.clone(),
                logits: f("logits", Read, logits),
                choices: f("choices", Read, choices),
                dweights: f("dweights", Read, dweights),
                dlogits: f("dlogits", Write, dlogits),
            },
            Routing::DocumentLoad { rule, choices, positions, remaining, out } => Routing::DocumentLoad {
                rule: rule.clone(),
                choices: f("choices", Read, choices),
                positions: f("positions", Read, positions),
                remaining: f("remaining", Read, remaining),
                out: f("out", Write, out),
            },
            Routing::Loss { rule, logits, choices, live, load, out } => Routing::Loss {
                rule: rule.clone(),
                logits: f("logits", Read, logits),
                choices: f("choices", Read, choices),
                live: f("live", Read, live),
                load: load.as_ref().map(|t| f("load", Read, t)),
                out: f("out", Write, out),
            },
            Routing::LossGrad { rule, logits, live, load, dlogits } => Routing::LossGrad {
                rule: rule.clone(),
                logits: f("logits", Read, logits),
                live: f("live", Read, live),
                load: load.as_ref().map(|t| f("load", Read, t)),
                dlogits: f("dlogits", Write, dlogits),
            },
            Routing::Spread { rule, gradient, choices, narrow, wide } => Routing::Spread {
                rule: rule.clone(),
                gradient: *gradient,
                choices: f("choices", Read, choices),
                narrow: f("narrow", if *gradient { Write } else { Read }, narrow),
                wide: f("wide", if *gradient { Read } else { Write }, wide),
            },
        }
    }
}

/// What the host does for one router. It clears the statistics before a pass, and adds up all ranks' after it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Router {
    /// Such as `layers.3`.
    pub name: String,
    pub stage: u32,
    pub experts: u64,
    /// F32 `[1, statistics_cols]`, which each forward pass adds to.
    pub statistics: u64,
    /// F32 `[1, expert_cols]`: where the host writes `Routing::Loss::load` for the whole step, which it learns from a
    /// forward pass of its own.
    pub load: Option<u64>,
    /// Its index in `Task::replay`, and where the host writes the F32 that follows from that for `Routing::Route::replay`.
    pub replay: Option<(u32, u64)>,
    /// Whether it has a term in the loss.
    pub has_loss: bool,
    /// The parameter to which each update adds this rate, times the sign of the mean load less each expert's.
    pub balance: Option<(String, f32)>,
}
