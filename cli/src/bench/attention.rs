//! Attention alone, forward and backward, with one document a row.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::Target;
use shardwright_plan::op::AttentionShape;
use shardwright_planner::cost;
use shardwright_runtime::cuda::CudaBackend;

use super::kernels::{Table, time_probe};
use super::size;

#[derive(Args)]
pub struct AttentionArgs {
    #[arg(long, default_value_t = 4, value_parser = size())]
    rows: u64,
    #[arg(long, default_value_t = 4096, value_parser = size())]
    seq: u64,
    #[arg(long, default_value_t = 16, value_parser = size())]
    heads: u64,
    #[arg(long, default_value_t = 8, value_parser = size())]
    kv_heads: u64,
    #[arg(long, default_value_t = 128, value_parser = size())]
    head_dim: u64,
    /// The width of a head of values [default: --head-dim]
    #[arg(long, value_parser = size())]
    value_dim: Option<u64>,
    /// The most keys that a query sees
    #[arg(long, value_parser = size())]
    window: Option<u64>,
    /// Cap the scores softly at this
    #[arg(long)]
    cap: Option<f32>,
    /// With heads above 192, keep no scores in memory, as where they would not fit a plan's `head_scratch`
    #[arg(long)]
    recompute: bool,
    /// Use the kernels of a deterministic plan
    #[arg(long)]
    deterministic: bool,
    #[command(flatten)]
    kernels: super::Kernels,
}

pub fn run(args: &AttentionArgs, repeats: u32) -> Result<(Value, Table)> {
    let &AttentionArgs {
        rows,
        seq,
        heads,
        kv_heads,
        head_dim,
        value_dim,
        window,
        cap,
        recompute,
        deterministic,
        ref kernels,
    } = args;
    let value_dim = value_dim.unwrap_or(head_dim);
    let device =
        super::gpu_that_holds(&[rows, seq, heads + 2 * kv_heads, head_dim.max(value_dim), F32.bytes()])?;
    let mut probe = kernels.probe()?;
    probe.deterministic = deterministic;
    let shape = AttentionShape {
        heads,
        kv_heads,
        head_dim,
        scale: (head_dim as f32).powf(-0.5),
        window,
        cap,
        folded: Default::default(),
    };
    let mut ops: Vec<Op> =
        probe.attention_with_values(Bf16, shape, value_dim, &vec![seq as u32; rows as usize], 1.0).into();
    if !recompute && kernels.capability()? == 90 {
        probe.add_pairs(&mut ops, seq);
    }
    if Target::of(kernels.capability()?).library_attention && !probe.deterministic {
        probe.add_long(&mut ops, seq);
    }
    let body = probe.body(ops.clone(), rows, seq)?;
    let mut gpu = CudaBackend::new(body.clone(), 0)?;
    probe.load(&mut gpu)?;
    let (ms, table) = time_probe(&mut gpu, &body, 0, repeats, true)?;
    let flops: f64 = ops.iter().map(|op| cost(op, &body.batch).flops).sum();
    Ok((json!({ "device": device, "ms": ms, "tflops": flops / ms / 1e9 }), table))
}
