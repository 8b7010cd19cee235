//! Matrix products: the library's, and our own where an epilogue saves a pass over memory.

use serde_json::json;
use shardwright_plan::Tensor;
use shardwright_plan::cuda::{Arg, GemmDim, Launch, Lowering};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Map, Matmul};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::lowering;
use crate::base::kernels::{Kernels, Source, pointer, require_vectorised, tensor_map, view};
use crate::elementwise::map::map;
use shardwright_plan::{Implementation, Target};

/// The columns of our GEMM's tiles, on Hopper and on other cards.
pub const TILE_COLS: u64 = 192;
pub const WARPS_COLS: u64 = 256;
/// The least steps of 64 terms in a shift: some 60 µs, of which its start and its last epilogue take a tenth.
const SHIFT: u64 = 96;

pub fn library(matmul: Matmul, chunked: Option<GemmDim>) -> Launch {
    Launch::Gemm { matmul: Box::new(matmul), chunked, lending: None }
}

/// `out = a b`, or `a bᵀ`.
pub fn product(a: &Tensor, b: &Tensor, transpose_b: bool, out: &Tensor) -> Matmul {
    Matmul {
        a: *a,
        b: *b,
        transpose_a: false,
        transpose_b,
        bias: None,
        addend: None,
        scales: None,
        accumulate: false,
        out: *out,
    }
}

/// A kernel built on `gemm_tiles.cuh`, whose epilogue stages `staging_pieces` KiB a warp.
pub fn tiled(template: &'static str, staging_pieces: u64) -> Source {
    let constants = json!({ "staging_pieces": staging_pieces, "stages": (226 - 8 * staging_pieces) / 40 });
    Source::new(template, constants).warp_specialised(&[TILE_COLS])
}

/// Of a kernel that uses `gemm_tickets.cuh`, for a product of about these sizes. Its terms count as BF16 values.
pub fn launch(
    source: Source,
    [rows, cols, terms]: [u64; 3],
    args: Vec<Arg>,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let tiles_a_shift = SHIFT.div_ceil(terms.div_ceil(64).max(1));
    let shifts = rows.div_ceil(128).saturating_mul(cols.div_ceil(TILE_COLS)) / tiles_a_shift;
    kernels.lending(source.with(json!({ "shift": SHIFT })), shifts, args)
}

/// One built on `gemm_hopper.cuh`.
pub fn own(template: &'static str, a: &Tensor, col_tiles: u64, staging_pieces: u64) -> Source {
    tiled(template, staging_pieces).with(json!({
        "rows": a.rows, "inner": a.cols, "col_tiles": col_tiles, "band": ((16 << 20) / (256 * 2 * a.cols)).clamp(1, 16),
    }))
}

/// One built on `gemm_warps.cuh`.
pub fn in_warps(template: &'static str, target: Target) -> Source {
    let bytes = |(depth, stages): (u32, u32)| stages * 2 * (128 + WARPS_COLS as u32) * depth;
    let (depth, stages) = if bytes((64, 3)) < target.shared_bytes { (64, 3) } else { (32, 4) };
    let shared_bytes = bytes((depth, stages));
    Source::new(template, json!({ "depth": depth, "stages": stages, "shared_bytes": shared_bytes }))
        .shared_bytes(shared_bytes)
}

/// An operand of our GEMM, loaded `rows` at a time.
pub fn operand(tensor: &Tensor, rows: u32) -> Arg {
    tensor_map(tensor, tensor.cols, rows, 64)
}

/// What an epilogue reads or writes.
pub fn pieces(tensor: &Tensor, group_cols: u64) -> Arg {
    tensor_map(tensor, group_cols, 16, 32)
}

