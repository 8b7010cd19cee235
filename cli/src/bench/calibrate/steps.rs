//! Times every kernel inside short training steps of made-up models, so that each is the production one, and runs at the
//! clock that a step's mix of work holds.

use std::time::Instant;

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use shardwright_plan::Precision;
use shardwright_planner::gpu::{Gpu, Sample};
use shardwright_planner::{Error, Kernel, Overrides, Prices};
use shardwright_runtime::backend::Timing;
use shardwright_runtime::{Device, Plan, PlanInternals, Trainer, TrainerInternals};

use super::Progress;
use crate::bench::step::batch;
use crate::probe::Probe;

/// Steps that are profiled, end to end.
const PROFILED: usize = 2;
const MICRO_BATCHES: u64 = 3;

#[derive(serde::Deserialize)]
struct Case {
    hidden: u64,
    vocab: u64,
    /// The rows of a micro-batch, and their length.
    batch: [u64; 2],
    state: Precision,
    /// Of each block, its attention and its MLP.
    blocks: Vec<[String; 2]>,
    #[serde(default)]
    precision: String,
}

/// No real model has these sizes.
static CASES: LazyLock<Vec<Case>> =
    LazyLock::new(|| serde_json::from_str(include_str!("steps.json")).expect("the table is sound"));

impl Case {
    fn name(&self) -> String {
        let kind = if self.blocks[0][1].starts_with("moe") { "sparse" } else { "dense" };
        let (&Case { hidden, batch: [rows, seq], .. }, fp8) = (self, !self.precision.is_empty());
        format!("{kind} {}, {hidden} wide, {rows} x {seq}", if fp8 { "FP8" } else { "BF16" })
    }

    fn source(&self) -> String {
        let Case { hidden, vocab, blocks, precision, .. } = self;
        let each = blocks.iter().enumerate();
        let blocks: String = each
            .map(|(at, [attention, mlp])| format!("block b{at} {{ attention = {attention}, mlp = {mlp} }}\n"))
            .collect();
        let layers = match self.blocks.len() {
            1 => "b0 * 3",
            _ if !precision.is_empty() => "b0, b1, b0",
            _ if *hidden < 2048 && !self.blocks[0][1].starts_with("moe") => "b0, b1, b0, b1, b0, b1",
            _ => "b0, b1",
        };
        format!(
            "model calibration {{ vocab = {vocab}, hidden = {hidden}, layers = [{layers}]\n{blocks}}}\nprecision {{ {precision} }}"
        )
    }

    /// None if it does not fit, or needs Hopper's FP8.
    fn plan(&self, gpu: &Gpu) -> Result<Option<shardwright_plan::Plan>> {
        if !self.precision.is_empty() && !gpu.target().wgmma {
            return Ok(None);
        }
        let [rows, seq] = self.batch;
        let flags = Overrides {
            gpu_profile: Some(gpu.clone()),
            seq: Some(seq),
            micro_batch: Some(rows),
            global_batch: Some(MICRO_BATCHES * rows),
            state: Some(self.state),
            ..Overrides::default()
        };
        match shardwright_driver::compile(&shardwright_spec::parse("calibration", &self.source())?, &flags) {
            Err(shardwright_driver::Error::Planner(Error::DoesNotFit { .. })) => Ok(None),
            compiled => Ok(Some(compiled?)),
        }
    }
}

/// A case's name, and its plan if the card can run it.
type Named = (String, Option<shardwright_plan::Plan>);

