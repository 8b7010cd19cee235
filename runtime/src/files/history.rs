//! The checkpoints of an output folder as a history: which is the latest, whose they are, and which may go.
//! Only one that still has the name that its save gave it is ever removed, so a user's copy stays.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::iter::successors;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::files::disk::children;
use crate::files::manifest::{FORMAT, Header, MANIFEST, VERSION};
use crate::{Error, Result};

pub(crate) struct Kept {
    pub(crate) header: Header,
    name: String,
    pub(crate) path: PathBuf,
}

/// Whether a save could have given this name: `step-`, eight digits or more, and perhaps a dot and a number.
fn is_save_name(name: &str) -> bool {
    let number = |text: &str, least| text.len() >= least && text.bytes().all(|byte| byte.is_ascii_digit());
    let rest = name.strip_prefix("step-").unwrap_or_default();
    let (step, copy) = rest.split_once('.').unwrap_or((rest, "1"));
    number(step, 8) && number(copy, 1)
}

impl Kept {
    fn is_original(&self) -> bool {
        let named = self.header.name.as_ref().map_or(is_save_name(&self.name), |name| *name == self.name);
        named && !self.path.is_symlink()
    }
}

pub(crate) struct History {
    /// The latest first.
    pub(crate) kept: Vec<Kept>,
    /// Those whose manifests cannot be read, and why.
    unreadable: Vec<(String, Error)>,
}

impl History {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let numbered = |rest: &str| rest.chars().all(|c| c.is_ascii_digit() || c == '.');
        let (mut kept, mut unreadable) = (Vec::new(), Vec::new());
        for (name, path) in children(folder)? {
            if name.strip_prefix("step-").is_some_and(numbered) {
                match Header::read(&path) {
                    Ok(header) => kept.push(Kept { header, name, path }),
                    Err(error) if is_save_name(&name) && path.join(MANIFEST).exists() => {
                        unreadable.push((name, error))
                    }
                    Err(_) => {}
                }
            }
        }
        kept.sort_by_cached_key(|one| {
            std::cmp::Reverse((one.header.serial, one.is_original(), one.name.clone()))
        });
        unreadable.sort_by(|a, b| b.0.cmp(&a.0));
        Ok(Self { kept, unreadable })
    }

    /// An unreadable one that may be the latest is an error: an earlier one must not stand in for it unseen.
    pub(crate) fn latest(&mut self) -> Result<Option<&Kept>> {
        let known_older =
            |name: &String| self.kept.first().is_some_and(|one| one.header.beside.contains(name));
        match self.unreadable.iter().position(|(name, _)| !known_older(name)) {
            Some(at) => Err(self.naming_older(u64::MAX)(self.unreadable.remove(at).1)),
            None => Ok(self.kept.first()),
        }
    }

    /// Adds to an error the checkpoints before `serial`, which a run could go back to.
    pub(crate) fn naming_older(&self, serial: u64) -> impl FnOnce(Error) -> Error + use<> {
        let older = self.kept.iter().filter(|one| one.header.serial < serial).take(5);
        let older: Vec<_> = older.map(|one| one.path.display().to_string()).collect();
        move |error| match error {
            Error::File { path, cause } if !older.is_empty() => Error::File {
                path,
                cause: format!("{cause}, or go back to an older one: {}", older.join(", ")),
            },
            error => error,
        }
    }

    /// The run's checkpoint of the lowest held-out loss.
    pub(crate) fn best(&self, run: &Option<String>) -> Option<&Kept> {
        let scored = self.kept.iter().filter(|one| one.header.run == *run && one.is_original());
        let scored = scored.filter_map(|one| Some((one.header.eval_loss?, one)));
        scored.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, one)| one)
    }

    /// What may go once the checkpoint `serial` is known to train: the runs that it replaced, and its own run's
    /// earlier checkpoints but for the best, and for those that make up `keep` with it.
    fn superseded(&self, serial: u64, keep: u64) -> Vec<PathBuf> {
        let originals = || self.kept.iter().filter(|one| one.is_original());
        let numbered = |serial: u64| originals().find(|one| one.header.serial == serial);
        let Some(proven) = numbered(serial) else { return Vec::new() };
        let ancestors: BTreeSet<_> =
            successors(Some(proven), |one| numbered(one.header.parent()?)).map(|one| &one.name).collect();
        let (run, older) = (&proven.header.run, || originals().filter(|one| one.header.serial < serial));
        let is_own = |one: &&Kept| ancestors.contains(&one.name) || (run.is_some() && one.header.run == *run);
        let mut own: Vec<_> = older().filter(is_own).collect();
        // After going back, the steps that were left behind are the first to go.
        own.sort_by_key(|one| !ancestors.contains(&one.name));
        let best = self.best(run).map(|one| &one.name);
        let surplus =
            own.into_iter().skip(keep.saturating_sub(1) as usize).filter(|one| Some(&one.name) != best);
        let replaced = older().filter(|one| proven.header.replaces.contains(&one.header.run));
        surplus.chain(replaced).map(|one| one.path.clone()).collect()
    }
}

