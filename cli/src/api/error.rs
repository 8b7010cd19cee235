//! Why a call failed, by what the caller can do about it.

use shardwright_runtime as runtime;
use shardwright_runtime::backend::DeviceError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each has its whole message, causes included.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file could not be read, written or fetched.
    #[error("{0}")]
    File(String),
    #[error("{0}")]
    Device(String),
    #[error("{0}")]
    Job(String),
    /// A metric broke a bound of the spec's `assert`.
    #[error("{0}")]
    Bound(String),
    /// What the caller gave was refused.
    #[error("{0}")]
    Input(String),
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let kind = match error.downcast_ref() {
            Some(runtime::Error::Io { .. } | runtime::Error::Hub { .. }) => Self::File,
            Some(runtime::Error::Device(_) | runtime::Error::DeviceUnavailable(_)) => Self::Device,
            Some(runtime::Error::Job(_)) => Self::Job,
            Some(runtime::Error::Bound { .. }) => Self::Bound,
            None if error.is::<std::io::Error>() => Self::File,
            None if error.is::<DeviceError>() => Self::Device,
            _ => Self::Input,
        };
        kind(format!("{error:#}"))
    }
}

impl From<runtime::Error> for Error {
    fn from(error: runtime::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

pub(super) fn require(holds: bool, refusal: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Input(refusal.into())) }
}
