//! Turns what one record holds into examples that each fit a row.

use std::path::{Path, PathBuf};

use shardwright_plan::task::{Seed, Task};

use super::record::Record;
use super::{DataOptions, Limits, Overlong, Tokenizer, fit};
use crate::{Error, Example, Result};

/// Counts of the examples that were not taken as they stood.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataCounts {
    /// Over-long examples that were split.
    pub split: u64,
    /// Over-long examples that were cut.
    pub cut: u64,
    /// The tokens that cutting dropped.
    pub cut_tokens: u64,
    /// Examples of fewer than two tokens, which have no target.
    pub empty: u64,
    /// Records that could not be read, and were passed over.
    pub skipped: u64,
    /// Over-long examples that kept only their leading exchanges.
    pub shortened: u64,
    /// Over-long examples that were left out, since no whole exchange fits.
    pub too_long: u64,
    /// Examples that were left out because every target is masked.
    pub untrained: u64,
    /// Earlier turns whose reasoning the chat template does not show, as it does not at inference.
    pub hidden_reasoning: u64,
}

impl std::ops::AddAssign for DataCounts {
    fn add_assign(&mut self, other: Self) {
        self.split += other.split;
        self.cut += other.cut;
        self.cut_tokens += other.cut_tokens;
        self.empty += other.empty;
        self.skipped += other.skipped;
        self.shortened += other.shortened;
        self.too_long += other.too_long;
        self.untrained += other.untrained;
        self.hidden_reasoning += other.hidden_reasoning;
    }
}

/// One line of JSON Lines, or one passage of plain text, as examples that each fit a row.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Document {
    pub path: PathBuf,
    /// The line that it starts on, or its row or its number, from 1.
    pub line: u64,
    /// In order. Several if it was split, and none if it has no target.
    pub pieces: Vec<Example>,
    /// Whether the pieces are a chosen and a rejected example, which share a step.
    pub is_pair: bool,
    pub counts: DataCounts,
    /// Its tokens before it was made to fit; of a pair, those of the longer side. A `seq` of one less holds it.
    pub length: usize,
    /// Whether it has a prompt, from which [`Overlong::Auto`] never parts an answer.
    pub has_prompt: bool,
    /// The record's keys that nothing reads, such as `id` or `messages[].name`.
    pub unused: Vec<String>,
}

/// What a file holds for one document.
pub(super) enum Content<'a> {
    /// A JSON object.
    Record(&'a str),
    /// A part of a file of plain text.
    Passage {
        text: &'a str,
        is_last: bool,
    },
    Ids(Vec<u32>),
}

/// All that decides a record's tokens.
#[derive(Clone, Copy)]
pub(super) struct Encoder<'a> {
    pub(super) limits: Limits,
    pub(super) options: &'a DataOptions,
    /// The local time that chat templates see, in seconds since 1970.
    pub(super) clock: i64,
}

