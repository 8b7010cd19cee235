//! From samples to OpenAI's objects, whole or in chunks.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use shardwright_runtime::{Drawn, Sample, StopReason};

use super::pieces::Pieces;
use super::request::{Asked, Form};
use crate::base::refusal::Answer;
use crate::base::{now, random};

/// A token, its log-probability unless it is a text's first, and the likeliest in its place.
type Entry<'a> = (u32, Option<f32>, &'a [(u32, f32)]);

pub struct Writer {
    asked: Asked,
    id: String,
    created: i64,
    /// Of each choice that is being streamed, with the characters of its tokens so far.
    streams: HashMap<usize, (Pieces, usize)>,
    drawn: usize,
}

/// JSON has no minus infinity.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

fn entries<'a>(
    tokens: &'a [u32],
    logprobs: &'a [f32],
    tops: &'a [Vec<(u32, f32)>],
) -> impl Iterator<Item = Entry<'a>> {
    let top = |at: usize| tops.get(at).map_or(&[][..], Vec::as_slice);
    tokens
        .iter()
        .zip(logprobs)
        .enumerate()
        .map(move |(at, (&token, &logprob))| (token, Some(logprob), top(at)))
}

impl Writer {
    pub fn new(asked: Asked) -> Self {
        let id = format!("{}-{:032x}", if asked.form == Form::Chat { "chatcmpl" } else { "cmpl" }, random());
        Writer { asked, id, created: now(), streams: HashMap::new(), drawn: 0 }
    }

    fn object(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let object = match (self.asked.form, self.asked.streams) {
            (Form::Text, _) => "text_completion",
            (Form::Chat, false) => "chat.completion",
            (Form::Chat, true) => "chat.completion.chunk",
        };
        let given: usize = self.asked.prompts.iter().map(|(prompt, _)| prompt.len()).sum();
        let usage = json!({ "prompt_tokens": given, "completion_tokens": self.drawn, "total_tokens": given + self.drawn });
        let (id, model, usage) = (&self.id, &self.asked.model, has_usage.then_some(usage));
        json!({ "id": id, "object": object, "created": self.created, "model": model, "choices": choices, "usage": usage })
    }

