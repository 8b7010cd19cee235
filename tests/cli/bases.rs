//! A plan and the model that its weights come from: their differences, added tokens, and LoRA's frozen base.

use std::fs;

use shardwright::runtime::{AdapterConfig, Checkpoint, Example, ModelFolder, Trainer};
use shardwright_spec::hf;

use crate::jobs::Job;
use crate::support::{Folder, QWEN, refused};

const LORA: &str = "lora { rank = 4, alpha = 8, targets = [attention.q, layers[1].mlp], train = [norm] }";

/// Also holds random weights as the checkpoint `full` and the model `base`, and `lora.plan`.
fn folder() -> Folder {
    let folder = Folder::with_plan();
    folder.trainer("m.plan").save(folder.path("full"), None).unwrap();
    folder.ok("export hf full -o base");
    folder.compile_with("lora", "", LORA);
    folder
}

fn of_spec(folder: &Folder, spec: &str) -> Trainer {
    folder.write("other.sw", spec);
    folder.ok("compile other.sw --precision fp32 --force");
    folder.trainer("other.plan")
}

fn model(folder: &Folder, name: &str) -> ModelFolder {
    ModelFolder::open(folder.path(name)).unwrap()
}

fn checkpoint(folder: &Folder, name: &str) -> Checkpoint {
    Checkpoint::open(folder.path(name)).unwrap()
}

fn scores(trainer: &mut Trainer) -> Vec<Vec<f32>> {
    trainer.score(&[Example::new([5, 6, 7, 8])]).unwrap()
}

fn tuned(folder: &Folder, plan: &str, weights: &str, out: &str) -> Trainer {
    let mut trainer = folder.trainer(plan);
    trainer.load_weights(&model(folder, weights)).unwrap();
    trainer.step(&[Example::new([1, 2, 3])]).unwrap();
    trainer.save(folder.path(out), None).unwrap();
    trainer
}

#[test]
fn other_maths_of_the_same_shapes_are_named_and_refused_unless_meant() {
    let folder = folder();
    for (from, to, message) in [
        ("theta = 10000", "theta = 500", "RoPE's `theta` is 500 in the plan, but 10000 for the weights"),
        ("theta = 10000", "theta = 10000, scaling = linear(factor = 2)", "RoPE's `scaling`"),
        ("eps = 1e-6", "eps = 1e-5", "the norm's `eps` is 1e-5 in the plan, but 1e-6 for the weights"),
        ("head_dim = 8", "head_dim = 8, window = 4", "`window` of layer 0 is 4 in the plan, but none"),
        ("tied = true", "tied = true, soft_cap = 3", "`logits` is soft_cap(cap = 3) in the plan"),
    ] {
        let mut trainer = of_spec(&folder, &QWEN.replace(from, to));
        refused(trainer.resume(&checkpoint(&folder, "full")), message);
        refused(trainer.load_weights(&model(&folder, "full")), message);
        refused(trainer.load_weights(&model(&folder, "base")), message);
        trainer.allow_model_change();
        trainer.resume(&checkpoint(&folder, "full")).unwrap();
        trainer.load_weights(&model(&folder, "base")).unwrap();
    }

    let plain = QWEN.replace(", qk_norm = true", "");
    of_spec(&folder, &plain).save(folder.path("plain"), None).unwrap();
    let halved =
        plain.replace("heads = 4, kv_heads = 2, head_dim = 8", "heads = 2, kv_heads = 1, head_dim = 16");
    refused(of_spec(&folder, &halved).resume(&checkpoint(&folder, "plain")), "`heads` of layer 0 is 2");

    tuned(&folder, "lora.plan", "base", "run");
    for (from, to) in [("alpha = 8", "alpha = 9"), ("rank = 4", "rank = 2"), ("attention.q", "attention.k")] {
        let key = from.split_once(' ').map_or("targets", |(key, _)| key);
        let mut trainer = of_spec(&folder, &format!("{QWEN}{}", LORA.replace(from, to)));
        refused(trainer.resume(&checkpoint(&folder, "run")), &format!("LoRA's `{key}`"));
    }
}

