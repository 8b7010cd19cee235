//! Saving and resuming. The leader begins and publishes a checkpoint, and every rank writes its own files in between.
//! Older checkpoints go only once the new one has given a finite step.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_plan::BaseRole;
use shardwright_plan::task::Seed;

use super::{Gradients, Trainer};
use crate::PlanInternals;
use crate::execute::background::BackgroundTask;
use crate::execute::state::{Holding, download, file_dtype};
use crate::files::checksum::Files;
use crate::files::history::Lineage;
use crate::files::store::{self, Pending};
use crate::files::tensors::StoredTensor;
use crate::weights::checkpoint::{self, Contents, Progress, Record, Writing};
use crate::{Checkpoint, DataPosition, Error, Example, ModelFolder, OutputLock, Result, keep_input};

/// A run that saves each step in a new folder must not run out of open files.
const MOST_LOCKS: usize = 16;

/// What a trainer knows of the folders that it saves into.
#[derive(Default)]
pub(super) struct Output {
    lineage: Lineage,
    /// In the leader, the last used at the end.
    locks: Vec<OutputLock>,
    /// The folders that the weights were loaded from.
    pub(super) inputs: Vec<PathBuf>,
    /// The step of the latest checkpoint, until it has given a finite step.
    unproven: Option<u64>,
    /// With its step.
    eval_loss: Option<(u64, f64)>,
    settings: Option<Value>,
}

impl Output {
    pub(super) fn start_another_run(&mut self) {
        (self.lineage, self.unproven, self.eval_loss) = Default::default();
    }
}

/// A checkpoint that has yet to be published.
pub(super) struct Save {
    /// In the leader.
    pending: Option<Pending>,
    record: Record,
}

pub(super) enum Background {
    /// Fields drop in order, so the writing ends before its folder is removed.
    Writing(Writing, Box<Save>),
    /// The superseded checkpoints, whose large files take a while to go.
    Removing(BackgroundTask<()>),
}

impl Trainer {
    /// How many of the run's latest checkpoints stay in a folder, besides the best; 1 by default.
    pub fn set_keep(&mut self, checkpoints: NonZeroU64) {
        self.overrides.keep = Some(checkpoints.get());
    }

    /// The held-out loss of the present weights, for a save of this step. The run's checkpoint with the lowest is never
    /// removed, and [`Checkpoint::best`] finds it.
    pub fn set_eval_loss(&mut self, loss: f64) {
        self.output.eval_loss = loss.is_finite().then_some((self.steps, loss));
    }

    /// The caller's own record of the run, for [`Checkpoint::run_settings`]. A resumed run keeps the saved one otherwise.
    pub fn set_run_settings(&mut self, settings: Value) {
        self.output.settings = Some(settings);
    }

    /// Checks that [`Self::save`] could write to `folder`, creates it, and [locks](OutputLock) it for the trainer's life:
    /// call this before training, once the weights are in place. With `replace`, this run's first checkpoint replaces
    /// all that other runs left there.
    pub fn prepare_output(&mut self, folder: impl AsRef<Path>, replace: bool) -> Result<()> {
        self.begin_checkpoint(folder.as_ref(), replace).map(drop)
    }

    /// Writes a checkpoint into `folder`, atomically. Other files in the folder are left alone. The processes of a job
    /// each write their own shards, so all must see the same folder; if any fails, all get its error.
    ///
    /// This run's earlier checkpoints there are removed, as [`Self::set_keep`] allows, once this one has given a finite
    /// step: by the first save, [`Self::poll_save`] or [`Self::finish_save`] after that, or by [`Self::prove_checkpoint`].
    pub fn save(&mut self, folder: impl AsRef<Path>, data: Option<&DataPosition>) -> Result<()> {
        let (save, partial) = self.begin_save(folder.as_ref(), data)?;
        let files = checkpoint::write_tensors(&mut self.ranks, self.plan.body(), &self.origin, &partial)?;
        self.publish(save, files)
    }

    /// Gets the host memory for [`Self::save_in_background`] now, so that a shortage shows early and the first save is as
    /// quick as the rest. The trainer keeps it.
    pub fn prepare_background_saves(&mut self) -> Result<()> {
        Writing::reserve(&mut self.ranks, self.plan.body(), &self.origin)
    }

