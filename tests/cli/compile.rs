//! `check`, `compile`, `explain` and `doctor`, the plan file, and bad usage.

use serde_json::json;
use shardwright_plan::{BODY_VERSION, Opened, Plan};

use crate::support::{Folder, QWEN};

fn open(folder: &Folder, name: &str) -> Plan {
    let Ok(Opened::Current(plan)) = Plan::from_bytes(&folder.bytes(name)) else {
        panic!("not a current plan")
    };
    *plan
}

#[test]
fn check_counts_parameters() {
    let folder = Folder::new();
    let summary = folder.ok("check m.sw --json").json();
    assert_eq!([&summary["parameters"], &summary["active_parameters"]], [22_784, 22_784]);
    assert!(folder.ok("check m.sw").stdout.contains("dense x 2"));
}

#[test]
fn check_prints_the_precision_map() {
    let folder = Folder::new();
    folder.write("m.sw", format!("{QWEN}\nprecision {{ layers[1].mlp = fp8(blockwise) }}"));
    let map = &folder.ok("check m.sw --json").json()["precision"];
    let fp8 = [0, 1, 2].map(|at| map[at]["modules"]["fp8(blockwise)"].clone());
    assert_eq!(fp8, [json!(null), json!(["mlp.gate", "mlp.up", "mlp.down"]), json!(null)]);
    assert_eq!(map[1]["place"], "layers[1..2]");
    assert!(folder.ok("check m.sw").stdout.contains("fp8(blockwise): mlp.gate, mlp.up, mlp.down"));
}

#[test]
fn check_shows_every_error_with_its_line() {
    let folder = Folder::new();
    folder.write("m.sw", QWEN.replace("kv_heads", "kv_head").replace("seq =", "sq ="));
    let outcome = folder.exits(1, "check m.sw --json");
    outcome.says("m.sw:8").says("did you mean `kv_heads`?").says("did you mean `seq`?");
    assert!(!outcome.stderr.contains("error: error") && !outcome.stderr.contains('\x1b'));
    assert_eq!([0, 1].map(|at| outcome.json()["errors"][at]["line"].clone()), [8, 12]);
}

#[test]
fn a_file_of_the_wrong_kind_is_named() {
    let folder = Folder::with_plan();
    folder.write("utf16.sw", [b'm', 0, b'o', 0]);
    folder.write("latin.sw", b"\n# caf\xe9\n");
    folder.refused("check absent.sw", "absent.sw: ");
    folder.refused("check m.plan", "this is a plan");
    folder.refused("compile tok/tokenizer.json", "tok/tokenizer.json: `model_type` is missing");
    folder.refused("check utf16.sw", "UTF-16");
    folder.refused("check latin.sw", "latin.sw:2: this is not UTF-8");
    folder.refused("explain m.sw", "m.sw: this is not a plan");
    folder.refused("train d.jsonl --data d.jsonl", "this is JSON, not a spec");
}

