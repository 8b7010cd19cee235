//! How the fused head divides its scratch, so that the planner and every back end agree on its size.

use crate::ops::op::{HEAD_EXCHANGE, Head, RULE_EXCHANGE};
use crate::ops::task::Rule;
use crate::{ALIGNMENT, BaseId, DType, Tensor};

/// `Head::chunk_rows` is a multiple of this, and back ends may round a short chunk up to it.
pub const HEAD_ROW_MULTIPLE: u64 = 256;

/// What chunks of up to `most_rows` are best cut in. On an H100, the input gradient's GEMM leaves a fifth of the card
/// idle at 3,328 rows, and fills it at multiples of 1,024.
pub fn head_chunk_unit(most_rows: u64) -> u64 {
    if most_rows >= 1024 { 1024 } else { HEAD_ROW_MULTIPLE }
}

/// As few chunks as hold `targets`, and about equal: a short one would rewrite the weight's gradient for little work.
pub fn head_chunks(targets: u32, most_rows: u32) -> impl Iterator<Item = std::ops::Range<u32>> {
    let chunks = targets.div_ceil(most_rows);
    let unit = head_chunk_unit(most_rows.into());
    let multiple = if u64::from(most_rows).is_multiple_of(unit) { unit } else { HEAD_ROW_MULTIPLE } as u32;
    let tiles = targets.div_ceil(multiple);
    let start = move |chunk: u32| (chunk * (tiles / chunks) + chunk.min(tiles % chunks)) * multiple;
    (0..chunks).map(move |chunk| start(chunk)..start(chunk + 1).min(targets))
}

#[derive(Clone, Copy, Debug)]
pub struct HeadScratch {
    /// `[chunk, stored vocabulary]`: logits, then their gradient.
    pub logits: Tensor,
    /// `[chunk, hidden]`: the rows of `x` that have a target.
    pub x: Tensor,
    /// F32 `[chunk, hidden]`: their gradient.
    pub dx: Tensor,
    /// F32 `[4 * tiles, chunk]`: a maximum and up to three sums for each tile of at least 192 logits. They are dead
    /// before `dx` is written, and lie where it does.
    pub tiles: Tensor,
    /// F32 `[5, chunk]`: a few numbers a row.
    pub rows: Tensor,
    /// F32 `[ranks, chunk times the numbers of a target]`: what each rank's logits add up to.
    pub parts: Tensor,
    /// As much of `parts` as the rule has, which an all-gather fills in place. None for a single rank.
    pub exchange: Option<Tensor>,
    /// The size of them all.
    pub bytes: u64,
}

/// All that the scratch depends on.
#[derive(Clone, Copy, Debug)]
pub struct HeadSize {
    pub chunk_rows: u64,
    pub hidden: u64,
    /// On one rank.
    pub stored_vocab: u64,
    pub ranks: u32,
    pub dtype: DType,
}

impl HeadScratch {
    pub fn of(head: &Head) -> Self {
        let Head { scratch, chunk_rows, weight, ranks, .. } = *head;
        let Tensor { rows: stored_vocab, cols: hidden, dtype, .. } = weight;
        let size = HeadSize { chunk_rows, hidden, stored_vocab, ranks: ranks.size, dtype };
        let mut parts = Self::at(scratch.base, scratch.offset, size);
        if let (Rule::CrossEntropy, Some(exchange)) = (head.rule, &mut parts.exchange) {
            exchange.cols = chunk_rows.saturating_mul(HEAD_EXCHANGE);
            exchange.stride = exchange.cols;
        }
        parts
    }

    pub fn bytes(size: HeadSize) -> u64 {
        Self::at(BaseId(0), 0, size).bytes
    }

    pub fn at(base: BaseId, offset: u64, size: HeadSize) -> Self {
        let HeadSize { chunk_rows: chunk, hidden, stored_vocab, ranks, dtype } = size;
        let mut bytes = 0u64;
        let mut take = |dtype, rows, cols| {
            let tensor = Tensor::dense(base, offset.saturating_add(bytes), dtype, rows, cols);
            bytes = bytes.saturating_add(tensor.extent_bytes().div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            tensor
        };
        let logits = take(dtype, chunk, stored_vocab);
        let x = take(dtype, chunk, hidden);
        let fields = 4 * stored_vocab.div_ceil(192);
        let either = take(DType::F32, chunk, hidden.max(fields)).offset;
        let dx = Tensor::dense(base, either, DType::F32, chunk, hidden);
        let tiles = Tensor::dense(base, either, DType::F32, fields, chunk);
        let rows = take(DType::F32, 5, chunk);
        let parts = take(DType::F32, ranks.into(), chunk.saturating_mul(RULE_EXCHANGE));
        HeadScratch { logits, x, dx, tiles, rows, parts, exchange: (ranks > 1).then_some(parts), bytes }
    }
}
