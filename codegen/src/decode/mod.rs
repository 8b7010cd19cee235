//! A sampler's kernels. Each sums a place's terms in an order that follows from the model's widths and the place's position
//! alone, so a sample is the same in a pass of any size. A library's GEMM would choose its order by the rows.

mod product;

use serde_json::json;
use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Decode, Matmul, Norm, PAGE};
use shardwright_plan::{DType, Op, Routine, Target};

use self::product::Products;
use crate::base::formula::function;
use crate::base::kernels::{Kernels, Source, blocks, float, lowering, operands, require_vectorised};
use crate::{Error, gemm, norm};

/// The most blocks of a cluster.
const CLUSTER: u64 = 8;
/// With more blocks than this, attention fills the GPU without clusters.
const FEW_BLOCKS: u64 = 128;

/// None for an op that has the kernels of training.
pub fn lower(
    routine: &Routine,
    op: &Op,
    target: Target,
    kernels: &mut Kernels,
) -> Result<Option<Lowering>, Error> {
    let products = Products { routine, target };
    let launches = match op {
        Op::Matmul(op) => vec![products.plain(op, kernels)?],
        Op::GatedMatmul { formula, x, weight, gate_up, out } => {
            products.gated(formula, [x, weight, gate_up, out], kernels)?
        }
        Op::Decode(op) => decode(op, products, kernels)?,
        _ => return Ok(None),
    };
    Ok(Some(lowering("generated kernel", launches)))
}

fn decode(op: &Decode, products: Products, kernels: &mut Kernels) -> Result<Vec<Launch>, Error> {
    let target = products.target;
    let (constants, args) = operands(&Op::Decode(op.clone()));
    let source = |template, more| Source::new(template, constants.clone()).named(op.name()).with(more);
    let cluster = |wanted: bool| if wanted && target.wgmma { CLUSTER } else { 1 };
    let of_logits = |template, vocab: u64, temperature: f32, places: u64| {
        let cluster = cluster(vocab > 2048);
        let sizes =
            json!({ "vocab": vocab, "temperature": float(temperature), "blocks": cluster, "mma_widths": [] });
        (source(template, sizes).threads(1024), places * cluster)
    };
    let launches = match op {
        Decode::Rotate { q, k } => return Ok(vec![norm::rope(&[q, k], kernels)?]),
        &Decode::SplitNorm { kind, eps, x, weight, bias, out } => {
            let op = Norm { kind, eps, x, weight, bias, addend: None, gate: None, out };
            return Ok(vec![norm::norm(&op, kernels)?]);
        }
        Decode::SplitProduct { x, weight, bias, out, activated: None } => {
            let op = Matmul { bias: *bias, ..gemm::product(x, weight, true, out) };
            return Ok(vec![products.plain(&op, kernels)?]);
        }
        Decode::SplitProduct { x, weight, out, activated: Some((formula, activated)), .. } => {
            return products.gated(formula, [x, weight, out, activated], kernels);
        }
        Decode::Attention { shape, q, k, v, out, .. } => {
            require_vectorised([q, k, v, out])?;
            let (group, value_dim) = (shape.heads / shape.kv_heads, v.cols / shape.kv_heads);
            let vectors = shape.head_dim.max(value_dim).div_ceil(8);
            let uses_mma = v.dtype == DType::Bf16 && vectors <= 32;
            // The query heads that share each read of a key.
            let most = if uses_mma { 8 } else { 4 / vectors.div_ceil(32) };
            let together = (1..=most).rfind(|&count| group.is_multiple_of(count)).unwrap_or(1);
            let grid = v.rows * shape.heads / together;
            let cluster = cluster(grid <= FEW_BLOCKS);
            let sizes = json!({
                "page": PAGE, "heads": shape.heads, "kv_heads": shape.kv_heads, "together": together,
                "team": vectors.next_power_of_two().min(32), "window": shape.window.unwrap_or(1 << 30).min(1 << 30),
                "scale": float(shape.scale), "cap": shape.cap.map(float), "blocks": cluster, "mma_widths": [],
                // Many blocks that start early crowd each other, and take longer.
                "chained": cluster > 1,
            });
            match uses_mma {
                true => vec![(source("decode_attention_mma", sizes).threads(128), grid * cluster)],
                false => vec![
                    (source("decode_store", sizes.clone()).named("store_keys"), v.rows),
                    (source("decode_attention", sizes), grid),
                ],
            }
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
            let (source, grid) = of_logits("decode_sample", *vocab, *temperature, out.rows);
            vec![(source.with(json!({ "transform": transform })), grid)]
        }
        Decode::Top { vocab, temperature, out, .. } => {
            vec![of_logits("decode_top", *vocab, *temperature, out.rows)]
        }
    };
    launches
        .into_iter()
        .map(|(source, grid)| kernels.launch(source, blocks(grid, 1)?, args.clone()))
        .collect()
}
