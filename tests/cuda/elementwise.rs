//! Activations, embeddings and the optimizer.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::op::{AdamW, Map, Muon, SQUARE_PARTIALS};
use shardwright_plan::{Codec, HYPER_WIDTH, Op, Span};

use crate::formulas::{SWIGLU, gated, single};
use crate::{Case, Cases};

pub fn add(cases: &mut Cases) {
    for dtype in [Bf16, F32] {
        cases.add(format!("activations::{dtype}"), move |probe| {
            let [a, b, dy] = [(); 3].map(|()| probe.normal(dtype, 301, 64, 2.0).columns(8, 40));
            let (row, sum, wide) = (
                probe.normal(dtype, 1, 40, 1.0),
                probe.normal(F32, 1, 40, 1.0),
                probe.normal(F32, 301, 40, 1.0),
            );
            let mut out = || probe.blank(dtype, 301, 40);
            let mut ops = vec![
                Op::Zero { out: out() },
                Op::Copy { x: wide, out: out() },
                Op::Add { a, b, out: out() },
                Op::Add { a, b: row, out: out() },
                Op::ColumnSum { x: a, out: sum },
                Op::Map(Map::plain(gated(SWIGLU), 40, [a, b], vec![out()])),
                Op::Map(Map::plain(
                    gated(SWIGLU).gradient(&[0, 1]),
                    40,
                    [a, b, dy],
                    vec![out(), out(), out()],
                )),
            ];
            for gelu in ["gelu_exact(a)", "gelu_tanh(a)"] {
                ops.push(Op::Map(Map::plain(single(gelu).gradient(&[0]), 40, [a, dy], vec![out(), out()])));
            }
            Case::new(dtype, ops)
        });
        cases.add(format!("embedding::{dtype}"), move |probe| {
            let ids: Vec<u32> = probe.ids(90).take(700).map(|id| id.saturating_sub(40)).collect();
            let mut order: Vec<u32> = (0..700).collect();
            order.sort_by_key(|&place| ids[place as usize]);
            let (ids, order) = (probe.column(700, &ids), probe.column(700, &order));
            let [table, gradient] = [(); 2].map(|()| probe.normal(dtype, 64, 1048, 1.0));
            let (out, dy) = (probe.blank(dtype, 700, 1048), probe.normal(dtype, 700, 1048, 1.0));
            Case::new(
                dtype,
                [
                    Op::Embed { ranks: Span::ONE, ids, table, out },
                    Op::EmbedGrad { ranks: Span::ONE, ids, order, dy, table: gradient },
                ],
            )
        });
        for codec in [Codec::Nf4, Codec::Fp8, Codec::Mxfp4] {
            cases.add(format!("dequantize::{dtype}_{codec:?}"), move |probe| {
                let words = codec.encode(&Vec::from_iter(probe.noise(1.0).take(64 * 301)));
                let x = probe.column(words.len() as u64, &words);
                let x = shardwright_plan::Tensor { rows: 1, cols: x.rows, stride: x.rows, ..x };
                let op = Op::Dequantize { codec, x, out: probe.blank(dtype, 1, 64 * 301) };
                Case { tolerance: 0.0, ..Case::new(dtype, [op]) }
            });
        }
        cases.add(format!("newton_schulz::{dtype}"), move |probe| {
            let (x, square) = (probe.normal(dtype, 136, 136, 1.0), probe.normal(F32, 136, 136, 1.0));
            let ([out, factor], partials) =
                ([(); 2].map(|()| probe.blank(dtype, 136, 136)), probe.blank(F32, 1, SQUARE_PARTIALS));
            let ops = [
                Op::SumSquares { copies: 1, x, partials },
                Op::Muon(Muon::Normalize { partials, x, out }),
                Op::Muon(Muon::Polynomial { gram: x, square, out: factor }),
            ];
            Case::new(dtype, ops)
        });
        for norm in [f32::NAN, f32::INFINITY] {
            cases.add(format!("skipped_update::{dtype}_{norm}"), move |probe| {
                let [gradient, weight, first_moment, second_moment] =
                    [(); 4].map(|()| probe.normal(dtype, 1, 1001, 1.0));
                let adamw = AdamW {
                    part: None,
                    hyper: probe.floats(F32, 1, HYPER_WIDTH, crate::HYPER.words().into_iter()),
                    clip: probe.floats(F32, 1, 2, [norm, 1.0].into_iter()),
                    gradient,
                    weight,
                    first_moment,
                    second_moment,
                    compute: (dtype == F32).then(|| probe.normal(Bf16, 1, 1001, 1.0)),
                };
                Case { tolerance: 0.0, ..Case::new(dtype, [Op::AdamW(adamw)]) }
            });
        }
        for count in [1001, 40_000] {
            cases.add(format!("update::{dtype}_{count}"), move |probe| {
                let [gradient, weight, first_moment] = [(); 3].map(|()| probe.normal(dtype, 1, count, 1.0));
                let squares = probe.noise(1.0).map(|value| value * value + 0.01);
                let second_moment = probe.floats(dtype, 1, count, squares);
                let hyper = probe.floats(F32, 1, HYPER_WIDTH, crate::HYPER.words().into_iter());
                let (partials, clip) = (probe.blank(F32, 1, SQUARE_PARTIALS), probe.blank(F32, 1, 2));
                let max_norm = probe.floats(F32, 1, 2, [20.0, 0.75].into_iter());
                let compute = (dtype == F32).then(|| probe.blank(Bf16, 1, count));
                let adamw =
                    AdamW { part: None, hyper, clip, gradient, weight, first_moment, second_moment, compute };
                let ops = [
                    Op::SumSquares { copies: 1, x: gradient, partials },
                    Op::ClipScale { partials, max_norm, out: clip },
                    Op::AdamW(adamw),
                ];
                // Far below BF16's rounding, so the stochastic rounding must draw the same bits on both devices.
                Case { tolerance: 3e-4, ..Case::new(dtype, ops) }
            });
        }
    }
}
