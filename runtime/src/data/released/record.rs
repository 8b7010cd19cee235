//! A record as version 0.1.0 read it: other keys, and keys set to null, are passed over.

use serde_json::{Map, Value, json};
use shardwright_plan::task::Task;

use crate::Example;
use crate::data::columns::{self, integers};

pub(super) enum Record {
    Text(String),
    Completion {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    Tokens(Example),
    /// The chosen example, then the rejected one.
    Pair([Example; 2]),
}

pub(super) struct Chat {
    /// Each is an object with a string `role`, and at least one after the prompt is the assistant's.
    pub(super) messages: Vec<Value>,
    /// How many of the messages are a prompt, and are not trained whatever their role.
    pub(super) prompt: usize,
    /// What else the template sees: `tools`, and the line's `chat_template_kwargs`.
    pub(super) variables: Map<String, Value>,
}

pub(super) fn is_assistant(message: &Value) -> bool {
    message["role"] == "assistant"
}

impl Record {
    pub(super) fn parse(value: Value, task: &Task) -> Result<Self, String> {
        let Value::Object(mut object) = value else { return Err("each line must be a JSON object".into()) };
        let null = ["text", "messages", "input_ids", "conversations", "prompt", "completion"]
            .into_iter()
            .find(|key| object.get(*key).is_some_and(Value::is_null));
        object.retain(|_, value| !value.is_null());

        if let Some(ids) = object.get("input_ids") {
            return tokens(ids, &object, task).map(Self::Tokens);
        }
        let side = |key| {
            let side = object.get(key)?.as_object()?;
            Some(tokens(side.get("input_ids")?, side, task).map_err(|cause| format!("`{key}`: {cause}")))
        };
        if let (Some(chosen), Some(rejected)) = (side("chosen"), side("rejected")) {
            return Ok(Self::Pair([chosen?, rejected?]));
        }
        if object.contains_key("labels") {
            return Err("`labels` needs `input_ids` beside it".into());
        }
        match (object.shift_remove("text"), object.shift_remove("messages")) {
            (Some(_), Some(_)) => {
                Err("there are both `text` and `messages`; keep the one to train on".into())
            }
            (Some(Value::String(text)), None) => Ok(Self::Text(text)),
            (Some(_), None) => Err("`text` must be a string".into()),
            (None, Some(list)) => chat(messages("messages", list)?, 0, object),
            (None, None) => {
                if let Some(list) = object.shift_remove("conversations") {
                    return share_gpt(list, object);
                }
                if object.contains_key("prompt") && object.contains_key("completion") {
                    return completion(object);
                }
                if let Some(key) = null {
                    return Err(format!(
                        "`{key}` is null or NaN, so the line has no example; remove the line"
                    ));
                }
                let keys: Vec<_> = object.keys().collect();
                Err(format!(
                    "expected `text`, `messages`, `conversations`, `input_ids`, or `prompt` with `completion`, \
                     but the keys are {keys:?}"
                ))
            }
        }
    }
}

fn tokens(ids: &Value, object: &Map<String, Value>, task: &Task) -> Result<Example, String> {
    let mask = object.get("attention_mask").and_then(Value::as_array);
    if mask.is_some_and(|mask| mask.iter().any(|bit| *bit == 0 || *bit == false)) {
        return Err("`attention_mask` marks padding; remove the padding, since examples are packed".into());
    }
    let example = columns::add(Example::new(integers::<u32>("input_ids", ids)?), object, task)?;
    Ok(match object.get("labels") {
        Some(labels) => example.with_labels(integers::<i32>("labels", labels)?),
        None => example,
    })
}

fn completion(mut object: Map<String, Value>) -> Result<Record, String> {
    match ["prompt", "completion"].map(|key| object[key].take()) {
        [Value::String(prompt), Value::String(completion)] => Ok(Record::Completion { prompt, completion }),
        [prompt @ Value::Array(_), completion @ Value::Array(_)] => {
            let (prompt, completion) = (messages("prompt", prompt)?, messages("completion", completion)?);
            if !completion.iter().any(is_assistant) {
                return Err("no message of `completion` has the role `assistant`".into());
            }
            let length = prompt.len();
            chat([prompt, completion].concat(), length, object)
        }
        _ => Err("`prompt` and `completion` must both be strings, or both lists of messages".into()),
    }
}

/// ShareGPT's turns have `from` and `value`, and its system prompt may have a column of its own.
fn share_gpt(mut list: Value, object: Map<String, Value>) -> Result<Record, String> {
    let turns = list.as_array_mut().into_iter().flatten().enumerate();
    for (at, turn) in turns.filter(|(_, turn)| turn["role"].is_null()) {
        let (Some(from), Some(value)) = (turn["from"].as_str(), turn["value"].as_str()) else {
            return Err(format!("`conversations[{at}]` must have a `from` and a `value`, both strings"));
        };
        let role = match from {
            "human" | "user" => "user",
            "gpt" | "chatgpt" | "assistant" | "model" => "assistant",
            "observation" | "tool" => "tool",
            "system" => "system",
            _ => {
                return Err(format!(
                    "`conversations[{at}]` is from {from:?}; use human, gpt, system or tool, or write `messages`"
                ));
            }
        };
        *turn = json!({"role": role, "content": value});
    }
    let mut messages = messages("conversations", list)?;
    if let Some(system) = object.get("system").filter(|system| **system != "") {
        let system =
            json!({"role": "system", "content": system.as_str().ok_or("`system` must be a string")?});
        match messages.first().filter(|first| first["role"] == "system") {
            Some(first) if first["content"] == system["content"] => {}
            Some(_) => return Err("`system` and `conversations[0]` are two system prompts; keep one".into()),
            None => messages.insert(0, system),
        }
    }
    chat(messages, 0, object)
}

fn messages(key: &str, list: Value) -> Result<Vec<Value>, String> {
    let Value::Array(mut messages) = list else { return Err(format!("`{key}` must be a list")) };
    for (at, message) in messages.iter_mut().enumerate() {
        let Some(message) = message.as_object_mut().filter(|m| m.get("role").is_some_and(Value::is_string))
        else {
            return Err(format!("`{key}[{at}]` must be an object with a `role` and a `content`"));
        };
        // Tables saved as JSON give every message every key, and templates test for a key's presence.
        message.retain(|_, value| !value.is_null());
        if !message.contains_key("content") {
            if !message.contains_key("tool_calls") {
                return Err(format!("`{key}[{at}]` has neither `content` nor `tool_calls`"));
            }
            message.insert("content".into(), "".into());
        }
    }
    Ok(messages)
}

fn chat(messages: Vec<Value>, prompt: usize, mut object: Map<String, Value>) -> Result<Record, String> {
    if !messages.iter().any(is_assistant) {
        return Err("no message has the role `assistant`, so there is nothing to train on".into());
    }
    let mut variables = match object.shift_remove("chat_template_kwargs") {
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err("`chat_template_kwargs` must be an object".into()),
        None => Map::new(),
    };
    if let Some(mut tools) = object.shift_remove("tools").filter(|tools| *tools != "") {
        if let Value::String(json) = &tools {
            tools = serde_json::from_str(json).map_err(|error| format!("`tools` is not JSON: {error}"))?;
        }
        if !tools.is_array() {
            return Err("`tools` must be a list of JSON schemas".into());
        }
        variables.insert("tools".into(), tools);
    }
    Ok(Record::Chat(Chat { messages, prompt, variables }))
}
