//! The first lines of a run: its model and device, its data, and its steps.

use anyhow::Result;
use indicatif::HumanCount;
use shardwright_driver::Plan;
use shardwright_plan::{Precision, Recompute};
use shardwright_runtime::cuda::card;
use shardwright_runtime::{PlanInternals, Steps, Survey, Trainer, TrainerInternals};

use super::rate;
use crate::data_args::{notice_counts, notice_unused};
use crate::terminal::{self, counted};

pub fn model(name: &str, trainer: &mut Trainer, plan: &Plan, is_job: bool) -> Result<()> {
    let count = |trained_only: bool| {
        let chosen = plan.parameters().filter(|parameter| parameter.trainable || !trained_only);
        chosen.map(|parameter| parameter.shape.iter().product::<usize>() as u64).sum::<u64>()
    };
    let (all, trained) = (count(false), count(true));
    let trained = if trained == all { "all".into() } else { HumanCount(trained).to_string() };
    let (layout, gpu) = (&plan.envelope().layout, trainer.backend().memory()?.map(|memory| memory.device));
    let precision = match (layout.precision, layout.fp8) {
        (Precision::Fp32, _) => "fp32",
        (Precision::Bf16, false) => "bf16",
        (Precision::Bf16, true) => "fp8",
    };
    let ranks = if plan.ranks() > 1 { format!("{} ranks on ", plan.ranks()) } else { String::new() };
    terminal::status(format_args!(
        "model: {name}, {} parameters, {trained} trained, in {precision} on {ranks}the {}",
        HumanCount(all),
        gpu.as_deref().unwrap_or("CPU")
    ));
    let gpus = if gpu.is_some() && !is_job && plan.ranks() == 1 { card::count()? } else { 0 };
    if gpus > 1 {
        terminal::notice(format_args!(
            "this is one of {gpus} GPUs; `torchrun --nproc-per-node {gpus} --no-python -- shardwright ...` uses all"
        ));
    }
    Ok(())
}

/// `what` is `data` or `held out`.
pub fn data(what: &str, survey: &Survey, plan: &Plan) {
    let about = if survey.is_exact { "" } else { "about " };
    // An example takes one place fewer than it has tokens.
    let [tokens, targets] = [survey.tokens + survey.examples, survey.targets].map(HumanCount);
    let mtp = match survey.mtp_targets {
        count if survey.targets == 0 && count > 0 => format!(", and {} by the MTP head", HumanCount(count)),
        _ => String::new(),
    };
    let verb = if what == "data" { "trained" } else { "scored" };
    let examples = counted(survey.examples, "example");
    let splits = match survey.splits.as_slice() {
        [] => String::new(),
        splits => format!(", from {}", splits.join(" and ")),
    };
    terminal::status(format_args!(
        "{what}: {about}{examples} of {tokens} tokens, {targets} of them {verb}{mtp}{splits}"
    ));
    if !survey.is_exact {
        terminal::notice("the data is too large to tokenize first, so its counts are from a sample");
    }
    notice_counts(survey.counts, plan);
    survey.bad_records.iter().for_each(terminal::notice);
    notice_unused(&survey.unused_keys);
}

pub fn steps(trainer: &Trainer, length: Steps) {
    let layout = &trainer.plan().envelope().layout;
    let about = if length.is_exact { "" } else { "about " };
    let recomputed = layout.recompute.iter().filter(|&&layer| layer != Recompute::None).count() as u64;
    let mut recompute = if recomputed > 0 {
        format!(", recompute in {}", counted(recomputed, "layer"))
    } else {
        String::new()
    };
    recompute.extend(layout.chunk_tokens.map(|size| format!(", chunks of {} tokens", HumanCount(size))));
    if let Some(bytes @ 1..) = trainer.plan().body().stages.iter().map(|stage| stage.host_bytes()).max() {
        recompute +=
            &format!(", {} of host memory for {}", shardwright_planner::human_bytes(bytes), layout.offload);
    }
    terminal::status(format_args!(
        "steps: {about}{} of {} of {} tokens (micro-batch {}{recompute})",
        HumanCount(length.count),
        counted(layout.global_batch, "row"),
        HumanCount(layout.seq),
        layout.micro_batch
    ));
    let has_muon = trainer
        .plan()
        .body()
        .state
        .parameters
        .iter()
        .any(|own| own.training.is_some_and(|own| own.muon.is_some()));
    let muon = if has_muon { "Muon for the layers' matrices; " } else { "" };
    terminal::status(format_args!("optimizer: {muon}{}", rate::describe(trainer).join("; ")));
}
