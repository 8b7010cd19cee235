//! Attention over long documents by cuDNN, where its kernels are much faster than ours. It takes a fixed number of documents,
//! and a row may have any number. So it gets those that are long, which are few, and our kernels keep the others.

use serde::{Deserialize, Serialize};

use crate::ops::op::{Attention, AttentionGrad, AttentionShape};
use crate::{ALIGNMENT, DType, Op, Tensor};

/// The shortest document that can count as long.
const LEAST: u64 = 512;
/// The most long documents of a row. The library starts a block for each of them, and for each tile of a whole row.
const IN_A_ROW: u64 = 8;

/// The library's part of an `Attention` or an `AttentionGrad`. All its tensors lie in that op's `long`, and hold the
/// long documents end to end. Its gradient went wrong with operands of other strides than their gradients'.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongAttention {
    pub shape: AttentionShape,
    /// The fewest and the most tokens of a long document.
    pub least: u64,
    pub most: u64,
    /// The op's `positions`, or for the gradient its `remaining`, with -1 in long documents.
    pub limits: Tensor,
    /// The row here of each token of a long document.
    pub rows: Tensor,
    /// I32: each document's length, and then zeros.
    pub lengths: Tensor,
    /// A row for each of `strides`, of 64-bit numbers: each document's first element, and then the end of the last.
    pub offsets: Tensor,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub out: Tensor,
    /// The natural logarithm of each softmax's sum, in a row for each token.
    pub stats: Tensor,
    pub gradients: Option<LongGradients>,
    /// How much of `long` all this takes.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LongGradients {
    pub dy: Tensor,
    pub dq: Tensor,
    pub dk: Tensor,
    pub dv: Tensor,
    /// The library's own: `dy . out`, `dq` in FP32, and each query head's terms of `dk` and `dv`.
    pub deltas: Tensor,
    pub wide_dq: Tensor,
    pub by_query_head: [Tensor; 2],
}

impl LongAttention {
    /// Whether the library can take an op, in rows of `seq`.
    pub fn suits(op: &Op, seq: u64) -> bool {
        let (shape, q, k, v, is_plain) = match op {
            Op::Attention(op) => (op.shape, op.q, op.k, op.v, op.dropout.is_none() && op.sinks.is_none()),
            Op::AttentionGrad(op) => (op.shape, op.q, op.k, op.v, op.dropout.is_none() && op.sinks.is_none()),
            _ => return false,
        };
        let is_whole = shape.window.is_none() && shape.folded.is_one() && q.rows == k.rows;
        let is_usual = v.dtype == DType::Bf16 && v.cols == k.cols && [64, 128].contains(&shape.head_dim);
        is_plain && is_whole && is_usual && shape.cap.is_none() && seq.min(q.rows) >= 2 * LEAST
    }

    /// Of an op that it suits, within `room`.
    pub fn of(op: &Op, room: Tensor, seq: u64) -> Option<Self> {
        let (Op::Attention(Attention { shape, q, k, .. })
        | Op::AttentionGrad(AttentionGrad { shape, q, k, .. })) = *op
        else {
            return None;
        };
        let (tokens, most, mut bytes) = (q.rows, seq.min(q.rows), 0u64);
        let mut take = |dtype, rows, cols| {
            let part = Tensor::dense(room.base, room.offset.saturating_add(bytes), dtype, rows, cols);
            bytes = bytes.saturating_add(part.extent_bytes().div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            part
        };
        let least = LEAST.max(most / IN_A_ROW);
        let ([limits, rows], lengths) =
            ([1; 2].map(|cols| take(DType::I32, tokens, cols)), take(DType::I32, 1, tokens / least));
        let offsets = take(DType::I32, 3, (2 * (lengths.cols + 1)).next_multiple_of(4));
        let stats = take(DType::F32, tokens, shape.heads);
        let [q, k, v, out] = [q, k, k, q].map(|of| take(of.dtype, tokens, of.cols));
        let gradients = matches!(op, Op::AttentionGrad(_)).then(|| {
            let [dq, dk, dv, dy] = [q, k, v, out].map(|of| take(of.dtype, tokens, of.cols));
            let (deltas, wide_dq) = (take(DType::F32, tokens, shape.heads), take(DType::F32, tokens, q.cols));
            // NVIDIA's front end gives these the room of FP32, though they are BF16.
            let by_query_head = [dk, dv].map(|own| match shape.heads == shape.kv_heads {
                true => own,
                false => Tensor { dtype: q.dtype, ..take(DType::F32, tokens, q.cols) },
            });
            LongGradients { dy, dq, dk, dv, deltas, wide_dq, by_query_head }
        });
        Some(LongAttention {
            shape,
            least,
            most,
            limits,
            rows,
            lengths,
            offsets,
            q,
            k,
            v,
            out,
            stats,
            gradients,
            bytes,
        })
    }

    /// The strides of the rows of `offsets`.
    pub fn strides(&self) -> [u64; 3] {
        [self.q, self.k, self.stats].map(|own| own.stride)
    }
}
