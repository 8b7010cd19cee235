//! How a template ends the assistant's turns, and which tokens therefore stop the model.

use std::ops::Range;

use serde_json::{Value, json};

use super::common_prefix;
use super::dialect::{Dialect, OPEN, WORDS, probe, question};
use crate::data::template::{GENERATION_END, GENERATION_START, Template};

/// What ends a turn that others follow.
pub(in crate::data) struct Closers {
    /// The tokenizer's added tokens, among which are the ends of turn.
    added_tokens: Vec<String>,
    pub(in crate::data) all: Vec<String>,
    /// What the template writes after an answer's words: at the end of the chat, and before the user's reply.
    last: String,
    pub(in crate::data) glue: String,
}

impl Closers {
    pub(super) fn of(template: &Template, added_tokens: &[String], eos: Option<&str>) -> Self {
        let after_answer = |next: Option<&str>| {
            let roles = ["assistant"].into_iter().chain(next);
            let later = roles.map(|role| json!({"role": role, "content": WORDS[1]}));
            let text = probe(template, &[question()].into_iter().chain(later).collect::<Vec<_>>(), false)?;
            Some(text.split(WORDS[1]).nth(1)?.to_owned())
        };
        let [last, glue, tool] =
            [None, Some("user"), Some("tool")].map(|n| after_answer(n).unwrap_or_default());
        let added_tokens = added_tokens.iter().filter(|token| !token.trim().is_empty()).cloned().collect();
        let mut closers = Self { added_tokens, all: Vec::new(), last, glue };
        let Self { last, glue, .. } = &closers;

        let mut all: Vec<_> =
            [last, glue, &tool].into_iter().filter_map(|t| closers.first_token(t)).cloned().collect();
        // The answer may have a closing token of its own, ahead of the one that stops generation.
        all.extend(eos.and_then(|eos| Some(through(glue, eos)?.to_owned())));
        if all.is_empty() {
            // A base model's tokenizer may spell the end of turn in ordinary tokens.
            let shared = &last[..common_prefix(last, glue)];
            all.push(if shared.trim().is_empty() { shared } else { shared.trim_end() }.to_owned());
        }
        all.retain(|closer| !closer.is_empty());
        closers.all = all;
        closers
    }

    fn first_token(&self, text: &str) -> Option<&String> {
        let text = text.trim_start();
        self.added_tokens.iter().filter(|token| text.starts_with(*token)).max_by_key(|token| token.len())
    }

    pub(in crate::data) fn last_token(&self, text: &str) -> Option<&String> {
        let text = text.trim_end();
        self.added_tokens.iter().filter(|token| text.ends_with(*token)).max_by_key(|token| token.len())
    }

    /// The length of the turn that starts `region`, which runs up to the next message's words.
    pub(in crate::data) fn length(&self, region: &str, own: Option<&String>, is_last: bool) -> Option<usize> {
        let closers = self.all.iter().chain(own);
        // Plain closers, such as a line break, also occur in the next header, so that is taken off first.
        match region.strip_suffix(&self.glue).filter(|_| !is_last) {
            Some(words) => Some(
                words.len() + closers.filter_map(|c| Some(through(&self.glue, c)?.len())).max().unwrap_or(0),
            ),
            None => closers.filter_map(|closer| Some(region.rfind(closer)? + closer.len())).max(),
        }
    }

    /// The text, and the template's own `{% generation %}` blocks, each with an end of turn that was left just outside it.
    pub(in crate::data) fn blocks(&self, marked: &str) -> Result<(String, Vec<Range<usize>>), String> {
        let mut parts = marked.split(GENERATION_START);
        let (mut text, mut turns) = (parts.next().unwrap_or_default().to_owned(), Vec::new());
        for part in parts {
            let (turn, rest) =
                part.split_once(GENERATION_END).ok_or("the chat template nests {% generation %} blocks")?;
            let closed = self.all.iter().any(|closer| turn.trim_end().ends_with(closer));
            let closer = self.all.iter().filter(|_| !closed).find_map(|closer| {
                rest.find(closer).filter(|&at| rest[..at].trim().is_empty()).map(|at| at + closer.len())
            });
            turns.push(text.len()..text.len() + turn.len() + closer.unwrap_or(0));
            text.extend([turn, rest]);
        }
        if turns.is_empty() {
            return Err("the chat template's {% generation %} blocks cover nothing of this chat".into());
        }
        Ok((text, turns))
    }
}

