//! FP8: the kernels that quantise, and the choice of a product's implementation.

pub mod promoted;

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Blocks, Launch, Lowering};
use shardwright_plan::op::{self, Cast, Fp8, Matmul, Norm, Scales, Scaling, Shard};
use shardwright_plan::{DType, Target, Tensor};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::lowering;
use crate::base::kernels::{Kernels, Source, blocks, pointer, require_vectorised, unsupported, view};
use crate::{gemm, norm};
use shardwright_plan::Implementation;

const NEEDS_HOPPER: &str = "this FP8 GEMM needs Hopper";

pub fn op(op: &Fp8, chosen: Implementation, kernels: &mut Kernels) -> Result<Lowering, Error> {
    const GENERATED: &str = "generated kernel";
    let (summary, amaxes, launch) = match op {
        &Fp8::Measure { source: op::Source::Norm { kind, eps, x, weight, bias, stats }, amax, .. } => {
            let op = Norm { addend: None, gate: None, kind, eps, x, weight, bias, out: x };
            (GENERATED, [amax, None], norm::measure(&op, &stats, amax, kernels)?)
        }
        Fp8::Measure { source, amax, recomputed } => {
            let amaxes: Vec<_> = amax.iter().chain(recomputed).collect();
            (GENERATED, [*amax, *recomputed], tiles(source, &amaxes, &[], kernels)?)
        }
        Fp8::Quantize { source, cast, recomputed } => {
            let casts: Vec<_> = [cast].into_iter().chain(recomputed).collect();
            (GENERATED, [None; 2], tiles(source, &[], &casts, kernels)?)
        }
        Fp8::Transpose { scaling, x, out } => {
            let constants = json!({
                "x": view(&x.values), "out": view(&out.values), "scaling": scaling, "factor_cols": x.factors.cols,
            });
            let args = [&x.values, &x.factors, &out.values, &out.factors].map(pointer).into();
            let launch =
                kernels.launch(Source::new("fp8_transpose", constants), tile_blocks(&x.values)?, args)?;
            (GENERATED, [None; 2], launch)
        }
        Fp8::Widen { x, out } => {
            require_vectorised([out])?;
            let (source, args) =
                (Source::new("fp8_widen", json!({ "out": view(out) })), [&x.values, &x.factors, out]);
            (
                GENERATED,
                [None; 2],
                kernels.launch(source, blocks(out.elements(), 2048)?, args.map(pointer).into())?,
            )
        }
        Fp8::Attention(_) => return unsupported("it is a form of attention"),
        Fp8::MeasurePiece { shard, x, amaxes } => {
            let source = piece(shard, x).named("fp8_measure_piece");
            let args = vec![pointer(x), pointer(amaxes), Arg::Index(shard.shards)];
            (GENERATED, [Some(*amaxes), None], kernels.launch(source, blocks(x.cols, 2048)?, args)?)
        }
        Fp8::QuantizePiece { shard, power_of_two, x, amaxes, seen, out } => {
            let source =
                piece(shard, x).with(json!({ "senders": amaxes.rows, "power_of_two": power_of_two }));
            let operands = [Some(*x), Some(*amaxes), *seen, Some(out.values), Some(out.factors)];
            let args = operands.map(Arg::Pointer).into_iter().chain([Arg::Index(shard.shards)]).collect();
            let grid = blocks(x.cols.max(128 * shard.scales()), 2048)?;
            (GENERATED, [None; 2], kernels.launch(source.named("fp8_cast_piece"), grid, args)?)
        }
        Fp8::GatedMatmul { formula, product, result, amax, .. } => {
            require_vectorised([result])?;
            let ffn = result.cols;
            let (source, mut args) = own("fp8_gated_matmul", product, 3, chosen)?;
            args.extend([gemm::pieces(&product.out, ffn), gemm::pieces(result, ffn), pointer(amax)]);
            let source =
                source.with(json!({ "ffn": ffn, "formula": function("formula", formula, result.dtype) }));
            let summary = "wgmma GEMM in FP8 with the activation and its amax in its epilogue";
            (
                summary,
                [Some(*amax), None],
                gemm::launch(
                    source,
                    [product.out.rows, product.out.cols, product.a.cols / 2],
                    args,
                    kernels,
                )?,
            )
        }
        Fp8::GatedQuantize { .. } if chosen != Implementation::Tuned => return unsupported(NEEDS_HOPPER),
        Fp8::GatedQuantize { formula, product, power_of_two, result } => {
            let summary = "wgmma GEMM in FP8 with the activation and its cast in its epilogue";
            (summary, [None; 2], promoted::gated(formula, product, *power_of_two, result, kernels)?)
        }
        Fp8::MatmulMeasure { formula, product, gate_up, amax, recomputed, .. } => {
            require_vectorised([gate_up])?;
            let (source, mut args) = own("fp8_matmul_measure", product, 2, chosen)?;
            args.extend([pointer(gate_up), pointer(&product.out), pointer(amax), Arg::Pointer(*recomputed)]);
            let source = source.with(json!({
                "gate_up": view(gate_up), "out": view(&product.out), "recomputed": recomputed.is_some(),
                "formula": function("formula", formula, gate_up.dtype),
            }));
            let summary = "wgmma GEMM in FP8 with the amax of the activation's gradient in its epilogue";
            (
                summary,
                [Some(*amax), *recomputed],
                gemm::launch(
                    source,
                    [product.out.rows, product.out.cols, product.a.cols / 2],
                    args,
                    kernels,
                )?,
            )
        }
    };
    let raises =
        matches!(op, Fp8::GatedMatmul { raises: true, .. } | Fp8::MatmulMeasure { raises: true, .. });
    Ok(lowering(
        summary,
        amaxes.into_iter().flatten().filter(|_| !raises).map(Launch::Zero).chain([launch]).collect(),
    ))
}

