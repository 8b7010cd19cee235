//! FP8's casts, which must give the CPU's very bytes, the ops that are fused with them, and its products.

use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{self, Bf16, E4m3, E5m2, F32};
use shardwright_plan::op::Scaling::{self, Runs32, Runs128, Tiles};
use shardwright_plan::op::{Cast, Fp8, Matmul, NormKind, Quantized, Scales, Shard, Source, fp8_max};
use shardwright_plan::{Implementation, Op, Span, Target, Tensor, select};

use crate::formulas::{SWIGLU, gated, single};
use crate::{Case, Cases};

const ROWS: u64 = 200;
const INNER: u64 = 328;

fn blank(probe: &mut Probe, dtype: DType, scaling: Scaling, rows: u64, cols: u64) -> Quantized {
    let values = probe.blank(dtype, rows, cols.next_multiple_of(scaling.run()));
    let (down, across) = scaling.factors(rows, values.cols);
    Quantized { values, factors: probe.blank(F32, down, across) }
}

/// To both orientations.
fn cast(probe: &mut Probe, dtype: DType, scaling: Scaling, rows: u64, cols: u64) -> Cast {
    Cast {
        scaling,
        power_of_two: scaling == Runs32,
        amax: (scaling == Scaling::Tensor).then(|| probe.blank(F32, 1, 1)),
        seen: Some(probe.floats(F32, 1, 1, std::iter::once(1.0))),
        plain: Some(blank(probe, dtype, scaling, rows, cols)),
        transposed: Some(blank(probe, dtype, scaling, cols, rows)),
    }
}

/// The ops that quantise a source, and its first cast.
pub fn quantise(probe: &mut Probe, source: Source, dtype: DType, scaling: Scaling) -> (Vec<Op>, Cast) {
    let Tensor { rows, cols, .. } = *source.inputs()[0];
    let first = cast(probe, dtype, scaling, rows, source.parts() * cols);
    let recomputed =
        (source.parts() == 2).then(|| Cast { plain: None, ..cast(probe, E4m3, scaling, rows, cols) });
    let measure = Fp8::Measure {
        source: source.clone(),
        amax: first.amax,
        recomputed: recomputed.as_ref().and_then(|cast| cast.amax),
    };
    let measures = first.amax.is_some() || matches!(source, Source::Norm { .. });
    let ops = measures.then_some(measure).into_iter().chain([Fp8::Quantize {
        source,
        cast: first.clone(),
        recomputed,
    }]);
    (ops.map(Op::Fp8).collect(), first)
}

fn source(probe: &mut Probe, name: &str, cols: u64) -> Source {
    let all = probe.normal(Bf16, ROWS, 3 * cols, 2.0);
    let [x, up, dy] = [0, 1, 2].map(|part| all.columns(part * cols, cols));
    let [weight, bias] = [(); 2].map(|()| probe.normal(Bf16, 1, cols, 1.0));
    let stats = probe.blank(F32, ROWS, 2);
    let formula =
        |formula, inputs: &[Tensor], parts| Source::Formula { formula, inputs: inputs.into(), parts };
    match name {
        "rms" => Source::Norm { kind: NormKind::Rms, eps: 1e-5, x, weight, bias: None, stats },
        "layer" => Source::Norm { kind: NormKind::Layer, eps: 1e-5, x, weight, bias: Some(bias), stats },
        "gelu" => formula(single("gelu_tanh(a)"), &[x], 1),
        "gelu_grad" => formula(single("gelu_exact(a)").gradient(&[0]).with_outputs(&[0]), &[x, dy], 1),
        "swiglu" => formula(gated(SWIGLU), &[x, up], 1),
        "swiglu_grad" => formula(gated(SWIGLU).gradient(&[0, 1]), &[x, up, dy], 2),
        _ => Source::Matrix { x },
    }
}

fn product(a: Quantized, b: Quantized, scalings: [Scaling; 2], fast: bool, out: Tensor) -> Matmul {
    Matmul {
        a: a.values,
        b: b.values,
        transpose_a: false,
        transpose_b: true,
        bias: None,
        addend: None,
        accumulate: false,
        scales: Some(Scales { scalings, fast, a_factors: a.factors, b_factors: b.factors, packed: None }),
        out,
    }
}

