//! CSV and TSV. The header names the columns, and a cell is text unless its column holds lists or numbers.

use std::io::{BufReader, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};
use serde_json::{Map, Value};

use super::entries::{Shared, Spool};
use super::headings::Holds;
use super::index::{Index, utf8};
use super::table::Rows;
use super::{DataOptions, files};
use crate::base::text::parse_json;
use crate::{Error, Result};

const SEPARATORS: [u8; 4] = *b",\t;|";
/// The header may follow a title, and is looked for in this many lines.
const FIRST_LINES: usize = 16;

/// Where a table's header starts, and what stands between its cells.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    start: usize,
    line: u64,
    separator: u8,
    /// Whether a space follows each separator, as when a table is typed.
    is_spaced: bool,
}

/// A column's key. Spreadsheets have headings such as `Prompt`.
fn key(heading: &str, options: &DataOptions) -> String {
    let heading = heading.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let lower = heading.to_lowercase();
    if options.holds(heading).is_none() && options.holds(&lower).is_some() { lower } else { heading.into() }
}

/// Whether the text that starts with `head` is a table: by its name, or by a first line that can only be a header.
pub(super) fn dialect(path: &Path, head: &[u8], options: &DataOptions) -> Option<Dialect> {
    let is_named = matches!(&*files::ending(path), "csv" | "tsv");
    let (mut start, mut first) = (0, None);
    for (line, bytes) in (1..).zip(head.split_inclusive(|&byte| byte == b'\n')).take(FIRST_LINES) {
        let text = String::from_utf8_lossy(bytes.split(|&byte| byte == b'\r').next().unwrap_or(bytes));
        let keys = |separator: u8| -> Vec<_> {
            let cells =
                text.split(char::from(separator)).map(|cell| key(cell.trim().trim_matches('"'), options));
            cells.filter(|key| !key.is_empty()).collect()
        };
        let known = |keys: &[String]| keys.iter().filter(|key| options.holds(key).is_some()).count();
        let rank = |&separator: &u8| {
            let is_usual = separator == if files::ending(path) == "tsv" { b'\t' } else { b',' };
            (known(&keys(separator)), text.matches(char::from(separator)).count(), is_usual)
        };
        let separator = SEPARATORS.into_iter().max_by_key(rank)?;
        let is_spaced =
            text.split(char::from(separator)).skip(1).map(|cell| cell.starts_with(' ')).min() == Some(true);
        let (keys, here) = (keys(separator), Dialect { start, line, separator, is_spaced });
        if !is_named {
            let are_names = keys.iter().all(|key| key.chars().all(|c| c.is_alphanumeric() || c == '_'));
            return (known(&keys) > 1 && are_names).then_some(here);
        }
        if known(&keys) > 0 {
            return Some(here);
        }
        // A title or a comment has one cell; what has more is a header of other names.
        if keys.len() > 1 && !text.starts_with('#') {
            return Some(here);
        }
        first = first.or((!keys.is_empty()).then_some(here));
        start += bytes.len();
    }
    first.or(is_named.then_some(Dialect { start: 0, line: 1, separator: b',', is_spaced: false }))
}

/// `start` is where the `head` began that gave `dialect`.
pub(super) fn index(
    path: &Path,
    file: &Shared,
    start: u64,
    dialect: Dialect,
    options: &DataOptions,
) -> Result<Index> {
    let start = start + dialect.start as u64;
    let copy =
        dialect.is_spaced.then(|| without_spaces(path, file.reader(start), dialect.separator)).transpose()?;
    let (file, start) = copy.as_ref().map_or((file, start), |copy| (copy, 0));
    let table = Table { path, file, start, dialect, options };
    let (rows, faults) = table.read(true)?;
    // Many programs write TSV with no quoting, and a quote is then text.
    if faults.misquoted && dialect.separator == b'\t' {
        let (rows, faults) = table.read(false)?;
        if !faults.ragged {
            return rows.finish(path);
        }
    }
    rows.finish(path)
}

/// A copy without the space after each separator that is outside quotes.
fn without_spaces(path: &Path, table: impl Read, separator: u8) -> Result<Shared> {
    let (mut copy, mut last) = (Spool::default(), b'\n');
    let (mut starts_cell, mut is_quoted_cell, mut is_in_quotes) = (true, false, false);
    for byte in BufReader::new(table).bytes() {
        let byte = byte.map_err(Error::io(path))?;
        if std::mem::replace(&mut last, byte) == separator && byte == b' ' && !is_in_quotes {
            continue;
        }
        is_quoted_cell = if starts_cell { byte == b'"' } else { is_quoted_cell };
        is_in_quotes ^= is_quoted_cell && byte == b'"';
        starts_cell = !is_in_quotes && [separator, b'\r', b'\n'].contains(&byte);
        copy.write(&[byte])?;
    }
    copy.finish()
}

#[derive(Default)]
struct Faults {
    misquoted: bool,
    ragged: bool,
}

struct Table<'a> {
    path: &'a Path,
    file: &'a Shared,
    start: u64,
    dialect: Dialect,
    options: &'a DataOptions,
}

