//! A model's creation, passes and updates. They run in the order of their numbers, each once, and one that fails has used its
//! number too.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answered;
use super::wire::{PassOutput, PassRequest};
use crate::base::limits::{GAP_TIME, METADATA_BYTES};
use crate::base::refusal::{Answer, Refusal, require};
use crate::engine::job::{Adam, Job, Lora};
use crate::engine::losses::Loss;
use crate::engine::queue::check_size;
use crate::front::Shared;
use crate::front::body::{JsonBody, ProtoBody};
use crate::front::clients::Model;
use crate::front::futures::Reply;
use crate::front::store::{Address, Run, TRAINING};

const ONLY_ADAMW: &str = "AdamW is this server's one optimizer";

/// Starts the model's request of this number. `work` runs in its turn.
pub fn in_turn(
    server: &Shared,
    model: Arc<Model>,
    number: u64,
    numbers: usize,
    work: impl Future<Output = Answer<Reply>> + Send + 'static,
) -> Answered {
    let (id, futures) = (format!("{}/{number}", model.id), server.futures.clone());
    let advance =
        move |model: &Model| model.turn.send_modify(|turn| *turn = number.saturating_add(1).max(*turn));
    server.futures.start(&id, || server.queue.admit(numbers), async move {
        let mut turns = model.turn.subscribe();
        while tokio::time::timeout(GAP_TIME, turns.wait_for(|&turn| turn >= number)).await.is_err() {
            let turn = *model.turn.borrow();
            if turn < number && !futures.has(&format!("{}/{turn}", model.id)) {
                advance(&model);
            }
        }
        let is_due = *model.turn.borrow() == number;
        require(is_due, || {
            format!("request {number} has missed its turn, or an earlier one never came; it was not run")
        })?;
        let reply = work.await;
        advance(&model);
        reply
    })?;
    Ok(Json(json!({ "request_id": id })))
}

pub fn check_metadata(metadata: &Value) -> Answer<()> {
    require(metadata.to_string().len() <= METADATA_BYTES, || {
        format!("`user_metadata` has at most {METADATA_BYTES} bytes")
    })
}

/// What `create_model` and `load_weights` share.
#[derive(Deserialize)]
struct NewModel {
    session_id: String,
    model_seq_id: u64,
    base_model: Option<String>,
    #[serde(default)]
    user_metadata: Value,
    #[serde(default)]
    optimizer_config: Value,
}

/// `job` gives the job that creates the model of an id, and what that is created with.
fn open<F>(server: Shared, new: NewModel, job: impl FnOnce(Shared, String, Value) -> F) -> Answered
where
    F: Future<Output = Answer<(Job, Run)>> + Send + 'static,
{
    server.require_training()?;
    new.base_model.iter().try_for_each(|name| server.require_name(name))?;
    require(new.optimizer_config["type"].as_str().is_none_or(|name| name == "adamw"), || ONLY_ADAMW.into())?;
    check_metadata(&new.user_metadata)?;
    let model = server.clients().open_model(&new.session_id, new.model_seq_id, &server.queue)?;
    let job = job(server.clone(), model.id.clone(), new.user_metadata);
    in_turn(&server.clone(), model.clone(), 0, 0, async move {
        let created = async {
            let (job, run) = job.await?;
            server.queue.submit(job).outcome().await.map(|_| model.run.set(run))
        };
        created.await.inspect_err(|_| server.clients().forget_model(&model.id)).map(drop)?;
        // Its session may have ended meanwhile.
        let release = |_: &Refusal| drop(server.queue.submit(Job::Release { model: model.id.clone() }));
        server.clients().model(&model.id).inspect_err(release)?;
        Ok(Reply::json(json!({ "model_id": model.id })))
    })
}

#[derive(Deserialize)]
pub struct Create {
    #[serde(flatten)]
    new: NewModel,
    lora_config: Option<Lora>,
}

pub async fn create(State(server): State<Shared>, JsonBody(own): JsonBody<Create>) -> Answered {
    let lora =
        own.lora_config.ok_or(Refusal::invalid("this server trains only LoRAs; give `lora_config`"))?;
    let lora = Lora { seed: lora.seed.or_else(|| Some(crate::base::random() as i64)), ..lora };
    open(server, own.new, |_, model, metadata| async move {
        Ok((Job::Create { model, lora }, Run { lora, metadata }))
    })
}

