//! Checkpoints: a versioned manifest, the state's logical tensors as safetensors, and the tokenizer's files.
//! Nothing in one depends on offsets, so any plan of the same model can load it.
//!
//! One rank writes its tensors whole. Several write a file each, and the manifest says how each tensor is cut among them.

mod base;
mod checksum;
pub(crate) mod chore;
mod cut;
mod export;
mod history;
mod load;
pub(crate) mod lock;
mod save;
pub(crate) mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_plan::{BaseRole, Body, Envelope, HfMapping, Parameter};

pub use self::base::BaseModel;
pub(crate) use self::base::Origin;
pub(crate) use self::checksum::Checksum;
use self::checksum::damaged;
use self::cut::Cut;
use self::history::History;
pub(crate) use self::history::Lineage;
pub use self::lock::OutputLock;
pub(crate) use self::save::{Files, Record, Writing, publish, share, write_tensors};
use crate::folder::companions::{CONFIG, is_companion};
use crate::folder::read_json;
use crate::optimizer::Overrides;
use crate::state::WEIGHT;
use crate::trainer::Amaxes;
use crate::{DataPosition, Error, Result};

const FORMAT: &str = "shardwright-checkpoint";
const VERSION: u32 = 3;
const MANIFEST: &str = "checkpoint.json";

/// The part of a manifest that places a checkpoint among the others in its folder. Versions 1 and 2 have the first four.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    /// Counts the saves into one folder. The highest is the latest, whatever its step.
    serial: u64,
    /// Before version 3: how many of the checkpoints just before it were kept.
    #[serde(default, skip_serializing)]
    earlier: u64,
    /// The id of its run, which resuming carries on.
    run: Option<String>,
    /// Of the folder that it was saved as. Under any other name it is a user's copy.
    name: Option<String>,
    /// The serial of the checkpoint in this folder that its run had last saved or resumed.
    parent: Option<u64>,
    /// The runs whose checkpoints it was allowed to replace.
    #[serde(default)]
    replaces: BTreeSet<Option<String>>,
    /// The checkpoints that were there before it, which are thus known to be older even if they become unreadable.
    #[serde(default)]
    beside: BTreeSet<String>,
    eval_loss: Option<f64>,
    /// Some weight is a NaN or an infinity.
    #[serde(default)]
    non_finite: bool,
    /// While it is being saved: the folder's latest checkpoint has finite weights.
    #[serde(skip)]
    follows_finite: bool,
}

impl Header {
    fn parent(&self) -> Option<u64> {
        let before = self.serial.checked_sub(1).filter(|_| self.earlier > 0);
        self.parent.filter(|&parent| parent < self.serial).or(before)
    }

    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let bytes = std::fs::read(&path).map_err(Error::io(&path))?;
        let text = String::from_utf8_lossy(&bytes);
        let header: Self = serde_json::from_str(&text).map_err(|cause| damaged(&path, &cause.to_string()))?;
        if header.format != FORMAT {
            return Err(Error::file(&path, "this is not the manifest of a Shardwright checkpoint"));
        }
        if header.version > VERSION {
            let cause =
                format!("a newer Shardwright wrote this checkpoint (version {}); upgrade", header.version);
            return Err(Error::file(&path, cause));
        }
        if !checksum::is_sealed(&text) {
            return Err(damaged(&path, "this file's checksum does not match"));
        }
        Ok(header)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) step: u64,
    pub(crate) seed: u64,
    pub(crate) overrides: Overrides,
    pub(crate) data: Option<DataPosition>,
    #[serde(default, skip_serializing_if = "Amaxes::is_empty")]
    pub(crate) amaxes: Amaxes,
}

#[derive(Debug, Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    header: Header,
    progress: Progress,
    #[serde(default)]
    origin: Origin,
    /// The caller's own record of the run.
    settings: Option<Value>,
    /// Every other file of the checkpoint. Names are only looked up here, never opened from here.
    files: BTreeMap<String, Checksum>,
    envelope: Envelope,
    /// In the order of the mapping's tensors.
    parameters: Vec<String>,
    hugging_face: Result<HfMapping, String>,
    /// None where one rank wrote the tensors whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shards: Option<BTreeMap<Kind, BTreeMap<String, Cut>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Weights,
    Everything,
}

