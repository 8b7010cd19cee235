//! Lays out a stage's arena, region by region, and so decides what each unit's bases are bound to.
//!
//! Units run one at a time, so all of them share one scratch region: two buffers that pass a value from unit to unit
//! in turn, then the running unit's deferred values and its scratch. Whole copies of sharded buckets have two buffers
//! each too, so that one unit's can travel while its neighbour computes, and so does all that is kept in host memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::HashMap;
use shardwright_plan::op::{DropoutKey, SQUARE_PARTIALS};
use shardwright_plan::{BaseRole, Binding, Category, Layout, Offload, Port, Ports, Program, Region, Routine};

use crate::assemble::optimizer::HYPER_BYTES;
use crate::assemble::stages::Contents;
use crate::assemble::{muon, offload};
use crate::base::bytes::{Bump, align};
use crate::passes::Compiled;
use crate::passes::lower::Key;
use crate::passes::schedule::Section;

/// What the GEMM library asks for on Hopper. A plan that is smaller than this takes its own size again.
const WORKSPACE_BYTES: u64 = 32 << 20;

/// About how many offsets a unit has for each of its buckets.
const KEYS_OF_BUCKET: usize = 12;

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
    /// Those of the last regions, which lie in host memory.
    pub host_bytes: u64,
    bump: Bump,
    slots: u64,
    /// What all units share.
    pub common: BTreeMap<Key, u64>,
    own: HashMap<(usize, Key), u64>,
    /// Where passes are paired: memory that one of the two has a second copy of, and how much later that lies.
    twins: Vec<(&'static [Program], Range<u64>, u64)>,
    /// The buffers of what is kept in host memory.
    staged: BTreeMap<(usize, Key), u64>,
    scratch: HashMap<(usize, Section), u64>,
}

/// `units` are those of the whole model.
struct Builder<'a> {
    arena: Arena,
    stage: &'a Contents,
    units: &'a [&'a Compiled],
    /// The scratch that the optimizer needs.
    update_bytes: u64,
    /// Of the scratch that forward passes use.
    forward_end: u64,
    offload: Offload,
    /// Whether the device's memory is all laid out.
    is_on_host: bool,
    /// The activations that wait for their place in host memory.
    leaving: BTreeSet<(usize, BaseRole)>,
}

impl Arena {
    pub fn of(stage: &Contents, units: &[&Compiled], layout: &Layout) -> Self {
        let mut builder = Builder {
            arena: Arena { slots: stage.slots.into(), ..Arena::default() },
            stage,
            units,
            update_bytes: 0,
            forward_end: 0,
            offload: layout.offload,
            is_on_host: false,
            leaving: BTreeSet::new(),
        };
        builder.arena.own.reserve(KEYS_OF_BUCKET * stage.index.len());
        builder.weights();
        builder.per_unit(Category::Quantized, Key::Own(BaseRole::Quantized));
        builder.training_state();
        builder.shared(Category::Constants, |key| matches!(key, Key::RopeTable(_)));
        builder.statistics();
        builder.per_unit(Category::Scales, Key::Amaxes);
        builder.control();
        builder.shared(Category::Batch, |key| matches!(key, Key::Column(..)));
        builder.gathered(layout.overlap);
        builder.staging();
        let idle = builder.arena.bytes();
        builder.overlay(Category::Activations, Builder::activations);
        for round in muon::rounds(stage, units) {
            builder.arena.scratch.insert((round.members[0].unit, Section::Muon), builder.arena.bytes());
            builder.update_bytes = builder.update_bytes.max(round.scratch_bytes());
        }
        let scratch = builder.arena.bytes();
        builder.overlay(Category::Scratch, Builder::scratch);
        if layout.overlap {
            builder.arena.twin(&[Program::Forward], scratch..builder.forward_end.max(scratch));
        }
        let arena = &mut builder.arena;
        let room = arena.bytes() - idle + WORKSPACE_BYTES.min(arena.bytes());
        arena.bump.take(layout.sampler_bytes.map_or(0, |bytes| bytes.saturating_sub(room)));
        arena.close(Category::Scratch);
        arena.bump.take(WORKSPACE_BYTES.min(arena.bytes()));
        arena.close(Category::Workspace);
        let on_device = arena.bytes();
        if !layout.offload.is_none() {
            builder.is_on_host = true;
            builder.weights();
            builder.training_state();
            builder.overlay(Category::Activations, Builder::activations);
        }
        Arena { idle, host_bytes: builder.arena.bytes() - on_device, ..builder.arena }
    }

