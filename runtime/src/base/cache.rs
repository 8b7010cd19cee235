//! Compiled kernels and tuned choices on disk. An entry appears whole or not at all, and a damaged one is a miss.

use std::env;
use std::io::Write;
use std::path::PathBuf;

use sha2::{Digest, Sha256};

use crate::base::error::DeviceError;

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self, DeviceError> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        let folder = variable("SHARDWRIGHT_CACHE").or_else(|| Some(user()?.join("shardwright")));
        let missing = || {
            DeviceError::Failed("there is no home folder for the kernel cache; set SHARDWRIGHT_CACHE".into())
        };
        Ok(Cache { folder: folder.ok_or_else(missing)? })
    }

    pub fn folder(&self) -> &PathBuf {
        &self.folder
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("v1-{:x}", Sha256::digest(key)))
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let file = std::fs::read(self.path(key)).ok()?;
        let (checksum, value) = file.split_at_checked(32)?;
        (checksum == &Sha256::digest(value)[..]).then(|| value.to_vec())
    }

    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), DeviceError> {
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&Sha256::digest(value))?;
            file.write_all(value)?;
            file.persist(self.path(key))?;
            Ok(())
        };
        write().map_err(|error| {
            let folder = self.folder.display();
            DeviceError::Failed(format!(
                "cannot write the kernel cache in {folder}: {error}; set SHARDWRIGHT_CACHE"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: folder.path().join("new") };
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"cubin").unwrap();
        assert_eq!(cache.get("key").as_deref(), Some(&b"cubin"[..]));
        assert_eq!(cache.get("other"), None);

        let whole = std::fs::read(cache.path("key")).unwrap();
        for length in [0, 20, whole.len() - 1] {
            std::fs::write(cache.path("key"), &whole[..length]).unwrap();
            assert_eq!(cache.get("key"), None);
        }
    }
}
