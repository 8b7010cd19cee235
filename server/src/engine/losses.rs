//! Tinker's losses, as columns of the library's `served`. Each is a sum over tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardwright_runtime::{Error, Example, IGNORE, Result, Trainer};

use super::job::Outcome;
use crate::base::refusal::{Answer, Refusal, require};

/// Above any ratio that the loss takes, and small enough to square.
const LARGE: f32 = 1e9;

pub const NO_STABLE_REINFORCE: &str = "`stable_reinforce` has no public definition, so this server refuses it; give `loss_fn=importance_sampling`";

/// With the bounds on the ratio of probabilities, or with beta.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Loss {
    CrossEntropy,
    Ppo([f32; 2]),
    Cispo([f32; 2]),
    Gspo([f32; 2]),
    Dro(f32),
}

/// Place `i` of `tokens` predicts the targets from `i * width` on. Each input has a number for each target.
#[derive(Serialize, Deserialize)]
pub struct Datum {
    pub tokens: Vec<u32>,
    pub targets: Vec<u32>,
    pub inputs: BTreeMap<String, Vec<f32>>,
}

impl Loss {
    pub fn named(name: &str, mut settings: BTreeMap<String, f64>) -> Answer<Self> {
        if let Some((key, value)) = settings.iter().find(|(_, value)| value.is_nan()) {
            return Err(Refusal::invalid(format!("`{key}` is {value}")));
        }
        let mut take = |key: &str| settings.remove(key).map(|value| (value as f32).clamp(-LARGE, LARGE));
        let mut bounds = |low, high| {
            let own =
                [take("clip_low_threshold").unwrap_or(low), take("clip_high_threshold").unwrap_or(high)];
            require(own[0] <= own[1], || "`clip_low_threshold` is above `clip_high_threshold`".into())
                .map(|()| own)
        };
        let loss = match name {
            "cross_entropy" => Loss::CrossEntropy,
            "importance_sampling" => Loss::Ppo([0.0, LARGE]),
            "ppo" => Loss::Ppo(bounds(0.8, 1.2)?),
            "cispo" => Loss::Cispo(bounds(0.0, 4.0)?),
            "gspo" => Loss::Gspo(bounds(1.0 - 3e-4, 1.0 + 4e-4)?),
            "dro" => {
                Loss::Dro(take("beta").ok_or(Refusal::invalid("`dro` needs `beta` in `loss_fn_config`"))?)
            }
            "stable_reinforce" => return Err(Refusal::invalid(NO_STABLE_REINFORCE)),
            _ => {
                let known = "cross_entropy, importance_sampling, ppo, cispo, gspo and dro";
                return Err(Refusal::invalid(format!("there is no loss `{name}`; this server has {known}")));
            }
        };
        settings
            .keys()
            .next()
            .map_or(Ok(loss), |key| Err(Refusal::invalid(format!("`{name}` has no setting `{key}`"))))
    }

    fn inputs(self) -> &'static [&'static str] {
        match self {
            Loss::CrossEntropy => &["weights"],
            Loss::Ppo(_) | Loss::Cispo(_) | Loss::Dro(_) => &["logprobs", "advantages"],
            Loss::Gspo(_) => &["logprobs", "advantages", "sequence_ratio_mask"],
        }
    }

    /// Whether the datum has just what the loss reads.
    pub fn check(self, datum: &Datum) -> Answer<()> {
        let (names, count) = (self.inputs(), datum.targets.len());
        require(matches!(self, Loss::CrossEntropy) || datum.width() == 1, || {
            "only `cross_entropy` takes several targets for a token".into()
        })?;
        for name in names {
            require(datum.inputs.contains_key(*name), || format!("it lacks `{name}`"))?;
        }
        datum.inputs.iter().try_for_each(|(name, values)| {
            require(names.contains(&name.as_str()), || format!("the loss reads no `{name}`"))?;
            require(values.len() == count, || {
                format!("it has {} `{name}` for {count} targets", values.len())
            })?;
            require(values.iter().all(|value| value.is_finite()), || {
                format!("one of its `{name}` is not finite")
            })
        })
    }
}

