//! The prompts of a data file, or the one of the command line.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use shardwright_driver::Plan;
use shardwright_runtime::{DataOptions, Dataset, Document, Error, RecordReader};

use crate::data_args::DataArgs;
use crate::folders::Folders;

pub fn options(reading: &DataArgs, plan: &Plan) -> Result<DataOptions> {
    Ok(reading.data_options(plan)?.prompts())
}

pub enum Prompts {
    One(Document),
    File(Box<Dataset>),
}

impl Prompts {
    pub fn open(
        data: Option<&Path>,
        prompt: Option<&str>,
        folders: &Folders,
        plan: &Plan,
        options: DataOptions,
    ) -> Result<Self> {
        if let Some(path) = data {
            return folders.dataset(path, plan, options).map(|data| Prompts::File(data.into()));
        }
        let tokenizer =
            folders.load_tokenizer()?.context("--prompt needs a tokenizer; name one with --tokenizer")?;
        let record = match tokenizer.has_chat_template() {
            true => json!({ "messages": [{ "role": "user", "content": prompt }] }),
            false => json!({ "text": prompt }),
        };
        Ok(Prompts::One(RecordReader::new(plan, options.tokenizer(tokenizer)).read(record)?))
    }

    pub fn all(&self) -> Box<dyn Iterator<Item = Result<Document, Error>> + '_> {
        match self {
            Prompts::One(document) => Box::new([Ok(document.clone())].into_iter()),
            Prompts::File(data) => Box::new(readable(data)),
        }
    }
}

/// Without the records that were passed over.
pub fn readable(data: &Dataset) -> impl Iterator<Item = Result<Document, Error>> {
    data.documents().filter(|one| !one.as_ref().is_ok_and(|one| one.pieces.is_empty()))
}

/// A refusal of a prompt names its line.
pub fn at_line(document: &Document, error: Error) -> anyhow::Error {
    match error {
        Error::Example { cause, .. } if document.line == 0 => anyhow!(cause),
        Error::Example { cause, .. } => anyhow!("{}:{}: {cause}", document.path.display(), document.line),
        other => other.into(),
    }
}
