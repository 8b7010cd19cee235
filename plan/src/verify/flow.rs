//! Follows a micro-batch through the arena. Each read of short-lived memory must find, intact, what was written in
//! the same shape and type, by the call from which its base's role says it comes.
//!
//! A plan does not name values, so two of one shape that one call confuses look right here. The planner, which knows
//! them, checks their lifetimes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::calls::routine;
use super::stage::region_of;
use super::{Checked, Within, ensure};
use crate::base::footprint::Footprint;
use crate::{ALIGNMENT, Access, BaseRole, Body, Call, Category, Op, Phase, Port, Program, Stage, Tensor};

/// The values that reads and writes have been held against. A compiled plan has a few for each operand, but one made to
/// interleave all of its values could have as many as there are values.
#[derive(Default)]
pub struct Budget(Cell<usize>);

impl Budget {
    const MOST: usize = 1 << 27;

    fn spend(&self, values: usize) -> Checked {
        self.0.set(self.0.get() + values);
        ensure!(self.0.get() <= Self::MOST, "too many values interleave to follow them");
        Ok(())
    }
}

pub fn check(body: &Body, index: u32, stage: &Stage, budget: &Budget) -> Checked {
    let none = Chain::default();
    let empty = Memory::new(body, stage, budget, &none);
    for (chunk, ports) in (0..).zip(&stage.ports) {
        let chain = Chain::of(body, stage.calls(Program::Forward, chunk));
        let check = || {
            let start = Memory { chunk, chain: &chain, ..empty.clone() };
            let forward = start.receive(ports.input, BaseRole::Input).run(Program::Forward)?;
            forward.send(ports.output, BaseRole::Output)?;
            forward.clone().run(Program::Score)?;
            let ready = forward.receive(ports.output_gradient, BaseRole::OutputGradient);
            let split = body.schedule.delay(index) > 0;
            let backward = ready.run(if split { Program::InputGradient } else { Program::Backward })?;
            backward.send(ports.input_gradient, BaseRole::InputGradient)?;
            // That gradient may also leave after this program.
            backward.run(Program::WeightGradient)?.send(ports.input_gradient, BaseRole::InputGradient)
        };
        if stage.ports.len() == 1 { check() } else { check().within(format_args!("chunk {chunk}")) }?;
    }
    empty.clone().run(Program::Prepare)?;
    empty.run(Program::Update).map(drop)
}

/// One of a sampler's programs.
pub fn decode(body: &Body, stage: &Stage, chunk: u32) -> Checked {
    let (chain, budget) = (Chain::of(body, stage.calls(Program::Decode, chunk)), Budget::default());
    Memory { chunk, ..Memory::new(body, stage, &budget, &chain) }.run(Program::Decode).map(drop)
}

/// The units of a chunk.
#[derive(Default)]
struct Chain<'a> {
    /// For each, the one whose output it takes.
    below: BTreeMap<&'a str, &'a str>,
    first: Option<&'a str>,
    last: Option<&'a str>,
}

impl<'a> Chain<'a> {
    fn of(body: &Body, forward: &'a [Call]) -> Self {
        let own = forward.iter().filter(|call| routine(body, call).phase == Phase::Forward);
        let mut units: Vec<_> = own.map(|call| call.unit.as_str()).collect();
        units.dedup();
        let below = units.windows(2).map(|pair| (pair[1], pair[0])).collect();
        Chain { below, first: units.first().copied(), last: units.last().copied() }
    }

    /// Whether a base of a call is at the chunk's edge, where its port is.
    fn is_port(&self, hand: Hand, role: BaseRole) -> bool {
        let unit =
            if matches!(role, BaseRole::Input | BaseRole::InputGradient) { self.first } else { self.last };
        hand.role == role && unit == Some(&hand.call.unit)
    }
}

/// Who touches memory, and through which sort of base.
#[derive(Clone, Copy)]
struct Hand<'a> {
    call: &'a Call,
    role: BaseRole,
}

#[derive(Clone)]
struct Memory<'a> {
    body: &'a Body,
    stage: &'a Stage,
    budget: &'a Budget,
    chunk: u32,
    chain: &'a Chain<'a>,
    /// What is intact, by its first byte.
    written: BTreeMap<u64, (Footprint, Hand<'a>)>,
    /// The same for what came from another stage, which has no shape.
    received: Vec<(Range<u64>, BaseRole)>,
    /// The longest extent that was written, which bounds the search for overlaps.
    widest: u64,
}

impl<'a> Memory<'a> {
    fn new(body: &'a Body, stage: &'a Stage, budget: &'a Budget, chain: &'a Chain<'a>) -> Self {
        let (written, received) = Default::default();
        Memory { body, stage, budget, chunk: 0, chain, written, received, widest: 0 }
    }

    fn run(mut self, program: Program) -> Checked<Self> {
        for call in self.stage.calls(program, self.chunk) {
            let routine = routine(self.body, call);
            for (op, label) in routine.ops.iter().zip(&routine.labels) {
                self.step(call, op).within(format_args!("program {program}: {}: {label}", call.unit))?;
            }
        }
        // A chunk of a narrow value may start anywhere.
        let lasts = |start: u64| {
            region_of(self.stage, start - start % ALIGNMENT, 1, &[Category::Activations]).is_ok()
        };
        self.written.retain(|&start, _| lasts(start));
        Ok(self)
    }

    fn receive(mut self, port: Option<Port>, role: BaseRole) -> Self {
        if let Some(Port { at, bytes }) = port {
            let range = at.offset..at.offset + bytes;
            self.written.retain(|_, (old, _)| old.end() <= range.start || range.end <= old.start);
            self.erase_received(range.clone());
            self.received.push((range, role));
        }
        self
    }

