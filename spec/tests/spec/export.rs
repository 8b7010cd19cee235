//! A model to a `config.json`, and parameters to the tensors of a checkpoint.

use serde_json::json;
use shardwright_spec::{Model, hf};

use crate::import::imported;
use crate::{model_with, parse};

#[test]
fn an_exported_config_imports_as_the_same_model() {
    let yarn = json!({ "type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 0.7, "beta_fast": 16, "truncate": false });
    let llama3 = json!({ "rope_type": "llama3", "factor": 8, "low_freq_factor": 2, "high_freq_factor": 5 });
    let types = ["sliding_attention", "full_attention"].repeat(2);
    let cases = [
        (
            "llama",
            json!({ "attention_bias": true, "mlp_bias": true, "head_dim": 8, "rope_scaling": llama3, "rms_norm_eps": 0.1 }),
        ),
        (
            "llama",
            json!({ "rope_scaling": { "type": "yarn", "factor": 2, "attention_factor": 1.5 }, "initializer_range": 0.5 }),
        ),
        (
            "mistral",
            json!({ "sliding_window": null, "rope_scaling": { "type": "linear", "factor": 2 }, "rope_theta": 77 }),
        ),
        ("mistral", json!({ "sliding_window": 8, "tie_word_embeddings": true })),
        ("qwen2", json!({ "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 2 })),
        (
            "qwen3",
            json!({ "use_sliding_window": true, "layer_types": types, "rope_scaling": yarn, "attention_bias": true }),
        ),
        ("gpt2", json!({})),
        (
            "gpt2",
            json!({ "activation_function": "gelu", "n_inner": 8, "scale_attn_weights": false, "tie_word_embeddings": false }),
        ),
    ];
    for (family, changes) in cases {
        let spec = imported(family, changes).spec;
        let again = hf::import("m", &hf::config(&spec.model).unwrap().to_string()).unwrap();
        assert_eq!((again.spec, again.notices), (spec, vec![]));
    }
}

fn written(attention: &str, extra: &str) -> Model {
    parse(&model_with(extra).replace("mha(4)", &format!("mha(4, {attention})"))).model
}

#[test]
fn a_written_model_takes_the_family_that_fits() {
    for (model, family) in [
        (written("scale = 0.25", ""), "llama"),
        (written("window = 8", ""), "mistral"),
        (written("qkv_bias = true", ""), "qwen2"),
        (written("qk_norm = true", ""), "qwen3"),
        (Model { family: None, ..imported("gpt2", json!({})).spec.model }, "gpt2"),
    ] {
        assert_eq!(hf::family(&model).unwrap().name(), family);
    }
}

#[test]
fn a_model_that_does_not_fit_is_told_why() {
    let message = |attention, extra| hf::config(&written(attention, extra)).unwrap_err().to_string();
    let messages = [
        message("", "positions = rope(fraction = 0.5)"),
        message("qk_norm = true", "head lm { bias = true, soft_cap = 30 }"),
        message("window = 8", "family = llama"),
        message("", "family = gpt2"),
        message("", "family = deepseek_v3"),
        message("", "family = llama, init_std = 2"),
        message("scale = 1", ""),
        message("output_bias = true, window = 8", ""),
    ];
    insta::assert_snapshot!(messages.join("\n"));
}

#[track_caller]
fn place(model: &Model, name: &str) -> Option<hf::Tensor> {
    hf::tensor(
        &hf::naming(model),
        model,
        model.parameters().iter().find(|parameter| parameter.name == name).unwrap(),
    )
}

#[test]
fn llama_tensors() {
    let model = written("qk_norm = true", "head lm { tied = true, soft_cap = 30 }");
    let embedding = place(&model, "embedding.weight").unwrap();
    assert_eq!(embedding.name, "model.embed_tokens.weight");
    assert_eq!(embedding.alternatives, ["embed_tokens.weight"]);
    let down = place(&model, "layers.3.mlp.down.weight").unwrap();
    assert_eq!(
        (&*down.name, down.transposed, down.row_offset, down.total_rows),
        ("model.layers.3.mlp.down_proj.weight", false, 0, 64)
    );
    assert_eq!(place(&written("", ""), "lm.weight").unwrap().name, "lm_head.weight");
    assert_eq!(
        place(&written("", "family = llama, positions = learned(8)"), "positions.weight").unwrap().name,
        "model.positions.weight"
    );
}

#[test]
fn gpt2_joins_and_transposes() {
    let model = imported("gpt2", json!({})).spec.model;
    let layout = |name| {
        place(&model, name)
            .map(|tensor| (tensor.name, tensor.transposed, tensor.row_offset, tensor.total_rows))
            .unwrap()
    };
    assert_eq!(
        layout("layers.1.attention.k.weight"),
        ("transformer.h.1.attn.c_attn.weight".into(), true, 64, 192)
    );
    assert_eq!(
        layout("layers.1.attention.v.bias"),
        ("transformer.h.1.attn.c_attn.bias".into(), false, 128, 192)
    );
    assert_eq!(layout("layers.0.mlp.up.weight"), ("transformer.h.0.mlp.c_fc.weight".into(), true, 0, 256));
    assert_eq!(layout("positions.weight"), ("transformer.wpe.weight".into(), false, 0, 32));
    assert_eq!(place(&model, "norm.bias").unwrap().alternatives, ["ln_f.bias"]);
}

#[test]
fn every_parameter_has_its_own_place_and_is_not_ignored() {
    for family in hf::families() {
        let ignored = |name: &str| family.ignored_suffixes().iter().any(|suffix| name.ends_with(suffix));
        assert!(ignored("h.0.attn.bias") || ignored("model.layers.0.self_attn.rotary_emb.inv_freq"));
        let model = imported(family.name(), json!({})).spec.model;
        let mut places = std::collections::BTreeSet::new();
        for parameter in model.parameters() {
            let tensor = hf::tensor(family, &model, &parameter).unwrap();
            // Gemma 4's files may hold these for the layers that reuse another's.
            let is_spare = family.name().starts_with("gemma4")
                && [".k", ".v"].iter().any(|part| parameter.name.contains(part));
            assert!(
                (is_spare || !ignored(&tensor.name)) && places.insert((tensor.name, tensor.row_offset)),
                "{}",
                parameter.name
            );
        }
    }
}
