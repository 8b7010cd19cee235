//! The files of a spec: its own, and those that it includes. Each counts once, however often it is named.

use crate::base::diagnostic::{Diagnostic, Diagnostics, Source};
use crate::base::limits;
use crate::syntax::{self, Body, Expr, Item, Kind};

/// A file that a spec includes.
pub struct Included {
    /// What messages call it. Two names of one file must give the same origin.
    pub origin: String,
    pub text: String,
}

fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

pub(crate) fn first(origin: &str, text: &str) -> Result<Source, Diagnostics> {
    let (text, source) =
        (without_mark(text), |text: &str| Source { origin: origin.into(), text: text.into(), start: 0 });
    if text.len() > limits::SOURCE_BYTES {
        let message =
            format!("the spec is {} bytes long, and the limit is {}", text.len(), limits::SOURCE_BYTES);
        return Err(Diagnostics::new(vec![source("")], vec![Diagnostic::new(0..0, message)]));
    }
    Ok(source(text))
}

/// The name in an `include`, if the item is one.
pub(crate) fn named<'a>(item: &Item<'a>) -> Option<&'a str> {
    match (&item.body, &item.labels[..]) {
        (Body::None, [Expr { kind: Kind::String(name), .. }]) => Some(name),
        _ => None,
    }
}

/// An included file comes before the one that names it, so that its constants are defined first.
pub(crate) fn gather(
    origin: &str,
    text: &str,
    mut read: impl FnMut(&str, &str) -> Result<Included, String>,
) -> Result<Vec<Source>, Diagnostics> {
    let mut gathered = Gathered { sources: Vec::new(), origins: vec![origin.into()], bytes: text.len() };
    gathered.add(first(origin, text)?, &mut read)?;
    Ok(gathered.sources)
}

struct Gathered {
    sources: Vec<Source>,
    origins: Vec<String>,
    bytes: usize,
}

impl Gathered {
    fn add(
        &mut self,
        source: Source,
        read: &mut impl FnMut(&str, &str) -> Result<Included, String>,
    ) -> Result<(), Diagnostics> {
        let items =
            if source.text.contains("include") { syntax::parse(&source.text, 0).items } else { Vec::new() };
        for (index, (item, name)) in items.iter().filter_map(|item| Some((item, named(item)?))).enumerate() {
            let refusal = |cause: &str| {
                let error =
                    Diagnostic::new(item.labels[0].span.clone(), format!("cannot include `{name}`: {cause}"));
                Diagnostics::new(vec![source.clone()], vec![error])
            };
            if index.max(self.origins.len()) >= limits::FILES {
                return Err(refusal(&format!("a spec has at most {} files", limits::FILES)));
            }
            let Included { origin, text } = read(&source.origin, name).map_err(|cause| refusal(&cause))?;
            if self.origins.contains(&origin) {
                continue;
            }
            self.origins.push(origin.clone());
            self.bytes += text.len();
            if self.bytes > limits::SOURCE_BYTES {
                return Err(refusal(&format!(
                    "a spec's files have at most {} bytes in all",
                    limits::SOURCE_BYTES
                )));
            }
            self.add(Source { origin, text: without_mark(&text).into(), start: 0 }, read)?;
        }
        drop(items);
        let start = self.sources.last().map_or(0, |last| last.start + last.text.len() + 1);
        self.sources.push(Source { start, ..source });
        Ok(())
    }
}
