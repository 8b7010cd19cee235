//! The experts' steps in FP8.

use serde_json::json;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::op::{Cast, Dispatch, EXPERT_RUN, Fp8Step, Quantized, Rows, Scaling};
use shardwright_plan::rounds::Grouped;

use crate::Error;
use crate::base::kernels::{Kernels, Source, blocks, pointer, require_vectorised, view};
use crate::fp8::{describe, in_warps, pairs, with_stash};
use crate::gemm;
use shardwright_plan::{DType, Implementation, Target, Tensor};

/// `activation` is the text of the op's formula, and a rank has so many `rows` under even routing.
pub fn step(
    step: &Fp8Step,
    (dispatch, rows, activation): (Dispatch, u64, &str),
    chosen: Implementation,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let local = dispatch.local();
    let (source, grid, args) = match step {
        Fp8Step::Send { index, copies, x, out } => {
            require_vectorised([x])?;
            let constants = json!({
                "index": view(index), "x": view(x), "out": view(&out.values), "e5m2": out.values.dtype == DType::E5m2,
                "copies": copies, "capacity": dispatch.capacity,
            });
            let args = [index, x, &out.values].map(pointer).into();
            (Source::new("fp8_experts_send", constants), blocks(x.elements(), 256 * 8)?, args)
        }
        Fp8Step::Receive { counts, x, out } => {
            require_vectorised([out])?;
            let constants = json!({ "counts": view(counts), "x": view(&x.values), "out": view(out), "format": x.values.dtype });
            let args = [counts, &x.values, out]
                .map(pointer)
                .into_iter()
                .chain([Arg::Index(dispatch.ranks)])
                .collect();
            (Source::new("fp8_experts_receive", constants), blocks(out.elements(), 256 * 8)?, args)
        }
        Fp8Step::Invert { index, picks } => (
            Source::new("fp8_experts_invert", json!({ "index": view(index) })),
            blocks(index.elements(), 256)?,
            [index, picks].map(pointer).into(),
        ),
        Fp8Step::Quantize { starts, rows, measures, casts } => {
            return quantize(starts, rows, *measures, casts, (local, activation), kernels);
        }
        Fp8Step::Product { form, starts, scalings, a, b, out } => {
            require_vectorised([out])?;
            let name = match form {
                Grouped::Forward => "forward",
                Grouped::Input { .. } => "input",
                Grouped::Weight => "weight",
            };
            let describe = |x: &Quantized, scaling: Scaling| json!({ "values": view(&x.values), "factors": view(&x.factors), "scaling": scaling });
            let constants = json!({
                "form": name, "local": local, "terms": b.len(), "out": view(out), "run": scalings[0].run(),
                "a": describe(a, scalings[0]), "b": describe(&b[0], scalings[1]),
                "a_format": a.values.dtype, "b_format": b[0].values.dtype,
            });
            let operands = [a, &b[0], &b[b.len() - 1]];
            let (source, values) = if chosen == Implementation::Tuned {
                let maps = operands.map(|x| gemm::operand(&pairs(&x.values), 128));
                (Source::new("fp8_experts_gemm", constants).warp_specialised(&[]), maps)
            } else {
                let source = in_warps(Source::new("fp8_experts_mma", constants), scalings[0], target);
                (source, operands.map(|x| pointer(&x.values)))
            };
            let factors = operands.map(|x| pointer(&x.factors));
            let args = [&values[..], &factors, &[starts, out].map(pointer)].concat();
            let source = source.named(&format!("fp8_experts_{name}"));
            if chosen == Implementation::Tuned {
                let terms = if *form == Grouped::Weight { rows / local } else { a.values.cols };
                let sizes = [if *form == Grouped::Weight { out.rows } else { rows }, out.cols, terms];
                return Ok(vec![crate::fp8::promoted::launch(source, sizes, args, kernels)?]);
            }
            (source, Blocks::Persistent, args)
        }
    };
    Ok(vec![kernels.launch(source, grid, args)?])
}

fn quantize(
    starts: &Tensor,
    rows: &Rows,
    measures: bool,
    casts: &[Cast],
    (local, activation): (u64, &str),
    kernels: &mut Kernels,
) -> Result<Vec<Launch>, Error> {
    let (name, x, cols, others) = match *rows {
        Rows::Picked { x, picks, .. } => ("picked", x, x.cols, [Some(picks), None, None, None]),
        Rows::Activate { gate_up, weights } => {
            ("activate", gate_up, gate_up.cols / 2, [None, Some(weights), None, None])
        }
        Rows::ActivateGrad { gate_up, weights, dy, dweights } => {
            ("activate_grad", gate_up, dy.cols, [None, Some(weights), Some(dy), Some(dweights)])
        }
    };
    require_vectorised([&x])?;
    let height = casts[0].plain.map_or(0, |plain| plain.values.rows);
    let (parts, across) =
        if matches!(rows, Rows::ActivateGrad { .. }) { (2, 1) } else { (1, cols / EXPERT_RUN) };
    let mut launch = |verb: &str, amaxes: &[Tensor], casts: &[Cast]| {
        let mut args = vec![pointer(starts), pointer(&x)];
        args.extend(others.map(Arg::Pointer).into_iter().chain(amaxes.iter().map(pointer)));
        let described: Vec<_> = casts.iter().map(|cast| describe(cast, &mut args)).collect();
        let constants = json!({
            "source": name, "x": view(&x), "rows": height, "cols": cols, "local": local,
            "amaxes": amaxes.len(), "casts": described, "formula": activation, "format": x.dtype,
        });
        let source = Source::new("fp8_experts_cast", constants).named(&format!("fp8_experts_{verb}_{name}"));
        kernels.launch(
            with_stash(source, parts, casts.first()),
            blocks(height / EXPERT_RUN * across, 1)?,
            args,
        )
    };
    let amaxes: Vec<_> = casts.iter().filter_map(|cast| cast.amax).filter(|_| measures).collect();
    let mut launches: Vec<_> = amaxes.iter().copied().map(Launch::Zero).collect();
    launches.extend(measures.then(|| launch("measure", &amaxes, &[])).transpose()?);
    launches.push(launch("cast", &[], casts)?);
    Ok(launches)
}
