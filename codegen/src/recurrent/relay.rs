//! The margins of a rank's runs of tokens, and the states that pass from run to run.

use serde_json::json;
use shardwright_plan::Op;
use shardwright_plan::cuda::{Arg, Launch, Lowering};
use shardwright_plan::op::{Fill, Frame, Relay};

use crate::Error;
use crate::base::kernels::{
    Kernels, Source, blocks, float, lowering, operands, require_vectorised, unsupported, vector_width, view,
};

pub fn frame(op: &Frame, kernels: &mut Kernels) -> Result<Launch, Error> {
    let ((constants, args), all) =
        (operands(&Op::Frame(op.clone())), op.parts.iter().flatten().chain([&op.whole]));
    let has_whole_vectors = all.clone().all(|own| (own.cols / op.heads).is_multiple_of(8));
    let width = if has_whole_vectors { vector_width(all) } else { 1 };
    let fill = match op.fill {
        Fill::Zeros => "0.f".into(),
        Fill::Ones => "part == 0".into(),
        Fill::Diagonal { after, value } => {
            format!(
                "part == {} && col + i == WIDTH - MARGIN + row ? {} : 0.f",
                2 * u8::from(after),
                float(value)
            )
        }
    };
    let given = op.parts.iter().zip(Frame::<()>::PARTS).enumerate();
    let parts = given.filter_map(|(at, (part, name))| {
        Some(json!({ "at": at, "name": name, "view": view(part.as_ref()?) }))
    });
    let source = Source::new("frame", constants).with(json!({
        "runs": op.runs, "margin": op.margin, "heads": op.heads, "splits": op.splits, "fill": fill, "vector": width,
        "parts": Vec::from_iter(parts),
    }));
    kernels.launch(source, blocks(op.whole.elements() / width, 256)?, args)
}

pub fn relay(op: &Relay, kernels: &mut Kernels) -> Result<Lowering, Error> {
    let whole = Op::Relay(op.clone());
    require_vectorised(whole.operands().into_iter().map(|(.., own)| own))?;
    let ((constants, mut args), value_dim) = (operands(&whole), op.ends.cols / op.heads - op.key_dim);
    if !op.key_dim.is_multiple_of(8) || !value_dim.is_multiple_of(8) {
        return unsupported("the widths of keys and values must be multiples of 8");
    }
    args.push(Arg::Index(op.ranks));
    let (runs, is_gradient) = (op.ring().runs(), op.gradients.is_some());
    let mut launch = |entry, each: u64| {
        let source = Source::new("relay", constants.clone()).named(entry).threads(128).with(json!({
            "runs": runs, "heads": op.heads, "key_dim": op.key_dim, "scale": float(op.scale), "order": op.ring().order(),
            "gradient": is_gradient,
        }));
        kernels.launch(source, blocks(u64::from(runs) * op.heads * each, 1)?, args.clone())
    };
    let mut launches = vec![launch(whole.name(), value_dim / 8)?];
    launches.extend(is_gradient.then(|| launch("relay_matrix", op.key_dim)).transpose()?);
    Ok(lowering("generated kernel", launches))
}
