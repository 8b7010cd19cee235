//! Host memory for a copy of a rank's state. It stays from one save to the next, since getting and pinning its pages
//! takes several times as long as filling them.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

use crate::device::backend::Pin;
use crate::execute::executor::Executor;
use crate::{Error, Result};

/// Shared between a rank and the thread that writes its files.
#[derive(Clone)]
pub(crate) struct Snapshot(Arc<Held>);

/// Fields drop in order, so the memory outlives its pin.
struct Held {
    _pin: Option<Pin>,
    bytes: Mutex<MmapMut>,
}

impl Snapshot {
    /// The rank's own, which is made anew only if the size changes.
    pub(crate) fn of(executor: &mut Executor, size: usize) -> Result<Self> {
        executor.snapshot.take_if(|snapshot| snapshot.bytes().len() != size.max(1));
        if let Some(snapshot) = &executor.snapshot {
            return Ok(snapshot.clone());
        }
        let short = |cause: &dyn std::fmt::Display| {
            Error::Request(format!(
                "the host cannot hold a copy of the state, of {size} bytes ({cause}); save in the foreground"
            ))
        };
        let mut bytes = MmapMut::map_anon(size.max(1)).map_err(|cause| short(&cause))?;
        // Only a hint, with which pinning is quicker.
        #[cfg(target_os = "linux")]
        let _ = bytes.advise(memmap2::Advice::HugePage);
        // SAFETY: `Held` drops the pin first. A refusal leaves the device as it was.
        let pin = executor.device(|device| Ok(unsafe { device.pin(&mut bytes) }))?;
        let held = Held { _pin: pin.map_err(|cause| short(&cause))?, bytes: Mutex::new(bytes) };
        Ok(executor.snapshot.insert(Snapshot(Arc::new(held))).clone())
    }

    /// Fills it with these ranges of the arena, end to end.
    pub(crate) fn take(&self, executor: &mut Executor, ranges: &[Range<u64>]) -> Result<()> {
        executor.device(|device| device.read_into(ranges, &mut self.bytes()))
    }

    pub(crate) fn bytes(&self) -> MutexGuard<'_, MmapMut> {
        self.0.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
