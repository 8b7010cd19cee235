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
    /// With one scale a tensor: the logits' gradient is cast in their place, and the weight's gradient reads that untransposed.
    #[serde(default)]
    pub in_place: bool,
    /// Dense F32, for a chunk's quantised operands.
    pub scratch: T,
}

/// What a chunk's GEMMs read and write, as in `HeadScratch`.
pub struct ChunkOperands<T> {
    pub x: T,
    pub logits: T,
    /// The first half of the bytes of each row of `logits`, in the gradient's format.
    pub narrowed: T,
    pub dx: T,
    pub dweight: Option<T>,
}

pub struct ChunkOps<T> {
    /// From `x` to the logits.
    pub forward: Vec<Op<T>>,
    /// If the head casts in place: of their gradient, before `backward`. Under current scaling it first writes its `amax`.
    pub narrowing: Option<Cast<T>>,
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
            in_place: self.in_place,
            scratch: f("casts", Access::Scratch, &self.scratch),
        }
    }
}

impl<T: Copy> HeadFp8<T> {
    /// `carve(offset, type, rows, columns)` gives a dense part of the scratch.
    pub fn ops(
        &self,
        [chunk, hidden, stored_vocab]: [u64; 3],
        ChunkOperands { x, logits, narrowed, dx, dweight }: ChunkOperands<T>,
        carve: impl Fn(u64, DType, u64, u64) -> T,
    ) -> ChunkOps<T> {
        let ([scaling, of_weight], mut bytes) = (self.recipe.scalings, 0u64);
        let mut take = |dtype: DType, (rows, cols): (u64, u64)| {
            let size = rows.saturating_mul(cols).saturating_mul(dtype.bytes());
            let part = carve(bytes, dtype, rows, cols);
            bytes = bytes.saturating_add(size.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT));
            part
        };
        let mut cast = |index: usize, dtype, cols: u64, place: Option<T>| {
            let mut room = |rows, cols: u64| {
                let padded = cols.next_multiple_of(scaling.run());
                Quantized {
                    values: place.unwrap_or_else(|| take(dtype, (rows, padded))),
                    factors: take(DType::F32, scaling.factors(rows, padded)),
                }
            };
            let plain = room(chunk, cols);
            let transposed = dweight.filter(|_| place.is_none()).map(|_| room(cols, chunk));
            let own = self.recipe.measures().then(|| take(DType::F32, (1, 1)));
            let (amax, seen) =
                self.recipe.delayed.get(index).map_or((own, None), |&(amax, seen)| (Some(amax), seen));
            let power_of_two = self.recipe.power_of_two;
            (plain, Cast { scaling, power_of_two, amax, seen, plain: Some(plain), transposed })
        };
        let quantise = |x: T, cast: &Cast<T>| {
            let source = Source::Matrix { x };
            let measure = Fp8::Measure { source: source.clone(), amax: cast.amax, recomputed: None };
            let quantize = Fp8::Quantize { source, cast: cast.clone(), recomputed: None };
            Vec::from_iter(
                self.recipe.measures().then_some(measure).into_iter().chain([quantize]).map(Op::Fp8),
            )
        };
        // Only the logits' sum is short enough to stay in the tensor cores.
        let product = |a: Quantized<T>, b: Quantized<T>, out, fast: bool, accumulate: bool| {
            let scalings = [scaling, if accumulate { scaling } else { of_weight }];
            Op::Matmul(Matmul {
                a: a.values,
                b: b.values,
                transpose_a: accumulate && self.in_place,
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
        let (input, of_input) = cast(0, DType::E4m3, hidden, None);
        let mut forward = quantise(x, &of_input);
        forward.push(product(input, self.weight, logits, scaling == Scaling::Tensor, false));
        let (mut narrowing, mut backward) = (None, Vec::new());
        if let Some(weight) = self.transposed {
            let (gradient, of_gradient) =
                cast(1, self.recipe.gradient_format, stored_vocab, self.in_place.then_some(narrowed));
            let by_columns = of_gradient.transposed.unwrap_or(gradient);
            if self.in_place {
                narrowing = Some(of_gradient);
            } else {
                backward = quantise(logits, &of_gradient);
            }
            backward.push(product(gradient, weight, dx, false, false));
            backward.extend(
                of_input.transposed.zip(dweight).map(|(b, out)| product(by_columns, b, out, false, true)),
            );
        }
        ChunkOps { forward, narrowing, backward, scratch_bytes: bytes }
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
        let narrowed =
            Tensor { dtype: fp8.recipe.gradient_format, stride: logits.stride.saturating_mul(2), ..logits };
        Some(fp8.ops(
            [x.rows, x.cols, logits.cols],
            ChunkOperands { x, logits, narrowed, dx, dweight },
            carve,
        ))
    }
}
