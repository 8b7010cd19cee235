//! Reads files, and writes them so that they survive a crash.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::base::text;
use crate::files::checksum::Checksum;
use crate::files::names::TEMPLATES;
use crate::{Error, Result};

pub(crate) fn read_text(path: &Path) -> Result<String> {
    text::decode(path, std::fs::read(path).map_err(Error::io(path))?)
}

pub(crate) fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    text::parse_json(&read_text(path)?).map_err(|cause| Error::file(path, cause))
}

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

pub(crate) fn write_file(path: &Path, bytes: &[u8]) -> Result<Checksum> {
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    File::create_new(path).and_then(write).map_err(Error::io(path))?;
    Ok(Checksum::of(bytes))
}

pub(crate) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<Checksum> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::file(path, cause))?;
    write_file(path, (text + "\n").as_bytes())
}
