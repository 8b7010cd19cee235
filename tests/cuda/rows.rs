//! Norms and rotary positions, at widths that fill their teams of threads and widths that do not.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::op::NormKind::{Layer, OffsetRms, Rms};
use shardwright_plan::op::{HeadNorm, Norm, NormGrad, Rope, RopeGrad, partial_rows};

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
            let forward = Norm { kind, eps, x, weight, bias, out: probe.blank(dtype, n, cols) };
            let gradient = NormGrad { kind, eps, x, weight, dy, addend, dx: dy, partials: Some(partials) };
            let sum = Op::ColumnSum { x: partials, out: probe.normal(dtype, 1, width, 1.0) };
            Case::new(dtype, [Op::Norm(forward), Op::NormGrad(gradient), sum])
        });
    }
    for (dtype, head_dim, rotary, normed) in [
        (Bf16, 128, 128, true),
        (Bf16, 64, 64, false),
        (Bf16, 80, 32, true),
        (F32, 72, 18, true),
        (F32, 16, 16, false),
    ] {
        cases.add(format!("rope::{dtype}_{rotary}_of_{head_dim}"), move |probe| {
            let (positions, _) = probe.documents(&[700, 1, 300]);
            let (n, cols, table) = (
                positions.rows,
                if rotary == head_dim { 10 } else { 11 } * head_dim,
                probe.normal(F32, 700, rotary, 0.7),
            );
            let norm = normed.then(|| HeadNorm { eps: 1e-3, weight: probe.normal(dtype, 1, head_dim, 1.0) });
            let x = probe.normal(dtype, n, cols + 8, 2.0).columns(0, cols);
            let out = if normed { probe.blank(dtype, n, cols) } else { x };
            let (dy, dx) =
                (probe.normal(F32, n, cols, 1.0), probe.blank(dtype, n, cols + 8).columns(8, cols));
            let partials = normed.then(|| probe.blank(F32, partial_rows(n), head_dim));
            let forward = Rope { head_dim, norm: norm.clone(), positions, table, x, out };
            let gradient =
                RopeGrad { head_dim, norm, positions, table, x: normed.then_some(x), dy, dx, partials };
            Case::new(dtype, [Op::Rope(forward), Op::RopeGrad(gradient)])
        });
    }
}
