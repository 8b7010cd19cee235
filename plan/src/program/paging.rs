//! The copies between host memory and the staging buffers, and what each waits for. They follow from a program's bindings
//! alone, so no plan can ask for one that races or that loses a write. Running each before its call, in order, is always right.

use std::ops::Range;

use crate::{Access, BaseRole, Binding, Call, Op, Program, Routine, Stage, Stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the host.
    Fetch,
    /// To the host.
    Store,
    /// Copies nothing: it waits until a buffer is free for what a call is about to make.
    Claim,
}

impl Way {
    /// Each of the two runs its moves in order.
    pub fn queue(self) -> usize {
        usize::from(self != Way::Fetch)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    pub way: Way,
    /// In host memory, with the buffer in `staged`. It has no pieces.
    pub place: Binding,
    pub bytes: u64,
    /// The call that it is issued before; the number of calls, if it is issued last.
    pub before: usize,
    /// Earlier calls and moves that must have ended.
    pub calls: Vec<usize>,
    pub moves: Vec<usize>,
}

impl Move {
    /// Where it copies from, and where to.
    pub fn ends(&self, slot: u32) -> Option<(u64, u64)> {
        let (home, buffer) = (self.place.home(slot), self.place.staged?);
        match self.way {
            Way::Fetch => Some((home, buffer)),
            Way::Store => Some((buffer, home)),
            Way::Claim => None,
        }
    }
}

/// A program starts once the moves of the one before have ended, and finds nothing in the buffers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Paging {
    /// In the order of their issue.
    pub moves: Vec<Move>,
    /// For each call, the moves that it waits for.
    awaited: Vec<Vec<usize>>,
    /// For each call, the bytes that its kernels themselves read from host memory, and that they write there.
    in_place: Vec<[u64; 2]>,
}

impl Op {
    /// Whether it passes once over its operands of state, or over a few rows of them, so that they can stay in host memory.
    fn streams(&self) -> bool {
        use crate::op::Muon::{Apply, Momentum};
        matches!(
            self,
            Op::Zero { .. }
                | Op::SumSquares { .. }
                | Op::AdamW(_)
                | Op::Muon(Momentum { .. } | Apply { .. })
                | Op::Embed { .. }
                | Op::EmbedGrad { .. }
        )
    }
}

/// What a routine does with one of its bases.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Otherwise the base needs no copy on the device.
    pub needs_buffer: bool,
    pub reads: bool,
    pub writes: bool,
    /// Of the rows that a lookup touches, if that is all.
    rows_bytes: Option<u64>,
}

impl Routine {
    /// For each base.
    pub fn usage(&self) -> Vec<Usage> {
        let mut all = vec![Usage::default(); self.bases.len()];
        for op in &self.ops {
            for (name, access, tensor) in op.operands() {
                let base = usize::from(tensor.base.0);
                let usage = &mut all[base];
                usage.needs_buffer |= !op.streams() || !self.bases[base].role.is_state();
                usage.reads |= matches!(access, Access::Read | Access::Update);
                usage.writes |= access != Access::Read;
                if let (Op::Embed { ids, .. } | Op::EmbedGrad { ids, .. }, "table") = (op, name) {
                    *usage.rows_bytes.get_or_insert(0) += ids.rows * tensor.cols * tensor.dtype.bytes();
                }
            }
        }
        all
    }
}

impl BaseRole {
    fn is_state(self) -> bool {
        use BaseRole::*;
        matches!(self, Weights | ComputeWeights | Gradients | FirstMoments | SecondMoments)
    }

    /// Whether a base holds nothing when a program first comes to it.
    fn is_fresh(self, program: Program) -> bool {
        match program {
            Program::Forward => matches!(self, BaseRole::Output | BaseRole::Saved),
            Program::InputGradient => self == BaseRole::InputGradient,
            _ => false,
        }
    }
}

/// A range of host memory, for as long as it is in a buffer; or for one call that uses it in place.
struct Visit {
    place: Binding,
    bytes: u64,
    /// Whether a write must reach the host. What a slot holds is dead after its last program.
    lasts: bool,
    is_open: bool,
    /// The last calls to touch it and to write it, by stream.
    used: [Option<usize>; 2],
    written: [Option<usize>; 2],
    fetch: Option<usize>,
    store: Option<usize>,
}

impl Visit {
    /// In host memory, or in the buffers.
    fn meets(&self, place: Binding, bytes: u64) -> bool {
        let meet = |own: u64, other: u64| own < other + bytes && other < own + self.bytes;
        meet(self.place.offset, place.offset)
            || self.place.staged.zip(place.staged).is_some_and(|(own, other)| meet(own, other))
    }

    /// Returns the move that stores it, if it has none yet and needs one.
    fn close(&mut self, index: usize) -> Option<Move> {
        let (calls, was_open) =
            (Vec::from_iter(self.written.into_iter().flatten()), std::mem::take(&mut self.is_open));
        let before = calls.iter().max().filter(|_| was_open && self.lasts)? + 1;
        self.store = Some(index);
        Some(Move { way: Way::Store, place: self.place, bytes: self.bytes, before, calls, moves: Vec::new() })
    }
}

