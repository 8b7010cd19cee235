//! An op's time on the GPU: which kernel it is, what `shapes` makes of that, and how `samples` correct it.

use shardwright_plan::op::{Attention, AttentionGrad, AttentionShape, Experts, Fp8, Scaling};
use shardwright_plan::task::Rule;
use shardwright_plan::{DType, Implementation, Op, Tensor, select};

use super::Prices;
use crate::cost::op::{Cost, cost, mean_keys};
use crate::target::samples::Kernel;
use crate::target::shapes::{Shape, roofline, traffic};

/// Of the library's rate, for the grouped GEMM of cards other than Hopper.
const GROUPED_SHARE: f64 = 0.5;
/// How many times as long these took on Hopper, forward and backward: attention's `mma` kernels beside the model of
/// Hopper's own, and the convolution beside a pass over its memory.
const MMA_ATTENTION: [f64; 2] = [2.0, 2.1];
const CONVOLUTION: [f64; 2] = [1.05, 1.15];
/// Of the library's rate, for the delta rule's products by wgmma and by `mma`. They hide none of its traffic.
const DELTA_SHARES: [f64; 2] = [0.39, 0.105];
/// Beside the profile's FP8 rate, how many times as long our products took by tiles, and by runs on both sides.
const FP8_BLOCKS: [f64; 2] = [1.08, 1.42];
/// The `mma` kernels of a gradient whose sums have a fixed order.
const MMA_SPLIT: f64 = 3.5;
/// Both kernels of attention's split gradient compute the scores and their gradient.
const SPLIT_PRODUCTS: f64 = 7.0 / 5.0;
/// With wide heads there are three, and two of them wait for shared memory.
const WIDE_SPLIT: f64 = 1.9;
/// Unless they pass the scores on through memory.
const STORED_PAIRS: f64 = 1.05;
/// Each also draws dropout's mask. On an H200 with heads of 128, that took this many times as long.
const MASKED_SPLIT: f64 = 1.5;
/// The part of their time that lent multiprocessors lose between shifts.
const LENDING_LOSS: f64 = 0.15;

/// That of `b`, in a dense FP8 product.
fn fp8_scaling(op: &Op) -> Option<Scaling> {
    let (Op::Matmul(op) | Op::Fp8(Fp8::GatedQuantize { product: op, .. })) = op else { return None };
    Some(op.scales.as_ref()?.scalings[1])
}

