//! Before the first step, every record is tokenized on all cores, to find the faults and to count what will be trained.
//! Of data too large for that, a sample is. No tokens are kept.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;

use super::index::Format;
use super::part::BlendPart;
use super::shapes::{Shape, ShapeWriter, Shapes};
use super::tally::Tally;
use super::{DataCounts, Dataset, Document, Overlong};
use crate::base::random::Key;
use crate::{Error, Result};

const LIMIT_BYTES: u64 = 4 << 30;
/// For data without prompts: it is split to fit and has no template, so tokenizing it tells little that a sample does not.
const TEXT_LIMIT_BYTES: u64 = 64 << 20;
/// This many documents tell whether data has prompts.
const PROBES: usize = 32;
/// A sample of one part has about this many documents, or fewer if they would have more bytes than this.
const SAMPLE: usize = 4096;
const SAMPLE_BYTES: u64 = 8 << 20;
/// The documents that the cores share out at once. If the first of them are all bad, the rest are not worth waiting for.
const WAVE: usize = 8192;
const FIRST_WAVE: usize = 256;
const FAULTS_SHOWN: usize = 5;
const KEYS_SHOWN: usize = 64;
pub(super) const SKIP_ADVICE: &str = "correct the data, or pass over bad records with --skip-bad-records";

/// A record that cannot be trained on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadRecord {
    pub path: PathBuf,
    /// The line that it starts on, or its row or its number, from 1.
    pub line: u64,
    pub cause: String,
}

impl std::fmt::Display for BadRecord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}: {}", self.path.display(), self.line, self.cause)
    }
}

impl From<BadRecord> for Error {
    fn from(BadRecord { path, line, cause }: BadRecord) -> Self {
        Error::Data { path, line, cause }
    }
}

impl BadRecord {
    /// What stands in its place when it is passed over.
    pub(super) fn document(&self) -> Document {
        let counts = DataCounts { skipped: 1, ..DataCounts::default() };
        Document { path: self.path.clone(), line: self.line, counts, ..Document::default() }
    }

    /// An error that goes on with a line of its own.
    pub(super) fn error_with(self, more: impl std::fmt::Display) -> Error {
        Self { cause: format!("{}\n{more}", self.cause), ..self }.into()
    }
}

/// What one pass over all of the data holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// If not, the data is too large to tokenize first: all but `records` is from a sample, and the counts are scaled up.
    pub is_exact: bool,
    /// Lines, rows, or passages of plain text.
    pub records: u64,
    /// What the records become: one that is split gives several, a pair two, and one that is left out none.
    pub examples: u64,
    /// The places that the examples take in rows.
    pub tokens: u64,
    /// Those that are not masked.
    pub targets: u64,
    /// Of all MTP heads together.
    pub mtp_targets: u64,
    /// The tokens of the longest example that may be split, such as a text, before it was made to fit.
    pub longest_text: usize,
    /// The same of those that must stay whole, such as chats. A `seq` of one less holds them all.
    pub longest_whole: usize,
    /// Its `skipped` counts all bad records.
    pub counts: DataCounts,
    /// The first few bad records, where they did not stop the data from opening.
    pub bad_records: Vec<BadRecord>,
    /// The records' keys that nothing reads, in order; no more than 64.
    pub unused_keys: Vec<String>,
    /// For each name that stands for only one of its splits or subsets, which: `owner/name:train`.
    pub splits: Vec<String>,
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub(super) survey: Survey,
    pub(super) parts: Vec<PartFindings>,
}

#[derive(Debug)]
pub(super) struct PartFindings {
    /// One document was read out of each run of this many.
    stride: usize,
    pub(super) shapes: Shapes,
    /// By their documents' length, so that those which fit another `seq` as well need not be read again.
    tallies: BTreeMap<u32, Tally>,
    bad_records: Vec<BadRecord>,
    unused_keys: BTreeSet<String>,
}

impl PartFindings {
    /// Of the documents that were read.
    fn sampled(&self) -> Tally {
        self.tallies.values().copied().sum()
    }

