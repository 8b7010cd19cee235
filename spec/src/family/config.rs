//! Typed reads from a `config.json`. A bad value is recorded and a stand-in returned, so that one run
//! names every key at fault. Reading a key takes it, which leaves the unknown ones behind.

use serde_json::{Map, Value};

use super::Problem;
use crate::base::limits;

pub(super) struct Config {
    pub unread: Map<String, Value>,
    /// `rope_scaling.` inside that object.
    prefix: String,
    pub problems: Vec<Problem>,
    pub notices: Vec<String>,
}

impl Config {
    pub fn new(unread: Map<String, Value>, prefix: &str) -> Self {
        Config { unread, prefix: prefix.into(), problems: Vec::new(), notices: Vec::new() }
    }

    pub fn refuse(&mut self, key: &str, reason: impl Into<String>) {
        self.problems.push(Problem { key: format!("{}{}", self.prefix, shown(key)), reason: reason.into() });
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.unread.get(key).is_some_and(Value::is_null)
    }

    /// A null counts as absent.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.unread.shift_remove(key).filter(|value| !value.is_null())
    }

    pub fn read<T>(
        &mut self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&Value) -> Option<T>,
    ) -> Option<T> {
        let value = self.take(key)?;
        let converted = convert(&value);
        if converted.is_none() {
            self.refuse(key, format!("must be {expected}, not {}", brief(&value)));
        }
        converted
    }

    pub fn whole(&mut self, key: &str, least: u64, most: u64) -> Option<u64> {
        let within = |real: &f64| real.fract() == 0.0 && (least as f64..=most as f64).contains(real);
        self.read(key, &format!("a whole number from {least} to {most}"), |value| {
            value.as_f64().filter(within).map(|real| real as u64)
        })
    }

    pub fn size(&mut self, key: &str) -> Option<u64> {
        self.whole(key, 1, limits::SIZE)
    }

    pub fn real(&mut self, key: &str, range: &str, within: impl Fn(f64) -> bool) -> Option<f64> {
        let fits_fp32 = |real: f64| real == 0.0 || (real as f32).is_normal();
        self.read(key, &format!("a number {range}"), |value| {
            value.as_f64().filter(|&real| within(real) && fits_fp32(real))
        })
    }

    pub fn positive(&mut self, key: &str) -> Option<f64> {
        self.real(key, "above 0", |real| real > 0.0)
    }

    pub fn flag(&mut self, key: &str, default: bool) -> bool {
        self.read(key, "true or false", Value::as_bool).unwrap_or(default)
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.read(key, "a string", |value| value.as_str().map(String::from))
    }
}

/// A value as JSON, cut to fit in a message.
pub(super) fn brief(value: &Value) -> String {
    shown(&value.to_string())
}

/// Text from a config, cut short and with no control characters for a terminal to act on.
pub(super) fn shown(text: &str) -> String {
    const LONGEST: usize = 80;
    let mut shown: String =
        text.chars().take(LONGEST).map(|c| if c.is_control() { '?' } else { c }).collect();
    if text.chars().nth(LONGEST).is_some() {
        shown.push_str("...");
    }
    shown
}
