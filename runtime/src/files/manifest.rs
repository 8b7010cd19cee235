//! The part of a checkpoint's manifest that is about its folder: its place among the others, and its files' checksums.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::checksum::{Files, damaged, is_sealed};
use crate::files::disk::read_json;
use crate::files::history::History;
use crate::files::names::{CONFIG, is_companion};
use crate::files::store;
use crate::{Error, Result};

pub(super) const FORMAT: &str = "shardwright-checkpoint";
pub(super) const VERSION: u32 = 3;
pub(crate) const MANIFEST: &str = "checkpoint.json";

/// The part of a manifest that places a checkpoint among the others in its folder. Versions 1 and 2 have the first four.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) format: String,
    pub(crate) version: u32,
    /// Counts the saves into one folder. The highest is the latest, whatever its step.
    pub(crate) serial: u64,
    /// Before version 3: how many of the checkpoints just before it were kept.
    #[serde(default, skip_serializing)]
    pub(crate) earlier: u64,
    /// The id of its run, which resuming carries on.
    pub(crate) run: Option<String>,
    /// Of the folder that it was saved as. Under any other name it is a user's copy.
    pub(crate) name: Option<String>,
    /// The serial of the checkpoint in this folder that its run had last saved or resumed.
    pub(crate) parent: Option<u64>,
    /// The runs whose checkpoints it was allowed to replace.
    #[serde(default)]
    pub(crate) replaces: BTreeSet<Option<String>>,
    /// The checkpoints that were there before it, which are thus known to be older even if they become unreadable.
    #[serde(default)]
    pub(crate) beside: BTreeSet<String>,
    pub(crate) eval_loss: Option<f64>,
    /// Some weight is a NaN or an infinity.
    #[serde(default)]
    pub(crate) non_finite: bool,
    /// While it is being saved: the folder's latest checkpoint has finite weights.
    #[serde(skip)]
    pub(crate) follows_finite: bool,
}

impl Header {
    pub(super) fn parent(&self) -> Option<u64> {
        let before = self.serial.checked_sub(1).filter(|_| self.earlier > 0);
        self.parent.filter(|&parent| parent < self.serial).or(before)
    }

    pub(super) fn read(folder: &Path) -> Result<Self> {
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
        if !is_sealed(&text) {
            return Err(damaged(&path, "this file's checksum does not match"));
        }
        Ok(header)
    }
}

/// The two sets of tensors, which have files of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Weights,
    Optimizer,
}

impl Kind {
    pub(crate) const ALL: [Kind; 2] = [Kind::Weights, Kind::Optimizer];

    pub(crate) fn stem(self) -> &'static str {
        match self {
            Kind::Weights => "weights",
            Kind::Optimizer => "optimizer",
        }
    }

    /// The file of one of several ranks, or of the only one.
    pub(crate) fn file(self, rank: Option<u32>) -> String {
        format!("{}{}.safetensors", self.stem(), rank.map(|rank| format!("-{rank:05}")).unwrap_or_default())
    }

    pub(crate) fn is_file(self, name: &str) -> bool {
        let rank = name.strip_suffix(".safetensors").and_then(|rest| rest.rsplit_once('-')?.1.parse().ok());
        name == self.file(rank)
    }
}

/// `folder` itself if it is a checkpoint, or else the latest in it.
pub(crate) fn find(folder: &Path) -> Result<Option<PathBuf>> {
    if store::is_checkpoint(folder) {
        return Header::read(folder).map(|_| Some(folder.into()));
    }
    Ok(History::read(folder)?.latest()?.map(|latest| latest.path.clone()))
}

/// The path of one of a checkpoint's files, once that is known to be as it was saved.
pub(crate) fn verified(checkpoint: &Path, header: &Header, files: &Files, name: &str) -> Result<PathBuf> {
    let path = checkpoint.join(name);
    let unlisted = || damaged(&path, "the manifest has no checksum for this file");
    let name_older = |error| match checkpoint.parent().map(History::read) {
        Some(Ok(history)) => history.naming_older(header.serial)(error),
        _ => error,
    };
    files.get(name).ok_or_else(unlisted)?.verify(&path).map_err(name_older)?;
    Ok(path)
}

/// Checks the config and the tokenizer's files. The tensors are checked when they are loaded.
pub(crate) fn verify_companions(checkpoint: &Path) -> Result<()> {
    #[derive(Deserialize)]
    struct Listing {
        files: Files,
    }

    let (header, Listing { files }) = (Header::read(checkpoint)?, read_json(&checkpoint.join(MANIFEST))?);
    let saved = files.keys().map(String::as_str).filter(|name| is_companion(name));
    saved.chain([CONFIG]).try_for_each(|name| verified(checkpoint, &header, &files, name).map(drop))
}
