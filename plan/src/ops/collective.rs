//! What the members of a group do together. As in `op`, these comments are a contract.

use serde::{Deserialize, Serialize};

use crate::{Group, Tensor};

/// All operands are dense and of one type, and are taken as flat runs. A *piece* is one of as many equal parts as the
/// group has members, in their order. Every member of a sum gets the same bits, but its order is the back end's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective<T = Tensor> {
    pub kind: CollectiveKind,
    pub group: Group,
    /// It stands for so many, each over the next of as many row ranges of `x` and of `out`. So a gather gives every member's
    /// first range, then every member's second, and a scatter undoes that order. With more than one, `x` is given.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub chunks: u32,
    /// None runs in place, where the smaller side is the rank's own piece of `out`. A scatter keeps its other pieces.
    pub x: Option<T>,
    pub out: T,
}

fn one() -> u32 {
    1
}

fn is_one(count: &u32) -> bool {
    *count == 1
}

impl<T> Collective<T> {
    pub fn new(kind: CollectiveKind, group: Group, x: Option<T>, out: T) -> Self {
        Collective { kind, group, chunks: 1, x, out }
    }
}

impl Collective {
    pub const MOST_CHUNKS: u32 = 16;

    /// Those that it stands for, in order.
    pub fn each_chunk(&self) -> impl Iterator<Item = Collective> {
        (0..self.chunks).map(|at| {
            let cut = |whole: Tensor| whole.chunk(at, self.chunks);
            Collective::new(self.kind, self.group.clone(), self.x.map(cut), cut(self.out))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CollectiveKind {
    /// `out` is the sum of the members' `x`.
    AllReduce,
    /// Piece `j` of `out` is member `j`'s `x`.
    AllGather,
    /// `out` is the sum of the members' pieces `i` of `x`.
    ReduceScatter,
    /// Piece `j` of `out` is piece `i` of member `j`'s `x`. Never in place.
    AllToAll,
    /// An `AllToAll` within `Experts`, of only the rows that were routed. The rest of each piece is left as it is.
    /// With `grouped`, `out` has no pieces: rows arrive where `RoundStep::Assign` places them.
    Dispatch { grouped: bool },
    /// As `Dispatch`, on the way back.
    Combine { grouped: bool },
    /// Each of a member's runs of `out` is the run of `x` before it on a `Ring` of so many folds, or with `back` the one after.
    /// Never in place.
    Shift { folded: u32, back: bool },
}

impl CollectiveKind {
    pub fn is_routed(self) -> bool {
        matches!(self, Self::Dispatch { .. } | Self::Combine { .. })
    }

    /// Padded rows travel in equal parts, which need no counts.
    pub(crate) fn padded_if(self, pads: bool) -> Self {
        if pads && self.is_routed() { Self::AllToAll } else { self }
    }
}
