//! A chosen and a rejected answer to one prompt. Where no prompt is given, it is what the two start with.

use serde_json::Value;

use super::fields::{Fields, text};
use super::message::Message;
use super::{Body, Reader, as_messages, ids};
use crate::data::chat::common_prefix;

pub(in crate::data) const SIDES: [&str; 2] = ["chosen", "rejected"];

impl Reader<'_> {
    pub(super) fn pair(&mut self) -> Result<Vec<Body>, String> {
        let sides = as_messages(SIDES.map(|key| self.fields.take(key).unwrap_or_default()));
        if sides.iter().any(|side| side.get("input_ids").is_some()) {
            let side = |(key, side): (&str, Value)| {
                let Value::Object(object) = side else {
                    return Err(format!("`{key}` needs `input_ids` too"));
                };
                let mut fields = Fields { object };
                let example = ids::example(&mut fields, &mut Fields::default(), self.task)
                    .map_err(|cause| format!("`{key}`: {cause}"))?;
                self.unused.extend(fields.unused().into_iter().map(|unused| format!("{key}.{unused}")));
                Ok(Body::Tokens(example))
            };
            return SIDES.into_iter().zip(sides).map(side).collect();
        }
        self.refuse_token_keys()?;
        let is_chat = ["instruction", "conversations", "messages", "system", "tools"]
            .iter()
            .any(|k| self.fields.has(k))
            || self.fields.object.get("prompt").is_some_and(Value::is_array);
        match &sides {
            [Value::String(chosen), Value::String(rejected)] if !is_chat => {
                let prompt = self.fields.text("prompt")?.filter(|prompt| !prompt.is_empty());
                self.text_pair(prompt, [chosen, rejected])
            }
            _ => self.chat_pair(sides),
        }
    }

    fn text_pair(&self, prompt: Option<String>, sides: [&str; 2]) -> Result<Vec<Body>, String> {
        let (prompt, skip) = match &prompt {
            Some(prompt) => (prompt.as_str(), 0),
            None => {
                // The word in which they part belongs to the answers, with the space before it.
                let shared = &sides[0][..common_prefix(sides[0], sides[1])];
                let end = shared
                    .rfind([' ', '\n'])
                    .map_or(0, |at| at + usize::from(shared[at..].starts_with('\n')));
                if end == 0 {
                    return Err(
                        "`chosen` and `rejected` share no start, and there is no `prompt`; name its column, \
                                as in --columns prompt=question"
                            .into(),
                    );
                }
                (&shared[..end], end)
            }
        };
        Ok(sides
            .map(|side| Body::Completion { prompt: prompt.into(), completion: side[skip..].into() })
            .into())
    }

    fn chat_pair(&mut self, sides: [Value; 2]) -> Result<Vec<Body>, String> {
        let setting = self.setting()?;
        let read = |(key, side): (&str, Value)| match side {
            Value::Array(_) | Value::Object(_) => setting.context.messages(key, side),
            _ => Ok(vec![Message::new(key, "assistant", text(key, side)?)]),
        };
        let mut sides: Vec<_> = SIDES.into_iter().zip(sides).map(read).collect::<Result<_, _>>()?;
        if !sides.iter().all(|side| side.iter().any(Message::is_assistant)) {
            return Err("`chosen` and `rejected` each need a message with the role `assistant`".into());
        }
        let are_whole = sides.iter().all(|side| !side[0].is_assistant());
        let mut shared = 0;
        if are_whole {
            let answer = sides.iter().filter_map(|side| side.iter().rposition(Message::is_assistant)).min();
            let same = sides[0].iter().zip(&sides[1]).take_while(|(a, b)| a.says_the_same(b)).count();
            shared = same.min(answer.unwrap_or(0));
        }
        let given = match self.fields.object.get("prompt") {
            // Data sets repeat the question beside whole chats.
            Some(Value::String(prompt)) if are_whole => {
                if sides[0].iter().any(|message| message.content == *prompt) {
                    self.fields.take("prompt");
                }
                Vec::new()
            }
            Some(Value::Array(_)) => self.prompt(&setting)?,
            _ if are_whole => Vec::new(),
            _ => self.prompt(&setting)?,
        };
        if given.is_empty() && !are_whole {
            return Err(
                "`chosen` and `rejected` hold only answers, and there is no `prompt`; name its column, \
                        as in --columns prompt=question"
                    .into(),
            );
        }
        for side in &mut sides {
            let repeats =
                side.len() > given.len() && given.iter().zip(&*side).all(|(a, b)| a.says_the_same(b));
            let prompt = if repeats { shared.max(given.len()) } else { given.len() + shared };
            side.splice(..0, given.iter().filter(|_| !repeats).cloned());
            side[..prompt].iter_mut().for_each(|message| message.weight = 0.0);
        }
        sides.into_iter().map(|messages| setting.chat(messages)).collect()
    }

    /// The messages before an answer, from whichever key has them.
    fn prompt(&mut self, setting: &super::Setting) -> Result<Vec<Message>, String> {
        if self.fields.has("instruction") {
            return self.instruction();
        }
        let Some(key) = ["prompt", "conversations", "messages"].into_iter().find(|key| self.fields.has(key))
        else {
            return Ok(Vec::new());
        };
        match self.fields.take(key).unwrap_or_default() {
            Value::String(prompt) if key == "prompt" => Ok(vec![Message::new(key, "user", prompt)]),
            list => {
                let mut messages = setting.context.messages(key, list)?;
                // A whole chat beside the pair ends with one of its answers.
                messages.pop_if(|last| key != "prompt" && last.is_assistant());
                Ok(messages)
            }
        }
    }
}
