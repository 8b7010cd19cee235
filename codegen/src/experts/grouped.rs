//! The experts' GEMMs in BF16 on tensor cores. One kernel takes several steps where that saves a pass over memory.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::rounds::Grouped::{Forward, Input, Weight};
use shardwright_plan::rounds::RoundStep::{self, Activate, ActivateGrad, Grouped};
use shardwright_plan::{DType, Target, Tensor};

use crate::Error;
use crate::base::kernels::{
    Kernels, Source, blocks, pointer, require_vectorised, tensor_map, unsupported, view, windows,
};
use crate::gemm::{self, in_warps, operand, tiled};

/// A product, with the steps after it that its kernel takes too.
struct Product<'a> {
    form: &'static str,
    steps: usize,
    starts: &'a Tensor,
    /// `a`, `b` and `out`; and those of the second product, or the same again.
    both: [[&'a Tensor; 3]; 2],
    /// The activation's result and its weights, and the biases.
    more: [Option<Tensor>; 4],
    /// For the activation's gradient: `gate_up`, `dgate_up`, `terms` and `dweights`.
    gradient: Option<[Tensor; 4]>,
}

/// The launches for the first of `steps` if that is a product, and how many steps they cover. A rank has `local` experts, and so
/// many `rows` under even routing.
pub fn launches(
    steps: &[RoundStep],
    ([local, rows], activation): ([u64; 2], &str),
    target: Target,
    kernels: &mut Kernels,
) -> Result<Option<(Vec<Launch>, usize)>, Error> {
    let [Grouped { form, starts, a, b, bias, out }, rest @ ..] = steps else { return Ok(None) };
    require_vectorised([a, b, out])?;
    let (own, mut gradient) = ([a, b, out], None);
    let (form, steps, second, more) = match (form, rest) {
        (
            Forward,
            [Grouped { form: Forward, b: up, bias: second, .. }, Activate { weights, out, .. }, ..],
        ) => ("gated", 3, [a, up, out], [Some(*out), Some(*weights), *bias, *second]),
        (Forward, _) => ("forward", 1, own, [None, None, *bias, None]),
        (Input { add: false }, [Grouped { form: Input { add: true }, a, b, .. }, ..]) => {
            ("input", 2, [a, b, out], [None; 4])
        }
        (Input { add: false }, &[ActivateGrad { gate_up, weights, dgate_up, dweights, terms, .. }, ..])
            if target.wgmma =>
        {
            gradient = Some([gate_up, dgate_up, terms, dweights]);
            ("input_activate", 2, own, [Some(*out), Some(weights), None, None])
        }
        (Input { add: false }, _) => ("input", 1, own, [None; 4]),
        (Input { add: true }, _) => return unsupported("an expert's product is added to no other"),
        (Weight, [Grouped { form: Weight, a: a2, b: same, out: out2, .. }, ..])
            if target.wgmma && same == b && (a2.cols, out2.dtype) == (a.cols, out.dtype) =>
        {
            ("weight", 2, [a2, b, out2], [None; 4])
        }
        (Weight, _) => ("weight", 1, own, [None; 4]),
    };
    let product = Product { form, steps, starts, both: [own, second], more, gradient };
    let terms = if form == "input" { steps } else { 1 };
    let constants = json!({
        "local": local, "form": form, "terms": terms, "a": view(a), "b": view(b), "out": view(out),
        "biased": bias.is_some(), "formula": activation,
    });
    let mut launches = vec![match (target.wgmma, form) {
        (true, "weight") => of_weights(&product, rows / local, constants, kernels)?,
        (true, _) => of_rows(&product, [rows, terms as u64], constants, kernels)?,
        (false, _) => on_any_card(&product, target, constants, kernels)?,
    }];
    if let Some([_, _, terms, dweights]) = gradient {
        let count = out.cols / 256 * 2 + (out.cols % 256).div_ceil(64).min(2);
        let source =
            Source::new("experts_terms", json!({ "local": local, "count": count, "terms": view(&terms) }));
        launches.push(kernels.launch(
            source,
            blocks(out.rows, 256)?,
            [starts, &terms, &dweights].map(pointer).into(),
        )?);
    }
    Ok(Some((launches, steps)))
}

/// On Hopper, for experts of so many rows each.
fn of_weights(
    product: &Product,
    each: u64,
    constants: Value,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let Product { steps, starts, both: [[a, b, out], [a2, _, out2]], .. } = *product;
    let sums = |out: &Tensor| tensor_map(out, out.cols, if out.dtype == DType::Bf16 { 16 } else { 8 }, 32);
    let source = tiled("experts_weights", 3).warp_specialised(&[64, 128, 192]).with(constants);
    let args = vec![windows(a, 64), windows(b, 32), sums(out), windows(a2, 64), sums(out2), pointer(starts)];
    let source = source.with(json!({ "sides": steps }));
    gemm::launch(source, [steps as u64 * out.rows, out.cols, each], args, kernels)
}

/// On Hopper, where the product is transposed: `a` is the kernel's B.
fn of_rows(
    product: &Product,
    [rows, terms]: [u64; 2],
    constants: Value,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let Product { form, starts, both: [[a, b, out], [a2, b2, _]], more, gradient, .. } = *product;
    let source = tiled("experts_rows", 2).named(&format!("experts_{form}")).with(constants).with(json!({
        "inner": a.cols, "band": ((16 << 20) / (192 * 2 * a.cols * terms)).clamp(1, 16),
        "sides": gradient.map(|[gate_up, ..]| gate_up.cols / out.cols),
    }));
    let [gate_up, dgate_up, sums, _] = gradient.map_or([None; 4], |all| all.map(Some));
    let mut args = vec![operand(a, 32), operand(b, 64), operand(a2, 32), operand(b2, 64)];
    let pointers = [Some(*starts), dgate_up.or(Some(*out))];
    args.extend(pointers.into_iter().chain(more).chain([gate_up, sums]).map(Arg::Pointer));
    let sizes = [out.cols << u8::from(form == "gated"), rows, terms * a.cols];
    gemm::launch(source.warp_specialised(&[32, 64, 96, 128, 160, 192]), sizes, args, kernels)
}

fn on_any_card(
    product: &Product,
    target: Target,
    constants: Value,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let Product { form, starts, both: [[a, b, out], [a2, b2, _]], more, .. } = *product;
    let source = in_warps("experts_mma", target).named(&format!("experts_{form}")).with(constants);
    let args = [a, b, a2, b2, starts, out].map(pointer).into_iter().chain(more.map(Arg::Pointer));
    kernels.launch(source, Blocks::Persistent, args.collect())
}
