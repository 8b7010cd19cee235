//! Ops on single elements. Each run of elements is read whole before any result is written, so all may run in place.

use rayon::prelude::*;
use shardwright_plan::op::Shuffle;
use shardwright_plan::{BaseId, Codec, DType, Tensor};

use super::math::vectorised;
use super::memory::{View, piece};

/// The elements that are worth a task.
pub const TASK: usize = 1 << 14;
/// The elements that pass through the first-level cache together.
const RUN: usize = 256;
/// How many elements ahead of its work a pass asks for memory.
pub const AHEAD: usize = 2 * RUN;

/// Sets each element of the outputs to `f` of its column and of that element of the inputs.
#[inline(always)]
pub fn map<const I: usize, const O: usize>(
    inputs: [View; I],
    outputs: [View; O],
    f: impl Fn(usize, [f32; I]) -> [f32; O] + Copy + Sync,
) {
    let (cols, count) = (outputs[0].cols(), outputs[0].rows() * outputs[0].cols());
    (0..count.div_ceil(TASK)).into_par_iter().for_each(|task| {
        let (mut left, f) = (piece(task, TASK, count), f);
        vectorised! {
            let (mut from, mut to) = ([[0.0; RUN]; I], [[0.0; RUN]; O]);
            while !left.is_empty() {
                let (row, col) = (left.start / cols, left.start % cols);
                let len = left.len().min(cols - col).min(RUN);
                for (input, run) in inputs.iter().zip(&mut from) {
                    input.prefetch(row, col + AHEAD, len);
                    input.load(row, col, &mut run[..len]);
                }
                for at in 0..len {
                    let results = f(col + at, std::array::from_fn(|input| from[input][at]));
                    for output in 0..O {
                        to[output][at] = results[output];
                    }
                }
                for (output, run) in outputs.iter().zip(&to) {
                    output.store(row, col, &run[..len]);
                }
                left.start += len;
            }
        }
    });
}

/// `map`, with a closure that is sure to be inlined into the vectorised loop.
macro_rules! each {
    ($inputs:expr => $outputs:expr, |$col:pat_param, $values:pat_param| $body:expr) => {
        $crate::device::cpu::elementwise::map(
            $inputs,
            $outputs,
            #[inline(always)]
            move |$col, $values| $body,
        )
    };
}
pub(super) use each;

pub fn copy(x: View, out: View) {
    each!([x] => [out], |_, values| values);
}

pub fn shuffle(how: Shuffle, parts: u32, x: View, out: View) {
    let shape = |view: View| Tensor::dense(BaseId(0), 0, DType::F32, view.rows() as u64, view.cols() as u64);
    fn block(view: View, part: Tensor) -> View {
        let first = (part.offset / part.dtype.bytes()) as usize;
        let (row, col) = (first / view.cols(), first % view.cols());
        view.block(row..row + part.rows as usize, col..col + part.cols as usize)
    }
    for (from, to) in how.copies(parts, &shape(x), &shape(out)) {
        copy(block(x, from), block(out, to));
    }
}

pub fn scale(factor: f32, x: View, out: View) {
    each!([x] => [out], |_, [x]| [factor * x]);
}

pub fn add(a: View, b: View, out: View) {
    each!([a, b.broadcast(a.rows())] => [out], |_, [a, b]| [a + b]);
}

pub fn dequantize(codec: Codec, x: View, out: View) {
    const RUN: usize = 1 << 14;
    (0..out.cols()).into_par_iter().step_by(RUN).for_each(|first| {
        let [start, end] = [first, out.cols().min(first + RUN)].map(|at| codec.words(at as u64) as usize);
        out.store(0, first, &codec.decode(&Vec::from_iter(x.columns(start..end).words(0))));
    });
}
