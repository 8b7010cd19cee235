//! The fused head: three GEMMs a chunk, with the softmax in the first one's epilogue or in a pass of its own. Where ranks share
//! the vocabulary, either is cut in two by an all-gather of a few numbers a target.

mod head_fp8;
pub mod head_rules;

use serde_json::{Value, json};
use shardwright_plan::DType;
use shardwright_plan::cuda::{Arg, Blocks, GemmDim, Launch, Lowering};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Collective, CollectiveKind, Head, Matmul};
use shardwright_plan::task::Rule;
use shardwright_plan::{HEAD_ROW_MULTIPLE, HeadScratch, Op, Target, Tensor};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::{Kernels, Source, float, index, pointer, require_vectorised, unsupported, view};
use crate::elementwise::sums;
use crate::gemm;
use shardwright_plan::Implementation;

/// The rows of `HeadScratch::rows`, as `head_rows.cuh` lays them out.
const TARGET_GRADIENT: u64 = 3;
const AGAIN: u64 = 4;

pub(super) fn constants(op: &Head) -> Value {
    json!({
        "chunk_rows": op.chunk_rows, "hidden": op.weight.cols, "vocab": op.vocab, "stored_vocab": op.weight.rows,
        "x": view(&op.x), "z_loss": float(op.z_loss), "label_smoothing": float(op.label_smoothing),
        "transform": function("transform", op.transform.as_ref().unwrap_or(&Formula::identity().with_slopes(1)), DType::F32),
        "ranks": op.ranks.size, "parallel": !op.ranks.is_one(),
    })
}

pub(super) fn in_chunk(op: &Head, args: impl IntoIterator<Item = Arg>) -> Vec<Arg> {
    args.into_iter().chain([Arg::ChunkStart, Arg::ChunkRows]).chain(index(op.ranks)).collect()
}

pub(super) fn gather(op: &Head, exchange: Tensor) -> Launch {
    Launch::Collective(Collective::new(CollectiveKind::AllGather, op.ranks.into(), None, exchange))
}

/// The arguments that the loss is written through.
pub(super) fn results(op: &Head) -> [Option<Tensor>; 3] {
    [op.logprobs, op.losses, op.correct].map(Some)
}

pub(super) fn weights(op: &Head) -> Option<Tensor> {
    op.gradients.as_ref().map(|gradients| gradients.weights)
}

/// Lowers the ops that stand for a head's GEMMs in FP8.
type Lower<'a> = &'a dyn Fn(&Op, &mut Kernels) -> Result<Lowering, Error>;

pub fn head(
    op: &Head,
    chosen: Implementation,
    target: Target,
    kernels: &mut Kernels,
    lower: Lower,
) -> Result<Lowering, Error> {
    require_vectorised([&op.x, &op.weight])?;
    let scratch = HeadScratch::of(op);
    let in_epilogue = chosen != Implementation::Unfused;

    let args =
        in_chunk(op, [&op.x, &op.weight, &op.rows, &op.targets, &scratch.x, &scratch.rows].map(pointer));
    let mut per_chunk =
        vec![kernels.launch(Source::new("head_gather", constants(op)), Blocks::PerChunkRows(8), args)?];
    let (mut fp8_gradients, mut narrowing) = (None, None);
    if let Some(ops) = op.fp8_ops() {
        // Its GEMMs take the whole chunk, so the rows without a target must be zeros.
        per_chunk.insert(0, Launch::Zero(scratch.x));
        per_chunk.extend(launches_of(&ops.forward, lower, kernels)?);
        fp8_gradients = Some(launches_of(&ops.backward, lower, kernels)?);
        narrowing = ops.narrowing;
    } else if !in_epilogue {
        let logits = gemm::product(&scratch.x, &op.weight, true, &scratch.logits);
        per_chunk.push(gemm::library(logits, Some(GemmDim::Rows)));
    }
    per_chunk.extend(if in_epilogue {
        exponentials(op, &scratch, target, kernels)?
    } else if let Some(cast) = &narrowing {
        head_fp8::narrow(op, cast, lower, kernels)?
    } else {
        softmax(op, &scratch, kernels)?
    });

    let mut launches = Vec::new();
    if let Some(gradients) = &op.gradients {
        if !gradients.dx.is_dense() {
            return unsupported("the head's input gradient must be dense");
        }
        launches.push(Launch::Zero(gradients.dx));
        let dx = gemm::product(&scratch.logits, &op.weight, false, &scratch.dx);
        per_chunk.extend(fp8_gradients.unwrap_or_else(|| vec![gemm::library(dx, Some(GemmDim::Rows))]));
        let source = Source::new("head_scatter", constants(op))
            .with(json!({ "unscaled": in_epilogue, "dx": view(&gradients.dx) }));
        let args = [&scratch.dx, &op.weight, &op.rows, &op.targets, &scratch.rows, &scratch.x, &gradients.dx];
        per_chunk.push(kernels.launch(source, Blocks::PerChunkRows(8), in_chunk(op, args.map(pointer)))?);
        if let (Some(dweight), None) = (&gradients.dweight, &op.fp8) {
            let [gathered, x] = [scratch.x, op.x].map(|x| x.columns(x.cols - dweight.cols, dweight.cols));
            let product = gemm::product(&scratch.logits, &gathered, false, dweight);
            per_chunk.push(gemm::library(
                Matmul { transpose_a: true, accumulate: true, ..product },
                Some(GemmDim::Inner),
            ));
            if in_epilogue {
                let factors = scratch.rows.row_range(TARGET_GRADIENT, 1);
                per_chunk.push(sums::sum_by_id(
                    op.ranks,
                    &op.targets,
                    &op.rows,
                    &x,
                    dweight,
                    Some(&factors),
                    kernels,
                )?);
            }
        }
        if let Some(dbias) = &gradients.dbias {
            per_chunk.push(sums::column_sum(&scratch.logits, dbias, true, kernels)?);
        }
    }
    let first = if in_epilogue && op.gradients.is_some() && head_rules::rewrites(op) {
        "our GEMM with the softmax in its epilogue, then a pass over the exponentials"
    } else if in_epilogue {
        "our GEMM with the softmax in its epilogue"
    } else if op.fp8.is_some() {
        "GEMMs in FP8 on whole chunks, with a softmax pass and casts"
    } else {
        "cuBLASLt, then a softmax pass"
    };
    let rest = if op.gradients.is_some() && op.fp8.is_none() { "; cuBLASLt for the gradients" } else { "" };
    let exchange = if op.ranks.is_one() { "" } else { ", and an NCCL all-gather" };
    Ok(Lowering {
        summary: format!("chunks of {} targets: {first}{exchange}{rest}", op.chunk_rows),
        launches,
        per_chunk,
        pauses: Vec::new(),
    })
}

