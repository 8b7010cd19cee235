//! `shardwright train`: the loop of steps, and the ways in which it ends.

mod args;
mod blend;
pub mod eval;
mod events;
pub mod header;
mod inherit;
mod log;
pub mod output;
mod progress;
pub mod rate;
pub mod references;
mod samples;
mod saver;
mod settings;
pub mod sizes;
pub mod start;
mod stop;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use shardwright_runtime::{Batch, Batches, Error, Example, Trainer, TrainerInternals};

pub use self::args::{Args, non_negative};
pub use self::blend::Data;
use self::eval::Evaluation;
use self::events::Events;
use self::log::{Log, Record};
use self::progress::Progress;
use self::saver::Saver;
use self::start::Run;
pub use self::stop::{Stop, Stopped};
use crate::terminal::counted;
use crate::{rank, terminal};

/// `words` are the command's own, after `train`. Returns the run's folder.
pub fn run(args: Args, words: &[OsString], started: Instant, stop: &Stop) -> Result<PathBuf> {
    let (mut run, batches) = start::start(&args, words)?;
    stop.check()?;
    let first_step = run.trainer.steps();
    if rank::leads() && first_step == 0 && (args.log.is_some() || args.tensorboard.is_some()) {
        run.output.mark_started()?;
    }
    let (log, events) = (args.log.as_deref(), args.tensorboard.as_deref());
    let mut reports = Reports {
        log: log.filter(|_| rank::leads()).map(|path| Log::open(path, run.logged)).transpose()?,
        events: events
            .filter(|_| rank::leads())
            .map(|path| Events::open(path, first_step + 1))
            .transpose()?,
        progress: Progress::new(first_step, run.length),
        started,
    };
    let mut saver = Saver::new(&run);
    let early_end = steps(&mut run, batches, &mut saver, &mut reports, stop);
    drop(reports);
    let early_end = match early_end? {
        Some(End::Diverged(examples, attempts)) => {
            Some(diverged(&mut run.trainer, &mut saver, &examples, attempts)?)
        }
        Some(End::Early(error)) => Some(error),
        None if run.trainer.steps() == first_step => {
            terminal::notice(format_args!(
                "the run has ended already, at step {first_step}; to go on, add --resume --out {} and raise \
                 --steps, --epochs or --tokens; to start again, add --force",
                run.output.folder.display()
            ));
            None
        }
        None => None,
    };
    early_end.iter().filter_map(|error| error.downcast_ref::<Stopped>()).for_each(terminal::notice);
    match (saver.finish(&mut run), early_end) {
        (Err(unsaved), Some(error)) if !error.is::<Stopped>() => Err(unsaved.context(format!("{error:#}"))),
        (saved, early_end) => saved.and(early_end.map_or(Ok(run.output.folder), Err)),
    }
}

/// What ends a run early, and leaves a trainer that can still save.
enum End {
    Early(anyhow::Error),
    /// With the last batch, and the attempts in a row.
    Diverged(Vec<Example>, u64),
}

struct Reports {
    log: Option<Log>,
    events: Option<Events>,
    progress: Progress,
    started: Instant,
}

impl Reports {
    fn write(&mut self, record: &mut Record, trainer: &mut Trainer) -> Result<()> {
        if let Some(log) = &mut self.log {
            record.set_memory(trainer.backend().memory()?);
            log.write(record)?;
        }
        self.events.iter_mut().filter(|_| !record.skipped).try_for_each(|events| events.write(record))
    }
}

impl Run {
    fn goes_on(&self) -> bool {
        self.last_step.is_none_or(|last| self.trainer.steps() < last)
    }

    fn evaluate(&mut self) -> Result<Option<Evaluation>> {
        let evaluate = |held_out: &eval::HeldOut| {
            held_out.evaluate(&mut self.trainer, &self.plan, self.references.as_ref())
        };
        self.held_out.as_ref().map(evaluate).transpose().context("--eval-data")
    }

    fn print_samples(&mut self, progress: &Progress) -> Result<()> {
        let lines = self.samples.as_ref().map(|samples| samples.take(&mut self.trainer)).transpose();
        lines.context("--sample-data")?.inspect(|lines| progress.aside(|| terminal::status(lines)));
        Ok(())
    }

    fn complete(&self, mut batch: Batch) -> Result<Batch> {
        if let Some(references) = &self.references {
            batch.examples = references.attach(batch.examples)?;
        }
        Ok(batch)
    }
}

