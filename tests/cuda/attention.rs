//! Attention and its gradients, over documents that start and end inside tiles.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{self, Bf16, F32};
use shardwright_plan::op::AttentionShape;
use shardwright_plan::{Op, Span};

use crate::{Case, Cases};

/// Name, type, heads, key heads, head size, window, rows, and the documents' lengths.
type Shape = (&'static str, DType, u64, u64, u64, Option<u64>, u64, &'static [u32]);

const SHAPES: [Shape; 12] = [
    ("one_tile", Bf16, 1, 1, 128, None, 1, &[128]),
    ("wide", Bf16, 4, 2, 128, None, 2, &[640, 1, 1, 200, 63, 375]),
    ("narrow", Bf16, 6, 2, 64, None, 2, &[640, 1, 1, 200, 63, 375]),
    ("many_tiles", Bf16, 24, 24, 128, None, 3, &[512, 300, 212, 100, 412]),
    ("many_narrow_tiles", Bf16, 48, 24, 64, Some(333), 3, &[512, 300, 212, 100, 412]),
    ("ragged_window", Bf16, 2, 1, 80, Some(150), 1, &[3, 500, 70]),
    ("tiny", Bf16, 3, 3, 16, Some(4), 1, &[9, 1, 14]),
    ("widest", Bf16, 2, 1, 256, None, 1, &[100, 41]),
    ("fp32", F32, 4, 2, 128, None, 1, &[130, 1, 40]),
    ("odd_group", Bf16, 7, 1, 128, None, 1, &[700, 324]),
    ("fp32_window", F32, 2, 2, 24, Some(7), 1, &[30, 5]),
    ("shares_of_two_heads", Bf16, 48, 12, 128, None, 3, &[512, 300, 212, 100, 412]),
];

fn case(probe: &mut Probe, shape: Shape, value_dim: u64) -> Case {
    capped(probe, shape, value_dim, None)
}

fn capped(
    probe: &mut Probe,
    (_, dtype, heads, kv_heads, head_dim, window, rows, lengths): Shape,
    value_dim: u64,
    cap: Option<f32>,
) -> Case {
    let scale = (head_dim as f32).powf(-0.5);
    let shape = AttentionShape { heads, kv_heads, head_dim, scale, window, cap, folded: Span::ONE };
    let seq = u64::from(lengths.iter().sum::<u32>()) / rows;
    Case { rows, seq, ..Case::new(dtype, probe.attention_with_values(dtype, shape, value_dim, lengths, 1.3)) }
}

