//! From each op to its launches. The choice depends on the op and the target alone, and the summary states it.

mod attention;
mod dropout;
mod elementwise;
mod fp8;
mod fp8_attention;
mod fp8_experts;
mod gemm;
mod grouped;
mod head;
mod head_rules;
mod mixture;
mod norm;
mod optimizer;
mod sums;

use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::Matmul;
use shardwright_plan::{DType, Op};

use crate::Error;
use crate::kernels::Kernels;

#[derive(Clone, Copy)]
pub struct Target {
    pub capability: u32,
    /// No document crosses a multiple of this many tokens.
    pub seq: u64,
    pub deterministic: bool,
}

impl Target {
    /// Whether our warpgroup MMA kernels serve this type here.
    fn has_wgmma(self, dtype: DType) -> bool {
        self.capability == 90 && dtype == DType::Bf16
    }
}

fn lowering(summary: &str, launches: Vec<Launch>) -> Lowering {
    Lowering { summary: summary.into(), launches, ..Lowering::default() }
}

pub fn lower(op: &Op, target: Target, kernels: &mut Kernels) -> Result<Lowering, Error> {
    let generated = |launch: Result<Launch, Error>| Ok(lowering("generated kernel", vec![launch?]));
    match op {
        Op::Zero { out } => Ok(lowering("memset", vec![Launch::Zero(*out)])),
        Op::Copy { .. }
        | Op::Scale { .. }
        | Op::Dropout { .. }
        | Op::Add { .. }
        | Op::Swiglu { .. }
        | Op::SwigluGrad { .. } => generated(elementwise::map(op, false, kernels)),
        Op::Gelu { tanh, .. } | Op::GeluGrad { tanh, .. } => generated(elementwise::map(op, *tanh, kernels)),
        Op::ColumnSum { x, out } => generated(sums::column_sum(x, out, false, kernels)),
        Op::Embed { ranks, ids, table, out } => {
            generated(elementwise::embed(*ranks, ids, table, out, kernels))
        }
        Op::EmbedGrad { ranks, ids, order, dy, table } => {
            generated(sums::sum_by_id(*ranks, ids, order, dy, table, None, kernels))
        }
        Op::Fp8(op) => fp8::op(op, target, kernels),
        Op::Matmul(op @ Matmul { scales: Some(scales), .. }) => fp8::product(op, scales, target, kernels),
        Op::Matmul(matmul) => Ok(lowering("cuBLASLt", vec![gemm::library(matmul.clone(), None)])),
        Op::Norm(op) => generated(norm::norm(op, kernels)),
        Op::NormGrad(op) => generated(norm::norm_grad(op, kernels)),
        Op::Rope(op) => generated(norm::rope(op, kernels)),
        Op::RopeGrad(op) => generated(norm::rope_grad(op, kernels)),
        Op::Attention(op) => attention::forward(op, target, kernels),
        Op::AttentionGrad(op) => attention::gradient(op, target, kernels),
        Op::MatmulSwiglu { x, weight, gate_up, out } => {
            gemm::swiglu([x, weight, gate_up, out], target, kernels)
        }
        Op::MatmulSwigluGrad { dy, weight, gate_up, dgate_up, out } => {
            gemm::swiglu_grad([dy, weight, gate_up, dgate_up, out], target, kernels)
        }
        Op::Head(op) if op.rule.is_value() => head_rules::value(op, kernels),
        Op::Head(op) => head::head(op, target, kernels),
        Op::SumSquares { copies, x, partials } => {
            generated(optimizer::sum_squares(*copies, x, partials, kernels))
        }
        Op::ClipScale { partials, max_norm, out } => {
            generated(optimizer::clip_scale(partials, max_norm, out, kernels))
        }
        Op::AdamW(op) => generated(optimizer::adamw(op, kernels)),
        &Op::Columns { first, spread: false, x, out } => {
            generated(elementwise::map(&Op::Copy { x: x.columns(first, out.cols), out }, false, kernels))
        }
        &Op::Columns { first, spread: true, x, out } => {
            let copy = elementwise::map(&Op::Copy { x, out: out.columns(first, x.cols) }, false, kernels)?;
            Ok(lowering("memset, then a generated kernel", vec![Launch::Zero(out), copy]))
        }
        Op::LatentHeads(op) => generated(attention::latent_heads(op, kernels)),
        Op::Routing(op) => generated(mixture::routing(op, kernels)),
        Op::Experts(op) => mixture::experts(op, target, kernels),
        Op::Piece { ranks, spread, x, out } => {
            generated(elementwise::piece(*ranks, *spread, x, out, kernels))
        }
        Op::Collective(op) => Ok(lowering("NCCL", vec![Launch::Collective(op.clone())])),
        Op::Shuffle { how, parts, x, out } => {
            let copy = |(x, out)| elementwise::map(&Op::Copy { x, out }, false, kernels);
            let copies = how.copies(*parts, x, out).into_iter().map(copy).collect::<Result<_, _>>()?;
            Ok(lowering("generated kernel, once a block", copies))
        }
    }
}
