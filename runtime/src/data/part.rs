//! Files that are read, and shuffled, as one: their documents are numbered as one list.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;

use super::index::Index;
use super::{DataOptions, digest, files};
use crate::Result;

#[derive(Clone, Debug)]
pub(super) struct BlendPart {
    /// What the user named.
    pub(super) names: Vec<PathBuf>,
    /// Those of the names that stand for one split of several, each with that split.
    pub(super) splits: Vec<String>,
    /// Its share of a blend's tokens.
    pub(super) weight: Option<f64>,
    /// Each with the number of its first document.
    files: Vec<(usize, Arc<Index>)>,
    pub(super) len: usize,
}

impl BlendPart {
    pub(super) fn open(
        names: &[&Path],
        weight: Option<f64>,
        seq: usize,
        options: &DataOptions,
    ) -> Result<Self> {
        let found = names.iter().map(|name| files::expand(name, options)).collect::<Result<Vec<_>>>()?;
        let splits = found.iter().filter_map(|files| files.split.clone()).collect();
        let paths: Vec<_> = found.into_iter().flat_map(|files| files.paths).collect();
        let names = names.iter().map(PathBuf::from).collect();
        let part = Self { names, splits, weight, files: Vec::new(), len: 0 };
        part.with_indices(
            paths.par_iter().map(|path| Index::build(path, seq, options).map(Arc::new)).collect(),
        )
    }

    pub(super) fn for_seq(&self, seq: usize) -> Result<Self> {
        self.clone().with_indices(self.files.par_iter().map(|(_, index)| index.for_seq(seq)).collect())
    }

    /// Of several errors, the first file's is given, whichever thread met one first.
    fn with_indices(mut self, indices: Vec<Result<Arc<Index>>>) -> Result<Self> {
        (self.files, self.len) = (Vec::new(), 0);
        for index in indices {
            let index = index?;
            self.len += index.len();
            self.files.push((self.len - index.len(), index));
        }
        Ok(self)
    }

    /// For messages.
    pub(super) fn path(&self) -> &Path {
        &self.names[0]
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = &Index> {
        self.files.iter().map(|(_, index)| &**index)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.indices().map(Index::bytes).sum()
    }

    /// A document's file, and its number there.
    pub(super) fn find(&self, number: usize) -> (&Index, usize) {
        let (first, index) = &self.files[self.files.partition_point(|&(first, _)| first <= number) - 1];
        (index, number - first)
    }

    pub(super) fn digest(&self) -> String {
        digest::join(self.indices().map(|index| index.digest.clone()).collect())
    }
}
