//! The commands `train` and `export`, in this process.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright_cli::api::{self, Export, Keywords, Stop};

use crate::errors::{detached, raise};

/// The fields of `Export` in order.
pub type Choices = (String, Option<String>, Option<String>, Option<PathBuf>, bool);

pub fn chosen((format, dtype, max_shard_size, base_model, force): Choices) -> Export {
    Export { format, dtype, max_shard_size, base_model, force }
}

#[pyfunction]
pub fn export(py: Python, run: PathBuf, best: bool, folder: PathBuf, choices: Choices) -> PyResult<()> {
    detached(py, || chosen(choices).of_checkpoint(&run, best, &folder))
}

/// One thread trains, and another may stop it.
#[pyclass(frozen, module = "shardwright._native")]
pub struct Run(Stop);

#[pymethods]
impl Run {
    #[new]
    fn new() -> Self {
        Self(Stop::by_caller())
    }

    /// Notices are printed among the steps, as the command prints them.
    fn train(&self, py: Python, model: PathBuf, keywords: Keywords, scratch: &str) -> PyResult<PathBuf> {
        py.detach(|| api::train(&model, &keywords, scratch, &self.0)).map_err(raise)
    }

    fn stop(&self) -> bool {
        self.0.request()
    }
}
