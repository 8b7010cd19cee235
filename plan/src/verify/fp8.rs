//! The contracts of FP8 operands, and the host's table of delayed scales.

use super::shapes::{F32, dense, is, norm, row};
use super::stage::{disjoint, region_of};
use super::{Checked, Within, ensure};
use crate::formula::Formula;
use crate::ops::op::{
    AttentionFp8, Cast, EXPERT_RUN, Experts, ExpertsFp8, Fp8, Head, HeadFp8, InnerCasts, Matmul, Quantized,
    Scales, Scaling, Shard, Source, spread,
};
use crate::{BUCKET_MULTIPLE, Body, Category, DType, MAX_INDEX, Op, Tensor};

const FP8: &[DType] = &[DType::E4m3, DType::E5m2];
const BF16: &[DType] = &[DType::Bf16];

fn quantised(name: &str, tensor: &Tensor, scaling: Scaling, factors: &Tensor) -> Checked {
    holds(name, &Quantized { values: *tensor, factors: *factors }, scaling, tensor.rows, tensor.cols)
}

/// Whether it is a matrix of this shape, padded.
fn holds(name: &str, matrix: &Quantized, scaling: Scaling, rows: u64, cols: u64) -> Checked {
    dense(name, &matrix.values, FP8, rows, cols.next_multiple_of(scaling.run()))?;
    let (rows, cols) = scaling.factors(rows, matrix.values.cols);
    dense("factors", &matrix.factors, F32, rows, cols)
}

fn amaxes(all: [Option<&Tensor>; 2]) -> Checked {
    all.into_iter().flatten().try_for_each(|amax| is("amax", amax, F32, 1, 1))
}

/// Kernels fill the rest of a tile with zeros, and measure its results with the others.
fn tiled(formula: &Formula, inputs: usize, outputs: usize) -> Checked {
    super::maps::formula("formula", formula, inputs, outputs)?;
    ensure!(formula.keeps_zeros(), "`formula` does not give zeros from zeros");
    Ok(())
}

/// Gives the rows and columns of each of its parts.
fn source(source: &Source, recomputed: bool) -> Checked<(u64, u64)> {
    let inputs = source.inputs();
    let mut gives_recomputed = false;
    if let Source::Formula { formula, parts, .. } = source {
        let (count, results) = (inputs.len(), formula.outputs.len());
        let fits = matches!((*parts, count, results), (1, 1..=3, 1) | (1, 2..=3, 2) | (2, 3, 2..=3));
        ensure!(fits, "its source has {count} inputs, and {results} results in {parts} parts");
        tiled(formula, count, results)?;
        gives_recomputed = results as u64 > *parts;
    }
    let Tensor { rows, cols, .. } = *inputs[0];
    inputs.into_iter().try_for_each(|input| is("source", input, BF16, rows, cols))?;
    ensure!(!recomputed || gives_recomputed, "its source gives nothing again");
    if let Source::Norm { eps, x, weight, bias, stats, .. } = source {
        is("weight", weight, BF16, 1, cols).and(norm(x, weight, *eps, None))?;
        row("bias", bias.as_ref(), DType::Bf16, cols).and(dense("stats", stats, F32, rows, 2))?;
    }
    Ok((rows, cols))
}

fn cast(cast: &Cast, rows: u64, cols: u64) -> Checked {
    let Cast { scaling, amax, seen, plain, transposed, .. } = cast;
    ensure!(amax.is_some() == (*scaling == Scaling::Tensor), "`amax` is for one scale, and only for that");
    amax.iter().try_for_each(|amax| dense("amax", amax, F32, amax.rows.min(crate::MAX_RANKS), 1))?;
    amaxes([seen.as_ref(), None])?;
    let formats: Vec<_> = plain.iter().chain(transposed).map(|out| out.values.dtype).collect();
    ensure!(!formats.is_empty() && formats.first() == formats.last(), "its results are not of one format");
    plain.iter().try_for_each(|out| holds("out", out, *scaling, rows, cols))?;
    transposed.iter().try_for_each(|out| holds("out_t", out, *scaling, cols, rows))
}

