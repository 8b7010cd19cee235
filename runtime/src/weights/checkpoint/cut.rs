//! How a saved tensor is cut among the ranks' files, as a rule whose size does not grow with their number.
//!
//! Each dimension is cut into blocks of `local` indices, the last ones padded. A row-major block is then elements
//! `first..` of a run that is cut again into pieces of `piece`. A file holds its rank's piece, flat and without padding.

use std::ops::Range;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use shardwright_plan::{BaseRole, Body, MAX_RANKS, Parameter};

use crate::execute::state::{file_dtype, locate};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Cut {
    pub(super) dtype: Dtype,
    dims: Vec<Dim>,
    /// The rank that has the first piece of the first block.
    rank: u64,
    first: u64,
    piece: u64,
    /// Between the ranks of neighbouring pieces.
    stride: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Dim {
    size: u64,
    local: u64,
    /// Between the ranks of neighbouring blocks.
    stride: u64,
}

/// Elements that follow each other both in the tensor and in the file of `rank`.
pub(super) struct Stretch {
    pub(super) rank: u32,
    pub(super) stored: Range<u64>,
}

impl Cut {
    pub(super) fn of(body: &Body, parameter: &Parameter, role: BaseRole) -> Option<Self> {
        let home = parameter.homes.first()?;
        let (bucket, place) = locate(body, home, role)?;
        let extents = parameter.slice.0.iter();
        Some(Self {
            dtype: file_dtype(place.value_type()),
            dims: extents
                .map(|at| Dim { size: at.size, local: at.local, stride: at.ranks.stride.into() })
                .collect(),
            rank: (home.stage * body.mesh.stage_ranks()).into(),
            first: home.first,
            piece: bucket.piece(0).end,
            stride: bucket.shards.stride.into(),
        })
    }

    pub(super) fn whole(dtype: Dtype, shape: &[usize]) -> Self {
        let dims = shape.iter().map(|&size| Dim { size: size as u64, local: size as u64, stride: 1 });
        let piece = shape.iter().product::<usize>() as u64;
        Self { dtype, dims: dims.collect(), rank: 0, first: 0, piece, stride: 1 }
    }

    /// Whether the other methods' arithmetic is safe on it.
    pub(super) fn is_sound(&self) -> bool {
        const MOST: u64 = 1 << 40;
        let product = |of: fn(&Dim) -> u64| self.dims.iter().map(of).fold(1, u64::saturating_mul);
        let counts = [product(|dim| dim.size), product(|dim| dim.local), self.piece];
        let ranks = self.dims.iter().map(|dim| dim.stride).chain([self.rank, self.stride]).max();
        (1..=8).contains(&self.dims.len())
            && counts.iter().all(|count| (1..=MOST).contains(count))
            && self.first <= MOST
            && ranks <= Some(MAX_RANKS)
            && matches!(self.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|dim| dim.size as usize).collect()
    }

    pub(super) fn elements(&self) -> u64 {
        self.dims.iter().map(|dim| dim.size).product()
    }

    /// Where elements of the logical tensor are stored, in order.
    pub(super) fn stretches(&self, mut range: Range<u64>) -> impl Iterator<Item = Stretch> + '_ {
        std::iter::from_fn(move || {
            let stretch = (!range.is_empty()).then(|| self.stretch(range.start, range.end - range.start))?;
            range.start += stretch.stored.end - stretch.stored.start;
            Some(stretch)
        })
    }

    fn stretch(&self, index: u64, most: u64) -> Stretch {
        // For each dimension from the last: the block's size with padding and without.
        let mut block = [(1, 1); 8];
        let (mut rank, mut local, mut step, mut rest, mut count) = (self.rank, 0, 1, index, None);
        for (dim, sizes) in self.dims.iter().rev().zip(&mut block) {
            let at = rest % dim.size;
            let real = dim.local.min(dim.size - at / dim.local * dim.local);
            (rank, local) = (rank + at / dim.local * dim.stride, local + at % dim.local * step);
            if dim.local != dim.size {
                count.get_or_insert(real * step - local);
            }
            (*sizes, step, rest) = ((dim.local, real), step * dim.local, rest / dim.size);
        }
        // The block's elements before one of its places, padding aside.
        let real_before = |mut place: u64| {
            let (mut before, mut inner) = (0, 1);
            for (padded, real) in block {
                let at = place % padded;
                before = if at < real { at * inner + before } else { real * inner };
                (inner, place) = (inner * real, place / padded);
            }
            before
        };
        let shard = (self.first + local) / self.piece;
        let start = real_before(local) - real_before((shard * self.piece).saturating_sub(self.first));
        let count = count.unwrap_or(most).min(most).min((shard + 1) * self.piece - self.first - local);
        Stretch {
            rank: (rank + shard * self.stride).try_into().unwrap_or(u32::MAX),
            stored: start..start + count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stretch is its rank, and its start and end in that rank's file.
    fn check(dims: &[(u64, u64)], first: u64, piece: u64, expected: &[[u64; 3]]) {
        let dims = dims.iter().map(|&(size, local)| Dim { size, local, stride: 1 }).collect();
        let cut = Cut { dtype: Dtype::F32, dims, rank: 0, first, piece, stride: 10 };
        let found =
            cut.stretches(0..cut.elements()).map(|at| [at.rank.into(), at.stored.start, at.stored.end]);
        assert_eq!(found.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn blocks_and_pieces_cut_a_tensor_and_padding_is_not_stored() {
        check(&[(5, 5), (3, 3)], 0, 15, &[[0, 0, 15]]);
        check(&[(5, 4), (3, 3)], 6, 8, &[[0, 0, 2], [10, 0, 8], [20, 0, 2], [1, 0, 2], [11, 0, 1]]);
        check(
            &[(3, 3), (3, 2)],
            0,
            3,
            &[[0, 0, 2], [1, 0, 1], [0, 2, 3], [10, 0, 1], [1, 1, 2], [10, 1, 3], [11, 0, 1]],
        );
    }
}
