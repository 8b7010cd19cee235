//! Data files in, examples out, through a tokenizer whose tokens are single characters and a few markers.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::{Example, IGNORE, ModelFolder};

const MARKERS: [&str; 5] = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|call|>"];
const WIDE: Limits = Limits { vocab: 200, seq: 1000, rows: 1 };
const NARROW: Limits = Limits { vocab: 200, seq: 4, rows: 2 };

fn vocabulary() -> Vec<String> {
    (0..128u8).map(char::from).chain(['é']).map(String::from).chain(MARKERS.map(String::from)).collect()
}

fn options(template: Value) -> DataOptions {
    let folder = TempDir::new().unwrap();
    let vocab: serde_json::Map<_, _> = vocabulary().into_iter().zip((0..).map(Value::from)).collect();
    let added = MARKERS.map(|marker| {
        json!({"id": vocab[marker], "content": marker, "special": true, "single_word": false,
               "lstrip": false, "rstrip": false, "normalized": false})
    });
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let tokenizer = json!({
        "added_tokens": added,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [vocab["<s>"]], "tokens": ["<s>"]}},
        },
    });
    let config = json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    DataOptions::new()
        .tokenizer(Tokenizer::load(&ModelFolder::open(folder.path()).unwrap()).unwrap().unwrap())
}

fn open(name: &str, contents: impl AsRef<[u8]>, limits: Limits, options: DataOptions) -> Result<Dataset> {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join(name), contents).unwrap();
    Dataset::with_limits(&[(None, vec![&folder.path().join(name)])], limits, options)
}

/// An example's text; where it has labels, its runs of targets are in guillemets.
fn show(example: &Example) -> String {
    let vocabulary = vocabulary();
    let token = |(at, &id): (usize, &u32)| match example.labels().is_some_and(|labels| labels[at] != IGNORE) {
        true => format!("«{}»", vocabulary[id as usize]),
        false => vocabulary[id as usize].clone(),
    };
    example.tokens().iter().enumerate().map(token).collect::<String>().replace("»«", "")
}

fn shown(data: Result<Dataset>) -> Vec<String> {
    data.unwrap().documents().flat_map(|document| document.unwrap().pieces).map(|e| show(&e)).collect()
}

fn ids(texts: &[&str]) -> String {
    texts.iter().map(|text| format!("{}\n", json!({"input_ids": text.as_bytes()}))).collect()
}

