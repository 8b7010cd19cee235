//! A head's three products in FP8, a chunk at a time.

use shardwright_plan::op::{ChunkOperands, ChunkOps, Head, HeadFp8};
use shardwright_plan::{HeadScratch, Op, Tensor};

use super::matmul::matmul;
use super::memory::View;
use super::tile::Tile;

pub struct Products<'a> {
    x: View<'a>,
    logits: View<'a>,
    ops: ChunkOps<View<'a>>,
}

fn run(ops: &[Op<View>]) {
    for op in ops {
        match op {
            // No cast of a chunk depends on the rank.
            Op::Fp8(op) => super::fp8::run(op, 0),
            Op::Matmul(op) => matmul(op),
            _ => unreachable!("a chunk has only casts and products"),
        }
    }
}

impl<'a> Products<'a> {
    pub fn of(op: &Head<View<'a>>, fp8: &HeadFp8<View<'a>>, layout: &HeadScratch) -> Self {
        let [x, logits, dx] =
            [layout.x, layout.logits, layout.dx].map(|Tensor { offset, dtype, rows, cols, .. }| {
                op.scratch.carve(offset, dtype, rows as usize, cols as usize)
            });
        let dweight = op.gradients.as_ref().and_then(|gradients| gradients.dweight);
        let carve =
            |offset, dtype, rows, cols| fp8.scratch.carve(offset, dtype, rows as usize, cols as usize);
        let sizes = [layout.x.rows, layout.x.cols, layout.logits.cols];
        Products { x, logits, ops: fp8.ops(sizes, ChunkOperands { x, logits, dx, dweight }, carve) }
    }

    /// Of the first `rows` of the scratch's `x`, in FP32.
    pub fn logits<'b>(&self, rows: usize, room: &'b mut Tile) -> View<'b> {
        if rows < self.x.rows() {
            self.x.row_range(rows..self.x.rows()).zero();
        }
        run(&self.ops.forward);
        room.load(self.logits.row_range(0..rows)).view()
    }

    /// From the gradient of those logits to the scratch's `dx`, and to the weight's gradient.
    pub fn gradients(&self, dlogits: View) {
        Tile::of(dlogits).store(self.logits.block(0..dlogits.rows(), 0..dlogits.cols()));
        run(&self.ops.backward);
    }
}
