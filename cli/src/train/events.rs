//! TensorBoard's event files: TFRecord frames, each around an `Event` in Protocol Buffers' wire format.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::log::Record;

const PREFIX: &str = "events.out.tfevents.";
const ENDING: &str = ".shardwright";
const HIDDEN: &str = "replaced.events.";

// The numbers of `Event`'s fields.
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;

pub struct Events {
    path: PathBuf,
    file: File,
}

impl Events {
    pub fn exist_in(folder: &Path) -> bool {
        let mut entries = folder.read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
    }

    /// Starts a new file for the steps from `first` on. TensorBoard's default loader reads no restart marker, so a new
    /// run hides the earlier files under other names, and a resumed one cuts the steps that were never saved.
    pub fn open(folder: &Path, first: u64) -> Result<Self> {
        for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let done = match name.strip_prefix(PREFIX) {
                Some(rest) if first == 1 => fs::rename(&path, path.with_file_name(format!("{HIDDEN}{rest}"))),
                Some(rest) if rest.ends_with(ENDING) => cut(&path, first),
                _ => Ok(()),
            };
            done.with_context(|| format!("cannot write {}", path.display()))?;
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        // Files are read in the order of their names.
        let path = folder.join(format!("{PREFIX}{:010}.{:09}{ENDING}", now.as_secs(), now.subsec_nanos()));
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let mut events =
            Self { file: file.with_context(|| format!("cannot write {}", path.display()))?, path };
        events.append(0, FILE_VERSION, b"brain.Event:2")?;
        // The status, which is field 1, is START.
        events.append(first, SESSION_LOG, &[1 << 3, 1])?;
        Ok(events)
    }

    /// Each number of the log's line, as a scalar.
    pub fn write(&mut self, record: &Record) -> Result<()> {
        let Value::Object(mut line) = serde_json::to_value(record)? else {
            unreachable!("a record has keys")
        };
        line.retain(|key, _| key != "step" && !key.starts_with("initial_"));
        self.write_scalars(record.step, &line)
    }

    pub fn write_scalars(&mut self, step: u64, keys: &Map<String, Value>) -> Result<()> {
        let mut summary = Vec::new();
        for (key, value) in keys {
            let Some(number) = value.as_f64() else { continue };
            let tag =
                key.strip_prefix("eval_").map_or_else(|| format!("train/{key}"), |key| format!("eval/{key}"));
            let scalar =
                [&nested(1, tag.as_bytes())[..], &[2 << 3 | 5], &(number as f32).to_le_bytes()].concat();
            summary.extend(nested(1, &scalar));
        }
        self.append(step, SUMMARY, &summary)
    }

    fn append(&mut self, step: u64, field: u8, contents: &[u8]) -> Result<()> {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let event =
            [&[1 << 3 | 1][..], &time.to_le_bytes(), &[2 << 3], &varint(step), &nested(field, contents)]
                .concat();
        let length = (event.len() as u64).to_le_bytes();
        let frame = [&length[..], &checksum(&length), &event, &checksum(&event)].concat();
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Ends one of our own files before its first event of step `first` or later.
fn cut(path: &Path, first: u64) -> std::io::Result<()> {
    let (bytes, mut kept) = (fs::read(path)?, 0);
    // A frame has 12 bytes before its event and 4 after, and an event has 10 before its step.
    let frame = |rest: &[u8]| {
        let length = usize::try_from(u64::from_le_bytes(*rest.first_chunk()?)).ok()?.checked_add(16)?;
        let step = rest.get(..length)?.get(22..)?;
        let digits = &step[..=step.iter().position(|byte| byte & 0x80 == 0)?];
        (digits.iter().rfold(0, |step, &byte| step << 7 | u64::from(byte & 0x7f)) < first).then_some(length)
    };
    while let Some(length) = frame(&bytes[kept..]) {
        kept += length;
    }
    File::options().write(true).open(path)?.set_len(kept as u64)
}

/// A field that holds a string or a message.
fn nested(field: u8, contents: &[u8]) -> Vec<u8> {
    [&[field << 3 | 2][..], &varint(contents.len() as u64), contents].concat()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// CRC-32C, masked as TFRecord masks it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    let crc = !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encodings_have_their_published_values() {
        assert_eq!(
            checksum(b"123456789"),
            0xe306_9283_u32.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        );
        assert_eq!([varint(0), varint(127), varint(300)], [vec![0], vec![127], vec![0xac, 0x02]]);
    }
}
