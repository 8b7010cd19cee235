//! All that the passes read of the settings that a search varies. Layouts that agree in it share their results.

use shardwright_plan::{BaseRole, Layout, Span};

use crate::Context;
use crate::model::units::Kind;
use crate::passes::storage::{Storage, fp8_shards, weights_stay};

/// `tp`, `sp`, `cp`, the micro-batch, and if tokens travel to their experts, the nodes through which they do.
pub type Tokens = (u32, bool, u32, u64, Option<Span>);
/// The tokens that a rank routes, `ep`, `etp` and those nodes.
pub type Routed = (u64, u32, u32, Span);

/// What `passes::fused` reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sizes {
    pub tokens: Tokens,
    /// If the unit has experts.
    pub routed: Option<Routed>,
}

impl Sizes {
    pub fn of(context: &Context, kind: &Kind) -> Self {
        let &Layout { tp, sp, cp, ep, etp, micro_batch, seq, .. } = context.layout;
        let mixture = context.block(kind.part).and_then(|block| block.mixture());
        let nodes = mixture.map(|moe| context.expert_nodes(moe));
        let routed = nodes.map(|nodes| (micro_batch * seq / u64::from(tp * cp), ep, etp, nodes));
        Sizes { tokens: (tp, sp, cp, micro_batch, nodes.filter(|_| ep * etp > 1)), routed }
    }
}

/// What `passes::placed` reads besides: how each weight comes to be in FP8.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct WeightCasts(Vec<(bool, Option<Span>)>);

impl WeightCasts {
    pub fn of(context: &Context, kind: &Kind) -> Self {
        let slots = kind.slots.iter().filter(|slot| slot.has_fp8());
        WeightCasts(slots.map(|slot| (weights_stay(context), fp8_shards(context, slot))).collect())
    }
}

/// What `passes::lowered` reads besides for its routines: the tensors of each bucket that ops read and add to.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Bases(Vec<[BaseRole; 2]>);

impl Bases {
    pub fn of(storage: &Storage) -> Self {
        Bases(storage.buckets.iter().map(|bucket| [bucket.read_role(), bucket.added_role()]).collect())
    }
}

/// What it reads for their storage.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Sharing {
    dp: u32,
    zero: u8,
    replicas: u32,
}

impl Sharing {
    pub fn of(&Layout { dp, zero, replicas, .. }: &Layout) -> Self {
        Sharing { dp, zero, replicas }
    }
}
