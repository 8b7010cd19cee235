//! `shardwright._native`. Arrays cross as bytes, and the Python half gives them their types and shapes.

mod dlpack;
mod errors;
mod examples;
mod generate;
mod head;
mod jobs;
mod owner;
mod plan;
mod trainer;

use std::ffi::OsString;

use pyo3::prelude::*;
use shardwright_runtime::cuda::libraries::set_python_path;

/// Runs the command line, and returns its exit status.
#[pyfunction]
fn command(py: Python, words: Vec<OsString>) -> u8 {
    py.detach(|| shardwright_cli::command::run(words))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    let folders = module.py().import("sys")?.getattr("path")?.try_iter()?;
    set_python_path(folders.filter_map(|folder| folder.ok()?.extract().ok()).collect());
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add("LIBRARY_COLUMNS", shardwright_runtime::LIBRARY_COLUMNS)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(dlpack::read, module)?)?;
    module.add_function(wrap_pyfunction!(examples::is_column, module)?)?;
    module.add_function(wrap_pyfunction!(jobs::export, module)?)?;
    module.add_class::<jobs::Run>()?;
    module.add_class::<head::FusedHead>()?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_class::<trainer::WeightStream>()
}
