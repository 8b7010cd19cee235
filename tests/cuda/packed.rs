//! MXFP8's factors as cuBLASLt reads them. Only Blackwell can run the product itself.

use libtest_mimic::{Failed, Trial};
use shardwright_cli::probe::Probe;
use shardwright_plan::DType::{Bf16, E4m3, F32, I32};
use shardwright_plan::cuda::Launch;
use shardwright_plan::op::{Matmul, Scales, Scaling};
use shardwright_plan::{Op, Program};
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cuda::CudaBackend;

const ROWS: [u64; 2] = [200, 48];
const RUNS: u64 = 6;

fn exponent(row: u64, run: u64) -> u64 {
    1 + (row * RUNS + run) % 251
}

fn check(runs: bool) -> Result<(), Failed> {
    let mut probe = Probe::for_capability(100);
    let [a, b] = ROWS.map(|rows| probe.blank(E4m3, rows, 32 * RUNS));
    let [a_factors, b_factors] = ROWS.map(|rows| {
        probe.floats(
            F32,
            RUNS,
            rows,
            (0..).map(|at| f32::from_bits((exponent(at % rows, at / rows) as u32) << 23)),
        )
    });
    let (room, out) = (probe.blank(I32, 6, 128), probe.blank(Bf16, ROWS[0], ROWS[1]));
    let scales =
        Scales { scalings: [Scaling::Runs32; 2], fast: false, a_factors, b_factors, packed: Some(room) };
    let parts = scales.packed_factors(room);
    let (bias, addend, scales) = (None, None, Some(scales));
    let op =
        Matmul { a, b, transpose_a: false, transpose_b: true, bias, addend, accumulate: false, scales, out };
    let mut body = probe.body(vec![Op::Matmul(op)], 1, 1)?;
    if !runs {
        return crate::cards::compiles(&body);
    }
    let refusal = CudaBackend::new(body.clone(), 0).err().ok_or("Hopper loads an MXFP8 product")?.to_string();
    refusal.contains("mxfp8 needs Blackwell").then_some(()).ok_or(refusal)?;
    std::sync::Arc::make_mut(&mut body).cuda.routines[0][0]
        .launches
        .retain(|launch| !matches!(launch, Launch::Gemm { .. }));
    let mut gpu = CudaBackend::new(body, 0)?;
    probe.load(&mut gpu)?;
    gpu.run(Program::Forward, 0, 0)?;
    for (part, rows) in parts.into_iter().zip(ROWS) {
        let mut expected = vec![0; part.extent_bytes() as usize];
        for (row, run) in (0..rows).flat_map(|row| (0..RUNS).map(move |run| (row, run))) {
            let tile = row / 128 * RUNS.div_ceil(4) + run / 4;
            expected[(512 * tile + row % 32 * 16 + row % 128 / 32 * 4 + run % 4) as usize] =
                exponent(row, run) as u8;
        }
        (gpu.read(part.offset, part.extent_bytes())? == expected)
            .then_some(())
            .ok_or("an exponent is out of place")?;
    }
    Ok(())
}

pub fn trials(no_nvrtc: bool, no_gpu: bool) -> [Trial; 2] {
    [
        Trial::test("compiles::packed_factors", || check(false)).with_ignored_flag(no_nvrtc),
        Trial::test("runs::packed_factors", || check(true)).with_ignored_flag(no_gpu),
    ]
}
