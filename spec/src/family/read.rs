//! A family's keys, from a config. A bad value is refused once it is needed, and the default stands in for it, so that
//! one run names every key at fault.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::config::{Config, brief};
use super::evaluate::{Evaluator, Outcome, Source, used_keys};
use super::operators::truth;
use super::rope;
use crate::base::diagnostic::one_of;
use crate::base::limits;
use crate::model::family::{Declaration, Expression, Key, KeyKind};
use crate::print;
use crate::syntax::Number;

enum Given {
    Absent,
    Null,
    Value(Expression),
    Layers(BTreeSet<u64>),
    ByLayer(BTreeMap<usize, Expression>),
    /// The name that it was given under, and why it is refused.
    Bad(String, String),
    /// It has been refused.
    Refused,
}

pub(super) struct Reader<'a> {
    pub config: &'a mut Config,
    given: BTreeMap<&'a str, Given>,
}

impl<'a> Reader<'a> {
    pub fn new(family: &'a Declaration, config: &'a mut Config) -> Self {
        let keys = used_keys(family).into_iter().filter(|(_, key)| key.kind != KeyKind::Rope);
        let given: BTreeMap<_, _> = keys.map(|(name, key)| (name, take(config, family, name, key))).collect();
        // What is left of it asks for other differences between layers.
        if let Some(Value::Object(layers)) = config.unread.get_mut(PER_LAYER) {
            layers.retain(|_, own| own.as_object().is_none_or(|own| !own.is_empty()));
        }
        Reader { given, config }
    }
}

const PER_LAYER: &str = "per_layer_config";

fn layered(config: &mut Config, key: &Key) -> Given {
    let Some(Value::Object(layers)) = config.unread.get_mut(PER_LAYER) else { return Given::Absent };
    let name = key.options.get("name").map(Expression::to_string).unwrap_or_default();
    let each = layers.iter_mut().filter_map(|(layer, own)| {
        let (layer, own) = (layer.parse().ok()?, own.as_object_mut()?);
        let size = own.get(&name)?.as_u64().filter(|size| (1..=limits::SIZE).contains(size))?;
        own.shift_remove(&name).map(|_| (layer, Expression::whole(size as usize)))
    });
    Given::ByLayer(each.collect())
}

fn take(config: &mut Config, family: &Declaration, name: &str, key: &Key) -> Given {
    if key.kind == KeyKind::Layered {
        return layered(config, key);
    }
    let (is_null, own) = match key.options.get("in_rope") {
        Some(_) => (false, rope::take_inner(config, name)),
        None => (config.is_null(name), config.take(name)),
    };
    let alias = key
        .options
        .get("also")
        .map(Expression::to_string)
        .and_then(|alias| Some((config.take(&alias)?, alias)));
    let (value, name) = match (own, alias) {
        (Some(own), Some((other, alias)))
            if own != other && own.as_f64().is_none_or(|own| Some(own) != other.as_f64()) =>
        {
            return Given::Bad(name.into(), format!("disagrees with `{alias}`; keep one of the two"));
        }
        (Some(own), _) => (own, name.into()),
        (None, Some(alias)) => alias,
        (None, None) => return if is_null { Given::Null } else { Given::Absent },
    };
    typed(&value, family, key).unwrap_or_else(|reason| Given::Bad(name, reason))
}

fn typed(value: &Value, family: &Declaration, key: &Key) -> Result<Given, String> {
    let least = key.options.get("least").and_then(Expression::number).map(Number::real);
    let must_be = |what: &str| format!("must be {what}, not {}", brief(value));
    let choice = |value: &Value| {
        let choices = key.options.get("of").map_or(Vec::new(), Expression::inner);
        let found = choices.iter().find(|choice| match choice {
            Expression::Text(text) => value == text,
            _ => choice.number().map(Number::real) == value.as_f64(),
        });
        found.map(|&choice| choice.clone()).ok_or_else(|| {
            let choices: Vec<_> = choices.iter().map(|choice| choice.to_string().replace('"', "")).collect();
            format!("{}, and {} has only {}", brief(value), family.name, one_of(&choices))
        })
    };
    Ok(Given::Value(match key.kind {
        KeyKind::Size | KeyKind::Whole => {
            let least = least.unwrap_or(f64::from(key.kind == KeyKind::Size));
            let whole = value
                .as_f64()
                .filter(|real| real.fract() == 0.0 && (least..=limits::SIZE as f64).contains(real));
            let whole =
                whole.ok_or_else(|| must_be(&format!("a whole number from {least} to {}", limits::SIZE)))?;
            Expression::Number(Number::Whole(whole as i64))
        }
        KeyKind::Number => {
            let real = value.as_f64().filter(|&real| least.is_none_or(|least| real >= least));
            let range = least.map_or(String::new(), |least| format!(" of {least} or more"));
            Expression::Number(Number::Real(real.ok_or_else(|| must_be(&format!("a number{range}")))?))
        }
        KeyKind::Flag => Expression::word(value.as_bool().ok_or_else(|| must_be("true or false"))?),
        KeyKind::Choice => choice(value).map_err(|reason| format!("is {reason}"))?,
        KeyKind::Each => {
            let letters =
                value.as_str().map(|text| text.chars().map(|letter| letter.to_string().into()).collect());
            let each =
                value.as_array().or(letters.as_ref()).ok_or_else(|| must_be("a list"))?.iter().map(choice);
            if each.len() == 0 {
                return Ok(Given::Absent);
            }
            Expression::List(each.collect::<Result<_, _>>().map_err(|reason| format!("has {reason}"))?)
        }
        KeyKind::Indices => {
            let layers = value.as_array().and_then(|all| all.iter().map(Value::as_u64).collect());
            return layers.map(Given::Layers).ok_or_else(|| must_be("a list of layers"));
        }
        KeyKind::LowerLimit => {
            let is_infinite = |end: &Value| end.get("__float__").unwrap_or(end) == "Infinity";
            let is_open = value.as_array().is_some_and(|ends| ends.len() == 2 && is_infinite(&ends[1]));
            let start = value[0].as_f64().filter(|_| is_open);
            Expression::Number(Number::Real(start.ok_or_else(|| must_be("a range with no upper limit"))?))
        }
        KeyKind::Any | KeyKind::Rope | KeyKind::Layered => Expression::word(true),
    }))
}