/// A saved run.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// Reads the manifest of the latest checkpoint in `folder`, or of `folder` itself if it is one.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let cause = "there is no checkpoint here; `shardwright train --out` writes one";
        Self::find(folder)?.ok_or_else(|| Error::file(folder, cause))
    }

    /// As [`Self::open`], but `None` where there is no checkpoint, or no such folder.
    pub fn find(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let folder = folder.as_ref();
        if store::is_checkpoint(folder) {
            return Header::read(folder).and_then(|_| Self::read(folder)).map(Some);
        }
        History::read(folder)?.latest()?.map(|latest| Self::read(&latest.path)).transpose()
    }

    /// The checkpoints in `folder` that are whole, the latest first. It reads every file of each.
    pub fn list(folder: impl AsRef<Path>) -> Result<Vec<Self>> {
        let all =
            History::read(folder.as_ref())?.kept.into_iter().filter_map(|one| Self::read(&one.path).ok());
        Ok(all
            .filter(|one| {
                one.manifest.files.keys().all(|name| store::is_saved_file(name) && one.verified(name).is_ok())
            })
            .collect())
    }

    /// Of the latest run in `folder`, the checkpoint with the lowest [held-out loss](Self::eval_loss), if any has one.
    pub fn best(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let mut history = History::read(folder.as_ref())?;
        let run = history.latest()?.and_then(|latest| latest.header.run.clone());
        history.best(&run).map(|best| Self::read(&best.path)).transpose()
    }

    fn read(folder: &Path) -> Result<Self> {
        Ok(Self { manifest: read_json(&folder.join(MANIFEST))?, path: folder.into() })
    }

    /// The folder that holds this checkpoint's files.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The updates made before it was saved.
    pub fn step(&self) -> u64 {
        self.progress().step
    }

    pub fn seed(&self) -> u64 {
        self.progress().seed
    }

    /// Where the next batch starts, for [`Dataset::batches`](crate::Dataset::batches).
    pub fn data_position(&self) -> Option<&DataPosition> {
        self.progress().data.as_ref()
    }

    /// What [`Trainer::set_eval_loss`](crate::Trainer::set_eval_loss) gave for this step.
    pub fn eval_loss(&self) -> Option<f64> {
        self.manifest.header.eval_loss
    }

    /// What [`Trainer::set_run_settings`](crate::Trainer::set_run_settings) gave.
    pub fn run_settings(&self) -> Option<&Value> {
        self.manifest.settings.as_ref()
    }

    /// `None` if the weights started as random, or the checkpoint is of version 1 or 2.
    pub fn base_model(&self) -> Option<&BaseModel> {
        self.manifest.origin.base.as_ref()
    }

    /// Whether it holds only what LoRA changed, and so needs its [base model](Self::base_model).
    pub fn needs_base_model(&self) -> bool {
        !self.manifest.origin.inherited.is_empty()
    }

    /// The text of the spec that its plan was compiled from.
    pub fn spec(&self) -> &str {
        &self.manifest.envelope.spec
    }

    /// Every choice of its plan's layout, sizes and precision, as the plan's file has them.
    pub fn layout(&self) -> Value {
        serde_json::to_value(&self.manifest.envelope.layout).expect("a layout is plain data")
    }

    /// Has a run go on from here. `path` is this checkpoint's own, made canonical.
    pub(crate) fn hand_on(&self, path: &Path, lineage: &mut Lineage) {
        lineage.abandon();
        lineage.go_on_from(path, &self.manifest.header);
    }

    #[doc(hidden)]
    pub fn envelope(&self) -> &Envelope {
        &self.manifest.envelope
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// The path of one of its files, once that is known to be as it was saved.
    fn verified(&self, name: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        let unlisted = || damaged(&path, "the manifest has no checksum for this file");
        let name_older = |error| match self.path.parent().map(History::read) {
            Some(Ok(history)) => history.naming_older(self.manifest.header.serial)(error),
            _ => error,
        };
        self.manifest.files.get(name).ok_or_else(unlisted)?.verify(&path).map_err(name_older)?;
        Ok(path)
    }

    /// Checks the config and the tokenizer's files. The tensors are checked when they are loaded.
    pub(crate) fn verify_companions(&self) -> Result<()> {
        let saved = self.manifest.files.keys().map(String::as_str).filter(|name| is_companion(name));
        saved.chain([CONFIG]).try_for_each(|name| self.verified(name).map(drop))
    }
}

/// The two sets of tensors, which have files of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Weights,
    Optimizer,
}

/// A tensor of a checkpoint. It is saved from the first of its roles, and restored to all.
struct Entry<'a> {
    name: String,
    parameter: &'a Parameter,
    roles: &'static [BaseRole],
}

impl Kind {
    const ALL: [Kind; 2] = [Kind::Weights, Kind::Optimizer];

    fn stem(self) -> &'static str {
        match self {
            Kind::Weights => "weights",
            Kind::Optimizer => "optimizer",
        }
    }

    /// The file of one of several ranks, or of the only one.
    fn file(self, rank: Option<u32>) -> String {
        format!("{}{}.safetensors", self.stem(), rank.map(|rank| format!("-{rank:05}")).unwrap_or_default())
    }

    fn is_file(self, name: &str) -> bool {
        let rank = name.strip_suffix(".safetensors").and_then(|rest| rest.rsplit_once('-')?.1.parse().ok());
        name == self.file(rank)
    }

    /// Without the parameters that the base model holds.
    fn own_entries<'a>(self, body: &'a Body, origin: &Origin) -> impl Iterator<Item = Entry<'a>> {
        self.entries(body).into_iter().filter(|entry| !origin.inherited.contains_key(&entry.name))
    }

    fn entries(self, body: &Body) -> Vec<Entry<'_>> {
        let tensors: &[(_, &[_])] = match self {
            Kind::Weights => &[("", WEIGHT)],
            Kind::Optimizer => &[
                ("/first_moment", &[BaseRole::FirstMoments]),
                ("/second_moment", &[BaseRole::SecondMoments]),
            ],
        };
        let parameters = body.state.parameters.iter();
        let parameters = parameters.filter(|parameter| self == Kind::Weights || parameter.training.is_some());
        let entries = parameters.flat_map(|parameter| {
            tensors.iter().map(move |&(end, roles)| Entry {
                name: parameter.name.clone() + end,
                parameter,
                roles,
            })
        });
        entries.collect()
    }
}