fn piece(shard: &Shard, x: &Tensor) -> Source {
    let factor_cols = shard.scaling.factors(shard.rows, shard.cols).1;
    Source::new(
        "fp8_piece",
        json!({ "shard": shard, "piece": x.cols, "scales": shard.scales(), "factor_cols": factor_cols }),
    )
}

fn tile_blocks(x: &Tensor) -> Result<Blocks, Error> {
    blocks(x.rows.div_ceil(128) * x.cols.div_ceil(128), 1)
}

/// The kernel that makes a source a tile at a time, for either amaxes or casts.
fn tiles(
    source: &op::Source,
    amaxes: &[&Tensor],
    casts: &[&Cast],
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let inputs = source.inputs();
    require_vectorised(inputs.iter().copied())?;
    let mut args: Vec<_> = inputs.iter().copied().map(pointer).collect();
    let mut has_bias = false;
    if let op::Source::Norm { weight, bias, stats, .. } = source {
        require_vectorised([weight].into_iter().chain(bias))?;
        args.extend([pointer(weight), Arg::Pointer(*bias), pointer(stats)]);
        has_bias = bias.is_some();
    }
    args.extend(amaxes.iter().copied().map(pointer));
    let described: Vec<_> = casts.iter().map(|cast| describe(cast, &mut args)).collect();
    let formula = if let op::Source::Formula { formula, .. } = source { Some(formula) } else { None };
    let constants = json!({
        "source": source.name(), "parts": source.parts(), "inputs": inputs.iter().copied().map(view).collect::<Vec<_>>(),
        "formula": formula.map(|formula| function("formula", formula, DType::Bf16)),
        "results": formula.map(|formula| formula.outputs.len()),
        "bias": has_bias, "amaxes": amaxes.len(), "casts": described,
    });
    let name = format!("fp8_{}_{}", if casts.is_empty() { "measure" } else { "cast" }, source.name());
    let kernel = with_stash(Source::new("fp8_cast", constants), source.parts(), casts.first().copied());
    kernels.launch(kernel.named(&name), tile_blocks(inputs[0])?, args)
}

/// What a template knows of a cast, whose operands are added to `args`.
pub fn describe(
    &Cast { scaling, power_of_two, amax, seen, plain, transposed }: &Cast,
    args: &mut Vec<Arg>,
) -> Value {
    let outs = [plain, transposed].map(|out| [out.map(|out| out.values), out.map(|out| out.factors)]);
    args.extend([[amax, seen], outs[0], outs[1]].concat().into_iter().map(Arg::Pointer));
    json!({
        "amaxes": amax.map_or(0, |amax| amax.rows),
        "scaling": scaling, "power_of_two": power_of_two, "seen": seen.is_some(), "plain": plain.is_some(),
        "transposed": transposed.is_some(), "e5m2": plain.or(transposed).is_some_and(|out| out.values.dtype == DType::E5m2),
    })
}

