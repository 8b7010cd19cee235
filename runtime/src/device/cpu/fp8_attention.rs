//! Attention's forward pass in FP8, one query of one head at a time.

use rayon::prelude::*;
use shardwright_plan::op::{AttentionFp8, AttentionShape, KEY_BLOCK, PROBABILITY_SCALE, Scaling};
use shardwright_plan::{DType, Share};

use super::fp8::{narrow_fp8, widen_fp8, widened};
use super::math::{dot, exp, larger, max, sum, update};
use super::memory::View;

const BLOCK: usize = KEY_BLOCK as usize;

pub fn forward(op: &AttentionFp8<View>, rank: u32) {
    let AttentionShape { heads, kv_heads, head_dim, scale, window, folded, .. } = op.shape;
    let [heads, kv_heads, dim] = [heads, kv_heads, head_dim].map(|count| count as usize);
    let [q, k, v] = [op.q, op.k, op.v_transposed].map(|x| widened(x.values, Scaling::Tensor, x.factors));
    let (value_dim, v_cols) = (op.out.cols() / heads, op.v_transposed.values.cols());
    let places = Share { folded, ..Share::ALL }.places(op.positions.rows() as u64, rank);
    let places: Vec<_> = places.into_iter().flatten().map(|place| place as usize).collect();

    (0..places.len() * heads).into_par_iter().for_each(|task| {
        let (row, head) = (task / heads, task % heads);
        let (place, kv_head, query) = (places[row], head / (heads / kv_heads), &q[task * dim..][..dim]);
        let reach = window.map_or(place, |window| place.min(window as usize - 1));
        let first = place - op.positions.index(place).min(reach);
        let (mut top, mut total, mut out) = (f32::MIN, 0.0, vec![0.0; value_dim]);
        for block in (first / BLOCK..=place / BLOCK).rev() {
            let keys = first.max(block * BLOCK)..(place + 1).min((block + 1) * BLOCK);
            let score = |key: usize| scale * dot(query, &k[(key * kv_heads + kv_head) * dim..][..dim]);
            let mut weights: Vec<_> = keys.clone().map(score).collect();
            let now = larger(top, max(&weights));
            update(&mut weights, |score| PROBABILITY_SCALE * exp(score - now));
            let shrink = exp(top - now);
            (top, total) = (now, total * shrink + sum(&weights));

            let bytes = &mut [0; BLOCK][..weights.len()];
            narrow_fp8(DType::E4m3, &weights, bytes);
            widen_fp8(DType::E4m3, bytes, &mut weights);
            for (out, values) in out.iter_mut().zip(v.chunks_exact(v_cols).skip(kv_head * value_dim)) {
                *out = *out * shrink + dot(&weights, &values[keys.clone()]);
            }
        }
        update(&mut out, |value| value / total);
        op.out.store(row, head * value_dim, &out);
        op.stats.store(head, row, &[top + (total / PROBABILITY_SCALE).ln()]);
    });
}
