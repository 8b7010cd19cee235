//! A run's steps, from a thread that keeps ahead of the device.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use super::cursor::{Cursor, Filled, Piece};
use super::{BadRecord, DataCounts, DataPosition, Dataset};
use crate::{Error, Example, Result};

/// Steps that wait for the device, besides the one that the thread holds.
const READY: usize = 3;

/// One step's examples.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    pub examples: Vec<Example>,
    /// Where the next batch starts: save this with the checkpoint that follows the step.
    pub position: DataPosition,
    /// For the documents that start in this batch.
    pub counts: DataCounts,
    /// The bad records that were passed over on the way.
    pub skipped: Vec<BadRecord>,
}

/// The steps of a run, in order. An error is the last item.
#[derive(Debug)]
pub struct Batches {
    ready: Receiver<Result<Batch>>,
    reader: Option<JoinHandle<()>>,
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        let batch = self.ready.recv().ok();
        // A reader that panicked must not look like the end of the data.
        if batch.is_none()
            && let Err(panic) = self.reader.take()?.join()
        {
            std::panic::resume_unwind(panic);
        }
        batch
    }
}

impl Dataset {
    /// Batches of up to `global_batch` rows, from the start or from where an earlier run stood.
    pub fn batches(self, from: Option<&DataPosition>) -> Result<Batches> {
        let path = self.parts[0].path().to_owned();
        let mut cursor = self.cursor(from)?;
        let (sender, ready) = sync_channel(READY);
        let read = move || {
            while let Some(step) = cursor.step().transpose() {
                let batch = step.map(|Filled { pieces, counts, skipped }| Batch {
                    examples: pieces,
                    position: cursor.position(),
                    counts,
                    skipped,
                });
                let failed = batch.is_err();
                if sender.send(batch).is_err() || failed {
                    break;
                }
            }
        };
        let reader = std::thread::Builder::new().name("data".into()).spawn(read).map_err(Error::io(&path))?;
        Ok(Batches { ready, reader: Some(reader) })
    }

    pub(super) fn cursor<P: Piece>(self, from: Option<&DataPosition>) -> Result<Cursor<P>> {
        let data = from.map_or(Ok(self.clone()), |stored| self.as_read_by(stored))?;
        let start = DataPosition::start(&data);
        Ok(Cursor::new(data, start.with_places(from.unwrap_or(&start).places())))
    }

    /// The data as if it had been opened with `DataOptions::resume`.
    fn as_read_by(&self, stored: &DataPosition) -> Result<Self> {
        let (old, options) = (&self.options, self.options.clone().resume(stored).settled());
        let data = Self { options, clock: stored.clock.unwrap_or(self.clock), ..self.clone() };
        let new = &data.options;
        if old.is_old_run() != new.is_old_run() && !stored.has_contents_of(self) {
            let named =
                self.parts.iter().map(|part| (part.weight, part.names.iter().map(AsRef::as_ref).collect()));
            let data = Self::with_limits(&named.collect::<Vec<_>>(), self.limits, data.options)?;
            return data.check_resume(stored).map(|()| data);
        }
        data.check_resume(stored)?;
        match (old.is_old_run(), old.overlong, &old.columns) == (new.is_old_run(), new.overlong, &new.columns)
        {
            true => Ok(data),
            false => data.surveyed(None),
        }
    }

    pub(super) fn check_resume(&self, stored: &DataPosition) -> Result<()> {
        stored.conflict(self).map_or(Ok(()), |conflict| {
            let cause = format!(
                "cannot resume: the saved run {conflict}; \
                 give the same data and options, or start a new run from the checkpoint's weights"
            );
            Err(Error::file(self.parts[0].path(), cause))
        })
    }
}
