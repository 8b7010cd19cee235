//! Lays out a stage's arena, region by region, and so decides what each unit's bases are bound to.
//!
//! Units run one at a time, so all of them share one scratch region: two buffers that pass a value from unit to unit
//! in turn, then the running unit's deferred values and its scratch. Whole copies of sharded buckets have two buffers
//! each too, so that one unit's can travel while its neighbour computes.

use std::collections::BTreeMap;
use std::ops::Range;

use shardwright_plan::op::{DropoutKey, SQUARE_PARTIALS};
use shardwright_plan::{BaseRole, Binding, Category, Port, Ports, Region};

use crate::assemble::muon;
use crate::assemble::optimizer::HYPER_BYTES;
use crate::assemble::stages::Contents;
use crate::base::bytes::{Bump, align};
use crate::passes::Compiled;
use crate::passes::lower::Key;
use crate::passes::schedule::Section;

/// What the GEMM library asks for on Hopper. A plan that is smaller than this takes its own size again.
const WORKSPACE_BYTES: u64 = 32 << 20;

const BACKWARD: &[Section] = &[Section::InputGradient, Section::WeightGradient];
const AFTER_FORWARD: &[Section] = &[Section::Score, Section::InputGradient, Section::WeightGradient];
const ALL: &[Section] = &[Section::Forward, Section::Score, Section::InputGradient, Section::WeightGradient];
/// What a unit takes from the one below or gives to it, and what that one calls it.
const UP: (BaseRole, BaseRole) = (BaseRole::Input, BaseRole::Output);
const DOWN: (BaseRole, BaseRole) = (BaseRole::InputGradient, BaseRole::OutputGradient);

#[derive(Default)]
pub struct Arena {
    pub regions: Vec<Region>,
    /// All from here on is dead between steps, and a sampler's to use.
    pub idle: u64,
    bump: Bump,
    slots: u64,
    /// What all units share.
    pub common: BTreeMap<Key, u64>,
    own: BTreeMap<(usize, Key), u64>,
    scratch: BTreeMap<(usize, Section), u64>,
}

/// `units` are those of the whole model.
struct Builder<'a> {
    arena: Arena,
    stage: &'a Contents,
    units: &'a [&'a Compiled],
    /// The scratch that the optimizer needs.
    update_bytes: u64,
}

impl Arena {
    pub fn of(stage: &Contents, units: &[&Compiled], sampler_bytes: Option<u64>) -> Self {
        let mut builder = Builder {
            arena: Arena { slots: stage.slots.into(), ..Arena::default() },
            stage,
            units,
            update_bytes: 0,
        };
        builder.state(Category::Weights, &[BaseRole::Weights]);
        builder.state(Category::ComputeWeights, &[BaseRole::ComputeWeights]);
        builder.per_unit(Category::Quantized, Key::Own(BaseRole::Quantized));
        builder.arena.common.insert(Key::AllGradients, builder.arena.bytes());
        builder.state(Category::Gradients, &[BaseRole::Gradients]);
        builder.state(Category::Moments, &[BaseRole::FirstMoments, BaseRole::SecondMoments]);
        builder.shared(Category::Constants, |key| matches!(key, Key::RopeTable(_)));
        builder.statistics();
        builder.per_unit(Category::Scales, Key::Amaxes);
        builder.control();
        builder.shared(Category::Batch, |key| matches!(key, Key::Column(..)));
        builder.gathered();
        let idle = builder.arena.bytes();
        builder.overlay(Category::Activations, Builder::activations);
        for round in muon::rounds(stage, units) {
            builder.arena.scratch.insert((round.members[0].unit, Section::Muon), builder.arena.bytes());
            builder.update_bytes = builder.update_bytes.max(round.scratch_bytes());
        }
        builder.overlay(Category::Scratch, Builder::scratch);
        let mut arena = Arena { idle, ..builder.arena };
        let room = arena.bytes() - idle + WORKSPACE_BYTES.min(arena.bytes());
        arena.bump.take(sampler_bytes.map_or(0, |bytes| bytes.saturating_sub(room)));
        arena.close(Category::Scratch);
        arena.bump.take(WORKSPACE_BYTES.min(arena.bytes()));
        arena.close(Category::Workspace);
        arena
    }

    pub fn bytes(&self) -> u64 {
        self.bump.end()
    }

    pub fn bytes_of(&self, category: Category) -> u64 {
        let regions = self.regions.iter().filter(|region| region.category == category);
        regions.fold(0, |bytes, region| bytes.saturating_add(region.bytes))
    }

    /// Where a unit's base lies, in the first slot. Not for `Key::Piece`.
    pub fn offset(&self, unit: usize, section: Section, key: &Key) -> u64 {
        match self.common.get(key) {
            Some(&offset) => offset,
            None if *key == Key::Own(BaseRole::Scratch) => self.scratch[&(unit, section)],
            None => self.own[&(unit, key.clone())],
        }
    }

    pub fn dropout_keys(&self) -> Vec<DropoutKey> {
        let keys = self.own.iter().filter(|((_, key), _)| *key == Key::Dropout);
        keys.map(|(&(unit, _), &offset)| DropoutKey { unit: unit as u32, offset }).collect()
    }

