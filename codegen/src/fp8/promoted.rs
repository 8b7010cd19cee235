//! Hopper's dense FP8 products that add their partial sums in FP32, on `fp8_promoted.cuh`.

use serde_json::json;
use shardwright_plan::DType;
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Matmul, Quantized};

use super::pairs;
use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::{Kernels, Source, pointer, require_vectorised, unsupported, view};
use crate::gemm;

/// A kernel built on `fp8_dense.cuh`, and its first arguments.
fn dense(template: &'static str, op: &Matmul) -> Result<(Source, Vec<Arg>), Error> {
    let Some(scales) = &op.scales else { return unsupported("its operands are not FP8") };
    require_vectorised([&op.out])?;
    let constants = json!({
        "a_format": op.a.dtype, "b_format": op.b.dtype, "scaling": scales.scalings[1], "turned": op.transpose_a,
        "inner": op.b.cols, "out": view(&op.out), "factor_cols": scales.b_factors.cols,
    });
    let maps = [&op.a, &op.b].map(|x| gemm::operand(&pairs(x), 128));
    let args = [maps, [&scales.a_factors, &scales.b_factors].map(pointer)].concat();
    Ok((Source::new(template, constants).warp_specialised(&[]), args))
}

/// As `gemm::launch`, with tiles of 256 columns and blocks of 128 terms.
pub fn launch(
    source: Source,
    [rows, cols, terms]: [u64; 3],
    args: Vec<Arg>,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    gemm::launch(source, [rows, cols.div_ceil(256) * gemm::TILE_COLS, terms / 2], args, kernels)
}

pub fn product(op: &Matmul, kernels: &mut Kernels) -> Result<Launch, Error> {
    require_vectorised(op.bias.iter().chain(&op.addend))?;
    let (source, mut args) = dense("fp8_matmul", op)?;
    let addend = op.addend.or(op.accumulate.then_some(op.out));
    args.extend([op.bias, addend, Some(op.out)].map(Arg::Pointer));
    let constants = json!({ "bias": op.bias.is_some(), "addend": addend.as_ref().map(view), "accumulate": op.accumulate });
    launch(source.with(constants), [op.out.rows, op.out.cols, op.b.cols], args, kernels)
}

pub fn gated(
    formula: &Formula,
    product: &Matmul,
    power_of_two: bool,
    result: &Quantized,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let (source, mut args) = dense("fp8_gated_quantize", product)?;
    args.extend([&product.out, &result.values, &result.factors].map(pointer));
    let source = source.with(json!({
        "formula": function("formula", formula, DType::Bf16), "power_of_two": power_of_two, "e5m2": result.values.dtype == DType::E5m2,
    }));
    launch(source, [product.out.rows, product.out.cols, product.b.cols], args, kernels)
}
