//! From a request to prompts and their settings. Each of its keys is honoured, or refused by name.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardwright_runtime::{DataOptions, RecordReader, Sampling, Tokenizer};

use super::calls::Calls;
use crate::base::limits::SAMPLES;
use crate::base::refusal::{Answer, Refusal, require};
use crate::front::Server;

/// OpenAI's own, for a text. A chat gets all the room that there is.
const TEXT_TOKENS: usize = 16;
/// What a log-probability with its token's text counts for, and a token that waits for a slow reader.
const ENTRY_NUMBERS: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Text,
    Chat,
}

#[derive(Deserialize)]
pub struct Request {
    pub model: String,
    #[serde(flatten)]
    keys: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is not one string or a list of them")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is not a string, a list of token ids, or a list of either")]
enum Prompts {
    Texts(Texts),
    Ids(Vec<u32>),
    ListsOfIds(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub struct Asked {
    pub form: Form,
    pub model: String,
    pub tokenizer: Tokenizer,
    pub prompts: Vec<(Vec<u32>, Sampling)>,
    pub numbers: usize,
    /// Only the prompt is wanted, and the one token that is drawn is dropped.
    pub only_scores: bool,
    pub echoes: bool,
    pub has_logprobs: bool,
    pub streams: bool,
    pub streams_usage: bool,
    /// If the model may call tools.
    pub calls: Option<Calls>,
}

impl Texts {
    fn list(self) -> Vec<String> {
        match self {
            Texts::One(text) => vec![text],
            Texts::Many(texts) => texts,
        }
    }
}

/// Whether a key that the server does not read asks for nothing.
fn is_neutral(key: &str, value: &Value) -> bool {
    match key {
        _ if value.is_null() => true,
        "user" | "metadata" | "safety_identifier" | "prompt_cache_key" => true,
        "frequency_penalty" | "presence_penalty" | "min_p" => value.as_f64() == Some(0.0),
        "best_of" | "repetition_penalty" => value.as_f64() == Some(1.0),
        "logit_bias" => *value == json!({}),
        "response_format" => *value == json!({ "type": "text" }),
        "store" => *value == false,
        "suffix" => *value == "",
        _ => false,
    }
}

fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => 8 + text.len() / 4,
        Value::Array(all) => all.iter().map(size).sum(),
        Value::Object(all) => all.values().map(size).sum(),
        _ => 8,
    }
}

impl Request {
    /// About as many as its keys take.
    pub fn numbers(&self) -> usize {
        self.keys.values().map(size).sum()
    }

