//! One micro-batch's forward pass beside another's backward pass. The two take turns on the compute stream. A turn ends with the
//! start of a collective, for which the pass's next turn waits, or between two long kernels. The ops that run beside a collective of
//! their own pass, by `forks`, `hoists` or `PutOff`, are a turn that does not wait for it.
//!
//! They share no memory that either writes, so any order of turns gives the results of running one after the other.

use serde::{Deserialize, Serialize};

use crate::ops::op::Fp8;
use crate::ops::rounds::RoundStep;
use crate::{Op, Stage, forks, hoists, rides};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    /// Of the forward pass, and of the backward pass.
    pub chunks: [u32; 2],
    /// An `f` or a `b` for each turn. After these, the forward pass runs to its end, and then the backward pass.
    pub turns: String,
}

impl<T> Op<T> {
    /// Whether it starts collectives that end turns, unless it `rides`. A head's and those of the experts' later rounds do not: they run between
    /// two of the compute stream's kernels.
    pub fn sends(&self) -> bool {
        match self {
            Op::Experts(op) => !op.dispatch.ranks.is_one(),
            _ => matches!(self, Op::Collective(_) | Op::Ferry(_)),
        }
    }
}

impl Op {
    pub(crate) fn is_long(&self) -> bool {
        match self {
            Op::Matmul(op) => op.out.rows.min(op.out.cols) > 256,
            Op::Fp8(op) => {
                matches!(
                    op,
                    Fp8::Attention(_)
                        | Fp8::GatedMatmul { .. }
                        | Fp8::GatedQuantize { .. }
                        | Fp8::MatmulMeasure { .. }
                )
            }
            Op::GatedMatmul { .. } | Op::GatedMatmulGrad { .. } | Op::Experts(_) => true,
            _ => matches!(self, Op::Attention(_) | Op::AttentionGrad(_) | Op::Delta(_)),
        }
    }
}

/// The ops of a routine that end a turn only because a long one follows. The other pass can then start a collective sooner.
pub fn pauses(ops: &[Op]) -> Vec<usize> {
    let (windows, mut is_full, mut found) =
        (Vec::from_iter(forks(ops).chain(hoists(ops))), false, Vec::new());
    for (at, op) in ops.iter().enumerate() {
        if op.sends() || windows.iter().any(|window| window.contains(&at)) {
            is_full = false;
        } else if op.is_long() && std::mem::replace(&mut is_full, true) {
            found.push(at - 1);
        }
    }
    found
}

/// For each of a routine's ops, how many turns end in it or with it.
pub fn turn_ends(ops: &[Op]) -> Vec<usize> {
    let is_end = |step: &&RoundStep| matches!(step, RoundStep::Collective(_) | RoundStep::Pause { .. });
    let inner =
        |op: &Op| op.rounds().map_or(op.sends().into(), |rounds| rounds.first.iter().filter(is_end).count());
    let mut ends = Vec::from_iter((0..ops.len()).map(|at| if rides(ops, at) { 0 } else { inner(&ops[at]) }));
    forks(ops)
        .chain(hoists(ops))
        .map(|window| window.end - 1)
        .chain(pauses(ops))
        .for_each(|at| ends[at] += 1);
    ends
}

impl Stage {
    /// For each turn, 0 if it is the forward pass's, and otherwise 1.
    pub fn turns(&self, chunks: [u32; 2]) -> impl Iterator<Item = usize> {
        let pair = self.pairs.iter().find(|pair| pair.chunks == chunks);
        pair.into_iter().flat_map(|pair| pair.turns.bytes()).map(|letter| usize::from(letter != b'f'))
    }
}
