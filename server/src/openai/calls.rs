//! Finds the calls of tools in what a model wrote. How it spells one is learned from its own chat template, which is given a
//! few calls to write, so no model needs code here.

use serde_json::{Map, Value, json};
use shardwright_runtime::{DataOptions, IGNORE, Overlong, Plan, RecordReader, Tokenizer};

use crate::base::refusal::{Answer, Refusal};

const NAME: &str = "Qnamez";
const PAIRS: [(&str, &str); 2] = [("Qak", "Qav"), ("Qbk", "Qbv")];

/// The text around a call's parts.
#[derive(Debug)]
struct Spelling {
    before_name: String,
    before_arguments: String,
    /// None where the arguments are a JSON object.
    pairs: Option<Pairs>,
    end: String,
}

#[derive(Debug)]
struct Pairs {
    before_value: String,
    between: String,
    /// After the name of a call that has no arguments.
    empty: String,
}

pub struct Calls {
    spelling: Spelling,
    /// Each one's `function`.
    tools: Vec<Value>,
    is_single: bool,
}

/// What follows `literal` at the start of `text`. Only white space may differ.
fn after<'a>(text: &'a str, literal: &str) -> Option<&'a str> {
    literal
        .chars()
        .filter(|own| !own.is_whitespace())
        .try_fold(text, |rest, own| rest.trim_start().strip_prefix(own))
}

/// The text before the first of the `literals`, and from there on.
fn until<'a>(text: &'a str, literals: &[&str]) -> Option<(&'a str, &'a str)> {
    let starts =
        text.char_indices().filter(|(_, own)| !own.is_whitespace()).map(|(at, _)| at).chain([text.len()]);
    let is_there = |rest: &str, literal: &str| {
        if literal.trim().is_empty() { rest.is_empty() } else { after(rest, literal).is_some() }
    };
    starts
        .map(|at| text.split_at(at))
        .find(|(_, rest)| literals.iter().any(|literal| is_there(rest, literal)))
}

fn object(text: &str) -> Option<(Map<String, Value>, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

impl Spelling {
    /// `write` gives the text of a turn that calls `NAME` with these arguments.
    fn learn(write: impl Fn(Value) -> Option<String>) -> Option<Self> {
        let arguments = Value::from_iter(PAIRS);
        let text = write(arguments.clone())?;
        let (before_name, rest) = text.split_once(NAME)?;
        let (opening, of_first) = rest.split_once(PAIRS[0].0)?;
        let json = opening.rfind('{').and_then(|at| Some((at, object(&rest[at..])?)));
        let (before_arguments, pairs, end) = match json {
            Some((at, (_, end))) => (&rest[..at], None, end),
            None => {
                let (before_value, rest) = of_first.split_once(PAIRS[0].1)?;
                let ((between, _), (_, end)) = (rest.split_once(PAIRS[1].0)?, rest.split_once(PAIRS[1].1)?);
                let empty = write(json!({}))?.split_once(NAME)?.1.into();
                (
                    opening,
                    Some(Pairs { before_value: before_value.into(), between: between.into(), empty }),
                    end,
                )
            }
        };
        let (before_name, before_arguments) = (before_name.into(), before_arguments.into());
        let spelling = Spelling { before_name, before_arguments, pairs, end: end.into() };
        // It must also read a call that it did not learn from.
        let harder = json!({ "Qak": " 1\n2", "Qn": 3, "Ql": [true, { "a": "b" }] });
        let read =
            spelling.call(&write(harder.clone())?, &[probe_tool()["function"].clone()]).map(|(call, _)| call);
        (read == Some((NAME.into(), harder))).then_some(spelling)
    }

    /// The call at the start of `text`, and what follows it.
    fn call<'a>(&self, text: &'a str, tools: &[Value]) -> Option<((String, Value), &'a str)> {
        let named = after(text, &self.before_name)?.trim_start();
        tools.iter().find_map(|tool| {
            let name = tool["name"].as_str()?;
            let (arguments, rest) =
                self.arguments(named.strip_prefix(name)?, &tool["parameters"]["properties"])?;
            Some(((name.into(), arguments.into()), rest))
        })
    }

    fn arguments<'a>(&self, text: &'a str, schemas: &Value) -> Option<(Map<String, Value>, &'a str)> {
        let Some(Pairs { before_value, between, empty }) = &self.pairs else {
            let (arguments, rest) = object(after(text, &self.before_arguments)?)?;
            return Some((arguments, after(rest, &self.end)?));
        };
        let (mut arguments, mut next) = (Map::new(), after(text, &self.before_arguments));
        while let Some(text) = next {
            let (key, rest) = until(text, &[before_value])?;
            let (value, rest) = until(after(rest, before_value)?, &[between, &self.end])?;
            // Of the white space around a value, only the template's own goes.
            let value = value.strip_prefix(&before_value[before_value.trim_end().len()..]).unwrap_or(value);
            let value =
                value.strip_suffix(&between[..between.len() - between.trim_start().len()]).unwrap_or(value);
            let kind = &schemas[key.trim()]["type"];
            let is_text =
                kind == "string" || kind.as_array().is_some_and(|kinds| kinds.contains(&"string".into()));
            let parsed = serde_json::from_str(value).ok().filter(|_| !is_text);
            arguments.insert(key.trim().into(), parsed.unwrap_or(value.into()));
            next = after(rest, between);
            if next.is_none() {
                return Some((arguments, after(rest, &self.end)?));
            }
        }
        Some((arguments, after(text, empty)?))
    }
}

