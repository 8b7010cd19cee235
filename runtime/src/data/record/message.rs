//! One message of a chat, however the record spells it.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::fields::{Fields, objects, text};
use super::tools::{Call, calls};

const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
/// Each is a factor on the turn's loss.
const FACTORS: [&str; 7] = ["weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable"];
/// Marks on what to train that have no one meaning, or are finer than a turn.
const REFUSED: [&str; 4] = ["mask", "weights", "train_detail", "training_detail"];

/// Whether a message can have a key of this name.
pub(super) fn is_key(name: &str) -> bool {
    [&["role", "content", "tool_calls", "masked"][..], &REASONING, &FACTORS, &REFUSED]
        .concat()
        .contains(&name)
}

#[derive(Clone, Default)]
pub(in crate::data) struct Message {
    /// Where the record has it, such as `messages[2]`.
    pub(in crate::data) place: String,
    pub(in crate::data) role: String,
    /// A string, but for a tool's result, which may be any JSON.
    pub(in crate::data) content: Value,
    /// What the record gives apart from the content.
    pub(in crate::data) reasoning: String,
    pub(in crate::data) calls: Vec<Call>,
    /// The factor on its loss. It is 0 unless the message is the assistant's and is trained.
    pub(in crate::data) weight: f32,
    /// Its other keys, which a template may read.
    pub(in crate::data) rest: Map<String, Value>,
}

impl Message {
    pub(in crate::data) fn new(place: &str, role: &str, content: impl Into<Value>) -> Self {
        let weight = f32::from(role == "assistant");
        Self { place: place.into(), role: role.into(), content: content.into(), weight, ..Self::default() }
    }

    pub(in crate::data) fn is_assistant(&self) -> bool {
        self.role == "assistant"
    }

    pub(in crate::data) fn text(&self) -> &str {
        self.content.as_str().unwrap_or_default()
    }

    pub(super) fn says_the_same(&self, other: &Self) -> bool {
        let same_call = |(a, b): (&Call, &Call)| (&a.name, &a.arguments) == (&b.name, &b.arguments);
        (&self.role, &self.content, &self.reasoning) == (&other.role, &other.content, &other.reasoning)
            && self.calls.len() == other.calls.len()
            && self.calls.iter().zip(&other.calls).all(same_call)
    }
}

/// What messages are read with.
pub(super) struct Context<'a> {
    pub(super) columns: &'a BTreeMap<String, String>,
    pub(super) tools: Vec<Value>,
}

impl Context<'_> {
    pub(super) fn messages(&self, key: &str, list: Value) -> Result<Vec<Message>, String> {
        let message = |(at, object)| self.message(format!("{key}[{at}]"), key, object);
        objects(key, list)?.into_iter().enumerate().map(message).collect()
    }

    fn message(&self, place: String, list: &str, object: Map<String, Value>) -> Result<Message, String> {
        let mut fields = Fields::new(object, self.columns, is_key);
        let (role, content) = match (fields.take("role"), fields.take("from")) {
            (Some(Value::String(role)), _) => (role, fields.take("content")),
            (None, Some(Value::String(from))) if fields.has_text("value") => {
                if !matches!(role_of(&from), "user" | "assistant" | "tool" | "system") {
                    return Err(format!(
                        "`{place}` is from {from:?}; use human, gpt, function_call, observation or system"
                    ));
                }
                (from, fields.take("value"))
            }
            _ if list == "conversations" => {
                return Err(format!("`{place}` must have a `from` and a `value`, both strings"));
            }
            _ => return Err(format!("`{place}` must be an object with a `role` and a `content`")),
        };
        let mut message = Message::new(&place, role_of(&role), "");
        self.fill(&mut message, &role, content, fields).map_err(|cause| format!("`{place}`: {cause}"))?;
        Ok(message)
    }

    fn fill(
        &self,
        message: &mut Message,
        role: &str,
        content: Option<Value>,
        mut fields: Fields,
    ) -> Result<(), String> {
        for key in REASONING {
            let Some(given) = fields.text(key)?.filter(|given| !given.trim().is_empty()) else { continue };
            if !message.reasoning.is_empty() && message.reasoning != given {
                return Err(format!("`{key}` is a second, different reasoning; keep one"));
            }
            message.reasoning = given;
        }
        for key in ["tool_calls", "function_call"] {
            if let Some(list) = fields.json(key)? {
                message.calls.extend(calls(key, list, &self.tools)?);
            }
        }
        match content {
            Some(list) if matches!(role, "function_call" | "tool_call") => {
                let list = after_thoughts(list, message);
                message.calls.extend(calls("value", list, &self.tools)?);
            }
            Some(Value::Array(parts)) if message.role != "tool" || is_parts(&parts) => {
                message.content = joined(parts, &mut message.reasoning)?.into();
            }
            Some(result) if message.role == "tool" => message.content = result,
            Some(content) => message.content = text("content", content)?.into(),
            None if fields.has("refusal") => message.content = fields.text("refusal")?.into(),
            None if message.calls.is_empty() && message.reasoning.is_empty() => {
                return Err("it has neither `content` nor `tool_calls`".into());
            }
            None => {}
        }

        if let Some(key) = REFUSED.into_iter().find(|key| fields.has(key)) {
            return Err(format!("`{key}` cannot be honoured; give the message a `weight` of 0 or 1"));
        }
        for key in FACTORS.into_iter().chain(["masked"]) {
            let Some(given) = fields.factor(key)? else { continue };
            let factor = if key == "masked" { f32::from(given == 0.0) } else { given };
            if factor > 0.0 && !message.is_assistant() {
                return Err(format!(
                    "`{key}` asks to train a message from `{}`, and only the assistant's are trained",
                    message.role
                ));
            }
            message.weight *= factor;
        }
        if !(message.is_assistant() || message.calls.is_empty() && message.reasoning.is_empty()) {
            return Err("only the assistant can have reasoning or tool calls".into());
        }
        if let Some(key) = super::MEDIA.into_iter().find(|key| super::has_items(&fields, key)) {
            return Err(format!("it has `{key}`, and only text can be trained"));
        }
        // Templates test for a key's presence.
        fields.object.retain(|_, value| !value.is_null());
        message.rest = fields.object;
        Ok(())
    }
}

