//! Where a rank's messages wait for it, and where it learns that the job has ended.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::base::error::DeviceError;

pub(crate) type Bytes = Arc<Vec<u8>>;

/// Hears why the job failed.
pub(crate) type Hook = Box<dyn FnOnce(&str) + Send>;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Wait {
    /// A rank, or None for the GPU.
    pub(super) on: Option<u32>,
    pub(super) lasted: Duration,
}

/// While it lives, its rank counts as waiting for its GPU.
pub(crate) struct GpuWait(Arc<Inbox>);

impl GpuWait {
    pub(super) fn begin(inbox: Arc<Inbox>) -> Self {
        inbox.mail().waiting = Some((None, Instant::now()));
        Self(inbox)
    }
}

impl Drop for GpuWait {
    fn drop(&mut self) {
        self.0.mail().waiting = None;
    }
}

pub(super) struct Message {
    pub(super) what: String,
    pub(super) bytes: Bytes,
}

#[derive(Default)]
pub(super) struct Inbox {
    mail: Mutex<Mail>,
    changed: Condvar,
}

#[derive(Default)]
struct Mail {
    queues: HashMap<u32, VecDeque<Message>>,
    left: HashSet<u32>,
    failure: Option<String>,
    hooks: Vec<Hook>,
    /// The rank that the owner waits for, or None for its GPU, and since when.
    waiting: Option<(Option<u32>, Instant)>,
}

impl Inbox {
    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn news_of(&self, rank: u32, change: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail();
        change(&mut mail);
        if mail.waiting.is_some_and(|(awaited, _)| awaited == Some(rank)) {
            self.changed.notify_all();
        }
    }

    pub(super) fn deliver(&self, from: u32, message: Message) {
        self.news_of(from, |mail| mail.queues.entry(from).or_default().push_back(message));
    }

    pub(super) fn mark_left(&self, rank: u32) {
        self.news_of(rank, |mail| _ = mail.left.insert(rank));
    }

    pub(super) fn forget_left(&self) {
        self.mail().left.clear();
    }

    /// The first cause stands, and only for it does `announce` run, before the owner can see the failure.
    pub(super) fn close(&self, cause: &str, announce: impl FnOnce()) {
        let mut mail = self.mail();
        if mail.failure.is_none() {
            announce();
            mail.failure = Some(cause.into());
            let hooks = std::mem::take(&mut mail.hooks);
            drop(mail);
            self.changed.notify_all();
            hooks.into_iter().for_each(|hook| hook(cause));
        }
    }

    pub(super) fn on_failure(&self, hook: Hook) {
        let mut mail = self.mail();
        let Some(cause) = mail.failure.clone() else { return mail.hooks.push(hook) };
        drop(mail);
        hook(&cause);
    }

    pub(super) fn wait(&self) -> Option<Wait> {
        self.mail().waiting.map(|(on, since)| Wait { on, lasted: since.elapsed() })
    }

    pub(super) fn check(&self) -> Result<(), DeviceError> {
        self.mail().failure.clone().map_or(Ok(()), |cause| Err(DeviceError::Job(cause)))
    }

    /// Waits for the next message of a rank. None if it has left. What arrived before a failure is still handed out.
    pub(super) fn take(&self, from: u32) -> Result<Option<Message>, DeviceError> {
        let mut mail = self.mail();
        let outer = mail.waiting.replace((Some(from), Instant::now()));
        let taken = loop {
            if let Some(message) = mail.queues.get_mut(&from).and_then(VecDeque::pop_front) {
                break Ok(Some(message));
            } else if let Some(cause) = &mail.failure {
                break Err(DeviceError::Job(cause.clone()));
            } else if mail.left.contains(&from) {
                break Ok(None);
            }
            mail = self.changed.wait(mail).unwrap_or_else(PoisonError::into_inner);
        };
        mail.waiting = outer;
        taken
    }
}
