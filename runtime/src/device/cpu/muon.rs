//! Muon's momentum, its step, and what lies between the products of its iteration.

use rayon::prelude::*;
use shardwright_plan::op::{LEAST_NORM, Muon, NEWTON_SCHULZ, ShardedSlice};
use shardwright_plan::{DType, Hyper, rounding_noise};

use super::elementwise::{copy, each};
use super::memory::View;
use super::optimizer::{round_by, runs};

/// A run of a rank's elements within one row.
struct Line<'a> {
    own: std::ops::Range<usize>,
    logical: u64,
    stack: View<'a>,
}

fn lines<'a>(part: &ShardedSlice, state: View, stack: View<'a>, rank: u32) -> Vec<Line<'a>> {
    let ([.., rows, cols], [matrices, stack_rows, _]) = (&part.slice.0[..], part.slice.stack()) else {
        return Vec::new();
    };
    let mut lines = Vec::new();
    for run in runs(Some(part), state.flat().cols() as u64, rank) {
        let mut done = 0;
        while done < run.count {
            let logical = run.logical + done;
            let (line, col) = (logical / cols.size, logical % cols.size);
            let count = (cols.size - col).min(run.count - done);
            let row = (line / rows.size % matrices * stack_rows + line % rows.size) as usize;
            let span = |first: u64| first as usize..(first + count) as usize;
            lines.push(Line {
                own: span(run.local + done),
                logical,
                stack: stack.block(row..row + 1, span(col)),
            });
            done += count;
        }
    }
    lines
}

/// What state of this type keeps of a value: `which` of the element's noises rounds it.
fn kept(value: f32, dtype: DType, key: u32, index: u64, which: usize) -> f32 {
    if dtype == DType::Bf16 { round_by(value, rounding_noise(key, index)[which]) } else { value }
}

pub fn run(op: &Muon<View>, rank: u32) {
    let read = |hyper: View| Hyper::of(std::array::from_fn(|word| hyper.get(0, word)));
    match *op {
        Muon::Momentum { clip, .. } | Muon::Apply { clip, .. } if !clip.get(0, 0).is_finite() => {}
        Muon::Momentum { ref part, copies, hyper, clip, gradient, momentum, stack } => {
            let (Hyper { first: [beta, rest], key, .. }, clip, dtype) =
                (read(hyper), clip.get(0, 1), momentum.dtype());
            let writes = copies.iter().all(|span| span.index(rank) == 0);
            lines(part, momentum, stack, rank).into_par_iter().for_each(|Line { own, logical, stack }| {
                let [gradient, momentum] = [gradient, momentum].map(|view| view.flat().columns(own.clone()));
                each!([gradient, momentum, stack] => [momentum, stack], |at, [gradient, momentum, old]| {
                    let fresh = rest * (gradient * clip);
                    let new = beta * momentum + fresh;
                    [kept(new, dtype, key, logical + at as u64, 1), if writes { beta * new + fresh } else { old }]
                });
            });
        }
        Muon::Normalize { partials, x, out } => {
            let squares: f64 = (0..partials.cols()).map(|at| f64::from(partials.get(0, at))).sum();
            let norm = (squares.sqrt() as f32).max(LEAST_NORM);
            each!([x] => [out], |_, [x]| [x / norm]);
        }
        Muon::Polynomial { gram, square, out } => {
            let ([a, b, c], step) = (NEWTON_SCHULZ, out.cols() + 1);
            let [gram, square, out] = [gram, square, out].map(View::flat);
            each!([gram, square] => [out], |at, [gram, square]| [if at % step == 0 { a } else { 0.0 } + (b * gram + c * square)]);
        }
        Muon::Apply { ref part, hyper, stack, weight, compute, .. } => {
            let (Hyper { step_size, decay, key, .. }, dtype) = (read(hyper), weight.dtype());
            lines(part, weight, stack, rank).into_par_iter().for_each(|Line { own, logical, stack }| {
                let weight = weight.flat().columns(own.clone());
                each!([weight, stack] => [weight], |at, [weight, direction]| {
                    [kept(weight * (1.0 - decay) - step_size * direction, dtype, key, logical + at as u64, 0)]
                });
                if let Some(compute) = compute {
                    copy(weight, compute.flat().columns(own));
                }
            });
        }
    }
}
