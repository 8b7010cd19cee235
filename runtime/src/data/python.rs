//! Chat templates are written for Python's Jinja. This makes values print, and `tojson` work, as they do there.

use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&string(value))?));
    environment.add_filter("string", |value: &Value| string(value));
    environment.add_filter("trim", |value: &Value, characters: Option<&str>| match characters {
        Some(characters) => string(value).trim_matches(|c| characters.contains(c)).to_owned(),
        None => string(value).trim().to_owned(),
    });
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_filter("tojson", tojson);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable | ValueKind::String | ValueKind::Map)
    });
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

fn length(value: &Value) -> Result<usize, Error> {
    let length = value.len().or(value.is_undefined().then_some(0));
    length.ok_or_else(|| invalid(format!("a {} has no length", value.kind())))
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn entries(map: &Value) -> impl Iterator<Item = (Value, Value)> {
    items(map).map(|key| (key.clone(), map.get_item(&key).unwrap_or_default()))
}

/// Python's `str`.
fn string(value: &Value) -> String {
    match value.kind() {
        ValueKind::None => "None".into(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.into(),
        ValueKind::Number if !value.is_integer() => float(value),
        ValueKind::Seq => {
            format!("[{}]", items(value).map(|item| repr(&item)).collect::<Vec<_>>().join(", "))
        }
        ValueKind::Map => {
            let entries = entries(value).map(|(key, item)| format!("{}: {}", repr(&key), repr(&item)));
            format!("{{{}}}", entries.collect::<Vec<_>>().join(", "))
        }
        _ => value.to_string(),
    }
}

/// Python's `repr`.
fn repr(value: &Value) -> String {
    let Some(text) = value.as_str() else { return string(value) };
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |c: char| match c {
        '\n' | '\r' | '\t' | '\\' => c.escape_default().to_string(),
        _ if c == quote => format!("\\{c}"),
        _ if c.is_control() || c == '\u{a0}' => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// Rust changes to an exponent at the same sizes as Python, but writes it without a sign or padding.
fn float(value: &Value) -> String {
    let text = format!("{:?}", f64::try_from(value.clone()).unwrap_or(f64::NAN));
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
    ensure_ascii: bool,
    indent: Option<String>,
    separators: [String; 2],
    sort_keys: bool,
}

fn tojson(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (positional, named): (&[Value], Kwargs) = minijinja::value::from_args(&arguments)?;
    let argument = |at: usize, name: &str| -> Result<Option<Value>, Error> {
        Ok(named.get::<Option<Value>>(name)?.or(positional.get(at).cloned()).filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(64)),
        None => string(&indent),
    });
    let separators = match argument(2, "separators")? {
        Some(pair) => [string(&pair.get_item_by_index(0)?), string(&pair.get_item_by_index(1)?)],
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true());
    let sort_keys = argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;
    JsonStyle { ensure_ascii, indent, separators, sort_keys }.dump(value, 0)
}

/// Python's `json.dumps`, as `tojson` has it.
pub(super) fn dumps(value: &serde_json::Value) -> String {
    let separators = [", ", ": "].map(String::from);
    let style = JsonStyle { ensure_ascii: false, indent: None, separators, sort_keys: false };
    style.dump(&Value::from_serialize(value), 0).expect("JSON can be written as JSON")
}

impl JsonStyle {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let (open, parts, close): (_, Result<Vec<_>, _>, _) = match value.kind() {
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number => return Ok(string(value)),
            ValueKind::String => return Ok(self.quote(&string(value))),
            ValueKind::Seq | ValueKind::Iterable => {
                ('[', items(value).map(|item| self.dump(&item, depth + 1)).collect(), ']')
            }
            ValueKind::Map => {
                let mut entries: Vec<_> = entries(value).collect();
                if self.sort_keys {
                    entries.sort();
                }
                let entry = |(key, item): &(Value, Value)| {
                    Ok(self.quote(&string(key)) + &self.separators[1] + &self.dump(item, depth + 1)?)
                };
                ('{', entries.iter().map(entry).collect(), '}')
            }
            kind => return Err(invalid(format!("tojson cannot write a value that is {kind}"))),
        };
        let parts = parts?;
        let line = |depth| match &self.indent {
            Some(indent) if !parts.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let body = parts.join(&(self.separators[0].clone() + &line(depth + 1)));
        Ok(format!("{open}{}{body}{}{close}", line(depth + 1), line(depth)))
    }

    fn quote(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return json;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        json.encode_utf16().map(escape).collect()
    }
}
