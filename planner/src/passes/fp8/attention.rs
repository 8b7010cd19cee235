//! Gives attention's forward pass quantised operands, which are also what is saved. Its gradient reads them widened again:
//! their scales are powers of two, so BF16 holds them exactly, and the gradient finds the forward pass's very scores.

use shardwright_plan::DType;
use shardwright_plan::Op;
use shardwright_plan::op::{Attention, AttentionFp8, AttentionGrad, Cast, Fp8, Quantized, Scaling, Source};

use super::casts::Casts;
use crate::Error;
use crate::ir::{Home, OpId, Purpose, ValueId};

/// Nothing, unless its label is the name of its products' module, such as `attention.core`.
pub fn quantise(casts: &mut Casts, id: OpId, op: Attention<ValueId>) -> Result<(), Error> {
    let (step, &Attention { shape, positions, out, stats, .. }) = (casts.graph.step(id), &op);
    let core = step.label.split(' ').next().unwrap_or_default();
    if crate::passes::forward::leaf(core) != "core" {
        return Ok(());
    }
    if op.dropout.is_some() {
        return Err(Error::Invalid(format!(
            "FP8 for `{core}` has no dropout; set the model's `dropout {{ attention = 0 }}`, or leave `{core}` in BF16"
        )));
    }
    if op.sinks.is_some() || shape.cap.is_some() {
        return Err(Error::Invalid(format!(
            "FP8 for `{core}` has no sinks and no cap; leave `{core}` in BF16"
        )));
    }
    let (purpose, queries) = (step.purpose, casts.graph.shape(op.q).row_count());
    if !shape.folded.is_one() && !queries.is_multiple_of(256) {
        return Err(Error::Invalid(format!(
            "FP8 for `{core}` under cp needs a multiple of 256 tokens on a rank, not {queries}; change seq or micro_batch"
        )));
    }
    let gradient = casts.graph.readers(stats).into_iter().find_map(|id| match casts.graph.op(id) {
        Op::AttentionGrad(op) => Some((id, op)),
        _ => None,
    });

    let operands = [op.q, op.k, op.v];
    let amaxes = operands.map(|x| casts.measured(x, id, purpose));
    let saves_v = gradient.as_ref().is_some_and(|(_, gradient)| gradient.v == op.v);
    let sides = [[true, false], [true, false], [saves_v, true]];
    let made = [0, 1, 2].map(|at| cast(casts, id, purpose, operands[at], amaxes[at], sides[at]));
    let [q, k, v_transposed] =
        [made[0].plain, made[1].plain, made[2].transposed].map(|side| side.expect("it was asked for"));
    let attention = AttentionFp8 { shape, positions, q, k, v_transposed, out, stats };
    casts.graph.replace(id, Op::Fp8(Fp8::Attention(attention)));

    let Some((id, gradient)) = gradient else { return Ok(()) };
    let [q, k, v] = [(0, gradient.q), (1, gradient.k), (2, gradient.v)].map(|(at, x)| {
        // What the backward pass computes or gathers again is cast again.
        let saved = made[at].plain.filter(|_| x == operands[at]);
        let plain = saved.or_else(|| cast(casts, id, Purpose::Recompute, x, amaxes[at], [true, false]).plain);
        widen(casts, id, plain.expect("it was asked for"), x)
    });
    casts.graph.replace(id, Op::AttentionGrad(AttentionGrad { q, k, v, ..gradient }));
    Ok(())
}

/// `sides` asks for the plain orientation, and for the transposed one.
fn cast(
    casts: &mut Casts,
    beside: OpId,
    purpose: Purpose,
    x: ValueId,
    amax: ValueId,
    sides: [bool; 2],
) -> Cast<ValueId> {
    let scaling = Scaling::Tensor;
    let [plain, transposed] =
        [0, 1].map(|at| sides[at].then(|| casts.room(x, scaling, DType::E4m3, at == 1)));
    let cast = Cast { scaling, power_of_two: true, amax: Some(amax), seen: None, plain, transposed };
    casts.add(
        beside,
        purpose,
        Fp8::Quantize { source: Source::Matrix { x }, cast: cast.clone(), recomputed: None },
    );
    cast
}

fn widen(casts: &mut Casts, beside: OpId, x: Quantized<ValueId>, like: ValueId) -> ValueId {
    let (name, shape) =
        (format!("{}.rounded", casts.graph.value(like).name), casts.graph.shape(like).clone());
    let out = casts.value(name, Home::Temporary, shape, DType::Bf16);
    casts.add(beside, Purpose::Recompute, Fp8::Widen { x, out });
    out
}
