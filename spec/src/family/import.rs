//! The text of a `config.json` to a spec with the same maths as transformers' model.

use serde_json::{Map, Value};

use super::config::{Config, brief};
use super::evaluate::{Evaluator, Outcome, used_keys};
use super::read::Reader;
use super::text::{Text, text};
use super::{keys, quantized, rope, wrapper};
use crate::base::diagnostic::{Diagnostic, one_of};
use crate::base::limits;
use crate::check::family::LIBRARY;
use crate::model::family::{Declaration, KeyKind};
use crate::{Family, Head, Role, Spec};

#[derive(Clone, Debug, PartialEq)]
pub struct Imported {
    pub spec: Spec,
    /// One line for each way in which the spec departs from the config. Show them to the user.
    pub notices: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("the config is {0} bytes long, and the limit is {limit}", limit = limits::SOURCE_BYTES)]
    TooLong(usize),
    #[error("the config is not valid JSON: {0}")]
    Json(serde_json::Error),
    #[error("the config is not a JSON object")]
    NotAnObject,
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Refused(Vec<Problem>),
    #[error("the family `{family}` makes no valid model of the config: {cause}")]
    Invalid { family: String, cause: String },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{key}` {reason}")]
pub struct Problem {
    pub key: String,
    pub reason: String,
}

/// Those of the library. A base comes before the families that derive from it.
pub fn families() -> &'static [Family] {
    &LIBRARY
}

/// By the library's family of its `model_type`. The spec's model is called `name`. Its roles are `actor` and `critic`,
/// and `mtp` if the config has an MTP head; those of a token classifier are `critic` alone.
pub fn import(name: &str, config_json: &str) -> Result<Imported, ImportError> {
    import_as(families(), name, config_json)
}

/// As [`import`], by one of `families`.
pub fn import_as(families: &[Family], name: &str, config_json: &str) -> Result<Imported, ImportError> {
    if config_json.len() > limits::SOURCE_BYTES {
        return Err(ImportError::TooLong(config_json.len()));
    }
    let value =
        serde_json::from_str(config_json.trim_start_matches('\u{feff}')).map_err(ImportError::Json)?;
    let Value::Object(entries) = value else { return Err(ImportError::NotAnObject) };
    let mut imported = import_entries(families, entries)?;
    let printable = name.chars().map(|c| if c == '"' || c == '\\' || c.is_control() { '_' } else { c });
    imported.spec.model.name = printable.take(limits::NAME_BYTES / 4).collect();
    Ok(imported)
}

pub(super) fn import_entries(
    families: &[Family],
    entries: Map<String, Value>,
) -> Result<Imported, ImportError> {
    let mut config = Config::new(entries, "");
    let Some(Family(family)) = family(families, &mut config) else {
        return Err(ImportError::Refused(config.problems));
    };
    let invalid = |cause: String| ImportError::Invalid { family: family.name.clone(), cause };
    if let Some(text_model) = &family.text_model {
        wrapper::open(&mut config, text_model);
    }
    if family.names.get(rope::LOCAL_BASE).is_some() {
        rope::respell_by_kind(&mut config);
    }
    let is_classifier = is_classifier(family, &mut config);
    let text = read(family, &mut config).map_err(invalid)?;
    let value_dropout = if is_classifier { one_label(&mut config) } else { 0.0 };
    let mxfp4_experts = quantized::import(&mut config);
    keys::judge_unread(&mut config, &family.name);
    if !config.problems.is_empty() {
        return Err(ImportError::Refused(config.problems));
    }
    let mut spec = crate::parse(&family.name, &text.text).map_err(|found| {
        let whole = |error: &Diagnostic| {
            error.help.iter().fold(error.message.clone(), |message, help| format!("{message}; {help}"))
        };
        let problems: Option<_> = found.errors().iter().map(|error| problem(&text, error)).collect();
        problems.map_or_else(
            || invalid(Vec::from_iter(found.errors().iter().map(whole)).join("; ")),
            ImportError::Refused,
        )
    })?;
    (spec.model.dropout.value, spec.precision.mxfp4_experts) = (value_dropout, mxfp4_experts);
    let mtp = spec.model.mtp.map(|_| Role {
        name: "mtp".into(),
        heads: vec![Head::Lm, Head::Mtp],
        ..Role::actor()
    });
    let notice = "the role `mtp` trains the MTP head too; `actor` leaves it out, as transformers does";
    config.notices.extend(mtp.as_ref().map(|_| notice.into()));
    spec.roles = match is_classifier {
        true => vec![Role::critic()],
        false => [Role::actor(), Role::critic()].into_iter().chain(mtp).collect(),
    };
    Ok(Imported { spec, notices: config.notices })
}

fn read(family: &Declaration, config: &mut Config) -> Outcome<Text> {
    let mut evaluator = Evaluator::new(family, Reader::new(family, config));
    let text = text(&mut evaluator)?;
    for (name, _) in used_keys(family).into_iter().filter(|(_, key)| key.kind == KeyKind::Choice) {
        evaluator.look_up(name)?;
    }
    // Beside the stand-in for a bad value, they would mislead.
    if evaluator.source.config.problems.is_empty() {
        let [refusals, notices] = [evaluator.remarks(&family.refusals)?, evaluator.remarks(&family.notices)?];
        refusals.into_iter().for_each(|(key, reason)| evaluator.source.config.refuse(key, reason));
        let line = |(name, text): (&str, String)| {
            if family.names.get(name).is_some() { format!("`{name}` {text}") } else { text }
        };
        evaluator.source.config.notices.extend(notices.into_iter().map(line));
    }
    Ok(text)
}

/// An error in the spec's text, in the words of the key whose value it is in.
fn problem(text: &Text, error: &Diagnostic) -> Option<Problem> {
    let (range, key) = text.keys.iter().find(|(range, _)| range.contains(&error.start()))?;
    let reason = match error.message.split_once("` must be ") {
        Some((_, rest)) => format!("must be {rest}"),
        None => format!("comes to {}, and {}", &text.text[range.clone()], error.message),
    };
    Some(Problem { key: key.clone(), reason })
}

