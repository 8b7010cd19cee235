//! Lays a spec's text out in one style. Only blanks change: comments, line breaks and the spelling of numbers stay.

const INDENT: &str = "  ";

/// `source` has no syntax error.
pub(crate) fn format(source: &str) -> String {
    // For each open bracket, the depth of the line that opened it.
    let mut open: Vec<usize> = Vec::new();
    let mut lines: Vec<(String, Option<&str>)> = Vec::new();
    let (source, mut previous) = (source.replace("\r\n", "\n"), "");
    for line in source.split(['\n', '\r']) {
        let (tokens, comment) = tokens(line);
        let continues =
            matches!(previous, "+" | "-" | "*" | "/" | "^" | "=" | "<" | "<=" | ">" | ">=" | "==" | "!=");
        let depth = match (open.last(), tokens.first()) {
            (Some(&depth), Some((")" | "]" | "}", _))) => depth,
            (outer, _) => outer.map_or(0, |depth| depth + 1) + usize::from(continues),
        };
        let (mut code, mut after_sign) = (INDENT.repeat(depth), false);
        for (at, &(token, spaced)) in tokens.iter().enumerate() {
            if at > 0 && !after_sign && is_apart(previous, token, spaced) {
                code.push(' ');
            }
            code.push_str(token);
            match token {
                "(" | "[" | "{" => open.push(depth),
                ")" | "]" | "}" => drop(open.pop()),
                _ => {}
            }
            (after_sign, previous) = (token == "-" && !ends_value(previous), token);
        }
        match (tokens.is_empty(), comment) {
            (true, Some(comment)) => lines.push((code + comment, None)),
            (true, None) if lines.last().is_none_or(|(code, _)| code.is_empty()) => {}
            (true, None) => lines.push((String::new(), None)),
            (false, comment) => lines.push((code, comment)),
        }
    }
    lines.pop_if(|(code, _)| code.is_empty());

    // The comments at the ends of neighbouring lines start in one column.
    let mut text = String::new();
    for run in lines.chunk_by(|a, b| a.1.is_some() && b.1.is_some()) {
        let width =
            run.iter().map(|(code, _)| code.chars().count()).filter(|&width| width <= 100).max().unwrap_or(0);
        for (code, comment) in run {
            text +=
                &comment.map_or_else(|| format!("{code}\n"), |comment| format!("{code:width$} {comment}\n"));
        }
    }
    text
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

fn ends_value(token: &str) -> bool {
    token.ends_with(|c| c != '.' && (is_word(c) || matches!(c, ')' | ']' | '"')))
}

fn is_apart(left: &str, right: &str, spaced: bool) -> bool {
    match (left, right) {
        ("(" | "[", _) | (_, ")" | "]" | ",") | ("{", "}") => false,
        _ if left.ends_with('.') || right.starts_with('.') => false,
        (_, "(") => !ends_value(left),
        // Without a blank, it is an index.
        (_, "[") => spaced || !ends_value(left),
        _ => true,
    }
}

/// A line's tokens, each with whether a blank stood before it, and its comment.
fn tokens(line: &str) -> (Vec<(&str, bool)>, Option<&str>) {
    let (mut tokens, mut rest) = (Vec::new(), line);
    loop {
        let text = rest.trim_start();
        let word = |from: usize| text[from..].find(|c| !is_word(c)).map_or(text.len(), |end| from + end);
        let length = match text.chars().next() {
            None => return (tokens, None),
            Some('#') => return (tokens, Some(text.trim_end())),
            Some('"') => text[1..].find('"').map_or(text.len(), |end| end + 2),
            Some('<' | '>' | '=' | '!') if text[1..].starts_with('=') => 2,
            Some(c) if is_word(c) => {
                let mut end = word(0);
                while is_before_exponent(&text[..end]) && text[end..].starts_with(['+', '-']) {
                    end = word(end + 1);
                }
                end
            }
            Some(c) => c.len_utf8(),
        };
        tokens.push((&text[..length], text.len() < rest.len()));
        rest = &text[length..];
    }
}

/// Whether a word ends in a number and its `e`, as `1.5e` does.
fn is_before_exponent(word: &str) -> bool {
    let last = word.rsplit('.').next().unwrap_or(word);
    last.starts_with(|c: char| c.is_ascii_digit()) && last.ends_with(['e', 'E'])
}

/// The text in the one style, with its comments. Only its syntax must be right.
pub fn format_checked(origin: &str, source: &str) -> Result<String, crate::Diagnostics> {
    let source = super::include::first(origin, source)?;
    let errors = super::parse(&source.text, 0).errors;
    if errors.is_empty() {
        Ok(format(&source.text))
    } else {
        Err(crate::Diagnostics::new(vec![source], errors))
    }
}
