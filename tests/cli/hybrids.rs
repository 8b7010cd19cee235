//! Hybrid, multimodal and quantised models, from their files to an export.

use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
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
    for fixture in [
        "qwen3_next",
        "nemotron_h",
        "granitemoehybrid",
        "lfm2",
        "llama4_text",
        "gpt_oss",
        "gemma4",
        "phi3_long",
    ] {
        let folder = folder(fixture);
        let before = scores(&folder, "base");
        documents(&folder, 1);
        let after = scores(&folder, "base");
        assert_eq!([&before[0], &before[2]], [&after[0], &after[2]], "{fixture}");
        assert_ne!(before[1], after[1]);
    }
}

#[test]
fn an_export_scores_as_its_run_does() {
    for (fixture, flags) in [
        ("qwen3_next", "--lora 4"),
        ("qwen3_5_text", ""),
        ("qwen3_5_moe", "--lora 4"),
        ("gemma3", ""),
        ("gpt_oss", ""),
        ("llama4", ""),
        ("nemotron_h", "--lora 4"),
        ("gemma4", ""),
        ("gemma4_small", ""),
        ("gemma4_small", "--lora 4"),
        ("nemotron_latent", ""),
        ("granitemoehybrid", ""),
        ("ministral3", ""),
    ] {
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

#[test]
fn a_joined_module_and_routed_experts_each_have_one_adapter_as_in_peft() {
    let folder = folder("qwen3_5_moe");
    folder.ok("import base -o q.sw");
    folder.write("q.sw", folder.text("q.sw") + "lora { rank = 4, targets = [attention, mlp.experts] }");
    folder.ok("compile q.sw -o q.plan --seq 128 --precision fp32 --tp 2 --sp --ep 2");
    folder.ok("verify q.plan --device cpu --simulate");
    folder.ok("train q.plan --data ids.jsonl --steps 2 --lr 0.01 --device cpu --simulate --out run");
    folder.ok("export peft run -o adapter");
    let tensors = folder.tensors("adapter/adapter_model.safetensors");
    for (module, shapes) in [
        ("0.linear_attn.in_proj_qkv", [[4, 16], [96, 4]]),
        ("1.self_attn.q_proj", [[4, 16], [128, 4]]),
        ("1.mlp.experts.base_layer", [[16, 16], [16, 16]]),
        ("1.mlp.experts", [[16, 8], [16, 16]]),
    ] {
        let name = |side| format!("base_model.model.model.language_model.layers.{module}.lora_{side}.weight");
        assert_eq!(["A", "B"].map(|side| tensors[&name(side)].0.clone()), shapes, "{module}");
    }
    let tuned = scores(&folder, "adapter").concat();
    assert_close(&tuned, &scores(&folder, "run").concat(), 1e-5);
    assert_ne!(tuned, scores(&folder, "base").concat());
}

#[test]
fn mxfp4_experts_and_fp8_rows_load_as_the_numbers_that_they_stand_for() {
    let folder = folder("gpt_oss");
    let config = folder.text("base/config.json").replace("_size\": 16", "_size\": 32");
    folder.write("wide.json", config);
    folder.ok("import wide.json -o wide.sw");
    folder.ok("compile wide.sw -o wide.plan --seq 128 --precision fp32");
    folder.ok("train wide.plan --random-weights --data ids.jsonl --steps 1 --device cpu --out run");
    folder.ok("export hf run -o packed");

    let (experts, rows) =
        ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.self_attn.o_proj.weight");
    let bytes = folder.bytes("packed/model.safetensors");
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(name, _)| name != experts && name != rows);
    // In turn 0.5, -6, 3 and -1.5, where each row has an exponent of its own; and ones, where each row has a scale.
    let (nibbles, exponents) =
        ([0xf1, 0xb5].repeat(4 * 64 * 8), Vec::from_iter((0..4 * 64).map(|row| 120 + (row % 7) as u8)));
    let (ones, scales) =
        ([0x38; 32 * 32], Vec::from_iter((0..32).flat_map(|row| (row as f32).to_le_bytes())));
    for (name, dtype, shape, bytes) in [
        (format!("{experts}_blocks"), Dtype::U8, vec![4, 64, 1, 16], &nibbles[..]),
        (format!("{experts}_scales"), Dtype::U8, vec![4, 64, 1], &exponents),
        (rows.into(), Dtype::F8_E4M3, vec![32, 32], &ones),
        (format!("{rows}_scale"), Dtype::F32, vec![32, 1], &scales),
    ] {
        tensors.push((name, TensorView::new(dtype, shape, bytes).unwrap()));
    }
    folder.write("packed/model.safetensors", safetensors::serialize(tensors, None).unwrap());

    let mut trainer = folder.trainer("wide.plan");
    trainer.load_weights(&shardwright::runtime::ModelFolder::open(folder.path("packed")).unwrap()).unwrap();
    for (side, name) in ["gate", "up"].into_iter().enumerate() {
        let value =
            |at: usize| [0.5, -6.0, 3.0, -1.5][at % 4] * 2f32.powi(((at / 32 * 2 + side) % 7) as i32 - 7);
        let loaded = trainer.parameter(&format!("layers.0.mlp.experts.{name}.weight")).unwrap();
        assert_eq!(loaded, Vec::from_iter((0..4 * 32 * 32).map(value)));
    }
    let loaded = trainer.parameter("layers.0.attention.o.weight").unwrap();
    assert_eq!(loaded, Vec::from_iter((0..32 * 32).map(|at| (at / 32) as f32)));
}

#[test]
fn a_config_with_pythons_infinity_trains_and_keeps_it() {
    for fixture in ["nemotron_h", "granitemoehybrid"] {
        let (folder, limit) = (folder(fixture), json!([0.0, { "__float__": "Infinity" }]));
        let clean = scores(&folder, "base");
        let config: Value = serde_json::from_str(&folder.text("base/config.json")).unwrap();
        assert_eq!(config["time_step_limit"], limit);
        folder.write("base/config.json", config.to_string().replace(&limit[1].to_string(), "Infinity"));
        assert_eq!(scores(&folder, "base"), clean);
        folder.ok("train base --data ids.jsonl --seq 128 --steps 1 --device cpu --out run");
        folder.ok("export hf run -o hf");
        let exported: Value = serde_json::from_str(&folder.text("hf/config.json")).unwrap();
        assert_eq!(exported["time_step_limit"], limit, "{fixture}");
    }
}

#[test]
fn a_multimodal_critic_keeps_its_tower_and_loads_again() {
    let folder = folder("qwen3_5");
    folder.write("returns.jsonl", r#"{"input_ids": [1, 2, 3], "returns": [1, 2]}"#);
    folder.ok("train base --role critic --data returns.jsonl --seq 32 --steps 1 --device cpu --out run");
    folder.ok("export hf run -o hf");
    let [source, exported] = ["base", "hf"]
        .map(|model| serde_json::from_str::<Value>(&folder.text(&format!("{model}/config.json"))).unwrap());
    assert_eq!(exported["vision_config"], source["vision_config"]);
    assert!(folder.ok("import hf").stdout.contains("role critic"));
}

#[test]
fn under_lora_mxfp4_experts_stay_as_they_are_stored() {
    let folder = folder("gpt_oss");
    folder.write(
        "wide.json",
        folder
            .text("base/config.json")
            .replace("_size\": 16", "_size\": 64")
            .replace("_size\": 32", "_size\": 64"),
    );
    let train = "--data ids.jsonl --seq 128 --precision fp32 --device cpu";
    folder.ok(&format!("train wide.json --random-weights {train} --steps 1 --out run"));
    for name in ["plain", "packed"] {
        folder.ok(&format!("export hf run -o {name}"));
    }
    let bytes = folder.bytes("plain/model.safetensors");
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let nibbles = Vec::from_iter((0..4 * 128 * 32u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 13) as u8));
    let exponents = Vec::from_iter((0..4 * 128 * 2).map(|run| 118 + (run % 5) as u8));
    for (name, view) in Vec::from_iter(tensors.extract_if(.., |(name, _)| name.ends_with("_proj"))) {
        let runs = vec![4, view.shape()[2], 2];
        let count: usize = runs.iter().product();
        let blocks = TensorView::new(Dtype::U8, [&runs[..], &[16]].concat(), &nibbles[..16 * count]);
        tensors.push((format!("{name}_blocks"), blocks.unwrap()));
        tensors
            .push((format!("{name}_scales"), TensorView::new(Dtype::U8, runs, &exponents[..count]).unwrap()));
    }
    let packed = safetensors::serialize(tensors, None).unwrap();
    let mut config: Value = serde_json::from_str(&folder.text("plain/config.json")).unwrap();
    config["quantization_config"] = json!({ "quant_method": "mxfp4" });
    folder.write("packed/config.json", config.to_string());
    let [plain, kept] = ["plain", "packed"].map(|name| {
        folder.write(&format!("{name}/model.safetensors"), &packed);
        folder.ok(&format!(
            "train {name} {train} --lora 4 --lr 1e-2 --steps 3 --log {name}.log --out {name}-run"
        ));
        folder.ok(&format!("export hf {name}-run -o {name}-tuned"));
        folder.ok(&format!("compile {name} --lora 4 --precision fp32 -o {name}.plan"));
        let weights = folder.ok(&format!("explain {name}.plan --json")).json()["memory"][0]["bytes"].as_u64();
        (folder.column(&format!("{name}.log"), "loss"), scores(&folder, &format!("{name}-tuned")), weights)
    });
    assert_eq!((kept.0, kept.1), (plain.0, plain.1));
    assert!(kept.2 < plain.2.map(|bytes| bytes * 2 / 3), "{:?} of {:?}", kept.2, plain.2);
}

#[test]
fn shared_values_and_narrow_experts_train_alike_under_every_layout() {
    for (fixture, layouts) in [
        (
            "gemma4_small",
            &[
                "--tp 2",
                "--tp 4 --sp --recompute selective",
                "--cp 2 --tp 2 --zero 3 --no-fusion",
                "--cp 8",
                "--pp 3 --zero-bubble --offload",
                "--pp 2 --vpp 3 --recompute full --chunk-tokens 24 --offload",
            ][..],
        ),
        ("nemotron_latent", &["--tp 2 --dp 2 --ep 4", "--tp 2 --sp --etp 2 --recompute full"]),
    ] {
        let folder = folder(fixture);
        let steps = |layout: &str| {
            let train = "train base --data ids.jsonl --seq 128 --global-batch 2 --epochs 2 --lr 1e-3 --precision fp32";
            folder.ok(&format!("{train} --device cpu --log log --force {layout}"));
            [folder.column("log", "loss"), folder.column("log", "grad_norm")].concat()
        };
        let expected = steps("");
        for layout in layouts {
            assert_close(&steps(&format!("--simulate {layout}")), &expected, 1e-4);
        }
    }
}
