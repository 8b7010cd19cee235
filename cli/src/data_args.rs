//! The flags that say how records become tokens, for every command that reads data.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use shardwright::runtime::{DataCounts, DataOptions, Dataset, Overlong, Plan, Tokenizer};

use crate::inputs::Folders;
use crate::terminal::{self, counted};

#[derive(clap::Args)]
pub struct DataArgs {
    /// Where the tokenizer and chat template come from [default: the weights]
    #[arg(long, value_name = "DIR|ID", requires = "data")]
    pub tokenizer: Option<PathBuf>,
    /// What becomes of an example of more than seq + 1 tokens
    #[arg(long, default_value = "split", requires = "data")]
    pub overlong: OverlongArg,
    /// Pass over records that cannot be read, and count them
    #[arg(long, requires = "data")]
    pub skip_bad_records: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OverlongArg {
    /// Make several examples of it; no target is lost
    Split,
    /// Keep its start
    Cut,
    /// Stop with an error
    Refuse,
}

impl DataArgs {
    pub fn data_options(&self) -> DataOptions {
        let options =
            if self.skip_bad_records { DataOptions::new().skip_bad_records() } else { DataOptions::new() };
        options.overlong(match self.overlong {
            OverlongArg::Split => Overlong::Split,
            OverlongArg::Cut => Overlong::Cut,
            OverlongArg::Refuse => Overlong::Refuse,
        })
    }
}

impl Folders {
    pub fn dataset(&self, path: &Path, plan: &Plan, options: DataOptions) -> Result<Dataset> {
        self.with_tokenizer(options, |options| Dataset::open(path, plan, options))
    }

    /// The weights' tokenizer is loaded only for data that cannot be read without it.
    pub fn with_tokenizer(
        &self,
        options: DataOptions,
        open: impl Fn(DataOptions) -> shardwright::runtime::Result<Dataset>,
    ) -> Result<Dataset> {
        let tokenizer = match &self.tokenizer {
            Some(folder) => Tokenizer::load(folder)?
                .with_context(|| format!("{folder}: the model has no tokenizer.json"))?,
            None => {
                let refusal = match open(options.clone()) {
                    Ok(dataset) => return Ok(dataset),
                    Err(refusal) => refusal,
                };
                self.weights.as_ref().map(Tokenizer::load).transpose()?.flatten().ok_or(refusal)?
            }
        };
        Ok(open(options.tokenizer(tokenizer))?)
    }
}

/// Tells of the examples that were not taken as they stood.
pub fn notice_counts(counts: DataCounts, plan: &Plan) {
    let (longest, examples) = (plan.seq() + 1, |count| counted(count, "example"));
    if counts.split > 0 {
        terminal::notice(format_args!(
            "split {} of more than {longest} tokens into pieces that do not attend to each other",
            examples(counts.split)
        ));
    }
    if counts.cut > 0 {
        let dropped = counted(counts.cut_tokens, "token");
        terminal::notice(format_args!(
            "cut {} to {longest} tokens, dropping {dropped}",
            examples(counts.cut)
        ));
    }
    if counts.skipped > 0 {
        terminal::notice(format_args!("passed over {}", counted(counts.skipped, "bad record")));
    }
    if counts.empty > 0 {
        terminal::notice(format_args!(
            "{} had fewer than two tokens, and so no target",
            examples(counts.empty)
        ));
    }
}
