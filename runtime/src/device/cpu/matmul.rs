//! Matrix products on the `gemm` crate's kernels. Each task packs its own part of the factors, which also widens
//! BF16 and undoes a transpose; the crate's own packing is partly serial, and transposes one element at a time.

use std::cell::RefCell;
use std::ops::Range;

use gemm::Parallelism;
use rayon::prelude::*;
use shardwright_plan::DType;
use shardwright_plan::op::Matmul;

use super::fp8::widened;
use super::math::add_to;
use super::memory::{View, piece, pieces};
use super::tile::Tile;

/// A view, or its transpose.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    view: View<'a>,
    transposed: bool,
}

impl<'a> Factor<'a> {
    pub fn plain(view: View<'a>) -> Self {
        Factor { view, transposed: false }
    }

    pub fn transposed(view: View<'a>) -> Self {
        Factor { view, transposed: true }
    }

    /// Swaps a (row, column) pair between the factor's terms and its view's.
    fn orient<T>(self, row: T, col: T) -> (T, T) {
        if self.transposed { (col, row) } else { (row, col) }
    }

    fn shape(self) -> (usize, usize) {
        self.orient(self.view.rows(), self.view.cols())
    }

    fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let (rows, cols) = self.orient(rows, cols);
        Factor { view: self.view.block(rows, cols), ..self }
    }
}

/// `out = a b` or `out += a b`, all F32, on this thread.
pub fn multiply(out: View, a: Factor, b: Factor, accumulate: bool) {
    let (m, n, k) = (out.rows(), out.cols(), a.shape().1);
    assert!(a.shape() == (m, k) && b.shape() == (k, n));
    let raw = |factor: Factor| {
        let (start, stride) = factor.view.raw();
        let (row_step, col_step) = factor.orient(stride as isize, 1);
        (start, col_step, row_step)
    };
    let (out, a, b, alone) = (raw(Factor::plain(out)), raw(a), raw(b), Parallelism::None);
    // SAFETY: all three are F32 views of the shapes just checked, and an op's output overlaps neither factor.
    unsafe {
        gemm::gemm(
            m, n, k, out.0, out.1, out.2, accumulate, a.0, a.1, a.2, b.0, b.1, b.2, 1.0, 1.0, false, false,
            false, alone,
        );
    }
}

/// The rows and columns of one call. Up to this size, `gemm` runs its kernels on the operands as they lie.
const STRIP: usize = 48;
const PANEL: usize = 64;
/// The most terms of one call. A task's panels of this depth stay in the second-level cache.
const DEPTH: usize = 384;
const TASK_PANELS: usize = 4;
const TASK_STRIPS: usize = 22;

#[derive(Default)]
struct Tiles {
    strip: Tile,
    panels: [Tile; TASK_PANELS],
    sum: Tile,
}

thread_local! {
    static TILES: RefCell<Tiles> = RefCell::default();
}

/// The rows and columns of a task: as large as the cache allows, while every thread has a few. The calls
/// are the same for any shape, so it has no bearing on the result.
fn task_shape(rows: usize, cols: usize) -> (usize, usize) {
    let (strips, panels) = (rows.div_ceil(STRIP), cols.div_ceil(PANEL));
    let (mut down, mut across) = (strips.div_ceil(TASK_STRIPS), panels.div_ceil(TASK_PANELS));
    while down * across < 4 * rayon::current_num_threads() && (down, across) != (strips, panels) {
        if across < panels && (down == strips || 4 * cols / across > rows / down) {
            across += 1;
        } else {
            down += 1;
        }
    }
    (strips.div_ceil(down) * STRIP, panels.div_ceil(across) * PANEL)
}

/// `out = a b` plus the addends, in any mix of types, on all threads. An addend is one row, or has `out`'s shape;
/// the first may be `out`.
pub fn product<'a>(out: View<'a>, a: Factor, b: Factor, addends: &[View<'a>]) {
    let (height, width) = task_shape(out.rows(), out.cols());
    let (across, inner) = (out.cols().div_ceil(width), a.shape().1);
    (0..out.rows().div_ceil(height) * across).into_par_iter().with_max_len(1).for_each(|task| {
        let (rows, cols) =
            (piece(task / across, height, out.rows()), piece(task % across, width, out.cols()));
        let (a, b) = (a.block(rows.clone(), 0..inner), b.block(0..inner, cols.clone()));
        let own = |view: View<'a>| view.broadcast(out.rows()).block(rows.clone(), cols.clone());
        TILES.with_borrow_mut(|Tiles { strip, panels, sum }| {
            let (out, direct) = (own(out), out.dtype() == DType::F32);
            if direct && addends.len() <= 1 && addends.iter().all(|&addend| own(addend).is(out)) {
                return multiply_blocks(out, a, b, !addends.is_empty(), strip, panels);
            }
            multiply_blocks(sum.shape(rows.len(), cols.len()).view(), a, b, false, strip, panels);
            let run = strip.shape(1, cols.len());
            for (row, values) in sum.chunks_exact_mut(cols.len()).enumerate() {
                for &addend in addends {
                    own(addend).load(row, 0, run);
                    add_to(values, run);
                }
                out.store(row, 0, values);
            }
        });
    });
}

/// As `multiply`, for factors of any type and any depth.
fn multiply_blocks(out: View, a: Factor, b: Factor, accumulate: bool, strip: &mut Tile, panels: &mut [Tile]) {
    let total = a.shape().1;
    for inner in pieces(0..total, total.div_ceil(total.div_ceil(DEPTH)).next_multiple_of(16)) {
        for (cols, panel) in pieces(0..out.cols(), PANEL).zip(&mut *panels) {
            let view = b.block(inner.clone(), cols).view;
            if b.transposed {
                panel.load_transposed(view)
            } else {
                panel.load(view)
            };
        }
        for rows in pieces(0..out.rows(), STRIP) {
            let view = a.block(rows.clone(), inner.clone()).view;
            let a = Factor {
                view: if a.transposed { strip.load(view).view() } else { strip.widened(view) },
                ..a
            };
            for (cols, panel) in pieces(0..out.cols(), PANEL).zip(&mut *panels) {
                let out = out.block(rows.clone(), cols);
                (0..out.rows()).for_each(|row| out.prefetch(row, 0, PANEL));
                multiply(out, a, Factor::plain(panel.view()), accumulate || inner.start > 0);
            }
        }
    }
}

pub fn matmul(op: &Matmul<View>) {
    let mut widened = op.scales.as_ref().map(|scales| {
        [
            widened(op.a, scales.scalings[0], scales.a_factors),
            widened(op.b, scales.scalings[1], scales.b_factors),
        ]
    });
    let [a, b] = widened.as_mut().map_or([op.a, op.b], |tiles| tiles.each_mut().map(Tile::view));
    let (a, b) =
        (Factor { view: a, transposed: op.transpose_a }, Factor { view: b, transposed: op.transpose_b });
    // FP8 operands are padded along their rows, and those of a transposed `a` are not the terms.
    let (rows, inner) = (0..op.out.rows(), 0..a.shape().1);
    let (a, b) = (a.block(rows, inner.clone()), b.block(inner, 0..op.out.cols()));
    let addends: Vec<_> =
        [op.accumulate.then_some(op.out), op.addend, op.bias].into_iter().flatten().collect();
    product(op.out, a, b, &addends);
}