#[test]
fn what_leaves_the_maths_alone_is_no_difference() {
    let folder = folder();
    let spec = QWEN
        .replace("model tiny", "model renamed")
        .replace(
            "init_std = 0.1",
            "init_std = 0.5, max_positions = 99, pretrained = true\ndropout { residual = 0.1 }",
        )
        .replace("theta = 10000", "theta = 10000, dims = 8")
        .replace("head lm { tied = true }", "head lm { tied = true, pad_multiple = 64 }\nhead value {}");
    let mut trainer = of_spec(&folder, &spec);
    trainer.resume(&checkpoint(&folder, "full")).unwrap();
    trainer.load_weights(&model(&folder, "base")).unwrap();
    assert_eq!(scores(&mut trainer), scores(&mut folder.trainer("m.plan")));
}

#[test]
fn a_lora_checkpoint_holds_what_changed_and_finds_its_base() {
    let folder = folder();
    let expected = scores(&mut tuned(&folder, "lora.plan", "base", "run"));
    let held = folder.tensors("run/step-00000001/weights.safetensors");
    assert_eq!(held.len(), 2 * (2 + 3) + 1);
    let base = folder.path("base").canonicalize().unwrap();
    assert_eq!(checkpoint(&folder, "run").base_model().unwrap().name(), base.to_str());

    // The record passes through another layout, and through a run that starts from the checkpoint.
    folder.ok("compile lora.sw -o split.plan --precision fp32 --tp 2 --dp 2 --zero 3");
    let mut split = folder.trainer("split.plan");
    split.resume(&checkpoint(&folder, "run")).unwrap();
    split.save_in_background(folder.path("split"), None).and_then(|()| split.finish_save()).unwrap();
    let mut trainer = folder.trainer("lora.plan");
    trainer.load_weights(&model(&folder, "split")).unwrap();
    assert_eq!(scores(&mut trainer), expected);
    trainer.save(folder.path("next"), None).unwrap();
    assert_eq!(folder.tensors("next/step-00000000/weights.safetensors"), held);

    fs::create_dir(folder.path("moved")).unwrap();
    for name in ["base", "run"] {
        fs::rename(folder.path(name), folder.path("moved").join(name)).unwrap();
    }
    trainer.resume(&checkpoint(&folder, "moved/run")).unwrap();
    refused(trainer.resume(&checkpoint(&folder, "next")), "needs the base model");
    tuned(&folder, "m.plan", "full", "other");
    folder.ok("export hf other -o base");
    folder.refused("export hf next -o hf", "these are other weights");
    folder.ok("export hf next -o hf --base-model moved/base");
    trainer.set_base_model(folder.path("moved/base"));
    trainer.resume(&checkpoint(&folder, "next")).unwrap();
    assert_eq!(scores(&mut trainer), expected);

    // A frozen weight that the caller has set is no longer the base's.
    trainer.prepare_background_saves().unwrap();
    trainer.set_parameter("layers.0.mlp_norm.weight", &[2.0; 32]).unwrap();
    trainer.save_in_background(folder.path("set"), None).and_then(|()| trainer.finish_save()).unwrap();
    assert_eq!(folder.tensors("set/step-00000000/weights.safetensors").len(), held.len() + 1);
}

#[test]
fn a_base_that_is_random_or_a_checkpoint_is_held_whole() {
    let folder = folder();
    tuned(&folder, "m.plan", "base", "tuned");
    let mut random = folder.trainer("lora.plan");
    random.save(folder.path("random"), None).unwrap();
    let expected = [scores(&mut random), scores(&mut tuned(&folder, "lora.plan", "tuned", "run"))];
    ["base", "tuned"].into_iter().for_each(|name| fs::remove_dir_all(folder.path(name)).unwrap());
    for (name, expected) in ["random", "run"].into_iter().zip(expected) {
        let mut trainer = folder.trainer("lora.plan");
        trainer.resume(&checkpoint(&folder, name)).unwrap();
        assert_eq!(scores(&mut trainer), expected);
        folder.ok(&format!("export peft {name} -o {name}-peft")).says("names no base model");
    }
}

