//! One micro-batch's forward pass beside another's backward pass. The two take turns on the compute stream: each runs until it
//! has started a collective, and the other computes while that is under way. The ops that one of the `forks` runs beside
//! are a turn of their own, which does not wait for it.
//!
//! They share no memory that either writes, so any order of turns gives the results of running one after the other.

use serde::{Deserialize, Serialize};

use crate::ops::rounds::collectives;
use crate::{Op, Stage, forks};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    /// Of the forward pass, and of the backward pass.
    pub chunks: [u32; 2],
    /// An `f` or a `b` for each turn. After these, the forward pass runs to its end, and then the backward pass.
    pub turns: String,
}

impl Op {
    /// How many turns end in it. Those are its collectives, but for a head's and those of the experts' later rounds,
    /// which run between two of the compute stream's kernels.
    pub fn pauses(&self) -> usize {
        match self {
            Op::Collective(_) => 1,
            _ => self.rounds().map_or(0, |rounds| collectives(&rounds.first).count()),
        }
    }
}

/// For each of a routine's ops, how many turns end in it or with it.
pub fn turn_ends(ops: &[Op]) -> Vec<usize> {
    let mut ends: Vec<_> = ops.iter().map(Op::pauses).collect();
    forks(ops).for_each(|window| ends[window.end - 1] += 1);
    ends
}

impl Stage {
    /// For each turn, 0 if it is the forward pass's, and otherwise 1.
    pub fn turns(&self, chunks: [u32; 2]) -> impl Iterator<Item = usize> {
        let pair = self.pairs.iter().find(|pair| pair.chunks == chunks);
        pair.into_iter().flat_map(|pair| pair.turns.bytes()).map(|letter| usize::from(letter != b'f'))
    }
}
