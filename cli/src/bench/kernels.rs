//! Where a profiled run's time went: each op against the card's ceiling, and the launches within it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use serde::Serialize;
use shardwright_plan::{Body, Op, Program};
use shardwright_planner::Prices;
use shardwright_planner::cost;
use shardwright_planner::gpu::{self, Gpu};
use shardwright_runtime::backend::{Backend, Timing};

#[derive(Serialize)]
pub struct Table(Vec<Row>);

#[derive(Default, Serialize)]
struct Row {
    op: String,
    calls: u64,
    ms: f64,
    /// By the cost model, which takes every row to be one document without a mask.
    predicted_ms: f64,
    share: f64,
    /// Absent where the op's work depends on the batch, and the batch was not full-length and unmasked.
    tflops: Option<f64>,
    gb_per_s: Option<f64>,
    /// Of the GPU profile's sustained GEMM rate, or of its memory's.
    of_ceiling: Option<f64>,
    /// Each launch's kernel and milliseconds.
    launches: Vec<(String, f64)>,
}

impl Table {
    pub fn of(body: &Body, timings: &[Timing], gpu: &Gpu, full_batch: bool) -> Self {
        let total: f64 = timings.iter().map(|timing| timing.seconds * 1e3).sum();
        let mut ops: BTreeMap<String, (Row, f64, f64, bool)> = BTreeMap::new();
        let prices = Prices::of(gpu, body);
        for timing in timings {
            let routine = &body.routines[timing.routine.0 as usize];
            let op = &routine.ops[timing.op];
            let name = match op {
                Op::AdamW(_) | Op::SumSquares { .. } | Op::ColumnSum { .. } => op.name().into(),
                _ => format!("{} {} ({:?})", op.name(), routine.labels[timing.op], routine.phase),
            };
            let (row, flops, bytes, priced) = ops.entry(name).or_default();
            *priced = full_batch
                || !matches!(
                    op,
                    Op::Attention(_)
                        | Op::Fp8(shardwright_plan::op::Fp8::Attention(_))
                        | Op::AttentionGrad(_)
                        | Op::Head(_)
                );
            if timing.part == 0 {
                let cost = cost(op, &body.batch);
                row.predicted_ms += 1e3 * prices.op(op).compute;
                (row.calls, *flops, *bytes) = (row.calls + 1, *flops + cost.flops, *bytes + cost.bytes);
            }
            if row.launches.len() <= timing.part {
                row.launches.resize(timing.part + 1, (timing.kernel.clone(), 0.0));
            }
            row.launches[timing.part].1 += timing.seconds * 1e3;
        }
        let finish = |(op, (row, flops, bytes, priced)): (String, (Row, f64, f64, bool))| {
            let ms: f64 = row.launches.iter().map(|(_, ms)| ms).sum();
            let (flop_rate, byte_rate) = (flops / ms * 1e3, bytes / ms * 1e3);
            let of_ceiling =
                if flops > 0.0 { flop_rate / gpu.gemm_rate(2) } else { byte_rate / gpu.byte_rate() };
            Row {
                op,
                ms,
                share: ms / total,
                tflops: (priced && flops > 0.0).then_some(flop_rate / 1e12),
                gb_per_s: (flops == 0.0).then_some(byte_rate / 1e9),
                of_ceiling: priced.then_some(of_ceiling),
                ..row
            }
        };
        let mut rows: Vec<Row> = ops.into_iter().map(finish).collect();
        rows.sort_by(|a, b| b.ms.total_cmp(&a.ms));
        Table(rows)
    }
}

/// Times a probe's ops, and then profiles them.
pub fn time_probe(
    backend: &mut dyn Backend,
    body: &Body,
    targets: u32,
    repeats: u32,
    full_batch: bool,
) -> Result<(f64, Table)> {
    let once = |backend: &mut dyn Backend| {
        backend.run(Program::Forward, 0, targets)?;
        backend.finish()?;
        Ok(())
    };
    let ms = super::median_ms(repeats, || once(backend))?;
    backend.start_profile()?;
    once(backend)?;
    Ok((ms, Table::of(body, &backend.end_profile()?, &*gpu::find(gpu::DEFAULT)?, full_batch)))
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:<56} {:>5} {:>8} {:>9} {:>6} {:>12} {:>7}",
            "op", "calls", "ms", "predicted", "share", "rate", "ceiling"
        )?;
        for Row { op, calls, ms, predicted_ms, share, tflops, gb_per_s, of_ceiling, launches } in &self.0 {
            let rate = tflops
                .map(|rate| format!("{rate:.0} TFLOP/s"))
                .or(gb_per_s.map(|rate| format!("{rate:.0} GB/s")));
            let (rate, ceiling) =
                (rate.unwrap_or_default(), of_ceiling.map(|part| format!("{:.0}%", 100.0 * part)));
            writeln!(
                f,
                "{op:<56} {calls:>5} {ms:>8.3} {predicted_ms:>9.3} {:>5.1}% {rate:>12} {:>7}",
                100.0 * share,
                ceiling.unwrap_or_default()
            )?;
            for (kernel, ms) in launches.iter().filter(|_| launches.len() > 1) {
                writeln!(f, "  {kernel:<60} {ms:>8.3}")?;
            }
        }
        Ok(())
    }
}