    fn send(&self, port: Option<Port>, role: BaseRole) -> Checked {
        let Some(Port { at, bytes }) = port else { return Ok(()) };
        let mut next = at.offset;
        while next < at.offset + bytes {
            let found = self
                .written
                .get(&next)
                .filter(|(found, hand)| found.is_dense() && self.chain.is_port(*hand, role));
            let (found, _) =
                found.ok_or_else(|| format!("byte {next} is sent, and does not hold the chunk's {role}"))?;
            ensure!(found.end() <= at.offset + bytes, "only a part of the chunk's {role} is sent");
            let goes_on = self.body.chunk_rows.is_some() && self.written.contains_key(&found.end());
            next = found.end().next_multiple_of(if goes_on { 1 } else { ALIGNMENT });
        }
        Ok(())
    }

    fn erase_received(&mut self, range: Range<u64>) {
        self.received.retain(|(old, _)| old.end <= range.start || range.end <= old.start);
    }

    fn step(&mut self, call: &'a Call, op: &Op) -> Checked {
        let mut results = Vec::new();
        for (name, access, tensor) in op.operands() {
            let base = usize::from(tensor.base.0);
            let hand = Hand { call, role: routine(self.body, call).bases[base].role };
            // The host writes these two, and `update` has checked where they lie.
            if !is_short_lived(hand.role) || matches!(name, "hyper" | "max_norm") {
                continue;
            }
            // Rows of squares, and Muon's matrices, are written one by one and read together.
            let is_flat = routine(self.body, call).phase == Phase::Update && tensor.is_dense();
            // All values are followed in chunks, since one op may write whole what another reads so.
            let size = self.body.chunk_rows.filter(|_| !is_flat).unwrap_or(tensor.rows.max(1));
            self.budget.spend((tensor.rows / size) as usize)?;
            for first in (0..tensor.rows.max(1)).step_by(size as usize) {
                let offset = tensor.offset + first * tensor.stride * tensor.dtype.bytes();
                let chunk = Tensor { offset, rows: size.min(tensor.rows - first), ..*tensor };
                let footprint =
                    if is_flat { Footprint::flat } else { Footprint::of }(call.bindings[base].offset, &chunk);
                if matches!(access, Access::Read | Access::Update) {
                    self.read(&footprint, hand).within(format_args!("`{name}`"))?;
                }
                if access != Access::Read {
                    results.push((footprint, hand, access));
                }
            }
        }
        for (footprint, hand, access) in results {
            self.erase(&footprint)?;
            if access != Access::Scratch {
                self.widest = self.widest.max(footprint.end() - footprint.start);
                self.written.insert(footprint.start, (footprint, hand));
            }
        }
        Ok(())
    }

    /// A read may span several writes that lie side by side, or take some columns of one.
    fn read(&self, footprint: &Footprint, reader: Hand) -> Checked {
        let inside = |range: &Range<u64>| range.start <= footprint.start && footprint.end() <= range.end;
        if self.received.iter().any(|(range, role)| inside(range) && self.chain.is_port(reader, *role)) {
            return Ok(());
        }
        let mut at = footprint.start;
        while at < footprint.start + footprint.width {
            self.budget.spend(1)?;
            let found = self.written.range(..=at).next_back().map(|(_, found)| found);
            let (found, writer) = found
                .filter(|(found, _)| found.shares_grid(footprint) && at < found.start + found.width)
                .ok_or_else(|| {
                    format!("byte {at} was never written in this shape, or has been overwritten")
                })?;
            ensure!(
                self.may_pass(*writer, reader),
                "it is read as {}, but holds what {} wrote as {}",
                reader.role,
                writer.call.unit,
                writer.role
            );
            at = found.start + found.width;
        }
        Ok(())
    }

    fn erase(&mut self, footprint: &Footprint) -> Checked {
        self.erase_received(footprint.start..footprint.end());
        let near = self.written.range(footprint.start.saturating_sub(self.widest)..footprint.end());
        self.budget.spend(near.clone().count())?;
        let hit: Vec<_> = near.map(|(_, entry)| *entry).filter(|(old, _)| old.overlaps(footprint)).collect();
        for (old, hand) in hit {
            self.written.remove(&old.start);
            if old.shares_grid(footprint) {
                self.written.extend(old.without(footprint).map(|rest| (rest.start, (rest, hand))));
            }
        }
        Ok(())
    }

    fn may_pass(&self, writer: Hand, reader: Hand) -> bool {
        let feeds = |lower: &Call, upper: &Call| {
            self.chain.below.get(upper.unit.as_str()) == Some(&lower.unit.as_str())
        };
        match (writer.role, reader.role) {
            (BaseRole::Output, BaseRole::Input) => feeds(writer.call, reader.call),
            (BaseRole::InputGradient, BaseRole::OutputGradient) => feeds(reader.call, writer.call),
            (BaseRole::Saved, BaseRole::Saved) | (BaseRole::Deferred, BaseRole::Deferred) => {
                writer.call.unit == reader.call.unit
            }
            (BaseRole::Control, BaseRole::Control) => true,
            (written, read) => written == read && std::ptr::eq(writer.call, reader.call),
        }
    }
}

fn is_short_lived(role: BaseRole) -> bool {
    use BaseRole::*;
    match role {
        Input | Output | InputGradient | OutputGradient | Saved | Deferred | Scratch | Control => true,
        Weights | ComputeWeights | Gradients | FirstMoments | SecondMoments | GatheredWeights
        | LocalGradients | Batch | Constants | Statistics | Quantized | Scales | Cache => false,
    }
}
