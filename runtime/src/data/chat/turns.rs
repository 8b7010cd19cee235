//! Finds the assistant's turns in a chat's text, in time that is linear in their number.
//!
//! A turn starts where the generation prompt for it would end. That prompt is rendered from the few messages before the
//! turn alone, and is laid over the whole text at the mark of the last of them.

use std::ops::Range;

use minijinja::Value;

use super::dialect::Spelled;
use super::marks::{Marked, Marker};
use super::{ChatFormat, common_prefix};

pub(super) struct Rendering<'a> {
    pub(super) format: &'a ChatFormat,
    pub(super) spelled: &'a [Spelled<'a>],
    pub(super) variables: Value,
    pub(super) clock: i64,
}

/// The messages with their marks, and what they render to as the prompt of the last one.
pub(super) struct Skeleton {
    marker: Marker,
    messages: Vec<Value>,
    prompt: Marked,
    /// For each message, the last marked one before it, and the last from the user.
    anchors: Vec<[Option<usize>; 2]>,
}

impl Rendering<'_> {
    pub(super) fn text(&self, messages: &[Value], prompt: bool) -> Result<String, String> {
        self.format.template.text(messages, &self.variables, prompt, self.clock)
    }

    /// Refuses a chat of which the template drops a message. `messages` ends with the last turn.
    pub(super) fn skeleton(&self, messages: &[Value], prompt: &str) -> Result<Skeleton, String> {
        let (marker, last) = (Marker::unlike(prompt), messages.len() - 1);
        let (mut marked, mut anchors, mut anchor) = (Vec::new(), Vec::new(), [None; 2]);
        let is_marked = |at: usize| {
            let source = self.spelled[at].source;
            !(source.is_assistant() || at == 0 && source.role == "system" && source.text().trim().is_empty())
        };
        for (at, (message, spelled)) in messages.iter().zip(self.spelled).enumerate() {
            anchors.push(anchor);
            marked.push(match is_marked(at) {
                true => Value::from_serialize(marker.mark(at, &spelled.value, &self.format.closers.all)),
                false => message.clone(),
            });
            // A template may move a system prompt anywhere.
            let role = spelled.value["role"].as_str().unwrap_or_default();
            anchor[0] = if is_marked(at) && role != "system" { Some(at) } else { anchor[0] };
            anchor[1] = if role == "user" { Some(at) } else { anchor[1] };
        }
        let prompt = marker.read(&if last == 0 { prompt.into() } else { self.text(&marked[..last], true)? });
        if let Some(at) = (0..last).find(|&at| is_marked(at) && prompt.place(at).is_none()) {
            let source = self.spelled[at].source;
            return Err(format!(
                "the chat template drops `{}`, a message from `{}`; change the chat, or give another template with \
                 --chat-template",
                source.place, source.role
            ));
        }
        Ok(Skeleton { marker, messages: marked, prompt, anchors })
    }

    /// What the last turn adds to its prompt, where the template writes the rest otherwise once that turn is there.
    pub(super) fn last_turn(&self, skeleton: &Skeleton) -> Result<String, String> {
        let last = skeleton.messages.len() - 1;
        let (whole, [anchor, _]) =
            (skeleton.marker.read(&self.text(&skeleton.messages, false)?), skeleton.anchors[last]);
        let (prompt, whole) =
            skeleton.prompt.from(anchor).zip(whole.from(anchor)).ok_or_else(|| self.lost(last))?;
        Ok(whole[self.after_prompt(prompt, whole)..].into())
    }

    /// The bytes of `prompt` that each turn before the last takes, with its message's index.
    pub(super) fn earlier_turns(
        &self,
        skeleton: &Skeleton,
        prompt: &str,
    ) -> Result<Vec<(usize, Range<usize>)>, String> {
        let (marked, last) = (&skeleton.prompt, skeleton.messages.len() - 1);
        let mut starts = Vec::new();
        for at in (0..last).filter(|&at| self.spelled[at].source.is_assistant()) {
            starts.push((at, self.start(skeleton, at).ok_or_else(|| self.lost(at))?));
        }
        let (mut turns, mut cursor, is_same) = (Vec::new(), 0, marked.text == prompt);
        for (number, &(at, [from, start])) in starts.iter().enumerate() {
            let next = starts.get(number + 1).map_or(usize::MAX, |(_, [_, next])| *next);
            let region = marked.text.get(start..marked.next_after(start.max(from + 1) - 1).min(next));
            let length =
                region.and_then(|region| self.length(skeleton, at, region)).ok_or_else(|| self.lost(at))?;
            // Where a mark has changed what the template writes, the turn is found again with the words before it.
            if !is_same {
                cursor +=
                    prompt[cursor..].find(&marked.text[from..start + length]).ok_or_else(|| self.lost(at))?;
            }
            let start = if is_same { start } else { cursor + start - from };
            turns.push((at, start..start + length));
            if starts.get(number + 1).is_some_and(|(_, [next, _])| *next != from) {
                cursor = start + length;
            }
        }
        Ok(turns)
    }

    /// Where the words before turn `at` start, and where it does.
    fn start(&self, skeleton: &Skeleton, at: usize) -> Option<[usize; 2]> {
        let (marked, [anchor, _]) = (&skeleton.prompt, skeleton.anchors[at]);
        let Some(anchor) = anchor else {
            let prompt =
                self.text(&skeleton.messages[..at], true).map(|text| skeleton.marker.read(&text).text);
            let start = match prompt {
                Ok(prompt) if marked.text.starts_with(&prompt) => prompt.len(),
                _ => marked.text.find(self.spelled[at].words.trim())?,
            };
            return Some([start; 2]);
        };
        let (prompt, from) = (self.nearby(skeleton, at, false)?, marked.place(anchor)?);
        let has_system = (anchor..at).any(|between| self.spelled[between].value["role"] == "system");
        let limit = if has_system { marked.text.len() } else { marked.next_after(from) };
        Some([from, from + self.after_prompt(prompt.from(Some(anchor))?, &marked.text[from..limit])])
    }

    fn length(&self, skeleton: &Skeleton, at: usize, region: &str) -> Option<usize> {
        let closers = &self.format.closers;
        // A turn that calls tools may end with a token of its own.
        let alone = || self.nearby(skeleton, at, true).map(|marked| marked.text);
        let with_calls = (!self.spelled[at].source.calls.is_empty()).then(alone).flatten();
        closers.length(region, with_calls.as_ref().and_then(|text| closers.last_token(text)), false).or_else(
            || {
                // With no closer, it ends as it does when it is the last.
                let text = with_calls.or_else(alone)?;
                let ending = &text[text.char_indices().rev().take(8).last()?.0..];
                Some(region.rfind(ending)? + ending.len())
            },
        )
    }

    /// Whether the words of turn `at` are shown when it is the last.
    pub(super) fn shows_when_last(&self, skeleton: &Skeleton, at: usize) -> bool {
        let marked = self.nearby(skeleton, at, true);
        let text = marked.as_ref().and_then(|marked| marked.from(skeleton.anchors[at][0]));
        text.is_some_and(|text| super::find_words(text, self.spelled[at].words).is_some())
    }

    /// The prompt of turn `at`, or the text up to its end, from only the messages that a template needs before it.
    fn nearby(&self, skeleton: &Skeleton, at: usize, with_turn: bool) -> Option<Marked> {
        let ([anchor, user], messages, end) =
            (skeleton.anchors[at], &skeleton.messages, at + usize::from(with_turn));
        let mut first = anchor.unwrap_or(0);
        if anchor != user {
            // A result needs its call.
            first = (0..first).rfind(|&before| self.spelled[before].source.is_assistant()).unwrap_or(0);
        }
        let system = (self.spelled[0].value["role"] == "system").then_some(0);
        let before = system.into_iter().chain(user).filter(|&before| before < first);
        let few: Vec<_> = before.chain(first..end).map(|at| messages[at].clone()).collect();
        let text = self.text(&few, !with_turn).or_else(|_| self.text(&messages[..end], !with_turn));
        Some(skeleton.marker.read(&text.ok()?))
    }

    /// How much of `whole` is `prompt`. They start alike, but the prompt may add to a message or open the reasoning.
    fn after_prompt(&self, mut prompt: &str, whole: &str) -> usize {
        let (header, mut at) = (&self.format.stops.header, 0);
        loop {
            let mut shared = common_prefix(prompt, &whole[at..]);
            // Two tags that start alike are not shared.
            let tag =
                prompt[..shared].rfind('<').filter(|&tag| !prompt[tag..shared].contains(['>', ' ', '\n']));
            shared = tag.filter(|_| prompt[shared..].contains('>')).unwrap_or(shared);
            (prompt, at) = (&prompt[shared..], at + shared);
            match (prompt.find(header), whole[at..].find(header)) {
                (Some(ours), Some(theirs)) if !header.is_empty() => {
                    (prompt, at) = (&prompt[ours + header.len()..], at + theirs + header.len());
                }
                _ => return at,
            }
        }
    }

    fn lost(&self, at: usize) -> String {
        format!(
            "cannot tell where the chat template puts `{}`: it drops or merges that message or one beside it; change \
             the chat, or mark the template with {{% generation %}} tags",
            self.spelled[at].source.place
        )
    }
}