fn family<'a>(families: &'a [Family], config: &mut Config) -> Option<&'a Family> {
    let written = config.take("model_type");
    let named =
        families.iter().filter(|family| written.as_ref().is_some_and(|name| name == family.model_type()));
    // One wrapper can hold several kinds of language model.
    let inner = config.unread.get(wrapper::TEXT).and_then(|text| text["model_type"].as_str());
    let found = named.max_by_key(|family| inner.is_some() && family.0.text_model.as_deref() == inner);
    if found.is_none() {
        let mut types: Vec<_> = families.iter().map(Family::model_type).collect();
        types.sort();
        types.dedup();
        let found = written
            .as_ref()
            .map_or("is missing".into(), |name| format!("is {}, which is not supported", brief(name)));
        let advice = match families.iter().all(|family| family.definitions().is_empty()) {
            true => {
                let name = written.as_ref().and_then(Value::as_str).unwrap_or_default();
                let start = nearest(families, name, &config.unread).map_or(String::new(), |family| {
                    format!(
                        ". The nearest to start from is printed by `shardwright library {}`",
                        family.name()
                    )
                });
                format!("it can be {}, or a family of your own with --family{start}", one_of(&types))
            }
            false => format!("the family's file is for {}", one_of(&types)),
        };
        config.refuse("model_type", format!("{found}; {advice}"));
    }
    found
}

/// By the config's keys that it reads, the start that the two names share, and least by its keys that the config lacks.
fn nearest<'a>(families: &'a [Family], model_type: &str, config: &Map<String, Value>) -> Option<&'a Family> {
    let inner = config.get(wrapper::TEXT).and_then(Value::as_object);
    let likeness = |Family(family): &&Family| {
        let keys = used_keys(family);
        let read = keys.iter().filter(|(name, _)| inner.unwrap_or(config).contains_key(*name)).count() as i64;
        let shared = family.model_type.bytes().zip(model_type.bytes()).take_while(|(a, b)| a == b).count();
        let named = if shared >= 4 { shared as i64 } else { 0 };
        (4 * (read + named) - (keys.len() as i64 - read), family.text_model.is_some() == inner.is_some())
    };
    families.iter().rev().max_by_key(likeness)
}

fn is_classifier(family: &Declaration, config: &mut Config) -> bool {
    // Early configs spell some classes in other capitals.
    let role = |name: &Value| {
        family
            .classes
            .iter()
            .find(|(_, class)| name.as_str().is_some_and(|name| name.eq_ignore_ascii_case(class)))
    };
    let names = config.read("architectures", "a list", |value| value.as_array().cloned()).unwrap_or_default();
    if let Some(other) = names.iter().find(|name| role(name).is_none()) {
        let class = family.classes.get("lm").map_or("", String::as_str);
        config.refuse(
            "architectures",
            format!("has {}, which is not supported; {} imports as {class}", brief(other), family.name),
        );
    }
    names.iter().filter_map(role).any(|(role, _)| role == "value")
}

/// A critic is a token classifier with one label. Returns its dropout.
fn one_label(config: &mut Config) -> f64 {
    let named =
        config.read("id2label", "an object", |value| value.as_object().map(|labels| labels.len() as u64));
    let labels = config.size("num_labels").or(named).unwrap_or(2);
    if labels != 1 {
        config.refuse("num_labels", format!("comes to {labels}, and a critic has one label"));
    }
    if !config.flag("token_classification_bias", true) {
        config.refuse("token_classification_bias", "is false, and the value head always has a bias");
    }
    config.real("classifier_dropout", "from 0 to below 1", |rate| (0.0..1.0).contains(&rate)).unwrap_or(0.1)
}
