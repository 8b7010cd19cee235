//! Matrix products, plain and fused.

use shardwright_plan::op::Matmul;

use super::rows::silu;
use super::*;

#[test]
fn matmul_in_every_orientation_and_type() {
    let types = [(DType::F32, DType::F32), (DType::Bf16, DType::Bf16), (DType::Bf16, DType::F32)];
    for (m, n, k) in [(1, 1, 1), (1, 70, 33), (70, 1, 2), (17, 130, 1100), (270, 301, 263), (530, 65, 40)] {
        for (variant, (dtype, out_type)) in (0..4).flat_map(|variant| types.map(|pair| (variant, pair))) {
            let (mut rig, transpose_a, transpose_b) = (Rig::default(), variant & 1 == 1, variant & 2 == 2);
            let a = if transpose_a { rig.random_view(dtype, k, m) } else { rig.random_view(dtype, m, k) };
            let b = if transpose_b { rig.random_view(dtype, n, k) } else { rig.random_view(dtype, k, n) };
            let left = if transpose_a { transpose(&rig.get(a)) } else { rig.get(a) };
            let product = linear(&left, &if transpose_b { rig.get(b) } else { transpose(&rig.get(b)) });
            let (bias, other) = (rig.random(out_type, 1, n), rig.random_view(out_type, m, n));
            let out = rig.blank_view(out_type, m, n);
            for (bias, addend, accumulate) in [
                (None, None, false),
                (Some(bias), None, false),
                (None, Some(other), false),
                (Some(bias), Some(out), false),
                (None, None, true),
            ] {
                let addends = [bias, addend, accumulate.then_some(out)].into_iter().flatten();
                let expected =
                    addends.fold(product.clone(), |sum, next| zip(&sum, &rig.get(next), |a, b| a + b));
                let scales = None;
                rig.run(Op::Matmul(Matmul {
                    a,
                    b,
                    transpose_a,
                    transpose_b,
                    scales,
                    bias,
                    addend,
                    accumulate,
                    out,
                }));
                rig.check(out, &expected);
            }
        }
    }
}

#[test]
fn fused_swiglu_rounds_its_product_first() {
    let (n, hidden, ffn) = (37, 4, 50);
    let swiglu = |both: &Matrix| matrix(n, ffn, |row, col| silu(both[row][col]) * both[row][ffn + col]);
    for (dtype, in_place) in cases() {
        let mut rig = Rig::default();
        let (x, weight) = (rig.random_view(dtype, n, hidden), rig.random(dtype, 2 * ffn, hidden));
        let (gate_up, out) = (rig.blank_view(dtype, n, 2 * ffn), rig.blank_view(dtype, n, ffn));
        rig.run(Op::GatedMatmul { formula: super::swiglu(), x, weight, gate_up, out });
        let both = rig.get(gate_up);
        rig.check(gate_up, &linear(&rig.get(x), &rig.get(weight)));
        rig.check(out, &swiglu(&both));

        let (weight, out) = (rig.random(dtype, hidden, ffn), rig.blank_view(dtype, n, ffn));
        let dgate_up = if in_place { gate_up } else { rig.blank_view(dtype, n, 2 * ffn) };
        let product = linear(&rig.get(x), &transpose(&rig.get(weight)));
        let rounded = rig.dense(dtype, n, ffn, |row, col| product[row][col]);
        let dout = rig.get(rounded);
        rig.run(Op::GatedMatmulGrad {
            formula: super::swiglu().gradient(&[0, 1]),
            dy: x,
            weight,
            gate_up,
            dgate_up,
            out,
        });
        rig.check(out, &swiglu(&both));
        check_gradient(&rig.get(dgate_up), dtype, 0.0, &both, |both| inner(&swiglu(both), &dout));
    }
}
