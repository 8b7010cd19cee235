//! How checkpoints lie in an output folder. Each is a folder `step-N`, which one rename publishes whole, so a
//! crash at any moment leaves the last checkpoint readable. Only files that a save wrote are ever removed.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{CONFIG, Checksum, Header, Kind, Lineage, MANIFEST, OutputLock};
use crate::folder::companions::{TEMPLATES, is_companion};
use crate::{Error, Result};

const PARTIAL: &str = ".shardwright-partial-";

pub(crate) fn children(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => {
            entries.and_then(Iterator::collect::<std::io::Result<Vec<_>>>).map_err(Error::io(folder))?
        }
    };
    Ok(entries.iter().map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect())
}

/// The names in a checkpoint or an export, with those in its folder of templates.
pub(crate) fn files_in(folder: &Path) -> Result<Vec<String>> {
    let templates = children(&folder.join(TEMPLATES)).unwrap_or_default().into_iter();
    let templates = templates.map(|(name, _)| format!("{TEMPLATES}/{name}"));
    Ok(children(folder)?.into_iter().map(|(name, _)| name).chain(templates).collect())
}

/// Whether a save writes a file of this name, besides the manifest.
pub(super) fn is_saved_file(name: &str) -> bool {
    name == CONFIG || is_companion(name) || Kind::ALL.iter().any(|kind| kind.is_file(name))
}

/// Removes what a killed save left. The caller has just locked the folder.
pub(super) fn clear_partials(folder: &Path) -> Result<()> {
    let mut partials = children(folder)?.into_iter().filter(|(name, _)| name.starts_with(PARTIAL));
    partials.try_for_each(|(_, path)| fs::remove_dir_all(&path).map_err(Error::io(&path)))
}

/// Other tools write a file of the manifest's name too.
pub(super) fn is_checkpoint(folder: &Path) -> bool {
    folder.join(MANIFEST).exists()
        && [None, Some(0)].iter().any(|&rank| folder.join(Kind::Weights.file(rank)).exists())
}

/// A checkpoint being written. Dropping it removes what was written.
pub(crate) struct Pending {
    partial: TempDir,
    lock: OutputLock,
    pub(super) header: Header,
}

impl Pending {
    /// Refuses a folder whose latest checkpoint is another run's, unless `lineage` may replace it.
    pub(crate) fn begin(lock: &OutputLock, lineage: &Lineage) -> Result<Self> {
        let cause = "another run's checkpoint is here; resume it, ask to replace it, or save elsewhere";
        let header = lineage.next(lock.folder())?.ok_or_else(|| Error::file(lock.as_ref(), cause))?;
        Ok(Self { partial: partial_folder(lock.folder(), PARTIAL)?, lock: lock.clone(), header })
    }

    pub(super) fn path(&self) -> &Path {
        self.partial.path()
    }

    /// A name that nothing in the folder has.
    pub(super) fn name(&self, step: u64) -> String {
        let copies = (1..).map(|copy| format!("step-{step:08}.{copy}"));
        let mut names = [format!("step-{step:08}")].into_iter().chain(copies);
        names.find(|name| self.lock.folder().join(name).symlink_metadata().is_err()).unwrap_or_default()
    }

    /// Returns the new checkpoint's canonical path.
    pub(super) fn publish(mut self, name: &str) -> Result<PathBuf> {
        let path = self.lock.folder().join(name);
        publish(self.partial.path(), &path)?;
        self.partial.disable_cleanup(true);
        Ok(path)
    }
}

pub(crate) fn partial_folder(parent: &Path, prefix: &str) -> Result<TempDir> {
    tempfile::Builder::new().prefix(prefix).tempdir_in(parent).map_err(Error::io(parent))
}

/// Renames a finished folder to `path`, and waits for the disk.
pub(crate) fn publish(finished: &Path, path: &Path) -> Result<()> {
    let templates = finished.join(TEMPLATES);
    [&templates, finished].into_iter().filter(|folder| folder.exists()).try_for_each(sync_folder)?;
    fs::rename(finished, path).map_err(Error::io(path))?;
    sync_folder(path.parent().unwrap_or(path))
}

fn sync_folder(path: &Path) -> Result<()> {
    match File::open(path).and_then(|folder| folder.sync_all()) {
        // Windows and some network file systems have no such call.
        Err(error)
            if cfg!(windows) || matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        result => result.map_err(Error::io(path)),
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

pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<Checksum> {
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    File::create_new(path).and_then(write).map_err(Error::io(path))?;
    Ok(Checksum::of(bytes))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<Checksum> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::file(path, cause))?;
    write_file(path, (text + "\n").as_bytes())
}
