//! What measured kernels say about others of their name: the nearest of them correct the formula.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::shapes::Shape;
use crate::target::gpu::Gpu;

/// All of an op's launches on one rank, as a profile knows them.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// The op's, and then whatever else picks its implementation, such as `matmul/accumulate`.
    pub name: String,
    pub shape: Shape,
    pub bytes: f64,
}

/// The mean of a name's samples counts as one this many doublings away, so that far ones change little.
const MEAN_DISTANCE: f64 = 2.0;

/// A kernel's time as `calibrate` measured it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sample {
    /// The op, and what else picks its implementation. Without it, this is a bare GEMM or attention.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    pub shape: Shape,
    /// What it reads and writes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    pub us: f64,
}

impl Sample {
    pub fn of(Kernel { name, shape, bytes }: Kernel, seconds: f64) -> Self {
        Sample {
            kernel: Some(name),
            shape,
            bytes: Some(bytes as u64),
            us: (1e7 * seconds).round().max(1.0) / 10.0,
        }
    }

    fn kernel(&self) -> Kernel {
        let (name, bytes) = match self.shape {
            Shape::Gemm { element_bytes, m, n, k } => {
                let [m, n, k] = [m, n, k].map(|size| size as f64);
                let name = if element_bytes == 4 { "matmul/fp32" } else { "matmul" };
                (name.into(), element_bytes as f64 * (m * k + k * n + m * n))
            }
            Shape::Attention { gradient, head_dim, .. } => {
                let op = if gradient { "attention_grad" } else { "attention" };
                (format!("{op}/{}", head_dim.next_multiple_of(64)), 0.0)
            }
            Shape::Head { .. } | Shape::Experts { .. } | Shape::Stream { .. } => (String::new(), 0.0),
        };
        let bytes = self.bytes.map_or(bytes, |bytes| bytes as f64);
        Kernel { name: self.kernel.as_deref().map_or(name, current_name), shape: self.shape, bytes }
    }
}

/// A profile from an earlier version calls some ops by other names.
fn current_name(kernel: &str) -> String {
    static RENAMED: LazyLock<BTreeMap<&str, &str>> = LazyLock::new(|| {
        serde_json::from_str(include_str!("../../gpus/renamed.json")).expect("the table is sound")
    });
    let (op, tags) = kernel.split_at(kernel.find('/').unwrap_or(kernel.len()));
    format!("{}{tags}", RENAMED.get(op).unwrap_or(&op))
}

/// By a kernel's name. A residual is the logarithm of a sample's time over the formula's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Corrections(BTreeMap<String, Residuals>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Residuals {
    each: Vec<(Position, f64)>,
    /// The samples' seconds, and the formula's.
    totals: [f64; 2],
}

/// The logarithms of the sizes that a kernel's efficiency depends on.
type Position = [f64; 3];

impl Corrections {
    pub fn of(gpu: &Gpu) -> Self {
        let mut all = BTreeMap::<_, Residuals>::new();
        for sample in &gpu.samples {
            let (kernel, seconds) = (sample.kernel(), 1e-6 * sample.us);
            let (position, formula) = (position(&kernel), kernel.shape.seconds(gpu, kernel.bytes));
            let Residuals { each, totals } = all.entry(kernel.name).or_default();
            each.push((position, (seconds / formula).ln()));
            *totals = [totals[0] + seconds, totals[1] + formula];
        }
        Corrections(all)
    }

    /// Samples count by the inverse fourth power of their distance. None if there is none of its name.
    pub fn factor(&self, kernel: &Kernel) -> Option<f64> {
        let (Residuals { each, totals }, here) = (self.0.get(&kernel.name)?, position(kernel));
        let mut weights = MEAN_DISTANCE.powi(-4);
        let mut sum = weights * (totals[0] / totals[1]).ln();
        for (there, residual) in each {
            let squared = (0..here.len()).fold(1e-3, |sum, at| sum + (here[at] - there[at]).powi(2));
            let weight = 1.0 / (squared * squared);
            (sum, weights) = (sum + weight * residual, weights + weight);
        }
        Some((sum / weights).exp())
    }
}

fn position(kernel: &Kernel) -> Position {
    let sizes = match kernel.shape {
        Shape::Gemm { m, n, k, .. } => [m, n, k],
        Shape::Attention { queries, keys, heads, .. } => [queries.saturating_mul(heads), keys, 1],
        Shape::Head { tokens, chunk, hidden, .. } => [chunk.min(tokens), hidden, 1],
        Shape::Experts { rows, experts, hidden, width, .. } => [rows / experts, hidden, width],
        Shape::Stream { width } => [kernel.bytes as u64, width, 1],
    };
    sizes.map(|size| (size.max(1) as f64).log2())
}
