//! The ops that run outside a graph: collectives, a head's chunks, the experts' rounds, and all that is watched or timed.

use std::sync::Arc;

use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::rounds::Routes;
use shardwright_plan::{Lane, Op, Stream};

use super::cluster::Cluster;
use super::launch::{Chunk, Frame};
use super::steps::{Calls, OpIndex, lowering};
use super::{CudaBackend, Peers};
use crate::device::backend::{DeviceError, Timing, Turn};
use crate::device::routed::{Exchange, Parts, Queued, Routed};
use crate::device::staged;
use crate::device::watch::Site;

impl CudaBackend {
    pub(super) fn watched(&mut self, calls: Calls, at: OpIndex, turn: Turn) -> Result<(), DeviceError> {
        let frame = calls.frame(at, turn.slot);
        self.watching(frame, at.1, |this| this.launch(frame, at.1, turn))
    }

    /// Under a watch, an op starts once the streams are idle and ends before the next, whichever stream it is on.
    pub(super) fn watching(
        &mut self,
        Frame { call, slot, .. }: Frame,
        index: usize,
        op: impl FnOnce(&mut Self) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let Some(mut watch) = self.watch.take() else { return op(self) };
        let settle = |this: &Self| {
            this.cluster().map_or(Ok(()), Cluster::join)?;
            let other = this.cluster().map(|cluster| cluster.stream(Stream::Communication));
            let mut streams = other.into_iter().chain([&*this.launcher.gpu.stream]);
            Ok::<_, DeviceError>(streams.try_for_each(|stream| stream.synchronize())?)
        };
        let (body, rank) = (self.body.clone(), self.launcher.rank);
        let outcome = watch.around(self, Site { body: &body, call, index, slot, rank }, |this| {
            settle(this)?;
            op(this)?;
            settle(this)
        });
        self.watch = Some(watch);
        outcome
    }

    /// Launches an op outside a graph. NCCL's collectives go to the call's stream, and all else to the compute stream.
    fn launch(&mut self, frame: Frame, op: usize, turn: Turn) -> Result<(), DeviceError> {
        self.launch_parts(
            &lowering(&self.body.clone(), frame.call, op).launches,
            (op, 0),
            frame,
            Chunk::default(),
        )?;
        self.repeat(frame, op, turn)
    }

    /// What follows an op's first launches: a head's chunks, or the experts' later rounds.
    pub(super) fn repeat(&mut self, frame: Frame, op: usize, turn: Turn) -> Result<(), DeviceError> {
        let (body, call) = (self.body.clone(), frame.call);
        let Lowering { launches, per_chunk, .. } = lowering(&body, call, op);
        let chunks: Vec<_> = match &body.routines[call.routine.0 as usize].ops[op] {
            Op::Head(head) => {
                Chunk::split(turn.targets[head.depth as usize], head.chunk_rows as u32).collect()
            }
            op => match op.routes().filter(|_| !per_chunk.is_empty()) {
                Some(routes) => {
                    (1..self.queued(routes, frame)?.rounds()).map(|start| Chunk { start, rows: 0 }).collect()
                }
                None => Vec::new(),
            },
        };
        chunks
            .into_iter()
            .try_for_each(|chunk| self.launch_parts(per_chunk, (op, launches.len()), frame, chunk))
    }

