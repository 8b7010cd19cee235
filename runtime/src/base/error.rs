//! The runtime's errors. Each message says where, why, and what would work.

use std::path::{Path, PathBuf};

use crate::base::host_memory::Limit;

/// What the runtime's functions return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the runtime refused an input or could not go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: std::io::Error },
    /// A file or folder does not hold what it should.
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    /// One line of a data file or other text was refused. Lines count from 1.
    #[error("{}:{line}: {cause}", path.display())]
    Data { path: PathBuf, line: u64, cause: String },
    /// An example that the caller built was refused. `index` is its place in the caller's slice.
    #[error("example {index}: {cause}")]
    Example { index: usize, cause: String },
    /// A model could not be fetched from the Hugging Face hub.
    #[error("{id}: {cause}")]
    Hub { id: String, cause: String },
    /// The tensors of a model or checkpoint are not those of the plan.
    #[error("the tensors in {origin} do not fit the plan:{}", list(faults))]
    Weights { origin: String, faults: Vec<String> },
    /// The tensors fit, but the model that they come from computes something else with them.
    #[error(
        "the plan's model is not that of {origin}:{}\nuse that model as it is, or say that the change is meant with \
         --allow-model-change (`allow_model_change` in the library)",
        list(differences)
    )]
    ModelChanged { origin: String, differences: Vec<String> },
    /// The plan is damaged, or is not for this version.
    #[error("{0}")]
    Plan(String),
    /// A driver, library or GPU that the plan needs is not here.
    #[error("{0}")]
    DeviceUnavailable(String),
    /// The device failed, or has too little memory.
    #[error("{0}")]
    Device(String),
    /// Another rank failed, died or hangs, or the ranks disagree. The message names the rank.
    #[error("{0}")]
    Job(String),
    /// A metric broke a bound of the spec's `assert`. The call did all its work, and `step` is what
    /// [`Trainer::step`](crate::Trainer::step) would have returned.
    #[error("{cause}")]
    Bound { cause: String, step: Option<Box<crate::Step>> },
    /// The call or setting makes no sense here.
    #[error("{0}")]
    Request(String),
}

fn list(faults: &[String]) -> String {
    const SHOWN: usize = 12;
    let mut text: String = faults.iter().take(SHOWN).map(|fault| format!("\n  {fault}")).collect();
    if faults.len() > SHOWN {
        text += &format!("\n  and {} more", faults.len() - SHOWN);
    }
    text
}

/// Why a back end, or its link to the other ranks, cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum DeviceError {
    /// A driver, library or GPU that the plan needs is not here. The message says how to get it.
    #[error("{0}")]
    Unavailable(String),
    #[error("the plan needs {needed} bytes of {device} memory, and {available} are free{limit}")]
    OutOfMemory { device: String, needed: u64, available: u64, limit: Limit },
    #[error("{0}")]
    Failed(String),
    /// The job has ended, for a cause that names a rank.
    #[error("{0}")]
    Job(String),
}

impl DeviceError {
    pub(crate) fn alone() -> Self {
        DeviceError::Failed(
            "the plan exchanges data with other ranks, and this one has no link to them".into(),
        )
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        match error {
            DeviceError::Unavailable(cause) => Self::DeviceUnavailable(cause),
            DeviceError::Job(cause) => Self::Job(cause),
            error => Self::Device(error.to_string()),
        }
    }
}

impl Error {
    /// For `map_err`: names the file that an I/O error is about.
    pub(crate) fn io(path: &Path) -> impl Fn(std::io::Error) -> Self + '_ {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn file(path: &Path, cause: impl ToString) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }
}
