//! Tinker's protocol, as its SDK 0.43 speaks it. Here are its sessions, and the fetching of answers.

mod checkpoints;
mod sampling;
mod training;
mod wire;

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::base::refusal::{Answer, Kind, Refusal};
use crate::front::Shared;
use crate::front::body::JsonBody;

/// The client gives up on a poll after 45 s, and asks again at once if it is told to.
const POLL: Duration = Duration::from_secs(30);

type Answered = Answer<Json<Value>>;

pub fn routes() -> Router<Shared> {
    let fixed = |answer: Value| post(|_: JsonBody<IgnoredAny>| async { Json(answer) });
    let routes = Router::new()
        .route("/healthz", get(Json(json!({ "status": "ok" }))))
        .route("/client/config", fixed(json!({ "parallel_fwdbwd_chunks": false })))
        .route("/client/dynamic_config", fixed(json!({})))
        .route("/telemetry", fixed(json!({ "status": "accepted" })))
        .route("/get_server_capabilities", get(capabilities))
        .route("/create_session", post(open_session))
        .route("/session_heartbeat", post(heartbeat))
        .route("/sessions/{session}/finish", post(end_session))
        .route("/retrieve_future", post(retrieve))
        .route("/create_model", post(training::create))
        .route("/load_weights", post(training::load))
        .route("/get_info", post(training::info))
        .route("/forward_backward", post(training::pass))
        .route("/optim_step", post(training::step))
        .route("/save_weights", post(checkpoints::save))
        .route("/save_weights_for_sampler", post(checkpoints::save_for_sampler))
        .route("/save_weights_external", post(checkpoints::save_external))
        .route("/weights_info", post(checkpoints::info))
        .route("/training_runs/{model}", get(checkpoints::run))
        .route("/training_runs/{model}/checkpoints", get(checkpoints::list))
        .route("/training_runs/{model}/checkpoints/{kind}/{name}", delete(checkpoints::remove))
        .route("/create_sampling_session", post(sampling::open))
        .route("/samplers/{sampler}", get(sampling::info))
        .route("/asample", post(sampling::sample));
    Router::new().nest("/api/v1", routes)
}

async fn capabilities(State(server): State<Shared>) -> Json<Value> {
    Json(
        json!({ "supported_models": [{ "model_name": server.name(), "max_context_length": server.plan.seq() }] }),
    )
}

async fn open_session(State(server): State<Shared>, _: JsonBody<IgnoredAny>) -> Answered {
    Ok(Json(json!({ "session_id": server.clients().open_session(&server.queue)? })))
}

#[derive(Deserialize)]
struct OfSession {
    session_id: String,
}

async fn heartbeat(State(server): State<Shared>, JsonBody(own): JsonBody<OfSession>) -> Answered {
    let heard = server.clients().hear(&own.session_id);
    heard.map(|()| Json(json!({}))).map_err(|refusal| Refusal { kind: Kind::Gone, ..refusal })
}

async fn end_session(
    State(server): State<Shared>,
    Path(session): Path<String>,
    _: JsonBody<IgnoredAny>,
) -> Json<Value> {
    server.clients().end_session(&session, &server.queue);
    Json(json!({}))
}

#[derive(Deserialize)]
struct OfRequest {
    request_id: String,
}

async fn retrieve(State(server): State<Shared>, JsonBody(own): JsonBody<OfRequest>) -> Response {
    match tokio::time::timeout(POLL, server.futures.reply(&own.request_id)).await {
        Ok(reply) => reply.into_response(),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, Json(json!({ "queue_state": "active" }))).into_response(),
    }
}