/// A fast product whose elements are about 2 in size.
fn fast_product(probe: &mut Probe, dtype: DType, [rows, inner, cols]: [u64; 3]) -> Matmul {
    let [a, b] =
        [(dtype, rows, 0.02), (E4m3, cols, 0.04 / (inner as f32).sqrt())].map(|(dtype, rows, factor)| {
            Quantized {
                values: probe.normal(dtype, rows, inner, 50.0),
                factors: probe.floats(F32, 1, 1, [factor].into_iter()),
            }
        });
    product(a, b, [Scaling::Tensor; 2], true, probe.blank(Bf16, rows, cols))
}

/// An operand whose factors differ by up to four times. Each element stands for a number of about `size`.
fn operand(
    probe: &mut Probe,
    dtype: DType,
    scaling: Scaling,
    [rows, cols]: [u64; 2],
    size: f32,
) -> Quantized {
    let ((down, across), values) = (scaling.factors(rows, cols), probe.normal(dtype, rows, cols, 50.0));
    let factors = (0..).map(|at| size / 50.0 * (0.4 + (at * 7 % 23) as f32 / 19.0));
    Quantized { values, factors: probe.floats(F32, down, across, factors) }
}

/// Those of our own kernel on Hopper, which takes only products that fill the card.
fn own_products(cases: &mut Cases) {
    let [by_tiles, by_runs, whole] = [[Runs128, Tiles], [Runs128; 2], [Scaling::Tensor; 2]];
    for (name, scalings, dtype, [rows, inner, cols]) in [
        ("plain", by_tiles, Bf16, [4096, 512, 2048]),
        ("added", by_tiles, Bf16, [3908, 1152, 1928]),
        ("added", by_tiles, F32, [2044, 640, 1912]),
        ("plain", by_tiles, F32, [2044, 640, 1912]),
        ("summed", by_runs, Bf16, [3996, 4224, 2008]),
        ("summed", by_runs, F32, [2044, 4096, 1960]),
        ("plain", whole, F32, [2044, 4128, 2040]),
        ("summed", whole, Bf16, [2044, 4192, 2040]),
        ("turned", whole, Bf16, [3908, 600, 1928]),
        ("turned", whole, F32, [3908, 200, 1928]),
        ("turned", whole, F32, [5, 3, 24]),
    ] {
        cases.add(format!("fp8::own_{name}_{:?}_{dtype}_{rows}", scalings[1]), move |probe| {
            let (transpose_a, padded) = (name == "turned", |count: u64| count.next_multiple_of(32));
            let a = if transpose_a {
                operand(probe, E5m2, scalings[0], [inner, padded(rows)], 1.0)
            } else {
                operand(probe, E4m3, scalings[0], [rows, inner], 1.0)
            };
            let b = operand(probe, E4m3, scalings[1], [cols, padded(inner)], 2.0 / (inner as f32).sqrt());
            let [out, addend] =
                [8, 16].map(|more| probe.normal(dtype, rows, cols + more, 1.0).columns(8, cols));
            let [bias, addend] =
                [probe.normal(dtype, 1, cols, 1.0), addend].map(|x| (name == "added").then_some(x));
            let (accumulate, product) =
                (name == "summed" || transpose_a, product(a, b, scalings, false, out));
            let op = Op::Matmul(Matmul { transpose_a, bias, addend, accumulate, ..product });
            assert_eq!(select(&op, Target::HOPPER, false), Implementation::Tuned);
            Case::new(Bf16, [op])
        });
    }
    for (rows, inner, ffn, power_of_two) in [(3000, 640, 1152, false), (4, 128, 128, true)] {
        cases.add(format!("fp8::own_gated_{rows}x{inner}x{ffn}"), move |probe| {
            // Small whole numbers and powers of two make the product exact, so that the cast has the CPU's input.
            let [a, b] = [(Runs128, rows), (Tiles, 2 * ffn)].map(|(scaling, rows)| {
                let numbers: Vec<_> =
                    probe.ids(7).take((rows * inner) as usize).map(|id| id as f32 - 3.0).collect();
                let ((down, across), factors) =
                    (scaling.factors(rows, inner), (0..).map(|at| 0.25 / (1 << (at % 7 % 3)) as f32));
                Quantized {
                    values: probe.floats(E4m3, rows, inner, numbers.into_iter()),
                    factors: probe.floats(F32, down, across, factors),
                }
            });
            let product = product(a, b, by_tiles, false, probe.blank(Bf16, rows, 2 * ffn));
            let result = blank(probe, E4m3, Runs128, rows, ffn);
            Case::new(
                Bf16,
                [Op::Fp8(Fp8::GatedQuantize { formula: gated(SWIGLU), product, power_of_two, result })],
            )
        });
    }
}

