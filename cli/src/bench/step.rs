//! A whole training step as a user runs it: packing, every micro-batch, clipping and the update.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};
use shardwright_plan::{Body, cuda};
use shardwright_planner::{Launch, Prices, explain_parts, measured_trace};
use shardwright_runtime::backend::Timing;
use shardwright_runtime::cache::Cache;
use shardwright_runtime::cuda::{CudaBackend, compile::compile_all, describe_gpu, stand_in::Links};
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
    /// Time one rank of a plan for several GPUs, with a stand-in for each collective
    #[arg(long)]
    emulate: bool,
    /// Also write the profiled step as a trace for Perfetto, to a new file
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

pub(super) fn batch(plan: &shardwright_runtime::Plan, mixed: bool, random: &mut Probe) -> Vec<Example> {
    batch_below(plan, plan.vocab() as u64, mixed, random)
}

fn batch_below(plan: &shardwright_runtime::Plan, ids: u64, mixed: bool, random: &mut Probe) -> Vec<Example> {
    let (mut tokens, mut lengths) = (random.ids(ids), random.ids(plan.seq() as u64));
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
    for (path, plan) in args.plans.iter().zip(&plans) {
        check_ranks(plan, args.emulate).with_context(|| path.display().to_string())?;
    }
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

fn check_ranks(plan: &Plan, emulate: bool) -> Result<()> {
    let (ranks, stages) = (plan.ranks(), plan.body().mesh.pp);
    ensure!(ranks == 1 || emulate, "the plan is for {ranks} GPUs; give --emulate to time one of them");
    ensure!(
        ranks > 1 || !emulate,
        "the plan is for one GPU, so there is nothing to emulate; leave out --emulate"
    );
    ensure!(
        stages == 1,
        "--emulate times one stage, and the plan has {stages}; compile a stage's layers with --gpus {} --pp 1",
        ranks / stages
    );
    Ok(())
}

/// A trainer on random weights, and what its last step reported.
struct Run {
    trainer: Trainer,
    batches: Vec<Vec<Example>>,
    loss: f64,
    expert_load: Option<f64>,
}

impl Run {
    fn start(
        plan: &shardwright_runtime::Plan,
        mut trainer: Trainer,
        (mixed, even): (bool, bool),
        steps: u32,
    ) -> Result<Self> {
        trainer.set_run_length(steps.into());
        if even { trainer.init_for_even_routing() } else { trainer.init_repeating_weights() }?;
        // A rank by itself embeds only its own part of the vocabulary. All other tokens would be alike, and go to the same experts.
        let (ids, mut random) =
            ((plan.vocab() as u64 / u64::from(plan.body().mesh.tp)).max(1), Probe::default());
        let batches = (0..steps).map(|_| batch_below(plan, ids, mixed, &mut random)).collect();
        Ok(Run { trainer, batches, loss: 0.0, expert_load: None })
    }

    fn step(&mut self) -> Result<()> {
        let pass = self.trainer.step(&self.batches.pop().context("no batch is left")?)?.pass;
        (self.loss, self.expert_load) = (pass.loss, pass.metrics.get("expert_load").copied());
        Ok(())
    }
}

fn one(plan: &Plan, args: &StepArgs, repeats: u32) -> Result<(Value, Table)> {
    let (layout, body) = (&plan.envelope().layout, plan.body());
    let gpu = shardwright_planner::gpu::of(layout)?;
    let emulated = |links| Trainer::with_backend(plan, Box::new(CudaBackend::emulated(body.clone(), links)?));
    let start = |trainer| Run::start(plan, trainer, (args.mixed, args.even_routing), repeats + 3);
    let trainer = if args.emulate { emulated(None) } else { Trainer::new(plan, Device::Cuda) }?;
    let create = |path: &PathBuf| File::create_new(path).with_context(|| path.display().to_string());
    let trace = args.trace.as_ref().map(create).transpose()?;
    let mut run = start(trainer)?;
    let ms = super::median_ms(repeats, || run.step())?;
    run.trainer.backend().start_profile()?;
    run.step()?;
    let Run { mut trainer, loss, expert_load, .. } = run;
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
    if args.emulate {
        drop(trainer);
        let (profile, priced) = (gpu.clone(), body.clone());
        let price = move |op: &_, lane| Prices::of(&profile, &priced).collective_on(op, lane);
        let mut run =
            start(emulated(Some(Links { price: Box::new(price), keep_order: !gpu.unordered_launches }))?)?;
        let whole = super::median_ms(repeats, || run.step())?;
        ensure!(run.loss.is_finite(), "the emulated rank's loss is {}, so its time says nothing", run.loss);
        let sending: f64 =
            timings.iter().filter(|one| is_collective(body, one)).map(|one| one.seconds * 1e3).sum();
        let estimate = explain_parts(plan.envelope(), body).estimate;
        figures = json!({
            "device": memory.device, "emulated_ms": whole, "predicted_ms": estimate.step_seconds * 1e3,
            "emulated_exposed": 1.0 - (ms - sending) / whole,
            "predicted_exposed": estimate.exposed_communication_seconds / estimate.step_seconds,
            "peak_gib": gib(memory.arena_bytes),
        });
    }
    if let Some(load) = expert_load {
        figures["expert_load"] = load.into();
    }
    Ok((figures, table))
}

fn is_collective(body: &Body, &Timing { routine, op, part, .. }: &Timing) -> bool {
    let cuda::Lowering { launches, per_chunk, .. } = &body.cuda.routines[routine.0 as usize][op];
    matches!(launches.iter().chain(per_chunk).nth(part), Some(cuda::Launch::Collective(_)))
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
    fn a_rank_by_itself_keeps_its_loss_finite_and_its_routing_even() {
        let source = "model m { vocab = 4096, hidden = 256, init_std = 0.06, layers = [b * 2]
              block b { attention = gqa(heads = 8, kv_heads = 2),
                        mlp = moe(experts = 32, top_k = 8, ffn = 32, shared_ffn = 32, balance = bias(1e-3)) } }
            precision { default = fp32 }
            train { seq = 1024, global_batch = 16 }";
        let spec = shardwright_spec::parse("m.sw", source).unwrap();
        let sixteen = Overrides { gpus: Some(16), ..Overrides::default() };
        for flags in [
            Overrides { tp: Some(2), sp: Some(true), ep: Some(16), overlap: Some(true), ..sixteen.clone() },
            Overrides { tp: Some(4), cp: Some(2), ep: Some(4), zero: Some(1), ..sixteen },
        ] {
            let plan = Plan::from_compiled(shardwright_driver::compile(&spec, &flags).unwrap()).unwrap();
            let backend = shardwright_runtime::cpu::CpuBackend::mirrored(plan.body().clone()).unwrap();
            let trainer = Trainer::with_backend(&plan, Box::new(backend)).unwrap();
            let mut run = Run::start(&plan, trainer, (false, true), 2).unwrap();
            (0..2).for_each(|_| run.step().unwrap());
            let Run { loss, expert_load, .. } = run;
            assert!(loss.is_normal() && expert_load.unwrap() < 2.0, "{flags:?}: {loss} and {expert_load:?}");
        }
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
