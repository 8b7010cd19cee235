//! Brings the experts' counts to the host as soon as they are known. The host then waits for them alone, while the GPU
//! goes on with what it has been given: the sorting of the rows, and the other pass of a pair.

use std::cell::Cell;

use cudarc::driver::{CudaEvent, CudaStream};
use shardwright_plan::{Body, Op};

use super::arena::Arena;
use super::driver::{Gpu, copy};
use super::transfer::Pinned;
use crate::device::backend::DeviceError;

/// Room for those of one op at a time.
pub struct Counts {
    room: Pinned,
    arrived: CudaEvent,
    /// The offset and the size of those on their way.
    expected: Cell<Option<(u64, u64)>>,
}

impl Counts {
    pub fn new(body: &Body, gpu: &Gpu) -> Result<Self, DeviceError> {
        let ops = body.routines.iter().flat_map(|routine| &routine.ops);
        let sizes = ops.filter_map(Op::routes).map(|routes| routes.counts.extent_bytes());
        let room = Pinned::new(sizes.max().unwrap_or(0) as usize)?;
        Ok(Counts { room, arrived: gpu.stream.context().new_event(None)?, expected: Cell::new(None) })
    }

    pub fn fetch(
        &self,
        arena: &Arena,
        offset: u64,
        bytes: u64,
        after: &CudaStream,
    ) -> Result<(), DeviceError> {
        assert!(bytes <= self.room.bytes as u64, "the room is that of the largest counts");
        // SAFETY: the source lies in the arena, and the room is large enough.
        unsafe { copy(after, arena.range(offset, bytes)?, self.room.start as u64, bytes) }?;
        self.expected.set(Some((offset, bytes)));
        Ok(self.arrived.record(after)?)
    }

    /// None unless those at this offset were fetched.
    pub fn take(&self, offset: u64) -> Result<Option<Vec<u8>>, DeviceError> {
        let Some((_, bytes)) = self.expected.get().filter(|own| own.0 == offset) else { return Ok(None) };
        self.arrived.synchronize()?;
        self.expected.set(None);
        // SAFETY: the copy of so many bytes has ended.
        Ok(Some(unsafe { std::slice::from_raw_parts(self.room.start, bytes as usize) }.to_vec()))
    }
}