    /// On the device.
    pub fn bytes(&self) -> u64 {
        self.bump.end() - self.host_bytes
    }

    pub fn bytes_of(&self, category: Category) -> u64 {
        let regions = self.regions.iter().filter(|region| region.category == category);
        regions.fold(0, |bytes, region| bytes.saturating_add(region.bytes))
    }

    /// Where a unit's base lies, in the first slot. Not for `Key::Piece`.
    pub fn offset(&self, unit: usize, section: Section, key: &Key) -> u64 {
        match key {
            Key::Own(BaseRole::Scratch) => self.scratch[&(unit, section)],
            _ => *self.own.get(&(unit, key.clone())).unwrap_or_else(|| &self.common[key]),
        }
    }

    pub fn dropout_keys(&self) -> Vec<DropoutKey> {
        let keys = self.own.iter().filter(|((_, key), _)| *key == Key::Dropout);
        let mut keys =
            Vec::from_iter(keys.map(|(&(unit, _), &offset)| DropoutKey { unit: unit as u32, offset }));
        keys.sort_by_key(|key| key.unit);
        keys
    }

    /// A micro-batch has its own batch columns and activations.
    pub fn binding(&self, offset: u64) -> Binding {
        let region = self.regions.iter().rfind(|region| region.offset <= offset);
        let per_slot = region.filter(|region| is_per_slot(region.category));
        Binding {
            slot_stride: per_slot.map_or(0, |region| region.bytes / self.slots),
            ..Binding::fixed(offset)
        }
    }

    /// Where a program has what the others have at `offset`.
    pub fn apart(&self, program: Program, offset: u64) -> u64 {
        let twin = self
            .twins
            .iter()
            .find(|(programs, range, _)| programs.contains(&program) && range.contains(&offset));
        offset + twin.map_or(0, |(.., later)| *later)
    }

    fn twin(&mut self, programs: &'static [Program], range: Range<u64>) {
        let later = self.bump.take(range.end - range.start) - range.start;
        self.twins.push((programs, range, later));
    }

