//! When a run saves, and its last lines, which say where.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use shardwright_runtime::{Batch, Checkpoint, DataPosition, Example, Trainer};

use super::start::Run;
use crate::terminal;

/// Without `--save-every`, a crash costs no more than this.
const INTERVAL: Duration = Duration::from_secs(30 * 60);
const EARLIER_SAVE: &str = "cannot finish the save in the background";

pub struct Saver {
    /// The place after the last finished step, and its loss, unless that step is saved.
    unsaved: Option<(DataPosition, f64)>,
    /// Of the last finished step. They show whether the weights after it are sound.
    examples: Vec<Example>,
    /// The step of the run's latest checkpoint.
    saved: Option<u64>,
    saved_at: Instant,
    /// The lowest held-out loss after a step, and that before the first.
    best_loss: Option<f64>,
    pub initial_loss: Option<f64>,
}

impl Saver {
    pub fn new(run: &Run) -> Self {
        let saved = run.output.checkpoint.as_ref().map(Checkpoint::step);
        // An unreadable checkpoint that the run has gone back from is none of its best.
        let best = saved.and_then(|_| Checkpoint::best(&run.output.folder).ok()?);
        let best_loss = best.and_then(|best| best.eval_loss());
        Self {
            unsaved: None,
            examples: Vec::new(),
            saved,
            saved_at: Instant::now(),
            best_loss,
            initial_loss: None,
        }
    }

    pub fn finished(&mut self, batch: &Batch, loss: f64) {
        self.unsaved = Some((batch.position.clone(), loss));
        // Two, since DPO takes pairs.
        self.examples = batch.examples.iter().take(2).cloned().collect();
    }

    /// Returns whether it is the run's best.
    pub fn evaluated(&mut self, trainer: &mut Trainer, loss: f64) -> bool {
        trainer.set_eval_loss(loss);
        let is_best = loss < self.best_loss.unwrap_or(f64::INFINITY);
        if is_best {
            self.best_loss = Some(loss);
        }
        is_best
    }

    pub fn is_overdue(&self, run: &Run) -> bool {
        run.settings.save_every.is_none() && self.saved_at.elapsed() > INTERVAL
    }

    pub fn save(&mut self, run: &mut Run) -> Result<()> {
        self.write(run, run.settings.save_in_background)
    }

    fn write(&mut self, run: &mut Run, in_background: bool) -> Result<()> {
        let Run { trainer, output, settings, .. } = run;
        trainer.finish_save().context(EARLIER_SAVE)?;
        let Some((position, loss)) = self.unsaved.take() else { return Ok(()) };
        settings.loss = Some(loss);
        trainer.set_run_settings(serde_json::to_value(settings)?);
        let saved = match in_background {
            true => trainer.save_in_background(&output.folder, Some(&position)),
            false => trainer.save(&output.folder, Some(&position)).map(|()| output.mark_saved()),
        };
        (self.saved, self.saved_at) = (Some(trainer.steps()), Instant::now());
        saved.with_context(|| format!("cannot save step {}", trainer.steps()))
    }

    pub fn poll(&self, run: &mut Run) -> Result<()> {
        run.trainer.poll_save().map(drop).context(EARLIER_SAVE)
    }

    /// Forgets the unsaved steps unless their weights give finite results on the last good batch.
    pub fn keep_if_sound(&mut self, trainer: &mut Trainer) -> Result<bool> {
        let is_sound = !self.examples.is_empty() && trainer.find_non_finite(&self.examples)?.is_none();
        if !is_sound {
            (self.unsaved, self.examples, self.saved) = (None, Vec::new(), None);
        }
        Ok(is_sound)
    }

    /// Saves the finished steps, however the run ended.
    pub fn finish(mut self, run: &mut Run) -> Result<()> {
        run.trainer.discard_gradients();
        self.write(run, false)?;
        let Some(step) = self.saved else { return Ok(()) };
        run.output.mark_saved();
        let folder = run.output.folder.display();
        ensure!(
            self.examples.is_empty() || run.trainer.prove_checkpoint(&self.examples)?,
            "step {step} is saved in {folder}, but its weights give no finite gradient, so the checkpoint before \
             it stays too; lower --lr"
        );
        if let Some((initial, best)) =
            self.initial_loss.zip(self.best_loss).filter(|(initial, best)| best > initial)
        {
            terminal::notice(format_args!(
                "eval_loss was {initial:.4} before training, and at best {best:.4} after"
            ));
        }
        let best = self.best_loss.and_then(|_| Checkpoint::best(&run.output.folder).ok()?);
        if let Some((best, loss)) =
            best.as_ref().filter(|best| best.step() != step).and_then(|best| Some((best, best.eval_loss()?)))
        {
            terminal::status(format_args!(
                "the lowest eval_loss, {loss:.4}, is that of {}",
                best.path().display()
            ));
        }
        terminal::status(format_args!("saved step {step} in {folder}"));
        Ok(())
    }
}
