//! DPO's reference scores, for pairs that bring none: those of the weights that the run starts from.
//!
//! They are taken before the first step, so the reference model never shares the device. A file in the run's folder
//! keeps them for restarts: the probe, then each example's digest and score, in little-endian order.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use shardwright_runtime::{DataPosition, Dataset, Example, IGNORE, Trainer};

use super::eval::HeldOut;
use crate::{files, rank, terminal};

const FILE: &str = "reference-scores.bin";
const COLUMN: &str = "ref_logprobs";
/// Two devices, or two precisions, agree on a score within this share of it.
const TOLERANCE: f64 = 0.02;

type Key = [u8; 16];

#[derive(Default)]
pub struct References {
    path: PathBuf,
    /// The reference's score of the run's first example, by which it is known again.
    pub probe: Option<f64>,
    /// Each example's sum over its targets.
    scores: HashMap<Key, f64>,
}

impl References {
    /// With what the folder holds of the reference that has this probe.
    pub fn open(folder: &Path, probe: Option<f64>) -> Self {
        let path = folder.join(FILE);
        // What is missing or is another run's is computed again.
        let bytes = std::fs::read(&path).unwrap_or_default();
        let own = probe.and_then(|probe| bytes.strip_prefix(&probe.to_le_bytes())).unwrap_or_default();
        let entry =
            |entry: &[u8; 24]| Some((*entry.first_chunk()?, f64::from_le_bytes(*entry.last_chunk()?)));
        Self { scores: own.as_chunks().0.iter().filter_map(entry).collect(), probe, path }
    }

    pub fn lacks(&self, example: &Example) -> bool {
        example.column(COLUMN).is_none() && !self.scores.contains_key(&key(example))
    }

    /// The trainer must have the reference's weights, which `first` shows.
    fn check_weights(&mut self, trainer: &mut Trainer, first: &Example) -> Result<()> {
        let score = sum(first, &trainer.score(std::slice::from_ref(first))?[0]);
        let probe = *self.probe.get_or_insert(score);
        ensure!(
            (score - probe).abs() <= TOLERANCE * probe.abs().max(1.0),
            "the run needs more scores of its reference model, and these weights are not that model's; name the \
             weights that the run started from"
        );
        Ok(())
    }

    /// Scores them together, as the step will, so that the first step's loss is ln 2.
    pub fn score(&mut self, trainer: &mut Trainer, examples: &[Example]) -> Result<()> {
        if examples.iter().any(|example| self.lacks(example)) {
            for (example, scores) in examples.iter().zip(trainer.score(examples)?) {
                self.scores.entry(key(example)).or_insert(sum(example, &scores));
            }
        }
        Ok(())
    }

    pub fn save(&self) -> Result<()> {
        let Some(probe) = self.probe.filter(|_| rank::leads()) else { return Ok(()) };
        let entries =
            self.scores.iter().flat_map(|(key, score)| key.iter().copied().chain(score.to_le_bytes()));
        files::write(&self.path, &probe.to_le_bytes().into_iter().chain(entries).collect::<Vec<_>>(), true)
    }

    /// The loss reads only each example's sum, so that is spread evenly over its targets.
    pub fn attach(&self, examples: Vec<Example>) -> Result<Vec<Example>> {
        let attach = |example: Example| {
            if example.column(COLUMN).is_some() {
                return Ok(example);
            }
            let unscored =
                "skipped steps have used up the pairs that have reference scores; start the command again";
            let share =
                self.scores.get(&key(&example)).context(unscored)? / targets(&example).count().max(1) as f64;
            let places = example.tokens().len().saturating_sub(1);
            Ok(example.with_column(COLUMN, vec![share as f32; places]))
        };
        examples.into_iter().map(attach).collect()
    }
}

/// The pairs that a run has yet to train on.
pub struct Needed<'a> {
    pub dataset: &'a Dataset,
    pub position: Option<&'a DataPosition>,
    pub steps: Option<u64>,
    /// For the steps that may be skipped.
    pub slack: u64,
}

impl Needed<'_> {
    /// Returns whether any lacked scores. `load` gives the trainer the reference's weights, and is called only then.
    pub fn score(
        &self,
        references: &mut References,
        trainer: &mut Trainer,
        held_out: Option<&HeldOut>,
        load: impl FnOnce(&mut Trainer) -> Result<()>,
    ) -> Result<bool> {
        let mut load = Some(load);
        let mut score = |trainer: &mut Trainer, examples: Vec<_>| {
            if examples.iter().any(|example| references.lacks(example))
                && let Some(load) = load.take()
            {
                terminal::status("scoring the pairs with the reference model");
                load(trainer)?;
                let first = self.dataset.clone().batches(None)?.next().context("there are no pairs")??;
                references.check_weights(trainer, &first.examples[0])?;
            }
            references.score(trainer, &examples)
        };
        // By then every pair has had its turn.
        let last_epoch = self.position.map_or(1, |position| position.epoch() + 2);
        let steps = self.steps.map_or(usize::MAX, |steps| steps.saturating_add(self.slack) as usize);
        for batch in self.dataset.clone().batches(self.position)?.take(steps) {
            let batch = batch?;
            score(trainer, batch.examples)?;
            if batch.position.epoch() >= last_epoch {
                break;
            }
        }
        held_out.map(|held_out| held_out.each_group(trainer, &mut score)).transpose()?;
        Ok(load.is_none())
    }
}

fn targets(example: &Example) -> impl Iterator<Item = usize> {
    let places = example.tokens().len().saturating_sub(1);
    (0..places).filter(|at| example.labels().is_none_or(|labels| labels[at + 1] != IGNORE))
}

fn sum(example: &Example, scores: &[f32]) -> f64 {
    targets(example).map(|at| f64::from(scores[at])).sum()
}

fn key(example: &Example) -> Key {
    let mut hasher = Sha256::new_with_prefix((example.tokens().len() as u64).to_le_bytes());
    example.tokens().iter().for_each(|token| hasher.update(token.to_le_bytes()));
    example.labels().into_iter().flatten().for_each(|label| hasher.update(label.to_le_bytes()));
    *hasher.finalize().first_chunk().expect("a digest has 32 bytes")
}