impl Prices<'_> {
    /// Without the op's collectives.
    pub(super) fn kernels(&self, op: &Op) -> f64 {
        let Some(kernel) = self.kernel(op) else {
            let rate = 1e12 * self.gpu.plain_attention_tflops.held(0.1);
            let plain = || roofline(self.gpu, cost(op, &self.batch).flops / rate, 0.0);
            return if matches!(op, Op::Collective(_)) { 0.0 } else { plain() };
        };
        let chosen = self.implementation(op);
        let unmeasured = match chosen {
            Implementation::Untuned | Implementation::Plain(_)
                if matches!(op, Op::Experts(_) | Op::Matmul(_)) && !self.gpu.target().wgmma =>
            {
                1.0 / GROUPED_SHARE
            }
            Implementation::Untuned if matches!(op, Op::AttentionGrad(op) if !op.is_one_mma_kernel(self.deterministic)) => {
                MMA_SPLIT
            }
            Implementation::Untuned if matches!(op, Op::Attention(_) | Op::AttentionGrad(_)) => {
                MMA_ATTENTION[usize::from(matches!(op, Op::AttentionGrad(_)))]
            }
            Implementation::Tuned if fp8_scaling(op) == Some(Scaling::Tiles) => FP8_BLOCKS[0],
            Implementation::Tuned if fp8_scaling(op) == Some(Scaling::Runs128) => FP8_BLOCKS[1],
            _ if matches!(op, Op::Convolve(_)) => {
                CONVOLUTION[usize::from(matches!(op, Op::Convolve(op) if op.dy.is_some()))]
            }
            _ if matches!(op, Op::AttentionGrad(op) if op.pairs.is_some()) => STORED_PAIRS,
            Implementation::SplitBackward if matches!(op, Op::AttentionGrad(op) if op.shape.is_wide(op.v.cols)) => {
                WIDE_SPLIT
            }
            Implementation::SplitBackward => SPLIT_PRODUCTS,
            _ => 1.0,
        };
        let is_masked = chosen == Implementation::SplitBackward
            && matches!(op, Op::AttentionGrad(op) if op.dropout.is_some());
        let modelled = kernel.shape.seconds(self.gpu, kernel.bytes);
        // With one scale a side our FP8 product is within 5% of the library's, whose samples serve a profile that has none of ours.
        let library = || {
            let name = kernel.name.split_once("/own").filter(|_| fp8_scaling(op) == Some(Scaling::Tensor))?.0;
            Some(Kernel { name: name.into(), ..kernel })
        };
        let own = match self.gpu.correction(&kernel, library) {
            Some(factor) => factor * modelled,
            None => unmeasured * modelled + self.unhidden(op, chosen, kernel.bytes),
        };
        let wires = if let Op::Experts(op) = op { self.wires(op) } else { 0.0 };
        own * if is_masked { MASKED_SPLIT } else { 1.0 } + wires
    }

    /// As `Spent::narrow`. A kernel of many short blocks takes whatever is free.
    pub(super) fn narrow_share(&self, op: &Op) -> f64 {
        match (op, self.implementation(op)) {
            (_, Implementation::Streaming) => 0.0,
            (Op::Matmul(op), _) if op.can_lend(self.gpu.target()) => LENDING_LOSS,
            (Op::Delta(_) | Op::Head(_) | Op::Fp8(Fp8::Attention(_)), _) => 1.0,
            (_, Implementation::Tuned | Implementation::SplitBackward) => LENDING_LOSS,
            _ => 1.0,
        }
    }

    /// What a kernel does in turn with the work that its shape counts, and not beside it.
    fn unhidden(&self, op: &Op, chosen: Implementation, bytes: f64) -> f64 {
        match op {
            Op::Delta(_) => {
                let share = DELTA_SHARES[usize::from(chosen != Implementation::Tuned)];
                cost(op, &self.batch).flops / (share * self.gpu.gemm_rate(2))
            }
            // Wide heads leave no room to fetch the next tile's operands, and their gradient reads most of them twice.
            Op::Attention(op) if chosen == Implementation::Tuned && op.shape.is_wide(op.v.cols) => {
                traffic(self.gpu, bytes)
            }
            Op::AttentionGrad(op) if op.pairs.is_some() && chosen != Implementation::Library => {
                traffic(self.gpu, 2.0 * bytes)
            }
            _ => 0.0,
        }
    }

    /// None for a collective, and for attention or the delta rule without tensor cores, whose rate the profile gives.
    pub fn kernel(&self, op: &Op) -> Option<Kernel> {
        let (Cost { flops, bytes }, mut name) = (cost(op, &self.batch), op.name().to_string());
        let mut tag = |applies: bool, tag: &str| name.extend(["/", tag].into_iter().filter(|_| applies));
        let gemm = |of: &Tensor, m, n, k| Shape::Gemm { element_bytes: of.dtype.bytes(), m, n, k };
        let (mut fp8, mut blocks, mut width) = (false, false, 1);
        op.map(|field, _, tensor| {
            blocks |= field.contains("factors") && tensor.elements() > 1;
            fp8 |= tensor.dtype.bytes() == 1;
            width = width.max(if tensor.rows > 1 { tensor.cols } else { 1 });
        });
        tag(blocks, "blocks");
        let chosen = self.implementation(op);
        let shape = match op {
            Op::Matmul(op)
            | Op::Fp8(
                Fp8::GatedMatmul { product: op, .. }
                | Fp8::GatedQuantize { product: op, .. }
                | Fp8::MatmulMeasure { product: op, .. },
            ) => {
                tag(op.scales.as_ref().is_some_and(|scales| scales.fast), "fast");
                tag(op.accumulate, "accumulate");
                tag(
                    chosen == Implementation::Tuned && op.scales.as_ref().is_some_and(|own| !own.fast),
                    "own",
                );
                tag(op.transpose_a && op.scales.is_some(), "turned");
                fp8 = false;
                gemm(&op.a, op.out.rows, op.out.cols, if op.transpose_a { op.a.rows } else { op.a.cols })
            }
            Op::GatedMatmul { x, weight, .. } => gemm(x, x.rows, weight.rows, x.cols),
            Op::GatedMatmulGrad { dy, weight, .. } => gemm(dy, dy.rows, weight.cols, dy.cols),
            Op::Attention(_) | Op::AttentionGrad(_) | Op::Fp8(Fp8::Attention(_)) | Op::Delta(_)
                if matches!(chosen, Implementation::Plain(_)) =>
            {
                return None;
            }
            Op::Attention(op) => self.attention(&op.shape, &op.q, &op.v, false),
            Op::Fp8(Fp8::Attention(op)) => {
                fp8 = false;
                self.attention(&op.shape, &op.q.values, &op.sizes().v, false)
            }
            Op::AttentionGrad(op) => {
                tag(chosen == Implementation::SplitBackward, "sides");
                self.attention(&op.shape, &op.q, &op.v, true)
            }
            Op::Head(op) => {
                let Tensor { rows: vocab, cols: hidden, dtype, .. } = op.weight;
                let is_whole = |dweight: Tensor| dweight.cols == hidden;
                let gemms =
                    op.gradients.as_ref().map_or(1, |own| 2 + u64::from(own.dweight.is_some_and(is_whole)));
                tag(matches!(op.rule, Rule::Value { .. }), "value");
                let (element_bytes, tokens) = (if fp8 { 1 } else { dtype.bytes() }, op.x.rows);
                Shape::Head { element_bytes, gemms, tokens, chunk: op.chunk_rows, vocab, hidden }
            }
            Op::Experts(op) => {
                let (rows, hidden, width) = (op.dispatch.routed(op.x.rows), op.x.cols, op.down.cols);
                let products = (flops / (2.0 * rows as f64 * hidden as f64 * width as f64)).round() as u64;
                let (element_bytes, experts) = (op.up.dtype.bytes(), op.dispatch.local());
                Shape::Experts { element_bytes, products, rows, experts, hidden, width }
            }
            Op::Collective(_) => return None,
            Op::AdamW(op) => {
                tag(op.weight.dtype == DType::Bf16, "bf16");
                Shape::Stream { width: 1 }
            }
            Op::Zero { .. }
            | Op::Muon(_)
            | Op::Dequantize { .. }
            | Op::SumSquares { .. }
            | Op::ClipScale { .. } => Shape::Stream { width: 1 },
            Op::Copy { .. }
            | Op::Add { .. }
            | Op::ColumnSum { .. }
            | Op::Embed { .. }
            | Op::EmbedGrad { .. }
            | Op::Norm(_)
            | Op::NormGrad(_)
            | Op::Rope(_)
            | Op::RopeGrad(_)
            | Op::Map(_)
            | Op::Routing(_)
            | Op::Fp8(_)
            | Op::Scale { .. }
            | Op::Dropout { .. }
            | Op::Columns { .. }
            | Op::LatentHeads(_)
            | Op::Convolve(_)
            | Op::Delta(_)
            | Op::Decode(_)
            | Op::Piece { .. }
            | Op::Splice(_)
            | Op::Frame(_)
            | Op::Relay(_)
            | Op::Ferry(_)
            | Op::Shuffle { .. } => Shape::Stream { width },
        };
        tag(fp8, "fp8");
        tag(chosen == Implementation::Untuned && matches!(shape, Shape::Attention { .. }), "mma");
        match shape {
            Shape::Attention { head_dim, .. } => tag(true, &head_dim.next_multiple_of(64).to_string()),
            Shape::Gemm { element_bytes, .. }
            | Shape::Head { element_bytes, .. }
            | Shape::Experts { element_bytes, .. } => tag(element_bytes == 4, "fp32"),
            Shape::Stream { .. } => {}
        }
        Some(Kernel { name, shape, bytes })
    }

    pub fn implementation(&self, op: &Op) -> Implementation {
        let is_narrow = |x: &Tensor| x.dtype != DType::F32;
        match op {
            Op::Attention(Attention { v, .. }) | Op::AttentionGrad(AttentionGrad { v, .. })
                if self.library_kernels && is_narrow(v) =>
            {
                Implementation::Library
            }
            Op::Experts(_) | Op::Fp8(Fp8::Attention(_)) if self.library_kernels => Implementation::Library,
            _ => select(op, self.gpu.target(), self.deterministic),
        }
    }

    fn attention(&self, shape: &AttentionShape, q: &Tensor, v: &Tensor, gradient: bool) -> Shape {
        // The length of a row that has no window, and as many pairs.
        let keys = (2.0 * mean_keys(shape.window, self.batch.seq) - 1.0).round() as u64;
        let &AttentionShape { heads, kv_heads, head_dim, .. } = shape;
        let value_dim = Some(v.cols / kv_heads).filter(|&own| own != head_dim);
        Shape::Attention { gradient, queries: q.rows, keys, heads, head_dim, value_dim }
    }

    /// Between ranks, each row is copied once more on its way to an expert, and once more on its way back, unless it
    /// arrives grouped. Gathering it again is half such a copy.
    fn wires(&self, op: &Experts) -> f64 {
        let bytes = 2.0 * op.dispatch.routed(op.x.rows) as f64 * op.x.cols as f64 * op.x.dtype.bytes() as f64;
        let copies = match op.dispatch.arrives_grouped() {
            true => f64::from(op.fp8.is_some()) / 2.0,
            false if op.dispatch.ranks.is_one() => f64::from(op.regathers && op.gradients.is_some()) / 2.0,
            false => 2.0,
        };
        if copies == 0.0 { 0.0 } else { copies * roofline(self.gpu, 0.0, bytes) }
    }
}
