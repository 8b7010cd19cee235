//! Models with delta layers, and multimodal ones, from their files to an export.

use std::fs;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::support::{Folder, assert_close};

/// With a model of the parity fixtures as `base`.
fn folder(fixture: &str) -> Folder {
    let (folder, fixtures) = (Folder::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures"));
    fs::create_dir(folder.path("base")).unwrap();
    for name in ["config.json", "model.safetensors"] {
        folder.write(&format!("base/{name}"), fs::read(fixtures.join(fixture).join(name)).unwrap());
    }
    documents(&folder, 0);
    folder
}

fn documents(folder: &Folder, change: u32) {
    let ids = |length: u32, step: u32| json!({ "input_ids": Vec::from_iter((0..length).map(|at| (at * step + 3) % 61)) });
    folder.write_lines("ids.jsonl", [ids(70, 7), ids(9, 5 + change), ids(40, 11)]);
}

fn scores(folder: &Folder, model: &str) -> Vec<Vec<f64>> {
    folder.ok(&format!("score {model} --data ids.jsonl --seq 128 --precision fp32 --device cpu")).logprobs()
}

fn stored(folder: &Folder, model: &str, name: &str) -> (Dtype, Vec<usize>, Vec<u8>) {
    let bytes = folder.bytes(&format!("{model}/model.safetensors"));
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
    (view.dtype(), view.shape().into(), view.data().into())
}

#[test]
fn one_document_changes_no_bit_of_anothers_scores() {
    let folder = folder("qwen3_next");
    let before = scores(&folder, "base");
    documents(&folder, 1);
    let after = scores(&folder, "base");
    assert_eq!([&before[0], &before[2]], [&after[0], &after[2]]);
    assert_ne!(before[1], after[1]);
}

#[test]
fn an_export_scores_as_its_run_does() {
    for (fixture, flags) in
        [("qwen3_next", "--lora 4"), ("qwen3_5_text", ""), ("qwen3_5_moe", "--lora 4"), ("gemma3", "")]
    {
        let folder = folder(fixture);
        folder.ok(&format!(
            "train base --data ids.jsonl --seq 128 --steps 2 --lr 0.01 --device cpu --out run {flags}"
        ));
        folder.ok("export hf run -o hf --dtype fp32");
        let exported = scores(&folder, "hf").concat();
        assert_close(&exported, &scores(&folder, "run").concat(), 1e-4);
        assert_ne!(exported, scores(&folder, "base").concat());
    }
}

#[test]
fn an_export_keeps_the_tower_the_config_and_each_tensors_type() {
    let folder = folder("qwen3_5_moe");
    folder.write("base/preprocessor_config.json", "{}");
    folder.ok("train base --data ids.jsonl --seq 128 --steps 1 --device cpu --out run");
    fs::rename(folder.path("base"), folder.path("moved")).unwrap();
    folder.refused("export hf run -o hf", "name the place that has it now with --base-model");
    folder.ok("export hf run -o hf --base-model moved");

    let towers: Vec<_> =
        folder.tensors("hf/model.safetensors").into_keys().filter(|name| name.contains("visual")).collect();
    assert_eq!(towers.len(), 21);
    towers.iter().for_each(|name| assert_eq!(stored(&folder, "hf", name), stored(&folder, "moved", name)));
    for (name, dtype) in [("A_log", Dtype::F32), ("conv1d.weight", Dtype::BF16)] {
        let name = format!("model.language_model.layers.0.linear_attn.{name}");
        let [own, source] = ["hf", "moved"].map(|model| stored(&folder, model, &name));
        assert_eq!((own.0, own.1), (dtype, source.1));
    }
    let [own, source] = ["hf", "moved"]
        .map(|model| serde_json::from_str::<Value>(&folder.text(&format!("{model}/config.json"))).unwrap());
    for key in ["architectures", "model_type", "text_config", "vision_config", "image_token_id"] {
        assert_eq!(own[key], source[key], "{key}");
    }
    assert_eq!(folder.text("hf/preprocessor_config.json"), "{}");
}
