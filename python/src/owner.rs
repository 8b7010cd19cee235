//! What owns a device and a place in a job. Every call runs without the GIL, and calls from several threads take turns.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use shardwright::runtime::{Error, Rendezvous, Result};
use shardwright_cli::api;

use crate::errors::detached;

/// The rank, the world size, the address, the local rank and the timeout in seconds.
pub type Job = (u32, u32, String, u32, f64);

pub fn rendezvous((rank, world_size, address, local_rank, seconds): Job) -> Result<Rendezvous> {
    let timeout = Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds > 0.0 && seconds < 1e9);
    let timeout = timeout.ok_or_else(|| Error::Request(format!("{seconds} seconds is no timeout")))?;
    Ok(Rendezvous::new(rank, world_size, &address)?.local_rank(local_rank).timeout(timeout))
}

pub struct Owner<T> {
    name: &'static str,
    open: Mutex<Option<T>>,
}

impl<T: Send> Owner<T> {
    pub fn open<E: Into<api::Error> + Send>(
        py: Python,
        name: &'static str,
        open: impl FnOnce() -> Result<T, E> + Send,
    ) -> PyResult<Self> {
        Ok(Self { name, open: Mutex::new(Some(detached(py, open)?)) })
    }

    pub fn with<R: Send>(
        &self,
        py: Python,
        call: impl FnOnce(&mut T) -> api::Result<R> + Send,
    ) -> PyResult<R> {
        let closed = || Error::Request(format!("this {} is closed", self.name));
        detached(py, || call(self.open.lock().map_err(|_| closed())?.as_mut().ok_or_else(closed)?))
    }

    pub fn close(&self, py: Python) {
        py.detach(|| drop(self.open.lock().unwrap_or_else(PoisonError::into_inner).take()));
    }
}
