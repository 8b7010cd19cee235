//! Serves one trainer over HTTP: training and sampling by Tinker's protocol, and completions by OpenAI's.
//!
//! Handlers turn requests into jobs, and the engine runs those one after another on the caller's thread. In a job of
//! several ranks, rank 0 listens and gives every rank the same jobs.
//!
//! A folder imports only those before it: `base`, `engine`, `front`, `openai`, `tinker`.

mod base;
mod engine;
mod front;
mod openai;
mod tinker;

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::Uri;
use axum::middleware;
use axum::serve::ListenerExt;
use shardwright_runtime::Trainer;

use crate::base::refusal::{Kind, Refusal};
use crate::engine::Engine;
pub use crate::front::Served;
use crate::front::Server;
use crate::front::key::Key;
pub use crate::front::key::{KEY_FILE, KEY_VARIABLE};
use crate::front::store::Store;

/// What rank 0 takes before the model loads, so that a port or a folder in use is refused at once.
pub struct Listener {
    socket: TcpListener,
    store: Store,
    key: Key,
}

impl Listener {
    /// Without a `key`, it is that in the folder, which gets one if it has none.
    pub fn open(host: &str, port: u16, folder: &Path, key: Option<&str>) -> Result<Self> {
        let socket = TcpListener::bind((host, port))
            .with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))?;
        let given = key.map(Key::new).transpose().context(KEY_VARIABLE)?;
        let store = Store::open(folder)?;
        Ok(Listener { socket, store, key: given.map_or_else(|| Key::of_folder(folder), Ok)? })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.socket.local_addr()?)
    }
}

/// Calls `ready` once requests are answered, and returns only if the device or the job fails.
pub fn serve(
    trainer: Trainer,
    served: Served,
    listener: Option<Listener>,
    ready: impl FnOnce(),
) -> Result<()> {
    let plan = trainer.plan().clone();
    let (engine, queue) = Engine::new(trainer, served.tokenizer.clone(), listener.is_some())?;
    let Some(Listener { socket, store, key }) = listener else { return engine.run() };
    let server = Arc::new(Server::new(served, plan, queue, store, key, engine.most_models()));
    let unknown =
        |uri: Uri| async move { Refusal::new(Kind::Unknown, format!("this server has no {}", uri.path())) };
    let routes = openai::routes()
        .merge(tinker::routes())
        .fallback(unknown)
        .layer(middleware::from_fn_with_state(server.clone(), front::admit))
        .with_state(server.clone());

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(4)
        .max_blocking_threads(8)
        .enable_all()
        .build()?;
    let _inside = runtime.enter();
    socket.set_nonblocking(true)?;
    // Without it, a stream's small writes would wait for one another.
    let socket = tokio::net::TcpListener::from_std(socket)?.tap_io(|stream| _ = stream.set_nodelay(true));
    runtime.spawn(axum::serve(socket, routes).into_future());
    runtime.spawn(front::remove_expired(server));
    ready();
    let failure = engine.run();
    runtime.shutdown_background();
    failure
}
