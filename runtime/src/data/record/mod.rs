//! Reads one record, in any of its formats, as a text, a prompt and its completion, a chat or token ids. Every text,
//! call, mask and weight is kept or refused by name, and the keys that nothing reads are listed.

mod fields;
mod ids;
mod message;
mod pair;
mod tools;

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use shardwright_plan::task::Task;

use self::fields::{Fields, text, truth};
use self::message::Context;
pub(super) use self::message::Message;
pub(super) use self::pair::SIDES;
pub(super) use self::tools::Call;
use super::DataOptions;
use crate::Example;
use crate::base::example::LIBRARY_COLUMNS;
use crate::base::text::parse_json;

pub(super) const MEDIA: [&str; 6] = ["images", "image", "videos", "video", "audios", "audio"];
/// Each says whether an answer is a good one.
const VERDICTS: [&str; 2] = ["label", "kto_tag"];

pub(super) struct Record {
    /// One, or the chosen and the rejected one.
    pub(super) bodies: Vec<Body>,
    /// A factor on all of its loss.
    pub(super) weight: f32,
    pub(super) unused: Vec<String>,
}

pub(super) enum Body {
    Text(String),
    Completion { prompt: String, completion: String },
    Chat(Chat),
    Tokens(Example),
}

pub(super) struct Chat {
    /// At least one is the assistant's, unless the chat is a prompt.
    pub(super) messages: Vec<Message>,
    pub(super) tools: Vec<Value>,
    /// The record's `chat_template_kwargs`.
    pub(super) variables: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Ids,
    Chat,
    Completion,
    Alpaca,
    Text,
    Pair,
}

/// With the keys that make it. Of a record that has several, the first is read: `text` masks nothing, so it comes late.
const FORMATS: [(Format, &[&str]); 7] = [
    (Format::Ids, &["input_ids"]),
    (Format::Chat, &["messages"]),
    (Format::Chat, &["conversations"]),
    (Format::Completion, &["completion", "prompt"]),
    (Format::Alpaca, &["output", "instruction"]),
    (Format::Text, &["text"]),
    (Format::Pair, &SIDES),
];

pub(super) fn is_key(name: &str) -> bool {
    const OTHERS: [&str; 16] = [
        "input",
        "history",
        "system",
        "tools",
        "functions",
        "chat_template_kwargs",
        "weight",
        "labels",
        "attention_mask",
        "position_ids",
        "seq_lengths",
        "mtp_labels",
        "routing",
        "top_ids",
        "top_logprobs",
        "sample_weight",
    ];
    let lists = [&OTHERS[..], &MEDIA, &VERDICTS, &ids::FACTORS, &LIBRARY_COLUMNS];
    FORMATS.iter().map(|(_, keys)| *keys).chain(lists).any(|keys| keys.contains(&name))
}

/// Whether a record or a message has a use for a column of this name.
pub(super) fn is_column(name: &str) -> bool {
    is_key(name) || message::is_key(name)
}

/// One line of JSON Lines, or one element of an array.
pub(super) fn parse_line(line: &str) -> Result<Value, String> {
    // Files joined by `cat` have a byte-order mark wherever one began.
    let line = line.trim_start_matches('\u{feff}').trim_end();
    if line.trim_start().starts_with('[') {
        return Err(
            "this starts a JSON array; write one object a line, or the whole file as one array".into()
        );
    }
    parse_json(line).map_err(|error| {
        if line.contains('\n') {
            return format!("not valid JSON: {error} of the object that starts here");
        }
        let cause = error.to_string().replace(" at line 1 column", " at column");
        if line.contains("}\r{") {
            return "the lines end in a bare carriage return; convert them to LF or CRLF".into();
        }
        format!("not valid JSON: {cause}; each line must be one whole object")
    })
}

impl Record {
    /// Where the plan trains on pairs, a pair is read before whatever else the record has.
    pub(super) fn read(record: Value, options: &DataOptions) -> Result<Self, String> {
        let DataOptions { columns, task, wants_pairs, .. } = options;
        let Value::Object(object) = record else { return Err("each record must be a JSON object".into()) };
        let is_by_row = |column: &Value| column.as_object().is_some_and(|rows| rows.contains_key("0"));
        if !object.is_empty() && object.values().all(is_by_row) {
            return Err("this is a whole table by columns, as pandas writes it by default; \
                        save it with to_json(orient=\"records\", lines=True)"
                .into());
        }
        let mut fields = Fields::new(object, columns, |name| is_key(name) || options.is_loss_column(name));
        for (prompt, answer) in [("prompt", "completion"), ("instruction", "output")] {
            if options.prompts && fields.has(prompt) && !fields.has_text(answer) {
                fields.object.insert(answer.into(), "".into());
            }
        }
        let mut reader = Reader { fields, columns, task, needs_answer: !options.prompts, unused: Vec::new() };
        let (format, key) = reader.format(*wants_pairs)?;
        // A loss may call a column `action_mask` or `sample_weight`, which then means nothing else.
        let mut of_loss =
            reader.fields.split_off(if format == Format::Ids { &options.loss_columns } else { &[] });
        let weight = reader.weight(format)?;
        if !matches!(format, Format::Ids | Format::Pair) {
            reader.refuse_token_keys()?;
        }
        let bodies = match format {
            Format::Ids => vec![Body::Tokens(ids::example(&mut reader.fields, &mut of_loss, task)?)],
            Format::Text => vec![Body::Text(reader.fields.text(key)?.unwrap_or_default())],
            Format::Completion => vec![reader.completion()?],
            Format::Alpaca => vec![reader.alpaca()?],
            Format::Pair => reader.pair()?,
            Format::Chat => {
                let (setting, list) = (reader.setting()?, reader.fields.take(key).unwrap_or_default());
                vec![setting.chat(setting.context.messages(key, list)?)?]
            }
        };
        reader.unused.extend(reader.fields.unused().into_iter().chain(of_loss.unused()));
        Ok(Self { bodies, weight, unused: reader.unused })
    }
}

