//! The cast of the logits' gradient, where it is made in their place.

use serde_json::json;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::op::{Cast, Fp8, Head};
use shardwright_plan::task::Rule;
use shardwright_plan::{DType, HeadScratch, Op, op};

use super::{Lower, constants, in_chunk, results, softmax, weights};
use crate::Error;
use crate::base::kernels::{Kernels, Source, blocks, unsupported};

/// From the logits to their gradient in FP8. Plain cross-entropy knows its amax from a row's sums, and so never stores the gradient in BF16.
pub fn narrow(op: &Head, cast: &Cast, lower: Lower, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let Some(out) = cast.plain else { return unsupported("the logits' gradient has no plain cast") };
    let (scratch, measures) = (HeadScratch::of(op), op.fp8.as_ref().is_some_and(|fp8| fp8.recipe.measures()));
    let amax = cast.amax.filter(|_| measures);
    let from_logits = op.rule == Rule::CrossEntropy
        && op.ranks.is_one()
        && op.transform.is_none()
        && op.label_smoothing == 0.0;
    let mut launches = Vec::new();
    if from_logits {
        let source = Source::new("head_softmax", constants(op)).with(json!({ "defers": true })).threads(1024);
        let inputs = [Some(scratch.logits), None, Some(op.targets), weights(op)];
        let args = inputs.into_iter().chain(results(op)).chain([Some(scratch.rows), amax]).map(Arg::Pointer);
        launches.extend(amax.map(Launch::Zero));
        launches.push(kernels.launch(source, Blocks::PerChunkRows(1), in_chunk(op, args))?);
    } else {
        launches.extend(softmax(op, &scratch, kernels)?);
        if measures {
            let source = op::Source::Matrix { x: scratch.logits };
            launches
                .extend(lower(&Op::Fp8(Fp8::Measure { source, amax, recomputed: None }), kernels)?.launches);
        }
    }
    let source = Source::new("head_narrow", constants(op)).with(json!({
        "from_logits": from_logits, "seen": cast.seen.is_some(),
        "power_of_two": cast.power_of_two, "e5m2": out.values.dtype == DType::E5m2,
    }));
    let operands =
        [Some(scratch.logits), Some(op.targets), Some(scratch.rows), cast.amax, cast.seen, Some(out.factors)];
    let args = operands.map(Arg::Pointer).into_iter().chain([Arg::ChunkStart, Arg::ChunkRows]).collect();
    launches.push(kernels.launch(source, blocks(op.chunk_rows, 1)?, args)?);
    Ok(launches)
}
