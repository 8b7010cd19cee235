//! Checkpoints whose matrices are stored in FP8 or MXFP4. They load as the numbers that they stand for.

use serde_json::{Value, json};

use super::config::{Config, brief};

const KEY: &str = "quantization_config";
const METHODS: [&str; 3] = ["fp8", "fbgemm_fp8", "mxfp4"];

/// Returns whether the experts are in MXFP4.
pub(super) fn import(config: &mut Config) -> bool {
    let entries = config.read(KEY, "an object", |value| value.as_object().cloned());
    let Some(entries) = entries.filter(|entries| !entries.is_empty()) else { return false };
    let allowed = [
        ("quant_method", METHODS.map(Value::from).into()),
        // Null stands for one scale for the whole matrix.
        ("weight_block_size", vec![json!([128, 128]), Value::Null]),
        ("fmt", vec![json!("e4m3"), json!("float8_e4m3fn"), Value::Null]),
    ];
    let fault =
        allowed.iter().find(|(key, values)| !values.contains(entries.get(*key).unwrap_or(&Value::Null)));
    match fault {
        Some((key, _)) => {
            let fault = entries
                .get(*key)
                .map_or(format!("no `{key}`"), |found| format!("`{key}` = {}", brief(found)));
            let known =
                "E4M3 weights with a scale for each block of 128 x 128, each row or each matrix, and MXFP4";
            config.refuse(KEY, format!("has {fault}; only {known} are supported"))
        }
        None => config.notices.push(format!(
            "`{KEY}` describes how the weights are stored, and the spec computes in BF16; \
             for FP8, add `precision {{ default = fp8(blockwise) }}`"
        )),
    }
    entries.get("quant_method") == Some(&json!("mxfp4"))
}
