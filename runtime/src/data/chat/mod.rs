//! A chat's text as the model meets it: the prompt that the template gives for the last turn at inference, then that turn
//! as the model would write it, ending in a token that stops it. Whatever the template would lose is refused.

mod dialect;
mod endings;
mod marks;
mod turns;

use std::ops::Range;

use minijinja::Value;

use self::dialect::{CLOSE, Dialect, OPEN, Reasoning, Spelled};
pub(super) use self::endings::Closers;
use self::endings::{End, Stops};
use self::turns::Rendering;
use super::record::Chat;
use super::template::Template;

/// The variables with which templates turn reasoning on.
const THINKING: [&str; 2] = ["enable_thinking", "thinking"];

pub(super) struct ChatFormat {
    pub(super) template: Template,
    pub(super) closers: Closers,
    dialect: Dialect,
    stops: Stops,
}

#[derive(Default)]
pub(super) struct Rendered {
    pub(super) text: String,
    /// The bytes of the assistant's turns, in order, each with the factor on its loss.
    pub(super) turns: Vec<(Range<usize>, f32)>,
    /// Where the last turn's prompt ends.
    pub(super) prompt: usize,
    /// The template has no token to stop at, so the end of sequence follows the text, as part of the last turn.
    pub(super) needs_eos: bool,
    /// Earlier turns of which the template shows the answer and not the reasoning.
    pub(super) hidden_reasoning: u64,
    pub(super) unused: Vec<String>,
}

impl ChatFormat {
    pub(super) fn new(template: Template, added_tokens: &[String], eos: Option<&str>) -> Self {
        let (dialect, closers) = (Dialect::of(&template), Closers::of(&template, added_tokens, eos));
        let stops = Stops::of(&template, &dialect, &closers, eos);
        Self { template, closers, dialect, stops }
    }

    /// Empty if turns end in the end of sequence for want of a token of their own.
    pub(super) fn stop_tokens(&self) -> &[String] {
        &self.stops.tokens
    }

    /// The text that asks for the assistant's next turn, or for its last one again if the chat ends with that.
    pub(super) fn prompt(&self, chat: &Chat, clock: i64, unused: &mut Vec<String>) -> Result<String, String> {
        let variables = Value::from_serialize(self.dialect.variables(&self.template, chat, unused));
        let mut spelled = self.dialect.spell(&chat.messages)?;
        spelled.pop_if(|last| last.source.is_assistant());
        let messages: Vec<_> = spelled.iter().map(|message| Value::from_serialize(&message.value)).collect();
        self.template.text(&messages, &variables, true, clock)
    }

    pub(super) fn render(&self, chat: &Chat, clock: i64) -> Result<Rendered, String> {
        let mut rendered = Rendered::default();
        let mut variables = self.dialect.variables(&self.template, chat, &mut rendered.unused);
        let spelled = self.dialect.spell(&chat.messages)?;
        let last = chat.messages.iter().rposition(|message| message.weight > 0.0);
        let last = last.or(chat.messages.iter().rposition(|message| message.is_assistant())).unwrap_or(0);
        let answer = &spelled[last];
        let mut messages: Vec<_> =
            spelled.iter().map(|message| Value::from_serialize(&message.value)).collect();
        if self.dialect.reasoning == Reasoning::Stripped && answer.source.calls.is_empty() {
            let mut value = answer.value.clone();
            value["content"] = answer.words.into();
            messages[last] = Value::from_serialize(value);
        }

        let mut rendering = Rendering {
            format: self,
            spelled: &spelled,
            variables: Value::from_serialize(&variables),
            clock,
        };
        let prompt_of = |rendering: &Rendering| match rendering.text(&messages[..last], true) {
            // Few templates take an empty chat.
            Err(_) if last == 0 => {
                let whole = rendering.text(&messages[..1], false)?;
                Ok(whole[..whole.rfind(answer.words.trim()).unwrap_or(0)].to_owned())
            }
            prompt => prompt,
        };
        let mut prompt = prompt_of(&rendering)?;
        let forbids_reasoning =
            |prompt: &str| !answer.reasoning.is_empty() && prompt.trim_end().ends_with(CLOSE);
        if forbids_reasoning(&prompt) && !THINKING.iter().any(|key| variables.contains_key(*key)) {
            variables.extend(THINKING.map(|key| (key.into(), true.into())));
            rendering.variables = Value::from_serialize(&variables);
            prompt = prompt_of(&rendering)?;
        }
        if forbids_reasoning(&prompt) {
            return Err(format!("`{}` has reasoning, but the chat turns thinking off", answer.source.place));
        }

        let skeleton = rendering.skeleton(&messages[..=last], &prompt)?;
        let whole = self.template.render(&messages[..=last], &rendering.variables, false, clock)?;
        let (whole, blocks) =
            if self.template.marks_generation { self.closers.blocks(&whole)? } else { (whole, Vec::new()) };
        let answers: Vec<_> = (0..=last).filter(|&at| chat.messages[at].is_assistant()).collect();
        if !blocks.is_empty() && blocks.len() != answers.len() {
            return by_blocks_alone(&spelled[..=last], whole, blocks, rendered);
        }
        let (mut turn, earlier, start) = match (whole.strip_prefix(&prompt), blocks.split_last()) {
            (Some(turn), Some((own, earlier))) => {
                (turn.into(), answers.iter().copied().zip(earlier.to_vec()).collect(), own.start)
            }
            (Some(turn), None) => (turn.into(), rendering.earlier_turns(&skeleton, &prompt)?, 0),
            (None, _) => (rendering.last_turn(&skeleton)?, rendering.earlier_turns(&skeleton, &prompt)?, 0),
        };

        for (at, mut range) in earlier {
            let (message, text) = (&spelled[at], with_opening(&prompt, &range));
            let shows_words = find_words(text, message.words).is_some();
            if find_calls(text, message).is_none()
                || !(shows_words || rendering.shows_when_last(&skeleton, at))
            {
                return Err(dropped(message));
            }
            if !shows_words || find_words(text, message.reasoning).is_none() {
                rendered.hidden_reasoning += 1;
                // The empty tags that are left would teach the model to skip its reasoning.
                range.start +=
                    prompt.get(range.clone()).and_then(empty_tags).map_or(0, |at| at + CLOSE.len());
            }
            rendered.turns.push((range, message.source.weight));
        }

        self.add_reasoning(&prompt, &mut turn, answer);
        let opening = with_opening(&prompt, &(prompt.len()..prompt.len()));
        let words = find_all(&turn, answer)
            .or_else(|| Some(find_all(&[opening, &turn].concat(), answer)?.saturating_sub(opening.len())))
            .ok_or_else(|| dropped(answer))?;
        let end = self.stops.end(&self.closers, &mut turn, words, !answer.source.calls.is_empty());
        let length = if let End::Stopped(length) = end { length } else { turn.len() };
        (rendered.prompt, rendered.needs_eos) = (prompt.len(), matches!(end, End::Open));
        rendered.turns.push((start.max(prompt.len())..prompt.len() + length, answer.source.weight));
        rendered.text = prompt + &turn;

        // What follows is not trained, so it stays only where it changes nothing before it.
        if last + 1 < messages.len() && !rendered.needs_eos {
            let kept = &rendered.text[..rendered.prompt + length];
            if let Some(text) = rendering.text(&messages, false).ok().filter(|text| text.starts_with(kept)) {
                rendered.text = text;
            }
        }
        Ok(rendered)
    }