impl Datum {
    pub fn width(&self) -> usize {
        self.targets.len() / self.tokens.len()
    }

    /// One for each of a place's targets, so each costs a pass.
    fn examples(&self, loss: Loss) -> impl Iterator<Item = Example> {
        (0..self.width()).map(move |which| {
            let own = |name: &str| {
                Vec::from_iter(self.inputs[name].iter().copied().skip(which).step_by(self.width()))
            };
            let targets = Vec::from_iter(self.targets.iter().copied().skip(which).step_by(self.width()));
            let (term, input, [low, high], beta) = match loss {
                Loss::CrossEntropy => ("of_logprob", "weights", [0.0; 2], 0.0),
                Loss::Ppo(bounds) | Loss::Gspo(bounds) => ("of_clipped_ratio", "advantages", bounds, 0.0),
                Loss::Cispo(bounds) => ("of_weighted_logprob", "advantages", bounds, 0.0),
                Loss::Dro(beta) => ("of_logprob", "advantages", [0.0; 2], beta),
            };
            let constants = [
                ("old_logprobs", 0.0),
                ("of_logprob", 0.0),
                ("of_clipped_ratio", 0.0),
                ("of_weighted_logprob", 0.0),
                ("of_distance", beta),
                ("lowest_ratio", low),
                ("highest_ratio", high),
            ];
            let example = Example::new([&self.tokens[..], &targets[targets.len() - 1..]].concat())
                .with_labels(Vec::from_iter([IGNORE].into_iter().chain(targets.iter().map(|&id| id as i32))));
            let example = constants
                .into_iter()
                .fold(example, |example, (name, value)| example.with_column(name, vec![value; targets.len()]))
                .with_column(term, own(input));
            match self.inputs.get("logprobs") {
                Some(old) => example.with_column("old_logprobs", bounded(old.iter().copied())),
                None => example,
            }
        })
    }

    /// Old log-probabilities against which each token has the ratio of the whole sequence, and its own gradient.
    fn against_sequence(&self, logprobs: &[f32]) -> Vec<f32> {
        let (old, mask) = (&self.inputs["logprobs"], &self.inputs["sequence_ratio_mask"]);
        let terms =
            logprobs.iter().zip(old).zip(mask).map(|((new, old), mask)| f64::from(mask * (new - old)));
        let count = mask.iter().copied().map(f64::from).sum::<f64>();
        let mean = if count > 0.0 { terms.sum::<f64>() / count } else { 0.0 };
        bounded(logprobs.iter().map(|new| new - mean as f32))
    }
}

fn bounded(values: impl Iterator<Item = f32>) -> Vec<f32> {
    values.map(|value| value.clamp(-LARGE, LARGE)).collect()
}

pub fn pass(trainer: &mut Trainer, data: &[Datum], loss: Loss, trains: bool) -> Result<Outcome> {
    let owners = Vec::from_iter(data.iter().enumerate().flat_map(|(at, datum)| vec![at; datum.width()]));
    let at_datum = |error| match error {
        Error::Example { index, cause } => Error::Request(format!("datum {}: {cause}", owners[index])),
        other => other,
    };
    let mut examples = Vec::from_iter(data.iter().flat_map(|datum| datum.examples(loss)));
    if let Loss::Gspo(_) = loss {
        let scores = trainer.score(&examples).map_err(at_datum)?;
        let each = examples.into_iter().zip(data.iter().zip(scores));
        examples = each
            .map(|(one, (datum, own))| one.with_column("old_logprobs", datum.against_sequence(&own)))
            .collect();
    }
    let done =
        if trains { trainer.forward_backward_scored(&examples) } else { trainer.evaluate_scored(&examples) };
    let (pass, scores) = done.map_err(at_datum)?;
    let mut scores = &scores[..];
    let logprobs = data.iter().map(|datum| {
        let own = scores.split_off(..datum.width()).expect("each example has its scores");
        (0..datum.targets.len()).map(|at| own[at % own.len()].scores[at / own.len()]).collect()
    });
    Ok(Outcome { loss: pass.loss, logprobs: logprobs.collect(), grad_norm: None })
}
