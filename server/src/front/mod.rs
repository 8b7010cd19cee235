//! What the two protocols' handlers share.

pub mod body;
pub mod clients;
pub mod futures;
pub mod key;
pub mod store;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use shardwright_runtime::{Plan, Sampling, Tokenizer};
use tokio::sync::Semaphore;

use self::clients::Clients;
use self::futures::Futures;
use self::key::Key;
use self::store::{Address, Store};
use crate::base::limits::{READING_BYTES, SAMPLES, STOP_BYTES, STOPS};
use crate::base::random;
use crate::base::refusal::{Answer, Kind, Refusal, require};
use crate::engine::job::Weights;
use crate::engine::queue::Queue;

/// The model, as clients see it.
pub struct Served {
    /// What they may call it. The first is what the server does.
    pub names: Vec<String>,
    pub tokenizer: Option<Tokenizer>,
    /// The hub id or the absolute folder from which a client can load the tokenizer.
    pub tokenizer_source: Option<String>,
    /// Why it does not train, if it does not.
    pub no_training: Option<&'static str>,
}

pub struct Server {
    pub served: Served,
    pub plan: Plan,
    pub queue: Queue,
    pub store: Store,
    pub futures: Futures,
    clients: Mutex<Clients>,
    key: Key,
    reading: Arc<Semaphore>,
}

pub type Shared = Arc<Server>;

impl Server {
    pub fn new(served: Served, plan: Plan, queue: Queue, store: Store, key: Key, most_models: usize) -> Self {
        let (clients, reading) = (Clients::new(most_models).into(), Semaphore::new(READING_BYTES).into());
        Server { served, plan, queue, store, futures: Futures::default(), clients, key, reading }
    }

    pub fn name(&self) -> &str {
        &self.served.names[0]
    }

    pub fn clients(&self) -> MutexGuard<'_, Clients> {
        self.clients.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn require_name(&self, name: &str) -> Answer<()> {
        let is_known =
            self.served.names.iter().any(|own| own.trim_end_matches('/') == name.trim_end_matches('/'));
        let unknown =
            || Refusal::new(Kind::Unknown, format!("this server has {}, and not {name}", self.name()));
        is_known.then_some(()).ok_or_else(unknown)
    }

    pub fn require_training(&self) -> Answer<()> {
        let refusal = |cause| Refusal::invalid(format!("this server has no adapters for clients: {cause}"));
        self.served.no_training.as_ref().map_or(Ok(()), |cause| Err(refusal(cause)))
    }

    /// For work on files or long texts, which must not hold up other requests.
    pub async fn blocking<T: Send + 'static>(
        self: &Shared,
        work: impl FnOnce(&Server) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let server = self.clone();
        tokio::task::spawn_blocking(move || work(&server))
            .await
            .map_err(|cause| Refusal::new(Kind::Server, cause))?
    }

    pub async fn saved_weights(self: &Shared, path: &str) -> Answer<Weights> {
        let address = Address::parse(path)?;
        self.require_training()?;
        self.blocking(move |server| {
            server.store.read(&address).map(|_| Weights::Saved(server.store.folder(&address)))
        })
        .await
    }

    /// Gives the settings a seed and a length, and returns how many log-probabilities they ask for.
    pub fn settle(&self, prompt: &[u32], sampling: &mut Sampling) -> Answer<usize> {
        let Sampling { samples, stop, stop_tokens, .. } = &*sampling;
        require((1..=SAMPLES).contains(samples), || format!("a request has from 1 to {SAMPLES} samples"))?;
        let stops = stop.len() + stop_tokens.as_ref().map_or(0, Vec::len);
        require(stops <= STOPS && stop.iter().all(|text| text.len() <= STOP_BYTES), || {
            format!("a request has at most {STOPS} stops, of at most {STOP_BYTES} bytes")
        })?;
        let (length, holds) = (prompt.len(), self.plan.seq() + 1);
        let wanted = *sampling.max_tokens.get_or_insert(holds.saturating_sub(length).max(1));
        require(wanted <= holds.saturating_sub(length), || {
            format!(
                "a prompt of {length} tokens and {wanted} more are over this server's context of {holds}; --seq sets that"
            )
        })?;
        sampling.seed.get_or_insert_with(|| random() as u64);
        let scored = wanted + if sampling.prompt_logprobs { length } else { 0 };
        Ok((sampling.samples * scored).saturating_mul(sampling.top_logprobs.saturating_add(1)))
    }
}

/// Lets a request with the key through, and reads nothing more of any other.
pub async fn admit(State(server): State<Shared>, request: Request, next: Next) -> Answer<Response> {
    server.key.check(request.headers())?;
    Ok(next.run(request).await)
}

pub async fn remove_expired(server: Shared) {
    loop {
        if let Err(fault) = server.blocking(|server| server.store.remove_expired()).await {
            eprintln!("note: an expired checkpoint was not removed: {}", fault.message);
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}
