//! A family read backwards: the keys that a model comes to. A key that stands alone as a setting takes that setting's
//! value, and any other has its `write`. The result is only a guess, which the caller imports again.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::evaluate::{Evaluator, Outcome, Source, used_keys};
use super::operators::truth;
use super::{read, rope};
use crate::base::limits;
use crate::model::call::Applied;
use crate::model::family::{Binding, Declaration, Expression, Key, KeyKind};
use crate::model::layer::path;
use crate::print::real;
use crate::syntax::Number;
use crate::{BoundLayer, Call, Dropout, Model, Positions};

struct Writer<'a> {
    model: &'a Model,
    trunk: Vec<Applied>,
    /// The blocks of the layers, each once.
    blocks: Vec<&'a BoundLayer>,
    /// The first value of each key that is not `none`.
    found: BTreeMap<&'a str, Expression>,
    steps: usize,
}

/// The keys, and what the family's `lacks` statements say of them.
pub(super) fn keys(family: &Declaration, model: &Model) -> Outcome<(Map<String, Value>, Vec<String>)> {
    let mut seen = std::collections::BTreeSet::new();
    let blocks: Vec<_> =
        model.layers.iter().filter(|&&id| seen.insert(id)).map(|&id| &model.block(id).part).collect();
    let (trunk, found) = (trunk(model), BTreeMap::new());
    let mut writer = Writer { model, trunk: trunk.clone(), blocks: blocks.clone(), found, steps: 0 };
    for (place, template) in family.settings.iter() {
        match place.split_once('.').unwrap_or(("model", place)) {
            ("block", name) => {
                blocks.iter().for_each(|block| writer.bind(family, template, &block.applied, ("", name), 0))
            }
            place => writer.bind(family, template, &trunk, place, 0),
        }
    }
    let (mut evaluator, mut keys) = (Evaluator::new(family, writer), Map::new());
    evaluator.layers = model.layers.len();
    for (name, key) in used_keys(family) {
        let (write, found) = (key.options.get("write"), evaluator.source.found.get(name));
        match (key.kind, write) {
            (KeyKind::Rope, _) => {
                keys.extend(rope::export(model, has(key, "fraction"), has(key, "needs_scaling")))
            }
            (KeyKind::Each, Some(write)) => {
                _ = keys.insert(name.into(), evaluator.each_layer(write)?.iter().map(to_json).collect())
            }
            (KeyKind::Indices, Some(write)) => {
                let listed = evaluator.each_layer(write)?.iter().map(truth).collect::<Outcome<Vec<_>>>()?;
                keys.insert(name.into(), (0..listed.len()).filter(|&layer| listed[layer]).collect());
            }
            (KeyKind::Each | KeyKind::Indices | KeyKind::Layered | KeyKind::LowerLimit, None) => {}
            (kind, None) if kind != KeyKind::Choice && found.is_none() => {}
            _ => {
                let value = evaluator.look_up(name)?;
                let is_null = key.options.get("null").is_some_and(Expression::is_none);
                keys.extend((!value.is_none() || is_null).then(|| (name.into(), typed(&value, key))));
            }
        }
    }
    for (name, _) in used_keys(family).into_iter().filter(|(_, key)| has(key, "in_rope")) {
        if let (Some(value), Some(Value::Object(inner))) =
            (keys.shift_remove(name), keys.get_mut(rope::OBJECTS[0]))
        {
            inner.entry(name).or_insert(value);
        }
    }
    if used_keys(family).iter().any(|(_, key)| has(key, "by_kind")) {
        rope::spell_by_kind(&mut keys);
    }
    Ok((keys, evaluator.remarks(&family.lacks)?.into_iter().map(|(_, text)| text).collect()))
}

fn has(key: &Key, option: &str) -> bool {
    key.options.get(option).is_some()
}