/// With `lends`, some call of it runs beside a collective.
pub fn plain(op: &Matmul, lends: bool, kernels: &mut Kernels) -> Result<Lowering, Error> {
    if !lends {
        return Ok(lowering("cuBLASLt", vec![library(op.clone(), None)]));
    }
    let Matmul { a, b, transpose_a, transpose_b, bias, out, .. } = op;
    let (addend, inner) =
        (op.addend.or(op.accumulate.then_some(*out)), if *transpose_a { a.rows } else { a.cols });
    let source = tiled("matmul", 2).warp_specialised(&[64, 128, 192]).with(json!({
        "out": view(out), "addend": addend.as_ref().map(view), "biased": bias.is_some(), "inner": inner,
        "a_down": transpose_a, "b_down": !transpose_b, "band": ((16 << 20) / (256 * 2 * inner)).clamp(4, 16),
    }));
    let mut args = vec![operand(a, if *transpose_a { 64 } else { 128 }), operand(b, 32)];
    args.extend([*bias, addend, Some(*out)].map(Arg::Pointer));
    let lending = Some(Box::new(launch(source, [out.rows, out.cols, inner], args, kernels)?));
    let launch = Launch::Gemm { matmul: Box::new(op.clone()), chunked: None, lending };
    Ok(lowering("cuBLASLt, or our wgmma GEMM beside a collective", vec![launch]))
}

fn halves(gate_up: &Tensor) -> (Tensor, Tensor) {
    let ffn = gate_up.cols / 2;
    (gate_up.columns(0, ffn), gate_up.columns(ffn, ffn))
}

pub fn gated(
    formula: &Formula,
    operands: [&Tensor; 4],
    chosen: Implementation,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let [x, weight, gate_up, out] = operands;
    require_vectorised(operands)?;
    if chosen != Implementation::Tuned {
        let (gate, up) = halves(gate_up);
        let activation = map(&Map::plain(formula.clone(), out.cols, [gate, up], vec![*out]), kernels)?;
        let launches = vec![library(product(x, weight, true, gate_up), None), activation];
        return Ok(lowering("cuBLASLt, then a generated kernel", launches));
    }
    let ffn = out.cols;
    let source = own("gated_matmul", x, ffn.div_ceil(TILE_COLS / 2), 3)
        .with(json!({ "ffn": ffn, "formula": function("formula", formula, out.dtype) }));
    let args = vec![operand(x, 128), operand(weight, 96), pieces(gate_up, ffn), pieces(out, ffn)];
    Ok(lowering(
        "wgmma GEMM with the activation in its epilogue",
        vec![launch(source, [x.rows, 2 * ffn, x.cols], args, kernels)?],
    ))
}

pub fn gated_grad(
    formula: &Formula,
    operands: [&Tensor; 5],
    chosen: Implementation,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let [dy, weight, gate_up, dgate_up, out] = operands;
    require_vectorised(operands)?;
    if chosen != Implementation::Tuned {
        let ((gate, up), (dgate, dup)) = (halves(gate_up), halves(dgate_up));
        let activation = Map::plain(formula.clone(), out.cols, [gate, up, *out], vec![dgate, dup, *out]);
        let launches = vec![library(product(dy, weight, false, out), None), map(&activation, kernels)?];
        return Ok(lowering("cuBLASLt, then a generated kernel", launches));
    }
    let views = json!({ "gate_up": view(gate_up), "dgate_up": view(dgate_up), "out": view(out), "formula": function("formula", formula, out.dtype) });
    let mut source = own("gated_matmul_grad", dy, out.cols.div_ceil(TILE_COLS), 6).with(views);
    // A weight of this size stays in the L2 cache, and a low band lets `dy` stay too while the epilogue streams past.
    if weight.extent_bytes() <= 16 << 20 {
        source = source.with(json!({ "band": 2 }));
    }
    let args = vec![operand(dy, 128), operand(weight, 32), pointer(gate_up), pointer(dgate_up), pointer(out)];
    let launch = launch(source, [dy.rows, out.cols, dy.cols], args, kernels)?;
    Ok(lowering("wgmma GEMM with the activation's gradient in its epilogue", vec![launch]))
}
