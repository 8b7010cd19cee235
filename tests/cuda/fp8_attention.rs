//! Attention's forward pass in FP8, and the BF16 gradient that follows it.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{Bf16, E4m3};
use shardwright_plan::op::{Attention, AttentionFp8, AttentionGrad, AttentionShape, Fp8, Scaling, Source};
use shardwright_plan::{Op, Span};

use crate::fp8::quantise;
use crate::{Case, Cases};

/// The tensor cores' short sums move a few probabilities to the next E4M3 number. Rounding none would be off by 2.5%.
const TOLERANCE: f64 = 1.2e-2;

fn case(probe: &mut Probe, shape: AttentionShape, value_dim: u64, lengths: &[u32]) -> Case {
    let [Op::Attention(Attention { positions, q, k, v, out, stats, .. }), Op::AttentionGrad(gradient)] =
        probe.attention_with_values(Bf16, shape, value_dim, lengths, 1.3)
    else {
        unreachable!()
    };
    let mut ops = Vec::new();
    let [(q8, _, q), (k8, _, k), (_, v_transposed, v)] = [q, k, v].map(|x| {
        let (mut made, cast) = quantise(probe, Source::Matrix { x }, E4m3, Scaling::Tensor);
        if let Some(Op::Fp8(Fp8::Quantize { cast, .. })) = made.last_mut() {
            cast.power_of_two = true;
        }
        let (plain, out) = (cast.plain.unwrap(), probe.blank(Bf16, x.rows, x.cols));
        ops.extend(made.into_iter().chain([Op::Fp8(Fp8::Widen { x: plain, out })]));
        (plain, cast.transposed.unwrap(), out)
    });
    ops.push(Op::Fp8(Fp8::Attention(AttentionFp8 {
        shape,
        positions,
        q: q8,
        k: k8,
        v_transposed,
        out,
        stats,
    })));
    ops.push(Op::AttentionGrad(AttentionGrad { q, k, v, ..gradient }));
    Case { tolerance: TOLERANCE, ..Case::new(Bf16, ops) }
}

pub fn add(cases: &mut Cases) {
    for (name, [heads, kv_heads, head_dim, value_dim], window, ranks, lengths) in [
        ("many_tiles", [24, 8, 128, 128], None, 1, &[640, 1, 1, 200, 63, 375][..]),
        ("ragged_window", [2, 1, 96, 96], Some(150), 1, &[3, 500, 70]),
        ("latent", [2, 2, 192, 128], None, 1, &[300, 212]),
        ("folded", [4, 2, 64, 64], None, 3, &[3, 1, 700, 70, 762]),
    ] {
        let (scale, folded) =
            ((head_dim as f32).powf(-0.5), if ranks == 1 { Span::ONE } else { Span::new(1, ranks) });
        let shape = AttentionShape { heads, kv_heads, head_dim, scale, window, cap: None, folded };
        cases.add_ranks(format!("fp8::attention_{name}"), ranks, move |probe, _| {
            case(probe, shape, value_dim, lengths)
        });
    }
}
