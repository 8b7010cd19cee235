//! One command for a run's first start and every restart, and what a resumed run keeps.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;
use shardwright::runtime::Checkpoint;

use crate::support::{Folder, QWEN, assert_close};

fn saved(folder: &Folder, run: &str) -> Checkpoint {
    Checkpoint::open(folder.path(run)).unwrap()
}

/// Returns once the run has reported that step and is dead.
fn kill_after(folder: &Folder, command: &str, step: u64) {
    let mut child = folder.command(command).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with(&format!("step {step}/"))), "{command}");
    child.kill().unwrap();
    child.wait().unwrap();
}

/// The step of each `train/loss` in the files that TensorBoard reads.
fn charted(folder: &Folder, events: &str) -> Vec<u64> {
    let mut steps = Vec::new();
    for name in folder.entries(events).iter().filter(|name| name.contains("tfevents")) {
        let bytes = folder.bytes(&format!("{events}/{name}"));
        let mut rest = &bytes[..];
        while let Some(length) = rest.first_chunk().map(|length| u64::from_le_bytes(*length) as usize) {
            let event = &rest[12..][..length];
            let step =
                u64::from(event[10] & 127) + if event[10] > 127 { u64::from(event[11]) << 7 } else { 0 };
            steps.extend(event.windows(10).any(|tag| tag == b"train/loss").then_some(step));
            rest = &rest[length + 16..];
        }
    }
    steps
}

#[test]
fn the_same_command_goes_on_after_each_kill_and_logs_each_step_once() {
    let folder = Folder::with_plan();
    let train = "train m.plan --data d.jsonl --steps 400 --schedule cosine --save-every 150";
    let command = format!("{train} --log log --tensorboard events");
    kill_after(&folder, &command, 2);
    kill_after(&folder, &command, 153);
    let outcome = folder.ok(&command);
    outcome.says("resuming from");
    folder.ok(&format!("{train} --log whole"));
    for key in ["step", "loss", "lr"] {
        assert_eq!(folder.column("log", key), folder.column("whole", key), "{key}");
    }
    assert_eq!(charted(&folder, "events"), (1..=400).collect::<Vec<_>>());
    assert_eq!(folder.entries(outcome.saved_in()), ["step-00000400"]);

    let log = folder.bytes("log");
    assert_eq!(folder.ok(&command).says("has ended already").saved_in(), outcome.saved_in());
    assert_eq!(folder.bytes("log"), log);
    folder.ok("train m.plan --data d.jsonl --steps 2 --tensorboard events --force");
    assert_eq!(charted(&folder, "events"), [1, 2]);
}

#[test]
fn force_is_for_a_jobs_first_start() {
    let folder = Folder::with_plan();
    let command = "train m.plan --data d.jsonl --steps 2 --out run --force";
    folder.ok(command);
    for (variable, count, resumes) in [
        ("SLURM_RESTART_COUNT", "1", true),
        ("TORCHELASTIC_RESTART_COUNT", "2", true),
        ("TORCHELASTIC_RESTART_COUNT", "0", false),
    ] {
        let said = folder.command(command).env(variable, count).output().unwrap().stderr;
        assert_eq!(String::from_utf8(said).unwrap().contains("resuming from"), resumes, "{variable}={count}");
    }
}

#[test]
fn an_edited_spec_or_other_data_is_another_run() {
    let folder = Folder::new();
    let train = "train m.sw --data d.jsonl --steps 1";
    folder.ok(train);
    folder.ok(&format!("{train} --out run"));
    folder.write("m.sw", QWEN.replace("1e-2", "2e-2"));
    folder.ok(train);
    folder.refused(&format!("{train} --out run"), "another command's run");
    folder.write("d.jsonl", folder.text("d.jsonl") + "{\"input_ids\": [1, 2]}\n");
    folder.ok(train);
    assert_eq!(folder.entries("runs").len(), 3);
}

#[test]
fn a_resumed_run_keeps_its_own_settings() {
    let folder = Folder::with_model();
    let first = "train base --data chats.jsonl --eval-data chats.jsonl --eval-every 2 --no-shuffle --lora 2 --precision fp32 \
                 --seq 64 --global-batch 3 --micro-batch 3 --lr 0.01 --schedule linear --decay-steps 6 --clip 0.5";
    folder.ok(&format!("{first} --steps 6 --out whole --log whole.log"));
    folder.ok(&format!("{first} --steps 6 --out parts --log parts.log --save-every 3 --keep 9"));
    let outcome =
        folder.ok("train base --data chats.jsonl --resume-from parts/step-00000003 --log parts.log");
    assert!(!outcome.stderr.contains("note: "), "{}", outcome.stderr);
    outcome.says("step 4/6: eval_loss");
    for key in ["step", "loss", "lr", "tokens"] {
        assert_eq!(folder.column("parts.log", key), folder.column("whole.log", key), "{key}");
    }
    assert_eq!(saved(&folder, "parts").layout(), saved(&folder, "whole").layout());
}

