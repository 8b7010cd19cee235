//! Lower bounds on a layout's time and memory, from its kinds of unit alone.

use std::ops::Range;

use shardwright_plan::Recompute;

use super::figures::{Figures, Table, Variant};
use super::overlap::Overlap;
use super::shards::Sharded;
use super::space::{Point, Space};
use crate::assemble::arena::buffer_turn;
use crate::assemble::pipeline;
use crate::cost::time::Spent;
use crate::model::units::Chain;
use crate::report::micro_batches;
use crate::{Context, Error};

/// Room for rounding, and for the few small collectives of a unit that depend on `dp`.
const SLACK: f64 = 0.999;

/// A layout's bounds. It cannot fit if `bytes` is more than its GPU has.
pub struct Least {
    pub point: Point,
    pub seconds: f64,
    pub bytes: f64,
}

/// A space's units, by what sets them apart before it has stages.
pub struct Sorts {
    /// Each with whether its recompute is to be chosen.
    each: Vec<(Variant, bool)>,
    of_units: Vec<usize>,
}

impl Sorts {
    pub fn of(space: &Space, plain: &Chain) -> Self {
        let mut each = Vec::new();
        let of_units = plain.units.iter().map(|unit| {
            let recompute = plain.recompute(unit, &space.base);
            let automatic = unit.layer.is_some_and(|layer| space.automatic.binary_search(&layer).is_ok());
            let sort = (Variant { kind: unit.kind, recompute, delayed: false }, automatic);
            each.iter().position(|known| *known == sort).unwrap_or_else(|| {
                each.push(sort);
                each.len() - 1
            })
        });
        Sorts { of_units: of_units.collect(), each }
    }
}

/// For the layouts of one shape. The contexts that it is given are of that shape, and have no ZeRO.
pub struct Bounds<'a> {
    table: &'a mut Table,
    plain: &'a Chain,
    sorts: &'a Sorts,
    /// Exact figures give tighter bounds, and take more compiling.
    exact: bool,
    /// By sort, delay and recompute.
    figures: Vec<[[Option<Figures>; 3]; 2]>,
    /// For each sharding, by sort.
    shardings: Vec<(Point, Vec<Sharded>)>,
}

