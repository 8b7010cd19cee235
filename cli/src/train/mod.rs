//! `shardwright train`: the loop of steps, and the ways in which it ends.

mod args;
mod blend;
mod eval;
mod events;
mod log;
mod progress;
mod start;
mod stop;

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use shardwright::runtime::{DataCounts, DataPosition, Error, Example, Trainer};

pub use self::args::{Args, non_negative};
pub use self::blend::Data;
use self::events::Events;
use self::log::{Log, Record};
use self::progress::Progress;
use self::start::Run;
use self::stop::Stop;
pub use self::stop::Stopped;
use crate::data_args::notice_counts;
use crate::terminal::counted;
use crate::{job, terminal};

const EARLIER_SAVE: &str = "cannot finish the save in the background";

pub fn run(args: Args, started: Instant) -> Result<()> {
    let Run { plan, mut trainer, batches, held_out, last_step } = start::start(&args)?;
    let first_step = trainer.steps();
    let mut log =
        args.log.as_deref().filter(|_| job::leads()).map(|path| Log::open(path, args.resume)).transpose()?;
    let events = args.tensorboard.as_deref().filter(|_| job::leads());
    let mut events = events.map(|folder| Events::open(folder, first_step + 1)).transpose()?;

    let stop = Stop::default();
    if args.out.is_some() {
        stop.listen()?;
    }

    let mut progress = Progress::new(first_step, last_step);
    let (mut counts, mut held_out_counts) = (DataCounts::default(), DataCounts::default());
    let (mut batches, mut position, mut skipped) = (batches.peekable(), None, 0);
    let mut step_started = Instant::now();
    // What ends the run early, once the steps before it are saved.
    let mut early_end: Option<anyhow::Error> = None;
    let goes_on = |trainer: &Trainer| last_step.is_none_or(|last| trainer.steps() < last);
    while goes_on(&trainer)
        && let Some(batch) = batches.next()
    {
        let stopped = stop.requested().filter(|_| trainer.steps() > first_step);
        let batch = match (early_end.take(), stopped) {
            (Some(error), _) => Err(error),
            (None, Some(stopped)) => Err(stopped.into()),
            (None, None) => batch.map_err(Into::into),
        };
        let Ok(batch) = on_all_ranks(&mut trainer, batch)?.map_err(|error| early_end = Some(error)) else {
            break;
        };
        let (step, broken) = match trainer.step(&batch.examples) {
            Err(Error::Bound { cause, step: Some(step) }) => (*step, Some(cause)),
            step => (step?, None),
        };
        let ended = Instant::now();
        let mut record = Record::new(&plan, &step, batch.counts, ended - step_started, ended - started);
        step_started = ended;
        counts += batch.counts;
        skipped = if record.skipped { skipped + 1 } else { 0 };

        let is_due =
            |every: Option<u64>| skipped == 0 && every.is_some_and(|n| step.update.step.is_multiple_of(n));
        if let Some(held_out) = &held_out
            && (is_due(args.eval_every) || !goes_on(&trainer) || batches.peek().is_none())
        {
            let evaluation = held_out.evaluate(&mut trainer)?;
            (record.evaluation, held_out_counts) = (Some(evaluation), evaluation.counts);
            step_started = Instant::now();
        }
        if let Some(log) = &mut log {
            record.set_memory(trainer.backend().memory()?);
            early_end = log.write(&record).err();
        }
        if let Some(events) = events.as_mut().filter(|_| !record.skipped) {
            early_end = early_end.or(events.write(&record).err());
        }
        progress.step(&record);
        for notice in &step.pass.notices {
            progress.aside(|| terminal::notice(format_args!("step {}: {notice}", record.step)));
        }
        if record.skipped {
            // A run that has not had one good step has nothing to show, however short its data.
            if skipped == args.max_skipped || (trainer.steps() == first_step && batches.peek().is_none()) {
                drop(progress);
                trainer.finish_save().context(EARLIER_SAVE)?;
                return Err(diverged(&mut trainer, &batch.examples, skipped)?);
            }
            continue;
        }
        trainer.poll_save().context(EARLIER_SAVE)?;
        position = Some(batch.position);
        if let Some(cause) = broken {
            early_end = Some(anyhow!("step {} breaks a bound: {cause}", record.step));
            break;
        }
        if let Some(out) = args.out.as_ref().filter(|_| is_due(args.save_every)) {
            save(&mut trainer, out, position.take(), args.save_in_background)?;
            step_started = Instant::now();
        }
    }
    drop(progress);
    trainer.finish_save().context(EARLIER_SAVE)?;

    notice_counts(counts, &plan);
    if held_out_counts != DataCounts::default() {
        terminal::notice("in --eval-data:");
        notice_counts(held_out_counts, &plan);
    }
    match &args.out {
        _ if trainer.steps() == first_step && early_end.is_some() => {}
        _ if trainer.steps() == first_step => terminal::notice(format_args!(
            "the run has ended already, at step {first_step}; raise --steps, --epochs or --tokens to go on"
        )),
        Some(out) => {
            if position.is_some() {
                save(&mut trainer, out, position, false)?;
            }
            terminal::status(format_args!("saved step {} in {}", trainer.steps(), out.display()));
        }
        None => terminal::notice("there is no --out, so the weights were not saved"),
    }
    early_end.map_or(Ok(()), Err)
}

/// The error of a run whose gradients are no longer finite. Its weights may be the cause, so they are not saved.
fn diverged(trainer: &mut Trainer, examples: &[Example], skipped: u64) -> Result<anyhow::Error> {
    terminal::notice("running the batch again, to find the first op at fault");
    let cause = match trainer.find_non_finite(examples)? {
        Some(fault) => format!("The first op at fault is {fault}"),
        None => "Every result was finite when the last batch ran again, so suspect the device".into(),
    };
    Ok(anyhow!(
        "step {}: the gradient was not finite on {} in a row, so the run stops without saving; \
         lower --lr, or check the weights. {cause}",
        trainer.steps() + 1,
        counted(skipped, "attempt")
    ))
}

/// A rank that cannot go on stops them all before the same step, so that they can still save together.
fn on_all_ranks<T>(trainer: &mut Trainer, here: Result<T>) -> Result<Result<T>> {
    // A signal's number, or above those, the rank that has an error.
    const ERRORS: u64 = 256;
    let reason = here.as_ref().err().map_or(0, |error| match error.downcast_ref::<Stopped>() {
        Some(stopped) => stopped.signal.into(),
        None => ERRORS + u64::from(job::rank()),
    });
    Ok(match trainer.highest(reason)? {
        highest if highest == reason || reason >= ERRORS => here,
        signal @ ..ERRORS => Err(Stopped { signal: signal as u8 }.into()),
        failed => Err(anyhow!("rank {} cannot go on; its own error says why", failed - ERRORS)),
    })
}

fn save(trainer: &mut Trainer, out: &Path, position: Option<DataPosition>, background: bool) -> Result<()> {
    trainer.finish_save().context(EARLIER_SAVE)?;
    let saved = match background {
        true => trainer.save_in_background(out, position.as_ref()),
        false => trainer.save(out, position.as_ref()),
    };
    saved.with_context(|| format!("cannot save step {}", trainer.steps()))
}
