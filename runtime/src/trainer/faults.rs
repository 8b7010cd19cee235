//! Steps whose gradient is not finite: they change nothing, and can be run again to find the cause.

use shardwright_plan::Category;

use super::{Gradients, Trainer};
use crate::Update;
use crate::device::watch::Watch;
use crate::device::watch::faults::{Fault, FaultSearch};
use crate::{Example, Result};

impl Trainer {
    /// The host's part of an update that the device has made, or skipped.
    pub(super) fn end_update(&mut self, update: Update) -> Result<()> {
        self.gradients = Gradients::Applied;
        if update.skipped {
            return Ok(());
        }
        self.steps = update.step;
        self.record_scales()?;
        self.balance_routers()
    }

    /// Each rank's watch after `work`.
    pub(super) fn watching<T>(
        &mut self,
        start: impl Fn() -> Watch + Sync,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Vec<Option<Watch>>)> {
        self.ranks.each("watch the ops", |executor| executor.device(|device| device.watch(Some(start()))))?;
        let outcome = work(self);
        let watches =
            self.ranks.each("end the watch", |executor| executor.device(|device| device.watch(None)));
        Ok((outcome?, watches?))
    }

    /// Runs a step on `examples` with each op's results checked, and describes the first op that writes a NaN or an
    /// infinity, if any does. It drops the gradients, and changes no other state. It takes many times a step's time.
    pub fn find_non_finite(&mut self, examples: &[Example]) -> Result<Option<String>> {
        use Category::{Activations, Batch, Control, Gathered, Scratch, Staging};
        self.require_weights()?;
        self.discard_gradients();
        let poison = self.ranks.local[0].poison;
        self.set_poison(false);
        self.ranks.each("clear the dead memory", |executor| {
            // What the last step left there would hide the same values when they are written again.
            [Activations, Batch, Control, Gathered, Scratch, Staging]
                .into_iter()
                .try_for_each(|dead| executor.fill(dead, 0))
        })?;
        let watched =
            self.watching(|| Watch::Faults(FaultSearch::default()), |trainer| trainer.step(examples));
        self.discard_gradients();
        self.set_poison(poison);
        let (_, watches) = watched?;

        // Parts sort by how likely they are to be the source.
        let part = |watch: Option<Watch>| match watch {
            Some(Watch::Faults(FaultSearch { ops, fault: Some(Fault { inherited, description }) })) => {
                [&[u8::from(inherited)][..], &ops.to_be_bytes(), description.as_bytes()].concat()
            }
            _ => Vec::new(),
        };
        let first =
            self.ranks.combine("the first fault", watches.into_iter().map(part).collect(), |parts| {
                let faults = parts
                    .iter()
                    .enumerate()
                    .filter_map(|(rank, part)| Some((part.split_at_checked(9)?, rank)));
                let Some(((_, description), rank)) = faults.min_by_key(|&((order, _), rank)| (order, rank))
                else {
                    return Vec::new();
                };
                let place = if parts.len() > 1 { format!(" (on rank {rank})") } else { String::new() };
                [description, place.as_bytes()].concat()
            })?;
        Ok((!first.is_empty()).then(|| String::from_utf8_lossy(&first).into()))
    }
}