#[test]
fn what_is_given_anew_is_stated() {
    let folder = Folder::new();
    folder.ok("train m.sw --data d.jsonl --steps 2 --global-batch 2 --out run");
    folder.write("m.sw", QWEN.replace("1e-2", "2e-2"));
    let outcome = folder.ok("train m.sw --data d.jsonl --out run --resume --steps 3 --state bf16 --clip 2");
    outcome.says("--steps was 2, and is now 3").says("state was fp32, and is now bf16");
    outcome
        .says("the spec now has `optimizer = adamw(lr = 0.02")
        .says("had clipping at 1, and goes on with clipping at 2");
    assert_eq!(saved(&folder, "run").layout()["global_batch"], 2);
}

#[test]
fn a_longer_run_does_not_go_back_up_its_decay() {
    let folder = Folder::new();
    let train = "train m.sw --data d.jsonl --log log --out run";
    folder.ok(&format!("{train} --steps 4 --schedule cosine"));
    folder.ok(&format!("{train} --steps 6 --resume")).says("the rate stays at 1.00e-3");
    assert_close(&folder.column("log", "lr")[3..], &[1e-3; 3], 1e-9);

    folder.ok(&format!("{train} --steps 4 --schedule linear --floor 0 --force"));
    folder.refused(&format!("{train} --steps 9 --resume"), "--decay-steps 9");
    folder.ok(&format!("{train} --steps 9 --resume --decay-steps 9")).says("at step 4, and goes on with");
    assert_close(&folder.column("log", "lr")[8..], &[1e-3], 1e-9);
}

#[test]
fn another_model_of_the_same_shapes_is_not_resumed() {
    let folder = Folder::with_model();
    folder.ok("train base --data chats.jsonl --steps 1 --lora 2 --out run");
    let resume = "train base --data chats.jsonl --steps 2 --out run --resume";
    folder.refused(&format!("{resume} --lora 2 --lora-alpha 9"), "alpha");
    folder.write("base/config.json", folder.text("base/config.json").replace("1e-6", "1e-3"));
    folder.refused(resume, "eps");
    assert_eq!(folder.entries("run"), ["step-00000001"]);
}

#[test]
fn another_runs_log_is_not_cut() {
    let folder = Folder::with_plan();
    folder.ok("train m.plan --data d.jsonl --steps 5 --seed 1 --log other");
    folder.ok("train m.plan --data d.jsonl --steps 2 --out run");
    folder.refused("train m.plan --data d.jsonl --steps 3 --out run --resume --log other", "another run");
    assert_eq!(folder.lines("other").len(), 5);
}

#[test]
fn an_evaluation_that_fails_costs_no_step() {
    let folder = Folder::with_plan();
    folder.write_lines("e.jsonl", [json!({"input_ids": [4, 5, 6, 7]})]);
    let train =
        "train m.plan --data d.jsonl --steps 1000000 --eval-data e.jsonl --eval-every 50 --out run --log log";
    let mut child = folder.command(train).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("step 1/")));
    folder.write("e.jsonl", "gone\n");
    let said: Vec<_> = lines.collect();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(said.last().unwrap().contains("--eval-data"), "{said:?}");
    assert_eq!(saved(&folder, "run").step(), folder.lines("log").len() as u64);
}

#[test]
fn a_second_run_cannot_enter_the_folder_of_the_first() {
    let folder = Folder::with_plan();
    let train = "train m.plan --data d.jsonl --steps 1000000 --out run";
    let mut child = folder.command(train).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step 1/")));
    let second = folder.command(&format!("{train} --force")).output().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(String::from_utf8(second.stderr).unwrap().contains("another run is saving into this folder"));
}

#[test]
fn a_run_that_blows_up_on_a_save_keeps_its_last_good_checkpoint() {
    let folder = Folder::with_plan();
    let train = "train m.plan --data d.jsonl --out run --save-every 1";
    folder.ok(&format!("{train} --steps 2"));
    folder.exits(1, &format!("{train} --steps 9 --resume --lr 1e30"));
    folder.ok(&format!("{train} --steps 4 --resume-from run/step-00000002"));
    assert_eq!(saved(&folder, "run").step(), 4);
}

#[test]
fn the_residual_stream_follows_the_loss_and_a_run_keeps_its_own() {
    let folder = Folder::new();
    let is_wide = |run: &str| saved(&folder, run).layout()["fp32_residual"] == true;
    folder.ok("train m.sw --data d.jsonl --steps 1 --precision bf16 --out plain");
    folder.ok("train m.sw --data d.jsonl --steps 1 --precision bf16 --residual fp32 --out wide");
    folder.ok("train m.sw --data d.jsonl --steps 2 --out wide --resume");
    assert_eq!([is_wide("plain"), is_wide("wide")], [false, true]);
    folder.ok("train m.sw --data d.jsonl --steps 3 --out wide --resume --precision fp32");

    folder.write("policy.sw", format!("{QWEN}\nrole actor {{ loss = grpo }}"));
    for (flag, expected) in [("", true), ("--residual bf16", false)] {
        folder.ok(&format!("compile policy.sw --precision bf16 -o m.plan --force {flag}"));
        assert_eq!(folder.ok("explain m.plan").stdout.contains("fp32 residual stream"), expected);
    }
    folder.refused(
        "compile m.sw --precision fp32 --residual bf16 -o other.plan",
        "--residual bf16 needs precision = bf16",
    );
}
