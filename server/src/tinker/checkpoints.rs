//! Saving a model's weights, and finding and removing what is saved.

use axum::Json;
use axum::extract::{Path, State};
use chrono::DateTime;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Answered;
use super::training::{check_metadata, in_turn};
use crate::base::now;
use crate::base::refusal::{Answer, Kind, Refusal, require};
use crate::engine::job::{Job, Weights};
use crate::front::Shared;
use crate::front::body::JsonBody;
use crate::front::clients::{Model, Sampler};
use crate::front::futures::Reply;
use crate::front::store::{Address, Record, SAMPLING, TRAINING};

#[derive(Deserialize)]
pub struct Save {
    model_id: String,
    seq_id: u64,
    path: Option<String>,
    ttl_seconds: Option<u32>,
    #[serde(default)]
    overwrite: bool,
    #[serde(default)]
    user_metadata: Value,
    /// These two are for samplers.
    sampling_session_seq_id: Option<u64>,
    #[serde(default)]
    kind: SamplerKind,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SamplerKind {
    #[default]
    Snapshot,
    /// It follows its model's latest save of this kind.
    Inflight,
}

impl Save {
    /// Checks it at once, so that a refused one holds nothing large while it waits.
    fn address(&mut self, kind: &str) -> Answer<Address> {
        let name = self.path.take().unwrap_or_else(|| format!("{:06}", self.seq_id));
        check_metadata(&self.user_metadata).inspect_err(|_| self.user_metadata = Value::Null)?;
        Address::new(&self.model_id, kind, &name)
    }

    async fn write(self, server: &Shared, model: &Model, address: Address) -> Answer<Reply> {
        let run = model.run.get().ok_or(Refusal::invalid("the model was not created"))?.clone();
        let folder = server.store.folder(&address);
        let found = server.blocking({
            let address = address.clone();
            move |server| server.store.read(&address)
        });
        let is_new = found.await.is_err_and(|refusal| refusal.kind == Kind::Unknown);
        require(is_new || (self.overwrite && address.kind() == TRAINING), || {
            format!("{address} is saved already; choose another name, or give `save_state` `overwrite=True`")
        })?;
        let expires_at = self.ttl_seconds.map(|seconds| now() + i64::from(seconds));
        let settings = Record { run, metadata: self.user_metadata, saved_at: now(), expires_at }.settings();
        server.queue.submit(Job::Save { model: self.model_id, folder, settings }).outcome().await?;
        Ok(Reply::json(json!({ "path": address.to_string() })))
    }
}

pub async fn save(State(server): State<Shared>, JsonBody(mut own): JsonBody<Save>) -> Answered {
    let (model, address) = (server.clients().model(&own.model_id)?, own.address(TRAINING));
    in_turn(&server.clone(), model.clone(), own.seq_id, 0, async move {
        own.write(&server, &model, address?).await
    })
}

/// With a name it goes to disk, and without one it stays in memory.
pub async fn save_for_sampler(State(server): State<Shared>, JsonBody(mut own): JsonBody<Save>) -> Answered {
    let sampler = own.sampling_session_seq_id.filter(|_| own.path.is_none());
    let (model, address) = (server.clients().model(&own.model_id)?, own.address(SAMPLING));
    in_turn(&server.clone(), model.clone(), own.seq_id, 0, async move {
        let Some(number) = sampler else { return own.write(&server, &model, address?).await };
        let name = if own.kind == SamplerKind::Inflight { model.id.clone() } else { address?.to_string() };
        let sampler = Sampler { weights: Weights::Snapshot(name.clone()), path: None };
        server.queue.submit(Job::Snapshot { model: own.model_id, name }).outcome().await?;
        let id = server.clients().open_sampler(&model.session, number, sampler)?;
        Ok(Reply::json(json!({ "sampling_session_id": id })))
    })
}

pub async fn save_external(State(server): State<Shared>, JsonBody(own): JsonBody<Save>) -> Answered {
    let model = server.clients().model(&own.model_id)?;
    let cause =
        "this server has no downloads; save the weights, and run `shardwright export` on their folder";
    in_turn(&server, model, own.seq_id, 0, async move { Err(Refusal::invalid(cause)) })
}

fn time(seconds: i64) -> Option<String> {
    DateTime::from_timestamp(seconds, 0).map(|time| time.to_rfc3339())
}

fn described((address, record): &(Address, Record)) -> Value {
    json!({
        "checkpoint_id": format!("{}/{}", address.kind(), address.name()),
        "checkpoint_type": if address.kind() == TRAINING { "training" } else { "sampler" },
        "time": time(record.saved_at),
        "tinker_path": address.to_string(),
        "user_metadata": record.metadata,
        "expires_at": record.expires_at.and_then(time),
    })
}

pub async fn list(State(server): State<Shared>, Path(model): Path<String>) -> Answered {
    let all = server.blocking(move |server| server.store.list(&model)).await?;
    Ok(Json(json!({ "checkpoints": Vec::from_iter(all.iter().map(described)) })))
}

/// One that is no longer live is known by its checkpoints.
pub async fn run(State(server): State<Shared>, Path(id): Path<String>) -> Answered {
    server
        .blocking(move |server| {
            let (saved, live) = (server.store.list(&id)?, server.clients().model(&id));
            let (run, last) = match (live.as_ref().ok().and_then(|model| model.run.get()), saved.last()) {
                (Some(run), _) => (run, now()),
                (None, Some((_, record))) => (&record.run, record.saved_at),
                (None, None) => {
                    return Err(Refusal::new(Kind::Unknown, format!("there is no training run {id}")));
                }
            };
            let latest = |kind| saved.iter().rfind(|(address, _)| address.kind() == kind).map(described);
            Ok(Json(json!({
                "training_run_id": id,
                "base_model": server.name(),
                "model_owner": "local",
                "is_lora": true,
                "lora_rank": run.lora.rank,
                "last_request_time": time(last),
                "last_checkpoint": latest(TRAINING),
                "last_sampler_checkpoint": latest(SAMPLING),
                "user_metadata": run.metadata,
            })))
        })
        .await
}

#[derive(Deserialize)]
pub struct OfPath {
    tinker_path: String,
}

pub async fn info(State(server): State<Shared>, JsonBody(own): JsonBody<OfPath>) -> Answered {
    let address = Address::parse(&own.tinker_path)?;
    let lora = server.blocking(move |server| server.store.read(&address)).await?.run.lora;
    Ok(Json(json!({
        "base_model": server.name(),
        "is_lora": true,
        "lora_rank": lora.rank,
        "train_attn": lora.train_attn,
        "train_mlp": lora.train_mlp,
        "train_unembed": lora.train_unembed,
    })))
}

pub async fn remove(
    State(server): State<Shared>,
    Path((model, kind, name)): Path<(String, String, String)>,
) -> Answered {
    let address = Address::new(&model, &kind, &name)?;
    server.blocking(move |server| server.store.remove(&address)).await.map(|()| Json(json!({})))
}
