//! The secret that a user's ranks share. No launcher hands out one, so it is a private file that is made on first use.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use crate::base::cache::Cache;

const VARIABLE: &str = "SHARDWRIGHT_KEY";
/// Whoever overhears a greeting can try keys at leisure.
const SHORTEST: usize = 16;

pub(super) const ADVICE: &str = "where machines share no home folder, copy rank 0's ~/.config/shardwright/key to each, \
                                 or give all ranks one SHARDWRIGHT_KEY";

#[derive(Clone)]
pub(super) struct Key {
    pub(super) secret: hmac::Key,
    /// The variable or the file.
    pub(super) source: String,
}

pub(super) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| io::Error::other("the system gives no random numbers"))?;
    Ok(bytes)
}

pub(super) fn random_text() -> io::Result<String> {
    Ok(random::<32>()?.iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Key {
    /// The home folder comes before the cache, which is often a machine's own.
    pub(super) fn find() -> Result<Self, String> {
        if let Some(text) = env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
            return Self::of(text.as_encoded_bytes(), VARIABLE);
        }
        let home = env::home_dir().map(|home| home.join(".config/shardwright"));
        Self::in_first_of(home.into_iter().chain(Cache::open().map(|cache| cache.folder().clone())))
    }

    pub(super) fn of(text: &[u8], source: &str) -> Result<Self, String> {
        let text = text.trim_ascii();
        if text.len() < SHORTEST {
            return Err(format!(
                "the ranks' key in {source} has {} characters; it needs {SHORTEST} or more, as from `openssl rand -hex 32`",
                text.len()
            ));
        }
        Ok(Key { secret: hmac::Key::new(hmac::HMAC_SHA256, text), source: source.into() })
    }

    fn in_first_of(folders: impl Iterator<Item = PathBuf>) -> Result<Self, String> {
        let mut failure = None;
        for folder in folders {
            let file = folder.join("key");
            match if file.exists() { Ok(()) } else { create(&folder, &file) } {
                Ok(()) => return Self::read(&file),
                Err(cause) => _ = failure.get_or_insert(format!("{}: {cause}", file.display())),
            }
        }
        let failure = failure.unwrap_or("there is no home folder".into());
        Err(format!("cannot make the ranks' key ({failure}); give all ranks one {VARIABLE}"))
    }

    fn read(file: &Path) -> Result<Self, String> {
        let name = file.display().to_string();
        let unreadable = |cause| format!("cannot read the ranks' key {name}: {cause}; or set {VARIABLE}");
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&file.metadata().map_err(unreadable)?) & 0o077 != 0 {
            return Err(format!(
                "other users have access to the ranks' key {name}; run `chmod 600` on it, or set {VARIABLE}"
            ));
        }
        Self::of(&fs::read(file).map_err(unreadable)?, &name)
    }
}

/// All ranks may try at once. The first key stands, and appears whole and private.
fn create(folder: &Path, file: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", random_text()?)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(file) {
        Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mark(folders: &[&Path]) -> Result<Vec<u8>, String> {
        let key = Key::in_first_of(folders.iter().map(PathBuf::from))?;
        Ok(hmac::sign(&key.secret, b"").as_ref().into())
    }

    #[test]
    fn ranks_that_start_together_make_one_key_and_another_user_gets_another() {
        let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let marks = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| mark(&[ours.path()]).unwrap())).map(|rank| rank.join().unwrap())
        });
        assert!(marks.iter().all(|one| *one == marks[0]));
        assert_eq!(ours.path().read_dir().unwrap().count(), 1);
        assert_ne!(mark(&[theirs.path()]).unwrap(), marks[0]);

        let unwritable = theirs.path().join("key/folder");
        assert_eq!(mark(&[&unwritable, ours.path()]).unwrap(), marks[0]);
        assert!(mark(&[&unwritable]).unwrap_err().ends_with("give all ranks one SHARDWRIGHT_KEY"));
    }

    #[cfg(unix)]
    #[test]
    fn a_key_that_is_short_or_open_to_others_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("key");
        mark(&[folder.path()]).unwrap();
        fs::write(&file, "secret\n").unwrap();
        assert!(mark(&[folder.path()]).unwrap_err().contains("has 6 characters"));
        fs::set_permissions(&file, std::os::unix::fs::PermissionsExt::from_mode(0o640)).unwrap();
        assert!(mark(&[folder.path()]).unwrap_err().contains("chmod 600"));
    }
}
