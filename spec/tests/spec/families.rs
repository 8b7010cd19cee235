//! The families with experts, critics and adapters, to and from Hugging Face's configs and names.

use serde_json::{Value, json};
use shardwright_spec::*;

use crate::import::{config, imported};
use crate::{model_with, parse};

fn deepseek_v3() -> Value {
    json!({
        "vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "num_key_value_heads": 128, "num_nextn_predict_layers": 1,
        "quantization_config": { "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128] },
    })
}

/// The totals are those of transformers' models on the meta device.
#[test]
fn published_models_have_their_exact_sizes() {
    let qwen = |hidden: u64, layers: u64, heads: u64, ffn: u64| {
        json!({
            "vocab_size": 151_936, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads,
            "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": ffn,
        })
    };
    let mixtral = json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8,
    });
    for (family, sizes, total, active) in [
        ("mixtral", mixtral, 46_702_792_704, 12_879_925_248),
        ("qwen3_moe", qwen(2048, 48, 32, 768), 30_532_122_624, 3_353_032_704),
        ("qwen3_moe", qwen(4096, 94, 64, 1536), 235_093_634_560, 22_190_763_520),
        ("deepseek_v3", deepseek_v3(), 671_026_404_352, 37_552_282_624),
    ] {
        let model = imported(family, sizes).spec.model;
        assert_eq!((model.parameter_count(), model.active_parameter_count()), (Some(total), Some(active)));
    }
}

/// So are these.
#[test]
fn published_hybrids_have_their_exact_sizes() {
    let small = json!({
        "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8,
        "num_key_value_heads": 2, "linear_num_value_heads": 16,
    });
    for (config, total) in [
        (json!({ "model_type": "qwen3_5", "text_config": small, "tie_word_embeddings": true }), 752_393_024),
        (
            json!({ "model_type": "qwen3_5_moe", "text_config": { "mtp_num_hidden_layers": 1 } }),
            34_660_610_688,
        ),
        (json!({ "model_type": "qwen3_next" }), 79_674_391_296),
    ] {
        let model = hf::import("m", &config.to_string()).unwrap().spec.model;
        assert_eq!(model.parameter_count(), Some(total));
        let again = hf::config_with(&model, &[Head::Lm, Head::Mtp]).unwrap().to_string();
        assert_eq!(hf::import("m", &again).unwrap().spec.model, model);
    }
}

#[test]
fn modules_of_one_tensor_must_agree_about_its_order() {
    let model = imported("qwen3_next", json!({})).spec.model;
    let gate =
        model.parameters().into_iter().find(|one| one.name == "layers.3.attention.gate.weight").unwrap();
    assert_eq!(hf::tensor(&hf::naming(&model), &model, &gate).unwrap().groups, Some(4));
    let odd = "family odd : qwen3_next {\n architectures { lm = \"Odd\" }\n weights { layers.attention.q = \"self_attn.q_proj\" }\n}\n";
    let spec = imported("qwen3_next", json!({})).spec;
    let model = parse(&format!("{odd}{}", print(&spec).replace("family = qwen3_next", "family = odd"))).model;
    assert_eq!(hf::tensor(&hf::naming(&model), &model, &gate), None);
}

#[test]
fn minimax_rotates_what_its_config_says() {
    let model = imported("minimax_m2", json!({ "rotary_dim": 64 })).spec.model;
    assert_eq!(crate::rope_table(&model, 0).inverse_frequencies.len(), 32);
    assert_eq!(hf::config(&model).unwrap()["partial_rotary_factor"], 0.5);
}

#[test]
fn yarn_scales_the_scores_of_latent_attention() {
    let yarn = json!({ "type": "yarn", "factor": 40, "mscale": 0.707, "mscale_all_dim": 0.707 });
    let model = imported("deepseek_v2", json!({ "rope_scaling": yarn, "q_lora_rank": null })).spec.model;
    assert!((crate::attention(&model, 0).scores.scale - 0.11472).abs() <= 5e-6);
    assert_eq!(crate::rope_table(&model, 0).attention_factor, 1.0);
}

