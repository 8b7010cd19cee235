//! Input as people save it gives the result of clean files, or a message with the file, the line and the cause.

use serde_json::{Value, json};

use crate::support::{EOS, Folder, GPT2, QWEN};

/// With CRLF and a byte-order mark, as Windows writes it.
fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(order).collect()
}

/// The losses and counts of targets of three shuffled steps.
fn trained(folder: &Folder, name: &str, contents: impl AsRef<[u8]>) -> [Vec<f64>; 2] {
    folder.write(name, contents);
    folder.ok(&format!("train m.plan --data {name} --tokenizer tok --steps 3 --log log --force"));
    ["loss", "targets"].map(|key| folder.column("log", key))
}

#[test]
fn utf16_specs_configs_and_data_are_read() {
    let folder = Folder::with_plan();
    folder.write("model/config.json", GPT2);
    let (spec, text) = (folder.ok("import model").stdout, "one line\nand another\n");
    let files = [("a.jsonl", folder.text("d.jsonl")), ("a.txt", text.into())];
    let clean = files.clone().map(|(name, contents)| trained(&folder, name, contents));
    let settings = folder.text("tok/tokenizer_config.json");
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        folder.write("wide.sw", utf16(QWEN, order));
        folder.ok("compile wide.sw --precision fp32");
        assert!(folder.bytes("wide.plan") == folder.bytes("m.plan"));
        folder.write("model/config.json", utf16(GPT2, order));
        for source in ["model", "model/config.json"] {
            assert_eq!(folder.ok(&format!("import {source}")).stdout, spec);
        }
        folder.write("tok/tokenizer_config.json", utf16(&settings, order));
        assert_eq!(
            files.clone().map(|(name, contents)| trained(&folder, name, utf16(&contents, order))),
            clean
        );
    }
    folder.write("a.jsonl", utf16("{\"input_ids\": [1]}\n{\"input_ids\": [130]}", u16::to_le_bytes));
    folder.refused("train m.plan --data a.jsonl", "a.jsonl:2: token 0 has id 130");
}