    /// Writes the reasoning that the template strips, and closes the tag that its prompt leaves open.
    fn add_reasoning(&self, prompt: &str, turn: &mut String, answer: &Spelled) {
        let is_open = self.dialect.reasoning != Reasoning::Unknown && prompt.trim_end().ends_with(OPEN);
        let reasoning = if self.dialect.reasoning == Reasoning::Stripped { answer.reasoning } else { "" };
        match empty_tags(turn) {
            Some(at) => turn.insert_str(at, reasoning),
            None if reasoning.is_empty() && turn.contains(CLOSE) => {}
            _ if is_open => turn.insert_str(0, &format!("{reasoning}\n{CLOSE}\n\n")),
            _ if !reasoning.is_empty() => *turn = dialect::tagged(reasoning, turn),
            _ => {}
        }
    }
}

/// Where the closing tag is, in a turn that starts with no reasoning between its tags.
fn empty_tags(turn: &str) -> Option<usize> {
    turn.find(CLOSE).filter(|&at| ["", OPEN].contains(&turn[..at].trim()))
}

/// For a template whose `{% generation %}` blocks are not one to a turn.
fn by_blocks_alone(
    spelled: &[Spelled],
    text: String,
    blocks: Vec<Range<usize>>,
    rendered: Rendered,
) -> Result<Rendered, String> {
    let mut cursor = 0;
    for message in spelled.iter().filter(|message| message.source.is_assistant()) {
        if message.source.weight != 1.0 {
            return Err(format!(
                "the chat template does not mark one {{% generation %}} block for each answer, so `{}` cannot be \
                 left out or weighted",
                message.source.place
            ));
        }
        cursor += find_all(&text[cursor..], message).ok_or_else(|| dropped(message))?;
    }
    Ok(Rendered { text, turns: blocks.into_iter().map(|block| (block, 1.0)).collect(), ..rendered })
}

fn dropped(message: &Spelled) -> String {
    format!(
        "the chat template drops some of the text or the calls of `{}`; change the chat, or give another template \
         with --chat-template",
        message.source.place
    )
}

/// A turn with the few bytes before it, since a prompt may supply its first words.
fn with_opening<'a>(text: &'a str, turn: &Range<usize>) -> &'a str {
    let start = (turn.start.saturating_sub(16)..turn.start).find(|&at| text.is_char_boundary(at));
    text.get(start.unwrap_or(turn.start)..turn.end).unwrap_or_default()
}

/// Where the last of all that the message says ends in `text`, if all of it is there.
fn find_all(text: &str, message: &Spelled) -> Option<usize> {
    let reasoning = find_words(text, message.reasoning)?;
    let words = find_words(&text[reasoning..], message.words).map(|end| reasoning + end);
    Some(words.or_else(|| find_words(text, message.words))?.max(reasoning).max(find_calls(text, message)?))
}

fn find_calls(text: &str, message: &Spelled) -> Option<usize> {
    let mut calls = message.source.calls.iter();
    calls.try_fold(0, |cursor, call| Some(cursor + find_words(&text[cursor..], &call.name)?))
}

/// Templates trim and replace white space, and some write a text as JSON.
fn find_words(text: &str, words: &str) -> Option<usize> {
    let end = |text: &str, word: &str| Some(text.find(word)? + word.len());
    end(text, words.trim()).or_else(|| {
        words.split_whitespace().try_fold(0, |cursor, word| {
            let escaped =
                || end(&text[cursor..], serde_json::Value::from(word).to_string().trim_matches('"'));
            Some(cursor + end(&text[cursor..], word).or_else(escaped)?)
        })
    })
}

/// The length in bytes of the characters that both texts start with.
pub(super) fn common_prefix(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum()
}
