//! How many rows the experts' ranks send each other. The host learns that from their counts, which it reads once: a backward
//! pass uses what its forward pass read, and so does not wait for the device.

use std::collections::HashMap;
use std::sync::Arc;

use shardwright_plan::op::{Collective, CollectiveKind, Dispatch};
use shardwright_plan::rounds::Routes;
use shardwright_plan::{Call, Tensor};

use crate::base::bytes::floats;
use crate::device::backend::{Backend, DeviceError};

/// For each member of a group, the bytes that a rank sends to it and receives from it, from the start of their pieces.
pub type Parts = Vec<[u64; 2]>;

/// A collective, with its parts if it is routed.
pub type Exchange<'a> = (&'a Collective, Option<&'a Parts>);

/// What one op's routing left.
pub struct Queued {
    dispatch: Dispatch,
    /// By sender, and then by run of experts.
    rows: Vec<Vec<u64>>,
}

impl Queued {
    /// `counts` has a row for each sender.
    fn of(dispatch: Dispatch, counts: &[f32]) -> Self {
        let runs = |own: &[f32]| {
            let runs = own[..dispatch.experts as usize].chunks(dispatch.local() as usize);
            runs.map(|run| run.iter().fold(0u64, |sum, &count| sum.saturating_add(count as u64))).collect()
        };
        Queued {
            dispatch,
            rows: counts.chunks(counts.len() / dispatch.ranks.size as usize).map(runs).collect(),
        }
    }

    pub fn rounds(&self) -> u32 {
        self.rows.iter().flatten().fold(1, |most, rows| most.max(rows.div_ceil(self.dispatch.capacity)))
            as u32
    }

    /// Of a `Dispatch` or a `Combine`.
    pub fn parts(&self, op: &Collective, rank: u32, round: u32) -> Parts {
        let Dispatch { capacity, sharing, ranks, .. } = self.dispatch;
        let (own, row) = (op.group.index(rank), op.out.cols * op.out.dtype.bytes());
        let bytes = |from: u32, to: u32| {
            let queued = self.rows[from as usize][(to / sharing) as usize];
            row * queued.saturating_sub(u64::from(round) * capacity).min(capacity)
        };
        let part = |peer| match op.kind {
            CollectiveKind::Combine => [bytes(peer, own), bytes(own, peer)],
            _ => [bytes(own, peer), bytes(peer, own)],
        };
        (0..ranks.size).map(part).collect()
    }
}

/// What has been read, by the offset of its counts, and whether by the op that made them.
#[derive(Default)]
pub struct Routed(HashMap<u64, (Arc<Queued>, bool)>);

impl Routed {
    /// Before an op. It may make new counts, and a buffer of offloaded values holds those of one layer after another.
    pub fn enter(&mut self, routes: Routes, call: &Call, offset: impl Fn(&Tensor) -> u64) {
        let (offset, binding) = (offset(&routes.counts), call.bindings[usize::from(routes.counts.base.0)]);
        if routes.is_fresh || binding.staged.is_some() || matches!(self.0.get(&offset), Some((_, false))) {
            self.0.remove(&offset);
        }
    }

    /// The bytes of an op's counts, which lie at `offset`.
    pub fn put(&mut self, routes: Routes, offset: u64, counts: &[u8]) {
        let queued = Queued::of(routes.dispatch, &Vec::from_iter(floats(counts)));
        self.0.insert(offset, (Arc::new(queued), routes.is_fresh));
    }

    pub fn get<B: Backend>(
        device: &mut B,
        own: fn(&mut B) -> &mut Routed,
        routes: Routes,
        offset: impl Fn(&Tensor) -> u64,
    ) -> Result<Arc<Queued>, DeviceError> {
        let offset = offset(&routes.counts);
        if !own(device).0.contains_key(&offset) {
            let bytes = device.read(offset, routes.counts.extent_bytes())?;
            own(device).put(routes, offset, &bytes);
        }
        Ok(own(device).0[&offset].0.clone())
    }
}

#[cfg(test)]
mod tests {
    use shardwright_plan::{BaseId, DType, Span};

    use super::*;

    #[test]
    fn a_round_sends_its_window_of_each_queue_and_gets_the_same_back() {
        let ranks = Span::new(1, 2);
        let dispatch =
            Dispatch { experts: 4, top_k: 2, ranks, sharing: 1, nodes: Span::ONE, capacity: 4, pads: false };
        let queued = Queued::of(dispatch, &[1.0, 2.0, 4.0, 5.0, 0.0, 0.0, 6.0, 0.0]);
        let out = Tensor::dense(BaseId(0), 0, DType::Bf16, 8, 5);
        let parts =
            |kind, round| queued.parts(&Collective { kind, group: ranks.into(), x: None, out }, 0, round);
        assert_eq!(queued.rounds(), 3);
        assert_eq!(parts(CollectiveKind::Dispatch, 0), [[30, 30], [40, 0]]);
        assert_eq!(parts(CollectiveKind::Dispatch, 2), [[0, 0], [10, 0]]);
        assert_eq!(parts(CollectiveKind::Combine, 2), [[0, 0], [0, 10]]);
    }
}