/// An error here is one of the device or the job, after which nothing can be saved.
fn steps(
    run: &mut Run,
    batches: Batches,
    saver: &mut Saver,
    reports: &mut Reports,
    stop: &Stop,
) -> Result<Option<End>> {
    let first_step = run.trainer.steps();
    let mut initial = if first_step == 0 { run.evaluate()? } else { None };
    if let Some(initial) = &initial {
        reports.progress.evaluation(0, initial);
        reports.events.iter_mut().try_for_each(|events| events.write_scalars(0, &initial.keys("eval_")))?;
        saver.initial_loss = Some(initial.loss);
    }
    run.print_samples(&reports.progress)?;
    stop.listen()?;
    let (mut batches, mut skipped, mut step_started) = (batches.peekable(), 0, Instant::now());
    // This rank's own, of which the others hear before the next step.
    let mut fault: Option<anyhow::Error> = None;
    while run.goes_on()
        && let Some(batch) = batches.next()
    {
        let stopped = stop.requested().filter(|_| run.trainer.steps() > first_step);
        let batch = match fault.take().or(stopped.map(Into::into)) {
            Some(error) => Err(error),
            None => batch.map_err(Into::into).and_then(|batch| run.complete(batch)),
        };
        let is_overdue = saver.is_overdue(run);
        let (batch, is_overdue) = match stop::agree(&mut run.trainer, batch, is_overdue)? {
            Ok(agreed) => agreed,
            Err(error) => return Ok(Some(End::Early(error))),
        };
        if is_overdue && skipped == 0 {
            saver.save(run)?;
            step_started = Instant::now();
        }
        let (step, broken) = match run.trainer.step(&batch.examples) {
            Ok(step) => (step, None),
            Err(Error::Bound { cause, step: Some(step) }) => (*step, Some(cause)),
            Err(error) => return savable(error.into()),
        };
        let ended = Instant::now();
        let mut record =
            Record::new(&run.plan, &step, batch.counts, ended - step_started, ended - reports.started);
        record.evaluations.extend(initial.take().iter().flat_map(|initial| initial.keys("initial_eval_")));
        reports.progress.step(&record);
        let notices = step.pass.notices.iter().map(ToString::to_string);
        let passed_over =
            batch.skipped.iter().filter(|_| !run.length.is_exact).map(|bad| format!("passed over {bad}"));
        for notice in notices.chain(passed_over) {
            reports.progress.aside(|| terminal::notice(format_args!("step {}: {notice}", record.step)));
        }
        let is_last = !run.goes_on() || batches.peek().is_none();
        skipped = if record.skipped { skipped + 1 } else { 0 };
        let is_due =
            |every: Option<u64>| skipped == 0 && every.is_some_and(|n| record.step.is_multiple_of(n));
        let (saves, evaluates) =
            (is_due(run.settings.save_every), is_due(run.settings.eval_every) || is_last);
        let samples =
            is_due(run.samples.as_ref().and_then(|samples| samples.every)) || (is_last && skipped == 0);
        if !record.skipped {
            saver.finished(&batch, record.loss);
        }

        let evaluation =
            if evaluates && run.trainer.steps() > first_step { run.evaluate() } else { Ok(None) };
        let mut is_best = false;
        if let Ok(Some(evaluation)) = &evaluation {
            reports.progress.evaluation(run.trainer.steps(), evaluation);
            record.evaluations.extend(evaluation.keys("eval_"));
            is_best = saver.evaluated(&mut run.trainer, evaluation.loss);
        }
        fault = reports.write(&mut record, &mut run.trainer).err();
        if let Err(error) = evaluation {
            return savable(error);
        }
        // A run that has not had one good step has nothing to show, however short its data.
        if skipped == run.settings.max_skipped() || (is_last && run.trainer.steps() == first_step) {
            return Ok(Some(End::Diverged(batch.examples, skipped)));
        }
        if let Some(cause) = broken {
            return Ok(Some(End::Early(anyhow!("step {} breaks a bound: {cause}", record.step))));
        }
        if samples && let Err(error) = run.print_samples(&reports.progress) {
            return savable(error);
        }
        saver.poll(run)?;
        if (saves || is_best) && !is_last {
            saver.save(run)?;
        }
        step_started = if saves || evaluates || samples { Instant::now() } else { ended };
    }
    Ok(fault.map(End::Early))
}

fn savable(error: anyhow::Error) -> Result<Option<End>> {
    match error.downcast_ref() {
        Some(Error::Device(_) | Error::DeviceUnavailable(_) | Error::Job(_)) => Err(error),
        _ => Ok(Some(End::Early(error))),
    }
}

/// The error of a run whose gradients are no longer finite. Its steps are saved only if the weights are not the cause.
fn diverged(
    trainer: &mut Trainer,
    saver: &mut Saver,
    examples: &[Example],
    skipped: u64,
) -> Result<anyhow::Error> {
    terminal::notice("running the batch again, to find the first op at fault");
    let cause = match trainer.find_non_finite(examples)? {
        Some(fault) => format!("The first op at fault is {fault}"),
        None => "Every result was finite when the last batch ran again, so suspect the device".into(),
    };
    let advice = match saver.keep_if_sound(trainer)? {
        true => "; the weights still serve the last good batch, so check the data",
        false => " without saving; lower --lr, or check the weights",
    };
    Ok(anyhow!(
        "step {}: the gradient was not finite on {} in a row, so the run stops{advice}. {cause}",
        trainer.steps() + 1,
        counted(skipped, "attempt")
    ))
}
