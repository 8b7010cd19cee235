//! The keys of a record or a message. Each is taken as it is read, so those that remain are the unused ones.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::base::text::parse_json;

#[derive(Default)]
pub(super) struct Fields {
    pub(super) object: Map<String, Value>,
}

impl Fields {
    /// With those of `columns` renamed or hidden whose own names `applies` accepts.
    pub(super) fn new(
        mut object: Map<String, Value>,
        columns: &BTreeMap<String, String>,
        applies: impl Fn(&str) -> bool,
    ) -> Self {
        let columns = || columns.iter().filter(|(ours, _)| applies(ours));
        let moved: Vec<_> = columns()
            .filter_map(|(ours, theirs)| Some((ours.clone(), object.get(theirs)?.clone())))
            .collect();
        for (ours, theirs) in columns() {
            object.shift_remove(if theirs.is_empty() { ours } else { theirs });
        }
        object
            .extend(moved.into_iter().filter(|(ours, _)| columns().any(|(a, b)| a == ours && !b.is_empty())));
        Self { object }
    }

    pub(super) fn split_off(&mut self, keys: &[String]) -> Self {
        Self { object: keys.iter().filter_map(|key| self.object.shift_remove_entry(key)).collect() }
    }

    /// Tables give every row every key, with null or an empty cell where it has no value.
    pub(super) fn has(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(|value| !is_blank(value))
    }

    /// As [`Self::has`], but an empty text counts.
    pub(super) fn has_text(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(|value| !value.is_null())
    }

    pub(super) fn take(&mut self, key: &str) -> Option<Value> {
        self.object.shift_remove(key).filter(|value| !value.is_null())
    }

    /// A value that is never text, so that a string can only hold its JSON.
    pub(super) fn json(&mut self, key: &str) -> Result<Option<Value>, String> {
        let value = self.take(key).filter(|value| !is_blank(value)).map(|value| unquoted(key, value));
        Ok(value.transpose()?.filter(|value| !value.is_null()))
    }

    pub(super) fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        self.take(key).map(|value| text(key, value)).transpose()
    }

    /// A factor on the loss: a number from 0 up, or a truth value.
    pub(super) fn factor(&mut self, key: &str) -> Result<Option<f32>, String> {
        let Some(value) = self.take(key).filter(|value| !is_blank(value)) else { return Ok(None) };
        let number = truth(&value).map(f64::from).or(value.as_f64()).or_else(|| value.as_str()?.parse().ok());
        match number.map(|number| number as f32).filter(|number| number.is_finite() && *number >= 0.0) {
            None => Err(format!("`{key}` is {value}; it must be true, false, or a number from 0 up")),
            number => Ok(number),
        }
    }

    pub(super) fn unused(self) -> Vec<String> {
        self.object.into_iter().filter(|(_, value)| !is_blank(value)).map(|(key, _)| key).collect()
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == ""
}

/// Also as CSV spells it.
pub(super) fn truth(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok())
}

pub(super) fn text(key: &str, value: Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
        _ => Err(format!("`{key}` must be a string")),
    }
}

/// The JSON that a string holds; any other value as it is.
pub(super) fn unquoted(key: &str, value: Value) -> Result<Value, String> {
    let Value::String(json) = &value else { return Ok(value) };
    parse_json(json).map_err(|error| format!("`{key}` is a string, and what it holds is not JSON: {error}"))
}

/// The objects of a list, each of which may be held in a string.
pub(super) fn objects(key: &str, list: Value) -> Result<Vec<Map<String, Value>>, String> {
    let items = match unquoted(key, list)? {
        Value::Array(items) => items,
        one @ Value::Object(_) => vec![one],
        _ => return Err(format!("`{key}` must be a list")),
    };
    let object = |(at, item): (usize, Value)| match unquoted(key, item) {
        Ok(Value::Object(object)) => Ok(object),
        _ => Err(format!("`{key}[{at}]` must be an object")),
    };
    items.into_iter().enumerate().map(object).collect()
}
