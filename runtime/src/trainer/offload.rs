//! Leaves the device's memory to another model or a rollout engine, and comes back.

use std::ops::Range;

use shardwright_plan::{Category, Stage};

use super::{Gradients, Trainer};
use crate::Result;
use crate::execute::executor::Executor;

/// All of a stage's arena that outlives a call.
fn kept(stage: &Stage, has_gradients: bool) -> Vec<Range<u64>> {
    use Category::*;
    let lasts = |category| match category {
        Weights | ComputeWeights | Moments | Constants | Statistics | Scales | Control => true,
        // `Prepare` makes these again.
        Gradients | Quantized => has_gradients,
        Gathered | Staging | Activations | Scratch | Batch | Workspace => false,
    };
    let regions = stage
        .regions
        .iter()
        .filter(|region| region.bytes > 0 && lasts(region.category) && !stage.is_on_host(region));
    regions.map(|region| region.offset..region.offset + region.bytes).collect()
}

impl Trainer {
    /// Moves the weights, the optimizer's state and any gradients that await an update to host memory, and frees the arena.
    /// Calls that need the device are refused until [`Self::reload`].
    pub fn offload(&mut self) -> Result<()> {
        let has_gradients = self.gradients == Gradients::Pending;
        if !has_gradients {
            self.gradients = Gradients::Stale;
        }
        self.move_state("offload", true, |executor| {
            let kept = kept(&executor.body.stages[executor.stage as usize], has_gradients);
            executor.relocate(|device| device.offload(&kept))
        })
    }

    /// Undoes [`Self::offload`], after which the run goes on as if unbroken. If memory is short, nothing is lost, and either
    /// call can be made again.
    pub fn reload(&mut self) -> Result<()> {
        self.move_state("reload", false, |executor| executor.relocate(|device| device.reload()))
    }

    fn move_state(
        &mut self,
        what: &str,
        leaves: bool,
        work: impl Fn(&mut Executor) -> Result<()> + Sync,
    ) -> Result<()> {
        self.ranks.offloaded = false;
        let moved = self.ranks.each(what, work);
        self.ranks.offloaded = leaves || moved.is_err();
        moved.map(drop)
    }
}
