//! What a kind of GPU can do, and which implementation each op gets on it. The planner's passes, the cost model and the
//! code generator all read these, and none asks for a compute capability itself.

use crate::ops::op::{Attention, AttentionGrad, AttentionShape, Fp8, Head, Matmul, Scaling};
use crate::ops::task::Rule;
use crate::{DType, Op, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// Warpgroup MMAs and TMA, which our tuned kernels are written in.
    pub wgmma: bool,
    pub fp8: bool,
    /// Whether cuBLASLt takes FP32 scales by block.
    pub block_scales: bool,
    pub mxfp8: bool,
    /// Whether its tensor cores have instructions that cuDNN's attention uses and our kernels do not.
    pub library_attention: bool,
    /// The most that a block can have.
    pub shared_bytes: u32,
}

impl Target {
    pub const HOPPER: Target = Target::of(90);

    pub const fn of(capability: u32) -> Self {
        let shared_kib = match capability {
            90..120 => 227,
            80 | 87 => 163,
            _ => 99,
        };
        let is_hopper = capability == 90;
        Target {
            wgmma: is_hopper,
            fp8: capability >= 89,
            block_scales: is_hopper,
            mxfp8: capability >= 100,
            library_attention: matches!(capability, 100..120),
            shared_bytes: shared_kib << 10,
        }
    }

    /// How much of the card a result of this size keeps busy in our FP8 GEMM that sums in FP32, which has only large
    /// tiles. Zero if that cannot make it.
    pub fn fp8_fill(self, rows: u64, cols: u64) -> f64 {
        const TILE: u64 = 256;
        const AT_ONCE: u64 = 66;
        if !(self.wgmma && rows.is_multiple_of(4) && cols.is_multiple_of(8)) {
            return 0.0;
        }
        let rounds = rows.div_ceil(TILE).saturating_mul(cols.div_ceil(TILE)).div_ceil(AT_ONCE);
        rows as f64 * cols as f64 / (rounds as f64 * (AT_ONCE * TILE * TILE) as f64)
    }

    /// Whether that GEMM is faster than the library's, as measured on an H100. `scaling` is that of `b`.
    pub fn has_faster_fp8(self, scaling: Scaling, [rows, cols, inner]: [u64; 3]) -> bool {
        let (least_fill, least_inner) = match scaling {
            Scaling::Tiles => (0.85, 512),
            Scaling::Runs128 => (0.92, 4096),
            Scaling::Tensor => (0.95, 4096),
            Scaling::Runs32 => return false,
        };
        self.fp8_fill(rows, cols) >= least_fill && inner >= least_inner
    }

