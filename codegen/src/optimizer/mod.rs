//! The gradient norm and the update.

use serde_json::json;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::op::{AdamW, LEAST_NORM, Muon, NEWTON_SCHULZ, ShardedSlice};
use shardwright_plan::{Codec, DType, Op, Slice, Span, Tensor};

use crate::Error;
use crate::base::kernels::{Kernels, Source, blocks, float, operands, pointer, vector_width, view};

fn flat(tensor: &Tensor) -> Tensor {
    Tensor::dense(tensor.base, tensor.offset, tensor.dtype, 1, tensor.elements())
}

pub fn sum_squares(
    copies: u32,
    x: &Tensor,
    partials: &Tensor,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let constants =
        json!({ "x": view(x), "copies": copies, "count": x.elements(), "width": vector_width([&flat(x)]) });
    kernels.launch(
        Source::new("sum_squares", constants),
        blocks(partials.elements(), 1)?,
        vec![pointer(x), pointer(partials)],
    )
}

pub fn clip_scale(
    partials: &Tensor,
    max_norm: &Tensor,
    out: &Tensor,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let source = Source::new("clip_scale", json!({ "count": partials.elements() })).threads(1024);
    kernels.launch(source, Blocks::Fixed(1), [partials, max_norm, out].map(pointer).into())
}

pub fn adamw(op: &AdamW, kernels: &mut Kernels) -> Result<Launch, Error> {
    if let (Some(part), DType::I32) = (&op.part, op.first_moment.dtype) {
        let (source, args, elements) = on_piece(&Op::AdamW(op.clone()), "adamw_blocks", part, &op.weight);
        let levels = [Codec::Fp8, Codec::Log]
            .map(|codec| Vec::from_iter(codec.levels().iter().map(|&level| float(level))));
        return kernels.launch(source.with(json!({ "levels": levels })), blocks(elements, 8 * 256)?, args);
    }
    let state = [&op.gradient, &op.weight, &op.first_moment, &op.second_moment];
    let flats: Vec<Tensor> = state.into_iter().chain(&op.compute).map(flat).collect();
    let (count, width) = (op.weight.elements(), vector_width(&flats));
    let part = op.part.as_ref();
    let sides = |part: &ShardedSlice| Vec::from_iter(part.slice.0.iter().map(|side| [side.local, side.size]));
    let constants = json!({
        "part": part.map(|part| json!({ "first": part.first, "elements": part.slice.elements(), "sides": sides(part) })),
        "count": count, "width": width,
        "gradient": view(&op.gradient), "weight": view(&op.weight), "compute": op.compute.as_ref().map(view),
    });
    let args = [&op.hyper, &op.clip]
        .into_iter()
        .chain(state)
        .map(pointer)
        .chain([Arg::Pointer(op.compute)])
        .chain(
            part.into_iter()
                .flat_map(|part| [part.shards].into_iter().chain(part.slice.0.iter().map(|side| side.ranks)))
                .map(Arg::Index),
        )
        .collect();
    let most = part.map_or(count, |part| count.min(part.slice.elements()));
    kernels.launch(Source::new("adamw", constants), blocks(most, 256 * width)?, args)
}

/// A kernel that takes an op's operands and includes `piece.cuh`, for a piece like `state`.
fn on_piece(
    op: &Op,
    template: &'static str,
    ShardedSlice { shards, first, slice }: &ShardedSlice,
    state: &Tensor,
) -> (Source, Vec<Arg>, u64) {
    let (constants, mut args) = operands(op);
    let sides = [&Slice::whole(&[1; 2]).0[..3 - slice.0.len()], &slice.0].concat();
    args.extend([*shards].into_iter().chain(sides.iter().map(|side| side.ranks)).map(Arg::Index));
    let own = json!({
        "count": state.elements(), "first": first, "elements": slice.elements(),
        "sides": Vec::from_iter(sides.iter().map(|side| [side.local, side.size])),
    });
    (Source::new(template, constants).with(own), args, state.elements().min(slice.elements()))
}

pub fn muon(op: &Op, own: &Muon, kernels: &mut Kernels) -> Result<Launch, Error> {
    const TURNS: u64 = 4;
    let (source, args, threads) = match own {
        Muon::Momentum { part, momentum: state, .. } | Muon::Apply { part, weight: state, .. } => {
            let (source, mut args, elements) = on_piece(op, "muon_state", part, state);
            let copies = if let Muon::Momentum { copies, .. } = own { *copies } else { [Span::ONE; 2] };
            args.extend(copies.map(Arg::Index));
            (source.with(json!({ "stack_rows": part.slice.stack()[1] })), args, elements)
        }
        Muon::Normalize { out, .. } | Muon::Polynomial { out, .. } => {
            let ((constants, args), width) =
                (operands(op), vector_width(op.operands().into_iter().map(|(.., tensor)| tensor)));
            let own =
                json!({ "width": width, "least_norm": float(LEAST_NORM), "terms": NEWTON_SCHULZ.map(float) });
            (Source::new("muon_matrix", constants).with(own), args, out.elements() / width)
        }
    };
    kernels.launch(
        source.named(own.name()).with(json!({ "turns": TURNS })),
        blocks(threads, TURNS * 256)?,
        args,
    )
}