fn piece(shard: &Shard, x: &Tensor) -> Checked {
    let &Shard { shards, scaling, rows, cols } = shard;
    ensure!(matches!(scaling, Scaling::Tensor | Scaling::Tiles), "runs are not cast in pieces");
    dense("x", x, BF16, 1, x.cols)?;
    let whole = x.cols.checked_mul(shards.size.into());
    ensure!(
        whole.is_some()
            && whole == rows.checked_mul(cols)
            && cols.is_multiple_of(scaling.run())
            && x.cols.is_multiple_of(BUCKET_MULTIPLE),
        "`x` is not an aligned piece of {rows} x {cols}"
    );
    Ok(())
}

/// Whether it is E4M3 with one scale.
fn whole(name: &str, x: &Quantized, rows: u64, cols: u64) -> Checked {
    ensure!(x.values.dtype == DType::E4m3, "`{name}` is not E4M3");
    holds(name, x, Scaling::Tensor, rows, cols)
}

fn attention(op: &AttentionFp8) -> Checked {
    let sizes = op.sizes();
    super::shapes::check(&Op::Attention(sizes.clone()))?;
    let widths = [op.shape.head_dim, sizes.v.cols / op.shape.kv_heads];
    ensure!(
        widths.iter().all(|width| width.is_multiple_of(Scaling::Tensor.run())),
        "its heads are not whole runs"
    );
    whole("q", &op.q, sizes.q.rows, sizes.q.cols).and(whole("k", &op.k, sizes.k.rows, sizes.k.cols))?;
    whole("v_t", &op.v_transposed, sizes.v.cols, sizes.v.rows)
}

/// A product that takes an epilogue: a fast one, or one by blocks.
fn plain_product(op: &Matmul, by_blocks: bool) -> Checked {
    let Matmul { scales: Some(scales), bias: None, addend: None, accumulate: false, .. } = op else {
        return Err("its product is not a plain one of FP8 operands".into());
    };
    let suits = if by_blocks { scales.scalings[1] == Scaling::Tiles } else { scales.fast };
    ensure!(suits, "its product is not {}", if by_blocks { "by tiles" } else { "fast" });
    product(op, scales).and(is("out", &op.out, BF16, op.a.rows, op.b.rows))
}

