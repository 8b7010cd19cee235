//! Attention in two parts: long documents by cuDNN, and the others by the `mma` kernels. The library writes only to
//! scratch, from which its documents' rows are copied last.

use serde_json::json;
use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Attention, AttentionGrad, LongAttention};
use shardwright_plan::{Implementation, Op, Tensor};

use crate::Error;
use crate::base::kernels::{Kernels, Setting, Source, blocks, lowering, pointer, unsupported, view};

pub fn lower(op: &Op, room: Tensor, setting: Setting, kernels: &mut Kernels) -> Result<Lowering, Error> {
    if setting.deterministic {
        return unsupported("cuDNN's attention sums in any order");
    }
    let Some(long) = LongAttention::of(op, room, setting.seq) else {
        return unsupported("it is no attention");
    };
    let (library, limits) = (Launch::Attention(Box::new(long.clone())), long.limits);
    let source = |name| {
        Source::new("attention_long", json!({ "limits": view(&limits), "least": long.least })).named(name)
    };
    let list = |positions: &Tensor, given: &Tensor, kernels: &mut Kernels| {
        let tables = json!({ "lengths": view(&long.lengths), "offsets": view(&long.offsets), "strides": long.strides() });
        let args = [positions, given, &limits, &long.lengths, &long.offsets].map(pointer).into();
        kernels.launch(source("attention_list").with(tables), blocks(limits.rows, 256)?, args)
    };
    // With whether a token is a column of each.
    let copy = |[from, to]: [&Tensor; 2], turned: [bool; 2], kernels: &mut Kernels| {
        let steps = [(from, turned[0]), (to, turned[1])]
            .map(|(own, turned)| if turned { [1, own.stride] } else { [own.stride, 1] });
        let (cols, width) = if turned.contains(&true) { (long.shape.heads, 1) } else { (from.cols, 8) };
        let sizes =
            json!({ "from": view(from), "to": view(to), "steps": steps, "cols": cols, "width": width });
        let args = [&limits, from, to].map(pointer).into();
        kernels.launch(source("attention_copy").with(sizes), blocks(limits.rows * cols / width, 256)?, args)
    };
    let mut launches = Vec::new();
    match (op, &long.gradients) {
        (Op::Attention(op), _) => {
            launches.extend([list(&op.positions, &op.positions, kernels)?, library]);
            let short = Attention { positions: limits, ..op.clone() };
            launches.extend(super::forward(&short, Implementation::Untuned, setting, kernels)?.launches);
            launches.push(copy([&long.out, &op.out], [false; 2], kernels)?);
            launches.push(copy([&long.stats, &op.stats], [false, true], kernels)?);
        }
        (Op::AttentionGrad(op), Some(own)) => {
            launches.push(list(&op.positions, &op.remaining, kernels)?);
            launches.extend([copy([&op.stats, &long.stats], [true, false], kernels)?, library]);
            let short = AttentionGrad { remaining: limits, ..op.clone() };
            launches.extend(super::gradient(&short, Implementation::Untuned, setting, kernels)?.launches);
            for both in [[&own.dq, &op.dq], [&own.dk, &op.dk], [&own.dv, &op.dv]] {
                launches.push(copy(both, [false; 2], kernels)?);
            }
        }
        _ => unreachable!("no other op has a long part"),
    }
    Ok(lowering(
        &format!(
            "cuDNN for documents of {} tokens or more, and otherwise {}",
            long.least,
            super::mma::SUMMARY
        ),
        launches,
    ))
}
