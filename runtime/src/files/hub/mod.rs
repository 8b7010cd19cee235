//! Files from the Hugging Face hub, through the cache that Python's client also uses. All files of a repository come from
//! one commit, and what is cached needs no network.
//!
//! The `hf-hub` crate (1.0) does not serve: it neither resumes a broken HTTP transfer nor checks its size or checksum,
//! and ranks that waited for a file's lock each download it again. Nor does it read `HF_HUB_OFFLINE`, or expand `~`.

mod cache;
mod http;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::Deserialize;

use crate::{Error, Result};
use cache::Cache;
use http::{Client, Failure};
use settings::Settings;

/// The commit of each ref's file, as this process first saw it. Another client may move the ref meanwhile.
static PINNED: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
const MAIN: &str = "main";

/// Whether `text` has the form `name` or `owner/name`, with or without `@revision`.
pub(crate) fn is_id(text: &str) -> bool {
    let (id, revision) = text.split_once('@').unwrap_or((text, MAIN));
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !part.contains("..")
    };
    id.split('/').count() <= 2 && id.split('/').all(part) && is_inside(revision)
}

/// Whether a relative path cannot lead out of its folder.
pub(crate) fn is_inside(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', '\0']))
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

/// What can name a snapshot's folder. A mirror's commits need not be Git's.
fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Model,
    Dataset,
}

impl Kind {
    fn plural(self) -> &'static str {
        match self {
            Kind::Model => "models",
            Kind::Dataset => "datasets",
        }
    }
}

pub(crate) struct Repository {
    /// `owner/name`, without the revision.
    pub(crate) id: String,
    /// A branch, a tag or a commit.
    revision: String,
    kind: Kind,
    cache: Cache,
    client: Client,
}

/// Leaves out the token.
impl std::fmt::Debug for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Repository").field("id", &self.id).finish_non_exhaustive()
    }
}

