//! A sampler's products, whose rows are few and whose time is that of reading the weights.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Matmul, Norm, NormKind};
use shardwright_plan::{BaseRole, DType, Implementation, Op, Routine, Target, Tensor};

use super::{CLUSTER, joint};
use crate::base::formula::function;
use crate::base::kernels::{
    Kernels, Source, blocks, float, is_vectorised, operands, pointer, require_vectorised, vector_width, view,
};
use crate::{Error, gemm, norm};

/// The terms are divided among blocks until there are about as many as multiprocessors.
const ENOUGH_BLOCKS: u64 = 120;
/// In blocks of 64 terms. Adding up smaller parts takes longer than they save.
const LEAST_PART: u64 = 8;
/// A third of a multiprocessor's, so that the next kernels fetch their weights beside this one.
const SHARED_BYTES: u64 = 74 << 10;
/// A product does the norm before it up to this many blocks, each of which repeats it, and this many blocks of terms.
const NORMING_BLOCKS: u64 = 264;
const NORMING_TERMS: u64 = 32;

/// How a streamed product is divided among blocks.
struct Tiles {
    /// Of the terms, among a cluster. Only this decides the order of a sum, and the places have no part in it.
    parts: u64,
    rows: u64,
    halves: u64,
    /// The result's columns, and a block's.
    width: u64,
    cols: u64,
    grid: u64,
}

impl Tiles {
    fn of(Matmul { a, b, out, .. }: &Matmul, activated: Option<&Tensor>) -> Self {
        let (terms, tiles) = (a.cols.div_ceil(64), b.rows.div_ceil(128));
        let most = CLUSTER.min(1 << (terms / LEAST_PART).max(1).ilog2());
        let parts = ENOUGH_BLOCKS.div_ceil(tiles).next_power_of_two().min(most);
        let rows = out.rows.next_power_of_two().clamp(8, 128);
        let is_wide = rows > 16 && tiles * parts * out.rows.div_ceil(rows) >= ENOUGH_BLOCKS;
        let halves = if activated.is_some() || is_wide { 2 } else { 1 };
        let (width, cols) = activated.map_or((out.cols, 64 * halves), |own| (own.cols, 64));
        Tiles {
            parts,
            rows,
            halves,
            width,
            cols,
            grid: width.div_ceil(cols) * out.rows.div_ceil(rows) * parts,
        }
    }
}

/// Of a routine's op number `at`.
#[derive(Clone, Copy)]
pub struct Products<'a> {
    pub routine: &'a Routine,
    pub at: usize,
    pub target: Target,
}

fn suits_mma(op: &Matmul) -> bool {
    op.transpose_b && op.a.dtype == DType::Bf16 && is_vectorised(&op.a) && is_vectorised(&op.b)
}

impl<'a> Products<'a> {
    /// Whether the op is a product whose kernel does the norm before it.
    pub fn does_norm(self) -> bool {
        match self.routine.ops.get(self.at) {
            Some(Op::Matmul(op)) => self.norm(op, None).is_some(),
            Some(Op::GatedMatmul { x, weight, gate_up, out, .. }) => {
                self.norm(&gemm::product(x, weight, true, gate_up), Some(out)).is_some()
            }
            _ => false,
        }
    }

    fn norm(self, op: &Matmul, activated: Option<&Tensor>) -> Option<&'a Norm> {
        let Tiles { rows, grid, .. } = Tiles::of(op, activated);
        let is_small = rows == 8 && grid <= NORMING_BLOCKS && op.a.cols <= 64 * NORMING_TERMS;
        let norm = joint::norm_before(self.routine, self.at, op, activated)?;
        (self.target.wgmma && suits_mma(op) && is_small && self.is_settled(&norm.weight)).then_some(norm)
    }

    /// Whether no kernel of a pass writes it.
    fn is_settled(self, tensor: &Tensor) -> bool {
        let role = self.routine.bases[usize::from(tensor.base.0)].role;
        matches!(role, BaseRole::Weights | BaseRole::ComputeWeights | BaseRole::GatheredWeights)
    }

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
        let source = Source::new("decode_product", constants)
            .with(json!({ "mma": suits_mma(op), "transposed": op.transpose_b, "cols": cols, "rows": rows }));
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
        let activated = gate.map(|(_, activated)| activated);
        let (Tiles { parts, rows, halves, width, cols, grid }, norm) =
            (Tiles::of(op, activated), self.norm(op, activated));
        // A norm's result lies in shared memory whole. Else `a` streams with the weights.
        let terms = a.cols.div_ceil(64).div_ceil(parts);
        let [streamed, held] = if norm.is_some() { [0, terms * rows * 128] } else { [rows, 0] };
        let stage = (64 * halves + streamed) * 128;
        let stages = ((SHARED_BYTES - held) / stage).max(3).min(terms);
        let shared_bytes = (stages * stage + held).max(rows * (64 * halves + 4) * 4) + 16 * stages;
        let others = [Some(out), activated, addend.as_ref(), bias.as_ref()];
        let mut constants = json!({
            "width": width, "inner": a.cols, "rows": rows, "cols": cols, "halves": halves, "blocks": parts, "stages": stages,
            "vector": vector_width(others.into_iter().flatten()).min(4), "mma_widths": [rows], "shared_bytes": shared_bytes,
            "settled": self.is_settled(b),
            "norm": norm.map(|own| json!({
                "x": view(&own.x), "out": view(&own.out), "eps": float(own.eps), "offset": own.kind == NormKind::OffsetRms,
                "team": norm::tight_team(a.cols).max(32),
            })),
            "formula": gate.map(|(formula, _)| function("formula", formula, out.dtype)),
        });
        for (name, tensor) in ["out", "activated", "addend", "bias"].into_iter().zip(others) {
            constants[name] = tensor.map_or(Value::Null, view);
        }
        let maps: [Arg; 2] = [gemm::operand(a, rows as u32), gemm::operand(b, 64)];
        let of_norm = norm.into_iter().flat_map(|own| [&own.x, &own.weight, &own.out]);
        let args = maps.into_iter().chain(others.into_iter().flatten().chain(of_norm).map(pointer)).collect();
        let source = Source::new("decode_stream", constants).threads(160).shared_bytes(shared_bytes as u32);
        kernels.launch(source, blocks(grid, 1)?, args)
    }
}
