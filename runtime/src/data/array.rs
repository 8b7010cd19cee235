//! Cuts a file that is one JSON array, or a series of indented objects, into its objects, holding one at a time. Parsing
//! them is left to the caller.

use std::io::BufRead;
use std::path::Path;

use crate::base::text::Strings;
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum State {
    /// Outside any array.
    Before,
    /// After the opening bracket or a comma.
    Open,
    /// In an object, this many braces deep.
    Object(usize),
    AfterObject,
    Closed,
}

/// Hands `each` an object's offset, first line and bytes. `reader` stands at `offset`, which is on the first line.
pub(super) fn objects(
    path: &Path,
    reader: impl BufRead,
    offset: u64,
    mut each: impl FnMut(u64, u64, &[u8]) -> Result<()>,
) -> Result<()> {
    let refuse = |line, cause: &str| Err(Error::Data { path: path.to_owned(), line, cause: cause.into() });
    let (mut state, mut strings, mut object) = (State::Before, Strings::default(), Vec::new());
    let (mut line, mut start, mut first_line, mut is_array) = (1, 0, 1, false);
    for (at, byte) in (offset..).zip(reader.bytes()) {
        let byte = byte.map_err(Error::io(path))?;
        let is_structure = strings.is_structure(byte);
        if let State::Object(_) = state {
            object.push(byte);
        }
        state = match (state, byte) {
            (State::Object(_), b'\n') if !is_structure => {
                return refuse(line, "not valid JSON: a string is not closed on its line");
            }
            (State::Object(_), _) if !is_structure => state,
            (State::Object(1), b'}') => {
                each(start, first_line, &object)?;
                if is_array { State::AfterObject } else { State::Before }
            }
            (State::Object(depth), b'}') => State::Object(depth - 1),
            (State::Object(depth), b'{') => State::Object(depth + 1),
            (State::Object(_), _) | (_, b' ' | b'\t' | b'\r' | b'\n') => state,
            (State::Before, b'[') | (State::AfterObject, b',') => {
                is_array = true;
                State::Open
            }
            (State::Open | State::AfterObject, b']') => State::Closed,
            (State::Before | State::Open, b'{') => {
                (start, first_line) = (at, line);
                object.clear();
                object.push(byte);
                State::Object(1)
            }
            (State::Before, _) => {
                return refuse(line, "not valid JSON: expected `{`, or the end of the file");
            }
            (State::Open, _) => {
                return refuse(line, "each element of the array must be an object");
            }
            (State::AfterObject, _) => {
                return refuse(line, "not valid JSON: expected `,` or `]` after an object");
            }
            (State::Closed, _) => {
                return refuse(
                    line,
                    "more follows the end of the array; write one array, or one object a line",
                );
            }
        };
        line += u64::from(byte == b'\n');
    }
    match state {
        State::Before | State::Closed => Ok(()),
        State::Object(_) => {
            refuse(first_line, "the object that starts here is never closed; is the file cut short?")
        }
        State::Open | State::AfterObject => refuse(line, "the array is never closed; is the file cut short?"),
    }
}
