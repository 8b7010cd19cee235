//! Values: arithmetic, paths, calls and lists. Inside brackets, and after an operator, a value may
//! go on over several lines.

use nom::Parser;
use nom::branch::alt;
use nom::character::complete::{char, digit1, one_of};
use nom::combinator::{not, opt};
use nom::sequence::{preceded, terminated};

use super::token::{Context, Parsed, blank, fail, inline};
use super::{Argument, Expr, Index, Kind, Name, Number, Path, Segment};

/// Each comes before any that is its start.
const COMPARISONS: [&str; 6] = ["<=", "<", ">=", ">", "==", "!="];

impl<'a> Context<'a> {
    pub fn value(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        self.require("a value", input, self.comparison(input))
    }

    fn comparison(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        let (rest, left) = self.sum(input)?;
        let Some(symbol) = COMPARISONS.into_iter().find(|symbol| inline(rest).starts_with(symbol)) else {
            return Ok((rest, left));
        };
        let after = &inline(rest)[symbol.len()..];
        let (rest, right) = self.require("a value", inline(after), self.sum(blank(after)))?;
        Ok((
            rest,
            Expr { kind: Kind::Compare(symbol, Box::new([left, right])), span: self.span(input, rest) },
        ))
    }

    /// Binds to the right, and more tightly than a sign before it.
    fn power(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        let (rest, base) = self.atom(input)?;
        if inline(rest).starts_with("**") {
            return fail(self.expected("an operator", inline(rest)).help("a power is written with `^`"));
        }
        let Some(after) = inline(rest).strip_prefix('^') else { return Ok((rest, base)) };
        let (rest, exponent) =
            self.require("a value", inline(after), self.deeper(input)?.power(blank(after)))?;
        Ok((rest, Expr { kind: Kind::Power(Box::new([base, exponent])), span: self.span(input, rest) }))
    }

    fn sum(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        self.chain(input, "+-", |context, input| context.chain(input, "*/", Self::power))
    }

