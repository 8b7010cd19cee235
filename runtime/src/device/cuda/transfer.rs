//! Copies between the host and the arena through one pinned buffer. The host waits only when that is full.

use std::ops::Range;
use std::ptr::null_mut;

use cudarc::driver::sys;
use rayon::prelude::*;

use super::arena::Arena;
use super::driver::{Gpu, copy};
use crate::base::host_memory::Room;
use crate::device::backend::DeviceError;

const CAPACITY: usize = 32 << 20;
/// What one thread copies. By itself it would be slower than the bus.
const SHARE: usize = 1 << 20;

/// Host memory that the device reads and writes by itself.
pub struct Pinned {
    pub start: *mut u8,
    pub bytes: usize,
}

impl Pinned {
    pub fn new(bytes: usize) -> Result<Self, DeviceError> {
        // Pinned pages cannot give way, so the kernel would kill the process for them.
        if let Some(Room { bytes: available, limit }) = Room::now().filter(|room| room.bytes < bytes as u64) {
            return Err(DeviceError::OutOfMemory {
                device: "host".into(),
                needed: bytes as u64,
                available,
                limit,
            });
        }
        let mut start = null_mut();
        // SAFETY: the call only writes `start`.
        unsafe { sys::cuMemHostAlloc(&mut start, bytes.max(1), 0) }.result().map_err(|error| {
            DeviceError::Unavailable(format!(
                "the host cannot pin {bytes} bytes. {}",
                DeviceError::from(error)
            ))
        })?;
        Ok(Pinned { start: start.cast(), bytes })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours, and the back end waits for its stream before it drops its parts.
        unsafe { sys::cuMemFreeHost(self.start.cast()) };
    }
}

pub struct Transfers {
    pinned: Pinned,
    used: usize,
    /// Parts of the pinned buffer that the device is filling, and the result that each belongs to.
    arriving: Vec<(Range<usize>, usize)>,
    fetched: Vec<Vec<u8>>,
}

impl Transfers {
    pub fn new() -> Result<Self, DeviceError> {
        Ok(Transfers { pinned: Pinned::new(CAPACITY)?, used: 0, arriving: Vec::new(), fetched: Vec::new() })
    }

    /// A part of the pinned buffer that no copy in flight uses.
    fn reserve(&mut self, gpu: &Gpu, bytes: usize) -> Result<Range<usize>, DeviceError> {
        if self.used + bytes > CAPACITY {
            self.drain(gpu)?;
        }
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(256);
        Ok(start..start + bytes)
    }

    fn drain(&mut self, gpu: &Gpu) -> Result<(), DeviceError> {
        gpu.stream.synchronize()?;
        for (part, result) in self.arriving.drain(..) {
            // SAFETY: the part lies in the buffer, and the copy into it has ended.
            self.fetched[result]
                .extend(unsafe { std::slice::from_raw_parts(self.pinned.start.add(part.start), part.len()) });
        }
        self.used = 0;
        Ok(())
    }

    pub fn write(&mut self, gpu: &Gpu, arena: &Arena, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        let address = arena.range(offset, bytes.len() as u64)?;
        for (piece, to) in bytes.chunks(CAPACITY / 4).zip((address..).step_by(CAPACITY / 4)) {
            let part = self.reserve(gpu, piece.len())?;
            // SAFETY: the part is ours until the next drain, and the destination lies in the arena.
            unsafe {
                let from = self.pinned.start.add(part.start);
                let staged = std::slice::from_raw_parts_mut(from, piece.len()).par_chunks_mut(SHARE);
                staged.zip(piece.par_chunks(SHARE)).for_each(|(to, from)| to.copy_from_slice(from));
                copy(&gpu.stream, from as u64, to, piece.len() as u64)?;
            }
        }
        Ok(())
    }

    pub fn fetch(&mut self, gpu: &Gpu, arena: &Arena, offset: u64, bytes: u64) -> Result<(), DeviceError> {
        let address = arena.range(offset, bytes)?;
        self.fetched.push(Vec::with_capacity(bytes as usize));
        for from in (address..address + bytes).step_by(CAPACITY) {
            let part = self.reserve(gpu, CAPACITY.min((address + bytes - from) as usize))?;
            // SAFETY: the part is ours until the next drain, and the source lies in the arena.
            unsafe { copy(&gpu.stream, from, self.pinned.start.add(part.start) as u64, part.len() as u64) }?;
            self.arriving.push((part, self.fetched.len() - 1));
        }
        Ok(())
    }

    /// Waits for one range, and keeps what was fetched before it.
    pub fn read(
        &mut self,
        gpu: &Gpu,
        arena: &Arena,
        offset: u64,
        bytes: u64,
    ) -> Result<Vec<u8>, DeviceError> {
        self.fetch(gpu, arena, offset, bytes)?;
        self.drain(gpu)?;
        Ok(self.fetched.pop().unwrap_or_default())
    }

    pub fn finish(&mut self, gpu: &Gpu) -> Result<Vec<Vec<u8>>, DeviceError> {
        self.drain(gpu)?;
        Ok(std::mem::take(&mut self.fetched))
    }
}
