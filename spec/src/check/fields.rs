//! Sorts the contents of a section or a call by name, and reports what is unknown, repeated or missing.

use super::Checker;
use super::value::Field;
use crate::base::diagnostic::{Diagnostic, Span, near_miss, suggest};
use crate::syntax::{Argument, Body, Expr, Item, Name};

/// What a section or a call may hold.
pub(super) struct Shape {
    pub name: &'static str,
    /// Keys of `key = value`. In a call, the first may go without its key.
    pub settings: &'static [&'static str],
    pub entries: &'static [Entry],
    /// Keys of features that are not built yet.
    pub later: &'static [&'static str],
}

impl Shape {
    pub const fn of(name: &'static str, settings: &'static [&'static str]) -> Self {
        Shape { name, settings, entries: &[], later: &[] }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Entry {
    /// `train { ... }`.
    Section(&'static str),
    /// `block dense { ... }`.
    NamedSection(&'static str),
    /// `const n = 4`.
    NamedValue(&'static str),
    /// What others read, such as `fn`, with how it is written.
    Elsewhere(&'static str, &'static str),
}

impl Entry {
    fn key(self) -> &'static str {
        match self {
            Entry::Section(key)
            | Entry::NamedSection(key)
            | Entry::NamedValue(key)
            | Entry::Elsewhere(key, _) => key,
        }
    }

    fn fits(self, item: &Item<'_>) -> bool {
        let (labels, key) = (item.labels.len(), self.key());
        let labels_fit = if key == "group" { labels > 0 } else { labels == 1 };
        match (self, &item.body) {
            (Entry::Section(_), Body::Section { .. }) => labels == 0,
            (Entry::NamedSection(_), Body::Section { base, .. }) => {
                labels_fit && (base.is_none() || key == "block")
            }
            (Entry::NamedValue(_), Body::Value(_)) => labels_fit,
            _ => false,
        }
    }

    fn usage(self) -> String {
        match self {
            Entry::Elsewhere(_, usage) => usage.into(),
            Entry::Section(key) => format!("{key} {{ ... }}"),
            Entry::NamedSection("group") => "group SELECTOR { ... }".into(),
            Entry::NamedSection(key) => format!("{key} NAME {{ ... }}"),
            Entry::NamedValue("recompute") => "recompute layers[RANGE] = ...".into(),
            Entry::NamedValue("reach") => "reach LOSS = [SELECTOR, ...]".into(),
            Entry::NamedValue(key) => format!("{key} NAME = ..."),
        }
    }
}

#[derive(Clone)]
pub(super) struct Fields<'a> {
    pub checker: &'a Checker,
    pub shape: &'static Shape,
    /// The name of the section or call.
    pub span: Span,
    settings: Vec<(Name<'a>, &'a Expr<'a>)>,
    entries: Vec<&'a Item<'a>>,
    /// Keys that seem to be there but misspelt, and so are not also reported as missing.
    excused: Vec<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    pub checker: &'a Checker,
    pub item: &'a Item<'a>,
    pub base: Option<&'a Name<'a>>,
    pub items: &'a [Item<'a>],
}

impl Checker {
    pub fn fields<'a>(
        &'a self,
        shape: &'static Shape,
        span: Span,
        items: impl IntoIterator<Item = &'a Item<'a>>,
    ) -> Fields<'a> {
        let mut fields =
            Fields { checker: self, shape, span, settings: vec![], entries: vec![], excused: vec![] };
        for item in items {
            let key = &item.key.whole;
            let entry = shape.entries.iter().find(|entry| entry.key() == key.text);
            match (&item.body, entry) {
                (_, Some(entry)) if entry.fits(item) => fields.entries.push(item),
                (Body::Value(value), _) if item.labels.is_empty() && shape.settings.contains(&key.text) => {
                    fields.add(key, value)
                }
                (_, None) if !shape.settings.contains(&key.text) => fields.unknown(key),
                (_, entry) => {
                    let usage = entry.map_or_else(|| format!("{} = ...", key.text), |entry| entry.usage());
                    self.report(|| {
                        Diagnostic::new(key.span.clone(), format!("`{}` is written as `{usage}`", key.text))
                    });
                    self.items_lost.set(true);
                }
            }
        }
        fields
    }

    pub fn arguments<'a>(
        &'a self,
        shape: &'static Shape,
        span: Span,
        arguments: &'a [Argument<'a>],
    ) -> Fields<'a> {
        let mut fields = self.fields(shape, span, []);
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            match (name, shape.settings.first()) {
                (Some(name), _) => fields.add(name, value),
                (None, Some(&text)) if position == 0 => {
                    fields.add(&Name { text, span: value.span.clone() }, value)
                }
                (None, first) => {
                    let error = match first {
                        Some(_) => Diagnostic::new(
                            value.span.clone(),
                            "only the first argument may go without its name",
                        )
                        .help(format!(
                            "`{}` takes `{}`",
                            shape.name,
                            shape.settings.join("`, `")
                        )),
                        None => Diagnostic::new(
                            value.span.clone(),
                            format!("`{}` takes no arguments", shape.name),
                        ),
                    };
                    self.report(|| error);
                    fields.excused = shape.settings.to_vec();
                }
            }
        }
        fields
    }
}

