//! An export is like its source, and replaces nothing but an earlier export.

use std::collections::BTreeMap;
use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use shardwright::runtime::{Checkpoint, Example, ExportOptions, ModelFolder, Trainer};

use crate::support::{Folder, QWEN, assert_close, refused};

/// Also holds random weights as the checkpoint `full`, and as the model `base` in BF16 with a tokenizer.
fn folder() -> Folder {
    let folder = Folder::with_plan();
    let mut trainer = folder.trainer("m.plan");
    trainer.set_tokenizer_files(&model(&folder, "tok")).unwrap();
    trainer.save(folder.path("full"), None).unwrap();
    folder.ok("export hf full -o base --dtype bf16");
    folder
}

fn model(folder: &Folder, name: &str) -> ModelFolder {
    ModelFolder::open(folder.path(name)).unwrap()
}

fn json(folder: &Folder, name: &str) -> Value {
    serde_json::from_str(&folder.text(name)).unwrap()
}

fn edit(folder: &Folder, name: &str, changes: Value) {
    let mut object = json(folder, name);
    object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write(name, object.to_string());
}

/// One step from `base`, saved in `run`.
fn tune(folder: &Folder, plan: &str) -> Trainer {
    let mut trainer = folder.trainer(plan);
    trainer.load_weights(&model(folder, "base")).unwrap();
    trainer.step(&[Example::new([1, 2, 3])]).unwrap();
    trainer.save(folder.path("run"), None).unwrap();
    trainer
}

fn types(folder: &Folder, name: &str) -> (Vec<Dtype>, Value) {
    let bytes = folder.bytes(&format!("{name}/model.safetensors"));
    let mut types: Vec<_> =
        SafeTensors::deserialize(&bytes).unwrap().iter().map(|(_, view)| view.dtype()).collect();
    types.dedup();
    (types, json(folder, &format!("{name}/config.json"))["dtype"].clone())
}

fn scores(folder: &Folder, weights: &str) -> Vec<f64> {
    folder.ok(&format!("score m.plan --weights {weights} --data d.jsonl")).logprobs().concat()
}

#[test]
fn an_export_has_its_sources_type_unless_another_is_asked_for() {
    let folder = folder();
    let mut trainer = tune(&folder, "m.plan");
    for (flags, dtype, name) in [
        ("", Dtype::BF16, "bfloat16"),
        ("--dtype fp16", Dtype::F16, "float16"),
        ("--dtype float32", Dtype::F32, "float32"),
    ] {
        folder.ok(&format!("export hf run -o hf --force {flags}"));
        assert_eq!(types(&folder, "hf"), (vec![dtype], json!(name)));
        assert_close(
            &scores(&folder, "hf"),
            &scores(&folder, "run"),
            if dtype == Dtype::F32 { 0.0 } else { 2e-3 },
        );
    }
    trainer.set_parameter("norm.weight", &[1e6; 32]).unwrap();
    let half = ExportOptions::hf().dtype("fp16".parse().unwrap()).force(true);
    refused(trainer.export(folder.path("hf"), &half), "which FP16 cannot");
    assert_eq!(types(&folder, "hf").0, [Dtype::F32]);
}

#[test]
fn a_large_model_is_divided_among_files_with_an_index() {
    let folder = folder();
    folder.ok("export hf full -o hf --max-shard-size 40KB");
    let index = json(&folder, "hf/model.safetensors.index.json");
    assert_eq!(index["metadata"]["total_size"], 4 * 22_784);
    assert_eq!(index["weight_map"]["model.norm.weight"], "model-00003-of-00003.safetensors");
    assert_eq!(scores(&folder, "hf"), scores(&folder, "full"));
    folder.ok("export hf full -o hf --force");
    assert_eq!(folder.entries("hf"), folder.entries("base"));
    folder.exits(2, "export hf full -o hf --max-shard-size many").says("such as 5GB");
}

