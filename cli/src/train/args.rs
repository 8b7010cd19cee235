//! The flags of `train`.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use super::rate::ScheduleArgs;
use super::samples::SampleArgs;
use crate::inputs::Inputs;

#[derive(clap::Args)]
pub struct Args {
    /// JSON Lines, Parquet, plain text, Megatron's .bin/.idx, or a folder of them. Repeat it for more, and give each
    /// a weight for a blend
    #[arg(long, value_name = "[WEIGHT=]PATH", required = true)]
    pub data: Vec<PathBuf>,
    /// The last step, counted from the start of the run [default: the schedule's steps, or else one epoch]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub steps: Option<u64>,
    /// Stop after this many passes over the data
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub epochs: Option<u64>,
    /// Stop after the step that reaches this many tokens, such as 2500000 or 2.5e6
    #[arg(long, value_name = "N", value_parser = count)]
    pub tokens: Option<u64>,
    /// Held-out data, whose loss is taken before the first step and after the last
    #[arg(long, value_name = "PATH")]
    pub eval_data: Option<PathBuf>,
    /// Also take it after every N steps
    #[arg(long, value_name = "N", requires = "eval_data", value_parser = clap::value_parser!(u64).range(1..))]
    pub eval_every: Option<u64>,
    /// Take it on the first N examples [default: all]
    #[arg(long, value_name = "N", requires = "eval_data")]
    pub eval_examples: Option<NonZeroUsize>,
    /// Write a line of JSON for each step
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// Write TensorBoard's event files in this folder
    #[arg(long, value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,
    /// The folder of the run's checkpoints [default: one under `runs`, named after the command]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Save after every N steps, besides the last [default: every half hour]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub save_every: Option<u64>,
    /// Write those saves while training goes on, from a copy of the state in host memory
    #[arg(long)]
    pub save_in_background: bool,
    /// How many of the latest checkpoints stay, besides the best [default: 1]
    #[arg(long, value_name = "N")]
    pub keep: Option<NonZeroU64>,
    /// Go on from the checkpoint in --out, though another command saved it
    #[arg(long)]
    pub resume: bool,
    /// Go on from this checkpoint, which need not be the latest
    #[arg(long, value_name = "CHECKPOINT")]
    pub resume_from: Option<PathBuf>,
    /// Replace another run's checkpoints, log and events
    #[arg(long, conflicts_with_all = ["resume", "resume_from"])]
    pub force: bool,
    /// Take the examples in the file's order
    #[arg(long)]
    pub no_shuffle: bool,
    /// The peak learning rate [default: the spec's, or else 2e-5; 2e-4 for LoRA, 1e-3 for random weights]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    pub lr: Option<f64>,
    /// The weight decay of the parameters that have none of their own [default: the spec's]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    pub weight_decay: Option<f64>,
    /// The norm that gradients are clipped to; 0 for none [default: the spec's]
    #[arg(long, value_name = "X", value_parser = non_negative, allow_negative_numbers = true)]
    pub clip: Option<f64>,
    /// Stop once this many updates in a row are skipped for a gradient that is not finite [default: 5]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_skipped: Option<u64>,
    #[command(flatten)]
    pub schedule: ScheduleArgs,
    #[command(flatten)]
    pub samples: SampleArgs,
    #[command(flatten)]
    pub inputs: Inputs,
}

fn count(text: &str) -> Result<u64, String> {
    let number = text.replace('_', "").parse::<f64>().ok();
    let whole = number.filter(|number| number.fract() == 0.0 && (1.0..9e15).contains(number));
    whole
        .map(|number| number as u64)
        .ok_or_else(|| "write a whole number from 1, such as 2500000 or 2.5e6".into())
}

pub fn non_negative(text: &str) -> Result<f64, String> {
    let number = text.parse::<f64>().ok().filter(|number| *number >= 0.0);
    number.ok_or_else(|| "write a number that is not negative, such as 0.1 or 3e-4".into())
}