fn probe_tool() -> Value {
    let kinds = [("Qak", "string"), ("Qbk", "string"), ("Qn", "integer"), ("Ql", "array")];
    let properties =
        Value::from_iter(kinds.map(|(key, kind)| (key, json!({ "type": kind, "description": "" }))));
    let parameters = json!({ "type": "object", "properties": properties });
    json!({ "type": "function", "function": { "name": NAME, "description": "", "parameters": parameters } })
}

impl Calls {
    pub fn new(plan: &Plan, tokenizer: &Tokenizer, tools: Vec<Value>, is_single: bool) -> Answer<Self> {
        let reader = RecordReader::new(
            plan,
            DataOptions::new().tokenizer(tokenizer.clone()).only_scored().overlong(Overlong::Split),
        );
        // What the model would write, up to the token that stops it.
        let turn = |message: Value| {
            let record =
                json!({ "tools": [probe_tool()], "messages": [{ "role": "user", "content": "?" }, message] });
            let pieces = reader.read(record).ok()?.pieces;
            let labels = pieces.iter().flat_map(|piece| piece.labels().unwrap_or_default().iter().skip(1));
            let trained = labels.filter(|&&label| label != IGNORE).map(|&label| label as u32);
            let stops = tokenizer.stop_ids();
            tokenizer.decode(&Vec::from_iter(trained.take_while(|token| !stops.contains(token)))).ok()
        };
        // Such as empty reasoning, which a model may write at length.
        let lead = turn(json!({ "role": "assistant", "content": NAME }))
            .and_then(|text| Some(text.split_once(NAME)?.0.to_string()));
        let spelling = Spelling::learn(|arguments| {
            let call = json!({ "type": "function", "function": { "name": NAME, "arguments": arguments } });
            let text = turn(json!({ "role": "assistant", "content": "", "tool_calls": [call] }))?;
            Some(lead.as_ref().and_then(|lead| after(&text, lead)).unwrap_or(&text).into())
        });
        let unknown = || {
            Refusal::invalid(
                "the server cannot read calls as this model's template spells them; leave out `tools`",
            )
        };
        let tools = tools
            .into_iter()
            .map(|mut tool| tool.get_mut("function").map(Value::take).unwrap_or(tool))
            .collect();
        Ok(Calls { spelling: spelling.ok_or_else(unknown)?, tools, is_single })
    }

    /// The text before the calls, and each one's name and arguments. None unless the text ends with calls.
    pub fn read<'a>(&self, text: &'a str) -> Option<(&'a str, Vec<(String, Value)>)> {
        let all_from = |start: usize| {
            let (mut rest, mut calls) = (&text[start..], Vec::new());
            while !rest.trim().is_empty() {
                let (call, left) = self.spelling.call(rest, &self.tools)?;
                calls.push(call);
                rest = left;
            }
            calls.truncate(if self.is_single { 1 } else { calls.len() });
            Some((text[..start].trim_end(), calls))
        };
        text.char_indices().filter(|(_, own)| !own.is_whitespace()).find_map(|(at, _)| all_from(at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calls(write: impl Fn(Value) -> String) -> Option<Calls> {
        let tool =
            |name| json!({ "name": name, "parameters": { "properties": { "code": { "type": "string" } } } });
        let spelling = Spelling::learn(|arguments| Some(write(arguments)))?;
        Some(Calls { spelling, tools: vec![tool("run"), tool("run_all")], is_single: false })
    }

    fn pairs(arguments: Value, write: impl Fn(&str, String) -> String) -> String {
        let plain = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
        arguments.as_object().unwrap().iter().map(|(key, value)| write(key, plain(value))).collect()
    }

    #[test]
    fn calls_in_json_are_read_whatever_their_spaces() {
        let own = calls(|arguments| {
            format!("<call>\n{{\"name\": \"{NAME}\", \"arguments\": {arguments}}}\n</call>")
        })
        .unwrap();
        let text = r#"Let me see. <call>{"name":"run_all","arguments":{"code":"}</call>"}}</call>
            <call> {"name": "run", "arguments": {}} </call>"#;
        let expected = vec![("run_all".into(), json!({ "code": "}</call>" })), ("run".into(), json!({}))];
        assert_eq!(own.read(text), Some(("Let me see.", expected)));
        for plain in
            ["No call.", r#"<call>{"name":"other","arguments":{}}</call>"#, r#"<call>{"name":"run","arg"#]
        {
            assert_eq!(own.read(plain), None);
        }
    }

    #[test]
    fn calls_in_tags_take_their_types_from_the_tool() {
        let tagged = |arguments| pairs(arguments, |key, value| format!("<arg={key}>\n{value}\n</arg>\n"));
        let own = calls(|arguments| format!("<fn={NAME}>\n{}</fn>", tagged(arguments))).unwrap();
        let text = "<fn=run>\n<arg=code>\n  12\n\n</arg>\n<arg=n>\n12\n</arg>\n</fn>\n<fn=run_all>\n</fn>";
        let expected =
            vec![("run".into(), json!({ "code": "  12\n", "n": 12 })), ("run_all".into(), json!({}))];
        assert_eq!(own.read(text), Some(("", expected)));
    }

    #[test]
    fn a_spelling_that_loses_values_is_not_learned() {
        let lossy = |arguments| pairs(arguments, |key, value| format!("{key}={};", value.trim()));
        assert!(calls(|arguments| format!("{NAME}({})", lossy(arguments))).is_none());
    }
}
