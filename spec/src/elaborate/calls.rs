//! Calls. One that has its input is applied, and one that has not is kept for later.

use shardwright_formula::{Binary, Unary};

use super::arguments::Written;
use super::definitions::{Definition, Sort};
use super::primitives::PRIMITIVES;
use super::value::{Closure, Kind, Value};
use super::{Binding, Elaborator, Frame};
use crate::base::diagnostic::{Span, near_miss};
use crate::base::limits;
use crate::model::call::{Applied, Call};
use crate::model::layer::path;
use crate::syntax::{Argument, Body, Name};

#[derive(Clone, Copy)]
enum Callee<'a> {
    Unary(Unary),
    Binary(Binary),
    Primitive(&'static [&'static str]),
    Defined(Definition<'a>),
}

fn built_in(name: &str) -> Option<Callee<'static>> {
    let unary = || Unary::FUNCTIONS.into_iter().find(|op| op.name() == name).map(Callee::Unary);
    let binary = || [Binary::Min, Binary::Max].into_iter().find(|op| op.symbol() == name).map(Callee::Binary);
    let primitive =
        || PRIMITIVES.iter().find(|(own, _)| *own == name).map(|(_, keys)| Callee::Primitive(keys));
    unary().or_else(binary).or_else(primitive)
}

pub(super) fn is_built_in(name: &str) -> bool {
    built_in(name).is_some() || ["if", "split", "tensor", "normal", "uniform", "entropy"].contains(&name)
}

impl<'a> Callee<'a> {
    /// The names of its arguments, and how many of them may be left out of a call.
    fn keys(self) -> (Vec<&'a str>, usize) {
        match self {
            Callee::Unary(_) => (vec!["x"], 2),
            Callee::Binary(_) => (vec!["a", "b"], 2),
            Callee::Primitive(keys) => (keys.into(), usize::MAX),
            Callee::Defined(definition) => {
                let keys = definition.parameters().map(|(name, _)| name).collect();
                (keys, if definition.sort == Sort::Function { usize::MAX } else { 1 })
            }
        }
    }
}

