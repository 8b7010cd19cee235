//! How checkpoints lie in an output folder. Each is a folder `step-N`, which one rename publishes whole, so a
//! crash at any moment leaves the last checkpoint readable. Only files that a save wrote are ever removed.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::files::disk::{children, files_in, partial_folder, publish};
use crate::files::history::Lineage;
use crate::files::lock::OutputLock;
use crate::files::manifest::{Header, Kind, MANIFEST};
use crate::files::names::{CONFIG, TEMPLATES, is_companion};
use crate::{Error, Result};

const PARTIAL: &str = ".shardwright-partial-";

/// Whether a save writes a file of this name, besides the manifest.
pub(crate) fn is_saved_file(name: &str) -> bool {
    name == CONFIG || is_companion(name) || Kind::ALL.iter().any(|kind| kind.is_file(name))
}

/// Removes what a killed save left. The caller has just locked the folder.
pub(crate) fn clear_partials(folder: &Path) -> Result<()> {
    let mut partials = children(folder)?.into_iter().filter(|(name, _)| name.starts_with(PARTIAL));
    partials.try_for_each(|(_, path)| fs::remove_dir_all(&path).map_err(Error::io(&path)))
}

/// Other tools write a file of the manifest's name too.
pub(crate) fn is_checkpoint(folder: &Path) -> bool {
    folder.join(MANIFEST).exists()
        && [None, Some(0)].iter().any(|&rank| folder.join(Kind::Weights.file(rank)).exists())
}

/// A checkpoint being written. Dropping it removes what was written.
pub(crate) struct Pending {
    partial: TempDir,
    lock: OutputLock,
    pub(crate) header: Header,
}

impl Pending {
    /// Refuses a folder whose latest checkpoint is another run's, unless `lineage` may replace it.
    pub(crate) fn begin(lock: &OutputLock, lineage: &Lineage) -> Result<Self> {
        let cause = "another run's checkpoint is here; resume it, ask to replace it, or save elsewhere";
        let header = lineage.next(lock.folder())?.ok_or_else(|| Error::file(lock.as_ref(), cause))?;
        Ok(Self { partial: partial_folder(lock.folder(), PARTIAL)?, lock: lock.clone(), header })
    }

    pub(crate) fn path(&self) -> &Path {
        self.partial.path()
    }

    /// A name that nothing in the folder has.
    pub(crate) fn name(&self, step: u64) -> String {
        let copies = (1..).map(|copy| format!("step-{step:08}.{copy}"));
        let mut names = [format!("step-{step:08}")].into_iter().chain(copies);
        names.find(|name| self.lock.folder().join(name).symlink_metadata().is_err()).unwrap_or_default()
    }

    /// Returns the new checkpoint's canonical path.
    pub(crate) fn publish(mut self, name: &str) -> Result<PathBuf> {
        let path = self.lock.folder().join(name);
        publish(self.partial.path(), &path)?;
        self.partial.disable_cleanup(true);
        Ok(path)
    }
}

/// Removes a checkpoint's files, the manifest first, and its folder if nothing else is in it.
pub(crate) fn remove(checkpoint: &Path) -> Result<()> {
    let found = files_in(checkpoint)?;
    for name in
        [MANIFEST].into_iter().chain(found.iter().map(String::as_str).filter(|name| is_saved_file(name)))
    {
        let path = checkpoint.join(name);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            result => result.map_err(Error::io(&path))?,
        }
    }
    for folder in [&checkpoint.join(TEMPLATES), checkpoint] {
        if folder.is_dir() && children(folder)?.is_empty() {
            fs::remove_dir(folder).map_err(Error::io(folder))?;
        }
    }
    Ok(())
}
