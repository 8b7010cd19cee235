//! A head's three products in FP8, a chunk at a time.

use shardwright_plan::op::{ChunkOperands, ChunkOps, Head, HeadFp8};
use shardwright_plan::{HeadScratch, Op, Tensor};

use super::fp8::{bf16_in, cast, raise};
use super::matmul::matmul;
use super::memory::View;
use super::tile::Tile;

pub struct Products<'a> {
    x: View<'a>,
    logits: View<'a>,
    measures: bool,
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
        let narrowed =
            logits.carve(0, fp8.recipe.gradient_format, logits.rows(), 2 * logits.cols()).halves()[0];
        let ops = fp8.ops(sizes, ChunkOperands { x, logits, narrowed, dx, dweight }, carve);
        Products { x, logits, measures: fp8.recipe.measures(), ops }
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
        if dlogits.cols() < self.logits.cols() {
            self.logits.columns(dlogits.cols()..self.logits.cols()).zero();
        }
        if let Some(how) = &self.ops.narrowing {
            let mut room = Tile::default();
            let copy = bf16_in(&mut room, self.logits.rows(), self.logits.cols());
            Tile::of(self.logits).store(copy);
            how.amax.filter(|_| self.measures).into_iter().for_each(|amax| raise(amax, copy, 0.0));
            cast(how, copy);
        }
        run(&self.ops.backward);
    }
}
