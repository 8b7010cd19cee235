//! The experts' GEMMs in BF16 on tensor cores. One kernel takes several steps where that saves a pass over memory.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::rounds::Grouped::{Forward, Input, Weight};
use shardwright_plan::rounds::RoundStep::{self, Activate, Grouped};
use shardwright_plan::{DType, Target, Tensor};

use crate::Error;
use crate::base::kernels::{
    Kernels, Source, pointer, require_vectorised, tensor_map, unsupported, view, windows,
};
use crate::gemm::{in_warps, operand, tiled};

/// A product, with the steps after it that its kernel takes too.
struct Product<'a> {
    form: &'static str,
    steps: usize,
    starts: &'a Tensor,
    /// `a`, `b` and `out`; and those of the second product, or the same again.
    both: [[&'a Tensor; 3]; 2],
    /// The activation's result and its weights, and the biases.
    more: [Option<Tensor>; 4],
}

/// A launch for the first of `steps` if that is a product, and how many steps it covers.
pub fn launch(
    steps: &[RoundStep],
    (local, activation): (u64, &str),
    target: Target,
    kernels: &mut Kernels,
) -> Result<Option<(Launch, usize)>, Error> {
    let [Grouped { form, starts, a, b, bias, out }, rest @ ..] = steps else { return Ok(None) };
    require_vectorised([a, b, out])?;
    let own = [a, b, out];
    let (form, steps, second, more) = match (form, rest) {
        (
            Forward,
            [Grouped { form: Forward, b: up, bias: second, .. }, Activate { weights, out, .. }, ..],
        ) => ("gated", 3, [a, up, out], [Some(*out), Some(*weights), *bias, *second]),
        (Forward, _) => ("forward", 1, own, [None, None, *bias, None]),
        (Input { add: false }, [Grouped { form: Input { add: true }, a, b, .. }, ..]) => {
            ("input", 2, [a, b, out], [None; 4])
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
    let (product, terms) =
        (Product { form, steps, starts, both: [own, second], more }, if form == "input" { steps } else { 1 });
    let constants = json!({
        "local": local, "form": form, "terms": terms, "a": view(a), "b": view(b), "out": view(out),
        "biased": bias.is_some(), "formula": activation,
    });
    let (source, args) = if target.wgmma {
        on_hopper(&product, terms as u64, constants)
    } else {
        on_any_card(&product, target, constants)
    };
    Ok(Some((kernels.launch(source, Blocks::Persistent, args)?, steps)))
}

fn on_hopper(product: &Product, terms: u64, constants: Value) -> (Source, Vec<Arg>) {
    let Product { form, steps, starts, both: [[a, b, out], [a2, b2, out2]], more } = *product;
    if form == "weight" {
        let sums =
            |out: &Tensor| tensor_map(out, out.cols, if out.dtype == DType::Bf16 { 16 } else { 8 }, 32);
        let source = tiled("experts_weights", 3).warp_specialised(&[64, 128, 192]).with(constants);
        let args =
            vec![windows(a, 64), windows(b, 32), sums(out), windows(a2, 64), sums(out2), pointer(starts)];
        return (source.with(json!({ "sides": steps })), args);
    }
    let source = tiled("experts_rows", 2).named(&format!("experts_{form}")).with(constants);
    let sizes = json!({ "inner": a.cols, "band": ((16 << 20) / (192 * 2 * a.cols * terms)).clamp(1, 16) });
    let mut args =
        vec![operand(a, 32), operand(b, 64), operand(a2, 32), operand(b2, 64), pointer(starts), pointer(out)];
    args.extend(more.map(Arg::Pointer));
    (source.warp_specialised(&[32, 64, 96, 128, 160, 192]).with(sizes), args)
}

fn on_any_card(product: &Product, target: Target, constants: Value) -> (Source, Vec<Arg>) {
    let Product { form, starts, both: [[a, b, out], [a2, b2, _]], more, .. } = *product;
    let source = in_warps("experts_mma", target).named(&format!("experts_{form}")).with(constants);
    let args = [a, b, a2, b2, starts, out].map(pointer).into_iter().chain(more.map(Arg::Pointer));
    (source, args.collect())
}
