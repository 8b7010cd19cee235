//! One repository's folder in the cache, laid out and locked as Python's client does it, so that the two share files.
//! Whatever has its final name is whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::http::{Failure, Head};
use super::is_commit;

#[derive(Debug)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    /// `kind` is `models` or `datasets`.
    pub(super) fn new(root: &Path, kind: &str, id: &str) -> Self {
        let name = format!("{kind}--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn ref_path(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }

    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.ref_path(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    /// Returns the revision's commit, which is another if some process has named one first.
    pub(super) fn name_commit(&self, revision: &str, commit: &str) -> io::Result<String> {
        let _lock = self.lock("refs")?;
        match self.commit(revision) {
            Some(earlier) => Ok(earlier),
            None => write_whole(&self.ref_path(revision), commit.as_bytes()).map(|()| commit.into()),
        }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub(super) fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_marker(commit, name).exists()
            || self.listing(commit).is_some_and(|names| !names.iter().any(|listed| listed == name))
    }

    /// A note that cannot be written only makes the next run ask again.
    pub(super) fn note_absence(&self, commit: &str, name: &str) {
        write_whole(&self.absence_marker(commit, name), b"").ok();
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".listings").join(commit)
    }

    pub(super) fn listing(&self, commit: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.listing_path(commit)).ok()?).ok()
    }

    pub(super) fn note_listing(&self, commit: &str, names: &[String]) {
        write_whole(&self.listing_path(commit), serde_json::json!(names).to_string().as_bytes()).ok();
    }

    /// Held until the file is dropped. Where the file system has no locks, each process only does the work itself.
    fn lock(&self, name: &str) -> io::Result<File> {
        let file = open_shared(&self.locks.join(format!("{name}.lock")))?;
        file.lock().ok();
        Ok(file)
    }

    /// Puts a file in the commit's snapshot. Only if no process has its contents yet does `download` complete a partial
    /// file, which outlives a failure, so that the next attempt goes on from there.
    pub(super) fn store(
        &self,
        commit: &str,
        name: &str,
        head: &Head,
        download: impl FnOnce(&File) -> Result<(), Failure>,
    ) -> Result<PathBuf, Failure> {
        let local = |cause| Failure::Final(format!("cannot write to {}: {cause}", self.folder.display()));
        let unnamed = || format!("{:x}", Sha256::digest(format!("{commit}/{name}")));
        let etag = head.etag.clone().unwrap_or_else(unnamed);
        let (path, blob) = (self.snapshot(commit).join(name), self.folder.join("blobs").join(&etag));
        let _lock = self.lock(&etag).map_err(local)?;
        if !path.exists() && !blob.exists() {
            let partial = blob.with_extension("incomplete");
            let file = open_shared(&partial).map_err(local)?;
            download(&file)?;
            if !matches(&file, head).map_err(local)? {
                fs::remove_file(&partial).map_err(local)?;
                let cause = "what came does not have the size or the checksum that the hub gives; try again";
                return Err(Failure::Final(cause.into()));
            }
            let renamed = file.sync_all().and_then(|()| fs::rename(&partial, &blob));
            renamed.or_else(|cause| if blob.exists() { Ok(()) } else { Err(cause) }).map_err(local)?;
        }
        if !path.exists() {
            let target = Path::new(&"../".repeat(1 + name.split('/').count())).join("blobs").join(&etag);
            create_parent(&path).map_err(local)?;
            // A link whose blob is gone leads to it again by now.
            let linked = symlink(&target, &path);
            linked
                .or_else(|_| if path.exists() { Ok(()) } else { fs::rename(&blob, &path) })
                .map_err(local)?;
        }
        Ok(path)
    }
}

#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;

fn matches(mut file: &File, head: &Head) -> io::Result<bool> {
    let length = file.metadata()?.len();
    if head.bytes.is_some_and(|bytes| bytes != length) {
        return Ok(false);
    }
    let Some(expected) = &head.sha256 else { return Ok(true) };
    let mut digest = Sha256::new();
    io::Seek::rewind(&mut file)?;
    io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut digest)?;
    Ok(format!("{:x}", digest.finalize()) == *expected)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn open_shared(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

/// With a file's usual permissions, since a cache may be shared.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    create_parent(path)?;
    let mut file =
        tempfile::Builder::new().make_in(path.with_file_name(""), |path| File::create_new(path))?;
    file.write_all(bytes)?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
