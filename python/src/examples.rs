//! Examples on their way in, and numbers on their way out.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use shardwright::runtime::{DataOptions, Error, Example, Result, Scores};
use shardwright_cli::api::Input;

/// The values, and the shape.
pub type Array = (PyBackedBytes, Vec<usize>);
/// An example's arrays by name.
pub type Arrays = BTreeMap<String, Array>;
pub type Bytes<'py> = Bound<'py, PyByteArray>;
/// The scores, the entropy, and the top ids with their log-probabilities.
pub type Scored<'py> = (Bytes<'py>, Option<Bytes<'py>>, Option<(Bytes<'py>, Bytes<'py>)>);

pub fn numbers<T: bytemuck::Pod>((bytes, _): &Array) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}

pub fn bytes<'py>(py: Python<'py>, values: &[impl bytemuck::Pod]) -> Bytes<'py> {
    PyByteArray::new(py, bytemuck::cast_slice(values))
}

pub fn scored(py: Python, one: Scores) -> Scored {
    let top = |top: Vec<Vec<_>>| {
        let (ids, logprobs): (Vec<u32>, Vec<f32>) = top.into_iter().flatten().unzip();
        (bytes(py, &ids), bytes(py, &logprobs))
    };
    (bytes(py, &one.scores), one.entropy.map(|entropy| bytes(py, &entropy)), one.top.map(top))
}

/// An example's arrays, or a record's JSON.
#[derive(FromPyObject)]
pub enum Given {
    Record(String),
    Arrays(Arrays),
}

pub fn inputs(all: Vec<Given>) -> Result<Vec<Input>> {
    let input = |(index, given)| match given {
        Given::Record(json) => Ok(Input::Record(json)),
        Given::Arrays(arrays) => example(&arrays)
            .map(Input::Example)
            .map_err(|cause| Error::Example { index, cause: cause.into() }),
    };
    all.into_iter().enumerate().map(input).collect()
}

/// Whether some format of records reads a key of this name.
#[pyfunction]
pub fn is_column(name: &str) -> bool {
    DataOptions::is_column(name)
}

fn example(arrays: &Arrays) -> Result<Example, &'static str> {
    let mut example = Example::new(numbers(arrays.get("input_ids").ok_or("it has no `input_ids`")?));
    for (name, array) in arrays {
        example = match name.as_str() {
            "input_ids" | "top_ids" | "top_logprobs" => example,
            "labels" => example.with_labels(numbers(array)),
            "mtp_labels" => example.with_mtp_labels(numbers(array)),
            "weights" => example.with_weights(numbers(array)),
            "routing" => example.with_routing(array.1.get(1).copied().unwrap_or(0), numbers(array)),
            _ => example.with_column(name, numbers(array)),
        };
    }
    let targets = example.tokens().len().saturating_sub(1);
    match (arrays.get("top_ids"), arrays.get("top_logprobs")) {
        (None, None) => Ok(example),
        (Some(ids @ (_, shape)), Some(logprobs))
            if *shape == logprobs.1 && shape.first() == Some(&targets) =>
        {
            let mut pairs = numbers(ids).into_iter().zip(numbers(logprobs));
            let width = pairs.len() / targets.max(1);
            Ok(example.with_teacher((0..targets).map(|_| pairs.by_ref().take(width).collect()).collect()))
        }
        _ => Err("`top_ids` and `top_logprobs` need one shape, with a row for each token after the first"),
    }
}
