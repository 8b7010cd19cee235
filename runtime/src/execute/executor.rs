//! Drives one rank's back end through the plan's schedule. Passes and updates are only queued; `finish` alone waits.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use shardwright_plan::task::MAX_HEADS;
use shardwright_plan::{
    Action, Body, Category, Column, ColumnPlace, Constant, Flow, Port, Program, Span, Stage, Work,
};

use crate::device::backend::{Backend, DeviceError, Transfer, Turn, stage_of};
use crate::execute::pack::{Packing, Target};
use crate::execute::snapshot::Snapshot;
use crate::job::link::Link;
use crate::{Error, Result};

pub(crate) struct Executor {
    pub(crate) body: Arc<Body>,
    pub(crate) rank: u32,
    pub(crate) stage: u32,
    /// None where the plan has one rank.
    pub(crate) link: Option<Link>,
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) snapshot: Option<Snapshot>,
    /// Whether dead memory is filled with NaN before each program.
    pub(crate) poison: bool,
    /// After a failure the arena holds a step half done, which must be neither trained on nor saved.
    failure: Option<String>,
}

/// What was fetched of one head in one micro-batch: these columns, in this order.
pub(crate) struct Fetch {
    pub(crate) depth: usize,
    pub(crate) targets: Vec<Target>,
    pub(crate) columns: Vec<Column>,
}

/// What a pass does after each forward.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// Nothing: the forward passes are for the routers' statistics.
    Count,
    Score,
    /// Adds to the rank's own gradients.
    Accumulate,
    /// As `Accumulate`, and sums the gradients over ranks.
    Close,
}

impl Executor {
    pub(crate) fn new(body: Arc<Body>, link: Option<Link>, backend: Box<dyn Backend>) -> Result<Self> {
        let rank = link.as_ref().map_or(0, Link::rank);
        let stage = body.mesh.pipeline().index(rank);
        let mut executor = Self {
            body: body.clone(),
            rank,
            stage,
            link,
            backend,
            snapshot: None,
            poison: false,
            failure: None,
        };
        for constant in &stage_of(&body, rank)?.constants {
            let Constant::RopeTable { offset, positions, frequencies, long, factor } = constant;
            let halves = [frequencies, long].into_iter().filter(|half| !half.is_empty());
            let table: Vec<_> =
                halves.flat_map(|half| rope_table(*positions as usize, half, *factor)).collect();
            executor.write(*offset, &table)?;
        }
        Ok(executor)
    }

    pub(crate) fn device<T>(
        &mut self,
        request: impl FnOnce(&mut dyn Backend) -> Result<T, DeviceError>,
    ) -> Result<T> {
        self.link.as_ref().map_or(Ok(()), Link::check)?;
        if let Some(cause) = &self.failure {
            return Err(Error::Device(format!(
                "the device failed earlier ({cause}); resume from a checkpoint"
            )));
        }
        Ok(request(&mut *self.backend).inspect_err(|error| self.failure = Some(error.to_string()))?)
    }

    /// As `device`, for a move of the arena, which a want of memory leaves as it was.
    pub(crate) fn relocate(
        &mut self,
        request: impl FnOnce(&mut dyn Backend) -> Result<(), DeviceError>,
    ) -> Result<()> {
        let outcome = self.device(|device| match request(device) {
            Err(short @ (DeviceError::OutOfMemory { .. } | DeviceError::Unavailable(_))) => Ok(Err(short)),
            outcome => outcome.map(Ok),
        });
        Ok(outcome??)
    }

    pub(crate) fn write<T: bytemuck::Pod>(&mut self, offset: u64, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        self.device(|device| device.write(offset, bytemuck::cast_slice(values)))
    }

    pub(crate) fn fill(&mut self, category: Category, value: u8) -> Result<()> {
        let body = self.body.clone();
        let mut regions =
            body.stages[self.stage as usize].regions_of(category).filter(|region| region.bytes > 0);
        regions.try_for_each(|region| self.device(|device| device.fill(region.offset, region.bytes, value)))
    }

    /// Runs a program of the whole step.
    pub(crate) fn run(&mut self, program: Program) -> Result<()> {
        self.take(Turn { program, chunk: 0, slot: 0, targets: [0; MAX_HEADS] }, None)
    }

    /// With the forward pass that runs beside it, if one does.
    fn take(&mut self, turn: Turn, beside: Option<Turn>) -> Result<()> {
        if self.poison {
            self.fill(Category::Scratch, 0xff)?;
            self.fill(Category::Gathered, 0xff)?;
            self.fill(Category::Staging, 0xff)?;
        }
        self.device(|device| match beside {
            Some(forward) => device.take_pair([forward, turn]),
            None => device.take(turn),
        })
    }

