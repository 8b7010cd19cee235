//! `config.json` to a spec: the spellings, the defaults that differ by family, and what is refused.

use serde_json::{Value, json};
use shardwright_spec::hf::{Imported, import};
use shardwright_spec::*;

use crate::{attention, mlp};

/// A small config of the family, with some keys added or replaced.
pub fn config(family: &str, changes: Value) -> String {
    let mut config = match family {
        "gpt2" => json!({ "n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 32 }),
        _ => json!({
            "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4,
            "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
        }),
    };
    if ["deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2"].contains(&family) {
        (config["num_key_value_heads"], config["num_experts_per_tok"]) = (json!(4), json!(8));
    }
    let needed = match family {
        "gpt_oss" => json!({ "rope_parameters": { "rope_type": "default" } }),
        "gemma4" | "gemma4_text" => json!({
            "hidden_size_per_layer_input": 0,
            "rope_parameters": { "full_attention": { "rope_type": "default" }, "sliding_attention": {} },
        }),
        "ministral3" | "mistral3" => json!({ "rope_parameters": {
            "rope_type": "default", "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16,
        } }),
        "granitemoehybrid" => json!({ "mamba_d_state": 128 }),
        "mistral_small3" => json!({ "model_type": "mistral" }),
        _ => json!({}),
    };
    match family {
        "gemma4" | "mistral3" | "mistral_small3" => config["text_config"] = needed,
        _ => config.as_object_mut().unwrap().extend(needed.as_object().unwrap().clone()),
    }
    config["model_type"] = json!(family.replace("mistral_small3", "mistral3"));
    config["vocab_size"] = json!(100);
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config.to_string()
}

#[track_caller]
pub fn imported(family: &str, changes: Value) -> Imported {
    import("m", &config(family, changes)).unwrap()
}

#[track_caller]
fn model(family: &str, changes: Value) -> Model {
    imported(family, changes).spec.model
}

#[track_caller]
fn refusal(family: &str, changes: Value) -> String {
    import("m", &config(family, changes)).unwrap_err().to_string()
}

#[test]
fn a_llama_config_becomes_a_short_spec() {
    let Imported { spec, notices } =
        imported("llama", json!({ "rope_theta": 5e5, "tie_word_embeddings": true, "use_cache": true }));
    let expected = "model m {
  family = llama
  vocab = 100
  hidden = 64
  positions = rope(theta = 500000)
  max_positions = 256
  norm = rms(eps = 1e-6)
  block dense {
    attention = gqa(heads = 4, kv_heads = 2)
    mlp = swiglu(96)
  }
  layers = [dense * 4]
  head lm { tied = true }
  head value {}
}

role actor { heads = [lm], loss = cross_entropy }
role critic { heads = [value], loss = value_mse }
";
    assert_eq!((print(&spec).as_str(), notices), (expected, vec![]));
}

#[test]
fn old_and_new_spellings_of_yarn_give_the_same_spec() {
    let scaling = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64 });
    let old = model("qwen3", json!({ "rope_theta": 1e6, "rope_scaling": scaling }));
    let parameters = json!({ "rope_type": "yarn", "rope_theta": 1_000_000, "factor": 4, "original_max_position_embeddings": 64 });
    assert_eq!(old, model("qwen3", json!({ "rope_parameters": parameters, "rope_scaling": null })));
    assert_eq!(old, model("qwen3", json!({ "rope_theta": 1e6, "rope_parameters": scaling })));
    assert_eq!(
        old,
        model("qwen3", json!({ "rope_theta": 1e6, "rope_scaling": scaling, "rope_parameters": parameters }))
    );
    let from_ratio = json!({ "type": "yarn", "factor": null, "original_max_position_embeddings": 64, "beta_fast": 0, "mscale": 2 });
    assert_eq!(old, model("qwen3", json!({ "rope_theta": 1e6, "rope_scaling": from_ratio })));
    assert_eq!(
        old.positions,
        Positions::Rope(Rope {
            theta: 1e6,
            scaling: RopeScaling::Yarn(Yarn::new(4.0, 64)),
            ..Rope::default()
        })
    );
}

#[test]
fn head_dim_is_not_hidden_over_heads() {
    let qwen3_32b = json!({
        "vocab_size": 151936, "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
    });
    let large = model("qwen3", qwen3_32b);
    let q = large
        .parameters()
        .into_iter()
        .find(|parameter| parameter.name == "layers.0.attention.q.weight")
        .unwrap();
    assert_eq!((q.shape, large.parameter_count()), (vec![8192, 5120], Some(32_762_123_264)));
    assert_eq!(attention(&model("qwen3", json!({})), 0).head_dim, 128);
    assert_eq!(attention(&model("llama", json!({ "head_dim": null })), 0).head_dim, 16);
}

