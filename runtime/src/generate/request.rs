//! What a caller asks of a sampler, and what it gets.

use serde::{Deserialize, Serialize};
use shardwright_plan::op::{Draw, MAX_TOP};

use crate::base::random::Key;
use crate::{Plan, Tokenizer, TopTokens};

const DEFAULT_TOKENS: usize = 256;
const MAX_SAMPLES: usize = 1 << 16;

/// How to continue a prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// By default 256, or as many as a row has room for.
    pub max_tokens: Option<usize>,
    /// Divides the logits; 0 takes the likeliest token. By default the role's, which is 1 unless it says otherwise.
    pub temperature: Option<f64>,
    /// Only this many of the likeliest tokens can be drawn.
    pub top_k: Option<usize>,
    /// And of those, only the fewest that hold this share of their probability.
    pub top_p: f64,
    /// They share one pass over the prompt.
    pub samples: usize,
    /// A sample follows from this, its index and its prompt alone. Without one, each request gets a new one from the
    /// trainer's seed and step.
    pub seed: Option<u64>,
    /// By default, those at which the model and its chat template end.
    pub stop_tokens: Option<Vec<u32>>,
    /// A sample also ends once its text holds one of these.
    pub stop: Vec<String>,
    pub prompt_logprobs: bool,
    /// Each log-probability comes with those of so many of the likeliest tokens in its place; at most 64.
    pub top_logprobs: usize,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: None,
            temperature: None,
            top_k: None,
            top_p: 1.0,
            samples: 1,
            seed: None,
            stop_tokens: None,
            stop: Vec::new(),
            prompt_logprobs: false,
            top_logprobs: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum StopReason {
    Stop,
    Length,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Sample {
    /// With the one that stopped it.
    pub tokens: Vec<u32>,
    /// Those that [`Trainer::score`](crate::Trainer::score) gives the tokens, whatever they were drawn by.
    pub logprobs: Vec<f32>,
    pub stop_reason: StopReason,
    /// If there is a tokenizer. It ends before a stop token or a stop string.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// If they were asked for: those of the prompt's tokens after the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_logprobs: Option<Vec<f32>>,
    /// Under `top_logprobs`: for each of `logprobs`, and of `prompt_logprobs`, the likeliest tokens, falling.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub top: Vec<TopTokens>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_top: Vec<TopTokens>,
}

/// One new token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Drawn {
    /// Requests count from 0, as do the samples of each.
    pub request: usize,
    pub sample: usize,
    pub token: u32,
    pub logprob: f32,
    pub top: TopTokens,
    /// The whole sample, if this token ends it.
    pub finished: Option<Sample>,
}

/// A prompt, with every default filled in.
pub(super) struct Request {
    pub(super) id: usize,
    pub(super) prompt: Vec<u32>,
    pub(super) max_tokens: usize,
    pub(super) sampling: Sampling,
    pub(super) tokenizer: Option<Tokenizer>,
    key: Key,
}

