//! Work on files that goes on while training does.

use std::thread::{self, JoinHandle};

use crate::execute::ranks::Ranks;
use crate::{Error, Result};

/// Every process of a job has one or none. Dropping it waits, so that its files can then be removed.
pub(crate) struct BackgroundTask<T> {
    what: &'static str,
    thread: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> BackgroundTask<T> {
    pub(crate) fn start(
        ranks: &Ranks,
        what: &'static str,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let thread = thread::Builder::new().name("save".into()).spawn(work);
        let thread =
            thread.map_err(|cause| Error::Request(format!("cannot start a thread to {what}: {cause}")));
        ranks.agree(
            &format!("start to {what}"),
            || 0,
            thread.map(|thread| BackgroundTask { what, thread: Some(thread) }),
        )
    }

    /// In this process.
    pub(crate) fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// A failure in any process is one in all.
    pub(crate) fn finish(mut self, ranks: &Ranks) -> Result<T> {
        let thread = self.thread.take().expect("only this takes the thread");
        ranks.agree(self.what, || 0, thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}

impl<T> Drop for BackgroundTask<T> {
    fn drop(&mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
