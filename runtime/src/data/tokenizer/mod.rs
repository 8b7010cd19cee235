//! A model's own tokenizer and chat template, as transformers would apply them.

mod files;
mod windows;
mod words;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

pub use self::files::TokenizerChanges;
use self::files::{Files, TOKENIZER};
use self::windows::Token;
pub(super) use self::windows::failed;
use self::words::Words;
use super::chat::{ChatFormat, Rendered};
use super::template::Template;
use crate::{Error, Example, ModelFolder, Result};

/// A model's tokenizer, with its chat template. Clones share one copy.
#[derive(Clone)]
pub struct Tokenizer(Arc<TokenizerParts>);

struct TokenizerParts {
    files: Files,
    bos: Option<u32>,
    eos: Option<u32>,
    /// What the tokenizer itself adds before a text, and after it.
    around: [Vec<u32>; 2],
    /// The ids of the added tokens, at which a text falls into parts that are tokenized apart.
    separators: HashSet<u32>,
    /// An error here matters only once there is a chat to render.
    chat: Result<ChatFormat, String>,
    tool_chat: Option<Result<ChatFormat, String>>,
    words: Option<Words>,
    vocab_needed: usize,
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

impl Tokenizer {
    /// Reads the model's `tokenizer.json`, special tokens and chat template. `None` if it has no `tokenizer.json`.
    pub fn load(folder: &ModelFolder) -> Result<Option<Self>> {
        Self::load_with(folder, &TokenizerChanges::new())
    }

    /// As [`Self::load`], with another chat template or more tokens. No file is written.
    pub fn load_with(folder: &ModelFolder, changes: &TokenizerChanges) -> Result<Option<Self>> {
        let Some(path) = folder.file(TOKENIZER)? else { return Ok(None) };
        let files = Files::read(folder, &path, changes)?;
        let Files { tokenizer, special, templates, .. } = &files;
        let [bos_token, eos_token] =
            ["bos_token", "eos_token"].map(|key| special.get(key).and_then(Value::as_str));
        let [bos, eos] = [bos_token, eos_token].map(|token| tokenizer.token_to_id(token?));

        let added = tokenizer.get_added_tokens_decoder();
        let texts: Vec<_> = added.values().map(|token| token.content.clone()).collect();
        let format =
            |source: &str| Template::new(source, special).map(|t| ChatFormat::new(t, &texts, eos_token));
        let chat = templates.default.as_deref().map(format).unwrap_or_else(|| {
            Err(format!(
                "{folder} has no chat template; give it one with --chat-template, which takes a file or an \
                 instruction-tuned model"
            ))
        });
        let tool_chat = templates.tool_use.as_deref().map(format);
        if let Some(cause) = chat.as_ref().err().filter(|_| files.changed.contains_key("chat_template.jinja"))
        {
            return Err(Error::Request(cause.clone()));
        }

        // Many models have a padding token past their last row, which no text needs.
        let is_spare = |id: &u32| {
            let is_written = |token: &str| templates.texts().any(|text| text.contains(token));
            added.get(id).is_some_and(|token| token.special && !is_written(&token.content))
                && ![bos, eos].contains(&Some(*id))
                && !files.added_ids.contains(id)
        };
        let vocabulary = tokenizer.get_vocab(true);
        let words = Words::of(tokenizer, &vocabulary);
        let highest = vocabulary.into_values().filter(|id| !is_spare(id)).max();
        let vocab_needed = highest.map_or(0, |id| id as usize + 1);

        let around = around(tokenizer).map_err(|cause| Error::file(&path, cause))?;
        let separators = added.into_keys().collect();
        Ok(Some(Self(Arc::new(TokenizerParts {
            files,
            bos,
            eos,
            around,
            separators,
            chat,
            tool_chat,
            words,
            vocab_needed,
        }))))
    }

    /// The ids of `text`, with whatever the tokenizer itself adds, such as a beginning-of-sequence token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_text(text, false).map_err(Error::Request)?.tokens().to_vec())
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let tokenizer = self.inner();
        match tokenizer.get_decoder() {
            Some(_) => tokenizer.decode(ids, false).map_err(|cause| Error::Request(failed(cause))),
            None => Ok(ids.iter().filter_map(|&id| tokenizer.id_to_token(id)).collect()),
        }
    }

    /// The least vocabulary of a model that can use this tokenizer.
    pub fn vocab_needed(&self) -> usize {
        self.0.vocab_needed
    }