#[test]
fn pythons_infinity_and_nan_matter_only_where_they_are_used() {
    let folder = Folder::with_plan();
    let with = |entry: &str| GPT2.replace("\"attn_pdrop\"", &format!("{entry}, \"attn_pdrop\""));
    folder.write("model/config.json", GPT2);
    let clean = folder.ok("import model").stdout;
    folder.write("model/config.json", with(r#""max_length": Infinity, "limits": [NaN, -Infinity]"#));
    assert_eq!(folder.ok("import model").stdout, clean);
    for word in ["NaN", "Infinity"] {
        folder.write("model/config.json", with(&format!("\"layer_norm_epsilon\": {word}")));
        let cause = format!("`layer_norm_epsilon` must be a number, not \"{word}\" (line 3)");
        folder.refused("import model/config.json", &format!("config.json: {cause}"));
    }

    let clean = trained(&folder, "a.jsonl", r#"{"text": "NaN"}"#);
    folder.write("tok/config.json", r#"{"limit": Infinity}"#);
    folder.write("tok/tokenizer_config.json", r#"{"eos_token": "</s>", "model_max_length": Infinity}"#);
    assert_eq!(trained(&folder, "a.jsonl", r#"{"text": "NaN", "score": NaN}"#), clean);
    folder.ok("train m.plan --data a.jsonl --tokenizer tok --out run");
    folder.write("a.jsonl", r#"{"text": NaN}"#);
    folder.refused("train m.plan --data a.jsonl --tokenizer tok", "a.jsonl:1: `text` is null or NaN");
}

#[test]
fn an_array_is_read_as_its_lines_would_be() {
    let folder = Folder::with_plan();
    let mut lines = folder.lines("d.jsonl");
    lines.insert(0, json!({"text": "}], \"{\\", "source": {"tags": ["{"]}}));
    let clean = trained(&folder, "a.jsonl", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    let array = Value::from(lines);
    assert_eq!(trained(&folder, "a.jsonl", array.to_string()), clean);
    assert_eq!(trained(&folder, "a.txt", format!("\u{feff}\n{array:#}\n")), clean);
    assert_eq!(trained(&folder, "a.json", utf16(&format!("{array:#}"), u16::to_le_bytes)), clean);
    assert_eq!(trained(&folder, "a.txt", "[1] prose")[1], [9.0; 3]);

    for (rest, message) in [
        (",\n{\"input_ids\":\n[130]}]", "a.json:3: token 0 has id 130"),
        (
            ",\n{\"input_ids\":\n[1 2]}]",
            "a.json:3: not valid JSON: expected `,` or `]` at line 2 column 4 of the object",
        ),
        (",\n{\"text\": \"a}\n]", "a.json:3: not valid JSON: a string is not closed"),
        (",\n{\"input_ids\":\n[1", "a.json:3: the object that starts here is never closed"),
        (",", "a.json:2: the array is never closed"),
        ("\n{}]", "a.json:3: not valid JSON: expected `,` or `]` after an object"),
        (",\n\"text\"]", "a.json:3: each element of the array must be an object"),
        ("]\n[]", "a.json:3: more follows the end of the array"),
    ] {
        folder.write("a.json", format!("[\n{{\"input_ids\": [1, 2]}}{rest}"));
        folder.refused("train m.plan --data a.json", message);
    }
    folder.write("a.json", "[]");
    folder.refused("train m.plan --data a.json", "holds no examples");
}

#[test]
fn only_a_completion_and_its_end_are_trained() {
    let folder = Folder::with_plan();
    let run = |line: Value| trained(&folder, "a.jsonl", line.to_string());
    let ids = json!({"input_ids": [97, 98, 99, 100, EOS], "labels": [-100, -100, 99, 100, EOS]});
    assert_eq!(run(json!({"prompt": "ab", "completion": "cd"})), run(ids));
    assert_eq!(run(json!({"prompt": "", "completion": "cd"})), run(json!({"text": "cd"})));
    assert_eq!(run(json!({"prompt": "ab", "completion": ""}))[1], [1.0; 3]);

    // The chat is `a:x</s>u:y</s>a:z</s>`, and its first answer is part of the prompt.
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let chat = json!({"prompt": [turn("assistant", "x"), turn("user", "y")], "completion": [turn("assistant", "z")]});
    let ids = [97, 58, 120, EOS, 117, 58, 121, EOS, 97, 58, 122, EOS];
    let labels = [vec![-100; 10], vec![122, EOS as i32]].concat();
    assert_eq!(run(chat), run(json!({"input_ids": ids, "labels": labels})));
}

#[test]
fn sharegpt_is_read_as_messages() {
    let folder = Folder::with_plan();
    let run = |line: Value| trained(&folder, "a.jsonl", line.to_string());
    let messages = [("system", "s"), ("user", "hi"), ("assistant", "yo")];
    let messages = messages.map(|(role, content)| json!({"role": role, "content": content}));
    let turns = [("system", "s"), ("human", "hi"), ("gpt", "yo")];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    let clean = run(json!({ "messages": messages }));
    assert_eq!(run(json!({ "conversations": turns })), clean);
    assert_eq!(run(json!({ "conversations": messages })), clean);
    assert_eq!(run(json!({"conversations": turns[1..], "system": "s", "tools": ""})), clean);
}

#[test]
fn columns_that_cannot_be_read_are_named() {
    let folder = Folder::with_plan();
    for (line, cause) in [
        (json!({"prompt": "a", "completion": null}), "`completion` is null"),
        (
            json!({"prompt": "a", "completion": [1]}),
            "`prompt` and `completion` must both be strings, or both lists",
        ),
        (
            json!({"prompt": [], "completion": [{"role": "user", "content": "a"}]}),
            "no message of `completion` has",
        ),
        (
            json!({"conversations": [{"from": "narrator", "value": "a"}]}),
            "`conversations[0]` is from \"narrator\"",
        ),
        (json!({"conversations": [{"from": "gpt"}]}), "`conversations[0]` must have a `from` and a `value`"),
    ] {
        folder.write_lines("a.jsonl", [json!({"text": "a"}), line]);
        folder.refused("train m.plan --data a.jsonl --tokenizer tok", &format!("a.jsonl:2: {cause}"));
    }
}
