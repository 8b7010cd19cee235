//! A first verdict on a job's GPUs: each kind of layout against one device, and its time beside the prediction.

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;
use shardwright_driver::Plan;
use shardwright_plan::Precision;
use shardwright_planner::gpu::{self, Gpu};
use shardwright_planner::{ComputeChoice, Field, Overrides};
use shardwright_runtime::{Device, PlanInternals, Step, Trainer, TrainerInternals};

use super::step::batch;
use crate::machine::{DeviceArg, Machine};
use crate::probe::Probe;
use crate::verify::report::{Distance, Report};
use crate::{job, rank, terminal};

const TOLERANCE: f64 = 1e-4;

#[derive(Args)]
pub struct ClusterArgs {
    /// Only the layouts with this in their names, such as tp
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// On the CPU the times are those of the small models, and nothing predicts them
    #[arg(long, default_value = "auto")]
    device: DeviceArg,
}

#[derive(Serialize)]
struct Row {
    layout: String,
    passed: bool,
    /// Relative, in the gradient that is furthest from one device's.
    error: f64,
    ms: f64,
    predicted_ms: Option<f64>,
}

/// Each with its name. Groups have `size` ranks, and the other ranks are data parallel.
fn layouts(ranks: u32, size: u32) -> Result<Vec<(String, Overrides)>> {
    let (plain, group) = (Overrides::default, Some(size));
    let sharded = |zero| Overrides { zero: Some(zero), ..plain() };
    let tensor = Overrides { tp: group, sp: Some(true), ..plain() };
    let experts = Overrides { ep: Some(1 << ranks.trailing_zeros().min(6)), ..sharded(1) };
    let mut all = vec![plain(), sharded(1), sharded(2), sharded(3)];
    if size > 1 {
        all.extend([
            Overrides { tp: group, ..plain() },
            Overrides { tp_chunks: Some(1), ..tensor.clone() },
            Overrides { tp_chunks: Some(2), ..tensor.clone() },
            Overrides { overlap: Some(true), ..tensor },
            Overrides { cp: group, ..plain() },
            Overrides { pp: group, ..plain() },
            Overrides { pp: group, vpp: Some(2), ..plain() },
            Overrides { pp: group, zero_bubble: Some(true), ..plain() },
            experts.clone(),
            Overrides { overlap: Some(true), ..experts },
        ]);
    }
    all.extend((size > 2).then(|| Overrides {
        tp: Some(2),
        sp: Some(true),
        pp: Some(2),
        ep: Some(2),
        ..sharded(1)
    }));
    let spec = shardwright_spec::parse("the model", &model(false, false, size))?;
    let named = |flags: Overrides| {
        let flags = Overrides { gpus: Some(ranks), ..flags };
        Ok((shardwright_planner::layout_name(&spec, &flags)?, flags))
    };
    all.into_iter().map(named).collect()
}

/// A small one is checked in FP32, and a large one timed in BF16.
fn model(is_large: bool, has_experts: bool, size: u32) -> String {
    let (vocab, hidden, heads, ffn, seq) =
        if is_large { (32768, 2048, 16, 8192, 4096) } else { (96, 64, 8, 64, 32) };
    let (block, layers) = match has_experts {
        true => ("sparse", 4),
        false => ("dense", if is_large { 16 } else { 2 * size }),
    };
    let sizes = [
        ("VOCAB", vocab),
        ("HIDDEN", hidden),
        ("HEADS", heads),
        ("FFN", ffn),
        ("NARROW", (ffn / 16).max(8)),
        ("LAYERS", layers),
        ("SEQ", seq),
    ];
    let text = include_str!("cluster.sw.in").replace("BLOCK", block);
    sizes.into_iter().fold(text, |text, (word, size)| text.replace(word, &size.to_string()))
}

struct Cluster {
    gpu: Gpu,
    device: Device,
    ranks: u32,
    size: u32,
    repeats: u32,
    /// Rank 0's: a step of each small model on one device, and its gradients.
    references: [Option<(Step, Vec<Vec<f32>>)>; 2],
}

impl Cluster {
    fn plan(&self, flags: &Overrides, has_experts: bool, is_large: bool) -> Result<Plan> {
        let spec = shardwright_spec::parse("the model", &model(is_large, has_experts, self.size))?;
        let flags = Overrides {
            gpu_profile: Some(self.gpu.clone()),
            global_batch: Some(4 * u64::from(self.ranks)),
            precision: (!is_large).then_some(ComputeChoice::Fp32),
            state: is_large.then_some(Precision::Bf16),
            auto: vec![Field::Recompute],
            ..flags.clone()
        };
        Ok(Plan::from_compiled(shardwright_driver::compile(&spec, &flags)?)?)
    }

    fn join(&self, plan: &Plan) -> Result<Trainer> {
        Ok(job::join(plan, self.device, rank::rendezvous()?.context("no launcher started this process")?)?)
    }