struct Reader<'a> {
    fields: Fields,
    columns: &'a BTreeMap<String, String>,
    task: &'a Task,
    needs_answer: bool,
    unused: Vec<String>,
}

/// What a record gives its chat besides the messages.
struct Setting<'a> {
    context: Context<'a>,
    system: Option<String>,
    variables: Map<String, Value>,
    needs_answer: bool,
}

impl<'a> Reader<'a> {
    /// With the first of its keys.
    fn format(&self, wants_pairs: bool) -> Result<(Format, &'static str), String> {
        let fields = &self.fields;
        let is_named = |keys: &[&str]| keys.iter().any(|&key| self.columns.contains_key(key));
        // Beside answers of its own, a list of messages is their prompt.
        let ends_in_answer = |key: &str| match fields.object.get(key).and_then(|list| list.as_array()?.last())
        {
            Some(last) => last["role"] != "user" && last["from"] != "human",
            None => true,
        };
        let is_pair_first = wants_pairs || !(ends_in_answer("messages") && ends_in_answer("conversations"));
        let present = FORMATS.into_iter().filter(|(_, keys)| keys.iter().all(|key| fields.has_text(key)));
        let best = present.min_by_key(|&(format, keys)| {
            (
                !keys.iter().any(|key| fields.has(key)),
                !(is_pair_first && format == Format::Pair),
                !is_named(keys),
            )
        });
        match best {
            Some((_, ["messages"])) if fields.has("text") && !is_named(&["messages"]) => {
                Err("there are both `text` and `messages`; hide one, as with --columns text=".into())
            }
            Some((format, keys)) => Ok((format, keys[0])),
            None => Err(self.no_format()),
        }
    }

    fn no_format(&self) -> String {
        let object = &self.fields.object;
        let mut keys = FORMATS.iter().flat_map(|(_, keys)| *keys);
        if let Some(key) = keys.find(|key| object.get(**key).is_some_and(Value::is_null)) {
            return format!("`{key}` is null or NaN, so the line has no example; remove the line");
        }
        let is_absent =
            |(ours, theirs): &(&String, &String)| !theirs.is_empty() && !object.contains_key(*ours);
        let advice = match self.columns.iter().filter(|(ours, _)| is_key(ours)).find(is_absent) {
            Some((ours, theirs)) => format!("there is no column `{theirs}` to read as `{ours}`"),
            None => "say which is which, as in --columns instruction=question,output=answer".into(),
        };
        format!(
            "expected `text`, `messages`, `conversations`, `input_ids`, `prompt` with `completion`, `instruction` with \
             `output`, or `chosen` with `rejected`, but the keys are {:?}; {advice}",
            object.keys().collect::<Vec<_>>()
        )
    }

    fn weight(&mut self, format: Format) -> Result<f32, String> {
        let mut weight = 1.0;
        for key in ["weight", "sample_weight"] {
            weight *= self.fields.factor(key)?.unwrap_or(1.0);
        }
        // Beside a text, a label is its class.
        for key in VERDICTS.into_iter().filter(|_| !matches!(format, Format::Text | Format::Pair)) {
            let Some(label) = self.fields.object.get(key) else { continue };
            if let Some(is_good) = truth(label) {
                self.fields.take(key);
                weight *= f32::from(is_good);
            } else if format != Format::Ids && (label.as_f64() == Some(0.0) || *label == "0") {
                return Err(format!(
                    "`{key}` is 0, which may mark a bad answer or a class; write false to leave the record out, \
                     or hide the column with --columns {key}="
                ));
            }
        }
        Ok(weight)
    }

    /// Masks count tokens, so they mean nothing beside text.
    fn refuse_token_keys(&self) -> Result<(), String> {
        if let Some(key) = ids::FACTORS.into_iter().chain(["labels"]).find(|key| self.fields.has(key)) {
            return Err(format!(
                "`{key}` needs `input_ids` beside it; to pass over it, give --columns {key}="
            ));
        }
        Ok(())
    }

