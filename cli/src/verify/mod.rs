//! `shardwright verify`: one step of a plan, and the same step of the model's plainest plan in FP32.

mod documents;
mod gradients;
pub mod report;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use shardwright_driver::Plan;
use shardwright_plan::{Envelope, Layout, Precision, Recompute};
use shardwright_runtime::{Error, Example, Notice, PlanInternals, Trainer, TrainerInternals};

use self::report::{Distance, Report};
use crate::data_args::notice_counts;
use crate::folders::Folders;
use crate::inputs::Inputs;
use crate::machine::{DeviceArg, Picks};
use crate::{files, job, rank, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// Take this file's first step, in its order [default: random documents]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Where the reference runs, once the plan has left its device
    #[arg(long, value_name = "DEVICE", default_value = "cpu")]
    reference_device: DeviceArg,
    /// The largest relative error that passes [default: 1e-4 for fp32, 0.1 for bf16, 0.3 with fp8]
    #[arg(long, value_name = "X", value_parser = crate::train::non_negative)]
    tolerance: Option<f64>,
    /// Write the plan's gradients as safetensors, under their Hugging Face names. It turns dropout off
    #[arg(long, value_name = "FILE")]
    gradients: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "gradients")]
    force: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    inputs: Inputs,
}

pub fn run(args: Args) -> Result<()> {
    let inputs = &args.inputs;
    let mut setup = inputs.setup()?;
    // Gradients are written to be compared with the pretrained model's. The tolerances suit random weights.
    let folders = match args.gradients {
        Some(_) => inputs.folders(&setup.blueprint)?,
        None => inputs.folders_with(setup.blueprint.weights.clone(), &setup.blueprint)?,
    };
    let is_pretrained = setup.blueprint.spec.model.pretrained != shardwright_spec::Pretrained::No;
    if is_pretrained
        && args.gradients.is_none()
        && setup.blueprint.weights.is_none()
        && !inputs.random_weights
    {
        terminal::notice("the plan is checked on random weights; --weights names the pretrained ones");
    }
    folders.fit_vocabulary(&mut setup.blueprint, false)?;
    let plan = setup.blueprint.compile(&setup.machine, Picks::None)?;
    if let Some(path) = &args.gradients {
        let others =
            [&args.data, &setup.blueprint.weights, &setup.blueprint.adapter, &inputs.reading.tokenizer]
                .into_iter()
                .flatten()
                .map(PathBuf::as_path);
        files::keep_inputs(path, others.chain([inputs.plan.as_path()]))?;
        files::keep_existing(path, args.force || !rank::leads())?;
        gradients::mapping(&plan)?;
    }
    let (mut trainer, (examples, reference)) = setup.open_device_during(&plan, || {
        let reference = reference(plan.envelope()).context("cannot compile the FP32 reference")?;
        Ok((examples(&args, &plan, &folders)?, reference))
    })?;
    let seed = inputs.seed.unwrap_or(0);
    let ready = |trainer: &mut Trainer| -> Result<()> {
        inputs.prepare_loading(trainer);
        folders.give_weights(trainer, seed)?;
        trainer.set_poison(true);
        trainer.set_run_length(1);
        // Another library cannot draw the same masks.
        trainer.set_dropout(args.gradients.is_none());
        Ok(())
    };
    // The spec's bounds are about a real run.
    let step = |trainer: &mut Trainer| match trainer.step(&examples) {
        Err(Error::Bound { step: Some(step), .. }) => Ok(*step),
        step => step,
    };

    // Delayed scaling has nothing to go by in a first step.
    if !plan.body().delayed_scales.is_empty() {
        ready(&mut trainer)?;
        step(&mut trainer)?;
    }
    ready(&mut trainer)?;
    let chosen = trainer.chosen_experts(&examples)?;
    let actual = step(&mut trainer)?;
    ensure!(
        !actual.pass.notices.contains(&Notice::NoTargets),
        "every token of the step is masked, so it would check nothing"
    );
    let trained = plan.parameters().filter(|parameter| parameter.trainable);
    let mut gradients = Vec::new();
    for parameter in trained {
        let values = trainer.gradient(&parameter.name)?;
        gradients.extend(rank::leads().then_some((values, parameter.name)));
    }
    drop(trainer);
    // The reference and the verdict are rank 0's alone.
    job::leave(None);
    if !rank::leads() {
        return Ok(());
    }
    if let Some(path) = &args.gradients {
        files::write(path, &gradients::safetensors(&plan, &gradients)?, args.force)?;
    }

    let mut trainer =
        Trainer::new(&reference, args.reference_device.find()?).context("the FP32 reference")?;
    ready(&mut trainer)?;
    let (expected, rerouted) = trainer.with_experts((&examples, &chosen), step)?;
    let distances = gradients.into_iter().map(|(values, name)| {
        let distance = Distance::between(&values, &trainer.gradient(&name)?);
        Ok((name, distance))
    });
    let tolerance = args.tolerance.unwrap_or(match plan.envelope().layout.precision {
        Precision::Fp32 => 1e-4,
        Precision::Bf16 if plan.envelope().layout.fp8 => 0.3,
        Precision::Bf16 => 0.1,
    });
    let report = Report::new(&actual, &expected, distances.collect::<Result<_>>()?, rerouted, tolerance);
    if args.json { terminal::print_json(&report) } else { terminal::print(&report) }?;
    report.verdict()
}

/// The same model on one device in FP32, a row at a time, with no fusion and no recompute.
fn reference(Envelope { spec, layout }: &Envelope) -> Result<Plan> {
    let layout = Layout {
        fp8: false,
        mtp_recompute: None,
        chunk_tokens: None,
        offload: Default::default(),
        role: layout.role.clone(),
        gpu: layout.gpu.clone(),
        gpu_profile: layout.gpu_profile.clone(),
        gpus: 1,
        tp: 1,
        sp: false,
        pp: 1,
        vpp: 1,
        cp: 1,
        ep: 1,
        etp: 1,
        dp: 1,
        zero: 0,
        replicas: 1,
        zero_bubble: false,
        overlap: false,
        tp_chunks: None,
        stage_layers: Vec::new(),
        seq: layout.seq,
        micro_batch: 1,
        global_batch: layout.global_batch,
        open_batch: layout.open_batch,
        recompute: vec![Recompute::None; layout.recompute.len()],
        precision: Precision::Fp32,
        state: Precision::Fp32,
        fp32_residual: false,
        // A chunk that fits in BF16 needs up to twice the room.
        head_scratch_bytes: layout.head_scratch_bytes.saturating_mul(2),
        sampler_bytes: None,
        fusion: false,
        deterministic: layout.deterministic,
    };
    Ok(Plan::from_compiled(shardwright_driver::compile_envelope(&Envelope { spec: spec.clone(), layout })?)?)
}

fn examples(args: &Args, plan: &Plan, folders: &Folders) -> Result<Vec<Example>> {
    let Some(path) = &args.data else { return Ok(documents::random(plan, args.inputs.seed.unwrap_or(0))) };
    let mut batches =
        folders.dataset(path, plan, args.inputs.reading.data_options(plan)?.epochs(1))?.batches(None)?;
    let batch = batches.next().with_context(|| format!("{}: there are no examples", path.display()))??;
    notice_counts(batch.counts, plan);
    Ok(batch.examples)
}
