//! Times the programs of a body that is no model's, on all ranks of a job at once.

use std::sync::Arc;
use std::time::Instant;

use shardwright_plan::Body;

use crate::device::backend::{Backend, DeviceError};
use crate::execute::ranks::Ranks;
use crate::{Device, Rendezvous, Result};

pub struct Stopwatch(Ranks);

impl Stopwatch {
    pub fn join(body: Body, device: Device, rendezvous: Rendezvous) -> Result<Self> {
        let place = (device, rendezvous.local_rank);
        Ranks::join(&Arc::new(body), place, Some(rendezvous), vec![("purpose".into(), "timing".into())])
            .map(Self)
    }

    /// The highest of the values that the ranks give. It returns once all have given one.
    pub fn highest(&self, value: u64) -> Result<u64> {
        let highest = self.0.combine("highest", vec![value.to_be_bytes().into()], |parts| {
            parts.iter().max().map_or(Vec::new(), |part| part.to_vec())
        })?;
        Ok(highest.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// The slowest rank's mean, after as many runs to warm up.
    pub fn seconds(
        &mut self,
        runs: u32,
        work: impl Fn(&mut dyn Backend) -> Result<(), DeviceError> + Sync,
    ) -> Result<f64> {
        let mut nanoseconds = 0;
        for _ in 0..2 {
            let start = Instant::now();
            self.0.run(|executor| {
                executor.device(|device| (0..runs).try_for_each(|_| work(device)))?;
                executor.finish()
            })?;
            nanoseconds = self.highest(start.elapsed().as_nanos() as u64)?;
        }
        Ok(nanoseconds as f64 * 1e-9 / f64::from(runs))
    }
}
