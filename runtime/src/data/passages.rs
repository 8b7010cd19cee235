//! Cuts plain text into passages: at the start of a line, or within a very long line, before a space. Checkpoints rely
//! on these exact cuts.

use super::entries::{Entry, EntryWriter};
use crate::Result;

/// A passage has about this many bytes for each place in a row: some sixteen rows.
const BYTES_PER_PLACE: usize = 64;

pub(super) struct Passages {
    entries: EntryWriter,
    last: Entry,
    target: usize,
    /// Of the last passage. A line break counts as one byte, so that CRLF gives the same passages.
    length: usize,
}

impl Passages {
    pub(super) fn new(start: u64, seq: usize) -> Self {
        let target = seq.saturating_mul(BYTES_PER_PLACE);
        Self { entries: EntryWriter::default(), last: Entry::new(start, 1, &[]), target, length: 0 }
    }

    pub(super) fn finish(mut self) -> Result<EntryWriter> {
        self.entries.push(self.last).map(|()| self.entries)
    }

    pub(super) fn push(&mut self, mut text: &str, line: u64) -> Result<()> {
        let trailing_spaces = text.len() - text.trim_end().len();
        let mut cut = self.length >= self.target && trailing_spaces < text.len();
        while !text.is_empty() {
            if cut {
                self.entries.push(self.last)?;
                (self.last, self.length) =
                    (Entry::new(self.last.start + self.last.bytes as u64, line, &[]), 0);
            }
            let mut take = text.len();
            if text.len().saturating_sub(trailing_spaces) / 2 > self.target {
                let from = (self.target..).find(|&at| text.is_char_boundary(at)).unwrap_or(take);
                take = from + text[from..].bytes().take(self.target / 2).position(|b| b == b' ').unwrap_or(0);
            }
            let mut checksum = crc32fast::Hasher::new_with_initial(self.last.checksum);
            checksum.update(&text.as_bytes()[..take]);
            (self.last.bytes, self.last.checksum) = (self.last.bytes + take, checksum.finalize());
            self.length += take - usize::from(text[..take].ends_with("\r\n"));
            (text, cut) = (&text[take..], true);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looking for the end of the text at each of its 60,000 cuts would pass over all the spaces each time.
    #[test]
    fn a_lines_trailing_spaces_go_with_its_last_passage() {
        let (mut passages, spaces) = (Passages::new(0, 1), 4 << 20);
        passages.push(&("x".repeat(64 * 60_000) + &" ".repeat(spaces)), 1).unwrap();
        let entries = passages.finish().unwrap().finish().unwrap();
        assert_eq!((entries.len, entries.get(59_998).unwrap().bytes), (59_999, 128 + spaces));
    }
}
