//! Muon's update. A matrix is orthogonalised whole, so its direction goes to one owner and comes back.
//!
//! All ranks of a stage run the same ops. So the equal buckets of several layers are updated in one round, in which
//! each owner takes one layer's matrix.

use shardwright_plan::op::{
    Collective, CollectiveKind, Matmul, Muon, NEWTON_SCHULZ_STEPS, SQUARE_PARTIALS, ShardedSlice,
};
use shardwright_plan::{BUCKET_MULTIPLE, BaseId, BaseRole, DType, Group, HYPER_WIDTH, Op, Tensor};

use crate::assemble::optimizer::{HYPER_BYTES, clip_result};
use crate::assemble::stages::{Contents, Stored};
use crate::base::bytes::Bump;
use crate::layout::owners;
use crate::model::units::Slot;
use crate::passes::Compiled;
use crate::passes::lower::{Key, Unbound};
use crate::passes::schedule::Section;
use crate::passes::storage::{Bucket, Storage};

/// In its routine's keys, a bucket's number is its place in `members`.
pub struct Round<'a> {
    pub members: Vec<&'a Stored>,
    storage: &'a Storage,
    /// As `owners::split` gives them.
    groups: [Group; 2],
}

pub fn rounds<'a>(contents: &'a Contents, units: &[&'a Compiled]) -> Vec<Round<'a>> {
    let mut rounds: Vec<Round> = Vec::new();
    for stored in contents.buckets.iter().filter(|stored| stored.of(units).is_muon()) {
        let (storage, bucket) = (&units[stored.unit].storage, stored.of(units));
        let slots = |storage: &'a Storage, at| {
            storage.members(at).map(move |(slot, first)| (&storage.slots[slot], first))
        };
        let open = rounds.iter_mut().rfind(|round| {
            round.members.len() < round.groups[0].size() as usize
                && slots(round.storage, round.members[0].bucket).eq(slots(storage, stored.bucket))
        });
        if let Some(round) = open {
            round.members.push(stored);
            continue;
        }
        let (slot, _) = slots(storage, stored.bucket).next().expect("a bucket has a parameter");
        let groups = owners::split(slot.slice.cuts().chain([bucket.shards]).chain(bucket.copies));
        rounds.push(Round { members: vec![stored], storage, groups });
    }
    rounds
}

/// What one parameter takes of the scratch.
struct Space {
    /// A row for each owner's stack.
    all: Tensor,
    /// The rank's own stack: `all`, if it is the only owner.
    own: Tensor,
    /// One matrix of it, as the iteration's other side.
    turn: Tensor,
    partials: Tensor,
    gram: Tensor,
    square: Tensor,
    factor: Tensor,
    bytes: u64,
}

