//! The delta rule or the convolution alone, forward and backward, with one document a row.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use shardwright_plan::DType::{self, Bf16, F32};
use shardwright_plan::formula::{Binary, Formula, Unary};
use shardwright_plan::op::Delta;
use shardwright_plan::{Op, Program};
use shardwright_planner::cost;
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cpu::CpuBackend;
use shardwright_runtime::cuda::CudaBackend;

use super::kernels::{Table, time_probe};
use super::size;
use crate::probe::{DeltaShape, Probe, relative_error, values};

#[derive(Args)]
struct Batch {
    #[arg(long, default_value_t = 4, value_parser = size())]
    rows: u64,
    #[arg(long, default_value_t = 4096, value_parser = size())]
    seq: u64,
    #[command(flatten)]
    kernels: super::Kernels,
}

#[derive(Args)]
pub struct DeltaArgs {
    #[command(flatten)]
    batch: Batch,
    #[arg(long, default_value_t = 16, value_parser = size())]
    key_heads: u64,
    /// [default: --key-heads]
    #[arg(long, value_parser = size())]
    value_heads: Option<u64>,
    #[arg(long, default_value_t = 128, value_parser = size())]
    key_dim: u64,
    #[arg(long, default_value_t = 128, value_parser = size())]
    value_dim: u64,
    /// Time Mamba-2's scan
    #[arg(long)]
    scan: bool,
    /// Save the states for the gradient, as a plan with no recompute does
    #[arg(long)]
    keep_states: bool,
    /// A token multiplies the state by exp(-RATE), where RATE is this times a log-normal number
    #[arg(long, default_value_t = 0.06, value_parser = rate)]
    decay: f32,
    /// Also give each result's relative error against the CPU's FP32, token by token
    #[arg(long)]
    errors: bool,
}

#[derive(Args)]
pub struct ConvolveArgs {
    #[command(flatten)]
    batch: Batch,
    #[arg(long, default_value_t = 6144, value_parser = size())]
    channels: u64,
    #[arg(long, default_value_t = 4, value_parser = size())]
    taps: u64,
}

fn rate(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|rate| (0.0..=1e6).contains(rate)).ok_or("it must be a number from 0 to 1e6")
}

pub fn delta(args: &DeltaArgs, repeats: u32) -> Result<(Value, Table)> {
    let &DeltaArgs { key_heads, value_heads, key_dim, value_dim, scan, .. } = args;
    let heads = value_heads.unwrap_or(key_heads);
    let shape =
        DeltaShape { key_heads, heads, key_dim, value_dim, corrects: !scan, keeps_states: args.keep_states };
    let widths = [heads.max(key_heads), key_dim.max(value_dim), 8];
    let (mut figures, table) = time(&args.batch, widths, repeats, |probe, lengths| {
        probe.delta(Bf16, shape, lengths, &[args.decay])
    })?;
    if args.errors {
        let [own, exact] = [Bf16, F32].map(|dtype| results(args, shape, dtype));
        for (name, (own, exact)) in
            ["out", "dq", "dk", "dv", "ddecay", "dbeta"].iter().zip(own?.iter().zip(exact?))
        {
            figures[format!("{name}_error")] = relative_error(own, &exact).into();
        }
    }
    Ok((figures, table))
}

/// BF16 on the GPU, or FP32 on the CPU, from the same numbers.
fn results(args: &DeltaArgs, shape: DeltaShape, dtype: DType) -> Result<[Vec<f32>; 6]> {
    let Batch { rows, seq, ref kernels } = args.batch;
    let mut probe = if dtype == F32 { Probe::default() } else { kernels.probe()? };
    probe.is_coarse = true;
    let ops = probe.delta(dtype, shape, &vec![seq as u32; rows as usize], &[args.decay]);
    let body = probe.body(ops.to_vec(), rows, seq)?;
    let mut backend: Box<dyn Backend> =
        if dtype == F32 { Box::new(CpuBackend::new(body, 0)?) } else { Box::new(CudaBackend::new(body, 0)?) };
    probe.load(&mut *backend)?;
    backend.run(Program::Forward, 0, 0)?;
    let image = backend.read(0, probe.bytes())?;
    let [Op::Delta(forward), Op::Delta(Delta { out, gradients: Some(own), .. })] = &ops else {
        unreachable!("these are its passes")
    };
    Ok([&forward.out, &own.dqueries, &own.dkeys, out, &own.ddecay, &own.dbeta]
        .map(|tensor| values(&image, 0, tensor)))
}

pub fn convolve(args: &ConvolveArgs, repeats: u32) -> Result<(Value, Table)> {
    let silu = Formula::of(1, |builder, inputs| {
        let gate = builder.unary(Unary::Sigmoid, inputs[0]);
        vec![builder.binary(Binary::Multiply, inputs[0], gate)]
    });
    let sizes = [args.channels, args.taps];
    time(&args.batch, [args.channels, args.taps, 1], repeats, |probe, lengths| {
        probe.convolve(Bf16, sizes, false, &silu, lengths)
    })
}

/// The product of `widths` bounds a token's operands, in words.
fn time(
    &Batch { rows, seq, ref kernels }: &Batch,
    widths: [u64; 3],
    repeats: u32,
    ops: impl FnOnce(&mut Probe, &[u32]) -> [Op; 2],
) -> Result<(Value, Table)> {
    let device = super::gpu_that_holds(&[[rows, seq, F32.bytes()], widths].concat())?;
    let mut probe = kernels.probe()?;
    probe.period = Some(1_000_003);
    let ops = ops(&mut probe, &vec![seq as u32; rows as usize]);
    let body = probe.body(ops.to_vec(), rows, seq)?;
    let mut gpu = CudaBackend::new(body.clone(), 0)?;
    probe.load(&mut gpu)?;
    let (ms, table) = time_probe(&mut gpu, &body, 0, repeats, true)?;
    let bytes: f64 = ops.iter().map(|op| cost(op, &body.batch).bytes).sum();
    Ok((json!({ "device": device, "ms": ms, "gb_per_s": bytes / ms / 1e6 }), table))
}
