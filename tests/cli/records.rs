//! Records in, tokens out: each format and each trait of chat templates, with a tokenizer of single characters.

use serde_json::{Value, json};
use shardwright::runtime::{
    DataOptions, Dataset, Document, Example, IGNORE, ModelFolder, Plan, RecordReader, Tokenizer,
    TokenizerChanges,
};

use crate::support::{Folder, GPT2, QWEN, lines};

const MARKERS: [&str; 6] = ["<u>", "<a>", "<t>", "<end>", "<think>", "</think>"];
const PROMPT: &str = "{% if add_generation_prompt %}<a>{% endif %}";
const CALLS: &str =
    "{% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]{% endfor %}";

/// `turn` writes the assistant's message `m`.
fn template(turn: &str, prompt: &str) -> String {
    format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}{{% if m.role == 'assistant' %}}<a>{turn}\
         {{% else %}}{{{{ {{'user': '<u>', 'tool': '<t>'}}[m.role] }}}}{{{{ m.content }}}}{{% endif %}}{{% endfor %}}{prompt}"
    )
}

fn plain() -> String {
    template(&format!("{{{{ m.content }}}}{CALLS}<end>"), PROMPT)
}

struct Model {
    folder: Folder,
    plan: Plan,
    tokenizer: Tokenizer,
    options: DataOptions,
}

impl Model {
    fn new(template: &str) -> Self {
        Self::with(template, "", |_| {})
    }

    /// `role` follows the spec, and `edit` changes `tokenizer.json`.
    fn with(template: &str, role: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let folder = Folder::new();
        folder.write("m.sw", QWEN.replace("130", "150").replace("seq = 16", "seq = 400") + role);
        folder.ok("compile m.sw");
        let mut file = folder.lines("tok/tokenizer.json").remove(0);
        edit(&mut file);
        folder.write_lines("tok/tokenizer.json", [file]);
        let changes = TokenizerChanges::new().chat_template(template).add_tokens(MARKERS);
        let tokenizer = Tokenizer::load_with(&ModelFolder::open(folder.path("tok")).unwrap(), &changes);
        let (tokenizer, plan) = (tokenizer.unwrap().unwrap(), Plan::load(folder.path("m.plan")).unwrap());
        Self { folder, plan, options: DataOptions::new().tokenizer(tokenizer.clone()), tokenizer }
    }

    fn read(&self, record: &Value) -> Result<Document, String> {
        RecordReader::new(&self.plan, self.options.clone()).read(record.clone()).map_err(|e| e.to_string())
    }

    /// Runs of targets are in guillemets.
    fn show(&self, examples: &[Example]) -> String {
        let example = |example: &Example| {
            let token = |(at, &id): (usize, &u32)| {
                let text = self.tokenizer.decode(&[id]).unwrap();
                if example.labels().is_some_and(|labels| labels[at] != IGNORE) {
                    format!("«{text}»")
                } else {
                    text
                }
            };
            example.tokens().iter().enumerate().map(token).collect::<String>().replace("»«", "")
        };
        examples.iter().map(example).collect::<Vec<_>>().join(" | ")
    }

    #[track_caller]
    fn gives(&self, record: Value, expected: &str) -> Document {
        let document = self.read(&record).unwrap();
        assert_eq!(self.show(&document.pieces), expected, "{record}");
        document
    }