    /// A micro-batch has its own batch columns and activations.
    pub fn binding(&self, offset: u64) -> Binding {
        let region = self.regions.iter().rfind(|region| region.offset <= offset);
        let per_slot = region.filter(|region| is_per_slot(region.category));
        Binding { offset, slot_stride: per_slot.map_or(0, |region| region.bytes / self.slots), piece: None }
    }

    pub fn ports(&self, chunk: &Range<usize>, units: &[&Compiled]) -> Ports {
        let port = |unit: usize, role, bytes: u64| {
            (bytes > 0).then(|| Port { at: self.binding(self.own[&(unit, Key::Own(role))]), bytes })
        };
        let ([x, dx], [y, dy]) = (passing(units, chunk.start), passing(units, chunk.end));
        Ports {
            input: port(chunk.start, UP.0, x),
            input_gradient: port(chunk.start, DOWN.0, dx),
            output: port(chunk.end - 1, UP.1, y),
            output_gradient: port(chunk.end - 1, DOWN.1, dy),
        }
    }

    /// Makes a region of all that was taken since the last one, with a copy for each slot if it needs them.
    fn close(&mut self, category: Category) {
        let offset = self.regions.last().map_or(0, |region| region.offset + region.bytes);
        if is_per_slot(category) {
            self.bump.take((self.bytes() - offset).saturating_mul(self.slots - 1));
        }
        if self.bytes() > offset {
            self.regions.push(Region { category, offset, bytes: self.bytes() - offset });
        }
    }
}

fn is_per_slot(category: Category) -> bool {
    matches!(category, Category::Batch | Category::Activations)
}

/// The bytes of the activations and of the gradient that pass between a unit and the one below it.
fn passing(units: &[&Compiled], upper: usize) -> [u64; 2] {
    [UP.0, DOWN.0].map(|role| units.get(upper).map_or(0, |unit| unit.bytes(ALL, &Key::Own(role))))
}

