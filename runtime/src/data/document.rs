//! Turns what one record holds into examples that each fit a row.

use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_plan::task::{Seed, Task};

use super::record::{self, Body, Record, SIDES};
use super::released::Released;
use super::{DataOptions, Limits, Overlong, Tokenizer, fit};
use crate::base::example::inputs;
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
    /// Whether a file of ids alone can be used.
    pub(super) fn check_plain_ids(&self) -> Result<(), String> {
        check_text(&self.options.task)
    }

    /// Whether a file of plain text can be used.
    pub(super) fn check_plain_text(&self) -> Result<(), String> {
        check_text(&self.options.task)?;
        if self.options.prompts {
            return Err(
                "plain text is one long document; write a line of {\"prompt\": ...} for each prompt".into()
            );
        }
        self.tokenizer()?;
        if !matches!(self.options.overlong, Overlong::Auto | Overlong::Split) {
            let cause = "plain text is one long document and can only be split; \
                         to cut or refuse examples, write them as JSON Lines of {\"text\": ...}";
            return Err(cause.into());
        }
        Ok(())
    }

    /// A fault in the content is an [`Error::Data`] that names `path` and `line`.
    pub(super) fn document(&self, content: Content<'_>, path: &Path, line: u64) -> Result<Document> {
        let document = match content {
            Content::Record(text) => record::parse_line(text).and_then(|record| self.record(record)),
            Content::Ids(ids) => self.fitted(vec![Example::new(ids)], Document::default()),
            Content::Passage { text, is_last } => self.passage(&text.replace("\r\n", "\n"), is_last),
        };
        let document = document.map_err(|cause| Error::Data { path: path.into(), line, cause })?;
        Ok(Document { path: path.into(), line, ..document })
    }

    fn passage(&self, text: &str, is_last: bool) -> Result<Document, String> {
        self.check_plain_text()?;
        let append_eos = !self.options.omit_eos && is_last;
        let example = match self.released(append_eos) {
            Some(released) => released.text(text)?,
            None => self.tokenizer()?.encode_text(text, append_eos)?,
        };
        let mut document = self.fitted(vec![example], Document::default())?;
        document.counts.split = 0;
        Ok(document)
    }

    pub(super) fn record(&self, record: Value) -> Result<Document, String> {
        let (options, mut document) = (self.options, Document::default());
        if options.prompts {
            return self.prompt(record);
        }
        let examples = match self.released(!options.omit_eos) {
            Some(released) => released.examples(record, &options.task)?,
            None => {
                let Record { bodies, weight, unused } = Record::read(record, options)?;
                document.unused = unused;
                if matches!(bodies[..], [Body::Text(_) | Body::Completion { .. } | Body::Chat(_)]) {
                    check_text(&options.task)?;
                }
                let is_pair = bodies.len() == 2;
                let example = |(body, side)| {
                    let example = self.example(body, &mut document);
                    let example = example
                        .map_err(|cause| if is_pair { format!("`{side}`: {cause}") } else { cause })?;
                    Ok(if weight == 1.0 { example } else { example.weighted(|_| weight) })
                };
                bodies.into_iter().zip(SIDES).map(example).collect::<Result<_, String>>()?
            }
        };
        match &examples[..] {
            [example] => check_single(example, &options.task).map_err(|cause| {
                let lacks_column = inputs(&options.task).any(|name| example.column(name).is_none());
                match lacks_column && !document.unused.is_empty() {
                    true => format!("{cause}; nothing reads `{}`", document.unused.join("`, `")),
                    false => cause,
                }
            })?,
            pair => check_pair(pair, options)?,
        }
        document.unused.sort();
        document.unused.dedup();
        self.fitted(examples, document)
    }

    fn prompt(&self, record: Value) -> Result<Document, String> {
        let Record { mut bodies, mut unused, .. } = Record::read(record, self.options)?;
        let tokens = match bodies.swap_remove(0) {
            Body::Tokens(example) => example.tokens().into(),
            Body::Text(prompt) | Body::Completion { prompt, .. } => {
                self.tokenizer()?.encode_prompt(&prompt)?
            }
            Body::Chat(chat) => {
                let tokenizer = self.tokenizer()?;
                tokenizer.ids(&tokenizer.format(!chat.tools.is_empty())?.prompt(
                    &chat,
                    self.clock,
                    &mut unused,
                )?)?
            }
        };
        self.fitted(vec![Example::new(tokens)], Document { unused, ..Document::default() })
    }

    /// Adds to the document's counts and unused keys.
    fn example(&self, body: Body, document: &mut Document) -> Result<Example, String> {
        let append_eos = !self.options.omit_eos;
        match body {
            Body::Tokens(example) => Ok(example),
            Body::Text(text) => self.tokenizer()?.encode_text(&text, append_eos),
            // An answer that is compared with another ends in scoring as it does in training.
            Body::Completion { prompt, completion } => self.tokenizer()?.encode_completion(
                &prompt,
                &completion,
                append_eos || self.options.wants_pairs,
            ),
            Body::Chat(chat) => {
                let tokenizer = self.tokenizer()?;
                let mut rendered = tokenizer.format(!chat.tools.is_empty())?.render(&chat, self.clock)?;
                document.counts.hidden_reasoning += rendered.hidden_reasoning;
                document.unused.append(&mut rendered.unused);
                tokenizer.encode_chat(&rendered)
            }
        }
    }

    /// `document` with `examples`, which are one or a pair, made to fit a row.
    fn fitted(&self, mut examples: Vec<Example>, mut document: Document) -> Result<Document, String> {
        let DataOptions { overlong, task, only_scored, .. } = self.options;
        document.is_pair = examples.len() == 2;
        document.length = examples.iter().map(|example| example.tokens().len()).max().unwrap_or(0);
        if self.options.prompts {
            return Ok(Document { pieces: examples, ..document });
        } else if !document.is_pair {
            check(&examples[0], self.limits, *overlong)?;
        }
        document.has_prompt = document.is_pair || fit::masks_prompt(&examples[0], task);
        let is_trained = examples.iter().any(|example| fit::has_target(example, task));
        if document.length < 2 && !document.is_pair {
            document.counts.empty = 1;
        } else if *overlong == Overlong::Auto && !only_scored && !is_trained {
            document.counts.untrained = 1;
        } else if document.is_pair {
            document.pieces = fit::pair(examples, self.limits, self.options, &mut document.counts)?;
        } else {
            let example = examples.remove(0);
            document.pieces = fit::single(
                example,
                self.limits.seq,
                document.has_prompt,
                self.options,
                &mut document.counts,
            );
        }
        Ok(document)
    }

    fn released(&self, append_eos: bool) -> Option<Released<'_>> {
        let released = || Released { tokenizer: self.tokenizer(), append_eos, clock: self.clock };
        self.options.is_old_run().then(released)
    }

    fn tokenizer(&self) -> Result<&Tokenizer, String> {
        let advice = "text needs a tokenizer; name a model that has a tokenizer.json (--tokenizer), or give `input_ids`";
        let tokenizer = self.options.tokenizer.as_ref().ok_or(advice)?;
        let (needed, vocab) = (tokenizer.vocab_needed(), self.limits.vocab);
        if needed > vocab && !self.options.is_old_run() {
            return Err(format!(
                "text needs a tokenizer that fits the model: this one has {needed} tokens, and the model's vocabulary \
                 has {vocab}; name the model's own with --tokenizer, or raise `vocab`"
            ));
        }
        Ok(tokenizer)
    }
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
        return Err("`dpo` needs lines of `chosen` and `rejected`".into());
    }
    example.check_inputs(task).and(example.check_mtp_labels(task)).and(example.check_routing(task))
}

fn check_text(task: &Task) -> Result<(), String> {
    check_single(&Example::new([]), task).map_err(|cause| match task.seed {
        Seed::Dpo { .. } => cause,
        _ => format!("{cause}; text has no columns, so write lines of `input_ids`"),
    })
}

/// Without `ref_logprobs`, the trainer computes the reference's scores.
fn check_pair(pair: &[Example], options: &DataOptions) -> Result<(), String> {
    let task = &options.task;
    if !(options.only_scored || options.wants_pairs || options.allow_pairs) {
        return Err("`chosen` and `rejected` are for a role with `loss = dpo`; to train on the chosen answers alone, \
                    name them, as in --columns completion=chosen"
            .into());
    }
    let has_reference = pair.iter().any(|example| example.column("ref_logprobs").is_some());
    SIDES.into_iter().zip(pair).try_for_each(|(key, example)| {
        let inputs = if has_reference { example.check_inputs(task) } else { example.check_weights(task) };
        let checked = inputs.and(example.check_mtp_labels(task)).and(example.check_routing(task));
        checked.map_err(|cause| format!("`{key}`: {cause}"))
    })
}
