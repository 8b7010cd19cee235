//! `--offload` and `--chunk-tokens`, as a user gives them. The random layouts hold them against one device.

use crate::support::{Folder, assert_close};

const MODEL: &str = "
model m {
  vocab = 320
  hidden = 64
  block b { attention = gqa(heads = 4, kv_heads = 2), mlp = swiglu(128) }
  layers = [b * 4]
  head lm { tied = true }
}
train { seq = 32, global_batch = 4, optimizer = adamw(lr = 1e-2) }
";

fn losses(folder: &Folder, flags: &str) -> Vec<f64> {
    folder.ok(&format!("train m.sw --data d.jsonl --tokenizer tok --log log {flags}"));
    folder.column("log", "loss")
}

#[test]
fn host_memory_changes_no_bit() {
    let folder = Folder::new();
    folder.write("m.sw", MODEL);
    for run in [
        "",
        "--state bf16 --optimizer adamw-8bit",
        "--optimizer muon --simulate --dp 2 --zero 2",
        "--lora 4 --base nf4 --random-weights",
        "--precision fp8 --recompute selective",
    ] {
        let run = format!("{run} --steps 3 --force");
        assert_eq!(losses(&folder, &format!("{run} --offload")), losses(&folder, &run), "{run}");
    }
}

#[test]
fn a_run_keeps_its_flags_and_resumes_without_them() {
    let folder = Folder::new();
    folder.write("m.sw", MODEL);
    let expected = losses(&folder, "--precision fp32 --steps 6");
    losses(
        &folder,
        "--precision fp32 --steps 2 --out run --force --offload=Optimizer,weights --recompute full --chunk-tokens 8",
    );
    let resume = "train m.sw --data d.jsonl --log log --out run --resume";
    folder
        .ok(&format!("{resume} --steps 4"))
        .says("chunks of 8 tokens")
        .says("of host memory for optimizer,weights");
    folder
        .ok(&format!("{resume} --steps 6 --offload=none"))
        .says("offload was optimizer,weights, and is now none");
    assert_close(&folder.column("log", "loss"), &expected, 1e-4);
}

#[test]
fn what_cannot_be_done_is_refused() {
    let folder = Folder::new();
    folder.write("m.sw", MODEL);
    folder.refused("compile m.sw --offload --host-memory 1KiB", "in host memory, of 1");
    folder.refused("compile m.sw --offload --for megatron", "in host memory");
    folder.refused("compile m.sw --precision bf16 --residual fp32 --for megatron", "an FP32 residual stream");
    folder.refused("compile m.sw --chunk-tokens 12", "a multiple of 8");
    folder.refused("compile m.sw --chunk-tokens 8 --precision fp8", "leave out --chunk-tokens");
}
