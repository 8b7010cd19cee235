//! `verify`, which poisons the arena: no layout changes the answer, and a wrong plan is caught.

use shardwright_plan::op::{ExpertGroups, Routing};
use shardwright_plan::{Op, Opened, Plan};

use crate::support::{Folder, GPT2, QWEN, assert_close};

/// Holds `m.sw`, `gpt2.sw`, and `odd.sw` with the features that those lack.
fn models() -> Folder {
    let folder = Folder::new();
    folder.write("gpt2.json", GPT2);
    folder.ok("import gpt2.json -o gpt2.sw");
    let odd = QWEN
        .replace("qk_norm = true", "window = 5")
        .replace("tied = true", "tied = false, bias = true, soft_cap = 3")
        .replace("seq = 16,", "seq = 16, freeze = [layers[0].attention],");
    let role = "role actor { heads = [lm], loss = cross_entropy(z_loss = 0.01, label_smoothing = 0.1) }";
    folder.write("odd.sw", odd + role);
    folder
}

fn every_layout_passes(precision: &str, tolerance: f64) {
    let folder = models();
    for model in ["m", "gpt2", "odd"] {
        for (seed, recompute) in ["none", "selective", "full", "most"].into_iter().enumerate() {
            for flags in ["--micro-batch 3", "--micro-batch 2 --no-fusion"] {
                let flags = format!("{precision} --recompute {recompute} {flags} --global-batch 6");
                folder.ok(&format!("compile {model}.sw -o m.plan --force {flags}"));
                let report = folder.ok(&format!("verify m.plan --json --seed {seed}")).json();
                assert!(report["max_error"].as_f64().unwrap() <= tolerance, "{model} {flags}: {report:#}");
                assert!(report["targets"].as_u64() < report["tokens"].as_u64());
            }
        }
    }
}

#[test]
fn no_layout_changes_the_answer_in_fp32() {
    every_layout_passes("--precision fp32", 1e-5);
}

#[test]
fn no_layout_changes_the_answer_in_bf16() {
    every_layout_passes("--precision bf16", 0.05);
}

#[test]
fn no_layout_changes_the_answer_with_bf16_state() {
    every_layout_passes("--state bf16", 0.05);
}

#[test]
fn no_layout_changes_a_run() {
    let folder = Folder::new();
    let losses = |flags: &str| {
        folder.ok(&format!("compile m.sw --precision fp32 --force {flags}"));
        folder.ok("train m.plan --data d.jsonl --steps 5 --log log --force");
        folder.column("log", "loss")
    };
    let plain = losses("--micro-batch 1 --no-fusion");
    for flags in ["--micro-batch 3", "--micro-batch 4 --recompute full", "--recompute selective"] {
        assert_close(&losses(flags), &plain, 1e-5);
    }
}

#[test]
fn a_plan_that_computes_something_else_fails() {
    let folder = Folder::with_plan();
    let Ok(Opened::Current(mut plan)) = Plan::from_bytes(&folder.bytes("m.plan")) else { panic!("no plan") };
    for op in plan.body.routines.iter_mut().flat_map(|routine| &mut routine.ops) {
        if let Op::Head(head) = op {
            head.label_smoothing = 0.01;
        }
    }
    folder.write("wrong.plan", plan.to_bytes().unwrap());
    assert!(folder.ok("verify m.plan").stdout.contains("Passed"));
    assert!(folder.exits(1, "verify wrong.plan").says("does not match").stdout.contains("FAILED"));
    assert_eq!(folder.exits(1, "verify wrong.plan --json").json()["passed"], false);
    folder.ok("verify wrong.plan --tolerance 0.5");
}

const SPARSE: &str = "model m {
  vocab = 200, hidden = 64, layers = [b * 2], head mtp { depth = 1 }, dropout { residual = 0.1 }
  block b { attention = gqa(heads = 2, kv_heads = 2), mlp = moe(32, top_k = 3, ffn = 16, balance = aux(0.01, per = batch)) }
}
train { seq = 64, micro_batch = 2 }";

#[test]
fn near_ties_of_routers_fail_no_sound_plan() {
    let folder = Folder::new();
    folder.write("sparse.sw", SPARSE);
    for layout in ["--recompute full", "--tp 2 --sp --cp 2 --ep 4", "--pp 2 --dp 2 --ep 2 --overlap"] {
        let report = |precision| {
            let report = folder
                .ok(&format!("verify sparse.sw {layout} --precision {precision} --simulate --json"))
                .json();
            ["max_error", "rerouted"].map(|key| report[key].as_f64().unwrap())
        };
        let ([error, rerouted], exact) = (report("bf16"), report("fp32"));
        assert!(error < 0.03 && rerouted > 0.0, "{layout}: {error}, {rerouted}");
        assert!(exact[0] < 1e-5 && exact[1] == 0.0, "{layout}: {exact:?}");
    }
}