/// As the user named it.
impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.revision.as_str() {
            MAIN => f.write_str(&self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}

impl Repository {
    /// The model of a name for which [`is_id`] holds.
    pub(crate) fn from_env(name: &str) -> Result<Self> {
        Self::new(name, Kind::Model, |name| std::env::var(name).ok())
    }

    pub(crate) fn new(name: &str, kind: Kind, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let settings = Settings::new(variable).map_err(|cause| Error::Hub { id: name.into(), cause })?;
        let (id, revision) = name.split_once('@').unwrap_or((name, MAIN));
        let cache = Cache::new(&settings.cache, kind.plural(), id);
        Ok(Self { id: id.into(), revision: revision.into(), kind, cache, client: Client::new(settings) })
    }

    pub(crate) fn error(&self, cause: impl ToString) -> Error {
        Error::Hub { id: self.to_string(), cause: cause.to_string() }
    }

    /// The commit that all files come from. Once one has been fetched, this needs no network.
    pub(crate) fn commit(&self) -> Result<String> {
        match self.pinned() {
            Some(commit) => Ok(commit),
            None => self.require_network().and_then(|()| self.list()).map(|(commit, _)| commit),
        }
    }

    fn pinned(&self) -> Option<String> {
        if is_hex(&self.revision, 40) {
            return Some(self.revision.clone());
        }
        let (mut pinned, key) =
            (PINNED.lock().unwrap_or_else(PoisonError::into_inner), self.cache.ref_path(&self.revision));
        let commit = pinned.get(&key).cloned().or_else(|| self.cache.commit(&self.revision))?;
        pinned.insert(key, commit.clone());
        Some(commit)
    }

    /// Takes `commit` for the revision's, unless it has one by now.
    fn pin(&self, commit: &str) -> Result<String> {
        if let Some(pinned) = self.pinned() {
            return Ok(pinned);
        }
        let named = self.cache.name_commit(&self.revision, commit);
        let named = named.map_err(Error::io(&self.cache.ref_path(&self.revision)))?;
        Ok(self.pinned().unwrap_or(named))
    }

    fn require_network(&self) -> Result<()> {
        self.client.settings.offline.map_or(Ok(()), |variable| {
            Err(self.error(format!("{}; it is not cached either, and {variable} is set", self.not_local())))
        })
    }

    /// The commit's snapshot, if the cache has any of it.
    fn snapshot(&self) -> Option<PathBuf> {
        self.pinned().map(|commit| self.cache.snapshot(&commit)).filter(|folder| folder.is_dir())
    }

    /// The local path of a file, or `None` where the commit has no such file.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let pinned = self.pinned();
        if let Some(commit) = &pinned {
            let path = self.cache.snapshot(commit).join(name);
            if path.exists() {
                return Ok(Some(path));
            }
            // As in transformers, a cached model is offline whatever files the cache has of it.
            let is_cached = self.client.settings.offline.is_some() && self.snapshot().is_some();
            if is_cached || self.cache.is_absent(commit, name) {
                return Ok(None);
            }
        }
        self.require_network()?;
        let url = |revision: &str| {
            let prefix = (self.kind == Kind::Dataset).then_some(self.kind.plural());
            let path = self.id.split('/').chain(["resolve", revision]).chain(name.split('/'));
            self.client.url(prefix.into_iter().chain(path))
        };
        let head = match self.client.head(&url(pinned.as_ref().unwrap_or(&self.revision))) {
            Ok(head) => head,
            Err(Failure::Status { code: 404, reason: Some(reason), commit: Some(commit), .. })
                if reason == "EntryNotFound" =>
            {
                self.cache.note_absence(&commit, name);
                return if self.pin(&commit)? == commit { Ok(None) } else { self.file_again(name, pinned) };
            }
            // A mirror may not say what is missing, or may be mistaken. The list of files decides, where it has one.
            Err(failure @ Failure::Status { code: 404, reason: None, .. }) => match self.list() {
                Ok((commit, names)) if names.iter().any(|listed| listed == name) => {
                    self.client.head(&url(&commit)).map_err(|failure| self.refusal(name, failure))?
                }
                Err(_) if name == "config.json" && pinned.is_none() => {
                    return Err(self.refusal(name, failure));
                }
                Ok(_) | Err(_) => return Ok(None),
            },
            Err(Failure::Status { code: 404, reason: Some(reason), .. }) if reason == "EntryNotFound" => {
                return Ok(None);
            }
            Err(failure) => return Err(self.refusal(name, failure)),
        };
        let commit = self.pin(&head.commit)?;
        if commit != head.commit {
            return self.file_again(name, pinned);
        }
        let download = |file: &_| self.client.download(&url(&commit), name, head.bytes, file);
        self.cache
            .store(&commit, name, &head, download)
            .map(Some)
            .map_err(|failure| self.refusal(name, failure))
    }

    /// After an answer about another commit than the pinned one, as when a process beside this one has just pinned it.
    fn file_again(&self, name: &str, asked: Option<String>) -> Result<Option<PathBuf>> {
        match asked {
            None => self.file(name),
            Some(commit) => {
                Err(self.error(format!("the hub has {name} only of another commit than {commit}")))
            }
        }
    }

    /// The commit, and the paths of all its files.
    fn list(&self) -> Result<(String, Vec<String>)> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let pinned = self.pinned();
        if let Some(listed) =
            pinned.clone().and_then(|commit| Some((commit.clone(), self.cache.listing(&commit)?)))
        {
            return Ok(listed);
        }
        self.require_network()?;
        let revision = ["revision", pinned.as_ref().unwrap_or(&self.revision)];
        let url = self
            .client
            .url(["api", self.kind.plural()].into_iter().chain(self.id.split('/')).chain(revision));
        let info = self.client.json::<Info>(&url).and_then(|info| {
            let is_asked = is_commit(&info.sha) && pinned.as_ref().is_none_or(|commit| *commit == info.sha);
            if is_asked { Ok(info) } else { Err(self.client.no_hub()) }
        });
        let Info { sha, siblings } = info.map_err(|failure| self.refusal("the list of files", failure))?;
        let names: Vec<_> =
            siblings.into_iter().map(|file| file.rfilename).filter(|name| is_inside(name)).collect();
        self.cache.note_listing(&sha, &names);
        if self.pin(&sha)? == sha { Ok((sha, names)) } else { self.list() }
    }

    /// The paths of all files, in order. Offline, a snapshot that another client fetched is all that there is.
    pub(crate) fn names(&self) -> Result<Vec<String>> {
        let mut names = match (self.list(), self.snapshot()) {
            (Err(_), Some(snapshot)) if self.client.settings.offline.is_some() => names_under(&snapshot)?,
            (listed, _) => listed?.1,
        };
        names.sort();
        Ok(names)
    }

    /// The paths, from the repository's top, of the files under `subfolder`. As in transformers, they are those of the
    /// cache where the hub cannot list them.
    pub(crate) fn names_in(&self, subfolder: &str) -> Result<Vec<String>> {
        let cached = |error| self.snapshot().map_or(Err(error), |snapshot| names_under(&snapshot));
        let mut names = self.names().or_else(cached)?;
        names.retain(|name| Path::new(name).starts_with(subfolder));
        Ok(names)
    }

    fn not_local(&self) -> &'static str {
        match self.kind {
            Kind::Model => "no such folder",
            Kind::Dataset => "no such file or folder",
        }
    }

    fn refusal(&self, what: &str, failure: Failure) -> Error {
        let kind = if self.kind == Kind::Model { "model" } else { "data set" };
        let cause = match (&failure, self.pinned()) {
            (Failure::Status { reason: Some(reason), .. }, pinned) if reason == "RevisionNotFound" => {
                return self.error(match pinned.filter(|commit| *commit != self.revision) {
                    Some(commit) => format!(
                        "the hub no longer has the cached commit {commit}; delete {} to take the latest",
                        self.cache.ref_path(&self.revision).display()
                    ),
                    None => format!("the {kind} has no branch, tag or commit `{}`", self.revision),
                });
            }
            (Failure::Status { code: 404, .. }, None) => format!("the hub has no {kind} of this name"),
            (Failure::Status { code: code @ (401 | 403), .. }, _) => format!(
                "the hub refused {what} (HTTP {code}); check the name, and set HF_TOKEN for a private or gated {kind}"
            ),
            _ => format!("{what} could not be downloaded: {failure}"),
        };
        // Until something of it has come, the name is as likely a mistyped path.
        self.error(if self.snapshot().is_some() {
            cause
        } else {
            format!("{}, and {cause}", self.not_local())
        })
    }
}

/// The paths of the files under `folder` that are not hidden, from there, with `/` between their parts and in order.
pub(crate) fn names_under(folder: &Path) -> Result<Vec<String>> {
    // Links are followed, since a snapshot consists of them, and they may form a loop.
    const DEEPEST: usize = 8;
    let (mut names, mut folders) = (Vec::new(), vec![String::new()]);
    while let Some(prefix) = folders.pop() {
        let path = folder.join(&prefix);
        for entry in path.read_dir().map_err(Error::io(&path))? {
            let entry = entry.map_err(Error::io(&path))?;
            match entry.file_name().to_string_lossy() {
                name if name.starts_with('.') => {}
                name if !entry.path().is_dir() => names.push(format!("{prefix}{name}")),
                name if prefix.matches('/').count() < DEEPEST => folders.push(format!("{prefix}{name}/")),
                _ => {}
            }
        }
    }
    names.sort();
    Ok(names)
}
