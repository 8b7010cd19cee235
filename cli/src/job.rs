//! This process as one rank of a job that a launcher started: how it joins, and how it ends.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::anyhow;
use shardwright_driver::Plan;
use shardwright_runtime::link::Link;
use shardwright_runtime::{Device, Rendezvous, Result, Trainer, TrainerInternals};

use crate::terminal;

/// How long a rank of a failed job has to end by itself. One that is stuck, in a read or in a driver, never would.
const GRACE: Duration = Duration::from_secs(3);

/// Outlives the last trainer, so that the others can be told of the error that dropped it.
static LINK: Mutex<Option<Link>> = Mutex::new(None);

pub fn join(plan: &Plan, device: Device, rendezvous: Rendezvous) -> Result<Trainer> {
    let quit_soon = |cause: &str| {
        let error = anyhow!("{cause}");
        std::thread::spawn(move || {
            std::thread::sleep(GRACE);
            // Standard error may be the very thing that is stuck.
            std::thread::spawn(move || terminal::error(&error));
            std::thread::sleep(GRACE / 10);
            quit();
        });
    };
    let trainer = Trainer::join(plan, device, rendezvous.on_failure(quit_soon))?;
    *LINK.lock().unwrap_or_else(PoisonError::into_inner) = trainer.link().cloned();
    Ok(trainer)
}

/// Without the libraries' exit handlers, which may wait for the GPU.
fn quit() {
    #[cfg(unix)]
    signal_hook::low_level::exit(1);
    #[cfg(not(unix))]
    std::process::exit(1);
}

/// An error that is this rank's own ends the job on all ranks.
pub fn leave(error: Option<&anyhow::Error>) {
    let Some(link) = LINK.lock().unwrap_or_else(PoisonError::into_inner).clone() else { return };
    if let Some(error) = error {
        link.fail(format_args!("{error:#}"));
    }
    link.leave();
}
