//! `train`: the log, the optimizer's flags, checkpoints and resuming.

use serde_json::json;

use crate::support::{Folder, QWEN, assert_close};

#[test]
fn the_loss_falls_in_every_precision() {
    let folder = Folder::new();
    for flags in ["--precision fp32", "--precision bf16", "--state bf16"] {
        folder.ok(&format!("compile m.sw --force {flags}"));
        let outcome = folder.ok("train m.plan --data d.jsonl --steps 40 --log log --force");
        outcome.says("the weights are random").says("step 40/40: loss").says("saved step 40 in runs/tiny-");
        assert!(outcome.stdout.is_empty() && !outcome.stderr.contains(['\x1b', '\r']));
        let (loss, accuracy) = (folder.column("log", "loss"), folder.column("log", "accuracy"));
        assert!(loss[0] >= 4.5 && loss[39] <= 1.0 && accuracy[39] >= 0.8, "{flags}: {loss:?} {accuracy:?}");
    }
}

#[test]
fn a_run_is_one_epoch_unless_it_is_told_otherwise() {
    let folder = Folder::with_plan();
    let places: usize =
        folder.lines("d.jsonl").iter().map(|l| l["input_ids"].as_array().unwrap().len() - 1).sum();
    for (flags, epochs) in [("", 1), ("--epochs 3", 3), ("--epochs 2 --steps 1000", 2)] {
        folder.ok(&format!("train m.plan --data d.jsonl --log logs/log --force {flags}"));
        assert_eq!(folder.column("logs/log", "tokens").iter().sum::<f64>(), (epochs * places) as f64);
    }
    let line = &folder.lines("logs/log")[0];
    let keys: Vec<_> = line.as_object().unwrap().keys().map(String::as_str).collect();
    assert_eq!(keys.join(" "), "step loss grad_norm lr tokens targets accuracy tokens_per_s elapsed_s");
    assert_eq!((&line["step"], &line["lr"]), (&json!(1), &json!(0.01)));
    assert!(folder.column("logs/log", "elapsed_s").is_sorted());
}

#[test]
fn the_rate_decays_over_the_steps_of_the_run() {
    let folder = Folder::new();
    folder.write("m.sw", QWEN.replace("seq = 16,", "seq = 16, schedule = linear(warmup = 2),"));
    folder.ok("compile m.sw");
    folder.ok("train m.plan --data d.jsonl --steps 6 --lr 0.004 --log log");
    assert_close(&folder.column("log", "lr"), &[0.002, 0.004, 0.0032, 0.0024, 0.0016, 0.0008], 1e-12);

    folder.write("m.sw", QWEN.replace("seq = 16,", "seq = 16, schedule = linear(steps = 7),"));
    folder.ok("train m.sw --data d.jsonl --log log --force");
    assert_eq!(folder.lines("log").len(), 7);
}

#[test]
fn each_flag_changes_the_run_and_nothing_else_does() {
    let folder = Folder::with_plan();
    let losses = |flags: &str| {
        folder.ok(&format!("train m.plan --data d.jsonl --steps 3 --log log --force {flags}"));
        folder.column("log", "loss")
    };
    let plain = losses("");
    assert_eq!(losses("--seed 0 --lr 0.01"), plain);
    for flags in ["--seed 1", "--no-shuffle"] {
        assert_ne!(losses(flags)[0], plain[0], "{flags}");
    }
    for flags in ["--lr 0.02", "--weight-decay 3", "--clip 1e-9"] {
        let changed = losses(flags);
        assert!(changed[0] == plain[0] && changed[2] != plain[2], "{flags}");
    }
}

#[test]
fn a_resumed_run_has_the_bits_of_an_unbroken_one() {
    for flags in ["--precision fp32", "--precision bf16", "--state bf16"] {
        let folder = Folder::new();
        folder.ok(&format!("compile m.sw {flags}"));
        let train = "train m.plan --data d.jsonl";
        folder.ok(&format!("{train} --seed 5 --lr 0.003 --steps 9 --out whole --log whole.log"));
        folder.ok(&format!("{train} --seed 5 --lr 0.003 --steps 3 --out parts --log parts.log"));
        folder.ok(&format!("{train} --steps 9 --out parts --log parts.log --resume --save-every 2"));
        for key in ["step", "loss", "grad_norm", "lr", "tokens"] {
            assert_eq!(folder.column("parts.log", key), folder.column("whole.log", key), "{flags}: {key}");
        }
        assert_eq!(folder.entries("parts"), ["step-00000009"]);
        for file in ["weights.safetensors", "optimizer.safetensors"] {
            let [parts, whole] =
                ["parts", "whole"].map(|run| folder.bytes(&format!("{run}/step-00000009/{file}")));
            assert!(parts == whole, "{flags}: {file}");
        }
    }
}

#[test]
fn a_killed_run_goes_on_from_its_last_save() {
    let folder = Folder::with_plan();
    let mut command = folder.command("train m.plan --data d.jsonl --steps 1000000 --out run --save-every 3");
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
    assert!(lines.any(|line| line.unwrap().starts_with("step 7/")));
    child.kill().unwrap();
    child.wait().unwrap();

    let saved = shardwright::runtime::Checkpoint::open(folder.path("run")).unwrap().step();
    assert!(saved >= 6 && saved.is_multiple_of(3), "{saved}");
    let train = format!("train m.plan --data d.jsonl --steps {}", saved + 2);
    folder.ok(&format!("{train} --out run --resume --log resumed"));
    folder.ok(&format!("{train} --log whole"));
    assert_eq!(folder.column("resumed", "loss"), folder.column("whole", "loss")[saved as usize..]);
}

#[test]
fn a_refused_run_changes_no_file() {
    let folder = Folder::with_plan();
    let train = "train m.plan --data d.jsonl --log log";
    folder.refused(&format!("{train} --out run --resume"), "no checkpoint to resume");
    folder.ok(&format!("{train} --out run --steps 2"));
    folder.write("run/notes.txt", "mine");
    folder.write("other.jsonl", r#"{"input_ids": [1, 2]}"#);
    let before = ["log", "d.jsonl", "m.plan"].map(|name| folder.bytes(name));

    folder.refused(&format!("{train} --out run"), "--resume, replace it with --force");
    folder.refused(&format!("{train} --out run --resume --seed 1"), "has seed 0");
    folder.refused(&format!("{train} --out run --resume --no-shuffle"), "not in file order");
    folder.refused("train m.plan --data other.jsonl --log log --out run --resume", "other contents");
    folder.refused(&format!("{train} --force --out m.sw"), "m.sw: ");
    folder.refused(&format!("{train} --force --weights ./absent"), "no such folder");
    folder.refused(&format!("{train} --force --lr inf"), "--lr");
    folder.refused("train m.plan --data d.jsonl --log ./d.jsonl", "would be overwritten");
    folder.refused("train m.plan --data d.jsonl --log m.plan", "would be overwritten");
    folder.ok(&format!("{train} --out run --resume --steps 2")).says("has ended already");
    assert_eq!(["log", "d.jsonl", "m.plan"].map(|name| folder.bytes(name)), before);
    assert_eq!(folder.entries("run"), ["notes.txt", "step-00000002"]);

    folder.ok(&format!("{train} --out run --force --steps 1"));
    assert_eq!(folder.entries("run"), ["notes.txt", "step-00000001"]);
}

#[test]
fn a_run_that_diverges_fails_and_is_not_saved() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 1 --out run");
    folder.refused("train m.plan --data d.jsonl --steps 20 --out run --resume --lr 1e30", "lower --lr");
    assert_eq!(folder.entries("run"), ["step-00000001"]);
}
