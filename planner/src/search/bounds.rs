//! Lower bounds on a layout's time and memory, from its kinds of unit alone.

use shardwright_plan::{Layout, Recompute};

use super::figures::Pass;
use super::overlap::Overlap;
use super::pipeline::{Suspect, least, least_of_forwards};
use super::shards::Sharded;
use super::sorts::{Loaded, Sorts};
use super::space::Point;
use super::stage::Stage;
use super::table::{Stop, Table};
use crate::Context;
use crate::assemble::pipeline;
use crate::cost::reserve::reserve_bytes;
use crate::model::units::Chain;
use crate::report::micro_batches;

/// Room for rounding.
const SLACK: f64 = 0.999;
/// Under ZeRO 3, FP8 weights are cast at other times, and temporaries may then pack a little better.
const MEMORY_SLACK: f64 = 0.995;

/// A layout's bounds. It cannot fit if `bytes` is more than its GPU has.
pub struct Least {
    pub point: Point,
    pub seconds: f64,
    pub bytes: f64,
    /// Of a tight bound, where one stage is worth compiling before the rest.
    pub suspect: Option<Suspect>,
}

/// For the layouts of one shape. The contexts that it is given are of that shape, and have no ZeRO.
pub struct Bounds<'a> {
    known: Loaded<'a>,
    plain: &'a Chain,
    /// For each sharding, by sort.
    shardings: Vec<(Point, Vec<Sharded>)>,
    /// No schedule changes it.
    reserve: Option<u64>,
    /// The last that were balanced.
    layers: Vec<u32>,
}

