//! What surrounds a run: skipped updates, outputs that exist, specs and models in place of plans, evaluation and events.

use serde_json::json;
use shardwright::runtime::{Device, Example, Plan, Trainer};

use crate::support::{Folder, GPT2, QWEN, assert_close};

/// The spec's embedding is untied here, so that only a batch with token 100 meets its NaN.
fn spoiled(folder: &Folder, flags: &str, mlp: &str) -> Trainer {
    folder.write("m.sw", QWEN.replace("tied = true", "tied = false").replace("swiglu(64)", mlp));
    folder.ok(&format!("compile m.sw --force {flags}"));
    let plan = Plan::load(folder.path("m.plan")).unwrap();
    let mut trainer = Trainer::simulated(&plan, Device::Cpu).unwrap();
    trainer.init_weights().unwrap();
    let name = plan.parameters().next().unwrap().name;
    let mut table = trainer.parameter(&name).unwrap();
    table[100 * 32] = f32::NAN;
    trainer.set_parameter(&name, &table).unwrap();
    trainer
}

#[test]
fn a_skipped_update_leaves_no_trace_under_any_layout() {
    let folder = Folder::new();
    let (good, bad) = ([Example::new([1, 2, 3, 4])], [Example::new([1, 2, 3]), Example::new([5, 100, 7])]);
    let balanced = "moe(experts = 4, top_k = 2, ffn = 16, balance = bias(0.01))";
    for (flags, mlp) in [
        ("--state bf16", "swiglu(64)"),
        ("--tp 2 --pp 2 --dp 2 --zero 1", "swiglu(64)"),
        ("--dp 2 --zero 3", balanced),
    ] {
        let bits = |interrupted: bool| {
            let mut trainer = spoiled(&folder, flags, mlp);
            trainer.step(&good).unwrap();
            if interrupted {
                assert!(trainer.step(&bad).unwrap().update.skipped);
                trainer.forward_backward(&bad).unwrap();
                assert!(trainer.optimizer_step().unwrap().skipped);
                let fault = trainer.find_non_finite(&bad).unwrap().unwrap();
                assert!(fault.starts_with("embed ") && fault.contains("the parameter"), "{flags}: {fault}");
                assert_eq!(trainer.find_non_finite(&good).unwrap(), None, "{flags}");
            }
            assert_eq!(trainer.step(&good).unwrap().update.step, 2);
            let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
            names
                .iter()
                .flat_map(|name| trainer.parameter(name).unwrap())
                .map(f32::to_bits)
                .collect::<Vec<_>>()
        };
        assert!(bits(true) == bits(false), "{flags}");
    }
}

#[test]
fn a_bad_expert_is_named_when_tokens_go_through_nodes() {
    let folder = Folder::new();
    let flags = "--dp 16 --ep 16 --seq 256 --global-batch 16 --precision bf16";
    let mut trainer = spoiled(&folder, flags, "moe(experts = 32, top_k = 8, ffn = 16)");
    assert!(folder.ok("explain m.plan --ops").stdout.contains("to_nodes"));
    let examples = [Example::new(Vec::from_iter(1..90))];
    assert_eq!(trainer.find_non_finite(&examples).unwrap(), None);
    let name = "layers.1.mlp.experts.down.weight";
    let mut weights = trainer.parameter(name).unwrap();
    // In one expert, so that no other rank can name it.
    weights[0] = f32::NAN;
    trainer.set_parameter(name, &weights).unwrap();
    let fault = trainer.find_non_finite(&examples).unwrap().unwrap();
    assert!(
        fault.starts_with("experts ") && fault.contains("the parameter that it reads as `down`"),
        "{fault}"
    );
}

#[test]
fn a_skip_is_logged_and_several_in_a_row_name_the_op() {
    let folder = Folder::new();
    spoiled(&folder, "--global-batch 2", "swiglu(64)").save(folder.path("start"), None).unwrap();
    let ids = [1, 1, 100, 1, 2, 2, 100, 100, 100, 100];
    folder.write_lines("d.jsonl", ids.map(|id| json!({ "input_ids": vec![id; 17] })));
    let train =
        "train m.plan --weights start --data d.jsonl --no-shuffle --log log --out run --max-skipped 2";
    folder.exits(1, train).says("2 attempts in a row").says("The first op at fault is embed ");
    let lines = folder
        .lines("log")
        .into_iter()
        .map(|line| format!("{}{}", line["step"], if line["skipped"] == true { "!" } else { "" }));
    assert_eq!(lines.collect::<Vec<_>>(), ["1", "2!", "2", "3!", "3!"]);
    assert_eq!(folder.entries("run"), ["step-00000002"]);
}

