//! The keys of a source's `config.json` that a spec does not model, such as `use_cache`, on their way into an export.

use serde_json::{Map, Value};

use super::import::{families, import_entries};
use super::wrapper::TEXT;
use crate::Family;
use crate::model::family::Expression;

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

/// The keys of `source` that `own` lacks and that still hold: beside them, `own` describes the same model. A
/// multimodal config's `text_config` replaces that of `own`.
pub fn carried_keys(
    family: Option<&Family>,
    own: &Map<String, Value>,
    source: &Map<String, Value>,
) -> Map<String, Value> {
    let families = family.map_or(families(), std::slice::from_ref);
    let model = |config: Map<String, Value>| Some(import_entries(families, config).ok()?.spec.model);
    let same_family = own.get("model_type") == source.get("model_type");
    let Some(expected) = same_family.then(|| model(own.clone())).flatten() else { return Map::new() };
    // A family that names an MTP head's tensors among its `others` keeps them, whether or not they train.
    let keeps_mtp = expected.family.as_ref().is_some_and(|family| !family.others().is_empty());
    let holds = |entry: &(String, Value)| {
        let with = model(own.clone().into_iter().chain([entry.clone()]).collect());
        with.is_some_and(|with| {
            let mtp = with.mtp.is_some() == expected.mtp.is_some() || (keeps_mtp && with.mtp.is_some());
            with.vocab == expected.vocab && mtp && with.differences(&expected).is_empty()
        })
    };
    let settings = expected
        .family
        .iter()
        .flat_map(|family| ["vocab", "mtp.depth"].map(|name| family.0.settings.get(name)));
    let grows: Vec<_> = settings
        .flatten()
        .filter_map(|key| if let Expression::Word(key) = key { Some(key.as_str()) } else { None })
        .collect();
    // The towers' code reads keys of the language model that a spec does not, so that config stays whole if it can.
    let text = source.get(TEXT).and_then(Value::as_object).map(|text| {
        // Those that an export has raised, as by adding tokens or an MTP head.
        let grown = own.get(TEXT).and_then(Value::as_object).into_iter().flatten().filter(|(key, own)| {
            grows.contains(&key.as_str()) && own.as_u64() > text.get(*key).and_then(Value::as_u64).or(Some(0))
        });
        let sizes = grown.map(|(key, own)| (key.clone(), own.clone()));
        (TEXT.to_string(), Value::Object(text.clone().into_iter().chain(sizes).collect()))
    });
    let others = source
        .clone()
        .into_iter()
        .filter(|(key, _)| !own.contains_key(key) && !STALE.contains(&key.as_str()));
    others.chain(text).filter(holds).collect()
}
