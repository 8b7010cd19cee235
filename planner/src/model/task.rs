//! A role's loss, as a head computes it.

use shardwright_plan::formula::Formula;
use shardwright_plan::task::{self, Replayed, Rule};
use shardwright_spec::{Distill, Head, Loss, LossFormula, Model, Role};

pub fn replay(model: &Model, role: &Role) -> Vec<Replayed> {
    let mixtures = model.blocks_with(&[]).filter(|_| role.replay_routing).filter_map(|block| block.mixture());
    mixtures.map(|moe| Replayed { experts: moe.experts, top_k: moe.top_k }).collect()
}

/// A column of the batch cannot be empty.
fn inputs(loss: &LossFormula) -> u64 {
    loss.columns.len().max(1) as u64
}

/// From the scores and `Column::Inputs` to the loss and its metrics.
fn formula(role: &Role) -> Option<Formula> {
    let Loss::Formula(loss) = &role.loss else { return None };
    Some(Formula { inputs: 2 + inputs(loss) as usize, ..loss.formula.clone() })
}

/// What a head takes as `op::Head::loss`.
pub fn head_loss(role: &Role) -> Option<Formula> {
    formula(role).map(|formula| formula.with_slopes(2))
}

pub fn loss(role: &Role) -> Option<task::Loss> {
    let Loss::Formula(loss) = &role.loss else { return None };
    let formula = formula(role)?.with_outputs(&Vec::from_iter(1..=loss.metrics.len()));
    Some(task::Loss { columns: loss.columns.clone(), metrics: loss.metrics.clone(), formula })
}

pub fn rule(role: &Role) -> Rule {
    match role.loss {
        Loss::CrossEntropy { .. } => Rule::CrossEntropy,
        Loss::Formula(ref loss) if loss.head == Head::Value => Rule::Value { inputs: inputs(loss) },
        Loss::Formula(ref loss) => {
            Rule::Formula { temperature: loss.temperature as f32, inputs: inputs(loss) }
        }
        Loss::Custom { .. } | Loss::None { .. } if role.heads == [Head::Value] => Rule::Value { inputs: 0 },
        Loss::Distill(Distill { top_k, temperature, cross_entropy }) => {
            Rule::Distill { temperature: temperature as f32, cross_entropy: cross_entropy as f32, top_k }
        }
        Loss::Dpo { .. } => Rule::LogProb { temperature: 1.0, top_k: 0 },
        Loss::Custom { temperature } => Rule::LogProb { temperature: temperature as f32, top_k: 0 },
        Loss::None { temperature, top_k } => Rule::LogProb { temperature: temperature as f32, top_k },
    }
}
