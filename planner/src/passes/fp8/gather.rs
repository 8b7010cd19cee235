//! ZeRO's gather in FP8. Once a step, the ranks agree on a weight's scales and each casts its own piece. The bytes are
//! those of casting the whole, so this changes no result.

use shardwright_plan::op::{Collective, CollectiveKind, Fp8, Quantized, Scaling, Shard};
use shardwright_plan::{BUCKET_MULTIPLE, DType, Op, Span};

use super::casts::{Casts, Use};
use crate::Error;
use crate::ir::{Axis, Home, Purpose, Shape, ValueId};

/// A weight's piece in FP8, with the factors of the whole.
#[derive(Clone)]
pub struct Gathered {
    piece: Quantized<ValueId>,
    /// The whole, for each time that it is gathered.
    wholes: Vec<(Purpose, ValueId)>,
}

impl Casts<'_> {
    /// The weight `x`, which `shards` hold in pieces, whole in time for `purpose`.
    pub fn gather(
        &mut self,
        by: Use,
        x: ValueId,
        shards: Span,
        purpose: Purpose,
    ) -> Result<Quantized<ValueId>, Error> {
        let Gathered { piece, mut wholes } = match self.gathered.remove(&x) {
            Some(known) => known,
            None => Gathered { piece: self.piece(by, x, shards)?, wholes: Vec::new() },
        };
        let values =
            wholes.iter().find(|whole| whole.0 == purpose).map(|whole| whole.1).unwrap_or_else(|| {
                let (name, shape) = (format!("{}.fp8", self.graph.value(x).name), self.graph.shape(x));
                let shape = Shape::new(&shape.rows, &[Axis::Packed.of(shape.col_count())]);
                let out = self.value(name, Home::Temporary, shape, DType::E4m3);
                self.all_gather(by, purpose, shards, piece.values, out);
                wholes.push((purpose, out));
                out
            });
        self.gathered.insert(x, Gathered { piece, wholes });
        Ok(Quantized { values, ..piece })
    }

    fn piece(&mut self, by: Use, x: ValueId, shards: Span) -> Result<Quantized<ValueId>, Error> {
        let ((scaling, power_of_two), shape) = (by.scaling(), self.graph.shape(x));
        let (shard, count) = (
            Shard { shards, scaling, rows: shape.row_count(), cols: shape.col_count() },
            u64::from(shards.size),
        );
        let (elements, name) = (shape.elements(), self.graph.slots[by.slot].name.clone());
        if scaling == Scaling::Runs32 {
            let why = "`gather = fp8` does not go with mxfp8, whose transposed weights are cast from BF16; remove it";
            return Err(Error::Invalid(why.into()));
        }
        if !(shard.cols.is_multiple_of(scaling.run()) && elements.is_multiple_of(count * BUCKET_MULTIPLE)) {
            return Err(Error::Invalid(format!(
                "`gather = fp8` needs rows that are multiples of {}, and pieces that are multiples of {BUCKET_MULTIPLE}, \
                 but {count} ranks share `{name}` of {} x {}; remove it, or make that module bf16",
                scaling.run(),
                shard.rows,
                shard.cols
            )));
        }
        let mut matrix = |suffix: &str, dtype, (rows, cols)| {
            let shape = Shape::new(&[Axis::Scratch.of(rows)], &[Axis::Scratch.of(cols)]);
            self.value(format!("{name}.{suffix}"), Home::Temporary, shape, dtype)
        };
        let out = Quantized {
            values: matrix("piece", DType::E4m3, (1, elements / count)),
            factors: matrix("factors", DType::F32, scaling.factors(shard.rows, shard.cols)),
        };
        let (amaxes, seen) = if by.is_delayed() {
            self.host_amax(by, &name).expect("its scaling is delayed")
        } else {
            let [own, all] = [1, count].map(|rows| matrix("amaxes", DType::F32, (rows, shard.scales())));
            self.add(by.gemm, Purpose::Prepare, Fp8::MeasurePiece { shard, x, amaxes: own });
            self.all_gather(by, Purpose::Prepare, shards, own, all);
            (all, None)
        };
        self.add(by.gemm, Purpose::Prepare, Fp8::QuantizePiece { shard, power_of_two, x, amaxes, seen, out });
        Ok(out)
    }

    fn all_gather(&mut self, by: Use, purpose: Purpose, shards: Span, x: ValueId, out: ValueId) {
        let gather = Collective::new(CollectiveKind::AllGather, shards.into(), Some(x), out);
        let id = self.graph.add_beside(by.gemm, Op::Collective(gather));
        self.graph.step_mut(id).purpose = purpose;
    }
}
