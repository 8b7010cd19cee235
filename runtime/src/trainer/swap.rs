//! Several models on one frozen base. One at a time is on the device, and the others wait in host memory or on disk.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;
use shardwright_plan::{Category, Stage};

use super::accumulate::Accumulation;
use super::routers::Tally;
use super::{Gradients, Trainer};
use crate::execute::amaxes::Amaxes;
use crate::weights::checkpoint::Contents;
use crate::{Checkpoint, Error, Result};

/// For each of this process's ranks, some runs of its arena.
struct Copies(Vec<Vec<(u64, Vec<u8>)>>);

/// The parameters that train, such as a LoRA's adapters.
pub struct TrainedWeights(Copies);

/// The moments, the count of steps, and any gradients that await an update.
pub struct OptimizerState {
    copies: Copies,
    steps: u64,
    is_pending: bool,
    accumulation: Accumulation,
    tallies: Vec<Tally>,
    amaxes: Amaxes,
}

fn weights(stage: &Stage) -> Vec<Range<u64>> {
    let places = stage.buckets.iter().filter(|bucket| bucket.training.is_some()).flat_map(|bucket| {
        [bucket.weight].into_iter().chain(bucket.compute).map(|place| (place, bucket.held(place, 0).end))
    });
    places.map(|(place, elements)| place.offset..place.offset + elements * place.dtype.bytes()).collect()
}

fn state(stage: &Stage, is_pending: bool) -> Vec<Range<u64>> {
    use Category::*;
    let categories =
        if is_pending { &[Moments, Gradients, Quantized, Statistics, Scales][..] } else { &[Moments] };
    let regions =
        stage.regions.iter().filter(|region| region.bytes > 0 && categories.contains(&region.category));
    regions.map(|region| region.offset..region.offset + region.bytes).collect()
}

impl TrainedWeights {
    /// In this process.
    pub fn bytes(&self) -> u64 {
        self.0.0.iter().flatten().map(|(_, bytes)| bytes.len() as u64).sum()
    }
}

impl Trainer {
    fn copy_out(&mut self, ranges: impl Fn(&Stage) -> Vec<Range<u64>> + Sync) -> Result<Copies> {
        self.require_weights()?;
        let copies = self.ranks.each("copy the state", |executor| {
            let own = ranges(&executor.body.stages[executor.stage as usize]).into_iter();
            own.map(|at| Ok((at.start, executor.device(|device| device.read(at.start, at.end - at.start))?)))
                .collect()
        });
        copies.map(Copies)
    }

    fn copy_in(&mut self, copies: &Copies, ranges: impl Fn(&Stage) -> Vec<Range<u64>>) -> Result<()> {
        self.require_weights()?;
        let local = &self.ranks.local;
        let fits = local.iter().zip(&copies.0).all(|(executor, own)| {
            let held = own.iter().map(|(offset, bytes)| *offset..offset + bytes.len() as u64);
            held.eq(ranges(&executor.body.stages[executor.stage as usize]))
        });
        if !fits || local.len() != copies.0.len() {
            return Err(Error::Request("this state was copied from a trainer of another plan".into()));
        }
        let first = local[0].rank;
        self.ranks.each("restore the state", |executor| {
            let own = &copies.0[(executor.rank - first) as usize];
            own.iter().try_for_each(|(offset, bytes)| executor.write(*offset, bytes))?;
            executor.finish()
        })?;
        Ok(())
    }

    pub fn trained_weights(&mut self) -> Result<TrainedWeights> {
        self.copy_out(weights).map(TrainedWeights)
    }

    /// Leaves the optimizer's state and any gradients, so that another model can score or sample between two passes.
    pub fn set_trained_weights(&mut self, trained: &TrainedWeights) -> Result<()> {
        self.ready_for_weights().and_then(|()| self.copy_in(&trained.0, weights))
    }

    /// Leaves a fresh optimizer, at step 0.
    pub fn take_optimizer(&mut self) -> Result<OptimizerState> {
        let is_pending = self.gradients == Gradients::Pending;
        let copies = self.copy_out(|stage| state(stage, is_pending))?;
        self.ranks.each("clear the moments", |executor| executor.fill(Category::Moments, 0))?;
        self.gradients = Gradients::Stale;
        Ok(OptimizerState {
            copies,
            is_pending,
            steps: std::mem::take(&mut self.steps),
            accumulation: std::mem::take(&mut self.accumulation),
            tallies: std::mem::take(&mut self.tallies),
            amaxes: std::mem::take(&mut self.amaxes),
        })
    }

    /// Undoes [`Self::take_optimizer`]. The present state is lost.
    pub fn set_optimizer(&mut self, own: OptimizerState) -> Result<()> {
        self.copy_in(&own.copies, |stage| state(stage, own.is_pending))?;
        self.gradients = if own.is_pending { Gradients::Pending } else { Gradients::Stale };
        (self.steps, self.accumulation, self.tallies, self.amaxes) =
            (own.steps, own.accumulation, own.tallies, own.amaxes);
        Ok(())
    }

    /// Saves a checkpoint that belongs to no run, in place of any in `folder`. Gradients that await an update are kept, and
    /// not saved. `settings` are for [`Checkpoint::run_settings`].
    pub fn save_alone(&mut self, folder: &Path, settings: Value) -> Result<()> {
        self.finish_save()?;
        let (output, gradients) = (std::mem::take(&mut self.output), self.gradients);
        (self.output.inputs, self.gradients) = (output.inputs.clone(), Gradients::Stale);
        self.set_run_settings(settings);
        let saved = self.prepare_output(folder, true).and_then(|()| self.save(folder, None));
        let saved = saved.and_then(|()| self.remove_superseded()).and_then(|()| self.finish_save());
        (self.output, self.gradients) = (output, gradients);
        saved
    }

    /// Loads the parameters that train, and with `optimizer` their moments and the step, from a checkpoint whose frozen
    /// ones are this trainer's. If it is refused, nothing changes.
    pub fn load_trained(&mut self, checkpoint: &Checkpoint, optimizer: bool) -> Result<()> {
        self.require_weights().and_then(|()| self.ready_for_weights())?;
        let contents = if optimizer { Contents::Everything } else { Contents::Weights };
        checkpoint.restore_trained(&mut self.ranks, &self.plan, contents, &self.origin)?;
        if optimizer {
            (self.steps, self.gradients) = (checkpoint.step(), Gradients::Stale);
        }
        Ok(())
    }
}
