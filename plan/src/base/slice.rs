//! The part of a logical tensor that a rank holds, and where each of its elements belongs.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Span;

/// One dimension. The rank with index `i` in `ranks` holds `i * local..(i + 1) * local`; what lies past `size` is
/// padding, which stays zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub size: u64,
    pub local: u64,
    #[serde(default, skip_serializing_if = "Span::is_one")]
    pub ranks: Span,
}

/// A dense row-major block of a row-major tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice(pub Vec<Extent>);

/// Elements that follow each other both in a slice and in its tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub local: u64,
    pub logical: u64,
    pub count: u64,
}

impl Slice {
    pub fn whole(shape: &[u64]) -> Self {
        Slice(shape.iter().map(|&size| Extent { size, local: size, ranks: Span::ONE }).collect())
    }

    /// With padding.
    pub fn elements(&self) -> u64 {
        self.0.iter().fold(1, |count, extent| count.saturating_mul(extent.local))
    }

    /// The index in the tensor of element `local` of a rank's slice. None for padding.
    pub fn logical(&self, rank: u32, mut local: u64) -> Option<u64> {
        let (mut index, mut step) = (0, 1);
        for extent in self.0.iter().rev() {
            let at = u64::from(extent.ranks.index(rank)) * extent.local + local % extent.local;
            (at < extent.size).then_some(())?;
            (index, step, local) = (index + at * step, step * extent.size, local / extent.local);
        }
        Some(index)
    }

    /// The elements `within` a rank's slice that are not padding, in order.
    pub fn runs(&self, rank: u32, within: Range<u64>) -> impl Iterator<Item = Run> + '_ {
        // A run is a whole line of the last dimension that is cut or padded, with all the dimensions after it.
        let cut = self.0.iter().rposition(|extent| extent.local != extent.size || !extent.ranks.is_one());
        let (extent, after) = (self.0[cut.unwrap_or(0)], &self.0[cut.unwrap_or(0) + 1..]);
        let inner: u64 = after.iter().map(|extent| extent.local).product();
        let before = u64::from(extent.ranks.index(rank)) * extent.local;
        let (line, real) =
            (extent.local * inner, extent.size.saturating_sub(before).min(extent.local) * inner);
        (within.start / line..within.end.div_ceil(line)).filter_map(move |number| {
            let (local, end) = (within.start.max(number * line), within.end.min(number * line + real));
            let count = end.checked_sub(local).filter(|&count| count > 0)?;
            Some(Run { local, logical: self.logical(rank, local)?, count })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(extents: &[(u64, u64, u32)], rank: u32, within: Range<u64>, expected: &[[u64; 3]]) {
        let extent = |&(size, local, ranks)| Extent { size, local, ranks: Span::new(1, ranks) };
        let slice = Slice(extents.iter().map(extent).collect());
        let runs: Vec<_> = slice.runs(rank, within).map(|run| [run.local, run.logical, run.count]).collect();
        assert_eq!(runs, expected);
    }

    #[test]
    fn rows_are_one_run_that_stops_at_the_padding() {
        check(&[(5, 5, 1), (3, 3, 1)], 0, 2..15, &[[2, 2, 13]]);
        check(&[(5, 4, 3), (3, 3, 1)], 1, 0..12, &[[0, 12, 3]]);
        check(&[(5, 4, 3), (3, 3, 1)], 2, 0..12, &[]);
    }

    #[test]
    fn columns_are_a_run_a_row() {
        check(&[(3, 3, 1), (4, 2, 2)], 1, 1..5, &[[1, 3, 1], [2, 6, 2], [4, 10, 1]]);
    }
}