impl<'a> Bounds<'a> {
    pub fn new(
        (table, plain, sorts): (&'a Table, &'a Chain, &'a Sorts),
        context: &Context,
        shardings: &[Point],
        exact: bool,
    ) -> Result<Self, Stop> {
        let mut known = Loaded::new((table, plain, sorts), context, exact);
        let (given, prices) = (known.load(false, Recompute::None)?, context.prices());
        let sharded =
            |&point| (point, given.iter().map(|one| Sharded::of(context, &prices, one, point)).collect());
        Ok(Bounds {
            shardings: shardings.iter().map(sharded).collect(),
            known,
            plain,
            reserve: None,
            layers: Vec::new(),
        })
    }

    /// For each sharding under any schedule: some stage has the mean of the work and of the state, and one has the largest unit.
    pub fn of_any_schedule(&self, context: &Context) -> Vec<Least> {
        let (given, layout) = (self.known.at(false, Recompute::None), context.layout);
        let mut shares = vec![0.0; given.len()];
        self.known.sorts.of_units.iter().for_each(|&sort| shares[sort] += 1.0 / f64::from(layout.pp));
        let mean =
            |of: &dyn Fn(usize) -> f64| (0..given.len()).map(|sort| shares[sort] * of(sort)).sum::<f64>();
        let most = |of: &dyn Fn(usize) -> f64| (0..given.len()).map(of).fold(0.0, f64::max);
        let count = micro_batches(&context.batch(), layout.dp) as f64;
        let counting = f64::from(given.iter().any(|one| one.counts));
        let (reserve, overlap) = (reserve_bytes(context.spec, layout) as f64, Overlap::of(&context.prices()));
        let [forward, backward]: [Pass; 2] =
            [0, 1].map(|pass| given.iter().zip(&shares).map(|(one, &share)| one.passes[pass] * share).sum());
        let serial = most(&|sort| given[sort].passes.iter().map(|pass| pass.spent.total()).sum())
            .max(
                [forward, backward]
                    .iter()
                    .map(|pass| pass.sending.min(pass.spent.total() + pass.blocking))
                    .sum(),
            )
            .max(overlap.of_sums(backward.spent, 0.0) + backward.blocking - backward.hidden);
        let least = |(point, sharded): &(Point, Vec<Sharded>)| {
            let exchanges = [0, 1].map(|pass| mean(&|sort| sharded[sort].exchanges(pass)));
            let first = overlap.of_sums(forward.spent, exchanges[0]);
            let work = match layout.overlap {
                true => overlap.of_sums(forward.spent + backward.spent, exchanges[0] + exchanges[1]),
                false => first + overlap.of_sums(backward.spent, exchanges[1]),
            };
            let state = mean(&|sort| sharded[sort].state)
                .max(most(&|sort| sharded[sort].state + sharded[sort].buffers.iter().sum::<f64>()));
            let seconds = count * (work.max(serial) + counting * first) + mean(&|sort| sharded[sort].publish);
            Least { point: *point, seconds: SLACK * seconds, bytes: state + reserve, suspect: None }
        };
        self.shardings.iter().map(least).collect()
    }

    /// Leaves out the shardings that fail a test.
    pub fn retain(&mut self, keep: impl Fn(Point) -> bool) {
        self.shardings.retain(|(point, _)| keep(*point));
    }

    /// For each sharding under the schedule that `context` has.
    pub fn of_schedule(&mut self, context: &Context) -> Result<Vec<Least>, Stop> {
        let (known, layout, schedule) = (&mut self.known, context.layout, context.schedule());
        known.load(layout.zero_bubble, Recompute::None)?;
        let (sorts, given) = (known.sorts, known.at(false, Recompute::None));
        let is_balanced = layout.stage_layers.is_empty() && context.parts() > 1;
        if is_balanced && self.layers.len() != context.parts() {
            self.layers =
                pipeline::balance(sorts.of_units.iter().map(|&sort| given[sort].weight), context.parts());
        }
        let layers = if is_balanced { &self.layers } else { &layout.stage_layers };
        let (parts, count) = (self.plain.parts(layers), micro_batches(&context.batch(), layout.dp));
        let counting = f64::from(given.iter().any(|one| one.counts));
        let (overlap, mut all) = (Overlap::of(&context.prices()), Vec::new());
        // Exact bounds are for one sharding.
        let (zero, replicas) = match self.shardings[..] {
            [(point, _)] => (point.zero, point.replicas),
            _ => (0, 1),
        };
        let of_sharding = || reserve_bytes(context.spec, &Layout { zero, replicas, ..layout.clone() });
        let reserve = *self.reserve.get_or_insert_with(of_sharding) as f64;
        let room = (context.gpu.memory_bytes as f64 - reserve) / MEMORY_SLACK;
        let mut stages =
            Vec::from_iter((0..layout.pp).map(|stage| Stage::new(context, sorts, &parts, stage)));
        for (point, sharded) in &self.shardings {
            let (mut bytes, mut slots) = (0.0f64, Vec::with_capacity(stages.len()));
            for stage in &mut stages {
                stage.sharded = sharded;
                let (needed, slot) = stage.memory(known, context, room)?;
                bytes = bytes.max(needed);
                slots.push(slot);
            }
            let (mut seconds, mut suspect) = (f64::INFINITY, None);
            if bytes <= room {
                let load = |(stage, slot): (&Stage, f64)| stage.load(known, context, &overlap, slot);
                let loads = Vec::from_iter(stages.iter().zip(slots).map(load));
                let publish =
                    |stage: &Stage| stage.units().map(|unit| sharded[sorts.of_units[unit]].publish).sum();
                let update = stages.iter().map(publish).fold(0.0, f64::max);
                let (passes, slowest) = least(schedule, &loads);
                seconds = counting * least_of_forwards(&loads, count) + passes + update;
                // Bounds on pairs are loose. Megatron-LM's stages do not choose their recompute apart.
                suspect = (known.exact && layout.overlap && layout.pp > 1 && !context.megatron)
                    .then(|| Suspect { waits: slowest.waits.map(|seconds| SLACK * seconds), ..slowest });
            }
            let point = Point { vpp: layout.vpp, zero_bubble: layout.zero_bubble, ..*point };
            all.push(Least {
                point,
                seconds: SLACK * seconds,
                bytes: reserve + MEMORY_SLACK * bytes,
                suspect,
            });
        }
        Ok(all)
    }
}
