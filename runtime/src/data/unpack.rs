//! Opens a data file so that it can be read again and out of order. A pipe, a compressed file and UTF-16 are first
//! copied, as plain UTF-8, to a temporary file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use super::entries::temporary;
use crate::base::text;
use crate::{Error, Result};

/// The largest window that `zstd --long` writes.
const WINDOW_BITS: u32 = 31;

pub(super) fn open(path: &Path) -> Result<File> {
    let io = Error::io(path);
    let mut file = File::open(path).map_err(&io)?;
    if !file.metadata().map_err(&io)?.is_file() {
        file = copy(file, &io)?;
    }
    let damaged = |cause| Error::file(path, format!("cannot decompress it ({cause}); is it cut short?"));
    file = match head(&file).map_err(&io)?[..] {
        [0x1f, 0x8b, ..] => copy(flate2::read::MultiGzDecoder::new(file), damaged)?,
        // `pzstd` starts with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::new(file).map_err(&io)?;
            decoder.window_log_max(WINDOW_BITS).map_err(&io)?;
            copy(decoder, damaged)?
        }
        _ => file,
    };
    match head(&file).map_err(&io)?[..] {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => copy(text::as_utf8(file), &io),
        _ => Ok(file),
    }
}

/// The first bytes of a file that stands at its start, and is left there.
pub(super) fn head(mut file: &File) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    file.take(256).read_to_end(&mut head)?;
    file.rewind().map(|()| head)
}

fn copy(from: impl Read, unreadable: impl Fn(io::Error) -> Error) -> Result<File> {
    let mut from = BufReader::with_capacity(1 << 18, from);
    let mut to = tempfile::tempfile().map_err(temporary)?;
    loop {
        let block = from.fill_buf().map_err(&unreadable)?;
        if block.is_empty() {
            return to.rewind().map(|()| to).map_err(temporary);
        }
        let count = to.write(block).map_err(temporary)?;
        from.consume(count);
    }
}

/// Why a file that starts so is not read.
pub(super) fn foreign_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            Some("the file is a ZIP archive or a workbook; unpack it, or save the sheet as CSV")
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]
        | [4, 0x22, 0x4d, 0x18, ..] => {
            Some("the file is compressed, but not with gzip or zstd; decompress it first")
        }
        _ if head.contains(&0) => Some(
            "the file has a NUL byte near its start: it is binary, an archive, UTF-32 or unmarked UTF-16; save it as UTF-8",
        ),
        _ => None,
    }
}
