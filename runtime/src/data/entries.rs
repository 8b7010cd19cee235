//! Where each document of a file lies. A long list is kept in a temporary file, so that memory does not grow with it.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use tempfile::{SpooledData, SpooledTempFile};

use crate::{Error, Result};

const IN_MEMORY_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) start: u64,
    pub(super) bytes: usize,
    pub(super) line: u64,
    /// The CRC-32 of the bytes when the file was opened.
    pub(super) checksum: u32,
    /// Whether the bytes say why a table's row cannot be read, in the row's place.
    pub(super) is_fault: bool,
}

impl Entry {
    pub(super) fn new(start: u64, line: u64, bytes: &[u8]) -> Self {
        Self { start, bytes: bytes.len(), line, checksum: crc32fast::hash(bytes), is_fault: false }
    }
}

type Words = [u64; 4];

#[derive(Default)]
pub(super) struct EntryWriter {
    spool: Spool,
    len: usize,
    bytes: u64,
}

impl EntryWriter {
    pub(super) fn push(&mut self, Entry { start, bytes, line, checksum, is_fault }: Entry) -> Result<()> {
        (self.len, self.bytes) = (self.len + 1, self.bytes + bytes as u64);
        let marks = u64::from(checksum) | u64::from(is_fault) << 32;
        self.spool.write(bytemuck::bytes_of::<Words>(&[start, bytes as u64, line, marks]))
    }

    pub(super) fn finish(self) -> Result<Entries> {
        Ok(Entries { file: self.spool.finish()?, len: self.len, bytes: self.bytes })
    }
}

#[derive(Debug)]
pub(super) struct Entries {
    file: Shared,
    pub(super) len: usize,
    /// Of all the documents.
    pub(super) bytes: u64,
}

impl Entries {
    pub(super) fn get(&self, number: usize) -> Result<Entry> {
        let size = size_of::<Words>();
        let bytes = self.file.read(number as u64 * size as u64, size).map_err(temporary)?;
        let [start, bytes, line, marks]: Words = bytemuck::pod_read_unaligned(&bytes);
        Ok(Entry { start, bytes: bytes as usize, line, checksum: marks as u32, is_fault: marks >> 32 != 0 })
    }
}

/// Bytes that go to a temporary file once there are many.
pub(super) struct Spool {
    file: BufWriter<SpooledTempFile>,
    pub(super) len: u64,
}

impl Default for Spool {
    fn default() -> Self {
        Self { file: BufWriter::new(SpooledTempFile::new(IN_MEMORY_BYTES)), len: 0 }
    }
}

impl Spool {
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(temporary)
    }

    pub(super) fn finish(self) -> Result<Shared> {
        Ok(match self.file.into_inner().map_err(|error| temporary(error.into_error()))?.into_inner() {
            SpooledData::InMemory(bytes) => Shared::Memory(bytes.into_inner()),
            SpooledData::OnDisk(file) => Shared::File(file),
        })
    }
}

/// Bytes that several threads read at once.
#[derive(Debug)]
pub(super) enum Shared {
    Memory(Vec<u8>),
    File(File),
}

impl Shared {
    pub(super) fn reader(&self, start: u64) -> Reader<'_> {
        Reader { shared: self, at: start }
    }

    pub(super) fn read(&self, start: u64, bytes: usize) -> io::Result<Vec<u8>> {
        let mut buffer = vec![0; bytes];
        self.reader(start).read_exact(&mut buffer).map(|()| buffer)
    }
}

pub(super) struct Reader<'a> {
    shared: &'a Shared,
    at: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.shared {
            Shared::Memory(bytes) => bytes.get(self.at as usize..).unwrap_or_default().read(buffer)?,
            #[cfg(unix)]
            Shared::File(file) => std::os::unix::fs::FileExt::read_at(file, buffer, self.at)?,
            #[cfg(windows)]
            Shared::File(file) => std::os::windows::fs::FileExt::seek_read(file, buffer, self.at)?,
        };
        self.at += count as u64;
        Ok(count)
    }
}

pub(super) fn temporary(cause: io::Error) -> Error {
    let cause = format!("cannot keep a temporary file here ({cause}); set TMPDIR to a folder with room");
    Error::file(&std::env::temp_dir(), cause)
}
