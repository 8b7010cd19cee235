//! All that comes before the first step. What can be refused is refused here, before any file changes.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use shardwright_driver::Plan;
use shardwright_plan::task::Seed;
use shardwright_runtime::{
    Batches, Checkpoint, CheckpointInternals, DataOptions, DataPosition, Dataset, PlanInternals, Steps,
    Trainer,
};
use shardwright_spec::{Model, Spec};

use super::blend::Data;
use super::eval::{self, HeldOut};
use super::log::Log;
use super::output::Output;
use super::rate::{self, Basis};
use super::references::{Needed, References};
use super::samples::Samples;
use super::settings::Settings;
use super::sizes::{self, Open};
use super::{Args, header, inherit};
use crate::folders::Folders;
use crate::inputs::Setup;
use crate::machine::Picks;
use crate::source::{Blueprint, Source};
use crate::{rank, terminal};

pub struct Run {
    pub plan: Plan,
    pub trainer: Trainer,
    pub output: Output,
    pub settings: Settings,
    pub held_out: Option<HeldOut>,
    pub references: Option<References>,
    pub samples: Option<Samples>,
    /// `None` if the data alone ends the run.
    pub last_step: Option<u64>,
    /// From the start of the run.
    pub length: Steps,
    /// The bytes of the log that stay.
    pub logged: u64,
}

