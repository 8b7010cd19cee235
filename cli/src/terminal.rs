//! Results go to standard output, and all else to standard error. A closed pipe is never a panic.
//! In a job, ranks other than 0 print only errors.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};

use anyhow::{Context, Result};
use shardwright_spec::Diagnostics;

use crate::rank;

/// Prints a result, and ends its line. `false` if the reader has gone, as `head` does.
pub fn try_print(text: impl Display) -> Result<bool> {
    if !rank::leads() {
        return Ok(true);
    }
    match writeln!(stdout().lock(), "{}", text.to_string().trim_end_matches('\n')) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print(text: impl Display) -> Result<()> {
    try_print(text).map(drop)
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

pub fn status(text: impl Display) {
    if rank::leads() {
        report(text);
    }
}

/// One write, so that the lines of several ranks do not mix.
fn report(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = stderr().write_all(format!("{text}\n").as_bytes());
}

thread_local! {
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub fn notice(text: impl Display) {
    let text = text.to_string();
    COLLECTED.with_borrow_mut(|collected| match collected {
        Some(notices) => notices.push(text),
        None => status(format_args!("note: {text}")),
    });
}

/// Returns the notices that this thread gives during `work`, which are then not printed.
pub fn collect_notices<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let outer = COLLECTED.replace(Some(Vec::new()));
    (work(), COLLECTED.replace(outer).unwrap_or_default())
}

pub fn error(error: &anyhow::Error) {
    let in_envelope = || match error.downcast_ref() {
        Some(shardwright_driver::Error::Planner(shardwright_planner::Error::Spec(diagnostics))) => {
            Some(diagnostics)
        }
        _ => None,
    };
    match error.downcast_ref::<Diagnostics>().or_else(in_envelope) {
        Some(diagnostics) => {
            let no_color = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
            report(diagnostics.render(stderr().is_terminal() && !no_color));
        }
        None if rank::leads() => report(format_args!("error: {error:#}")),
        None => report(format_args!("error on rank {}: {error:#}", rank::own())),
    }
}

/// Such as `1 step` or `3 steps`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