impl<'a> Source<'a> for Reader<'a> {
    fn key(evaluator: &mut Evaluator<'a, Self>, name: &'a str, key: &'a Key) -> Outcome<Expression> {
        if key.kind == KeyKind::Rope {
            return self::rope(evaluator, key);
        }
        let is_per_layer = matches!(key.kind, KeyKind::Each | KeyKind::Indices | KeyKind::Layered);
        let (layer, layers) = (if is_per_layer { evaluator.index(name)? } else { 0 }, evaluator.layers);
        let Reader { config, given } = &mut evaluator.source;
        let counted = key.options.get("counts").and_then(|list| given.get(list.to_string().as_str()));
        if let Some(Given::Value(Expression::List(each))) = counted {
            return Ok(Expression::whole(each.len()));
        }
        let given = given.entry(name).or_insert(Given::Absent);
        match given {
            Given::Value(Expression::List(each)) if each.len() == layers => return Ok(each[layer].clone()),
            Given::Value(Expression::List(each)) => {
                config.refuse(name, format!("has {} entries for {layers} layers", each.len()))
            }
            Given::Value(value) => return Ok(value.clone()),
            Given::Layers(listed) => return Ok(Expression::word(listed.contains(&(layer as u64)))),
            Given::ByLayer(each) => {
                return each
                    .get(&layer)
                    .cloned()
                    .map_or_else(|| Ok(evaluator.option(key, "name")?.unwrap_or(Expression::none())), Ok);
            }
            Given::Bad(name, reason) => config.refuse(name, reason.clone()),
            Given::Null if key.options.get("null").is_some() => {
                return Ok(evaluator.option(key, "null")?.unwrap_or(Expression::none()));
            }
            Given::Absent | Given::Null => match (key.kind, key.options.get("default")) {
                (KeyKind::Choice | KeyKind::Indices | KeyKind::Any, _) => return default(evaluator, key),
                (KeyKind::Size, Some(Expression::Number(number))) => {
                    config.notices.push(format!("`{name}` is absent, so it is {number}, as in transformers"));
                    return default(evaluator, key);
                }
                (_, Some(_)) => return default(evaluator, key),
                (_, None) => config.refuse(name, "is missing"),
            },
            Given::Refused => {}
        }
        *given = Given::Refused;
        default(evaluator, key)
    }

    fn setting(_: &mut Evaluator<'a, Self>, path: &str) -> Outcome<Expression> {
        Err(format!("`{path}` is a setting of a model, which only `write` and `lacks` can read"))
    }
}

pub(super) fn default<'a, S: Source<'a>>(
    evaluator: &mut Evaluator<'a, S>,
    key: &'a Key,
) -> Outcome<Expression> {
    Ok(match (evaluator.option(key, "default")?, key.options.get("of")) {
        (Some(default), _) => default,
        (None, Some(choices)) => choices.inner()[0].clone(),
        (None, None) if key.kind == KeyKind::Indices => Expression::word(false),
        (None, None) => Expression::none(),
    })
}

fn rope<'a>(evaluator: &mut Evaluator<'a, Reader<'a>>, key: &'a Key) -> Outcome<Expression> {
    let mut number = |name: &str| {
        let value = evaluator.option(key, name)?;
        value
            .map(|value| {
                value.number().map(Number::real).ok_or_else(|| format!("`{name}` is {value}, and no number"))
            })
            .transpose()
    };
    let (theta, positions, fraction) =
        (number("theta")?.unwrap_or_default(), number("positions")?.unwrap_or_default(), number("fraction")?);
    let mut flag = |name: &str| evaluator.option(key, name)?.map_or(Ok(false), |flag| truth(&flag));
    let (scales_scores, axes) = (flag("scales_scores")?, flag("axes")?);
    let needs_scaling = key.options.get("needs_scaling").is_some();
    let defaults =
        rope::Defaults { theta, positions: positions as u64, fraction, scales_scores, axes, needs_scaling };
    Ok(Expression::word(print::rope(&rope::import(evaluator.source.config, defaults))))
}
