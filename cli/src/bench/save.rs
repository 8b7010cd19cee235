//! How long a save in the background holds training up.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Value, json};
use shardwright_runtime::{Device, PlanInternals, Trainer, TrainerInternals};

use crate::probe::Probe;
use shardwright_driver::Plan;

#[derive(Args)]
pub struct SaveArgs {
    plan: PathBuf,
    /// Write under this folder, and leave nothing there [default: the system's temporary one]
    #[arg(long, value_name = "DIR")]
    under: Option<PathBuf>,
}

fn seconds<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<f64, E> {
    let start = Instant::now();
    work().map(|_| start.elapsed().as_secs_f64())
}

/// Each figure is that of the slowest save. Steps go on until a save is published.
pub fn run(args: &SaveArgs, repeats: u32) -> Result<Value> {
    let plan = Plan::load(&args.plan)?;
    let under = args.under.clone().unwrap_or_else(std::env::temp_dir);
    let folder = tempfile::tempdir_in(&under).with_context(|| under.display().to_string())?;
    let mut trainer = Trainer::new(&plan, Device::Cuda)?;
    trainer.set_run_length(1 << 20);
    trainer.init_weights()?;
    let prepare = seconds(|| trainer.prepare_background_saves())?;
    let batch = super::step::batch(&plan, false, &mut Probe::default());
    let step = super::median_ms(1, || Ok(trainer.step(&batch).map(drop)?))? / 1e3;

    let (mut copy, mut stall, mut write) = (0.0f64, 0.0f64, 0.0f64);
    for _ in 0..repeats {
        let start = Instant::now();
        copy = copy.max(seconds(|| trainer.save_in_background(folder.path(), None))?);
        let mut steps = 0.0;
        while !trainer.poll_save()? {
            steps += trainer.step(&batch).map(|_| step)?;
        }
        write = write.max(start.elapsed().as_secs_f64());
        stall = stall.max(start.elapsed().as_secs_f64() - steps);
    }
    let memory = trainer.backend().memory()?.context("the device reports no memory")?;
    Ok(json!({
        "device": memory.device, "state": plan.envelope().layout.state, "prepare_s": prepare, "step_s": step,
        "copy_s": copy, "stall_s": stall, "published_after_s": write,
    }))
}
