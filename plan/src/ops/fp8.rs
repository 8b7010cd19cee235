//! FP8 operands: how they are made, and the scales that a product applies to them.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::ops::op::{AttentionFp8, Matmul, NormKind};
use crate::{Access, DType, Span, Tensor};

/// Which elements of a quantised matrix share a scale, and the shape of their factors. Runs lie along a row, which is
/// what a product sums over. The layouts are cuBLASLt's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scaling {
    /// `[1, 1]`.
    Tensor,
    /// `[cols / 32, rows]`.
    Runs32,
    /// `[cols / 128, rows]`.
    Runs128,
    /// Blocks of 128 x 128: `[ceil(rows / 128), cols / 128]`, with zeros up to a multiple of four columns.
    Tiles,
}

impl Scaling {
    /// A quantised matrix's columns are padded with zeros to a multiple of this.
    pub fn run(self) -> u64 {
        match self {
            Scaling::Tensor | Scaling::Runs32 => 32,
            Scaling::Runs128 | Scaling::Tiles => 128,
        }
    }

    /// The rows and columns of the factors.
    pub fn factors(self, rows: u64, cols: u64) -> (u64, u64) {
        match self {
            Scaling::Tensor => (1, 1),
            Scaling::Runs32 | Scaling::Runs128 => (cols / self.run(), rows),
            Scaling::Tiles => (rows.div_ceil(128), (cols / 128).next_multiple_of(4)),
        }
    }

    /// Where the factor of a row's run lies among them.
    pub fn place(self, row: usize, run: usize) -> (usize, usize) {
        match self {
            Scaling::Tensor => (0, 0),
            Scaling::Runs32 | Scaling::Runs128 => (run, row),
            Scaling::Tiles => (row / 128, run),
        }
    }
}

/// The scale for elements whose largest magnitude is `amax`: 1 for zeros, and NaN if any is not finite, so that the
/// product is not finite either.
pub fn fp8_scale(dtype: DType, amax: f32, power_of_two: bool) -> f32 {
    let scale = (fp8_max(dtype) / amax).min(f32::from_bits(0x7e80_0000));
    match amax {
        0.0 => 1.0,
        _ if !amax.is_finite() => f32::NAN,
        _ if power_of_two => f32::from_bits(scale.to_bits() & 0x7f80_0000),
        _ => scale,
    }
}

pub fn fp8_max(dtype: DType) -> f32 {
    if dtype == DType::E5m2 { 57344.0 } else { 448.0 }
}

/// The BF16 matrix that is to be quantised. All but the first stand for the rounded result of the op of their name, which
/// then never reaches memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "of", rename_all = "snake_case")]
pub enum Source<T = Tensor> {
    Matrix {
        x: T,
    },
    /// Over whole rows. `Measure` writes `stats` (F32, dense `[n, 2]`) for `Quantize`, in a form that is the back end's own.
    Norm {
        kind: NormKind,
        eps: f32,
        x: T,
        weight: T,
        bias: Option<T>,
        stats: T,
    },
    /// Of up to three inputs, with no more results than that, and zeros from zeros. The first `parts` results lie side by
    /// side; two are each a whole number of runs wide, and need three inputs. One more is what ops call `recomputed`.
    Formula {
        formula: Formula,
        inputs: Vec<T>,
        parts: u64,
    },
}

/// A dense FP8 matrix, and the reciprocals of its scales (F32).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quantized<T = Tensor> {
    pub values: T,
    pub factors: T,
}

/// A matrix, its transpose or both, times `fp8_scale` and rounded to nearest even. What is too large, infinity included,
/// becomes the largest number; NaN stays.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cast<T = Tensor> {
    pub scaling: Scaling,
    pub power_of_two: bool,
    /// Given exactly for `Scaling::Tensor`; a run or a tile finds its own. Of several, one to a row, the largest counts.
    pub amax: Option<T>,
    /// Is raised to the matrix's own amax.
    pub seen: Option<T>,
    pub plain: Option<Quantized<T>>,
    pub transposed: Option<Quantized<T>>,
}

/// Member `i` of `shards` holds piece `i` of a matrix's elements, which are cut into equal runs. The matrix has one scale
/// or tiles, and needs no padding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub shards: Span,
    pub scaling: Scaling,
    pub rows: u64,
    pub cols: u64,
}