pub fn op(op: &Fp8) -> Checked {
    match op {
        Fp8::Measure { source: from, amax, recomputed } => {
            ensure!(amax.is_some() || matches!(from, Source::Norm { .. }), "it lacks `amax`");
            source(from, recomputed.is_some()).and(amaxes([amax.as_ref(), recomputed.as_ref()]))
        }
        Fp8::Quantize { source: from, cast: first, recomputed } => {
            let (rows, cols) = source(from, recomputed.is_some())?;
            ensure!(
                from.parts() == 1 || cols.is_multiple_of(first.scaling.run()),
                "its parts are not whole runs"
            );
            cast(first, rows, from.parts() * cols)?;
            recomputed.iter().try_for_each(|recomputed| cast(recomputed, rows, cols))
        }
        Fp8::Transpose { scaling, x, out } => {
            ensure!(matches!(scaling, Scaling::Tensor | Scaling::Tiles), "runs cannot be transposed");
            ensure!(x.values.dtype == out.values.dtype, "it changes the format");
            let (rows, cols) = (x.values.rows, out.values.rows);
            holds("x", x, *scaling, rows, cols).and(holds("out", out, *scaling, cols, rows))
        }
        Fp8::Widen { x, out } => {
            whole("x", x, out.rows, out.cols).and(is("out", out, BF16, x.values.rows, x.values.cols))
        }
        Fp8::Attention(op) => attention(op),
        Fp8::MeasurePiece { shard, x, amaxes } => {
            piece(shard, x)?;
            dense("amaxes", amaxes, F32, 1, shard.scales())
        }
        Fp8::QuantizePiece { shard, x, amaxes: all, seen, out, .. } => {
            piece(shard, x).and(amaxes([seen.as_ref(), None]))?;
            let (down, across) = shard.scaling.factors(shard.rows, shard.cols);
            dense("amaxes", all, F32, all.rows, shard.scales())?;
            dense("out", &out.values, &[DType::E4m3], 1, x.cols).and(dense(
                "factors",
                &out.factors,
                F32,
                down,
                across,
            ))
        }
        Fp8::GatedMatmul { formula, product, result, amax, .. } => {
            tiled(formula, 2, 1)?;
            plain_product(product, false).and(amaxes([Some(amax), None]))?;
            is("result", result, BF16, product.out.rows, result.cols)?;
            is("out", &product.out, BF16, result.rows, 2 * result.cols)
        }
        Fp8::GatedQuantize { formula, product, result, .. } => {
            tiled(formula, 2, 1).and(plain_product(product, true))?;
            let Tensor { rows, cols, .. } = result.values;
            ensure!(rows.is_multiple_of(4), "its rows are not a multiple of 4");
            holds("result", result, Scaling::Runs128, rows, cols)?;
            is("out", &product.out, BF16, rows, 2 * cols)
        }
        Fp8::MatmulMeasure { formula, product, gate_up, amax, recomputed, .. } => {
            tiled(formula, 3, 2 + usize::from(recomputed.is_some() || formula.outputs.len() > 2))?;
            plain_product(product, false).and(amaxes([Some(amax), recomputed.as_ref()]))?;
            is("gate_up", gate_up, BF16, product.out.rows, 2 * product.out.cols)
        }
    }
}

/// The factors and the result of a product that has `scales`.
pub fn product(
    op: &Matmul,
    scales @ Scales { scalings, fast, a_factors, b_factors, packed }: &Scales,
) -> Checked {
    use Scaling::*;
    let (a, b) = (&op.a, &op.b);
    let (rows, inner) = if op.transpose_a { (op.out.rows, a.rows) } else { (a.rows, a.cols) };
    let padded = |count: u64| count.next_multiple_of(scalings[0].run());
    ensure!(op.transpose_b && padded(inner) == b.cols, "an FP8 product is of `a` and `b` transposed");
    ensure!(
        !op.transpose_a || (scalings[0] == Tensor && !fast && padded(rows) == a.cols),
        "a transposed `a` needs one scale, sums in FP32, and a column for each row of `out`"
    );
    ensure!(a.dtype == DType::E4m3 || b.dtype == DType::E4m3, "neither operand is E4M3");
    ensure!(
        matches!(scalings, [Tensor, Tensor] | [Runs32, Runs32] | [Runs128, Runs128 | Tiles]),
        "its scalings do not go together"
    );
    ensure!(!fast || scalings[0] == Tensor, "only a product with one scale a side can be fast");
    // With one scale, its rows may lie apart.
    let stride = if scalings[0] == Tensor && a.stride.is_multiple_of(16) { a.cols } else { a.stride };
    quantised("a", &crate::Tensor { stride, ..*a }, scalings[0], a_factors).and(quantised(
        "b",
        b,
        scalings[1],
        b_factors,
    ))?;
    if let Some(packed) = packed {
        ensure!(scalings[0] == Runs32, "only factors for runs of 32 are packed");
        dense(
            "packed",
            packed,
            &[DType::I32],
            scales.packed_factors(*packed).iter().map(|own| own.rows).sum(),
            128,
        )?;
    }
    is("out", &op.out, &[DType::Bf16, DType::F32], rows, b.rows)
}

