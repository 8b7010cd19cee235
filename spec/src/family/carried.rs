//! The keys of a source's `config.json` that a spec does not model, such as `use_cache`, on their way into an export.

use serde_json::{Map, Value};

use super::import::{families, import_entries};
use crate::Family;

/// Keys that describe the source's files and not its model, or that restate a setting which an export spells otherwise.
const STALE: [&str; 12] = [
    "_name_or_path",
    "auto_map",
    "dtype",
    "id2label",
    "label2id",
    "num_labels",
    "quantization_config",
    "rope_parameters",
    "tokenizer_class",
    "torch_dtype",
    "transformers.js_config",
    "transformers_weights",
];

/// The keys of `source` that `own` lacks and that still hold: beside them, `own` describes the same model.
pub fn carried_keys(
    family: Option<&Family>,
    own: &Map<String, Value>,
    source: &Map<String, Value>,
) -> Map<String, Value> {
    let families = family.map_or(families(), std::slice::from_ref);
    let model = |config: Map<String, Value>| Some(import_entries(families, config).ok()?.spec.model);
    let same_family = own.get("model_type") == source.get("model_type");
    let Some(expected) = same_family.then(|| model(own.clone())).flatten() else { return Map::new() };
    let holds = |entry: &(String, Value)| {
        let with = model(own.clone().into_iter().chain([entry.clone()]).collect());
        with.is_some_and(|with| {
            (with.vocab, with.mtp.is_some()) == (expected.vocab, expected.mtp.is_some())
                && with.differences(&expected).is_empty()
        })
    };
    let others = source
        .clone()
        .into_iter()
        .filter(|(key, _)| !own.contains_key(key) && !STALE.contains(&key.as_str()));
    others.filter(holds).collect()
}