impl<'a> Elaborator<'a> {
    fn resolve(&self, name: &str) -> Option<Callee<'a>> {
        built_in(name).or_else(|| self.definitions.get(name).map(Callee::Defined))
    }

    pub(super) fn is_callable(&self, name: &str) -> bool {
        self.resolve(name).is_some()
    }

    pub(super) fn call(&mut self, name: &Name<'a>, arguments: &'a [Argument<'a>], span: &Span) -> Value<'a> {
        let written: Vec<Written> =
            arguments.iter().map(|one| (one.name.clone(), self.evaluate(&one.value))).collect();
        let bindings = self.frames.last_mut().map_or(&mut [][..], |frame| &mut frame.bindings);
        let bound = bindings.iter_mut().rfind(|binding| binding.name == name.text);
        let bound = bound.filter(|binding| binding.value.is_wrong() || binding.value.callee().is_some());
        let (mut callee, mut argument) = (Value::word(name.text, &name.span), "");
        if let Some(binding) = bound {
            binding.is_read = true;
            (callee, argument) = (binding.value.clone(), if binding.is_argument { binding.name } else { "" });
        } else if let Some(score) = self.score(name.text).filter(|_| arguments.is_empty()) {
            return score.at(span);
        } else if !self.is_callable(name.text)
            && let Some(frame) = self.frames.last()
            && frame.bindings.iter().any(|binding| binding.name == name.text && binding.is_argument)
            && written.iter().any(|(_, value)| value.holds_tensor())
        {
            callee = self.look_up(name.text, &name.span);
        }
        let value = self.invoke(&callee, written, argument);
        if matches!(value.kind, Kind::Tensor(_) | Kind::Closure(_) | Kind::Number(_)) {
            value.kind.at(span)
        } else {
            value
        }
    }

    /// A layer that was handed in as an `argument` gives its parameters that name.
    pub(super) fn invoke(
        &mut self,
        callee: &Value<'a>,
        written: Vec<Written<'a>>,
        argument: &'a str,
    ) -> Value<'a> {
        self.try_invoke(callee, written, argument).unwrap_or(Kind::Wrong.at(&callee.span))
    }

    fn try_invoke(
        &mut self,
        value: &Value<'a>,
        mut written: Vec<Written<'a>>,
        argument: &'a str,
    ) -> Option<Value<'a>> {
        let Some(mut call) = value.callee() else { return self.must_be(value, "a layer or a function") };
        let is_inside = !self.frames.is_empty() || self.graph.is_layer();
        let has_input = written.first().is_some_and(|(name, first)| {
            name.is_none() && (matches!(first.kind, Kind::Tensor(_)) || (first.is_wrong() && is_inside))
        });
        let Some(callee) = self.resolve(call.name) else {
            if (has_input && !is_built_in(call.name)) || written.iter().any(|(_, value)| value.holds_tensor())
            {
                return self.unknown(value, &call);
            }
            let key = |name: &Option<Name<'a>>| name.as_ref().map_or("", |name| name.text);
            call.arguments
                .extend(written.into_iter().map(|(name, value)| (key(&name), name.is_some(), value)));
            return Some(Kind::Closure(call.into()).at(&value.span));
        };
        let sort = if let Callee::Defined(definition) = callee { Some(definition.sort) } else { None };
        let input = (sort == Some(Sort::Layer) && has_input).then(|| written.remove(0).1);
        let (keys, unnamed) = callee.keys();
        self.bind(&mut call, &keys, unnamed, written);
        let is_complete = match sort {
            Some(Sort::Layer) => input.is_some(),
            Some(Sort::Loss) => self.loss.is_some(),
            Some(Sort::Function) | None => keys.first().is_none_or(|first| call.has(first)),
        };
        if !is_complete {
            return Some(Kind::Closure(call.into()).at(&value.span));
        }
        match callee {
            Callee::Unary(op) => {
                let x = self.need(&call, "x", "x");
                self.unary(op, &x, &call.span)
            }
            Callee::Binary(op) => {
                let [a, b] = ["a", "b"].map(|key| self.need(&call, key, "0"));
                self.binary(op, &a, &b, &call.span)
            }
            Callee::Primitive(_) => self.primitive(call),
            Callee::Defined(definition) => self.expand(definition, call, input, argument),
        }
    }

    fn unknown(&mut self, value: &Value<'a>, call: &Closure<'a>) -> Option<Value<'a>> {
        let [layers, mut functions] = [Sort::Layer, Sort::Function].map(|sort| self.definitions.names(sort));
        functions.extend(Unary::FUNCTIONS.map(Unary::name).into_iter().chain(["min", "max"]));
        let all: Vec<_> = layers
            .iter()
            .chain(&functions)
            .copied()
            .chain(PRIMITIVES.map(|(name, _)| name).into_iter().filter(|_| value.key.is_none()))
            .collect();
        let help = match self.has_room_for_errors().then(|| near_miss(call.name, &all)).flatten() {
            _ if call.name == "rsqrt" => "write `x ^ -0.5`".into(),
            _ if call.name == "erf" => "it is `2 * normal_cdf(sqrt(2) * x) - 1`".into(),
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "define it with `fn` or `layer`, or take one that `shardwright library` lists".into(),
        };
        let message = match value.key {
            Some(key) => format!("`{key}` cannot be `{}`", call.name),
            None => format!("there is no function or layer `{}`", call.name),
        };
        self.absent(&call.span, message, &help)
    }

    /// Sets one argument of a call, whether or not it was set before.
    pub fn with_argument(&mut self, callee: &Value<'a>, name: &Name<'a>, argument: Value<'a>) -> Value<'a> {
        let Some(mut call) = callee.callee() else {
            return self
                .must_be(callee, "a call, for one of its arguments to change")
                .unwrap_or(Kind::Wrong.at(&name.span));
        };
        let earlier = call.arguments.iter().position(|(key, ..)| *key == name.text);
        let after = earlier.map_or(Vec::new(), |at| call.arguments.split_off(at).split_off(1));
        if let Some((keys, _)) = self.resolve(call.name).map(Callee::keys) {
            self.bind(&mut call, &keys, 0, vec![(Some(name.clone()), argument)]);
        }
        call.arguments.extend(after);
        Value { kind: Kind::Closure(call.into()), word: None, ..callee.clone() }
    }

    /// The names of the arguments of the layer that a setting names, and those that the setting has given.
    pub fn layer_keys(&mut self, value: &Value<'a>) -> Option<Vec<&'a str>> {
        let (layers, call) = (self.definitions.names(Sort::Layer), value.callee());
        let Some(call) = call else { return self.must_be(value, "a layer") };
        match self.definitions.get(call.name).filter(|definition| definition.sort == Sort::Layer) {
            Some(definition) => Some(Callee::Defined(definition).keys().0),
            None => self.cannot_be(value, call.name, &layers),
        }
    }

    fn expand(
        &mut self,
        definition: Definition<'a>,
        call: Closure<'a>,
        input: Option<Value<'a>>,
        argument: &'a str,
    ) -> Option<Value<'a>> {
        let by_name = self.frames.iter().rposition(|frame| frame.is_argument).unwrap_or(0);
        if argument.is_empty() && self.frames[by_name..].iter().any(|frame| frame.name == call.name) {
            let help = "definitions are expanded in place, so none can be recursive; write the repeats out";
            return self.refuse(&call.span, format!("`{}` calls itself", call.name), help);
        }
        if definition.sort == Sort::Layer && !self.graph.is_layer() {
            return self.refuse(
                &call.span,
                format!("`{}` is a layer, and only functions can stand here", call.name),
                "",
            );
        }
        let (prefix, statement) =
            self.frames.last().map_or(("", ""), |frame| (&frame.prefix, frame.statement));
        let (prefix, statement) = match definition.sort {
            Sort::Layer => (path(prefix, if argument.is_empty() { statement } else { argument }), ""),
            Sort::Function | Sort::Loss => (prefix.into(), statement),
        };
        let (name, site, is_library) = (call.name, self.shown(&call.span), definition.is_library());
        let (is_argument, bindings, mistakes) = (!argument.is_empty(), Vec::new(), self.mistakes);
        self.frames.push(Frame { name, site, is_library, is_argument, bindings, prefix, statement });
        for (key, default) in definition.parameters() {
            let value = match default {
                Some(default) if !call.has(key) => self.evaluate(default).given_as(key),
                _ if call.has(key) || call.is_doubtful => self.need(&call, key, ""),
                _ => self.missing(&call, key),
            };
            self.frame().bindings.push(Binding { name: key, value, is_argument: true, is_read: false });
        }
        if let Some(x) = input {
            self.note_applied();
            self.define("x", x);
        }
        let out = match &definition.item.body {
            Body::Value(expr) => Some(self.evaluate(expr)),
            Body::Section { items, .. } => self.body(definition, items),
            Body::None | Body::Bound(..) => None,
        };
        if let Some(Kind::Tensor(tensor)) =
            out.as_ref().map(|out| &out.kind).filter(|_| definition.sort == Sort::Function)
        {
            let label = path(&self.frame().prefix, name);
            self.graph.label(tensor, label, false);
        }
        if self.mistakes == mistakes && out.as_ref().is_some_and(|out| !out.is_wrong()) {
            self.refuse_idle(&call);
        }
        self.frames.pop();
        out
    }

    fn note_applied(&mut self) {
        let Some(frame) = self.frames.last().filter(|_| self.graph.applied.len() < limits::LAYER_VALUES)
        else {
            return;
        };
        let call = frame.bindings.iter().fold(Call::of(frame.name), |call, binding| {
            call.with(binding.name, self.written(&binding.value))
        });
        self.graph.applied.push(Applied { path: frame.prefix.clone(), call });
    }

    fn missing(&mut self, call: &Closure<'a>, key: &str) -> Value<'a> {
        let start = format!("{}_", call.name);
        let alike = self.definitions.names(Sort::Function).into_iter().find(|name| name.starts_with(&start));
        let help = match alike.filter(|_| call.arguments.is_empty() && self.frames.len() > 2) {
            Some(function) => format!("it is a layer; did you mean the function `{function}`?"),
            None => format!("add it, as in `{key} = ...`"),
        };
        self.absent::<()>(&call.span, format!("`{}` needs `{key}`", call.name), &help);
        Kind::Wrong.at(&call.span)
    }

    /// A setting that nothing has read would otherwise be ignored. Switching something off is no such setting.
    fn refuse_idle(&mut self, call: &Closure<'a>) {
        for (key, _, value) in &call.arguments {
            let is_read = self
                .frame()
                .bindings
                .iter()
                .any(|binding| binding.name == *key && binding.is_read && binding.is_argument);
            let is_off = matches!(value.word, Some("false" | "none"));
            if !is_read && !is_off && !value.holds_tensor() && self.shown(&value.span) == value.span {
                let message =
                    format!("`{}` has no effect in `{}` with these arguments", value.key(), call.name);
                self.refuse::<()>(&value.span, message, "remove it");
            }
        }
    }

    pub(super) fn frame(&mut self) -> &mut Frame<'a> {
        self.frames.last_mut().expect("a definition is being expanded")
    }

    pub(super) fn define(&mut self, name: &'a str, value: Value<'a>) {
        self.frame().bindings.push(Binding { name, value, is_argument: false, is_read: false });
    }
}

/// The functions of numbers that need no definition, and the primitives.
pub fn built_in_names() -> [Vec<&'static str>; 2] {
    let functions = Unary::FUNCTIONS.map(Unary::name).into_iter().chain(["min", "max", "if"]);
    [functions.collect(), PRIMITIVES.map(|(name, _)| name).into()]
}
