//! Remembers the tokens of words. Most of the tokenizer's time goes to taking a text apart, and most words recur.
//!
//! It serves a byte-level tokenizer none of whose tokens reaches from a word into the space after it. A text then has
//! the tokens of its words, each with the space before it.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use serde_json::json;

use super::windows::{self, Token};

/// Each thread keeps the first so many words that it meets, of up to so many bytes.
const KEPT: usize = 1 << 16;
const LONGEST_BYTES: usize = 48;
const SAMPLE: &str = "It's 12345 o'clock,  so\n\n  f(x) = \"é\"; CamelCase 7 \t. End ";

type Known = HashMap<Box<str>, Box<[Token]>>;

pub(super) struct Words(Vec<Mutex<Known>>);

impl Words {
    /// `None` if the tokenizer must see a text whole.
    pub(super) fn of(tokenizer: &tokenizers::Tokenizer, vocabulary: &HashMap<String, u32>) -> Option<Self> {
        let normalizer = json!(tokenizer.get_normalizer());
        let keeps_text =
            normalizer.is_null() || normalizer["type"] == "NFC" || normalizer["normalizers"] == json!([]);
        let is_byte_level = json!(tokenizer.get_pre_tokenizer()).to_string().contains("\"ByteLevel\"");
        let joins_words = |token: &String| {
            let mut pairs = token.chars().zip(token.chars().skip(1));
            pairs.any(|(last, next)| last.is_ascii_graphic() && matches!(next, ' ' | 'Ġ'))
        };
        let takes_space = tokenizer.get_added_tokens_decoder().values().any(|token| token.rstrip);
        if !keeps_text || !is_byte_level || takes_space || vocabulary.keys().any(joins_words) {
            return None;
        }
        let words = Self((0..=rayon::current_num_threads()).map(|_| Mutex::default()).collect());
        let ids = |tokens: Vec<Token>| tokens.iter().map(|token| token.id).collect::<Vec<_>>();
        (words.tokens(tokenizer, SAMPLE).map(ids) == windows::tokens(tokenizer, SAMPLE).map(ids))
            .then_some(words)
    }

    pub(super) fn tokens(&self, tokenizer: &tokenizers::Tokenizer, text: &str) -> Result<Vec<Token>, String> {
        windows::check_length(text)?;
        let thread = rayon::current_thread_index().map_or(0, |index| index + 1) % self.0.len();
        let mut known = self.0[thread].lock().unwrap_or_else(PoisonError::into_inner);
        let is_gap = |bytes: &[u8]| bytes[0].is_ascii_graphic() && bytes[1] == b' ';
        let gaps =
            text.as_bytes().windows(2).enumerate().filter(|(_, bytes)| is_gap(bytes)).map(|(at, _)| at + 1);
        let (mut all, mut start) = (Vec::new(), 0);
        for end in gaps.chain([text.len()]) {
            let (word, by) = (&text[start..end], start as u32);
            let placed = |token: &Token| Token { id: token.id, start: token.start + by, end: token.end + by };
            if let Some(tokens) = known.get(word) {
                all.extend(tokens.iter().map(placed));
            } else {
                let tokens = windows::tokens(tokenizer, word)?;
                all.extend(tokens.iter().map(placed));
                if known.len() < KEPT && word.len() <= LONGEST_BYTES {
                    known.insert(word.into(), tokens.into());
                }
            }
            start = end;
        }
        Ok(all)
    }
}
