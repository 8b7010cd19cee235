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
    Ep,
    Etp,
    Dp,
    Zero,
    Replicas,
    MicroBatch,
    Recompute,
}

impl Field {
    pub const NAMES: [(Field, &str); 13] = [
        (Field::Tp, "tp"),
        (Field::Sp, "sp"),
        (Field::Cp, "cp"),
        (Field::Pp, "pp"),
        (Field::Vpp, "vpp"),
        (Field::ZeroBubble, "zero-bubble"),
        (Field::Ep, "ep"),
        (Field::Etp, "etp"),
        (Field::Dp, "dp"),
        (Field::Zero, "zero"),
        (Field::Replicas, "replicas"),
        (Field::MicroBatch, "micro-batch"),
        (Field::Recompute, "recompute"),
    ];
}
