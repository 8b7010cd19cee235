//! Dropout of elements and inside every attention kernel, which must draw the CPU's masks.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::op::{AttentionShape, Mask};
use shardwright_plan::{Op, Span};

use crate::{Case, Cases};

fn mask(probe: &mut Probe, tokens: u64, key: u32, ranks: [Span; 2]) -> Mask {
    let noise: Vec<_> = probe.ids(1 << 32).take(tokens as usize).collect();
    Mask { rate: 0.2, site: 3, ranks, noise: probe.column(tokens, &noise), key: probe.column(1, &[key]) }
}

pub fn add(cases: &mut Cases) {
    let (alone, both) = ([Span::ONE; 2], [Span::new(1, 2), Span::new(2, 2)]);
    for (name, dtype, key, ranks) in
        [("bf16", Bf16, 77, alone), ("off", Bf16, 0, alone), ("split", F32, 77, both)]
    {
        cases.add_ranks(format!("dropout::{name}"), ranks[0].size * ranks[1].size, move |probe, _| {
            let (x, out) = (probe.normal(dtype, 300, 88, 1.0).columns(8, 72), probe.blank(dtype, 300, 72));
            Case::new(dtype, [Op::Dropout { mask: mask(probe, 300, key, ranks), x, out }])
        });
    }
    let (lengths, folds) = (&[3, 1, 700, 70, 762][..], Span::new(1, 3));
    for (name, dtype, [head_dim, value_dim], lengths, key, ranks, folded) in [
        ("narrow", Bf16, [64, 64], lengths, 77, alone, Span::ONE),
        ("wide", Bf16, [128, 128], lengths, 77, alone, Span::ONE),
        ("latent", Bf16, [192, 128], lengths, 77, alone, Span::ONE),
        ("ragged", Bf16, [80, 80], &[3, 500, 70], 77, alone, Span::ONE),
        ("off", Bf16, [64, 64], lengths, 0, alone, Span::ONE),
        ("split", Bf16, [64, 64], lengths, 77, both, Span::ONE),
        ("folded", Bf16, [64, 64], lengths, 77, alone, folds),
        ("widest", Bf16, [256, 256], &[3, 200, 70], 77, both, Span::ONE),
        ("widest_folded", Bf16, [256, 256], lengths, 77, alone, folds),
        ("ragged_folded", Bf16, [24, 24], &[30, 2, 70], 77, alone, folds),
        ("fp32", F32, [24, 24], &[30, 5, 70], 77, both, Span::ONE),
        ("fp32_folded", F32, [24, 24], &[30, 2, 70], 77, alone, folds),
    ] {
        let count = ranks[0].size * ranks[1].size * folded.size;
        cases.add_ranks(format!("dropout::attention_{name}"), count, move |probe, _| {
            let scale = (head_dim as f32).powf(-0.5);
            let shape =
                AttentionShape { heads: 6, kv_heads: 2, head_dim, scale, window: None, cap: None, folded };
            let mut ops = probe.attention_with_values(dtype, shape, value_dim, lengths, 1.3);
            let dropout = Some(mask(probe, lengths.iter().sum::<u32>().into(), key, ranks));
            let [Op::Attention(forward), Op::AttentionGrad(gradient)] = &mut ops else {
                unreachable!("in this order")
            };
            (forward.dropout, gradient.dropout) = (dropout, dropout);
            // A key head's queries then pass one block in turn.
            gradient.partial_kv = gradient.partial_kv.filter(|_| name != "wide");
            Case::new(dtype, ops)
        });
    }
}
