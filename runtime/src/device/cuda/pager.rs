//! The two streams that copy between host memory and the staging buffers, and the events that order them against the calls.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use shardwright_plan::Move;

use super::arena::Arena;
use super::driver::{Gpu, copy};
use crate::device::backend::DeviceError;

pub struct Pager {
    compute: Arc<CudaStream>,
    queues: [Arc<CudaStream>; 2],
    /// The ends of the calls and of the moves of the program in hand.
    calls: Vec<CudaEvent>,
    moves: Vec<CudaEvent>,
    fence: CudaEvent,
}

impl Pager {
    pub fn new(gpu: &Gpu) -> Result<Self, DeviceError> {
        let context = gpu.stream.context();
        Ok(Pager {
            compute: gpu.stream.clone(),
            queues: [context.new_stream()?, context.new_stream()?],
            calls: Vec::new(),
            moves: Vec::new(),
            fence: context.new_event(None)?,
        })
    }

    /// For a program of so many calls and moves, which starts after all that the compute stream has been given.
    pub fn begin(&mut self, calls: usize, moves: usize) -> Result<(), DeviceError> {
        for (events, count) in [(&mut self.calls, calls), (&mut self.moves, moves)] {
            while events.len() < count {
                events.push(self.compute.context().new_event(None)?);
            }
        }
        self.fence.record(&self.compute)?;
        Ok(self.queues.iter().try_for_each(|queue| queue.wait(&self.fence))?)
    }

    pub fn end(&self) -> Result<(), DeviceError> {
        for queue in &self.queues {
            self.fence.record(queue)?;
            self.compute.wait(&self.fence)?;
        }
        Ok(())
    }

    pub fn issue(&self, arena: &Arena, (index, one): (usize, &Move), slot: u32) -> Result<(), DeviceError> {
        let queue = &self.queues[one.way.queue()];
        let calls = one.calls.iter().map(|&call| &self.calls[call]);
        calls.chain(one.moves.iter().map(|&at| &self.moves[at])).try_for_each(|event| queue.wait(event))?;
        if let Some((from, to)) = one.ends(slot) {
            // SAFETY: both ranges lie in the arena, which outlives the queues' work.
            unsafe { copy(queue, arena.range(from, one.bytes)?, arena.range(to, one.bytes)?, one.bytes) }?;
        }
        Ok(self.moves[index].record(queue)?)
    }

    pub fn mark(&self, call: usize, stream: &CudaStream) -> Result<(), DeviceError> {
        Ok(self.calls[call].record(stream)?)
    }

    pub fn await_move(&self, index: usize, stream: &CudaStream) -> Result<(), DeviceError> {
        Ok(stream.wait(&self.moves[index])?)
    }
}