/// Once the shapes of the op's own operands have passed.
pub fn experts(op: &Experts, fp8: &ExpertsFp8) -> Checked {
    let ExpertsFp8 { recipe: recipe @ InnerCasts { scalings, .. }, factors, transposed } = fp8;
    inner(recipe, &op.x, if op.gradients.is_some() { 4 } else { 2 })?;
    ensure!(
        [op.x.cols, op.down.cols].iter().all(|width| width.is_multiple_of(EXPERT_RUN)),
        "its widths are not multiples of {EXPERT_RUN}"
    );
    let height = spread(op.dispatch.rows(), op.dispatch.local());
    ensure!(height <= MAX_INDEX, "a round spreads over {height} rows");
    ensure!(transposed.is_some() == op.gradients.is_some(), "transposed weights come only with gradients");
    ensure!(op.gate.is_some() && op.adapters.is_none(), "FP8 needs a gate, and no adapters");
    for (at, weight) in op.matrices().iter().enumerate() {
        quantised("weight", weight, scalings[1], &factors[at])?;
        for turned in transposed.iter().map(|all| &all[at]) {
            ensure!(turned.values.dtype == DType::E4m3, "a transposed weight is not E4M3");
            holds("transposed", turned, scalings[1], weight.cols, weight.rows)?;
        }
    }
    Ok(())
}

/// Once the head's own operands have passed.
pub fn head(op: &Head, fp8: &HeadFp8) -> Checked {
    inner(&fp8.recipe, &op.x, 1 + usize::from(op.gradients.is_some()))?;
    ensure!(!op.rule.is_value(), "a value head is never FP8");
    ensure!(
        fp8.transposed.is_some() == op.gradients.is_some(),
        "a transposed weight comes only with gradients"
    );
    ensure!(
        !fp8.in_place
            || (fp8.recipe.scalings[0] == Scaling::Tensor
                && op.bias.is_none()
                && op.weight.rows.is_multiple_of(Scaling::Tensor.run())),
        "a cast in place needs one scale, no bias, and logits without padding"
    );
    let ops = op.fp8_ops().expect("the head is FP8");
    dense("casts", &fp8.scratch, F32, 1, fp8.scratch.cols)?;
    ensure!(fp8.scratch.extent_bytes() >= ops.scratch_bytes, "`casts` needs {} bytes", ops.scratch_bytes);
    ops.forward.iter().chain(&ops.backward).try_for_each(super::shapes::check)
}

/// For an op whose input is `x`, and which casts `count` operands.
fn inner(
    InnerCasts { scalings, gradient_format, delayed, .. }: &InnerCasts,
    x: &Tensor,
    count: usize,
) -> Checked {
    use Scaling::*;
    ensure!(x.dtype == DType::Bf16 && FP8.contains(gradient_format), "FP8 goes with BF16");
    ensure!(
        matches!(scalings, [Tensor, Tensor] | [Runs32, Runs32] | [Runs128, Tiles]),
        "its scalings do not go together"
    );
    ensure!(
        delayed.is_empty() || (delayed.len(), scalings[0]) == (count, Tensor),
        "its delayed amaxes are not one for each of its tensors"
    );
    delayed.iter().try_for_each(|(amax, seen)| amaxes([Some(amax), seen.as_ref()]))
}

/// Once the stages have passed.
pub fn delayed(body: &Body) -> Checked {
    ensure!(
        body.stages.iter().all(|stage| stage.regions_of(Category::Scales).count() <= 1),
        "a stage has several regions of scales"
    );
    let mut taken = vec![Vec::new(); body.stages.len()];
    for scale in &body.delayed_scales {
        let stage = body
            .stages
            .get(scale.stage as usize)
            .ok_or_else(|| format!("the stage of {} does not exist", scale.name))?;
        for offset in [scale.given, scale.seen] {
            region_of(stage, offset, 4, &[Category::Scales]).within(&scale.name)?;
            taken[scale.stage as usize].push((offset..offset + 4, &scale.name));
        }
    }
    taken.into_iter().try_for_each(disjoint)
}
