//! A resumed run keeps its spec and its layout, but for what the command gives anew. Each change is stated.

use anyhow::Result;
use serde_json::Value;
use shardwright_driver::Plan;
use shardwright_plan::{Layout, Precision, Recompute};
use shardwright_planner::{ComputeChoice, Field, gpu};
use shardwright_runtime::{Checkpoint, CheckpointInternals, Error, PlanInternals};
use shardwright_spec::{self as spec, Choice, Compute, Spec};

use super::settings::Named;
use crate::inputs::{Inputs, Setup};
use crate::machine::{flags_name_mesh, names_no_mesh};
use crate::source::{Blueprint, Source};
use crate::terminal;

/// What the blueprint's flags and spec name themselves.
pub fn named(Blueprint { spec, flags, plan, .. }: &Blueprint) -> Named {
    Named {
        micro_batch: plan.is_some()
            || flags.micro_batch.is_some()
            || spec.train.micro_batch != Choice::Unnamed,
        recompute: plan.is_some() || flags.recompute.is_some() || spec.train.recompute.is_some(),
        chunk_tokens: plan.is_some() || flags.chunk_tokens.is_some(),
        offload: plan.is_some() || flags.offload.is_some(),
        mesh: plan.is_some() || !names_no_mesh(spec, flags),
    }
}

/// Returns the run's own spec. `was_named` is `None` where the checkpoint does not say.
pub fn inherit(
    setup: &mut Setup,
    inputs: &Inputs,
    checkpoint: &Checkpoint,
    was_named: Option<Named>,
) -> Result<Spec> {
    let stored = spec::parse("the checkpoint's spec", checkpoint.spec())?;
    // If a run of an earlier version has no layout that fits, the compiler says so of the one that it is given.
    let may_refit = was_named.is_none() && setup.blueprint.source != Source::Plan;
    let refitted = may_refit.then(|| shardwright_planner::refit(checkpoint.envelope()).ok()).flatten();
    let (layout, blueprint) =
        (&refitted.as_ref().unwrap_or(checkpoint.envelope()).layout, &mut setup.blueprint);
    let has_same_ranks = inputs.simulate || setup.machine.processes.unwrap_or(1) == layout.gpus;
    match blueprint.source {
        Source::Plan => return Ok(stored),
        // The run's flags may have added adapters and tokens, and chosen the base's type and the optimizer.
        Source::Spec => {
            blueprint.spec.precision.base = blueprint.spec.precision.base.or(stored.precision.base);
            if inputs.overrides.optimizer.is_none() {
                blueprint.spec.train.muon = blueprint.spec.train.muon.or(stored.train.muon);
                blueprint.spec.train.optimizer.eight_bit |= stored.train.optimizer.eight_bit;
            }
            let model = &mut blueprint.spec.model;
            model.vocab = model.vocab.max(stored.model.vocab);
            match (&mut model.lora, &stored.model.lora) {
                (None, lora) => model.lora = lora.clone(),
                (Some(own), Some(lora)) if own.train.is_empty() => own.train = lora.train.clone(),
                (Some(_), _) => {}
            }
        }
        Source::Config | Source::Model => {
            blueprint.spec =
                inputs.overrides.apply(of_model(&blueprint.spec, &stored, inputs, checkpoint)?)?;
            if !has_same_ranks {
                (blueprint.spec.cluster, blueprint.spec.parallel) = Default::default();
            }
        }
    }
    let Blueprint { spec, flags, .. } = blueprint;
    // What an edit of the spec has changed is given anew.
    let (new, old) = (&spec.train, &stored.train);
    fn keep<T>(flag: &mut Option<T>, is_kept: bool, stored: T) {
        if is_kept {
            flag.get_or_insert(stored);
        }
    }
    keep(&mut flags.role, spec.role(&layout.role).is_some(), layout.role.clone());
    keep(&mut flags.seq, new.seq == old.seq, layout.seq);
    keep(&mut flags.global_batch, new.global_batch == old.global_batch, layout.global_batch);
    keep(
        &mut flags.head_scratch_bytes,
        new.head_scratch_bytes == old.head_scratch_bytes,
        layout.head_scratch_bytes,
    );
    keep(&mut flags.fusion, true, layout.fusion);
    flags.sampler_bytes = flags.sampler_bytes.or(layout.sampler_bytes);
    flags.deterministic |= layout.deterministic;
    let precision = match (layout.precision, layout.fp8) {
        (Precision::Fp32, _) => ComputeChoice::Fp32,
        (Precision::Bf16, true) => ComputeChoice::Fp8,
        (Precision::Bf16, false) => ComputeChoice::Bf16,
    };
    keep(&mut flags.precision, spec.precision == stored.precision, precision);
    let can_keep_state = flags.precision.is_some_and(|chosen| chosen != ComputeChoice::Fp32);
    keep(&mut flags.state, can_keep_state && spec.precision.state == stored.precision.state, layout.state);
    let residual = if layout.fp32_residual { Precision::Fp32 } else { Precision::Bf16 };
    let is_same_kind = layout.precision == Precision::Bf16 && flags.role.as_ref() == Some(&layout.role);
    let is_narrow = flags.precision.map_or(spec.precision.default != Compute::Fp32, |_| can_keep_state);
    keep(&mut flags.residual, is_same_kind && is_narrow, residual);

    // The rest leaves the answer alone, and suits only the number of ranks that it was made for.
    let was_named = was_named.unwrap_or(Named {
        micro_batch: true,
        recompute: true,
        chunk_tokens: true,
        offload: true,
        mesh: true,
    });
    if !has_same_ranks {
        return Ok(stored);
    }
    let is_fixed = |field| !flags.auto.contains(&field);
    let keeps_rows =
        was_named.micro_batch && new.micro_batch == old.micro_batch && is_fixed(Field::MicroBatch);
    let keeps_recompute = was_named.recompute && new.recompute == old.recompute && is_fixed(Field::Recompute);
    let keeps_offload = was_named.offload && is_fixed(Field::Offload);
    let keeps_chunks = was_named.chunk_tokens && is_fixed(Field::ChunkTokens);
    flags.chunk_tokens = flags.chunk_tokens.or(layout.chunk_tokens.filter(|_| keeps_chunks));
    keep(&mut flags.offload, keeps_offload, layout.offload);
    keep(&mut flags.micro_batch, keeps_rows, layout.micro_batch);
    if keeps_recompute && new.recompute_rules == old.recompute_rules && new.recompute_rules.is_empty() {
        flags.recompute.get_or_insert(recompute(layout));
    }
    if flags.gpu.is_none()
        && spec.cluster == stored.cluster
        && setup.machine.device == shardwright_runtime::Device::Cpu
    {
        flags.gpu = gpu::find(&layout.gpu).ok().map(|known| known.name.clone());
    }
    let has_same_mesh = (&spec.parallel, spec.cluster.gpus) == (&stored.parallel, stored.cluster.gpus);
    if was_named.mesh && has_same_mesh && flags.gpus.is_none() && !flags_name_mesh(flags) {
        let &Layout { gpus, tp, sp, pp, vpp, cp, ep, etp, dp, zero, replicas, zero_bubble, .. } = layout;
        [
            flags.gpus,
            flags.tp,
            flags.pp,
            flags.vpp,
            flags.cp,
            flags.ep,
            flags.etp,
            flags.dp,
            flags.replicas,
        ] = [gpus, tp, pp, vpp, cp, ep, etp, dp, replicas].map(Some);
        (flags.sp, flags.zero, flags.zero_bubble) = (Some(sp), Some(zero), Some(zero_bubble));
        flags.overlap.get_or_insert(layout.overlap && flags.tp_chunks.is_none_or(|count| count == 1));
        let may_chunk = flags.overlap == Some(false) && flags.chunk_tokens.is_none();
        flags.tp_chunks = flags.tp_chunks.or(layout.tp_chunks.filter(|&count| may_chunk || count == 1));
        flags.stage_layers = Some(layout.stage_layers.clone()).filter(|layers| !layers.is_empty());
    }
    Ok(stored)
}

