//! Ops that make each element of their result by itself.

pub mod map;
pub mod sums;

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::{Access, Codec, DType, Op, Span, Tensor};

use crate::Error;
use crate::base::dropout;
use crate::base::kernels::{
    Kernels, Source, blocks, float, index, pointer, require_vectorised, vector_width, view,
};

/// The template has a formula for the op's name, over the names of its operands.
pub fn map(op: &Op, kernels: &mut Kernels) -> Result<Launch, Error> {
    let elements = op.operands().into_iter().filter(|(_, _, tensor)| tensor.dtype != DType::I32);
    let (inputs, outputs): (Vec<_>, Vec<_>) = elements.partition(|(_, access, _)| *access == Access::Read);
    let views = |operands: &[(&str, Access, &Tensor)]| -> Vec<Value> {
        let named = |&(name, _, tensor): &(&str, Access, &Tensor)| {
            // A single row is added to every row.
            let mut value =
                view(&Tensor { stride: if tensor.rows == 1 { 0 } else { tensor.stride }, ..*tensor });
            value["name"] = name.into();
            value
        };
        operands.iter().map(named).collect()
    };
    let tensors: Vec<&Tensor> = inputs.iter().chain(&outputs).map(|&(_, _, tensor)| tensor).collect();
    let (shape, width) = (outputs[0].2, vector_width(tensors.iter().copied()));
    let constants = json!({
        "kind": op.name(), "rows": shape.rows, "cols": shape.cols, "width": width,
        "inputs": views(&inputs), "outputs": views(&outputs), "dropout": dropout::constants(op.mask()),
        "factor": if let Op::Scale { factor, .. } = op { float(*factor) } else { String::new() },
    });
    let source = Source::new("elementwise", constants).named(&format!("{}_elements", op.name()));
    let args = tensors.into_iter().map(pointer).chain(dropout::arguments(op.mask())).collect();
    kernels.launch(source, blocks(shape.elements(), 256 * width)?, args)
}

pub fn embed(
    ranks: Span,
    ids: &Tensor,
    table: &Tensor,
    out: &Tensor,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    require_vectorised([table, out])?;
    let source =
        Source::new("embed", json!({ "table": view(table), "out": view(out), "parallel": !ranks.is_one() }));
    let args = [ids, table, out].map(pointer).into_iter().chain(index(ranks)).collect();
    kernels.launch(source, blocks(out.elements(), 256 * 8)?, args)
}

pub fn piece(
    ranks: Span,
    spread: bool,
    x: &Tensor,
    out: &Tensor,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    let width = vector_width([x, out]);
    let source =
        Source::new("piece", json!({ "x": view(x), "out": view(out), "spread": spread, "width": width }));
    kernels.launch(
        source,
        blocks(out.elements(), 256 * width)?,
        vec![pointer(x), pointer(out), Arg::Index(ranks)],
    )
}

pub fn dequantize(op: &Op, codec: Codec, out: &Tensor, kernels: &mut Kernels) -> Result<Launch, Error> {
    let ((constants, args), levels) =
        (crate::base::kernels::operands(op), codec.levels().iter().map(|&level| float(level)));
    let own = json!({ "bits": codec.bits(), "halves": codec == Codec::Mxfp4, "words": codec.words(Codec::BLOCK), "levels": Vec::from_iter(levels) });
    kernels.launch(Source::new("dequantize", constants).with(own), blocks(out.cols, 4 * 8 * 256)?, args)
}
