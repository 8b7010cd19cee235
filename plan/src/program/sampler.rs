//! Generation, as further programs over a plan's arena. They read the trainer's weights where they lie, and take the
//! memory that is dead between steps. A sampler is compiled when it is first needed, and never stored.

use serde::Serialize;

use crate::{Body, Column, Share, Span};

#[derive(Clone, Debug)]
pub struct Sampler {
    /// The plan's, with the routines, kernels and listings of `Program::Decode` after its own.
    pub body: Body,
    /// Of each size of pass, rising.
    pub places: Vec<u64>,
    /// Where each lies, in passes of any size.
    pub feeds: Vec<(Feed, u64)>,
    /// Ranks that differ in this have sequences of their own.
    pub groups: Span,
    pub memory: SamplerMemory,
}

/// What passes between the host and a pass. They lie in this order, so one copy brings all up to `Pages`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feed {
    Column(Column, Share),
    /// These, `Drawn` and `Top` are those of `op::Decode`.
    Places,
    Draws,
    TopCounts,
    /// The page table of the pool with this window. A sequence's row lasts until it ends.
    Pages(Option<u64>),
    Drawn,
    Top,
}

/// Of one rank.
#[derive(Clone, Debug, Serialize)]
pub struct SamplerMemory {
    /// From here to the arena's end.
    pub offset: u64,
    /// The feeds, and all that a pass works in.
    pub pass_bytes: u64,
    pub cache_bytes: u64,
    /// The most at once.
    pub sequences: u64,
    pub pools: Vec<Pool>,
}

/// The pages of all the attentions that have one window. A page's number is the same in each of them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pool {
    pub window: Option<u64>,
    pub pages: u64,
    /// The most that a sequence needs. Under a window, it then uses them again in turn.
    pub ring: u64,
}
