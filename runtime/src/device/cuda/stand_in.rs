//! What an emulated rank has in NCCL's place: a kernel that holds as many multiprocessors, moves a `Mirror`'s bytes through
//! memory, and lasts as long as the link would need.

use std::ffi::c_void;

use cudarc::driver::{CudaEvent, CudaStream};
use shardwright_plan::cuda::{Kernel, Table};
use shardwright_plan::op::Collective;
use shardwright_plan::{Lane, Tensor};

use super::compile::compile_all;
use super::driver::{Function, Start};
use super::launch::{Frame, Launcher};
use crate::base::cache::Cache;
use crate::device::backend::DeviceError;
use crate::device::mirror::Mirror;
use crate::device::routed::{Exchange, bytes_of};

/// The seconds of a collective on a lane. Its tensors have the rows that are really sent.
pub type Price = Box<dyn Fn(&Collective, Lane) -> f64 + Send>;

pub struct Links {
    pub price: Price,
    /// Whether collectives start in the order of their calls, as NCCL's do unless it is told otherwise.
    pub keep_order: bool,
}

/// As many as NCCL takes where nothing bounds it.
const FREE_BLOCKS: u32 = 32;

/// Its shared memory keeps a GEMM's block off its multiprocessors, as NCCL's does.
pub fn table(capability: u32) -> Table {
    let source = include_str!("stand_in.cu").into();
    let kernel =
        Kernel { entry: "stand_in".into(), source, threads: 512, shared_bytes: 96 << 10, chained: false };
    Table { capability, kernels: vec![kernel], ..Table::default() }
}

pub struct StandIn {
    function: Function,
    links: Links,
    /// The last one's start, by which NCCL too keeps its order.
    started: CudaEvent,
}

impl StandIn {
    pub(super) fn load(launcher: &Launcher, links: Links) -> Result<Self, DeviceError> {
        let table = table(launcher.gpu.capability);
        let cubins = compile_all(&table, &Cache::open()?)?;
        Ok(StandIn {
            function: Function::load(&table.kernels[0], &cubins[0])?,
            links,
            started: launcher.gpu.stream.context().new_event(None)?,
        })
    }

    pub(super) fn issue(
        &self,
        launcher: &Launcher,
        (op, parts): Exchange,
        frame: Frame,
        (lane, on): (Lane, &CudaStream),
    ) -> Result<(), DeviceError> {
        let (rank, arena) = (launcher.rank, &launcher.arena);
        let Mirror { from, to, strides, read: (reads, read), source: (source, valid), pieces, filled, keeps } =
            Mirror::of((op, parts), (rank, frame.call.stream), |tensor| frame.offset(tensor, rank));
        let busier = parts.map(|parts| {
            bytes_of(parts, true, None).max(bytes_of(parts, false, None))
                / (op.out.cols * op.out.dtype.bytes())
        });
        let cut = |whole: Tensor| Tensor { rows: busier.unwrap_or(whole.rows), ..whole };
        let seconds =
            (self.links.price)(&Collective { x: op.x.map(cut), out: cut(op.out), ..op.clone() }, lane);
        let (reads, pieces) = (u64::from(reads), u64::from(pieces));
        let (from, source, to) = (
            arena.range(from, reads * strides[0])?,
            arena.range(source, valid)?,
            arena.range(to, pieces * strides[1])?,
        );
        let (source, step) = if keeps { (to, strides[1]) } else { (source, 0) };
        let mut values = [
            from,
            source,
            step,
            to,
            strides[0],
            strides[1],
            reads,
            read,
            valid,
            pieces,
            filled,
            (seconds * 1e9) as u64,
        ];
        let mut args = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let start = match self.links.keep_order {
            true => on.wait(&self.started).map(|()| Start::Noted(&self.started))?,
            false => Start::Plain,
        };
        // A bare copy should soon be over, since the GPU rests under it and is then faster for a while.
        let blocks = if seconds > 0.0 {
            lane.blocks().unwrap_or(FREE_BLOCKS)
        } else {
            launcher.gpu.multiprocessors / 2 * 2
        };
        // SAFETY: all its parameters have 64 bits, and the kernel stays within the pieces, which lie in the arena.
        unsafe { self.function.launch(on, blocks, start, &mut args) }
    }
}