#[test]
fn the_sources_settings_and_templates_are_carried_where_they_still_hold() {
    let folder = folder();
    let stale = json!({ "auto_map": {}, "_name_or_path": "x", "quantization_config": null });
    edit(&folder, "base/config.json", stale);
    edit(
        &folder,
        "base/config.json",
        json!({ "use_cache": false, "max_position_embeddings": 8, "pad_token_id": 0 }),
    );
    edit(&folder, "base/tokenizer_config.json", json!({ "tokenizer_class": "LlamaTokenizerFast" }));
    folder.write("base/generation_config.json", r#"{"temperature": 0.6}"#);
    folder.write("base/additional_chat_templates/tool_use.jinja", "tools");
    let mut trainer = tune(&folder, "m.plan");
    trainer.step(&[Example::new([1, 2])]).and_then(|_| trainer.save(folder.path("run"), None)).unwrap();
    assert!(trainer.prove_checkpoint(&[Example::new([1, 2])]).unwrap());
    assert!(!folder.path("run/step-00000001").exists());
    folder.ok("export hf run -o hf");
    folder.ok("export hf run -o hf --force");

    let config = json(&folder, "hf/config.json");
    let keys = ["use_cache", "pad_token_id", "transformers_version", "max_position_embeddings"];
    assert_eq!(keys.map(|key| config[key].clone()), [json!(false), json!(0), json!("5.0.0"), json!(16)]);
    assert!(["auto_map", "_name_or_path", "quantization_config"].iter().all(|key| config.get(key).is_none()));
    assert_eq!(json(&folder, "hf/tokenizer_config.json")["tokenizer_class"], "PreTrainedTokenizerFast");
    for file in ["generation_config.json", "additional_chat_templates/tool_use.jinja", "tokenizer.json"] {
        assert_eq!(folder.bytes(&format!("hf/{file}")), folder.bytes(&format!("base/{file}")));
    }
}

#[test]
fn a_new_template_and_its_stop_token_reach_the_export() {
    let folder = folder();
    folder.write("base/generation_config.json", r#"{"eos_token_id": 128, "top_k": 5}"#);
    let mut trainer = folder.trainer("m.plan");
    let files = |name: &str| BTreeMap::from([(name.to_owned(), b"new".to_vec())]);
    refused(
        trainer.set_tokenizer_changes(files("../chat_template.jinja"), &[]),
        "not one of a tokenizer's files",
    );
    trainer.set_tokenizer_changes(files("chat_template.jinja"), &[10, 128]).unwrap();
    trainer.load_weights(&model(&folder, "base")).unwrap();
    trainer.save(folder.path("run"), None).unwrap();
    let mut resumed = folder.trainer("m.plan");
    resumed.resume(&Checkpoint::open(folder.path("run")).unwrap()).unwrap();
    resumed.export(folder.path("hf"), &ExportOptions::hf()).unwrap();
    assert_eq!(folder.text("hf/chat_template.jinja"), "new");
    assert_eq!(json(&folder, "hf/config.json")["eos_token_id"], json!([128, 10]));
    assert_eq!(json(&folder, "hf/generation_config.json"), json!({ "eos_token_id": [128, 10], "top_k": 5 }));
}

#[test]
fn a_live_trainer_exports_what_its_checkpoint_does() {
    let folder = folder();
    folder.write("lora.sw", format!("{QWEN}lora {{ rank = 4, targets = [mlp] }}"));
    folder.ok("compile lora.sw --tp 2 --dp 2 --zero 3");
    let mut trainer = tune(&folder, "lora.plan");
    for (name, options) in [("hf", ExportOptions::hf()), ("peft", ExportOptions::peft())] {
        folder.ok(&format!("export {name} run -o {name}"));
        trainer.export(folder.path("live"), &options.force(true)).unwrap();
        assert_eq!(folder.entries("live"), folder.entries(name));
        for file in folder.entries(name) {
            assert!(
                folder.bytes(&format!("live/{file}")) == folder.bytes(&format!("{name}/{file}")),
                "{file}"
            );
        }
    }
    refused(trainer.export(folder.path("base"), &ExportOptions::hf().force(true)), "this is an input");
}

#[test]
fn only_an_export_of_ours_that_is_no_input_is_replaced() {
    let folder = folder();
    folder.compile_with("lora", "", "lora { rank = 4, targets = [mlp] }");
    tune(&folder, "lora.plan");
    let weights = folder.bytes("base/model.safetensors");
    // As another tool would save the same model.
    folder.write("theirs/config.json", folder.bytes("base/config.json"));
    let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    folder.write("theirs/model.safetensors", safetensors::serialize(tensors, None).unwrap());
    for format in ["hf", "peft"] {
        for (output, message) in [
            ("base", "this is an input"),
            ("base/inside", "lies inside the input"),
            ("run", "holds the input"),
            ("run/step-00000001/inside", "lies inside the input"),
            ("theirs", "no export that Shardwright may replace"),
        ] {
            folder.refused(&format!("export {format} run -o {output} --force"), message);
        }
    }
    assert_eq!(folder.bytes("base/model.safetensors"), weights);
    folder.ok("export hf run -o run/hf");
}

#[test]
fn what_a_killed_export_left_is_cleared_and_a_running_one_is_not() {
    let folder = folder();
    folder.write("out/.shardwright-export-writing/new/model.safetensors", "half");
    folder.write("out/.shardwright-export-swapping/new/config.json", "new");
    folder.write("out/.shardwright-export-swapping/old/earlier/config.json", "old");
    folder.write("out/.shardwright-export-running/new/config.json", "new");
    let lock = fs::File::create(folder.path("out/.shardwright-export-running/.shardwright-lock")).unwrap();
    lock.lock().unwrap();
    folder.ok("export hf full -o out/hf");
    assert_eq!(folder.entries("out"), [".shardwright-export-running", "earlier", "hf"]);
    assert_eq!(folder.text("out/earlier/config.json"), "old");
}

#[test]
fn fused_experts_load_as_separate_ones_do() {
    for (family, parent, [gate, up, down]) in [
        ("qwen3_moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ] {
        let folder = Folder::new();
        for file in ["config.json", "model.safetensors"] {
            let fixture = fs::read(format!("{}/tests/fixtures/{family}/{file}", env!("CARGO_MANIFEST_DIR")));
            ["plain", "fused"]
                .into_iter()
                .for_each(|name| folder.write(&format!("{name}/{file}"), fixture.as_ref().unwrap()));
        }
        let (bytes, mut fused) = (folder.bytes("plain/model.safetensors"), BTreeMap::new());
        let plain = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        let plain: BTreeMap<_, _> =
            plain.map(|(name, view)| (name, (view.shape().to_vec(), view.data().to_vec()))).collect();
        for (name, (shape, values)) in &plain {
            let Some((stem, _)) = name.split_once(".experts.") else {
                fused.insert(name.replace(parent, "mlp"), (shape.clone(), values.clone()));
                continue;
            };
            for (leaf, sides) in [("gate_up_proj", &[gate, up][..]), ("down_proj", &[down])] {
                let matrix = |at: usize| {
                    plain.get(&format!(
                        "{stem}.experts.{}.{}.weight",
                        at / sides.len(),
                        sides[at % sides.len()]
                    ))
                };
                let matrices: Vec<_> = (0..).map_while(matrix).collect();
                let shape =
                    vec![matrices.len() / sides.len(), matrices[0].0[0] * sides.len(), matrices[0].0[1]];
                let values = matrices.iter().flat_map(|(_, values)| values.clone()).collect();
                fused.insert(format!("{}.experts.{leaf}", stem.replace(parent, "mlp")), (shape, values));
            }
        }
        let views = fused.iter().map(|(name, (shape, bytes))| {
            (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap())
        });
        folder.write("fused/model.safetensors", safetensors::serialize(views, None).unwrap());
        folder.write("d.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 6]}"#);
        let score = |name| folder.ok(&format!("score {name} --data d.jsonl --seq 8")).logprobs();
        assert_eq!(score("fused"), score("plain"));
    }
}

#[test]
fn an_export_says_where_vllm_would_compute_other_maths() {
    let folder = Folder::new();
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/deepseek_v3/config.json");
    folder.write("c.json", fs::read(config).unwrap());
    for (interleave, eps, notices) in [(true, 1e-6, 0), (false, 1e-6, 1), (false, 1e-5, 2)] {
        edit(&folder, "c.json", json!({ "rope_interleave": interleave, "rms_norm_eps": eps }));
        folder.ok("import c.json -o c.sw --force");
        folder.ok("compile c.sw --seq 8 --force");
        let found =
            folder.trainer("c.plan").export(folder.path("hf"), &ExportOptions::hf().force(true)).unwrap();
        assert_eq!(found.iter().filter(|notice| notice.to_string().contains("vLLM")).count(), notices);
    }
}

#[test]
fn an_adapter_says_where_to_stop_though_its_base_has_no_settings_for_generation() {
    let folder = folder();
    folder.compile_with("lora", "", "lora { rank = 4, targets = [mlp] }");
    let mut trainer = tune(&folder, "lora.plan");
    trainer.set_tokenizer_changes(BTreeMap::new(), &[10]).unwrap();
    trainer.export(folder.path("adapter"), &ExportOptions::peft()).unwrap();
    let expected = json!({ "bos_token_id": 129, "eos_token_id": [128, 10] });
    assert_eq!(json(&folder, "adapter/generation_config.json"), expected);
}

#[test]
fn changes_too_small_for_the_sources_type_survive_its_rounding() {
    for (precision, lora) in [("fp32", ""), ("bf16", "lora { rank = 4, targets = [mlp] }")] {
        let folder = folder();
        folder.write("small.sw", QWEN.replace("lr = 1e-2", "lr = 2e-5") + lora);
        folder.ok(&format!("compile small.sw --precision {precision}"));
        tune(&folder, "small.plan");
        folder.ok("export hf run -o rounded");
        folder.ok("export hf run -o exact --dtype fp32");
        let [base, rounded, exact] = ["base", "rounded", "exact"].map(|name| {
            let mut trainer = folder.trainer("m.plan");
            trainer.load_weights(&model(&folder, name)).unwrap();
            let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
            names.iter().flat_map(|name| trainer.parameter(name).unwrap()).map(f64::from).collect::<Vec<_>>()
        });
        // How far the weights have gone in the direction that they were trained.
        let along =
            |to: &[f64]| (0..to.len()).map(|at| (to[at] - base[at]) * (exact[at] - base[at])).sum::<f64>();
        let kept = along(&rounded) / along(&exact);
        assert!((0.85..1.15).contains(&kept), "{kept} of the change is kept in {precision}");
    }
}
