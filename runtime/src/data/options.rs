//! How data files are read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardwright_plan::task::{Seed, Task};

use super::{DataPosition, Tokenizer};
use crate::Plan;
use crate::PlanInternals;

/// What becomes of an example with more than `seq + 1` tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Overlong {
    /// Text is split. An example with a prompt keeps the whole leading exchanges that fit, and is left out if there
    /// is none. An example with no trained target is left out too.
    #[default]
    Auto,
    /// It becomes several examples, each starting with the last token of the one before: no target is lost.
    Split,
    /// Its first `seq + 1` tokens are kept.
    Cut,
    /// It is an error.
    Refuse,
}

/// How to read a data file.
#[derive(Clone, Debug, Default)]
pub struct DataOptions {
    pub(super) tokenizer: Option<Tokenizer>,
    pub(super) shuffle: Option<u64>,
    /// Whether the files' order was asked for, and is not only the default.
    pub(super) file_order: bool,
    pub(super) skip_bad_records: bool,
    pub(super) held_out: bool,
    pub(super) survey_limit: Option<u64>,
    /// Where the run stood that this one goes on from.
    pub(super) resumed: Option<DataPosition>,
    pub(super) epochs: Option<u64>,
    pub(super) tokens: Option<u64>,
    pub(super) overlong: Overlong,
    /// By the name that we read, the name in the records. An empty one hides a column.
    pub(super) columns: BTreeMap<String, String>,
    pub(super) omit_eos: bool,
    pub(super) only_scored: bool,
    pub(super) prompts: bool,
    pub(super) allow_pairs: bool,
    /// Whether the plan trains on pairs.
    pub(super) wants_pairs: bool,
    /// The plan's, without its loss where the examples are only scored.
    pub(super) task: Task,
    /// The plan's, even where the examples are only scored.
    pub(super) loss_columns: Vec<String>,
}

impl DataOptions {
    /// File order, no end to the epochs, no tokenizer, and [`Overlong::Auto`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Text and chats need a tokenizer; `input_ids` do not.
    pub fn tokenizer(mut self, tokenizer: Tokenizer) -> Self {
        self.tokenizer = Some(tokenizer);
        self
    }

    /// Takes the examples in a new order each epoch.
    pub fn shuffle(mut self, seed: u64) -> Self {
        (self.shuffle, self.file_order) = (Some(seed), false);
        self
    }

    /// Takes the examples in the files' order, as a new run does by default.
    pub fn file_order(mut self) -> Self {
        (self.shuffle, self.file_order) = (None, true);
        self
    }

    /// Passes over records that cannot be read, and counts them, unless they are most of the data.
    pub fn skip_bad_records(mut self) -> Self {
        self.skip_bad_records = true;
        self
    }

    /// Of a data set with several splits, reads `validation` or else `test` in place of `train`, unless one is named.
    pub fn held_out(mut self) -> Self {
        self.held_out = true;
        self
    }

    /// Data of more bytes than this is not tokenized on opening, but sampled. The default is 4 GiB, and 64 MiB for
    /// text or ids without prompts.
    pub fn survey_limit(mut self, bytes: u64) -> Self {
        self.survey_limit = Some(bytes);
        self
    }

    /// Reads the data as the run that stood at `position` did. It supplies the order, the choice for over-long examples,
    /// the columns' names and the skipping of bad records, where they are not set here.
    pub fn resume(mut self, position: &DataPosition) -> Self {
        self.resumed = Some(position.clone());
        self
    }

    /// Ends the batches after this many passes over the file.
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.epochs = Some(epochs);
        self
    }

    /// Ends the batches after the one that reaches this many tokens, counted from the start of the run.
    pub fn tokens(mut self, tokens: u64) -> Self {
        self.tokens = Some(tokens);
        self
    }

    pub fn overlong(mut self, overlong: Overlong) -> Self {
        self.overlong = overlong;
        self
    }

    /// Reads the records' column `theirs` as `ours`, such as `question` as `prompt`. With an empty `theirs`, a column
    /// called `ours` is not read.
    pub fn column(mut self, ours: impl Into<String>, theirs: impl Into<String>) -> Self {
        self.columns.insert(ours.into(), theirs.into());
        self
    }

    /// The examples are only to be scored, so they need none of the columns that the plan's loss reads.
    pub fn only_scored(mut self) -> Self {
        self.only_scored = true;
        self
    }

    /// Each record gives one example: its prompt, whole, as the model meets it at inference. Any answer is left off, and a
    /// text or `input_ids` is all prompt. A data set of them has no survey.
    pub fn prompts(self) -> Self {
        Self { prompts: true, ..self.only_scored() }
    }

    /// Reads pairs though the plan does not train on them, to look at them.
    pub fn allow_pairs(mut self) -> Self {
        self.allow_pairs = true;
        self
    }

    /// Whether records have a use for a column of this name, so that [`Self::column`] can supply or hide it.
    /// A plan may read [more](Plan::loss_columns).
    pub fn is_column(name: &str) -> bool {
        super::record::is_column(name)
    }

    pub(super) fn for_plan(self, plan: &Plan) -> Self {
        let task = plan.body().task.clone();
        Self {
            loss_columns: plan.loss_columns().into(),
            wants_pairs: matches!(task.seed, Seed::Dpo { .. }),
            task: if self.prompts {
                Task::default()
            } else if self.only_scored {
                Task { replay: task.replay, ..Task::default() }
            } else {
                task
            },
            ..self
        }
    }

    /// Whether a text ends with the tokenizer's end-of-sequence token, as it does by default.
    pub fn append_eos(mut self, append: bool) -> Self {
        self.omit_eos = !append;
        self
    }
}
