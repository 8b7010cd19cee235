//! What a trainer keeps for generation.

use std::sync::Arc;

use shardwright_plan::Sampler;

use super::Trainer;
use crate::Result;
use crate::base::random::Key;

#[derive(Default)]
pub(super) struct Sampling {
    /// Once the devices have it.
    plan: Option<Arc<Sampler>>,
    /// A step, and the requests without a seed since then.
    unseeded: (u64, u64),
}

impl Trainer {
    pub(crate) fn sampler_plan(&mut self) -> Result<Arc<Sampler>> {
        self.require_weights()?;
        if let Some(plan) = &self.sampling.plan {
            return Ok(plan.clone());
        }
        let plan = self.ranks.agree("compile the sampler", || 0, self.plan.sampler())?;
        let body = Arc::new(plan.body.clone());
        self.ranks.run(|executor| executor.device(|device| device.extend(body.clone())))?;
        Ok(self.sampling.plan.insert(Arc::new(plan)).clone())
    }

    /// A new one each time. A resumed run has those that it would have had.
    pub(crate) fn next_seed(&mut self) -> u64 {
        let (step, count) = self.sampling.unseeded;
        let count = if step == self.steps { count } else { 0 };
        self.sampling.unseeded = (self.steps, count + 1);
        Key::new(self.seed, "requests").child(self.steps).bits(count)
    }

    /// The tokens at which the model's own files end generation.
    pub(crate) fn end_ids(&self) -> Vec<u32> {
        [self.companions.end_ids(), self.tokenizer_changes.end_ids()].concat()
    }
}