#[test]
fn biases_and_qk_norm_follow_the_family() {
    let features = |family, changes| {
        let all = model(family, changes).layer_parameters(0);
        let has = |name| all.iter().any(|one| one.local_name() == name);
        ["attention.q.bias", "attention.o.bias", "mlp.up.bias", "attention.q_norm.weight"]
            .map(has)
            .map(u8::from)
    };
    assert_eq!(features("llama", json!({})), [0, 0, 0, 0]);
    assert_eq!(features("llama", json!({ "attention_bias": true, "mlp_bias": true })), [1, 1, 1, 0]);
    assert_eq!(features("qwen2", json!({})), [1, 0, 0, 0]);
    assert_eq!(features("qwen3", json!({ "attention_bias": true })), [1, 1, 0, 1]);
    assert_eq!(features("gpt2", json!({})), [1, 1, 1, 0]);
}

#[test]
fn sliding_windows() {
    let windows = |family, changes| {
        let model = model(family, changes);
        [0, 1, 2, 3].map(|layer| attention(&model, layer).scores.window.unwrap_or(0))
    };
    assert_eq!(windows("mistral", json!({})), [4096; 4]);
    assert_eq!(windows("mistral", json!({ "sliding_window": null })), [0; 4]);
    assert_eq!(windows("qwen2", json!({ "sliding_window": 8, "max_window_layers": 0 })), [0; 4]);
    assert_eq!(windows("qwen2", json!({ "sliding_window": 8, "use_sliding_window": true })), [0; 4]);
    assert_eq!(
        windows("qwen2", json!({ "sliding_window": 8, "use_sliding_window": true, "max_window_layers": 1 })),
        [0, 8, 8, 8]
    );
    let types = ["sliding_attention", "full_attention"].repeat(2);
    assert_eq!(
        windows("qwen3", json!({ "sliding_window": 8, "use_sliding_window": true, "layer_types": types })),
        [8, 0, 8, 0]
    );
}

