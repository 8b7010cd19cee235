//! How long a plan takes, from its own instructions: `kernels` and `links` price an op, `program` plays a list of calls
//! on its two streams, and `step` plays the pipeline's schedule. Every row is one document, and every token has a target.

mod kernels;
mod links;
mod order;
mod pair;
mod program;
mod stage;
mod step;

use shardwright_plan::{Batch, Body, Lane, Mesh, Op, Phase, Routine, forks, overlaps};

pub use self::pair::{Orders, slowdown};
pub use self::program::{OVERLAP_SLOWDOWN, Spent};
pub use self::stage::StageTimes;
pub use self::step::{Event, StepTime, Timeline, Timer};
use crate::cost::traffic;
use crate::target::gpu::Gpu;

/// All that an op's time depends on, besides the op.
pub struct Prices<'a> {
    pub gpu: &'a Gpu,
    pub mesh: Mesh,
    pub batch: Batch,
    pub deterministic: bool,
    /// As in other trainers: attention is on tensor cores whatever its shape, experts have a tuned GEMM, and NCCL is left
    /// to itself.
    pub library_kernels: bool,
    /// As `Body::paired_lanes`.
    pub paired_lanes: u32,
}

impl<'a> Prices<'a> {
    pub fn of(gpu: &'a Gpu, body: &Body) -> Self {
        let (batch, deterministic) = (body.batch.clone(), body.cuda.deterministic);
        Prices {
            gpu,
            mesh: body.mesh,
            batch,
            deterministic,
            library_kernels: false,
            paired_lanes: body.paired_lanes(),
        }
    }

    /// By itself, with all of the GPU.
    pub fn op(&self, op: &Op) -> Spent {
        self.op_on(op, Lane::Compute)
    }

    fn op_on(&self, op: &Op, lane: Lane) -> Spent {
        let collectives = traffic::collective(op).into_iter();
        let communication = collectives.map(|(op, count)| count as f64 * self.collective_on(&op, lane));
        Spent { communication: communication.fold(0.0, |sum, one| sum + one), ..self.computing(op) }
    }

    /// Without its collectives.
    fn computing(&self, op: &Op) -> Spent {
        let compute = self.kernels(op);
        Spent { compute, communication: 0.0, narrow: compute * self.narrow_share(op) }
    }

    pub fn ops(&self, ops: &[Op]) -> Spent {
        self.in_routine(ops).into_iter().sum()
    }

    /// On the stream that its phase gives it.
    pub fn routine(&self, Routine { phase, ops, .. }: &Routine) -> Spent {
        match phase {
            Phase::Exchange => ops.iter().map(|op| self.op_on(op, Lane::Communication)).sum(),
            _ => self.ops(ops),
        }
    }

    /// Whether NCCL starts the kernels of all communicators in the order of their calls.
    pub fn keeps_order(&self) -> bool {
        !(self.library_kernels || self.gpu.unordered_launches)
    }

    /// How much longer kernels take, as a share of their time, when they leave so many multiprocessors to NCCL.
    pub fn narrowing(&self, spared: u32) -> f64 {
        let all = self.gpu.multiprocessors;
        let spared = if self.library_kernels { 0 } else { spared.min(all / 2) };
        f64::from(spared) / f64::from(all - spared)
    }

    /// The seconds that they lose so. Those of a pipeline's receives are never lent.
    pub fn narrowed(&self, work: Spent, spared: u32) -> f64 {
        let held = self.narrowing(Lane::Pipeline.spared(self.mesh.pp > 1).min(spared));
        work.compute * held + work.narrow * (self.narrowing(spared) - held)
    }

    /// What each op adds to its routine's time. A collective that runs beside others adds what they do not hide, or
    /// else what they lose by leaving it room.
    pub fn in_routine(&self, ops: &[Op]) -> Vec<Spent> {
        let mut times: Vec<_> = ops.iter().map(|op| self.op(op)).collect();
        let windows: Vec<_> =
            if self.library_kernels { overlaps(ops).collect() } else { forks(ops).collect() };
        for window in windows {
            let beside: Spent = times[window.start + 1..window.end].iter().copied().sum();
            let alone = self.op_on(&ops[window.start], Lane::Side).communication;
            let narrowed = beside.narrow * self.narrowing(Lane::Side.spared(self.paired_lanes == 0));
            let (hidden, lent) = (alone.min(beside.compute), beside.lent_share());
            times[window.start].communication =
                (narrowed + OVERLAP_SLOWDOWN * hidden * lent).max(alone - (1.0 - OVERLAP_SLOWDOWN) * hidden);
        }
        times
    }
}

impl crate::Context<'_> {
    pub fn prices(&self) -> Prices<'_> {
        let (deterministic, library_kernels) = (self.layout.deterministic, self.megatron);
        Prices {
            gpu: &self.gpu,
            mesh: self.mesh(),
            batch: self.batch(),
            deterministic,
            library_kernels,
            paired_lanes: Lane::of_pairs(self.layout.overlap, || self.ferries()),
        }
    }
}