fn to_json(value: &Expression) -> Value {
    match value.plain() {
        &Expression::Number(Number::Whole(whole)) => json!(whole),
        &Expression::Number(Number::Real(real)) => json!(real),
        Expression::Text(text) => json!(text),
        Expression::List(elements) => elements.iter().map(to_json).collect(),
        _ if value.is_none() => Value::Null,
        _ if value.is("true") || value.is("false") => json!(value.is("true")),
        _ => json!(value.to_string()),
    }
}

/// transformers checks that a real number is written as one.
fn typed(value: &Expression, key: &Key) -> Value {
    value
        .number()
        .filter(|_| key.kind == KeyKind::Number)
        .map_or_else(|| to_json(value), |number| json!(number.real()))
}

fn expression(call: &Call) -> Expression {
    let number = call.name.parse().map(Number::Whole).or_else(|_| call.name.parse().map(Number::Real));
    number
        .ok()
        .filter(|number| number.real().is_finite())
        .map_or_else(|| Expression::word(&call.name), Expression::Number)
}

/// The settings outside the blocks, as if they were the arguments of calls.
fn trunk(model: &Model) -> Vec<Applied> {
    let optional = |size: Option<u64>| size.map_or(Call::of("none"), Call::of);
    let positions = match model.positions {
        Positions::Learned { count } => Call::of("learned").with("count", Call::of(count)),
        Positions::Rope(_) | Positions::None => Call::of("none"),
    };
    let own = Call::of("model")
        .with("vocab", Call::of(model.vocab))
        .with("hidden", Call::of(model.hidden))
        .with("layers", Call::of(model.layers.len()))
        .with("init_std", Call::of(real(model.init_std)))
        .with("max_positions", optional(model.max_positions))
        .with("positions", positions)
        .with("norm", Call::of("norm").with("eps", Call::of(real(model.norm.eps))));
    let rates = Dropout::NAMES.into_iter().zip(model.dropout.rates());
    let dropout = rates.fold(Call::of("dropout"), |call, (name, rate)| call.with(name, Call::of(real(rate))));
    let lm =
        Call::of("lm").with("tied", Call::of(model.lm_head.tied)).with("bias", Call::of(model.lm_head.bias));
    let lm = lm.with(
        "logits",
        model.lm_head.logits.as_ref().map_or(Call::of("none"), |function| function.call.clone()),
    );
    let mtp = Call::of("mtp").with("depth", Call::of(model.mtp.map_or(0, |mtp| mtp.depth)));
    let parts = [("model.norm", &model.own_norm), ("model.embedding", &model.embedding)]
        .into_iter()
        .flat_map(|(around, part)| {
            let applied = part.iter().flat_map(|part| &part.applied);
            applied
                .map(move |applied| Applied { path: path(around, &applied.path), call: applied.call.clone() })
        });
    [own, dropout, lm, mtp]
        .into_iter()
        .map(|call| Applied { path: call.name.clone(), call })
        .chain(parts)
        .collect()
}

fn at<'a>(applied: &'a [Applied], path: &str) -> Vec<&'a Call> {
    applied.iter().filter(|applied| applied.path == path).map(|applied| &applied.call).collect()
}

/// A layer's own argument, before that of any layer which it is made of.
fn setting<'a>(applied: &'a [Applied], (around, name): (&str, &str)) -> Option<&'a Call> {
    at(applied, around).into_iter().find_map(|call| call.get(name))
}

/// The name of the call that a template is, through any `let`.
fn callee<'a>(family: &'a Declaration, template: &'a Expression) -> Option<&'a str> {
    let resolved = std::iter::successors(Some(template), |template| match template {
        Expression::Word(word) => match family.names.get(word) {
            Some(Binding::Let(inner)) => Some(inner),
            _ => None,
        },
        _ => None,
    });
    match resolved.take(limits::NESTING).last()? {
        Expression::Call(name, _) if name != "if" && name != "when" => Some(name),
        _ => None,
    }
}

impl<'a> Writer<'a> {
    fn bind(
        &mut self,
        family: &'a Declaration,
        template: &'a Expression,
        applied: &[Applied],
        place: (&str, &str),
        depth: usize,
    ) {
        self.bind_to(family, template, applied, &path(place.0, place.1), setting(applied, place), depth)
    }

