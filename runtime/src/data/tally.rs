//! Sums over documents.

use shardwright_plan::task::Task;

use super::{DataCounts, Document};
use crate::Example;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub(super) records: u64,
    pub(super) examples: u64,
    pub(super) tokens: u64,
    pub(super) targets: u64,
    pub(super) mtp_targets: u64,
    pub(super) longest_text: usize,
    pub(super) longest_whole: usize,
    pub(super) counts: DataCounts,
}

/// An example's unmasked targets for the trunk's head, and for all MTP heads together.
pub(super) fn targets(example: &Example, task: &Task) -> [u64; 2] {
    let own_mask = task.mtp.is_some_and(|mtp| mtp.own_mask);
    let at_depth = |depth: usize| {
        (depth + 1..=example.places())
            .filter(|&at| example.label(at, depth > 0 && own_mask).is_some())
            .count() as u64
    };
    [at_depth(0), (1..task.heads()).map(at_depth).sum()]
}

impl Tally {
    pub(super) fn of(document: &Document, task: &Task) -> Self {
        let mut tally = Self { records: 1, counts: document.counts, ..Self::default() };
        match document.has_prompt {
            // What is never trained need not fit.
            _ if document.counts.untrained > 0 && document.counts.cut == 0 => {}
            true => tally.longest_whole = document.length,
            false => tally.longest_text = document.length,
        }
        for piece in &document.pieces {
            let [targets, mtp_targets] = targets(piece, task);
            tally +=
                Self { examples: 1, tokens: piece.places() as u64, targets, mtp_targets, ..Self::default() };
        }
        tally
    }

    /// The sum of `factor` such tallies.
    pub(super) fn times(self, factor: usize) -> Self {
        let mut total = if factor > 1 { self.times(factor / 2) } else { Self::default() };
        total += total;
        if factor % 2 == 1 {
            total += self;
        }
        total
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.records += other.records;
        self.examples += other.examples;
        self.tokens += other.tokens;
        self.targets += other.targets;
        self.mtp_targets += other.mtp_targets;
        self.longest_text = self.longest_text.max(other.longest_text);
        self.longest_whole = self.longest_whole.max(other.longest_whole);
        self.counts += other.counts;
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        let mut total = Self::default();
        tallies.for_each(|tally| total += tally);
        total
    }
}
