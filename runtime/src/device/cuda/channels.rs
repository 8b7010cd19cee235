//! A rank's way to the others of its job: a communicator for each group on each lane.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use shardwright_plan::{Body, Channel, Group, Lane, Mesh, Work};

use super::communicators::Communicators;
use super::launch::{Frame, Launcher};
use super::libraries;
use crate::device::backend::{DeviceError, Transfer, stage_of};
use crate::device::routed::Exchange;
use crate::device::staged;
use crate::job::link::Link;

pub struct Channels {
    pub link: Link,
    mesh: Mesh,
    /// In the order of their communicators.
    served: Vec<Channel>,
    communicators: Arc<Communicators>,
}

impl Channels {
    pub fn new(mesh: Mesh, link: Link) -> Result<Self, DeviceError> {
        let communicators = Communicators::of_job(libraries::nccl_api()?, &link)?;
        Ok(Channels { link, mesh, served: Vec::new(), communicators })
    }

    /// Makes the communicators that a body needs, and that it lacks so far.
    pub fn serve(&mut self, body: &Body) -> Result<(), DeviceError> {
        let (api, link, rank) = (libraries::nccl_api()?, &self.link, self.link.rank());
        let mut lacking = body.channels(stage_of(body, rank)?);
        lacking.retain(|channel| !self.served.contains(channel));
        for (group, lane) in lacking {
            let (members, what) = (group.members(rank), format!("connect {group} {lane:?}"));
            if members[0] == rank {
                let id = Arc::new(api.unique_id()?);
                members.iter().for_each(|&to| link.send(to, &what, id.clone()));
            }
            let id = link.receive(members[0], &what)?;
            let _waiting = link.waiting_for_gpu();
            let added = self.communicators.add(&id, group.size(), group.index(rank), lane.blocks());
            link.check().and(added)?;
            self.served.push((group, lane));
        }
        Ok(())
    }

    fn number(&self, group: &Group, lane: Lane) -> Result<usize, DeviceError> {
        self.served
            .iter()
            .position(|own| (&own.0, own.1) == (group, lane))
            .ok_or_else(|| DeviceError::Failed(format!("no communicator serves {group} on {lane:?}")))
    }

    pub fn issue(
        &self,
        launcher: &Launcher,
        (op, parts): Exchange,
        frame: Frame,
        (lane, on): (Lane, &CudaStream),
    ) -> Result<(), DeviceError> {
        let rank = launcher.rank;
        let number = self.number(&op.group, lane)?;
        let [(from, sent), (to, received)] = staged::sides(op, rank, |tensor| frame.offset(tensor, rank));
        let buffers =
            [(launcher.arena.range(from, sent)?, sent), (launcher.arena.range(to, received)?, received)];
        let messages = staged::messages((op, parts), rank);
        // SAFETY: both lie in the arena, and the verifier checked their sizes and how they overlap.
        unsafe { self.communicators.collective(number, (op.kind, &messages), op.out.dtype, buffers, on) }
    }

    pub fn transfer(
        &self,
        launcher: &Launcher,
        transfer: Transfer,
        on: &CudaStream,
    ) -> Result<(), DeviceError> {
        let Transfer { work, peer, offset, bytes, .. } = transfer;
        let number = self.number(&self.mesh.pipeline().into(), Lane::Pipeline)?;
        let (buffer, sends) = ((launcher.arena.range(offset, bytes)?, bytes), matches!(work, Work::Send(_)));
        // SAFETY: the buffer lies in the arena.
        unsafe { self.communicators.transfer(number, sends, peer / self.mesh.stage_ranks(), buffer, on) }
    }

    pub fn abort(&self) {
        self.communicators.abort();
    }
}