fn steps(batches: impl Iterator<Item = Result<Batch>>) -> Vec<String> {
    batches.map(|batch| batch.unwrap().examples.iter().map(show).collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn text_gets_the_tokenizers_own_start_and_an_end() {
    let lines =
        "\u{feff}{\"text\": \"héllo\", \"messages\": null, \"id\": 1}\r\n\r\n \n{\"text\": \"a</s>\"}";
    for name in ["a.jsonl", "a.txt"] {
        assert_eq!(shown(open(name, lines, WIDE, options(Value::Null))), ["<s>héllo</s>", "<s>a</s>"]);
    }
    assert_eq!(shown(open("a", lines, WIDE, options(Value::Null).append_eos(false)))[0], "<s>héllo");
}

#[test]
fn plain_text_is_one_document_whatever_its_line_breaks() {
    let read = |text: &str| shown(open("a.txt", text, NARROW, options(Value::Null)));
    assert_eq!(read("ab\n\ncdef"), ["<s>ab\n\n", "\ncdef", "f</s>"]);
    let long = "a line\n".repeat(100) + &"wordé ".repeat(300) + "\n" + &"é".repeat(600);
    let pieces = read(&long);
    assert_eq!(pieces, read(&format!("\u{feff}{}", long.replace('\n', "\r\n"))));
    assert!(pieces.iter().filter(|piece| piece.starts_with("<s>")).count() > 10);
    let after_first =
        |p: &String| p.strip_prefix("<s>").map_or_else(|| p.chars().skip(1).collect(), String::from);
    assert_eq!(pieces.iter().map(after_first).collect::<String>(), long + "</s>");
}

#[test]
fn bad_lines_are_refused_on_opening_with_their_place_and_cause() {
    let check = |line: &[u8], expected: &str| {
        let contents = [b"{\"input_ids\": [1, 2]}\n\n", line].concat();
        let error = open("a.jsonl", contents, NARROW, options(Value::Null)).unwrap_err().to_string();
        assert!(error.contains(&format!("a.jsonl:3: {expected}")), "{error}");
    };
    check(br#"{"input_ids": [1, 200]}"#, "token 1 has id 200, but the model's ids are 0 to 199");
    check(br#"{"input_ids": [1, -1]}"#, "`input_ids[1]` is -1");
    check(br#"{"input_ids": [1, 2], "labels": [1, -1]}"#, "label 1 is -1");
    check(br#"{"input_ids": [1, 2], "labels": [2]}"#, "1 labels for 2 tokens");
    check(br#"{"input_ids": [1, 0], "attention_mask": [1, 2]}"#, "`attention_mask` must be one run");
    check(br#"{"text": "a""#, "not valid JSON");
    check(
        br#"{"txt": "a"}"#,
        "expected `text`, `messages`, `conversations`, `input_ids`, `prompt` with `completion`",
    );
    check(br#"[{"text": "a"}]"#, "this starts a JSON array");
    check(b"{\"text\": \"\xe9\"}", "byte 11 is not UTF-8");
    check(br#"{"messages": [{"from": "gpt"}]}"#, "`messages[0]` must be an object with a `role`");
    check(br#"{"messages": [{"role": "user", "content": "a"}]}"#, "no message has the role `assistant`");

    let refusal =
        |name, contents: &[u8], options| open(name, contents, NARROW, options).unwrap_err().to_string();
    assert!(refusal("a.jsonl", b"\n \n", DataOptions::new()).ends_with("holds no examples"));
    assert!(refusal("a.jsonl", b"{\0}\0", DataOptions::new()).contains("unmarked UTF-16"));
    assert!(refusal("a.txt", b"words", DataOptions::new()).contains("text needs a tokenizer"));
    assert!(
        refusal("a.txt", b"words", options(Value::Null).overlong(Overlong::Cut)).contains("only be split")
    );
    let chat = br#"{"messages": [{"role": "assistant", "content": "a"}]}"#;
    assert!(refusal("a", chat, options(Value::Null)).contains("has no chat template"));
    assert!(refusal("a", chat, options("{{ raise_exception('no way') }}".into())).contains("no way"));
}

#[test]
fn over_long_examples_are_split_cut_or_refused_and_counted() {
    let read = |overlong| {
        let data = open(
            "a.jsonl",
            ids(&["abcde", "x", "abcdefghij"]),
            NARROW,
            DataOptions::new().overlong(overlong).epochs(1),
        )?;
        let batches: Vec<_> = data.batches(None)?.collect::<Result<_>>()?;
        let mut counts = DataCounts::default();
        batches.iter().for_each(|batch| counts += batch.counts);
        Ok::<_, Error>((steps(batches.into_iter().map(Ok)).join(" | "), counts))
    };
    let counts =
        |split, cut, cut_tokens| DataCounts { split, cut, cut_tokens, empty: 1, ..DataCounts::default() };
    assert_eq!(read(Overlong::Split).unwrap(), ("abcde abcde | efghi ij".into(), counts(1, 0, 0)));
    assert_eq!(read(Overlong::Cut).unwrap(), ("abcde abcde".into(), counts(0, 1, 5)));
    assert!(read(Overlong::Refuse).unwrap_err().to_string().contains(":3: 10 tokens, but seq = 4 holds 5"));
}

#[test]
fn a_step_fills_its_rows_and_runs_into_the_next_epoch_but_not_twice_over_the_data() {
    let read =
        |texts: &[&str]| open("a", ids(texts), NARROW, DataOptions::new()).unwrap().batches(None).unwrap();
    assert_eq!(
        steps(read(&["aaaa", "bbb", "cc", "ddd", "eee"]).take(3)),
        ["aaaa bbb cc ddd", "eee aaaa bbb cc", "ddd eee aaaa"]
    );
    assert_eq!(steps(read(&["aa", "bb"]).take(2)), ["aa bb", "aa bb"]);
    assert!(read(&["a", ""]).next().unwrap().unwrap_err().to_string().contains("nothing to train on"));
}

#[test]
fn shuffling_is_seeded_and_resumes_from_any_step() {
    let texts = ["aaaaa", "bb", "cdefghijklmnop", "qqq", "r", "ssss", "ttttt", "uu"];
    let read = |texts: &[&str], seed, from: Option<&DataPosition>| {
        open("a", ids(texts), NARROW, DataOptions::new().shuffle(seed).epochs(3))?.batches(from)
    };
    let all = steps(read(&texts, 1, None).unwrap());
    assert_ne!(all, steps(read(&texts, 2, None).unwrap()));
    let examples: Vec<_> = all.iter().flat_map(|step| step.split(' ')).collect();
    let mut epochs: Vec<_> = examples.chunks(10).map(<[_]>::to_vec).collect();
    assert_ne!(epochs[0], epochs[1]);
    epochs.iter_mut().for_each(|epoch| epoch.sort());
    assert_eq!(epochs, [["aaaaa", "bb", "cdefg", "ghijk", "klmno", "op", "qqq", "ssss", "ttttt", "uu"]; 3]);

    for (step, batch) in read(&texts, 1, None).unwrap().enumerate() {
        let saved = serde_json::to_string(&batch.unwrap().position).unwrap();
        let position = serde_json::from_str(&saved).unwrap();
        assert_eq!(steps(read(&texts, 1, Some(&position)).unwrap()), all[step + 1..]);
        assert!(read(&texts, 2, Some(&position)).unwrap_err().to_string().contains("shuffled with seed 1"));
        assert!(read(&["ab"], 1, Some(&position)).unwrap_err().to_string().contains("other contents"));
    }
}

fn check_chat(template: impl Into<Value>, line: &Value, expected: &str) {
    assert_eq!(shown(open("a", line.to_string(), WIDE, options(template.into()))), [expected]);
}

/// Users and the assistant take turns.
fn dialogue(contents: &[&str]) -> Value {
    let turns = ["user", "assistant"].iter().cycle().zip(contents);
    json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content})).collect::<Vec<_>>()})
}

/// Merges tool results into one turn, ends calls with a token of their own, and keeps only the last reasoning.
const AGENT: &str = "\
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if loop.previtem.role != 'tool' %}<|turn|>tool:{% endif %}({{ m.content }})
    {%- if loop.last or loop.nextitem.role != 'tool' %}<|end|> {% endif %}
  {%- elif m.tool_calls %}<|turn|>{{ m.role }}:{{ m.content }}{{ m.tool_calls | map(attribute='function') | list | tojson }}<|call|>{{ ' ' }}
  {%- elif loop.last %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{{ ' ' }}
  {%- else %}<|turn|>{{ m.role }}:{{ m.content.split('[/r]')[-1] | trim }}<|end|>{{ ' ' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:{{ opening }}{% endif %}";

#[test]
fn two_tool_results_in_a_row_then_an_answer() {
    let line = json!({"tools": [{"type": "<é>"}], "messages": [
        {"role": "user", "content": "q", "tool_calls": null},
        {"role": "assistant", "content": null, "tool_calls": [{"name": "f"}, {"name": "g"}]},
        {"role": "tool", "content": "x"},
        {"role": "tool", "content": "y"},
        {"role": "assistant", "content": "done"},
    ]});
    let expected = "[{\"type\": \"<é>\"}]<|turn|>user:q<|end|> <|turn|>assistant:\
                    «[{\"name\": \"f\", \"arguments\": {}}, {\"name\": \"g\", \"arguments\": {}}]<|call|>» \
                    <|turn|>tool:(x)(y)<|end|> <|turn|>assistant:«done<|end|>» ";
    check_chat(AGENT, &line, expected);
}

#[test]
fn dropped_reasoning_does_not_move_the_turns() {
    let mut line = dialogue(&[" é ", "[r]x[/r]é", " user:<|end|> ", "[r]y[/r]b"]);
    let start = "<|turn|>user:é<|end|> <|turn|>assistant:«é<|end|>» <|turn|>user: user:<|end|> <|end|> <|turn|>assistant:";
    check_chat(AGENT, &line, &format!("{start}«[r]y[/r]b<|end|>» "));
    // What the generation prompt supplies is not the model's to predict.
    line["chat_template_kwargs"] = json!({"opening": "[r]"});
    check_chat(AGENT, &line, &format!("{start}[r]«y[/r]b<|end|>» "));
}

#[test]
fn turns_end_with_whatever_closes_them() {
    let line = dialogue(&["q", "a\nb", "r", "", "s"]);
    let each = |body: &str| {
        format!("{{% for m in messages %}}{body}{{% endfor %}}{{{{ 'a: ' if add_generation_prompt }}}}")
    };
    check_chat(each("{{ m.role[0] }}: {{ m.content }}\n"), &line, "u: q\na: «a\nb\n»u: r\na: «\n</s>»");
    check_chat(
        each("{{ m.role[0] }}: {{ m.content }}[x]\n"),
        &line,
        "u: q[x]\na: «a\nb[x]»\nu: r[x]\na: «[x]</s>»",
    );
    check_chat(
        each("{{ m.role[0] }}: {{ m.content + eos_token }}"),
        &line,
        "u: q</s>a: «a\nb</s>»u: r</s>a: «</s>»u: s</s>",
    );
    let twice = each("{{ m.role[0] }}: {{ m.content }}<|end|></s>");
    check_chat(twice, &dialogue(&["q", "a"]), "u: q<|end|></s>a: «a<|end|></s>»");
}

#[test]
fn generation_tags_are_followed_and_take_the_end_of_turn() {
    let template = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}: \
                    {%- generation -%} {{ m.content }}{% endgeneration %}{% endif %}<|end|>{% endfor %}";
    check_chat(template, &dialogue(&["q", "a", "r", "b"]), "<s>q<|end|>:«a<|end|>»r<|end|>:«b<|end|>»");
}

#[test]
fn a_prompt_is_not_trained() {
    let line = json!({"prompt": "é ", "completion": "é"}).to_string();
    assert_eq!(shown(open("a", line, WIDE, options(Value::Null))), ["<s>é «é</s>»"]);

    let turns = dialogue(&["q", "a", "r", "b"]);
    let (prompt, completion) = turns["messages"].as_array().unwrap().split_at(3);
    let line = json!({"prompt": prompt, "completion": completion});
    let template = "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}\
                    {% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|end|>{% endfor %}";
    check_chat(template, &line, "q<|end|>a<|end|>r<|end|>«b<|end|>»");
}

#[test]
fn templates_see_pythons_jinja() {
    let mut line = dialogue(&["q", "a"]);
    line["tools"] = json!([{"b": [1.0, 1e-7, true, null], "a": "é'", "c": {}}]);
    let check = |expression: &str, expected: &str| {
        let template = format!(
            "{{{{ {expression} }}}}{{{{ messages[0].content }}}}{{% for m in messages[1:] %}}{{{{ m.content }}}}</s>{{% endfor %}}"
        );
        let named = json!([{"name": "default", "template": ""}, {"name": "tool_use", "template": template}]);
        check_chat(named, &line, &format!("{expected}q«a</s>»"));
    };
    check("tools[0]", "{'b': [1.0, 1e-07, True, None], 'a': \"é'\", 'c': {}}");
    check("tools[0] | tojson", "{\"b\": [1.0, 1e-07, true, null], \"a\": \"é'\", \"c\": {}}");
    check("[[1], []] | tojson(indent=1)", "[\n [\n  1\n ],\n []\n]");
    check(
        "{'b': 'é', 'a': 1} | tojson(true, separators=(',', ':'), sort_keys=true)",
        "{\"a\":1,\"b\":\"\\u00e9\"}",
    );
    check("strftime_now('%Y') | int > 2020", "True");
}
