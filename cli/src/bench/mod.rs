//! `shardwright bench`: one op, a whole step or generation on the GPU, each with a table of its kernels; or a save, or a cluster.

mod attention;
pub mod calibrate;
mod cluster;
mod generate;
mod head;
mod kernels;
pub mod links;
mod recurrent;
mod save;
mod step;

use std::time::Instant;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::Value;

use self::kernels::Table;
use crate::probe::Probe;

#[derive(Args)]
pub struct BenchArgs {
    #[command(subcommand)]
    what: What,
    /// Print one line of JSON
    #[arg(long, global = true)]
    json: bool,
    /// Timed runs, of which the median counts; two more warm up
    #[arg(long, global = true, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
}

#[derive(Subcommand)]
enum What {
    /// The output layer and a loss, forward and backward, in BF16
    Head(head::HeadArgs),
    /// Causal attention, forward and backward, in BF16
    Attention(attention::AttentionArgs),
    /// The gated delta rule, forward and backward, in BF16
    Delta(recurrent::DeltaArgs),
    /// The causal convolution with SiLU, forward and backward, in BF16
    Convolve(recurrent::ConvolveArgs),
    /// A plan's whole training step, on random weights and tokens
    Step(step::StepArgs),
    /// A pass that draws a token for each of a batch's sequences, on random weights
    Generate(generate::GenerateArgs),
    /// The time that a save in the background takes from training
    Save(save::SaveArgs),
    /// Under a launcher: the links, and each kind of layout against one device and beside its predicted time
    Cluster(cluster::ClusterArgs),
}

/// Whose kernels a single op takes.
#[derive(Args)]
struct Kernels {
    /// Time the kernels of this kind of GPU, such as a100-80gb, on the card at hand [default: its own]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
}

impl Kernels {
    fn capability(&self) -> Result<u32> {
        Ok(match &self.gpu {
            Some(name) => shardwright_planner::gpu::find(name)?.capability,
            None => shardwright_runtime::cuda::describe_gpu()?.1,
        })
    }

    fn probe(&self) -> Result<Probe> {
        self.capability().map(Probe::for_capability)
    }
}

pub fn run(args: &BenchArgs) -> Result<()> {
    let report = |(figures, table)| print(figures, Some(table), args.json);
    match &args.what {
        What::Head(head) => report(head::run(head, args.repeats)?),
        What::Attention(attention) => report(attention::run(attention, args.repeats)?),
        What::Delta(delta) => report(recurrent::delta(delta, args.repeats)?),
        What::Convolve(convolve) => report(recurrent::convolve(convolve, args.repeats)?),
        What::Step(step) => step::run(step, args.repeats, report),
        What::Generate(generate) => generate::run(generate, args.repeats, report),
        What::Cluster(cluster) => cluster::run(cluster, args.repeats, args.json),
        What::Save(save) => print(save::run(save, args.repeats)?, None, args.json),
    }
}

fn print(mut figures: Value, table: Option<Table>, json: bool) -> Result<()> {
    if json {
        if let Some(table) = table {
            figures["kernels"] = serde_json::to_value(&table)?;
        }
        println!("{figures}");
    } else {
        for (name, value) in figures.as_object().into_iter().flatten() {
            println!("{name:<16} {value}");
        }
        table.inspect(|table| print!("\n{table}"));
    }
    Ok(())
}

/// By the wall clock, so `work` must wait for the device.
fn median_ms(repeats: u32, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..2 + repeats {
        let start = Instant::now();
        work()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.drain(..2);
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

/// A size of at least 1, and small enough that products of two do not wrap.
fn size() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=1 << 24)
}

/// The GPU's name, unless the product of `factors` is more bytes than it has. Asked before operands are made on the host.
fn gpu_that_holds(factors: &[u64]) -> Result<String> {
    let (name, _, memory) = shardwright_runtime::cuda::describe_gpu()?;
    let bytes = factors.iter().fold(1u64, |bytes, &factor| bytes.saturating_mul(factor));
    anyhow::ensure!(bytes <= memory, "the operands do not fit the {name}; choose smaller sizes");
    Ok(name)
}
