//! Elementwise ops, look-ups, sums, norms and rotations.

use shardwright_plan::op::*;

use super::*;

#[test]
fn zero_copy_and_add() {
    for (dtype, flag) in cases() {
        let mut rig = Rig::default();
        let (a, out) = (rig.random_view(dtype, 70, 301), rig.blank_view(FLOATS[usize::from(flag)], 70, 301));
        rig.run(Op::Copy { x: a, out });
        rig.check(out, &rig.get(a));

        let b = rig.random_view(dtype, if flag { 1 } else { 70 }, 301);
        let (expected, out) = (zip(&rig.get(a), &rig.get(b), |a, b| a + b), if flag { a } else { b });
        rig.run(Op::Add { a, b, out });
        rig.check(out, &expected);

        let out = rig.blank(dtype, 300, 301);
        rig.run(Op::Zero { out });
        assert_eq!(rig.get(out), matrix(300, 301, |_, _| 0.0));
    }
}

#[test]
fn bf16_ties_round_to_even_and_nan_stays_nan() {
    let values = [257.0, 259.0, 257.01, -257.0, f64::from(f32::MAX), f64::NEG_INFINITY];
    let mut rig = Rig::default();
    let (x, out) = (rig.blank(DType::F32, 1, 7), rig.blank(DType::Bf16, 1, 7));
    rig.set(x.columns(0, 6), |_, col| values[col]);
    rig.run(Op::Copy { x, out });
    let got = &rig.get(out)[0];
    assert_eq!(got[..6], [256.0, 260.0, 258.0, -256.0, f64::INFINITY, f64::NEG_INFINITY]);
    assert!(got[6].is_nan());
}

/// Each value is held to its own size, from far in one tail to far in the other.
fn check_curve(rig: &Rig, tensor: Tensor, x: &Matrix, f: impl Fn(f64) -> f64) {
    let rounding = if tensor.dtype == DType::Bf16 { 1.0 / 256.0 } else { 0.0 };
    for (got, &x) in rig.get(tensor).iter().flatten().zip(x.iter().flatten()) {
        let expected = f(x);
        assert!(
            (got - expected).abs() <= 2e-6 + (1e-6 + rounding) * expected.abs(),
            "{got} at {x}, not {expected}"
        );
    }
}

fn slope(f: impl Fn(f64) -> f64) -> impl Fn(f64) -> f64 {
    move |x| (f(x + 1e-5) - f(x - 1e-5)) / 2e-5
}

fn sweep(row: usize, col: usize) -> f64 {
    ((row * 100 + col) as f64 / 200.0 - 5.0).powi(3)
}

