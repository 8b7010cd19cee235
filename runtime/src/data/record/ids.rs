//! A record of token ids, with its padding taken off and its masks and weights applied.

use serde_json::{Map, Value};
use shardwright_plan::task::Task;

use super::fields::Fields;
use crate::Example;
use crate::data::columns::{self, integers, numbers};

/// Each has a factor on the loss for every token, or for every token after the first.
pub(super) const FACTORS: [&str; 9] = [
    "loss_mask",
    "completion_mask",
    "assistant_masks",
    "assistant_mask",
    "response_mask",
    "action_mask",
    "mask",
    "weights",
    "loss_weights",
];

pub(super) fn example(fields: &mut Fields, of_loss: &mut Fields, task: &Task) -> Result<Example, String> {
    let mut example =
        Example::new(integers::<u32>("input_ids", &fields.json("input_ids")?.unwrap_or_default())?);
    let count = example.tokens().len();
    if let Some(labels) = fields.json("labels")? {
        example = example.with_labels(integers::<i32>("labels", &labels)?);
    }
    let mut read = Map::new();
    for key in columns::keys(task) {
        read.extend(of_loss.json(key)?.or(fields.json(key)?).map(|value| (key.into(), value)));
    }
    example = columns::add(example, &read, task)?;
    example.check_lengths()?;

    for key in FACTORS {
        let Some(factors) = list(fields, key)? else { continue };
        if !(count.saturating_sub(1)..=count).contains(&factors.len()) {
            return Err(format!(
                "`{key}` has {} entries for {count} tokens; give one a token",
                factors.len()
            ));
        }
        example = example.weighted(|at| factors[at + factors.len() - count]);
    }

    let mut kept = 0..count;
    if let Some(mask) = list(fields, "attention_mask")? {
        if mask.len() != count {
            return Err(format!("`attention_mask` has {} entries for {count} tokens", mask.len()));
        }
        let is_token = |bit: &f32| *bit != 0.0;
        kept = mask.iter().position(is_token).unwrap_or(0)
            ..mask.iter().rposition(is_token).map_or(0, |at| at + 1);
        if mask[kept.clone()].iter().any(|&bit| bit != 1.0) {
            return Err(
                "`attention_mask` must be one run of ones, with zeros only before and after it".into()
            );
        }
    }
    let positions = list(fields, "position_ids")?.unwrap_or_default();
    let restarts =
        positions.get(kept.clone()).is_some_and(|kept| kept.windows(2).any(|pair| pair[1] < pair[0]));
    if restarts || list(fields, "seq_lengths")?.is_some_and(|lengths| lengths.len() > 1) {
        let key = if restarts { "position_ids" } else { "seq_lengths" };
        return Err(format!("`{key}` shows several examples packed into one; write one a record"));
    }
    if kept.len() == count {
        return Ok(example);
    }
    example.check_routing(task)?;
    Ok(example.slice(if kept.is_empty() { 0..1 } else { kept }))
}

fn list(fields: &mut Fields, key: &str) -> Result<Option<Vec<f32>>, String> {
    let Some(mut list) = fields.json(key)? else { return Ok(None) };
    for item in list.as_array_mut().into_iter().flatten() {
        if let Value::Bool(bit) = *item {
            *item = u8::from(bit).into();
        }
    }
    numbers(key, &list).map(Some)
}
