//! A whole training step as a user runs it: packing, every micro-batch, clipping and the update.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use shardwright_plan::{Body, cuda};
use shardwright_planner::{Launch, measured_trace};
use shardwright_runtime::cache::Cache;
use shardwright_runtime::cuda::{compile::compile_all, describe_gpu};
use shardwright_runtime::{Device, Example, PlanInternals, Trainer, TrainerInternals};

use shardwright_driver::Plan;

use super::kernels::Table;
use crate::probe::Probe;

#[derive(Args)]
pub struct StepArgs {
    /// One plan, or several to time one after another
    #[arg(required = true)]
    plans: Vec<PathBuf>,
    /// Fill the rows with documents of random lengths, new ones at each step
    #[arg(long)]
    mixed: bool,
    /// Choose weights that spread the tokens evenly over any experts, as estimates assume
    #[arg(long)]
    even_routing: bool,
    /// Also write the profiled step as a trace for Perfetto, to a new file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub(super) fn batch(plan: &shardwright_runtime::Plan, mixed: bool, random: &mut Probe) -> Vec<Example> {
    let (mut tokens, mut lengths) = (random.ids(plan.vocab() as u64), random.ids(plan.seq() as u64));
    let mut examples = Vec::new();
    for _ in 0..plan.global_batch() {
        let mut left = plan.seq();
        while left > 0 {
            let places =
                lengths.next().filter(|_| mixed).map_or(left, |length| left.min(1 + length as usize));
            examples.push(Example::new(tokens.by_ref().take(places + 1).collect::<Vec<_>>()));
            left -= places;
        }
    }
    shardwright_runtime::synthetic::with_inputs(plan, examples, 0)
}

/// Fills the kernel cache for all at once, since a plan by itself waits for its slowest kernel.
pub(super) fn compile_together<'a>(bodies: impl Iterator<Item = &'a Body>) -> Result<()> {
    let (mut all, mut seen) = (cuda::Table::default(), BTreeSet::new());
    for cuda::Table { capability, prelude, kernels, .. } in bodies.map(|body| &body.cuda) {
        (all.capability, all.prelude) = (*capability, prelude.clone());
        all.kernels.extend(kernels.iter().filter(|kernel| seen.insert(&kernel.source)).cloned());
    }
    compile_all(&all, &Cache::open()?)?;
    Ok(())
}

pub fn run(args: &StepArgs, repeats: u32, report: impl Fn((Value, Table)) -> Result<()>) -> Result<()> {
    ensure!(args.trace.is_none() || args.plans.len() == 1, "--trace takes one plan");
    let plans = args.plans.iter().map(Plan::load).collect::<Result<Vec<_>, _>>()?;
    let mut _context = None;
    if let [first, _, ..] = &plans[..] {
        let capability = first.body().cuda.capability;
        compile_together(
            plans.iter().map(|plan| &**plan.body()).filter(|body| body.cuda.capability == capability),
        )?;
        _context = Some(super::calibrate::idle(describe_gpu()?.1)?);
    }
    plans.iter().try_for_each(|plan| report(one(plan, args, repeats)?))
}

fn one(plan: &Plan, args: &StepArgs, repeats: u32) -> Result<(Value, Table)> {
    let layout = &plan.envelope().layout;
    let gpu = shardwright_planner::gpu::of(layout)?;
    let mut trainer = Trainer::new(plan, Device::Cuda)?;
    let create = |path: &PathBuf| File::create_new(path).with_context(|| path.display().to_string());
    let trace = args.trace.as_ref().map(create).transpose()?;
    trainer.set_run_length(u64::from(repeats) + 3);
    match args.even_routing {
        true => trainer.init_for_even_routing()?,
        false => trainer.init_repeating_weights()?,
    }
    let mut random = Probe::default();
    let batches: Vec<_> = (0..repeats + 3).map(|_| batch(plan, args.mixed, &mut random)).collect();
    let (mut batches, mut loss, mut expert_load) = (batches.iter(), 0.0, None);
    let mut step = |trainer: &mut Trainer| {
        let pass = trainer.step(batches.next().context("no batch is left")?)?.pass;
        (loss, expert_load) = (pass.loss, pass.metrics.get("expert_load").copied());
        Ok(())
    };
    let ms = super::median_ms(repeats, || step(&mut trainer))?;
    trainer.backend().start_profile()?;
    step(&mut trainer)?;
    let timings = trainer.backend().end_profile()?;
    if let Some(mut file) = trace {
        let launches = timings.iter().map(|one| Launch {
            routine: one.routine,
            op: one.op,
            kernel: &one.kernel,
            seconds: one.seconds,
        });
        file.write_all(measured_trace(plan.body(), launches).as_bytes()).context("cannot write the trace")?;
    }
    let table = Table::of(plan.body(), &timings, &gpu, !args.mixed);
    let memory = trainer.backend().memory()?.context("the device reports no memory")?;
    let gib = |bytes| bytes as f64 / f64::from(1 << 30);
    let mut figures = json!({
        "device": memory.device, "ms": ms, "tokens_per_s": (plan.seq() * plan.global_batch()) as f64 / ms * 1e3,
        "peak_gib": gib(memory.arena_bytes), "other_gib": gib(memory.other_bytes), "state": layout.state,
        "micro_batch": layout.micro_batch, "loss": loss,
    });
    if let Some(load) = expert_load {
        figures["expert_load"] = load.into();
    }
    Ok((figures, table))
}

#[cfg(test)]
mod tests {
    use shardwright_planner::Overrides;

    use super::*;

    /// The busiest expert's load in the second step.
    fn expert_load(attention: &str, init: fn(&mut Trainer) -> shardwright_runtime::Result<()>) -> f64 {
        let source = format!(
            "model m {{ vocab = 4096, hidden = 256, init_std = 0.06, layers = [b * 4]
               block b {{ attention = {attention}, mlp = moe(experts = 16, top_k = 2, ffn = 32) }} }}
             precision {{ default = fp32 }}
             train {{ seq = 512 }}"
        );
        let spec = shardwright_spec::parse("m.sw", &source).unwrap();
        let plan =
            Plan::from_compiled(shardwright_driver::compile(&spec, &Overrides::default()).unwrap()).unwrap();
        let (mut trainer, mut random) = (Trainer::new(&plan, Device::Cpu).unwrap(), Probe::default());
        init(&mut trainer).unwrap();
        trainer.step(&batch(&plan, false, &mut random)).unwrap();
        trainer.step(&batch(&plan, false, &mut random)).unwrap().pass.metrics["expert_load"]
    }

    #[test]
    fn even_routing_spreads_what_random_weights_bunch() {
        for attention in ["gqa(heads = 4, kv_heads = 2, qk_norm = true)", "mla(heads = 2, kv_rank = 64)"] {
            let random = expert_load(attention, Trainer::init_repeating_weights);
            let even = expert_load(attention, Trainer::init_for_even_routing);
            assert!(even < 2.0 && random > 4.0, "{attention}: {even} against {random}");
        }
    }
}
