//! Norms and rotary positions: ops in which a team of threads holds a row, or one head of it.

use serde_json::{Value, json};
use shardwright_plan::Tensor;
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::op::{HeadNorm, Norm, NormGrad, NormKind, Rope, RopeGrad, partial_rows};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::{
    Kernels, Source, blocks, float, pointer, require_vectorised, unsupported, vector_width, view,
};

const THREADS: u64 = 256;

/// The threads for a run of `width` elements, if each is to hold about `vectors` vectors of 8.
fn team(width: u64, vectors: u64) -> u64 {
    let all = width.div_ceil(8).next_power_of_two();
    (all / vectors).clamp(all.min(32), THREADS)
}

/// With two vectors each, or three where that takes half as many threads.
fn tight_team(width: u64) -> u64 {
    let usual = team(width, 2);
    if usual > 32 && width <= 3 * 8 * usual / 2 { usual / 2 } else { usual }
}

/// An `out` that is twice as wide as `x` gets two terms, as in `Decode::SplitNorm`.
pub fn norm(op: &Norm, kernels: &mut Kernels) -> Result<Launch, Error> {
    let other = op.gate.as_ref().map(|gate| gate.x).or(op.addend);
    require_vectorised([&op.out].into_iter().chain(&other))?;
    let formula = op.gate.as_ref().map(|gate| function("formula", &gate.formula, op.out.dtype));
    let constants = json!({ "out": view(&op.out), "other": other.as_ref().map(view), "formula": formula });
    let results = (constants, vec![pointer(&op.out), Arg::Pointer(other)]);
    forward(op, tight_team(op.weight.cols), "normalise", results, kernels)
}

/// The statistics of a norm, and its result's amax. `op.out` is not touched. With nothing to write, a thread reads more.
pub fn measure(
    op: &Norm,
    stats: &Tensor,
    amax: Option<Tensor>,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let results = (json!({ "amax": amax.is_some() }), vec![pointer(stats), Arg::Pointer(amax)]);
    forward(op, team(op.weight.cols, 4), "fp8_measure_norm", results, kernels)
}

/// `results` are the constants and the arguments that say what is written.
fn forward(
    op: &Norm,
    team: u64,
    name: &str,
    results: (Value, Vec<Arg>),
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    require_vectorised([&op.x, &op.weight].into_iter().chain(&op.bias))?;
    let constants = json!({
        "gradient": false, "centred": op.kind == NormKind::Layer, "offset": op.kind == NormKind::OffsetRms,
        "eps": float(op.eps), "team": team,
        "x": view(&op.x), "weight": view(&op.weight), "bias": op.bias.is_some(),
    });
    let args = [vec![pointer(&op.x), pointer(&op.weight), Arg::Pointer(op.bias)], results.1].concat();
    let grid = blocks(op.x.elements() / op.weight.cols, THREADS / team)?;
    kernels.launch(Source::new("norm", constants).with(results.0).named(name), grid, args)
}

pub fn norm_grad(op: &NormGrad, kernels: &mut Kernels) -> Result<Launch, Error> {
    let gate = op.gate.as_ref();
    let gated = [gate.map(|own| own.x), gate.map(|own| own.dx), gate.and_then(|own| own.out)];
    let all =
        [[Some(op.x), Some(op.weight), Some(op.dy)], [op.addend, Some(op.dx), op.partials], gated].concat();
    require_vectorised(all.iter().flatten())?;
    // An addend or a gate leaves no registers for a third vector.
    let is_full = op.addend.is_some() || gate.is_some();
    let team = if is_full { team(op.weight.cols, 2) } else { tight_team(op.weight.cols) };
    let [gate_view, dgate, out] = gated.map(|own| own.as_ref().map(view));
    let constants = json!({
        "gradient": true, "centred": op.kind == NormKind::Layer, "offset": op.kind == NormKind::OffsetRms,
        "eps": float(op.eps), "team": team,
        "x": view(&op.x), "weight": view(&op.weight), "dy": view(&op.dy), "dx": view(&op.dx),
        "addend": op.addend.as_ref().map(view), "partials": op.partials.is_some(),
        "gate": gate_view, "dgate": dgate, "out": out,
        "formula": gate.map(|own| function("formula", &own.formula, op.dx.dtype)),
    });
    let grid = blocks(op.partials.map_or(partial_rows(op.x.rows), |partials| partials.rows), 1)?;
    kernels.launch(
        Source::new("norm", constants).named("normalise_grad"),
        grid,
        all.into_iter().map(Arg::Pointer).collect(),
    )
}

