//! The specs, plans, checkpoints and GPU profiles of released versions still open, and still mean the same.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_plan::{BODY_VERSION, Opened, Plan};

use crate::support::{Folder, assert_close, lines};

/// Kernels may round differently in another version, or on another CPU.
const TOLERANCE: f64 = 1e-4;
/// Passing over the samples of one large kernel costs about 2%.
const ESTIMATE_TOLERANCE: f64 = 1e-2;

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

/// Writes the plan under an earlier body version, so that its envelope is compiled again.
fn write_outdated(folder: &Folder, name: &str) {
    let bytes = folder.bytes("m.plan");
    match Plan::from_bytes(&bytes).unwrap() {
        Opened::Current(plan) => folder.write(name, plan.to_bytes_as(BODY_VERSION - 1).unwrap()),
        Opened::Outdated { .. } => folder.write(name, bytes),
    }
}

/// A copy of the release's files, with `outdated.plan`.
fn open(release: &Path) -> Folder {
    let folder = Folder::new();
    copy(release, &folder.path("."));
    write_outdated(&folder, "outdated.plan");
    folder.ok("explain outdated.plan").says("older Shardwright");
    folder
}

/// Those that hold this file.
fn releases_with(file: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released")).unwrap();
    entries.map(|entry| entry.unwrap().path()).filter(|path| path.join(file).exists()).collect()
}

fn keys(line: &Value) -> impl Iterator<Item = &str> {
    line.as_object().unwrap().keys().map(String::as_str)
}

fn joined(lines: &[Value], key: &str) -> Vec<f64> {
    lines.iter().flat_map(|line| serde_json::from_value::<Vec<f64>>(line[key].clone()).unwrap()).collect()
}

fn check(release: &Path, plan: &str) {
    println!("{} as {plan}", release.display());
    let folder = open(release);
    let precision = if folder.text("m.sw").contains("precision") { "" } else { "--precision fp32" };
    folder.ok(&format!("compile m.sw {precision} -o compiled.plan"));

    let expected = folder.lines("scores.jsonl");
    folder.ok("export hf run -o hf");
    for weights in ["run", "hf"] {
        let scores = lines(&folder.ok(&format!("score {plan} --data d.jsonl --weights {weights}")).stdout);
        for key in keys(&expected[0]) {
            assert_close(&joined(&scores, key), &joined(&expected, key), TOLERANCE);
        }
    }
    // The later steps depend on the moments, the schedule, the saved rate and the place in the shuffled data.
    folder.ok(&format!("train {plan} --data d.jsonl --out run --resume --steps 5 --log resumed"));
    for key in keys(&folder.lines("train.jsonl")[4]).filter(|key| !key.ends_with("_s")) {
        let (resumed, logged) = (folder.column("resumed", key), folder.column("train.jsonl", key));
        // A metric that is 0 throughout has no relative error.
        if resumed != logged[2..] {
            assert_close(&resumed, &logged[2..], TOLERANCE);
        }
    }
}

#[test]
fn every_release_opens_as_it_is_migrated_and_from_its_spec() {
    let releases = releases_with("run");
    assert!(releases.len() >= 8);
    for release in releases {
        for plan in ["m.plan", "outdated.plan", "compiled.plan"] {
            check(&release, plan);
        }
    }
}

#[test]
fn a_plan_that_no_longer_fits_takes_the_least_savings() {
    let folder = Folder::new();
    folder.write("m.sw", include_str!("../../examples/qwen3-0.6b.sw"));
    folder.ok("compile m.sw --micro-batch 4 --global-batch 16 -o m.plan");
    let Opened::Current(mut plan) = Plan::from_bytes(&folder.bytes("m.plan")).unwrap() else {
        panic!("it is new")
    };
    let mut on_card_of = |gib: u64| {
        let mut card = (*shardwright_planner::gpu::find("h100-80gb").unwrap()).clone();
        card.memory_bytes = gib << 30;
        plan.envelope.layout.gpu_profile = Some(card.text());
        folder.write("old.plan", plan.to_bytes_as(BODY_VERSION - 1).unwrap());
        let opened = shardwright::runtime::Plan::load(folder.path("old.plan")).unwrap();
        let layout = &shardwright_runtime::PlanInternals::envelope(&opened).layout;
        let recomputes = layout.recompute.iter().any(|&own| own != shardwright_plan::Recompute::None);
        (layout.global_batch, recomputes, layout.micro_batch == 4, layout.offload.is_none())
    };
    assert_eq!(on_card_of(40), (16, false, true, true));
    assert_eq!(on_card_of(20), (16, true, true, true));
    assert!(matches!(on_card_of(8), (16, _, _, false)));
}

#[test]
fn a_released_profile_gives_the_same_estimates() {
    let releases = releases_with("gpu.json");
    assert!(!releases.is_empty());
    for release in releases {
        let folder = open(&release);
        let check = |plan: &str, expected: &Value| {
            let ours = folder.ok(&format!("explain {plan} --json")).json();
            let [ours, expected] = [&ours, expected].map(|report| report["step_seconds"].as_f64().unwrap());
            assert_close(&[ours], &[expected], ESTIMATE_TOLERANCE);
        };
        let estimates = folder.lines("estimates.jsonl");
        for estimate in &estimates {
            let precision = estimate["precision"].as_str().unwrap();
            folder.ok(&format!("compile m.sw --gpu gpu.json --precision {precision} -o {precision}.plan"));
            check(&format!("{precision}.plan"), estimate);
        }
        fs::remove_file(folder.path("gpu.json")).unwrap();
        for plan in ["m.plan", "outdated.plan"] {
            check(plan, &estimates[0]);
        }
    }
}
