//! Errors and notices as the exceptions and the warning of `shardwright.errors`.

use pyo3::prelude::*;
use shardwright_cli::api::{Error, collect_notices, with_keywords};

pyo3::import_exception!(shardwright.errors, BoundError);
pyo3::import_exception!(shardwright.errors, DeviceError);
pyo3::import_exception!(shardwright.errors, FileError);
pyo3::import_exception!(shardwright.errors, InputError);
pyo3::import_exception!(shardwright.errors, JobError);
pyo3::import_exception!(shardwright.errors, Notice);

pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = with_keywords(&error.to_string());
    match error {
        Error::File(_) => FileError::new_err(message),
        Error::Device(_) => DeviceError::new_err(message),
        Error::Job(_) => JobError::new_err(message),
        Error::Bound(_) => BoundError::new_err(message),
        Error::Input(_) => InputError::new_err(message),
    }
}

/// Does `work` without the GIL. Its notices become warnings, at the line that called the package.
pub fn detached<T: Send, E: Into<Error> + Send>(
    py: Python,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    let (result, notices) = py.detach(|| collect_notices(work));
    let result = result.map_err(raise);
    for notice in notices {
        let warned =
            py.import("warnings")?.call_method1("warn", (with_keywords(&notice), py.get_type::<Notice>(), 2));
        if result.is_ok() {
            warned?;
        }
    }
    result
}
