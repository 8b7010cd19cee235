//! Norms and rotary positions, at widths that fill their teams of threads and widths that do not.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::formula::Formula;
use shardwright_plan::op::NormKind::{Layer, OffsetRms, Rms};
use shardwright_plan::op::{Gate, GateGrad, HeadNorm, Norm, NormGrad, Rope, RopeGrad, partial_rows};

use crate::formulas::{OWN, gated};
use crate::{Case, Cases};

pub fn add(cases: &mut Cases) {
    let norms = [
        (Bf16, Rms, 5000, 1024, 1),
        (Bf16, Rms, 37, 4096, 1),
        (Bf16, OffsetRms, 61, 1152, 1),
        (Bf16, Layer, 50, 24, 1),
        (F32, Layer, 77, 768, 1),
        (F32, Rms, 99, 40, 3),
    ];
    for (dtype, kind, n, width, runs) in norms {
        cases.add(format!("norm::{dtype}_{kind:?}_{runs}x{width}"), move |probe| {
            let cols = width * runs;
            let (x, weight) =
                (probe.normal(dtype, n, cols + 16, 2.0).columns(8, cols), probe.normal(dtype, 1, width, 1.0));
            let bias = (kind == Layer).then(|| probe.normal(dtype, 1, width, 1.0));
            let (dy, addend) =
                (probe.normal(dtype, n, cols, 1.0), (runs == 1).then(|| probe.normal(dtype, n, cols, 1.0)));
            let (eps, partials) = (1e-3, probe.blank(F32, partial_rows(n), width));
            let forward = Norm {
                kind,
                eps,
                x,
                weight,
                bias,
                addend: addend.filter(|_| width % 16 == 0),
                gate: None,
                out: probe.blank(dtype, n, cols),
            };
            let gradient =
                NormGrad { kind, eps, x, weight, dy, addend, gate: None, dx: dy, partials: Some(partials) };
            let sum = Op::ColumnSum { x: partials, out: probe.normal(dtype, 1, width, 1.0) };
            Case::new(dtype, [Op::Norm(forward), Op::NormGrad(gradient), sum])
        });
    }
    cases.add("norm::fp32_residual", |probe| {
        let (kind, eps, n, width) = (Rms, 1e-3, 333, 1152);
        let [x, stream] = [(); 2].map(|()| probe.normal(F32, n, width, 2.0));
        let (weight, [dy, part]) =
            (probe.normal(Bf16, 1, width, 1.0), [(); 2].map(|()| probe.normal(Bf16, n, width, 1.0)));
        let [out, sum, other] = [Bf16, F32, F32].map(|dtype| probe.blank(dtype, n, width));
        let before = Norm { kind, eps, x, weight, bias: None, addend: None, gate: None, out };
        let after = Norm { x: part, addend: Some(stream), out: sum, ..before.clone() };
        let gradient =
            NormGrad { kind, eps, x, weight, dy, addend: Some(part), gate: None, dx: dy, partials: None };
        let add = Op::Add { a: stream, b: part, out: other };
        Case::new(Bf16, [Op::Norm(before), Op::Norm(after), Op::NormGrad(gradient), add])
    });
    for (dtype, kind, n, width, runs, again) in
        [(Bf16, Rms, 3001, 128, 4, true), (Bf16, OffsetRms, 37, 1152, 1, false), (F32, Rms, 99, 40, 3, true)]
    {
        cases.add(format!("norm::gated_{dtype}_{runs}x{width}"), move |probe| {
            let (cols, formula) = (width * runs, gated(OWN));
            let [x, gate] = [(); 2].map(|()| probe.normal(dtype, n, cols + 16, 2.0).columns(8, cols));
            let (weight, dy) = (probe.normal(dtype, 1, width, 1.0), probe.normal(dtype, n, cols, 1.0));
            let [out, repeated] = [(); 2].map(|()| probe.blank(dtype, n, cols));
            let (eps, partials) = (1e-3, probe.blank(F32, partial_rows(n), width));
            let both = Formula::of(3, |builder, inputs| {
                let slopes = builder.call(&formula.gradient(&[0, 1]), inputs);
                slopes[..2]
                    .iter()
                    .copied()
                    .chain(builder.call(&formula, &inputs[..2]).into_iter().filter(|_| again))
                    .collect()
            });
            let own = Some(GateGrad { formula: both, x: gate, dx: gate, out: again.then_some(repeated) });
            let gradient = NormGrad {
                kind,
                eps,
                x,
                weight,
                dy,
                addend: None,
                gate: own,
                dx: dy,
                partials: Some(partials),
            };
            let forward = Norm {
                kind,
                eps,
                x,
                weight,
                bias: None,
                addend: None,
                gate: Some(Gate { formula, x: gate }),
                out,
            };
            let sum = Op::ColumnSum { x: partials, out: probe.normal(dtype, 1, width, 1.0) };
            Case::new(dtype, [Op::Norm(forward), Op::NormGrad(gradient), sum])
        });
    }
    for (dtype, head_dim, rotary, normed, interleaved) in [
        (Bf16, 128, 128, true, false),
        (Bf16, 64, 64, false, false),
        (Bf16, 80, 32, true, false),
        (Bf16, 256, 64, true, false),
        (Bf16, 512, 512, true, false),
        (Bf16, 128, 64, false, true),
        (Bf16, 12, 6, false, true),
        (F32, 72, 18, true, false),
        (F32, 16, 16, false, true),
    ] {
        cases.add(format!("rope::{dtype}_{rotary}_of_{head_dim}"), move |probe| {
            let (positions, _) = probe.documents(&[700, 1, 300]);
            let (n, cols, table) = (
                positions.rows,
                if rotary == head_dim { 10 } else { 11 } * head_dim,
                probe.normal(F32, 700, rotary, 0.7),
            );
            let norm = normed.then(|| HeadNorm {
                eps: 1e-3,
                offset: head_dim == 256,
                weight: probe.normal(dtype, 1, head_dim, 1.0),
            });
            let x = probe.normal(dtype, n, cols + 8, 2.0).columns(0, cols);
            let out = if normed { probe.blank(dtype, n, cols) } else { x };
            let (dy, dx) =
                (probe.normal(F32, n, cols, 1.0), probe.blank(dtype, n, cols + 8).columns(8, cols));
            let partials = normed.then(|| probe.blank(F32, partial_rows(n), head_dim));
            let forward = Rope { head_dim, interleaved, norm: norm.clone(), positions, table, x, out };
            let gradient = RopeGrad {
                head_dim,
                interleaved,
                norm,
                positions,
                table,
                x: normed.then_some(x),
                dy,
                dx,
                partials,
            };
            Case::new(dtype, [Op::Rope(forward), Op::RopeGrad(gradient)])
        });
    }
}
