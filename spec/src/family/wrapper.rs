//! A multimodal config, which holds its language model's under `text_config`. Only that model is read or trained.

use serde_json::{Map, Value};

use super::config::{Config, brief};
use crate::model::family::Declaration;

pub(super) const TEXT: &str = "text_config";
const TIED: &str = "tie_word_embeddings";
/// The outer keys that speak of the language model. They win over its own.
const OUTER: [&str; 7] = [
    "architectures",
    TIED,
    "quantization_config",
    "id2label",
    "num_labels",
    "classifier_dropout",
    "token_classification_bias",
];

/// Leaves the language model's keys unread, and no others.
pub(super) fn open(config: &mut Config, text_model: &str) {
    let mut inner = config.read(TEXT, "an object", |value| value.as_object().cloned()).unwrap_or_default();
    if let Some(other) = inner.get("model_type").filter(|own| *own != text_model) {
        config.refuse("text_config.model_type", format!("is {}, and not {text_model}", brief(other)));
    }
    inner.retain(|key, _| key != "model_type" && key != "architectures");
    inner.extend(OUTER.into_iter().filter_map(|key| Some((key.into(), config.take(key)?))));
    config.unread = inner;
}

/// The language model's keys, where the family has them.
pub(super) fn close(family: &Declaration, mut keys: Map<String, Value>) -> Map<String, Value> {
    let Some(text_model) = &family.text_model else { return keys };
    let tied = keys.get(TIED).map(|tied| (TIED.into(), tied.clone()));
    keys.insert("model_type".into(), text_model.as_str().into());
    tied.into_iter().chain([(TEXT.into(), keys.into())]).collect()
}