    fn row(&mut self, layout: String, flags: &Overrides) -> Result<Option<Row>> {
        let has_experts = flags.ep.is_some();
        let small = self.plan(flags, has_experts, false)?;
        let mut trainer = self.join(&small)?;
        let (actual, gradients) = first_step(&mut trainer, &small)?;

        let is_large = self.device == Device::Cuda;
        let timed = if is_large { self.plan(flags, has_experts, true)? } else { small.clone() };
        if is_large {
            drop(trainer);
            trainer = self.join(&timed)?;
        }
        trainer.set_poison(false);
        trainer.set_run_length(u64::from(self.repeats) + 3);
        trainer.init_for_even_routing()?;
        let examples = batch(&timed, false, &mut Probe::default());
        let ms = super::median_ms(self.repeats, || Ok(trainer.step(&examples).map(drop)?))?;
        drop(trainer);
        if !rank::leads() {
            return Ok(None);
        }

        if self.references[usize::from(has_experts)].is_none() {
            let alone = self.plan(&Overrides::default(), has_experts, false)?;
            let reference = first_step(&mut Trainer::new(&alone, Device::Cpu)?, &alone)?;
            self.references[usize::from(has_experts)] = Some(reference);
        }
        let (expected, exact) = self.references[usize::from(has_experts)].as_ref().context("no reference")?;
        let names =
            small.parameters().filter(|parameter| parameter.trainable).map(|parameter| parameter.name);
        let distances =
            gradients.iter().zip(exact).map(|(actual, expected)| Distance::between(actual, expected));
        let report = Report::new(&actual, expected, names.zip(distances).collect(), None, TOLERANCE);
        let predicted =
            || shardwright_planner::explain_fully(timed.envelope(), timed.body()).estimate.step_seconds;
        let predicted_ms = is_large.then(|| 1e3 * predicted());
        Ok(Some(Row { layout, passed: report.verdict().is_ok(), error: report.worst().1, ms, predicted_ms }))
    }
}

fn first_step(trainer: &mut Trainer, plan: &Plan) -> Result<(Step, Vec<Vec<f32>>)> {
    trainer.set_poison(true);
    trainer.set_run_length(1);
    trainer.init_weights()?;
    let step = trainer.step(&batch(plan, true, &mut Probe::default()))?;
    let trained = plan.parameters().filter(|parameter| parameter.trainable);
    Ok((step, trained.map(|parameter| trainer.gradient(&parameter.name)).collect::<Result<_, _>>()?))
}

pub fn run(args: &ClusterArgs, repeats: u32, json: bool) -> Result<()> {
    let rendezvous = rank::rendezvous()?.filter(|at| at.world_size() > 1).context(
        "start a process for each GPU, as with `torchrun --nproc-per-node 8 --no-python -- shardwright bench cluster`",
    )?;
    let (machine, ranks) = (Machine::find(args.device, Some(&rendezvous))?, rendezvous.world_size());
    let size = 1 << ranks.trailing_zeros().min(3);
    let mut layouts = layouts(ranks, size)?;
    let names = Vec::from_iter(layouts.iter().map(|(name, _)| name.as_str())).join("; ");
    layouts.retain(|(name, _)| args.only.as_ref().is_none_or(|text| name.contains(text)));
    ensure!(!layouts.is_empty(), "--only names none of these layouts: {names}");

    let mut gpu =
        if machine.device == Device::Cuda { machine.profile()? } else { (*gpu::find(gpu::DEFAULT)?).clone() };
    super::links::measure(&mut gpu, machine.device)?;
    let mut links = gpu.figures();
    links.retain(|(name, figure)| {
        ["node_link", "network", "host"].iter().any(|link| name.starts_with(link))
            && figure.source() == "measured"
    });
    let links: serde_json::Map<_, _> =
        links.into_iter().map(|(name, figure)| (name.into(), figure.held(1.0).into())).collect();
    let say = |line: String| if json || !rank::leads() { Ok(()) } else { terminal::print(line) };
    links
        .iter()
        .try_for_each(|(name, figure)| say(format!("{name:<24}{:>10.2}", figure.as_f64().unwrap_or(0.0))))?;
    say(format!("\n{:<40}{:>18}{:>12}{:>14}", "layout", "against one device", "ms a step", "predicted"))?;

    let mut cluster =
        Cluster { gpu, device: machine.device, ranks, size, repeats, references: Default::default() };
    let mut rows = Vec::new();
    for (name, flags) in layouts {
        let Some(row) = cluster.row(name.clone(), &flags).context(name)? else { continue };
        let Row { layout, passed, error, ms, predicted_ms } = &row;
        let predicted = predicted_ms.map_or(String::new(), |predicted| {
            format!("{predicted:>14.1} ({:+.0}%)", 100.0 * (predicted / ms - 1.0))
        });
        say(format!(
            "{layout:<40}{:>9}{error:>9.1e}{ms:>12.1}{predicted}",
            if *passed { "ok" } else { "FAILED" }
        ))?;
        rows.push(row);
    }
    if json && rank::leads() {
        terminal::print_json(&json!({ "links": links, "layouts": rows }))?;
    }
    let failed = Vec::from_iter(rows.iter().filter(|row| !row.passed).map(|row| row.layout.as_str()));
    ensure!(
        failed.is_empty(),
        "these layouts differ from one device by over {TOLERANCE:e}: {}",
        failed.join("; ")
    );
    Ok(())
}
