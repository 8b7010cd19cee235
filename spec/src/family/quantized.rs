//! Checkpoints whose matrices are stored as FP8 with a scale for each block.

use serde_json::json;

use super::config::{Config, brief};

const SCALE_BLOCK: u64 = 128;

pub(super) fn import(config: &mut Config) {
    const KEY: &str = "quantization_config";
    let entries = config.read(KEY, "an object", |value| value.as_object().cloned());
    let Some(entries) = entries.filter(|entries| !entries.is_empty()) else { return };
    let expected = [
        ("quant_method", json!("fp8"), true),
        ("weight_block_size", json!([SCALE_BLOCK, SCALE_BLOCK]), true),
        ("fmt", json!("e4m3"), false),
        ("activation_scheme", json!("dynamic"), false),
    ];
    let fault = expected.iter().find_map(|(key, value, required)| match entries.get(*key) {
        Some(found) if *key == "fmt" && found == "float8_e4m3fn" => None,
        Some(found) => (found != value).then(|| format!("has `{key}` = {}", brief(found))),
        None => required.then(|| format!("has no `{key}`")),
    });
    match fault {
        Some(fault) => config.refuse(
            KEY,
            format!(
                "{fault}; only E4M3 weights scaled in blocks of {SCALE_BLOCK} x {SCALE_BLOCK} are supported"
            ),
        ),
        None => config.notices.push(format!(
            "`{KEY}` describes how the weights are stored, and the spec computes in BF16; \
             for FP8, add `precision {{ default = fp8(blockwise) }}`"
        )),
    }
}
