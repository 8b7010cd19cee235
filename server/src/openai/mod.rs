//! OpenAI's completions and chat completions.

mod answer;
mod calls;
mod pieces;
mod request;

use std::convert::Infallible;

use axum::extract::State;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, future, stream};
use serde_json::{Value, json};
use shardwright_runtime::Drawn;

use self::answer::Writer;
use self::request::{Form, Request};
use crate::base::refusal::{Answer, Kind, Refusal};
use crate::engine::job::{Job, Weights};
use crate::engine::queue::Ticket;
use crate::front::Shared;
use crate::front::body::JsonBody;

pub fn routes() -> Router<Shared> {
    let of = |form| post(move |State(server), JsonBody(request)| complete(server, request, form));
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/completions", of(Form::Text))
        .route("/v1/chat/completions", of(Form::Chat))
}

async fn models(State(server): State<Shared>) -> Answer<Json<Value>> {
    let saved = server.blocking(|server| Ok(server.store.list_all())).await?;
    let others =
        server.clients().model_ids().into_iter().chain(saved.iter().map(|(address, _)| address.to_string()));
    let model = |id| json!({ "id": id, "object": "model", "created": 0, "owned_by": "shardwright" });
    let all = Vec::from_iter([server.name().into()].into_iter().chain(others).map(model));
    Ok(Json(json!({ "object": "list", "data": all })))
}

/// The served model, saved weights, a model that trains, or a sampler.
async fn weights(server: &Shared, name: &str) -> Answer<Weights> {
    if name.starts_with("tinker://") {
        return server.saved_weights(name).await;
    }
    let mut clients = server.clients();
    let open = clients
        .model(name)
        .map(|_| Weights::Current(name.into()))
        .or_else(|_| clients.sampler(name).map(|own| own.weights));
    open.or_else(|_| server.require_name(name).map(|()| Weights::Base))
}

async fn complete(server: Shared, request: Request, form: Form) -> Answer<Response> {
    let weights = weights(&server, &request.model).await?;
    // Until it is read, it counts for its size.
    let admission = server.queue.admit(request.numbers())?;
    let asked = server.blocking(move |server| request.read(server, form)).await?;
    drop(admission);
    let admission = server.queue.admit(asked.numbers)?;
    let job = |(prompt, sampling): &(Vec<u32>, shardwright_runtime::Sampling)| {
        server.queue.submit(Job::Sample {
            weights: weights.clone(),
            prompt: prompt.clone(),
            sampling: sampling.clone(),
        })
    };
    let tickets = Vec::from_iter(asked.prompts.iter().map(job));
    let (streams, writer) = (asked.streams, Writer::new(asked));
    if !streams {
        let samples = future::try_join_all(tickets.into_iter().map(Ticket::samples)).await?;
        return server.blocking(move |_| Ok(Json(writer.whole(samples)?).into_response())).await;
    }

    let mut tokens = stream::select_all(
        tickets.into_iter().enumerate().map(|(prompt, ticket)| tokens(prompt, ticket).boxed()),
    );
    // A refusal comes before any token, and can still be a status.
    let first =
        tokens.next().await.unwrap_or_else(|| Err(Refusal::new(Kind::Server, "there is no token")))?;
    let state = Some((writer, stream::iter([Ok(first)]).chain(tokens), admission));
    let events = stream::unfold(state, |state| async move {
        let (mut writer, mut tokens, admission) = state?;
        let chunks =
            tokens.next().await.map(|token| token.and_then(|(prompt, drawn)| writer.chunks(prompt, drawn)));
        let texts = |chunks: Vec<Value>| Vec::from_iter(chunks.iter().map(Value::to_string));
        Some(match chunks {
            Some(Ok(chunks)) => (texts(chunks), Some((writer, tokens, admission))),
            Some(Err(refusal)) => (vec![refusal.body().to_string()], None),
            None => ([texts(writer.last_chunks()), vec!["[DONE]".into()]].concat(), None),
        })
    });
    Ok(Sse::new(events.flat_map(stream::iter).map(|data| Ok::<_, Infallible>(Event::default().data(data))))
        .into_response())
}

fn tokens(prompt: usize, ticket: Ticket) -> impl stream::Stream<Item = Answer<(usize, Drawn)>> {
    stream::try_unfold(ticket, move |mut ticket| async move {
        Ok(ticket.token().await?.map(|drawn| ((prompt, drawn), ticket)))
    })
}
