//! A kernel's time by its shape alone: a roofline with whole tiles, whole waves and the launch.

use serde::{Deserialize, Serialize};
use shardwright_plan::head_chunk_unit;

use crate::target::gpu::Gpu;

/// A GEMM library's tiles, each with its share of the best rate.
const TILES: [(u64, u64, f64); 6] =
    [(128, 256, 1.0), (256, 128, 1.0), (128, 192, 0.98), (128, 128, 0.92), (64, 128, 0.7), (64, 64, 0.5)];
/// Ways to split the summed dimension, likewise.
const SPLITS: [(u64, f64); 4] = [(1, 1.0), (2, 0.94), (4, 0.9), (8, 0.85)];
/// What starting and ending a tile costs, in elements of the summed dimension.
const TILE_OVERHEAD: f64 = 16.0;
const ATTENTION_TILE: u64 = 128;
/// Of a copy's rate, for a kernel that also computes.
const STREAM_SHARE: f64 = 0.93;
/// An expert's last tile of rows is half empty on average.
const EXPERT_PADDING: u64 = 64;
/// Of a pass through the experts, besides one for each product.
const EXPERT_LAUNCHES: u64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Shape {
    /// `[m, k]` times `[k, n]`.
    Gemm { element_bytes: u64, m: u64, n: u64, k: u64 },
    /// On tensor cores. A query sees at most `keys` keys.
    Attention {
        gradient: bool,
        queries: u64,
        keys: u64,
        heads: u64,
        head_dim: u64,
        /// Where it is not `head_dim`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        value_dim: Option<u64>,
    },
    /// The first `gemms` of the logits, the input's gradient and the weight's, `chunk` tokens at a time.
    Head { element_bytes: u64, gemms: u64, tokens: u64, chunk: u64, vocab: u64, hidden: u64 },
    /// `products` of `rows` rows, spread evenly over the experts, with their matrices of `hidden` by `width`.
    Experts { element_bytes: u64, products: u64, rows: u64, experts: u64, hidden: u64, width: u64 },
    /// It only moves memory, in rows of this many elements.
    Stream { width: u64 },
}

impl Shape {
    /// The size of the square GEMM whose rate a profile gives.
    pub const GEMM: u64 = 8192;

    pub fn square(element_bytes: u64) -> Self {
        Shape::Gemm { element_bytes, m: Self::GEMM, n: Self::GEMM, k: Self::GEMM }
    }

    /// The attention whose rates a profile gives: four rows of 4,096, and 2,048 wide.
    pub fn attention(head_dim: u64, gradient: bool) -> Self {
        let heads = 2048 / head_dim;
        Shape::Attention { gradient, queries: 4 * 4096, keys: 4096, heads, head_dim, value_dim: None }
    }

    pub fn flops(self) -> f64 {
        let product = |sizes: &[u64]| sizes.iter().map(|&size| size as f64).product::<f64>();
        match self {
            Shape::Gemm { m, n, k, .. } => product(&[2, m, n, k]),
            Shape::Attention { gradient, queries, keys, heads, head_dim, value_dim } => {
                let widths = attention_widths(gradient, head_dim, value_dim.unwrap_or(head_dim));
                product(&[queries, keys + 1, heads]) * widths
            }
            Shape::Head { gemms, tokens, vocab, hidden, .. } => product(&[2, gemms, tokens, vocab, hidden]),
            Shape::Experts { products, rows, hidden, width, .. } => {
                product(&[2, products, rows, hidden, width])
            }
            Shape::Stream { .. } => 0.0,
        }
    }

    /// All its numbers.
    pub(crate) fn sizes(self) -> Vec<u64> {
        match self {
            Shape::Gemm { element_bytes, m, n, k } => vec![element_bytes, m, n, k],
            Shape::Attention { queries, keys, heads, head_dim, value_dim, .. } => {
                vec![queries, keys, heads, head_dim, value_dim.unwrap_or(head_dim)]
            }
            Shape::Head { element_bytes, gemms, tokens, chunk, vocab, hidden } => {
                vec![element_bytes, gemms, tokens, chunk, vocab, hidden]
            }
            Shape::Experts { element_bytes, products, rows, experts, hidden, width } => {
                vec![element_bytes, products, rows, experts, hidden, width]
            }
            Shape::Stream { width } => vec![width],
        }
    }