#[test]
fn no_command_replaces_a_file_unasked() {
    let folder = Folder::with_plan();
    folder.write("c.json", GPT2);
    for command in [
        "import c.json -o",
        "compile m.sw -o",
        "search m.sw -o",
        "export megatron m.plan -o",
        "explain m.plan --html",
        "explain m.plan --trace",
        "explain m.plan --dot",
        "verify m.plan --gradients",
        "calibrate --like h200 --copy -o",
        "train m.plan --data d.jsonl --log",
    ] {
        folder.write("mine.json", "mine");
        folder.refused(&format!("{command} mine.json"), "mine.json exists; replace it with --force");
        assert_eq!(folder.text("mine.json"), "mine");
        folder.ok(&format!("{command} mine.json --force"));
        assert_ne!(folder.bytes("mine.json"), b"mine");
    }
    folder.ok("compile m.sw --precision fp32");

    folder.ok("train m.plan --data d.jsonl --steps 1 --out run");
    folder.ok("export hf run -o hf");
    folder.write("hf/chat_template.jinja", "stale");
    folder.refused("export hf run -o hf", "--force");
    folder.ok("export hf run -o hf --force");
    assert_eq!(folder.entries("hf"), ["config.json", "model.safetensors"]);
    folder.write("hf/notes.txt", "mine");
    folder.refused("export hf run -o hf --force", "notes.txt");
}

#[test]
fn the_library_opens_an_outdated_plan() {
    let plan = Plan::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0.1.0/m.plan")).unwrap();
    assert!(plan.migrated());
    let mut trainer = Trainer::new(&plan, Device::Cpu).unwrap();
    trainer.init_weights().unwrap();
    assert!(trainer.step(&[Example::new([1, 2, 3])]).unwrap().pass.loss > 0.0);
}

#[test]
fn too_long_a_plan_and_too_many_ranks_are_refused() {
    let folder = Folder::with_plan();
    let file = std::fs::File::options().write(true).open(folder.path("m.plan")).unwrap();
    file.set_len(1 << 32).unwrap();
    folder.refused("explain m.plan", "at most 64 MiB");
    folder.refused("compile m.sw -o n.plan --gpus 1048577", "at most 1048576 ranks");
}

#[test]
fn a_spec_or_a_model_is_compiled_on_the_way() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --log a --out run");
    folder.ok("train m.sw --precision fp32 --data d.jsonl --log b");
    assert_eq!(folder.column("a", "loss"), folder.column("b", "loss"));
    folder.ok("export hf run -o hf");
    let expected = folder.ok("score m.plan --weights run --data d.jsonl").logprobs().concat();
    assert_close(
        &folder.ok("score hf --precision fp32 --seq 16 --data d.jsonl").logprobs().concat(),
        &expected,
        1e-6,
    );
    folder.refused("train m.plan --data d.jsonl --seq 8", "are fixed");
}

#[test]
fn the_held_out_loss_is_the_mean_over_its_targets_and_changes_nothing() {
    let folder = Folder::with_plan();
    let masked = json!({"input_ids": [9, 8, 7], "labels": [-100, -100, 7]});
    folder.write_lines("e.jsonl", [masked, json!({"input_ids": [4, 5, 6, 7]})]);
    let train = "train m.plan --data d.jsonl --steps 3";
    folder.ok(&format!("{train} --log plain"));
    folder.ok(&format!("{train} --log log --eval-data e.jsonl --eval-every 2 --out run --tensorboard tb"));
    assert_eq!(folder.column("log", "loss"), folder.column("plain", "loss"));
    let losses: Vec<_> = folder.lines("log").iter().map(|line| line["eval_loss"].as_f64()).collect();
    let scores = folder.ok("score m.plan --weights run --data e.jsonl").logprobs().concat();
    assert!(losses[0].is_none() && losses[1].is_some());
    assert_close(&[losses[2].unwrap()], &[-scores[1..].iter().sum::<f64>() / 4.0], 1e-6);

    let events = folder.bytes(&format!("tb/{}", folder.entries("tb")[0]));
    let scalar = [&b"\x0a\x09eval/loss\x15"[..], &(losses[2].unwrap() as f32).to_le_bytes()].concat();
    assert!(events.windows(scalar.len()).any(|window| window == scalar));
    folder.refused(&format!("{train} --tensorboard tb"), "another run's events");
}

#[test]
fn a_run_by_tokens_ends_on_the_step_that_reaches_them_and_its_rate_decays_to_there() {
    let folder = Folder::new();
    folder.write("m.sw", QWEN.replace("seq = 16,", "seq = 16, schedule = linear(),"));
    folder.ok("train m.sw --data d.jsonl --tokens 5e2 --log log --out run");
    let (tokens, lr) = (folder.column("log", "tokens"), folder.column("log", "lr"));
    let (total, last) = (tokens.iter().sum::<f64>(), tokens.len() - 1);
    assert!(total >= 500.0 && total - tokens[last] < 500.0, "{tokens:?}");
    assert!((lr[last] * (last + 2) as f64 - 0.01).abs() < 1e-12, "{lr:?}");
}
