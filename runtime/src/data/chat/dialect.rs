//! The spelling of reasoning, calls and results that a template understands, learnt by rendering short chats.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use crate::data::python;
use crate::data::record::{Call, Chat, Message};
use crate::data::template::Template;

pub(super) const OPEN: &str = "<think>";
pub(super) const CLOSE: &str = "</think>";

/// Words that no template has of its own.
pub(super) const WORDS: [&str; 6] = ["zq1zq", "zq2zq", "zq3zq", "zq4zq", "zq5zq", "zq6zq"];
const PROBE_ID: &str = "zq7zq7zq7";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reasoning {
    /// The template knows of none, so tags in an answer are text like any other.
    Unknown,
    /// It reads this key of the message.
    Key(&'static str),
    /// It shows the tags that the content has.
    InContent,
    /// It takes the tags out of the content even in the last turn, as it is written only for prompts.
    Stripped,
}

#[derive(Clone, Copy, Default)]
struct CallSpelling {
    arguments_as_text: bool,
    null_content: bool,
}

#[derive(Default)]
struct Calls {
    spelling: CallSpelling,
    /// What it shows.
    several: bool,
    with_words: bool,
    free_text: bool,
    ids: bool,
    /// It refuses an id that has not nine characters.
    short_ids: bool,
    json_results: bool,
}

pub(super) struct Dialect {
    pub(super) reasoning: Reasoning,
    calls: Option<Calls>,
    shows_tools: bool,
    needs_descriptions: bool,
    shows_names: bool,
    has_developer: bool,
}

pub(super) fn probe(template: &Template, messages: &[Value], prompt: bool) -> Option<String> {
    // A template for tools may fail without any.
    let function =
        json!({"name": "a", "description": "a", "parameters": {"type": "object", "properties": {}}});
    let with_tools = || {
        probe_with(template, messages, prompt, json!({"tools": [{"type": "function", "function": function}]}))
    };
    probe_with(template, messages, prompt, json!({})).or_else(with_tools)
}

fn probe_with(template: &Template, messages: &[Value], prompt: bool, variables: Value) -> Option<String> {
    let messages: Vec<_> = messages.iter().map(minijinja::Value::from_serialize).collect();
    template.text(&messages, &minijinja::Value::from_serialize(variables), prompt, 0).ok()
}

pub(super) fn question() -> Value {
    json!({"role": "user", "content": WORDS[0]})
}

fn call(name: &str, arguments: Value) -> Call {
    Call { id: Some(PROBE_ID.into()), name: name.into(), arguments, rest: Map::new() }
}

fn result(content: Value) -> Value {
    json!({"role": "tool", "tool_call_id": PROBE_ID, "name": WORDS[1], "content": content})
}

impl CallSpelling {
    fn call(self, call: &Call) -> Value {
        let arguments = match &call.arguments {
            arguments @ Value::Object(_) if self.arguments_as_text => python::dumps(arguments).into(),
            arguments => arguments.clone(),
        };
        let mut spelled = Map::from_iter(call.id.iter().map(|id| ("id".into(), id.as_str().into())));
        spelled.insert("type".into(), "function".into());
        let mut function = json!({"name": call.name, "arguments": arguments});
        // Templates read such keys at either level, but some print the whole function.
        spelled.extend(call.rest.clone());
        if let Some(kind) = call.rest.get("content_type") {
            function["content_type"] = kind.clone();
        }
        spelled.insert("function".into(), function);
        spelled.into()
    }

    fn message(self, content: &str, calls: &[Call]) -> Value {
        let content = if content.is_empty() && self.null_content { Value::Null } else { content.into() };
        let calls: Vec<_> = calls.iter().map(|call| self.call(call)).collect();
        json!({"role": "assistant", "content": content, "tool_calls": calls})
    }

    fn probe(self, count: usize) -> Value {
        let calls = [WORDS[1], WORDS[4]].map(|name| call(name, json!({WORDS[2]: WORDS[3]})));
        self.message("", &calls[..count])
    }
}

impl Calls {
    fn of(template: &Template) -> Option<Self> {
        let text = |message: Value| probe(template, &[question(), message], false).unwrap_or_default();
        let shows = |text: &str, words: &[&str]| words.iter().all(|word| text.contains(word));
        // Python's repr of an object has single quotes, and JSON of JSON has escaped ones.
        let is_garbled =
            |text: &str| ["'", "\\\""].iter().any(|quote| text.contains(&[WORDS[2], quote].concat()));
        let spellings = [(false, false), (false, true), (true, false), (true, true)]
            .map(|(arguments_as_text, null_content)| CallSpelling { arguments_as_text, null_content });
        let spelling = spellings.into_iter().find(|spelling| {
            let text = text(spelling.probe(1));
            shows(&text, &WORDS[1..4]) && !is_garbled(&text)
        })?;
        let plain = call(WORDS[1], json!({}));
        let long_id = Call { id: Some(PROBE_ID.repeat(3)), ..plain.clone() };
        let answered = |content| {
            probe(template, &[question(), spelling.probe(1), result(content)], true).unwrap_or_default()
        };
        let free_text = format!("{}\"", WORDS[3]);
        Some(Self {
            spelling,
            several: shows(&text(spelling.probe(2)), &WORDS[1..5]),
            with_words: shows(&text(spelling.message(WORDS[5], &[plain])), &[WORDS[1], WORDS[5]]),
            free_text: text(spelling.message("", &[call(WORDS[1], free_text.as_str().into())]))
                .contains(&free_text),
            ids: answered("".into()).contains(PROBE_ID),
            short_ids: text(spelling.message("", &[long_id])).is_empty(),
            json_results: answered(json!({WORDS[4]: 1})).contains(&format!("\"{}\": 1", WORDS[4])),
        })
    }
}

/// A message as the template is given it.
pub(super) struct Spelled<'a> {
    pub(super) source: &'a Message,
    pub(super) value: Value,
    /// Of the assistant: its reasoning, and its words apart from that.
    pub(super) reasoning: &'a str,
    pub(super) words: &'a str,
}

