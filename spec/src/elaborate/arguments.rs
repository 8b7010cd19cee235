//! Sorts a call's arguments by name, and reports what is unknown, repeated or missing.

use super::Elaborator;
use super::value::{Closure, Kind, Value};
use crate::base::diagnostic::{near_miss, one_of, suggest};
use crate::syntax::Name;

/// An argument as it is written, with its name if it has one.
pub(super) type Written<'a> = (Option<Name<'a>>, Value<'a>);

impl<'a> Closure<'a> {
    pub fn has(&self, key: &str) -> bool {
        self.arguments.iter().any(|(name, ..)| *name == key)
    }

    /// Unless it is absent or `none`.
    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        let found = self.arguments.iter().find(|(name, ..)| *name == key);
        found.map(|(_, _, value)| value.clone()).filter(|value| !value.is_none())
    }
}

impl<'a> Elaborator<'a> {
    /// Adds arguments to a call. Up to `unnamed` of the first may go without their names.
    pub(super) fn bind(
        &mut self,
        call: &mut Closure<'a>,
        keys: &[&'a str],
        unnamed: usize,
        written: Vec<Written<'a>>,
    ) {
        let mut is_leading = true;
        for (position, (name, value)) in written.into_iter().enumerate() {
            is_leading &= name.is_none();
            let (key, span) = match &name {
                Some(name) => (name.text, &name.span),
                None if is_leading && position < unnamed.min(keys.len()) => (keys[position], &value.span),
                None => {
                    let (callee, takes) =
                        (call.name, format!("`{}` takes `{}`", call.name, keys.join("`, `")));
                    let (message, help) = match keys.len() {
                        0 => (format!("`{callee}` takes no arguments"), ""),
                        _ if unnamed == 1 => {
                            ("only the first argument may go without its name".into(), &*takes)
                        }
                        _ if is_leading => (format!("`{callee}` gets too many arguments"), &*takes),
                        _ => ("an argument without a name comes before those with one".into(), &*takes),
                    };
                    self.refuse::<()>(&value.span, message, help);
                    call.is_doubtful = true;
                    continue;
                }
            };
            if !keys.contains(&key) {
                let has_room = self.has_room_for_errors() && !keys.is_empty();
                let help = if has_room { suggest(key, keys) } else { "it takes no arguments".into() };
                call.is_doubtful |= has_room && near_miss(key, keys).is_some();
                self.refuse::<()>(span, format!("`{}` has no `{key:.60}`", call.name), &help);
            } else if call.has(key) {
                self.refuse::<()>(span, format!("`{key}` appears twice"), "");
            } else {
                call.arguments.push((key, name.is_some(), value.given_as(key)));
            }
        }
    }

    /// An argument that has no default. `example` is a value for it.
    pub(super) fn need(&mut self, call: &Closure<'a>, key: &str, example: &str) -> Value<'a> {
        let found = call.arguments.iter().find(|(name, ..)| *name == key);
        found.map(|(_, _, value)| value.clone()).unwrap_or_else(|| {
            if !call.is_doubtful {
                let help = format!("add it, as in `{key} = {example}`");
                self.absent::<()>(&call.span, format!("`{}` needs `{key}`", call.name), &help);
            }
            Kind::Wrong.at(&call.span)
        })
    }

    /// One of a few options that take arguments, such as `aux(0.01, per = batch)`.
    pub(super) fn option(
        &mut self,
        value: &Value<'a>,
        options: &[(&str, &[&'static str])],
    ) -> Option<Closure<'a>> {
        let names: Vec<_> = options.iter().map(|&(name, _)| name).collect();
        let Some(written) = value.callee() else { return self.must_be(value, &one_of(&names)) };
        let Some((_, keys)) = options.iter().find(|(name, _)| *name == written.name) else {
            return self.cannot_be(value, written.name, &names);
        };
        let (mut call, mistakes) = (Closure::of(written.name, &written.span), self.mistakes);
        let name = |text, value: &Value| Name { text, span: value.span.clone() };
        let arguments = written.arguments.into_iter();
        let arguments = arguments.map(|(key, is_named, value)| (is_named.then(|| name(key, &value)), value));
        self.bind(&mut call, keys, 1, arguments.collect());
        (self.mistakes == mistakes || call.is_doubtful).then_some(call)
    }
}
