//! Reads one setting's value as the type that its key calls for.

use super::Checker;
use super::fields::{Fields, Shape};
use crate::base::diagnostic::{Diagnostic, near_miss, one_of, suggest};
use crate::base::limits;
use crate::syntax::{Expr, Kind, Name, Number, RESERVED};

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    pub checker: &'a Checker,
    pub name: &'a str,
    pub expr: &'a Expr<'a>,
}

impl<'a> Field<'a> {
    pub fn error(self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(self.expr.span.clone(), message)
    }

    pub fn must_be<T>(self, what: &str) -> Option<T> {
        self.checker.refuse(|| self.error(format!("`{}` must be {what}", self.name)))
    }

    pub fn has_no_effect<T>(self, when: &str) -> Option<T> {
        self.checker.refuse(|| self.error(format!("`{}` has no effect {when}", self.name)))
    }

    fn number(self, what: &str) -> Option<Number> {
        match self.expr.kind {
            Kind::Bytes(..) | Kind::String(_) | Kind::Call(..) | Kind::List(_) => self.must_be(what),
            _ if self.expr.word().is_some_and(|word| RESERVED.contains(&word)) => self.must_be(what),
            _ => self.checker.number(self.expr),
        }
    }

    pub fn whole(self, least: u64, most: u64) -> Option<u64> {
        self.number("a whole number")?.whole(least, most).map_or_else(|what| self.must_be(&what), Some)
    }

    pub fn size(self) -> Option<u64> {
        self.whole(1, limits::SIZE)
    }

    pub fn real(self, range: &str, within: impl Fn(f64) -> bool) -> Option<f64> {
        self.number("a number")?.within(range, within).map_or_else(|what| self.must_be(&what), Some)
    }

    pub fn positive(self) -> Option<f64> {
        self.real("above 0", |real| real > 0.0)
    }

    pub fn non_negative(self) -> Option<f64> {
        self.real("0 or more", |real| real >= 0.0)
    }

    pub fn below_one(self) -> Option<f64> {
        self.real("0 or more and below 1", |real| (0.0..1.0).contains(&real))
    }

    pub fn flag(self) -> Option<bool> {
        self.word(&[("true", true), ("false", false)], &[])
    }

    /// The field, unless it says `none`.
    pub fn unless_none(self) -> Option<Self> {
        (self.expr.word() != Some("none")).then_some(self)
    }

    pub fn bytes(self) -> Option<u64> {
        const UNITS: [&str; 4] = ["B", "KiB", "MiB", "GiB"];
        let Kind::Bytes(number, unit) = &self.expr.kind else {
            return self.must_be("a size with a unit, such as `256 MiB`");
        };
        let Some(power) = UNITS.iter().position(|&known| known == unit.text) else {
            return self.checker.refuse(|| {
                Diagnostic::new(unit.span.clone(), format!("`{}` is not a unit", unit.text))
                    .help(format!("use {}", one_of(&UNITS)))
            });
        };
        let bytes = number.real() * (1u64 << (10 * power)) as f64;
        if bytes.fract() != 0.0 || !(1.0..=(1u64 << 40) as f64).contains(&bytes) {
            return self.must_be("a whole number of bytes, from 1 B to 1024 GiB");
        }
        Some(bytes as u64)
    }

    pub fn list(self) -> Option<Vec<Field<'a>>> {
        match &self.expr.kind {
            Kind::List(elements) => Some(elements.iter().map(|expr| Field { expr, ..self }).collect()),
            _ => self.must_be("a list in square brackets"),
        }
    }

    /// One of a few bare words. `later` are those that are not built yet.
    pub fn word<T: Copy>(self, choices: &[(&str, T)], later: &[&str]) -> Option<T> {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        let index = self.choose(&names, later)?;
        match self.expr.kind {
            Kind::Call(..) => self.must_be(&format!("`{}`, with no arguments", names[index])),
            _ => Some(choices[index].1),
        }
    }

    /// A call of one of `shapes`. A bare name is a call with no arguments.
    pub fn call(self, shapes: &'static [Shape], later: &[&str]) -> Option<Fields<'a>> {
        let names: Vec<_> = shapes.iter().map(|shape| shape.name).collect();
        let shape = &shapes[self.choose(&names, later)?];
        Some(match &self.expr.kind {
            Kind::Call(name, arguments) => self.checker.arguments(shape, name.span.clone(), arguments),
            _ => self.checker.arguments(shape, self.expr.span.clone(), &[]),
        })
    }

    pub fn choose(self, names: &[&str], later: &[&str]) -> Option<usize> {
        let name: &Name<'_> = match &self.expr.kind {
            Kind::Call(name, _) => name,
            Kind::Path(path) if path.word().is_some() => &path.whole,
            Kind::String(text) if names.contains(text) => {
                return self.must_be(&format!("`{text}`, without quotes"));
            }
            _ => return self.must_be(&one_of(names)),
        };
        let index = names.iter().position(|&known| known == name.text);
        if index.is_none() && later.contains(&name.text) {
            self.checker.not_built(name, || format!("`{}` can be {}", self.name, one_of(names)));
        } else if index.is_none() {
            self.checker.report(|| {
                let help = match near_miss(name.text, names) {
                    Some(_) => suggest(name.text, names),
                    None => format!("it can be {}", one_of(names)),
                };
                Diagnostic::new(name.span.clone(), format!("`{}` cannot be `{}`", self.name, name.text))
                    .help(help)
            });
        }
        index
    }
}
