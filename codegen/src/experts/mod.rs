//! Routers, and the rounds of experts. No size goes to the host: kernels read them from the device.

pub mod fp8_experts;
pub mod grouped;

use serde_json::json;
use shardwright_plan::cuda::{Arg, Launch, Lowering};
use shardwright_plan::op::{Dispatch, Experts, Ferry, Routing, choice_cols, expert_cols};
use shardwright_plan::rounds::{Grouped, RoundStep, Rounds};
use shardwright_plan::{DType, Op, Span, Target, Tensor};

use crate::Error;
use crate::base::formula::function;
use crate::base::kernels::lowering;
use crate::base::kernels::{
    Kernels, Source, blocks, float, operands, pointer, require_vectorised, vector_width, view,
};
use shardwright_plan::Implementation;

/// The most that a stage of `experts_gemm` takes.
const STAGE_BYTES: u32 = 2 * 128 * 80;

/// The kernel's parameters, and the views that its template knows, have the operands' names.
pub fn routing(op: &Routing, kernels: &mut Kernels) -> Result<Launch, Error> {
    let whole = Op::Routing(op.clone());
    let ((mut constants, args), tokens) = (operands(&whole), whole.operands()[0].2.rows);
    (constants["kind"], constants["tokens"]) = (op.name().into(), tokens.into());
    let rule = op.rule();
    let rule = json!({
        "rule": rule, "expert_cols": expert_cols(rule.experts), "choice_cols": choice_cols(rule.top_k),
        "scale": float(rule.scale), "aux_loss": float(rule.aux_loss), "z_loss": float(rule.z_loss),
        "scoring": rule.scores.as_ref().map(|scores| function("scoring", scores, DType::F32)),
    });
    let per_block = if matches!(op, Routing::DocumentLoad { .. }) { 1 } else { 4 };
    let source = Source::new("routing", constants).with(rule).named(op.name()).threads(128);
    kernels.launch(source, blocks(tokens, per_block)?, args)
}

pub fn experts(
    op: &Experts,
    chosen: Implementation,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let (rounds, dispatch) = (Rounds::of(op), op.dispatch);
    let activation = &function("formula", &op.activation, op.x.dtype);
    let sizes = [dispatch.local(), dispatch.routed(op.x.rows)];
    let mut lower = |mut steps: &[RoundStep], later| {
        let (mut launches, mut pauses) = (Vec::new(), Vec::new());
        while let Some(first) = steps.first() {
            if let &RoundStep::Pause { beside } = first {
                pauses.push((launches.len() - 1, beside));
                steps = &steps[1..];
                continue;
            }
            if let RoundStep::Fp8(step) = first {
                launches.extend(fp8_experts::step(
                    step,
                    (dispatch, sizes[1], activation),
                    chosen,
                    target,
                    kernels,
                )?);
                steps = &steps[1..];
                continue;
            }
            let fast = match chosen {
                Implementation::Plain(_) => None,
                _ => grouped::launches(steps, (sizes, activation), target, kernels)?,
            };
            let (more, count) = match fast {
                Some(found) => found,
                None => (vec![step(first, dispatch, activation, later, target, kernels)?], 1),
            };
            launches.extend(more);
            steps = &steps[count..];
        }
        Ok::<_, Error>((launches, pauses))
    };
    let gemms = match (chosen, op.fp8.is_some()) {
        (Implementation::Tuned, true) => "in FP8 on tensor cores (wgmma)",
        (_, true) => "in FP8 on tensor cores (mma)",
        (Implementation::Tuned, false) => "on tensor cores (wgmma)",
        (Implementation::Untuned, false) => "on tensor cores (mma)",
        _ => "without tensor cores",
    };
    let sending = match (dispatch.ranks.is_one(), dispatch.most_rounds(op.x.rows)) {
        (true, _) => String::new(),
        (false, _) if dispatch.pads => format!("; pads to {} rows a peer", dispatch.capacity),
        (false, 1) => format!("; has room for {} rows a peer, which hold any imbalance", dispatch.capacity),
        (false, most) => {
            format!("; has room for {} rows a peer, and takes up to {most} rounds", dispatch.capacity)
        }
    };
    let (launches, pauses) = lower(&rounds.first, false)?;
    let first = Lowering { pauses, ..lowering(&format!("grouped GEMMs {gemms}{sending}"), launches) };
    let Some(later) = &rounds.later else { return Ok(first) };
    Ok(Lowering { per_chunk: lower(later, true)?.0, ..first })
}

