//! The columns and metrics of a loss that a spec defines.

use serde_json::{Value, json};

use crate::support::{Folder, QWEN};

/// With `own.sw`, whose loss reads `column` and reports its mean.
fn folder(column: &str) -> Folder {
    let folder = Folder::new();
    let loss = format!(
        "loss scaled() {{
           input {column} = per_token
           metric mean_gain = {column}
           out = -{column} * logprob
         }}
         role actor {{ loss = scaled() }}"
    );
    folder.write("own.sw", format!("{QWEN}{loss}"));
    folder
}

fn record(column: &str) -> Value {
    json!({"input_ids": [1, 2, 3, 4], column: [0.0, 2.0, 7.0]})
}

/// The loss and the metric of one step.
#[track_caller]
fn step(folder: &Folder, data: &str) -> [f64; 2] {
    let trained = folder.ok(&format!("train own.sw --steps 1 --log log --out run --force --data {data}"));
    assert!(!trained.stderr.contains("nothing reads"), "{}", trained.stderr);
    ["loss", "mean_gain"].map(|key| folder.column("log", key)[0])
}

#[test]
fn a_column_is_read_from_any_file_under_any_name() {
    let folder = folder("gain");
    folder.write_lines("a.jsonl", [record("gain")]);
    let [loss, mean] = step(&folder, "a.jsonl");
    assert_eq!(mean, 3.0);

    folder.write("a.csv", "Input_IDs,Gain\n\"[1,2,3,4]\",\"[0,2,7]\"\n");
    assert_eq!(step(&folder, "a.csv"), [loss, mean]);
    for theirs in ["reward", "advantages"] {
        folder.write_lines("b.jsonl", [record(theirs)]);
        assert_eq!(step(&folder, &format!("b.jsonl --columns gain={theirs}")), [loss, mean]);
        let shown = folder.ok(&format!("data own.sw --data b.jsonl --columns gain={theirs}"));
        assert!(shown.stdout.contains("3 trained") && !shown.stderr.contains("nothing reads"));
    }
    let scores =
        folder.ok("score own.sw --random-weights --data b.jsonl --columns gain=advantages").logprobs();
    assert!((loss + (2.0 * scores[0][1] + 7.0 * scores[0][2]) / 3.0).abs() < 1e-4);
}

#[test]
fn a_column_may_have_the_name_of_a_mask_or_a_weight() {
    let steps = ["gain", "action_mask", "sample_weight"].map(|column| {
        let folder = folder(column);
        folder.write_lines("a.jsonl", [record(column)]);
        step(&folder, "a.jsonl")
    });
    assert_eq!(steps, [steps[0]; 3]);
}

#[test]
fn a_misspelt_column_is_refused() {
    let folder = folder("gain");
    folder.write_lines("a.jsonl", [record("gian")]);
    for command in ["data", "train"] {
        let line = format!("{command} own.sw --data a.jsonl");
        folder
            .exits(1, &line)
            .says("a.jsonl:1: the loss needs the column `gain`")
            .says("nothing reads `gian`");
        folder.exits(2, &format!("{line} --columns gaim=gian")).says("the loss reads `gain`");
        folder.exits(2, &format!("{line} --columns gian=gain")).says("write gain=gian");
    }
    folder.write_lines("a.jsonl", [json!({"input_ids": [1, 2], "gain": [1], "gains": [1]})]);
    folder.ok("data own.sw --data a.jsonl").says("nothing reads these keys: `gains`");
    folder.exits(1, "data own.sw --data a.jsonl --columns gain=").says("needs the column `gain`");
}

#[test]
fn a_metric_reaches_evaluation_and_tensorboard() {
    let folder = folder("gain");
    folder.write_lines("a.jsonl", [record("reward")]);
    step(&folder, "a.jsonl --eval-data a.jsonl --columns gain=reward --tensorboard board");
    assert_eq!(folder.column("log", "eval_mean_gain"), [3.0]);
    let events = folder.bytes(&format!("board/{}", folder.entries("board")[0]));
    for tag in ["train/mean_gain", "eval/mean_gain"] {
        // A scalar's tag, and then its second field.
        let scalar = [tag.as_bytes(), &[0x15], &3f32.to_le_bytes()].concat();
        assert!(events.windows(scalar.len()).any(|bytes| bytes == scalar), "{tag}");
    }
}