#[test]
fn every_override_reaches_the_layout() {
    let folder = Folder::new();
    let report = folder.ok(
        "compile m.sw -o deep/m.plan --json --role actor --gpus 32 --gpu h100-80gb --tp 2 --sp --pp 2 --vpp 2 --cp 2 \
         --ep 1 --etp 1 --dp 4 --zero 3 --replicas 2 --zero-bubble --stage-layers 0,1,1,0 --seq 24 --micro-batch 3 \
         --global-batch 9 --recompute full --precision bf16 --state bf16 --no-fusion --head-scratch 2MiB",
    );
    let layout = json!({
        "role": "actor", "gpu": "h100-80gb", "gpus": 32, "tp": 2, "sp": true, "pp": 2, "vpp": 2, "cp": 2, "ep": 1,
        "etp": 1, "dp": 4, "zero": 3, "replicas": 2, "zero_bubble": true, "stage_layers": [0, 1, 1, 0],
        "seq": 24, "micro_batch": 3, "global_batch": 9, "recompute": ["full", "full"],
        "precision": "bf16", "fp8": false, "state": "bf16", "head_scratch_bytes": 2 << 20, "fusion": false,
    });
    assert_eq!(report.json()["layout"], layout);
    let stages = open(&folder, "deep/m.plan").body.stages;
    assert_eq!(report.json()["peak_bytes"], stages[0].arena_bytes.max(stages[1].arena_bytes));
    assert!(report.json()["step_seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(report.stdout, folder.ok("explain deep/m.plan --json").stdout);
}

#[test]
fn what_cannot_be_met_is_refused_and_the_old_plan_stays() {
    let folder = Folder::with_plan();
    let before = folder.bytes("m.plan");
    folder.refused("compile m.sw --tp 3", "tp can be");
    folder.refused("compile m.sw --ep 2", "the model has none");
    folder.refused("compile m.sw --role judge", "the choices are actor");
    folder.refused("compile m.sw --gpu abacus", "h100-80gb");
    folder.refused("compile m.sw --seq 0", "seq = 0");
    folder.refused("compile m.sw --head-scratch 1KiB", "the least that works");
    folder.refused(
        "compile m.sw --seq 1000000 --micro-batch 1000 --global-batch 1000",
        "but one h100-80gb has",
    );
    folder.refused("compile m.sw -o ./m.sw", "would be overwritten");
    folder.refused("compile m.sw -o tok", "cannot write tok");
    assert_eq!((folder.bytes("m.plan"), folder.text("m.sw")), (before, QWEN.into()));
}

#[test]
fn the_spec_in_a_plan_compiles_to_the_same_bytes() {
    let folder = Folder::with_plan();
    folder.write("again.sw", folder.ok("explain m.plan --spec").stdout);
    folder.ok("compile again.sw --precision fp32");
    assert_eq!(folder.bytes("again.plan"), folder.bytes("m.plan"));
}

#[test]
fn passes_ops_and_instructions_print() {
    let folder = Folder::with_plan();
    let passes = folder.ok("compile m.sw --force --print-passes").stdout;
    for pass in ["graph", "autodiff", "precision", "fusion"] {
        assert!(passes.contains(&format!(": {pass} ==")), "{pass} in {passes}");
    }
    assert!(folder.ok("explain m.plan").stdout.contains("Memory: "));
    assert!(folder.ok("explain m.plan --ops").stdout.contains("calls a step"));
    assert!(folder.ok("explain m.plan --instructions").stdout.contains("attention_grad"));
}

#[test]
fn an_outdated_plan_is_compiled_again_with_a_notice() {
    let folder = Folder::with_plan();
    let mut plan = open(&folder, "m.plan");
    plan.body.routines.clear();
    folder.write("old.plan", plan.to_bytes_as(BODY_VERSION - 1).unwrap());
    for command in ["explain {} --json", "score {} --data d.jsonl"] {
        let old = folder.ok(&command.replace("{}", "old.plan"));
        assert_eq!(old.says("older Shardwright").stdout, folder.ok(&command.replace("{}", "m.plan")).stdout);
    }
}

#[test]
fn a_newer_damaged_or_invalid_plan_is_refused() {
    let folder = Folder::with_plan();
    let mut plan = open(&folder, "m.plan");
    folder.write("new.plan", plan.to_bytes_as(BODY_VERSION + 1).unwrap());
    folder.refused("explain new.plan", "newer Shardwright");
    folder.write("cut.plan", &folder.bytes("m.plan")[..2000]);
    folder.refused("explain cut.plan", "truncated");
    plan.body.stages[0].arena_bytes /= 2;
    folder.write("small.plan", plan.to_bytes().unwrap());
    folder.refused("train small.plan --data d.jsonl", "the plan is not valid");
    assert!(shardwright::runtime::Plan::load(folder.path("small.plan")).is_err());
}

#[test]
fn bad_usage_exits_with_2() {
    let folder = Folder::with_plan();
    for line in [
        "",
        "frobnicate",
        "compile",
        "compile m.sw --zero 4",
        "compile m.sw --head-scratch 1GB",
        "explain m.plan --json --ops",
        "export hf run",
        "train m.plan",
        "train m.plan --data d.jsonl --steps 0",
        "train m.plan --data d.jsonl --lr -1",
        "train m.plan --data d.jsonl --lr nan",
        "train m.plan --data d.jsonl --out run --resume --force",
        "train m.plan --data d.jsonl --device tpu",
        "verify m.plan --tokenizer tok",
        "verify m.plan --overlong cut",
    ] {
        assert_eq!(folder.exits(2, line).stdout, "");
    }
}

#[test]
fn without_a_gpu_cuda_says_what_is_missing() {
    let folder = Folder::with_plan();
    for command in ["train", "score", "verify"] {
        folder.refused(&format!("{command} m.plan --data d.jsonl --device cuda"), "GPU");
    }
    folder.refused("verify m.plan --reference-device cuda", "the FP32 reference");
    let report = folder.ok("doctor --json").json();
    assert_eq!((&report["cuda"], report["gpu"]["error"].is_string()), (&json!(false), true));
    assert_eq!(report["cache"]["path"], folder.path("cache").to_str().unwrap());
    assert!(folder.ok("doctor").stdout.contains("`--device cuda` is not ready"));
}
