//! The experts' GEMMs on Hopper's tensor cores. One kernel takes several steps where that saves a pass over memory.

use serde_json::json;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::rounds::Grouped::{Forward, Input, Weight};
use shardwright_plan::rounds::RoundStep::{self, Activate, Grouped};
use shardwright_plan::{DType, Tensor};

use crate::Error;
use crate::base::kernels::{Kernels, pointer, require_vectorised, tensor_map, unsupported, view, windows};
use crate::gemm::{operand, tiled};

/// A launch for the first of `steps` if that is a product, and how many steps it covers.
pub fn launch(
    steps: &[RoundStep],
    local: u64,
    activation: &str,
    kernels: &mut Kernels,
) -> Result<Option<(Launch, usize)>, Error> {
    let [Grouped { form, starts, a, b, bias, out }, rest @ ..] = steps else { return Ok(None) };
    require_vectorised([a, b, out])?;
    let constants = json!({ "local": local, "a": view(a), "out": view(out), "formula": activation });
    let rows = |name: &str, terms: u32, second: [&Tensor; 2], more: [Option<Tensor>; 4]| {
        let source = tiled("experts_rows", 2).named(&format!("experts_{name}")).with(constants.clone());
        let source = source.warp_specialised(&[32, 64, 96, 128, 160, 192]);
        let source =
            source.with(json!({ "band": ((16 << 20) / (192 * 2 * a.cols * u64::from(terms))).clamp(1, 16) }));
        let maps = |[a, b]: [&Tensor; 2]| [operand(a, 32), operand(b, 64)];
        let mut args = [maps([a, b]), maps(second), [starts, out].map(pointer)].concat();
        args.extend(more.map(Arg::Pointer));
        (
            source.with(json!({ "form": name, "inner": a.cols, "terms": terms, "biased": bias.is_some() })),
            args,
        )
    };
    let weights = |sides: usize, [a2, out2]: [&Tensor; 2]| {
        let sums =
            |out: &Tensor| tensor_map(out, out.cols, if out.dtype == DType::Bf16 { 16 } else { 8 }, 32);
        let source = tiled("experts_weights", 3).warp_specialised(&[64, 128, 192]).with(constants.clone());
        let args =
            vec![windows(a, 64), windows(b, 32), sums(out), windows(a2, 64), sums(out2), pointer(starts)];
        ((source.with(json!({ "sides": sides })), args), sides)
    };
    let ((source, args), count) = match (form, rest) {
        (
            Forward,
            [Grouped { form: Forward, b: up, bias: second, .. }, Activate { weights, out, .. }, ..],
        ) => (rows("gated", 1, [a, up], [Some(*out), Some(*weights), *bias, *second]), 3),
        (Forward, _) => (rows("forward", 1, [a, b], [None, None, *bias, None]), 1),
        (Input { add: false }, [Grouped { form: Input { add: true }, a, b, .. }, ..]) => {
            (rows("input", 2, [a, b], [None; 4]), 2)
        }
        (Input { add: false }, _) => (rows("input", 1, [a, b], [None; 4]), 1),
        (Input { add: true }, _) => return unsupported("an expert's product is added to no other"),
        (Weight, [Grouped { form: Weight, a: a2, b: same, out: out2, .. }, ..])
            if same == b && (a2.cols, out2.dtype) == (a.cols, out.dtype) =>
        {
            weights(2, [a2, out2])
        }
        (Weight, _) => weights(1, [a, out]),
    };
    Ok(Some((kernels.launch(source, Blocks::Persistent, args)?, count)))
}