impl Table<'_> {
    fn read(&self, quoting: bool) -> Result<(Rows, Faults)> {
        let mut builder = ReaderBuilder::new();
        builder.delimiter(self.dialect.separator).quoting(quoting).has_headers(false).flexible(true);
        let mut reader = builder.from_reader(self.file.reader(self.start));
        let (mut source, mut raw) = (BufReader::new(self.file.reader(self.start)), Vec::new());
        let (mut rows, mut faults, mut cells) = (Rows::default(), Faults::default(), ByteRecord::new());
        let (mut keys, mut next_line, mut done) = (Vec::new(), self.dialect.line, 0);
        while reader.read_byte_record(&mut cells).map_err(|cause| Error::file(self.path, cause))? {
            raw.resize((reader.position().byte() - done) as usize, 0);
            source.read_exact(&mut raw).map_err(Error::io(self.path))?;
            done = reader.position().byte();
            let breaks = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
            let (blank, row) = raw.split_at(raw.iter().take_while(|byte| b"\r\n".contains(byte)).count());
            let line = next_line + breaks(blank);
            next_line = line + breaks(row);

            let is_header = |(cell, name): (&[u8], &String)| {
                utf8(cell).is_ok_and(|cell| key(cell, self.options) == *name)
            };
            if keys.is_empty() {
                let refuse = |cause| Error::Data { path: self.path.into(), line, cause };
                keys = self.keys(&cells).map_err(refuse)?;
            } else if quoting && !is_well_quoted(row, &cells) {
                faults.misquoted = true;
                let cause = "a cell starts with a quote, but does not end with it; \
                             put the whole cell in quotes, and double each quote in it";
                rows.push(line, Err(cause.into()))?;
            } else if cells.iter().all(|cell| cell.trim_ascii().is_empty())
                // Files joined by `cat` have a header wherever one began.
                || (keys.len() > 1 && cells.len() == keys.len() && cells.iter().zip(&keys).all(is_header))
            {
            } else if cells.len() < keys.iter().rposition(|key| !key.is_empty()).map_or(0, |last| last + 1)
                || cells.iter().skip(keys.len()).any(|cell| !cell.is_empty())
            {
                faults.ragged = true;
                let cause = format!(
                    "the header has {} cells and this row has {}; put a cell that holds {:?} or a line break in quotes",
                    keys.len(),
                    cells.len(),
                    char::from(self.dialect.separator)
                );
                rows.push(line, Err(cause))?;
            } else {
                rows.push(line, self.object(&keys, &cells))?;
            }
        }
        Ok((rows, faults))
    }

    fn keys(&self, header: &ByteRecord) -> Result<Vec<String>, String> {
        let keys: Vec<_> =
            header.iter().map(|cell| Ok(key(utf8(cell)?, self.options))).collect::<Result<_, String>>()?;
        let mut seen = std::collections::BTreeSet::new();
        match keys.iter().find(|key| !key.is_empty() && !seen.insert(*key)) {
            Some(key) => {
                Err(format!("two columns are named `{key}`; the first row must give each its own name"))
            }
            None => Ok(keys),
        }
    }

    fn object(&self, keys: &[String], cells: &ByteRecord) -> Result<Value, String> {
        let has_ids = keys.iter().any(|key| self.options.our_name(key) == "input_ids");
        let mut object = Map::new();
        for (at, (key, cell)) in keys.iter().zip(cells).enumerate() {
            match utf8(cell).map_err(|cause| format!("`{key}`: {cause}"))? {
                // pandas' index has no name.
                text if key.is_empty() && (at == 0 || text.is_empty()) => {}
                _ if key.is_empty() => {
                    return Err(format!(
                        "cell {} has no heading; name its column, or put the cell that it is part of in quotes",
                        at + 1
                    ));
                }
                text => {
                    let value = value(text, self.options.holds(key), has_ids);
                    object.insert(key.clone(), value.map_err(|cause| format!("`{key}` {cause}"))?);
                }
            }
        }
        // Only in a table does a pair's prompt have to be written as text when it is a list of messages.
        let named = |ours| keys.iter().find(|key| self.options.our_name(key) == ours);
        if let Some(prompt) = named("chosen").and(named("prompt"))
            && let Some(list) = object[prompt].as_str().and_then(|text| parse_json::<Vec<Value>>(text).ok())
            && list.first().is_some_and(|first| first["role"].is_string() || first["from"].is_string())
        {
            object[prompt] = list.into();
        }
        Ok(object.into())
    }
}

/// The library reads `"a" b` as `a b`, and lets a quote that is never closed swallow the rows after it.
fn is_well_quoted(mut row: &[u8], cells: &ByteRecord) -> bool {
    cells.iter().all(|cell| {
        let mut written = Vec::new();
        if row.starts_with(b"\"") {
            written.push(b'"');
            cell.iter()
                .for_each(|&byte| written.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'"'))));
            written.push(b'"');
        }
        let is_as_written = row.starts_with(&written);
        row = row.get(written.len().max(cell.len()) + 1..).unwrap_or_default();
        is_as_written
    })
}

/// Beside `input_ids`, any column may be one that the loss reads.
fn value(cell: &str, holds: Option<Holds>, has_ids: bool) -> Result<Value, &'static str> {
    const PYTHON: &str =
        "is in Python's notation, not JSON; write it with `json.dumps`, or save the table as JSON Lines";
    let is_python = ["[{'role':", "[{'content':", "[{'from':"].iter().any(|start| cell.starts_with(start));
    let json = || parse_json::<Value>(cell).ok();
    let structure = match holds {
        _ if cell.is_empty() => Some(Value::Null),
        Some(_) if is_python => return Err(PYTHON),
        Some(Holds::Structure) if cell.starts_with(['[', '{']) => json(),
        Some(Holds::Structure) => {
            parse_json(&cell.to_lowercase()).ok().filter(|value: &Value| !value.is_string())
        }
        None if has_ids => json(),
        Some(Holds::Text) | None => None,
    };
    Ok(structure.unwrap_or_else(|| cell.replace("\r\n", "\n").into()))
}
