//! The bytes that an operand touches. Column ranges of one matrix interleave without overlapping.

use crate::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    pub start: u64,
    /// The bytes of a row.
    pub width: u64,
    rows: u64,
    /// The bytes from one row to the next; zero if there is only one.
    pitch: u64,
    dtype: DType,
}

impl Footprint {
    /// Of a tensor whose base is at `base`.
    pub fn of(base: u64, tensor: &Tensor) -> Self {
        let Tensor { offset, dtype, rows, cols, stride, .. } = *tensor;
        let pitch = if rows > 1 { stride.saturating_mul(dtype.bytes()) } else { 0 };
        Footprint { start: base + offset, width: cols.saturating_mul(dtype.bytes()), rows, pitch, dtype }
    }

    /// Of a dense tensor, as one row.
    pub fn flat(base: u64, tensor: &Tensor) -> Self {
        Footprint::of(base, &Tensor::dense(tensor.base, tensor.offset, tensor.dtype, 1, tensor.elements()))
    }

    pub fn is_dense(&self) -> bool {
        self.rows == 1 || self.pitch == self.width
    }

    pub fn end(&self) -> u64 {
        self.rows
            .saturating_sub(1)
            .saturating_mul(self.pitch)
            .saturating_add(self.start)
            .saturating_add(self.width)
    }

    pub fn overlaps(&self, other: &Footprint) -> bool {
        let (low, high) = if self.start <= other.start { (self, other) } else { (other, self) };
        if high.start >= low.end() {
            return false;
        }
        if low.pitch == 0 || low.pitch != high.pitch {
            return true;
        }
        let column = (high.start - low.start) % low.pitch;
        column < low.width || column.saturating_add(high.width) > low.pitch
    }

    /// Whether both could be column ranges of one matrix.
    pub fn shares_grid(&self, other: &Footprint) -> bool {
        let span = (self.start + self.width).max(other.start + other.width) - self.start.min(other.start);
        (self.rows, self.pitch, self.dtype) == (other.rows, other.pitch, other.dtype)
            && (self.pitch == 0 || span <= self.pitch)
    }

    /// What is left to each side of a footprint that overlaps this one on the same grid.
    pub fn without(&self, cut: &Footprint) -> impl Iterator<Item = Footprint> {
        let sides = [(self.start, cut.start), (cut.start + cut.width, self.start + self.width)];
        sides.into_iter().filter(|(start, end)| start < end).map(|(start, end)| Footprint {
            start,
            width: end - start,
            ..*self
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BaseId;

    fn bytes(tensor: &Tensor) -> Vec<u64> {
        let starts = (0..tensor.rows).map(|row| tensor.offset + 2 * row * tensor.stride);
        starts.flat_map(|start| start..start + 2 * tensor.cols).collect()
    }

    #[test]
    fn no_overlap_is_missed_and_columns_of_one_matrix_are_exact() {
        let mut tensors = Vec::new();
        for (offset, rows) in (0..12).flat_map(|offset| (1..4).map(move |rows| (2 * offset, rows))) {
            for (cols, stride) in [(1, 4), (2, 4), (4, 4), (2, 3)] {
                tensors.push(Tensor { base: BaseId(0), offset, dtype: DType::Bf16, rows, cols, stride });
            }
        }
        for (a, b) in tensors.iter().flat_map(|a| tensors.iter().map(move |b| (a, b))) {
            let truly = bytes(a).iter().any(|byte| bytes(b).contains(byte));
            let (a, b) = (Footprint::of(0, a), Footprint::of(0, b));
            assert!(a.overlaps(&b) || !truly, "{a:?} {b:?}");
            assert!(!a.shares_grid(&b) || a.overlaps(&b) == truly, "{a:?} {b:?}");
        }
    }
}