impl Builder<'_> {
    /// Each stored bucket takes `bytes`, at one offset for all the units that use it.
    fn per_bucket(&mut self, key: impl Fn(usize) -> Key, bytes: impl Fn(&Compiled, usize) -> u64) {
        let sizes = self.stage.buckets.iter().map(|stored| bytes(self.units[stored.unit], stored.bucket));
        let offsets: Vec<_> = sizes.map(|bytes| self.arena.bump.take(bytes)).collect();
        let uses =
            self.stage.index.iter().map(|(&(unit, bucket), &stored)| ((unit, key(bucket)), offsets[stored]));
        self.arena.own.extend(uses);
    }

    fn state(&mut self, category: Category, roles: &[BaseRole]) {
        for &role in roles {
            self.per_bucket(
                |bucket| Key::State(role, bucket),
                |unit, bucket| unit.storage.buckets[bucket].bytes(role),
            );
        }
        self.arena.close(category);
    }

    fn shared(&mut self, category: Category, belongs: fn(&Key) -> bool) {
        let mut bases = BTreeMap::new();
        for routine in self.stage.units().flat_map(|unit| self.units[unit].routines.values()) {
            bases.extend(routine.keys.iter().filter(|key| belongs(key)).map(|key| (key, routine.bytes(key))));
        }
        for (key, bytes) in bases {
            self.arena.common.insert(key.clone(), self.arena.bump.take(bytes));
        }
        self.arena.close(category);
    }

    fn per_unit(&mut self, category: Category, key: Key) {
        for unit in self.stage.units() {
            let bytes = self.units[unit].routines.values().map(|routine| routine.bytes(&key)).max();
            self.arena.own.extend(
                bytes
                    .filter(|&bytes| bytes > 0)
                    .map(|bytes| ((unit, key.clone()), self.arena.bump.take(bytes))),
            );
        }
        self.arena.close(category);
    }

    fn statistics(&mut self) {
        for unit in self.stage.units() {
            let Some(forward) = self.units[unit].routines.get(&Section::Forward) else { continue };
            let lasts = |key: &&Key| {
                matches!(key, Key::Statistics(_) | Key::StepLoad(_) | Key::Replay(_) | Key::Dropout)
            };
            for key in forward.keys.iter().filter(lasts) {
                self.arena.own.insert((unit, key.clone()), self.arena.bump.take(forward.bytes(key)));
            }
        }
        self.arena.close(Category::Statistics);
    }

    /// The host overwrites the first of these two regions whole.
    fn control(&mut self) {
        let trains = |unit: &Compiled, bucket: usize| u64::from(unit.storage.buckets[bucket].trains());
        self.per_bucket(Key::Hyper, |unit, at| {
            trains(unit, at) * unit.storage.members(at).count() as u64 * HYPER_BYTES
        });
        self.arena.close(Category::Control);
        for (key, bytes) in
            [(Key::MaxNorm, 8), (Key::Clip, 8), (Key::SquareSum, 4 * SQUARE_PARTIALS), (Key::AllSquares, 0)]
        {
            self.arena.common.insert(key, self.arena.bump.take(bytes));
        }
        self.per_bucket(Key::Squares, |unit, bucket| trains(unit, bucket) * 4 * SQUARE_PARTIALS);
        self.arena.close(Category::Control);
    }

    /// A region that each chunk lays out in its own way.
    fn overlay(&mut self, category: Category, lay_out: fn(&mut Self, Range<usize>, Bump) -> u64) {
        let (start, stage) = (self.arena.bump, self.stage);
        let end = stage.chunks.iter().map(|chunk| lay_out(self, chunk.clone(), start)).max();
        self.arena.bump.take(end.unwrap_or(0).saturating_sub(start.end()));
        self.arena.close(category);
    }

    /// Puts what passes between a unit and the one below it at `offset`, for those of the two that are in the chunk.
    fn connect(&mut self, chunk: &Range<usize>, upper: usize, roles: (BaseRole, BaseRole), offset: u64) {
        let ends =
            [(upper, roles.0), (upper - 1, roles.1)].into_iter().filter(|(unit, _)| chunk.contains(unit));
        self.arena.own.extend(ends.map(|(unit, role)| ((unit, Key::Own(role)), offset)));
    }

    /// All that outlives a program: ports, saved values, and the inputs and gradients that a later one reads.
    fn activations(&mut self, chunk: Range<usize>, mut bump: Bump) -> u64 {
        for index in chunk.clone() {
            let (unit, [x, dx], first) =
                (self.units[index], passing(self.units, index), index == chunk.start);
            if x > 0 && (first || unit.bytes(AFTER_FORWARD, &Key::Own(UP.0)) > 0) {
                self.connect(&chunk, index, UP, bump.take(x));
            }
            let read_later =
                || self.units[index - 1].bytes(&[Section::WeightGradient], &Key::Own(DOWN.1)) > 0;
            if dx > 0 && (first || (self.stage.delayed && read_later())) {
                self.connect(&chunk, index, DOWN, bump.take(dx));
            }
            let saved = Key::Own(BaseRole::Saved);
            self.arena.own.insert((index, saved.clone()), bump.take(unit.bytes(ALL, &saved)));
        }
        let port = bump.take(passing(self.units, chunk.end)[0]);
        [UP, DOWN].into_iter().for_each(|roles| self.connect(&chunk, chunk.end, roles, port));
        bump.end()
    }

    fn gathered(&mut self) {
        for (role, turn) in
            [BaseRole::GatheredWeights, BaseRole::LocalGradients].into_iter().flat_map(|r| [(r, 0), (r, 1)])
        {
            let start = self.arena.bump;
            let mut end = start.end();
            for unit in self.stage.units().filter(|&unit| buffer_turn(unit) == turn) {
                let mut bump = start;
                for (at, bucket) in self.units[unit].storage.buckets.iter().enumerate() {
                    self.arena.own.insert((unit, Key::State(role, at)), bump.take(bucket.bytes(role)));
                }
                end = end.max(bump.end());
            }
            self.arena.bump.take(end - start.end());
        }
        self.arena.close(Category::Gathered);
    }

    fn scratch(&mut self, chunk: Range<usize>, bump: Bump) -> u64 {
        let start = bump.end();
        let buffer = align(chunk.clone().map(|index| passing(self.units, index)[0]).max().unwrap_or(0));
        for index in chunk.start + 1..chunk.end {
            // Counted from the head, so that its large scratch can start at the second buffer.
            let offset = start.saturating_add(buffer.saturating_mul(((chunk.end - 1 - index) % 2) as u64));
            for roles in [UP, DOWN] {
                if !self.arena.own.contains_key(&(index, Key::Own(roles.0))) {
                    self.connect(&chunk, index, roles, offset);
                }
            }
        }

        let mut end = start.saturating_add(self.update_bytes);
        for index in chunk {
            for sections in [&[Section::Prepare], &[Section::Forward], &[Section::Score], BACKWARD] {
                let bytes = |role| self.units[index].bytes(sections, &Key::Own(role));
                let links = [UP.0, UP.1, DOWN.0, DOWN.1].into_iter().filter(|&role| bytes(role) > 0);
                let offsets = links.map(|role| self.arena.own[&(index, Key::Own(role))]);
                let linked =
                    offsets.filter(|&offset| offset >= start).map(|offset| offset.saturating_add(buffer));
                let deferred = linked.max().unwrap_or(start);
                let scratch = align(deferred.saturating_add(bytes(BaseRole::Deferred)));
                if bytes(BaseRole::Deferred) > 0 {
                    self.arena.own.insert((index, Key::Own(BaseRole::Deferred)), deferred);
                }
                self.arena.scratch.extend(sections.iter().map(|&section| ((index, section), scratch)));
                end = end.max(scratch.saturating_add(bytes(BaseRole::Scratch)));
            }
        }
        end
    }
}

/// Which of the two buffers for gathered weights, and for local gradients, a unit uses.
pub fn buffer_turn(unit: usize) -> usize {
    unit % 2
}