    /// Seconds, where the kernel reads and writes `bytes`.
    pub(crate) fn seconds(self, gpu: &Gpu, bytes: f64) -> f64 {
        match self {
            Shape::Gemm { element_bytes, m, n, k } => {
                roofline(gpu, gemm(gpu, element_bytes, [m, n, k]), bytes)
            }
            // Attention's rates include its traffic.
            Shape::Attention { gradient, head_dim, .. } => {
                let reference = Shape::attention(if head_dim <= 64 { 64 } else { 128 }, gradient);
                let relative = self.attention_work(gpu) / reference.attention_work(gpu);
                roofline(gpu, relative * reference.flops() / gpu.attention_rate(head_dim, gradient), 0.0)
            }
            Shape::Head { element_bytes, gemms, tokens, chunk, vocab, hidden } => {
                // Chunks are about equal, in whole tiles.
                let (chunks, unit) = (tokens.div_ceil(chunk), head_chunk_unit(chunk).min(chunk));
                let of_chunk = |tiles: u64| {
                    let rows = tokens.min(tiles * unit).max(1);
                    let all = [[rows, vocab, hidden], [rows, hidden, vocab], [vocab, hidden, rows]];
                    let bytes = bytes / (gemms as f64 * chunks as f64);
                    let times = all.map(|sizes| roofline(gpu, gemm(gpu, element_bytes, sizes), bytes));
                    times.iter().take(gemms as usize).sum::<f64>()
                };
                let (tiles, longer) = (tokens.div_ceil(unit) / chunks, tokens.div_ceil(unit) % chunks);
                (chunks - longer) as f64 * of_chunk(tiles) + longer as f64 * of_chunk(tiles + 1)
            }
            // Rows are sorted, gathered and summed by kernels of their own, which no product hides.
            Shape::Experts { element_bytes, products, rows, experts, hidden, width } => {
                let padded = rows.saturating_add(experts.saturating_mul(EXPERT_PADDING));
                let arithmetic = products as f64 * gemm(gpu, element_bytes, [padded, width, hidden]);
                let moved = bytes.min(4.0 * rows as f64 * hidden as f64);
                let launches = (products + EXPERT_LAUNCHES) as f64 * launch(gpu);
                roofline(gpu, arithmetic, bytes - moved) + traffic(gpu, moved) + launches
            }
            Shape::Stream { .. } => roofline(gpu, 0.0, bytes),
        }
    }

    /// In proportion to the time of the busiest multiprocessor. A tile of queries sees half the keys on average, and the
    /// whole of the tile on the diagonal.
    fn attention_work(self, gpu: &Gpu) -> f64 {
        let Shape::Attention { gradient, queries, keys, heads, head_dim, value_dim } = self else {
            unreachable!("only attention asks")
        };
        let tiles = queries.div_ceil(ATTENTION_TILE) as f64 * heads as f64;
        let (keys, edge) = (keys as f64, 1.5 * ATTENTION_TILE as f64);
        let busiest = (tiles / f64::from(gpu.multiprocessors) * (keys / 2.0 + edge)).max(keys + edge);
        let [key, value] = [head_dim, value_dim.unwrap_or(head_dim)].map(|dim| dim.next_multiple_of(64));
        busiest * attention_widths(gradient, key, value)
    }
}

/// Summed over attention's products: two forward, and five backward, where the scores are computed again.
fn attention_widths(gradient: bool, key: u64, value: u64) -> f64 {
    if gradient { 3.0 * key as f64 + 2.0 * value as f64 } else { key as f64 + value as f64 }
}

/// The arithmetic alone, scaled so that the profile's own shape takes what the profile says.
fn gemm(gpu: &Gpu, element_bytes: u64, sizes: [u64; 3]) -> f64 {
    // In proportion to the time of the busiest multiprocessor.
    let work = |[m, n, k]: [u64; 3]| {
        let mut least = f64::INFINITY;
        for (rows, cols, share) in TILES {
            let tiles = m.div_ceil(rows) as f64 * n.div_ceil(cols) as f64;
            for (parts, split_share) in SPLITS {
                let waves = (tiles * parts as f64 / f64::from(gpu.multiprocessors)).ceil();
                let depth = 64.0 * k.div_ceil(64 * parts) as f64 + TILE_OVERHEAD;
                least = least.min(waves * (rows * cols) as f64 * depth / (share * split_share));
            }
        }
        least
    };
    Shape::square(element_bytes).flops() / gpu.gemm_rate(element_bytes) * work(sizes) / work([Shape::GEMM; 3])
}

/// Arithmetic and memory traffic hide each other only in part, so the roof's corner is rounded.
pub(crate) fn roofline(gpu: &Gpu, arithmetic: f64, bytes: f64) -> f64 {
    (arithmetic.powi(3) + traffic(gpu, bytes).powi(3)).cbrt() + launch(gpu)
}

pub(crate) fn traffic(gpu: &Gpu, bytes: f64) -> f64 {
    bytes / (STREAM_SHARE * gpu.byte_rate())
}

fn launch(gpu: &Gpu) -> f64 {
    1e-6 * gpu.launch_us.held(1.0)
}