/// The source that both directions share, and how many heads a block takes. `others` are the rest of its tensors.
fn rope_source<'a>(
    (head_dim, interleaved): (u64, bool),
    norm: Option<&'a HeadNorm>,
    table: &Tensor,
    result: &'a Tensor,
    others: impl IntoIterator<Item = &'a Tensor>,
) -> Result<(Source, u64), Error> {
    let (half, rest) = (table.cols / 2, (head_dim - table.cols) / 2);
    let all = others.into_iter().chain([result]).chain(norm.map(|norm| &norm.weight));
    let divides = |width: &u64| half.is_multiple_of(*width) && rest.is_multiple_of(*width);
    let width = [8, 4].into_iter().find(divides).unwrap_or(1).min(vector_width(all));
    let team = (head_dim / 2 / width).next_power_of_two();
    if team > THREADS {
        return unsupported(format!("heads of {head_dim} are too wide to rotate {} of", table.cols));
    }
    let constants = json!({
        "head_dim": head_dim, "width": width, "team": team, "eps": float(norm.map_or(0.0, |norm| norm.eps)),
        "weight": norm.map(|norm| view(&norm.weight)), "table": view(table), "result": view(result),
        "interleaved": interleaved, "offset": norm.is_some_and(|norm| norm.offset),
    });
    Ok((Source::new("rope", constants), THREADS / team))
}

/// One launch for rotations that are alike.
pub fn rope(ops: &[&Rope], kernels: &mut Kernels) -> Result<Launch, Error> {
    let Rope { head_dim, interleaved, ref norm, ref positions, ref table, ref out, .. } = *ops[0];
    let all = ops.iter().flat_map(|op| [&op.x, &op.out]);
    let (source, per_block) = rope_source((head_dim, interleaved), norm.as_ref(), table, out, all)?;
    let (mut args, mut sides, mut grid) = ([positions, table].map(pointer).to_vec(), Vec::new(), 0);
    for Rope { norm, x, out, .. } in ops {
        let each = if out.cols.is_multiple_of(2 * head_dim) { 2 } else { 1 };
        let end = grid + (out.elements() / head_dim).div_ceil(each * per_block);
        sides.push(json!({ "each": each, "first": grid, "end": end, "x": view(x), "out": view(out) }));
        args.extend([norm.as_ref().map(|norm| norm.weight), Some(*x), Some(*out)].map(Arg::Pointer));
        grid = end;
    }
    kernels.launch(source.with(json!({ "gradient": false, "sides": sides })), blocks(grid, 1)?, args)
}

pub fn rope_grad(op: &RopeGrad, kernels: &mut Kernels) -> Result<Launch, Error> {
    let weight = op.norm.as_ref().map(|norm| norm.weight);
    require_vectorised(&op.partials)?;
    let (source, per_block) = rope_source(
        (op.head_dim, op.interleaved),
        op.norm.as_ref(),
        &op.table,
        &op.dx,
        op.x.iter().chain([&op.dy]),
    )?;
    let source = source.with(json!({
        "gradient": true, "x": op.x.as_ref().map(view), "dy": view(&op.dy), "partials": op.partials.is_some(),
    }));
    let grid = match op.partials {
        Some(partials) => blocks(partials.rows, 1)?,
        None => blocks(op.dx.elements() / op.head_dim, per_block)?,
    };
    let args = [Some(op.positions), Some(op.table), weight, op.x, Some(op.dy), Some(op.dx), op.partials];
    kernels.launch(source.named("rope_grad"), grid, args.map(Arg::Pointer).into())
}