pub fn start(args: &Args, words: &[OsString]) -> Result<(Run, Batches)> {
    let (inputs, data) = (&args.inputs, Data::new(&args.data)?);
    let mut setup = inputs.setup()?;
    let mut output = Output::open(args, words, &setup, &data)?;
    let checkpoint = output.checkpoint.as_ref();
    let stored = checkpoint.map(Settings::of).transpose()?.flatten();
    let mut settings = Settings::new(args, output.command.clone(), stored.as_ref());
    let own_log = args.log.as_ref().zip(checkpoint).filter(|_| rank::leads());
    let logged = own_log.map(|(log, saved)| Log::kept_bytes(log, saved.step(), settings.loss)).transpose()?;

    let was_named = stored.as_ref().map(|stored| stored.named);
    let stored_spec =
        checkpoint.map(|saved| inherit::inherit(&mut setup, inputs, saved, was_named)).transpose()?;
    sizes::limit_micro_batch(&mut setup.blueprint);
    settings.named = inherit::named(&setup.blueprint);
    let folders = match checkpoint {
        Some(checkpoint) => inputs.folders_with(Some(checkpoint.path().into()), &setup.blueprint)?,
        None => inputs.folders(&setup.blueprint)?,
    };
    folders.fit_vocabulary(&mut setup.blueprint, true)?;
    let draft = draft(args, &setup, &folders, checkpoint)?;

    let seed = checkpoint.map(Checkpoint::seed).or(inputs.seed).unwrap_or(0);
    let position = checkpoint.and_then(Checkpoint::data_position);
    let in_spec = draft.body().optimizer.schedule.total_steps;
    let last_step = settings.steps.or(in_spec.filter(|_| settings.epochs.or(settings.tokens).is_none()));
    let options = data_options(args, &draft, &settings, last_step, seed, position)?;
    let read = |plan: &Plan| folders.with_tokenizer(options.clone(), |options| data.open(plan, options));
    let open = match checkpoint {
        Some(_) => Open { seq: false, batch: false },
        None => Open::of(&setup.blueprint, !folders.is_random(), &inputs.reading),
    };
    let (plan, read_first) = match open.seq || open.batch {
        true => {
            let first = read(&draft)?;
            let (plan, dataset) =
                open.fit(&setup.blueprint, (&setup.machine, Picks::Layout), draft, first)?;
            (plan, Some(dataset))
        }
        false => (draft, None),
    };
    let is_stretched = checkpoint.is_some() && stored.is_none();
    let (mut trainer, (dataset, length, held_out)) = setup.open_device_during(&plan, || {
        let dataset = read_first.map_or_else(|| read(&plan), Ok)?;
        let length = length(&dataset, checkpoint, last_step, is_stretched)?;
        Ok((dataset, length, held_out(args, &settings, &folders, &plan)?))
    })?;
    output.folder = output.shared_folder(args, &mut trainer)?;
    let spec = &setup.blueprint.spec;
    header::model(&spec.model.name, &mut trainer, &plan, setup.is_job())?;
    header::data("data", dataset.survey(), &plan);
    held_out.iter().for_each(|held_out| header::data("held out", held_out.data.survey(), &plan));

    inputs.prepare_loading(&mut trainer);
    if checkpoint.is_none() {
        folders.notice_random_weights(seed);
        folders.give_weights(&mut trainer, seed)?;
    }
    let mut references = matches!(plan.body().task.seed, Seed::Dpo { .. })
        .then(|| References::open(&output.folder, settings.reference));
    let mut has_new_scores = false;
    if let Some(references) = &mut references {
        let steps = last_step.map(|last| last.saturating_sub(checkpoint.map_or(0, Checkpoint::step)));
        let needed = Needed { dataset: &dataset, position, steps, slack: settings.max_skipped() };
        has_new_scores = needed.score(references, &mut trainer, held_out.as_ref(), |trainer| {
            let start = || inputs.folders(&setup.blueprint)?.give_weights(trainer, seed);
            checkpoint
                .is_some()
                .then(start)
                .transpose()
                .context("cannot load DPO's reference model")
                .map(drop)
        })?;
        settings.reference = references.probe;
    }
    if let Some((checkpoint, stored_spec)) = checkpoint.zip(stored_spec.as_ref()) {
        trainer.resume(checkpoint)?;
        terminal::status(format_args!("resuming from {}", checkpoint.path().display()));
        inherit::state_changes(checkpoint, stored_spec, spec, &plan)?;
    }
    let basis = basis(args, &setup.blueprint, stored_spec.as_ref(), is_stretched, &folders);
    rate::set(&mut trainer, args, basis, length)?;
    args.keep.into_iter().for_each(|checkpoints| trainer.set_keep(checkpoints));
    header::steps(&trainer, length);

    folders.give_tokenizer(&mut trainer, dataset.survey().longest_whole > 0)?;
    let samples = Samples::open(&args.samples, &inputs.reading, &folders, &plan, &mut trainer)?;
    trainer.prepare_output(&output.folder, args.force && checkpoint.is_none())?;
    settings.save_in_background.then(|| trainer.prepare_background_saves()).transpose()?;
    references.iter().filter(|_| has_new_scores).try_for_each(References::save)?;
    let (batches, logged) = (dataset.batches(position)?, logged.unwrap_or(0));
    Ok((
        Run { plan, trainer, output, settings, held_out, references, samples, last_step, length, logged },
        batches,
    ))
}

/// The plan before the data has had its say, unless it could not learn.
fn draft(args: &Args, setup: &Setup, folders: &Folders, checkpoint: Option<&Checkpoint>) -> Result<Plan> {
    let mut plan = setup.blueprint.compile(&setup.machine, Picks::Layout)?;
    setup.check_ranks(&plan)?;
    let (role, model) = (&plan.envelope().layout.role, &setup.blueprint.spec.model);
    match plan.body().task.seed {
        Seed::None => {
            bail!("the role `{role}` has `loss = none`, so its plan only scores; compile another role")
        }
        Seed::Caller => {
            bail!(
                "the role `{role}` has `loss = custom`, whose gradients come through the library's `backward`"
            )
        }
        Seed::TokenMean | Seed::SequenceMean | Seed::Sum | Seed::Dpo { .. } => {}
    }
    ensure!(
        plan.parameters().any(|parameter| parameter.trainable),
        "every parameter is frozen, so the run would learn nothing; take some out of `freeze`"
    );
    if let Some(checkpoint) = checkpoint {
        let (own, rows) = (&plan.envelope().layout, checkpoint.envelope().layout.global_batch);
        if own.open_batch && own.global_batch != rows {
            plan = sizes::with_batch(&plan, rows)?;
        }
        return Ok(plan);
    }
    ensure!(
        model.lora.is_none() || !folders.is_random() || args.inputs.random_weights,
        "LoRA adapts a pretrained model, and none is named; give it with --weights, or ask for --random-weights"
    );
    check_positions(args, model, &plan, folders).map(|()| plan)
}

