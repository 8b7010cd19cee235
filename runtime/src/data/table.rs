//! A table's rows become JSON objects in a temporary file, which can be read in any order as the table cannot.

use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::digest::Digest;
use super::entries::{Entry, EntryWriter, Spool};
use super::index::{Format, Index};
use crate::Result;

#[derive(Default)]
pub(super) struct Rows {
    copy: Spool,
    entries: EntryWriter,
    digest: Digest,
}

impl Rows {
    /// A row, or why it cannot be read.
    pub(super) fn push(&mut self, line: u64, row: Result<Value, String>) -> Result<()> {
        let is_fault = row.is_err();
        let text = row.map_or_else(|cause| cause, |row| row.to_string());
        // A message's words may change between versions, and a digest must not.
        self.digest.update(if is_fault { b"?" } else { text.as_bytes() });
        self.entries.push(Entry { is_fault, ..Entry::new(self.copy.len, line, text.as_bytes()) })?;
        self.copy.write(text.as_bytes())
    }

    pub(super) fn finish(self, path: &Path) -> Result<Index> {
        Index::new(path, Format::Records, self.digest, Arc::new(self.copy.finish()?), self.entries)
    }
}