impl Dialect {
    pub(super) fn of(template: &Template) -> Self {
        let shows = |answer: Value| {
            probe(template, &[question(), answer], false).is_some_and(|text| text.contains(WORDS[1]))
        };
        let answer = |key: &str| json!({"role": "assistant", "content": "a", key: WORDS[1]});
        let key = ["reasoning_content", "thinking", "reasoning"].into_iter().find(|key| shows(answer(key)));
        let reasoning = match key {
            Some(key) => Reasoning::Key(key),
            None if !template.mentions("think>") => Reasoning::Unknown,
            None if shows(json!({"role": "assistant", "content": tagged(WORDS[1], "a")})) => {
                Reasoning::InContent
            }
            None => Reasoning::Stripped,
        };
        let shows_tool = |function: Value| {
            let tools = json!({"tools": [{"type": "function", "function": function}]});
            probe_with(template, &[question()], true, tools).is_some_and(|text| text.contains(WORDS[1]))
        };
        let parameters = json!({"type": "object", "properties": {}});
        let shows_tools = shows_tool(json!({"name": WORDS[1], "description": "a", "parameters": parameters}));
        Self {
            reasoning,
            calls: Calls::of(template),
            shows_tools,
            needs_descriptions: shows_tools && !shows_tool(json!({"name": WORDS[1]})),
            shows_names: shows(answer("name")),
            has_developer: template.mentions("developer"),
        }
    }

    /// A turn with one or two calls, and a result to follow it. `None` if the template shows no calls.
    pub(super) fn probe_calls(&self, count: usize) -> Option<[Value; 2]> {
        Some([self.calls.as_ref()?.spelling.probe(count), result(WORDS[5].into())])
    }