/// A model's config says less than the run's spec, which therefore stands, if it is of that model.
fn of_model(given: &Spec, stored: &Spec, inputs: &Inputs, checkpoint: &Checkpoint) -> Result<Spec> {
    let mut model = given.model.clone();
    model.lora = stored.model.lora.clone();
    let differences = model.differences(&stored.model);
    let sizes = |model: &spec::Model| (model.layers.len(), model.hidden);
    if differences.is_empty() && sizes(&model) == sizes(&stored.model) {
        return Ok(stored.clone());
    }
    if differences.is_empty() || inputs.allow_model_change {
        return Ok(Spec { model, ..stored.clone() });
    }
    Err(Error::ModelChanged { origin: checkpoint.path().display().to_string(), differences }.into())
}

/// Layers that differ were chosen to fit.
fn recompute(layout: &Layout) -> spec::Recompute {
    match layout.recompute.first().filter(|&first| layout.recompute.iter().all(|layer| layer == first)) {
        Some(Recompute::None) => spec::Recompute::None,
        Some(Recompute::Selective) => spec::Recompute::Selective,
        Some(Recompute::Most) => spec::Recompute::Most,
        Some(Recompute::Full) => spec::Recompute::Full,
        None => spec::Recompute::Auto,
    }
}

pub fn state_changes(checkpoint: &Checkpoint, stored: &Spec, spec: &Spec, plan: &Plan) -> Result<()> {
    let (mut was, mut now) = (checkpoint.layout(), serde_json::to_value(&plan.envelope().layout)?);
    for (shown, envelope) in [(&mut was, checkpoint.envelope()), (&mut now, plan.envelope())] {
        shown["offload"] = envelope.layout.offload.to_string().into();
    }
    let keys = [&now, &was].into_iter().filter_map(Value::as_object).flat_map(|layout| layout.keys());
    let keys: std::collections::BTreeSet<_> =
        keys.filter(|key| !["gpu_profile", "open_batch"].contains(&key.as_str())).collect();
    for key in keys.into_iter().filter(|&key| was[key] != now[key]) {
        let show = |value: &Value| match value {
            Value::Null => "false".into(),
            value => value.to_string().replace('"', ""),
        };
        terminal::notice(format_args!("{key} was {}, and is now {}", show(&was[key]), show(&now[key])));
    }
    let [was, now] = [stored, spec].map(spec::print);
    for (change, from, other) in [("no longer has", &was, &now), ("now has", &now, &was)] {
        for line in from.lines().filter(|line| !other.lines().any(|held| held == *line)) {
            terminal::notice(format_args!("the spec {change} `{}`", line.trim()));
        }
    }
    Ok(())
}
