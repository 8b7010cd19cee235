//! What an export's configs need, beyond the model's maths, for other tools to treat it as it was trained.

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::Notice;
use crate::files::names::TOKENIZER_CONFIG;
use crate::weights::companions::{Companions, object};

/// Where a multimodal config has its language model's.
pub(super) const TEXT: &str = "text_config";

/// `seq` is the longest row that the model trained on.
pub(super) fn complete(config: &mut Map<String, Value>, dtype: Dtype, seq: u64) {
    let name = match dtype {
        Dtype::BF16 => "bfloat16",
        Dtype::F16 => "float16",
        _ => "float32",
    };
    // transformers read the first key before version 4.56.
    for key in ["torch_dtype", "dtype"] {
        config.insert(key.into(), name.into());
    }
    // Without it, transformers takes a large tokenizer for a faulty one of Mistral's, and advises a harmful repair.
    config.entry("transformers_version").or_insert("5.0.0".into());
    // vLLM refuses longer requests. Learned positions are a table, which no row can pass.
    if let Some(Value::Object(text)) = config.get_mut(TEXT) {
        for (key, value) in text {
            match key.as_str() {
                "torch_dtype" | "dtype" => *value = name.into(),
                "max_position_embeddings" => *value = value.as_u64().unwrap_or(0).max(seq).into(),
                _ => {}
            }
        }
    } else if !config.contains_key("n_positions") {
        let most = config.entry("max_position_embeddings").or_insert(seq.into());
        *most = most.as_u64().unwrap_or(0).max(seq).into();
    }
}

/// The run used `tokenizer.json` as it stands. A model's own class in transformers 5 would rebuild the normalizer and
/// the pre-tokenizer, and so give other ids; the generic class reads the file.
pub(super) fn name_tokenizer_class(companions: &mut Companions) {
    let file = |name: &str| companions.files.get(name).and_then(|bytes| object(bytes));
    let Some(mut config) = file(TOKENIZER_CONFIG) else { return };
    // GPT-2's files leave even this to their class.
    let names_eos =
        file("special_tokens_map.json").iter().chain([&config]).any(|map| map.contains_key("eos_token"));
    if !names_eos || !companions.files.contains_key("tokenizer.json") {
        return;
    }
    let class = config.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
    // The defaults of the class that is replaced. The code that `auto_map` names is not exported.
    if class.as_ref().and_then(Value::as_str).is_some_and(|class| class.contains("LlamaTokenizer")) {
        config.entry("padding_side").or_insert("left".into());
    }
    config.entry("model_input_names").or_insert(json!(["input_ids", "attention_mask"]));
    config.shift_remove("auto_map");
    companions.files.insert(TOKENIZER_CONFIG.into(), format!("{:#}\n", Value::Object(config)).into());
}

/// vLLM's DeepSeek ignores some keys that transformers honours.
pub(super) fn vllm_departures(config: &Map<String, Value>) -> Vec<Notice> {
    let get = |key: &str| config.get(key).unwrap_or(&Value::Null);
    let scaling = get("rope_scaling");
    let is_yarn = scaling["rope_type"] == "yarn" || scaling["type"] == "yarn";
    let departures = [
        (*get("rope_interleave") == false, "always interleaves RoPE"),
        (*get("rms_norm_eps") != 1e-6, "gives the latent norms `rms_norm_eps`, and not 1e-6"),
        (!scaling.is_null() && !is_yarn, "takes any scaling of RoPE for YaRN"),
        (!scaling["attention_factor"].is_null(), "ignores YaRN's `attention_factor`"),
        (scaling["truncate"] == false, "ignores YaRN's `truncate`"),
    ];
    let found = departures.into_iter().filter(|(applies, _)| *applies && !get("kv_lora_rank").is_null());
    let notice =
        |(_, what)| format!("vLLM {what} under latent attention, so it will not compute exactly this model");
    found.map(notice).map(Notice::Export).collect()
}
