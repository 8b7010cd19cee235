//! Generation as a user runs it: the host's work, a pass, and the tokens' way back.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use shardwright_driver::Plan;
use shardwright_plan::op::Decode;
use shardwright_plan::task::Seed;
use shardwright_plan::{BaseRole, Op, Program, Tensor};
use shardwright_planner::gpu;
use shardwright_runtime::{
    Device, PlanInternals, Sampler, SamplerInternals, Sampling, Trainer, TrainerInternals,
};

use super::kernels::Table;
use crate::machine::built_in;
use crate::probe::Probe;

#[derive(clap::Args)]
pub struct GenerateArgs {
    /// Its cache must hold the largest batch; see `compile --sampler-memory`
    plan: PathBuf,
    /// Sequences at once, each with a prompt of its own; one result for each number
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1", value_parser = super::size())]
    batch: Vec<u64>,
    /// The tokens that each sequence has when the timing starts
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = super::size())]
    context: u64,
}

pub fn run(args: &GenerateArgs, repeats: u32, report: impl Fn((Value, Table)) -> Result<()>) -> Result<()> {
    let plan = Plan::load(&args.plan)?;
    let mut trainer = Trainer::new(&plan, Device::Cuda)?;
    trainer.init_for_even_routing()?;
    let (device, _, bytes) = shardwright_runtime::cuda::describe_gpu()?;
    // The bound is that of the card at hand, whichever built-in one the plan was made for.
    let layout = &plan.envelope().layout;
    let own = built_in(&device, bytes).filter(|_| layout.gpu_profile.is_none());
    let gpu = own.map_or_else(|| gpu::of(layout), gpu::find)?;
    let trains = !matches!(plan.body().task.seed, Seed::None | Seed::Caller);
    let after_step_ms = trains.then(|| first_token_after_step(&mut trainer)).transpose()?;
    for &batch in &args.batch {
        let mut sampler = trainer.sampler(None)?;
        let start = Instant::now();
        fill(&mut sampler, batch, args.context, repeats)?;
        let prompt_tokens_per_s = (batch * args.context) as f64 / start.elapsed().as_secs_f64();
        let ms = super::median_ms(repeats, || draw(&mut sampler, batch))?;
        sampler.backend().start_profile()?;
        draw(&mut sampler, batch)?;
        let timings = sampler.backend().end_profile()?;
        let bound_ms = 1e3 * least_bytes(sampler.plan(), batch, args.context) as f64 / gpu.byte_rate();
        let figures = json!({
            "device": device, "batch": batch, "ms": ms, "tokens_per_s": batch as f64 / ms * 1e3, "bound_ms": bound_ms,
            "of_bound": bound_ms / ms, "prompt_tokens_per_s": prompt_tokens_per_s, "after_step_ms": after_step_ms,
        });
        report((figures, Table::of(&sampler.plan().body, &timings, &gpu, false)))?;
    }
    Ok(())
}