    /// `launches` are an op's parts from `first` on.
    pub(super) fn launch_parts(
        &mut self,
        launches: &[Launch],
        (op, first): (usize, usize),
        frame: Frame,
        chunk: Chunk,
    ) -> Result<(), DeviceError> {
        let (body, call) = (self.body.clone(), frame.call);
        for (part, launch) in (first..).zip(launches) {
            let start = self.profile.is_some().then(|| self.launcher.gpu.mark()).transpose()?;
            match launch {
                Launch::Collective(collective) => {
                    let parts = self.parts(collective, (op, part), frame, chunk.start)?;
                    self.collective((collective, parts.as_ref()), frame)?
                }
                Launch::Kernel { .. } | Launch::Gemm { .. } | Launch::Attention(_) | Launch::Zero(_) => {
                    self.launcher.launch(launch, frame, chunk)?
                }
            }
            self.fetch_counts(launch, (op, part), frame)?;
            if let (Some(profile), Some(start)) = (&mut self.profile, start) {
                let kernel = match launch {
                    Launch::Kernel { kernel, .. } => &body.cuda.kernels[kernel.0 as usize].entry,
                    Launch::Gemm { .. } => "cuBLASLt",
                    Launch::Attention(_) => "cuDNN",
                    Launch::Zero(_) => "memset",
                    Launch::Collective(collective) => collective.kind.name(),
                };
                let timing = Timing { routine: call.routine, op, part, kernel: kernel.into(), seconds: 0.0 };
                profile.push((timing, start, self.launcher.gpu.mark()?));
            }
        }
        Ok(())
    }

    fn queued(&mut self, routes: Routes, frame: Frame) -> Result<Arc<Queued>, DeviceError> {
        let rank = self.launcher.rank;
        let offset = frame.offset(&routes.counts, rank);
        if let Some(counts) = self.counts.iter().find_map(|own| own.take(offset).transpose()).transpose()? {
            self.routed.put(routes, offset, &counts);
        }
        Routed::get(self, |this| &mut this.routed, routes, |tensor| frame.offset(tensor, rank))
    }

    /// After an op's launch number `part`, in case that makes its counts.
    pub(super) fn fetch_counts(
        &self,
        launch: &Launch,
        (op, part): (usize, usize),
        frame: Frame,
    ) -> Result<(), DeviceError> {
        let op = &self.body.routines[frame.call.routine.0 as usize].ops[op];
        let is_aside = match (op, launch) {
            (Op::Experts(_), Launch::Collective(one)) if one.kind == CollectiveKind::AllGather => {
                frame.side.is_some()
            }
            (Op::Ferry(_), _) if part == 0 => false,
            _ => return Ok(()),
        };
        let routes = op.routes().filter(|routes| routes.is_fresh && !routes.dispatch.pads);
        let Some((Routes { counts, .. }, cluster)) = routes.zip(self.cluster()) else { return Ok(()) };
        let stream = if is_aside { cluster.side_stream() } else { cluster.stream(frame.call.stream) };
        let offset = frame.offset(&counts, self.launcher.rank);
        self.counts[frame.side.unwrap_or(0)].fetch(
            &self.launcher.arena,
            offset,
            counts.extent_bytes(),
            stream,
        )
    }

    /// Of a collective that is an op's launch number `part`, if it is routed.
    pub(super) fn parts(
        &mut self,
        one: &Collective,
        (op, part): (usize, usize),
        frame: Frame,
        round: u32,
    ) -> Result<Option<Parts>, DeviceError> {
        let (body, rank) = (self.body.clone(), self.launcher.rank);
        let Some(routes) = body.routines[frame.call.routine.0 as usize].ops[op].routes() else {
            return Ok(None);
        };
        let launches = &lowering(&body, frame.call, op).launches;
        if launches.iter().position(|launch| matches!(launch, Launch::Collective(_))) == Some(part) {
            self.routed.enter(routes, frame.call, |tensor| frame.offset(tensor, rank));
        }
        one.kind.is_routed().then(|| Ok(self.queued(routes, frame)?.parts(one, rank, round))).transpose()
    }

    fn collective(&mut self, op: Exchange, frame: Frame) -> Result<(), DeviceError> {
        let rank = self.launcher.rank;
        match &self.peers {
            Peers::None => Err(DeviceError::alone()),
            Peers::Streams(cluster) => cluster.collective(&self.launcher, op, frame),
            Peers::Mirrored(stand_in) => {
                stand_in.issue(&self.launcher, op, frame, (Lane::Compute, &self.launcher.gpu.stream))
            }
            Peers::Staged(link) => {
                staged::collective(&link.clone(), self, op, |tensor| frame.offset(tensor, rank))
            }
        }
    }
}