/// What ends the last turn.
#[derive(Default)]
pub(super) struct Stops {
    /// The added tokens at which the model stops. With none, it is taught the end of sequence.
    pub(super) tokens: Vec<String>,
    /// What to write after an answer, and after calls, that the template leaves open.
    after: [Option<String>; 2],
    /// A token that closes each call, and not the turn.
    bracket: Option<String>,
    /// The generation prompt, less any opening of the reasoning.
    pub(super) header: String,
}

/// Where the last turn ends.
pub(super) enum End {
    /// After this many bytes, the last of which are a token that stops the model.
    Stopped(usize),
    /// It was given such a token, and so ends with its text.
    Added,
    /// It ends with its text, and the end-of-sequence token must follow.
    Open,
}

impl Stops {
    pub(super) fn of(template: &Template, dialect: &Dialect, closers: &Closers, eos: Option<&str>) -> Self {
        let text = |later: &[Value], prompt| {
            probe(template, &[&[question()], later].concat(), prompt).unwrap_or_default()
        };
        let after = |before: &str, whole: String| whole[common_prefix(before, &whole)..].to_owned();
        let prompt = text(&[], true);
        let header = after(&text(&[], false), prompt.clone());
        let header = header.split(OPEN).next().unwrap_or_default().trim().into();
        let mut stops = Self { header, ..Self::default() };

        let Closers { last, glue, .. } = closers;
        let earliest = last.char_indices().find_map(|(at, _)| closers.first_token(&last[at..]));
        let own = eos.filter(|eos| last.contains(eos) && glue.contains(eos)).or(earliest.map(String::as_str));
        // Some models stop at the token that opens the next message.
        let next_opener = |stops: &mut Self, following: &str| {
            let token = closers.first_token(following)?;
            stops.tokens.push(token.clone());
            through(following, token).map(String::from)
        };
        let calls = dialect.probe_calls(1).map(|call| (text(&call[..1], false), text(&call, false)));
        let Some(own) = own else {
            if last.trim().is_empty() {
                stops.after[0] = next_opener(&mut stops, glue);
                let answered = calls.map(|(call, answered)| after(call.trim_end(), answered));
                stops.after[1] = answered.and_then(|following| next_opener(&mut stops, &following));
            }
            return stops;
        };
        stops.tokens.push(own.into());
        stops.after = [Some(own.into()), Some(own.into())];
        let turn = calls.map(|(call, _)| after(&prompt, call)).filter(|turn| !turn.contains(own));
        if let Some(token) = turn.and_then(|turn| closers.last_token(&turn)) {
            let twice = dialect.probe_calls(2).map(|calls| after(&prompt, text(&calls[..1], false)));
            match twice.filter(|twice| twice.matches(token).count() > 1) {
                Some(twice) => {
                    let ending = twice.rsplit(token).next().and_then(|ending| through(ending, own));
                    (stops.bracket, stops.after[1]) =
                        (Some(token.clone()), Some(ending.unwrap_or(own).into()));
                }
                None => stops.tokens.push(token.clone()),
            }
        }
        stops
    }

    /// Makes the last turn end in a token that stops the model. Its own words take up the first `words` bytes.
    pub(super) fn end(&self, closers: &Closers, turn: &mut String, words: usize, has_calls: bool) -> End {
        let stopped =
            self.tokens.iter().filter_map(|token| Some(turn[words..].rfind(token)? + token.len())).max();
        // A template's variables may choose another token to end calls with.
        let is_closed = self.after[0].as_ref().is_some_and(|after| closers.last.contains(after.as_str()));
        let other = || closers.last_token(turn).filter(|&token| Some(token) != self.bracket.as_ref());
        let other = || (has_calls && is_closed && other().is_some()).then(|| turn.trim_end().len());
        if let Some(length) = stopped.map(|length| words + length).or_else(other) {
            return End::Stopped(length);
        }
        match &self.after[usize::from(has_calls)] {
            Some(after) => {
                turn.truncate(turn.strip_suffix(&closers.last).map_or(turn.len(), str::len).max(words));
                *turn += after;
                End::Added
            }
            None => {
                let closed = closers.length(&turn[words..], None, true);
                turn.truncate(closed.map_or(turn.len(), |length| words + length));
                End::Open
            }
        }
    }
}

/// `text` up to the end of the first `token` in it.
fn through<'a>(text: &'a str, token: &str) -> Option<&'a str> {
    Some(&text[..text.find(token)? + token.len()])
}
