//! The columns that records are read from, by which a table's header is known and its cells get their types.

use super::DataOptions;
use super::record::{MEDIA, is_key};

/// The other columns hold lists, objects, numbers or truth values.
const TEXT: [&str; 9] =
    ["text", "prompt", "completion", "chosen", "rejected", "instruction", "input", "output", "system"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holds {
    Text,
    Structure,
}

impl DataOptions {
    /// The name under which a file's column is read.
    pub(super) fn our_name<'a>(&'a self, theirs: &'a str) -> &'a str {
        self.columns
            .iter()
            .find(|(_, name)| *name == theirs && !theirs.is_empty())
            .map_or(theirs, |(ours, _)| ours)
    }

    pub(super) fn is_loss_column(&self, ours: &str) -> bool {
        self.loss_columns.iter().any(|name| name == ours)
    }

    /// `None` for a column that no format reads by name, or that is hidden.
    pub(super) fn holds(&self, theirs: &str) -> Option<Holds> {
        match self.our_name(theirs) {
            ours if self.columns.get(ours).is_some_and(|name| name != theirs) => None,
            ours if self.is_loss_column(ours) => Some(Holds::Structure),
            ours if TEXT.contains(&ours) => Some(Holds::Text),
            ours if is_key(ours) && !MEDIA.contains(&ours) => Some(Holds::Structure),
            _ => None,
        }
    }
}
