//! The choice of back end.

use std::sync::Arc;

use shardwright_plan::Body;

use crate::device::backend::{Backend, DeviceError};
use crate::device::cpu::CpuBackend;
use crate::device::cuda::CudaBackend;
use crate::job::link::Link;

/// Where a plan runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    Cpu,
    /// The first GPU that `CUDA_VISIBLE_DEVICES` leaves.
    Cuda,
}

impl Device {
    /// With a link, what passes between ranks goes through the host.
    pub(crate) fn open(self, body: Arc<Body>, link: Option<Link>) -> Result<Box<dyn Backend>, DeviceError> {
        Ok(match (self, link) {
            (Device::Cpu, None) => Box::new(CpuBackend::new(body, 0)?),
            (Device::Cpu, Some(link)) => Box::new(CpuBackend::linked(body, link)?),
            (Device::Cuda, None) => Box::new(CudaBackend::new(body, 0)?),
            (Device::Cuda, Some(link)) => Box::new(CudaBackend::linked(body, link)?),
        })
    }
}
