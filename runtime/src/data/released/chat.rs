//! Finds the assistant's turns in a chat that is rendered whole, as version 0.1.0 did.
//!
//! A turn starts where the generation prompt for it would end, and ends with its end-of-turn token. Templates
//! rewrite history (they drop earlier reasoning, merge tool results, move the system prompt), so the rendering of
//! the first few messages need not be a prefix of the whole. Where it is not, a mark placed in a neighbouring
//! message shows which part of the whole belongs to that message.

use std::ops::Range;

use minijinja::Value;
use serde_json::Value as Json;

use super::record::{Chat, is_assistant};
use crate::data::chat::{ChatFormat, common_prefix};

const MARK: &str = "\u{fdd0}\u{fdd3}";

/// The chat's text, and the bytes of each assistant's turn after its prompt, in order.
pub(super) fn render(
    format: &ChatFormat,
    chat: &Chat,
    clock: i64,
) -> Result<(String, Vec<Range<usize>>), String> {
    let mut rendering = Rendering {
        format,
        source: &chat.messages,
        messages: chat.messages.iter().map(Value::from_serialize).collect(),
        variables: Value::from_serialize(&chat.variables),
        clock,
        whole: String::new(),
    };
    rendering.whole = rendering.text(&rendering.messages, false)?;
    if format.template.marks_generation {
        let (text, mut turns) = format.closers.blocks(&rendering.whole)?;
        let answers = |messages: &[Json]| messages.iter().filter(|message| is_assistant(message)).count();
        let in_prompt = answers(&chat.messages[..chat.prompt]);
        if in_prompt > 0 && turns.len() != answers(&chat.messages) {
            return Err("the chat template does not mark one {% generation %} block for each answer".into());
        }
        return Ok((text, turns.split_off(in_prompt)));
    }
    let turns = (chat.prompt..chat.messages.len()).filter(|&at| is_assistant(&chat.messages[at]));
    let lost = |at| format!("cannot tell where the chat template puts `messages[{at}]`");
    let turns = turns.map(|at| rendering.turn(at).ok_or_else(|| lost(at))).collect::<Result<_, _>>()?;
    Ok((rendering.whole, turns))
}

/// Where a mark goes in a message's content. The middle is for templates that look at how content starts or ends.
enum Spot {
    Front,
    Middle,
    End,
}

struct Rendering<'a> {
    format: &'a ChatFormat,
    source: &'a [Json],
    messages: Vec<Value>,
    variables: Value,
    clock: i64,
    whole: String,
}

impl Rendering<'_> {
    fn text(&self, messages: &[Value], prompt: bool) -> Result<String, String> {
        self.format.template.render(messages, &self.variables, prompt, self.clock)
    }

    fn turn(&self, at: usize) -> Option<Range<usize>> {
        let start = self.start(at)?;
        let is_last = at + 1 == self.source.len();
        let limit = if is_last { self.whole.len() } else { self.content_start(at + 1)? };
        let region = self.whole.get(start..limit)?;

        let closed = self.format.closers.length(region, self.call_closer(at), is_last);
        let length =
            closed.or(is_last.then_some(region.len())).or_else(|| self.unclosed_length(at, start))?;
        Some(start..start + length)
    }

    /// A turn that calls tools may end with a token of its own.
    fn call_closer(&self, at: usize) -> Option<&String> {
        self.source[at].get("tool_calls")?;
        let text = self.text(&self.messages[..=at], false).ok()?;
        self.format.closers.last_token(&text)
    }

    /// For a turn with no closer: the length that it has when it is the last.
    fn unclosed_length(&self, at: usize, start: usize) -> Option<usize> {
        let text = self.text(&self.messages[..=at], false).ok()?;
        self.whole.starts_with(&text).then(|| text.len().checked_sub(start))?
    }

    /// Where the model's own text begins in the assistant's message `at`.
    fn start(&self, at: usize) -> Option<usize> {
        let Some(previous) = at.checked_sub(1) else { return self.marked_start(at) };
        let prompt = self.text(&self.messages[..at], true).ok()?;
        if self.whole.starts_with(&prompt) {
            return Some(prompt.len());
        }
        // What follows the previous message's words is the same in the prompt and in the whole, up to the turn.
        let start = self.with_mark(previous, [Spot::End, Spot::Middle]).find_map(|messages| {
            let (prompt, whole) = (self.text(&messages[..at], true).ok()?, self.text(&messages, false).ok()?);
            let (prompt, whole) = (prompt.rsplit_once(MARK)?.1, whole.rsplit_once(MARK)?.1);
            self.whole.strip_suffix(&whole[common_prefix(prompt, whole)..]).map(str::len)
        });
        start.or_else(|| self.marked_start(at))
    }

    /// Where the words of message `at` begin, after its header.
    fn content_start(&self, at: usize) -> Option<usize> {
        if is_assistant(&self.source[at]) { self.start(at) } else { self.marked_start(at) }
    }

    fn marked_start(&self, at: usize) -> Option<usize> {
        self.with_mark(at, [Spot::Front, Spot::Middle]).find_map(|messages| {
            let text = self.text(&messages, false).ok()?;
            let before = text.split_once(MARK)?.0;
            // Content that is not a string loses the quote that the mark would have had.
            let shared = common_prefix(before, &self.whole);
            before[shared..].trim().trim_matches(['"', '\'']).is_empty().then_some(shared)
        })
    }

    /// The messages with a mark in the content of one, for each spot in turn.
    fn with_mark(&self, at: usize, spots: [Spot; 2]) -> impl Iterator<Item = Vec<Value>> {
        spots.into_iter().map(move |spot| {
            let mut message = self.source[at].clone();
            let content = match message.pointer_mut("/content/0/text") {
                Some(first_part) => first_part,
                None => &mut message["content"],
            };
            let text = content.as_str().unwrap_or_default();
            let (front, back) = match spot {
                Spot::Front => ("", text),
                Spot::Middle => {
                    text.split_at(text.chars().take(text.chars().count() / 2).map(char::len_utf8).sum())
                }
                Spot::End => (text, ""),
            };
            *content = [front, MARK, back].concat().into();
            let mut messages = self.messages.clone();
            messages[at] = Value::from_serialize(&message);
            messages
        })
    }
}
