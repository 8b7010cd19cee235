//! A sampler's kernels. Each sums a place's terms in an order that follows from the model's widths and the place's position
//! alone, so a sample is the same in a pass of any size. A library's GEMM would choose its order by the rows.

use serde_json::json;
use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Decode, Matmul, PAGE};
use shardwright_plan::{DType, Implementation, Op};

use crate::base::formula::function;
use crate::base::kernels::{
    Kernels, Source, blocks, float, is_vectorised, lowering, operands, require_vectorised,
};
use crate::{Error, gemm};

/// None for an op that has the kernels of training.
pub fn lower(op: &Op, kernels: &mut Kernels) -> Result<Option<Lowering>, Error> {
    let launches = match op {
        Op::Matmul(op) => vec![product(op, kernels)?],
        Op::GatedMatmul { formula, x, weight, gate_up, out } => {
            let unfused = gemm::gated(formula, [x, weight, gate_up, out], Implementation::Unfused, kernels)?;
            let own = |launch| {
                if let Launch::Gemm { matmul, .. } = launch { product(&matmul, kernels) } else { Ok(launch) }
            };
            unfused.launches.into_iter().map(own).collect::<Result<_, _>>()?
        }
        Op::Decode(op) => decode(op, kernels)?,
        _ => return Ok(None),
    };
    Ok(Some(lowering("generated kernel", launches)))
}

fn product(op: &Matmul, kernels: &mut Kernels) -> Result<Launch, Error> {
    let ((mut constants, args), out) = (operands(&Op::Matmul(op.clone())), &op.out);
    // The result may lie where the addend does.
    constants["parameters"] =
        constants["parameters"].as_str().unwrap_or_default().replace("__restrict__ ", "").into();
    let uses_mma =
        op.transpose_b && op.a.dtype == DType::Bf16 && is_vectorised(&op.a) && is_vectorised(&op.b);
    // Many places share each read of a weight, and few places leave as many blocks as can be.
    let (cols, rows) = match out.rows {
        _ if !uses_mma => (8, 4),
        ..=16 => (16, out.rows.next_multiple_of(8)),
        17..=64 => (32, 64),
        _ => (64, 64),
    };
    let source = Source::new("decode_product", constants)
        .with(json!({ "mma": uses_mma, "transposed": op.transpose_b, "cols": cols, "rows": rows }));
    kernels.launch(source, blocks(out.cols.div_ceil(cols) * out.rows.div_ceil(rows), 1)?, args)
}

fn decode(op: &Decode, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let (constants, args) = operands(&Op::Decode(op.clone()));
    let source = |template, more| Source::new(template, constants.clone()).named(op.name()).with(more);
    let launches = match op {
        Decode::Attention { shape, q, k, v, out, .. } => {
            require_vectorised([q, k, v, out])?;
            let (group, value_dim) = (shape.heads / shape.kv_heads, v.cols / shape.kv_heads);
            let vectors = shape.head_dim.max(value_dim).div_ceil(8);
            // The query heads that share each read of a key.
            let together =
                (1..=4 / vectors.div_ceil(32)).rfind(|&count| group.is_multiple_of(count)).unwrap_or(1);
            let sizes = json!({
                "page": PAGE, "heads": shape.heads, "kv_heads": shape.kv_heads, "together": together,
                "team": vectors.next_power_of_two().min(32), "window": shape.window.unwrap_or(1 << 30).min(1 << 30),
                "scale": float(shape.scale), "cap": shape.cap.map(float),
            });
            vec![
                (source("decode_store", sizes.clone()).named("store_keys"), v.rows),
                (source("decode_attention", sizes), v.rows * shape.heads / together),
            ]
        }
        Decode::Convolve { activation, x, .. } => {
            let activation = json!({ "activation": function("activation", activation, x.dtype) });
            vec![(source("decode_convolve", activation), x.rows * x.cols.div_ceil(256))]
        }
        Decode::Delta { key_dim, corrects, q, k, v, beta, .. } => {
            require_vectorised([q, k])?;
            let (team, value_dim) = (key_dim.div_ceil(4).next_power_of_two(), v.cols / beta.cols);
            let slices = value_dim.div_ceil(256 / team * 8);
            let sizes = json!({
                "key_dim": key_dim, "corrects": corrects, "team": team, "slices": slices,
                "eps": float(shardwright_plan::op::Delta::EPS),
            });
            vec![(source("decode_delta", sizes), v.rows * beta.cols * slices)]
        }
        Decode::Absorb { heads, key_rows, values, out, .. } => {
            let sizes = json!({ "heads": heads, "key_rows": key_rows, "values": values });
            vec![(source("decode_absorb", sizes), out.elements().div_ceil(if *values { 8 } else { 256 }))]
        }
        Decode::Sample { vocab, temperature, transform, out, .. } => {
            let transform = transform.as_ref().map(|formula| function("transform", formula, DType::F32));
            let sizes = json!({ "vocab": vocab, "temperature": float(*temperature), "transform": transform });
            vec![(source("decode_sample", sizes).threads(1024), out.rows)]
        }
        Decode::Top { vocab, temperature, out, .. } => {
            let sizes = json!({ "vocab": vocab, "temperature": float(*temperature) });
            vec![(source("decode_top", sizes).threads(1024), out.rows)]
        }
    };
    launches
        .into_iter()
        .map(|(source, grid)| kernels.launch(source, blocks(grid, 1)?, args.clone()))
        .collect()
}
