//! A sample's text, a piece at a time. No piece ends inside a character, or holds what may yet become a stop string.

use shardwright_runtime::{Result, Tokenizer};

/// Some tokenizers drop a text's first space, so a few tokens before the new ones are decoded with them.
const CONTEXT: usize = 4;

pub struct Pieces {
    /// The first `known` have been turned into text.
    tokens: Vec<u32>,
    known: usize,
    held: String,
    /// The bytes of the text that have been given out.
    pub sent: usize,
}

impl Pieces {
    pub fn after(prompt: &[u32]) -> Self {
        let tokens = prompt[prompt.len().saturating_sub(CONTEXT)..].to_vec();
        Pieces { known: tokens.len(), tokens, held: String::new(), sent: 0 }
    }

    pub fn push(&mut self, token: u32, tokenizer: &Tokenizer, stops: &[String]) -> Result<String> {
        self.tokens.push(token);
        let (before, whole) =
            (tokenizer.decode(&self.tokens[..self.known])?, tokenizer.decode(&self.tokens)?);
        if !whole.ends_with(char::REPLACEMENT_CHARACTER) {
            let alone = || tokenizer.decode(&self.tokens[self.known..]);
            self.held += &whole.strip_prefix(&before).map_or_else(alone, |new| Ok(new.into()))?;
            self.tokens.drain(..self.known.min(self.tokens.len().saturating_sub(CONTEXT)));
            self.known = self.tokens.len();
        }
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let free = starts
            .find(|&at| stops.iter().any(|stop| stop.starts_with(&self.held[at..])))
            .unwrap_or(self.held.len());
        self.sent += free;
        Ok(self.held.drain(..free).collect())
    }
}