#[derive(Deserialize)]
pub struct Load {
    #[serde(flatten)]
    new: NewModel,
    path: String,
    optimizer: bool,
}

pub async fn load(State(server): State<Shared>, JsonBody(own): JsonBody<Load>) -> Answered {
    let (address, optimizer) = (Address::parse(&own.path)?, own.optimizer);
    require(address.kind() == TRAINING, || {
        format!("{address} is for samplers; load one that `save_state` wrote")
    })?;
    open(server, own.new, |server, model, metadata| async move {
        let folder = server.store.folder(&address);
        let saved = server.blocking(move |server| server.store.read(&address)).await?.run;
        let metadata = if metadata.is_null() { saved.metadata } else { metadata };
        Ok((Job::Load { model, lora: saved.lora, folder, optimizer }, Run { lora: saved.lora, metadata }))
    })
}

#[derive(Deserialize)]
pub struct OfModel {
    model_id: String,
}

pub async fn info(State(server): State<Shared>, JsonBody(own): JsonBody<OfModel>) -> Answered {
    let model = server.clients().model(&own.model_id)?;
    _ = model.turn.subscribe().wait_for(|&turn| turn > 0).await;
    Ok(Json(json!({
        "model_id": model.id,
        "model_data": { "model_name": server.name(), "tokenizer_id": server.served.tokenizer_source },
        "model_name": server.name(),
        "is_lora": true,
        "lora_rank": model.run.get().map(|run| run.lora.rank),
    })))
}

pub async fn pass(
    State(server): State<Shared>,
    ProtoBody(own, _reading): ProtoBody<PassRequest>,
) -> Answered {
    let PassRequest { model_id, seq_id, data, loss_fn, mut settings, forward_only, all_settings } = own;
    let model = server.clients().model(&model_id)?;
    // The loss's columns are a few times what the request has.
    let numbers =
        data.iter().fold(0, |count: usize, datum| count.saturating_add(datum.numbers())).saturating_mul(4);
    let fits = check_size(numbers);
    let read = move |server: &crate::front::Server| {
        for (key, setting) in all_settings {
            let number =
                setting.number.ok_or_else(|| Refusal::invalid(format!("`{key}` must be a number")))?;
            settings.insert(key, number);
        }
        let (loss, shapes) =
            (Loss::named(&loss_fn, settings)?, Vec::from_iter(data.iter().map(|own| own.trailing_shape())));
        require(!data.is_empty(), || "there is no datum".into())?;
        let data = data.into_iter().enumerate().map(|(at, datum)| {
            let read = datum.read(server.plan.vocab()).and_then(|datum| {
                let (length, holds) = (datum.tokens.len(), server.plan.seq());
                require(length <= holds, || {
                    format!("its {length} tokens are over this server's {holds}; --seq sets that")
                })?;
                loss.check(&datum).map(|()| datum)
            });
            read.map_err(|refusal| Refusal::invalid(format!("datum {at}: {}", refusal.message)))
        });
        Ok((
            Job::Pass { model: model_id, data: data.collect::<Answer<_>>()?, loss, trains: !forward_only },
            shapes,
        ))
    };
    // What is refused holds nothing while it waits.
    let (numbers, read) = (
        if fits.is_ok() { numbers } else { 0 },
        async {
            fits?;
            server.blocking(read).await
        }
        .await,
    );
    in_turn(&server.clone(), model, seq_id, numbers, async move {
        let (job, shapes) = read?;
        let outcome = server.queue.submit(job).outcome().await?;
        Ok(Reply::proto(PassOutput::new(outcome.loss, outcome.logprobs, shapes)))
    })
}

#[derive(Deserialize)]
pub struct Step {
    model_id: String,
    seq_id: u64,
    adam_params: Option<Value>,
}

pub async fn step(State(server): State<Shared>, JsonBody(own): JsonBody<Step>) -> Answered {
    let model = server.clients().model(&own.model_id)?;
    let adam = own.adam_params.ok_or(Refusal::invalid(ONLY_ADAMW));
    let adam = adam.and_then(|given| Adam::deserialize(given).map_err(Refusal::invalid));
    in_turn(&server.clone(), model, own.seq_id, 0, async move {
        let outcome = server.queue.submit(Job::Step { model: own.model_id, adam: adam? }).outcome().await?;
        let metrics = outcome.grad_norm.map_or(json!({ "skipped": 1 }), |norm| json!({ "grad_norm": norm }));
        Ok(Reply::json(json!({ "metrics": metrics })))
    })
}