    /// Queues every micro-batch, and for each head that has targets in it, a fetch of those `results` that the rank reports.
    pub(crate) fn pass(
        &mut self,
        packing: &Packing,
        ending: Ending,
        results: &[Column],
    ) -> Result<Vec<Fetch>> {
        let (body, rank) = (self.body.clone(), self.rank);
        let (stage, mesh) = (&body.stages[self.stage as usize], body.mesh);
        // Each rank has the likeliest tokens of its own part of the vocabulary, and all else alike.
        let reports = |&&ColumnPlace { column, share, .. }: &&ColumnPlace| {
            matches!(column, Column::TopIds | Column::TopLogProbs)
                || is_first_among_equals(rank, [share.folded, share.parts, mesh.data(), mesh.pipeline()])
        };
        let results: Vec<_> =
            stage.columns.iter().filter(|place| results.contains(&place.column)).filter(reports).collect();

        let routers = body.routers.iter().filter(|router| router.stage == mesh.pipeline().index(rank));
        for (layer, offset) in routers.filter_map(|router| router.replay) {
            self.write(offset, &[(u64::from(layer) * body.task.replay_top_k()) as f32])?;
        }

        for key in &stage.dropout_keys {
            self.write(key.offset, &[packing.dropout.map_or(0, |dropout| dropout.unit_key(key.unit))])?;
        }

        let micro_batches = packing.micro_batches as u32;
        let mut held = vec![Vec::<Vec<Target>>::new(); stage.slots as usize];
        let (mut fetched, mut waiting) = (Vec::new(), None);
        for action in body.schedule.actions(mesh.pp, micro_batches).swap_remove(self.stage as usize) {
            let Action { work, chunk, micro_batch, slot, paired } = action;
            let ports = stage.ports.get(chunk as usize).copied().unwrap_or_default();
            let program = match (work, ending) {
                (
                    Work::Send(Flow::Gradients) | Work::Receive(Flow::Gradients),
                    Ending::Count | Ending::Score,
                ) => continue,
                (Work::Send(_) | Work::Receive(_), _) => {
                    self.transfer(action, ports.of(work))?;
                    continue;
                }
                (Work::Run(program), Ending::Count) if program != Program::Forward => continue,
                (Work::Run(Program::WeightGradient), Ending::Score) => continue,
                (Work::Run(Program::Backward | Program::InputGradient), Ending::Score) => Program::Score,
                (Work::Run(program), Ending::Close) if micro_batch + 1 == micro_batches => {
                    stage.closing(program, chunk)
                }
                (Work::Run(program), _) => program,
            };
            let targets = &mut held[slot as usize];
            if program == Program::Forward {
                if self.poison {
                    self.poison_slot(stage, slot, ports.input)?;
                }
                *targets = self.write_columns(&stage.columns, packing, action)?;
            }
            let counts =
                std::array::from_fn(|depth| targets.get(depth).map_or(0, |targets| targets.len() as u32));
            let turn = Turn { program, chunk, slot, targets: counts };
            if paired && matches!(ending, Ending::Accumulate | Ending::Close) {
                waiting = Some(turn);
                continue;
            }
            self.take(turn, waiting.take())?;
            let ended = if program == Program::Forward { Vec::new() } else { std::mem::take(targets) };
            for (depth, targets) in ended.into_iter().enumerate().filter(|(_, targets)| !targets.is_empty()) {
                let mut columns = Vec::new();
                for place in results.iter().filter(|place| place.share.depth as usize == depth) {
                    let bytes = targets.len() as u64
                        * body.task.rule.width(place.column)
                        * place.column.dtype().bytes();
                    self.device(|device| device.fetch(place.at.at(slot, rank), bytes))?;
                    columns.push(place.column);
                }
                fetched.push(Fetch { depth, targets, columns });
            }
        }
        if ending == Ending::Close && micro_batches == 0 {
            self.reduce()?;
        }
        Ok(fetched)
    }

    /// Sums the gradients over ranks.
    pub(crate) fn reduce(&mut self) -> Result<()> {
        match self.body.stages[self.stage as usize].calls(Program::Reduce, 0) {
            [] => Ok(()),
            _ => self.run(Program::Reduce),
        }
    }

    fn transfer(&mut self, Action { work, slot, .. }: Action, port: Option<Port>) -> Result<()> {
        let mesh = self.body.mesh;
        let Some((port, stage)) = port.zip(work.peer(self.stage, mesh.pp)) else { return Ok(()) };
        let peer = stage * mesh.stage_ranks() + self.rank % mesh.stage_ranks();
        let transfer = Transfer { work, peer, slot, offset: port.at.at(slot, self.rank), bytes: port.bytes };
        self.device(|device| device.transfer(transfer))
    }

