//! Reads a value as the type that its use calls for. Each reader says what is wrong, and returns `None`.

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Kind, Value};
use crate::Init;
use crate::base::diagnostic::{near_miss, one_of, suggest};
use crate::base::limits;
use crate::model::layer::{DimId, Split};
use crate::syntax::{Number, RESERVED};

impl<'a> Elaborator<'a> {
    pub(super) fn must_be<T>(&mut self, value: &Value<'a>, what: &str) -> Option<T> {
        if value.is_wrong() {
            return None;
        }
        let subject = value.key.map_or("this".into(), |key| format!("`{key}`"));
        let is_default = value.key.is_some() && self.shown(&value.span) != value.span;
        let help =
            if is_default { format!("its default does not fit; set {subject}") } else { String::new() };
        self.refuse(&value.span, format!("{subject} must be {what}"), &help)
    }

    /// As `must_be`, but a bare word is taken for a name that is misspelt.
    fn expected<T>(&mut self, value: &Value<'a>, what: &str) -> Option<T> {
        let is_unknown = |word: &&str| !RESERVED.contains(word) && !self.is_callable(word);
        let Some(word) = value.word.filter(|_| matches!(value.kind, Kind::Word)).filter(is_unknown) else {
            return self.must_be(value, what);
        };
        let is_inside = self.frames.last().filter(|frame| !frame.is_library || value.key.is_none());
        let bound = self.frames.iter().filter(|frame| !frame.is_library).flat_map(|frame| &frame.bindings);
        let mut names: Vec<_> = bound.map(|binding| binding.name).collect();
        let is_inside = is_inside.is_some() || !names.is_empty();
        names.extend(self.constants.keys().map(String::as_str).chain(["hidden"]));
        names.extend(self.loss.iter().flat_map(|_| ["logprob", "entropy", "value"]));
        let help = match self.has_room_for_errors().then(|| near_miss(word, &names)).flatten() {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if is_inside => "a name is defined above its use, or is an argument or a `const`".into(),
            None => format!("define it at the top of the spec: `const {word} = ...`"),
        };
        let message = if is_inside {
            format!("there is no `{word}` here")
        } else {
            format!("there is no constant `{word}`")
        };
        self.absent(&value.span, message, &help)
    }

    pub(super) fn number(&mut self, value: &Value<'a>, what: &str) -> Option<Number> {
        match value.kind {
            Kind::Number(number) => Some(number),
            Kind::Dim(dim) => Some(Number::Whole(self.graph.size(dim, self.trunk.hidden) as i64)),
            _ => self.expected(value, what),
        }
    }

    pub(super) fn whole(&mut self, value: &Value<'a>, least: u64, most: u64) -> Option<u64> {
        self.number(value, "a whole number")?
            .whole(least, most)
            .map_or_else(|what| self.must_be(value, &what), Some)
    }

    pub(super) fn size(&mut self, value: &Value<'a>) -> Option<u64> {
        self.whole(value, 1, limits::SIZE)
    }

    pub(super) fn real(
        &mut self,
        value: &Value<'a>,
        range: &str,
        holds: impl Fn(f64) -> bool,
    ) -> Option<f64> {
        self.number(value, "a number")?
            .within(range, holds)
            .map_or_else(|what| self.must_be(value, &what), Some)
    }

    pub(super) fn positive(&mut self, value: &Value<'a>) -> Option<f64> {
        self.real(value, "above 0", |real| real > 0.0)
    }

    pub(super) fn flag(&mut self, value: &Value<'a>) -> Option<bool> {
        self.choice(value, &[("true", true), ("false", false)])
    }

    pub(super) fn choice<T: Copy>(&mut self, value: &Value<'a>, choices: &[(&str, T)]) -> Option<T> {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        match (value.word, &value.kind) {
            (Some(word), _) => match choices.iter().find(|(name, _)| *name == word) {
                Some(&(_, chosen)) => Some(chosen),
                None => self.cannot_be(value, word, &names),
            },
            (None, Kind::Closure(call)) if names.contains(&call.name) => {
                self.must_be(value, &format!("`{}`, with no arguments", call.name))
            }
            (None, _) => self.must_be(value, &one_of(&names)),
        }
    }

    pub(super) fn cannot_be<T>(&mut self, value: &Value<'a>, name: &str, choices: &[&str]) -> Option<T> {
        let span = value.callee().map_or(value.span.clone(), |callee| callee.span);
        let help = match near_miss(name, choices) {
            Some(_) => suggest(name, choices),
            None => format!("it can be {}", one_of(choices)),
        };
        self.refuse(&span, format!("`{}` cannot be `{name}`", value.key()), &help)
    }

    /// A number is the same for every element.
    pub(super) fn tensor(&mut self, value: &Value<'a>) -> Option<Tensor> {
        if let Kind::Tensor(tensor) = &value.kind {
            return Some(tensor.clone());
        }
        let number = self.number(value, "a tensor or a number")?;
        let real = number.within("", |_| true).map_or_else(|what| self.must_be(value, &what), Some)?;
        Some(self.graph.constant(real as f32))
    }

    /// The input of a primitive.
    pub(super) fn per_token(&mut self, value: &Value<'a>) -> Option<Tensor> {
        match &value.kind {
            Kind::Tensor(tensor) if tensor.is_per_token => Some(tensor.clone()),
            _ => self.expected(value, "a tensor that comes from the layer's input `x`"),
        }
    }

    /// A number makes a dimension of its own.
    pub(super) fn dim(&mut self, value: &Value<'a>) -> Option<DimId> {
        if let Kind::Dim(dim) = value.kind {
            return Some(dim);
        }
        let size = self.size(value)?;
        Some(self.graph.add_dim(value, value.key.unwrap_or("width"), size, Split::Whole))
    }

    pub(super) fn shape(&mut self, value: &Value<'a>) -> Option<Vec<DimId>> {
        let Kind::List(elements) = &value.kind else {
            return self.must_be(value, "a list of dimensions in square brackets, such as `[hidden]`");
        };
        let dims: Vec<_> = elements.iter().map(|element| self.dim(element)).collect();
        match dims.into_iter().collect::<Option<Vec<_>>>()?[..] {
            [outer, inner] if outer == inner => self.must_be(value, "two different dimensions"),
            [_, inner] if self.graph.dims[inner.0].split != Split::Whole => self.refuse(
                &value.span,
                format!(
                    "`{}` cannot be split, since it is not the first dimension here",
                    self.graph.dim_name(inner)
                ),
                "put it first, or declare it without `split`",
            ),
            [_, _, _, ..] => self.must_be(value, "at most two dimensions"),
            ref dims => {
                self.graph.note_shape(dims);
                Some(dims.into())
            }
        }
    }

    pub(super) fn init(&mut self, value: &Value<'a>) -> Option<Init> {
        if !matches!(value.kind, Kind::Closure(_)) {
            self.number(value, "a number, `normal(std)` or `uniform(bound)`")?;
            return self.real(value, "", |_| true).map(Init::Constant);
        }
        let call = self.option(value, &[("normal", &["std"]), ("uniform", &["bound"])])?;
        let is_normal = call.name == "normal";
        let spread = self.need(&call, if is_normal { "std" } else { "bound" }, "0.02");
        let spread = self.positive(&spread)?;
        Some(if is_normal { Init::Normal { std: spread } } else { Init::Uniform { bound: spread } })
    }
}
