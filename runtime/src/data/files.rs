//! The files that a path stands for.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

const ENDINGS: [&str; 6] = ["jsonl", "ndjson", "json", "parquet", "txt", "idx"];

/// The path itself, or a folder's data files in the order of their names. They must be of one kind, so that a stray
/// note or manifest is never trained on.
pub(super) fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(Error::io(path))?;
    let ending = |file: &PathBuf| file.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    files.retain(|file| ENDINGS.contains(&&*ending(file)) && !name(file).starts_with('.'));
    files.sort();
    let Some(first) = files.first() else {
        return Err(Error::file(path, format!("no file in the folder ends in .{}", ENDINGS.join(", ."))));
    };
    if let Some(other) = files.iter().find(|file| ending(file) != ending(first)) {
        let (first, other) = (name(first), name(other));
        return Err(Error::file(
            path,
            format!("{first} and {other} are of two kinds; name the files to read"),
        ));
    }
    Ok(files)
}
