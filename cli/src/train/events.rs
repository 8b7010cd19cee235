//! TensorBoard's event files: TFRecord frames, each around an `Event` in Protocol Buffers' wire format.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use prost::{Message, Oneof};
use serde_json::{Map, Value};

use super::log::Record;

const PREFIX: &str = "events.out.tfevents.";
const ENDING: &str = ".shardwright";
const HIDDEN: &str = "replaced.events.";

/// A frame has its length and that length's checksum before the event, and the event's checksum after it.
const BEFORE: usize = 12;
const AFTER: usize = 4;

/// The fields that we write of TensorFlow's `event.proto` and `summary.proto`. One that is `optional` is written even as zero.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, optional, tag = "2")]
    step: Option<u64>,
    #[prost(oneof = "Contents", tags = "3, 5, 7")]
    contents: Option<Contents>,
}

#[derive(Oneof)]
enum Contents {
    #[prost(string, tag = "3")]
    FileVersion(String),
    #[prost(message, tag = "5")]
    Summary(Summary),
    #[prost(message, tag = "7")]
    SessionLog(SessionLog),
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    scalars: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

const START: SessionLog = SessionLog { status: 1 };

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
        events.append(0, Contents::FileVersion("brain.Event:2".into()))?;
        events.append(first, Contents::SessionLog(START))?;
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
        let mut scalars = Vec::new();
        for (key, value) in keys {
            let Some(number) = value.as_f64() else { continue };
            let tag =
                key.strip_prefix("eval_").map_or_else(|| format!("train/{key}"), |key| format!("eval/{key}"));
            scalars.push(Scalar { tag, value: Some(number as f32) });
        }
        self.append(step, Contents::Summary(Summary { scalars }))
    }

    fn append(&mut self, step: u64, contents: Contents) -> Result<()> {
        let wall_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        let frame = frame(&Event { wall_time, step: Some(step), contents: Some(contents) });
        self.file.write_all(&frame).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn frame(event: &Event) -> Vec<u8> {
    let event = event.encode_to_vec();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

/// Ends one of our own files before its first event of step `first` or later.
fn cut(path: &Path, first: u64) -> std::io::Result<()> {
    let (bytes, mut kept) = (fs::read(path)?, 0);
    let earlier_frame = |rest: &[u8]| {
        let length = usize::try_from(u64::from_le_bytes(*rest.first_chunk()?)).ok()?;
        let frame = rest.get(..length.checked_add(BEFORE + AFTER)?)?;
        (Event::decode(&frame[BEFORE..][..length]).ok()?.step? < first).then_some(frame.len())
    };
    while let Some(length) = earlier_frame(&bytes[kept..]) {
        kept += length;
    }
    File::options().write(true).open(path)?.set_len(kept as u64)
}

/// CRC-32C, masked as TFRecord masks it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_has_tensorboards_bytes() {
        let scalars = vec![Scalar { tag: "a".into(), value: Some(0.0) }];
        let event =
            Event { wall_time: 1.0, step: Some(0), contents: Some(Contents::Summary(Summary { scalars })) };
        let hex: String = frame(&event).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, "1700000000000000e7cef81e09000000000000f03f10002a0a0a080a0161150000000098ec60b1");
    }
}
