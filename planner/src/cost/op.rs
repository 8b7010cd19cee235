//! What an op costs: its matrix arithmetic, and the least memory traffic that it needs.
//! Every row is taken to be one document, and every token to have a target.

use serde::Serialize;
use shardwright_plan::op::{
    AdamW, AttentionShape, Collective, CollectiveKind, Delta, Fp8, Muon, ShardedSlice,
};
use shardwright_plan::{Access, Batch, Op, Tensor};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Cost {
    /// Of GEMMs and attention. Zero for an op that only streams through memory.
    pub flops: f64,
    pub bytes: f64,
}

pub fn cost(op: &Op, batch: &Batch) -> Cost {
    let operand_bytes = |(_, access, tensor): (_, Access, &Tensor)| match access {
        Access::Read | Access::Write => bytes(tensor),
        Access::Update => 2.0 * bytes(tensor),
        Access::Scratch => 0.0,
    };
    let all: f64 = op.operands().into_iter().map(operand_bytes).sum();
    let gemm = |rows: u64, weight: &Tensor| 2.0 * rows as f64 * elements(weight);
    let (flops, bytes) = match op {
        Op::Matmul(op)
        | Op::Fp8(
            Fp8::GatedMatmul { product: op, .. }
            | Fp8::GatedQuantize { product: op, .. }
            | Fp8::MatmulMeasure { product: op, .. },
        ) => (gemm(op.out.rows, &op.b), all),
        Op::GatedMatmul { x, weight, .. } | Op::GatedMatmulGrad { dy: x, weight, .. } => {
            (gemm(x.rows, weight), all)
        }
        // Two products forward; five backward, where the scores are computed again.
        Op::Attention(op) => {
            ((1.0 + value_share(&op.k, &op.v)) * attention_product(&op.shape, op.q.rows, batch.seq), all)
        }
        Op::Fp8(Fp8::Attention(op)) => (cost(&Op::Attention(op.sizes()), batch).flops, all),
        Op::AttentionGrad(op) => (
            (3.0 + 2.0 * value_share(&op.k, &op.v)) * attention_product(&op.shape, op.q.rows, batch.seq),
            all,
        ),
        // Each GEMM passes over the logits once, and over the weight or its gradient once for each chunk.
        Op::Head(op) => {
            let dweight = op.gradients.as_ref().and_then(|gradients| gradients.dweight.as_ref());
            let reads = if op.gradients.is_some() { 2.0 } else { 1.0 };
            let gemms = reads + dweight.map_or(0.0, |dweight| dweight.cols as f64 / op.x.cols as f64);
            let chunks = op.x.rows.div_ceil(op.chunk_rows) as f64;
            let logits = op.x.rows as f64 * op.weight.rows as f64 * op.x.dtype.bytes() as f64;
            let per_chunk = reads * bytes(&op.weight) + dweight.map_or(0.0, |dweight| 2.0 * bytes(dweight));
            (gemms * gemm(op.x.rows, &op.weight), gemms * (logits + bytes(&op.x)) + chunks * per_chunk)
        }
        // Under even routing. Each row is moved about four times in a pass, and
        // adapters double that.
        Op::Experts(op) => {
            let (rows, passes) = (op.dispatch.routed(op.x.rows), 1.0 + f64::from(op.gradients.is_some()));
            let trained =
                op.gradients.iter().flat_map(|g| [g.dgate, g.dup, g.ddown]).flatten().count() as f64;
            let moved = (rows * (4 * op.x.cols + 6 * op.down.cols) * op.x.dtype.bytes()) as f64;
            (
                (op.matrices().len() as f64 + trained) * gemm(rows, &op.up) / op.dispatch.local() as f64,
                all - bytes(&op.saved) + passes * moved * (1.0 + f64::from(op.adapters.is_some())),
            )
        }
        // A row that travels passes through a wire at its token's end, and in FP8 through one at the other too.
        Op::Ferry(op) => {
            let widened = op.format.map_or(0.0, |_| bytes(&op.out));
            (
                0.0,
                bytes(if op.back { &op.out } else { &op.x })
                    + f64::from(op.share) * (bytes(&op.scratch) + widened),
            )
        }
        // The products with the state, and those within a chunk. A gradient may compute the states again.
        Op::Delta(op) => {
            let (key, value, chunk) = (op.key_dim as f64, op.value_dim() as f64, Delta::CHUNK as f64);
            let [of_state, of_keys, of_values] = [
                [[2.0, 1.0, 1.0], [4.0, 2.0, 2.0], [5.0, 2.0, 2.0]],
                [[3.0, 2.0, 2.0], [6.0, 5.0, 4.0], [8.0, 5.0, 5.0]],
            ][usize::from(op.corrects)]
                [op.gradients.as_ref().map_or(0, |_| 2 - usize::from(op.keeps_states))];
            let each = of_state * key * value + chunk * (of_keys * key + of_values * value);
            // One kernel of the op passes these to another.
            let of_chunks = Delta { keeps_states: false, ..op.clone() }.memory().saved_bytes as f64;
            (
                2.0 * elements(&op.beta) * each,
                all + of_chunks + op.gradients.as_ref().map_or(0.0, |own| 2.0 * bytes(&own.scratch)),
            )
        }
        // Only the rows that the tokens name are touched.
        Op::Embed { ids, out, .. } => (0.0, bytes(ids) + 2.0 * bytes(out)),
        Op::EmbedGrad { ids, dy, table, .. } => {
            let rows = Tensor { rows: dy.rows.min(table.rows), ..*table };
            (0.0, 2.0 * bytes(ids) + bytes(dy) + 2.0 * bytes(&rows))
        }
        Op::Zero { .. }
        | Op::Collective(_)
        | Op::Shuffle { .. }
        | Op::Piece { .. }
        | Op::Splice(_)
        | Op::Frame(_)
        | Op::Relay(_)
        | Op::Routing(_)
        | Op::Fp8(_)
        | Op::Scale { .. }
        | Op::Dropout { .. }
        | Op::Columns { .. }
        | Op::LatentHeads(_)
        | Op::Convolve(_)
        | Op::Decode(_)
        | Op::Copy { .. }
        | Op::Add { .. }
        | Op::ColumnSum { .. }
        | Op::Norm(_)
        | Op::NormGrad(_)
        | Op::Rope(_)
        | Op::RopeGrad(_)
        | Op::Map(_)
        | Op::Dequantize { .. }
        | Op::SumSquares { .. }
        | Op::ClipScale { .. }
        | Op::AdamW(AdamW { part: None, .. }) => (0.0, all),
        Op::Muon(op) => match op {
            Muon::Momentum { part, gradient, momentum: state, stack, .. } => {
                (0.0, share(part, [gradient, state, state, stack]))
            }
            Muon::Apply { part, stack, weight, compute, .. } => {
                (0.0, share(part, [stack, weight, weight].into_iter().chain(compute)))
            }
            Muon::Normalize { .. } | Muon::Polynomial { .. } => (0.0, all),
        },
        // A parameter's share of its bucket, as a mean over the ranks that shard it.
        Op::AdamW(AdamW { part: Some(part), weight, .. }) => {
            (0.0, all * part.slice.elements() as f64 / (elements(weight) * f64::from(part.shards.size)))
        }
    };
    Cost { flops, bytes }
}