    /// `offset` counts the characters of the tokens.
    fn logprobs<'a>(&self, entries: impl Iterator<Item = Entry<'a>>, offset: &mut usize) -> Answer<Value> {
        if !self.asked.has_logprobs {
            return Ok(Value::Null);
        }
        let spell = |token| self.asked.tokenizer.decode(&[token]);
        if self.asked.form == Form::Chat {
            let one = |&(token, logprob): &(u32, f32)| {
                let text = spell(token)?;
                let bytes = (!text.contains(char::REPLACEMENT_CHARACTER)).then_some(text.as_bytes());
                Ok(json!({ "token": text, "logprob": finite(logprob), "bytes": bytes }))
            };
            let content = entries.map(|(token, logprob, top)| {
                let mut own = one(&(token, logprob.unwrap_or(0.0)))?;
                own["top_logprobs"] = top.iter().map(one).collect::<Answer<_>>()?;
                Ok(own)
            });
            return Ok(json!({ "content": content.collect::<Answer<Value>>()? }));
        }
        let (mut tokens, mut logprobs, mut tops, mut offsets) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (token, logprob, top) in entries {
            let (text, mut likeliest) = (spell(token)?, Map::new());
            for (token, logprob) in top.iter().copied().chain(logprob.map(|own| (token, own))) {
                likeliest.entry(spell(token)?).or_insert(finite(logprob).into());
            }
            offsets.push(*offset);
            *offset += text.chars().count();
            tokens.push(text);
            logprobs.push(logprob.map(finite));
            tops.push(logprob.map(|_| likeliest));
        }
        Ok(
            json!({ "tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets }),
        )
    }

    /// Of a sample that has `ended`, `text` is what has yet to be sent.
    fn choice(&self, index: usize, text: &str, logprobs: Value, ended: Option<StopReason>) -> Value {
        let reason = ended.map(|reason| if reason == StopReason::Stop { "stop" } else { "length" });
        let mut choice = json!({ "index": index, "logprobs": logprobs, "finish_reason": reason });
        if self.asked.form == Form::Text {
            choice["text"] = text.into();
            return choice;
        }
        let mut message = json!({ "content": text });
        if let Some((before, calls)) = self.asked.calls.as_ref().and_then(|calls| calls.read(text)) {
            let call = |(index, (name, arguments)): (usize, (String, Value))| {
                let (id, function) = (
                    format!("call_{:016x}", random() as u64),
                    json!({ "name": name, "arguments": arguments.to_string() }),
                );
                let mut call = json!({ "id": id, "type": "function", "function": function });
                if self.asked.streams {
                    call["index"] = index.into();
                }
                call
            };
            let calls = Vec::from_iter(calls.into_iter().enumerate().map(call));
            message = json!({ "content": (!before.is_empty()).then_some(before), "tool_calls": calls });
            choice["finish_reason"] = "tool_calls".into();
        }
        if !self.asked.streams {
            message["role"] = "assistant".into();
        }
        choice[if self.asked.streams { "delta" } else { "message" }] = message;
        choice
    }

    /// From the samples of each prompt.
    pub fn whole(mut self, samples: Vec<Vec<Sample>>) -> Answer<Value> {
        let (mut choices, mut drawn) = (Vec::new(), 0);
        for ((prompt, _), samples) in self.asked.prompts.iter().zip(samples) {
            let echo = if self.asked.echoes { self.asked.tokenizer.decode(prompt)? } else { String::new() };
            for mut one in samples {
                if self.asked.only_scores {
                    (one.tokens, one.text, one.stop_reason) = (Vec::new(), None, StopReason::Length);
                }
                let given = one.prompt_logprobs.iter().flat_map(|own| {
                    [(prompt[0], None, &[][..])].into_iter().chain(entries(
                        &prompt[1..],
                        own,
                        &one.prompt_top,
                    ))
                });
                let logprobs =
                    self.logprobs(given.chain(entries(&one.tokens, &one.logprobs, &one.top)), &mut 0)?;
                let text = echo.clone() + one.text.as_deref().unwrap_or_default();
                choices.push(self.choice(choices.len(), &text, logprobs, Some(one.stop_reason)));
                drawn += one.tokens.len();
            }
        }
        self.drawn = drawn;
        Ok(self.object(choices, true))
    }

    /// Where a call may come, the text waits for the sample's end.
    pub fn chunks(&mut self, prompt: usize, drawn: Drawn) -> Answer<Vec<Value>> {
        let (tokens, sampling) = &self.asked.prompts[prompt];
        let (index, mut chunks) = (prompt * sampling.samples + drawn.sample, Vec::new());
        let known = self.streams.remove(&index);
        if known.is_none() && self.asked.form == Form::Chat {
            let opening = json!({ "index": index, "delta": { "role": "assistant" }, "finish_reason": null });
            chunks.push(self.object(vec![opening], false));
        }
        let (mut pieces, mut offset) = known.unwrap_or_else(|| (Pieces::after(tokens), 0));
        let text = match &drawn.finished {
            Some(sample) => {
                sample.text.as_ref().and_then(|text| text.get(pieces.sent..)).unwrap_or_default().into()
            }
            None if self.asked.calls.is_some() => String::new(),
            None => pieces.push(drawn.token, &self.asked.tokenizer, &sampling.stop)?,
        };
        let logprobs =
            self.logprobs([(drawn.token, Some(drawn.logprob), &drawn.top[..])].into_iter(), &mut offset)?;
        let ended = drawn.finished.map(|sample| sample.stop_reason);
        if !text.is_empty() || !logprobs.is_null() || ended.is_some() {
            chunks.push(self.object(vec![self.choice(index, &text, logprobs, ended)], false));
        }
        self.streams.insert(index, (pieces, offset));
        self.drawn += 1;
        Ok(chunks)
    }

    pub fn last_chunks(&self) -> Vec<Value> {
        Vec::from_iter(self.asked.streams_usage.then(|| self.object(Vec::new(), true)))
    }
}
