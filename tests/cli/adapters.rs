//! LoRA from published weights to an export, and weights that a file holds in FP8.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Folder, assert_close};

#[test]
fn adapters_start_from_a_base_model_and_export_alone_or_merged() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 1 --out full");
    folder.ok("export hf full -o base");
    folder.refused("export peft full -o none", "it has no adapters");
    folder.compile_with(
        "lora",
        "",
        "lora { rank = 8, alpha = 12, targets = [attention.q, mlp.down], train = [norm] }",
    );
    let score = |plan, weights| {
        folder.ok(&format!("score {plan} --weights {weights} --data d.jsonl")).logprobs().concat()
    };
    let base = score("m.plan", "base");
    for weights in ["base", "full"] {
        assert_close(&score("lora.plan", weights), &base, 1e-6);
    }

    folder.ok("compile lora.sw -o split.plan --precision fp32 --tp 2 --dp 2 --zero 3");
    folder
        .ok("train split.plan --simulate --weights base --data d.jsonl --steps 5 --out run")
        .says("no adapters");
    let tuned = score("lora.plan", "run");
    assert!(tuned.iter().zip(&base).any(|(tuned, base)| (tuned - base).abs() > 0.1));
    folder.ok("export hf run -o merged");
    assert_close(&score("m.plan", "merged"), &tuned, 1e-5);

    folder.ok("export peft run -o adapter --base-model base");
    folder.ok("export peft run -o adapter --base-model base --force");
    let config: Value = serde_json::from_str(&folder.text("adapter/adapter_config.json")).unwrap();
    assert_eq!([&config["r"], &config["base_model_name_or_path"]], [&json!(8), &json!("base")]);
    let [adapter, base, merged] = ["adapter/adapter_", "base/", "merged/"]
        .map(|start| folder.tensors(&format!("{start}model.safetensors")));
    assert_eq!(adapter.len(), 2 * 2 * 2 + 1);
    let module = "model.layers.1.mlp.down_proj";
    let [a, b] = ["A", "B"].map(|side| &adapter[&format!("base_model.model.{module}.lora_{side}.weight")].1);
    let [before, after] = [&base, &merged].map(|tensors| &tensors[&format!("{module}.weight")].1);
    let change = |at: usize| (0..8).map(|r| 1.5 * b[at / 64 * 8 + r] * a[r * 64 + at % 64]).sum::<f32>();
    let changes: Vec<_> = after.iter().zip(before).map(|(after, before)| after - before).collect();
    assert_close(&changes, &(0..32 * 64).map(change).collect::<Vec<_>>(), 1e-4);
}

