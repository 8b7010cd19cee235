//! A micro-batch as named columns of four-byte entries, which the host derives from examples. Each data-parallel rank has
//! its own micro-batches, of `micro_batch * seq` places.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{DType, Span};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub seq: u64,
    /// Rows in a micro-batch.
    pub micro_batch: u64,
    /// Rows in a step by default, over all ranks; a step may have any number.
    pub global_batch: u64,
    /// Token ids are below this.
    pub vocab: u64,
}

impl Batch {
    pub fn tokens(&self) -> u64 {
        self.seq * self.micro_batch
    }
}

/// Documents never cross a row. A place that no document fills is a document of its own, with token 0 and no target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Column {
    Token,
    /// How many tokens of the same document come before this one.
    Position,
    /// How many come after it.
    Remaining,
    /// The token's position in its document, for formulas.
    RealPosition,
    /// One over the step's count of places that examples fill; 0 in the others.
    Live,
    /// Random bits for dropout, which follow from the example's number in its step and the token's index in it.
    Noise,
    /// For each of `Task::replay`'s layers, `Task::replay_top_k` entries: the experts that the rollout chose, then -1.
    Replay,
    /// The places, sorted by (`Token`, place).
    TokenOrder,
    /// The places, sorted by (`Position`, place).
    PositionOrder,
    /// The places that have a target, sorted by (target, place). This column and those below hold one entry for
    /// each target, in that order; the rest is unused.
    TargetPlace,
    Target,
    /// What the target's loss is multiplied by: its weight over the step's denominator. An upstream gradient of the
    /// log-probability goes here negated. Ranks that compute a value head's loss alike each get an equal part.
    TargetWeight,
    /// This column and the next seven are those of `Rule::columns`, and have `Rule::width` entries for each target.
    Inputs,
    /// What the target's entropy is multiplied by, in the sum whose gradients the head takes.
    EntropyWeight,
    TeacherIds,
    TeacherMass,
    TopIds,
    TopLogProbs,
    Entropy,
    Divergence,
    /// The rule's score: for a value head, the value.
    LogProb,
    Loss,
    /// 1 or 0.
    Correct,
}

impl Column {
    pub fn dtype(self) -> DType {
        use Column::*;
        match self {
            Token | Position | Remaining | TokenOrder | PositionOrder | TargetPlace | Target | TeacherIds
            | TopIds | Replay | Noise => DType::I32,
            Live | TargetWeight | LogProb | Loss | Correct | Inputs | TeacherMass | TopLogProbs | Entropy
            | Divergence | EntropyWeight | RealPosition => DType::F32,
        }
    }

    /// Whether the device writes it, for the host to read.
    pub fn is_result(self) -> bool {
        use Column::*;
        matches!(self, LogProb | Loss | Correct | TopIds | TopLogProbs | Entropy | Divergence)
    }
}

/// The places of a micro-batch that a rank takes. They are cut into twice as many blocks as `folded` has ranks, of which
/// rank `i` takes block `i` and then the `i`th from the end, to even out causal attention. `parts` cuts those evenly again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    pub folded: Span,
    pub parts: Span,
    /// Above 0, the columns are those of MTP module `depth - 1`: each document starts at its usual place, and has lost its
    /// first `depth` tokens.
    #[serde(default)]
    pub depth: u32,
    #[serde(default, skip_serializing_if = "Counting::is_plain")]
    pub counting: Counting,
    /// Each of the rank's `runs` starts so many places early, at the micro-batch's end if need be, and its documents are cut to
    /// it. Only `Position` and `Remaining` can have one.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub halo: u64,
    /// Each run has so many more places at either end, as in `Frame`. Those before it start its first document if that began
    /// earlier, and else are one themselves. Those after it end its last. It is for the same two columns, without a halo.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub margin: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// What `Position` and `Remaining` count within.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counting {
    #[default]
    Documents,
    /// Each run of this many of a document's places counts as a document.
    Chunks(u64),
    /// The positions of a document of more places than this start at `Batch::seq`, in the second half of a RoPE table.
    Beyond(u64),
}

impl Counting {
    pub fn is_plain(&self) -> bool {
        *self == Counting::Documents
    }

    /// The most places that count as one document, if that is not up to the data.
    pub fn longest(self) -> Option<u64> {
        if let Counting::Chunks(size) = self { Some(size) } else { None }
    }

    /// `Position` and `Remaining`, from those within the document.
    pub fn apply(self, position: u32, remaining: u32, seq: u64) -> (u32, u32) {
        match self {
            Counting::Chunks(size) => {
                let within = u64::from(position) % size;
                (within as u32, (size - 1 - within).min(remaining.into()) as u32)
            }
            Counting::Beyond(most) if u64::from(position + remaining) >= most => {
                (position + seq as u32, remaining)
            }
            Counting::Beyond(_) | Counting::Documents => (position, remaining),
        }
    }
}

impl Share {
    pub const ALL: Share = Share {
        folded: Span::ONE,
        parts: Span::ONE,
        depth: 0,
        counting: Counting::Documents,
        halo: 0,
        margin: 0,
    };

    pub fn count(&self, tokens: u64) -> u64 {
        let more = self.halo.saturating_add(self.margin.saturating_mul(2));
        self.own(tokens).saturating_add(more.saturating_mul(self.run_count().into()))
    }

    fn own(&self, tokens: u64) -> u64 {
        tokens / u64::from(self.folded.size) / u64::from(self.parts.size)
    }

    /// Under a fold, an odd number of parts leaves one with places of both blocks.
    pub fn run_count(&self) -> u32 {
        1 + u32::from(self.folded.size > 1 && self.parts.size % 2 == 1)
    }

    /// A rank's `places` in equal runs.
    pub fn runs(&self, tokens: u64, rank: u32) -> impl Iterator<Item = Range<u64>> + use<> {
        let length = self.own(tokens) / u64::from(self.run_count());
        let starts = self.places(tokens, rank).into_iter().flatten().step_by(length.max(1) as usize);
        starts.map(move |start| start..start + length)
    }

    /// A rank's own places, in its order: two runs, of which one may be empty.
    pub fn places(&self, tokens: u64, rank: u32) -> [Range<u64>; 2] {
        let (count, fold) = (self.own(tokens), u64::from(self.folded.index(rank)));
        let (start, pair) = (u64::from(self.parts.index(rank)) * count, tokens / u64::from(self.folded.size));
        let (half, end) = (pair / 2, start + count);
        let (low, high) = (fold * half, tokens - fold * half - pair);
        [low + start.min(half)..low + end.min(half), high + start.max(half)..high + end.max(half)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(share: Share, tokens: u64, expected: &[&[u64]]) {
        let places = |rank| share.places(tokens, rank).into_iter().flatten().collect::<Vec<_>>();
        assert_eq!((0..expected.len() as u32).map(places).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_fold_pairs_early_places_with_late_ones() {
        check(Share::ALL, 3, &[&[0, 1, 2]]);
        check(Share { parts: Span::new(1, 3), ..Share::ALL }, 3, &[&[0], &[1], &[2]]);
        check(Share { folded: Span::new(1, 2), ..Share::ALL }, 8, &[&[0, 1, 6, 7], &[2, 3, 4, 5]]);
        let both = Share { folded: Span::new(3, 2), parts: Span::new(1, 3), ..Share::ALL };
        check(both, 12, &[&[0, 1], &[2, 9], &[10, 11], &[3, 4], &[5, 6], &[7, 8]]);
    }
}
