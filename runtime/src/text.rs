//! Text as people save it: with a byte-order mark, as UTF-16, or as the JSON that Python writes.

use std::borrow::Cow;
use std::io::{BufRead, Write};
use std::path::Path;

use crate::{Error, Result};

/// Whether a file that starts with `head` has the byte-order mark of UTF-16, and not that of UTF-32.
pub(crate) fn is_utf16(head: &[u8]) -> bool {
    matches!(head, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) && !head.starts_with(&[0xff, 0xfe, 0, 0])
}

/// Copies a file for which [`is_utf16`] holds as UTF-8, less its mark.
pub(crate) fn utf16_to_utf8(path: &Path, mut from: impl BufRead, to: &mut impl Write) -> Result<()> {
    let mut pair = [0; 2];
    from.read_exact(&mut pair).map_err(Error::io(path))?;
    let unit = if pair[0] == 0xff { u16::from_le_bytes } else { u16::from_be_bytes };
    let mut next_unit = || match from.fill_buf()? {
        [] => Ok(None),
        _ => from.read_exact(&mut pair).map(|()| Some(unit(pair))),
    };
    let (mut read, mut line) = (Ok(()), 1);
    let units = std::iter::from_fn(|| next_unit().map_err(|error| read = Err(error)).ok()?);
    let broken = |line| {
        let cause = "the file is UTF-16, and holds half a character here; save it again, as UTF-8".into();
        Error::Data { path: path.to_owned(), line, cause }
    };
    for character in char::decode_utf16(units.fuse()) {
        let character = character.map_err(|_| broken(line))?;
        line += u64::from(character == '\n');
        to.write_all(character.encode_utf8(&mut [0; 4]).as_bytes()).map_err(|cause| {
            Error::file(path, format!("cannot write a UTF-8 copy in the temporary folder: {cause}"))
        })?;
    }
    read.map_err(|error| match error.kind() {
        std::io::ErrorKind::UnexpectedEof => broken(line),
        _ => Error::io(path)(error),
    })
}

/// The text of a whole UTF-8 or UTF-16 file, less any byte-order mark. `path` is for messages.
pub fn decode(path: &Path, mut bytes: Vec<u8>) -> Result<String> {
    if is_utf16(&bytes) {
        utf16_to_utf8(path, &std::mem::take(&mut bytes)[..], &mut bytes)?;
    } else if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.iter().filter(|&&byte| byte == b'\n').count() as u64 + 1;
        Error::Data {
            path: path.to_owned(),
            line,
            cause: "this is not UTF-8 text; save the file as UTF-8".into(),
        }
    })
}

/// Follows JSON a byte at a time, to tell its strings from its structure.
#[derive(Default)]
pub(crate) struct Strings {
    inside: bool,
    escaped: bool,
}

impl Strings {
    /// Whether the next byte is outside every string, and is no quote.
    pub(crate) fn is_structure(&mut self, byte: u8) -> bool {
        let was_inside = self.inside;
        match byte {
            _ if self.escaped => self.escaped = false,
            b'\\' => self.escaped = self.inside,
            b'"' => self.inside = !self.inside,
            _ => {}
        }
        !was_inside && !self.inside
    }
}

/// Replaces each `NaN`, `Infinity` and `-Infinity`, which Python writes although JSON has no such values.
pub fn replace_non_finite(json: &str, with: impl Fn(&str) -> String) -> Cow<'_, str> {
    let (mut replaced, mut copied, mut strings) = (String::new(), 0, Strings::default());
    for (at, byte) in json.bytes().enumerate() {
        if strings.is_structure(byte)
            && matches!(byte, b'N' | b'I' | b'-')
            && at >= copied
            && let Some(word) =
                ["NaN", "Infinity", "-Infinity"].iter().find(|word| json[at..].starts_with(**word))
        {
            replaced.extend([&json[copied..at], &with(word)]);
            copied = at + word.len();
        }
    }
    if copied == 0 { json.into() } else { (replaced + &json[copied..]).into() }
}

/// Parses JSON in which a value that is not finite counts as null, as it does in a table with gaps.
pub fn parse_json<T: serde::de::DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    serde_json::from_str(json).or_else(|error| match replace_non_finite(json, |_| "null".into()) {
        Cow::Owned(json) => serde_json::from_str(&json),
        Cow::Borrowed(_) => Err(error),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_values_are_replaced() {
        let json = r#"{"é NaN": [NaN, -Infinity, -1], "\"Infinity\\": Infinity}"#;
        let expected = r#"{"é NaN": [<NaN>, <-Infinity>, -1], "\"Infinity\\": <Infinity>}"#;
        assert_eq!(replace_non_finite(json, |word| format!("<{word}>")), expected);
    }

    #[test]
    fn utf16_is_decoded_or_refused_with_its_line() {
        let read =
            |bytes: &[u8]| decode("f".as_ref(), bytes.into()).unwrap_or_else(|error| error.to_string());
        assert_eq!(read(b"\xff\xfe\xe9\0\x3d\xd8\0\xde"), "é😀");
        assert_eq!(read(b"\xfe\xff\0\xe9\xd8\x3d\xde\0"), "é😀");
        for broken in [&b"\xff\xfe\n\0a"[..], b"\xff\xfe\n\0\x3d\xd8", b"\xff\xfe\n\0\0\xdea\0"] {
            assert!(read(broken).starts_with("f:2: the file is UTF-16, and holds half a character"));
        }
        assert!(read(b"\xff\xfe\0\0a\0\0\0").starts_with("f:1: this is not UTF-8"));
    }
}
