//! Messages between the hosts of a job's ranks, which are threads of this process or processes joined by TCP.
//! Sending never blocks, and two ranks' messages keep their order. Once any rank fails, every wait ends with its cause.

mod door;
mod frame;
mod greet;
mod inbox;
mod key;
mod meet;
mod seal;
mod sockets;
mod torchrun;
mod watch;

use std::sync::Arc;

pub(crate) use self::inbox::{Bytes, Hook};
use self::inbox::{GpuWait, Inbox, Message};
use self::key::Key;
pub(crate) use self::meet::Setting;
use self::sockets::Sockets;
pub(crate) use self::torchrun::Store;
use crate::Rendezvous;
use crate::base::error::DeviceError;

/// One rank's end. Clones share it.
#[derive(Clone)]
pub struct Link {
    rank: u32,
    ranks: u32,
    inbox: Arc<Inbox>,
    route: Route,
}

#[derive(Clone)]
enum Route {
    Threads(Arc<[Arc<Inbox>]>),
    Sockets(Arc<Sockets>),
}

impl Link {
    /// The ends of ranks that are all in this process.
    pub fn threads(ranks: u32) -> Vec<Link> {
        let inboxes: Arc<[Arc<Inbox>]> = (0..ranks).map(|_| Arc::default()).collect();
        let end = |rank: u32| Link {
            rank,
            ranks,
            inbox: inboxes[rank as usize].clone(),
            route: Route::Threads(inboxes.clone()),
        };
        (0..ranks).map(end).collect()
    }

    /// Returns once all the job's processes have arrived with the same `setting`. The last clone to drop leaves the job.
    pub(crate) fn join(mut at: Rendezvous, setting: Setting) -> Result<Link, DeviceError> {
        let met = Key::find().and_then(|key| meet::meet(&at, key, setting));
        let (lines, timeout) = met.map_err(DeviceError::Job)?;
        let (rank, inbox) = (at.rank, Arc::<Inbox>::default());
        at.on_failure.take().into_iter().for_each(|hook| inbox.on_failure(hook));
        let sockets = Sockets::start(rank, lines, timeout, inbox.clone()).map_err(|cause| {
            DeviceError::Job(format!("rank {rank} cannot serve its connections: {cause}"))
        })?;
        Ok(Link { rank, ranks: at.world_size, inbox, route: Route::Sockets(sockets.into()) })
    }

    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// `what` names the exchange, so that ranks which have parted ways find out.
    pub(crate) fn send(&self, to: u32, what: &str, bytes: Bytes) {
        let message = Message { what: what.into(), bytes };
        match &self.route {
            Route::Threads(inboxes) => inboxes[to as usize].deliver(self.rank, message),
            Route::Sockets(sockets) => sockets.send(to, message),
        }
    }

    pub(crate) fn receive(&self, from: u32, what: &str) -> Result<Bytes, DeviceError> {
        let cause = match self.inbox.take(from)? {
            Some(message) if message.what == what => return Ok(message.bytes),
            Some(Message { what: theirs, .. }) => format!(
                "rank {from} is at `{theirs}` while rank {} is at `{what}`; all ranks must make the same calls",
                self.rank
            ),
            None => format!("rank {from} left the job while rank {} waited for it at `{what}`", self.rank),
        };
        Err(self.end(cause))
    }

    /// Ends the job on all ranks, because of this one.
    pub fn fail(&self, cause: impl std::fmt::Display) {
        self.end(format!("rank {} failed: {cause}", self.rank));
    }

    /// Returns the job's first failure, which may be another.
    fn end(&self, cause: String) -> DeviceError {
        if self.check().is_ok() {
            match &self.route {
                Route::Threads(inboxes) => inboxes.iter().for_each(|inbox| inbox.close(&cause, || ())),
                Route::Sockets(sockets) => sockets.end(&cause),
            }
        }
        self.check().err().unwrap_or(DeviceError::Job(cause))
    }

    pub(crate) fn on_failure(&self, hook: Hook) {
        self.inbox.on_failure(hook);
    }

    /// Hold it around whatever may block on the GPU, so that this rank is not taken for the one that hangs.
    pub(crate) fn waiting_for_gpu(&self) -> GpuWait {
        GpuWait::begin(self.inbox.clone())
    }

    pub(crate) fn waits_for_gpu(&self) -> bool {
        self.inbox.wait().is_some_and(|wait| wait.on.is_none())
    }

    /// Whether the job still stands.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.inbox.check()
    }

    /// Tells the others that this rank sends no more, so that none waits for it.
    pub fn leave(&self) {
        match &self.route {
            Route::Threads(inboxes) => inboxes.iter().for_each(|inbox| inbox.mark_left(self.rank)),
            Route::Sockets(sockets) => sockets.leave(),
        }
    }

    /// Undoes every rank's `leave`, before a process starts their threads again.
    pub(crate) fn expect_all(&self) {
        self.inbox.forget_left();
    }

    /// Every rank gets what rank 0 makes of all their parts, which it sees in order of rank.
    pub(crate) fn combine(
        &self,
        what: &str,
        part: Vec<u8>,
        whole: impl FnOnce(&[Bytes]) -> Vec<u8>,
    ) -> Result<Bytes, DeviceError> {
        if self.rank != 0 {
            self.send(0, what, part.into());
            return self.receive(0, what);
        }
        let others = (1..self.ranks).map(|from| self.receive(from, what));
        let parts = [Ok(part.into())].into_iter().chain(others).collect::<Result<Vec<_>, _>>()?;
        let whole = Bytes::new(whole(&parts));
        (1..self.ranks).for_each(|to| self.send(to, what, whole.clone()));
        Ok(whole)
    }
}
