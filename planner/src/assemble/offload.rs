//! Which of a unit's tensors of state are kept in host memory, and which of those need a buffer on the device.

use shardwright_plan::{BaseRole, Offload};

use crate::assemble::stages::Contents;
use crate::passes::Compiled;
use crate::passes::lower::{Key, Unbound};
use crate::passes::storage::Bucket;

pub fn is_on_host(offload: Offload, bucket: &Bucket, role: BaseRole) -> bool {
    match role {
        BaseRole::Gradients => offload.gradients,
        role if role == bucket.operand => offload.weights,
        _ => offload.optimizer,
    }
}

/// The keys and bytes of a unit's weights, or of its gradients, that its ops or a move between ranks need on the device.
pub fn staged(stage: &Contents, index: usize, unit: &Compiled, gradients: bool) -> Vec<(Key, u64)> {
    let needs = |routine: &Unbound| {
        let keys = routine.keys.iter().zip(routine.routine.usage());
        keys.filter(|(_, usage)| usage.needs_buffer).map(|(key, _)| key.clone()).collect::<Vec<_>>()
    };
    let needed: Vec<_> = unit.routines.values().flat_map(needs).collect();
    let of_bucket = |(at, bucket): (usize, &Bucket)| {
        let role = if gradients { BaseRole::Gradients } else { bucket.operand };
        let is_summed = gradients && stage.buckets[stage.index[&(index, at)]].copies.size() > 1;
        let moves = is_summed || !bucket.shards.is_one() || bucket.codec.is_some();
        let key = Key::State(role, at);
        (moves || needed.contains(&key)).then(|| (key, bucket.bytes(role)))
    };
    unit.storage.buckets.iter().enumerate().filter_map(of_bucket).collect()
}