/// The bytes of a rank's mean share of a parameter, in each of these.
fn share<'a>(part: &ShardedSlice, tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    let each: u64 = tensors.into_iter().map(|tensor| tensor.dtype.bytes()).sum();
    each as f64 * part.slice.elements() as f64 / f64::from(part.shards.size)
}

/// The bytes that each member sends, and receives, in a ring.
pub fn sent_bytes(op: &Collective) -> u64 {
    let whole = op.x.map_or(0, |x| x.extent_bytes()).max(op.out.extent_bytes());
    if matches!(op.kind, CollectiveKind::Shift { .. }) {
        return whole;
    }
    let (passes, members) =
        (if op.kind == CollectiveKind::AllReduce { 2 } else { 1 }, u64::from(op.group.size()));
    passes * (whole - whole / members)
}

/// The FLOPs of one product over the pairs of a query and a key that it sees.
fn attention_product(shape: &AttentionShape, tokens: u64, seq: u64) -> f64 {
    2.0 * tokens as f64 * mean_keys(shape.window, seq) * shape.heads as f64 * shape.head_dim as f64
}

/// How many keys a query sees on average.
pub(crate) fn mean_keys(window: Option<u64>, seq: u64) -> f64 {
    let (seq, window) = (seq as f64, window.map_or(seq, |window| window.min(seq)) as f64);
    window - window * (window - 1.0) / (2.0 * seq)
}

/// What a product with the values costs beside one with the keys.
fn value_share(k: &Tensor, v: &Tensor) -> f64 {
    v.cols as f64 / k.cols as f64
}

fn elements(tensor: &Tensor) -> f64 {
    tensor.rows as f64 * tensor.cols as f64
}

fn bytes(tensor: &Tensor) -> f64 {
    elements(tensor) * tensor.dtype.bytes() as f64
}