pub fn check_positions(args: &Args, model: &Model, plan: &Plan, folders: &Folders) -> Result<()> {
    if let Some(positions) = model.max_positions.filter(|&positions| plan.seq() as u64 > positions) {
        let cause =
            format!("rows of {} tokens are longer than the model's {positions} positions", plan.seq());
        ensure!(
            folders.is_random() || args.inputs.allow_model_change,
            "{cause}; lower --seq, or say that a longer context is meant with --allow-model-change"
        );
        terminal::notice(format_args!("{cause}, so its export will have that many"));
    }
    Ok(())
}

fn data_options(
    args: &Args,
    plan: &Plan,
    settings: &Settings,
    last_step: Option<u64>,
    seed: u64,
    position: Option<&DataPosition>,
) -> Result<DataOptions> {
    let mut options = args.inputs.reading.data_options(plan)?;
    options = position.into_iter().fold(options, DataOptions::resume);
    if args.no_shuffle {
        options = options.file_order();
    } else if position.is_none() {
        options = options.shuffle(seed);
    }
    let epochs = settings.epochs.or(last_step.or(settings.tokens).is_none().then_some(1));
    options = epochs.into_iter().fold(options, DataOptions::epochs);
    Ok(settings.tokens.into_iter().fold(options, DataOptions::tokens))
}

/// The steps from the start of the run to its end. A run without settings decays to `last_step` wherever it ends.
fn length(
    data: &Dataset,
    saved: Option<&Checkpoint>,
    last_step: Option<u64>,
    is_stretched: bool,
) -> Result<Steps> {
    let counted = match saved.filter(|_| !is_stretched).map(|saved| (saved.step(), saved.data_position())) {
        Some((done, Some(position))) => data.steps_after(position)?.map(|left| left.after(done)),
        Some((done, None)) => data.steps()?.map(|left| left.after(done)),
        None => data.steps()?,
    };
    let is_sooner = |counted: &Steps| last_step.is_none_or(|last| counted.count < last && !is_stretched);
    counted.filter(is_sooner).or(last_step.map(Steps::exactly)).context("the run has no end; give --steps")
}

fn held_out(args: &Args, settings: &Settings, folders: &Folders, plan: &Plan) -> Result<Option<HeldOut>> {
    let Some(path) = args.eval_data.clone().or(settings.eval_data.as_ref().map(PathBuf::from)) else {
        return Ok(None);
    };
    let options = args.inputs.reading.data_options(plan)?.held_out();
    let data =
        folders.dataset(&path, plan, if eval::is_plain(plan) { options.only_scored() } else { options })?;
    let held_out = HeldOut { data, documents: settings.eval_examples.map_or(usize::MAX, usize::from) };
    held_out.check().map(|()| Some(held_out))
}

/// A rate that is named for a spec or a plan, with no schedule, is a constant one.
pub fn basis(
    args: &Args,
    blueprint: &Blueprint,
    stored: Option<&Spec>,
    is_stretched: bool,
    folders: &Folders,
) -> Basis {
    let (spec, is_model) = (&blueprint.spec, matches!(blueprint.source, Source::Model | Source::Config));
    let names_rate = spec.train.optimizer.lr.is_some() || (args.lr.is_some() && !is_model);
    let is_open = spec.train.schedule.is_none() && !names_rate;
    match stored {
        Some(stored) if stored.train.schedule != spec.train.schedule => Basis::Plan,
        Some(_) if is_stretched => Basis::Stretched,
        Some(_) => Basis::Stored,
        None if is_open && !folders.is_random() => Basis::Recipe,
        None => Basis::Plan,
    }
}
