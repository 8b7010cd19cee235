//! The library's GEMMs in each form that plans use, and ours with a formula in the epilogue.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::op::Matmul;

use crate::formulas::{OWN, SWIGLU, gated};
use crate::{Case, Cases};

pub fn add(cases: &mut Cases) {
    for (name, dtype, [rows, inner, cols]) in
        [("bf16", Bf16, [70, 48, 40]), ("f32", F32, [70, 48, 40]), ("large", Bf16, [2830, 2760, 2824])]
    {
        cases.add(format!("matmul::{name}"), move |probe| {
            let (x, weight) = (
                probe.normal(dtype, rows, inner + 48, 1.0).columns(8, inner),
                probe.normal(dtype, cols, inner, 1.0),
            );
            let dy = probe.normal(dtype, rows, cols, 1.0);
            let out = probe.blank(dtype, rows, inner);
            let dx = Matmul {
                a: dy,
                b: weight,
                transpose_a: false,
                transpose_b: false,
                bias: None,
                addend: None,
                scales: None,
                accumulate: false,
                out,
            };
            let (bias, addend) =
                (Some(probe.normal(dtype, 1, cols, 3.0)), Some(probe.normal(dtype, rows, cols, 3.0)));
            let y = Matmul {
                a: x,
                transpose_b: true,
                bias,
                addend,
                out: probe.blank(dtype, rows, cols),
                ..dx.clone()
            };
            let [wide, same] = [F32, dtype].map(|dtype| probe.normal(dtype, cols, inner, 3.0));
            let dweight = |out| Matmul { b: x, transpose_a: true, accumulate: true, out, ..dx.clone() };
            Case::new(dtype, [y, dweight(wide), dweight(same), dx.clone()].map(Op::Matmul))
        });
    }
    for (dtype, rows, hidden, ffn, formula) in [
        (Bf16, 256, 64, 192, SWIGLU),
        (Bf16, 3000, 328, 2600, SWIGLU),
        (Bf16, 5, 8, 24, SWIGLU),
        (F32, 33, 16, 40, SWIGLU),
        (Bf16, 300, 72, 200, OWN),
    ] {
        cases.add(format!("gated_matmul::{dtype}_{rows}x{hidden}x{ffn}"), move |probe| {
            let std = 2.0 / (hidden as f32).sqrt();
            let (x, weight) =
                (probe.normal(dtype, rows, hidden, 1.0), probe.normal(dtype, 2 * ffn, hidden, std));
            let (gate_up, out) = (probe.blank(dtype, rows, 2 * ffn), probe.blank(dtype, rows, ffn));
            let forward = Op::GatedMatmul { formula: gated(formula), x, weight, gate_up, out };
            let (gate_up, out) = (probe.normal(dtype, rows, 2 * ffn, 2.0), probe.blank(dtype, rows, ffn));
            let weight = probe.normal(dtype, hidden, ffn, std);
            Case::new(
                dtype,
                [
                    forward,
                    Op::GatedMatmulGrad {
                        formula: gated(formula).gradient(&[0, 1]),
                        dy: x,
                        weight,
                        gate_up,
                        dgate_up: gate_up,
                        out,
                    },
                ],
            )
        });
    }
    cases.add_lending("matmul::large");
    cases.add_lending("gated_matmul::bf16_3000x328x2600");
}
