//! The trainer: a plan on a device, and the passes and updates that a caller asks of it.

mod accumulate;
mod choices;
mod dpo;
mod faults;
mod internals;
mod offload;
mod open;
mod passes;
mod results;
mod routers;
mod sampling;
mod saves;
mod scales;
mod state;
mod stream;
mod swap;

use shardwright_plan::RateSchedule;

pub use self::choices::ChosenExperts;
pub use internals::TrainerInternals;
pub use stream::{Weight, WeightStream};
pub use swap::{OptimizerState, TrainedWeights};

use self::accumulate::Accumulation;
use crate::PlanInternals;
use crate::execute::amaxes::Amaxes;
use crate::execute::executor::Executor;
use crate::execute::optimizer::Overrides;
use crate::execute::ranks::Ranks;
use crate::weights::checkpoint::Origin;
use crate::weights::companions::Companions;
use crate::weights::pretrained::Loading;
use crate::{Error, Plan, Result};

/// A plan's state on a device. Give it weights, then step, score or save.
///
/// Under any layout it takes and returns whole things: all of a step's examples, and logical tensors.
pub struct Trainer {
    plan: Plan,
    pub(crate) ranks: Ranks,
    overrides: Overrides,
    seed: u64,
    steps: u64,
    has_weights: bool,
    gradients: Gradients,
    /// Of the calls since the last update, while the gradients are `Pending`.
    accumulation: Accumulation,
    /// Of each router, over the passes whose gradients await an update.
    tallies: Vec<routers::Tally>,
    amaxes: Amaxes,
    companions: Companions,
    tokenizer_changes: Companions,
    loading: Loading,
    origin: Origin,
    sampling: sampling::Sampling,
    /// Fields drop in order, so work on files ends before their folder is unlocked.
    background: Option<saves::Background>,
    output: saves::Output,
}

/// Work that each rank queues on its device.
trait Queue: Fn(&mut Executor) -> Result<()> + Sync {}
impl<F: Fn(&mut Executor) -> Result<()> + Sync> Queue for F {}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Gradients {
    /// `Prepare` has to run before any pass. It clears the gradients.
    Stale,
    /// `Prepare` has run, and no pass has added to them.
    Cleared,
    /// They await an update, and have yet to be summed over ranks.
    Pending,
    /// They are those of the last update; otherwise as `Stale`.
    Applied,
}

impl Trainer {
    /// Fills scratch, gathered and activation memory with NaN between uses, so that a read of dead memory shows.
    pub fn set_poison(&mut self, poison: bool) {
        self.ranks.local.iter_mut().for_each(|executor| executor.poison = poison);
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The updates made so far, those before a resumed checkpoint included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The seed of [`Self::init_weights`], of dropout and of stochastic rounding; 0 by default.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// The peak learning rate, in place of the plan's. The schedule and each parameter's factor still apply.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        self.overrides.lr = Some(non_negative("the learning rate", lr)?);
        Ok(())
    }

    /// The weight decay of the parameters that have none of their own, in place of the plan's.
    pub fn set_weight_decay(&mut self, weight_decay: f64) -> Result<()> {
        self.overrides.weight_decay = Some(non_negative("the weight decay", weight_decay)?);
        Ok(())
    }

    /// The norm that gradients are clipped to, in place of the plan's. Zero or infinity turns clipping off.
    pub fn set_clip(&mut self, max_norm: f64) -> Result<()> {
        let max_norm = if max_norm == f64::INFINITY { 0.0 } else { max_norm };
        self.overrides.clip = Some(non_negative("the clipping norm", max_norm)?);
        Ok(())
    }

    /// AdamW's two betas, in place of the plan's.
    pub fn set_betas(&mut self, betas: [f64; 2]) -> Result<()> {
        if !betas.iter().all(|beta| (0.0..1.0).contains(beta)) {
            return Err(Error::Request(format!("the betas are {betas:?}; each must be from 0 to below 1")));
        }
        self.overrides.betas = Some(betas);
        Ok(())
    }

    /// AdamW's epsilon, in place of the plan's.
    pub fn set_eps(&mut self, eps: f64) -> Result<()> {
        if !(eps > 0.0 && (eps as f32).is_normal()) {
            return Err(Error::Request(format!(
                "eps is {eps:e}; it must be above 0, and in the range of FP32"
            )));
        }
        self.overrides.eps = Some(eps);
        Ok(())
    }

    /// The step at which the learning rate's decay ends, where the spec does not say.
    pub fn set_run_length(&mut self, steps: u64) {
        self.overrides.run_length = Some(steps);
    }

    /// The warm-up and decay of the learning rate, in place of the plan's.
    pub fn set_schedule(&mut self, schedule: RateSchedule) -> Result<()> {
        if !(0.0..=1.0).contains(&schedule.floor) {
            let floor = schedule.floor;
            return Err(Error::Request(format!(
                "the floor is {floor}; it is a share of the peak rate, from 0 to 1"
            )));
        }
        self.overrides.schedule = Some(schedule);
        Ok(())
    }

    /// The schedule in force, with the run's length where that ends its decay.
    pub fn schedule(&self) -> RateSchedule {
        self.overrides.schedule(self.plan.body())
    }

    /// The peak learning rate in force. Where nobody named one, it is 2e-5 for loaded weights, 2e-4 for adapters on
    /// them, and 1e-3 for random weights.
    pub fn lr(&self) -> f64 {
        self.overrides.peak_rate(self.plan.body())
    }

    /// That in force for the parameters that have none of their own.
    pub fn weight_decay(&self) -> f64 {
        self.overrides.weight_decay.unwrap_or(self.plan.body().optimizer.weight_decay)
    }

    /// The norm in force that gradients are clipped to; 0 for none.
    pub fn clip(&self) -> f64 {
        self.overrides.clip.or(self.plan.body().optimizer.clip).unwrap_or(0.0)
    }

    /// The scheduled rate of an update, counted from 1.
    pub fn lr_at(&self, step: u64) -> Result<f64> {
        self.overrides.rate(self.plan.body(), step)
    }

    /// Turns the plan's dropout off, or on again. Scoring never has any.
    pub fn set_dropout(&mut self, dropout: bool) {
        self.overrides.dropout = Some(dropout);
    }

    fn require_weights(&self) -> Result<()> {
        let cause = "the trainer has no weights; call `load_weights`, `init_weights` or `resume` first";
        if self.has_weights { self.ranks.require_memory() } else { Err(Error::Request(cause.into())) }
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer")
            .field("plan", &self.plan)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}

fn non_negative(what: &str, value: f64) -> Result<f64> {
    let refusal = || Error::Request(format!("{what} is {value}; it must be finite and not negative"));
    ((value as f32).is_finite() && value >= 0.0).then_some(value).ok_or_else(refusal)
}