    /// As [`Self::save`], but returns once the state is copied to host memory, and a thread then writes the files.
    /// The checkpoint appears with [`Self::poll_save`] or [`Self::finish_save`], or when another save begins.
    /// Dropping the trainer before that abandons it.
    pub fn save_in_background(
        &mut self,
        folder: impl AsRef<Path>,
        data: Option<&DataPosition>,
    ) -> Result<()> {
        let (save, partial) = self.begin_save(folder.as_ref(), data)?;
        let writing = Writing::start(&mut self.ranks, self.plan.body(), &self.origin, partial)?;
        self.background = Some(Background::Writing(writing, Box::new(save)));
        Ok(())
    }

    /// Publishes a background save if every rank's files are written, and starts to remove the checkpoints that may now
    /// go. Returns whether no such work is left in progress.
    pub fn poll_save(&mut self) -> Result<bool> {
        let done = match &self.background {
            None if !self.is_proven() => return Ok(true),
            None => true,
            Some(Background::Writing(writing, _)) => writing.is_done(),
            Some(Background::Removing(removing)) => removing.is_done(),
        };
        if self.highest((!done).into())? == 0 {
            self.advance_save()?;
        }
        Ok(self.background.is_none() && !self.is_proven())
    }

    /// Waits for a background save, if there is one, publishes it, and removes the checkpoints that may now go.
    pub fn finish_save(&mut self) -> Result<()> {
        while self.background.is_some() || self.is_proven() {
            self.advance_save()?;
        }
        Ok(())
    }

    /// Ends a run whose last act was to save. If a forward and backward pass on `examples` is finite, the checkpoints that
    /// the last one supersedes are removed; if not, they stay and the answer is false. The weights do not change.
    pub fn prove_checkpoint(&mut self, examples: &[Example]) -> Result<bool> {
        self.finish_save()?;
        if self.output.unproven.is_none() {
            return Ok(true);
        }
        self.require_no_gradients()?;
        let finite = match self.plan.body().task.seed {
            Seed::None | Seed::Caller => {
                self.score(examples)?.iter().flatten().all(|score| score.is_finite())
            }
            Seed::TokenMean | Seed::SequenceMean | Seed::Sum | Seed::Dpo { .. } => {
                let finite = match self.forward_backward(examples) {
                    Ok(_) | Err(Error::Bound { .. }) => self.gradients_are_finite(),
                    Err(error) => Err(error),
                };
                self.discard_gradients();
                finite?
            }
        };
        if finite {
            self.remove_superseded()?;
        }
        self.finish_save().map(|()| finite)
    }

    /// An update is skipped where their squares do not sum to a finite FP32 number.
    fn gradients_are_finite(&mut self) -> Result<bool> {
        let body = self.plan.body();
        let sums = self.ranks.each("check the gradients", |executor| {
            let (mut sum, mut values) = (0.0, Vec::new());
            for parameter in &body.state.parameters {
                let Some(held) = Holding::kept(body, parameter, BaseRole::Gradients, executor.rank) else {
                    continue;
                };
                download(executor, parameter, &held, |bytes| {
                    values.resize(bytes.len() / held.dtype.bytes() as usize, 0.0);
                    StoredTensor { dtype: file_dtype(held.dtype), shape: &[], bytes }.read(0, &mut values);
                    sum += values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
                    Ok(())
                })?;
            }
            Ok(sum)
        })?;
        let finite = (sums.iter().sum::<f64>() as f32).is_finite();
        Ok(self.highest((!finite).into())? == 0)
    }

    /// Only an update with a finite gradient counts as a step.
    fn is_proven(&self) -> bool {
        self.output.unproven.is_some_and(|saved| self.steps > saved)
    }

    fn advance_save(&mut self) -> Result<()> {
        match self.background.take() {
            None => self.remove_superseded(),
            Some(Background::Writing(writing, save)) => {
                let files = writing.finish(&self.ranks)?;
                self.publish(*save, files)
            }
            Some(Background::Removing(removing)) => removing.finish(&self.ranks),
        }
    }

