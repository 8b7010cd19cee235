//! The learning rate of a run: its flags, the recipe for pretrained weights, and what a resumed run keeps.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use shardwright_runtime::{Decay, PlanInternals, RateSchedule, Steps, Trainer};

use super::{Args, non_negative};
use crate::terminal::{self, counted};

/// The share of the peak rate that the recipe ends at, so that a run can be made longer.
const FLOOR: f64 = 0.1;
const LONGEST_WARMUP: u64 = 100;

#[derive(clap::Args)]
pub struct ScheduleArgs {
    /// How the rate falls after the warm-up [default: the spec's; or else cosine for pretrained weights]
    #[arg(long, value_name = "CURVE")]
    schedule: Option<Curve>,
    /// The steps over which the rate rises [default: the spec's; or else a tenth of the run, up to 100]
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// The step at which the decay ends [default: the spec's, or else the last]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    decay_steps: Option<u64>,
    /// Under wsd, the last steps, over which the rate falls [default: the spec's, or else a fifth]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    cooldown: Option<u64>,
    /// The share of the peak rate that the decay ends at [default: the spec's, or else 0.1]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    floor: Option<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Curve {
    Constant,
    Linear,
    Cosine,
    /// Warm-up, stable, decay: constant, and then linear over the cooldown
    Wsd,
}

/// Where a run's schedule comes from, before the flags.
#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// A new run takes the plan's, as does a resumed one whose spec has another than before.
    Plan,
    /// A new run from pretrained weights, whose spec leaves it open.
    Recipe,
    /// A resumed run keeps its own.
    Stored,
    /// A run that stored no settings decays over whatever length it is resumed with.
    Stretched,
}

/// For a trainer that has its weights. `length` counts the steps from the start of the run.
pub fn set(trainer: &mut Trainer, args: &Args, basis: Basis, length: Steps) -> Result<()> {
    let before = (trainer.steps() > 0).then(|| describe(trainer));
    set_numbers(trainer, args)?;
    let last = length.count;
    if basis != Basis::Stored || trainer.schedule().decay == Decay::Constant {
        trainer.set_run_length(last);
    }
    let base = match basis {
        Basis::Plan => trainer.plan().body().optimizer.schedule,
        Basis::Recipe => recipe(last),
        Basis::Stored | Basis::Stretched => trainer.schedule(),
    };
    let mut schedule = args.schedule.over(base, basis)?;
    let in_force = RateSchedule { total_steps: schedule.total_steps.or(Some(last)), ..schedule };
    if in_force != trainer.schedule() {
        schedule.total_steps = schedule.total_steps.filter(|_| schedule.decay != Decay::Constant);
        trainer.set_schedule(schedule).context("--floor")?;
    }
    for (was, now) in before.into_iter().flatten().zip(describe(trainer)).filter(|(was, now)| was != now) {
        terminal::notice(format_args!("the run had {was}, and goes on with {now}"));
    }
    check_steps(trainer, basis, length)
}

/// The flags that need no length.
pub fn set_numbers(trainer: &mut Trainer, args: &Args) -> Result<()> {
    args.lr.map(|lr| trainer.set_lr(lr)).transpose().context("--lr")?;
    args.weight_decay.map(|decay| trainer.set_weight_decay(decay)).transpose().context("--weight-decay")?;
    args.clip.map(|norm| trainer.set_clip(norm)).transpose().context("--clip").map(drop)
}

fn recipe(steps: u64) -> RateSchedule {
    let warmup_steps = steps.div_ceil(10).clamp(2, LONGEST_WARMUP).min(steps / 2);
    // A single step would take only the floor's rate.
    let decay = if steps > 1 { Decay::Cosine } else { Decay::Constant };
    RateSchedule { decay, warmup_steps, total_steps: None, floor: FLOOR }
}

impl ScheduleArgs {
    fn over(&self, base: RateSchedule, basis: Basis) -> Result<RateSchedule> {
        let mut decay = self.schedule.map_or(base.decay, |curve| match curve {
            Curve::Constant => Decay::Constant,
            Curve::Linear => Decay::Linear,
            Curve::Cosine => Decay::Cosine,
            Curve::Wsd if matches!(base.decay, Decay::Wsd { .. }) => base.decay,
            Curve::Wsd => Decay::Wsd { cooldown: None },
        });
        match &mut decay {
            Decay::Wsd { cooldown } => *cooldown = self.cooldown.or(*cooldown),
            _ => ensure!(self.cooldown.is_none(), "--cooldown needs --schedule wsd"),
        }
        ensure!(
            decay != Decay::Constant || (self.decay_steps.is_none() && self.floor.is_none()),
            "--decay-steps and --floor shape a decay, and the rate is constant; give --schedule linear or cosine"
        );
        let is_flat = basis == Basis::Recipe && decay == Decay::Constant;
        let floor =
            if base.decay == Decay::Constant && decay != Decay::Constant { FLOOR } else { base.floor };
        Ok(RateSchedule {
            decay,
            warmup_steps: self.warmup.unwrap_or(if is_flat { 0 } else { base.warmup_steps }),
            total_steps: self.decay_steps.or(base.total_steps),
            floor: self.floor.unwrap_or(floor),
        })
    }
}

/// Refuses steps that would have no rate, and tells of those that have less than was asked for.
fn check_steps(trainer: &Trainer, basis: Basis, length: Steps) -> Result<()> {
    let (RateSchedule { decay, warmup_steps, total_steps, floor }, last) = (trainer.schedule(), length.count);
    if last <= trainer.steps() {
        return Ok(());
    }
    if trainer.lr() == 0.0 {
        terminal::notice("the rate is 0, so no weight changes");
    }
    if warmup_steps > last {
        terminal::notice(format_args!(
            "the run ends at step {last}, before its warm-up of {warmup_steps} does"
        ));
    }
    if let Some(end) = total_steps.filter(|&end| decay != Decay::Constant && end < last && length.is_exact) {
        let advice = format!("--decay-steps {last} spreads the decay over the whole run");
        ensure!(
            floor > 0.0 || basis == Basis::Stretched,
            "the rate has decayed to 0 after step {end}, so the steps up to {last} would learn nothing; {advice}"
        );
        let rate = trainer.lr_at(last)?;
        terminal::notice(format_args!(
            "the decay ends at step {end}, and the rate stays at {rate:.2e}; {advice}"
        ));
    }
    Ok(())
}

/// The rate with its schedule, the weight decay and the clipping.
pub fn describe(trainer: &Trainer) -> [String; 3] {
    let RateSchedule { decay, warmup_steps, total_steps, floor } = trainer.schedule();
    let mut rate = format!("rate {:.2e}", trainer.lr());
    if warmup_steps > 0 {
        rate += &format!(" after {} of warm-up", counted(warmup_steps, "step"));
    }
    if decay != Decay::Constant {
        let curve = if decay == Decay::Cosine { "cosine" } else { "linear" };
        rate += &format!(", with {curve} decay to {:.2e}", floor * trainer.lr());
        rate.extend(total_steps.map(|end| format!(" at step {end}")));
        if let Decay::Wsd { cooldown } = decay {
            rate += &format!(
                ", over the last {}",
                cooldown.map_or("fifth".into(), |steps| counted(steps, "step"))
            );
        }
    }
    let clip =
        if trainer.clip() > 0.0 { format!("clipping at {}", trainer.clip()) } else { "no clipping".into() };
    [rate, format!("weight decay {}", trainer.weight_decay()), clip]
}
