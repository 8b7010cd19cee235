//! The heads: their operands, and the rules of their losses.

use super::maps::formula;
use super::shapes::{F32, I32, alike, dense, float, row};
use super::{Checked, MAX_INDEX, ensure};
use crate::ops::op::Head;
use crate::ops::task::{MAX_HEADS, MAX_INPUTS, Replayed, Rule};
use crate::{Body, Column, DType, HEAD_ROW_MULTIPLE, HeadScratch, HeadSize, MAX_EXPERTS};

pub fn check_task(body: &Body) -> Checked {
    let task = &body.task;
    ensure!(task.heads() <= MAX_HEADS, "there are {} heads; there can be {MAX_HEADS}", task.heads());
    let fits = |layer: &Replayed| layer.experts <= MAX_EXPERTS && (1..=layer.experts).contains(&layer.top_k);
    ensure!(
        task.replay.iter().all(fits) && task.width(Column::Replay) <= 1 << 24,
        "the replayed layers are out of range"
    );
    check_rule(task.rule, body.batch.vocab.min(1 << 24))?;
    let inputs = task.rule.inputs() as usize;
    ensure!(task.loss.is_some() == (inputs > 0), "the task's loss does not fit its rule");
    task.loss.iter().try_for_each(|loss| {
        ensure!(loss.columns.len() <= inputs, "the loss has more columns than its rule");
        formula("metrics", &loss.formula, 2 + inputs, loss.metrics.len())
    })
}

fn check_rule(rule: Rule, vocab: u64) -> Checked {
    ensure!(rule.temperature().is_none_or(f32::is_normal), "the temperature is out of range");
    ensure!(rule.top_k() <= vocab, "`top_k` is {}, and there are {vocab} tokens", rule.top_k());
    let fits = match rule {
        Rule::CrossEntropy | Rule::LogProb { .. } => true,
        Rule::Formula { inputs, .. } => (1..=MAX_INPUTS).contains(&inputs),
        Rule::Distill { cross_entropy, .. } => cross_entropy.is_finite(),
        Rule::Value { inputs } => inputs <= MAX_INPUTS,
    };
    ensure!(fits, "a loss setting is out of range");
    Ok(())
}

fn extras(op: &Head) -> Checked {
    check_rule(op.rule, op.vocab)?;
    let plain = op.z_loss == 0.0 && op.label_smoothing == 0.0;
    ensure!(plain || op.rule == Rule::CrossEntropy, "only cross-entropy has a z-loss or label smoothing");
    let single = op.vocab == 1 && op.ranks.is_one() && op.transform.is_none();
    ensure!(single || !op.rule.is_value(), "a value head has one output, on one rank and with no transform");
    let inputs = op.rule.inputs() as usize;
    ensure!(op.loss.is_some() == (inputs > 0), "`loss` does not fit the rule");
    op.loss.iter().try_for_each(|loss| formula("loss", loss, 2 + inputs, 3))?;
    op.extras.iter().enumerate().try_for_each(|(at, extra)| match (op.rule.columns().get(at), extra) {
        (Some(&column), Some(extra)) => {
            dense(&column.to_string(), extra, &[column.dtype()], op.x.rows, op.rule.width(column))
        }
        (None, None) => Ok(()),
        _ => Err("`extras` are not the columns of the rule".into()),
    })
}

pub fn head(op: &Head) -> Checked {
    let (x, stored, chunk) = (&op.x, op.weight.rows, op.chunk_rows);
    float("x", x)?;
    ensure!(op.adapter.is_none(), "its adapter has not been joined");
    dense("weight", &op.weight, &[x.dtype], stored, x.cols)?;
    row("bias", op.bias.as_ref(), x.dtype, stored)?;
    let multiple = if op.rule.is_value() { 8 } else { 64 };
    ensure!(stored.is_multiple_of(multiple), "`weight`'s {stored} rows are not a multiple of {multiple}");
    extras(op)?;
    let all = stored.saturating_mul(op.ranks.size.into());
    ensure!((1..=all).contains(&op.vocab), "`vocab` is {}, and `weight` has {all} rows", op.vocab);
    ensure!(
        (1..=MAX_INDEX + 1).contains(&chunk) && chunk.is_multiple_of(HEAD_ROW_MULTIPLE),
        "`chunk_rows` is {chunk}, not a multiple of {HEAD_ROW_MULTIPLE} in range"
    );
    op.transform.iter().try_for_each(|transform| formula("transform", transform, 1, 2))?;
    ensure!(
        op.z_loss.is_finite() && (0.0..=1.0).contains(&op.label_smoothing),
        "a loss setting is out of range"
    );
    dense("rows", &op.rows, I32, x.rows, 1)?;
    dense("targets", &op.targets, I32, x.rows, 1)?;
    for (name, column) in [("logprobs", &op.logprobs), ("losses", &op.losses), ("correct", &op.correct)] {
        dense(name, column, F32, x.rows, 1)?;
    }
    dense("scratch", &op.scratch, F32, op.scratch.rows, op.scratch.cols)?;
    let size = HeadSize {
        chunk_rows: chunk,
        hidden: x.cols,
        stored_vocab: stored,
        ranks: op.ranks.size,
        dtype: x.dtype,
    };
    let (has, needs) = (op.scratch.extent_bytes(), HeadScratch::bytes(size));
    ensure!(has >= needs, "`scratch` has {has} bytes, and a chunk needs {needs}");

    let Some(gradients) = &op.gradients else { return Ok(()) };
    dense("weights", &gradients.weights, F32, x.rows, 1)?;
    alike(("x", x), &[("dx", Some(&gradients.dx))])?;
    ensure!(gradients.dbias.is_none() || op.bias.is_some(), "`dbias` needs `bias`");
    row("dbias", gradients.dbias.as_ref(), DType::F32, stored)?;
    let Some(dweight) = &gradients.dweight else { return Ok(()) };
    let can_be_narrower = op.fp8.is_none() && !op.rule.is_value();
    dense("dweight", dweight, F32, stored, if can_be_narrower { dweight.cols.min(x.cols) } else { x.cols })
}