    pub(super) fn total(&self) -> Tally {
        self.sampled().times(self.stride)
    }
}

impl Dataset {
    /// What opening the data found in it.
    pub fn survey(&self) -> &Survey {
        &self.findings.survey
    }

    /// `earlier` differs in nothing but its rows.
    pub(super) fn surveyed(mut self, earlier: Option<&Dataset>) -> Result<Self> {
        for index in self.parts.iter().flat_map(BlendPart::indices) {
            let checked = match index.format {
                Format::Text => self.encoder().check_plain_text(),
                Format::Ids(_) => self.encoder().check_plain_ids(),
                Format::Records => Ok(()),
            };
            checked.map_err(|cause| Error::file(&index.path, cause))?;
        }
        let bytes: u64 = self.parts.iter().map(BlendPart::bytes).sum();
        let is_exact = match self.options.survey_limit {
            Some(limit) => bytes <= limit,
            None => bytes <= TEXT_LIMIT_BYTES || (bytes <= LIMIT_BYTES && !self.is_corpus()),
        };
        let survey_part = |(at, part): (usize, &BlendPart)| {
            let earlier = earlier.filter(|_| part.indices().all(|index| index.format != Format::Text));
            let stride = (part.len / SAMPLE).max((part.bytes() / SAMPLE_BYTES) as usize).clamp(1, part.len);
            let stride = if is_exact { 1 } else { stride };
            let earlier = earlier.map(|data| (&data.findings.parts[at], data.limits.seq));
            self.survey_part(part, stride, earlier.filter(|(found, _)| found.stride == stride))
        };
        let parts: Vec<_> = self.parts.iter().enumerate().map(survey_part).collect::<Result<_>>()?;
        parts.iter().try_for_each(|part| self.judge(part, is_exact))?;

        let total: Tally = parts.iter().map(PartFindings::total).sum();
        let keys: BTreeSet<_> = parts.iter().flat_map(|part| &part.unused_keys).collect();
        let survey = Survey {
            is_exact,
            records: self.parts.iter().map(|part| part.len as u64).sum(),
            examples: total.examples,
            tokens: total.tokens,
            targets: total.targets,
            mtp_targets: total.mtp_targets,
            longest_text: total.longest_text,
            longest_whole: total.longest_whole,
            counts: total.counts,
            bad_records: parts
                .iter()
                .flat_map(|part| &part.bad_records)
                .take(FAULTS_SHOWN)
                .cloned()
                .collect(),
            unused_keys: keys.into_iter().take(KEYS_SHOWN).cloned().collect(),
            splits: self.parts.iter().flat_map(|part| part.splits.clone()).collect(),
        };
        self.findings = Arc::new(Findings { survey, parts });
        Ok(self)
    }

    /// Whether it is all text or bare ids, as far as a few documents show.
    fn is_corpus(&self) -> bool {
        let has_no_prompt = |part: &BlendPart, number| {
            part.find(number).0.format != Format::Records
                || matches!(self.read(part, number), Ok(Ok(Document { has_prompt: false, .. }) | Err(_)))
        };
        let is_text = |part: &BlendPart| {
            (0..PROBES).into_par_iter().all(|at| has_no_prompt(part, at * part.len / PROBES))
        };
        self.options.overlong != Overlong::Refuse && self.parts.iter().all(is_text)
    }

