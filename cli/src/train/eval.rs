//! The loss on held-out data. It comes from the forward pass alone, so it changes nothing of the run.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use shardwright_driver::Plan;
use shardwright_plan::task::{Rule, Seed};
use shardwright_runtime::{DataCounts, Dataset, Example, IGNORE, PlanInternals, Trainer};

use super::references::References;
use super::stop::on_all_ranks;
use crate::score;

pub struct HeldOut {
    pub data: Dataset,
    /// How many of the first documents count.
    pub documents: usize,
}

#[derive(Clone, Default)]
pub struct Evaluation {
    pub loss: f64,
    pub targets: u64,
    /// The role's, under the names that a step has for them.
    pub metrics: BTreeMap<String, f64>,
}

/// A role that trains by cross-entropy is held to that alone, without smoothing or the terms of other heads, so that
/// runs can be compared. Its held-out data then needs nothing but tokens.
pub fn is_plain(plan: &Plan) -> bool {
    let task = &plan.body().task;
    task.rule == Rule::CrossEntropy && !matches!(task.seed, Seed::Dpo { .. })
}

fn is_target(example: &Example, at: usize) -> bool {
    example.labels().is_none_or(|labels| labels[at + 1] != IGNORE)
}

impl HeldOut {
    /// Finds what would spoil an evaluation now, and not when the run has ended.
    pub fn check(&self) -> Result<()> {
        let has_target = |piece: &Example| (1..piece.tokens().len()).any(|at| is_target(piece, at - 1));
        let mut documents = self.data.documents().take(self.documents);
        let found = documents.find(|one| one.as_ref().map_or(true, |one| one.pieces.iter().any(has_target)));
        ensure!(found.transpose()?.is_some(), "--eval-data has no unmasked target, so it has no loss");
        Ok(())
    }

    /// About a step's examples at a time.
    pub fn each_group(
        &self,
        trainer: &mut Trainer,
        mut take: impl FnMut(&mut Trainer, Vec<Example>) -> Result<()>,
    ) -> Result<()> {
        let mut documents = self.data.documents().take(self.documents);
        loop {
            let group = score::next_group(trainer, &mut documents, &mut DataCounts::default());
            let Some(group) = on_all_ranks(trainer, group)?? else { return Ok(()) };
            let examples: Vec<_> = group.into_iter().flat_map(|document| document.pieces).collect();
            if !examples.is_empty() {
                take(trainer, examples)?;
            }
        }
    }

    pub fn evaluate(
        &self,
        trainer: &mut Trainer,
        plan: &Plan,
        references: Option<&References>,
    ) -> Result<Evaluation> {
        Evaluation::of(plan, references, |take| self.each_group(trainer, take))
    }
}

impl Evaluation {
    /// Over all the examples that `each_group` hands on.
    pub fn of(
        plan: &Plan,
        references: Option<&References>,
        each_group: impl FnOnce(&mut dyn FnMut(&mut Trainer, Vec<Example>) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let (mut sums, mut count) = (Evaluation::default(), 0);
        let is_dpo = matches!(plan.body().task.seed, Seed::Dpo { .. });
        each_group(&mut |trainer, examples| {
            if is_plain(plan) {
                for (example, logprobs) in examples.iter().zip(trainer.score(&examples)?) {
                    for (_, logprob) in
                        logprobs.into_iter().enumerate().filter(|&(at, _)| is_target(example, at))
                    {
                        (sums.loss, sums.targets) = (sums.loss - f64::from(logprob), sums.targets + 1);
                    }
                }
                count = sums.targets;
                return Ok(());
            }
            let examples = match references {
                Some(references) => references.attach(examples)?,
                None => examples,
            };
            let mut pass = trainer.evaluate(&examples)?;
            pass.metrics.extend((!plan.is_critic()).then_some(("accuracy".into(), pass.accuracy)));
            (sums.loss, count) = (sums.loss + pass.loss * pass.count as f64, count + pass.count);
            sums.targets += pass.targets;
            for (name, value) in pass.metrics {
                *sums.metrics.entry(name).or_default() +=
                    value * if is_dpo { pass.count } else { pass.targets } as f64;
            }
            Ok(())
        })?;
        let weight = if is_dpo { count } else { sums.targets } as f64;
        sums.metrics.values_mut().for_each(|sum| *sum /= weight);
        Ok(Evaluation { loss: sums.loss / count as f64, ..sums })
    }

    /// Its numbers as a log's keys, which start with `prefix`.
    pub fn keys(&self, prefix: &str) -> serde_json::Map<String, serde_json::Value> {
        let own = [("loss", self.loss.into()), ("targets", self.targets.into())];
        let metrics = self.metrics.iter().map(|(name, &value)| (name.as_str(), value.into()));
        own.into_iter().chain(metrics).map(|(name, value)| (format!("{prefix}{name}"), value)).collect()
    }
}

impl std::fmt::Display for Evaluation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "eval_loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, value)| write!(f, ", eval_{name} {value:.3}"))
    }
}
