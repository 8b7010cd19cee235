//! A call's records as examples, with the tokens that `train` gives them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::Value;
use shardwright_driver::Plan;
use shardwright_plan::task::Rule;
use shardwright_runtime::text::parse_json;
use shardwright_runtime::{
    DataCounts, DataOptions, Document, Error, Example, Overlong, PlanInternals, RecordReader,
};

use crate::data_args::{DataArgs, is_column, notice_counts, notice_unused};
use crate::folders::Folders;
use crate::train::eval;

pub enum Input {
    /// Taken as it stands.
    Example(Example),
    /// JSON, as a line of a data file.
    Record(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Train,
    Evaluate,
    /// To be looked at, or given a loss's columns.
    Encode,
    /// Each record has one result, so none is left out.
    Score,
    /// Each record also stays one example, since the caller has numbers for its tokens.
    TrainInOrder,
    Prompt,
}

#[derive(Default)]
pub struct Reading {
    /// Kept, so that a template that prints the date gives a record the same tokens each time.
    readers: BTreeMap<Purpose, RecordReader>,
    noticed_keys: BTreeSet<String>,
}

impl Reading {
    pub fn change_tokenizer(&mut self) {
        self.readers.clear();
    }

    /// A document for each input, whose `line` is its index.
    pub fn documents(
        &mut self,
        inputs: Vec<Input>,
        purpose: Purpose,
        (plan, flags, folders): (&Plan, &DataArgs, &Folders),
    ) -> Result<Vec<Document>> {
        let (options, has_records) =
            (options(purpose, plan, flags)?, inputs.iter().any(|input| matches!(input, Input::Record(_))));
        let read_all = |options: DataOptions| {
            let read = |(index, input)| {
                let mut document = Document::default();
                match input {
                    Input::Example(example) => document.pieces.push(example),
                    Input::Record(json) => {
                        let reader = self
                            .readers
                            .entry(purpose)
                            .or_insert_with(|| RecordReader::new(plan, options.clone()));
                        let read = read(reader, &json, purpose, plan).and_then(|document| {
                            check_whole(&document, purpose, plan, flags).map(|()| document)
                        });
                        document = read.map_err(|cause| Error::Example { index, cause })?;
                    }
                }
                (document.path, document.line) = ("example".into(), index as u64);
                Ok(document)
            };
            inputs.into_iter().enumerate().map(read).collect::<Result<Vec<_>, Error>>()
        };
        let documents =
            if has_records { folders.with_tokenizer(options, read_all)? } else { read_all(options)? };

        let mut counts = DataCounts::default();
        documents.iter().for_each(|document| counts += document.counts);
        notice_counts(counts, plan);
        let unused = documents.iter().flat_map(|document| &document.unused).cloned();
        notice_unused(&unused.filter(|key| self.noticed_keys.insert(key.clone())).collect::<Vec<_>>());
        Ok(documents)
    }
}

fn options(purpose: Purpose, plan: &Plan, flags: &DataArgs) -> Result<DataOptions> {
    let mut options = flags.data_options(plan)?;
    if matches!(purpose, Purpose::Score | Purpose::TrainInOrder) && flags.overlong.is_none() {
        options = options.overlong(Overlong::Split);
    }
    let has_columns =
        plan.body().task.loss.is_some() || matches!(plan.body().task.rule, Rule::Distill { .. });
    Ok(match purpose {
        Purpose::Prompt => options.prompts(),
        Purpose::Score => options.only_scored(),
        Purpose::Evaluate if eval::is_plain(plan) => options.only_scored(),
        Purpose::Encode if has_columns => options.only_scored(),
        Purpose::Encode => options.allow_pairs(),
        Purpose::TrainInOrder if !eval::is_plain(plan) => options.allow_pairs(),
        Purpose::Train | Purpose::Evaluate | Purpose::TrainInOrder => options,
    })
}

fn read(reader: &RecordReader, json: &str, purpose: Purpose, plan: &Plan) -> Result<Document, String> {
    let record: Value = parse_json(json).map_err(|cause| format!("it cannot be read as JSON: {cause}"))?;
    let has_ids = record.get("input_ids").is_some();
    let mut document = reader.read(record).map_err(|cause| cause.to_string())?;
    if has_ids && matches!(purpose, Purpose::Score | Purpose::Encode) {
        // The loss reads its columns when the same record is trained.
        document.unused.retain(|key| !is_column(key, plan));
    }
    Ok(document)
}

/// Unless it was asked for, no answer is scored without its prompt.
fn check_whole(document: &Document, purpose: Purpose, plan: &Plan, flags: &DataArgs) -> Result<(), String> {
    let (length, longest) = (document.length, plan.seq() + 1);
    let is_parted = match purpose {
        Purpose::Score => document.counts.split > 0 && document.has_prompt && flags.overlong.is_none(),
        Purpose::TrainInOrder => document.pieces.len() != 1 + usize::from(document.is_pair),
        Purpose::Train | Purpose::Evaluate | Purpose::Encode | Purpose::Prompt => false,
    };
    match (is_parted, length > longest) {
        (false, _) => Ok(()),
        (true, true) => Err(format!(
            "it has {length} tokens, and a row holds {longest}; raise --seq, or give this call what `encode` makes of it"
        )),
        (true, false) => Err("it has no target; leave it out".into()),
    }
}
