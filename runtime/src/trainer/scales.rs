//! The host's part of FP8's delayed scaling: each tensor's history of amaxes, over all ranks.

use shardwright_plan::{Body, Category, Region};

use super::{Queue, Trainer};
use crate::PlanInternals;
use crate::Result;
use crate::execute::executor::Executor;

fn region(body: &Body, stage: u32) -> Option<Region> {
    body.stages[stage as usize].regions_of(Category::Scales).next().copied()
}

impl Trainer {
    /// What each rank queues before `Prepare`.
    pub(super) fn give_scales(&self) -> impl Queue + use<> {
        let scales = self.plan.body().delayed_scales.iter();
        let given: Vec<_> =
            scales.map(|scale| self.amaxes.largest(&scale.name) * (scale.margin as f32).exp2()).collect();
        move |executor: &mut Executor| {
            let Some(Region { offset, bytes, .. }) = region(&executor.body, executor.stage) else {
                return Ok(());
            };
            let mut words = vec![0.0; bytes as usize / 4];
            let own = executor
                .body
                .delayed_scales
                .iter()
                .zip(&given)
                .filter(|(scale, _)| scale.stage == executor.stage);
            own.for_each(|(scale, &amax)| words[(scale.given - offset) as usize / 4] = amax);
            executor.write(offset, &words)
        }
    }

    /// After an update.
    pub(super) fn record_scales(&mut self) -> Result<()> {
        let body = self.plan.body().clone();
        if body.delayed_scales.is_empty() {
            return Ok(());
        }
        let parts = self.ranks.run(|executor| {
            let Some(Region { offset, bytes, .. }) = region(&body, executor.stage) else {
                return Ok(Vec::new());
            };
            let all = executor.device(|device| device.read(offset, bytes))?;
            let own = body.delayed_scales.iter().filter(|scale| scale.stage == executor.stage);
            Ok(own.flat_map(|scale| &all[(scale.seen - offset) as usize..][..4]).copied().collect())
        })?;
        // Magnitudes are ordered as their bits are.
        let seen = self.ranks.combine("the FP8 scales", parts, |parts| {
            let mut seen = vec![0; body.delayed_scales.len()];
            for (rank, part) in (0..).zip(parts) {
                let own = seen
                    .iter_mut()
                    .zip(&body.delayed_scales)
                    .filter(|(_, scale)| scale.stage == body.mesh.pipeline().index(rank));
                own.zip(part.as_chunks().0)
                    .for_each(|((most, _), &word)| *most = u32::from_le_bytes(word).max(*most));
            }
            seen.into_iter().flat_map(u32::to_le_bytes).collect()
        })?;
        for (scale, amax) in body.delayed_scales.iter().zip(crate::base::bytes::floats(&seen)) {
            self.amaxes.record(&scale.name, self.steps, amax, scale.history);
        }
        Ok(())
    }
}
