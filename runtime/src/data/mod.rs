//! Turns data files into examples, and examples into steps. Memory holds the next few steps, and nothing that grows
//! with the number of documents.

mod array;
mod arrow;
mod batches;
mod card;
mod chat;
mod columns;
mod csv;
mod cursor;
mod digest;
mod document;
mod entries;
mod files;
mod fit;
mod frame;
mod headings;
mod index;
mod megatron;
mod options;
mod order;
mod parquet;
mod part;
mod passages;
mod position;
mod projection;
mod python;
mod reader;
mod record;
mod released;
mod shapes;
mod splits;
mod steps;
mod survey;
mod table;
mod tally;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod unpack;

use std::path::Path;
use std::sync::Arc;

pub use batches::{Batch, Batches};
pub use document::{DataCounts, Document};
pub use options::{DataOptions, Overlong};
pub use position::DataPosition;
pub use projection::{Coverage, Projection};
pub use reader::RecordReader;
pub use steps::Steps;
pub use survey::{BadRecord, Survey};
pub use tokenizer::{Tokenizer, TokenizerChanges};

use crate::{Error, Plan, Result};
use document::{Content, Encoder};
use index::{Format, Index};
use part::BlendPart;
use survey::Findings;

const BLEND_HAS_NO_EPOCHS: &str =
    "a blend has no epochs, since each part goes round at its own pace; give --steps or --tokens";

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

/// Indexed and surveyed data files. Clones share them.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// One, unless it is a blend.
    parts: Arc<[BlendPart]>,
    findings: Arc<Findings>,
    limits: Limits,
    options: DataOptions,
    /// The local time that chat templates see, in seconds since 1970; a resumed run keeps its first.
    clock: i64,
}

impl Dataset {
    /// Reads a file, a folder or a data set on the hub through once, to index it and to [survey](Self::survey) it for `plan`.
    /// `:SPLIT`, `:SUBSET` or `:SUBSET:SPLIT` may follow the name of a folder or a data set.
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
        options.epochs.map_or(Ok(()), |_| Err(Error::Request(BLEND_HAS_NO_EPOCHS.into())))?;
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
        let options = options.settled();
        let now = || chrono::Local::now().naive_local().and_utc().timestamp();
        let clock = options.resumed.as_ref().and_then(|stored| stored.clock).unwrap_or_else(now);
        let open = |(weight, paths): &(Option<f64>, Vec<&Path>)| {
            BlendPart::open(paths, *weight, limits.seq, &options)
        };
        let parts = parts.iter().map(open).collect::<Result<_>>()?;
        let data = Self { parts, findings: Arc::default(), limits, options, clock };
        if let Some(stored) = data.options.resumed.as_ref().filter(|stored| stored.seq() == limits.seq) {
            data.check_resume(stored)?;
        }
        if data.options.prompts { Ok(data) } else { data.surveyed(None) }
    }

    /// The same data for another plan. If only `seq` or the batch differs, no record that fits both plans' rows is
    /// tokenized again; plain text is, since its passages follow from `seq`.
    pub fn for_plan(&self, plan: &impl AsRef<Plan>) -> Result<Self> {
        self.for_limits(Limits::of(plan.as_ref()), self.options.clone().for_plan(plan.as_ref()))
    }

    fn for_limits(&self, limits: Limits, options: DataOptions) -> Result<Self> {
        let (old, new) = (&self.options.task, &options.task);
        let has_same_tokens = limits.vocab == self.limits.vocab
            && (old.rule, old.seed, old.mtp, &old.replay) == (new.rule, new.seed, new.mtp, &new.replay);
        let mut data = Self { limits, options, ..self.clone() };
        if limits.seq != self.limits.seq {
            data.parts = self.parts.iter().map(|part| part.for_seq(limits.seq)).collect::<Result<_>>()?;
        } else if has_same_tokens {
            return Ok(data);
        }
        data.surveyed(has_same_tokens.then_some(self))
    }

    /// Replaces [`DataOptions::epochs`] and [`DataOptions::tokens`]. With neither, the batches have no end.
    pub fn set_length(&mut self, epochs: Option<u64>, tokens: Option<u64>) -> Result<()> {
        if epochs.is_some() && self.parts[0].weight.is_some() {
            return Err(Error::Request(BLEND_HAS_NO_EPOCHS.into()));
        }
        (self.options.epochs, self.options.tokens) = (epochs, tokens);
        Ok(())
    }

    /// Every document once, in the files' order. A bad record is an error, or under [`DataOptions::skip_bad_records`] a
    /// document without examples.
    pub fn documents(&self) -> impl Iterator<Item = Result<Document>> + '_ {
        self.sample(usize::MAX)
    }

    /// As [`Self::documents`], but no more than `count`, spread evenly from the first on.
    pub fn sample(&self, count: usize) -> impl Iterator<Item = Result<Document>> + '_ {
        let total: usize = self.parts.iter().map(|part| part.len).sum();
        let count = count.min(total);
        (0..count).map(move |at| {
            let (mut part, mut number) = (0, (at as u128 * total as u128 / count as u128) as usize);
            while number >= self.parts[part].len {
                (part, number) = (part + 1, number - self.parts[part].len);
            }
            match self.read(&self.parts[part], number)? {
                Ok(document) => Ok(document),
                Err(bad) if self.options.skip_bad_records => Ok(bad.document()),
                Err(bad) => Err(bad.into()),
            }
        })
    }

    fn encoder(&self) -> Encoder<'_> {
        Encoder { limits: self.limits, options: &self.options, clock: self.clock }
    }

    /// The outer error is one that is not the record's own fault, and that no run may pass over.
    fn read(&self, part: &BlendPart, number: usize) -> Result<Result<Document, BadRecord>> {
        let (index, number) = part.find(number);
        match self.document(index, number) {
            Err(Error::Data { path, line, cause }) if !cause.contains("needs a tokenizer") => {
                Ok(Err(BadRecord { path, line, cause }))
            }
            result => result.map(Ok),
        }
    }

    fn document(&self, index: &Index, number: usize) -> Result<Document> {
        let (line, bytes) = index.read(number)?;
        let refuse = |cause| Error::Data { path: index.path.clone(), line, cause };
        let text = || index::utf8(&bytes).map_err(refuse);
        let content = match index.format {
            Format::Ids(ids) => Content::Ids(ids.decode(&bytes).map_err(refuse)?),
            Format::Text => Content::Passage { text: text()?, is_last: number + 1 == index.len() },
            Format::Records => Content::Record(text()?),
        };
        let mut document = self.encoder().document(content, &index.path, line)?;
        // A step of such pieces alone would have no target.
        if !self.options.only_scored && !self.options.is_old_run() && !document.pieces.is_empty() {
            let trains = |piece: &_| tally::targets(piece, &self.options.task) != [0; 2];
            let keeps_pair = document.is_pair && document.pieces.iter().any(trains);
            document.pieces.retain(|piece| keeps_pair || trains(piece));
            document.counts.untrained += u64::from(document.pieces.is_empty());
        }
        Ok(document)
    }
}
