//! DPO from chosen and rejected text, with reference scores that the run takes itself.

use serde_json::{Value, json};

use crate::support::{Folder, QWEN, assert_close, lines};

const TRAIN: &str = "train dpo.sw --weights base --precision fp32 --lr 1e-3";

fn folder() -> Folder {
    let folder = Folder::with_model();
    folder.write("dpo.sw", format!("{QWEN}role actor {{ heads = [lm], loss = dpo(beta = 0.5) }}"));
    let pair = |n| json!({"prompt": format!("{n}?"), "chosen": format!(" yes {n}"), "rejected": " no"});
    folder.write_lines("pairs.jsonl", (0..60).map(pair));
    folder.write_lines("held-out.jsonl", (60..67).map(pair));
    folder
}

#[test]
fn the_runs_own_reference_scores_are_those_that_score_gives() {
    let folder = folder();
    let side = |n: u32, last: u32| json!({"input_ids": [n, n + 1, n + 2, last], "labels": [-100, -100, n + 2, last]});
    let mut pairs: Vec<_> =
        (0..24).map(|n| json!({"chosen": side(n, 50), "rejected": side(n, 60)})).collect();
    folder.write_lines("bare.jsonl", pairs.clone());
    let scores = folder.ok("score dpo.sw --weights base --precision fp32 --data bare.jsonl");
    for (pair, scores) in pairs.iter_mut().zip(lines(&scores.stdout)) {
        for side in ["chosen", "rejected"] {
            pair[side]["ref_logprobs"] = scores[side]["logprobs"].clone();
        }
    }
    folder.write_lines("scored.jsonl", pairs);
    let [own, given] = ["bare", "scored"].map(|data| {
        folder.ok(&format!("{TRAIN} --data {data}.jsonl --epochs 3 --log {data}.log"));
        folder.column(&format!("{data}.log"), "loss")
    });
    assert_close(&own, &given, 1e-5);
    assert!(own[own.len() - 1] < 0.6, "{own:?}");
}

#[test]
fn held_out_pairs_get_the_loss_and_the_accuracy_of_dpo() {
    let folder = folder();
    folder.ok(&format!("{TRAIN} --data pairs.jsonl --eval-data held-out.jsonl --log log"));
    let log = folder.lines("log");
    let number = |line: &Value, key: &str| line[key].as_f64().unwrap();
    assert_close(&[number(&log[0], "loss"), number(&log[0], "initial_eval_loss")], &[2f64.ln(); 2], 1e-4);
    let last = log.last().unwrap();
    assert!(number(last, "eval_loss") < 0.3 && number(last, "eval_accuracy") == 1.0, "{last}");
}

#[test]
fn a_resumed_run_has_the_same_reference() {
    let folder = folder();
    let train = format!("{TRAIN} --data pairs.jsonl --max-skipped 1");
    folder.ok(&format!("{train} --steps 9 --log whole"));
    folder.ok(&format!("{train} --steps 2 --out run --log parts"));
    folder.ok("train dpo.sw --data pairs.jsonl --steps 2 --out run --resume");
    folder.refused(
        "train dpo.sw --weights run --data pairs.jsonl --steps 9 --out run --resume",
        "not that model's",
    );
    folder.ok(&format!("{train} --steps 9 --out run --log parts --resume")).says("scoring the pairs");
    assert_eq!(folder.column("parts", "loss"), folder.column("whole", "loss"));
}