    /// Returns the targets of the rank's heads, by depth; none in a chunk without them.
    fn write_columns(
        &mut self,
        columns: &[ColumnPlace],
        packing: &Packing,
        action: Action,
    ) -> Result<Vec<Vec<Target>>> {
        let (Action { micro_batch, slot, chunk, .. }, mesh) = (action, self.body.mesh);
        let has_heads = (self.stage + 1, chunk + 1) == (mesh.pp, self.body.schedule.chunks);
        let mut targets = Vec::new();
        for depth in 0..if has_heads { packing.task.heads() } else { 1 } {
            let whole =
                packing.micro_batch(mesh.data().index(self.rank) as usize, micro_batch as usize, depth);
            let shares: BTreeSet<_> = columns
                .iter()
                .map(|place| place.share)
                .filter(|share| share.depth as usize == depth)
                .collect();
            for share in shares {
                let mut batch = whole.share(share, self.rank);
                if packing.task.rule.is_value() {
                    batch.divisor *= f64::from(mesh.tp * mesh.cp / (share.folded.size * share.parts.size));
                }
                let places = || columns.iter().filter(|place| place.share == share);
                for place in places() {
                    self.write(
                        place.at.at(slot, self.rank),
                        &batch.column(place.column).unwrap_or_default(),
                    )?;
                }
                if has_heads && places().any(|place| place.column == Column::Target) {
                    targets.push(batch.targets);
                }
            }
        }
        Ok(targets)
    }

    /// Fills the activations of a slot that is about to be used again, but for the input that has just arrived.
    fn poison_slot(&mut self, stage: &Stage, slot: u32, input: Option<Port>) -> Result<()> {
        let regions: Vec<_> =
            stage.regions_of(Category::Activations).map(|at| at.offset..at.offset + at.bytes).collect();
        let mut ranges = if stage.slots == 1 { regions.clone() } else { Vec::new() };
        for call in stage.programs.iter().flat_map(|listing| &listing.calls) {
            for (binding, base) in
                call.bindings.iter().zip(&self.body.routines[call.routine.0 as usize].bases)
            {
                let start = binding.home(slot);
                if binding.slot_stride > 0 && regions.iter().any(|region| region.contains(&start)) {
                    ranges.push(start..start + base.bytes);
                }
            }
        }
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let adjoins = next.start <= last.end && next.start != stage.arena_bytes;
            last.end = if adjoins { last.end.max(next.end) } else { last.end };
            adjoins
        });
        let kept = input.map_or(0..0, |port| {
            let start = port.at.at(slot, self.rank);
            start..start + port.bytes
        });
        let around =
            |Range { start, end }: Range<u64>| [start..end.min(kept.start), start.max(kept.end)..end];
        let mut dead = ranges.into_iter().flat_map(around).filter(|range| !range.is_empty());
        dead.try_for_each(|range| {
            self.device(|device| device.fill(range.start, range.end - range.start, 0xff))
        })
    }

    /// Queues the update, and a fetch of the gradient norm. `hypers` starts at the arena's offset `first`.
    pub(crate) fn update(&mut self, (first, hypers): (u64, Vec<u32>), max_norm: [f32; 2]) -> Result<()> {
        let Stage { max_norm: max_norm_at, gradient_norm, .. } = self.body.stages[self.stage as usize];
        self.write(first, &hypers)?;
        self.write(max_norm_at, &max_norm)?;
        self.run(Program::Update)?;
        self.device(|device| device.fetch(gradient_norm, size_of::<f32>() as u64))
    }

    pub(crate) fn finish(&mut self) -> Result<Vec<Vec<u8>>> {
        self.device(|device| device.finish())
    }
}

/// Whether a rank is the lowest of those that have its indices in `spans`, which do not meet.
pub(crate) fn is_first_among_equals(rank: u32, spans: impl IntoIterator<Item = Span>) -> bool {
    spans.into_iter().map(|span| span.index(rank) * span.stride).sum::<u32>() == rank
}

fn rope_table(positions: usize, frequencies: &[f32], factor: f32) -> Vec<f32> {
    let mut table = vec![0.0; positions * 2 * frequencies.len()];
    table.par_chunks_mut((2 * frequencies.len()).max(1)).enumerate().for_each(|(position, row)| {
        let (cosines, sines) = row.split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            let (sine, cosine) = libm::sincosf(position as f32 * frequency);
            (*cos, *sin) = (factor * cosine, factor * sine);
        }
    });
    table
}
