//! Text to a tree with spans. The grammar knows no keyword but `include`: every other line is a setting or a section,
//! and `check` gives them meaning.

mod expr;
pub mod format;
pub mod include;
mod item;
pub mod library;
mod number;
mod token;

use crate::base::diagnostic::{Diagnostic, Span};

pub(crate) use item::parse;
pub use number::Comparison;
pub(crate) use number::{Number, RESERVED};

pub(crate) struct File<'a> {
    pub items: Vec<Item<'a>>,
    /// Items with a syntax error are reported here and left out of `items`.
    pub errors: Vec<Diagnostic>,
    /// A brace is missing or extra, so items may sit in the wrong section.
    pub unbalanced: bool,
}

/// `key labels = value`, or `key labels : base { items }`.
pub(crate) struct Item<'a> {
    pub key: Path<'a>,
    pub labels: Vec<Expr<'a>>,
    pub body: Body<'a>,
    /// As written.
    pub text: &'a str,
}

pub(crate) enum Body<'a> {
    /// `include "file"`.
    None,
    Value(Expr<'a>),
    /// `key < value`, with no labels.
    Bound(Comparison, Expr<'a>),
    Section {
        base: Option<Name<'a>>,
        items: Vec<Item<'a>>,
    },
}

#[derive(Clone)]
pub(crate) struct Name<'a> {
    pub text: &'a str,
    pub span: Span,
}

/// `layers[..2].mlp`. Never empty.
pub(crate) struct Path<'a> {
    pub segments: Vec<Segment<'a>>,
    /// As written.
    pub whole: Name<'a>,
}

pub(crate) struct Segment<'a> {
    pub name: Name<'a>,
    pub index: Option<Box<Index<'a>>>,
}

pub(crate) enum Index<'a> {
    At(Expr<'a>),
    Range(Option<Expr<'a>>, Option<Expr<'a>>),
}

pub(crate) struct Expr<'a> {
    pub kind: Kind<'a>,
    pub span: Span,
}

pub(crate) enum Kind<'a> {
    Number(Number),
    /// `256 MiB`.
    Bytes(Number, Name<'a>),
    String(&'a str),
    Path(Path<'a>),
    Call(Name<'a>, Vec<Argument<'a>>),
    List(Vec<Expr<'a>>),
    Negate(Box<Expr<'a>>),
    /// Operators of one precedence, left to right. Flat, so that a long sum makes no deep tree.
    Chain(Box<Expr<'a>>, Vec<(char, Expr<'a>)>),
    Power(Box<[Expr<'a>; 2]>),
    Compare(&'static str, Box<[Expr<'a>; 2]>),
}

pub(crate) struct Argument<'a> {
    pub name: Option<Name<'a>>,
    pub value: Expr<'a>,
}

impl<'a> Path<'a> {
    /// The path if it is one bare name.
    pub fn word(&self) -> Option<&'a str> {
        match self.segments.as_slice() {
            [Segment { name, index: None }] => Some(name.text),
            _ => None,
        }
    }
}

impl<'a> Expr<'a> {
    pub fn word(&self) -> Option<&'a str> {
        match &self.kind {
            Kind::Path(path) => path.word(),
            _ => None,
        }
    }
}

/// Whether `text` can be written without quotes.
pub(crate) fn is_name(text: &str) -> bool {
    token::identifier(text).is_ok_and(|(rest, _)| rest.is_empty())
}

/// All that could be a name in a text, comments and strings included.
pub(crate) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}
