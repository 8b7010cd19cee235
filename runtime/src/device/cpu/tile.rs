//! The FP32 tiles that tasks compute in, and how views are copied or transposed into them.

use std::ops::{Deref, DerefMut};

use shardwright_plan::DType;

use super::math::vectorised;
use super::memory::{LINE, View, pieces};

/// A task's own dense FP32 matrix, on a cache line's boundary. It keeps its memory from one shape to the next.
#[derive(Default)]
pub struct Tile {
    storage: Vec<f32>,
    skip: usize,
    rows: usize,
    cols: usize,
}

impl Tile {
    /// A row of zeros.
    pub fn row(cols: usize) -> Self {
        let mut tile = Tile::default();
        tile.shape(1, cols);
        tile
    }

    /// A copy of the view.
    pub fn of(view: View) -> Self {
        let mut tile = Tile::default();
        tile.load(view);
        tile
    }

    /// Leaves the contents unspecified.
    pub fn shape(&mut self, rows: usize, cols: usize) -> &mut Self {
        let needed = rows * cols + LINE / 4;
        if self.storage.len() < needed {
            self.storage = vec![0.0; needed];
            self.skip = self.storage.as_ptr().addr().wrapping_neg() % LINE / 4;
        }
        (self.rows, self.cols) = (rows, cols);
        self
    }

    pub fn view(&mut self) -> View<'_> {
        let (rows, cols) = (self.rows, self.cols);
        View::of(self, rows, cols)
    }

    pub fn load(&mut self, from: View) -> &mut Self {
        let rows = self.shape(from.rows(), from.cols()).chunks_exact_mut(from.cols());
        for (row, values) in rows.enumerate() {
            if from.cols() <= 256 {
                // Short rows end before the hardware has noticed them.
                from.prefetch(row + 16, 0, from.cols());
            }
            from.load(row, 0, values);
        }
        self
    }

    pub fn load_transposed(&mut self, from: View) -> &mut Self {
        const WIDTH: usize = 64;
        let (mut band, values) = ([[0.0; WIDTH]; BAND], &mut **self.shape(from.cols(), from.rows()));
        vectorised! {
            for rows in pieces(0..from.rows(), BAND) {
                for cols in pieces(0..from.cols(), WIDTH) {
                    for (row, run) in rows.clone().zip(&mut band) {
                        from.prefetch(row + BAND, cols.start, WIDTH);
                        match cols.len() {
                            WIDTH => from.load(row, cols.start, run),
                            len => from.load(row, cols.start, &mut run[..len]),
                        }
                    }
                    let to = &mut values[cols.start * from.rows() + rows.start..];
                    transpose(&band, (rows.len(), cols.len()), to, from.rows());
                }
            }
        }
        self
    }

    pub fn store(&self, to: View) {
        assert_eq!((self.rows, self.cols), (to.rows(), to.cols()));
        self.chunks_exact(self.cols).enumerate().for_each(|(row, values)| to.store(row, 0, values));
    }

    /// The view in FP32: itself, or a copy in this tile.
    pub fn widened<'a>(&'a mut self, view: View<'a>) -> View<'a> {
        if view.dtype() == DType::F32 { view } else { self.load(view).view() }
    }
}

impl Deref for Tile {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.storage[self.skip..][..self.rows * self.cols]
    }
}

impl DerefMut for Tile {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.skip..][..self.rows * self.cols]
    }
}

/// The rows that `transpose` takes at once.
const BAND: usize = 8;

/// `to[col * stride + row] = band[row][col]`, for the first `rows` and `cols`.
#[inline(always)]
fn transpose<const N: usize>(
    band: &[[f32; N]; BAND],
    (rows, cols): (usize, usize),
    to: &mut [f32],
    stride: usize,
) {
    let done = if rows == BAND { transpose_squares(band, cols, to, stride) } else { 0 };
    for col in done..cols {
        for row in 0..rows {
            to[col * stride + row] = band[row][col];
        }
    }
}

/// Does whole squares in registers, and returns the columns that it did.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_squares<const N: usize>(
    band: &[[f32; N]; BAND],
    cols: usize,
    to: &mut [f32],
    stride: usize,
) -> usize {
    let Some(pulp::x86::V3 { avx, .. }) = pulp::x86::V3::try_new() else { return 0 };
    for square in 0..cols / BAND {
        let mut r: [std::arch::x86_64::__m256; BAND] = bytemuck::Zeroable::zeroed();
        for row in 0..BAND {
            r[row] = pulp::cast(band[row].as_chunks::<BAND>().0[square]);
        }
        // Two rounds of interleaving transpose each quarter; then the quarters off the diagonal change places.
        for _ in 0..2 {
            let old = r;
            for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                r[to] = avx._mm256_unpacklo_ps(old[from], old[from + 2]);
                r[to + 1] = avx._mm256_unpackhi_ps(old[from], old[from + 2]);
            }
        }
        for col in 0..BAND / 2 {
            let low = avx._mm256_permute2f128_ps::<0x20>(r[col], r[col + 4]);
            let high = avx._mm256_permute2f128_ps::<0x31>(r[col], r[col + 4]);
            for (col, values) in [(col, low), (col + 4, high)] {
                to[(square * BAND + col) * stride..][..BAND]
                    .copy_from_slice(&pulp::cast::<_, [f32; BAND]>(values));
            }
        }
    }
    cols / BAND * BAND
}

#[cfg(not(target_arch = "x86_64"))]
fn transpose_squares<const N: usize>(_: &[[f32; N]; BAND], _: usize, _: &mut [f32], _: usize) -> usize {
    0
}