    /// Whether it has all that the kernels of a plan for `other` may use.
    pub fn covers(self, other: Target) -> bool {
        let features = |Target { wgmma, fp8, block_scales, .. }| [wgmma, fp8, block_scales];
        self.shared_bytes >= other.shared_bytes
            && features(self).into_iter().zip(features(other)).all(|(has, needs)| has || !needs)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Implementation {
    /// cuBLASLt or NCCL; or cuDNN, beside `Untuned` for short documents.
    Library,
    /// A kernel of ours that only streams through memory.
    Streaming,
    /// Our tuned kernel on tensor cores, with all that the op fuses.
    Tuned,
    /// Attention's gradient as tuned kernels for the keys and for the queries apart, in a fixed order.
    SplitBackward,
    /// The library's GEMM, and then kernels of ours.
    Unfused,
    /// A kernel of ours on tensor cores that every card has.
    Untuned,
    /// Without tensor cores, which need this.
    Plain(&'static str),
}

/// With `deterministic`, every run must give the same bits.
pub fn select(op: &Op, target: Target, deterministic: bool) -> Implementation {
    use Implementation::*;
    let is_tuned = |x: &Tensor| target.wgmma && x.dtype == DType::Bf16;
    match op {
        Op::Matmul(op @ Matmul { scales: Some(scales), .. }) => match scales.scalings[0] {
            Scaling::Tensor if op.transpose_a && target.wgmma => Tuned,
            Scaling::Tensor if op.transpose_a => Plain("Hopper"),
            _ if !scales.fast
                && target.has_faster_fp8(scales.scalings[1], [op.out.rows, op.out.cols, op.b.cols]) =>
            {
                Tuned
            }
            Scaling::Tensor => Library,
            Scaling::Runs128 if target.block_scales => Library,
            Scaling::Runs32 if scales.packed.is_some() => Library,
            _ => Untuned,
        },
        Op::Attention(Attention { long: Some(_), .. })
        | Op::AttentionGrad(AttentionGrad { long: Some(_), .. }) => Library,
        Op::Matmul(_) | Op::Collective(_) => Library,
        Op::GatedMatmul { x, .. } | Op::GatedMatmulGrad { dy: x, .. } if is_tuned(x) => Tuned,
        Op::Head(op) if op.rule.is_value() => Streaming,
        Op::Head(op) if is_tuned(&op.x) && fits_epilogue(op) => Tuned,
        Op::Head(op) if op.x.dtype == DType::Bf16 && fits_epilogue(op) => Untuned,
        Op::GatedMatmul { .. } | Op::GatedMatmulGrad { .. } | Op::Head(_) => Unfused,
        Op::Attention(op) => attention(&op.shape, &op.q, &op.v, target),
        Op::Fp8(Fp8::Attention(op)) => select(&Op::Attention(op.sizes()), target, deterministic),
        Op::AttentionGrad(op) => {
            // In the fastest form, many blocks add to each query's gradient in any order. It has no registers left for a mask or a cap.
            let is_usual = op.v.cols == op.k.cols
                && op.shape.folded.is_one()
                && op.dropout.is_none()
                && op.shape.cap.is_none();
            match attention(&op.shape, &op.q, &op.v, target) {
                Tuned if deterministic || !is_usual || op.shape.is_wide(op.v.cols) => SplitBackward,
                other => other,
            }
        }
        Op::Fp8(Fp8::GatedMatmul { .. } | Fp8::GatedQuantize { .. } | Fp8::MatmulMeasure { .. }) => {
            if target.wgmma { Tuned } else { Plain("Hopper") }
        }
        Op::Experts(op) => match (&op.fp8, op.x.dtype) {
            (Some(fp8), _) if target.wgmma && fp8.recipe.scalings[0] != Scaling::Runs32 => Tuned,
            (Some(_), _) => Untuned,
            (None, _) if is_tuned(&op.x) => Tuned,
            (None, DType::Bf16) => Untuned,
            (None, _) => Plain("BF16"),
        },
        Op::Delta(op) if is_tuned(&op.v) => Tuned,
        Op::Delta(op) if op.v.dtype == DType::Bf16 => Untuned,
        Op::Delta(_) => Plain("BF16"),
        Op::Zero { .. }
        | Op::Copy { .. }
        | Op::Scale { .. }
        | Op::Dropout { .. }
        | Op::Add { .. }
        | Op::Map(_)
        | Op::ColumnSum { .. }
        | Op::Embed { .. }
        | Op::EmbedGrad { .. }
        | Op::Norm(_)
        | Op::NormGrad(_)
        | Op::Rope(_)
        | Op::RopeGrad(_)
        | Op::Fp8(_)
        | Op::Dequantize { .. }
        | Op::SumSquares { .. }
        | Op::ClipScale { .. }
        | Op::Muon(_)
        | Op::AdamW(_)
        | Op::Columns { .. }
        | Op::LatentHeads(_)
        | Op::Convolve(_)
        | Op::Decode(_)
        | Op::Routing(_)
        | Op::Piece { .. }
        | Op::Splice(_)
        | Op::Frame(_)
        | Op::Relay(_)
        | Op::Ferry(_)
        | Op::Shuffle { .. } => Streaming,
    }
}

impl AttentionGrad {
    /// Where it is `Untuned`: whether one kernel makes all three gradients, and adds to the queries' in any order.
    pub fn is_one_mma_kernel(&self, deterministic: bool) -> bool {
        !deterministic && self.shape.head_dim.max(self.v.cols / self.shape.kv_heads) <= 256
    }
}

fn attention(shape: &AttentionShape, q: &Tensor, v: &Tensor, target: Target) -> Implementation {
    let in_whole_tiles = shape.folded.is_one() || q.rows.is_multiple_of(256);
    match v.dtype {
        DType::Bf16 if target.wgmma && in_whole_tiles && shape.fits_hopper(v.cols) => Implementation::Tuned,
        DType::Bf16 => Implementation::Untuned,
        _ => Implementation::Plain("BF16"),
    }
}

/// Whether the gradient follows from the logits' exponentials, so that no pass needs the logits themselves.
fn fits_epilogue(op: &Head) -> bool {
    let of_rule = match op.rule {
        Rule::CrossEntropy | Rule::Formula { .. } => true,
        Rule::LogProb { top_k, .. } => top_k == 0,
        // Cross-entropy's softmax is a power of the stored one, which underflows below 1, and magnifies its rounding above.
        Rule::Distill { temperature, cross_entropy, .. } => {
            cross_entropy == 0.0 || (1.0..=8.0).contains(&temperature)
        }
        Rule::Value { .. } => false,
    };
    of_rule && op.fp8.is_none() && op.bias.is_none() && op.transform.is_none() && op.label_smoothing == 0.0
}