/// Of the cases whose names have `part`.
pub fn plans(gpu: &Gpu, part: &str) -> Result<Vec<Named>> {
    let cases: Vec<_> = CASES.iter().filter(|case| case.name().contains(part)).collect();
    let names = Vec::from_iter(CASES.iter().map(Case::name)).join("\n  ");
    ensure!(!cases.is_empty(), "no step has `{part}` in its name. They are:\n  {names}");
    let named = |case: &Case| Ok((case.name(), case.plan(gpu).with_context(|| case.name())?));
    std::thread::scope(|scope| {
        let threads: Vec<_> = cases.into_iter().map(|case| scope.spawn(move || named(case))).collect();
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

pub fn bodies(plans: &[Named]) -> impl Iterator<Item = &shardwright_plan::Body> + Send {
    plans.iter().filter_map(|(_, plan)| Some(&plan.as_ref()?.body))
}

pub fn samples(gpu: &Gpu, plans: Vec<Named>, load: f64, progress: Progress) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for (name, plan) in plans {
        let Some(plan) = plan else {
            progress(&format!("{name}: left out, since this card cannot run it"), &[]);
            continue;
        };
        let plan = Plan::from_compiled(plan)?;
        let began = Instant::now();
        let mut trainer = Trainer::new(&plan, Device::Cuda).with_context(|| name.clone())?;
        let loaded = began.elapsed().as_secs_f64();
        let (seconds, timings) = measure(&plan, &mut trainer, load).with_context(|| name.clone())?;
        let launches: f64 = timings.iter().map(|timing| timing.seconds).sum::<f64>() / PROFILED as f64;
        // The clock swings by a tenth while the power limit finds its level, so both readings count.
        let own = of_profile(plan.body(), gpu, &timings, PROFILED as f64 * (seconds + launches) / 2.0);
        let times = format!("{:.1} ms a step, and {:.1} launch by launch", 1e3 * seconds, 1e3 * launches);
        progress(&format!("{name}: {loaded:.1} s to load, {times}"), &own);
        samples.extend(own);
    }
    samples.sort_by(|a: &Sample, b| a.kernel.cmp(&b.kernel));
    Ok(samples)
}

/// A step's seconds once the GPU has settled at its power limit, and the launches of the next few.
fn measure(plan: &Plan, trainer: &mut Trainer, load: f64) -> Result<(f64, Vec<Timing>)> {
    let examples = batch(plan, false, &mut Probe::default());
    trainer.set_lr(1e-9)?;
    trainer.init_for_even_routing()?;
    trainer.step(&examples)?;
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || began.elapsed().as_secs_f64() < load {
        let start = Instant::now();
        trainer.step(&examples)?;
        times.push(start.elapsed().as_secs_f64());
    }
    trainer.backend().start_profile()?;
    (0..PROFILED).try_for_each(|_| trainer.step(&examples).map(drop))?;
    Ok((super::rates::settled(times), trainer.backend().end_profile()?))
}

/// A launch that is timed by itself takes longer than in a graph: the shortest shows by how much. What is left is
/// scaled to the `seconds` that the same work is taken to need.
fn of_profile(body: &shardwright_plan::Body, gpu: &Gpu, timings: &[Timing], seconds: f64) -> Vec<Sample> {
    let shortest = timings.iter().map(|timing| timing.seconds).fold(f64::INFINITY, f64::min);
    let overhead = (shortest - 1e-6 * gpu.launch_us.held(1.0)).max(0.0);
    let scale = seconds / timings.iter().map(|timing| timing.seconds - overhead).sum::<f64>();
    let (prices, mut totals) = (Prices::of(gpu, body), Vec::<(Kernel, f64, f64)>::new());
    for timing in timings {
        let Some(kernel) = prices.kernel(&body.routines[timing.routine.0 as usize].ops[timing.op]) else {
            continue;
        };
        let at = totals.iter().position(|(known, ..)| *known == kernel).unwrap_or(totals.len());
        totals.extend((at == totals.len()).then_some((kernel, 0.0, 0.0)));
        totals[at].1 += scale * (timing.seconds - overhead);
        totals[at].2 += f64::from(timing.part == 0);
    }
    // A kernel with under a thousandth of the step tells little, and would only lengthen the profile.
    let telling = totals.into_iter().filter(|&(_, total, _)| total >= 1e-3 * seconds);
    telling.map(|(kernel, total, calls)| Sample::of(kernel, total / calls)).collect()
}

#[cfg(test)]
mod tests {
    use shardwright_plan::RoutineId;
    use shardwright_planner::{explain, gpu};

    use super::*;

    /// A card that is twice as slow as the profile says, where timing a launch adds 5 microseconds.
    #[test]
    fn the_samples_of_a_step_give_its_time_back() {
        let mut gpu = (*gpu::find("h200").unwrap()).clone();
        let plans: Vec<_> = CASES.iter().map(|case| case.plan(&gpu).unwrap().unwrap()).collect();
        let (report, mut timings) = (explain(&plans[7]), Vec::new());
        for (routine, own) in (0..).map(RoutineId).zip(&report.routines) {
            for (op, report) in (0..own.calls).flat_map(|_| own.ops.iter().enumerate()) {
                let seconds = 2.0 * report.seconds + 5e-6;
                timings.push(Timing { routine, op, part: 0, kernel: String::new(), seconds });
            }
        }
        let seconds = 2.0 * report.estimate.step_seconds;
        gpu.samples = of_profile(&plans[7].body, &gpu, &timings, seconds);
        let again = explain(&CASES[7].plan(&gpu).unwrap().unwrap()).estimate.step_seconds;
        assert!((again / seconds - 1.0).abs() <= 0.015, "{again} against {seconds}");
    }
}