impl<'a> Fields<'a> {
    fn add(&mut self, key: &Name<'a>, value: &'a Expr<'a>) {
        match self.settings.iter().find(|(name, _)| name.text == key.text) {
            Some((first, _)) => self.checker.twice(&format!("`{}`", key.text), &key.span, &first.span),
            None if self.shape.settings.contains(&key.text) => self.settings.push((key.clone(), value)),
            None => self.unknown(key),
        }
    }

    fn unknown(&mut self, key: &Name<'a>) {
        let (checker, shape) = (self.checker, self.shape);
        if shape.later.contains(&key.text) {
            return checker.not_built(key, || "remove it".into());
        }
        checker.report(|| {
            let mut known = shape.settings.to_vec();
            known.extend(
                shape.entries.iter().map(|entry| entry.key()).filter(|key| !shape.settings.contains(key)),
            );
            let meant = near_miss(key.text, &known);
            self.excused.extend(meant);
            if shape.entries.iter().any(|entry| Some(entry.key()) == meant) {
                checker.items_lost.set(true);
            }
            let owner =
                if shape.name.contains(' ') { shape.name.into() } else { format!("`{}`", shape.name) };
            let help =
                if known.is_empty() { "it takes no settings".into() } else { suggest(key.text, &known) };
            Diagnostic::new(key.span.clone(), format!("{owner} has no `{:.60}`", key.text)).help(help)
        });
    }

    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        debug_assert!(
            self.shape.settings.contains(&key),
            "`{key}` is not in the shape of `{}`",
            self.shape.name
        );
        let (name, expr) = self.settings.iter().find(|(name, _)| name.text == key)?;
        Some(Field { checker: self.checker, name: name.text, expr })
    }

    /// As [`Fields::get`], for a setting that has no default. `example` is a value for it.
    pub fn need(&self, key: &str, example: &str) -> Option<Field<'a>> {
        let field = self.get(key);
        if field.is_none() && !self.excused.contains(&key) {
            self.checker.absent(|| {
                Diagnostic::new(self.span.clone(), format!("`{}` needs `{key}`", self.shape.name))
                    .help(format!("add it, as in `{key} = {example}`"))
            });
        }
        field
    }

    /// A setting that is false unless it is set.
    pub fn flag(&self, key: &str) -> bool {
        self.get(key).and_then(Field::flag).unwrap_or(false)
    }

    pub fn sections(&self, key: &'static str) -> impl Iterator<Item = Section<'a>> {
        self.entries.iter().filter(move |item| item.key.whole.text == key).filter_map(|&item| {
            match &item.body {
                Body::Section { base, items } => {
                    Some(Section { checker: self.checker, item, base: base.as_ref(), items })
                }
                Body::None | Body::Value(_) | Body::Bound(..) => None,
            }
        })
    }

    /// A section that may appear once.
    pub fn single(&self, key: &'static str) -> Option<Section<'a>> {
        let mut sections = self.sections(key);
        let first = sections.next()?;
        for again in sections {
            self.checker.twice(&format!("`{key}`"), &again.item.key.whole.span, &first.item.key.whole.span);
        }
        Some(first)
    }

    /// The sections of one kind, each with its name, which no other has.
    pub fn named_sections(&self, key: &'static str, limit: usize) -> Vec<(Name<'a>, Section<'a>)> {
        let mut named: Vec<(Name<'a>, Section<'a>)> = Vec::new();
        for section in self.sections(key) {
            let Some(name) = self.checker.bare_name(&section.item.labels[0]) else { continue };
            if let Some((first, _)) = named.iter().find(|(first, _)| first.text == name.text) {
                self.checker.twice(&format!("{key} `{}`", name.text), &name.span, &first.span);
            } else if named.len() == limit {
                self.checker
                    .report(|| Diagnostic::new(name.span, format!("a spec has at most {limit} {key}s")));
                self.checker.items_lost.set(true);
                break;
            } else {
                named.push((name, section));
            }
        }
        named
    }

    /// Each `key label = value`.
    pub fn named_values(&self, key: &'static str) -> impl Iterator<Item = (&'a Expr<'a>, Field<'a>)> {
        self.entries.iter().filter(move |item| item.key.whole.text == key).filter_map(
            move |&item| match &item.body {
                Body::Value(expr) => {
                    Some((&item.labels[0], Field { checker: self.checker, name: key, expr }))
                }
                Body::None | Body::Section { .. } | Body::Bound(..) => None,
            },
        )
    }
}

impl<'a> Section<'a> {
    pub fn span(&self) -> Span {
        let key = &self.item.key.whole.span;
        key.start..self.item.labels.last().map_or(key.end, |label| label.span.end)
    }

    pub fn fields(&self, shape: &'static Shape) -> Fields<'a> {
        self.checker.fields(shape, self.span(), self.items)
    }
}

impl Checker {
    pub fn bare_name<'a>(&self, label: &Expr<'a>) -> Option<Name<'a>> {
        let name = label.word().map(|text| Name { text, span: label.span.clone() });
        name.or_else(|| {
            self.items_lost.set(true);
            self.refuse(|| Diagnostic::new(label.span.clone(), "a name is made of letters, digits and `_`"))
        })
    }
}
