//! How a rank's GPU is shared between computing and NCCL. A block of NCCL's has a multiprocessor to itself, and a kernel
//! with a block for every multiprocessor would keep it waiting, or run the displaced ones as a second wave. So what overlaps has a
//! bound on its blocks, and the kernels beside it leave that many, or work on them only until a collective comes. The runtime does
//! so, and the cost model charges it.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::ops::op::{Collective, CollectiveKind, Matmul};
use crate::program::cuda::Launch;
use crate::{
    Body, Call, DType, Group, Listing, Mesh, Op, Phase, Stage, Stream, Target, Tensor, overlaps, rides,
};

/// A stream that NCCL's kernels run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Between two ops, with no computing beside it.
    Compute,
    /// The `forks` of the compute stream's routines, and the collectives of two passes that take turns. In a plan that has
    /// such pairs, all kernels leave it room.
    Side,
    /// As `Side`, for the tokens that cross the network in a pair. It can run while that lane is busy inside the node.
    Ferry,
    Communication,
    Pipeline,
}

impl Lane {
    /// The most blocks of one of its kernels. NCCL rounds those of sends and receives up to a power of two.
    pub fn blocks(self) -> Option<u32> {
        match self {
            Lane::Compute => None,
            Lane::Side | Lane::Communication => Some(16),
            // A GPU's network adapter is slow enough for these.
            Lane::Ferry => Some(4),
            // A receive waits on the GPU beside most of a stage's work.
            Lane::Pipeline => Some(4),
        }
    }

    /// Of an op's collectives in a pair.
    pub fn in_pair(ops: &[Op], at: usize) -> Lane {
        if matches!(ops[at], Op::Ferry(_)) || rides(ops, at) { Lane::Ferry } else { Lane::Side }
    }

    /// The multiprocessors that all kernels leave to the collectives of pairs.
    pub fn of_pairs(paired: bool, ferries: impl FnOnce() -> bool) -> u32 {
        Lane::Side.spared(paired) + Lane::Ferry.spared(paired && ferries())
    }

    /// The multiprocessors that others leave to it.
    pub fn spared(self, runs: bool) -> u32 {
        self.blocks().filter(|_| runs).unwrap_or(0)
    }
}

/// The BF16 FLOPs of GEMMs beside each byte that is sent, up to which leaving room costs them less than waiting would.
const MOST_FLOPS_A_BYTE: f64 = 12_000.0;

/// Those of a routine's `overlaps` that go to the side lane. A collective that is short beside its GEMMs runs before them.
pub fn forks(ops: &[Op]) -> impl Iterator<Item = Range<usize>> {
    overlaps(ops).filter(|window| {
        let Op::Collective(Collective { kind, group, x, out, .. }) = &ops[window.start] else { return false };
        let whole = x.iter().chain([out]).map(Tensor::extent_bytes).max().unwrap_or(0) as f64;
        let rounds = if *kind == CollectiveKind::AllReduce { 2.0 } else { 1.0 };
        let sent = rounds * whole * (1.0 - 1.0 / f64::from(group.size()));
        // Two FLOPs for each product, at a rate that halves as the operands' width doubles.
        let flops = ops[window.clone()].iter().map(|op| match op {
            Op::Matmul(op) => op.a.elements() as f64 * op.out.cols as f64 * op.a.dtype.bytes() as f64,
            _ => 0.0,
        });
        flops.sum::<f64>() <= MOST_FLOPS_A_BYTE * sent
    })
}

impl Matmul {
    /// Whether a kernel of ours can take the library's place. With fewer tiles, its last wave would waste more than lending gains.
    pub fn can_lend(&self, target: Target) -> bool {
        let is_aligned = |x: &Tensor| (x.offset | (x.cols * 2) | (x.stride * 2)).is_multiple_of(16);
        let tiles = self.out.rows.div_ceil(256).saturating_mul(self.out.cols.div_ceil(192));
        let operands = [self.a, self.b, self.out].into_iter().chain(self.addend).chain(self.bias);
        target.wgmma && self.a.dtype == DType::Bf16 && tiles >= 160 && { operands }.all(|x| is_aligned(&x))
    }
}

/// Whether it does so where it leaves so many. A pipeline's receive holds its own nearly all of the time.
pub fn lends(spared: u32) -> bool {
    spared > Lane::Pipeline.spared(true)
}

/// What a communicator serves.
pub type Channel = (Group, Lane);

/// For each of a program's calls, the multiprocessors that it leaves to the communication stream and the pipeline.
pub fn spared_by_calls(mesh: &Mesh, calls: &[Call]) -> Vec<u32> {
    // Beside a call run those of the other stream that it does not wait for, and that do not wait for it.
    let mut beside = vec![false; calls.len()];
    let mut unawaited = [Vec::new(), Vec::new()];
    for (index, call) in calls.iter().enumerate() {
        let [computing, communicating] = &mut unawaited;
        let computes = call.stream == Stream::Compute;
        let (own, other) = if computes { (computing, communicating) } else { (communicating, computing) };
        if let Some(awaited) = call.after {
            other.retain(|&earlier| earlier > awaited as usize);
        }
        if computes {
            beside[index] = !other.is_empty();
        } else {
            other.iter().for_each(|&earlier| beside[earlier] = true);
        }
        own.push(index);
    }
    let pipeline = Lane::Pipeline.spared(mesh.pp > 1);
    beside.into_iter().map(|beside| pipeline + Lane::Communication.spared(beside)).collect()
}

