//! Turns SIGTERM, SIGHUP and Ctrl-C into a request that all ranks answer between the same steps.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use shardwright_runtime::Trainer;

use crate::rank;

/// The error of a run that a signal ended early, with every finished step saved.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("stopped by a signal; the same command goes on from here, as does any with --resume")]
pub struct Stopped {
    pub(super) signal: u8,
}

impl Stopped {
    /// What a shell reports for a process that the signal killed.
    pub fn exit_status(self) -> u8 {
        128 + self.signal
    }
}

#[derive(Default)]
pub struct Stop {
    request: Arc<OnceLock<Stopped>>,
    /// A library's caller keeps its own handlers of signals.
    is_by_caller: bool,
    has_begun: AtomicBool,
}

impl Stop {
    pub fn by_caller() -> Self {
        Self { is_by_caller: true, ..Self::default() }
    }

    /// As Ctrl-C. Returns whether the steps have begun, so that there will be something to save.
    pub fn request(&self) -> bool {
        _ = self.request.set(Stopped { signal: 2 });
        self.has_begun.load(Ordering::SeqCst)
    }

    pub fn requested(&self) -> Option<Stopped> {
        self.request.get().copied()
    }

    /// Before the first step, a request ends the run at once.
    pub fn check(&self) -> Result<()> {
        self.requested().map_or(Ok(()), |stopped| Err(stopped.into()))
    }

    /// The steps begin.
    pub fn listen(&self) -> Result<()> {
        self.has_begun.store(true, Ordering::SeqCst);
        if self.is_by_caller { self.check() } else { self.listen_for_signals() }
    }

    #[cfg(unix)]
    fn listen_for_signals(&self) -> Result<()> {
        use std::time::{Duration, Instant};

        use anyhow::Context;
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

        /// Launchers forward a signal that their whole group also got, so one request can arrive twice.
        const ECHO: Duration = Duration::from_secs(1);

        // SAFETY: a zeroed `sigaction` is valid, and with no new action the call only fills it in.
        let under_nohup = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0
                && action.sa_sigaction == libc::SIG_IGN
        };
        let heard = [SIGINT, SIGTERM].into_iter().chain((!under_nohup).then_some(SIGHUP));
        let mut signals = signal_hook::iterator::Signals::new(heard).context("cannot listen for signals")?;
        let request = Arc::clone(&self.request);
        let listen = move || {
            let mut first = None;
            for signal in signals.forever() {
                let stopped = Stopped { signal: signal as u8 };
                let waited = first.get_or_insert_with(Instant::now).elapsed();
                if request.set(stopped).is_ok() {
                    // Standard error may be a full pipe, and this thread must stay free for the next signal.
                    let notice =
                        || crate::terminal::notice("saving once this step ends; Ctrl-C quits without saving");
                    drop(std::thread::Builder::new().spawn(notice));
                } else if signal == SIGINT && waited > ECHO {
                    signal_hook::low_level::exit(stopped.exit_status().into());
                }
            }
        };
        std::thread::Builder::new()
            .name("signals".into())
            .spawn(listen)
            .context("cannot listen for signals")?;
        Ok(())
    }

    #[cfg(not(unix))]
    fn listen_for_signals(&self) -> Result<()> {
        Ok(())
    }
}

/// A rank that cannot go on stops them all at the same place, so that they can still save together.
pub fn on_all_ranks<T>(trainer: &mut Trainer, here: Result<T>) -> Result<Result<T>> {
    Ok(agree(trainer, here, false)?.map(|(value, _)| value))
}

/// As `on_all_ranks`, and also tells whether `wish` holds on any rank.
pub fn agree<T>(trainer: &mut Trainer, here: Result<T>, wish: bool) -> Result<Result<(T, bool)>> {
    // The wish; above that, a signal's number; and above those, the rank that has an error.
    const SIGNALS: u64 = 2;
    const ERRORS: u64 = 512;
    let reason = here.as_ref().err().map_or(wish.into(), |error| match error.downcast_ref::<Stopped>() {
        Some(stopped) => SIGNALS + u64::from(stopped.signal),
        None => ERRORS + u64::from(rank::own()),
    });
    Ok(match trainer.highest(reason)? {
        highest if highest < SIGNALS || reason >= ERRORS => here.map(|value| (value, highest > 0)),
        signal @ ..ERRORS => Err(Stopped { signal: (signal - SIGNALS) as u8 }.into()),
        failed => Err(anyhow!("rank {} cannot go on; its own error says why", failed - ERRORS)),
    })
}