impl Request {
    /// `sampling` has its temperature, its seed and its stop tokens.
    pub(super) fn new(
        id: usize,
        prompt: &[u32],
        sampling: Sampling,
        plan: &Plan,
        tokenizer: Option<Tokenizer>,
    ) -> Result<Self, String> {
        let Sampling { max_tokens, temperature, top_k, top_p, samples, stop, .. } = &sampling;
        let require = |holds: bool, cause: String| if holds { Ok(()) } else { Err(cause) };
        let temperature = temperature.unwrap_or(1.0);
        require(
            temperature >= 0.0 && (temperature as f32).is_finite(),
            format!("the temperature is {temperature}; it must be finite and not negative"),
        )?;
        require(
            *top_p > 0.0 && *top_p <= 1.0,
            format!("`top_p` is {top_p}; it must be above 0 and at most 1"),
        )?;
        require(
            *top_k != Some(0) && *max_tokens != Some(0),
            "`top_k` and `max_tokens` must be at least 1".into(),
        )?;
        require(
            (1..=MAX_SAMPLES).contains(samples),
            format!("`samples` is {samples}; it can be from 1 to {MAX_SAMPLES}"),
        )?;
        let (top, most) = (sampling.top_logprobs, plan.vocab().min(MAX_TOP as usize));
        require(
            top <= most,
            format!("{top} of the likeliest tokens are asked for; it can be at most {most}"),
        )?;
        require(!stop.iter().any(String::is_empty), "a stop string cannot be empty".into())?;
        require(stop.is_empty() || tokenizer.is_some(), "stop strings need a tokenizer".into())?;
        require(!prompt.is_empty(), "the prompt has no token".into())?;
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= plan.vocab()) {
            return Err(format!(
                "the prompt has the token {id}, and the model's vocabulary has {}",
                plan.vocab()
            ));
        }
        let room = (plan.seq() + 1).saturating_sub(prompt.len());
        let max_tokens = max_tokens.unwrap_or(room.clamp(1, DEFAULT_TOKENS));
        let (length, holds) = (prompt.len(), plan.seq() + 1);
        require(
            max_tokens <= room,
            format!(
                "a prompt of {length} tokens and {max_tokens} more are over the {holds} that a row holds; raise --seq, or ask for fewer"
            ),
        )?;
        let key = prompt
            .iter()
            .fold(Key::new(sampling.seed.unwrap_or(0), "sample"), |key, &id| key.child(id.into()));
        Ok(Request { id, prompt: prompt.into(), max_tokens, sampling, tokenizer, key })
    }

    /// The most tokens that pass through the model. The last one drawn never does.
    pub(super) fn places(&self) -> usize {
        self.prompt.len() + self.max_tokens - 1
    }

    pub(super) fn draw(&self, sample: usize, position: usize) -> Draw {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        Draw::Random {
            temperature: temperature.unwrap_or(1.0) as f32,
            top_k: top_k.and_then(|count| count.try_into().ok()).unwrap_or(u32::MAX),
            top_p: top_p as f32,
            key: self.key.child(sample as u64).bits(position as u64),
        }
    }

    /// Why a sample ends with the last of `tokens`, which start with the prompt, and its text; or None if it goes on.
    pub(super) fn ending(&self, tokens: &[u32]) -> crate::Result<Option<(StopReason, Option<String>)>> {
        let Sampling { stop_tokens, stop, .. } = &self.sampling;
        let is_stop = stop_tokens.iter().flatten().any(|id| Some(id) == tokens.last());
        let find = |text: &str| stop.iter().filter_map(|stop| text.find(stop)).min();
        // A token has at least one byte.
        let recent = stop
            .iter()
            .map(String::len)
            .max()
            .map(|bytes| tokens.len().saturating_sub(bytes).max(self.prompt.len()));
        let recent = recent.map(|first| self.text(tokens, first)).transpose()?.flatten();
        let reason = match is_stop || recent.is_some_and(|text| find(&text).is_some()) {
            true => StopReason::Stop,
            false if tokens.len() > self.places() => StopReason::Length,
            false => return Ok(None),
        };
        let mut text = self.text(&tokens[..tokens.len() - usize::from(is_stop)], self.prompt.len())?;
        text.iter_mut().for_each(|text| text.truncate(find(text).unwrap_or(text.len())));
        Ok(Some((reason, text)))
    }

    /// Of the tokens from `first` on. A few before them are decoded too, since some tokenizers drop a text's first space.
    fn text(&self, tokens: &[u32], first: usize) -> crate::Result<Option<String>> {
        let Some(tokenizer) = &self.tokenizer else { return Ok(None) };
        let start = first.saturating_sub(4);
        let (before, whole) = (tokenizer.decode(&tokens[start..first])?, tokenizer.decode(&tokens[start..])?);
        whole
            .strip_prefix(&before)
            .map_or_else(|| tokenizer.decode(&tokens[first..]), |text| Ok(text.into()))
            .map(Some)
    }
}