    fn chain(
        self,
        input: &'a str,
        operators: &str,
        operand: fn(Self, &'a str) -> Parsed<'a, Expr<'a>>,
    ) -> Parsed<'a, Expr<'a>> {
        let (mut rest, first) = operand(self, input)?;
        let mut others = Vec::new();
        // `//` is left for the error that says how comments are written.
        let mut operator = opt(terminated(one_of(operators), not(char('/'))));
        while let (after, Some(operator)) = operator.parse(inline(rest))? {
            let (after, next) = self.require("a value", inline(after), operand(self, blank(after)))?;
            others.push((operator, next));
            rest = after;
        }
        if others.is_empty() {
            return Ok((rest, first));
        }
        Ok((rest, Expr { kind: Kind::Chain(Box::new(first), others), span: self.span(input, rest) }))
    }

    fn atom(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        let (rest, kind) = alt((
            |input| self.quantity(input),
            (|input| self.string(input)).map(Kind::String),
            |input| self.call_or_path(input),
            (|input| self.bracketed(input, '[', ']', Self::sum)).map(Kind::List),
            |input| self.negation(input),
            |input| self.parenthesized(input),
        ))
        .parse(input)?;
        Ok((rest, Expr { kind, span: self.span(input, rest) }))
    }

    /// What stands between a section's key and its brace.
    pub fn label(self, input: &'a str) -> Parsed<'a, Expr<'a>> {
        let string = (|input| self.string(input)).map(Kind::String);
        let (rest, kind) = alt((string, |input| self.call_or_path(input))).parse(input)?;
        Ok((rest, Expr { kind, span: self.span(input, rest) }))
    }

    fn quantity(self, input: &'a str) -> Parsed<'a, Kind<'a>> {
        let (rest, number) = self.number(input)?;
        // Wrong units such as `MB` are taken too, so that the checker can name the right one.
        let is_unit = |text: &str| text == "B" || (matches!(text.len(), 2 | 3) && text.ends_with(['B', 'b']));
        match self.name(inline(rest)) {
            Ok((rest, unit)) if is_unit(unit.text) => Ok((rest, Kind::Bytes(number, unit))),
            _ => Ok((rest, Kind::Number(number))),
        }
    }

    fn negation(self, input: &'a str) -> Parsed<'a, Kind<'a>> {
        let rest = inline(char('-').parse(input)?.0);
        let (rest, operand) = self.require("a value", rest, self.deeper(input)?.power(rest))?;
        Ok((rest, Kind::Negate(Box::new(operand))))
    }

    fn parenthesized(self, input: &'a str) -> Parsed<'a, Kind<'a>> {
        let (rest, _) = char('(').parse(input)?;
        let (rest, inner) = self.deeper(input)?.value(blank(rest))?;
        match blank(rest).strip_prefix(')') {
            Some(rest) => Ok((rest, inner.kind)),
            None if blank(rest).starts_with(',') => {
                fail(self.expected("`)`", blank(rest)).help("a list is written in square brackets"))
            }
            None => fail(self.expected("`)`", inline(rest)).related(self.next_token(input), "opened here")),
        }
    }

    fn call_or_path(self, input: &'a str) -> Parsed<'a, Kind<'a>> {
        let (rest, path) = self.path(input)?;
        if path.word().is_none() || !inline(rest).starts_with('(') {
            return Ok((rest, Kind::Path(path)));
        }
        let (rest, arguments) = self.bracketed(inline(rest), '(', ')', Self::argument)?;
        Ok((rest, Kind::Call(path.whole, arguments)))
    }

    fn argument(self, input: &'a str) -> Parsed<'a, Argument<'a>> {
        let equals = |input| (char('='), not(char('='))).parse(inline(input));
        let (rest, name) = opt(terminated(|input| self.name(input), equals)).parse(input)?;
        let (rest, value) = if name.is_some() { self.value(blank(rest))? } else { self.comparison(rest)? };
        Ok((rest, Argument { name, value }))
    }

    /// Elements between brackets, separated by commas; a last comma is allowed.
    fn bracketed<T>(
        self,
        input: &'a str,
        open: char,
        close: char,
        element: fn(Self, &'a str) -> Parsed<'a, T>,
    ) -> Parsed<'a, Vec<T>> {
        let (mut rest, _) = char(open).parse(input)?;
        let inner = self.deeper(input)?;
        let mut elements = Vec::new();
        loop {
            rest = blank(rest);
            if let Some(rest) = rest.strip_prefix(close) {
                return Ok((rest, elements));
            }
            let (after, next) = match element(inner, rest) {
                Err(nom::Err::Error(_)) => {
                    return fail(self.expected(&format!("a value or `{close}`"), rest));
                }
                other => other?,
            };
            elements.push(next);
            rest = match blank(after).strip_prefix(',') {
                Some(rest) => rest,
                None if blank(after).starts_with(close) => after,
                None => {
                    let error = self.expected(&format!("`,` or `{close}`"), inline(after));
                    return fail(error.related(self.next_token(input), "opened here"));
                }
            };
        }
    }

    pub fn path(self, input: &'a str) -> Parsed<'a, Path<'a>> {
        let (mut rest, first) = self.segment(input)?;
        let mut segments = vec![first];
        while let (after, Some(next)) = opt(preceded(char('.'), |input| self.segment(input))).parse(rest)? {
            segments.push(next);
            rest = after;
        }
        let span = self.span(input, rest);
        Ok((rest, Path { segments, whole: Name { text: self.text(&span), span } }))
    }

    fn segment(self, input: &'a str) -> Parsed<'a, Segment<'a>> {
        let (rest, name) = self.name(input)?;
        let (rest, index) =
            opt(alt((|input| self.index(input), |input| self.dotted_index(input)))).parse(rest)?;
        Ok((rest, Segment { name, index: index.map(Box::new) }))
    }

    /// `layers.3` for `layers[3]`, so that a parameter's name is a selector.
    fn dotted_index(self, input: &'a str) -> Parsed<'a, Index<'a>> {
        let (rest, index) =
            preceded(char('.'), digit1.map_opt(|digits: &str| digits.parse().ok())).parse(input)?;
        Ok((
            rest,
            Index::At(Expr { kind: Kind::Number(Number::Whole(index)), span: self.span(&input[1..], rest) }),
        ))
    }

    fn index(self, input: &'a str) -> Parsed<'a, Index<'a>> {
        let (rest, _) = char('[').parse(input)?;
        let inner = self.deeper(input)?;
        let mut bound = opt(|input| inner.sum(input));
        let (rest, start) = bound.parse(inline(rest))?;
        let (rest, index) = match (inline(rest).strip_prefix(".."), start) {
            (Some(rest), start) => {
                bound.parse(inline(rest)).map(|(rest, end)| (rest, Index::Range(start, end)))?
            }
            (None, Some(at)) => (rest, Index::At(at)),
            (None, None) => return fail(self.expected("an index or a range", inline(rest)).help(RANGES)),
        };
        match inline(rest).strip_prefix(']') {
            Some(rest) => Ok((rest, index)),
            None => fail(self.expected("`]`", inline(rest)).help(RANGES)),
        }
    }
}

const RANGES: &str = "write `layers[3]`, `layers[2..6]`, `layers[..2]` or `layers[-2..]`";
