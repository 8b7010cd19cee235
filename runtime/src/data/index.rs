//! One pass over a data file finds its format, and notes where each document lies and what it holds. No record is parsed.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::digest::Digest;
use super::entries::{Entries, Entry, EntryWriter, Shared};
use super::passages::Passages;
use super::{array, megatron, parquet};
use crate::{Error, Result, text};

const NO_EXAMPLES: &str = "the file holds no examples";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// JSON objects: lines, the elements of an array, or the rows of a table.
    Records,
    Text,
    Ids(megatron::Ids),
}

#[derive(Debug)]
pub(super) struct Index {
    pub(super) path: PathBuf,
    pub(super) format: Format,
    /// The SHA-256 of the file as UTF-8, or of an array's objects or a table's rows, in hexadecimal.
    pub(super) digest: String,
    file: Arc<Shared>,
    entries: Entries,
}

impl Index {
    pub(super) fn new(
        path: &Path,
        format: Format,
        digest: Digest,
        file: Arc<Shared>,
        entries: EntryWriter,
    ) -> Result<Self> {
        let (digest, entries) = (digest.finish(), entries.finish()?);
        match entries.len {
            0 => Err(Error::file(path, NO_EXAMPLES)),
            _ => Ok(Self { path: path.into(), format, digest, file, entries }),
        }
    }

    pub(super) fn build(path: &Path, seq: usize) -> Result<Self> {
        if let Some([bin, idx]) = megatron::pair(path) {
            return megatron::index(&bin, &idx);
        }
        let mut reader = BufReader::new(open_utf8(path)?);
        let head = reader.fill_buf().map_err(Error::io(path))?;
        if parquet::is_parquet(head) {
            return parquet::index(path, reader.into_inner());
        }
        if let Some(cause) = foreign_format(head) {
            return Err(Error::file(path, cause));
        }
        Self::of_text(path, Arc::new(Shared::File(reader.into_inner())), seq)
    }

    /// Of JSON or plain text, in UTF-8.
    fn of_text(path: &Path, file: Arc<Shared>, seq: usize) -> Result<Self> {
        let mut reader = BufReader::with_capacity(1 << 20, file.reader(0));
        let head = reader.fill_buf().map_err(Error::io(path))?;
        let mut start = if head.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        let is_array = is_array(path, &head[start as usize..]);
        reader.consume(start as usize);

        let (mut entries, mut digest) = (EntryWriter::default(), Digest::default());
        if is_array {
            array::objects(path, reader, start, |start, line, object| {
                digest.update(object);
                entries.push(Entry::new(start, line, object))
            })?;
            return Self::new(path, Format::Records, digest, file, entries);
        }
        let (mut format, mut passages, mut buffer) = (None, Passages::new(start, seq), Vec::new());
        for line in 1.. {
            buffer.clear();
            if reader.read_until(b'\n', &mut buffer).map_err(Error::io(path))? == 0 {
                break;
            }
            digest.update(&buffer);
            let is_blank = buffer[0] != b'{' && utf8(&buffer).is_ok_and(|text| text.trim().is_empty());
            if !is_blank && *format.get_or_insert_with(|| detect(path, &buffer)) == Format::Records {
                entries.push(Entry::new(start, line, &buffer))?;
            }
            if format != Some(Format::Records) {
                let text = utf8(&buffer).map_err(|cause| Error::Data { path: path.into(), line, cause })?;
                passages.push(text, line)?;
            }
            start += buffer.len() as u64;
        }
        let format = format.ok_or_else(|| Error::file(path, NO_EXAMPLES))?;
        let entries = if format == Format::Text { passages.finish()? } else { entries };
        Self::new(path, format, digest, file, entries)
    }

    /// The passages of plain text depend on `seq`.
    pub(super) fn for_seq(self: &Arc<Self>, seq: usize) -> Result<Arc<Self>> {
        match self.format {
            Format::Text => Self::of_text(&self.path, self.file.clone(), seq).map(Arc::new),
            Format::Records | Format::Ids(_) => Ok(self.clone()),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len
    }

    /// Of all its documents.
    pub(super) fn bytes(&self) -> u64 {
        self.entries.bytes
    }

    /// A document's first line, and its bytes. A file that has changed is an [`Error::File`], and never a bad record.
    pub(super) fn read(&self, number: usize) -> Result<(u64, Vec<u8>)> {
        let Entry { start, bytes, line, checksum, is_fault } = self.entries.get(number)?;
        let is_intact = |bytes: &[u8]| match self.format {
            Format::Ids(ids) => ids.is_unchanged(&self.file),
            Format::Records | Format::Text => crc32fast::hash(bytes) == checksum,
        };
        match self.file.read(start, bytes) {
            Ok(bytes) if is_fault => Err(Error::Data {
                path: self.path.clone(),
                line,
                cause: String::from_utf8_lossy(&bytes).into(),
            }),
            Ok(bytes) if is_intact(&bytes) => Ok((line, bytes)),
            Err(cause) if cause.kind() != std::io::ErrorKind::UnexpectedEof => {
                Err(Error::io(&self.path)(cause))
            }
            Ok(_) | Err(_) => {
                let cause = format!(
                    "the file has changed since it was opened, as line {line} shows; \
                     put it back as it was to resume, or start a new run"
                );
                Err(Error::file(&self.path, cause))
            }
        }
    }
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes)
        .map_err(|error| format!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1))
}

/// UTF-16 is converted once, into a temporary file.
fn open_utf8(path: &Path) -> Result<File> {
    let io = Error::io(path);
    let mut reader = BufReader::new(open_seekable(path).map_err(&io)?);
    let mut file = if text::is_utf16(reader.fill_buf().map_err(&io)?) {
        let mut copy = BufWriter::new(tempfile::tempfile().map_err(Error::io(&std::env::temp_dir()))?);
        text::utf16_to_utf8(path, reader, &mut copy)?;
        copy.into_inner().map_err(|error| Error::io(&std::env::temp_dir())(error.into_error()))?
    } else {
        reader.into_inner()
    };
    file.rewind().map_err(&io)?;
    Ok(file)
}

/// A pipe is copied to a temporary file, since documents are read again and out of order.
fn open_seekable(path: &Path) -> std::io::Result<File> {
    let mut file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    std::io::copy(&mut file, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

fn foreign_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => {
            Some("the file is compressed; decompress it first")
        }
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            Some("the file is Arrow; save the data set with `to_parquet` or `to_json`")
        }
        _ if head.iter().take(256).any(|&byte| byte == 0) => Some(
            "the file has a NUL byte near its start: it is binary, UTF-32 or unmarked UTF-16; save it as UTF-8",
        ),
        _ => None,
    }
}

fn has_json_name(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str()).unwrap_or("").to_lowercase();
    matches!(extension.as_str(), "jsonl" | "ndjson" | "json")
}

fn starts_object(text: &[u8]) -> bool {
    text.trim_ascii_start().strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""))
}

fn is_array(path: &Path, head: &[u8]) -> bool {
    head.trim_ascii_start().strip_prefix(b"[").is_some_and(|rest| has_json_name(path) || starts_object(rest))
}

/// By the name where it says JSON. Otherwise by the first line, so that JSON is never trained on as prose.
fn detect(path: &Path, first_line: &[u8]) -> Format {
    if has_json_name(path) || starts_object(String::from_utf8_lossy(first_line).trim_start().as_bytes()) {
        Format::Records
    } else {
        Format::Text
    }
}
