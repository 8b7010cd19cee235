//! Settings and sections. After an error the parser skips to the next item, so that one run finds them all.

use nom::Parser;
use nom::combinator::opt;

use super::token::{Context, Fault, Parsed, blank, fail, inline, is_line_end};
use super::{Body, Expr, File, Item, Kind};
use crate::Comparison;
use crate::base::diagnostic::Diagnostic;
use crate::base::limits;

/// Its spans count from `start`.
pub(crate) fn parse(source: &str, start: usize) -> File<'_> {
    let mut file = File { items: Vec::new(), errors: Vec::new(), unbalanced: false };
    let context = Context { source, start, depth: 0 };
    let mut rest = source;
    loop {
        let (after, items) = context.items(rest, &mut file);
        file.items.extend(items);
        let Some(next) = after.strip_prefix('}') else { return file };
        file.errors.push(Diagnostic::new(context.next_token(after), "this `}` closes nothing"));
        file.unbalanced = true;
        rest = next;
    }
}

impl<'a> Context<'a> {
    /// Reads up to a closing brace or the end of the text.
    fn items(self, mut rest: &'a str, file: &mut File<'a>) -> (&'a str, Vec<Item<'a>>) {
        let mut items = Vec::new();
        loop {
            rest = blank(rest);
            if file.errors.len() > limits::ERRORS {
                file.unbalanced = true;
                return ("", items);
            }
            if rest.is_empty() || rest.starts_with('}') {
                return (rest, items);
            }
            match self.item(rest, file) {
                Ok((after, item)) => {
                    items.push(item);
                    rest = after;
                }
                Err(nom::Err::Failure(Fault(Some(error)))) => {
                    file.errors.push(*error);
                    rest = skip_item(rest);
                }
                Err(_) => {
                    file.errors.push(self.expected("a setting or a section", rest));
                    rest = skip_item(rest);
                }
            }
        }
    }

    fn item(self, input: &'a str, file: &mut File<'a>) -> Parsed<'a, Item<'a>> {
        let (rest, key) = self.path(input)?;
        let (rest, labels) = self.labels(inline(rest))?;
        let text = |rest: &str| self.text(&self.span(input, rest));
        if let Some(rest) = rest.strip_prefix('=') {
            let is_function = matches!(labels[..], [Expr { kind: Kind::Call(..), .. }]);
            let (rest, value) = self.value(if is_function { blank(rest) } else { inline(rest) })?;
            return Ok((
                self.separator(rest)?.0,
                Item { key, labels, body: Body::Value(value), text: text(rest) },
            ));
        }
        if key.whole.text == "include" && !labels.is_empty() {
            return Ok((self.separator(rest)?.0, Item { key, labels, body: Body::None, text: text(rest) }));
        }
        let comparison = Comparison::ALL.into_iter().find(|comparison| rest.starts_with(comparison.symbol()));
        if let Some(comparison) = comparison.filter(|_| labels.is_empty()) {
            let (rest, limit) = self.value(inline(&rest[comparison.symbol().len()..]))?;
            let body = Body::Bound(comparison, limit);
            return Ok((self.separator(rest)?.0, Item { key, labels, body, text: text(rest) }));
        }
        let (rest, base) = match rest.strip_prefix(':').map(inline) {
            Some(after) if !labels.is_empty() => {
                let (rest, base) = self.require("the name of a base", after, self.name(after))?;
                (rest, Some(base))
            }
            _ => (rest, None),
        };
        let brace = blank(rest);
        let Some(inside) = brace.strip_prefix('{') else {
            let error = self.expected(if base.is_some() { "`{`" } else { "`=` or `{`" }, inline(rest));
            return fail(match rest.starts_with(['-', '.']) && !labels.is_empty() {
                true => error.help("a model's name may hold any character if it is in double quotes"),
                false if key.whole.text == "return" => error.help("a definition ends with `out = ...`"),
                false if key.whole.text == "input" => error.help("write `input NAME = per_token`"),
                false => error,
            });
        };
        let (rest, items) = self.deeper(brace)?.items(inside, file);
        let rest = rest.strip_prefix('}').unwrap_or_else(|| {
            if !std::mem::replace(&mut file.unbalanced, true) {
                file.errors.push(Diagnostic::new(self.next_token(brace), "this `{` is never closed"));
            }
            rest
        });
        let item = Item { key, labels, body: Body::Section { base, items }, text: text(rest) };
        Ok((inline(rest).strip_prefix(',').unwrap_or(rest), item))
    }

    fn labels(self, input: &'a str) -> Parsed<'a, Vec<Expr<'a>>> {
        let (mut rest, first) = opt(|input| self.label(input)).parse(input)?;
        let mut labels = Vec::from_iter(first);
        while let Some(after) = inline(rest).strip_prefix(',').filter(|_| !labels.is_empty()) {
            let (after, label) = self.require("a selector", inline(after), self.label(blank(after)))?;
            labels.push(label);
            rest = after;
        }
        Ok((inline(rest), labels))
    }

    fn separator(self, input: &'a str) -> Parsed<'a, ()> {
        let rest = inline(input);
        match rest.chars().next() {
            Some(',') => Ok((&rest[1..], ())),
            None | Some('\n' | '\r' | '#' | '}') => Ok((rest, ())),
            Some(_) => fail(self.expected("`,` or a new line", rest)),
        }
    }
}

/// Skips a broken item: to the first line end outside its brackets, or to the brace that closes the
/// section around it. `input` does not start with either, so this always moves on.
fn skip_item(input: &str) -> &str {
    let (mut braces, mut brackets) = (0usize, 0usize);
    let (mut in_string, mut in_comment) = (false, false);
    for (at, c) in input.char_indices() {
        match c {
            _ if is_line_end(c) && braces + brackets == 0 => return &input[at..],
            _ if is_line_end(c) => (in_string, in_comment) = (false, false),
            _ if in_comment => {}
            // A quote with no partner on its line must not hide the brace after it.
            '"' => {
                in_string =
                    !in_string && input[at + 1..].chars().find(|&c| c == '"' || is_line_end(c)) == Some('"')
            }
            _ if in_string => {}
            '#' => in_comment = true,
            '(' | '[' => brackets += 1,
            ')' | ']' => brackets = brackets.saturating_sub(1),
            '{' => braces += 1,
            '}' if braces == 0 => return &input[at..],
            '}' => (braces, brackets) = (braces - 1, 0),
            _ => {}
        }
    }
    ""
}