#[test]
fn gpt2_takes_its_defaults_dropout_among_them() {
    let Imported { spec, notices } =
        import("gpt2", r#"{"model_type": "gpt2", "vocab_size": 50257}"#).unwrap();
    assert_eq!(spec.model.parameter_count(), Some(124_439_808));
    assert_eq!(mlp(&spec.model, 0), "gelu(3072, bias = true, tanh = true)");
    assert_eq!(notices[0], "`n_embd` is absent, so it is 768, as in transformers");
    assert_eq!(spec.model.dropout.rates(), [0.1, 0.1, 0.1, 0.0]);
    assert_eq!(model("llama", json!({ "attention_dropout": 0.2 })).dropout.rates(), [0.0, 0.2, 0.0, 0.0]);
    let other =
        model("gpt2", json!({ "activation_function": "gelu", "n_inner": 80, "scale_attn_weights": false }));
    assert_eq!(mlp(&other, 0), "gelu(80, bias = true)");
    assert_eq!(attention(&other, 0).scores.scale, 1.0);
}

#[test]
fn departures_from_the_config_are_notices() {
    let changes = json!({ "pad_token_id": 2, "my_key": 1, "rope_interleaved": false, "_name_or_path": "x" });
    let notices = imported("llama", changes).notices;
    assert_eq!(notices.len(), 2, "{notices:?}");
    for (notice, key) in notices.iter().zip(["`pad_token_id`", "`my_key`"]) {
        assert!(notice.contains(key), "{notice}");
    }
}

#[test]
fn a_key_that_changes_the_maths_is_refused_by_name() {
    let cases = [
        ("falcon", "model_type", json!({})),
        ("llama", "architectures", json!({ "architectures": ["LlamaForSequenceClassification"] })),
        ("llama", "hidden_act", json!({ "hidden_act": "relu" })),
        ("llama", "rope_scaling.type", json!({ "rope_scaling": { "type": "dynamic", "factor": 2 } })),
        ("llama", "rope_scaling.factor", json!({ "rope_scaling": { "type": "linear" } })),
        (
            "llama",
            "rope_parameters.mrope_section",
            json!({ "rope_parameters": { "mrope_section": [2, 3, 3] } }),
        ),
        (
            "llama",
            "rope_scaling",
            json!({ "rope_scaling": { "type": "linear", "factor": 2 }, "rope_parameters": { "rope_theta": 9 } }),
        ),
        ("llama", "partial_rotary_factor", json!({ "partial_rotary_factor": 0.5 })),
        (
            "llama",
            "rope_parameters.partial_rotary_factor",
            json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }),
        ),
        ("llama", "rope_interleaved", json!({ "rope_interleaved": true })),
        ("llama", "sliding_window", json!({ "sliding_window": 8 })),
        ("llama", "is_causal", json!({ "is_causal": false })),
        ("llama", "residual_multiplier", json!({ "residual_multiplier": 0.2 })),
        ("llama", "num_key_value_heads", json!({ "num_key_value_heads": 3 })),
        ("llama", "num_hidden_layers", json!({ "num_hidden_layers": 1e12 })),
        ("llama", "head_dim", json!({ "num_attention_heads": 128 })),
        ("mistral", "mlp_bias", json!({ "mlp_bias": true })),
        (
            "mistral",
            "layer_types",
            json!({ "layer_types": (["sliding_attention", "full_attention"].repeat(2)) }),
        ),
        ("qwen3", "layer_types", json!({ "layer_types": (["linear_attention"].repeat(4)) })),
        ("qwen3", "layer_types", json!({ "layer_types": (["sliding_attention"].repeat(4)) })),
        ("qwen3", "layer_types", json!({ "layer_types": ["full_attention"] })),
        ("qwen3", "quantization_config", json!({ "quantization_config": { "quant_method": "gptq" } })),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!({ "scale_attn_by_inverse_layer_idx": true })),
        ("gpt2", "add_cross_attention", json!({ "add_cross_attention": true })),
        ("gpt2", "activation_function", json!({ "activation_function": "relu" })),
        ("gpt2", "n_head", json!({ "n_head": 5 })),
        (
            "phi3",
            "rope_scaling.short_factor",
            json!({ "rope_scaling": { "type": "su", "long_factor": [1] } }),
        ),
        (
            "gemma3_text",
            "rope_parameters",
            json!({ "rope_parameters": { "sliding_attention": { "factor": 8 } } }),
        ),
        ("minimax_m2", "rotary_dim", json!({ "rotary_dim": 64, "partial_rotary_factor": 1 })),
        ("exaone4", "sliding_window_pattern", json!({ "sliding_window_pattern": "LLLG" })),
        ("olmoe", "clip_qkv", json!({ "clip_qkv": 8 })),
    ];
    for (family, key, changes) in cases {
        let message = refusal(family, changes);
        assert!(message.starts_with(&format!("`{key}` ")) && !message.contains('\n'), "{key}: {message}");
    }
}

#[test]
fn every_bad_key_is_named_at_once() {
    assert_eq!(
        refusal("llama", json!({ "hidden_size": "64", "num_attention_heads": 0, "num_local_experts": 8 })),
        "`hidden_size` must be a whole number from 1 to 16777216, not \"64\"
`num_attention_heads` must be a whole number from 1 to 16777216, not 0
`num_local_experts` is 8, which asks for a mixture of experts; that is not supported for llama"
    );
}

#[test]
fn text_that_is_not_a_config() {
    let message = |text: &str| import("m", text).unwrap_err().to_string();
    assert_eq!(
        message("{\n \"rope_theta\": Infinity }"),
        "the config is not valid JSON: expected value at line 2 column 16"
    );
    assert_eq!(message("[]"), "the config is not a JSON object");
    assert!(message("{}").starts_with("`model_type` is missing"));
    assert!(message(&"[".repeat(100_000)).contains("recursion limit"));
}

#[test]
fn a_byte_order_mark_and_an_awkward_name() {
    let spec = import("a \"b\"\n", &format!("\u{feff}{}\r\n", config("llama", json!({})))).unwrap().spec;
    assert_eq!(spec.model.name, "a _b__");
}

#[test]
fn no_value_of_any_key_panics() {
    let values = [
        json!(null),
        json!(0),
        json!(-1),
        json!(1),
        json!(0.5),
        json!(1e300),
        json!(16_777_216),
        json!("x"),
        json!([]),
        json!({}),
    ];
    for family in hf::families().iter().map(Family::name) {
        let exported = hf::config(&model(family, json!({}))).unwrap();
        for (key, value) in
            exported.as_object().unwrap().keys().flat_map(|key| values.iter().map(move |value| (key, value)))
        {
            match import("m", &config(family, json!({ key: value }))) {
                Ok(Imported { spec, .. }) => assert!(spec.model.parameter_count().is_some()),
                Err(error) => assert!(error.to_string().contains(['`', ':']), "{key} = {value}: {error}"),
            }
        }
    }
}
