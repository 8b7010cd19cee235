//! A sampler's products, whose rows are few and whose time is that of reading the weights. An `a` that is twice as wide as
//! the weights has two halves to add up, as in `Decode::SplitProduct`.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::Matmul;
use shardwright_plan::{BaseRole, DType, Implementation, Op, Routine, Target, Tensor};

use super::CLUSTER;
use crate::base::formula::function;
use crate::base::kernels::{
    Kernels, Source, blocks, is_vectorised, operands, pointer, require_vectorised, tensor_map, vector_width,
    view,
};
use crate::{Error, gemm};

/// The terms are divided among blocks until there are about as many as multiprocessors.
const ENOUGH_BLOCKS: u64 = 120;
/// In blocks of 64 terms. Adding up smaller parts takes longer than they save.
const LEAST_PART: u64 = 8;
/// A third of a multiprocessor's, so that the next kernels fetch their weights beside this one.
const SHARED_BYTES: u64 = 74 << 10;

#[derive(Clone, Copy)]
pub struct Products<'a> {
    pub routine: &'a Routine,
    pub target: Target,
}

fn suits_mma(op: &Matmul) -> bool {
    op.transpose_b && op.a.dtype == DType::Bf16 && is_vectorised(&op.a) && is_vectorised(&op.b)
}

/// How many times as wide as the weights `a` is.
fn pieces(op: &Matmul) -> u64 {
    if op.transpose_b { op.a.cols / op.b.cols } else { 1 }
}

impl Products<'_> {
    pub fn plain(self, op: &Matmul, kernels: &mut Kernels) -> Result<Launch, Error> {
        if self.target.wgmma && suits_mma(op) {
            return self.streamed(op, None, kernels);
        }
        let ((constants, args), out) = (operands(&Op::Matmul(op.clone())), &op.out);
        // Many places share each read of a weight, and few places leave as many blocks as can be.
        let (cols, rows) = match out.rows {
            _ if !suits_mma(op) => (8, 4),
            ..=16 => (16, out.rows.next_multiple_of(8)),
            17..=64 => (32, 64),
            _ => (64, 64),
        };
        let source = Source::new("decode_product", constants).with(json!({
            "mma": suits_mma(op), "transposed": op.transpose_b, "cols": cols, "rows": rows, "pieces": pieces(op),
        }));
        kernels.launch(source, blocks(out.cols.div_ceil(cols) * out.rows.div_ceil(rows), 1)?, args)
    }

    pub fn gated(
        self,
        formula: &Formula,
        all: [&Tensor; 4],
        kernels: &mut Kernels,
    ) -> Result<Vec<Launch>, Error> {
        require_vectorised(all)?;
        let [x, weight, gate_up, out] = all;
        let whole = gemm::product(x, weight, true, gate_up);
        if self.target.wgmma && suits_mma(&whole) {
            return Ok(vec![self.streamed(&whole, Some((formula, out)), kernels)?]);
        }
        let unfused = gemm::gated(formula, all, Implementation::Unfused, kernels)?;
        let own = |launch| {
            if let Launch::Gemm { matmul, .. } = launch { self.plain(&matmul, kernels) } else { Ok(launch) }
        };
        unfused.launches.into_iter().map(own).collect()
    }

    fn streamed(
        self,
        op: &Matmul,
        gate: Option<(&Formula, &Tensor)>,
        kernels: &mut Kernels,
    ) -> Result<Launch, Error> {
        let Matmul { a, b, out, addend, bias, .. } = op;
        // Only this decides the order of a sum, and the places have no part in it.
        let (terms, tiles) = (b.cols.div_ceil(64), b.rows.div_ceil(128));
        let parts = ENOUGH_BLOCKS
            .div_ceil(tiles)
            .next_power_of_two()
            .min(CLUSTER)
            .min(1 << (terms / LEAST_PART).max(1).ilog2());
        let rows = out.rows.next_power_of_two().clamp(8, 128);
        let is_wide = rows > 16 && tiles * parts * out.rows.div_ceil(rows) >= ENOUGH_BLOCKS;
        let halves = if gate.is_some() || is_wide { 2 } else { 1 };
        let (width, cols) = gate.map_or((out.cols, 64 * halves), |(_, activated)| (activated.cols, 64));
        let stage = (64 * halves + pieces(op) * rows) * 128;
        let stages = (SHARED_BYTES / stage).max(3).min(terms.div_ceil(parts));
        let shared_bytes = (stages * stage).max(rows * (64 * halves + 4) * 4) + 16 * stages;
        let role = self.routine.bases[usize::from(b.base.0)].role;
        let others = [Some(out), gate.map(|(_, activated)| activated), addend.as_ref(), bias.as_ref()];
        let mut constants = json!({
            "width": width, "inner": b.cols, "pieces": pieces(op), "rows": rows, "cols": cols, "halves": halves, "blocks": parts, "stages": stages,
            "vector": vector_width(others.into_iter().flatten()).min(4), "mma_widths": [rows], "shared_bytes": shared_bytes,
            "settled": matches!(role, BaseRole::Weights | BaseRole::ComputeWeights | BaseRole::GatheredWeights),
            "formula": gate.map(|(formula, _)| function("formula", formula, out.dtype)),
        });
        for (name, tensor) in ["out", "activated", "addend", "bias"].into_iter().zip(others) {
            constants[name] = tensor.map_or(Value::Null, view);
        }
        let maps: [Arg; 2] = [tensor_map(a, b.cols, rows as u32, 64), gemm::operand(b, 64)];
        let args = maps.into_iter().chain(others.into_iter().flatten().map(pointer)).collect();
        let source = Source::new("decode_stream", constants).threads(160).shared_bytes(shared_bytes as u32);
        kernels.launch(source, blocks(width.div_ceil(cols) * out.rows.div_ceil(rows) * parts, 1)?, args)
    }
}
