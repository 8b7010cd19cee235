//! Finds damage in a checkpoint before any of it is used. The manifest lists each file's length and CRC-32, and ends
//! with its own. CRC-32 is many times faster than a disk, and the aim is to catch accidents.

use std::collections::BTreeMap;
use std::path::Path;

use crc32fast::Hasher;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::files::tensors::map;
use crate::{Error, Result};

/// The bytes that one thread sums at a time.
const PIECE: usize = 1 << 22;
const SEAL_KEY: &str = ",\n  \"crc32\": ";

pub(crate) type Files = BTreeMap<String, Checksum>;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Checksum {
    bytes: u64,
    crc32: u32,
    /// The file is of weights, and one is a NaN or an infinity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) non_finite: bool,
}

impl Checksum {
    pub(crate) fn new(bytes: u64, crc32: u32) -> Self {
        Self { bytes, crc32, non_finite: false }
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        let piece = |piece: &[u8]| {
            let mut hasher = Hasher::new();
            hasher.update(piece);
            hasher
        };
        let whole = bytes.par_chunks(PIECE).map(piece).reduce(Hasher::new, |mut left, right| {
            left.combine(&right);
            left
        });
        Self::new(bytes.len() as u64, whole.finalize())
    }

    pub(crate) fn verify(&self, path: &Path) -> Result<()> {
        if !path.try_exists().map_err(Error::io(path))? {
            return Err(damaged(path, "this file is missing"));
        }
        let contents = map(path)?;
        if contents.len() as u64 != self.bytes {
            let (found, saved) = (contents.len(), self.bytes);
            return Err(damaged(path, &format!("this file has {found} bytes, but {saved} were saved")));
        }
        match Self::of(&contents).crc32 == self.crc32 {
            true => Ok(()),
            false => Err(damaged(path, "this file's checksum does not match")),
        }
    }
}

pub(crate) fn damaged(path: &Path, cause: &str) -> Error {
    Error::file(path, format!("the checkpoint is damaged or was edited: {cause}; restore it from a copy"))
}

/// Adds a last key to a pretty-printed object. It sums the text before it, so it does not depend on how a later
/// version would print the same values.
pub(crate) fn seal(object: &str) -> String {
    sealed(object.strip_suffix("\n}").expect("a manifest is an object with keys"))
}

pub(crate) fn is_sealed(text: &str) -> bool {
    text.rsplit_once(SEAL_KEY).is_some_and(|(before, _)| sealed(before) == text)
}

fn sealed(before: &str) -> String {
    format!("{before}{SEAL_KEY}{}\n}}\n", crc32fast::hash(before.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_sum_to_the_standard_crc() {
        assert_eq!(Checksum::of(b"123456789").crc32, 0xcbf4_3926);
        let long: Vec<_> = (0..2 * PIECE + 5).map(|at| (at % 251) as u8).collect();
        assert_eq!(Checksum::of(&long).crc32, crc32fast::hash(&long));
    }

    #[test]
    fn any_changed_byte_breaks_a_seal() {
        let text = seal("{\n  \"step\": 12\n}");
        assert!(is_sealed(&text) && serde_json::from_str::<serde_json::Value>(&text).is_ok());
        for at in 0..text.len() {
            let mut bytes = text.clone().into_bytes();
            bytes[at] ^= 1;
            assert!(!is_sealed(str::from_utf8(&bytes).unwrap()), "{at}");
        }
    }
}