#[test]
fn an_exported_config_imports_as_the_same_model() {
    let windows = json!({ "use_sliding_window": true, "sliding_window": 8, "decoder_sparse_step": 2, "qkv_bias": false });
    let groups =
        json!({ "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "q_lora_rank": null });
    for (family, changes) in [
        ("mixtral", json!({ "sliding_window": 8 })),
        ("qwen2_moe", windows),
        ("qwen3_moe", json!({ "mlp_only_layers": [1], "norm_topk_prob": true, "attention_bias": true })),
        ("deepseek_v2", groups),
        (
            "deepseek_v3",
            json!({ "num_nextn_predict_layers": 2, "rope_interleave": false, "n_shared_experts": 0 }),
        ),
        ("glm4_moe", json!({ "use_qk_norm": true, "attention_bias": true, "num_nextn_predict_layers": 1 })),
    ] {
        let model = imported(family, changes).spec.model;
        let config = hf::config_with(&model, &[Head::Lm, Head::Mtp]).unwrap().to_string();
        assert_eq!(hf::import("m", &config).unwrap().spec.model, model, "{family}");
        assert_eq!(hf::family(&Model { family: None, ..model }).unwrap().name(), family);
    }
}

#[test]
fn tensors_have_the_published_names() {
    let name = |family, changes, parameter: &str| {
        let model = imported(family, changes).spec.model;
        let all = model.parameters_with(&model.heads());
        hf::tensor(&hf::naming(&model), &model, all.iter().find(|one| one.name == parameter).unwrap())
            .unwrap()
    };
    let up = name("mixtral", json!({}), "layers.1.mlp.experts.up.weight");
    assert_eq!(
        (&*up.name, up.experts, up.total_rows),
        ("model.layers.1.block_sparse_moe.experts.{expert}.w3.weight", Some(8), 96)
    );
    for (parameter, expected) in [
        ("layers.3.mlp.router.balance", "model.layers.3.mlp.gate.e_score_correction_bias"),
        ("mtp.0.merge.weight", "model.layers.61.eh_proj.weight"),
        ("mtp.0.norm.weight", "model.layers.61.shared_head.norm.weight"),
        ("mtp.0.attention.q_norm.weight", "model.layers.61.self_attn.q_a_layernorm.weight"),
    ] {
        assert_eq!(name("deepseek_v3", deepseek_v3(), parameter).name, expected);
    }
    let model = imported("deepseek_v3", deepseek_v3()).spec.model;
    assert_eq!(hf::unused_prefixes(&hf::naming(&model), &model, &[Head::Lm]), ["model.layers.61.", "score."]);
    assert_eq!(
        hf::mtp_copies(&hf::naming(&model), &model)[1],
        ("model.layers.61.shared_head.head.weight".into(), "lm.weight")
    );
}

#[test]
fn a_critic_is_a_token_classifier_with_one_label() {
    let model = imported("qwen3", json!({})).spec.model;
    let config = hf::config_with(&model, &[Head::Value]).unwrap();
    assert_eq!(config["architectures"], json!(["Qwen3ForTokenClassification"]));
    let spec = hf::import("m", &config.to_string()).unwrap().spec;
    assert_eq!((spec.model, spec.roles), (model, vec![Role::critic()]));
    let refusal = hf::config_with(&imported("glm4_moe", json!({})).spec.model, &[Head::Value]).unwrap_err();
    assert_eq!(refusal.to_string(), "transformers' glm4_moe has no token classifier to hold a critic");
}

#[test]
fn adapters_have_pefts_names() {
    let adapter = |model: String, settings: &str| {
        let model = parse(&format!("{model}lora {{ rank = 2, {settings} }}")).model;
        hf::adapter(&model, model.lora.as_ref().unwrap(), &[Head::Lm])
    };
    let found = adapter(model_with(""), "targets = [layers[1].attention.v], train = [norm]").unwrap();
    assert_eq!(found.config["target_modules"], json!(["model.layers.1.self_attn.v_proj"]));
    assert_eq!(found.config["modules_to_save"], json!(["model.norm"]));
    assert_eq!(
        found.tensors.iter().map(|(_, name)| name).collect::<Vec<_>>(),
        [
            "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight",
            "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight",
            "base_model.model.model.norm.weight",
        ]
    );
    let joined = adapter(print(&imported("gpt2", json!({})).spec), "targets = [attention.q]").unwrap_err();
    assert!(joined.to_string().starts_with("PEFT has no place for `layers.0.attention.q.weight`"));
    let mamba = adapter(print(&imported("nemotron_h", json!({})).spec), "targets = [layers]").unwrap_err();
    assert!(mamba.to_string().starts_with("PEFT has no place for `layers.0.attention.result.weight`"));
}

#[test]
fn what_is_not_built_or_not_the_family_is_refused_by_name() {
    for (family, changes, expected) in [
        ("qwen3", json!({ "linear_conv_kernel_dim": 4 }), "asks for linear attention"),
        ("jamba", json!({}), "or a family of your own with --family"),
        ("gemma5", json!({ "text_config": { "query_pre_attn_scalar": 8 } }), "`shardwright library gemma"),
        ("gpt_oss", json!({ "rope_parameters": null }), "transformers would then assume a scaling"),
        ("llama", json!({ "vision_config": { "hidden_size": 8 } }), "asks for a vision tower"),
        ("deepseek_v2", json!({ "norm_topk_prob": true }), "`norm_topk_prob` is true"),
        ("deepseek_v3", json!({ "scoring_func": "softmax" }), "deepseek_v3 has only `sigmoid`"),
        ("deepseek_v3", json!({ "attention_bias": true }), "asks for a bias"),
        ("mixtral", json!({ "num_experts_per_tok": 9 }), "`num_experts_per_tok` must be"),
        (
            "qwen3",
            json!({ "quantization_config": { "quant_method": "awq" } }),
            "has `quant_method` = \"awq\"",
        ),
        ("llama", json!({ "architectures": ["LlamaForTokenClassification"] }), "`num_labels` comes to 2"),
    ] {
        let found = hf::import("m", &config(family, changes)).unwrap_err().to_string();
        assert!(found.contains(expected), "{found}");
    }
}