#[test]
fn an_adapter_in_pefts_format_loads_where_the_spec_fits_it() {
    const LORA: &str = "lora { rank = 4, alpha = 12, targets = [attention.q, mlp.down], train = [norm] }";
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 1 --out base");
    folder.compile_with("lora", "", LORA);
    folder.ok("train lora.plan --weights base --data d.jsonl --steps 5 --out run");
    folder.ok("export peft run -o adapter");
    folder.ok("compile lora.sw -o split.plan --precision fp32 --tp 2 --dp 2 --zero 3");
    let score = |rest: &str| folder.ok(&format!("score {rest} --data d.jsonl")).logprobs().concat();
    let tuned = score("lora.plan --weights run");
    assert_ne!(score("lora.plan --weights base"), tuned);
    assert_eq!(score("lora.plan --weights base --adapter adapter"), tuned);
    assert_close(&score("split.plan --simulate --weights base --adapter adapter"), &tuned, 1e-5);

    let line = |plan| format!("score {plan} --weights base --adapter adapter --data d.jsonl");
    folder.refused("score lora.plan --weights adapter --data d.jsonl", "this is an adapter");
    folder.refused(&line("m.plan"), "lora { rank = 4, alpha = 12 }");
    for (from, to, message) in [
        ("alpha = 12", "alpha = 4", "lora { rank = 4, alpha = 12 }"),
        ("rank = 4, alpha = 12", "rank = 8, alpha = 24", "lora { rank = 4, alpha = 12 }"),
        ("attention.q", "attention", "k_proj.lora_A.weight` is missing"),
        ("attention.q, ", "", "add its module to `targets`"),
        (", train = [norm]", "", "add its module to `train`"),
    ] {
        folder.write("other.sw", folder.text("lora.sw").replace(from, to));
        folder.refused(&line("other.sw"), message);
    }

    let saved = folder.bytes("adapter/adapter_model.safetensors");
    for module in
        ["lm_head.lora_A.weight", "model.embed_tokens.lora_embedding_A", "lm_head.base_layer.weight"]
    {
        let mut tensors = safetensors::SafeTensors::deserialize(&saved).unwrap().tensors();
        tensors.push((format!("base_model.model.{module}"), tensors[0].1.clone()));
        folder.write("adapter/adapter_model.safetensors", safetensors::serialize(tensors, None).unwrap());
        folder.refused(&line("lora.plan"), "no spec can adapt its module in this way");
    }
    folder.write("adapter/adapter_model.safetensors", saved);

    let config: Value = serde_json::from_str(&folder.text("adapter/adapter_config.json")).unwrap();
    let edit = |changes: Value| {
        let mut config = config.clone();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        folder.write("adapter/adapter_config.json", config.to_string());
    };
    for (key, value) in [
        ("use_dora", json!(true)),
        ("init_lora_weights", json!("pissa")),
        ("r", json!(0)),
        ("lora_bias", json!(true)),
        ("rank_pattern", json!({ "q_proj": 2 })),
    ] {
        edit(json!({ key: value }));
        folder.refused(&line("lora.plan"), &format!("`{key}`"));
    }
    edit(json!({ "use_rslora": true, "lora_alpha": 6, "alpha_pattern": {} }));
    assert_eq!(folder.ok(&line("lora.plan")).logprobs().concat(), tuned);
}

#[test]
fn block_scaled_fp8_weights_load() {
    const NAME: &str = "model.layers.0.mlp.up_proj.weight";
    let folder = Folder::new();
    folder.write("m.sw", folder.text("m.sw").replace("hidden = 32", "hidden = 160").replace("(64)", "(136)"));
    folder.ok("compile m.sw --precision fp32");
    folder.ok("train m.plan --data d.jsonl --steps 1 --out run");
    folder.ok("export hf run -o fp8");
    let tensors = folder.tensors("fp8/model.safetensors");
    // 1, -1.5 and 448.
    let codes: Vec<u8> = (0..136 * 160).map(|at| [0x38, 0xbc, 0x7e][at % 3]).collect();
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    let write = |scales: Option<Vec<usize>>| {
        let plain = tensors.iter().filter(|(name, _)| *name != NAME);
        let mut all: Vec<_> = plain
            .map(|(name, (shape, values))| (name.clone(), Dtype::F32, shape.clone(), bytes(values)))
            .collect();
        all.push((NAME.into(), Dtype::F8_E4M3, vec![136, 160], codes.clone()));
        all.extend(
            scales
                .map(|shape| (format!("{NAME}_scale_inv"), Dtype::F32, shape, bytes(&[0.5, 3.0, 5.0, 7.0]))),
        );
        let views = all.iter().map(|(name, dtype, shape, bytes)| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        folder.write("fp8/model.safetensors", safetensors::serialize(views, None).unwrap());
    };
    let line = "score m.plan --weights fp8 --data d.jsonl";
    write(None);
    folder.refused(line, "up_proj.weight_scale_inv` is missing");
    write(Some(vec![4, 1]));
    folder.refused(line, "has shape [4, 1], but the plan needs [2, 2]");
    write(Some(vec![2, 2]));
    folder.ok("compile m.sw -o split.plan --precision fp32 --tp 2 --dp 2 --zero 3");
    let mut trainer = folder.trainer("split.plan");
    trainer.load_weights(&shardwright::runtime::ModelFolder::open(folder.path("fp8")).unwrap()).unwrap();
    let expected =
        |at: usize| [1.0, -1.5, 448.0][at % 3] * [[0.5, 3.0], [5.0, 7.0]][at / 160 / 128][at % 160 / 128];
    assert_eq!(
        trainer.parameter("layers.0.mlp.up.weight").unwrap(),
        (0..136 * 160).map(expected).collect::<Vec<f32>>()
    );
}
