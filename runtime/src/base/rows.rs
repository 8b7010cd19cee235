//! Places documents in rows, and rows on data-parallel ranks. The data reader and the packer share the first rule,
//! so a step that the reader fills takes exactly the rows that it counted.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

/// Best fit, in the order given: a document goes to the fullest row with room for it, or opens a new one.
pub(crate) struct RowFitter {
    seq: usize,
    rows: usize,
    /// `(free places, row)` of each row that is not full.
    open: BTreeSet<(usize, usize)>,
}

impl RowFitter {
    pub(crate) fn new(seq: usize) -> Self {
        Self { seq, rows: 0, open: BTreeSet::new() }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn fits_open_row(&self, places: usize) -> bool {
        self.open.last().is_some_and(|&(free, _)| free >= places)
    }

    /// Returns the row of a document that takes 1 to `seq` places.
    pub(crate) fn place(&mut self, places: usize) -> usize {
        let (free, row) = self.open.range((places, 0)..).next().copied().unwrap_or((self.seq, self.rows));
        if !self.open.remove(&(free, row)) {
            self.rows += 1;
        }
        if free > places {
            self.open.insert((free - places, row));
        }
        row
    }
}

/// Each rank's rows, and the number of micro-batches that every rank runs: the fewest that hold all the rows.
/// The costliest row goes first, each to the least loaded rank with room.
pub(crate) fn balance(costs: &[u64], ranks: usize, micro_batch: usize) -> (Vec<Vec<usize>>, usize) {
    let micro_batches = costs.len().div_ceil(ranks * micro_batch);
    let mut order: Vec<_> = (0..costs.len()).collect();
    order.sort_by_key(|&row| Reverse(costs[row]));

    let mut shares = vec![Vec::new(); ranks];
    let mut loads: BinaryHeap<_> = (0..ranks).map(|rank| Reverse((0, rank))).collect();
    for row in order {
        let Reverse((load, rank)) = loads.pop().expect("the ranks have room for every row");
        shares[rank].push(row);
        if shares[rank].len() < micro_batches * micro_batch {
            loads.push(Reverse((load + costs[row], rank)));
        }
    }
    shares.iter_mut().for_each(|rows| rows.sort_unstable());
    (shares, micro_batches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_takes_the_tightest_gap() {
        let mut fitter = RowFitter::new(8);
        assert_eq!([4, 6, 2, 8, 4, 1].map(|places| fitter.place(places)), [0, 1, 1, 2, 0, 3]);
        assert!(fitter.fits_open_row(7) && !fitter.fits_open_row(8));
    }

    #[test]
    fn ranks_get_even_loads_and_equal_numbers_of_micro_batches() {
        assert_eq!(balance(&[9, 8, 1, 2], 2, 1), (vec![vec![0, 2], vec![1, 3]], 2));
        assert_eq!(balance(&[100, 1, 1, 1], 2, 2), (vec![vec![0, 3], vec![1, 2]], 1));
        assert_eq!(balance(&[5], 3, 2), (vec![vec![0], vec![], vec![]], 1));
        assert_eq!(balance(&[1, 3, 2], 1, 2), (vec![vec![0, 1, 2]], 2));
        assert_eq!(balance(&[], 2, 1), (vec![vec![], vec![]], 0));
    }
}