/// From the end of a training step to a short prompt's first token. The way back is no work.
fn first_token_after_step(trainer: &mut Trainer) -> Result<f64> {
    let batch = super::step::batch(trainer.plan(), false, &mut Probe::default());
    trainer.set_run_length(2);
    let mut once = || {
        trainer.step(&batch[..1])?;
        let start = Instant::now();
        trainer.generate(&[[0]], &Sampling { max_tokens: Some(1), ..Sampling::default() }, None)?;
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    // The first compiles the sampler.
    once().and_then(|_| once())
}

/// Until each sequence has drawn its first token.
fn fill(sampler: &mut Sampler, batch: u64, context: u64, repeats: u32) -> Result<()> {
    let sampling = Sampling {
        max_tokens: Some(repeats as usize + 8),
        stop_tokens: Some(Vec::new()),
        ..Sampling::default()
    };
    let mut tokens = Probe::default().ids(sampler.plan().body.batch.vocab);
    sampler.take_prompts_first();
    for _ in 0..batch {
        sampler.submit(&Vec::from_iter(tokens.by_ref().take(context as usize)), &sampling)?;
    }
    let mut drawn = 0;
    while drawn < batch {
        drawn += sampler.step()?.len() as u64;
    }
    Ok(())
}

fn draw(sampler: &mut Sampler, batch: u64) -> Result<()> {
    let drawn = sampler.step()?.len() as u64;
    ensure!(
        drawn == batch,
        "the plan runs {drawn} of the {batch} sequences at once; compile it with more --sampler-memory"
    );
    Ok(())
}

/// One read of each weight but an embedding's table, every expert's included, and of all that the cache has of the batch.
fn least_bytes(plan: &shardwright_plan::Sampler, batch: u64, context: u64) -> u64 {
    let routines = plan.body.stages[0]
        .calls(Program::Decode, 0)
        .iter()
        .map(|call| &plan.body.routines[call.routine.0 as usize]);
    let of_rows = |cache: &Tensor, rows: u64| batch * rows * cache.cols * cache.dtype.bytes();
    let bytes = routines.flat_map(|routine| {
        routine.ops.iter().filter(|op| !matches!(op, Op::Embed { .. })).map(move |op| {
            let is_weight = |own: &&Tensor| {
                matches!(
                    routine.bases[usize::from(own.base.0)].role,
                    BaseRole::Weights | BaseRole::ComputeWeights
                )
            };
            let weights =
                op.operands().into_iter().map(|(.., own)| own).filter(is_weight).map(Tensor::extent_bytes);
            let cached = match op {
                Op::Decode(Decode::Attention { shape, cache, .. }) => {
                    of_rows(cache, context.min(shape.window.unwrap_or(context)))
                }
                Op::Decode(Decode::Convolve { cache, .. } | Decode::Delta { cache, .. }) => of_rows(cache, 1),
                _ => 0,
            };
            weights.sum::<u64>() + cached
        })
    });
    bytes.sum()
}

#[cfg(test)]
mod tests {
    use shardwright_planner::Overrides;

    use super::*;

    fn trainer(attention: &str, lora: &str) -> Trainer {
        let block = format!("block b {{ attention = {attention}, mlp = swiglu(32) }}");
        let source = format!("model m {{ vocab = 64, hidden = 16, layers = [b * 2], {block} }}\n{lora}");
        let overrides = Overrides { seq: Some(128), sampler_bytes: Some(8 << 20), ..Overrides::default() };
        let plan =
            shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source).unwrap(), &overrides);
        let mut trainer = Trainer::new(&Plan::from_compiled(plan.unwrap()).unwrap(), Device::Cpu).unwrap();
        trainer.init_weights().unwrap();
        trainer
    }

    #[test]
    fn a_full_batch_draws_together_and_is_held_to_its_weights_and_cache() {
        let mut trainer = trainer("gqa(heads = 2, kv_heads = 1)", "");
        first_token_after_step(&mut trainer).unwrap();
        let mut sampler = trainer.sampler(None).unwrap();
        fill(&mut sampler, 30, 100, 3).unwrap();
        (0..6).for_each(|_| draw(&mut sampler, 30).unwrap());
        let weights = 2 * (2 * 16 * 16 + 2 * 8 * 16 + 3 * 32 * 16 + 2 * 16) + 16 + 64 * 16;
        assert_eq!(least_bytes(sampler.plan(), 30, 100), 2 * (weights + 30 * 100 * 2 * 16));
    }

    #[test]
    fn latent_attention_caches_its_latent_and_an_adapters_rank() {
        for (lora, width) in [("", 512 + 64), ("lora { rank = 16, targets = [layers] }", 512 + 64 + 16)] {
            let mut trainer = trainer("mla(heads = 4, kv_rank = 512)", lora);
            let sampler = trainer.sampler(None).unwrap();
            let [one, two] = [1, 2].map(|context| least_bytes(sampler.plan(), 1, context));
            assert_eq!(two - one, 2 * 2 * width);
        }
    }
}
