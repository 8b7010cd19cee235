//! Work whose answer a client fetches later, perhaps more than once. Its id follows from the request, so a request that is
//! sent again starts nothing.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::base::limits::{ANSWER_BYTES, ANSWERS};
use crate::base::refusal::{Answer, Kind, Refusal};
use crate::engine::queue::Admission;

#[derive(Clone)]
pub struct Reply {
    media_type: &'static str,
    bytes: Bytes,
}

impl Reply {
    pub fn json(value: Value) -> Self {
        Reply { media_type: "application/json", bytes: value.to_string().into() }
    }

    pub fn proto(message: impl prost::Message) -> Self {
        Reply { media_type: "application/x-protobuf", bytes: message.encode_to_vec().into() }
    }

    /// Work that failed is still an answer.
    fn failure(Refusal { kind, message }: Refusal) -> Self {
        Reply::json(
            json!({ "error": message, "category": if kind == Kind::Server { "server" } else { "user" } }),
        )
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, self.media_type)], self.bytes).into_response()
    }
}

#[derive(Default)]
struct Table {
    replies: HashMap<String, watch::Receiver<Option<Reply>>>,
    /// The oldest first, each with its size.
    ended: VecDeque<(String, usize)>,
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct Futures(Arc<Mutex<Table>>);

impl Futures {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn has(&self, id: &str) -> bool {
        self.table().replies.contains_key(id)
    }

    /// Does nothing if there is work of this id. Otherwise the work runs, whatever becomes of the connection.
    pub fn start(
        &self,
        id: &str,
        admit: impl FnOnce() -> Answer<Admission>,
        work: impl Future<Output = Answer<Reply>> + Send + 'static,
    ) -> Answer<()> {
        let mut table = self.table();
        if table.replies.contains_key(id) {
            return Ok(());
        }
        let (admission, (sender, receiver)) = (admit()?, watch::channel(None));
        table.replies.insert(id.into(), receiver);
        let (futures, id) = (self.clone(), id.to_string());
        tokio::spawn(async move {
            let reply = work.await.unwrap_or_else(Reply::failure);
            let (size, mut table) = (reply.bytes.len(), futures.table());
            sender.send_replace(Some(reply));
            table.ended.push_back((id, size));
            table.bytes += size;
            while (table.bytes > ANSWER_BYTES || table.ended.len() > ANSWERS)
                && let Some((oldest, size)) = table.ended.pop_front()
            {
                table.replies.remove(&oldest);
                table.bytes -= size;
            }
            drop(admission);
        });
        Ok(())
    }

    pub async fn reply(&self, id: &str) -> Answer<Reply> {
        let gone = || Refusal::new(Kind::Gone, format!("the server has no answer to {id}, or no longer"));
        let mut receiver = self.table().replies.get(id).cloned().ok_or_else(gone)?;
        let reply = receiver.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
        reply.ok_or_else(gone)
    }
}