impl<'a> Bounds<'a> {
    pub fn new(
        (table, plain, sorts): (&'a mut Table, &'a Chain, &'a Sorts),
        context: &Context,
        shardings: &[Point],
        exact: bool,
    ) -> Result<Self, Error> {
        let figures = vec![Default::default(); sorts.each.len()];
        let mut bounds = Bounds { table, plain, sorts, exact, figures, shardings: Vec::new() };
        let given = bounds.given(context, false)?;
        let sharded = |&point| (point, given.iter().map(|one| Sharded::of(context, one, point)).collect());
        bounds.shardings = shardings.iter().map(sharded).collect();
        Ok(bounds)
    }

    fn figures(
        &mut self,
        context: &Context,
        sort: usize,
        delayed: bool,
        recompute: Recompute,
    ) -> Result<&Figures, Error> {
        // The head runs whole, and the embedding has nothing but a weight gradient.
        let delayed = delayed && sort != 0 && sort + 1 != self.sorts.each.len();
        let variant = Variant { recompute, delayed, ..self.sorts.each[sort].0 };
        let known = &mut self.figures[sort][usize::from(delayed)][recompute as usize];
        Ok(match known {
            Some(figures) => figures,
            None if self.exact => known.insert(self.table.exact(context, self.plain, variant)?),
            None => known.insert(self.table.rough(context, self.plain, variant)?),
        })
    }

    /// By sort, with no more recompute than the space fixes.
    fn given(&mut self, context: &Context, delayed: bool) -> Result<Vec<Figures>, Error> {
        let sorts = self.sorts.each.iter().enumerate();
        sorts
            .map(|(sort, (variant, _))| self.figures(context, sort, delayed, variant.recompute).copied())
            .collect()
    }

    /// For each sharding under any schedule: some stage has the mean of the work and of the state, and one has the largest unit.
    pub fn of_any_schedule(&mut self, context: &Context) -> Result<Vec<Least>, Error> {
        let (given, layout) = (self.given(context, false)?, context.layout);
        let mut shares = vec![0.0; given.len()];
        self.sorts.of_units.iter().for_each(|&sort| shares[sort] += 1.0 / f64::from(layout.pp));
        let mean =
            |of: &dyn Fn(usize) -> f64| (0..given.len()).map(|sort| shares[sort] * of(sort)).sum::<f64>();
        let most = |of: &dyn Fn(usize) -> f64| (0..given.len()).map(of).fold(0.0, f64::max);
        let count = micro_batches(&context.batch(), layout.dp) as f64;
        let counting = f64::from(given.iter().any(|one| one.counts));
        let reserve = crate::cost::reserve::reserve_bytes(context.spec, layout) as f64;
        let overlap = Overlap::of(&context.prices());
        let least = |(point, sharded): &(Point, Vec<Sharded>)| {
            let passes = [0, 1].map(|pass| {
                let work = given.iter().zip(&shares).map(|(one, &share)| one.seconds[pass] * share).sum();
                overlap.of_sums(work, mean(&|sort| sharded[sort].exchanges(pass)))
            });
            let work = most(&|sort| pipeline::total(given[sort].seconds)).max(passes.iter().sum());
            let work = work.max(mean(&|sort| given[sort].sending));
            let state = mean(&|sort| sharded[sort].state)
                .max(most(&|sort| sharded[sort].state + sharded[sort].buffers));
            Least {
                point: *point,
                seconds: SLACK
                    * (count * (work + counting * passes[0]) + mean(&|sort| sharded[sort].publish)),
                bytes: state + reserve,
            }
        };
        Ok(self.shardings.iter().map(least).collect())
    }

    /// Leaves out the shardings that fail a test.
    pub fn retain(&mut self, keep: impl Fn(Point) -> bool) {
        self.shardings.retain(|(point, _)| keep(*point));
    }

    /// For each sharding under the schedule that `context` has, as in `Timer::least`.
    pub fn of_schedule(&mut self, context: &Context) -> Result<Vec<Least>, Error> {
        let (layout, schedule, sorts) = (context.layout, context.schedule(), &self.sorts.of_units);
        let given = [self.given(context, false)?, self.given(context, layout.zero_bubble)?];
        let layers = match layout.stage_layers.is_empty() && context.parts() > 1 {
            true => {
                let units = sorts.iter().map(|&sort| pipeline::total(given[0][sort].seconds));
                pipeline::balance(units, context.parts())
            }
            false => layout.stage_layers.clone(),
        };
        let (parts, reserve) =
            (self.plain.parts(&layers), crate::cost::reserve::reserve_bytes(context.spec, layout) as f64);
        let count = micro_batches(&context.batch(), layout.dp) as f64;
        let counting = f64::from(given[0].iter().any(|one| one.counts));
        let (shardings, mut all) = (std::mem::take(&mut self.shardings), Vec::new());
        let (overlap, mut turns) = (Overlap::of(&context.prices()), Vec::new());
        for (point, sharded) in &shardings {
            let [mut seconds, mut update, mut bytes, mut wait, mut tail, mut counted] = [0.0f64; 6];
            for stage in 0..layout.pp {
                let (delayed, slots) =
                    (schedule.delay(stage) > 0, f64::from(schedule.slots(stage, layout.pp)));
                let given = &given[usize::from(delayed)];
                let chunks = parts.iter().skip(stage as usize).step_by(layout.pp as usize);
                let ([mut state, mut scratch, mut publish], mut buffers) = ([0.0f64; 3], [0.0f64; 2]);
                for unit in chunks.clone().cloned().flatten() {
                    let (own, turn) = (&sharded[sorts[unit]], &mut buffers[buffer_turn(unit)]);
                    (state, publish, *turn) =
                        (state + own.state, publish + own.publish, turn.max(own.buffers));
                    scratch = scratch.max(given[sorts[unit]].scratch);
                }
                let fixed = reserve + state + scratch + buffers[0] + buffers[1];
                let (room, mut work, mut forwards) =
                    ((context.gpu.memory_bytes as f64 - fixed) / slots, 0.0, 0.0);
                let (mut first, mut sending) = (None, 0.0);
                for units in chunks {
                    let held: f64 = sorts[units.clone()].iter().map(|&sort| given[sort].held).sum();
                    let (freed, repeated) = self.recompute(context, units, delayed, held - room)?;
                    bytes = bytes.max(fixed + slots * (held - freed));
                    let turn = |&sort: &usize| (&given[sort], &sharded[sort], self.sorts.each[sort].1);
                    turns.clear();
                    turns.extend(sorts[units.clone()].iter().map(turn));
                    let forward = overlap.of_turns(0, &turns, Spent::default(), true);
                    turns.reverse();
                    let passes = [forward, overlap.of_turns(1, &turns, repeated, !delayed)];
                    (work, forwards) = (work + passes[0] + passes[1], forwards + passes[0]);
                    sending += turns.iter().map(|turn| turn.0.sending).sum::<f64>();
                    first.get_or_insert((passes, units.clone()));
                }
                // The first chunk runs last, and its sums cannot start before it does.
                let ([forward, backward], units) = first.expect("a stage has a chunk");
                let sums: f64 = sorts[units.clone()].iter().map(|&sort| sharded[sort].sums).sum();
                let late = (sums - backward).max(sharded[sorts[units.start]].sums);
                seconds = seconds.max(wait + count * work + late.max(tail)).max(wait + count * sending);
                counted = counted.max(counting * (wait + count * forwards));
                (wait, update) = (wait + forward, update.max(publish));
                tail += if layout.zero_bubble { 0.0 } else { backward };
            }
            let point = Point { vpp: layout.vpp, zero_bubble: layout.zero_bubble, ..*point };
            all.push(Least { point, seconds: SLACK * (counted + seconds + update), bytes });
        }
        self.shardings = shardings;
        Ok(all)
    }

    /// Frees `excess` bytes of a chunk's slot as `fit` would, or else all that it can. Returns the bytes, and the seconds
    /// that this takes at least.
    fn recompute(
        &mut self,
        context: &Context,
        units: &Range<usize>,
        delayed: bool,
        excess: f64,
    ) -> Result<(f64, Spent), Error> {
        if excess <= 0.0 {
            return Ok(Default::default());
        }
        let sorts = self.sorts;
        let layers = sorts.of_units[units.clone()].iter().copied().filter(|&sort| sorts.each[sort].1);
        let mut climb = |(mut freed, mut seconds): (f64, Spent), from, to| {
            for sort in layers.clone() {
                if freed >= excess {
                    break;
                }
                let mut of = |recompute| {
                    self.figures(context, sort, delayed, recompute).map(|one| (one.held, one.seconds[1]))
                };
                let (before, after) = (of(from)?, of(to)?);
                (freed, seconds) = (freed + before.0 - after.0, seconds + after.1 + before.1 * -1.0);
            }
            Ok::<_, Error>((freed, seconds))
        };
        let selective = climb(Default::default(), Recompute::None, Recompute::Selective)?;
        if !context.megatron {
            return climb(selective, Recompute::Selective, Recompute::Full);
        }
        // Megatron-LM's full recompute takes the place of its selective.
        let full = climb(Default::default(), Recompute::None, Recompute::Full)?;
        let cheaper = if selective.1.total() < full.1.total() { selective.1 } else { full.1 };
        Ok(if selective.0 >= excess { (selective.0, cheaper) } else { full })
    }
}
