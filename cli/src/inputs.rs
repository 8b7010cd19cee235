//! What `train`, `score` and `verify` share: a plan, a device, weights and a way to read data.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use shardwright::runtime::{Device, ModelFolder, Notice, Plan, Rendezvous, Trainer};

use crate::data_args::DataArgs;
use crate::job;
use crate::overrides::OverrideArgs;
use crate::source::{self, Source};
use crate::terminal;

#[derive(clap::Args)]
pub struct Inputs {
    /// A plan; or a spec, a model's folder or a hub id, which is compiled first
    #[arg(value_name = "PLAN|SPEC|MODEL")]
    pub plan: PathBuf,
    /// A model's folder, a checkpoint or a hub id [default: MODEL, or else random weights]
    #[arg(long, value_name = "DIR|ID")]
    pub weights: Option<PathBuf>,
    /// A LoRA in PEFT's format, which the spec's adapters start from
    #[arg(long, value_name = "DIR|ID")]
    pub adapter: Option<PathBuf>,
    /// Where the plan runs
    #[arg(long, default_value = "cpu")]
    pub device: DeviceArg,
    /// Run all of the plan's ranks in this process, to check a layout
    #[arg(long)]
    pub simulate: bool,
    /// Under a launcher, the longest that a rank waits for another [default: 600]
    #[arg(long, value_name = "SECONDS", conflicts_with = "simulate", value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: Option<u64>,
    /// The seed of all that is random [default: 0]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub reading: DataArgs,
    #[command(flatten)]
    overrides: OverrideArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceArg {
    Cpu,
    Cuda,
}

impl From<DeviceArg> for Device {
    fn from(device: DeviceArg) -> Self {
        match device {
            DeviceArg::Cpu => Device::Cpu,
            DeviceArg::Cuda => Device::Cuda,
        }
    }
}

/// The models that a command reads from.
pub struct Folders {
    pub weights: Option<ModelFolder>,
    pub adapter: Option<ModelFolder>,
    pub tokenizer: Option<ModelFolder>,
    pub changes: shardwright::runtime::TokenizerChanges,
}

impl Inputs {
    /// Reads the plan, and finds this process's place in the job that a launcher started, if any.
    pub fn start(&self) -> Result<(Plan, Option<Rendezvous>)> {
        let mut rendezvous = if self.simulate { None } else { job::rendezvous()? };
        if let Some(seconds) = self.timeout {
            let alone = "--timeout is for ranks that a launcher started, and none did; leave it out";
            rendezvous = Some(rendezvous.context(alone)?.timeout(Duration::from_secs(seconds)));
        }
        let plan = source::plan(&self.plan, &self.overrides)?;
        let ranks = plan.ranks();
        ensure!(
            self.simulate || rendezvous.is_some() || ranks == 1,
            "the plan is for {ranks} ranks. Start a process for each, as with `torchrun --nproc-per-node {ranks} \
             --no-python -- shardwright ...`, srun or mpirun; or run them all in this process with --simulate"
        );
        let size = rendezvous.as_ref().map_or(ranks, Rendezvous::world_size);
        ensure!(
            size == ranks,
            "the launcher started {size} processes, but the plan is for {ranks}; start as many, compile with \
             --gpus {size}, or give --simulate to run the plan in each process by itself"
        );
        Ok((plan, rendezvous))
    }

    pub fn weights(&self) -> Option<&Path> {
        self.weights.as_deref().or((Source::of(&self.plan) == Source::Model).then_some(&self.plan))
    }

    pub fn folders(&self) -> Result<Folders> {
        let open = |source: Option<&Path>| source.map(ModelFolder::open).transpose();
        Ok(Folders {
            weights: open(self.weights())?,
            adapter: open(self.adapter.as_deref())?,
            tokenizer: open(self.reading.tokenizer.as_deref())?,
            changes: self.reading.tokenizer_changes()?,
        })
    }

    /// Opens the device on a thread of its own while `prepare` runs, since each can take a second.
    pub fn open_device_during<T>(
        &self,
        plan: &Plan,
        rendezvous: Option<Rendezvous>,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<(Trainer, T)> {
        let open = || match rendezvous {
            Some(rendezvous) => job::join(plan, self.device.into(), rendezvous),
            None => Trainer::simulated(plan, self.device.into()),
        };
        std::thread::scope(|scope| {
            let opening = scope.spawn(open);
            let prepared = prepare();
            let trainer = opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok((trainer, prepared?))
        })
    }
}

impl Folders {
    pub fn give_weights(&self, trainer: &mut Trainer, seed: u64) -> Result<()> {
        trainer.set_seed(seed);
        let mut notices = match &self.weights {
            Some(folder) => trainer.load_weights(folder)?,
            None => trainer.init_weights().map(|()| Vec::new())?,
        };
        if let Some(folder) = &self.adapter {
            let loaded = trainer.load_adapter(folder)?;
            notices.retain(|notice| match notice {
                Notice::NewAdapters => false,
                Notice::NewHead(head) => !loaded.iter().any(|name| name.starts_with(head)),
                _ => true,
            });
        }
        notices.into_iter().for_each(terminal::notice);
        Ok(())
    }

    pub fn notice_random_weights(&self, seed: u64) {
        if self.weights.is_none() {
            terminal::notice(format_args!("there is no --weights, so the weights are random (seed {seed})"));
        }
    }
}
