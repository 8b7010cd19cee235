//! Samplers, and their samples.

use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use shardwright_runtime::Sampling;

use super::Answered;
use super::wire::{ONLY_TEXT, Samples, Wanted};
use crate::base::random;
use crate::base::refusal::{Answer, Refusal, require};
use crate::engine::job::{Job, Weights};
use crate::engine::losses::NO_STABLE_REINFORCE;
use crate::engine::queue::check_size;
use crate::front::body::JsonBody;
use crate::front::clients::Sampler;
use crate::front::futures::Reply;
use crate::front::{Server, Shared};

async fn sampler(server: &Shared, base_model: Option<&str>, path: Option<&str>) -> Answer<Sampler> {
    base_model.map_or(Ok(()), |name| server.require_name(name))?;
    require(base_model.or(path).is_some(), || "a sampler needs `base_model` or `model_path`".into())?;
    let weights = match path {
        Some(path) => server.saved_weights(path).await?,
        None => Weights::Base,
    };
    Ok(Sampler { weights, path: path.map(String::from) })
}

#[derive(Deserialize)]
pub struct Open {
    session_id: String,
    sampling_session_seq_id: u64,
    base_model: Option<String>,
    model_path: Option<String>,
}

pub async fn open(State(server): State<Shared>, JsonBody(own): JsonBody<Open>) -> Answered {
    let sampler = sampler(&server, own.base_model.as_deref(), own.model_path.as_deref()).await?;
    let id = server.clients().open_sampler(&own.session_id, own.sampling_session_seq_id, sampler)?;
    Ok(Json(json!({ "sampling_session_id": id })))
}

pub async fn info(State(server): State<Shared>, Path(id): Path<String>) -> Answered {
    let path = server.clients().sampler(&id)?.path;
    Ok(Json(json!({ "sampler_id": id, "base_model": server.name(), "model_path": path })))
}

#[derive(Deserialize)]
pub struct Request {
    sampling_session_id: Option<String>,
    seq_id: Option<u64>,
    base_model: Option<String>,
    model_path: Option<String>,
    prompt: Prompt,
    num_samples: Option<usize>,
    sampling_params: Settings,
    prompt_logprobs: Option<bool>,
    prompt_logprobs_last_n: Option<usize>,
    #[serde(default)]
    topk_prompt_logprobs: usize,
    #[serde(default)]
    topk_sample_logprobs: usize,
    target_prompt_logprobs: Option<IgnoredAny>,
    #[serde(default)]
    prompt_alt_tokens_k: usize,
    record_stability_info: Option<bool>,
}

#[derive(Deserialize)]
struct Prompt {
    chunks: Vec<Chunk>,
}

#[derive(Deserialize)]
struct Chunk {
    r#type: Option<String>,
    #[serde(default)]
    tokens: Vec<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    max_tokens: Option<usize>,
    seed: Option<i64>,
    stop: Option<Stop>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop` is a string, a list of strings or a list of token ids")]
enum Stop {
    Tokens(Vec<u32>),
    Text(String),
    Texts(Vec<String>),
}

impl Request {
    /// With the numbers that it comes to.
    fn job(self, server: &Server, weights: Weights) -> Answer<(Job, Wanted, usize)> {
        require(self.record_stability_info != Some(true), || NO_STABLE_REINFORCE.into())?;
        require(self.target_prompt_logprobs.is_none() && self.prompt_alt_tokens_k == 0, || {
            "this server has no `target_prompt_logprobs` or `prompt_alt_tokens_k`; a training client's `forward` scores \
             any targets"
                .into()
        })?;
        let is_text = |chunk: &Chunk| chunk.r#type.as_deref().is_none_or(|name| name == "encoded_text");
        require(self.prompt.chunks.iter().all(is_text), || ONLY_TEXT.into())?;
        let prompt = Vec::from_iter(self.prompt.chunks.into_iter().flat_map(|chunk| chunk.tokens));
        let unscored = match self.prompt_logprobs_last_n {
            Some(last) if (1..prompt.len()).contains(&last) => prompt.len() - last,
            Some(_) => {
                return Err(Refusal::invalid(
                    "`prompt_logprobs_last_n` is from 1 to below the prompt's length",
                ));
            }
            None => 1,
        };
        let (prompt_top, top) = (self.topk_prompt_logprobs, self.topk_sample_logprobs);
        let wanted =
            Wanted { prompt_logprobs: self.prompt_logprobs == Some(true), unscored, prompt_top, top };
        let Settings { max_tokens, seed, stop, temperature, top_k, top_p } = self.sampling_params;
        let (stop_tokens, stop) = match stop {
            None => (None, Vec::new()),
            Some(Stop::Tokens(ids)) => (Some(ids), Vec::new()),
            Some(Stop::Text(text)) => (None, vec![text]),
            Some(Stop::Texts(texts)) => (None, texts),
        };
        let mut sampling = Sampling {
            max_tokens,
            temperature,
            top_k: top_k.filter(|&count| count != -1).map(|count| count.max(0) as usize),
            top_p: top_p.unwrap_or(1.0),
            samples: self.num_samples.unwrap_or(1),
            seed: seed.map(|seed| seed as u64),
            stop_tokens,
            stop,
            prompt_logprobs: wanted.prompt_logprobs || prompt_top > 0,
            top_logprobs: top.max(prompt_top),
        };
        let numbers = server.settle(&prompt, &mut sampling)?.saturating_add(prompt.len());
        check_size(numbers).map(|()| (Job::Sample { weights, prompt, sampling }, wanted, numbers))
    }
}

pub async fn sample(State(server): State<Shared>, JsonBody(own): JsonBody<Request>) -> Answered {
    let sampler = match &own.sampling_session_id {
        Some(id) => server.clients().sampler(id)?,
        None => sampler(&server, own.base_model.as_deref(), own.model_path.as_deref()).await?,
    };
    let id = match own.sampling_session_id.as_ref().zip(own.seq_id) {
        Some((sampler, number)) => format!("{sampler}/{number}"),
        None => format!("{:032x}", random()),
    };
    let count = own.num_samples.unwrap_or(1);
    let (job, wanted, numbers) = own.job(&server, sampler.weights)?;
    let working = server.clone();
    server.futures.start(&id, || server.queue.admit(numbers), async move {
        Ok(Reply::proto(Samples::new(&working.queue.submit(job).samples().await?, wanted)))
    })?;
    let sequences = Vec::from_iter((0..count).map(|sample| format!("{id}/{sample}")));
    Ok(Json(json!({ "request_id": id, "sample_sequence_ids": sequences })))
}
