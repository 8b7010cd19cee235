//! Copies from the arena straight into a caller's host memory, which is quickest once that is pinned.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::{CudaContext, sys};

use super::launch::Launcher;
use crate::device::backend::{DeviceError, parts_of};

pub struct Registration {
    context: Arc<CudaContext>,
    address: usize,
}

impl Registration {
    /// # Safety
    /// `memory` must outlive the result.
    pub unsafe fn new(context: &Arc<CudaContext>, memory: &mut [u8]) -> Result<Self, DeviceError> {
        let _turn = super::turn();
        context.bind_to_thread()?;
        // SAFETY: the range is the caller's until the drop.
        unsafe { sys::cuMemHostRegister_v2(memory.as_mut_ptr().cast(), memory.len(), 0) }.result()?;
        Ok(Registration { context: context.clone(), address: memory.as_mut_ptr() as usize })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (_turn, _) = (super::turn(), self.context.bind_to_thread());
        // SAFETY: the range is registered, and `read_into` leaves no copy in flight.
        unsafe { sys::cuMemHostUnregister(self.address as *mut _) };
    }
}

pub fn read_into(launcher: &Launcher, ranges: &[Range<u64>], out: &mut [u8]) -> Result<(), DeviceError> {
    let Launcher { gpu, arena, .. } = launcher;
    let queued = parts_of(ranges, out).try_for_each(|(offset, part)| {
        let from = arena.range(offset, part.len() as u64)?;
        // SAFETY: the source lies in the arena, and `out` is borrowed until the stream is idle.
        unsafe { super::driver::copy(&gpu.stream, from, part.as_mut_ptr() as u64, part.len() as u64) }
    });
    gpu.stream.synchronize()?;
    queued
}
