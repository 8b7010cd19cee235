//! Text as people save it: with a byte-order mark, as UTF-16, or as the JSON that Python writes.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

/// A file as UTF-8, less any byte-order mark. Only a mark says that it is UTF-16.
pub(crate) fn as_utf8(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// The text of a whole UTF-8 or UTF-16 file. `path` is for messages.
pub fn decode(path: &Path, file: Vec<u8>) -> Result<String> {
    let mut bytes = Vec::new();
    as_utf8(&file[..]).read_to_end(&mut bytes).map_err(Error::io(path))?;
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
    fn marked_text_is_decoded_and_other_bytes_are_refused_with_their_line() {
        let read =
            |bytes: &[u8]| decode("f".as_ref(), bytes.into()).unwrap_or_else(|error| error.to_string());
        assert_eq!(read(b"\xff\xfe\xe9\0\x3d\xd8\0\xde"), "é😀");
        assert_eq!(read(b"\xfe\xff\0\xe9\xd8\x3d\xde\0"), "é😀");
        assert_eq!(read(b"\xef\xbb\xbf\xc3\xa9"), "é");
        assert_eq!(read(b"\xff\xfea\0\x3d\xd8"), "a\u{fffd}");
        for latin in [&b"\n\xe9"[..], b"\xef\xbb\xbf\n\xe9"] {
            assert!(read(latin).starts_with("f:2: this is not UTF-8"));
        }
    }
}
