//! All that comes before the first step. What can be refused is refused here, before any file changes.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use shardwright::runtime::{Batches, Checkpoint, ModelFolder, Plan, Trainer};
use shardwright_plan::Decay;
use shardwright_plan::task::Seed;

use super::Args;
use super::blend::Data;
use super::eval::HeldOut;
use super::events::Events;
use crate::{files, job, terminal};

pub struct Run {
    pub plan: Plan,
    pub trainer: Trainer,
    pub batches: Batches,
    pub held_out: Option<HeldOut>,
    /// `None` if the data alone ends the run.
    pub last_step: Option<u64>,
}

pub fn start(args: &Args) -> Result<Run> {
    let (inputs, data) = (&args.inputs, Data::new(&args.data)?);
    let (plan, rendezvous) = inputs.start()?;
    let role = &plan.envelope().layout.role;
    match plan.body().task.seed {
        Seed::None => {
            bail!("the role `{role}` has `loss = none`, so its plan only scores; compile another role")
        }
        Seed::Caller => bail!(
            "the role `{role}` has `loss = custom`, whose gradients come through the library's `backward`"
        ),
        Seed::TokenMean | Seed::SequenceMean | Seed::Dpo { .. } => {}
    }
    ensure!(
        args.eval_data.is_none() || !plan.is_critic(),
        "--eval-data reports cross-entropy, which a value head has none of; use `score`"
    );
    let schedule = &plan.body().optimizer.schedule;
    let last_step = args.steps.or(schedule.total_steps.filter(|_| args.epochs.or(args.tokens).is_none()));
    let checkpoint = args.out.as_deref().map(|out| checkpoint_to_resume(args, out)).transpose()?.flatten();
    let checkpoint = checkpoint.as_ref();
    check_outputs(args, &data)?;

    let mut folders = inputs.folders()?;
    let seed = checkpoint.map(Checkpoint::seed).or(inputs.seed).unwrap_or(0);
    let mut options = inputs.reading.data_options();
    if !args.no_shuffle {
        options = options.shuffle(seed);
    }
    if let Some(epochs) = args.epochs.or(last_step.or(args.tokens).is_none().then_some(1)) {
        options = options.epochs(epochs);
    }
    if let Some(tokens) = args.tokens {
        options = options.tokens(tokens);
    }
    if let Some(checkpoint) = checkpoint {
        folders.weights = Some(ModelFolder::open(checkpoint.path())?);
    }
    let needs_length = schedule.decay != Decay::Constant && args.steps.or(schedule.total_steps).is_none();
    let (mut trainer, (batches, length, held_out)) = inputs.open_device_during(&plan, rendezvous, || {
        let dataset = folders.with_tokenizer(options, |options| data.open(&plan, options))?;
        let batches = dataset.clone().batches(checkpoint.and_then(Checkpoint::data_position))?;
        let held_out = args.eval_data.as_ref().map(|path| {
            let data = folders.dataset(path, &plan, inputs.reading.data_options().only_scored())?;
            let held_out = HeldOut { data, documents: args.eval_examples.map_or(usize::MAX, usize::from) };
            held_out.check().map(|()| held_out)
        });
        let held_out = held_out.transpose()?;
        if !needs_length {
            return Ok((batches, last_step, held_out));
        }
        terminal::notice(
            "counting the run's steps, over which the learning rate decays; --steps saves this pass",
        );
        let steps = dataset.batches(None)?.try_fold(0, |steps, batch| batch.map(|_| steps + 1))?;
        Ok((batches, Some(steps), held_out))
    })?;

    args.lr.map(|lr| trainer.set_lr(lr)).transpose().context("--lr")?;
    args.weight_decay.map(|decay| trainer.set_weight_decay(decay)).transpose().context("--weight-decay")?;
    args.clip.map(|norm| trainer.set_clip(norm)).transpose().context("--clip")?;
    if let Some(checkpoints) = args.keep {
        trainer.set_keep(checkpoints);
    }
    if let Some(steps) = length {
        trainer.set_run_length(steps);
    }
    match checkpoint {
        Some(checkpoint) => {
            trainer.resume(checkpoint)?;
            let instead = match (&inputs.weights, &inputs.adapter) {
                (_, Some(_)) => ", whose weights replace --adapter and its base",
                (Some(_), None) => ", whose weights replace --weights",
                (None, None) => "",
            };
            terminal::notice(format_args!("resuming from {}{instead}", checkpoint.path().display()));
        }
        None => {
            folders.notice_random_weights(seed);
            folders.give_weights(&mut trainer, seed)?;
        }
    }
    if let Some(out) = &args.out {
        folders.tokenizer.as_ref().map(|folder| trainer.set_tokenizer_files(folder)).transpose()?;
        trainer.prepare_output(out, args.force)?;
        args.save_in_background.then(|| trainer.prepare_background_saves()).transpose()?;
    }
    Ok(Run { plan, trainer, batches, held_out, last_step })
}

/// Rank 0 writes these, and opens them only once all ranks have started.
fn check_outputs(args: &Args, data: &Data) -> Result<()> {
    let may_exist = args.force || args.resume || !job::leads();
    if let Some(log) = &args.log {
        let others = args.eval_data.as_deref().into_iter().chain([args.inputs.plan.as_path()]);
        files::keep_inputs(log, data.paths().into_iter().chain(others))?;
        files::keep_existing(log, may_exist)?;
    }
    if let Some(folder) = &args.tensorboard {
        ensure!(
            may_exist || !Events::exist_in(folder),
            "{} holds another run's events; hide them with --force, or name another folder",
            folder.display()
        );
    }
    Ok(())
}

fn checkpoint_to_resume(args: &Args, out: &Path) -> Result<Option<Checkpoint>> {
    let folder = out.display();
    match (Checkpoint::find(out)?, args.resume) {
        (None, true) => {
            bail!("{folder}: there is no checkpoint to resume; leave out --resume to start a run")
        }
        (Some(found), false) if !args.force => bail!(
            "{folder} holds the checkpoint of step {}; go on from it with --resume, replace it with --force, \
             or name another --out",
            found.step()
        ),
        (Some(found), true) => {
            let seed = found.seed();
            ensure!(
                args.inputs.seed.is_none_or(|given| given == seed),
                "{folder}: the saved run has seed {seed}; resume it with that seed, or without --seed"
            );
            Ok(Some(found))
        }
        (_, false) => Ok(None),
    }
}