impl Round<'_> {
    fn bucket(&self) -> &Bucket {
        &self.storage.buckets[self.members[0].bucket]
    }

    fn slots(&self) -> impl Iterator<Item = (&Slot, u64)> {
        self.storage.members(self.members[0].bucket).map(|(slot, first)| (&self.storage.slots[slot], first))
    }

    /// In a routine's first base.
    fn space(&self, slot: &Slot) -> Space {
        let ([matrices, rows, cols], dtype) =
            (slot.slice.stack(), self.bucket().dtype(self.bucket().operand));
        let [owners, others] = [0, 1].map(|at| u64::from(self.groups[at].size()));
        let pieces = BUCKET_MULTIPLE * others;
        let elements =
            matrices.saturating_mul(rows).saturating_mul(cols).div_ceil(pieces).saturating_mul(pieces);
        let (mut bump, side) = (Bump::default(), rows.min(cols));
        let mut take = |dtype, rows, cols| {
            let tensor = Tensor::dense(BaseId(0), 0, dtype, rows, cols);
            Tensor { offset: bump.take(tensor.extent_bytes()), ..tensor }
        };
        let all = take(dtype, owners, elements);
        Space {
            all,
            own: if owners == 1 { all } else { take(dtype, 1, elements) },
            turn: take(dtype, rows, cols),
            partials: take(DType::F32, 1, SQUARE_PARTIALS),
            gram: take(dtype, side, side),
            square: take(DType::F32, side, side),
            factor: take(dtype, side, side),
            bytes: bump.end(),
        }
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.slots().map(|(slot, _)| self.space(slot).bytes).max().unwrap_or(0)
    }

    pub fn routine(&self, owner: &str) -> Unbound {
        let (mut routine, bucket) = (Unbound::new(owner, Section::Muon), self.bucket());
        routine.base(Key::Own(BaseRole::Scratch), self.scratch_bytes());
        let clip = clip_result(&mut routine);
        for (row, (slot, first)) in (0..).zip(self.slots()) {
            let (space @ Space { all, own, .. }, [matrices, rows, cols]) =
                (&self.space(slot), slot.slice.stack());
            let (mut ops, mut last) = (vec![Op::Zero { out: *all }], Vec::new());
            for member in 0..self.members.len() {
                let hyper = routine.dense(Key::Hyper(member), row * HYPER_BYTES, DType::F32, 1, HYPER_WIDTH);
                let mut state = |role| routine.piece(member, bucket, role);
                let part = ShardedSlice { shards: bucket.shards, first, slice: slot.slice.clone() };
                let stack = within(all, member as u64 * all.cols, matrices * rows, cols);
                let [gradient, momentum, weight] =
                    [BaseRole::Gradients, BaseRole::FirstMoments, BaseRole::Weights].map(&mut state);
                let compute = (bucket.operand == BaseRole::ComputeWeights).then(|| state(bucket.operand));
                let copies = bucket.copies;
                ops.push(Op::Muon(Muon::Momentum {
                    part: part.clone(),
                    copies,
                    hyper,
                    clip,
                    gradient,
                    momentum,
                    stack,
                }));
                last.push(Op::Muon(Muon::Apply { part, hyper, clip, stack, weight, compute }));
            }
            let [owners, others] = &self.groups;
            let over = |group: &Group, kind, x: Option<&Tensor>, out: &Tensor| {
                (group.size() > 1)
                    .then(|| Op::Collective(Collective::new(kind, group.clone(), x.copied(), *out)))
            };
            // Each element comes from one rank, so these sums are exact.
            ops.extend(over(owners, CollectiveKind::ReduceScatter, Some(all), own));
            ops.extend(over(others, CollectiveKind::AllReduce, None, own));
            (0..matrices)
                .for_each(|at| orthogonalise(&mut ops, space, within(own, at * rows * cols, rows, cols)));
            // Two GPUs may round a product differently, and copies of a weight must keep the same bits.
            ops.extend(over(others, CollectiveKind::AllGather, None, own));
            ops.extend(over(owners, CollectiveKind::AllGather, Some(own), all));
            ops.into_iter().chain(last).for_each(|op| routine.push(&slot.name, op));
        }
        routine
    }
}

fn within(tensor: &Tensor, first: u64, rows: u64, cols: u64) -> Tensor {
    Tensor::dense(tensor.base, tensor.offset + first * tensor.dtype.bytes(), tensor.dtype, rows, cols)
}

/// In place. The Gram matrix is that of the shorter side.
fn orthogonalise(
    ops: &mut Vec<Op>,
    &Space { turn, partials, gram, square, factor, .. }: &Space,
    matrix: Tensor,
) {
    const { assert!(NEWTON_SCHULZ_STEPS % 2 == 1) };
    let product = |(a, transpose_a), (b, transpose_b), out| {
        Op::Matmul(Matmul {
            a,
            b,
            transpose_a,
            transpose_b,
            bias: None,
            addend: None,
            accumulate: false,
            scales: None,
            out,
        })
    };
    let is_tall = matrix.rows > matrix.cols;
    ops.push(Op::SumSquares { copies: 1, x: matrix, partials });
    ops.push(Op::Muon(Muon::Normalize { partials, x: matrix, out: turn }));
    for [x, out] in [[turn, matrix], [matrix, turn]].into_iter().cycle().take(NEWTON_SCHULZ_STEPS) {
        let [left, right] = if is_tall { [x, factor] } else { [factor, x] };
        ops.extend([
            product((x, is_tall), (x, !is_tall), gram),
            product((gram, false), (gram, true), square),
            Op::Muon(Muon::Polynomial { gram, square, out: factor }),
            product((left, false), (right, false), out),
        ]);
    }
}