fn role_of(name: &str) -> &str {
    const ROLES: [(&str, &[&str]); 4] = [
        ("user", &["user", "human"]),
        ("assistant", &["assistant", "gpt", "chatgpt", "model", "function_call", "tool_call"]),
        ("tool", &["tool", "observation", "function", "function_response", "tool_response", "ipython"]),
        ("system", &["system"]),
    ];
    let found = ROLES.iter().find(|(_, names)| names.iter().any(|known| known.eq_ignore_ascii_case(name)));
    found.map_or(name, |(role, _)| role)
}

/// ShareGPT writes a call's reasoning in front of its JSON.
fn after_thoughts(value: Value, message: &mut Message) -> Value {
    let split =
        value.as_str().and_then(|text| text.trim_start().strip_prefix("<think>")?.split_once("</think>"));
    let Some((reasoning, json)) = split else { return value };
    message.reasoning += reasoning.trim_matches('\n');
    json.into()
}

/// A tool's result may be a list of its own.
fn is_parts(items: &[Value]) -> bool {
    let is_part = |item: &Value| match item["type"].as_str() {
        Some("text" | "input_text" | "output_text") => item["text"].is_string(),
        Some(kind) => ["image", "image_url", "input_image", "audio", "video"].contains(&kind),
        None => false,
    };
    !items.is_empty() && items.iter().all(is_part)
}

fn joined(parts: Vec<Value>, reasoning: &mut String) -> Result<String, String> {
    let mut content = String::new();
    for (at, part) in parts.iter().enumerate() {
        let first = |keys: &[&str]| keys.iter().find_map(|&key| part[key].as_str()).or(part.as_str());
        let (words, into) = match part["type"].as_str() {
            None | Some("text" | "input_text" | "output_text") => {
                (first(&["text", "content", "value"]), &mut content)
            }
            Some("thinking" | "reasoning") => (first(&["thinking", "reasoning", "text"]), &mut *reasoning),
            Some(kind) => {
                return Err(format!("`content[{at}]` is of type `{kind}`, and only text can be trained"));
            }
        };
        *into +=
            words.ok_or_else(|| format!("`content[{at}]` has no `text`, and only text can be trained"))?;
        let mut marks = FACTORS.iter().chain(&REFUSED).chain(&["masked"]);
        if let Some(key) = marks.find(|key| !part[**key].is_null()) {
            return Err(format!("`content[{at}].{key}` cannot be honoured; a weight is for a whole message"));
        }
    }
    Ok(content)
}
