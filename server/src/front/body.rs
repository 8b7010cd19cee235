//! Requests' bodies, read within bounds on their size, on their sum and on their time.

use axum::body::{Bytes, HttpBody, to_bytes};
use axum::extract::{FromRequest, Request};
use serde::de::DeserializeOwned;
use tokio::sync::OwnedSemaphorePermit;

use super::Shared;
use crate::base::limits::{BODY_BYTES, READING_TIME};
use crate::base::refusal::{Answer, Kind, Refusal};

pub struct JsonBody<T>(pub T);
/// It goes on counting among the bodies that are being read, until its handler has turned it into a job.
pub struct ProtoBody<T>(pub T, pub OwnedSemaphorePermit);

async fn read<T, E: std::fmt::Display>(
    request: Request,
    server: &Shared,
    parse: fn(Bytes) -> Result<T, E>,
) -> Answer<(T, OwnedSemaphorePermit)> {
    let too_large = || Refusal::new(Kind::TooLarge, format!("a body has at most {} MiB", BODY_BYTES >> 20));
    let bytes = request.body().size_hint().exact().unwrap_or(BODY_BYTES as u64);
    if bytes > BODY_BYTES as u64 {
        return Err(too_large());
    }
    let room = server.reading.clone().acquire_many_owned(bytes as u32).await.expect("it is never closed");
    let body = tokio::time::timeout(READING_TIME, to_bytes(request.into_body(), BODY_BYTES)).await;
    let body =
        body.map_err(|_| Refusal::invalid("the body took too long to come"))?.map_err(|_| too_large())?;
    Ok((parse(body).map_err(|cause| Refusal::invalid(format!("the body cannot be read: {cause}")))?, room))
}

impl<T: DeserializeOwned> FromRequest<Shared> for JsonBody<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, server: &Shared) -> Answer<Self> {
        read(request, server, |body| serde_json::from_slice(&body)).await.map(|(own, _)| JsonBody(own))
    }
}

impl<T: prost::Message + Default> FromRequest<Shared> for ProtoBody<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, server: &Shared) -> Answer<Self> {
        read(request, server, T::decode).await.map(|(own, room)| ProtoBody(own, room))
    }
}
