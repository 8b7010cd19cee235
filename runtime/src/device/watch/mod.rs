//! What looks at a rank's memory around each op. Under a watch, ops run one by one.

pub(crate) mod faults;
pub(crate) mod routers;

use shardwright_plan::{Body, Call, Tensor};

use self::faults::FaultSearch;
use self::routers::RouterWatch;
use crate::device::backend::{Backend, DeviceError};

#[derive(Debug)]
pub enum Watch {
    Faults(FaultSearch),
    Routers(RouterWatch),
}

/// An op of a call, as a rank runs it on a slot.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub(crate) body: &'a Body,
    pub(crate) call: &'a Call,
    pub(crate) index: usize,
    pub(crate) slot: u32,
    pub(crate) rank: u32,
}

impl Site<'_> {
    fn offset(&self, tensor: &Tensor) -> u64 {
        self.call.bindings[usize::from(tensor.base.0)].at(self.slot, self.rank) + tensor.offset
    }

    fn read(&self, device: &mut impl Backend, tensor: &Tensor) -> Result<Vec<u8>, DeviceError> {
        device.read(self.offset(tensor), tensor.extent_bytes())
    }
}

impl Watch {
    /// `run` runs the op, in such a way that a later read waits for it.
    pub(crate) fn around<B: Backend>(
        &mut self,
        device: &mut B,
        site: Site,
        run: impl FnOnce(&mut B) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        match self {
            Watch::Faults(search) => search.around(device, site, run),
            Watch::Routers(watch) => run(device).and_then(|()| watch.after(device, site)),
        }
    }
}