impl Paging {
    /// Of a program that the verifier has passed.
    pub fn of(routines: &[Routine], stage: &Stage, program: Program, calls: &[Call]) -> Self {
        if stage.host_bytes() == 0 {
            return Paging::default();
        }
        let mut paging = Paging {
            moves: Vec::new(),
            awaited: vec![Vec::new(); calls.len()],
            in_place: vec![[0; 2]; calls.len()],
        };
        let ends_slot = matches!(
            program,
            Program::Backward | Program::LastBackward | Program::WeightGradient | Program::LastWeightGradient
        );
        let (mut visits, mut usages) = (Vec::<Visit>::new(), vec![None; routines.len()]);
        for (index, call) in calls.iter().enumerate() {
            let routine = &routines[call.routine.0 as usize];
            let usage: &Vec<_> = usages[call.routine.0 as usize].get_or_insert_with(|| routine.usage());
            for ((base, binding), usage) in routine.bases.iter().zip(&call.bindings).zip(usage) {
                if binding.offset < stage.arena_bytes || base.bytes == 0 {
                    continue;
                }
                let place = Binding { piece: None, ..*binding };
                let held = visits.iter().position(|visit| visit.is_open && visit.place == place);
                let at =
                    held.filter(|&at| visits[at].bytes >= binding.span(base.bytes)).unwrap_or_else(|| {
                        let bytes = widest(routines, &calls[index..], place);
                        let home = Binding { staged: None, ..place };
                        let is_new = !visits.iter().any(|visit| visit.meets(home, bytes));
                        let way = if is_new && base.role.is_fresh(program) { Way::Claim } else { Way::Fetch };
                        let fetch = paging.arrive(&mut visits, (place, bytes), way, (calls, index));
                        let (lasts, is_open) = (base.role.is_state() || !ends_slot, fetch.is_some());
                        let (used, written, store) = Default::default();
                        visits.push(Visit { place, bytes, lasts, is_open, used, written, fetch, store });
                        visits.len() - 1
                    });
                let (visit, stream) = (&mut visits[at], usize::from(call.stream != Stream::Compute));
                if visit.used[stream].replace(index).is_none() {
                    paging.awaited[index].extend(visit.fetch);
                }
                visit.written[stream] = usage.writes.then_some(index).or(visit.written[stream]);
                if place.staged.is_none() {
                    let bytes = usage.rows_bytes.unwrap_or(base.bytes);
                    paging.in_place[index][0] += bytes * u64::from(usage.reads);
                    paging.in_place[index][1] += bytes * u64::from(usage.writes);
                }
            }
        }
        for visit in &mut visits {
            paging.moves.extend(visit.close(paging.moves.len()));
        }
        paging.sorted()
    }

    /// Ends the visits that are in the way of a new one. Returns the move that starts it, as early as they allow; one in
    /// place has none, and its call waits for them itself.
    fn arrive(
        &mut self,
        visits: &mut [Visit],
        (place, bytes): (Binding, u64),
        way: Way,
        (calls, call): (&[Call], usize),
    ) -> Option<usize> {
        let (mut last, mut moves) = ([None; 2], Vec::new());
        for visit in visits.iter_mut().filter(|visit| visit.meets(place, bytes)) {
            let (home, mut later) =
                (visit.place.offset, calls[call..].iter().flat_map(|call| &call.bindings));
            visit.lasts |= visit.is_open && later.any(|at| (home..home + visit.bytes).contains(&at.offset));
            self.moves.extend(visit.close(self.moves.len()));
            last = [0, 1].map(|stream| visit.used[stream].max(last[stream]));
            moves.extend(visit.store.or(visit.fetch));
        }
        if place.staged.is_none() {
            self.awaited[call].extend(moves);
            return None;
        }
        let calls: Vec<usize> = last.into_iter().flatten().collect();
        // They keep the order in which they are needed.
        let ahead = self.moves.iter().rfind(|earlier| earlier.way == way).map(|earlier| earlier.before);
        let before = calls.iter().map(|call| call + 1).chain(ahead).max().unwrap_or(0);
        self.moves.push(Move { way, place, bytes, before, calls, moves });
        Some(self.moves.len() - 1)
    }

    /// Of the moves of one queue, only the last needs to be waited for.
    fn sorted(mut self) -> Self {
        let mut order: Vec<_> = (0..self.moves.len()).collect();
        order.sort_by_key(|&at| self.moves[at].before);
        let mut new = vec![(0, 0); order.len()];
        order.iter().enumerate().for_each(|(now, &was)| new[was] = (now, self.moves[was].way.queue()));
        let waits = self.moves.iter_mut().map(|one| &mut one.moves).chain(&mut self.awaited);
        for moves in waits {
            let last = |queue| moves.iter().map(|&was| new[was]).filter(|own| own.1 == queue).max();
            *moves = [0, 1].into_iter().filter_map(last).map(|(now, _)| now).collect();
        }
        Paging { moves: order.into_iter().map(|was| self.moves[was].clone()).collect(), ..self }
    }

    /// The indices of the moves that are issued before a call.
    pub fn before(&self, call: usize) -> Range<usize> {
        self.moves.partition_point(|one| one.before < call)
            ..self.moves.partition_point(|one| one.before <= call)
    }

    pub fn awaited(&self, call: usize) -> &[usize] {
        self.awaited.get(call).map_or(&[], Vec::as_slice)
    }

    /// The bytes that a call's kernels read from host memory, and that they write there.
    pub fn in_place(&self, call: usize) -> [u64; 2] {
        self.in_place.get(call).copied().unwrap_or_default()
    }
}

/// The most that any of these calls has at a place.
fn widest(routines: &[Routine], calls: &[Call], place: Binding) -> u64 {
    let bases =
        calls.iter().flat_map(|call| routines[call.routine.0 as usize].bases.iter().zip(&call.bindings));
    let there = bases.filter(|(_, binding)| Binding { piece: None, ..**binding } == place);
    there.map(|(base, binding)| binding.span(base.bytes)).max().unwrap_or(0)
}