/// Of a kernel that ends with `fp8_finish.cuh`: the room for two tiles, where it needs them.
pub fn with_stash(source: Source, parts: u64, cast: Option<&Cast>) -> Source {
    let stashes = parts == 2 && cast.is_some_and(|cast| cast.scaling != Scaling::Tensor);
    source.with(json!({ "stashes": stashes })).shared_bytes(if stashes { 2 * 128 * 128 * 2 } else { 0 })
}

/// An FP8 matrix as TMA moves it, with two values for one of BF16.
pub fn pairs(x: &Tensor) -> Tensor {
    Tensor { dtype: DType::Bf16, cols: x.cols / 2, stride: x.stride / 2, ..*x }
}

/// A kernel built on `fp8_gemm.cuh`, and its first arguments.
fn own(
    template: &'static str,
    op: &Matmul,
    staging_pieces: u64,
    chosen: Implementation,
) -> Result<(Source, Vec<Arg>), Error> {
    let Some(scales) = op.scales.as_ref().filter(|_| chosen == Implementation::Tuned) else {
        return unsupported(NEEDS_HOPPER);
    };
    require_vectorised([&op.out])?;
    let [a, b] = [&op.a, &op.b].map(pairs);
    let source = gemm::own(template, &a, op.out.cols.div_ceil(gemm::TILE_COLS), staging_pieces)
        .with(json!({ "mma_widths": [], "a_format": op.a.dtype, "b_format": op.b.dtype }));
    Ok((
        source,
        vec![
            gemm::operand(&a, 128),
            gemm::operand(&b, 96),
            pointer(&scales.a_factors),
            pointer(&scales.b_factors),
        ],
    ))
}

pub fn product(
    op: &Matmul,
    scales: &Scales,
    chosen: Implementation,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let [scaling, other] = scales.scalings;
    if chosen == Implementation::Library {
        let summary = if scales.fast { "cuBLASLt in FP8, with fast accumulation" } else { "cuBLASLt in FP8" };
        let mut launches = Vec::new();
        for (out, factors) in scales
            .packed
            .iter()
            .flat_map(|&room| scales.packed_factors(room))
            .zip([scales.a_factors, scales.b_factors])
        {
            let source = Source::new("fp8_pack", json!({ "factors": view(&factors) })).threads(128);
            launches.push(kernels.launch(
                source,
                blocks(out.rows, 1)?,
                [&factors, &out].map(pointer).into(),
            )?);
        }
        launches.push(gemm::library(op.clone(), None));
        return Ok(lowering(summary, launches));
    }
    if chosen == Implementation::Tuned {
        return Ok(lowering("wgmma GEMM in FP8", vec![promoted::product(op, kernels)?]));
    }
    if op.transpose_a {
        return unsupported(NEEDS_HOPPER);
    }
    let addend = op.addend.or(op.accumulate.then_some(op.out));
    let constants = json!({
        "a": view(&op.a), "out": view(&op.out), "a_format": op.a.dtype, "b_format": op.b.dtype,
        "tiles": other == Scaling::Tiles, "factor_cols": scales.b_factors.cols, "addend_stride": addend.unwrap_or(op.out).stride,
    });
    let args = [
        Some(op.a),
        Some(op.b),
        Some(scales.a_factors),
        Some(scales.b_factors),
        op.bias,
        addend,
        Some(op.out),
    ];
    let launch = kernels.launch(
        in_warps(Source::new("fp8_product", constants), scaling, target),
        blocks(op.out.rows.div_ceil(128) * op.out.cols.div_ceil(128), 1)?,
        args.map(Arg::Pointer).into(),
    )?;
    Ok(lowering("FP8 on tensor cores (mma)", vec![launch]))
}

/// For a kernel that includes `fp8_warps.cuh`.
pub fn in_warps(source: Source, scaling: Scaling, target: Target) -> Source {
    const STAGE_BYTES: u32 = 2 * 128 * 144;
    let stages = (target.shared_bytes / STAGE_BYTES).min(3);
    let run = if scaling == Scaling::Runs32 { 32 } else { 128 };
    let sizes = json!({ "run": run, "stages": stages, "shared_bytes": stages * STAGE_BYTES });
    source.shared_bytes(stages * STAGE_BYTES).with(sizes)
}