/// A run's latest checkpoint in one folder.
struct Mark {
    serial: u64,
    run: Option<String>,
    /// Those that it supersedes have yet to be removed.
    unsettled: bool,
}

/// A run's identity, and where it stands in each folder that it has saved into or resumed from.
pub(crate) struct Lineage {
    id: String,
    /// By canonical path, as is `forced`.
    marks: BTreeMap<PathBuf, Mark>,
    /// Where it may replace other runs.
    forced: BTreeSet<PathBuf>,
}

impl Default for Lineage {
    fn default() -> Self {
        let id = format!("{:016x}", RandomState::new().hash_one(SystemTime::now()));
        Self { id, marks: BTreeMap::new(), forced: BTreeSet::new() }
    }
}

impl Lineage {
    pub(crate) fn force(&mut self, folder: &Path) {
        self.forced.insert(folder.into());
    }

    /// The run goes on from this checkpoint, which it has saved or resumed. `path` is canonical.
    pub(crate) fn go_on_from(&mut self, path: &Path, header: &Header) {
        if let Some(id) = header.run.as_ref().filter(|id| **id != self.id) {
            (self.id, self.marks) = (id.clone(), BTreeMap::new());
        }
        let mark = Mark { serial: header.serial, run: header.run.clone(), unsettled: true };
        self.marks.insert(path.parent().unwrap_or(path).into(), mark);
    }

    /// The header of the run's next checkpoint in `folder`; `None` if another run's is there.
    pub(crate) fn next(&self, folder: &Path) -> Result<Option<Header>> {
        let (mut history, mark) = (History::read(folder)?, self.marks.get(folder));
        let forced = self.forced.contains(folder);
        let beside =
            history.kept.iter().map(|one| &one.name).chain(history.unreadable.iter().map(|one| &one.0));
        let beside = beside.cloned().collect();
        if !forced && mark.is_none() {
            history.latest()?;
        }
        let is_own = |run: &Option<String>| {
            mark.is_some_and(|mark| mark.run == *run || run.as_ref() == Some(&self.id))
        };
        let originals = || history.kept.iter().filter(|one| one.is_original());
        let latest = originals().next().or(history.kept.first()).map(|one| &one.header);
        if !forced && latest.is_some_and(|header| !is_own(&header.run)) {
            return Ok(None);
        }
        let goes = |run: &Option<String>| {
            (forced && !is_own(run)) || latest.is_some_and(|header| header.replaces.contains(run))
        };
        let replaces = originals().map(|one| one.header.run.clone()).filter(goes);
        Ok(Some(Header {
            format: FORMAT.into(),
            version: VERSION,
            serial: history.kept.first().map_or(0, |one| one.header.serial.saturating_add(1)),
            run: Some(self.id.clone()),
            parent: mark.map(|mark| mark.serial),
            replaces: replaces.filter(|run| run.as_ref() != Some(&self.id)).collect(),
            beside,
            follows_finite: latest.is_some_and(|header| !header.non_finite),
            ..Header::default()
        }))
    }

    /// The latest checkpoints have been shown to train. Returns what they supersede in the folders that are `held`.
    pub(crate) fn settle(&mut self, keep: u64, held: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
        let mut superseded = Vec::new();
        for (folder, mark) in &mut self.marks {
            if std::mem::take(&mut mark.unsettled) && held(folder) {
                superseded.extend(History::read(folder)?.superseded(mark.serial, keep));
            }
        }
        Ok(superseded)
    }

    /// The trainer no longer has the weights of its latest checkpoints, so its steps prove nothing of them.
    pub(crate) fn abandon(&mut self) {
        self.marks.values_mut().for_each(|mark| mark.unsettled = false);
    }

    /// Consent to replace is for one save.
    pub(crate) fn published(&mut self, path: &Path, header: &Header) {
        self.forced.remove(path.parent().unwrap_or(path));
        self.go_on_from(path, header);
    }
}
