//! The output layer in FP8: what a head has besides, and the ops that take the place of its three GEMMs.

use serde::{Deserialize, Serialize};

use crate::ops::op::{Cast, Fp8, Head, InnerCasts, Matmul, Quantized, Scales, Scaling, Source};
use crate::{ALIGNMENT, Access, DType, HeadScratch, Op, Tensor};

/// The logits are rounded to BF16, and so is their gradient before it is cast. A chunk is a tensor to its scaling, so all
/// back ends cut chunks by `head_chunks`, and fill each up to `chunk_rows` with zeros.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeadFp8<T = Tensor> {
    pub recipe: InnerCasts<T>,
    pub weight: Quantized<T>,
    /// Given exactly with `gradients`.
    pub transposed: Option<Quantized<T>>,
    /// Dense F32, for a chunk's quantised operands.
    pub scratch: T,
}

/// What a chunk's GEMMs read and write, as in `HeadScratch`.
pub struct ChunkOperands<T> {
    pub x: T,
    pub logits: T,
    pub dx: T,
    pub dweight: Option<T>,
}

pub struct ChunkOps<T> {
    /// From `x` to the logits.
    pub forward: Vec<Op<T>>,
    /// From their gradient, in their place, to `dx` and `dweight`.
    pub backward: Vec<Op<T>>,
    pub scratch_bytes: u64,
}

impl<T> HeadFp8<T> {
    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> HeadFp8<U> {
        HeadFp8 {
            recipe: self.recipe.map(&mut f),
            weight: self.weight.map(["quantized", "factors"], Access::Read, &mut f),
            transposed: self
                .transposed
                .as_ref()
                .map(|t| t.map(["transposed", "factors_t"], Access::Read, &mut f)),
            scratch: f("casts", Access::Scratch, &self.scratch),
        }
    }
}

impl<T: Copy> HeadFp8<T> {
    /// `carve(offset, type, rows, columns)` gives a dense part of the scratch.
    pub fn ops(
        &self,
        [chunk, hidden, stored_vocab]: [u64; 3],
        ChunkOperands { x, logits, dx, dweight }: ChunkOperands<T>,
        carve: impl Fn(u64, DType, u64, u64) -> T,
    ) -> ChunkOps<T> {
        let ([scaling, of_weight], mut bytes) = (self.recipe.scalings, 0u64);
        let mut take = |dtype: DType, (rows, cols): (u64, u64)| {
            let size = rows.saturating_mul(cols).saturating_mul(dtype.bytes());
            let part = carve(bytes, dtype, rows, cols);
            bytes = bytes.saturating_add(size.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            part
        };
        let mut quantise = |index: usize, x: T, dtype, cols: u64| {
            let mut room = |rows, cols: u64| {
                let padded = cols.next_multiple_of(scaling.run());
                Quantized {
                    values: take(dtype, (rows, padded)),
                    factors: take(DType::F32, scaling.factors(rows, padded)),
                }
            };
            let (plain, transposed) = (room(chunk, cols), dweight.map(|_| room(cols, chunk)));
            let (own, source) =
                (self.recipe.measures().then(|| take(DType::F32, (1, 1))), Source::Matrix { x });
            let (amax, seen) =
                self.recipe.delayed.get(index).map_or((own, None), |&(amax, seen)| (Some(amax), seen));
            let measure = own.map(|_| Fp8::Measure { source: source.clone(), amax, recomputed: None });
            let cast = Cast {
                scaling,
                power_of_two: self.recipe.power_of_two,
                amax,
                seen,
                plain: Some(plain),
                transposed,
            };
            let ops = measure.into_iter().chain([Fp8::Quantize { source, cast, recomputed: None }]);
            (ops.map(Op::Fp8).collect::<Vec<_>>(), plain, transposed)
        };
        // Only the logits' sum is short enough to stay in the tensor cores.
        let product = |a: Quantized<T>, b: Quantized<T>, out, fast: bool, accumulate: bool| {
            let scalings = [scaling, if accumulate { scaling } else { of_weight }];
            Op::Matmul(Matmul {
                a: a.values,
                b: b.values,
                transpose_a: false,
                transpose_b: true,
                bias: None,
                addend: None,
                scales: Some(Scales {
                    scalings,
                    fast,
                    a_factors: a.factors,
                    b_factors: b.factors,
                    packed: None,
                }),
                accumulate,
                out,
            })
        };
        let (mut forward, x, x_transposed) = quantise(0, x, DType::E4m3, hidden);
        forward.push(product(x, self.weight, logits, scaling == Scaling::Tensor, false));
        let backward = self.transposed.map_or(Vec::new(), |weight| {
            let (mut ops, plain, transposed) = quantise(1, logits, self.recipe.gradient_format, stored_vocab);
            ops.push(product(plain, weight, dx, false, false));
            ops.extend(
                transposed
                    .zip(x_transposed)
                    .zip(dweight)
                    .map(|((a, b), out)| product(a, b, out, false, true)),
            );
            ops
        });
        ChunkOps { forward, backward, scratch_bytes: bytes }
    }
}

impl Head {
    /// None outside FP8.
    pub fn fp8_ops(&self) -> Option<ChunkOps<Tensor>> {
        let (fp8, HeadScratch { x, logits, dx, .. }) = (self.fp8.as_ref()?, HeadScratch::of(self));
        let dweight = self.gradients.as_ref().and_then(|gradients| gradients.dweight);
        let carve = |offset: u64, dtype, rows, cols| {
            Tensor::dense(fp8.scratch.base, fp8.scratch.offset.saturating_add(offset), dtype, rows, cols)
        };
        Some(fp8.ops([x.rows, x.cols, logits.cols], ChunkOperands { x, logits, dx, dweight }, carve))
    }
}
