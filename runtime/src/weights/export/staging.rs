//! An export is made in a locked folder beside its destination, and renamed into place. The next export there clears
//! what a killed one left.

use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::files::is_marked;
use crate::files::disk;
use crate::files::disk::children;
use crate::files::lock::{FolderLock, LOCK};
use crate::files::names::ADAPTER_CONFIG;
use crate::files::names::{CONFIG, TEMPLATES, is_companion};
use crate::files::tensors::INDEX;
use crate::{Error, Result};

const PREFIX: &str = ".shardwright-export-";
/// Within the staging folder: the new export, and a folder that holds the replaced one under its own name.
const NEW: &str = "new";
const OLD: &str = "old";

pub(crate) struct Staging {
    given: PathBuf,
    target: PathBuf,
    force: bool,
    /// Fields drop in order, and some file systems cannot remove a folder that holds an open file.
    _lock: Option<FolderLock>,
    work: TempDir,
}

impl Staging {
    pub(crate) fn begin(given: &Path, force: bool) -> Result<Self> {
        let target =
            given.canonicalize().or_else(|_| std::path::absolute(given)).map_err(Error::io(given))?;
        let parent = target.parent().unwrap_or(&target);
        clear_leftovers(parent)?;
        holds_export(given, force)?;
        fs::create_dir_all(parent).map_err(Error::io(parent))?;
        let work = disk::partial_folder(parent, PREFIX)?;
        let staging =
            Self { given: given.into(), force, _lock: FolderLock::take(work.path())?, work, target };
        fs::create_dir(staging.folder()).map_err(Error::io(given)).map(|()| staging)
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.work.path().join(NEW)
    }

    /// An earlier export goes only now that the new one is whole.
    pub(super) fn publish(self) -> Result<()> {
        if !holds_export(&self.given, self.force)? {
            return disk::publish(&self.folder(), &self.target);
        }
        let aside = self.work.path().join(OLD);
        let old = aside.join(self.target.file_name().unwrap_or_default());
        fs::create_dir(&aside)
            .and_then(|()| fs::rename(&self.target, &old))
            .map_err(Error::io(&self.given))?;
        disk::publish(&self.folder(), &self.target).inspect_err(|_| drop(fs::rename(&old, &self.target)))
    }
}

/// False for a new or empty folder, and an error for one that may not be replaced.
fn holds_export(folder: &Path, force: bool) -> Result<bool> {
    let files = disk::files_in(folder)?;
    if children(folder)?.is_empty() {
        return Ok(false);
    }
    let refuse = |cause: String| Err(Error::file(folder, cause));
    let (tensors, others): (Vec<_>, Vec<_>) = files.iter().partition(|name| name.ends_with(".safetensors"));
    if tensors.is_empty() || !tensors.iter().all(|name| is_marked(&folder.join(name))) {
        return refuse(
            "the folder is not empty, and holds no export that Shardwright may replace, even with --force; \
             export to a new one, or remove it yourself"
                .into(),
        );
    }
    let is_own =
        |name: &str| is_companion(name) || [CONFIG, INDEX, TEMPLATES, ADAPTER_CONFIG].contains(&name);
    match others.into_iter().find(|name| !is_own(name)) {
        _ if !force => refuse(
            "the folder is not empty; export to a new one, or replace this earlier export with --force"
                .into(),
        ),
        Some(name) => refuse(format!(
            "{name} is no part of an export and would be lost; move it, or name another folder"
        )),
        None => Ok(true),
    }
}

/// What cannot be cleared, such as another user's, does no harm to this export.
fn clear_leftovers(parent: &Path) -> Result<()> {
    for (_, work) in children(parent)?.into_iter().filter(|(name, _)| name.starts_with(PREFIX)) {
        // An export takes its lock before it writes anything.
        let has_begun = children(&work).is_ok_and(|inside| inside.iter().any(|(name, _)| name != LOCK));
        let lock = has_begun.then(|| FolderLock::take(&work).ok().flatten()).flatten();
        if lock.is_some_and(|lock| lock.enforced) {
            // Killed between its two renames, an export has moved the earlier one aside and put nothing in its place.
            for (name, old) in children(&work.join(OLD))? {
                if !parent.join(&name).exists() && work.join(NEW).exists() {
                    fs::rename(&old, parent.join(name)).map_err(Error::io(&old))?;
                }
            }
            let _ = fs::remove_dir_all(&work);
        }
    }
    Ok(())
}