    pub(super) fn remove_superseded(&mut self) -> Result<()> {
        let Output { lineage, locks, unproven, .. } = &mut self.output;
        *unproven = None;
        let held = |folder: &Path| locks.iter().any(|lock| lock.folder() == folder);
        let superseded = lineage.settle(self.overrides.keep.unwrap_or(1), held);
        let remove = move || superseded?.iter().try_for_each(|path| store::remove(path));
        self.background = Some(Background::Removing(BackgroundTask::start(
            &self.ranks,
            "remove older checkpoints",
            remove,
        )?));
        Ok(())
    }

    fn begin_checkpoint(&mut self, folder: &Path, replace: bool) -> Result<(Option<Pending>, PathBuf)> {
        self.finish_save()?;
        let Output { lineage, locks, inputs, .. } = &mut self.output;
        let begin = || {
            inputs.iter().try_for_each(|input| keep_input(folder, input))?;
            self.origin.keep_base(folder)?;
            let lock = OutputLock::take(folder)?;
            if replace {
                lineage.force(lock.folder());
            }
            let pending = Pending::begin(&lock, lineage)?;
            locks.retain(|held| held.folder() != lock.folder());
            locks.drain(..locks.len().saturating_sub(MOST_LOCKS - 1));
            locks.push(lock);
            Ok(pending)
        };
        let pending = self.ranks.leads().then(begin).transpose();
        checkpoint::share(&self.ranks, folder, pending)
    }

    fn require_no_gradients(&self) -> Result<()> {
        let cause = "a checkpoint holds no gradients; call `optimizer_step` or `discard_gradients` first";
        if self.gradients == Gradients::Pending { Err(Error::Request(cause.into())) } else { Ok(()) }
    }

    fn begin_save(&mut self, folder: &Path, data: Option<&DataPosition>) -> Result<(Save, PathBuf)> {
        self.require_weights()?;
        self.require_no_gradients()?;
        let (pending, partial) = self.begin_checkpoint(folder, false)?;
        let progress = Progress {
            step: self.steps,
            seed: self.seed,
            overrides: self.overrides,
            amaxes: self.amaxes.clone(),
            data: data.cloned(),
        };
        let record = Record {
            progress,
            origin: self.origin.clone(),
            settings: self.output.settings.clone(),
            eval_loss: self.output.eval_loss.filter(|&(step, _)| step == self.steps).map(|(_, loss)| loss),
        };
        Ok((Save { pending, record }, partial))
    }

    fn publish(&mut self, Save { pending, record }: Save, files: Files) -> Result<()> {
        let step = record.progress.step;
        let published = pending.map_or(Ok(()), |pending| {
            let companions = self.carried();
            checkpoint::publish(pending, files, &self.plan, record, companions, &mut self.output.lineage)
        });
        self.ranks.agree("publish the checkpoint", || 0, published)?;
        self.output.unproven = Some(step);
        Ok(())
    }

    /// Goes on from a checkpoint, which need not be its run's latest: its weights, optimizer state, step and seed, and
    /// those of its overrides that this trainer has not set. [`Checkpoint::data_position`] says where the data goes on.
    /// A plan whose model has other maths is refused, unless [`Self::allow_model_change`] was called.
    pub fn resume(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.finish_save()?;
        let path = checkpoint.path();
        let open =
            || Ok((ModelFolder::open(path)?.companions()?, path.canonicalize().map_err(Error::io(path))?));
        let (companions, path) = self.ranks.agree("resume", || 0, open())?;
        let (_, origin) =
            checkpoint.restore(&mut self.ranks, &self.plan, Contents::Everything, &self.loading)?;
        let progress = checkpoint.progress();
        (self.steps, self.seed, self.companions, self.origin) =
            (progress.step, progress.seed, companions, origin);
        self.amaxes = progress.amaxes.clone();
        self.overrides = self.overrides.or(progress.overrides);
        (self.has_weights, self.gradients) = (true, Gradients::Stale);
        let output = &mut self.output;
        checkpoint.hand_on(&path, &mut output.lineage);
        output.settings = output.settings.take().or(checkpoint.run_settings().cloned());
        output.eval_loss = checkpoint.eval_loss().map(|loss| (progress.step, loss));
        (output.inputs, output.unproven) = (Vec::new(), Some(progress.step));
        Ok(())
    }
}
