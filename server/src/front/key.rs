//! The key that every request must show.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use axum::http::HeaderMap;
use ring::digest::{Digest, SHA256, digest};

use crate::base::random;
use crate::base::refusal::{Answer, Kind, Refusal};

pub const KEY_VARIABLE: &str = "SHARDWRIGHT_API_KEY";
pub const KEY_FILE: &str = "key";

/// Digests are compared, so the time of a comparison says nothing of the key.
pub struct Key(Digest);

impl Key {
    pub fn new(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(
            text.starts_with("tml-") && text.len() >= 20 && text.bytes().all(|byte| byte.is_ascii_graphic()),
            "a key is `tml-`, which Tinker's client asks for, and then at least 16 letters, digits or signs"
        );
        Ok(Key(digest(&SHA256, text.as_bytes())))
    }

    /// A new file is for its owner alone.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let path = folder.join(KEY_FILE);
        let read = || {
            if !path.exists() {
                let mut file = tempfile::NamedTempFile::new_in(folder)?;
                writeln!(file, "tml-{:032x}", random())?;
                file.as_file().sync_all()?;
                file.persist_noclobber(&path)?;
            }
            Key::new(&std::fs::read_to_string(&path)?)
        };
        read().with_context(|| path.display().to_string())
    }

    pub fn check(&self, headers: &HeaderMap) -> Answer<()> {
        let bearer = headers.get("authorization").and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("Bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"Bearer ").then_some(key)
        });
        let mut shown = headers.get("x-api-key").map(|value| value.as_bytes()).into_iter().chain(bearer);
        let is_right = shown.any(|key| digest(&SHA256, key).as_ref() == self.0.as_ref());
        let cause =
            "the request lacks this server's key; `shardwright serve` says where that is when it starts";
        is_right.then_some(()).ok_or_else(|| Refusal::new(Kind::Key, cause))
    }
}