    fn take<T: serde::de::DeserializeOwned>(&mut self, key: &str) -> Answer<Option<T>> {
        let value = self.keys.shift_remove(key).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| Refusal::invalid(format!("`{key}`: {cause}")))
    }

    pub fn read(mut self, server: &Server, form: Form) -> Answer<Asked> {
        let lacking = || Refusal::invalid("the served model has no tokenizer; name one with --tokenizer");
        let tokenizer = server.served.tokenizer.clone().ok_or_else(lacking)?;
        let (prompts, calls, echoes, top, max_tokens) = match form {
            Form::Text => {
                let (prompts, echoes) = (self.texts(server, &tokenizer)?, self.take("echo")? == Some(true));
                (
                    prompts,
                    None,
                    echoes,
                    self.take("logprobs")?,
                    self.take("max_tokens")?.or(Some(TEXT_TOKENS)),
                )
            }
            Form::Chat => {
                let ((prompt, calls), top) = (self.chat(server, &tokenizer)?, self.take("top_logprobs")?);
                let has_logprobs = self.take("logprobs")? == Some(true);
                require(has_logprobs || top.unwrap_or(0) == 0, || "`top_logprobs` needs `logprobs`".into())?;
                let max_tokens = self.take("max_completion_tokens")?.or(self.take("max_tokens")?);
                (vec![prompt], calls, false, has_logprobs.then_some(top.unwrap_or(0)), max_tokens)
            }
        };
        let (streams, only_scores) = (self.take("stream")? == Some(true), echoes && max_tokens == Some(0));
        let streams_usage =
            self.take("stream_options")?.is_some_and(|own: StreamOptions| own.include_usage == Some(true));
        require(!(streams && echoes), || "`echo` does not go with `stream`".into())?;
        let sampling = Sampling {
            max_tokens: if only_scores { Some(1) } else { max_tokens },
            temperature: self.take("temperature")?,
            top_k: self.take("top_k")?.filter(|&count: &i64| count > 0).map(|count| count as usize),
            top_p: self.take("top_p")?.unwrap_or(1.0),
            samples: self.take("n")?.unwrap_or(1),
            seed: self.take("seed")?.map(|seed: i64| seed as u64),
            stop_tokens: None,
            stop: self.take("stop")?.map_or(Vec::new(), Texts::list),
            prompt_logprobs: echoes && top.is_some(),
            top_logprobs: top.unwrap_or(0),
        };
        if let Some((key, _)) = self.keys.iter().find(|(key, value)| !is_neutral(key, value)) {
            return Err(Refusal::invalid(format!("this server has no `{key}` here; leave it out")));
        }
        let (mut numbers, each) = (0usize, if top.is_some() || streams { ENTRY_NUMBERS } else { 1 });
        let settle = |prompt: Vec<u32>| {
            let mut own = sampling.clone();
            let scored = server.settle(&prompt, &mut own)?.saturating_mul(each);
            numbers = numbers.saturating_add(scored).saturating_add(prompt.len() * (1 + own.samples));
            Ok((prompt, own))
        };
        let prompts = prompts.into_iter().map(settle).collect::<Answer<_>>()?;
        let (model, has_logprobs) = (self.model, top.is_some());
        Ok(Asked {
            form,
            model,
            tokenizer,
            prompts,
            numbers,
            only_scores,
            echoes,
            has_logprobs,
            streams,
            streams_usage,
            calls,
        })
    }

    fn texts(&mut self, server: &Server, tokenizer: &Tokenizer) -> Answer<Vec<Vec<u32>>> {
        let count = |count| {
            require((1..=SAMPLES).contains(&count), || format!("a request has from 1 to {SAMPLES} prompts"))
        };
        let encode =
            |text: &String| check_length(server, text.len()).and_then(|()| Ok(tokenizer.encode(text)?));
        match self.take("prompt")?.ok_or(Refusal::invalid("the request lacks `prompt`"))? {
            Prompts::Texts(texts) => {
                let texts = texts.list();
                count(texts.len()).and_then(|()| texts.iter().map(encode).collect())
            }
            Prompts::Ids(ids) => Ok(vec![ids]),
            Prompts::ListsOfIds(lists) => count(lists.len()).map(|()| lists),
        }
    }

    fn chat(&mut self, server: &Server, tokenizer: &Tokenizer) -> Answer<(Vec<u32>, Option<Calls>)> {
        let mut messages: Vec<Map<String, Value>> = self.take("messages")?.unwrap_or_default();
        require(
            messages.last().is_some_and(|last| last.get("role").is_none_or(|role| role != "assistant")),
            || "`messages` must end with one that the assistant can answer".into(),
        )?;
        // Clients send back the messages that they got, with every key that has no value.
        messages.iter_mut().for_each(|own| {
            own.retain(|key, value| key == "content" || !(value.is_null() || *value == json!([])))
        });
        let choice: Option<Value> = self.take("tool_choice")?;
        require(choice.as_ref().is_none_or(|own| own == "auto" || own == "none"), || {
            "this server cannot force a call; `tool_choice` is `auto` or `none`".into()
        })?;
        let is_single = self.take("parallel_tool_calls")? == Some(false);
        let tools = self
            .take("tools")?
            .filter(|tools: &Vec<Value>| !tools.is_empty() && choice.is_none_or(|own| own != "none"));
        let options = DataOptions::new().tokenizer(tokenizer.clone());
        let mut record = json!({ "messages": messages });
        let others = [
            ("tools", tools.clone().map(Value::from)),
            ("chat_template_kwargs", self.take("chat_template_kwargs")?),
        ];
        others.into_iter().for_each(|(key, value)| value.into_iter().for_each(|value| record[key] = value));
        check_length(server, record.to_string().len())?;
        let document = RecordReader::new(&server.plan, options.prompts()).read(record)?;
        require(!document.unused.iter().any(|key| key == "tools"), || {
            "the model's chat template has no tools".into()
        })?;
        // A name is a label for the template, which shows it only if its model was trained on such.
        if let Some(key) = document.unused.iter().find(|key| *key != "messages[].name") {
            return Err(Refusal::invalid(format!(
                "the model's chat template does not show `{key}`; leave it out"
            )));
        }
        let prompt =
            document.pieces.first().ok_or(Refusal::invalid("the chat has no token"))?.tokens().into();
        Ok((prompt, tools.map(|tools| Calls::new(&server.plan, tokenizer, tools, is_single)).transpose()?))
    }
}

/// Refuses a text that cannot fit before it is tokenized, which takes far more memory than it does.
fn check_length(server: &Server, bytes: usize) -> Answer<()> {
    let most = 64 * server.plan.seq();
    require(bytes <= most, || {
        format!("a prompt of {bytes} bytes is over this server's {most}; --seq sets that")
    })
}
