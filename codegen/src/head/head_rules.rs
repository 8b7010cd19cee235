//! The heads whose rule is not cross-entropy. A rule over the vocabulary lies between the same three GEMMs, and works on
//! the first one's exponentials where it can; a value head needs no GEMM.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Blocks, Launch, Lowering};
use shardwright_plan::op::Head;
use shardwright_plan::task::Rule;
use shardwright_plan::{Column, DType, HeadScratch, Tensor};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::{Kernels, Source, float, require_vectorised, unsupported, view};
use crate::elementwise::sums;
use crate::head::{constants, gather, in_chunk, results, weights};

fn settings(op: &Head) -> Value {
    match op.rule {
        Rule::CrossEntropy | Rule::LogProb { .. } | Rule::Value { inputs: 0 } => json!({ "rule": "score" }),
        Rule::Formula { inputs, .. } | Rule::Value { inputs } => {
            let loss = op.loss.as_ref().map(|loss| function("target_loss", loss, DType::F32));
            json!({ "rule": "formula", "inputs": inputs, "loss": loss })
        }
        Rule::Distill { cross_entropy, .. } => {
            json!({ "rule": "distill", "cross_entropy": float(cross_entropy) })
        }
    }
}

/// Whether the logits' gradient is never a multiple of the exponentials.
pub fn rewrites(op: &Head) -> bool {
    match op.rule {
        Rule::Formula { .. } => op.loss.as_ref().is_some_and(|loss| !loss.is_zero(2)),
        Rule::Distill { temperature, cross_entropy, .. } => cross_entropy != 0.0 && temperature != 1.0,
        Rule::CrossEntropy | Rule::LogProb { .. } | Rule::Value { .. } => false,
    }
}

/// As `head_tiles.cuh` lists them.
pub fn tile_fields(rule: Rule) -> u64 {
    match rule {
        Rule::CrossEntropy | Rule::Value { .. } => 2,
        Rule::Distill { temperature, .. } if temperature != 1.0 => 4,
        Rule::Distill { .. } | Rule::LogProb { .. } | Rule::Formula { .. } => 3,
    }
}

/// A kernel built on `head_rule.cuh`.
pub fn source(template: &'static str, op: &Head) -> Source {
    let rule =
        json!({ "temperature": float(op.rule.temperature().unwrap_or(1.0)), "top_k": op.rule.top_k() });
    Source::new(template, constants(op)).with(settings(op)).with(rule)
}

/// A kernel of a block a row, which an all-gather cuts in two where ranks share the vocabulary. Without `sums` it has only
/// the second half.
fn halves(
    op: &Head,
    (template, threads, sums): (&'static str, u32, bool),
    operands: &[Option<Tensor>],
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    use Column::*;
    let extras =
        [Inputs, EntropyWeight, TeacherIds, TeacherMass, Entropy, Divergence].map(|column| op.extra(column));
    let args = [operands, &[weights(op)], &results(op), &extras].concat();
    let mut half = |suffix: &str, sums: bool, finishes: bool| {
        let source =
            source(template, op).with(json!({ "sums": sums, "finishes": finishes })).threads(threads);
        let args = in_chunk(op, args.iter().copied().map(Arg::Pointer));
        kernels.launch(source.named(&format!("{template}{suffix}")), Blocks::PerChunkRows(1), args)
    };
    let Some(exchange) = HeadScratch::of(op).exchange else { return Ok(vec![half("", sums, true)?]) };
    let first = sums.then(|| half("_sums", true, false)).transpose()?;
    Ok(first.into_iter().chain([gather(op, exchange), half("_join", false, true)?]).collect())
}

/// After `head_parts`: the results, and what the other two GEMMs need.
pub fn factors(op: &Head, scratch: &HeadScratch, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let operands = [scratch.logits, scratch.x, op.weight, op.targets, scratch.rows, scratch.parts].map(Some);
    halves(op, ("head_factors", 256, op.rule.top_k() > 0), &operands, kernels)
}

/// After a plain GEMM: a pass over the logits.
pub fn passes(op: &Head, scratch: &HeadScratch, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let [ids, logprobs] = [Column::TopIds, Column::TopLogProbs].map(|column| op.extra(column));
    let operands = [Some(scratch.logits), op.bias, Some(op.targets), Some(scratch.parts), ids, logprobs];
    halves(op, ("head_rule", 1024, true), &operands, kernels)
}

pub fn value(op: &Head, kernels: &mut Kernels) -> Result<Lowering, Error> {
    require_vectorised([&op.x, &op.weight])?;
    let (scratch, dx) = (HeadScratch::of(op), op.gradients.as_ref().map(|gradients| gradients.dx));
    if dx.is_some_and(|dx| !dx.is_dense()) {
        return unsupported("the head's input gradient must be dense");
    }
    // Each target's terms of the weight's and the bias's gradient.
    let (terms, slopes) = (scratch.dx, Tensor { rows: op.chunk_rows, cols: 1, stride: 1, ..scratch.rows });
    let source = Source::new("head_value", json!({ "x": view(&op.x) })).with(settings(op));
    let args = [Some(op.x), Some(op.weight), op.bias, Some(op.rows), op.extra(Column::Inputs), weights(op)];
    let args = args.into_iter().chain(results(op)).chain([dx, Some(terms), Some(slopes)]).map(Arg::Pointer);
    let mut per_chunk = vec![kernels.launch(source, Blocks::PerChunkRows(8), in_chunk(op, args))?];
    if let Some(gradients) = &op.gradients {
        let sums = [
            gradients.dweight.map(|dweight| (terms, dweight.row_range(0, 1))),
            gradients.dbias.map(|dbias| (slopes, dbias.columns(0, 1))),
        ];
        for (x, out) in sums.into_iter().flatten() {
            per_chunk.push(sums::column_sum(&x, &out, true, kernels)?);
        }
    }
    let summary = format!("chunks of {} targets: generated kernel, a dot product each", op.chunk_rows);
    Ok(Lowering {
        summary,
        launches: dx.map(Launch::Zero).into_iter().collect(),
        per_chunk,
        pauses: Vec::new(),
    })
}
