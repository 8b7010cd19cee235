//! Indexing past 2^31 elements.

use libtest_mimic::Failed;
use shardwright_cli::probe::{Probe, values};
use shardwright_plan::DType::Bf16;
use shardwright_plan::op::{Norm, NormKind};
use shardwright_plan::{Op, Program, Tensor};
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cuda::CudaBackend;

/// The last row of 524,289 x 4,096 equals that row computed alone.
pub fn norm() -> Result<(), Failed> {
    let mut probe = Probe::default();
    let (row, weight) = (probe.normal(Bf16, 1, 4096, 1.0), probe.normal(Bf16, 1, 4096, 1.0));
    let alone = probe.blank(Bf16, 1, 4096);
    let [x, out] = [(); 2].map(|()| probe.blank(Bf16, 524_289, 4096));
    let norm = |x, out| {
        Op::Norm(Norm {
            kind: NormKind::Rms,
            eps: 1e-6,
            x,
            weight,
            bias: None,
            addend: None,
            gate: None,
            out,
        })
    };
    let ops = vec![Op::Copy { x: row, out: x.row_range(524_288, 1) }, norm(x, out), norm(row, alone)];
    let mut gpu = CudaBackend::new(probe.body(ops, 1, 1)?, 0)?;
    probe.load(&mut gpu)?;
    gpu.run(Program::Forward, 0, 0)?;
    let mut read =
        |row: Tensor| gpu.read(row.offset, row.extent_bytes()).map(|bytes| values(&bytes, row.offset, &row));
    assert_eq!(read(out.row_range(524_288, 1))?, read(alone)?);
    Ok(())
}
