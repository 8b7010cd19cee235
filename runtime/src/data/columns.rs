//! What a line of token ids has beside them for the role's loss. Keys that the role does not read are passed over.

use serde_json::{Map, Value};
use shardwright_plan::task::{Rule, Task};

use crate::base::example::inputs;
use crate::{Example, TopTokens};

/// The keys that the role reads.
pub(super) fn keys(task: &Task) -> impl Iterator<Item = &str> {
    let distills = matches!(task.rule, Rule::Distill { .. });
    let others = [
        task.mtp.is_some_and(|mtp| mtp.own_mask).then_some("mtp_labels"),
        (!task.replay.is_empty()).then_some("routing"),
        distills.then_some("top_ids"),
        distills.then_some("top_logprobs"),
    ];
    inputs(task).chain(others.into_iter().flatten())
}

pub(super) fn add(mut example: Example, object: &Map<String, Value>, task: &Task) -> Result<Example, String> {
    for (name, list) in inputs(task).filter_map(|name| Some((name, object.get(name)?))) {
        example = example.with_column(name, numbers(name, list)?);
    }
    if let Some(labels) = object.get("mtp_labels").filter(|_| task.mtp.is_some_and(|mtp| mtp.own_mask)) {
        example = example.with_mtp_labels(integers::<i32>("mtp_labels", labels)?);
    }
    if let Some(tokens) = object.get("routing").filter(|_| !task.replay.is_empty()) {
        example = example.with_routing(task.replay.len(), routing(tokens, task)?);
    }
    match (task.rule, object.get("top_ids"), object.get("top_logprobs")) {
        (Rule::Distill { .. }, Some(ids), Some(logprobs)) => {
            Ok(example.with_teacher(teacher(ids, logprobs)?))
        }
        _ => Ok(example),
    }
}

pub(super) fn integers<T: TryFrom<i64>>(key: &str, list: &Value) -> Result<Vec<T>, String> {
    let list = list.as_array().ok_or_else(|| format!("`{key}` must be a list of integers"))?;
    let integer = |(at, value): (usize, &Value)| {
        // Tables that have passed through a float column write 464 as 464.0.
        let whole = || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        let number = value.as_i64().or_else(whole).and_then(|number| T::try_from(number).ok());
        number.ok_or_else(|| format!("`{key}[{at}]` is {value}, which is not a token id"))
    };
    list.iter().enumerate().map(integer).collect()
}

pub(super) fn numbers(key: &str, list: &Value) -> Result<Vec<f32>, String> {
    let list = list.as_array().ok_or_else(|| format!("`{key}` must be a list of numbers"))?;
    let number = |(at, value): (usize, &Value)| {
        let number = value.as_f64().map(|number| number as f32).filter(|number| number.is_finite());
        number.ok_or_else(|| format!("`{key}[{at}]` is {value}, which is not a finite number"))
    };
    list.iter().enumerate().map(number).collect()
}

fn routing(tokens: &Value, task: &Task) -> Result<Vec<i32>, String> {
    let (layers, top_k, mut experts) = (task.replay.len(), task.replay_top_k() as usize, Vec::new());
    let advice =
        || format!("`routing` must have, for each token but the last, {layers} lists of {top_k} experts");
    for token in tokens.as_array().ok_or_else(advice)? {
        for list in token.as_array().filter(|lists| lists.len() == layers).ok_or_else(advice)? {
            experts.extend(
                integers::<i32>("routing", list)
                    .ok()
                    .filter(|list| list.len() == top_k)
                    .ok_or_else(advice)?,
            );
        }
    }
    Ok(experts)
}

fn teacher(ids: &Value, logprobs: &Value) -> Result<Vec<TopTokens>, String> {
    let lists = ids.as_array().zip(logprobs.as_array()).filter(|(ids, logprobs)| ids.len() == logprobs.len());
    let (ids, logprobs) = lists.ok_or("`top_ids` and `top_logprobs` must be lists of as many lists")?;
    let top = |(at, (ids, logprobs))| {
        let (ids, logprobs) = (
            integers::<u32>(&format!("top_ids[{at}]"), ids)?,
            numbers(&format!("top_logprobs[{at}]"), logprobs)?,
        );
        if ids.len() != logprobs.len() {
            return Err(format!(
                "`top_ids[{at}]` has {} entries, and `top_logprobs[{at}]` has {}",
                ids.len(),
                logprobs.len()
            ));
        }
        Ok(ids.into_iter().zip(logprobs).collect())
    };
    ids.iter().zip(logprobs).enumerate().map(top).collect()
}