    /// `earlier` has the findings at another `seq`.
    fn survey_part(
        &self,
        part: &BlendPart,
        stride: usize,
        earlier: Option<(&PartFindings, usize)>,
    ) -> Result<PartFindings> {
        let (seq, count) = (self.limits.seq, part.len / stride);
        let fits_both = earlier.map_or(0, |(_, other)| seq.min(other) as u32 + 1);
        let (mut tallies, mut unused_keys) = earlier.map_or_else(Default::default, |(found, _)| {
            let fitting = found.tallies.range(..=fits_both).map(|(&length, &tally)| (length, tally));
            (fitting.collect::<BTreeMap<_, _>>(), found.unused_keys.clone())
        });
        let look = |at: usize| -> Result<_> {
            let known = earlier.map(|(found, _)| found.shapes.get(at)).transpose()?;
            if let Some(shape) = known.filter(|shape| shape.length <= fits_both) {
                return Ok((shape, Tally::default(), Vec::new(), None));
            }
            let number = at * stride + (Key::new(0, "survey").bits(at as u64) % stride as u64) as usize;
            let task = &self.options.task;
            Ok(match self.read(part, number)? {
                Ok(document) => (Shape::of(&document), Tally::of(&document, task), document.unused, None),
                Err(bad) => (Shape::BAD, Tally::of(&bad.document(), task), Vec::new(), Some(bad)),
            })
        };

        let (mut shapes, mut bad_records, mut done) = (ShapeWriter::default(), Vec::new(), 0);
        let bar = progress_bar(count);
        while done < count {
            let wave = done..count.min(done + if done == 0 { FIRST_WAVE } else { WAVE });
            let (is_first, mut has_good) = (done == 0, false);
            done = wave.end;
            for found in wave.into_par_iter().with_max_len(16).map(look).collect::<Vec<_>>() {
                let (shape, tally, unused, bad) = found?;
                shapes.push(&shape)?;
                *tallies.entry(shape.length.min(seq as u32 + 2)).or_default() += tally;
                if unused_keys.len() < KEYS_SHOWN {
                    unused_keys.extend(unused);
                }
                has_good |= bad.is_none();
                bad_records.extend(bad.filter(|_| bad_records.len() < FAULTS_SHOWN));
            }
            if is_first && !has_good && done < count && !self.options.skip_bad_records {
                let more = format!("The first {done} records that were read are all bad");
                return Err(bad_records.swap_remove(0).error_with(more));
            }
            bar.set_position(done as u64);
        }
        Ok(PartFindings { stride, shapes: shapes.finish()?, tallies, bad_records, unused_keys })
    }

    /// Refuses a part that has more bad records than its run may pass over.
    fn judge(&self, found: &PartFindings, is_exact: bool) -> Result<()> {
        let Tally { records, counts: DataCounts { skipped: bad, .. }, .. } = found.sampled();
        let allowed = match is_exact {
            _ if self.options.skip_bad_records || self.options.is_old_run() => records / 2,
            true => 0,
            false => records / 10,
        };
        let Some((first, others)) = found.bad_records.split_first().filter(|_| bad > allowed) else {
            return Ok(());
        };
        let others: String = others.iter().map(|bad| format!("{bad}\n")).collect();
        let (sampled, verb) = (if is_exact { "" } else { " sampled" }, if bad == 1 { "is" } else { "are" });
        let advice = if bad > records / 2 { "that is too many to pass over" } else { SKIP_ADVICE };
        Err(match records {
            1 => first.clone().into(),
            _ => first
                .clone()
                .error_with(format!("{others}{bad} of {records}{sampled} records {verb} bad; {advice}")),
        })
    }
}

/// It draws itself only on a terminal.
fn progress_bar(documents: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("reading the data {wide_bar} {human_pos}/{human_len}");
    let bar = if documents > WAVE { ProgressBar::new(documents as u64) } else { ProgressBar::hidden() };
    bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

#[cfg(test)]
mod tests {
    use super::super::{DataOptions, Limits};
    use super::*;

    #[test]
    fn only_data_without_prompts_is_sampled_early() {
        let is_corpus = |lines: &[&str], overlong| {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, lines.join("\n")).unwrap();
            let (limits, options) =
                (Limits { vocab: 9, seq: 9, rows: 1 }, DataOptions::new().overlong(overlong));
            Dataset::with_limits(&[(None, vec![file.path()])], limits, options).unwrap().is_corpus()
        };
        let (bare, prompted) =
            (r#"{"input_ids": [1, 2]}"#, r#"{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}"#);
        assert!(is_corpus(&[bare, bare], Overlong::Auto));
        assert!(!is_corpus(&[bare, prompted], Overlong::Auto) && !is_corpus(&[bare], Overlong::Refuse));
    }
}
