//! Checkpoints: a versioned manifest, the state's logical tensors as safetensors, and the tokenizer's files.
//! Nothing in one depends on offsets, so any plan of the same model can load it.
//!
//! One rank writes its tensors whole. Several write a file each, and the manifest says how each tensor is cut among them.

mod base;
mod cut;
mod export;
mod load;
mod save;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_plan::{BaseRole, Body, Envelope, HfMapping, Parameter};

pub use self::base::BaseModel;
pub(crate) use self::base::Origin;
use self::cut::Cut;
pub(crate) use self::save::{Record, Writing, publish, share, write_tensors};
use crate::execute::amaxes::Amaxes;
use crate::execute::optimizer::Overrides;
use crate::execute::state::WEIGHT;
use crate::files::checksum::Checksum;
use crate::files::disk::read_json;
use crate::files::history::{History, Lineage};
use crate::files::manifest::{self, Header, Kind, MANIFEST};
use crate::files::store;
use crate::{DataPosition, Error, Result};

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
        manifest::find(folder.as_ref())?.as_deref().map(Self::read).transpose()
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

    pub(crate) fn progress(&self) -> &Progress {
        &self.manifest.progress
    }

    /// The path of one of its files, once that is known to be as it was saved.
    fn verified(&self, name: &str) -> Result<PathBuf> {
        manifest::verified(&self.path, &self.manifest.header, &self.manifest.files, name)
    }
}

/// What `shardwright` does not export of a checkpoint.
pub trait CheckpointInternals {
    fn envelope(&self) -> &Envelope;
    /// Removes the files that its save wrote.
    fn remove(self) -> Result<()>;
}

impl CheckpointInternals for Checkpoint {
    fn envelope(&self) -> &Envelope {
        &self.manifest.envelope
    }

    fn remove(self) -> Result<()> {
        store::remove(&self.path)
    }
}

/// Ends the name of all that Muon keeps of a matrix.
const MOMENTUM: &str = "/momentum";

/// A tensor of a checkpoint. It is saved from the first of its roles, and restored to all.
struct Entry<'a> {
    name: String,
    parameter: &'a Parameter,
    roles: &'static [BaseRole],
}

impl Kind {
    /// Without the parameters that the base model holds.
    fn own_entries<'a>(self, body: &'a Body, origin: &Origin) -> impl Iterator<Item = Entry<'a>> {
        self.entries(body).into_iter().filter(|entry| !origin.inherited.contains_key(&entry.name))
    }

    fn entries(self, body: &Body) -> Vec<Entry<'_>> {
        let entries = body.state.parameters.iter().flat_map(|parameter| {
            let tensors: &[(_, &[_])] = match (self, parameter.training.map(|training| training.muon)) {
                (Kind::Weights, _) => &[("", WEIGHT)],
                (Kind::Optimizer, None) => &[],
                (Kind::Optimizer, Some(Some(_))) => &[(MOMENTUM, &[BaseRole::FirstMoments])],
                (Kind::Optimizer, Some(None)) => &[
                    ("/first_moment", &[BaseRole::FirstMoments]),
                    ("/second_moment", &[BaseRole::SecondMoments]),
                ],
            };
            tensors.iter().map(move |&(end, roles)| Entry {
                name: parameter.name.clone() + end,
                parameter,
                roles,
            })
        });
        entries.collect()
    }
}
