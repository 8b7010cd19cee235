//! What the engine is asked to do, and what it answers.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_runtime::{Drawn, Sampling};

use super::losses::{Datum, Loss};
use crate::base::refusal::Answer;

#[derive(Serialize, Deserialize)]
pub enum Job {
    Create {
        model: String,
        lora: Lora,
    },
    /// It too creates the model.
    Load {
        model: String,
        lora: Lora,
        folder: PathBuf,
        optimizer: bool,
    },
    Pass {
        model: String,
        data: Vec<Datum>,
        loss: Loss,
        trains: bool,
    },
    Step {
        model: String,
        adam: Adam,
    },
    Save {
        model: String,
        folder: PathBuf,
        settings: Value,
    },
    /// In place of any of that name.
    Snapshot {
        model: String,
        name: String,
    },
    Release {
        model: String,
    },
    Sample {
        weights: Weights,
        prompt: Vec<u32>,
        sampling: Sampling,
    },
    /// Of a sampling job, by its number.
    Cancel(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Weights {
    Base,
    /// A model's, as they are when the job starts.
    Current(String),
    Snapshot(String),
    Saved(PathBuf),
}

/// As Tinker's `lora_config`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    pub rank: usize,
    pub seed: Option<i64>,
    pub train_attn: bool,
    pub train_mlp: bool,
    pub train_unembed: bool,
}

impl Default for Lora {
    fn default() -> Self {
        Lora { rank: 32, seed: None, train_attn: true, train_mlp: true, train_unembed: true }
    }
}

/// As Tinker's `adam_params`.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Adam {
    pub learning_rate: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    pub grad_clip_norm: f64,
}

impl Default for Adam {
    fn default() -> Self {
        Adam {
            learning_rate: 1e-4,
            beta1: 0.9,
            beta2: 0.95,
            eps: 1e-12,
            weight_decay: 0.0,
            grad_clip_norm: 0.0,
        }
    }
}

/// Each field is that of one kind of job.
#[derive(Default)]
pub struct Outcome {
    /// Of a pass. A datum's log-probabilities are in the order of its targets.
    pub loss: f64,
    pub logprobs: Vec<Vec<f32>>,
    /// Of a step that had gradients, before clipping.
    pub grad_norm: Option<f64>,
}

pub enum Event {
    Token(Box<Drawn>),
    Ended(Answer<Outcome>),
}