impl Encoder<'_> {
    /// Finds what faults it can without tokenizing, but for one chat to try the template.
    pub(super) fn check_record(&self, line: &str, chat_tried: &mut bool) -> Result<(), String> {
        let Self { limits, options, clock } = *self;
        match Record::parse(line, &options.task)? {
            Record::Pair(pair) => check_pair(&pair, limits, options),
            Record::Tokens(example) => {
                check_single(&example, &options.task).and(check(&example, limits, options.overlong))
            }
            _ if check_single(&Example::new([]), &options.task).is_err() => check_text(&options.task),
            Record::Chat(chat) if !std::mem::replace(chat_tried, true) => {
                tokenizer(options)?.encode_chat(&chat, clock).map(drop)
            }
            Record::Chat(_) | Record::Text(_) | Record::Completion { .. } => tokenizer(options).map(drop),
        }
    }

    /// Whether a file of ids alone can be used.
    pub(super) fn check_plain_ids(&self) -> Result<(), String> {
        check_text(&self.options.task)
    }

    /// Whether a file of plain text can be used.
    pub(super) fn check_plain_text(&self) -> Result<(), String> {
        check_text(&self.options.task)?;
        tokenizer(self.options)?;
        if !matches!(self.options.overlong, Overlong::Auto | Overlong::Split) {
            let cause = "plain text is one long document and can only be split; \
                         to cut or refuse examples, write them as JSON Lines of {\"text\": ...}";
            return Err(cause.into());
        }
        Ok(())
    }

    /// A fault in the content is an [`Error::Data`] that names `path` and `line`.
    pub(super) fn document(&self, content: Content<'_>, path: &Path, line: u64) -> Result<Document> {
        let is_passage = matches!(content, Content::Passage { .. });
        let refuse = |cause| Error::Data { path: path.into(), line, cause };
        let mut examples = self.examples(content).map_err(refuse)?;
        examples
            .iter()
            .try_for_each(|example| check(example, self.limits, self.options.overlong))
            .map_err(refuse)?;
        let length = examples.iter().map(|example| example.tokens().len()).max().unwrap_or(0);
        let has_prompt = examples.len() == 2 || fit::masks_prompt(&examples[0], &self.options.task);
        let unused = Vec::new();
        if examples.len() == 2 {
            let (longest, mut counts) = (self.limits.seq + 1, DataCounts::default());
            for example in examples.iter_mut().filter(|example| example.tokens().len() > longest) {
                counts += DataCounts {
                    cut: 1,
                    cut_tokens: (example.tokens().len() - longest) as u64,
                    ..DataCounts::default()
                };
                *example = example.slice(0..longest);
            }
            return Ok(Document {
                path: path.into(),
                line,
                pieces: examples,
                is_pair: true,
                counts,
                length,
                has_prompt,
                unused,
            });
        }

        let example = examples.remove(0);
        let (is_auto, task) = (self.options.overlong == Overlong::Auto, &self.options.task);
        let (seq, places) = (self.limits.seq, example.places());
        let mut counts = DataCounts::default();
        let pieces = if places == 0 {
            counts.empty = 1;
            Vec::new()
        } else if is_auto && !self.options.only_scored && !fit::has_target(&example, task) {
            counts.untrained = 1;
            Vec::new()
        } else if places <= seq {
            vec![example]
        } else if is_auto && has_prompt {
            let kept = fit::whole(&example, seq, task).or_else(|| {
                let end = fit::answer_ends(&example, task).into_iter().rfind(|&end| end <= seq + 1)?;
                counts.shortened = 1;
                Some(example.slice(0..end))
            });
            counts.too_long = u64::from(kept.is_none());
            kept.into_iter().collect()
        } else if self.options.overlong == Overlong::Cut {
            (counts.cut, counts.cut_tokens) = (1, (places - seq) as u64);
            vec![example.slice(0..seq + 1)]
        } else {
            counts.split = u64::from(!is_passage);
            fit::split(&example, seq)
        };
        Ok(Document { path: path.into(), line, pieces, is_pair: false, counts, length, has_prompt, unused })
    }

    /// One, or a pair.
    fn examples(&self, content: Content<'_>) -> Result<Vec<Example>, String> {
        let options = self.options;
        let text = match content {
            Content::Ids(ids) => return Ok(vec![Example::new(ids)]),
            Content::Passage { text, is_last } => {
                let eos = !options.omit_eos && is_last;
                return Ok(vec![tokenizer(options)?.encode_text(&text.replace("\r\n", "\n"), eos)?]);
            }
            Content::Record(text) => text,
        };
        let example = match Record::parse(text, &options.task)? {
            Record::Pair(pair) => return Ok(pair.into()),
            Record::Tokens(example) => Ok(example),
            Record::Text(text) => tokenizer(options)?.encode_text(&text, !options.omit_eos),
            Record::Completion { prompt, completion } => {
                tokenizer(options)?.encode_completion(&prompt, &completion, !options.omit_eos)
            }
            Record::Chat(chat) => tokenizer(options)?.encode_chat(&chat, self.clock),
        };
        Ok(vec![example?])
    }
}

fn tokenizer(options: &DataOptions) -> Result<&Tokenizer, String> {
    let advice =
        "text needs a tokenizer; name a model that has a tokenizer.json (--tokenizer), or give `input_ids`";
    options.tokenizer.as_ref().ok_or_else(|| advice.into())
}

fn check(example: &Example, limits: Limits, overlong: Overlong) -> Result<(), String> {
    example.check(limits.vocab)?;
    if overlong == Overlong::Refuse && example.places() > limits.seq {
        let (count, seq) = (example.tokens().len(), limits.seq);
        return Err(format!("{count} tokens, but seq = {seq} holds {}; split or cut long examples", seq + 1));
    }
    Ok(())
}

fn check_single(example: &Example, task: &Task) -> Result<(), String> {
    if matches!(task.seed, Seed::Dpo { .. }) {
        return Err("`dpo` needs lines of `chosen` and `rejected`, each an object with `input_ids` and `ref_logprobs`".into());
    }
    example.check_inputs(task).and(example.check_mtp_labels(task)).and(example.check_routing(task))
}

fn check_text(task: &Task) -> Result<(), String> {
    check_single(&Example::new([]), task)
        .map_err(|cause| format!("{cause}; text has no columns, so write lines of `input_ids`"))
}

fn check_pair(pair: &[Example; 2], limits: Limits, options: &DataOptions) -> Result<(), String> {
    if !options.only_scored && !matches!(options.task.seed, Seed::Dpo { .. }) {
        return Err("`chosen` and `rejected` are for a role with `loss = dpo`".into());
    }
    ["chosen", "rejected"].into_iter().zip(pair).try_for_each(|(key, example)| {
        let (count, longest) = (example.tokens().len(), limits.seq + 1);
        if count < 2 || (count > longest && options.overlong != Overlong::Cut) {
            return Err(format!(
                "`{key}` has {count} tokens, and can have 2 to {longest}; a pair can be cut, but not split"
            ));
        }
        let checked = example
            .check(limits.vocab)
            .and(example.check_inputs(&options.task))
            .and(example.check_mtp_labels(&options.task))
            .and(example.check_routing(&options.task));
        checked.map_err(|cause| format!("`{key}`: {cause}"))
    })
}