    /// Walks a template beside the model's `value` for it, which lies at `place`.
    fn bind_to(
        &mut self,
        family: &'a Declaration,
        template: &'a Expression,
        applied: &[Applied],
        place: &str,
        value: Option<&Call>,
        depth: usize,
    ) {
        self.steps += 1;
        if depth > limits::EXPANSION_DEPTH || self.steps > limits::EXPANSION {
            return;
        }
        let calls = at(applied, place);
        match template {
            Expression::Word(word) => match (family.names.entry(word), value) {
                (Some((_, Binding::Let(inner))), _) => {
                    self.bind_to(family, inner, applied, place, value, depth + 1)
                }
                (Some((name, Binding::Key(_))), Some(value))
                    if self.found.get(name).is_none_or(Expression::is_none) =>
                {
                    self.found.insert(name, expression(value));
                }
                _ => {}
            },
            Expression::Call(name, arguments) if name == "if" || name == "when" => {
                let branches: Vec<_> =
                    arguments.iter().skip(1).map(|(_, branch)| (branch, callee(family, branch))).collect();
                let called = branches
                    .iter()
                    .find(|(_, callee)| calls.iter().any(|call| Some(call.name.as_str()) == *callee));
                // Of two calls, the one that the model makes; or else the last.
                let has_calls = branches.iter().all(|(_, callee)| callee.is_some());
                let taken = called
                    .or(branches.last().filter(|_| has_calls))
                    .map_or(&branches[..], std::slice::from_ref);
                taken
                    .iter()
                    .for_each(|(branch, _)| self.bind_to(family, branch, applied, place, value, depth + 1));
            }
            Expression::Call(name, arguments) if crate::syntax::is_name(name) => {
                let same = calls.iter().copied().find(|call| call.name == *name);
                let candidates: Vec<_> =
                    same.into_iter().chain(calls.iter().rev().copied()).chain(value).collect();
                for (index, (key, inner)) in arguments.iter().enumerate() {
                    let found = candidates.iter().find_map(|call| match key.as_str() {
                        "" => call.arguments.get(index),
                        key => call.arguments.iter().find(|argument| argument.name == key),
                    });
                    if let Some(argument) = found {
                        self.bind_to(
                            family,
                            inner,
                            applied,
                            &path(place, &argument.name),
                            Some(&argument.value),
                            depth + 1,
                        );
                    }
                }
            }
            _ => {}
        }
    }
}

impl<'a> Source<'a> for Writer<'a> {
    fn key(evaluator: &mut Evaluator<'a, Self>, name: &'a str, key: &'a Key) -> Outcome<Expression> {
        match (key.options.get("write"), evaluator.source.found.get(name)) {
            (Some(write), _) if key.kind == KeyKind::Each || key.kind == KeyKind::Indices => {
                evaluator.evaluate(write)
            }
            (Some(write), _) => evaluator.at(None, |evaluator| evaluator.evaluate(write)),
            (None, Some(found)) => Ok(found.clone()),
            (None, None) => read::default(evaluator, key),
        }
    }

    /// Outside a layer, the first value in any layer that is not `none`.
    fn setting(evaluator: &mut Evaluator<'a, Self>, path: &str) -> Outcome<Expression> {
        let place = path.rsplit_once('.').unwrap_or(("", path));
        if let Some(value) = setting(&evaluator.source.trunk, place) {
            return Ok(expression(value));
        }
        let (layer, Writer { model, blocks, .. }) = (evaluator.layer(), &evaluator.source);
        let blocks = layer.map_or(blocks.clone(), |layer| vec![&model.layer(layer).part]);
        let place = if place.0 == "block" { ("", place.1) } else { place };
        let mut values = blocks.iter().filter_map(|block| setting(&block.applied, place)).map(expression);
        Ok(values.find(|value| !value.is_none()).unwrap_or(Expression::none()))
    }
}
