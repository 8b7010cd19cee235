//! The convolution and the delta rule, over documents that start and end anywhere in a chunk.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{self, Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::op::{Convolve, Delta, DeltaGradients};

use crate::formulas::single;
use crate::{Case, Cases};

/// With whole chunks, single tokens, and a document that crosses a scan's span.
const RAGGED: &[u32] = &[128, 1, 1, 65, 2, 64, 63, 3, 900, 1, 130];
const SHORT: &[u32] = &[131, 1, 2, 66];

fn convolve(probe: &mut Probe, dtype: DType, cols: u64, taps: u64) -> Case {
    let (positions, _) = probe.documents(RAGGED);
    let (tokens, activation) = (positions.rows, single("a * sigmoid(a)").with_slopes(1));
    let x = probe.normal(dtype, tokens, cols + 16, 1.0).columns(8, cols);
    let (weight, [out, dx]) =
        (probe.normal(dtype, cols, taps, 0.6), [(); 2].map(|()| probe.blank(dtype, tokens, cols)));
    let forward = Convolve { activation, positions, x, weight, out, dy: None, dweight: None };
    let dweight = [probe.normal(F32, cols, taps, 1.0), probe.blank(F32, 1, forward.scratch_elements())];
    let dy = Some(probe.normal(dtype, tokens, cols, 1.0));
    let backward = Convolve { out: dx, dy, dweight: Some(dweight), ..forward.clone() };
    Case::new(dtype, [forward, backward].map(Op::Convolve))
}

/// The sizes are the key heads, the value heads, and the width of each. `rates` are the heads' mean decays, in turn.
fn delta(probe: &mut Probe, dtype: DType, sizes: [u64; 4], lengths: &[u32], rates: &[f32]) -> Case {
    let ([key_heads, heads, key_dim, value_dim], (positions, remaining)) = (sizes, probe.documents(lengths));
    let (tokens, keys, values) = (positions.rows, key_heads * key_dim, heads * value_dim);
    let both = probe.normal(dtype, tokens, 2 * keys, 1.0);
    let [v, dy] = [(); 2].map(|()| probe.normal(dtype, tokens, values, 1.0));
    let of_heads = (0..heads as usize).map(|head| rates[head % rates.len()]).cycle();
    let decays = probe.noise(0.7).zip(of_heads).map(|(noise, rate)| -rate * noise.exp());
    let betas = probe.noise(1.5).map(|noise| 1.0 / (1.0 + noise.exp()));
    let (decay, beta) = (probe.floats(F32, tokens, heads, decays), probe.floats(dtype, tokens, heads, betas));
    let [out, dv, dqueries, dkeys, ddecay, dbeta] =
        [values, values, keys, keys, heads, heads].map(|cols| probe.blank(dtype, tokens, cols));
    let [q, k] = [0, keys].map(|first| both.columns(first, keys));
    let mut forward =
        Delta { key_dim, positions, remaining, q, k, v, decay, beta, out, saved: v, gradients: None };
    let [saved, scratch] = [forward.memory().saved_bytes, forward.memory().scratch_bytes]
        .map(|bytes| probe.blank(F32, 1, bytes / 4));
    forward.saved = saved;
    let gradients = Some(DeltaGradients { dy, dqueries, dkeys, ddecay, dbeta, scratch });
    let ops = [forward.clone(), Delta { out: dv, gradients, ..forward }].map(Op::Delta);
    let case = Case::new(dtype, ops);
    // In BF16, a result passes through up to five matrices that are rounded for the tensor cores.
    Case { tolerance: if dtype == Bf16 { 8e-3 } else { case.tolerance }, ..case }
}

pub fn add(cases: &mut Cases) {
    for (dtype, cols, taps) in [(Bf16, 264, 4), (Bf16, 3, 7), (F32, 24, 3)] {
        cases
            .add(format!("convolve::{dtype}_{cols}x{taps}"), move |probe| convolve(probe, dtype, cols, taps));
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
        cases.add(format!("delta::{name}"), move |probe| delta(probe, dtype, sizes, lengths, rates));
    }
    cases.add("delta::sm89", move |probe| {
        *probe = Probe::for_capability(89);
        delta(probe, Bf16, [1, 2, 128, 128], SHORT, mixed)
    });
}
