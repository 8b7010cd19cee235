//! One pass over a data file finds its format, and notes where each document lies and what it holds. No record is parsed.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::digest::Digest;
use super::entries::{Entries, Entry, EntryWriter, Reader, Shared};
use super::passages::Passages;
use super::{DataOptions, array, arrow, csv, files, frame, megatron, parquet, unpack};
use crate::{Error, Result};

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

    pub(super) fn build(path: &Path, seq: usize, options: &DataOptions) -> Result<Self> {
        if let Some([bin, idx]) = megatron::pair(path) {
            return megatron::index(&bin, &idx);
        }
        let file = unpack::open(path)?;
        let head = unpack::head(&file).map_err(Error::io(path))?;
        if parquet::is_parquet(&head) {
            return parquet::index(path, file, options);
        }
        if arrow::is_arrow(&head) {
            return arrow::index(path, file, &head, options);
        }
        if let Some(cause) = unpack::foreign_format(&head) {
            return Err(Error::file(path, cause));
        }
        if matches!(&*files::ending(path), "parquet" | "arrow")
            && !starts_object(&head)
            && !options.is_old_run()
        {
            return Err(Error::file(
                path,
                "this is not what its name says; if Git LFS holds it, run `git lfs pull`",
            ));
        }
        let file = Arc::new(Shared::File(file));
        let (mut reader, start) = text_of(path, &file)?;
        let head = reader.fill_buf().map_err(Error::io(path))?;
        let index = if is_array(path, head) || (spans_lines(path, head) && !options.is_old_run()) {
            let (mut entries, mut digest) = (EntryWriter::default(), Digest::default());
            array::objects(path, reader, start, |start, line, object| {
                digest.update(object);
                entries.push(Entry::new(start, line, object))
            })?;
            Self::new(path, Format::Records, digest, file, entries)?
        } else if !starts_object(head)
            && !options.is_old_run()
            && let Some(dialect) = csv::dialect(path, head, options)
        {
            return csv::index(path, &file, start, dialect, options);
        } else {
            Self::of_lines(path, file.clone(), seq)?
        };
        if index.format == Format::Records { frame::unfold(index, options) } else { Ok(index) }
    }

    /// Of JSON Lines or plain text.
    fn of_lines(path: &Path, file: Arc<Shared>, seq: usize) -> Result<Self> {
        let (mut reader, mut start) = text_of(path, &file)?;
        let (mut entries, mut digest) = (EntryWriter::default(), Digest::default());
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
            Format::Text => Self::of_lines(&self.path, self.file.clone(), seq).map(Arc::new),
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

/// A reader of what follows any byte-order mark, and where that starts.
fn text_of<'a>(path: &Path, file: &'a Shared) -> Result<(BufReader<Reader<'a>>, u64)> {
    let mut reader = BufReader::with_capacity(1 << 20, file.reader(0));
    let has_mark = reader.fill_buf().map_err(Error::io(path))?.starts_with("\u{feff}".as_bytes());
    let start = if has_mark { 3 } else { 0 };
    reader.consume(start);
    Ok((reader, start as u64))
}

fn has_json_name(path: &Path) -> bool {
    matches!(&*files::ending(path), "jsonl" | "ndjson" | "json")
}

/// Whether the first object is indented over several lines.
fn spans_lines(path: &Path, head: &[u8]) -> bool {
    let first = head.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
    first.trim_ascii() == b"{" && (has_json_name(path) || starts_object(head))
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
