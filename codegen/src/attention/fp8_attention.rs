//! Attention's forward pass in FP8, on Hopper's tensor cores.

use serde_json::json;
use shardwright_plan::cuda::{Blocks, Lowering};
use shardwright_plan::op::{Attention, AttentionFp8, PROBABILITY_SCALE};

use crate::Error;
use crate::attention::{constants, for_queries, tile_order};
use crate::base::kernels::{Kernels, Source, float, index, lowering, pointer, tensor_map, unsupported};
use crate::fp8::pairs;
use crate::gemm;
use shardwright_plan::Implementation;

pub fn forward(
    op: &AttentionFp8,
    chosen: Implementation,
    seq: u64,
    kernels: &mut Kernels,
) -> Result<Lowering, Error> {
    let Attention { shape, positions, q, k, v, out, stats, .. } = &op.sizes();
    // The gradient's kernel must be one that reads this form of `stats`.
    if chosen != Implementation::Tuned || shape.is_wide(v.cols) {
        return unsupported(
            "FP8 attention needs Hopper, keys of up to 192, values of up to 128, and a rank's folded queries to be a \
             multiple of 256",
        );
    }
    let value = v.cols / shape.kv_heads;
    let token_bytes = Some((shape.head_dim + value).div_ceil(shape.heads / shape.kv_heads));
    let source = Source::new("fp8_attention", constants(shape, None, [q, k, v, out, stats])?)
        .warp_specialised(&[])
        .with(tile_order(q.rows, for_queries(shape, q, seq), 128, shape.heads, token_bytes))
        .with(json!({ "headroom": float(PROBABILITY_SCALE.log2()) }));
    let mut args = [op.q, op.k].map(|x| tensor_map(&pairs(&x.values), shape.head_dim / 2, 128, 64)).to_vec();
    args.push(gemm::operand(&pairs(&op.v_transposed.values), value.next_multiple_of(64) as u32));
    args.push(tensor_map(out, value, 16, 64));
    args.extend([&op.q.factors, &op.k.factors, &op.v_transposed.factors, positions, stats].map(pointer));
    args.extend(index(shape.folded));
    Ok(lowering(
        "fused attention in FP8 on tensor cores (wgmma)",
        vec![kernels.launch(source, Blocks::Persistent, args)?],
    ))
}
