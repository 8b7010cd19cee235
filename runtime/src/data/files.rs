//! The files that a name stands for: a file, a folder or a data set on the hub, with `:SUBSET` and `:SPLIT` after it.

use std::path::{Path, PathBuf};

use super::splits::{self, Member};
use super::{DataOptions, card, megatron};
use crate::files::disk::{read_json, read_text};
use crate::files::hub::{self, Kind, Repository};
use crate::{Error, Result};

/// An old run's folder has only the first six.
const ENDINGS: [&str; 9] = ["jsonl", "ndjson", "json", "parquet", "txt", "idx", "csv", "tsv", "arrow"];
const COMPRESSED: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// What `datasets` keeps beside the data.
const NOTES: [&str; 4] = ["config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json"];

pub(super) struct Files {
    pub(super) paths: Vec<PathBuf>,
    /// The name with the subset and the split that were read, if there were others.
    pub(super) split: Option<String>,
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The ending that names the format, in lower case: `csv` for `a.CSV.gz`.
pub(super) fn ending(path: &Path) -> String {
    match extension(path) {
        last if COMPRESSED.contains(&&*last) => extension(&path.with_extension("")),
        last => last,
    }
}

pub(super) fn is_data(name: &str) -> bool {
    ENDINGS.contains(&&*ending(name.as_ref()))
        && !NOTES.contains(&name.rsplit('/').next().unwrap_or(name))
        && !name.split('/').any(|part| part.starts_with('.') || part.starts_with("__"))
}

pub(super) fn expand(name: &Path, options: &DataOptions) -> Result<Files> {
    let itself = || Ok(Files { paths: vec![name.into()], split: None });
    if name.is_dir() && options.is_old_run() {
        let mut names = names_in(name)?;
        names.retain(|file| ENDINGS[..6].contains(&&*extension(file.as_ref())));
        check_kinds(&names).map_err(|cause| Error::file(name, cause))?;
        return Ok(Files { paths: names.iter().map(|file| name.join(file)).collect(), split: None });
    }
    if name.is_dir() {
        return Source::Folder(name).select(name, &[], options);
    }
    let is_file = name.exists() || megatron::pair(name).is_some();
    let Some(text) = name.to_str().filter(|_| !is_file) else { return itself() };
    for (at, _) in text.rmatch_indices(':') {
        let (folder, words) = (Path::new(&text[..at]), text[at + 1..].split(':').collect::<Vec<_>>());
        if folder.is_dir() {
            return Source::Folder(folder).select(folder, &words, options);
        }
        if folder.exists() {
            return Err(Error::file(folder, "only a folder or a data set on the hub has splits"));
        }
    }
    let words: Vec<_> = text.split(':').collect();
    let id = words[0];
    let has_owner = id.split('@').next().is_some_and(|id| id.contains('/'));
    if !has_owner || !hub::is_id(id) || ENDINGS.contains(&&*ending(id.as_ref())) {
        return itself();
    }
    let repository = Repository::new(id, Kind::Dataset, |name| std::env::var(name).ok())?;
    Source::Hub(&repository).select(id.as_ref(), &words[1..], options)
}

/// The files directly in a folder that are not hidden, in order.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = folder.read_dir().and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let files = entries.map_err(Error::io(folder))?.into_iter().filter(|entry| !entry.path().is_dir());
    let mut names: Vec<_> = files.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    Ok(names)
}

/// Files must be of one kind, so that a stray note or manifest is never trained on, nor a file beside its compressed copy.
fn check_kinds(names: &[String]) -> Result<(), String> {
    let kind = |name: &String| (ending(name.as_ref()), extension(name.as_ref()));
    let first = names.first().ok_or_else(|| format!("no file in it ends in .{}", ENDINGS.join(", .")))?;
    match names.iter().find(|name| kind(name) != kind(first)) {
        Some(other) => Err(format!("{first} and {other} are of two kinds; name the files to read")),
        None => Ok(()),
    }
}

enum Source<'a> {
    Folder(&'a Path),
    Hub(&'a Repository),
}

impl Source<'_> {
    fn select(&self, name: &Path, words: &[&str], options: &DataOptions) -> Result<Files> {
        let refuse = |cause| Error::file(name, cause);
        let (names, chosen) = match words {
            [file] if is_data(file) => (vec![file.to_string()], Vec::new()),
            _ => splits::choose(self.members(name, words)?, words, options.held_out).map_err(refuse)?,
        };
        check_kinds(&names).map_err(refuse)?;
        for idx in names.iter().filter_map(|name| name.strip_suffix(".idx")) {
            self.path(&format!("{idx}.bin"))?;
        }
        Ok(Files {
            paths: names.iter().map(|name| self.path(name)).collect::<Result<_>>()?,
            split: (!chosen.is_empty()).then(|| format!("{}:{}", name.display(), chosen.join(":"))),
        })
    }

    /// All data files, as the folder's own records list them, or else as their names tell.
    fn members(&self, name: &Path, words: &[&str]) -> Result<Vec<Member>> {
        let top = match self {
            Self::Folder(folder) => names_in(folder)?,
            Self::Hub(repository) => repository.names()?,
        };
        let has = |name: &str| top.iter().any(|listed| listed == name);
        let all = || match self {
            Self::Folder(folder) => hub::names_under(folder),
            Self::Hub(_) => Ok(top.clone()),
        };
        if has("dataset_dict.json") {
            #[derive(serde::Deserialize)]
            struct Dict {
                splits: Vec<String>,
            }
            let Dict { splits } = read_json(&self.path("dataset_dict.json")?)?;
            let saved = splits.iter().map(|split| self.saved(&format!("{split}/"), Some(split)));
            return Ok(saved.collect::<Result<Vec<_>>>()?.concat());
        }
        if has("state.json") && has("dataset_info.json") {
            return self.saved("", None);
        }
        if has("README.md") {
            let path = self.path("README.md")?;
            let configs = card::configs(&read_text(&path)?).map_err(|cause| Error::file(&path, cause))?;
            if configs.iter().any(card::Config::names_files) {
                return card::members(&configs, &all()?).map_err(|cause| Error::file(name, cause));
            }
        }
        let is_flat = words.is_empty() && top.iter().any(|name| is_data(name));
        let names = if is_flat { top.clone() } else { all()? };
        Ok(names.iter().filter(|name| is_data(name)).map(|name| Member::named(name)).collect())
    }

    /// The files that `save_to_disk` wrote. Those that `map` leaves beside them are not listed.
    fn saved(&self, prefix: &str, split: Option<&String>) -> Result<Vec<Member>> {
        let path = self.path(&format!("{prefix}state.json"))?;
        let state: serde_json::Value = read_json(&path)?;
        let files = state["_data_files"].as_array().filter(|_| state["_indices_data_files"][0].is_null());
        let member = |file: &serde_json::Value| {
            let path = format!("{prefix}{}", file["filename"].as_str()?);
            Some(Member { path, subset: String::new(), split: split.cloned() })
        };
        files.and_then(|files| files.iter().map(member).collect()).ok_or_else(|| {
            Error::file(&path, "this does not list the data set's files; load the data set and save it again")
        })
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(folder) => Ok(folder.join(name)),
            Self::Hub(repository) if !hub::is_inside(name) => {
                Err(repository.error(format!("{name} is outside the data set")))
            }
            Self::Hub(repository) => {
                repository.file(name)?.ok_or_else(|| repository.error(format!("the data set has no {name}")))
            }
        }
    }
}
