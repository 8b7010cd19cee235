//! The fused head, on tensors that stay where they are.

use pyo3::prelude::*;
use shardwright::runtime::{self, HeadGradients, HeadOptions};

use crate::dlpack::{Capsule, borrow};
use crate::examples::{Array, Scored, numbers, scored};
use crate::owner::{Job, Owner, rendezvous};

/// The hidden states, the weight and the targets.
type Inputs<'py> = (Capsule<'py>, Capsule<'py>, Array);

#[pyclass(frozen, module = "shardwright._native")]
pub struct FusedHead(Owner<runtime::FusedHead>);

#[pymethods]
impl FusedHead {
    #[new]
    fn new(
        py: Python,
        weight: &Capsule,
        settings: (Option<u64>, f32, Option<f32>, u64),
        job: Option<Job>,
    ) -> PyResult<Self> {
        let (weight, mut options) = (borrow(weight, false)?, HeadOptions::default());
        (options.vocab, options.temperature, options.soft_cap, options.scratch_bytes) = settings;
        let open = || runtime::FusedHead::new(&weight, options, job.map(rendezvous).transpose()?);
        Owner::open(py, "head", open).map(Self)
    }

    fn close(&self, py: Python) {
        self.0.close(py);
    }

    fn calls(&self, py: Python) -> PyResult<(u64, u64)> {
        self.0.with(py, |head| Ok((head.calls().score, head.calls().backward)))
    }

    fn score<'py>(&self, py: Python<'py>, inputs: Inputs) -> PyResult<Scored<'py>> {
        let (hidden, weight) = (borrow(&inputs.0, false)?, borrow(&inputs.1, false)?);
        Ok(scored(py, self.0.with(py, |head| Ok(head.score(&hidden, &weight, &numbers(&inputs.2))?))?))
    }

    fn backward<'py>(
        &self,
        py: Python<'py>,
        inputs: Inputs,
        upstream: (Array, Option<Array>),
        results: (Capsule, Option<Capsule>),
    ) -> PyResult<Scored<'py>> {
        let (hidden, weight) = (borrow(&inputs.0, false)?, borrow(&inputs.1, false)?);
        let (logprobs, entropies) = (numbers(&upstream.0), upstream.1.as_ref().map(numbers));
        let gradients = HeadGradients {
            logprobs: &logprobs,
            entropies: entropies.as_deref(),
            hidden: borrow(&results.0, true)?,
            weight: results.1.as_ref().map(|capsule| borrow(capsule, true)).transpose()?,
        };
        let backward = |head: &mut runtime::FusedHead| {
            Ok(head.backward(&hidden, &weight, &numbers(&inputs.2), gradients)?)
        };
        Ok(scored(py, self.0.with(py, backward)?))
    }
}
