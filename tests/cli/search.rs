//! `search`, profiles by path, `explain`'s files, and the bridge to Megatron-LM.

use std::fs;
use std::process::Command;

use crate::support::{Folder, GPT2, QWEN};

#[test]
fn a_candidates_flags_compile_to_its_figures() {
    let folder = Folder::new();
    let ranking = folder.ok("search m.sw --gpus 4 --global-batch 8 --top 3 --json -o best.plan").json();
    let candidates = ranking["candidates"].as_array().unwrap();
    assert_eq!(candidates.len(), 3);
    for candidate in candidates {
        let report = folder
            .ok(&format!("compile m.sw --force --json {}", candidate["flags"].as_str().unwrap()))
            .json();
        assert_eq!(
            ["peak_bytes", "step_seconds"].map(|key| &report[key]),
            ["peak_bytes", "step_seconds"].map(|key| &candidate[key])
        );
        assert_eq!((&report["layout"]["tp"], &candidate["micro_batch"]), (&candidate["tp"], &2.into()));
    }
    assert_eq!(folder.ok("explain best.plan --json").json()["step_seconds"], candidates[0]["step_seconds"]);
}

#[test]
fn a_model_is_searched_as_its_spec_is() {
    let folder = Folder::new();
    folder.write("gpt2/config.json", GPT2);
    folder.ok("import gpt2 -o gpt2.sw");
    let found = |model| folder.ok(&format!("search {model} --gpus 2 --seq 16 --lora 2 --json")).json();
    assert_eq!(["gpt2/config.json", "gpt2"].map(found), ["gpt2.sw"; 2].map(found));
    folder.exits(1, "search gpt2/config.json --seq 16 -o gpt2/config.json --force");
    assert_eq!(folder.text("gpt2/config.json"), GPT2);
    folder.refused("search nobody/nothing", "nobody/nothing");
}

#[test]
#[cfg(target_os = "linux")]
fn a_refusal_names_the_limit_that_binds() {
    let folder = Folder::new();
    // Its state is 4 GiB.
    folder.write(
        "large.sw",
        "model m { vocab = 131072, hidden = 1024, layers = [b], block b { attention = mha(heads = 8), mlp = swiglu(64) } }",
    );
    for (limit, recompute) in [("-v", ""), ("-v", "--recompute none"), ("-d", "")] {
        let train = format!("train large.sw --data d.jsonl --seq 16 --device cpu {recompute}");
        let line = format!("ulimit {limit} 2000000; exec \"$0\" {train}");
        let mut shell = Command::new("sh");
        shell.args(["-c", &line, env!("CARGO_BIN_EXE_shardwright")]).current_dir(folder.path(""));
        let output = shell.env("RAYON_NUM_THREADS", "2").output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        let named = message.contains(&format!("under `ulimit {limit}`"));
        assert!(output.status.code() == Some(1) && named, "{line}\n{message}");
    }
}

#[test]
#[cfg(unix)]
fn megatrons_script_launches_the_arguments_in_their_environment() {
    use std::os::unix::fs::PermissionsExt;

    let folder = Folder::new();
    folder.ok("compile m.sw --tp 2 --pp 2");
    let arguments = folder.ok("export megatron m.plan");
    arguments.says("after `export CUDA_DEVICE_MAX_CONNECTIONS=1`");
    folder.ok("export megatron m.plan --script -o m.sh");
    folder.write("torchrun", "#!/bin/sh\necho \"$CUDA_DEVICE_MAX_CONNECTIONS $*\"");
    fs::set_permissions(folder.path("torchrun"), fs::Permissions::from_mode(0o755)).unwrap();
    let run = |more: &[&str]| {
        let mut shell = Command::new("/bin/sh");
        shell.arg(folder.path("m.sh")).args(more).env("PATH", folder.path("")).output().unwrap()
    };
    let words = arguments.stdout.trim_end().replace('\'', "");
    assert_eq!(
        String::from_utf8(run(&["--mock-data"]).stdout).unwrap(),
        format!("1 --standalone --nproc-per-node 4 pretrain_gpt.py {words} --mock-data\n")
    );
    assert!(String::from_utf8(run(&[]).stderr).unwrap().contains("--tokenizer-type"));
}

#[test]
fn a_profile_is_found_beside_its_spec_and_the_plan_outlives_it() {
    let folder = Folder::new();
    folder.ok("calibrate --like a100-40gb --copy -o sub/ours.json");
    folder.write("sub/m.sw", format!("{QWEN} cluster {{ gpu = \"ours.json\" }}"));
    folder.ok("compile sub/m.sw -o m.plan --force");
    fs::remove_file(folder.path("sub/ours.json")).unwrap();
    assert_eq!(folder.ok("explain m.plan --json").json()["gpu_memory_bytes"], 39u64 << 30);
    folder.ok("explain m.plan --html m.html --trace m.json --dot m.dot");
    let start = |name: &str| folder.text(name)[..7].to_string();
    assert_eq!(["m.html", "m.json", "m.dot"].map(start), ["<!docty", "{\"trace", "digraph"]);
}

#[test]
fn megatrons_arguments_come_back_as_the_same_plan() {
    let folder = Folder::new();
    let first = folder.ok("compile m.sw --tp 2 --pp 2 --json").json();
    folder.ok("export megatron m.plan -o m.args");
    folder.ok("import m.args -o again.sw");
    let second = folder.ok("compile again.sw --json").json();
    assert_eq!((&first["layout"], &first["peak_bytes"]), (&second["layout"], &second["peak_bytes"]));
}

#[test]
fn attention_is_priced_as_slow_exactly_where_its_kernel_is() {
    let folder = Folder::new();
    for (attention, flags, slow) in [
        ("mla(heads = 4, kv_rank = 64)", "", false),
        ("mha(heads = 2, head_dim = 256)", "", false),
        ("mha(heads = 2)", "--cp 4 --seq 128", false),
        ("mha(heads = 2)", "--gpu a100-80gb", false),
        ("mha(heads = 2)", "--precision fp32", true),
    ] {
        let block = format!("block b {{ attention = {attention}, mlp = swiglu(64) }}");
        folder.write("a.sw", format!("model a {{ vocab = 64, hidden = 128, layers = [b], {block} }}"));
        let report = folder.ok(&format!("compile a.sw --force --json {flags}")).json();
        let says = |key: &str, words| report[key].to_string().contains(words);
        let found = [says("notes", "no tensor cores"), says("routines", "without tensor cores")];
        assert_eq!(found, [slow; 2], "{attention} {flags}");
    }
}