    #[track_caller]
    fn refuses(&self, record: Value, cause: &str) {
        let error = self.read(&record).map(|document| self.show(&document.pieces)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }

    fn stops(&self) -> String {
        self.tokenizer.decode(&self.tokenizer.stop_ids()).unwrap()
    }
}

fn said(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

/// The user and the assistant take turns.
fn turns(contents: &[&str]) -> Vec<Value> {
    ["user", "assistant"].iter().cycle().zip(contents).map(|(role, content)| said(role, *content)).collect()
}

fn chat(contents: &[&str]) -> Value {
    json!({ "messages": turns(contents) })
}

fn with(mut record: Value, message: usize, key: &str, value: impl Into<Value>) -> Value {
    record["messages"][message][key] = value.into();
    record
}

/// A question, calls of `f` with each of `arguments`, a result and an answer.
fn calling(arguments: &[Value]) -> Value {
    let calls: Vec<_> =
        arguments.iter().map(|a| json!({"function": {"name": "f", "arguments": a}})).collect();
    let call = json!({"role": "assistant", "tool_calls": calls});
    json!({"messages": [said("user", "q"), call, said("tool", "r"), said("assistant", "b")]})
}

fn first(mut record: Value, count: usize) -> Value {
    record["messages"].as_array_mut().unwrap().truncate(count);
    record
}

#[test]
fn every_format_gives_its_plain_chat() {
    let mut model = Model::new(&plain());
    let (system, [q, a]) = (said("system", "s"), [said("user", "q\n\ni"), said("assistant", "a")]);
    let parts = json!([{"type": "text", "text": "q\n"}, {"type": "input_text", "text": "\ni"}]);
    for record in [
        json!({"messages": [system, q, a]}),
        json!({"messages": [said("developer", "s"), said("human", parts), a]}),
        json!({"messages": json!([q, a]).to_string(), "system": "s", "text": ""}),
        json!({"messages": [system.to_string(), q.to_string(), a.to_string()]}),
        json!({"conversations": [{"from": "human", "value": "q\n\ni"}, {"from": "gpt", "value": "a"}], "system": "s"}),
        json!({"system": "s", "instruction": "q", "input": "i", "output": "a", "text": "all of it"}),
        json!({"prompt": [system, q], "completion": [a]}),
        json!({"prompt": [system, q], "completion": "a"}),
        json!({"prompt": [system, q], "completion": [system, q, a]}),
        json!({"prompt": json!([system, q]).to_string(), "completion": json!([a]).to_string()}),
        json!({"system": "s", "prompt": "q\n\ni", "completion": "a"}),
    ] {
        model.gives(record, "s<u>q\n\ni<a>«a<end>»");
    }
    let history = json!({"instruction": "q", "input": "", "output": 42, "history": [["p", "o"]]});
    model.gives(history, "<u>p<a>«o<end>»<u>q<a>«42<end>»");
    let image = json!([{"type": "text", "text": "q"}, {"type": "image"}]);
    model.refuses(
        with(chat(&["q", "a"]), 0, "content", image),
        "`messages[0]`: `content[1]` is of type `image`",
    );
    model.refuses(json!({"messages": {"0": turns(&["q", "a"])}}), "orient=\"records\"");

    let record = json!({"ask": "q", "reply": "a", "output": "old", "input": "hidden", "id": 7});
    model.refuses(record.clone(), "--columns");
    model.options = model.options.column("instruction", "ask").column("output", "reply").column("input", "");
    assert_eq!(model.gives(record, "<u>q<a>«a<end>»").unused, ["id"]);
}

#[test]
fn pairs_are_read_with_or_without_a_prompt_and_need_no_scores() {
    let model = Model::with(&plain(), "role actor { loss = dpo }", |_| {});
    let [good, bad] = [turns(&["p", "o", "q", "a"]), turns(&["p", "o", "q", "b"])];
    for record in [
        json!({"chosen": good, "rejected": bad}),
        json!({"prompt": "p", "chosen": good, "rejected": bad, "messages": good}),
        json!({"prompt": good[..3], "chosen": good, "rejected": bad}),
        json!({"prompt": good[..3], "chosen": good[3..], "rejected": bad[3..]}),
        json!({"conversations": good[..3], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"}),
        json!({"history": [["p", "o"]], "instruction": "q", "chosen": "a", "rejected": "b"}),
    ] {
        assert!(model.gives(record, "<u>p<a>o<end><u>q<a>«a<end>» | <u>p<a>o<end><u>q<a>«b<end>»").is_pair);
    }
    let expected = "is it« yes</s>» | is it« yet</s>»";
    model.gives(json!({"prompt": "is it", "chosen": " yes", "rejected": " yet"}), expected);
    model.gives(json!({"chosen": "is it yes", "rejected": "is it yet"}), expected);
    model.refuses(json!({"question": "q", "chosen": "a", "rejected": "b"}), "there is no `prompt`");
    let scored = json!({"input_ids": [1, 2], "ref_logprobs": [-1]});
    model.refuses(json!({"chosen": scored, "rejected": {"input_ids": [1, 3]}}), "`rejected`: the loss needs");
    let long = json!({"prompt": "q", "chosen": "a", "rejected": "b".repeat(400)});
    assert_eq!(model.gives(long, "").counts.too_long, 1);
}

#[test]
fn masks_and_weights_are_honoured_or_refused_by_name() {
    let model = Model::new(&plain());
    let two = || chat(&["q", "bad", "r", "a"]);
    for (key, value) in [("weight", json!(0)), ("train", json!(false)), ("masked", json!(true))] {
        model.gives(with(two(), 1, key, value), "<u>q<a>bad<end><u>r<a>«a<end>»");
    }
    model.gives(with(two(), 3, "weight", 0), "<u>q<a>«bad<end>»<u>r<a>a<end>");
    let half = model.gives(with(chat(&["q", "a"]), 1, "weight", 0.5), "<u>q<a>«a<end>»");
    assert_eq!(half.pieces[0].weights().unwrap()[2..], [0.5; 2]);
    model.refuses(with(two(), 0, "weight", 1), "`messages[0]`: `weight` asks to train a message from `user`");

    let labelled = |label: Value| json!({"prompt": "q", "completion": "a", "label": label, "text": "qa"});
    assert_eq!(model.gives(labelled(true.into()), "q«a</s>»").unused, ["text"]);
    assert_eq!(model.gives(labelled(false.into()), "").counts.untrained, 1);
    model.refuses(labelled(0.into()), "`label` is 0");
    model.refuses(json!({"text": "ab", "loss_mask": [0, 1]}), "`loss_mask` needs `input_ids`");

    for key in ["completion_mask", "loss_mask", "assistant_masks", "weights"] {
        model.gives(json!({"input_ids": b"abcd", key: [0, 0, 1, 1]}), "ab«cd»");
        model.gives(json!({"input_ids": b"abcd", key: [false, true, true]}), "ab«cd»");
        model
            .refuses(json!({"input_ids": b"abcd", key: [1]}), &format!("`{key}` has 1 entries for 4 tokens"));
    }
    let padded = |mask: [u8; 5]| json!({"input_ids": b"_abc_", "labels": b"_abc_", "attention_mask": mask});
    model.gives(padded([0, 1, 1, 1, 0]), "«abc»");
    model.refuses(padded([1, 1, 0, 1, 1]), "one run of ones");
    model.refuses(json!({"input_ids": b"abcd", "position_ids": [0, 1, 0, 1]}), "packed into one");
    let named = with(with(two(), 0, "name", "Ann"), 2, "name", "Bo");
    assert_eq!(model.read(&named).unwrap().unused, ["messages[].name"]);
}

#[test]
fn calls_are_spelled_as_the_template_reads_them() {
    let as_text = "{% if m.content is none %}{% for c in m.tool_calls %}[{{ c.function.name + c.function.arguments }}]\
                   {% endfor %}{% else %}{{ m.content }}{% endif %}<end>";
    let expected = "<u>q<a>«[f{\"x\": 1}]<end>»<t>r<a>«b<end>»";
    for model in [Model::new(&plain()), Model::new(&template(as_text, PROMPT))] {
        for arguments in [json!({"x": 1}), json!("{\"x\":1}"), json!({"y": null, "x": 1})] {
            model.gives(calling(&[arguments]), expected);
        }
        let call = "{\"name\": \"f\", \"arguments\": {\"x\": 1}}";
        let turns = [("human", "q"), ("function_call", call), ("observation", "r"), ("gpt", "b")];
        model.gives(
            json!({"conversations": turns.map(|(from, value)| json!({"from": from, "value": value}))}),
            expected,
        );
    }

    let mut record = first(calling(&[json!({"x": null, "y": null})]), 2);
    let tool = json!({"name": "f", "parameters": {"properties": {"x": {"type": "null"}, "y": null}}});
    record["tools"] = json!([tool.to_string()]);
    let tools = r#"[{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "null"}}}}}]"#;
    Model::new(&plain()).gives(record, &format!("{tools}<u>q<a>«[f{{\"x\": null}}]<end>»"));

    let with_ids = plain()
        .replace("[{{ c", "[{{ c.id if c.id | length == 9 else raise_exception('id') }}{{ c")
        .replace("[m.role] }}", "[m.role] }}{{ m.tool_call_id }}");
    Model::new(&with_ids)
        .gives(calling(&[json!({})]), "<u>q<a>«[call00001f{}]<end>»<t>call00001r<a>«b<end>»");
}

#[test]
fn what_a_template_would_drop_is_refused() {
    let (call, words) = (calling(&[json!({})]), "{{ m.content }}<end>");
    Model::new(&template(words, PROMPT))
        .refuses(call.clone(), "`messages[1]`: the chat template has no way to show tool calls");
    let one = CALLS.replace("m.tool_calls", "m.tool_calls[:1]");
    let model = Model::new(&template(
        &format!("{{% if m.tool_calls %}}{one}{{% else %}}{{{{ m.content }}}}{{% endif %}}<end>"),
        PROMPT,
    ));
    model.refuses(calling(&[json!({}), json!({})]), "several tool calls");
    model.refuses(with(call, 1, "content", "well"), "both `content` and tool calls");
    model.refuses(with(chat(&["q", "a"]), 1, "reasoning_content", "r"), "no way to show reasoning");
    let deaf = Model::new(&plain().replace("in messages", "in messages if m.role != 'system'"));
    deaf.refuses(json!({"system": "s", "instruction": "q", "output": "a"}), "drops `system`");
    Model::new(&template("{{ m.content[:6] }}<end>", PROMPT))
        .refuses(chat(&["q", "a long answer"]), "drops some of the text");
}

#[test]
fn the_last_reasoning_is_trained_as_the_model_would_write_it() {
    let spellings = |contents: &[&str]| {
        let last = contents.len() - 1;
        let keyed = |key| with(chat(contents), last, key, "r");
        [
            keyed("reasoning_content"),
            keyed("thinking"),
            with(chat(contents), last, "content", "<think>\nr\n</think>\n\na"),
        ]
    };
    let (strips, opens) =
        ("{{ m.content.split('</think>')[-1] }}<end>", PROMPT.replace("<a>", "<a><think>\n"));
    let switched = "{% if add_generation_prompt %}<a><think>{{ '' if thinking else '</think>' }}{% endif %}";
    let by_key = "<think>{{ m.thinking if loop.last }}</think>{{ m.content }}<end>";
    for (turn, prompt, expected) in [
        (by_key, PROMPT, "«<think>r</think>a<end>»"),
        ("{# <think> #}{{ m.content }}<end>", PROMPT, "«<think>\nr\n</think>\n\na<end>»"),
        (strips, &opens, "<think>\n«r\n</think>\n\na<end>»"),
        (&format!("<think></think>{strips}"), switched, "<think>«r</think>a<end>»"),
    ] {
        let model = Model::new(&template(turn, prompt));
        spellings(&["q", "a"])
            .into_iter()
            .for_each(|record| drop(model.gives(record, &format!("<u>q<a>{expected}"))));
    }
    let model = Model::new(&template(strips, &opens));
    model.gives(chat(&["p", "<b>", "q", "a"]), "<u>p<a>«<b><end>»<u>q<a><think>\n«\n</think>\n\na<end>»");

    // An answer that came with reasoning must not teach the model to skip it.
    let earlier = with(chat(&["p", "o", "q", "a"]), 1, "reasoning", "why");
    let expected = "<u>p<a><think></think>«o<end>»<u>q<a>«<think></think>a<end>»";
    let hides = template(&by_key.replace("loop.last", "loop.last and not add_generation_prompt"), PROMPT);
    assert_eq!(Model::new(&hides).gives(earlier, expected).counts.hidden_reasoning, 1);

    let mut off = spellings(&["q", "a"])[0].clone();
    off["chat_template_kwargs"] = json!({"thinking": false});
    Model::new(&template(strips, switched)).refuses(off, "turns thinking off");
}

#[test]
fn the_last_prompt_is_that_of_inference() {
    let moves_system = "{% for m in messages[1:] %}{% if m.role == 'user' %}<u>{{ messages[0].content if loop.last }}\
                        {{ m.content }}<a>{% else %}{{ m.content }}<end>{% endif %}{% endfor %}";
    let mut record = chat(&["p", "o", "q", "a"]);
    record["system"] = "s:".into();
    Model::new(moves_system).gives(record, "<u>p<a>«o<end>»<u>s:q<a>«a<end>»");

    // The mark that finds a message changes what this template writes.
    let counts = plain().replace("[m.role] }}", "[m.role] }}{{ m.content | length }}");
    Model::new(&counts)
        .gives(chat(&["p", "o", "p", "o", "q", "a"]), "<u>1p<a>«o<end>»<u>1p<a>«o<end>»<u>1q<a>«a<end>»");

    // The two line breaks are one token, but not where the prompt ends between them.
    let merge = |file: &mut Value| {
        (file["model"]["vocab"]["\n\n"], file["model"]["merges"]) = (130.into(), json!([["\n", "\n"]]));
    };
    let model = Model::with(&template("\n{{ m.content }}<end>", &PROMPT.replace("<a>", "<a>\n")), "", merge);
    let document = model.gives(chat(&["q", "\na\n\n"]), "<u>q<a>\n«\na\n\n<end>»");
    assert_eq!(document.pieces[0].tokens()[3..8], [10, 10, 97, 130, 134]);
}

#[test]
fn a_token_that_stops_the_model_is_trained() {
    let open = Model::new(&template(&format!("{{{{ m.content }}}}{CALLS}"), PROMPT));
    open.gives(chat(&["p", "o", "q", "a"]), "<u>p<a>«o<u>»q<a>«a<u>»");
    open.gives(first(calling(&[json!({})]), 2), "<u>q<a>«[f{}]<t>»");
    assert_eq!(open.stops(), "<u><t>");

    let words = Model::new(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
    );
    words.gives(chat(&["p", "o", "q", "a"]), "u:p;a:«o;»u:q;a:«a;</s>»");
    assert_eq!([words.stops(), Model::new(&plain()).stops()], ["</s>", "<end>"]);
}

#[test]
fn turns_are_found_in_any_order_and_number() {
    let model = Model::new(&plain());
    let roles =
        ["assistant", "user", "assistant", "assistant", "user", "user", "assistant", "assistant", "user"];
    let messages: Vec<_> = roles.iter().zip('1'..).map(|(role, n)| said(role, n.to_string())).collect();
    let expected = "<a>«1<end>»<u>2<a>«3<end>»<a>«4<end>»<u>5<u>6<a>«7<end>»<a>«8<end>»<u>9";
    model.gives(json!({ "messages": messages }), expected);
    model.gives(
        chat(&["", "", "<end>", "<u>", " q", "a"]),
        "<u><a>«<end>»<u><end><a>«<u><end>»<u> q<a>«a<end>»",
    );
    // Each turn of so many cannot be found by rendering all those before it.
    let long = model.gives(chat(&["q", "a"].repeat(5000)), &"<u>q<a>«a<end>»".repeat(80));
    assert_eq!((long.length, long.counts.shortened), (25_000, 1));
    assert_eq!(model.gives(chat(&[&"q".repeat(400), "a"]), "").counts.too_long, 1);
}

#[test]
fn a_rendered_chat_gets_one_start_and_one_end() {
    let starts = |file: &mut Value| {
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        file["post_processor"] = json!({
            "type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text], "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [129], "tokens": ["<s>"]}},
        });
    };
    let model = Model::with(&format!("<s>{}", template("{{ m.content }}<end>\n", PROMPT)), "", starts);
    model.gives(json!({"text": "q"}), "<s>q</s>");
    model.gives(json!({"text": "<s><u>q<a>a<end>\n"}), "<s><u>q<a>a<end>\n");
    model.gives(json!({"prompt": "<s><u>q<a>", "completion": "a<end>\n"}), "<s><u>q<a>«a<end>»\n");
}

#[test]
fn a_long_text_has_the_tokens_of_its_parts() {
    let merge = |file: &mut Value| {
        (file["model"]["vocab"]["aa"], file["model"]["merges"]) = (130.into(), json!([["a", "a"]]));
    };
    let model = Model::with(&plain(), "", merge);
    let (part, run) = ("baaa aa<end>c", "a".repeat(70_001));
    let expected = [model.tokenizer.encode(part).unwrap().repeat(6000), vec![130; 35_000], vec![97]].concat();
    assert!(model.tokenizer.encode(&(part.repeat(6000) + &run)).unwrap() == expected);
}

#[test]
fn words_are_tokenized_apart_only_where_no_token_joins_them() {
    for (merges, expected) in [
        (json!([["Ġ", "b"]]), &[97, 131, 131, 130, 97, 131][..]),
        (json!([["Ġ", "b"], ["a", "Ġb"]]), &[132, 131, 130, 132]),
    ] {
        let folder = Folder::new();
        let mut file = folder.lines("tok/tokenizer.json").remove(0);
        for (token, id) in
            ["Ġ", "Ġb", "aĠb"].into_iter().zip(130..).take(merges.as_array().unwrap().len() + 1)
        {
            file["model"]["vocab"][token] = id.into();
        }
        file["model"]["merges"] = merges;
        file["pre_tokenizer"] =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
        folder.write_lines("tok/tokenizer.json", [file]);
        assert_eq!(load(&folder, "tok", &TokenizerChanges::new()).encode("a b b a b").unwrap(), expected);
    }
}

#[test]
fn a_run_of_the_first_release_keeps_its_tokens() {
    let model = Model::new(&plain());
    model.folder.write_lines("c.jsonl", [with(chat(&["q", "bad", "r", "a"]), 1, "weight", 0)]);
    let batch = |options| {
        let data = Dataset::open(model.folder.path("c.jsonl"), &model.plan, options).unwrap();
        data.batches(None).unwrap().next().unwrap().unwrap()
    };
    let mut position = json!(batch(model.options.clone()).position);
    (position["version"], position["overlong"]) = (1.into(), "split".into());
    let resumed = batch(model.options.clone().resume(&serde_json::from_value(position).unwrap()));
    assert_eq!(model.show(&resumed.examples), "<u>q<a>«bad<end>»<u>r<a>«a<end>»");
}

fn load(folder: &Folder, name: &str, changes: &TokenizerChanges) -> Tokenizer {
    Tokenizer::load_with(&ModelFolder::open(folder.path(name)).unwrap(), changes).unwrap().unwrap()
}

#[test]
fn a_base_model_takes_a_template_and_its_tokens() {
    let folder = Folder::new();
    folder.write("tok/config.json", GPT2);
    folder.write("t.jinja", plain());
    folder.write_lines("c.jsonl", [chat(&["q", "a"])]);
    let given =
        folder.ok("data tok --data c.jsonl --chat-template t.jinja --add-tokens <u>,<a>,<end> --json");
    assert_eq!(lines(&given.stdout)[0]["labels"], json!([-100, -100, -100, 97, 132]));

    let changes = TokenizerChanges::new().chat_template(plain()).add_tokens(["<u>", "<a>", "<end>", "</s>"]);
    let tokenizer = load(&folder, "tok", &changes);
    assert_eq!(
        (tokenizer.vocab_needed(), tokenizer.added_ids(), tokenizer.stop_ids()),
        (133, &[130, 131, 132][..], vec![132])
    );
    tokenizer.changed_files().iter().for_each(|(name, bytes)| folder.write(&format!("tuned/{name}"), bytes));
    assert!(load(&folder, "tuned", &changes).added_ids().is_empty());
    assert_eq!(folder.ok("data tok --data c.jsonl --chat-template tuned --json").stdout, given.stdout);

    // No text of the data has one of the tokens that the model lacks.
    folder.write_lines("t.jsonl", [json!({"text": "abc"})]);
    folder.refused(
        "data m.sw --tokenizer tuned --data t.jsonl",
        "has 133 tokens, and the model's vocabulary has 130",
    );
    folder.refused("data tok --data c.jsonl --chat-template m.sw", "holds no chat template");

    folder.write("tok/chat_template.jinja", "{{ raise_exception('for chats without tools') }}");
    folder.write("tok/additional_chat_templates/tool_use.jinja", plain());
    folder.write_lines("c.jsonl", [json!({"messages": turns(&["q", "a"]), "tools": [{"x": 1}]})]);
    assert!(folder.ok("data tok --data c.jsonl --add-tokens <u>,<a>,<end>").stdout.contains("[{\"x\": 1}]"));
}

#[test]
fn llamas_class_puts_no_space_after_a_special_token() {
    let folder = Folder::new();
    let mut file = folder.lines("tok/tokenizer.json").remove(0);
    (file["model"]["vocab"]["▁"], file["normalizer"]) =
        (130.into(), json!({"type": "Prepend", "prepend": "▁"}));
    folder.write_lines("tok/tokenizer.json", [file]);
    for (config, expected) in [
        (json!({}), &[130, 97, 129, 130, 98][..]),
        (json!({"tokenizer_class": "LlamaTokenizerFast", "legacy": true}), &[130, 97, 129, 130, 98]),
        (json!({"tokenizer_class": "LlamaTokenizer"}), &[130, 97, 129, 98]),
    ] {
        folder.write_lines("tok/tokenizer_config.json", [config]);
        assert_eq!(load(&folder, "tok", &TokenizerChanges::new()).encode("a<s>b").unwrap(), expected);
    }
}

#[test]
fn data_shows_what_train_trains() {
    let folder = Folder::with_plan();
    let records =
        [json!({"ask": "hi", "output": "yo", "id": 1}), chat(&[&"q".repeat(20), "a"]), json!({"text": "ab"})];
    folder.write_lines("c.jsonl", records);
    let flags = "m.plan --data c.jsonl --tokenizer tok --columns instruction=ask";
    let shown = folder.ok(&format!("data {flags}"));
    shown.says("data: 2 examples of 13 tokens, 5 of them trained").says("nothing reads these keys: `id`");
    let expected = "── c.jsonl:1: 10 tokens, 3 trained\nu:hi</s>a:«yo</s>»\n\
                    ── c.jsonl:2: left out, since its 27 tokens do not fit a row\n\
                    ── c.jsonl:3: 3 tokens, 2 trained\na«b</s>»\n";
    assert_eq!(shown.stdout, expected);

    folder.write("ids.jsonl", folder.ok(&format!("data {flags} --json")).stdout);
    let losses = [("a", flags), ("b", "m.plan --data ids.jsonl")].map(|(name, flags)| {
        folder.ok(&format!("train {flags} --no-shuffle --steps 1 --log {name}.log --out {name}"));
        folder.column(&format!("{name}.log"), "loss")
    });
    assert_eq!(losses[0], losses[1]);
    folder.exits(2, "data m.plan --data c.jsonl --columns ask=instruction").says("write instruction=ask");
}