impl Shard {
    /// How many factors the matrix has.
    pub fn scales(&self) -> u64 {
        let (down, across) = self.scaling.factors(self.rows, self.cols);
        down.saturating_mul(across)
    }
}

/// An *amax* (F32 `[1, 1]`) is the largest magnitude in a matrix. NaN is above all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "snake_case")]
pub enum Fp8<T = Tensor> {
    /// The pass that a cast may need before it: for the amaxes of current scaling, and for a norm's statistics.
    Measure {
        source: Source<T>,
        amax: Option<T>,
        recomputed: Option<T>,
    },
    Quantize {
        source: Source<T>,
        cast: Cast<T>,
        recomputed: Option<Cast<T>>,
    },
    /// The transpose of a matrix that has one scale or tiles, with padding of its own. Nothing is rounded.
    Transpose {
        scaling: Scaling,
        x: Quantized<T>,
        out: Quantized<T>,
    },
    /// To BF16, from E4M3 with one scale and no padding.
    Widen {
        x: Quantized<T>,
        out: T,
    },
    Attention(AttentionFp8<T>),
    /// For each of a matrix's factors, the amax of those of its elements that are in the rank's piece `x`.
    MeasurePiece {
        shard: Shard,
        x: T,
        amaxes: T,
    },
    /// Casts the piece to E4M3 as `Quantize` would, by the largest in each column of `amaxes`. The factors are the whole's.
    QuantizePiece {
        shard: Shard,
        power_of_two: bool,
        x: T,
        amaxes: T,
        seen: Option<T>,
        out: Quantized<T>,
    },
    /// Fused. `product` is plain and has one scale a side. `result` is the formula of its halves, and `amax` is the
    /// result's. The formula gives zero from zeros. With `raises`, the amax keeps its old value if that is larger.
    GatedMatmul {
        formula: Formula,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        raises: bool,
        product: Matmul<T>,
        result: T,
        amax: T,
    },
    /// Fused. A plain `product` by tiles, and the formula of its halves, cast by runs of 128 with no padding.
    GatedQuantize {
        formula: Formula,
        product: Matmul<T>,
        power_of_two: bool,
        result: Quantized<T>,
    },
    /// Fused. A `product` and `raises` as `GatedMatmul`'s, and `Measure` of two parts of a formula of `gate_up`'s halves and the product.
    MatmulMeasure {
        formula: Formula,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        raises: bool,
        product: Matmul<T>,
        gate_up: T,
        amax: T,
        recomputed: Option<T>,
    },
}

/// Those of a product's two FP8 operands, of which at most one is E5M2 and at most one has tiles.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scales<T = Tensor> {
    pub scalings: [Scaling; 2],
    /// Lets a GPU keep the whole sum in its tensor cores, which hold fewer bits than FP32. For one scale a side.
    pub fast: bool,
    pub a_factors: T,
    pub b_factors: T,
    /// For runs of 32 whose factors are powers of two: dense I32 scratch for `packed_factors`, which lets cuBLASLt take the product.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub packed: Option<T>,
}

impl Scales {
    /// Where the exponents of `a`'s and `b`'s factors lie in `room`, a byte each. A row is a tile of 128 rows by 4 runs, and tiles
    /// go by rows. Run `j` of a tile's row `i` is byte `16 (i % 32) + 4 (i / 32) + j`. Padding is zero.
    pub fn packed_factors(&self, room: Tensor) -> [Tensor; 2] {
        let [a, b] = [self.a_factors, self.b_factors]
            .map(|own| own.cols.div_ceil(128).saturating_mul(own.rows.div_ceil(4)));
        let all = Tensor::dense(room.base, room.offset, DType::I32, a.saturating_add(b), 128);
        [all.row_range(0, a), all.row_range(a, b)]
    }
}

/// How an op that makes GEMMs' operands in steps of its own casts them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InnerCasts<T = Tensor> {
    /// Of those operands, and of the op's weights.
    pub scalings: [Scaling; 2],
    pub power_of_two: bool,
    pub gradient_format: DType,
    /// Under delayed scaling, a `Cast`'s `amax` and `seen` for each operand.
    pub delayed: Vec<(T, Option<T>)>,
}

impl<T> InnerCasts<T> {
    /// Whether the op finds each operand's amax before it casts.
    pub fn measures(&self) -> bool {
        self.scalings[0] == Scaling::Tensor && self.delayed.is_empty()
    }