fn launches_of(ops: &[Op], lower: Lower, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let launches = ops.iter().map(|op| Ok(lower(op, kernels)?.launches));
    Ok(launches.collect::<Result<Vec<_>, Error>>()?.concat())
}

/// Two passes, of which the second returns at once unless a logit of the chunk lay far above its row's target.
fn exponentials(
    op: &Head,
    scratch: &HeadScratch,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let col_tiles = op.weight.rows.div_ceil(if target.wgmma { gemm::TILE_COLS } else { gemm::WARPS_COLS });
    let tiles = json!({
        "col_tiles": col_tiles, "fields": head_rules::tile_fields(op.rule),
        "temperature": float(op.rule.temperature().unwrap_or(1.0)),
    });
    // A teacher's logits are read back from their exponentials.
    let stores = op.gradients.is_some() || op.rule.top_k() > 0;
    let mut launches = Vec::new();
    for only_if in [None, Some(scratch.rows.row_range(AGAIN, 1))] {
        let (source, maps) = if target.wgmma {
            let logits = gemm::pieces(&scratch.logits, op.weight.rows);
            let maps = [gemm::operand(&scratch.x, 128), gemm::operand(&op.weight, 96), logits];
            (gemm::own("head_exp", &scratch.x, col_tiles, 3), maps)
        } else {
            let sizes = json!({ "gathered": view(&scratch.x), "weight": view(&op.weight), "row_multiple": HEAD_ROW_MULTIPLE });
            (
                gemm::in_warps("head_exp_mma", target).with(sizes),
                [&scratch.x, &op.weight, &scratch.logits].map(pointer),
            )
        };
        let source = source.with(constants(op)).with(tiles.clone()).with(json!({ "stores": stores }));
        let pointers = [Some(op.targets), Some(scratch.rows), Some(scratch.tiles), only_if].map(Arg::Pointer);
        let (args, rows) = (
            in_chunk(op, maps.into_iter().chain(pointers)),
            if only_if.is_some() { 0 } else { op.chunk_rows },
        );
        launches.push(match target.wgmma {
            true => gemm::launch(source, [rows, op.weight.rows, op.weight.cols], args, kernels)?,
            false => kernels.launch(source, Blocks::Persistent, args)?,
        });

        let sums = [scratch.tiles, scratch.rows].map(Some);
        let (source, args) = match (op.rule, scratch.exchange) {
            (Rule::CrossEntropy, exchange) => (
                Source::new("head_loss", constants(op)),
                match exchange {
                    Some(_) => [&sums[..], &[exchange]].concat(),
                    None => [[sums[0], weights(op), sums[1]], results(op)].concat(),
                },
            ),
            _ => {
                (head_rules::source("head_parts", op), [sums, [op.targets, scratch.parts].map(Some)].concat())
            }
        };
        let args = in_chunk(op, args.into_iter().chain([only_if]).map(Arg::Pointer));
        launches.push(kernels.launch(
            source.with(tiles.clone()).threads(512),
            Blocks::PerChunkRows(16),
            args,
        )?);
    }
    if op.rule != Rule::CrossEntropy {
        return Ok([launches, head_rules::factors(op, scratch, kernels)?].concat());
    }
    if let Some(exchange) = scratch.exchange {
        let args = [Some(exchange), Some(op.targets), weights(op), Some(scratch.rows)]
            .into_iter()
            .chain(results(op));
        let (source, args) = (Source::new("head_join", constants(op)), in_chunk(op, args.map(Arg::Pointer)));
        launches.extend([gather(op, exchange), kernels.launch(source, Blocks::PerChunkRows(256), args)?]);
    }
    Ok(launches)
}

fn softmax(op: &Head, scratch: &HeadScratch, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    if op.rule != Rule::CrossEntropy {
        return head_rules::passes(op, scratch, kernels);
    }
    let mut pass = |source: Source, more: &[&[Option<Tensor>]]| {
        let args = [Some(scratch.logits), op.bias, Some(op.targets)].into_iter().chain(more.concat());
        kernels.launch(source.threads(1024), Blocks::PerChunkRows(1), in_chunk(op, args.map(Arg::Pointer)))
    };
    let Some(exchange) = scratch.exchange else {
        return Ok(vec![pass(Source::new("head_softmax", constants(op)), &[&[weights(op)], &results(op)])?]);
    };
    let half = |entry, joined| {
        Source::new("head_softmax_parallel", constants(op)).named(entry).with(json!({ "joined": joined }))
    };
    Ok(vec![
        pass(half("head_softmax_sums", false), &[&[Some(exchange)]])?,
        gather(op, exchange),
        pass(half("head_softmax_join", true), &[&[Some(exchange), weights(op)], &results(op)])?,
    ])
}
