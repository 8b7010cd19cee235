//! Data files through `score` and `train`: each format, long examples, and bad lines.

use serde_json::json;

use crate::support::{EOS, Folder, assert_close};

#[test]
fn packing_changes_no_score() {
    let folder = Folder::with_plan();
    let packed = folder.ok("score m.plan --data d.jsonl").logprobs();
    assert_eq!(packed.len(), 24);
    for (line, scores) in folder.lines("d.jsonl").into_iter().zip(packed).step_by(5) {
        assert_eq!(scores.len() + 1, line["input_ids"].as_array().unwrap().len());
        folder.write_lines("one.jsonl", [line]);
        assert_close(&scores, &folder.ok("score m.plan --data one.jsonl").logprobs()[0], 1e-6);
    }
}

#[test]
fn text_is_scored_as_it_is_and_trained_with_an_end() {
    let folder = Folder::with_plan();
    let ids = json!({"input_ids": [97, 98, 99]});
    folder.write_lines("t.jsonl", [json!({"text": "abc"}), json!({"text": "a"}), ids]);
    let scores =
        folder.ok("score m.plan --data t.jsonl --tokenizer tok").says("1 example had fewer").logprobs();
    assert_eq!(scores.iter().map(Vec::len).collect::<Vec<_>>(), [2, 0, 2]);
    assert_close(&scores[0], &scores[2], 1e-6);

    folder.write("t.txt", "abc");
    folder.write_lines("t.jsonl", [json!({"text": "abc"})]);
    folder.write_lines("ids.jsonl", [json!({"input_ids": [97, 98, 99, EOS]})]);
    let losses = ["t.txt", "t.jsonl", "ids.jsonl"].map(|data| {
        folder.ok(&format!("train m.plan --data {data} --tokenizer tok --log log --force"));
        folder.column("log", "loss")
    });
    assert!(losses[0] == losses[2] && losses[1] == losses[2], "{losses:?}");
}

#[test]
fn ids_may_be_written_as_whole_floats() {
    let folder = Folder::with_plan();
    let floats = json!({"input_ids": [5.0, 6.0, 7.0], "labels": [-100.0, -100.0, 9.0]});
    folder.write_lines("d.jsonl", [floats, json!({"input_ids": [5, 6, 9]})]);
    let scores = folder.ok("score m.plan --data d.jsonl").logprobs();
    assert_close(&scores[0], &scores[1], 1e-6);
}

#[test]
fn a_chat_trains_on_the_answer_and_its_end() {
    let folder = Folder::with_plan();
    let messages = json!([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]);
    folder.write_lines("c.jsonl", [json!({ "messages": messages })]);
    folder.ok("train m.plan --data c.jsonl --tokenizer tok --log log --out run");
    // The tokenizer travels with the checkpoint. The chat is `u:hi</s>a:yo</s>`.
    folder.ok("train m.plan --data c.jsonl --log log --out run --resume --steps 2");
    assert_eq!([folder.column("log", "tokens"), folder.column("log", "targets")], [[9.0; 2], [3.0; 2]]);
    assert_eq!(folder.ok("score m.plan --data c.jsonl --weights run").logprobs()[0].len(), 9);
}

#[test]
fn a_long_example_is_split_cut_or_refused_and_the_user_is_told() {
    let folder = Folder::with_plan();
    folder.write_lines("long.jsonl", [json!({"input_ids": (0..40).collect::<Vec<_>>()})]);
    for (choice, notice, targets) in [("split", "split 1 example", 39), ("cut", "dropping 23 tokens", 16)] {
        let flags = format!("m.plan --data long.jsonl --overlong {choice}");
        assert_eq!(folder.ok(&format!("score {flags}")).says(notice).logprobs()[0].len(), targets);
        folder.ok(&format!("train {flags} --log log --force")).says(notice);
        assert_eq!(folder.column("log", "targets"), [targets as f64]);
    }
    folder.refused("train m.plan --data long.jsonl --overlong refuse", "long.jsonl:1: 40 tokens");
}

#[test]
fn a_bad_line_is_named_before_any_step() {
    let folder = Folder::with_plan();
    for (line, message) in [
        (r#"{"input_ids": [1, 130]}"#, "bad.jsonl:2: token 1 has id 130"),
        (r#"{"input_ids": [1, 2], "labels": [2]}"#, "bad.jsonl:2: 1 labels for 2 tokens"),
        (r#"{"input_ids": [1, 2"#, "bad.jsonl:2: not valid JSON"),
        (r#"{"prompt": "a"}"#, "bad.jsonl:2: expected `text`"),
        (r#"{"text": "a"}"#, "--tokenizer"),
        (r#"{"text": null}"#, "bad.jsonl:2: `text` is null"),
        (r#"{"input_ids": [1, 2.5]}"#, "bad.jsonl:2: `input_ids[1]` is 2.5"),
        (r#"{"input_ids": [1, 1e30]}"#, "which is not a token id"),
        ("{\"input_ids\": [1]}\r{\"input_ids\": [2]}", "bare carriage return"),
    ] {
        folder.write("bad.jsonl", format!("{{\"input_ids\": [1, 2]}}\n{line}\n"));
        folder.refused("train m.plan --data bad.jsonl --log log", message);
        assert_eq!(folder.exits(1, "score m.plan --data bad.jsonl").says(message).stdout, "");
    }
    folder.write("empty.jsonl", "");
    folder.refused("train m.plan --data empty.jsonl --log log", "empty.jsonl");
    folder.refused("train m.plan --data absent.jsonl --log log", "absent.jsonl");
    folder.write("bare/notes.txt", "");
    folder.refused("train m.plan --data d.jsonl --tokenizer bare --log log", "no tokenizer.json");
    assert!(!folder.path("log").exists());
}

#[test]
fn a_fault_that_only_tokenizing_shows_is_found_before_any_step_or_passed_over() {
    let folder = Folder::with_plan();
    let texts = ["fifteen letters"; 9].into_iter().chain(["far more than seventeen letters"]);
    folder.write_lines("t.jsonl", texts.map(|text| json!({ "text": text })));
    let train =
        "train m.plan --data t.jsonl --tokenizer tok --overlong refuse --no-shuffle --out run --log log";
    folder.exits(1, train).says("t.jsonl:10: ").says("1 of 10 records is bad").says("--skip-bad-records");
    assert!(!folder.path("run").exists() && !folder.path("log").exists());
    folder.ok(&format!("{train} --skip-bad-records --epochs 1")).says("1 bad record");
    assert_eq!(folder.column("log", "targets"), [60.0, 60.0, 15.0]);
}

#[test]
fn a_reader_that_leaves_is_no_error() {
    let folder = Folder::with_plan();
    for line in ["score m.plan --data d.jsonl", "explain m.plan --ops"] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = folder.command(line).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
