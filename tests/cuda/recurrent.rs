//! The convolution and the delta rule, over documents that start and end anywhere in a chunk.

use shardwright_cli::probe::{DeltaShape, Probe};
use shardwright_plan::DType::{self, Bf16, F32};

use crate::formulas::single;
use crate::{Case, Cases};

/// With whole chunks, single tokens, and a document that crosses a scan's span.
const RAGGED: &[u32] = &[128, 1, 1, 65, 2, 64, 63, 3, 900, 1, 130];
const SHORT: &[u32] = &[131, 1, 2, 66];

/// The sizes are the key heads, the value heads, and the width of each.
fn delta(
    probe: &mut Probe,
    dtype: DType,
    sizes: [u64; 4],
    [corrects, keeps_states]: [bool; 2],
    lengths: &[u32],
    rates: &[f32],
) -> Case {
    let [key_heads, heads, key_dim, value_dim] = sizes;
    let shape = DeltaShape { key_heads, heads, key_dim, value_dim, corrects, keeps_states };
    let case = Case::new(dtype, probe.delta(dtype, shape, lengths, rates));
    // In BF16, a result passes through up to five matrices that are rounded for the tensor cores.
    Case { tolerance: if dtype == Bf16 { 8e-3 } else { case.tolerance }, ..case }
}

pub fn add(cases: &mut Cases) {
    for (dtype, cols, taps, has_bias) in
        [(Bf16, 264, 4, false), (Bf16, 256, 4, true), (Bf16, 3, 7, true), (F32, 24, 3, false)]
    {
        cases.add(format!("convolve::{dtype}_{cols}x{taps}"), move |probe| {
            Case::new(dtype, probe.convolve(dtype, [cols, taps], has_bias, &single("a * sigmoid(a)"), RAGGED))
        });
    }
    let mixed: &[f32] = &[0.01, 0.3];
    for (name, dtype, sizes, lengths, rates) in [
        ("wide", Bf16, [2, 2, 128, 128], RAGGED, mixed),
        ("groups", Bf16, [2, 6, 64, 72], RAGGED, mixed),
        ("many_heads", Bf16, [24, 48, 128, 128], SHORT, mixed),
        ("never_forgets", Bf16, [1, 1, 128, 128], RAGGED, &[1e-6]),
        ("soon_forgets", Bf16, [1, 2, 128, 128], RAGGED, &[2.0, 50.0]),
        ("fp32", F32, [1, 2, 128, 128], RAGGED, mixed),
        ("fp32_narrow", F32, [3, 3, 8, 24], SHORT, mixed),
    ] {
        cases.add(format!("delta::{name}"), move |probe| {
            delta(probe, dtype, sizes, [true, false], lengths, rates)
        });
        if ["wide", "groups", "fp32"].contains(&name) {
            cases.add(format!("delta::kept_{name}"), move |probe| {
                delta(probe, dtype, sizes, [true; 2], lengths, rates)
            });
        }
    }
    for (name, dtype, sizes, lengths) in [
        ("groups", Bf16, [2, 8, 128, 64], RAGGED),
        ("one_group", Bf16, [1, 24, 64, 72], SHORT),
        ("fp32", F32, [1, 3, 8, 24], SHORT),
    ] {
        cases.add(format!("scan::{name}"), move |probe| {
            delta(probe, dtype, sizes, [false, name == "groups"], lengths, mixed)
        });
    }
    // Little is left of the decays' gradient. Their running sums are large, and round it by about 1e-5.
    cases.add("delta::fp32_soon_forgets", |probe| Case {
        tolerance: 1e-4,
        ..delta(probe, F32, [1, 2, 16, 48], [true; 2], &[7, 9, 1, 6, 3, 6], &[40.0])
    });
    cases.add("delta::sm89", move |probe| {
        *probe = Probe::for_capability(89);
        delta(probe, Bf16, [1, 2, 128, 128], [true; 2], SHORT, mixed)
    });
}
