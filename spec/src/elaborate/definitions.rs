//! The functions, layers and losses that a spec can name. One of its own replaces the library's of that name.

use std::collections::BTreeMap;

use super::calls::is_built_in;
use crate::base::diagnostic::Diagnostic;
use crate::syntax::library;
use crate::syntax::{self, Body, Expr, Item, Kind, Name, RESERVED};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sort {
    Function,
    Layer,
    Loss,
}

#[derive(Clone, Copy)]
pub(crate) struct Definition<'a> {
    pub sort: Sort,
    pub name: &'a Name<'a>,
    arguments: &'a [syntax::Argument<'a>],
    pub item: &'a Item<'a>,
}

impl<'a> Definition<'a> {
    /// None if the item is not written as one.
    pub fn of(item: &'a Item<'a>) -> Option<Self> {
        let [Expr { kind: Kind::Call(name, arguments), .. }] = &item.labels[..] else { return None };
        let sort = match (item.key.whole.text, &item.body) {
            ("fn", Body::Value(_)) => Sort::Function,
            ("layer", Body::Section { base: None, .. }) => Sort::Layer,
            ("loss", Body::Section { base: None, .. }) => Sort::Loss,
            _ => return None,
        };
        Some(Definition { sort, name, arguments, item })
    }

    /// Each with its default.
    pub fn parameters(&self) -> impl Iterator<Item = (&'a str, Option<&'a Expr<'a>>)> + use<'a> {
        self.arguments.iter().map(|argument| match &argument.name {
            Some(name) => (name.text, Some(&argument.value)),
            None => (argument.value.word().unwrap_or_default(), None),
        })
    }

    pub fn is_library(&self) -> bool {
        self.name.span.start >= library::START
    }

    fn fault(&self, primitives: &[&str]) -> Option<Diagnostic> {
        let name = self.name.text;
        if is_built_in(name) || RESERVED.contains(&name) || primitives.contains(&name) {
            return Some(
                Diagnostic::new(self.name.span.clone(), format!("`{name}` is built in"))
                    .help("choose another name"),
            );
        }
        let mut seen = std::collections::BTreeSet::new();
        self.parameters().zip(self.arguments).find_map(|((name, _), argument)| {
            let span = argument.name.as_ref().map_or(&argument.value.span, |name| &name.span).clone();
            let message = match name {
                "" => "an argument is a name, or a name with its default".into(),
                "x" if self.sort == Sort::Layer => "`x` is the layer's input, and is not listed".into(),
                _ if RESERVED.contains(&name) || name == "hidden" => {
                    format!("`{name}` cannot be an argument's name")
                }
                _ if !seen.insert(name) => format!("`{name}` appears twice"),
                _ => return None,
            };
            Some(Diagnostic::new(span, message))
        })
    }
}

pub(crate) struct Definitions<'a> {
    all: BTreeMap<&'a str, Definition<'a>>,
    /// The spec's own, in its order, but for those that only repeat the library's.
    pub own: Vec<Definition<'a>>,
}

impl<'a> Definitions<'a> {
    pub fn library() -> Self {
        let all = library::ITEMS.iter().flatten().filter_map(Definition::of);
        Definitions {
            all: all.map(|definition| (definition.name.text, definition)).collect(),
            own: Vec::new(),
        }
    }

    /// With those among `items`; and the other items. No definition may have the name of one of the `primitives`.
    pub fn of(
        items: impl Iterator<Item = &'a Item<'a>>,
        primitives: &[&str],
        errors: &mut Vec<Diagnostic>,
    ) -> (Self, Vec<&'a Item<'a>>) {
        let (mut definitions, mut others, mut named) =
            (Self::library(), Vec::new(), BTreeMap::<_, &Name>::new());
        for item in items {
            let Some(definition @ Definition { name, .. }) = Definition::of(item) else {
                others.push(item);
                continue;
            };
            if let Some(first) = named.get(name.text) {
                let error = Diagnostic::new(name.span.clone(), format!("`{}` is defined twice", name.text));
                errors.push(error.related(first.span.clone(), "first here"));
            } else if let Some(fault) = definition.fault(primitives) {
                errors.push(fault);
            } else if definitions.get(name.text).is_none_or(|known| known.item.text != item.text) {
                definitions.all.insert(name.text, definition);
                definitions.own.push(definition);
            }
            named.entry(name.text).or_insert(name);
        }
        (definitions, others)
    }

    pub fn get(&self, name: &str) -> Option<Definition<'a>> {
        self.all.get(name).copied()
    }

    pub fn names(&self, sort: Sort) -> Vec<&'a str> {
        self.all.iter().filter(|(_, definition)| definition.sort == sort).map(|(name, _)| *name).collect()
    }
}