    /// The template's variables. What it cannot read of the chat goes to `unused`.
    pub(super) fn variables(
        &self,
        template: &Template,
        chat: &Chat,
        unused: &mut Vec<String>,
    ) -> Map<String, Value> {
        let mut variables = chat.variables.clone();
        let unread = variables.keys().filter(|key| !template.mentions(key));
        unused.extend(unread.map(|key| format!("chat_template_kwargs.{key}")));
        for message in &chat.messages {
            let list = message.place.split('[').next().unwrap_or_default();
            let is_read = |key: &str| match key {
                "name" | "tool_call_id" if message.role == "tool" => true,
                "name" => self.shows_names,
                _ => template.mentions(key),
            };
            unused
                .extend(message.rest.keys().filter(|key| !is_read(key)).map(|key| format!("{list}[].{key}")));
            let of_calls =
                message.calls.iter().flat_map(|call| call.rest.keys()).filter(|key| !template.mentions(key));
            unused.extend(of_calls.map(|key| format!("{list}[].tool_calls[].{key}")));
        }
        if !chat.tools.is_empty() {
            unused.extend((!self.shows_tools).then(|| "tools".into()));
            let mut tools = chat.tools.clone();
            let functions = tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut());
            for function in functions.filter(|_| self.needs_descriptions) {
                function.entry("description").or_insert("".into());
            }
            variables.insert("tools".into(), tools.into());
        }
        variables
    }

    pub(super) fn spell<'a>(&self, messages: &'a [Message]) -> Result<Vec<Spelled<'a>>, String> {
        let mut ids = Ids::default();
        let spell = |source: &'a Message| {
            self.message(source, &mut ids).map_err(|cause| format!("`{}`: {cause}", source.place))
        };
        messages.iter().map(spell).collect()
    }

    fn message<'a>(&self, source: &'a Message, ids: &mut Ids) -> Result<Spelled<'a>, String> {
        let role = if source.role == "developer" && !self.has_developer { "system" } else { &source.role };
        let mut value = json!({"role": role, "content": source.content});
        let (mut reasoning, mut words) = (source.reasoning.as_str(), source.text());
        if source.is_assistant() {
            let inline = split_tags(words).filter(|_| self.reasoning != Reasoning::Unknown);
            if let Some((thought, answer)) = inline {
                if !reasoning.is_empty() && !thought.trim().is_empty() && thought.trim() != reasoning.trim() {
                    return Err(format!("it has reasoning both in {OPEN} tags and under a key; keep one"));
                }
                (reasoning, words) = (if reasoning.is_empty() { thought } else { reasoning }, answer);
            }
            reasoning = if reasoning.trim().is_empty() { "" } else { reasoning.trim_matches('\n') };
            let content = match self.reasoning {
                Reasoning::Unknown if !reasoning.is_empty() => {
                    return Err(
                        "the chat template has no way to show reasoning; write it into `content`, or leave \
                                it out, as with --columns reasoning_content="
                            .into(),
                    );
                }
                Reasoning::Key(_) => words.into(),
                Reasoning::InContent if !source.reasoning.is_empty() => tagged(reasoning, words),
                Reasoning::Stripped if !source.calls.is_empty() => words.into(),
                _ => source.text().into(),
            };
            value = if source.calls.is_empty() {
                json!({"role": role, "content": content})
            } else {
                self.with_calls(&content, &source.calls, ids)?
            };
            if let (Reasoning::Key(key), false) = (self.reasoning, reasoning.is_empty()) {
                value[key] = reasoning.into();
            }
        }
        source.rest.iter().for_each(|(key, extra)| value[key] = extra.clone());
        if role == "tool" {
            let takes_objects = self.calls.as_ref().is_some_and(|calls| calls.json_results);
            let is_object = source.content.as_object().is_some_and(|object| !object.is_empty());
            if !(source.content.is_string() || takes_objects && is_object) {
                value["content"] = python::dumps(&source.content).into();
            }
            if self.calls.as_ref().is_some_and(|calls| calls.ids) {
                ids.answer(&mut value);
            }
        }
        Ok(Spelled { source, value, reasoning, words })
    }

    fn with_calls(&self, content: &str, calls: &[Call], ids: &mut Ids) -> Result<Value, String> {
        let lacks = |what: &str| {
            format!("the chat template has no way to show {what}; give another with --chat-template")
        };
        let known = self.calls.as_ref().ok_or_else(|| lacks("tool calls"))?;
        let content = if content.trim().is_empty() && !known.with_words { "" } else { content };
        if calls.len() > 1 && !known.several {
            return Err(lacks("several tool calls in one turn"));
        }
        if !content.is_empty() && !known.with_words {
            return Err(lacks("both `content` and tool calls in one turn"));
        }
        if let Some(call) = calls.iter().find(|call| call.arguments.is_string() && !known.free_text) {
            return Err(format!("the arguments of its call of `{}` are not a JSON object", call.name));
        }
        if !known.ids {
            return Ok(known.spelling.message(content, calls));
        }
        ids.open.clear();
        let calls: Vec<_> = calls.iter().map(|call| ids.call(call, known.short_ids)).collect();
        Ok(known.spelling.message(content, &calls))
    }
}

/// Ties results to calls, for a template that prints their ids.
#[derive(Default)]
struct Ids {
    count: usize,
    replaced: HashMap<String, String>,
    /// The id and the name of each call that has no result yet.
    open: VecDeque<(String, String)>,
}

impl Ids {
    fn call(&mut self, call: &Call, short: bool) -> Call {
        self.count += 1;
        let id = call.id.clone().filter(|id| !short || id.chars().count() == PROBE_ID.len());
        let id = id.unwrap_or_else(|| format!("call{:05}", self.count));
        self.replaced.extend(call.id.clone().map(|given| (given, id.clone())));
        self.open.push_back((id.clone(), call.name.clone()));
        Call { id: Some(id), ..call.clone() }
    }

    fn answer(&mut self, result: &mut Value) {
        let at = match result["tool_call_id"].as_str().and_then(|given| self.replaced.get(given)) {
            Some(id) => self.open.iter().position(|(open, _)| open == id),
            None => Some(0),
        };
        if let Some((id, name)) = at.and_then(|at| self.open.remove(at)) {
            result["tool_call_id"] = id.into();
            if result["name"].is_null() {
                result["name"] = name.into();
            }
        }
    }
}

pub(super) fn tagged(reasoning: &str, words: &str) -> String {
    format!("{OPEN}\n{reasoning}\n{CLOSE}\n\n{words}")
}

/// The reasoning and the answer. A model whose prompt opens the tag writes only the closing one, on a line of its own.
fn split_tags(content: &str) -> Option<(&str, &str)> {
    let (before, answer) = content.split_once(CLOSE)?;
    let unopened = || (before.ends_with('\n') && !before.contains(OPEN)).then_some(before);
    Some((before.trim_start().strip_prefix(OPEN).or_else(unopened)?, answer.trim_start_matches('\n')))
}
