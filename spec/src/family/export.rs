//! A model to a `config.json`, in a family that has exactly its maths: one whose config for it imports as the same model.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::import::{families, import_entries};
use super::{tensors, wrapper, write};
use crate::{Family, Head, Model};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExportError {
    #[error("the spec says `family = {family}`, which does not fit: {}{}", .lacks.join("; "), instead(.fits))]
    NotItsFamily { family: String, lacks: Vec<String>, fits: Option<String> },
    #[error("the spec names no family, and the nearest is {nearest}: {}{}", .lacks.join("; "), instead(.fits))]
    NoFamily { nearest: String, lacks: Vec<String>, fits: Option<String> },
    #[error("transformers' {family} has no {what}")]
    NoHead { family: String, what: &'static str },
    #[error("PEFT has no place for {0}; export the adapters merged")]
    NoAdapter(String),
}

fn instead(fits: &Option<String>) -> String {
    fits.as_ref()
        .map_or("; no other family fits either".into(), |family| format!("; `family = {family}` fits"))
}

/// A family's config for a model, and how the model that this stands for departs from it.
struct Fit {
    family: Family,
    config: Map<String, Value>,
    lacks: Vec<String>,
    /// The greater, the less alike the two are.
    distance: usize,
}

/// More than any count of differences.
const UNLIKE: usize = 1 << 16;

fn fit(family: &Family, model: &Model) -> Fit {
    let mut config = Map::from_iter([
        ("architectures".into(), json!([family.0.classes.get("lm")])),
        ("model_type".into(), json!(family.model_type())),
    ]);
    let compared = write::keys(&family.0, model).and_then(|(keys, lacks)| {
        config.extend(wrapper::close(&family.0, keys));
        let again = import_entries(std::slice::from_ref(family), config.clone())
            .map_err(|error| error.to_string())?;
        Ok([departures(model, &again.spec.model, family.name()), lacks].concat())
    });
    let distance = compared.as_ref().map_or(UNLIKE, Vec::len);
    let lacks = compared.unwrap_or_else(|cause| {
        vec![format!("it has no config for the model: {}", cause.replace('\n', ", "))]
    });
    Fit { family: family.clone(), config, lacks, distance }
}

fn departures(model: &Model, again: &Model, family: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(
        model
            .compare(again)
            .iter()
            .map(|difference| difference.line("in the model", &format!("in {family}"))),
    );
    let parameters = |model: &Model| {
        let heads: Vec<_> = model.heads().into_iter().filter(|&head| head != Head::Value).collect();
        BTreeSet::from_iter(
            model.parameters_with(&heads).into_iter().map(|one| (one.layer.is_some(), one.name, one.shape)),
        )
    };
    let (own, other) = (parameters(model), parameters(again));
    let odd =
        own.symmetric_difference(&other).next().filter(|(is_in_layer, ..)| lines.is_empty() || !is_in_layer);
    lines.extend(odd.map(|one @ (_, name, _)| {
        format!("only {} has such a `{name}`", if own.contains(one) { "the model" } else { family })
    }));
    lines
}

/// Without what a config for these heads leaves out.
fn exported(model: &Model, heads: &[Head]) -> Model {
    Model { mtp: model.mtp.filter(|_| heads.contains(&Head::Mtp)), lora: None, ..model.clone() }
}

/// The first of the library's implied families that fits; or else the nearest of those with names for the most of its modules.
fn nearest(model: &Model) -> Fit {
    let mut fits = Vec::new();
    for family in families().iter().filter(|family| family.0.is_implied) {
        match fit(family, model) {
            fit if fit.lacks.is_empty() => return fit,
            fit => fits.push(fit),
        }
    }
    let distance = |fit: &Fit| (tensors::unnamed(&fit.family, model), fit.distance);
    fits.into_iter().min_by_key(distance).expect("the library has families")
}

fn fitting(model: &Model) -> Result<Fit, ExportError> {
    let model = &exported(model, &[]);
    let own = model.family.as_ref().map_or_else(|| nearest(model), |family| fit(family, model));
    if own.lacks.is_empty() {
        return Ok(own);
    }
    let fits = families()
        .iter()
        .find(|family| fit(family, model).lacks.is_empty())
        .map(|family| family.name().into());
    let (family, lacks) = (own.family.name().into(), own.lacks);
    Err(match model.family {
        Some(_) => ExportError::NotItsFamily { family, lacks, fits },
        None => ExportError::NoFamily { nearest: family, lacks, fits },
    })
}

/// The family that the model exports as: the one it names, or else the first implied one that fits.
pub fn family(model: &Model) -> Result<Family, ExportError> {
    fitting(model).map(|fit| fit.family)
}

/// The family whose names the model's weights go by: the one it names, or else the nearest. Unlike [`family`] this
/// cannot fail, so a model with a feature added still loads its weights.
pub fn naming(model: &Model) -> Family {
    model.family.clone().unwrap_or_else(|| nearest(&exported(model, &[])).family)
}

/// The config of the model's language-model head. A spec knows neither the tokenizer nor the type in
/// which weights are saved, so the caller adds `bos_token_id`, `eos_token_id` and `dtype`.
pub fn config(model: &Model) -> Result<Value, ExportError> {
    config_with(model, &[Head::Lm])
}

/// As [`config`], for a role's heads. A critic is a token classifier with one label.
pub fn config_with(model: &Model, heads: &[Head]) -> Result<Value, ExportError> {
    let Fit { family, mut config, .. } = fitting(model)?;
    let lacking = |what| ExportError::NoHead { family: family.name().into(), what };
    if model.mtp.is_some() && heads.contains(&Head::Mtp) {
        let with_head = fit(&family, &exported(model, heads));
        if !with_head.lacks.is_empty() {
            return Err(lacking(if with_head.config == config {
                "MTP head"
            } else {
                "MTP block unlike the last layer"
            }));
        }
        config = with_head.config;
    }
    if heads.contains(&Head::Value) {
        let class = family.0.classes.get("value").ok_or(lacking("token classifier to hold a critic"))?;
        config.extend([
            ("architectures".into(), json!([class])),
            ("id2label".into(), json!({ "0": "LABEL_0" })),
            ("label2id".into(), json!({ "LABEL_0": 0 })),
            ("classifier_dropout".into(), json!(model.dropout.value)),
        ]);
    }
    Ok(Value::Object(config))
}
