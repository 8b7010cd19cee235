//! What `train`, `score`, `generate`, `serve` and `verify` share: a plan, a device, weights and a way to read data.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use shardwright_driver::Plan;
use shardwright_runtime::{Device, PlanInternals, Rendezvous, Trainer};

use crate::data_args::DataArgs;
use crate::folders::Folders;
use crate::machine::{DeviceArg, Machine};
use crate::overrides::OverrideArgs;
use crate::source::Blueprint;
use crate::{job, rank, terminal};

#[derive(clap::Args)]
pub struct Inputs {
    /// A hub id, a model's folder, a checkpoint, an adapter or a spec, which is compiled first; or a plan
    #[arg(value_name = "MODEL|SPEC|PLAN")]
    pub plan: PathBuf,
    /// A model's folder, a checkpoint or a hub id [default: MODEL, or those that the spec was imported from]
    #[arg(long, value_name = "DIR|ID")]
    pub weights: Option<PathBuf>,
    /// Start from random weights, though the model has pretrained ones
    #[arg(long, conflicts_with_all = ["weights", "adapter", "base_model"])]
    pub random_weights: bool,
    /// A LoRA in PEFT's format, which the adapters start from
    #[arg(long, value_name = "DIR|ID")]
    pub adapter: Option<PathBuf>,
    /// Where the base model of a LoRA checkpoint is now [default: where the run found it]
    #[arg(long, value_name = "DIR|ID")]
    pub base_model: Option<PathBuf>,
    /// Use weights that were made for other heads, positions or norms than the spec's
    #[arg(long)]
    pub allow_model_change: bool,
    /// Where the plan runs
    #[arg(long, default_value = "auto")]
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
    /// A library's caller, whose process is never a launcher's rank.
    #[arg(skip)]
    pub is_alone: bool,
    #[command(flatten)]
    pub reading: DataArgs,
    #[command(flatten)]
    pub overrides: OverrideArgs,
}

/// A command's model and machine, before a plan is made.
pub struct Setup {
    pub blueprint: Blueprint,
    pub machine: Machine,
    rendezvous: Option<Rendezvous>,
    simulate: bool,
}

impl Inputs {
    /// Reads the model, and finds this process's place in the job that a launcher started, if any.
    pub fn setup(&self) -> Result<Setup> {
        let mut rendezvous = if self.simulate || self.is_alone { None } else { rank::rendezvous()? };
        if let Some(seconds) = self.timeout {
            let alone = "--timeout is for ranks that a launcher started, and none did; leave it out";
            rendezvous = Some(rendezvous.context(alone)?.timeout(Duration::from_secs(seconds)));
        }
        let (weights, adapter) = (self.weights.as_deref(), self.adapter.as_deref());
        let blueprint = Blueprint::open(&self.plan, &self.overrides, weights, adapter)?;
        let machine = Machine::find(self.device, rendezvous.as_ref())?;
        Ok(Setup { blueprint, machine, rendezvous, simulate: self.simulate })
    }

    /// With the weights that were named, or else those that the spec was made from.
    pub fn folders(&self, blueprint: &Blueprint) -> Result<Folders> {
        let weights = match blueprint.pretrained_weights() {
            Err(_) if self.random_weights => None,
            weights => weights?,
        };
        self.folders_with(weights, blueprint)
    }

    pub fn folders_with(&self, weights: Option<PathBuf>, blueprint: &Blueprint) -> Result<Folders> {
        let adapter = blueprint.adapter.as_deref().filter(|_| !self.random_weights);
        Folders::open(weights.as_deref(), adapter, &self.reading, self.random_weights)
    }

    /// What the flags say of how weights are loaded.
    pub fn prepare_loading(&self, trainer: &mut Trainer) {
        if self.allow_model_change {
            trainer.allow_model_change();
        }
        self.base_model.iter().for_each(|place| trainer.set_base_model(place));
    }
}

impl Setup {
    pub fn is_job(&self) -> bool {
        self.machine.processes.is_some()
    }

    /// Opens the device on a thread of its own while `prepare` runs, since each can take a second.
    pub fn open_device_during<T>(
        &mut self,
        plan: &Plan,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<(Trainer, T)> {
        self.check_ranks(plan)?;
        let (rendezvous, device) = (self.rendezvous.take(), self.machine.device);
        let open = || match rendezvous {
            Some(rendezvous) => job::join(plan, device, rendezvous),
            None => Trainer::simulated(plan, device),
        };
        std::thread::scope(|scope| {
            let opening = scope.spawn(open);
            let prepared = prepare();
            let trainer = opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            let planned = plan.body().cuda.capability;
            if device == Device::Cuda
                && shardwright_runtime::cuda::capability(self.machine.local_rank)
                    .is_ok_and(|own| own != planned)
            {
                terminal::notice(format_args!(
                    "the plan keeps to the kernels of sm_{planned}; one for this card may be faster"
                ));
            }
            Ok((trainer, prepared?))
        })
    }

    pub fn check_ranks(&self, plan: &Plan) -> Result<()> {
        let ranks = plan.ranks();
        ensure!(
            self.simulate || self.is_job() || ranks == 1,
            "the plan is for {ranks} ranks. Start a process for each, as with `torchrun --nproc-per-node {ranks} \
             --no-python -- shardwright ...`, srun or mpirun; or run them all in this process with --simulate"
        );
        let size = self.machine.processes.unwrap_or(ranks);
        ensure!(
            size == ranks,
            "the launcher started {size} processes, but the plan is for {ranks}; start as many, compile with \
             --gpus {size}, or give --simulate to run the plan in each process by itself"
        );
        Ok(())
    }
}
