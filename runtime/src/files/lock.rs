//! Keeps two processes from writing into one folder. The system holds the lock, so it ends with its process.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::store;
use crate::{Error, Result};

pub(crate) const LOCK: &str = ".shardwright-lock";

/// The output folders that this process holds. The system would refuse it a second lock on one.
static HELD: Mutex<BTreeMap<PathBuf, Weak<Held>>> = Mutex::new(BTreeMap::new());

/// The sole right of this process to save checkpoints in a folder, until the last clone is dropped.
///
/// A trainer takes it by itself. Take it sooner to look at the folder first, and then give it to
/// [`Trainer::prepare_output`](crate::Trainer::prepare_output) as the folder. In a job, rank 0 alone takes it.
#[derive(Clone, Debug)]
pub struct OutputLock {
    given: PathBuf,
    held: Arc<Held>,
}

#[derive(Debug)]
struct Held {
    folder: PathBuf,
    lock: Option<FolderLock>,
    /// The folder was made for the lock, and goes with it if nothing was saved.
    made: bool,
}

impl OutputLock {
    /// Creates `folder`, locks it, and clears what a killed save left there. It never waits: a folder that another
    /// process holds is refused. Within one process the lock is shared.
    pub fn take(folder: impl AsRef<Path>) -> Result<Self> {
        let given = folder.as_ref();
        if store::is_checkpoint(given) {
            return Err(Error::file(given, "this is a checkpoint itself; save into the folder above it"));
        }
        let made = !given.exists();
        let folder =
            fs::create_dir_all(given).and_then(|()| given.canonicalize()).map_err(Error::io(given))?;
        let mut all = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|_, held| held.strong_count() > 0);
        if let Some(held) = all.get(&folder).and_then(Weak::upgrade).filter(|_| folder.join(LOCK).exists()) {
            return Ok(Self { given: given.into(), held });
        }
        let busy = "another run is saving into this folder; wait for it to end, or name another folder";
        let lock = FolderLock::take(&folder)?.ok_or_else(|| Error::file(given, busy))?;
        store::clear_partials(&folder)?;
        let held = Arc::new(Held { folder: folder.clone(), lock: Some(lock), made });
        all.insert(folder, Arc::downgrade(&held));
        Ok(Self { given: given.into(), held })
    }

    /// False on a file system that has no locks, such as Lustre without `flock`. Nothing then keeps a second run out.
    pub fn is_enforced(&self) -> bool {
        self.held.lock.as_ref().is_some_and(|lock| lock.enforced)
    }

    /// Canonical.
    pub(crate) fn folder(&self) -> &Path {
        &self.held.folder
    }
}

impl AsRef<Path> for OutputLock {
    fn as_ref(&self) -> &Path {
        &self.given
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.lock = None;
        if self.made {
            let _ = fs::remove_dir(&self.folder);
        }
    }
}

/// A locked file in a folder. Network file systems share the locks of files, but not those of folders.
#[derive(Debug)]
pub(crate) struct FolderLock {
    file: File,
    path: PathBuf,
    pub(crate) enforced: bool,
}

impl FolderLock {
    /// `None` if it is taken.
    pub(crate) fn take(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(LOCK);
        loop {
            let file = File::options().append(true).create(true).open(&path).map_err(Error::io(folder))?;
            let enforced = match file.try_lock() {
                Ok(()) => true,
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) if cause.kind() == ErrorKind::Unsupported => false,
                Err(TryLockError::Error(cause)) => return Err(Error::Io { path, cause }),
            };
            // The last holder may have removed the file since it was opened here.
            if is_at(&file, &path) {
                return Ok(Some(Self { file, path, enforced }));
            }
        }
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if cfg!(unix) && is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let identity = |found: std::io::Result<fs::Metadata>| found.ok().map(|file| (file.dev(), file.ino()));
    identity(file.metadata()) == identity(path.metadata())
}

/// The file is never removed there.
#[cfg(not(unix))]
fn is_at(_: &File, _: &Path) -> bool {
    true
}
