//! Where a run's weights came from. A LoRA checkpoint leaves the frozen ones there, and finds them again by this record.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use shardwright_plan::{Body, is_adapter};

use crate::base::paths;
use crate::files::tensors::TensorFiles;
use crate::{Error, ModelFolder, Result};

/// The Hugging Face model that a run, or the run before it, started from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BaseModel {
    /// Its id, if it came from the hub.
    pub id: Option<String>,
    pub commit: Option<String>,
    /// The absolute path of the folder that it was last read from, unless that was the hub.
    pub path: Option<String>,
    /// The same folder from the checkpoint's own, which still holds when both have moved together.
    relative: Option<String>,
    /// Of a sample of each tensor.
    pub fingerprint: String,
    /// Of most of its numbers.
    pub(crate) dtype: Dtype,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) base: Option<BaseModel>,
    /// The shapes of the parameters that are as the base model has them, and that checkpoints leave out.
    pub(crate) inherited: BTreeMap<String, Vec<usize>>,
    /// The longest rows of the earlier plans that trained these weights.
    pub(crate) longest_seq: u64,
    /// The tensors that the base model holds in FP32 among narrower ones, as an export then does.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) wide: BTreeSet<String>,
    /// Those of `HfMapping::others` that the base model has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) others: Vec<String>,
}

impl Origin {
    /// Keeps as inherited what this plan cannot change. Only a LoRA plan inherits.
    pub(crate) fn narrow(&mut self, body: &Body, is_changed: impl Fn(&str) -> bool) {
        let parameters = &body.state.parameters;
        let is_lora = parameters.iter().any(|parameter| is_adapter(&parameter.name));
        let frozen = parameters.iter().filter(|parameter| is_lora && parameter.training.is_none());
        let unchanged = frozen.filter(|parameter| !is_changed(&parameter.name));
        self.inherited =
            unchanged.filter_map(|parameter| self.inherited.remove_entry(&parameter.name)).collect();
    }

    /// The base model's files, if an export copies tensors from them. `place` is the checkpoint's folder, or the export's.
    pub(crate) fn open_others(&self, place: &Path, given: Option<&Path>) -> Result<TensorFiles> {
        let Some((base, first)) = self.base.as_ref().zip(self.others.first()) else {
            return Ok(TensorFiles::default());
        };
        let why = format!("an export copies the tensors that were not trained, such as `{first}*`");
        Ok(base.open(place, given, &why)?.1)
    }

    /// Refuses an output that is the base model's folder, holds it or lies inside it.
    pub(crate) fn keep_base(&self, output: &Path) -> Result<()> {
        let path = self.base.as_ref().and_then(|base| base.path.as_ref());
        path.map_or(Ok(()), |path| paths::keep_input(output, path.as_ref()))
    }
}

/// `None` for a model on the hub, and for a path that is not text.
fn path_of(folder: &ModelFolder) -> Option<String> {
    folder.local()?.canonicalize().ok()?.into_os_string().into_string().ok()
}

impl BaseModel {
    pub(crate) fn of(folder: &ModelFolder, files: &TensorFiles) -> Result<Self> {
        let (id, commit) = folder.id_and_commit()?.unzip();
        let (fingerprint, dtype) = (files.fingerprint(), files.main_dtype());
        Ok(Self { id, commit, path: path_of(folder), relative: None, fingerprint, dtype })
    }

    /// What other tools call it: its hub id, or else its folder.
    pub fn name(&self) -> Option<&str> {
        self.id.as_deref().or(self.path.as_deref())
    }

    /// As a checkpoint in the canonical folder `checkpoint` records it.
    pub(super) fn seen_from(&mut self, checkpoint: &Path) {
        let relative = self.path.as_ref().map(|path| paths::relative(checkpoint, path.as_ref()));
        self.relative = relative.and_then(|path| path.into_os_string().into_string().ok());
    }

    /// Opens the base model of `checkpoint`: the one `given`, or else the first recorded place that has the same
    /// fingerprint. Returns the record with the place where it was found.
    pub(super) fn open(
        &self,
        checkpoint: &Path,
        given: Option<&Path>,
        why: &str,
    ) -> Result<(Self, TensorFiles)> {
        let beside = self.relative.as_ref().map(|path| checkpoint.join(path));
        let folders = self.path.iter().map(PathBuf::from).chain(beside).filter(|path| path.is_dir());
        let on_hub = self.id.iter().zip(&self.commit).map(|(id, commit)| format!("{id}@{commit}").into());
        let places: Vec<_> =
            given.map_or_else(|| folders.chain(on_hub).collect(), |given| vec![given.into()]);
        let open = |place: &PathBuf| {
            let folder = ModelFolder::open(place)?;
            let files = TensorFiles::of_model(&folder)?;
            if files.fingerprint() != self.fingerprint {
                return Err(folder.error("these are other weights"));
            }
            let found = Self::of(&folder, &files)?;
            let (id, commit) = if found.id.is_some() {
                (found.id, found.commit)
            } else {
                (self.id.clone(), self.commit.clone())
            };
            Ok((Self { id, commit, ..found }, files))
        };
        let mut first_fault = None;
        for place in &places {
            match open(place) {
                Ok(found) => return Ok(found),
                Err(fault) => _ = first_fault.get_or_insert(fault.to_string()),
            }
        }
        let fault = first_fault.unwrap_or("that folder is gone".into());
        let cause = format!(
            "{why}, and needs the base model {self} ({fault}); \
             name the place that has it now with --base-model"
        );
        Err(Error::file(checkpoint, cause))
    }
}

impl fmt::Display for BaseModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name().unwrap_or(&self.fingerprint))?;
        self.commit.iter().try_for_each(|commit| write!(f, "@{commit}"))
    }
}
