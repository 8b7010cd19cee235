//! Families from a user's file.

use serde_json::json;
use shardwright_spec::*;

use crate::import::config;
use crate::{model_with, parse};

fn families(text: &str) -> Result<Vec<Family>, Diagnostics> {
    parse_families("own.sw", text, |_, _| Err("no such file".into()))
}

fn derived(statements: &str) -> String {
    format!(
        "family own : llama {{\n  architectures {{ lm = \"OwnForCausalLM\" }}\n  {}\n}}",
        statements.replace("; ", "\n  ")
    )
}

#[test]
fn the_example_imports_names_its_weights_and_exports() {
    let own = families(include_str!("../../../examples/families/post-norm.sw")).unwrap();
    let spec =
        hf::import_as(&own, "m", &config("post_norm_lm", json!({ "attention_bias": true }))).unwrap().spec;
    assert_eq!(parse(&print(&spec)), spec);
    let model = &parse(&print_with_library(&spec)).model;
    let norm = model.parameters().into_iter().find(|one| one.name == "layers.1.mlp_norm.weight").unwrap();
    assert_eq!(
        hf::tensor(&hf::naming(model), model, &norm).unwrap().name,
        "model.layers.1.post_feedforward_layernorm.weight"
    );
    let exported = hf::config(model).unwrap();
    assert_eq!(
        (&exported["architectures"][0], &exported["attention_bias"]),
        (&json!("PostNormLmForCausalLM"), &json!(true))
    );
    assert_eq!(hf::import_as(&own, "m", &exported.to_string()).unwrap().spec, spec);
    let refusal = hf::import_as(&own, "m", &config("llama", json!({}))).unwrap_err().to_string();
    assert!(refusal.ends_with("the family's file is for `post_norm_lm`"), "{refusal}");
}

#[test]
fn keys_reach_functions_layers_and_joined_tensors_and_come_back() {
    let statements = "key cap = number(none); key gain = number(1); key every = whole(2, write = 1 + leading(attention.window != none)); \
        let window = when(not(divides(every, index + 1)), 8); \
        model { embedding = scaled(by = gain), head lm { logits = when(cap != none, soft_cap(cap = cap)) }, block { attention.qk_norm = true } }; \
        weights { layers.mlp.gate = \"mlp.gate_up_proj\", layers.mlp.up = \"mlp.gate_up_proj\" }";
    let own = families(&format!("layer scaled(by) {{ out = by * x }}\n{}", derived(statements))).unwrap();
    let model = hf::import_as(&own, "m", &config("own", json!({ "cap": 30.0, "gain": 8.0, "every": 3 })))
        .unwrap()
        .spec
        .model;
    let windows = [0, 1, 2, 3].map(|layer| crate::attention(&model, layer).scores.window);
    assert_eq!(windows, [Some(8), Some(8), None, Some(8)]);
    let up = model.parameters().into_iter().find(|one| one.name == "layers.0.mlp.up.weight").unwrap();
    let up = hf::tensor(&own[0], &model, &up).unwrap();
    assert_eq!(
        (&*up.name, up.row_offset, up.total_rows),
        ("model.layers.0.mlp.gate_up_proj.weight", 96, 192)
    );
    let exported = hf::config(&model).unwrap();
    assert_eq!(
        ["cap", "gain", "every"].map(|key| exported[key].clone()),
        [json!(30.0), json!(8.0), json!(3)]
    );
}

#[test]
fn a_written_model_takes_a_family_and_is_held_to_it() {
    let own = families(&derived("let qk_norm = true")).unwrap();
    let plain = parse(&model_with("")).with_family(&own[0]).unwrap().model;
    assert_eq!(
        hf::config(&plain).unwrap_err().to_string(),
        "the spec says `family = own`, which does not fit: `qk_norm` of layer 0 is false in the model, but true in own; `family = llama` fits"
    );
    let normed =
        parse(&model_with("").replace("mha(4)", "mha(4, qk_norm = true)")).with_family(&own[0]).unwrap();
    assert_eq!(hf::config(&normed.model).unwrap()["model_type"], "own");
}

#[test]
fn mistakes_in_a_family_are_named() {
    let doubling: Vec<_> = (0..30).map(|at| format!("let a{} = [a{at}, a{at}]", at + 1)).collect();
    let cases = [
        model_with(""),
        "family own : lama {}".into(),
        "family own : llama {}".into(),
        "family a : b {}\nfamily b : a {}".into(),
        derived("keys width = size(8)"),
        derived("key width = sise(8)"),
        derived("key width = size(8, also = \"size\")"),
        derived("key kind = choice"),
        derived("let window = 1; let window = 2"),
        derived("weights { norm = final_norm }"),
        derived("let window = when(slidding, 8)"),
        derived("let window = window"),
        derived("model { vocab = index }"),
        derived("model { block { mlp = swiglu(intermediate_sise) } }"),
        derived("let window = attention.window"),
        derived(&format!("{}; let window = a30", doubling.join("; "))),
    ];
    let shown = cases.map(|text| match families(&text) {
        Ok(own) => hf::import_as(&own, "m", &config("own", json!({}))).unwrap_err().to_string(),
        Err(errors) => errors.to_string(),
    });
    insta::assert_snapshot!(shown.join("\n\n"));
}
