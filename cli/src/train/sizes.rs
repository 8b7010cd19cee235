//! The length of a row and the rows of a step, where nobody named them: chosen for the data.

use anyhow::Result;
use shardwright_driver::Plan;
use shardwright_plan::Envelope;
use shardwright_runtime::{Dataset, PlanInternals, Survey};
use shardwright_spec::{Choice, Positions};

use crate::data_args::{DataArgs, OverlongArg};
use crate::machine::{Machine, Picks};
use crate::source::Blueprint;
use crate::terminal;

const SHORTEST_ROW: u64 = 128;
const LONGEST_ROW: u64 = 32768;
const MOST_STEP_TOKENS: f64 = (1 << 21) as f64;

/// Which of the two are open.
#[derive(Clone, Copy)]
pub struct Open {
    pub seq: bool,
    pub batch: bool,
}

impl Open {
    /// Random weights keep the smallest batch. A choice for over-long examples is about the row that is known.
    pub fn of(blueprint: &Blueprint, is_pretrained: bool, reading: &DataArgs) -> Self {
        let Blueprint { spec, flags, plan, .. } = blueprint;
        let names_overlong = !matches!(reading.overlong, None | Some(OverlongArg::Auto));
        let batch = flags.global_batch.or(spec.train.global_batch).is_none();
        Self {
            seq: plan.is_none() && !names_overlong && flags.seq.or(spec.train.seq).is_none(),
            batch: is_pretrained && plan.as_ref().map_or(batch, |plan| plan.envelope().layout.open_batch),
        }
    }

    /// The plan for `data`, which was opened for `draft`, the blueprint's own.
    pub fn fit(
        self,
        blueprint: &Blueprint,
        (machine, picks): (&Machine, Picks),
        draft: Plan,
        data: Dataset,
    ) -> Result<(Plan, Dataset)> {
        let layout = &draft.envelope().layout;
        let tokens = step_tokens(data.survey());
        let sized = |seq: u64| {
            // A power of two gives the same step on most numbers of GPUs.
            let rows = (tokens / seq as f64).log2().round().max(0.0).exp2() as u64;
            let rows =
                if self.batch { rows.next_multiple_of(layout.global_batch) } else { layout.global_batch };
            if (seq, rows) == (layout.seq, layout.global_batch) {
                return Ok(draft.clone());
            }
            if blueprint.plan.is_some() {
                return with_batch(&draft, rows);
            }
            let mut sized = blueprint.clone();
            (sized.flags.seq, sized.flags.global_batch) = (Some(seq), Some(rows));
            sized.compile(machine, picks)
        };
        let wanted = if self.seq { self.row(blueprint, layout.seq, data.survey()) } else { layout.seq };
        let shorter = std::iter::successors(Some(wanted), |&seq| Some(seq.next_power_of_two() / 2));
        let mut others = shorter.take_while(|&seq| seq > layout.seq || (seq == wanted && seq < layout.seq));
        let fitting = others
            .find_map(|seq| sized(seq).ok().filter(|plan| picks == Picks::Memory || machine.holds(plan)));
        let plan = fitting.map_or_else(|| sized(layout.seq), Ok)?;
        if (plan.seq() as u64) < wanted {
            terminal::notice(format_args!(
                "rows of {wanted} tokens would hold the longest example, but do not fit"
            ));
        }
        let data = data.for_plan(&plan)?;
        Ok((plan, data))
    }

    /// Long enough for each example that must stay whole, and no longer than a step needs.
    fn row(self, blueprint: &Blueprint, usual: u64, survey: &Survey) -> u64 {
        let model = &blueprint.spec.model;
        let learned = if let Positions::Learned { count } = model.positions { Some(count) } else { None };
        let most = [learned, model.max_positions].into_iter().flatten().fold(LONGEST_ROW, u64::min);
        let [whole, text] =
            [survey.longest_whole, survey.longest_text].map(|tokens| tokens.saturating_sub(1) as u64);
        if whole > usual {
            return whole.next_multiple_of(1024).min(most);
        }
        if !self.batch || !survey.is_exact {
            return usual;
        }
        let step = step_tokens(survey).log2().round().exp2() as u64;
        whole.max(text).max(step).max(SHORTEST_ROW).next_power_of_two().min(usual)
    }
}

/// A step and the number of steps both grow with the square root of the data. A step has 16 examples, unless that
/// would leave fewer than 8 steps.
fn step_tokens(survey: &Survey) -> f64 {
    let tokens = survey.tokens.max(1) as f64;
    let sixteen = 16.0 * tokens / survey.examples.max(1) as f64;
    (8.0 * tokens.sqrt()).max(sixteen.min(tokens / 8.0)).min(MOST_STEP_TOKENS)
}

/// The number of micro-batches is a run-time value, so the plan's memory and kernels stay as they are.
pub fn with_batch(plan: &Plan, global_batch: u64) -> Result<Plan> {
    let mut envelope: Envelope = plan.envelope().clone();
    envelope.layout.global_batch = global_batch;
    Ok(Plan::from_compiled(shardwright_driver::compile_envelope(&envelope)?)?)
}

/// A micro-batch with more rows than a step would compute on padding.
pub fn limit_micro_batch(blueprint: &mut Blueprint) {
    let Blueprint { spec, flags, plan, .. } = blueprint;
    let in_spec = if let Choice::Fixed(rows) = spec.train.micro_batch { Some(rows) } else { None };
    let in_plan = plan.as_ref().map(|plan| &plan.envelope().layout);
    let named = flags
        .micro_batch
        .or(in_spec.filter(|_| flags.auto.is_empty()))
        .zip(flags.global_batch.or(spec.train.global_batch));
    let sizes = in_plan.map_or(named, |layout| Some((layout.micro_batch, layout.global_batch)));
    let Some((micro, global)) = sizes.filter(|&(micro, global)| micro > global && global > 0) else { return };
    let cause = format!("a micro-batch of {micro} rows is more than the {global} of a step");
    if plan.is_some() {
        return terminal::notice(format_args!(
            "{cause}, so the rest is padding; compile with --micro-batch {global}"
        ));
    }
    terminal::notice(format_args!("{cause}, so it is {global}"));
    flags.micro_batch = Some(global);
}
