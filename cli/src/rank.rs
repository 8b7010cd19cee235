//! Which rank this process is, in a job that a launcher started.

use std::sync::OnceLock;

use shardwright_runtime::{Rendezvous, Result};

static RANK: OnceLock<u32> = OnceLock::new();

pub fn own() -> u32 {
    RANK.get().copied().unwrap_or(0)
}

/// Whether this process prints results and writes logs.
pub fn leads() -> bool {
    own() == 0
}

pub fn rendezvous() -> Result<Option<Rendezvous>> {
    Ok(Rendezvous::from_env()?.inspect(|rendezvous| _ = RANK.set(rendezvous.rank())))
}