    pub(crate) fn map<'a, U>(&'a self, f: &mut impl Visit<'a, T, U>) -> InnerCasts<U> {
        let &InnerCasts { scalings, power_of_two, gradient_format, .. } = self;
        let pair = |(amax, seen): &'a (T, Option<T>)| {
            (f("amax", Access::Read, amax), seen.as_ref().map(|t| f("seen", Access::Update, t)))
        };
        InnerCasts {
            scalings,
            power_of_two,
            gradient_format,
            delayed: self.delayed.iter().map(pair).collect(),
        }
    }
}

/// What `Op::map` is given.
pub(crate) trait Visit<'a, T: 'a, U>: FnMut(&'static str, Access, &'a T) -> U {}
impl<'a, T: 'a, U, F: FnMut(&'static str, Access, &'a T) -> U> Visit<'a, T, U> for F {}

impl<T> Source<T> {
    /// That of its op.
    pub fn name(&self) -> &'static str {
        match self {
            Source::Matrix { .. } => "matrix",
            Source::Norm { .. } => "norm",
            Source::Formula { .. } => "formula",
        }
    }

    /// The operands that have a row for each of its own. All have one shape, and it is as wide as `parts` of them.
    pub fn inputs(&self) -> Vec<&T> {
        match self {
            Source::Matrix { x } | Source::Norm { x, .. } => vec![x],
            Source::Formula { inputs, .. } => inputs.iter().collect(),
        }
    }

    pub fn parts(&self) -> u64 {
        if let Source::Formula { parts, .. } = self { *parts } else { 1 }
    }

    fn map<'a, U>(&'a self, stats_access: Access, f: &mut impl Visit<'a, T, U>) -> Source<U> {
        use Access::Read;
        match self {
            Source::Matrix { x } => Source::Matrix { x: f("x", Read, x) },
            Source::Norm { kind, eps, x, weight, bias, stats } => Source::Norm {
                kind: *kind,
                eps: *eps,
                x: f("x", Read, x),
                weight: f("weight", Read, weight),
                bias: bias.as_ref().map(|t| f("bias", Read, t)),
                stats: f("stats", stats_access, stats),
            },
            Source::Formula { formula, inputs, parts } => Source::Formula {
                formula: formula.clone(),
                inputs: inputs
                    .iter()
                    .enumerate()
                    .map(|(at, x)| f(["in0", "in1", "in2"][at.min(2)], Read, x))
                    .collect(),
                parts: *parts,
            },
        }
    }
}

impl<T> Quantized<T> {
    pub(crate) fn map<'a, U>(
        &'a self,
        names: [&'static str; 2],
        access: Access,
        f: &mut impl Visit<'a, T, U>,
    ) -> Quantized<U> {
        Quantized { values: f(names[0], access, &self.values), factors: f(names[1], access, &self.factors) }
    }
}

const CAST: [[&str; 2]; 3] = [["amax", "seen"], ["out", "factors"], ["out_t", "factors_t"]];
const CAST_RECOMPUTED: [[&str; 2]; 3] = [
    ["recomputed_amax", "recomputed_seen"],
    ["recomputed", "recomputed_factors"],
    ["recomputed_t", "recomputed_factors_t"],
];

impl<T> Cast<T> {
    /// The same, with other operands.
    pub fn with<U>(&self, f: impl Fn(&T) -> U) -> Cast<U> {
        self.map(CAST, &mut |_, _, operand| f(operand))
    }

