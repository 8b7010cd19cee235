//! Lower bounds on one stage's memory and passes.

use std::ops::Range;

use shardwright_plan::Recompute;

use super::figures::{Figures, Pass};
use super::overlap::Overlap;
use super::pipeline::Load;
use super::shards::Sharded;
use super::sorts::{Loaded, Sorts};
use super::table::Stop;
use crate::Context;
use crate::assemble::arena::buffer_turn;
use crate::report::micro_batches;

/// One stage of a layout.
pub struct Stage<'a> {
    pub index: u32,
    pub chunks: Vec<Range<usize>>,
    pub delayed: bool,
    pub slots: f64,
    /// By sort.
    pub sharded: &'a [Sharded],
    contents: Contents,
}

/// What no sharding changes, so that it is worked out once.
#[derive(Default)]
struct Contents {
    /// Each sort that it has, with its units that use each of a pair of buffers.
    sorts: Vec<(usize, [u32; 2])>,
    /// For the levels of recompute that have been needed.
    levels: Vec<Level>,
}

#[derive(Clone, Copy)]
struct Level {
    scratch: f64,
    /// In a slot.
    held: f64,
    /// The least scratch of a layer whose recompute is to be chosen.
    of_one: Option<f64>,
}

impl Stage<'_> {
    /// `parts` are the whole pipeline's.
    pub fn new(context: &Context, sorts: &Sorts, parts: &[Range<usize>], index: u32) -> Self {
        let (schedule, pp, mut contents) = (context.schedule(), context.layout.pp, Contents::default());
        let chunks = Vec::from_iter(parts.iter().skip(index as usize).step_by(pp as usize).cloned());
        contents.sorts.extend((0..sorts.each.len()).map(|sort| (sort, [0; 2])));
        for unit in chunks.iter().cloned().flatten() {
            contents.sorts[sorts.of_units[unit]].1[buffer_turn(unit)] += 1;
        }
        contents.sorts.retain(|&(_, counts)| counts != [0; 2]);
        let (delayed, slots) = (schedule.delay(index) > 0, schedule.slots(index, pp).into());
        Stage { index, chunks, delayed, slots, sharded: &[], contents }
    }

    pub fn units(&self) -> impl Iterator<Item = usize> + '_ {
        self.chunks.iter().cloned().flatten()
    }

    /// What a chunk has in a slot, with its ports.
    fn held(sorts: &Sorts, figures: &[Figures], units: &Range<usize>) -> f64 {
        let passing =
            |unit: usize, at: usize| sorts.of_units.get(unit).map_or(0.0, |&sort| figures[sort].passing[at]);
        let own: f64 = sorts.of_units[units.clone()].iter().map(|&sort| figures[sort].held).sum();
        own + passing(units.start, 1) + passing(units.end, 0)
    }

    /// The bytes of its arena with the first level of recompute that fits `room`, or else with the leanest; and the most
    /// that a slot can then have. As in `fit`, a part of a level fits only if all of it does.
    pub fn memory(&mut self, known: &mut Loaded, context: &Context, room: f64) -> Result<(f64, f64), Stop> {
        let (mut state, mut buffers) = (0.0, [[0.0f64; 2]; 2]);
        for &(sort, counts) in &self.contents.sorts {
            let own = &self.sharded[sort];
            for (turn, count) in buffers.iter_mut().zip(counts).filter(|&(_, count)| count > 0) {
                state += f64::from(count) * own.state;
                *turn = [0, 1].map(|role| turn[role].max(own.buffers[role]));
            }
        }
        let paired = context.layout.overlap;
        let copies = 1.0 + f64::from(paired);
        let fixed =
            state + buffers.iter().map(|[weights, gradients]| copies * weights + gradients).sum::<f64>();
        let (mut least, mut least_scratch) = (f64::INFINITY, 0.0f64);
        for (at, level) in [Recompute::None, Recompute::Selective, Recompute::Full].into_iter().enumerate() {
            if at == self.contents.levels.len() {
                let next = self.level(known, level, paired)?;
                self.contents.levels.push(next);
            }
            let Level { scratch: most, held, of_one } = self.contents.levels[at];
            least_scratch =
                if level == Recompute::None { most } else { least_scratch.max(of_one.unwrap_or(0.0)) };
            least = least.min(fixed + most + self.slots * held);
            if least <= room || of_one.is_none() {
                if context.megatron && level == Recompute::Selective {
                    known.load(self.delayed, Recompute::Full)?;
                }
                break;
            }
        }
        Ok((least, (room - fixed - least_scratch) / self.slots))
    }

    fn level(&self, known: &mut Loaded, level: Recompute, paired: bool) -> Result<Level, Stop> {
        // Rough figures know nothing of a delay, which moves some of the backward pass's scratch into the slots.
        let (sorts, trusted) = (known.sorts, f64::from(known.exact || !self.delayed));
        let scratch =
            |[forward, backward]: [f64; 2]| forward.max(trusted * backward) + forward * f64::from(paired);
        let figures = known.load(self.delayed, level)?;
        let of_stage = || self.contents.sorts.iter().map(|&(sort, _)| sort);
        let most = [0, 1].map(|pass| of_stage().map(|sort| figures[sort].scratch[pass]).fold(0.0, f64::max));
        let held = self.chunks.iter().map(|units| Self::held(sorts, figures, units)).fold(0.0, f64::max);
        // Any one layer may be the only one that has this level.
        let free = of_stage().filter(|&sort| sorts.each[sort].1).map(|sort| scratch(figures[sort].scratch));
        Ok(Level { scratch: scratch(most), held, of_one: free.reduce(f64::min) })
    }

    /// With the recompute that a `slot` of so many bytes needs.
    pub fn load(&self, known: &Loaded, context: &Context, overlap: &Overlap, slot: f64) -> Load {
        let (sorts, given, layout) = (known.sorts, known.at(self.delayed, Recompute::None), context.layout);
        let (mut load, count) = (Load::default(), micro_batches(&context.batch(), layout.dp));
        for (chunk, units) in (0..).zip(&self.chunks) {
            let turn = |&sort: &usize| (&given[sort], &self.sharded[sort], sorts.each[sort].1);
            let mut turns = Vec::from_iter(sorts.of_units[units.clone()].iter().map(turn));
            let forward = overlap.of_turns(0, &turns, Pass::default(), true);
            turns.reverse();
            let repeated = self.recompute(known, units, slot, context.megatron);
            let passes = [forward, overlap.of_turns(1, &turns, repeated, !self.delayed)];
            load.add_chunk(
                chunk,
                passes,
                context.schedule().outside(self.index, layout.pp, chunk, count),
                count,
            );
        }
        // The first chunk runs last, and its sums cannot start before it does.
        let sums = || sorts.of_units[self.chunks[0].clone()].iter().map(|&sort| self.sharded[sort].sums);
        load.late = (sums().sum::<f64>() - load.first[1]).max(sums().next().unwrap_or(0.0));
        load
    }

    /// The least that it takes to bring a chunk down to `slot` bytes as `fit` would. `memory` has loaded the levels.
    fn recompute(&self, known: &Loaded, units: &Range<usize>, slot: f64, megatron: bool) -> Pass {
        let sorts = known.sorts;
        let excess = Self::held(sorts, known.at(self.delayed, Recompute::None), units) - slot;
        let layers = sorts.of_units[units.clone()].iter().copied().filter(|&sort| sorts.each[sort].1);
        let climb = |(mut freed, mut seconds): (f64, Pass), from, to| {
            let (before, after) = (known.at(self.delayed, from), known.at(self.delayed, to));
            for (before, after) in layers.clone().filter_map(|sort| before.get(sort).zip(after.get(sort))) {
                if freed >= excess {
                    break;
                }
                freed += before.held - after.held;
                seconds = seconds + after.passes[1] + before.passes[1] * -1.0;
            }
            (freed, seconds)
        };
        let selective = climb(Default::default(), Recompute::None, Recompute::Selective);
        if !megatron {
            return climb(selective, Recompute::Selective, Recompute::Full).1;
        }
        // Megatron-LM's full recompute takes the place of its selective.
        let full = climb(Default::default(), Recompute::None, Recompute::Full);
        let is_cheaper = selective.0 >= excess && selective.1.spent.total() < full.1.spent.total();
        if is_cheaper { selective.1 } else { full.1 }
    }
}
