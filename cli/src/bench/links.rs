//! Measures a job's links with all of them busy: within a node, between nodes, and to host memory.

use anyhow::{Context, Result, ensure};
use shardwright_driver::Standalone;
use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{Body, Category, DType, Mesh, Op, Program, Region, Span, cuda};
use shardwright_planner::gpu::{Figure, Gpu, Link};
use shardwright_runtime::{Device, Stopwatch};

use crate::rank;

/// For each link, a small and a large all-gather.
const PROGRAMS: [[Program; 2]; 2] =
    [[Program::Prepare, Program::Reduce], [Program::Update, Program::Forward]];
/// The elements that each rank gives to a small one.
const FEW: u64 = 64;

/// Replaces the profile's figures for the links that the job has.
pub fn measure(gpu: &mut Gpu, device: Device) -> Result<()> {
    let meeting = || rank::rendezvous()?.context("links are measured by ranks that a launcher started");
    let (ranks, on_machine) = meeting().map(|at| (at.world_size(), at.rank_on_machine()))?;
    let (bytes, runs) = if device == Device::Cuda { (256 << 20, 20) } else { (4 << 20, 2) };
    let nothing = Stopwatch::join(body(gpu, ranks, [], bytes)?.0, device, meeting()?)?;
    let local = nothing.highest(on_machine.into())? as u32 + 1;
    drop(nothing);
    ensure!(ranks.is_multiple_of(local), "the machines have unequal numbers of ranks; start as many on each");

    let groups = [Span::new(1, local), Span::new(local, ranks / local)];
    let (body, buffer) = body(gpu, ranks, groups, bytes)?;
    let host = body.stages[0].arena_bytes;
    let mut watch = Stopwatch::join(body, device, meeting()?)?;
    let start = gpu.collective_start();
    for ((group, programs), link) in groups.iter().zip(PROGRAMS).zip([&mut gpu.node_link, &mut gpu.network]) {
        if !group.is_one() {
            let [small, large] =
                programs.map(|program| watch.seconds(runs, |device| device.run(program, 0, 0)));
            *link = fitted(group.size, 4 * (most(group.size, bytes) - FEW), [small? - start, large? - start]);
        }
    }
    // The ranks of one machine may be only some of its GPUs.
    gpu.node_gpus = if local < ranks { local } else { gpu.node_gpus.max(local) };
    let seconds = watch.seconds(runs, |device| device.copy(host, buffer, bytes))?;
    gpu.host_gb_per_s = Some(Figure::Measured(bytes as f64 / seconds * 1e-9));
    Ok(())
}

/// The elements that each of so many ranks gives to a large all-gather.
fn most(ranks: u32, bytes: u64) -> u64 {
    (bytes / 4 / u64::from(ranks)).next_multiple_of(FEW).max(2 * FEW)
}

/// A ring, whose ranks each give `more` bytes more to the second of two all-gathers.
fn fitted(ranks: u32, more: u64, [small, large]: [f64; 2]) -> Link {
    let hops = f64::from(ranks - 1);
    let held = |value: f64| Figure::Measured(value.clamp(0.01, 1e6));
    Link {
        gb_per_s: held(hops * more as f64 / (large - small).max(large / 2.0) * 1e-9),
        latency_us: held(small / hops * 1e6),
    }
}

/// With as much host memory as a buffer of the arena has, and that buffer's offset.
fn body(gpu: &Gpu, ranks: u32, groups: impl IntoIterator<Item = Span>, bytes: u64) -> Result<(Body, u64)> {
    let (mut memory, mut lists) = (Standalone::default(), Vec::new());
    let buffer = memory.tensor(DType::F32, 1, bytes / 4 + 2 * FEW * u64::from(ranks));
    for (group, programs) in groups.into_iter().zip(PROGRAMS).filter(|(group, _)| !group.is_one()) {
        for (program, each) in programs.into_iter().zip([FEW, most(group.size, bytes)]) {
            let out = shardwright_plan::Tensor::dense(
                buffer.base,
                buffer.offset,
                DType::F32,
                1,
                each * u64::from(group.size),
            );
            let gather = Collective::new(CollectiveKind::AllGather, group.into(), None, out);
            lists.push((program, vec![Op::Collective(gather)]));
        }
    }
    let mut body =
        memory.body(lists, 1, 1, cuda::Table { capability: gpu.capability, ..Default::default() })?;
    body.mesh = Mesh { dp: ranks, ..Mesh::SINGLE };
    let stage = &mut body.stages[0];
    stage.regions.push(Region { category: Category::Weights, offset: stage.arena_bytes, bytes });
    Ok((body, buffer.offset))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_ring_gives_back_its_rate_and_its_latency() {
        let link = super::fitted(8, 1_000_000_000, [7.0 * 3e-6, 7.0 * 3e-6 + 7.0 / 200.0]);
        assert_eq!([link.gb_per_s, link.latency_us].map(|figure| figure.held(1.0).round()), [200.0, 3.0]);
    }
}
