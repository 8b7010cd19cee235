//! The settings that a search can choose.

/// What can be left to a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Field {
    Tp,
    Sp,
    Cp,
    Pp,
    Vpp,
    ZeroBubble,
    Overlap,
    Ep,
    Etp,
    Dp,
    Zero,
    Replicas,
    MicroBatch,
    Recompute,
    ChunkTokens,
    Offload,
}

impl Field {
    /// Whether it says nothing of how the work is split among ranks.
    pub fn is_local(self) -> bool {
        matches!(self, Field::MicroBatch | Field::Recompute | Field::ChunkTokens | Field::Offload)
    }

    pub const NAMES: [(Field, &str); 16] = [
        (Field::Tp, "tp"),
        (Field::Sp, "sp"),
        (Field::Cp, "cp"),
        (Field::Pp, "pp"),
        (Field::Vpp, "vpp"),
        (Field::ZeroBubble, "zero-bubble"),
        (Field::Overlap, "overlap"),
        (Field::Ep, "ep"),
        (Field::Etp, "etp"),
        (Field::Dp, "dp"),
        (Field::Zero, "zero"),
        (Field::Replicas, "replicas"),
        (Field::MicroBatch, "micro-batch"),
        (Field::Recompute, "recompute"),
        (Field::ChunkTokens, "chunk-tokens"),
        (Field::Offload, "offload"),
    ];
}
