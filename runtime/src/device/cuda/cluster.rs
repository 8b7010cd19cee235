//! A rank among others: a stream for each lane, and the events that order
//! those against the compute stream. The host issues all in the plan's order, which can end even if everything blocks,
//! and NCCL starts the kernels of all communicators in that order.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use shardwright_plan::op::Collective;
use shardwright_plan::{Body, Lane, Stage, Stream};

use super::channels::Channels;
use super::launch::{Frame, Launcher};
use super::stand_in::StandIn;
use crate::device::backend::{DeviceError, Transfer, Turn, stage_of};
use crate::device::routed::Exchange;
use crate::job::link::Link;

/// What carries the collectives.
pub enum Wire {
    Nccl(Channels),
    Emulated(StandIn),
}

pub struct Cluster {
    wire: Wire,
    rank: u32,
    compute: Arc<CudaStream>,
    communication: Arc<CudaStream>,
    /// For the collectives of the compute stream's routines that overlap.
    side: Arc<CudaStream>,
    ferry: Arc<CudaStream>,
    pipeline: Arc<CudaStream>,
    /// The end of each call of the program in hand. A wait holds on to the mark that was last made before it.
    calls: Vec<CudaEvent>,
    /// The end of the latest work on each slot. None where there is one stage.
    slots: Vec<CudaEvent>,
    /// The end of the last collective of each pass of a pair.
    paused: Vec<CudaEvent>,
    fence: CudaEvent,
}

impl Cluster {
    pub fn connect(body: &Body, launcher: &Launcher, wire: Wire) -> Result<Self, DeviceError> {
        let (rank, compute) = (launcher.rank, launcher.gpu.stream.clone());
        let (stage, context) = (stage_of(body, rank)?, compute.context().clone());
        let events =
            |count: usize| (0..count).map(|_| context.new_event(None)).collect::<Result<Vec<_>, _>>();
        let mut cluster = Cluster {
            // A higher priority lets their few blocks in between those of a long kernel.
            communication: context.new_stream_with_priority(-1)?,
            side: context.new_stream_with_priority(-1)?,
            ferry: context.new_stream_with_priority(-1)?,
            pipeline: context.new_stream_with_priority(-1)?,
            calls: Vec::new(),
            slots: events(if body.mesh.pp > 1 { stage.slots as usize } else { 0 })?,
            paused: events(2)?,
            fence: context.new_event(None)?,
            compute,
            wire,
            rank,
        };
        // The arena's zeros must be there before another stream writes to it.
        cluster.compute.synchronize()?;
        cluster.serve(body).map(|()| cluster)
    }

    /// Makes the events and the communicators that a body needs, and that it lacks so far.
    pub fn serve(&mut self, body: &Body) -> Result<(), DeviceError> {
        let stage = stage_of(body, self.rank)?;
        while stage.programs.iter().any(|listing| Self::event(0, listing.calls.len()) > self.calls.len()) {
            self.calls.push(self.compute.context().new_event(None)?);
        }
        match &mut self.wire {
            Wire::Nccl(channels) => channels.serve(body),
            Wire::Emulated(_) => Ok(()),
        }
    }

    fn channels(&self) -> Option<&Channels> {
        match &self.wire {
            Wire::Nccl(channels) => Some(channels),
            Wire::Emulated(_) => None,
        }
    }

    pub fn link(&self) -> Option<&Link> {
        self.channels().map(|channels| &channels.link)
    }

    pub fn stream(&self, stream: Stream) -> &CudaStream {
        match stream {
            Stream::Compute => &self.compute,
            Stream::Communication => &self.communication,
        }
    }

    /// What `later` is given from here on runs after all that `earlier` has been given.
    fn order(&self, earlier: &CudaStream, later: &CudaStream) -> Result<(), DeviceError> {
        self.fence.record(earlier)?;
        Ok(later.wait(&self.fence)?)
    }

    fn slot(&self, turn: Turn) -> Option<&CudaEvent> {
        self.slots.get(turn.slot as usize).filter(|_| turn.program.is_per_micro_batch())
    }

    /// A program starts after its slot's transfers, and on both streams after the program before it. Only one that has no
    /// slot waits for the sums that were left running.
    pub fn begin(&self, turn: Turn) -> Result<(), DeviceError> {
        if !turn.program.is_per_micro_batch() {
            self.order(&self.communication, &self.compute)?;
        }
        self.slot(turn).map(|slot| self.compute.wait(slot)).transpose()?;
        self.order(&self.compute, &self.communication)
    }