#[test]
fn a_plan_that_chooses_other_experts_fails() {
    let folder = Folder::new();
    folder.write("sparse.sw", SPARSE);
    folder.ok("compile sparse.sw -o m.plan");
    let Ok(Opened::Current(mut plan)) = Plan::from_bytes(&folder.bytes("m.plan")) else { panic!("no plan") };
    for op in plan.body.routines.iter_mut().flat_map(|routine| &mut routine.ops) {
        if let Op::Routing(Routing::Route { rule, .. }) = op {
            rule.groups = Some(ExpertGroups { count: 4, top: 1, top_two: false });
        }
    }
    folder.write("wrong.plan", plan.to_bytes().unwrap());
    folder.exits(1, "verify wrong.plan").says("the choice of experts has a relative error");
}

#[test]
fn weights_that_are_not_finite_fail() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 1 --out run");
    folder.ok("export hf run -o hf");
    let file = "hf/model.safetensors";
    let mut bytes = folder.bytes(file);
    *bytes.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    folder.write(file, bytes);
    folder.refused("verify m.plan --weights hf --tolerance inf", "NaN");
    folder.refused("score m.plan --weights hf --data d.jsonl", "not finite");
}

/// AdamW's first update moves each weight against its gradient's sign, which ties the two files element by element.
#[test]
fn gradients_have_the_names_and_layouts_of_exported_weights() {
    let folder = models();
    let none = r#""attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0"#;
    folder.write("plain.json", GPT2.replace(r#""attn_pdrop": 0.1"#, none));
    folder.ok("import plain.json -o gpt2.sw --force");
    folder.ok("compile gpt2.sw --precision fp32 --global-batch 4");
    for (name, lr) in [("before", 0.0), ("after", 0.01)] {
        let flags = format!("--steps 1 --no-shuffle --weight-decay 0 --lr {lr} --out {name}-run");
        folder.ok(&format!("train gpt2.plan --data d.jsonl {flags}"));
        folder.ok(&format!("export hf {name}-run -o {name}"));
    }
    let verify = "verify gpt2.plan --weights before --data d.jsonl --gradients";
    folder.refused(&format!("{verify} before/model.safetensors"), "would be overwritten");
    folder.ok(&format!("{verify} g"));
    let [before, after, gradients] =
        ["before/model.safetensors", "after/model.safetensors", "g"].map(|file| folder.tensors(file));
    assert!(gradients.keys().eq(before.keys()));
    assert_eq!(gradients["transformer.h.0.attn.c_attn.weight"].0, [32, 96]);
    for (name, (shape, gradient)) in &gradients {
        assert_eq!(*shape, before[name].0);
        let moves = before[name].1.iter().zip(&after[name].1).map(|(before, after)| before - after);
        let clear: Vec<_> =
            gradient.iter().zip(moves).filter(|(gradient, _)| gradient.abs() > 1e-5).collect();
        assert!(!clear.is_empty() && clear.iter().all(|(gradient, moved)| *gradient * moved > 0.0), "{name}");
    }
}

#[test]
fn an_fp8_plan_passes_even_if_its_scales_need_a_history() {
    let folder = Folder::new();
    for recipe in ["tensorwise", "delayed"] {
        folder.write("fp8.sw", format!("{QWEN}\nprecision {{ default = fp8({recipe}) }}"));
        let report = folder.ok("verify fp8.sw --precision fp8 --json").json();
        assert!((0.03..=0.3).contains(&report["max_error"].as_f64().unwrap()), "{recipe}: {report:#}");
    }
}

#[test]
fn gradients_are_of_the_pretrained_weights_with_a_tensor_for_each_expert() {
    let folder = Folder::new();
    folder.write("sparse.sw", QWEN.replace("swiglu(64)", "moe(12, top_k = 2, ffn = 8)"));
    folder.ok("train sparse.sw --data d.jsonl --steps 3 --out run");
    folder.ok("export hf run -o hf");
    folder.ok("import hf -o again.sw");
    let verify = "verify again.sw --seq 16 --precision fp32 --data d.jsonl";
    folder.ok(verify).says("random weights");
    folder.ok(&format!("{verify} --gradients implied"));
    folder.ok(&format!("{verify} --gradients named --weights hf"));
    assert_eq!(folder.tensors("implied"), folder.tensors("named"));
    let shapes =
        |file| Vec::from_iter(folder.tensors(file).into_iter().map(|(name, (shape, _))| (name, shape)));
    assert_eq!(shapes("named"), shapes("hf/model.safetensors"));
    folder.ok(&format!("{verify} --gradients adapters --lora 8"));
    assert!(folder.tensors("adapters").contains_key("layers.0.attention.q.lora_b.weight"));
}
