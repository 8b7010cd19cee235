//! A plan: compiled or read, written, and explained.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright::runtime;
use shardwright_cli::api::{self, Keywords};
use shardwright_runtime::PlanInternals;

use crate::errors::{InputError, detached, raise};

#[pyclass(frozen, module = "shardwright._native")]
pub struct Plan(pub runtime::Plan);

fn refuse(cause: impl std::fmt::Display) -> PyErr {
    InputError::new_err(format!("{cause:#}"))
}

#[pymethods]
impl Plan {
    #[staticmethod]
    fn compile(py: Python, source: PathBuf, keywords: Keywords) -> PyResult<(Self, Option<PathBuf>)> {
        detached(py, || api::compile(&source, &keywords)).map(|(plan, adapter)| (Self(plan), adapter))
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf) -> PyResult<Self> {
        py.detach(|| runtime::Plan::load(path)).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn from_bytes(py: Python, bytes: &[u8]) -> PyResult<Self> {
        py.detach(|| runtime::Plan::from_bytes(bytes)).map(Self).map_err(raise)
    }

    fn to_bytes(&self, py: Python) -> PyResult<Vec<u8>> {
        py.detach(|| shardwright_plan::Plan::bytes_of(self.0.envelope(), self.0.body()).map_err(refuse))
    }

    fn explain(&self, py: Python) -> PyResult<String> {
        py.detach(|| {
            serde_json::to_string(&shardwright_planner::explain_fully(self.0.envelope(), self.0.body()))
                .map_err(refuse)
        })
    }

    fn ranks(&self) -> u32 {
        self.0.ranks()
    }

    fn loss_columns(&self) -> Vec<String> {
        self.0.loss_columns().into()
    }

    fn parameters(&self) -> Vec<(String, Vec<usize>)> {
        self.0.parameters().map(|parameter| (parameter.name, parameter.shape)).collect()
    }
}
