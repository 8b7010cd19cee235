//! Megatron-LM's indexed data sets: a .bin of token ids, and an .idx that cuts it into sequences and documents.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::digest::Digest;
use super::entries::{Entry, EntryWriter, Shared};
use super::index::{Format, Index};
use crate::{Error, Result};

const MAGIC: &[u8] = b"MMIDIDX\0\0";
const HEADER_BYTES: usize = 34;
/// A .bin can be too long to read before a run, so its digest covers this many samples of 4 KiB.
const SAMPLES: u64 = 64;

/// The integer type of a .bin, and when it was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ids {
    bytes: usize,
    signed: bool,
    modified: Option<SystemTime>,
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

impl Ids {
    /// A .bin is not read through on opening, so its documents have no checksums.
    pub(super) fn is_unchanged(self, bin: &Shared) -> bool {
        matches!(bin, Shared::File(file) if modified(file) == self.modified)
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Result<Vec<u32>, String> {
        let id = |(at, bytes): (usize, &[u8])| {
            let mut word = [if self.signed && bytes[self.bytes - 1] >= 0x80 { 0xff } else { 0 }; 8];
            word[..self.bytes].copy_from_slice(bytes);
            let id = i64::from_le_bytes(word);
            u32::try_from(id).map_err(|_| format!("token {at} is {id}, which is not a token id"))
        };
        bytes.chunks_exact(self.bytes).enumerate().map(id).collect()
    }
}

/// The .bin and the .idx, if `path` names either of them or their common prefix.
pub(super) fn pair(path: &Path) -> Option<[PathBuf; 2]> {
    const ENDINGS: [&str; 2] = ["bin", "idx"];
    if path.extension().is_some_and(|ending| ENDINGS.iter().any(|own| ending == *own)) {
        return Some(ENDINGS.map(|ending| path.with_extension(ending)));
    }
    let pair = ENDINGS.map(|ending| {
        let mut name = path.as_os_str().to_owned();
        name.extend([".".as_ref(), std::ffi::OsStr::new(ending)]);
        PathBuf::from(name)
    });
    (!path.exists() && pair.iter().any(|path| path.exists())).then_some(pair)
}

/// A document's number, from 1, stands for its line.
pub(super) fn index(bin: &Path, idx: &Path) -> Result<Index> {
    let open = |path: &Path| {
        let file = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        file.map_err(|cause| Error::file(path, format!("{cause}; Megatron's data is a .bin with its .idx")))
    };
    let ((bin_bytes, tokens), (idx_bytes, mut file)) = (open(bin)?, open(idx)?);
    let damaged = |why: &str| Error::file(idx, format!("{why}; is it cut short, or of another .bin?"));
    let mut header = [0; HEADER_BYTES];
    let word = |header: &[u8], at: usize| u64::from_le(bytemuck::pod_read_unaligned(&header[at..at + 8]));
    if file.read_exact(&mut header).is_err() || !header.starts_with(MAGIC) || word(&header, 9) != 1 {
        return Err(Error::file(
            idx,
            "this is not version 1 of the index that Megatron's preprocess_data.py writes",
        ));
    }
    let (bytes, signed) = match header[17] {
        1 => (1, false),
        2 => (1, true),
        3 => (2, true),
        4 => (4, true),
        5 => (8, true),
        8 => (2, false),
        code => {
            return Err(Error::file(
                idx,
                format!("the data has type {code}, which is not one of the integers"),
            ));
        }
    };
    let (sequences, bounds) = (word(&header, 18), word(&header, 26));
    match (HEADER_BYTES as u128 + 12 * u128::from(sequences) + 8 * u128::from(bounds)).cmp(&idx_bytes.into())
    {
        std::cmp::Ordering::Equal => {}
        std::cmp::Ordering::Greater => return Err(damaged("the file is shorter than its header says")),
        std::cmp::Ordering::Less => {
            return Err(Error::file(idx, "more follows the index; multimodal data is not read"));
        }
    }

    // The three arrays are read side by side: each sequence's length and offset, and each document's first sequence.
    let array = |start: u64, size: usize| -> Result<_> {
        let mut reader = BufReader::new(open(idx)?.1);
        reader.seek(SeekFrom::Start(HEADER_BYTES as u64 + start)).map_err(Error::io(idx))?;
        Ok(move || {
            let mut word = [0; 8];
            reader.read_exact(&mut word[..size]).map(|()| u64::from_le_bytes(word)).map_err(Error::io(idx))
        })
    };
    let (mut length, mut offset, mut bound) =
        (array(0, 4)?, array(4 * sequences, 8)?, array(12 * sequences, 8)?);
    let (mut entries, mut digest, mut sequence, mut end) = (EntryWriter::default(), Digest::default(), 0, 0);
    for line in 0..bounds {
        let (start, next) = (end, bound()?);
        if next < sequence || next > sequences || (line == 0 && next > 0) {
            return Err(damaged(&format!("document {line} ends at sequence {next}, out of order")));
        }
        for sequence in sequence..next {
            if offset()? != end {
                return Err(damaged(&format!(
                    "sequence {sequence} does not start where the one before ends"
                )));
            }
            end += length()? * bytes as u64;
            if end > bin_bytes {
                return Err(Error::file(bin, "the file is shorter than its .idx says; is it cut short?"));
            }
        }
        sequence = next;
        if line > 0 {
            digest.update(&end.to_le_bytes());
            entries.push(Entry { bytes: (end - start) as usize, ..Entry::new(start, line, &[]) })?;
        }
    }
    if (sequence, end) != (sequences, bin_bytes) {
        return Err(damaged(&format!("its documents cover {end} bytes, and the .bin has {bin_bytes}")));
    }
    let (ids, tokens) = (Ids { bytes, signed, modified: modified(&tokens) }, Shared::File(tokens));
    for sample in 0..SAMPLES {
        let start = bin_bytes / SAMPLES * sample;
        digest.update(&tokens.read(start, (bin_bytes - start).min(4096) as usize).map_err(Error::io(bin))?);
    }
    Index::new(bin, Format::Ids(ids), digest, Arc::new(tokens), entries)
}
