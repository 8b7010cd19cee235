//! The update: the gradient's norm, the factor that clips it, and AdamW.

use rayon::prelude::*;
use shardwright_plan::op::{AdamW, ShardedSlice};
use shardwright_plan::{Codec, DType, Hyper, Run, rounding_noise};

use super::elementwise::{AHEAD, TASK, copy, each};
use super::math::dot;
use super::memory::{View, piece, pieces};

pub fn sum_squares(copies: u32, x: View, partials: View) {
    const RUN: usize = 512;
    let x = x.flat();
    let share = x.cols().div_ceil(partials.cols()).max(TASK);
    (0..partials.cols()).into_par_iter().for_each_init(
        || [0.0; RUN],
        |buffer, part| {
            let squares = pieces(piece(part, share, x.cols()), RUN).map(|cols| {
                let run = &mut buffer[..cols.len()];
                x.prefetch(0, cols.start + AHEAD, cols.len());
                x.load(0, cols.start, run);
                f64::from(dot(run, run))
            });
            partials.store(
                0,
                part,
                &[(squares.fold(0.0, |total, run| total + run) / f64::from(copies)) as f32],
            );
        },
    );
}

pub fn clip_scale(partials: View, max_norm: View, out: View) {
    let partials = partials.flat();
    let squares: f64 = (0..partials.cols()).map(|part| f64::from(partials.get(0, part))).sum();
    let factor = max_norm.get(0, 1);
    let norm = factor * squares.sqrt() as f32;
    out.store(0, 0, &[norm, factor * (max_norm.get(0, 0) / (norm + 1e-6)).min(1.0)]);
}

/// The numbers of one update of one parameter.
#[derive(Clone, Copy)]
struct Rule {
    hyper: Hyper,
    clip: f32,
}

impl Rule {
    #[inline(always)]
    fn apply(self, [gradient, weight, m, v]: [f32; 4]) -> [f32; 3] {
        let Hyper { step_size, decay, second_scale, first, second, eps, .. } = self.hyper;
        let gradient = gradient * self.clip;
        let m = first[0] * m + first[1] * gradient;
        let v = second[0] * v + second[1] * gradient * gradient;
        [weight * (1.0 - decay) - step_size * (m / (v.sqrt() * second_scale + eps)), m, v]
    }
}

/// Leaves a value that BF16 holds exactly.
#[inline(always)]
pub fn round_by(x: f32, noise: u32) -> f32 {
    if x.is_finite() { f32::from_bits(x.to_bits().wrapping_add(noise) & 0xffff_0000) } else { x }
}

/// What a rank updates: `local` counts in its operands, of `count` elements each.
pub fn runs(part: Option<&ShardedSlice>, count: u64, rank: u32) -> Vec<Run> {
    let Some(ShardedSlice { shards, first, slice }) = part else {
        return vec![Run { local: 0, logical: 0, count }];
    };
    let start = u64::from(shards.index(rank)) * count;
    let within = |at: u64| at.saturating_sub(*first).min(slice.elements());
    let runs = slice.runs(rank, within(start)..within(start + count));
    runs.map(|run| Run { local: first + run.local - start, ..run }).collect()
}

pub fn adamw(op: &AdamW<View>, rank: u32) {
    if !op.clip.get(0, 0).is_finite() {
        return;
    }
    let rule =
        Rule { hyper: Hyper::of(std::array::from_fn(|word| op.hyper.get(0, word))), clip: op.clip.get(0, 1) };
    let runs = runs(op.part.as_ref(), op.weight.flat().cols() as u64, rank);
    let update = if op.first_moment.dtype() == DType::I32 { update_blocks } else { update };
    runs.into_par_iter().for_each(|run| update(op, rule, run));
}

fn update(op: &AdamW<View>, rule: Rule, Run { local, logical, count }: Run) {
    let cols = local as usize..(local + count) as usize;
    let [gradient, weight, m, v] = [op.gradient, op.weight, op.first_moment, op.second_moment]
        .map(|view| view.flat().columns(cols.clone()));
    if weight.dtype() == DType::Bf16 {
        each!([gradient, weight, m, v] => [weight, m, v], |index, values| {
            let (new, noise) = (rule.apply(values), rounding_noise(rule.hyper.key, logical + index as u64));
            [round_by(new[0], noise[0]), round_by(new[1], noise[1]), round_by(new[2], noise[2])]
        });
    } else {
        each!([gradient, weight, m, v] => [weight, m, v], |_, values| rule.apply(values));
    }
    if let Some(compute) = op.compute {
        copy(weight, compute.flat().columns(cols));
    }
}

/// With the moments in eight bits.
fn update_blocks(op: &AdamW<View>, rule: Rule, Run { local, logical, count }: Run) {
    (0..count).step_by(TASK).collect::<Vec<_>>().into_par_iter().for_each(|done| {
        let (first, end) = (local + done, local + count.min(done + TASK as u64));
        let (cols, words) =
            (first as usize..end as usize, Codec::Fp8.words(first) as usize..Codec::Fp8.words(end) as usize);
        let held = [(Codec::Fp8, op.first_moment), (Codec::Log, op.second_moment)]
            .map(|(codec, view)| (codec, view.columns(words.clone())));
        let [mut m, mut v] = held.map(|(codec, view)| codec.decode(&Vec::from_iter(view.words(0))));
        let [gradient, weight] = [op.gradient, op.weight].map(|view| view.columns(cols.clone()));
        let [m_view, v_view] = [&mut m, &mut v].map(|values| View::of(values, 1, cols.len()));
        let (noise, rounds) = (
            move |at: usize| rounding_noise(rule.hyper.key, logical + done + at as u64),
            weight.dtype() == DType::Bf16,
        );
        each!([gradient, weight, m_view, v_view] => [weight, m_view, v_view], |at, values| {
            let [weight, m, v] = rule.apply(values);
            [if rounds { round_by(weight, noise(at)[0]) } else { weight }, m, v]
        });
        for (which, ((codec, view), values)) in (1..).zip(held.into_iter().zip([m, v])) {
            let encoded = codec.encode_by(&values, |at| noise(at)[which]);
            view.carve(0, DType::F32, 1, encoded.len()).store(0, 0, bytemuck::cast_slice(&encoded));
        }
        if let Some(compute) = op.compute {
            copy(weight, compute.columns(cols));
        }
    });
}
