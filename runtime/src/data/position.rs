//! A place in the data, as a checkpoint holds it. Nothing in it depends on the layout.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{DataOptions, Dataset, Overlong, digest};

/// A run keeps the version that it started with. In version 0, tokens are not counted and every shuffled order is a
/// table. [`DataOptions::is_old_run`] says what differs before version 2.
const VERSION: u32 = 2;

/// A place in the data, to resume from. It also records the files and the options that give it meaning.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataPosition {
    #[serde(default)]
    pub(super) version: u32,
    #[serde(flatten)]
    first: Place,
    /// In a blend, the places in its other parts, and all parts' weights.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    others: Vec<Place>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    weights: Vec<String>,
    sha256: String,
    seq: usize,
    shuffle: Option<u64>,
    overlong: Overlong,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    columns: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    skip_bad_records: bool,
    /// Kept only where the chat template prints the date.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) clock: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) epoch: u64,
    /// How many documents of this epoch, and how many pieces of the next one, have been taken.
    pub(super) document: usize,
    pub(super) piece: usize,
    /// The places in rows that all epochs have filled.
    #[serde(default)]
    pub(super) tokens: u64,
}

impl DataOptions {
    /// With what is not set taken from the run that it resumes.
    pub(super) fn settled(mut self) -> Self {
        let Some(stored) = &self.resumed else { return self };
        if !self.file_order {
            self.shuffle = self.shuffle.or(stored.shuffle);
        }
        if self.overlong == Overlong::Auto {
            self.overlong = stored.overlong;
        }
        self.columns = stored.columns.clone().into_iter().chain(self.columns).collect();
        self.skip_bad_records |= stored.skip_bad_records;
        self
    }

    /// Whether the run started before version 2. Then a folder stands for all the files directly in it, CSV is plain
    /// text, an example without targets takes its place in a step, and a bad record is an error only when it is reached.
    pub(super) fn is_old_run(&self) -> bool {
        self.resumed.as_ref().is_some_and(|stored| stored.version < 2)
    }
}

impl DataPosition {
    /// The length of the run's rows, which a resumed run must keep.
    pub fn seq(&self) -> usize {
        self.seq
    }

    /// How many passes over all of the data are complete.
    pub fn epoch(&self) -> u64 {
        self.places().map(|place| place.epoch).min().unwrap_or(0)
    }

    pub(super) fn start(data: &Dataset) -> Self {
        let reads_clock = data.options.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.reads_clock());
        Self {
            version: data.options.resumed.as_ref().map_or(VERSION, |stored| stored.version),
            first: Place::default(),
            others: vec![Place::default(); data.parts.len() - 1],
            weights: data.parts.iter().filter_map(|part| Some(part.weight?.to_string())).collect(),
            sha256: digest::join(data.parts.iter().map(|part| part.digest()).collect()),
            seq: data.limits.seq,
            shuffle: data.options.shuffle,
            overlong: data.options.overlong,
            columns: data.options.columns.clone(),
            skip_bad_records: data.options.skip_bad_records,
            clock: reads_clock.then_some(data.clock),
        }
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        std::iter::once(self.first).chain(self.others.iter().copied())
    }

    pub(super) fn with_places(&self, mut places: impl Iterator<Item = Place>) -> Self {
        Self { first: places.next().unwrap_or_default(), others: places.collect(), ..self.clone() }
    }

    pub(super) fn has_contents_of(&self, data: &Dataset) -> bool {
        self.sha256 == Self::start(data).sha256 && self.others.len() + 1 == data.parts.len()
    }

    /// Why a run that stood at `self` cannot go on with `data`.
    pub(super) fn conflict(&self, data: &Dataset) -> Option<String> {
        let start = Self::start(data);
        let order = |shuffle: Option<u64>| match shuffle {
            Some(seed) => format!("shuffled with seed {seed}"),
            None => "in file order".into(),
        };
        if self.version > VERSION {
            Some("was of a newer Shardwright".into())
        } else if !self.has_contents_of(data) {
            Some("read files with other contents, or in another order".into())
        } else if self.weights != start.weights {
            Some(format!("had the weights [{}], not [{}]", self.weights.join(", "), start.weights.join(", ")))
        } else if self.shuffle != start.shuffle {
            Some(format!("read it {}, not {}", order(self.shuffle), order(start.shuffle)))
        } else if self.seq != start.seq {
            Some(format!("had seq = {}, not {}", self.seq, start.seq))
        } else if self.overlong != start.overlong {
            let [stored, given] =
                [self.overlong, start.overlong].map(|choice| format!("{choice:?}").to_lowercase());
            Some(format!("chose `{stored}` for over-long examples, not `{given}`"))
        } else if self.columns != start.columns {
            Some(format!("named the columns {:?}, not {:?}", self.columns, start.columns))
        } else if self.version == 0 && data.options.tokens.is_some() {
            Some("did not count its tokens, and can only run to a step or an epoch".into())
        } else {
            let past_end =
                self.places().zip(data.parts.iter()).any(|(place, part)| place.document >= part.len);
            past_end.then(|| "stood past the end of the data".into())
        }
    }
}
