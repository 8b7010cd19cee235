//! What a plan's heads compute for each target, and what the host makes of it.

use serde::{Deserialize, Serialize};

use crate::Column;
use crate::formula::Formula;

/// The trunk's head, and one for each MTP module.
pub const MAX_HEADS: usize = 65;
/// The most columns that a loss reads.
pub const MAX_INPUTS: u64 = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// Of the trunk's head. Those of MTP modules have `Rule::CrossEntropy`.
    pub rule: Rule,
    /// Given exactly where the rule has `inputs`.
    pub loss: Option<Loss>,
    pub seed: Seed,
    pub mtp: Option<Mtp>,
    pub bounds: Vec<Bound>,
    /// The trunk's layers of experts in order, if the examples say which experts each token takes.
    pub replay: Vec<Replayed>,
    /// For each term of the loss.
    pub reach: Vec<Reach>,
}

/// What the host knows of a loss that is a formula.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// Those of the examples that fill `Column::Inputs`, in order. Any entries after them are 1.
    pub columns: Vec<String>,
    pub metrics: Vec<String>,
    /// From what `Head::loss` takes to a target's metrics.
    pub formula: Formula,
}

/// The parameters that a loss's gradient trains.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub loss: String,
    /// Runs of indices into the state's table.
    pub parameters: Vec<std::ops::Range<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replayed {
    pub experts: u64,
    pub top_k: u64,
}

impl Task {
    pub fn heads(&self) -> usize {
        1 + self.mtp.map_or(0, |mtp| mtp.depth as usize)
    }

    pub fn replay_top_k(&self) -> u64 {
        self.replay.iter().map(|layer| layer.top_k).max().unwrap_or(0)
    }

    /// The entries that a column has for each place or target.
    pub fn width(&self, column: Column) -> u64 {
        match column {
            Column::Replay => self.replay_top_k().saturating_mul(self.replay.len() as u64),
            _ => self.rule.width(column),
        }
    }
}

/// Where `Column::TargetWeight` comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Seed {
    /// The loss is the mean of the rule's over the step's targets.
    #[default]
    TokenMean,
    /// The mean over each example's targets, then over the examples that have any.
    SequenceMean,
    /// The sum over the step's targets.
    Sum,
    /// The host scores the examples first, and differentiates the loss of each pair.
    Dpo { beta: f64 },
    /// The caller hands in a gradient for each score.
    Caller,
    /// Nothing trains.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mtp {
    pub depth: u32,
    /// Of the mean of the modules' losses.
    pub weight: f64,
    pub own_mask: bool,
}

/// A claim about a logged metric at every step. Each flag allows one side of `limit`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    pub metric: String,
    pub limit: f64,
    pub below: bool,
    pub equal: bool,
}

/// A head's loss for one target `t`. `z` are the logits after any transform, and `q = softmax(z / temperature)`. Every rule
/// that has a temperature writes `q`'s entropy too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// As `op::Head` says. No other rule has a z-loss or label smoothing.
    #[default]
    CrossEntropy,
    /// The score is `log q[t]`, and the loss its negative. Each rank also writes the ids and the `log q` of the
    /// `top_k` largest of its own logits, in any order. Of equal logits the lower id is the larger, and entries that
    /// are left over have the id -1.
    LogProb { temperature: f32, top_k: u64 },
    /// The score is `log q[t]`, and the loss is `Head::loss`, with so many `inputs` for each target.
    Formula { temperature: f32, inputs: u64 },
    /// The score is `log softmax(z)[t]`. `TeacherIds` rise, each with its probability `p` in `TeacherMass`; entries
    /// that are left over have the id `i32::MAX` and no mass. The divergence is `sum(p log(p / q))`, and the loss
    /// `(1 - cross_entropy) temperature² divergence - cross_entropy score`.
    Distill { temperature: f32, cross_entropy: f32, top_k: u64 },
    /// No softmax: the score is the first logit, and nothing is `correct`. The loss is `Head::loss` at an entropy of 0,
    /// or without `inputs` the score's negative.
    Value { inputs: u64 },
}

impl Rule {
    /// The columns that a head has beyond those of every rule, in the order of `Head::extras`.
    pub fn columns(self) -> &'static [Column] {
        use Column::*;
        match self {
            Rule::CrossEntropy | Rule::Value { inputs: 0 } => &[],
            Rule::LogProb { top_k: 0, .. } => &[Entropy, EntropyWeight],
            Rule::LogProb { .. } => &[Entropy, TopIds, TopLogProbs],
            Rule::Formula { .. } => &[Entropy, Inputs],
            Rule::Distill { .. } => &[Entropy, Divergence, TeacherIds, TeacherMass],
            Rule::Value { .. } => &[Inputs],
        }
    }

    pub fn temperature(self) -> Option<f32> {
        match self {
            Rule::CrossEntropy | Rule::Value { .. } => None,
            Rule::LogProb { temperature, .. }
            | Rule::Formula { temperature, .. }
            | Rule::Distill { temperature, .. } => Some(temperature),
        }
    }

    /// That of the scores.
    pub fn score_temperature(self) -> f32 {
        self.temperature().filter(|_| !matches!(self, Rule::Distill { .. })).unwrap_or(1.0)
    }

    pub fn top_k(self) -> u64 {
        match self {
            Rule::LogProb { top_k, .. } | Rule::Distill { top_k, .. } => top_k,
            Rule::CrossEntropy | Rule::Formula { .. } | Rule::Value { .. } => 0,
        }
    }

    pub fn inputs(self) -> u64 {
        match self {
            Rule::Formula { inputs, .. } | Rule::Value { inputs } => inputs,
            Rule::CrossEntropy | Rule::LogProb { .. } | Rule::Distill { .. } => 0,
        }
    }

    pub fn is_value(self) -> bool {
        matches!(self, Rule::Value { .. })
    }

    /// The entries that a head's column has for each target.
    pub fn width(self, column: Column) -> u64 {
        match column {
            Column::Inputs => self.inputs(),
            Column::TeacherIds | Column::TeacherMass | Column::TopIds | Column::TopLogProbs => self.top_k(),
            _ => 1,
        }
    }
}
