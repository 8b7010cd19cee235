//! Turns data files into examples, and examples into steps. Memory holds the next few steps, and nothing that grows
//! with the number of documents.

mod array;
mod batches;
mod chat;
mod columns;
mod cursor;
mod document;
mod entries;
mod files;
mod fit;
mod index;
mod megatron;
mod options;
mod order;
mod parquet;
mod position;
mod projection;
mod python;
mod record;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::path::Path;
use std::sync::Arc;

pub use batches::{Batch, Batches};
pub use document::{DataCounts, Document};
pub use options::{DataOptions, Overlong};
pub use position::DataPosition;
pub use projection::{Coverage, Projection};
pub use tokenizer::Tokenizer;

use crate::{Error, Plan, Result};
use document::{Content, Encoder};
use files::Part;
use index::{Format, Index};

/// What the data needs to know of a plan.
#[derive(Clone, Copy, Debug)]
struct Limits {
    vocab: usize,
    seq: usize,
    rows: usize,
}

impl Limits {
    fn of(plan: &Plan) -> Self {
        Self { vocab: plan.vocab(), seq: plan.seq(), rows: plan.global_batch() }
    }
}

/// Indexed data files. Clones share them.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// One, unless it is a blend.
    parts: Arc<[Part]>,
    limits: Limits,
    options: DataOptions,
    /// The local time that chat templates see, in seconds since 1970; a resumed run keeps its first.
    clock: i64,
}

impl Dataset {
    /// Reads a file, or a folder's data files, through once, to index it and to check each line against `plan`.
    pub fn open(path: impl AsRef<Path>, plan: &impl AsRef<Plan>, options: DataOptions) -> Result<Self> {
        Self::open_all(&[path], plan, options)
    }

    /// Several files or folders as one data set, which is shuffled as a whole.
    pub fn open_all(
        paths: &[impl AsRef<Path>],
        plan: &impl AsRef<Plan>,
        options: DataOptions,
    ) -> Result<Self> {
        Self::with_limits(
            &[(None, paths.iter().map(AsRef::as_ref).collect())],
            Limits::of(plan.as_ref()),
            options.for_plan(plan.as_ref()),
        )
    }

    /// Files or folders that each give a share of the tokens in proportion to their weight, and start again as they end.
    pub fn blend(
        parts: &[(f64, impl AsRef<Path>)],
        plan: &impl AsRef<Plan>,
        options: DataOptions,
    ) -> Result<Self> {
        if let Some((weight, path)) = parts.iter().find(|(weight, _)| !(1e-30..1e30).contains(weight)) {
            return Err(Error::file(path.as_ref(), format!("its weight is {weight}; give a number above 0")));
        }
        if options.epochs.is_some() {
            let cause =
                "a blend has no epochs, since each part goes round at its own pace; give --steps or --tokens";
            return Err(Error::Request(cause.into()));
        }
        let parts: Vec<_> = parts.iter().map(|(weight, path)| (Some(*weight), vec![path.as_ref()])).collect();
        Self::with_limits(&parts, Limits::of(plan.as_ref()), options.for_plan(plan.as_ref()))
    }

    fn with_limits(
        parts: &[(Option<f64>, Vec<&Path>)],
        limits: Limits,
        options: DataOptions,
    ) -> Result<Self> {
        if parts.iter().all(|(_, paths)| paths.is_empty()) {
            return Err(Error::Request("a data set needs at least one file".into()));
        }
        let clock = chrono::Local::now().naive_local().and_utc().timestamp();
        let part = |(weight, paths): &(Option<f64>, Vec<&Path>)| {
            let files = paths.iter().map(|path| files::expand(path)).collect::<Result<Vec<_>>>()?.concat();
            let indices = files.iter().map(|path| Self::index(path, limits, &options, clock));
            Ok(Part::new(paths[0], *weight, indices.collect::<Result<_>>()?))
        };
        Ok(Self { parts: parts.iter().map(part).collect::<Result<_>>()?, limits, options, clock })
    }

    fn index(path: &Path, limits: Limits, options: &DataOptions, clock: i64) -> Result<Index> {
        let (encoder, mut chat_tried) = (Encoder { limits, options, clock }, false);
        let index = Index::build(path, limits.seq, |line| encoder.check_record(line, &mut chat_tried))?;
        let checked = match index.format {
            Format::Text => encoder.check_plain_text(),
            Format::Ids(_) => encoder.check_plain_ids(),
            _ => Ok(()),
        };
        checked.map_err(|cause| Error::file(path, cause))?;
        Ok(index)
    }

    /// Every document once, in the files' order.
    pub fn documents(&self) -> impl Iterator<Item = Result<Document>> + '_ {
        let places = self.parts.iter().flat_map(|part| (0..part.len).map(|number| part.find(number)));
        places.map(|(index, number)| self.document(index, number))
    }

    fn document(&self, index: &Index, number: usize) -> Result<Document> {
        let (line, bytes) = index.read(number)?;
        let refuse = |cause| Error::Data { path: index.path.clone(), line, cause };
        let text =
            || str::from_utf8(&bytes).map_err(|_| refuse("the file has changed since it was opened".into()));
        let content = match index.format {
            Format::Ids(ids) => Content::Ids(ids.decode(&bytes).map_err(refuse)?),
            Format::Text => Content::Passage { text: text()?, is_last: number + 1 == index.len() },
            _ => Content::Record(text()?),
        };
        let encoder = Encoder { limits: self.limits, options: &self.options, clock: self.clock };
        encoder.document(content, &index.path, line)
    }
}
