//! How many rows the experts' ranks send each other. The host learns that from their counts, which it reads once: a backward
//! pass uses what its forward pass read, and so does not wait for the device.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use shardwright_plan::op::{Collective, CollectiveKind, Dispatch};
use shardwright_plan::rounds::Routes;
use shardwright_plan::{Call, Tensor};

use crate::base::bytes::floats;
use crate::device::backend::{Backend, DeviceError};

/// A part of the buffer that is sent, or of the one that receives, and the member at the other end. Those between two members
/// match in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub sends: bool,
    pub peer: u32,
    pub offset: u64,
    pub bytes: u64,
}

pub type Parts = Vec<Message>;

/// The bytes that a rank sends to a member or receives from it, or with None to or from all.
pub fn bytes_of(parts: &Parts, sends: bool, peer: Option<u32>) -> u64 {
    let own = parts.iter().filter(|one| one.sends == sends && peer.is_none_or(|peer| one.peer == peer));
    own.map(|one| one.bytes).sum()
}

/// A collective, with its parts if it is routed.
pub type Exchange<'a> = (&'a Collective, Option<&'a Parts>);

/// What one op's routing left.
pub struct Queued {
    dispatch: Dispatch,
    /// By sender, and then by expert: its entries in the sender's queue for that run of experts.
    entries: Vec<Vec<Range<u64>>>,
}

impl Queued {
    /// `counts` has a row for each sender.
    fn of(dispatch: Dispatch, counts: &[f32]) -> Self {
        let queue = |end: &mut u64, &count: &f32| {
            Some(std::mem::replace(end, end.saturating_add(count as u64))..*end)
        };
        let runs = |own: &[f32]| {
            let runs = own[..dispatch.experts as usize].chunks(dispatch.local() as usize);
            runs.flat_map(|run| run.iter().scan(0, queue)).collect()
        };
        Queued {
            dispatch,
            entries: counts.chunks(counts.len() / dispatch.ranks.size as usize).map(runs).collect(),
        }
    }

    pub fn rounds(&self) -> u32 {
        self.entries.iter().flatten().fold(1, |most, own| most.max(own.end.div_ceil(self.dispatch.capacity)))
            as u32
    }

    /// Of a `Dispatch` or a `Combine`.
    pub fn parts(&self, op: &Collective, rank: u32, round: u32) -> Parts {
        let (Dispatch { capacity, sharing, ranks, .. }, local) =
            (self.dispatch, self.dispatch.local() as usize);
        let (own, row) = (op.group.index(rank), op.out.cols * op.out.dtype.bytes());
        let (grouped, back) = match op.kind {
            CollectiveKind::Combine { grouped } => (grouped, true),
            kind => (kind == CollectiveKind::Dispatch { grouped: true }, false),
        };
        let (mut parts, mut place, each) = (Vec::new(), 0, if grouped { 1 } else { local });
        let clip = |entry: u64| entry.saturating_sub(u64::from(round) * capacity).min(capacity);
        for (first, peer) in
            (0..local).step_by(each).flat_map(|first| (0..ranks.size).map(move |peer| (first, peer)))
        {
            for (from, to, sends) in [(own, peer, !back), (peer, own, back)] {
                let entries = &self.entries[from as usize][(to / sharing) as usize * local + first..][..each];
                let (start, end) = (clip(entries[0].start), clip(entries[each - 1].end));
                let in_piece = u64::from(peer) * capacity + start;
                let at = if grouped && sends == back { place } else { in_piece };
                place += if sends == back { end - start } else { 0 };
                parts.push(Message { sends, peer, offset: row * at, bytes: row * (end - start) });
            }
        }
        parts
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
        let queued = Queued::of(dispatch, &[1.0, 2.0, 4.0, 5.0, 2.0, 0.0, 6.0, 0.0]);
        let out = Tensor::dense(BaseId(0), 0, DType::Bf16, 8, 5);
        // The first row and the count of each message that rank 0 sends, and of each that it receives.
        let parts = |kind, round| {
            let all = queued.parts(&Collective::new(kind, ranks.into(), None, out), 0, round);
            let rows = |one: &Message| (one.offset / 10, one.bytes / 10);
            [true, false].map(|sends| Vec::from_iter(all.iter().filter(|one| one.sends == sends).map(rows)))
        };
        let (there, back) =
            (|grouped| CollectiveKind::Dispatch { grouped }, |grouped| CollectiveKind::Combine { grouped });
        assert_eq!(queued.rounds(), 3);
        assert_eq!(parts(there(false), 0), [[(0, 3), (4, 4)], [(0, 3), (4, 2)]]);
        assert_eq!(parts(there(false), 2), [[(0, 0), (4, 1)], [(0, 0), (4, 0)]]);
        assert_eq!(parts(back(false), 2), [[(0, 0), (4, 0)], [(0, 0), (4, 1)]]);
        let (pieces, grouped) = ([(0, 1), (4, 4), (1, 2), (8, 0)], [(0, 1), (1, 2), (3, 2), (5, 0)]);
        assert_eq!([parts(there(true), 0), parts(back(true), 0)], [[pieces, grouped], [grouped, pieces]]);
    }
}
