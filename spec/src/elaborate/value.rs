//! What an expression comes to.

use std::rc::Rc;

use super::Elaborator;
use super::graph::Tensor;
use crate::base::diagnostic::Span;
use crate::model::call::{Argument, Call};
use crate::model::layer::DimId;
use crate::syntax::{Number, RESERVED};

#[derive(Clone)]
pub(crate) struct Value<'a> {
    pub(super) kind: Kind<'a>,
    pub span: Span,
    /// The first argument or setting that it was given as.
    pub(super) key: Option<&'a str>,
    /// As written, if it is a bare word or a constant.
    pub(super) word: Option<&'a str>,
}

#[derive(Clone)]
pub(super) enum Kind<'a> {
    /// Its mistake has been reported.
    Wrong,
    Word,
    Number(Number),
    Dim(DimId),
    List(Rc<[Value<'a>]>),
    Tensor(Tensor),
    Closure(Rc<Closure<'a>>),
}

/// A call that has yet to get its input, such as `swiglu(1536)`, or an option with arguments, such as `aux(0.01)`.
#[derive(Clone)]
pub(super) struct Closure<'a> {
    pub name: &'a str,
    pub span: Span,
    /// Each with its name, if that is known, and whether it was written.
    pub arguments: Vec<(&'a str, bool, Value<'a>)>,
    /// Whether one of them was wrong in a way that may explain a missing one.
    pub is_doubtful: bool,
}

impl<'a> Closure<'a> {
    pub fn of(name: &'a str, span: &Span) -> Self {
        Closure { name, span: span.clone(), arguments: Vec::new(), is_doubtful: false }
    }
}

impl<'a> Kind<'a> {
    pub fn at(self, span: &Span) -> Value<'a> {
        Value { kind: self, span: span.clone(), key: None, word: None }
    }
}

impl<'a> Value<'a> {
    pub fn word(word: &'a str, span: &Span) -> Self {
        Value { word: Some(word), ..Kind::Word.at(span) }
    }

    pub(super) fn flag(holds: bool, span: &Span) -> Self {
        Value::word(if holds { "true" } else { "false" }, span)
    }

    pub fn given_as(self, key: &'a str) -> Self {
        Value { key: self.key.or(Some(key)), ..self }
    }

    pub(super) fn key(&self) -> &'a str {
        self.key.unwrap_or("this")
    }

    pub fn is_wrong(&self) -> bool {
        matches!(self.kind, Kind::Wrong)
    }

    pub fn is_none(&self) -> bool {
        self.word == Some("none")
    }

    /// What it would call, with the arguments that it has.
    pub(super) fn callee(&self) -> Option<Closure<'a>> {
        match (&self.kind, self.word) {
            (Kind::Closure(closure), _) => Some((**closure).clone()),
            (_, Some(word)) if !RESERVED.contains(&word) => Some(Closure::of(word, &self.span)),
            _ => None,
        }
    }

    /// The values that it is made of, itself included.
    pub(super) fn parts(&self) -> usize {
        1 + self.inner().iter().map(|value| value.parts()).sum::<usize>()
    }

    pub(super) fn holds_tensor(&self) -> bool {
        matches!(self.kind, Kind::Tensor(_)) || self.inner().iter().any(|value| value.holds_tensor())
    }

    fn inner(&self) -> Vec<&Value<'a>> {
        match &self.kind {
            Kind::List(elements) => elements.iter().collect(),
            Kind::Closure(closure) => closure.arguments.iter().map(|(_, _, value)| value).collect(),
            Kind::Wrong | Kind::Word | Kind::Number(_) | Kind::Dim(_) | Kind::Tensor(_) => Vec::new(),
        }
    }
}

impl<'a> Elaborator<'a> {
    /// As a spec would write it.
    pub(super) fn written(&self, value: &Value<'a>) -> Call {
        let argument = |name: &str, is_named, value| Argument {
            name: name.into(),
            is_named,
            value: self.written(value),
        };
        match &value.kind {
            Kind::Number(number) if !value.word.is_some_and(|word| self.is_also_a_word(word)) => {
                Call::of(number)
            }
            Kind::List(elements) => Call {
                name: String::new(),
                arguments: elements.iter().map(|one| argument("", false, one)).collect(),
            },
            Kind::Closure(closure) => {
                let arguments =
                    closure.arguments.iter().map(|(name, is_named, value)| argument(name, *is_named, value));
                Call { name: closure.name.into(), arguments: arguments.collect() }
            }
            _ => Call::of(value.word.unwrap_or("none")),
        }
    }

    /// Whether a constant of this name may stand for the word too, as `batch` does in `per = batch`.
    pub fn is_also_a_word(&self, name: &str) -> bool {
        ["softmax", "top_two", "sequence", "batch", "token"].contains(&name) || self.is_callable(name)
    }
}