    fn setting(&mut self) -> Result<Setting<'a>, String> {
        if let Some(key) = MEDIA.into_iter().find(|key| has_items(&self.fields, key)) {
            return Err(format!(
                "the record has `{key}`, and only text can be trained; to train without it, give --columns {key}="
            ));
        }
        let mut variables = match self.fields.json("chat_template_kwargs")? {
            Some(Value::Object(variables)) => variables,
            Some(_) => return Err("`chat_template_kwargs` must be an object".into()),
            None => Map::new(),
        };
        variables.retain(|_, value| !value.is_null());
        let mut tools = Vec::new();
        for key in ["tools", "functions"] {
            if let Some(list) = self.fields.json(key)?.or_else(|| variables.shift_remove(key)) {
                tools.extend(tools::tools(key, list)?);
            }
        }
        let system = self.fields.text("system")?.filter(|system| !system.is_empty());
        Ok(Setting {
            context: Context { columns: self.columns, tools },
            system,
            variables,
            needs_answer: self.needs_answer,
        })
    }

    fn completion(&mut self) -> Result<Body, String> {
        const KEYS: [&str; 2] = ["prompt", "completion"];
        let [prompt, completion] = as_messages(KEYS.map(|key| self.fields.take(key).unwrap_or_default()));
        let is_list = |value: &Value| value.as_array().is_some_and(|list| !list.iter().any(Value::is_number));
        if ![&prompt, &completion]
            .iter()
            .all(|value| is_list(value) || value.is_string() || value.is_number())
        {
            return Err("`prompt` and `completion` must both be strings, or both lists of messages".into());
        }
        if !(is_list(&prompt)
            || is_list(&completion)
            || self.fields.has("system")
            || self.fields.has("tools"))
        {
            return Ok(Body::Completion {
                prompt: text(KEYS[0], prompt)?,
                completion: text(KEYS[1], completion)?,
            });
        }
        let setting = self.setting()?;
        let read = |key, role, value: Value| match value {
            Value::Array(_) => setting.context.messages(key, value),
            _ => Ok(vec![Message::new(key, role, text(key, value)?)]),
        };
        let (mut messages, answers) =
            (read(KEYS[0], "user", prompt)?, read(KEYS[1], "assistant", completion)?);
        if !answers.iter().any(Message::is_assistant) {
            return Err("no message of `completion` has the role `assistant`".into());
        }
        let prompt = messages.len();
        // A completion may be the whole chat.
        if answers.len() > prompt && messages.iter().zip(&answers).all(|(a, b)| a.says_the_same(b)) {
            messages.clear();
        }
        messages.extend(answers);
        messages[..prompt].iter_mut().for_each(|message| message.weight = 0.0);
        setting.chat(messages)
    }

    fn alpaca(&mut self) -> Result<Body, String> {
        let (setting, mut messages) = (self.setting()?, self.instruction()?);
        messages.push(Message::new("output", "assistant", self.fields.text("output")?));
        setting.chat(messages)
    }

    /// Alpaca's earlier exchanges, and its question.
    fn instruction(&mut self) -> Result<Vec<Message>, String> {
        let history: Vec<[String; 2]> = match self.fields.json("history")? {
            Some(history) => serde_json::from_value(history)
                .map_err(|_| "`history` must be a list of [question, answer] pairs")?,
            None => Vec::new(),
        };
        let mut messages = Vec::new();
        for (at, [question, answer]) in history.into_iter().enumerate() {
            let place = format!("history[{at}]");
            messages
                .extend([Message::new(&place, "user", question), Message::new(&place, "assistant", answer)]);
        }
        let parts = [self.fields.text("instruction")?, self.fields.text("input")?];
        let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.trim().is_empty()).collect();
        messages.push(Message::new("instruction", "user", parts.join("\n\n")));
        Ok(messages)
    }
}

impl Setting<'_> {
    fn chat(&self, mut messages: Vec<Message>) -> Result<Body, String> {
        if self.needs_answer && !messages.iter().any(Message::is_assistant) {
            return Err("no message has the role `assistant`, so there is nothing to train on".into());
        } else if messages.is_empty() {
            return Err("the chat has no message".into());
        }
        match (&self.system, &messages[0]) {
            (Some(system), first) if first.role != "system" => {
                messages.insert(0, Message::new("system", "system", system.as_str()));
            }
            (Some(system), first) if first.content != *system => {
                return Err(format!("`system` and `{}` are two system prompts; keep one", first.place));
            }
            _ => {}
        }
        Ok(Body::Chat(Chat {
            messages,
            tools: self.context.tools.clone(),
            variables: self.variables.clone(),
        }))
    }
}

fn has_items(fields: &Fields, key: &str) -> bool {
    fields.has(key) && fields.object[key].as_array().is_none_or(|items| !items.is_empty())
}

/// Two texts are lists of messages in JSON, as a CSV holds them, only if both are.
fn as_messages(values: [Value; 2]) -> [Value; 2] {
    let parsed = |value: &Value| {
        let list: Vec<Value> = parse_json(value.as_str().filter(|text| text.starts_with('['))?).ok()?;
        let is_message = |item: &Value| item["role"].is_string() || item["from"].is_string();
        (!list.is_empty() && list.iter().all(is_message)).then_some(list)
    };
    match values.each_ref().map(parsed) {
        [Some(first), Some(second)] => [first.into(), second.into()],
        _ => values,
    }
}