pub fn add(cases: &mut Cases) {
    own_products(cases);
    cases.add_lending("fp8::own_summed_Runs128_bf16_3996");
    for (dtype, scaling) in [(E5m2, Scaling::Tensor), (E4m3, Tiles), (E4m3, Runs128), (E4m3, Runs32)] {
        cases.add(format!("fp8::cast_{scaling:?}"), move |probe| {
            let source = source(probe, "matrix", INNER);
            let (mut ops, cast) = quantise(probe, source, dtype, scaling);
            if let (Scaling::Tensor | Tiles, Some(x)) = (scaling, cast.plain) {
                ops.push(Op::Fp8(Fp8::Transpose {
                    scaling,
                    x,
                    out: blank(probe, dtype, scaling, INNER, ROWS),
                }));
            }
            Case { tolerance: 0.0, ..Case::new(F32, ops) }
        });
    }
    for (dtype, scaling) in [(E4m3, Scaling::Tensor), (E5m2, Scaling::Tensor), (E4m3, Runs128)] {
        cases.add(format!("fp8::every_value_{dtype:?}_{scaling:?}"), move |probe| {
            // Each BF16 number, infinity and NaN, and then a tile of zeros.
            let all = (0..1u32 << 16).map(|bits| f32::from_bits(bits << 16)).chain(std::iter::repeat(0.0));
            let source = Source::Matrix { x: probe.floats(Bf16, 640, 128, all) };
            let amax =
                (scaling == Scaling::Tensor).then(|| probe.floats(F32, 1, 1, [fp8_max(dtype)].into_iter()));
            let cast = Cast { amax, seen: None, ..cast(probe, dtype, scaling, 640, 128) };
            let op = Op::Fp8(Fp8::Quantize { source, cast, recomputed: None });
            Case { tolerance: 0.0, gives_nan: true, ..Case::new(F32, [op]) }
        });
    }
    for (name, scaling, cols) in [
        ("rms", Scaling::Tensor, 4096),
        ("layer", Scaling::Tensor, INNER),
        ("rms", Runs128, INNER),
        ("gelu", Scaling::Tensor, INNER),
        ("gelu_grad", Runs128, INNER),
        ("swiglu", Runs128, INNER),
        ("swiglu_grad", Scaling::Tensor, 352),
        ("swiglu_grad", Runs128, 384),
    ] {
        cases.add(format!("fp8::{name}_{scaling:?}"), move |probe| {
            let source = source(probe, name, cols);
            Case::new(Bf16, quantise(probe, source, E4m3, scaling).0)
        });
    }
    for (name, dtype, scalings, accumulate) in [
        ("tensor", E5m2, [Scaling::Tensor; 2], true),
        ("tiles", E4m3, [Runs128, Tiles], false),
        ("runs128", E4m3, [Runs128; 2], true),
        ("runs32", E4m3, [Runs32; 2], false),
    ] {
        cases.add(format!("fp8::product_{name}"), move |probe| {
            let mut ops = Vec::new();
            let [a, b] =
                [(dtype, scalings[0], ROWS), (E4m3, scalings[1], 136)].map(|(dtype, scaling, rows)| {
                    let x = probe.normal(Bf16, rows, INNER, 3.0);
                    let (made, cast) = quantise(probe, Source::Matrix { x }, dtype, scaling);
                    ops.extend(made);
                    cast.plain.unwrap()
                });
            let out = probe.normal(if accumulate { F32 } else { Bf16 }, ROWS, 136, 100.0);
            let [bias, addend] =
                [1, ROWS].map(|rows| (!accumulate).then(|| probe.normal(Bf16, rows, 136, 100.0)));
            ops.push(Op::Matmul(Matmul { bias, addend, accumulate, ..product(a, b, scalings, false, out) }));
            Case::new(Bf16, ops)
        });
    }
    for scaling in [Scaling::Tensor, Tiles] {
        cases.add_ranks(format!("fp8::piece_{scaling:?}"), 2, move |probe, _| {
            let shard = Shard { shards: Span::new(1, 2), scaling, rows: 134, cols: 384 };
            let (x, all) = (probe.normal(Bf16, 1, 67 * 384, 2.0), probe.blank(F32, 1, shard.scales()));
            let amaxes =
                probe.floats(F32, 19, shard.scales(), (0..).map(|at| 1.0 + (at * 7 % 23) as f32 / 4.0));
            let ((down, across), seen) =
                (scaling.factors(134, 384), Some(probe.floats(F32, 1, 1, [1.0].into_iter())));
            let out =
                Quantized { values: probe.blank(E4m3, 1, x.cols), factors: probe.blank(F32, down, across) };
            let ops = [
                Fp8::MeasurePiece { shard, x, amaxes: all },
                Fp8::QuantizePiece { shard, power_of_two: false, x, amaxes, seen, out },
            ];
            Case { tolerance: 0.0, ..Case::new(F32, ops.map(Op::Fp8)) }
        });
    }
    cases.add("fp8::product_fast", |probe| {
        Case::new(Bf16, [Op::Matmul(fast_product(probe, E5m2, [256, 4096, 256]))])
    });
    cases.add("fp8::cast_by_gathered_amaxes", |probe| {
        let amax = Some(probe.floats(F32, 5, 1, [3.0, 0.0, 7.5, 11.0, 2.0].into_iter()));
        let (source, cast) =
            (source(probe, "matrix", INNER), cast(probe, E5m2, Scaling::Tensor, ROWS, INNER));
        let op = Fp8::Quantize { source, cast: Cast { amax, ..cast }, recomputed: None };
        Case { tolerance: 0.0, ..Case::new(Bf16, [Op::Fp8(op)]) }
    });
    cases.add("fp8::gated_matmul_raises_an_amax", |probe| {
        let ops = [0.5, 1e6].map(|old| {
            let (amax, result) = (probe.floats(F32, 1, 1, [old].into_iter()), probe.blank(Bf16, 256, 192));
            let product = fast_product(probe, E4m3, [256, 128, 2 * 192]);
            Op::Fp8(Fp8::GatedMatmul { formula: gated(SWIGLU), raises: true, product, result, amax })
        });
        Case { tolerance: 2.4e-2, ..Case::new(Bf16, ops) }
    });
    for (rows, inner, ffn) in [(256, 128, 192), (3000, 352, 2600), (5, 32, 24)] {
        cases.add(format!("fp8::gated_matmul_{rows}x{inner}x{ffn}"), move |probe| {
            let [amax, of_gradient, recomputed] = [(); 3].map(|()| probe.blank(F32, 1, 1));
            let (result, gate_up) = (probe.blank(Bf16, rows, ffn), probe.normal(Bf16, rows, 2 * ffn, 2.0));
            let forward = Fp8::GatedMatmul {
                raises: false,
                formula: gated(SWIGLU),
                product: fast_product(probe, E4m3, [rows, inner, 2 * ffn]),
                result,
                amax,
            };
            let product = fast_product(probe, E5m2, [rows, inner, ffn]);
            let backward = Fp8::MatmulMeasure {
                raises: false,
                formula: gated(SWIGLU).gradient(&[0, 1]),
                product,
                gate_up,
                amax: of_gradient,
                recomputed: Some(recomputed),
            };
            // An amax is one element, whose two factors and itself may each round the other way, by up to 2^-7.
            Case { tolerance: 2.4e-2, ..Case::new(Bf16, [forward, backward].map(Op::Fp8)) }
        });
    }
}
