//! `import` and `export hf`, and weights on their way in and out.

use serde_json::{Value, json};

use crate::support::{EOS, Folder, GPT2, QWEN};

#[test]
fn import_takes_a_file_or_a_folder() {
    let folder = Folder::new();
    folder.write("small/config.json", GPT2);
    folder.ok("import small -o g.sw");
    assert!(folder.text("g.sw").contains("attention = 0.1"));
    assert_eq!(folder.ok("import small/config.json").stdout, folder.text("g.sw"));
    let summary = folder.ok("check g.sw --json").json();
    assert_eq!([&summary["model"], &summary["roles"]], [&json!("small"), &json!(["actor", "critic"])]);
    assert_eq!(summary["parameters"], (130 + 16) * 32 + 2 * (12 * 32 * 32 + 13 * 32) + 2 * 32);
}

#[test]
fn import_refuses_by_name() {
    let folder = Folder::new();
    folder.write("odd.json", GPT2.replace("\"n_head\"", "\"add_cross_attention\": true, \"n_head\""));
    folder.write("small/config.json", GPT2);
    folder.refused("import odd.json -o g.sw", "odd.json: `add_cross_attention`");
    folder.refused("import m.sw -o g.sw", "not valid JSON");
    folder.refused("import absent.json -o g.sw", "absent.json: ");
    folder.refused("import tok -o g.sw", "no config.json");
    folder.refused("import nobody/nothing -o g.sw", "HF_HUB_OFFLINE");
    folder.refused("import small -o small/config.json", "would be overwritten");
    assert!(!folder.path("g.sw").exists());
}

#[test]
fn an_export_imports_again_and_scores_the_same() {
    let folder = Folder::new();
    folder.write("gpt2.json", GPT2);
    folder.ok("import gpt2.json -o g.sw");
    for model in ["m", "g"] {
        folder.ok(&format!("compile {model}.sw --precision fp32"));
        folder.ok(&format!("train {model}.plan --data d.jsonl --steps 2 --tokenizer tok --out {model}-run"));
        folder.ok(&format!("export hf {model}-run -o {model}-hf"));
        let files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
        assert_eq!(folder.entries(&format!("{model}-hf")), files);
        let config: Value = serde_json::from_str(&folder.text(&format!("{model}-hf/config.json"))).unwrap();
        let stated = ["bos_token_id", "eos_token_id", "dtype"].map(|key| config[key].clone());
        assert_eq!(stated, [json!(EOS + 1), json!(EOS), json!("float32")]);

        folder.ok(&format!("import {model}-hf -o again.sw --force"));
        folder.ok("compile again.sw --force --precision fp32 --seq 16");
        let saved = folder.ok(&format!("score {model}.plan --weights {model}-run --data d.jsonl")).logprobs();
        let exported = folder.ok(&format!("score again.plan --weights {model}-hf --data d.jsonl")).logprobs();
        crate::support::assert_close(&exported.concat(), &saved.concat(), 1e-6);
    }
    folder.refused("export hf m-run -o m-hf", "not empty");
    folder.refused("export hf tok -o new", "no checkpoint");
    folder.refused("score m.plan --weights g-hf --data d.jsonl", "`model.embed_tokens.weight` is missing");
}

#[test]
fn a_model_that_no_family_computes_loads_weights_but_is_not_exported() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 1 --out run");
    folder.ok("export hf run -o hf");
    // With no tokenizer, transformers must not fill in its family's own ids.
    assert!(folder.text("hf/config.json").contains(r#""eos_token_id": null"#));

    folder.write("capped.sw", QWEN.replace("tied = true", "tied = true, soft_cap = 2"));
    folder.ok("compile capped.sw");
    let mut trainer = folder.trainer("capped.plan");
    trainer.allow_model_change();
    trainer.load_weights(&shardwright::runtime::ModelFolder::open(folder.path("hf")).unwrap()).unwrap();
    trainer.save(folder.path("capped"), None).unwrap();
    folder.refused("export hf capped -o capped-hf", "cannot be exported");
    assert!(!folder.path("capped-hf").exists());
}
