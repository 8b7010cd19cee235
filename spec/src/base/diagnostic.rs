//! Errors in a spec, and how they are shown: where, why, and what would work.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

use crate::base::limits;

/// Byte offsets into a spec's files, laid end to end, after any byte order marks.
pub(crate) type Span = Range<usize>;

/// The most source that one error is drawn from. Drawing takes time with every byte, shown or not.
const SNIPPET_BYTES: usize = 8 << 10;
/// The most pairs of letters that one search for a near miss compares.
const NEAR_MISS_WORK: usize = 1 << 19;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    pub help: Option<String>,
    span: Span,
    related: Option<(Span, &'static str)>,
}

impl Diagnostic {
    pub(crate) fn new(span: Span, message: impl Into<String>) -> Self {
        Diagnostic { message: message.into(), help: None, span, related: None }
    }

    pub(crate) fn start(&self) -> usize {
        self.span.start
    }

    pub(crate) fn help(mut self, help: impl Into<String>) -> Self {
        self.help = Some(help.into());
        self
    }

    pub(crate) fn related(mut self, span: Span, label: &'static str) -> Self {
        self.related = Some((span, label));
        self
    }
}

/// Every error found in one spec, in the order of the source. `Display` shows each with its line.
#[derive(Clone, PartialEq, Eq)]
pub struct Diagnostics {
    sources: Vec<Source>,
    errors: Vec<Diagnostic>,
    cut_short: bool,
}

/// One of a spec's files.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Source {
    pub origin: String,
    pub text: String,
    /// Where its spans start.
    pub start: usize,
}

impl Source {
    fn own(&self, span: &Span) -> Span {
        let within = |offset: usize| (offset - self.start).min(self.text.len());
        within(span.start)..within(span.end)
    }

    fn line_and_column(&self, offset: usize) -> (usize, usize) {
        let before = self.text.get(..offset).unwrap_or_default();
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }

    /// The whole lines that hold both spans. The end of the file counts as on the last line.
    fn lines_around(&self, span: &Span, other: &Span) -> Span {
        let (bytes, start, end) =
            (self.text.as_bytes(), span.start.min(other.start), span.end.max(other.end));
        let before = &bytes[..start.min(bytes.len().saturating_sub(1))];
        let start = before.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        start..bytes[end..].iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| end + at + 1)
    }
}

impl Diagnostics {
    pub(crate) fn new(sources: Vec<Source>, mut errors: Vec<Diagnostic>) -> Self {
        errors.sort_by_key(|error| error.span.start);
        let cut_short = errors.len() > limits::ERRORS;
        errors.truncate(limits::ERRORS);
        Diagnostics { sources, errors, cut_short }
    }

    pub fn errors(&self) -> &[Diagnostic] {
        &self.errors
    }

    /// The line and column of one of [`Diagnostics::errors`], both from 1.
    pub fn position(&self, error: &Diagnostic) -> (usize, usize) {
        let source = self.source(&error.span);
        source.line_and_column(source.own(&error.span).start)
    }

    /// What the file of an error is called.
    pub fn origin(&self, error: &Diagnostic) -> &str {
        &self.source(&error.span).origin
    }

    fn source(&self, span: &Span) -> &Source {
        &self.sources[self.sources.partition_point(|source| source.start <= span.start) - 1]
    }

    /// Each error starts with `error:`. `color` adds a terminal's escape codes.
    pub fn render(&self, color: bool) -> String {
        let renderer = if color { Renderer::styled() } else { Renderer::plain() };
        let mut parts: Vec<_> =
            self.errors.iter().map(|error| renderer.render(&[self.group(error)])).collect();
        if self.cut_short {
            parts.push(format!("Only the first {} errors are shown.", limits::ERRORS));
        }
        parts.join("\n\n")
    }

    fn group<'a>(&'a self, error: &'a Diagnostic) -> Group<'a> {
        let (mut group, source) =
            (Group::with_title(Level::ERROR.primary_title(&error.message)), self.source(&error.span));
        let span = source.own(&error.span);
        let near = error.related.as_ref().filter(|(other, _)| self.source(other).start == source.start);
        let mut near = near.map(|(other, label)| (source.own(other), *label));
        let lines = source.lines_around(&span, near.as_ref().map_or(&span, |(other, _)| other));
        if source.text.is_empty() {
            group = group.element(Origin::path(&source.origin));
        } else if lines.len() > SNIPPET_BYTES {
            let (line, column) = self.position(error);
            (group, near) =
                (group.element(Origin::path(&source.origin).line(line).char_column(column)), None);
        } else {
            let within = |span: &Span| span.start - lines.start..span.end - lines.start;
            let related =
                near.iter().map(|(span, label)| AnnotationKind::Context.span(within(span)).label(*label));
            let snippet = Snippet::source(&source.text[lines.clone()])
                .line_start(source.line_and_column(lines.start).0)
                .path(&source.origin);
            group = group.element(
                snippet.annotation(AnnotationKind::Primary.span(within(&span))).annotations(related),
            );
        }
        group = group.elements(error.related.iter().filter(|_| near.is_none()).map(|(span, label)| {
            let other = self.source(span);
            let (line, column) = other.line_and_column(other.own(span).start);
            let file =
                if other.start == source.start { String::new() } else { format!("{}, ", other.origin) };
            Level::NOTE.message(format!("{label}: {file}line {line}, column {column}"))
        }));
        group.elements(error.help.iter().map(|help| Level::HELP.message(help)))
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(false))
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\n{self}")
    }
}

impl std::error::Error for Diagnostics {}

/// The candidate that `word` is most likely a slip for.
pub(crate) fn near_miss<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let word = word.to_lowercase();
    let slips = (word.len() / 3).max(1);
    let alike = candidates.iter().filter(|candidate| candidate.len().abs_diff(word.len()) <= slips);
    let scored = alike
        .take(NEAR_MISS_WORK / (word.len() + slips).saturating_pow(2))
        .map(|&candidate| (strsim::osa_distance(&word, &candidate.to_lowercase()), candidate));
    if let Some((distance, best)) = scored.min_by_key(|&(distance, _)| distance)
        && distance <= slips
        && distance < word.len()
    {
        return Some(best);
    }
    // `vocab_size` for `vocab`, `num_heads` for `heads`.
    let parts: BTreeSet<_> = word.split('_').collect();
    candidates.iter().copied().find(|candidate| parts.contains(candidate))
}

/// The near miss if there is one, or else what there is to choose from.
pub(crate) fn suggest(word: &str, candidates: &[&str]) -> String {
    match near_miss(word, candidates) {
        Some(meant) => format!("did you mean `{meant}`?"),
        None if candidates.is_empty() => "there is nothing to choose from here".into(),
        None => format!("use {}", one_of(candidates)),
    }
}

/// "`a`, `b` or `c`".
pub(crate) fn one_of<T: fmt::Display>(choices: &[T]) -> String {
    const SHOWN: usize = 16;
    let mut words: Vec<_> = choices.iter().take(SHOWN).map(|choice| format!("`{choice}`")).collect();
    if choices.len() > SHOWN {
        words.push(format!("one of {} others", choices.len() - SHOWN));
    }
    match words.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => words.concat(),
    }
}
