//! Hugging Face model folders, on disk or on the hub. A file is fetched only when it is asked for.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::files::disk::{children, read_text};
use crate::files::{hub, manifest};
use crate::{Error, Result};

/// A model's files: a local folder, a checkpoint, or a repository on the Hugging Face hub.
#[derive(Debug)]
pub struct ModelFolder(Place);

#[derive(Debug)]
enum Place {
    Local(PathBuf),
    Hub(Box<hub::Repository>),
}

impl ModelFolder {
    /// Opens the folder `source` if there is one, and otherwise the hub id `name` or `owner/name`.
    /// Nothing is downloaded yet.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        let path = source.as_ref();
        if path.is_dir() {
            let checkpoint = manifest::find(path)?;
            checkpoint.as_deref().map(manifest::verify_companions).transpose()?;
            return Ok(Self::at(checkpoint.as_deref().unwrap_or(path)));
        }
        if path.exists() {
            return Err(Error::file(path, "this is a file; name the model's folder, or a hub id"));
        }
        match path.to_str().filter(|id| hub::is_id(id)) {
            Some(id) => Ok(Self(Place::Hub(Box::new(hub::Repository::from_env(id)?)))),
            None => Err(Error::file(path, "no such folder, and not a hub id such as `owner/name`")),
        }
    }

    /// A folder as it is, whether or not it holds checkpoints.
    pub(crate) fn at(folder: &Path) -> Self {
        Self(Place::Local(folder.into()))
    }

    /// The text of `config.json`.
    pub fn config(&self) -> Result<String> {
        read_text(&self.required("config.json")?)
    }

    /// The folder, unless the model is on the hub.
    pub(crate) fn local(&self) -> Option<&Path> {
        match &self.0 {
            Place::Local(folder) => Some(folder),
            Place::Hub(_) => None,
        }
    }

    /// The local path of a file, or `None` where the model has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.0 {
            Place::Local(folder) => {
                let path = folder.join(name);
                Ok(path.try_exists().map_err(Error::io(&path))?.then_some(path))
            }
            Place::Hub(repository) => repository.file(name),
        }
    }

    pub(crate) fn required(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.ok_or_else(|| self.error(format!("the model has no {name}")))
    }

    /// The files in one of the model's subfolders, by their paths from its top.
    pub(crate) fn list(&self, subfolder: &str) -> Result<Vec<String>> {
        match &self.0 {
            Place::Local(folder) => Ok(children(&folder.join(subfolder))?
                .into_iter()
                .map(|(name, _)| format!("{subfolder}/{name}"))
                .collect()),
            Place::Hub(repository) => repository.names_in(subfolder),
        }
    }

    /// `None` unless the model is on the hub.
    pub(crate) fn id_and_commit(&self) -> Result<Option<(String, String)>> {
        match &self.0 {
            Place::Local(_) => Ok(None),
            Place::Hub(repository) => Ok(Some((repository.id.clone(), repository.commit()?))),
        }
    }

    pub(crate) fn error(&self, cause: impl ToString) -> Error {
        match &self.0 {
            Place::Local(folder) => Error::file(folder, cause),
            Place::Hub(repository) => repository.error(cause),
        }
    }
}

impl fmt::Display for ModelFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::Local(folder) => folder.display().fmt(f),
            Place::Hub(repository) => repository.fmt(f),
        }
    }
}