#[test]
fn each_function_and_its_gradient() {
    type Exact = fn(f64) -> f64;
    let functions: [(Unary, Exact); 7] = [
        (Unary::Tanh, f64::tanh),
        (Unary::Sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        (Unary::NormalCdf, |x| 0.5 * (1.0 + libm::erf(x / 2f64.sqrt()))),
        (Unary::Sin, f64::sin),
        (Unary::Cos, f64::cos),
        (Unary::Exp, f64::exp),
        (Unary::Expm1, f64::exp_m1),
    ];
    for ((op, f), dtype) in functions.into_iter().flat_map(|one| FLOATS.map(|dtype| (one, dtype))) {
        let (mut rig, formula) =
            (Rig::default(), Formula::of(1, |builder, inputs| vec![builder.unary(op, inputs[0])]));
        let x = rig.dense(dtype, 20, 100, |row, col| sweep(row, col).min(80.0));
        let (out, dy) = (rig.blank_view(dtype, 20, 100), rig.dense(dtype, 20, 100, |_, _| -0.5));
        rig.run(Op::Map(Map::plain(formula.gradient(&[0]), 100, [x, dy], vec![dy, out])));
        check_curve(&rig, out, &rig.get(x), f);
        check_curve(&rig, dy, &rig.get(x), slope(|x| -0.5 * f(x)));
    }
}

pub fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

#[test]
fn swiglu_and_its_gradient_in_place() {
    for (dtype, again) in cases() {
        let mut rig = Rig::default();
        let both = rig.dense(dtype, 20, 200, |row, col| if col < 100 { sweep(row, col) } else { 1.5 });
        let (gate, up, out) = (both.columns(0, 100), both.columns(100, 100), rig.blank_view(dtype, 20, 100));
        let x = rig.get(gate);
        rig.run(Op::Map(Map::plain(swiglu(), 100, [gate, up], vec![out])));
        check_curve(&rig, out, &x, |x| 1.5 * silu(x));
        let dy = rig.set(out, |_, _| -0.5);
        let count = 2 + usize::from(again);
        let formula = swiglu().gradient(&[0, 1]).with_outputs(&[0, 1, 2][..count]);
        rig.run(Op::Map(Map::plain(formula, 100, [gate, up, dy], [gate, up, dy][..count].into())));
        check_curve(&rig, gate, &x, slope(|x| -0.75 * silu(x)));
        check_curve(&rig, up, &x, |x| -0.5 * silu(x));
        check_curve(&rig, dy, &x, |x| if again { 1.5 * silu(x) } else { -0.5 });
    }
}

#[test]
fn column_sums_and_embeddings_add_in_fp32() {
    for (dtype, wide) in cases() {
        let (mut rig, sum_type) = (Rig::default(), if wide { DType::F32 } else { dtype });
        let (dy, out) = (rig.random_view(dtype, 700, 300), rig.random(sum_type, 1, 300));
        let expected = zip(&rig.get(out), &column_sums(&rig.get(dy)), |a, b| a + b);
        rig.run(Op::ColumnSum { x: dy, out });
        rig.check(out, &expected);

        let tokens: Vec<_> = (0..700).map(|row| row * row % 11).collect();
        let mut sorted: Vec<_> = (0..700).collect();
        sorted.sort_by_key(|&row| tokens[row]);
        let (ids, order, table) = (rig.indices(&tokens), rig.indices(&sorted), rig.random(sum_type, 12, 300));
        let mut expected = rig.get(table);
        for (&id, row) in tokens.iter().zip(rig.get(dy)) {
            expected[id].iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
        rig.run(Op::EmbedGrad { ranks: Span::ONE, ids, order, dy, table });
        rig.check(table, &expected);

        let (out, rows) = (rig.blank_view(sum_type, 700, 300), rig.get(table));
        rig.run(Op::Embed { ranks: Span::ONE, ids, table, out });
        assert_eq!(rig.get(out), matrix(700, 300, |row, col| rows[tokens[row]][col]));
    }
}

const EPS: f32 = 0.01;

fn norm(kind: NormKind, x: &Matrix, weight: &Matrix) -> Matrix {
    let width = weight[0].len();
    let of_run = |run: &[f64]| -> Vec<f64> {
        let mean = if kind == NormKind::Layer { run.iter().sum::<f64>() / width as f64 } else { 0.0 };
        let variance = run.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / width as f64;
        run.iter().zip(&weight[0]).map(|(x, w)| (x - mean) / (variance + f64::from(EPS)).sqrt() * w).collect()
    };
    x.iter().map(|row| row.chunks(width).flat_map(of_run).collect()).collect()
}

#[test]
fn norms_and_their_gradients() {
    // 4,300 rows leave some of the 528 rows of partial sums without any.
    for (kind, n, cols, width) in [
        (NormKind::Rms, 21, 75, 75),
        (NormKind::Layer, 21, 75, 75),
        (NormKind::Rms, 4300, 8, 4),
        (NormKind::Layer, 9, 120, 40),
    ] {
        for (dtype, extras) in cases() {
            let mut rig = Rig::default();
            let (x, weight) = (rig.random_view(dtype, n, cols), rig.random(dtype, 1, width));
            let (bias, out) = (extras.then(|| rig.random(dtype, 1, width)), rig.blank_view(dtype, n, cols));
            rig.run(Op::Norm(Norm { kind, eps: EPS, x, weight, bias, addend: None, gate: None, out }));
            let (xs, ws, bs) =
                (rig.get(x), rig.get(weight), bias.map(|bias| rig.get(bias)[0].repeat(cols / width)));
            rig.check(out, &zip(&norm(kind, &xs, &ws), &vec![bs.unwrap_or(vec![0.0; cols])], |a, b| a + b));

            let dy = rig.random_view(if extras { DType::F32 } else { dtype }, n, cols);
            let addend = extras.then(|| rig.random_view(dtype, n, cols));
            let (dx, dys, added) = (addend.unwrap_or(dy), rig.get(dy), addend.map(|addend| rig.get(addend)));
            let partials = rig.blank(DType::F32, partial_rows(n as u64) as usize, width);
            rig.run(Op::NormGrad(NormGrad {
                gate: None,
                kind,
                eps: EPS,
                x,
                weight,
                dy,
                addend,
                dx,
                partials: Some(partials),
            }));
            check_gradient(&rig.get(dx), dtype, 0.0, &xs, |x| {
                inner(&norm(kind, x, &ws), &dys) + added.as_ref().map_or(0.0, |added| inner(x, added))
            });
            let dweight = column_sums(&rig.get(partials));
            check_gradient(&dweight, DType::F32, 0.0, &ws, |w| inner(&norm(kind, &xs, w), &dys));
        }
    }
}

#[test]
fn rope_and_its_gradient() {
    let (n, head_dim, cols) = (19, 40, 120);
    for ((dtype, normed), half) in cases().flat_map(|case| [(case, 20), (case, 7)]) {
        let mut rig = Rig::default();
        let places: Vec<_> = (0..n).map(|row| row % 11).collect();
        let (positions, table) = (rig.indices(&places), rig.random(DType::F32, 11, 2 * half));
        let (x, weight) = (rig.random_view(dtype, n, cols), rig.random(dtype, 1, head_dim));
        let (angles, xs, ws) = (rig.get(table), rig.get(x), rig.get(weight));
        let rope = |x: &Matrix, weight: &Matrix| {
            let x = if normed { norm(NormKind::Rms, x, weight) } else { x.clone() };
            matrix(n, cols, |row, col| match (col % head_dim, &x[row], &angles[places[row]]) {
                (j, x, angles) if j < half => x[col] * angles[j] - x[col + half] * angles[j + half],
                (j, x, angles) if j < 2 * half => x[col] * angles[j - half] + x[col - half] * angles[j],
                (_, x, _) => x[col],
            })
        };
        let (norm, head_dim) =
            (normed.then_some(HeadNorm { eps: EPS, offset: false, weight }), head_dim as u64);

        let dy = rig.random_view(DType::F32, n, cols);
        let (dx, dys) = (if dtype == DType::F32 { dy } else { rig.blank_view(dtype, n, cols) }, rig.get(dy));
        let (input, partials) = normed.then(|| (x, rig.blank(DType::F32, 3, head_dim as usize))).unzip();
        rig.run(Op::RopeGrad(RopeGrad {
            head_dim,
            interleaved: false,
            norm: norm.clone(),
            positions,
            table,
            x: input,
            dy,
            dx,
            partials,
        }));
        check_gradient(&rig.get(dx), dtype, 0.0, &xs, |x| inner(&rope(x, &ws), &dys));
        if let Some(partials) = partials {
            check_gradient(&column_sums(&rig.get(partials)), DType::F32, 0.0, &ws, |w| {
                inner(&rope(&xs, w), &dys)
            });
        }

        rig.run(Op::Rope(Rope { head_dim, interleaved: false, norm, positions, table, x, out: x }));
        rig.check(x, &rope(&xs, &ws));
    }
}
