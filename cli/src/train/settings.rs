//! What a checkpoint records of its run, besides the trainer's own state. Fields are only ever added, with defaults.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use shardwright_runtime::Checkpoint;

use super::Args;
use crate::terminal;

const MAX_SKIPPED: u64 = 5;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// The digest of the command that saved it.
    pub command: String,
    pub steps: Option<u64>,
    pub epochs: Option<u64>,
    pub tokens: Option<u64>,
    pub eval_data: Option<String>,
    pub eval_every: Option<u64>,
    pub eval_examples: Option<NonZeroUsize>,
    pub save_every: Option<u64>,
    pub save_in_background: bool,
    max_skipped: Option<u64>,
    /// Which of the settings that leave the answer alone were named, and not chosen for the machine.
    pub named: Named,
    /// Of the saved step, by which its line in a log is known.
    pub loss: Option<f64>,
    /// DPO's reference model is known by this score of the run's first example.
    pub reference: Option<f64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Named {
    pub micro_batch: bool,
    pub recompute: bool,
    pub chunk_tokens: bool,
    pub offload: bool,
    pub mesh: bool,
}

impl Settings {
    /// `None` for a checkpoint that the library or an older `train` saved.
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        let own = checkpoint.run_settings().filter(|settings| settings.get("command").is_some());
        let unreadable = || format!("{}: the run's settings cannot be read", checkpoint.path().display());
        own.map(|settings| Self::deserialize(settings).with_context(unreadable)).transpose()
    }

    /// The flags, over the settings of the run that they resume.
    pub fn new(args: &Args, command: String, stored: Option<&Self>) -> Self {
        let mut own = Self { command, ..stored.cloned().unwrap_or_default() };
        if args.steps.or(args.epochs).or(args.tokens).is_some() {
            (own.steps, own.epochs, own.tokens) = (args.steps, args.epochs, args.tokens);
        }
        if let Some(path) = &args.eval_data {
            let whole = path.canonicalize().unwrap_or_else(|_| path.clone());
            own.eval_data = whole.into_os_string().into_string().ok();
        } else if let Some(gone) = own.eval_data.take_if(|path| is_gone(path.as_ref())) {
            terminal::notice(format_args!("the run's --eval-data, {gone}, is gone, so it goes on without"));
        }
        own.eval_every = args.eval_every.or(own.eval_every);
        own.eval_examples = args.eval_examples.or(own.eval_examples);
        own.save_every = args.save_every.or(own.save_every);
        own.save_in_background |= args.save_in_background;
        own.max_skipped = args.max_skipped.or(own.max_skipped);
        if let Some(stored) = stored {
            let changed = stored.flags().into_iter().zip(own.flags()).filter(|(was, now)| was != now);
            for ((flag, was), (_, now)) in changed {
                let [was, now] = [was, now].map(|value| value.unwrap_or("none".into()));
                terminal::notice(format_args!("--{flag} was {was}, and is now {now}"));
            }
        }
        own
    }

    pub fn max_skipped(&self) -> u64 {
        self.max_skipped.unwrap_or(MAX_SKIPPED)
    }

    fn flags(&self) -> [(&'static str, Option<String>); 8] {
        let text = |number: Option<u64>| number.map(|number| number.to_string());
        [
            ("steps", text(self.steps)),
            ("epochs", text(self.epochs)),
            ("tokens", text(self.tokens)),
            ("eval-data", self.eval_data.clone()),
            ("eval-every", text(self.eval_every)),
            ("eval-examples", self.eval_examples.map(|count| count.to_string())),
            ("save-every", text(self.save_every)),
            ("max-skipped", text(Some(self.max_skipped()))),
        ]
    }
}

/// A hub id is no absolute path.
fn is_gone(path: &Path) -> bool {
    path.is_absolute() && !path.exists()
}
