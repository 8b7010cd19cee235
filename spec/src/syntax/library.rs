//! The functions, layers, losses and families that every spec can use, as files of the same language.

use std::sync::LazyLock;

use crate::syntax::{self, Item, Kind};

/// Each file's name and text.
pub const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/library.rs"));

/// The layer that wires a block which names none.
pub const WIRING: &str = "pre_norm";

/// Spans from here on lie in the library.
pub(crate) const START: usize = 1 << 30;

/// The items of each file.
pub(crate) static ITEMS: LazyLock<Vec<Vec<Item<'static>>>> =
    LazyLock::new(|| FILES.iter().map(|(_, text)| syntax::parse(text, START).items).collect());

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub file: &'static str,
    /// `fn`, `layer`, `loss` or `family`.
    pub kind: &'static str,
    pub name: &'static str,
    pub text: &'static str,
}

pub fn entries() -> impl Iterator<Item = Entry> {
    FILES.iter().zip(ITEMS.iter()).flat_map(|(&(file, _), items)| {
        items.iter().filter_map(move |item| {
            let label = item.labels.first()?;
            let name = if let Kind::Call(name, _) = &label.kind { name.text } else { label.word()? };
            Some(Entry { file, kind: item.key.whole.text, name, text: item.text })
        })
    })
}
