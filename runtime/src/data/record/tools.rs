//! Tools and calls of them, in one spelling, and without the nulls that a table fills its gaps with.

use serde_json::{Map, Value, json};

use super::fields::{objects, unquoted};
use crate::base::text::parse_json;

#[derive(Clone)]
pub(in crate::data) struct Call {
    pub(in crate::data) id: Option<String>,
    pub(in crate::data) name: String,
    /// An object, or else a text that is not one in JSON.
    pub(in crate::data) arguments: Value,
    /// Its other keys, which a template may read.
    pub(in crate::data) rest: Map<String, Value>,
}

/// Each as `{"type": "function", "function": {...}}`, which is what templates are written for.
pub(super) fn tools(key: &str, list: Value) -> Result<Vec<Value>, String> {
    let tool = |mut tool: Map<String, Value>| {
        tool.retain(|_, value| !value.is_null());
        if !tool.contains_key("function") && tool.contains_key("name") {
            let kind = tool.shift_remove("type").unwrap_or("function".into());
            tool = Map::from_iter([("type".into(), kind), ("function".into(), tool.into())]);
        }
        let mut tool = Value::from(tool);
        for pointer in ["/function", "/function/parameters"] {
            if let Some(part) = tool.pointer_mut(pointer).filter(|part| **part != "") {
                *part = unquoted(&format!("{key}[]{}", pointer.replace('/', ".")), part.take())?;
            }
        }
        drop_schema_gaps(&mut tool);
        Ok(tool)
    };
    objects(key, list)?.into_iter().map(tool).collect()
}

pub(super) fn calls(key: &str, list: Value, tools: &[Value]) -> Result<Vec<Call>, String> {
    let call = |(at, mut rest): (usize, Map<String, Value>)| {
        rest.retain(|key, value| !value.is_null() && key != "type");
        match rest.shift_remove("function").map(|function| unquoted(key, function)).transpose()? {
            Some(Value::Object(function)) => rest.extend(function.into_iter().filter(|(_, v)| !v.is_null())),
            Some(_) => return Err(format!("`{key}[{at}].function` must be an object")),
            None => {}
        }
        let Some(Value::String(name)) = rest.shift_remove("name") else {
            return Err(format!("`{key}[{at}]` must have the `name` of a function"));
        };
        let given =
            ["arguments", "parameters", "args", "input"].into_iter().find_map(|k| rest.shift_remove(k));
        let arguments = match given {
            None => json!({}),
            Some(Value::String(text)) if text.trim().is_empty() => json!({}),
            // No table has been inside a string, so its nulls are meant.
            Some(Value::String(text)) => {
                parse_json(&text).ok().filter(Value::is_object).unwrap_or(text.into())
            }
            Some(mut arguments @ Value::Object(_)) => {
                let tool = tools.iter().find(|tool| tool["function"]["name"] == name);
                drop_gaps(&mut arguments, tool.map_or(&Value::Null, |tool| &tool["function"]["parameters"]));
                arguments
            }
            Some(_) => return Err(format!("the arguments of `{key}[{at}]` must be an object")),
        };
        let id = rest.shift_remove("id").map(|id| id.as_str().map_or_else(|| id.to_string(), String::from));
        Ok(Call { id, name, arguments, rest })
    };
    objects(key, list)?.into_iter().enumerate().map(call).collect()
}

fn allows_null(schema: &Value) -> bool {
    let any = |key: &str, holds: fn(&Value) -> bool| {
        schema[key].as_array().is_some_and(|all| all.iter().any(holds))
    };
    schema["type"] == "null"
        || schema["nullable"] == true
        || any("type", |kind| kind == "null")
        || any("enum", Value::is_null)
        || any("anyOf", allows_null)
        || any("oneOf", allows_null)
}

/// A null argument stays where the tool's schema allows or requires it.
fn drop_gaps(value: &mut Value, schema: &Value) {
    match value {
        Value::Object(object) => object.retain(|key, value| {
            let own = &schema["properties"][key];
            drop_gaps(value, own);
            let is_required =
                || schema["required"].as_array().is_some_and(|keys| keys.iter().any(|k| k == key));
            !value.is_null() || allows_null(own) || is_required()
        }),
        Value::Array(items) => items.iter_mut().for_each(|item| drop_gaps(item, &schema["items"])),
        _ => {}
    }
}

fn drop_schema_gaps(schema: &mut Value) {
    let keeps_default = allows_null(schema);
    match schema {
        Value::Object(object) => object.retain(|key, value| {
            drop_schema_gaps(value);
            !value.is_null() || (keeps_default && key == "default")
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_schema_gaps),
        _ => {}
    }
}
