//! The flags that say how records become tokens, for every command that reads data.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use shardwright_driver::Plan;
use shardwright_runtime::{DataCounts, DataOptions, Overlong, TokenizerChanges};

use crate::terminal::{self, counted};

#[derive(clap::Args)]
pub struct DataArgs {
    /// Where the tokenizer and chat template come from [default: the weights]
    #[arg(long, value_name = "DIR|ID", requires = "data")]
    pub tokenizer: Option<PathBuf>,
    /// Use this chat template: a file, its text, or another model's, which brings the tokens that it writes
    #[arg(long, value_name = "FILE|MODEL", requires = "data")]
    pub chat_template: Option<PathBuf>,
    /// Add these special tokens to the tokenizer
    #[arg(long, value_name = "TOKEN,...", value_delimiter = ',', requires = "data")]
    pub add_tokens: Vec<String>,
    /// Read columns under other names, as in instruction=question,output=answer; NAME= hides one
    #[arg(long, value_name = "NAME=COLUMN,...", value_delimiter = ',', value_parser = column, requires = "data")]
    pub columns: Vec<(String, String)>,
    /// What becomes of an example of more than seq + 1 tokens [default: auto; split for `score`]
    #[arg(long, requires = "data")]
    pub overlong: Option<OverlongArg>,
    /// Pass over records that cannot be read, and count them
    #[arg(long, requires = "data")]
    pub skip_bad_records: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum OverlongArg {
    /// Split text; keep the whole exchanges of a chat that fit, or else leave it out
    Auto,
    /// Make several examples of it; no target is lost
    Split,
    /// Keep its start
    Cut,
    /// Stop with an error
    Refuse,
}

/// A flag that only the plan shows to be wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadUsage(String);

/// Whether a format of records, or the plan's loss, reads a column of this name.
pub fn is_column(name: &str, plan: &Plan) -> bool {
    DataOptions::is_column(name) || plan.loss_columns().iter().any(|own| own == name)
}

impl DataArgs {
    pub fn check_columns(&self, plan: &Plan) -> Result<()> {
        let Some((ours, theirs)) = self.columns.iter().find(|(ours, _)| !is_column(ours, plan)) else {
            return Ok(());
        };
        let cause = match (is_column(theirs, plan), plan.loss_columns()) {
            (true, _) => format!("the name that Shardwright reads comes first: write {theirs}={ours}"),
            (false, []) => format!(
                "no format has a column `{ours}`; NAME is one such as text, messages, prompt, completion, instruction, \
                 input, output, system, chosen or rejected"
            ),
            (false, own) => {
                format!("no format has a column `{ours}`, and the loss reads `{}`", own.join("`, `"))
            }
        };
        Err(BadUsage(format!("--columns {ours}={theirs}: {cause}")).into())
    }

    pub fn data_options(&self, plan: &Plan) -> Result<DataOptions> {
        self.check_columns(plan)?;
        let options =
            if self.skip_bad_records { DataOptions::new().skip_bad_records() } else { DataOptions::new() };
        let options =
            self.columns.iter().fold(options, |options, (ours, theirs)| options.column(ours, theirs));
        Ok(options.overlong(match self.overlong {
            None | Some(OverlongArg::Auto) => Overlong::Auto,
            Some(OverlongArg::Split) => Overlong::Split,
            Some(OverlongArg::Cut) => Overlong::Cut,
            Some(OverlongArg::Refuse) => Overlong::Refuse,
        }))
    }

    pub fn tokenizer_changes(&self) -> Result<TokenizerChanges> {
        let mut changes = TokenizerChanges::new();
        if let Some(source) = &self.chat_template {
            changes = match source.to_str().filter(|text| text.contains("{{")) {
                Some(text) => changes.chat_template(text),
                None => changes.chat_template_from(source).context("--chat-template")?,
            };
        }
        Ok(changes.add_tokens(self.add_tokens.iter().map(|token| token.trim())))
    }
}

fn column(text: &str) -> Result<(String, String), String> {
    let (ours, theirs) = text.split_once('=').ok_or("write NAME=COLUMN, as in output=answer")?;
    Ok((ours.trim().into(), theirs.into()))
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
    if counts.shortened > 0 {
        terminal::notice(format_args!(
            "kept only the leading exchanges of {} of more than {longest} tokens; raise --seq to train the rest",
            examples(counts.shortened)
        ));
    }
    if counts.too_long > 0 {
        terminal::notice(format_args!(
            "left out {} of which no whole answer fits in {longest} tokens with its prompt; raise --seq",
            examples(counts.too_long)
        ));
    }
    if counts.untrained > 0 {
        terminal::notice(format_args!("left out {} with every token masked", examples(counts.untrained)));
    }
    if counts.hidden_reasoning > 0 {
        terminal::notice(format_args!(
            "the chat template hides the reasoning of {}, as it does at inference; to train it, end a record there",
            counted(counts.hidden_reasoning, "earlier turn")
        ));
    }
    if counts.empty > 0 {
        terminal::notice(format_args!(
            "{} had fewer than two tokens, and so no target",
            examples(counts.empty)
        ));
    }
}

pub fn notice_unused(keys: &[String]) {
    if !keys.is_empty() {
        terminal::notice(format_args!("nothing reads these keys: `{}`", keys.join("`, `")));
    }
}
