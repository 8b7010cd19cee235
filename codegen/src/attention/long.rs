//! Attention in two parts: long documents by cuDNN, and the others by the `mma` kernels. The library works in
//! scratch, from which its results are copied last.

use serde_json::json;
use shardwright_plan::Implementation::Untuned;
use shardwright_plan::cuda::{Launch, Lowering};
use shardwright_plan::op::{Attention, AttentionGrad, LongAttention};
use shardwright_plan::{Op, Tensor};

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
        let tables = json!({ "lengths": view(&long.lengths), "offsets": view(&long.offsets), "strides": long.strides(), "most": long.most });
        let args = [positions, given, &limits, &long.rows, &long.lengths, &long.offsets].map(pointer).into();
        kernels.launch(source("attention_list").with(tables), blocks(limits.rows, 256)?, args)
    };
    let copy = |gives: bool, [ours, theirs]: [Tensor; 2], kernels: &mut Kernels| {
        let (token_step, col_step, width) =
            if theirs == long.stats { (1, ours.stride, 1) } else { (ours.stride, 1, 8) };
        let [from, to] = if gives { [&ours, &theirs] } else { [&theirs, &ours] };
        let sizes = json!({
            "from": view(from), "to": view(to), "gives": gives, "token_step": token_step, "col_step": col_step,
            "cols": theirs.cols, "width": width,
        });
        let args = [&long.rows, from, to].map(pointer).into();
        kernels.launch(source("attention_copy").with(sizes), blocks(theirs.elements() / width, 256)?, args)
    };
    let (listed, given, short, taken) = match (op, &long.gradients) {
        (Op::Attention(op), _) => (
            list(&op.positions, &op.positions, kernels)?,
            vec![[op.q, long.q], [op.k, long.k], [op.v, long.v]],
            super::forward(&Attention { positions: limits, ..op.clone() }, Untuned, setting, kernels)?,
            vec![[op.out, long.out], [op.stats, long.stats]],
        ),
        (Op::AttentionGrad(op), Some(own)) => (
            list(&op.positions, &op.remaining, kernels)?,
            vec![
                [op.q, long.q],
                [op.k, long.k],
                [op.v, long.v],
                [op.out, long.out],
                [op.stats, long.stats],
                [op.dy, own.dy],
            ],
            super::gradient(&AttentionGrad { remaining: limits, ..op.clone() }, Untuned, setting, kernels)?,
            vec![[op.dq, own.dq], [op.dk, own.dk], [op.dv, own.dv]],
        ),
        _ => unreachable!("no other op has a long part"),
    };
    let mut copies = |gives, all: Vec<_>| {
        all.into_iter().map(|both| copy(gives, both, kernels)).collect::<Result<Vec<_>, _>>()
    };
    let launches =
        [vec![listed], copies(true, given)?, vec![library], short.launches, copies(false, taken)?].concat();
    Ok(lowering(
        &format!(
            "cuDNN for documents of {} tokens or more, and otherwise {}",
            long.least,
            super::mma::SUMMARY
        ),
        launches,
    ))
}