impl Body {
    /// As `Lane::of_pairs`.
    pub fn paired_lanes(&self) -> u32 {
        let mut ops = self.routines.iter().flat_map(|routine| &routine.ops);
        Lane::of_pairs(self.schedule.paired, || ops.any(|op| matches!(op, Op::Ferry(_))))
    }

    /// For each of a program's calls and each of its ops, the multiprocessors that it leaves to all lanes.
    pub fn spared(&self, calls: &[Call]) -> Vec<Vec<u32>> {
        let (paired, lanes) = (self.schedule.paired, self.paired_lanes());
        let of_ops = |(call, spared): (&Call, u32)| {
            let ops = &self.routines[call.routine.0 as usize].ops;
            let mut each = vec![spared + lanes; ops.len()];
            forks(ops)
                .flat_map(|window| window.skip(1))
                .for_each(|op| each[op] += Lane::Side.spared(!paired));
            each
        };
        calls.iter().zip(spared_by_calls(&self.mesh, calls)).map(of_ops).collect()
    }

    /// Each op of which some call `lends`, as its routine and its index there.
    pub fn lending_ops(&self) -> BTreeSet<(usize, usize)> {
        let mut found = BTreeSet::new();
        for Listing { calls, .. } in self.stages.iter().flat_map(|stage| &stage.programs) {
            for (call, spared) in calls.iter().zip(self.spared(calls)) {
                found.extend(
                    (0..spared.len()).filter(|&op| lends(spared[op])).map(|op| (call.routine.0 as usize, op)),
                );
            }
        }
        found
    }

    /// A stage's collectives, each kind once with its channel.
    pub fn collectives(&self, stage: &Stage) -> Vec<(Channel, CollectiveKind)> {
        let calls = stage.programs.iter().flat_map(|listing| &listing.calls);
        let routines: BTreeSet<_> = calls.map(|call| (call.routine.0 as usize, call.stream)).collect();
        let mut found = Vec::new();
        for (routine, stream) in routines {
            let forks: Vec<_> = forks(&self.routines[routine].ops).map(|window| window.start).collect();
            for (at, op) in self.cuda.routines[routine].iter().enumerate() {
                let lane = match stream {
                    Stream::Communication => Lane::Communication,
                    Stream::Compute if forks.contains(&at) => Lane::Side,
                    Stream::Compute => Lane::Compute,
                };
                for launch in op.launches.iter().chain(&op.per_chunk) {
                    let Launch::Collective(op) = launch else { continue };
                    let in_pass = !matches!(self.routines[routine].phase, Phase::Prepare | Phase::Update);
                    let pauses = self.schedule.paired && lane == Lane::Compute && in_pass;
                    for lane in [lane]
                        .into_iter()
                        .chain(pauses.then(|| Lane::in_pair(&self.routines[routine].ops, at)))
                    {
                        let kind = if op.kind.is_routed() { CollectiveKind::AllToAll } else { op.kind };
                        let one = ((op.group.clone(), lane), kind);
                        found.extend((!found.contains(&one)).then_some(one));
                    }
                }
            }
        }
        found
    }

    /// Sorted, so that any two ranks make those that they share in one order, and neither waits for ever.
    pub fn channels(&self, stage: &Stage) -> Vec<Channel> {
        let pipeline = (self.mesh.pp > 1).then(|| (self.mesh.pipeline().into(), Lane::Pipeline));
        let all = self.collectives(stage).into_iter().map(|(channel, _)| channel).chain(pipeline);
        all.collect::<BTreeSet<_>>().into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RoutineId;

    /// `c` computes and `x` exchanges; a digit is the call that it waits for.
    fn check(pp: u32, calls: &str, expected: &[u32]) {
        let call = |word: &str| Call {
            routine: RoutineId(0),
            unit: String::new(),
            bindings: Vec::new(),
            stream: if word.starts_with('c') { Stream::Compute } else { Stream::Communication },
            after: word[1..].parse().ok(),
        };
        let calls: Vec<_> = calls.split(' ').map(call).collect();
        let spared = calls.iter().zip(spared_by_calls(&Mesh { pp, ..Mesh::SINGLE }, &calls));
        let computing = spared.filter(|(call, _)| call.stream == Stream::Compute).map(|(_, spared)| spared);
        assert_eq!(computing.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_call_leaves_room_only_where_communication_can_be_running() {
        check(1, "c c", &[0, 0]);
        check(2, "c c", &[4, 4]);
        check(1, "c x0 c x2", &[0, 16]);
        check(1, "x x c0 c1", &[16, 0]);
        check(2, "c c x0 c2", &[4, 20, 4]);
    }
}
