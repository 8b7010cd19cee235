//! Why a request gets no result.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use shardwright_runtime::Error;

pub type Answer<T> = Result<T, Refusal>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Invalid,
    Key,
    Unknown,
    Gone,
    TooLarge,
    Busy,
    Server,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub kind: Kind,
    pub message: String,
}

impl Refusal {
    /// A long message is cut, since it may quote the request.
    pub fn new(kind: Kind, message: impl Display) -> Self {
        Refusal { kind, message: message.to_string().chars().take(2000).collect() }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Kind::Invalid, message)
    }

    /// OpenAI's clients read `error`, and Tinker's `detail`.
    pub fn body(&self) -> Value {
        let kind = if self.kind == Kind::Server { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message, "type": kind }, "detail": self.message })
    }
}

pub fn require(holds: bool, cause: impl FnOnce() -> String) -> Answer<()> {
    if holds { Ok(()) } else { Err(Refusal::invalid(cause())) }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Example { cause, .. } => Refusal::invalid(cause),
            Error::Request(_) | Error::File { .. } | Error::Weights { .. } => Refusal::invalid(error),
            Error::ModelChanged { differences, .. } => Refusal::invalid(format!(
                "it is of another model than the served one: {}",
                differences.join("; ")
            )),
            _ => Refusal::new(Kind::Server, error),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.kind {
            Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::Key => StatusCode::UNAUTHORIZED,
            Kind::Unknown => StatusCode::NOT_FOUND,
            Kind::Gone => StatusCode::GONE,
            Kind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Kind::Busy => StatusCode::TOO_MANY_REQUESTS,
            Kind::Server => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.body())).into_response()
    }
}
