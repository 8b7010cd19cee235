//! A table's rows become JSON objects in a temporary file, which can be read in any order as the table cannot.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::DataOptions;
use super::digest::Digest;
use super::entries::{Entry, EntryWriter, Spool};
use super::index::{Format, Index};
use crate::base::text::parse_json;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Rows {
    copy: Spool,
    entries: EntryWriter,
    digest: Digest,
    unread: Vec<String>,
}

impl Rows {
    /// A row, or why it cannot be read.
    pub(super) fn push(&mut self, line: u64, row: Result<Value, String>) -> Result<()> {
        let is_fault = row.is_err();
        let text = row.map_or_else(
            |cause| cause,
            |mut row| {
                self.unread.iter().for_each(|column| row[column] = ["bytes, a decimal or a time"][..].into());
                row.to_string()
            },
        );
        // A message's words may change between versions, and a digest must not.
        self.digest.update(if is_fault { b"?" } else { text.as_bytes() });
        self.entries.push(Entry { is_fault, ..Entry::new(self.copy.len, line, text.as_bytes()) })?;
        self.copy.write(text.as_bytes())
    }

    /// Notes a column of a type that JSON cannot hold. Each row gets a stand-in, so that the column is listed as unused,
    /// or refused as a chat's images are.
    pub(super) fn pass_over(&mut self, path: &Path, column: &str, options: &DataOptions) -> Result<()> {
        if options.is_old_run() {
            return Ok(());
        }
        if options.holds(column).is_some() {
            let cause =
                format!("`{column}` holds bytes, decimals or times; only text and numbers can be read");
            return Err(Error::file(path, cause));
        }
        self.unread.push(column.into());
        Ok(())
    }

    pub(super) fn finish(self, path: &Path) -> Result<Index> {
        let copy = Arc::new(self.copy.finish()?);
        Index::new(path, Format::Records, self.digest, copy, self.entries)
    }
}

/// A cell of the type that `datasets` gives to objects which differ in their keys.
pub(super) fn json_cell(column: &str, text: &str) -> Result<Value, String> {
    parse_json(text).map_err(|cause| format!("`{column}` has the type JSON, but is not valid JSON: {cause}"))
}

/// The libraries panic on some damaged files.
pub(super) fn guarded<T, E: ToString>(read: impl FnOnce() -> Result<T, E>) -> Result<T, String> {
    let outcome = catch_unwind(AssertUnwindSafe(read)).map_err(|_| "it is damaged")?;
    outcome.map_err(|cause| cause.to_string())
}
