//! Collectives for one rank that runs by itself, as if every other member had sent what it does. The results are wrong, but of
//! the usual size and routed as evenly as its own tokens, so its kernels do the work that they would in a job.

use shardwright_plan::op::CollectiveKind;
use shardwright_plan::{Stream, Tensor};

use crate::device::backend::{Backend, DeviceError};
use crate::device::routed::{Exchange, bytes_of};
use crate::device::staged::sides;

/// An offset in the arena, and so many bytes from there.
type Bytes = (u64, u64);

/// Each of `pieces` of the result gets `filled` bytes: those of `source`, over and over, or zeros if it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mirror {
    /// Of the rank's first piece to send, and of the first that it gets.
    pub from: u64,
    pub to: u64,
    /// From one piece to the next, on each side. Rows that lie grouped have no gaps.
    pub strides: [u64; 2],
    /// The pieces that a real collective would read, and how much of each.
    pub read: (u32, u64),
    pub source: Bytes,
    pub pieces: u32,
    pub filled: u64,
    /// Each piece is its own source instead. So ZeRO's updated weights do not overwrite the other ranks' pieces.
    pub keeps: bool,
}

impl Mirror {
    pub fn of((op, parts): Exchange, (rank, stream): (u32, Stream), offset: impl Fn(&Tensor) -> u64) -> Self {
        let ([(from, sent), (to, received)], members) = (sides(op, rank, offset), op.group.size());
        let (sending, pieces) = match op.kind {
            CollectiveKind::AllReduce | CollectiveKind::Shift { .. } => (1, 1),
            CollectiveKind::AllGather => (1, members),
            CollectiveKind::ReduceScatter => (members, 1),
            CollectiveKind::AllToAll | CollectiveKind::Dispatch { .. } | CollectiveKind::Combine { .. } => {
                (members, members)
            }
        };
        let (stride, own) =
            (sent.min(received) / u64::from(sending.min(pieces)), op.group.index(rank) % sending);
        let mean = |sends| parts.map_or(stride, |parts| bytes_of(parts, sends, None) / u64::from(members));
        let strides = match op.kind {
            CollectiveKind::Dispatch { grouped: true } => [stride, mean(false)],
            CollectiveKind::Combine { grouped: true } => [mean(true), stride],
            _ => [stride; 2],
        };
        let valid = parts.map_or(stride, |parts| bytes_of(parts, true, Some(own)));
        Mirror {
            from,
            to,
            strides,
            read: (sending, mean(true)),
            source: (from + u64::from(own) * strides[0], valid),
            pieces,
            keeps: stream == Stream::Communication && op.kind == CollectiveKind::AllGather && op.x.is_none(),
            filled: parts
                .and_then(|parts| (0..members).map(|peer| bytes_of(parts, false, Some(peer))).max())
                .unwrap_or(stride),
        }
    }

    pub fn through_host(self, device: &mut dyn Backend) -> Result<(), DeviceError> {
        if self.keeps {
            return Ok(());
        }
        let source = device.read(self.source.0, self.source.1)?;
        let repeated = source.into_iter().cycle().chain(std::iter::repeat(0));
        let piece = Vec::from_iter(repeated.take(self.filled as usize));
        (0..self.pieces).try_for_each(|at| device.write(self.to + u64::from(at) * self.strides[1], &piece))
    }
}

#[cfg(test)]
mod tests {
    use shardwright_plan::op::Collective;
    use shardwright_plan::{BaseId, DType, Span};

    use super::*;
    use crate::device::routed::{Message, Parts};

    /// Rank 1 of 4, from `x` rows at 0 to `out` rows at 1,000, of 8 bytes each.
    fn mirror(kind: CollectiveKind, x: Option<u64>, out: u64, parts: Option<&Parts>) -> Mirror {
        let rows = |offset, rows| Tensor::dense(BaseId(0), offset, DType::F32, rows, 2);
        let op = Collective::new(kind, Span::new(1, 4).into(), x.map(|x| rows(0, x)), rows(1000, out));
        Mirror::of((&op, parts), (1, Stream::Compute), |tensor| tensor.offset)
    }

    #[test]
    fn every_member_sends_what_this_one_does() {
        use CollectiveKind::*;
        let brief = |one: Mirror| (one.source, one.to, one.pieces, one.filled, one.read);
        assert_eq!(brief(mirror(AllGather, Some(3), 12, None)), ((0, 24), 1000, 4, 24, (1, 24)));
        assert_eq!(brief(mirror(AllGather, None, 12, None)), ((1024, 24), 1000, 4, 24, (1, 24)));
        assert_eq!(brief(mirror(ReduceScatter, Some(12), 3, None)), ((24, 24), 1000, 1, 24, (4, 24)));
        assert_eq!(brief(mirror(ReduceScatter, None, 12, None)), ((1024, 24), 1024, 1, 24, (4, 24)));
        assert_eq!(brief(mirror(AllReduce, Some(3), 3, None)), ((0, 24), 1000, 1, 24, (1, 24)));
        assert_eq!(brief(mirror(AllToAll, Some(12), 12, None)), ((24, 24), 1000, 4, 24, (4, 24)));
        let parts = |sizes: [[u64; 2]; 4]| -> Parts {
            let both = |(peer, [sent, got]): (u32, [u64; 2])| {
                [(true, sent), (false, got)].map(|(sends, bytes)| Message { sends, peer, offset: 0, bytes })
            };
            (0..).zip(sizes).flat_map(both).collect()
        };
        let (back, there) =
            (parts([[8, 0], [8, 8], [8, 24], [8, 16]]), parts([[0, 8], [8, 8], [24, 8], [16, 8]]));
        let routed = |kind, parts| mirror(kind, Some(12), 12, Some(parts));
        assert_eq!(brief(routed(Combine { grouped: false }, &back)), ((24, 8), 1000, 4, 24, (4, 8)));
        assert_eq!(routed(Combine { grouped: true }, &back).strides, [8, 24]);
        assert_eq!(routed(Dispatch { grouped: true }, &there).strides, [24, 8]);
    }
}