pub fn ferry(op: &Ferry, target: Target, kernels: &mut Kernels) -> Result<Lowering, Error> {
    let (dispatch, mut launches) = (op.dispatch(), Vec::new());
    for own in &op.rounds().first {
        launches.extend(match own {
            RoundStep::Fp8(own) => {
                fp8_experts::step(own, (dispatch, 0, ""), Implementation::Untuned, target, kernels)?
            }
            _ => vec![step(own, dispatch, "", false, target, kernels)?],
        });
    }
    let format = op.format.map_or(String::new(), |format| format!(", in {format}"));
    Ok(lowering(&format!("NCCL, for the tokens that chose a node's experts{format}"), launches))
}

fn step(
    step: &RoundStep,
    dispatch: Dispatch,
    activation: &str,
    later: bool,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let (local, ranks, member) =
        (dispatch.local(), u64::from(dispatch.ranks.size), Arg::Index(dispatch.ranks));
    let assign = |choices: &Tensor, sorts: bool| {
        let constants = json!({
            "choices": choices.elements(), "experts": dispatch.experts, "local": local, "ranks": ranks,
            "expert_cols": expert_cols(dispatch.experts), "sharing": dispatch.sharing, "capacity": dispatch.capacity,
            "sorts": sorts, "later": later,
        });
        Source::new("experts_assign", constants)
    };
    let moved = |[index, x, out]: [&Tensor; 3], copies: u32, scatters: bool, add: bool| {
        let width = vector_width([x, out]);
        let constants = json!({
            "index": view(index), "x": view(x), "out": view(out), "copies": copies, "capacity": dispatch.capacity,
            "width": width, "scatters": scatters, "add": add,
        });
        let source = Source::new("experts_move", constants).named(if scatters {
            "experts_scatter"
        } else {
            "experts_collect"
        });
        (source, blocks(index.rows * x.cols, 256 * width), [index, x, out].map(pointer).to_vec())
    };
    let board = |all @ [choices, _, out]: [&Tensor; 3], experts: u64, nodes: Span, seats: bool| {
        require_vectorised([choices])?;
        let constants = json!({ "choices": view(choices), "out": view(out), "experts": experts, "nodes": nodes.size, "seats": seats });
        let args = Vec::from_iter(all.map(pointer).into_iter().chain([Arg::Index(nodes)]));
        Ok::<_, Error>((Source::new("experts_board", constants).threads(1024), args))
    };
    let activate = |gate_up: &Tensor, out: &Tensor, gradient: bool| {
        let gated = gate_up.cols > out.cols;
        Source::new(
            "experts_activate",
            json!({ "out": view(out), "local": local, "gated": gated, "gradient": gradient, "formula": activation }),
        )
    };
    let product = |form: Grouped, add: bool, factor: f32, [starts, a, b, out]: [&Tensor; 4], bias| {
        require_vectorised([a, b, out])?;
        let weight = form == Grouped::Weight;
        let constants = json!({
            "a": view(a), "b": view(b), "out": view(out), "local": local,
            "weight": weight, "b_down": form != Grouped::Forward, "add": add, "factor": float(factor),
        });
        // Two blocks fit in the least shared memory.
        let stages = if target.shared_bytes >= 6 * STAGE_BYTES { 3 } else { 2 };
        let sizes = json!({ "stages": stages, "shared_bytes": stages * STAGE_BYTES });
        let source = Source::new("experts_gemm", constants).with(sizes);
        // Each expert's last tile may be short.
        let row_tiles = if weight { local * a.cols.div_ceil(128) } else { a.rows / 128 + local };
        let args = [starts, a, b, out].map(pointer).into_iter().chain([Arg::Pointer(bias)]).collect();
        Ok::<_, Error>((
            source.shared_bytes(stages * STAGE_BYTES),
            blocks(row_tiles * out.cols.div_ceil(128), 1),
            args,
        ))
    };
    let (source, grid, args) = match step {
        RoundStep::Fp8(_) | RoundStep::Pause { .. } => unreachable!("it is not one launch"),
        RoundStep::Collective(op) => return Ok(Launch::Collective(op.clone())),
        RoundStep::Sort { choices, order, counts } => {
            let args = [choices, order, counts]
                .map(pointer)
                .into_iter()
                .chain([member, Arg::Index(dispatch.nodes)])
                .collect();
            (assign(choices, true).named("experts_sort").threads(1024), blocks(counts.cols, 1), args)
        }
        RoundStep::Assign { choices, order, counts, slots, rows, starts } => {
            let mut args = [choices, order, counts, slots].map(pointer).to_vec();
            args.extend([Arg::Pointer(*rows), pointer(starts), member, Arg::Index(dispatch.nodes)]);
            args.extend(later.then_some(Arg::ChunkStart));
            (assign(choices, false), blocks(ranks * local + choices.elements().div_ceil(256), 1), args)
        }
        RoundStep::Board { choices, experts, counts, slots } => {
            let (source, args) = board([choices, slots, counts], *experts, dispatch.ranks, false)?;
            (source, blocks(counts.elements(), 1), args)
        }
        RoundStep::Seat { choices, slots, seats } => {
            let (source, args) = board([choices, slots, seats], dispatch.experts, dispatch.nodes, true)?;
            (source.named("experts_seat"), blocks(dispatch.nodes.size.into(), 1), args)
        }
        RoundStep::Scatter { index, copies, x, out } => moved([index, x, out], *copies, true, false),
        RoundStep::Collect { index, copies, add, x, out } => moved([index, x, out], *copies, false, *add),
        RoundStep::Grouped { form, starts, a, b, bias, out } => {
            let add = matches!(form, Grouped::Weight | Grouped::Input { add: true });
            product(*form, add, 1.0, [starts, a, b, out], *bias)?
        }
        RoundStep::Adapt { form, add, factor, starts, a, b, out } => {
            product(*form, *add, *factor, [starts, a, b, out], None)?
        }
        RoundStep::Bias { gradient, starts, bias, rows } => {
            require_vectorised([bias, rows])?;
            let constants =
                json!({ "bias": view(bias), "rows": view(rows), "local": local, "gradient": gradient });
            let grid =
                if *gradient { blocks(local * rows.cols.div_ceil(64), 1) } else { blocks(rows.rows, 8) };
            let name = if *gradient { "experts_bias_grad" } else { "experts_bias" };
            (
                Source::new("experts_bias", constants).named(name),
                grid,
                [starts, bias, rows].map(pointer).into(),
            )
        }
        RoundStep::Activate { starts, gate_up, weights, out } => (
            activate(gate_up, out, false),
            blocks(out.rows, 8),
            [starts, gate_up, weights, out].map(pointer).into(),
        ),
        RoundStep::ActivateGrad { starts, gate_up, weights, dy, dgate_up, dweights, .. } => {
            let args = [starts, gate_up, weights, dy, dgate_up, dweights].map(pointer).into();
            (activate(gate_up, dy, true).named("experts_activate_grad"), blocks(dy.rows, 8), args)
        }
    };
    kernels.launch(source, grid?, args)
}