    /// Gives a buffer to each of a call's bases that needs one. Each key comes with the unit that it is of.
    pub fn stage<'k>(
        &self,
        routine: &Routine,
        keys: impl Iterator<Item = (usize, &'k Key)>,
        bindings: &mut [Binding],
    ) {
        let usage = if self.staged.is_empty() { Vec::new() } else { routine.usage() };
        for (((unit, key), binding), usage) in keys.zip(bindings).zip(usage) {
            let key = if let Key::Piece(role, at) = *key { Key::State(role, at) } else { key.clone() };
            let needs_one = usage.needs_buffer && binding.offset >= self.bytes();
            binding.staged = self.staged.get(&(unit, key)).copied().filter(|_| needs_one);
        }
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
    /// Each stored bucket that has `bytes` takes them, at one offset for all the units that use it.
    fn per_bucket(&mut self, key: impl Fn(usize) -> Key, bytes: impl Fn(&Compiled, usize) -> Option<u64>) {
        let sizes = self.stage.buckets.iter().map(|stored| bytes(self.units[stored.unit], stored.bucket));
        let offsets: Vec<_> = sizes.map(|bytes| Some(self.arena.bump.take(bytes?))).collect();
        let uses = self.stage.index.iter();
        self.arena
            .own
            .extend(uses.filter_map(|(&(unit, at), &stored)| Some(((unit, key(at)), offsets[stored]?))));
    }

    fn state(&mut self, category: Category, roles: &[BaseRole]) {
        let (offload, is_on_host) = (self.offload, self.is_on_host);
        for &role in roles {
            self.per_bucket(
                |bucket| Key::State(role, bucket),
                |unit, at| {
                    let bucket = &unit.storage.buckets[at];
                    (offload::is_on_host(offload, bucket, role) == is_on_host).then(|| bucket.bytes(role))
                },
            );
        }
        self.arena.close(category);
    }

    fn weights(&mut self) {
        self.state(Category::Weights, &[BaseRole::Weights]);
        self.state(Category::ComputeWeights, &[BaseRole::ComputeWeights]);
    }

    fn training_state(&mut self) {
        if self.offload.gradients == self.is_on_host {
            self.arena.common.insert(Key::AllGradients, self.arena.bytes());
        }
        self.state(Category::Gradients, &[BaseRole::Gradients]);
        self.state(Category::Moments, &[BaseRole::FirstMoments, BaseRole::SecondMoments]);
    }

    fn shared(&mut self, category: Category, belongs: fn(&Key) -> bool) {
        let mut bases = BTreeMap::new();
        let mut units = Vec::from_iter(self.stage.units().map(|unit| self.units[unit]));
        units.dedup_by_key(|unit| std::ptr::from_ref(*unit));
        for routine in units.into_iter().flat_map(|unit| unit.routines.values()) {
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
            Some(trains(unit, at) * unit.storage.members(at).count() as u64 * HYPER_BYTES)
        });
        self.arena.close(Category::Control);
        for (key, bytes) in
            [(Key::MaxNorm, 8), (Key::Clip, 8), (Key::SquareSum, 4 * SQUARE_PARTIALS), (Key::AllSquares, 0)]
        {
            self.arena.common.insert(key, self.arena.bump.take(bytes));
        }
        self.per_bucket(Key::Squares, |unit, bucket| Some(trains(unit, bucket) * 4 * SQUARE_PARTIALS));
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

    /// What a unit has in a slot, by role: saved values, and the inputs and gradients that a later program reads. Each
    /// comes with whether it is kept in host memory. Ports are not, nor is what the head reads at once.
    fn held(&self, chunk: &Range<usize>, index: usize) -> Vec<(BaseRole, u64, bool)> {
        let (unit, [x, dx], first) = (self.units[index], passing(self.units, index), index == chunk.start);
        let leaves = self.offload.activations && index + 1 < self.units.len();
        let read_later = || self.units[index - 1].bytes(&[Section::WeightGradient], &Key::Own(DOWN.1)) > 0;
        // A slot serves each chunk in turn, and a port must lie clear of the other chunks' ports of another kind.
        let widest =
            |at: usize| self.stage.chunks.iter().map(|chunk| passing(self.units, chunk.start)[at]).max();
        let x = if first && x > 0 { widest(0).unwrap_or(x) } else { x };
        let mut held = Vec::new();
        if x > 0 && (first || unit.bytes(AFTER_FORWARD, &Key::Own(UP.0)) > 0) {
            held.push((UP.0, x, leaves && !first));
        }
        if dx > 0 && (first || (self.stage.delayed && read_later())) {
            held.push((DOWN.0, dx, leaves && !first));
        }
        held.push((BaseRole::Saved, unit.bytes(ALL, &Key::Own(BaseRole::Saved)), leaves));
        held
    }

    /// All that outlives a program.
    fn activations(&mut self, chunk: Range<usize>, mut bump: Bump) -> u64 {
        for index in chunk.clone() {
            for (role, bytes, leaves) in self.held(&chunk, index) {
                match [UP, DOWN].into_iter().find(|roles| roles.0 == role) {
                    _ if leaves != self.is_on_host => _ = self.leaving.insert((index, role)),
                    Some(roles) => self.connect(&chunk, index, roles, bump.take(bytes)),
                    None => _ = self.arena.own.insert((index, Key::Own(role)), bump.take(bytes)),
                }
            }
        }
        if !self.is_on_host {
            let port = bump.take(passing(self.units, chunk.end)[0]);
            [UP, DOWN].into_iter().for_each(|roles| self.connect(&chunk, chunk.end, roles, port));
        }
        bump.end()
    }

    /// Two buffers that units take in turn, for what each has of `parts`. Returns where each part lies.
    fn in_turn(&mut self, parts: impl Fn(&Self, usize) -> Vec<(Key, u64)>) -> Vec<((usize, Key), u64)> {
        let mut offsets = Vec::new();
        for turn in 0..2 {
            let start = self.arena.bump;
            let mut end = start.end();
            for unit in self.stage.units().filter(|&unit| buffer_turn(unit) == turn) {
                let mut bump = start;
                offsets.extend(
                    parts(self, unit).into_iter().map(|(key, bytes)| ((unit, key), bump.take(bytes))),
                );
                end = end.max(bump.end());
            }
            self.arena.bump.take(end - start.end());
        }
        offsets
    }

    fn gathered(&mut self, is_paired: bool) {
        for role in [BaseRole::GatheredWeights, BaseRole::LocalGradients] {
            let start = self.arena.bytes();
            let offsets = self.in_turn(|this, unit| {
                let buckets = this.units[unit].storage.buckets.iter().enumerate();
                buckets.map(|(at, bucket)| (Key::State(role, at), bucket.bytes(role))).collect()
            });
            self.arena.own.extend(offsets);
            if is_paired && role == BaseRole::GatheredWeights {
                self.arena.twin(&[Program::Backward, Program::LastBackward], start..self.arena.bytes());
            }
        }
        self.arena.close(Category::Gathered);
    }

    fn staging(&mut self) {
        let mut staged = Vec::new();
        for (gradients, leaves) in [(false, self.offload.weights), (true, self.offload.gradients)] {
            if leaves {
                staged.extend(
                    self.in_turn(|this, at| offload::staged(this.stage, at, this.units[at], gradients)),
                );
            }
        }
        for role in [UP.0, DOWN.0, BaseRole::Saved]
            .into_iter()
            .filter(|_| self.offload.activations)
            .collect::<Vec<_>>()
        {
            staged.extend(self.in_turn(|this, unit| {
                let chunk = this.stage.chunks.iter().find(|chunk| chunk.contains(&unit));
                let held = chunk.into_iter().flat_map(|chunk| this.held(chunk, unit));
                held.filter(|own| own.0 == role && own.2).map(|own| (Key::Own(role), own.1)).collect()
            }));
        }
        for ((unit, key), offset) in staged {
            let link = [UP, DOWN].into_iter().find(|roles| key == Key::Own(roles.0));
            self.arena.staged.extend(link.map(|roles| ((unit - 1, Key::Own(roles.1)), offset)));
            self.arena.staged.insert((unit, key), offset);
        }
        self.arena.close(Category::Staging);
    }

    fn scratch(&mut self, chunk: Range<usize>, bump: Bump) -> u64 {
        let start = bump.end();
        let buffer = align(chunk.clone().map(|index| passing(self.units, index)[0]).max().unwrap_or(0));
        for index in chunk.start + 1..chunk.end {
            // Counted from the head, so that its large scratch can start at the second buffer.
            let offset = start.saturating_add(buffer.saturating_mul(((chunk.end - 1 - index) % 2) as u64));
            for roles in [UP, DOWN] {
                let is_held = self.arena.own.contains_key(&(index, Key::Own(roles.0)));
                if !is_held && !self.leaving.contains(&(index, roles.0)) {
                    self.connect(&chunk, index, roles, offset);
                }
            }
        }

        let mut end = start.saturating_add(self.update_bytes);
        for index in chunk {
            for sections in [&[Section::Prepare], &[Section::Forward], &[Section::Score], BACKWARD] {
                let bytes = |role| self.units[index].bytes(sections, &Key::Own(role));
                let links = [UP.0, UP.1, DOWN.0, DOWN.1].into_iter().filter(|&role| bytes(role) > 0);
                let offsets = links.filter_map(|role| self.arena.own.get(&(index, Key::Own(role))).copied());
                let linked =
                    offsets.filter(|&offset| offset >= start).map(|offset| offset.saturating_add(buffer));
                let deferred = linked.max().unwrap_or(start);
                let scratch = align(deferred.saturating_add(bytes(BaseRole::Deferred)));
                if bytes(BaseRole::Deferred) > 0 {
                    self.arena.own.insert((index, Key::Own(BaseRole::Deferred)), deferred);
                }
                self.arena.scratch.extend(sections.iter().map(|&section| ((index, section), scratch)));
                let last = scratch.saturating_add(bytes(BaseRole::Scratch));
                end = end.max(last);
                if sections == [Section::Forward] {
                    self.forward_end = self.forward_end.max(last);
                }
            }
        }
        end
    }
}

/// Which of each pair of buffers a unit uses.
pub fn buffer_turn(unit: usize) -> usize {
    unit % 2
}
