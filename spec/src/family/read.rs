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
        Reader { given: keys.map(|(name, key)| (name, take(config, family, name, key))).collect(), config }
    }
}

fn take(config: &mut Config, family: &Declaration, name: &str, key: &Key) -> Given {
    let (is_null, own) = (config.is_null(name), config.take(name));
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
            let each = value.as_array().ok_or_else(|| must_be("a list"))?.iter().map(choice);
            Expression::List(each.collect::<Result<_, _>>().map_err(|reason| format!("has {reason}"))?)
        }
        KeyKind::Indices => {
            let layers = value.as_array().and_then(|all| all.iter().map(Value::as_u64).collect());
            return layers.map(Given::Layers).ok_or_else(|| must_be("a list of layers"));
        }
        KeyKind::Any | KeyKind::Rope => Expression::word(true),
    }))
}

impl<'a> Source<'a> for Reader<'a> {
    fn key(evaluator: &mut Evaluator<'a, Self>, name: &'a str, key: &'a Key) -> Outcome<Expression> {
        if key.kind == KeyKind::Rope {
            return self::rope(evaluator, key);
        }
        let is_per_layer = matches!(key.kind, KeyKind::Each | KeyKind::Indices);
        let (layer, layers) = (if is_per_layer { evaluator.index(name)? } else { 0 }, evaluator.layers);
        let Reader { config, given } = &mut evaluator.source;
        let given = given.entry(name).or_insert(Given::Absent);
        match given {
            Given::Value(Expression::List(each)) if each.len() == layers => return Ok(each[layer].clone()),
            Given::Value(Expression::List(each)) => {
                config.refuse(name, format!("has {} entries for {layers} layers", each.len()))
            }
            Given::Value(value) => return Ok(value.clone()),
            Given::Layers(listed) => return Ok(Expression::word(listed.contains(&(layer as u64)))),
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
    let defaults = rope::Defaults { theta, positions: positions as u64, fraction, scales_scores, axes };
    Ok(Expression::word(print::rope(&rope::import(evaluator.source.config, defaults))))
}
