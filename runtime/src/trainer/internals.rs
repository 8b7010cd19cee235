//! What the command, benchmarks and tests need of a trainer, and `shardwright` does not export.

use super::{ChosenExperts, Trainer};
use crate::PlanInternals;
use crate::device::backend::Backend;
use crate::execute::executor::Executor;
use crate::execute::ranks::Ranks;
use crate::execute::state::Normals;
use crate::job::link::Link;
use crate::{Example, Plan, Result};

pub trait TrainerInternals: Sized {
    fn with_backend(plan: &Plan, backend: Box<dyn Backend>) -> Result<Self>;

    /// That of this process's first rank.
    fn backend(&mut self) -> &mut dyn Backend;

    /// To the job's other processes.
    fn link(&self) -> Option<&Link>;

    /// Weights of the usual distributions whose numbers repeat, and so are several times faster to make.
    fn init_repeating_weights(&mut self) -> Result<()>;

    /// As `init_repeating_weights`, but random tokens spread evenly over the experts, and go on doing so.
    /// Random attention gives every token nearly the same output, and so the same experts, and the experts of an emulated rank
    /// give many tokens the same. Here both outputs are small.
    fn init_for_even_routing(&mut self) -> Result<()>;

    /// Those that the next step would choose for these examples. It drops the gradients, and changes no other state.
    fn chosen_experts(&mut self, examples: &[Example]) -> Result<ChosenExperts>;

    /// Takes a `step` over those examples with those choices, in FP32 on one device and with no recompute. Also returns the
    /// share of its routers' own choices that were overruled, if it has any.
    fn with_experts<T>(
        &mut self,
        chosen: (&[Example], &ChosenExperts),
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Option<f64>)>;
}

impl TrainerInternals for Trainer {
    fn with_backend(plan: &Plan, backend: Box<dyn Backend>) -> Result<Self> {
        let local = vec![Executor::new(plan.body().clone(), None, backend)?];
        Ok(Self::over(plan, Ranks::of(local)))
    }

    fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.ranks.local[0].backend
    }

    fn link(&self) -> Option<&Link> {
        self.ranks.job.as_ref()
    }

    fn init_repeating_weights(&mut self) -> Result<()> {
        self.initialise(|_| true, Some(&Normals::draw(self.seed)))?;
        self.start_run()
    }

    fn chosen_experts(&mut self, examples: &[Example]) -> Result<ChosenExperts> {
        self.note_experts(examples)
    }

    fn with_experts<T>(
        &mut self,
        chosen: (&[Example], &ChosenExperts),
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Option<f64>)> {
        self.follow_experts(chosen, step)
    }

    fn init_for_even_routing(&mut self) -> Result<()> {
        let normals = Normals::draw(self.seed);
        self.initialise(|_| true, Some(&normals))?;
        if !self.plan.body().routers.is_empty() {
            let is_small =
                |name: &str| name.ends_with("attention.o.weight") || name.ends_with("experts.down.weight");
            self.initialise(is_small, Some(&normals.times(1.0 / 256.0)))?;
            self.set_lr(1e-9)?;
        }
        self.start_run()
    }
}
