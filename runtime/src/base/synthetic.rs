//! Random inputs for any role's loss, so that a plan can be checked or timed without data.

use shardwright_plan::task::{Replayed, Rule, Seed};

use crate::PlanInternals;
use crate::base::example::inputs;
use crate::base::random::Key;
use crate::{Example, IGNORE, Plan};

/// The examples with all that the plan's loss reads. DPO gets whole pairs. Old log-probabilities lie around those of a
/// uniform guess, so that a random model's ratios fall on both sides of the clipping range.
pub fn with_inputs(plan: &Plan, mut examples: Vec<Example>, seed: u64) -> Vec<Example> {
    let (task, key, mut drawn) = (&plan.body().task, Key::new(seed, "inputs"), 0);
    let mut unit = || {
        drawn += 1;
        (key.bits(drawn) >> 40) as f32 / (1 << 24) as f32
    };
    if matches!(task.seed, Seed::Dpo { .. }) && !examples.len().is_multiple_of(2) {
        examples.push(Example::new(examples[0].tokens().iter().rev().copied().collect::<Vec<_>>()));
    }
    let complete = |mut example: Example| {
        let (places, vocab) = (example.places(), plan.vocab());
        for name in inputs(task) {
            let middle = match name {
                _ if name.ends_with("_logprobs") => -(vocab as f32).ln(),
                _ if name.ends_with("_weights") => 1.0,
                _ => 0.0,
            };
            example = example
                .with_column(name, (0..places).map(|_| middle + 2.0 * unit() - 1.0).collect::<Vec<_>>());
        }
        if task.mtp.is_some_and(|mtp| mtp.own_mask) {
            let labels: Vec<_> =
                example.tokens().iter().map(|&id| if unit() < 0.25 { IGNORE } else { id as i32 }).collect();
            example = example.with_mtp_labels(labels);
        }
        if !task.replay.is_empty() {
            let list = |&Replayed { experts, top_k }: &Replayed| {
                let first = (unit() * experts as f32) as u64;
                (0..task.replay_top_k())
                    .map(move |at| if at < top_k { ((first + at) % experts) as i32 } else { -1 })
            };
            let experts: Vec<_> = (0..places).flat_map(|_| &task.replay).flat_map(list).collect();
            example = example.with_routing(task.replay.len(), experts);
        }
        let Rule::Distill { top_k, .. } = task.rule else { return example };
        let top = |_| {
            let (first, stride) = ((unit() * vocab as f32) as usize, vocab / top_k as usize);
            let count = (top_k as usize).min((2.0 * unit() * top_k as f32) as usize);
            (0..count).map(|at| (((first + at * stride) % vocab) as u32, -6.0 * unit())).collect()
        };
        example.with_teacher((0..places).map(top).collect())
    };
    examples.into_iter().map(complete).collect()
}
