//! Names, numbers, strings and blanks, and the error type that the parsers share.

use nom::branch::alt;
use nom::bytes::complete::{tag, take_till, take_while, take_while1};
use nom::character::complete::{char, digit1, one_of, satisfy};
use nom::combinator::{opt, recognize};
use nom::error::{ErrorKind, ParseError};
use nom::multi::many0_count;
use nom::{IResult, Parser};

use super::{Name, Number};
use crate::base::diagnostic::{Diagnostic, Span};
use crate::base::limits;

pub(super) type Parsed<'a, T> = IResult<&'a str, T, Fault>;

/// With `Err::Error` it is empty, and another branch may match. With `Err::Failure` it says what is wrong.
pub(super) struct Fault(pub Option<Box<Diagnostic>>);

impl ParseError<&str> for Fault {
    fn from_error_kind(_: &str, _: ErrorKind) -> Self {
        Fault(None)
    }

    fn append(_: &str, _: ErrorKind, other: Self) -> Self {
        other
    }
}

pub(super) fn fail<T>(diagnostic: Diagnostic) -> Result<T, nom::Err<Fault>> {
    Err(nom::Err::Failure(Fault(Some(Box::new(diagnostic)))))
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

pub(super) fn is_line_end(c: char) -> bool {
    c == '\n' || c == '\r'
}

pub(super) fn identifier(input: &str) -> Parsed<'_, &str> {
    recognize((satisfy(|c| c.is_ascii_alphabetic() || c == '_'), take_while(is_word_char))).parse(input)
}

/// Skips spaces and tabs.
pub(super) fn inline(input: &str) -> &str {
    input.trim_start_matches([' ', '\t'])
}

/// Skips spaces, line ends and comments.
pub(super) fn blank(input: &str) -> &str {
    let comment = recognize((char('#'), take_till(is_line_end)));
    let skipped: Parsed<_> =
        many0_count(alt((take_while1(|c: char| c.is_ascii_whitespace()), comment))).parse(input);
    skipped.map_or(input, |(rest, _)| rest)
}

/// What every parser needs to know besides its input, which is always a suffix of `source`.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub source: &'a str,
    /// Of the source, among the spans of all of a spec's files.
    pub start: usize,
    pub depth: usize,
}

impl<'a> Context<'a> {
    pub fn offset(self, rest: &str) -> usize {
        self.start + self.source.len() - rest.len()
    }

    pub fn text(self, span: &Span) -> &'a str {
        &self.source[span.start - self.start..span.end - self.start]
    }

    pub fn span(self, from: &str, to: &str) -> Span {
        self.offset(from)..self.offset(to)
    }

    /// The word or the character that `input` starts with.
    pub fn next_token(self, input: &str) -> Span {
        let word = input.len() - input.trim_start_matches(is_word_char).len();
        let single = input.chars().next().filter(|&c| !is_line_end(c)).map_or(0, char::len_utf8);
        self.offset(input)..self.offset(input) + word.max(single)
    }

    /// The context inside the bracket that `input` starts with.
    pub fn deeper(self, input: &str) -> Result<Self, nom::Err<Fault>> {
        if self.depth >= limits::NESTING {
            return fail(Diagnostic::new(
                self.next_token(input),
                format!("nested more than {} deep", limits::NESTING),
            ));
        }
        Ok(Context { depth: self.depth + 1, ..self })
    }

    pub fn expected(self, what: &str, input: &str) -> Diagnostic {
        let span = self.next_token(input);
        let found = match input.chars().next() {
            None => "the end of the file".into(),
            Some(c) if is_line_end(c) || c == '#' => "the end of the line".into(),
            Some(c) if c.is_ascii_graphic() => format!("`{:.40}`", self.text(&span)),
            Some(c) => format!("the character U+{:04X}", u32::from(c)),
        };
        let error = Diagnostic::new(span, format!("expected {what}, found {found}"));
        match input.chars().next() {
            Some('/') if input.starts_with("//") || input.starts_with("/*") => {
                error.help("a comment starts with `#`")
            }
            Some('\'' | '“' | '”') => error.help("a string is written in straight double quotes"),
            Some('?') => error.help("a choice is written as `if(condition, yes, no)`"),
            Some(';') => error.help("settings are separated by commas or new lines"),
            Some('\0') => error.help("a spec is UTF-8 text, and this may be UTF-16"),
            _ => error,
        }
    }

    /// Turns "no match" into an error that says what was expected at `input`.
    pub fn require<T>(self, what: &str, input: &str, parsed: Parsed<'a, T>) -> Parsed<'a, T> {
        match parsed {
            Err(nom::Err::Error(_)) => fail(self.expected(what, input)),
            other => other,
        }
    }

    fn short(self, text: &str, span: Span) -> Result<(), nom::Err<Fault>> {
        if text.len() > limits::NAME_BYTES {
            return fail(Diagnostic::new(
                span,
                format!("names and strings are at most {} bytes long", limits::NAME_BYTES),
            ));
        }
        Ok(())
    }

    pub fn name(self, input: &'a str) -> Parsed<'a, Name<'a>> {
        let (rest, text) = identifier(input)?;
        self.short(text, self.span(input, rest))?;
        Ok((rest, Name { text, span: self.span(input, rest) }))
    }

    pub fn string(self, input: &'a str) -> Parsed<'a, &'a str> {
        let (rest, (_, text)) =
            (char('"'), take_till(|c: char| c == '"' || c == '\\' || c.is_control())).parse(input)?;
        self.short(text, self.span(input, rest))?;
        match rest.strip_prefix('"') {
            Some(rest) => Ok((rest, text)),
            None => fail(
                self.expected("a closing `\"`", rest).help("a string has no escapes, and ends on its line"),
            ),
        }
    }

    pub fn number(self, input: &'a str) -> Parsed<'a, Number> {
        let digits = || (digit1, many0_count((char('_'), digit1)));
        let exponent = (one_of("eE"), opt(one_of("+-")), digit1);
        let (rest, text) = recognize((digits(), opt((tag("."), digits())), opt(exponent))).parse(input)?;
        let text = text.replace('_', "");
        let number = match text.contains(['.', 'e', 'E']) {
            true => text.parse().ok().filter(|real: &f64| real.is_finite()).map(Number::Real),
            false => text.parse().ok().map(Number::Whole),
        };
        match number {
            Some(number) => Ok((rest, number)),
            None => fail(Diagnostic::new(self.span(input, rest), "this number is too large")),
        }
    }
}