    fn map<'a, U>(&'a self, names: [[&'static str; 2]; 3], f: &mut impl Visit<'a, T, U>) -> Cast<U> {
        let [[amax, seen], plain, transposed] = names;
        Cast {
            scaling: self.scaling,
            power_of_two: self.power_of_two,
            amax: self.amax.as_ref().map(|t| f(amax, Access::Read, t)),
            seen: self.seen.as_ref().map(|t| f(seen, Access::Update, t)),
            plain: self.plain.as_ref().map(|out| out.map(plain, Access::Write, f)),
            transposed: self.transposed.as_ref().map(|out| out.map(transposed, Access::Write, f)),
        }
    }
}

impl<T> Fp8<T> {
    pub fn name(&self) -> &'static str {
        match self {
            Fp8::Measure { source: Source::Matrix { .. }, .. } => "amax",
            Fp8::Measure { .. } => "measure",
            Fp8::Quantize { source, .. } => match source {
                Source::Matrix { .. } => "quantize",
                Source::Norm { .. } => "norm_fp8",
                Source::Formula { parts: 1, .. } => "formula_fp8",
                Source::Formula { .. } => "gated_grad_fp8",
            },
            Fp8::Transpose { .. } => "transpose",
            Fp8::Widen { .. } => "widen",
            Fp8::Attention(_) => "attention_fp8",
            Fp8::MeasurePiece { .. } => "amax_piece",
            Fp8::QuantizePiece { .. } => "quantize_piece",
            Fp8::GatedMatmul { .. } => "gated_matmul_fp8",
            Fp8::GatedQuantize { .. } => "gated_quantize_fp8",
            Fp8::MatmulMeasure { .. } => "matmul_fp8_measure",
        }
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Fp8<U> {
        use Access::*;
        match self {
            Fp8::Measure { source, amax, recomputed } => Fp8::Measure {
                source: source.map(Write, &mut f),
                amax: amax.as_ref().map(|t| f("amax", Write, t)),
                recomputed: recomputed.as_ref().map(|t| f("recomputed_amax", Write, t)),
            },
            Fp8::Quantize { source, cast, recomputed } => Fp8::Quantize {
                source: source.map(Read, &mut f),
                cast: cast.map(CAST, &mut f),
                recomputed: recomputed.as_ref().map(|recomputed| recomputed.map(CAST_RECOMPUTED, &mut f)),
            },
            Fp8::Transpose { scaling, x, out } => Fp8::Transpose {
                scaling: *scaling,
                x: x.map(["x", "x_factors"], Read, &mut f),
                out: out.map(["out", "factors"], Write, &mut f),
            },
            Fp8::Widen { x, out } => {
                Fp8::Widen { x: x.map(["x", "x_factors"], Read, &mut f), out: f("out", Write, out) }
            }
            Fp8::Attention(op) => Fp8::Attention(op.map(&mut f)),
            Fp8::MeasurePiece { shard, x, amaxes } => {
                Fp8::MeasurePiece { shard: *shard, x: f("x", Read, x), amaxes: f("amaxes", Write, amaxes) }
            }
            Fp8::QuantizePiece { shard, power_of_two, x, amaxes, seen, out } => Fp8::QuantizePiece {
                shard: *shard,
                power_of_two: *power_of_two,
                x: f("x", Read, x),
                amaxes: f("amaxes", Read, amaxes),
                seen: seen.as_ref().map(|t| f("seen", Update, t)),
                out: out.map(["out", "factors"], Write, &mut f),
            },
            Fp8::GatedMatmul { formula, raises, product, result, amax } => Fp8::GatedMatmul {
                raises: *raises,
                formula: formula.clone(),
                product: product.map(&mut f),
                result: f("result", Write, result),
                amax: f("amax", if *raises { Update } else { Write }, amax),
            },
            Fp8::GatedQuantize { formula, product, power_of_two, result } => Fp8::GatedQuantize {
                formula: formula.clone(),
                product: product.map(&mut f),
                power_of_two: *power_of_two,
                result: result.map(["result", "result_factors"], Write, &mut f),
            },
            Fp8::MatmulMeasure { formula, raises, product, gate_up, amax, recomputed } => {
                Fp8::MatmulMeasure {
                    raises: *raises,
                    formula: formula.clone(),
                    product: product.map(&mut f),
                    gate_up: f("gate_up", Read, gate_up),
                    amax: f("amax", if *raises { Update } else { Write }, amax),
                    recomputed: recomputed
                        .as_ref()
                        .map(|t| f("recomputed_amax", if *raises { Update } else { Write }, t)),
                }
            }
        }
    }
}

/// A tensor under delayed scaling. Before `Prepare` the host clears `seen`, and writes to `given` the largest amax of the
/// last `history` steps times `2^margin`. After `Update` it takes the largest `seen` of all ranks as the step's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DelayedScale {
    /// Such as `layers.3.mlp.down.weight/input`, under which checkpoints keep its history.
    pub name: String,
    pub stage: u32,
    /// Offsets of F32s in the stage's one region of scales.
    pub given: u64,
    pub seen: u64,
    pub history: u64,
    pub margin: u64,
}
