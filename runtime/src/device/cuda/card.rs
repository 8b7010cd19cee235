//! What GPU this process has, before any plan is made for it.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};

use super::driver::Gpu;
use super::{libraries, turn};
use crate::device::backend::DeviceError;

/// How many GPUs the driver offers; none without a driver. A driver that is there and fails is an error.
pub fn count() -> Result<u32, DeviceError> {
    if !libraries::has_driver() {
        return Ok(0);
    }
    match CudaContext::device_count() {
        Ok(count) => Ok(count as u32),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

/// It holds the GPU's context, so that a back end opened during its life does not make one again.
pub struct Card {
    gpu: Gpu,
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl Card {
    pub fn open(local_rank: u32) -> Result<Self, DeviceError> {
        let _turn = turn();
        let gpu = Gpu::open(local_rank)?;
        let (free_bytes, total_bytes) = gpu.memory()?;
        Ok(Self { gpu, free_bytes, total_bytes })
    }

    pub fn name(&self) -> &str {
        &self.gpu.name
    }

    pub fn capability(&self) -> u32 {
        self.gpu.capability
    }

    pub fn multiprocessors(&self) -> u32 {
        self.gpu.multiprocessors
    }
}
