//! Muon from the command line. `tests/layouts` holds it against its definition.

use crate::support::{Folder, QWEN, assert_close};

const TRAIN: &str = "train m.sw --data d.jsonl --no-shuffle";

#[test]
fn it_learns_alike_in_every_type() {
    let folder = Folder::new();
    let losses = |flags: &str| {
        folder
            .ok(&format!("{TRAIN} --optimizer muon --steps 30 --log log --force {flags}"))
            .says("optimizer: Muon");
        folder.column("log", "loss")
    };
    let exact = losses("--precision fp32");
    assert!(exact[29] < 0.5 * exact[0], "{exact:?}");
    for flags in
        ["", "--state bf16 --simulate --tp 2 --dp 2 --zero 2", "--precision fp8 --simulate --dp 2 --zero 1"]
    {
        assert_close(&losses(flags), &exact, 0.15);
    }
}

#[test]
fn a_run_keeps_its_optimizer() {
    let folder = Folder::new();
    folder.ok(&format!("{TRAIN} --optimizer muon --steps 4 --log whole"));
    folder.ok(&format!("{TRAIN} --optimizer muon --steps 2 --log log --out run"));
    folder.refused(&format!("{TRAIN} --optimizer adamw --steps 4 --out run --resume"), "this run uses Muon");
    folder.ok(&format!("{TRAIN} --steps 4 --log log --out run --resume"));
    assert_eq!(folder.column("log", "loss"), folder.column("whole", "loss"));

    folder.ok("train run --optimizer adamw --data d.jsonl --steps 1 --out next");
    folder.refused(
        "train run --optimizer muon --data d.jsonl --steps 2 --out next --resume",
        "this run uses AdamW",
    );
}

#[test]
fn it_is_refused_where_it_would_do_nothing() {
    let folder = Folder::new();
    folder.refused("serve m.sw --optimizer muon", "ask for AdamW");
    folder.write("m.sw", QWEN.replace("seq = 16,", "seq = 16, freeze = [layers],"));
    folder.refused("compile m.sw --optimizer muon", "none of them trains");
}