    pub fn end(&self, stage: &Stage, turn: Turn) -> Result<(), DeviceError> {
        let talks = stage.calls(turn.program, turn.chunk).iter().any(|call| call.stream != Stream::Compute);
        if talks && !stage.leaves_sums_running(turn.program, turn.chunk) {
            self.order(&self.communication, &self.compute)?;
        }
        Ok(self.slot(turn).map_or(Ok(()), |slot| slot.record(&self.compute))?)
    }

    /// What `mark` knows a call by, in one of two programs that run together.
    pub fn event(side: usize, call: usize) -> usize {
        2 * call + side
    }

    pub fn mark(&self, call: usize, stream: Stream) -> Result<(), DeviceError> {
        Ok(self.calls[call].record(self.stream(stream))?)
    }

    pub fn await_call(&self, call: usize, stream: Stream) -> Result<(), DeviceError> {
        Ok(self.stream(stream).wait(&self.calls[call])?)
    }

    /// And the sums that were left running.
    pub fn await_transfers(&self) -> Result<(), DeviceError> {
        self.order(&self.communication, &self.compute)?;
        self.order(&self.pipeline, &self.compute)
    }

    pub fn hold_transfers(&self) -> Result<(), DeviceError> {
        self.order(&self.compute, &self.pipeline)
    }

    pub fn collective(&self, launcher: &Launcher, op: Exchange, frame: Frame) -> Result<(), DeviceError> {
        match frame.call.stream {
            Stream::Compute => self.issue(launcher, op, frame, (Lane::Compute, &self.compute)),
            Stream::Communication => {
                self.issue(launcher, op, frame, (Lane::Communication, &self.communication))
            }
        }
    }

    /// Starts a collective after what the compute stream has been given, and lets that go on until `join`.
    pub fn fork(&self, launcher: &Launcher, op: &Collective, frame: Frame) -> Result<(), DeviceError> {
        self.order(&self.compute, &self.side)?;
        op.each_chunk()
            .try_for_each(|chunk| self.issue(launcher, (&chunk, None), frame, (Lane::Side, &self.side)))
    }

    /// As `fork`, for one pass of a pair, which goes on after `resume`.
    pub fn pause(
        &self,
        side: usize,
        launcher: &Launcher,
        op: Exchange,
        (frame, lane): (Frame, Lane),
    ) -> Result<(), DeviceError> {
        let on = if lane == Lane::Ferry { &self.ferry } else { &self.side };
        self.order(&self.compute, on)?;
        self.issue(launcher, op, frame, (lane, on))?;
        Ok(self.paused[side].record(on)?)
    }

    /// That of `pause`, unless it is for a ferry.
    pub fn side_stream(&self) -> &CudaStream {
        &self.side
    }

    pub fn resume(&self, side: usize) -> Result<(), DeviceError> {
        Ok(self.compute.wait(&self.paused[side])?)
    }

    pub fn join(&self) -> Result<(), DeviceError> {
        self.order(&self.side, &self.compute)
    }

    fn issue(
        &self,
        launcher: &Launcher,
        op: Exchange,
        frame: Frame,
        on: (Lane, &CudaStream),
    ) -> Result<(), DeviceError> {
        match &self.wire {
            Wire::Nccl(channels) => channels.issue(launcher, op, frame, on),
            Wire::Emulated(stand_in) => stand_in.issue(launcher, op, frame, on),
        }
    }

    pub fn transfer(&self, launcher: &Launcher, transfer: Transfer) -> Result<(), DeviceError> {
        let (channels, slot) =
            (self.channels().ok_or_else(DeviceError::alone)?, &self.slots[transfer.slot as usize]);
        self.pipeline.wait(slot)?;
        channels.transfer(launcher, transfer, &self.pipeline)?;
        Ok(slot.record(&self.pipeline)?)
    }
}

/// Between a trainer's calls nothing is in flight, so aborting loses nothing.
impl Drop for Cluster {
    fn drop(&mut self) {
        self.channels().into_iter().for_each(Channels::abort);
        let _ =
            [&self.communication, &self.side, &self.ferry, &self.pipeline].map(|stream| stream.synchronize());
    }
}