    /// The ids that [`TokenizerChanges`] made, of which the model's weights know nothing.
    pub fn added_ids(&self) -> &[u32] {
        &self.0.files.added_ids
    }

    /// By name, the files that must replace the model's own for others to get the tokens that this gives.
    pub fn changed_files(&self) -> BTreeMap<String, Vec<u8>> {
        self.0.files.changed.clone()
    }

    /// The tokens that end the assistant's turns in training, at which generation must stop. Empty with no template.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids = Vec::new();
        for format in self.formats() {
            let own = format.stop_tokens().iter().filter_map(|token| self.inner().token_to_id(token));
            for id in own.chain(self.0.eos.filter(|_| format.stop_tokens().is_empty())) {
                ids.extend(Some(id).filter(|id| !ids.contains(id)));
            }
        }
        ids
    }

    /// The ids that begin and end a sequence.
    pub(crate) fn bos_and_eos(&self) -> [Option<u32>; 2] {
        [self.0.bos, self.0.eos]
    }

    pub(super) fn inner(&self) -> &tokenizers::Tokenizer {
        &self.0.files.tokenizer
    }

    /// `tokenizer.json` as it stands, and whether the template for tools has a file of its own.
    pub(super) fn as_saved(&self) -> (&tokenizers::Tokenizer, bool) {
        (self.0.files.as_saved.as_ref().unwrap_or(self.inner()), self.0.files.templates.has_tool_file)
    }

    fn formats(&self) -> impl Iterator<Item = &ChatFormat> {
        self.0.chat.iter().chain(self.0.tool_chat.iter().flatten())
    }

    pub(super) fn format(&self, has_tools: bool) -> Result<&ChatFormat, String> {
        self.0
            .tool_chat
            .as_ref()
            .filter(|_| has_tools)
            .unwrap_or(&self.0.chat)
            .as_ref()
            .map_err(String::clone)
    }

    pub(super) fn reads_clock(&self) -> bool {
        self.formats().any(|format| format.template.reads_clock)
    }

    /// With nothing added at either end.
    fn tokens(&self, text: &str) -> Result<Vec<Token>, String> {
        match &self.0.words {
            Some(words) => words.tokens(self.inner(), text),
            None => windows::tokens(self.inner(), text),
        }
    }

    pub(super) fn ids(&self, text: &str) -> Result<Vec<u32>, String> {
        Ok(self.tokens(text)?.iter().map(|token| token.id).collect())
    }

    pub(super) fn encode_text(&self, text: &str, append_eos: bool) -> Result<Example, String> {
        let mut ids = self.ids(text)?;
        self.enclose(&mut ids, text, append_eos);
        Ok(Example::new(ids))
    }

    /// With the tokenizer's own start, and no end.
    pub(super) fn encode_prompt(&self, text: &str) -> Result<Vec<u32>, String> {
        let (before, ids) = (&self.0.around[0], self.ids(text)?);
        Ok(if ids.starts_with(before) { ids } else { [&before[..], &ids].concat() })
    }

    pub fn has_chat_template(&self) -> bool {
        self.0.chat.is_ok()
    }

    /// The tokens of the two texts joined. Targets start with the first token that reaches into the completion.
    pub(super) fn encode_completion(
        &self,
        prompt: &str,
        completion: &str,
        append_eos: bool,
    ) -> Result<Example, String> {
        let text = [prompt, completion].concat();
        let tokens = self.tokens(&text)?;
        let in_prompt = tokens.iter().rposition(|token| (1..=prompt.len()).contains(&(token.end as usize)));
        let mut ids = tokens.iter().map(|token| token.id).collect();
        let before = self.enclose(&mut ids, &text, append_eos);
        let first = in_prompt.map_or(0, |last| before + last + 1);
        // The model writes nothing after the token that stops it.
        let end = if self.is_ended(&text) { text.trim_end().len() } else { usize::MAX };
        let is_after =
            |at: usize| tokens.get(at.wrapping_sub(before)).is_some_and(|token| token.start as usize >= end);
        Ok(Example::new(ids).weighted(|at| f32::from(at >= first && !is_after(at))))
    }

    /// Adds the start and the end that a text lacks; a rendered chat has its own. Returns the count of ids put in front.
    fn enclose(&self, ids: &mut Vec<u32>, text: &str, append_eos: bool) -> usize {
        let [before, after] = &self.0.around;
        let before = if ids.starts_with(before) { &[][..] } else { before };
        ids.splice(..0, before.iter().copied());
        if !self.is_ended(text) {
            ids.extend(after);
            ids.extend(self.0.eos.filter(|eos| append_eos && !text.is_empty() && ids.last() != Some(eos)));
        }
        before.len()
    }

    fn is_ended(&self, text: &str) -> bool {
        let eos = self.0.eos.and_then(|id| self.inner().id_to_token(id));
        self.formats().flat_map(ChatFormat::stop_tokens).chain(&eos).any(|end| text.trim_end().ends_with(end))
    }

    /// The tokens that overlap the assistant's turns are targets.
    pub(super) fn encode_chat(&self, chat: &Rendered) -> Result<Example, String> {
        let mut tokens = self.tokens(&chat.text)?;
        let answer = self.part_at_prompt(&mut tokens, &chat.text, chat.prompt)?;
        let mut turns = chat.turns.iter().filter(|(turn, _)| !turn.is_empty()).peekable();
        let weight = |(at, token): (usize, &Token)| {
            let (start, end) = (token.start as usize, token.end as usize);
            while turns.next_if(|(turn, _)| turn.end <= start).is_some() {}
            let overlaps = |turn: &std::ops::Range<usize>| turn.start < end.max(start + 1);
            let turn =
                turns.peek().filter(|(turn, _)| overlaps(turn) && (at >= answer || turn.start < chat.prompt));
            turn.map_or(0.0, |(_, weight)| *weight)
        };
        let mut weights: Vec<_> = tokens.iter().enumerate().map(weight).collect();
        let mut ids: Vec<_> = tokens.iter().map(|token| token.id).collect();
        if chat.needs_eos {
            ids.push(self.0.eos.ok_or(
                "neither the chat template nor the tokenizer has a token that ends a turn, so the model could not \
                 learn to stop; name the template's with --add-tokens",
            )?);
            weights.push(chat.turns.last().map_or(0.0, |(_, weight)| *weight));
        }
        Ok(Example::new(ids).weighted(|at| weights[at]))
    }

    /// At inference the prompt is tokenized alone, so no token may join its end to the answer. Returns its count of tokens.
    fn part_at_prompt(&self, tokens: &mut Vec<Token>, text: &str, prompt: usize) -> Result<usize, String> {
        let is_separator =
            |token: &Token| token.end as usize <= prompt && self.0.separators.contains(&token.id);
        let (first, start) = match tokens.iter().rposition(is_separator) {
            Some(at) if tokens[at].end as usize == prompt => return Ok(at + 1),
            Some(at) => (at, tokens[at].start as usize),
            None => (0, 0),
        };
        let alone = self.ids(&text[start..prompt])?;
        let count = first + alone.len();
        if tokens.get(first..count).is_some_and(|joined| joined.iter().map(|token| token.id).eq(alone)) {
            return Ok(count);
        }
        tokens.truncate(first);
        tokens.extend(shifted(self.tokens(&text[start..prompt])?, 0, start));
        // Some tokenizers put a space in front of a text. A character that joins nothing takes it, and is dropped.
        let lead = if text[prompt..].starts_with(char::is_whitespace) { "0" } else { "\n" };
        let (own, led) = (self.ids(lead)?, self.tokens(&[lead, &text[prompt..]].concat())?);
        tokens.extend(match led.iter().map(|token| token.id).take(own.len()).eq(own.iter().copied()) {
            true => shifted(led[own.len()..].into(), lead.len(), prompt),
            false => shifted(self.tokens(&text[prompt..])?, 0, prompt),
        });
        Ok(count)
    }
}

/// With their bytes counted as if `from` were `to`.
fn shifted(tokens: Vec<Token>, from: usize, to: usize) -> impl Iterator<Item = Token> {
    let shift = move |byte: u32| ((byte as usize).saturating_sub(from) + to) as u32;
    tokens.into_iter().map(move |token| Token { start: shift(token.start), end: shift(token.end), ..token })
}

fn around(tokenizer: &tokenizers::Tokenizer) -> Result<[Vec<u32>; 2], String> {
    let text =
        tokenizers::Encoding::from_tokens(vec![tokenizers::Token::new(u32::MAX, "a".into(), (0, 1))], 0);
    let enclosed = tokenizer.post_process(text, None, true).map_err(failed)?;
    let mut sides = enclosed.get_ids().split(|&id| id == u32::MAX).map(<[u32]>::to_vec);
    Ok([sides.next().unwrap_or_default(), sides.next().unwrap_or_default()])
}
