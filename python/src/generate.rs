//! Generation's options on their way in, and its samples on their way out.

use pyo3::prelude::*;
use shardwright::runtime::{Drawn, Sample, Sampling, StopReason, TopTokens};

use crate::examples::{Bytes, bytes};

/// Python's `Sampling`.
#[derive(FromPyObject)]
pub struct Options {
    max_tokens: Option<usize>,
    temperature: Option<f64>,
    top_k: Option<usize>,
    top_p: f64,
    samples: usize,
    seed: Option<u64>,
    stop_tokens: Option<Vec<u32>>,
    stop: Vec<String>,
    prompt_logprobs: bool,
    top_logprobs: usize,
}

impl From<Options> for Sampling {
    fn from(options: Options) -> Self {
        let Options {
            max_tokens,
            temperature,
            top_k,
            top_p,
            samples,
            seed,
            stop_tokens,
            stop,
            prompt_logprobs,
            top_logprobs,
        } = options;
        Sampling {
            max_tokens,
            temperature,
            top_k,
            top_p,
            samples,
            seed,
            stop_tokens,
            stop,
            prompt_logprobs,
            top_logprobs,
        }
    }
}

/// The fields of Python's `Sample` in order.
pub type Sampled<'py> = (
    Bytes<'py>,
    Bytes<'py>,
    Bytes<'py>,
    &'static str,
    Option<String>,
    Option<Bytes<'py>>,
    [Vec<TopTokens>; 2],
);

fn reason(sample: &Sample) -> &'static str {
    if sample.stop_reason == StopReason::Stop { "stop" } else { "length" }
}

pub fn sampled<'py>(py: Python<'py>, prompt: &[u32], one: Sample) -> Sampled<'py> {
    let of_prompt = one.prompt_logprobs.as_ref().map(|own| bytes(py, own));
    (
        bytes(py, prompt),
        bytes(py, &one.tokens),
        bytes(py, &one.logprobs),
        reason(&one),
        one.text,
        of_prompt,
        [one.top, one.prompt_top],
    )
}

/// Calls `each` with the fields of a pass's `Token`s.
pub fn report(each: &Py<PyAny>, drawn: &[Drawn]) -> PyResult<()> {
    let token =
        |one: &Drawn| (one.request, one.sample, one.token, one.logprob, one.finished.as_ref().map(reason));
    Python::attach(|py| each.call1(py, (Vec::from_iter(drawn.iter().map(token)),)).map(drop))
}
