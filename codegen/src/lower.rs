//! From each op to its launches. The summary states its implementation.

use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Attention, AttentionGrad, Fp8, Matmul};
use shardwright_plan::{Op, select};

use crate::Error;
use crate::attention::fp8_attention;
use crate::base::kernels::{Kernels, Setting, lowering, unsupported};
use crate::elementwise::{map, sums};
use crate::head::head_rules;
use crate::{attention, elementwise, experts, fp8, gemm, head, norm, optimizer, recurrent};

pub fn lower(op: &Op, setting: Setting, kernels: &mut Kernels) -> Result<Lowering, Error> {
    let (chosen, seq) = (select(op, setting.target, setting.deterministic), setting.seq);
    let generated = |launch: Result<Launch, Error>| Ok(lowering("generated kernel", vec![launch?]));
    match op {
        Op::Zero { out } => Ok(lowering("memset", vec![Launch::Zero(*out)])),
        Op::Copy { .. } | Op::Scale { .. } | Op::Dropout { .. } | Op::Add { .. } => {
            generated(elementwise::map(op, kernels))
        }
        Op::Map(op) => generated(map::map(op, kernels)),
        Op::ColumnSum { x, out } => generated(sums::column_sum(x, out, false, kernels)),
        Op::Embed { ranks, ids, table, out } => {
            generated(elementwise::embed(*ranks, ids, table, out, kernels))
        }
        Op::EmbedGrad { ranks, ids, order, dy, table } => {
            generated(sums::sum_by_id(*ranks, ids, order, dy, table, None, kernels))
        }
        Op::Fp8(Fp8::Attention(op)) => fp8_attention::forward(op, chosen, seq, kernels),
        Op::Fp8(op) => fp8::op(op, chosen, kernels),
        Op::Matmul(op @ Matmul { scales: Some(scales), .. }) => {
            fp8::product(op, scales, chosen, setting.target, kernels)
        }
        Op::Matmul(matmul) => gemm::plain(matmul, setting.lends && matmul.can_lend(setting.target), kernels),
        Op::Norm(op) => generated(norm::norm(op, kernels)),
        Op::NormGrad(op) => generated(norm::norm_grad(op, kernels)),
        Op::Rope(op) => generated(norm::rope(&[op], kernels)),
        Op::RopeGrad(op) => generated(norm::rope_grad(op, kernels)),
        &Op::Attention(Attention { long: Some(room), .. })
        | &Op::AttentionGrad(AttentionGrad { long: Some(room), .. }) => {
            attention::long::lower(op, room, setting, kernels)
        }
        Op::Attention(op) => attention::forward(op, chosen, setting, kernels),
        Op::AttentionGrad(op) => attention::gradient(op, chosen, setting, kernels),
        Op::Convolve(op) => recurrent::convolve(op, kernels),
        Op::Delta(op) => recurrent::delta(op, chosen, setting, kernels),
        Op::Decode(_) => unsupported("it is an op of generation"),
        Op::GatedMatmul { formula, x, weight, gate_up, out } => {
            gemm::gated(formula, [x, weight, gate_up, out], chosen, kernels)
        }
        Op::GatedMatmulGrad { formula, dy, weight, gate_up, dgate_up, out } => {
            gemm::gated_grad(formula, [dy, weight, gate_up, dgate_up, out], chosen, kernels)
        }
        Op::Head(op) if op.rule.is_value() => head_rules::value(op, kernels),
        Op::Head(op) => {
            head::head(op, chosen, setting.target, kernels, &|op, kernels| lower(op, setting, kernels))
        }
        Op::Dequantize { codec, out, .. } => generated(elementwise::dequantize(op, *codec, out, kernels)),
        Op::SumSquares { copies, x, partials } => {
            generated(optimizer::sum_squares(*copies, x, partials, kernels))
        }
        Op::ClipScale { partials, max_norm, out } => {
            generated(optimizer::clip_scale(partials, max_norm, out, kernels))
        }
        Op::Muon(own) => generated(optimizer::muon(op, own, kernels)),
        Op::AdamW(op) => generated(optimizer::adamw(op, kernels)),
        &Op::Columns { first, spread: false, heads, x, out } => {
            let [x, out] = [x, out].map(|one| one.by_heads(heads));
            generated(elementwise::map(&Op::Copy { x: x.columns(first, out.cols), out }, kernels))
        }
        &Op::Columns { first, spread: true, heads, x, out } => {
            let [x, out] = [x, out].map(|one| one.by_heads(heads));
            let copy = elementwise::map(&Op::Copy { x, out: out.columns(first, x.cols) }, kernels)?;
            Ok(lowering("memset, then a generated kernel", vec![Launch::Zero(out), copy]))
        }
        Op::LatentHeads(op) => generated(attention::latent_heads(op, kernels)),
        Op::Routing(op) => generated(experts::routing(op, kernels)),
        Op::Experts(op) => experts::experts(op, chosen, setting.target, kernels),
        Op::Piece { ranks, spread, x, out } => {
            generated(elementwise::piece(*ranks, *spread, x, out, kernels))
        }
        Op::Splice(op) => {
            let copy = |(x, out): (Option<_>, _)| {
                x.map_or(Ok(Launch::Zero(out)), |x| elementwise::map(&Op::Copy { x, out }, kernels))
            };
            Ok(lowering(
                "generated kernel, once a run",
                op.copies().into_iter().map(copy).collect::<Result<_, _>>()?,
            ))
        }
        Op::Ferry(op) => experts::ferry(op, setting.target, kernels),
        Op::Frame(op) => generated(recurrent::relay::frame(op, kernels)),
        Op::Relay(op) => recurrent::relay::relay(op, kernels),
        Op::Collective(op) => Ok(lowering("NCCL", op.each_chunk().map(Launch::Collective).collect())),
        Op::Shuffle { how, parts, x, out } => {
            let copy = |(x, out)| elementwise::map(&Op::Copy { x, out }, kernels);
            let copies = how.copies(*parts, x, out).into_iter().map(copy).collect::<Result<_, _>>()?;
            Ok(lowering("generated kernel, once a block", copies))
        }
    }
}