pub fn add(cases: &mut Cases) {
    for shape @ (name, _, _, _, head_dim, ..) in SHAPES {
        cases.add(format!("attention::{name}"), move |probe| case(probe, shape, head_dim));
    }
    for shape @ (name, _, _, _, head_dim, ..) in [1, 4, 5, 11].map(|at| SHAPES[at]) {
        cases.add(format!("attention::deterministic_{name}"), move |probe| {
            probe.deterministic = true;
            case(probe, shape, head_dim)
        });
    }
    // These are so small that each head would otherwise be a share of its own.
    for shape @ (name, _, _, _, head_dim, ..) in [1, 9].map(|at| SHAPES[at]) {
        cases.add(format!("attention::whole_groups_{name}"), move |probe| {
            let mut case = case(probe, shape, head_dim);
            let Op::AttentionGrad(gradient) = &mut case.ops[1] else { unreachable!("it comes second") };
            gradient.partial_kv = None;
            case
        });
    }
    for (at, capability, cap, sinks) in [
        (1, 90, Some(1.5), false),
        (4, 90, None, true),
        (7, 90, Some(2.0), true),
        (5, 80, Some(1.5), true),
        (10, 90, Some(1.5), true),
    ] {
        let shape @ (name, _, _, _, head_dim, ..) = SHAPES[at];
        cases.add(format!("attention::cap_or_sinks_sm{capability}_{name}"), move |probe| {
            *probe = Probe::for_capability(capability);
            probe.sinks = sinks;
            capped(probe, shape, head_dim, cap)
        });
    }
    for (shape, value_dim, cap) in [
        (("rows", Bf16, 4, 2, 256, None, 2, &[640, 1, 1, 200, 63, 375][..]), 256, None),
        (("many_tiles", Bf16, 48, 24, 256, Some(130), 3, &[512, 300, 212, 100, 412]), 256, None),
        (("ragged_window", Bf16, 2, 1, 200, Some(150), 1, &[3, 500, 70]), 136, Some(1.5)),
        (("ragged_rows", Bf16, 2, 2, 64, None, 2, &[300, 41, 259]), 256, None),
    ] {
        cases.add(format!("attention::pairs_{}", shape.0), move |probe| {
            probe.deterministic = true;
            let mut case = capped(probe, shape, value_dim, cap);
            probe.add_pairs(&mut case.ops, case.seq);
            case
        });
    }
    // The kernels that every card has, in the shared memory of an A100 and of an RTX 4090.
    for (shape @ (name, _, _, _, head_dim, ..), capability) in
        [(1, 80), (2, 80), (2, 89), (5, 80), (6, 89), (7, 89), (7, 80), (9, 80)]
            .map(|(at, card)| (SHAPES[at], card))
    {
        cases.add(format!("attention::sm{capability}_{name}"), move |probe| {
            *probe = Probe::for_capability(capability);
            case(probe, shape, head_dim)
        });
    }
    // A B200's: cuDNN takes the documents of 512 tokens or more.
    for shape @ (name, _, _, _, head_dim, ..) in [
        ("mixed", Bf16, 4, 2, 128, None, 2, &[3, 700, 511, 66, 512, 1, 130, 637][..]),
        ("only_long", Bf16, 2, 2, 64, None, 2, &[1024, 1024]),
        ("only_short", Bf16, 2, 1, 128, None, 1, &[500, 24, 500]),
    ] {
        cases.add(format!("attention::library_{name}"), move |probe| {
            *probe = Probe::for_capability(100);
            let mut case = case(probe, shape, head_dim);
            probe.add_long(&mut case.ops, case.seq);
            case
        });
    }
    cases.add("attention::sm89_deterministic", |probe| {
        *probe = Probe::for_capability(89);
        probe.deterministic = true;
        capped(probe, SHAPES[5], 80, Some(1.5))
    });
    cases.add("attention::sm80_latent", |probe| {
        *probe = Probe::for_capability(80);
        case(probe, ("", Bf16, 2, 2, 192, None, 1, &[130, 1, 70]), 128)
    });
    for (shape, value_dim) in [
        (("widest_rows", Bf16, 4, 2, 256, None, 2, &[640, 1, 1, 200, 63, 375][..]), 256),
        (("wide_values", Bf16, 2, 2, 64, None, 1, &[300, 41]), 256),
        (("widest_window", Bf16, 2, 1, 200, Some(150), 1, &[3, 500, 70]), 136),
        (("latent", Bf16, 12, 12, 192, None, 3, &[512, 300, 212, 100, 412][..]), 128),
        (("ragged_latent", Bf16, 4, 2, 96, Some(150), 1, &[3, 500, 70]), 64),
        (("global", Bf16, 4, 1, 512, None, 1, &[300, 1, 141]), 512),
        (("fp32_global", F32, 2, 1, 320, None, 1, &[40, 31]), 320),
        (("fp32_latent", F32, 3, 3, 192, None, 1, &[70, 80]), 128),
    ] {
        cases.add(format!("attention::{}", shape.0), move |probe| case(probe, shape, value_dim));
    }
    cases.add_lending("attention::many_tiles");
    cases.add_lending("attention::deterministic_many_narrow_tiles");
    cases.add_lending("attention::pairs_many_tiles");
}
