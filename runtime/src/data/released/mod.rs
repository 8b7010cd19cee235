//! The tokens that version 0.1.0 made of a record. A run that it started goes on with them, since its place in the data
//! counts the pieces that they were split into. Nothing here may change, and no new run comes here.

mod chat;
mod record;

use serde_json::Value;
use shardwright_plan::task::Task;
use tokenizers::Encoding;

use self::record::{Chat, Record};
use super::Tokenizer;
use super::tokenizer::failed;
use crate::{Example, IGNORE};

pub(super) struct Released<'a> {
    pub(super) tokenizer: Result<&'a Tokenizer, String>,
    pub(super) append_eos: bool,
    pub(super) clock: i64,
}

impl Released<'_> {
    /// One, or a pair.
    pub(super) fn examples(&self, record: Value, task: &Task) -> Result<Vec<Example>, String> {
        Ok(match Record::parse(record, task)? {
            Record::Pair(pair) => pair.into(),
            Record::Tokens(example) => vec![example],
            Record::Text(text) => vec![self.text(&text)?],
            Record::Completion { prompt, completion } => vec![self.completion(&prompt, &completion)?],
            Record::Chat(chat) => vec![self.chat(&chat)?],
        })
    }

    pub(super) fn text(&self, text: &str) -> Result<Example, String> {
        Ok(Example::new(self.encode(text)?.1))
    }

    fn encode(&self, text: &str) -> Result<(Encoding, Vec<u32>), String> {
        let tokenizer = self.tokenizer.clone()?;
        let encoding = tokenizer.as_saved().0.encode(text, true).map_err(failed)?;
        let (mut ids, [_, eos]) = (encoding.get_ids().to_vec(), tokenizer.bos_and_eos());
        ids.extend(eos.filter(|eos| self.append_eos && !text.is_empty() && ids.last() != Some(eos)));
        Ok((encoding, ids))
    }

    fn completion(&self, prompt: &str, completion: &str) -> Result<Example, String> {
        let (encoding, ids) = self.encode(&[prompt, completion].concat())?;
        // What the tokenizer adds at either end has the offsets (0, 0).
        let in_prompt = |&(_, end): &(usize, usize)| (1..=prompt.len()).contains(&end);
        let masked = encoding.get_offsets().iter().rposition(in_prompt).map_or(0, |last| last + 1);
        Ok(Example::new(ids).weighted(|at| f32::from(at >= masked)))
    }

    fn chat(&self, chat: &Chat) -> Result<Example, String> {
        let tokenizer = self.tokenizer.clone()?;
        let (as_saved, has_tool_file) = tokenizer.as_saved();
        let format = tokenizer.format(chat.variables.contains_key("tools") && !has_tool_file)?;
        let (text, turns) = chat::render(format, chat, self.clock)?;
        let encoding = as_saved.encode(text, false).map_err(failed)?;
        let mut turns = turns.iter().filter(|turn| !turn.is_empty()).peekable();
        let label = |(&id, &(start, end)): (&u32, &(usize, usize))| {
            while turns.next_if(|turn| turn.end <= start).is_some() {}
            if turns.peek().is_some_and(|turn| turn.start < end.max(start + 1)) { id as i32 } else { IGNORE }
        };
        let labels: Vec<_> = encoding.get_ids().iter().zip(encoding.get_offsets()).map(label).collect();
        Ok(Example::new(encoding.get_ids()).with_labels(labels))
    }
}