#[test]
fn an_adapter_is_enough_to_make_its_plan() {
    let folder = folder();
    let expected = scores(&mut tuned(&folder, "lora.plan", "base", "run"));
    folder.ok("export peft run -o adapter").says("vLLM refuses");
    assert_eq!(AdapterConfig::read(&model(&folder, "base")).unwrap(), None);
    let adapter = AdapterConfig::read(&model(&folder, "adapter")).unwrap().unwrap();
    let base = ModelFolder::open(adapter.base_model.unwrap()).unwrap();
    let mut spec = hf::import("base", &base.config().unwrap()).unwrap().spec;
    spec.model.lora =
        Some(hf::lora(&spec.model, adapter.rank, adapter.alpha, adapter.dropout, &adapter.tensors).unwrap());
    let mut trainer =
        of_spec(&folder, &(shardwright_spec::print(&spec) + "train { seq = 16, micro_batch = 2 }"));
    trainer.load_weights(&base).unwrap();
    trainer.load_adapter(&model(&folder, "adapter")).unwrap();
    assert_eq!(scores(&mut trainer), expected);

    let foreign = ["base_model.model.lm_head.lora_A.weight".to_owned()];
    assert!(hf::lora(&spec.model, 4, 8.0, 0.0, &foreign).unwrap_err().contains("merge_and_unload"));
}

#[test]
fn the_rows_of_added_tokens_start_as_the_mean_of_the_old_ones() {
    let folder = Folder::new();
    let untied = QWEN.replace("tied = true", "tied = false");
    let mut old = of_spec(&folder, &untied);
    old.save(folder.path("full"), None).unwrap();
    folder.ok("export hf full -o base");
    folder.write("grown.sw", untied.replace("vocab = 130", "vocab = 133") + LORA);
    folder.ok("compile grown.sw --precision fp32 --tp 2 --dp 2 --zero 3");
    for weights in ["base", "full"] {
        let mut trainer = folder.trainer("grown.plan");
        refused(
            trainer.load_weights(&model(&folder, weights)),
            "has shape [130, 32], but the plan needs [133, 32]",
        );
        refused(trainer.set_new_tokens(&[133]), "outside the plan's vocabulary");
        trainer.set_new_tokens(&[129, 130, 131]).unwrap();
        trainer.load_weights(&model(&folder, weights)).unwrap();
        trainer.save(folder.path(&format!("{weights}-run")), None).unwrap();
        let mut trainer = folder.trainer("grown.plan");
        trainer.resume(&checkpoint(&folder, &format!("{weights}-run"))).unwrap();
        for name in ["embedding.weight", "lm.weight"] {
            let known = &old.parameter(name).unwrap()[..129 * 32];
            let mean =
                |col: usize| known[col..].iter().step_by(32).map(|&x| f64::from(x)).sum::<f64>() / 129.0;
            let added = (0..4 * 32).map(|at| mean(at % 32) as f32);
            assert_eq!(
                trainer.parameter(name).unwrap(),
                known.iter().copied().chain(added).collect::<Vec<_>>()
            );
        }
    }
    folder.refused("export peft base-run -o adapter", "export the adapters merged");
}

#[test]
fn ranks_agree_on_their_weights_whatever_the_folders_are_called() {
    let folder = folder();
    tuned(&folder, "m.plan", "base", "run");
    folder.ok("export hf run -o tuned");
    folder.ok("export hf full -o copy");
    let job = |layout: &str, second: &str| {
        let line = |model| format!("score {model} --data d.jsonl --seq 16 {layout}");
        Job::of(2, |rank| Some(folder.command(&line(if rank == 0 { "base" } else { second }))))
    };
    for layout in ["--dp 2", "--tp 2", "--pp 2"] {
        job(layout, "tuned").fails(&[0, 1], "rank 1 (tuned) and rank 0 (base) have different weights");
    }
    job("--dp 2", "copy").ok();
    folder.write("copy/config.json", folder.text("base/config.json").replace("10000", "500"));
    job("--dp 2", "copy").fails(&[0, 1], "the model's `rope_theta` of rank 1 (500.0)");
}

/// Stored LoRA checkpoints know their base models by it.
#[test]
fn a_models_fingerprint_never_changes() {
    let (folder, source) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama"));
    let base = ModelFolder::open(source).unwrap();
    let spec = hf::import("base", &base.config().unwrap()).unwrap().spec;
    let mut trainer = of_spec(&folder, &(shardwright_spec::print(&spec) + "train { seq = 8 }"));
    trainer.load_weights(&base).unwrap();
    trainer.save(folder.path("run"), None).unwrap();
    assert_eq!(
        checkpoint(&folder, "run").base_model().unwrap().fingerprint,
        "31f0ceca9eb152a0a6461685bacff061"
    );
}
