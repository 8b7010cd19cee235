//! Attention whose two forward products are FP8. Its gradient is the BF16 op's, on the operands as they were rounded.

use serde::{Deserialize, Serialize};

use crate::ops::fp8::Visit;
use crate::ops::op::{Attention, AttentionShape, Quantized};
use crate::{Access, DType, Tensor};

/// Keys go in blocks of this many places of the micro-batch.
pub const KEY_BLOCK: u64 = 128;
/// What the largest probability so far becomes, so that small ones keep most of E4M3's range.
pub const PROBABILITY_SCALE: f32 = 256.0;

/// `Attention`, of E4M3 operands with one scale each, and heads that are whole runs wide.
///
/// A query takes the blocks of keys from its own backwards. `PROBABILITY_SCALE exp(score - top)`, where `top` is the
/// largest score so far, is rounded to E4M3 to weigh the values. The normaliser and `stats` come from before that rounding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionFp8<T = Tensor> {
    pub shape: AttentionShape,
    pub positions: T,
    pub q: Quantized<T>,
    pub k: Quantized<T>,
    /// A row for each of its columns.
    pub v_transposed: Quantized<T>,
    pub out: T,
    pub stats: T,
}

impl<T> AttentionFp8<T> {
    pub(crate) fn map<'a, U>(&'a self, f: &mut impl Visit<'a, T, U>) -> AttentionFp8<U> {
        use Access::*;
        AttentionFp8 {
            shape: self.shape,
            positions: f("positions", Read, &self.positions),
            q: self.q.map(["q", "q_factors"], Read, f),
            k: self.k.map(["k", "k_factors"], Read, f),
            v_transposed: self.v_transposed.map(["v_t", "v_factors"], Read, f),
            out: f("out", Write, &self.out),
            stats: f("stats", Write, &self.stats),
        }
    }
}

impl AttentionFp8 {
    /// The BF16 op of the same sizes. Its `q`, `k` and `v` are only shapes.
    pub fn sizes(&self) -> Attention {
        let &AttentionFp8 { shape, positions, q, k, v_transposed, out, stats } = self;
        let matrix = |rows, cols| Tensor::dense(out.base, 0, DType::Bf16, rows, cols);
        let [q, k] = [q.values, k.values].map(|x| matrix(x.rows, x.cols));
        Attention {
            shape,
            dropout: None,
            long: None,
            sinks: None,
            positions,
            q,
            k,
            v: matrix(k.rows, v_transposed.values.rows),
            out,
            stats,
        }
    }
}
