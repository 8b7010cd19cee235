//! The CPU back end: the reference for the CUDA kernels. Every sum has an order that follows
//! from the shapes alone, so results are the same bits on any number of threads.

mod attention;
mod convolve;
mod decode;
mod delta;
mod dropout;
mod elementwise;
mod experts;
pub(crate) mod formula;
mod fp8;
mod fp8_attention;
mod fp8_experts;
mod fp8_head;
mod head;
mod head_rules;
mod latent;
mod math;
mod matmul;
mod memory;
mod muon;
mod norm;
mod optimizer;
mod relay;
mod routing;
mod sums;
mod tile;
mod value;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use shardwright_plan::formula::Formula;
use shardwright_plan::rounds::{RoundStep, Rounds, Routes};
use shardwright_plan::{BaseId, Body, Call, Group, Lane, Op, Paging, PutOff, Tensor, hoists, turn_ends};

use self::matmul::{Factor, product};
use self::memory::{Arena, View};
pub(crate) use self::routing::route_weights;
use crate::base::bytes::floats;
use crate::device::backend::{Backend, DeviceError, ExternalBuffer, Timing, Transfer, Turn, stage_of};
use crate::device::mirror::Mirror;
use crate::device::routed::{Exchange, Routed};
use crate::device::staged;
use crate::device::watch::{Site, Watch};
use crate::job::link::{Bytes, Link};

/// Why an op refused the contents of its operands.
type Checked<T = ()> = Result<T, String>;

#[derive(Clone)]
enum Peers {
    None,
    Staged(Link),
    Mirrored,
}

pub struct CpuBackend {
    body: Arc<Body>,
    rank: u32,
    peers: Peers,
    arena: Arena,
    fetched: Vec<Vec<u8>>,
    profile: Option<Vec<Timing>>,
    watch: Option<Watch>,
    routed: Routed,
}

impl CpuBackend {
    /// A rank by itself, which can run all that exchanges nothing.
    pub fn new(body: Arc<Body>, rank: u32) -> Result<Self, DeviceError> {
        let stage = stage_of(&body, rank)?;
        let arena = Arena::allocate(stage.arena_bytes + stage.host_bytes())?;
        Ok(CpuBackend {
            body,
            rank,
            peers: Peers::None,
            arena,
            fetched: Vec::new(),
            profile: None,
            watch: None,
            routed: Routed::default(),
        })
    }

    pub fn linked(body: Arc<Body>, link: Link) -> Result<Self, DeviceError> {
        let alone = Self::new(body, link.rank())?;
        Ok(CpuBackend { peers: Peers::Staged(link), ..alone })
    }

    /// Rank 0, with a `Mirror` for each collective.
    pub fn mirrored(body: Arc<Body>) -> Result<Self, DeviceError> {
        Ok(CpuBackend { peers: Peers::Mirrored, ..Self::new(body, 0)? })
    }

    fn collective(
        &mut self,
        op: Exchange,
        call: &Call,
        offset: impl Fn(&Tensor) -> u64,
    ) -> Result<(), DeviceError> {
        match self.peers.clone() {
            Peers::None => Err(DeviceError::alone()),
            Peers::Staged(link) => staged::collective(&link, self, op, offset),
            Peers::Mirrored => Mirror::of(op, (self.rank, call.stream), offset).through_host(self),
        }
    }

    fn calls(&mut self, calls: &[Call], turn: Turn) -> Result<(), DeviceError> {
        self.ops(&ops_of(&self.body.clone(), calls), turn)
    }

    fn ops(&mut self, ops: &[(&Call, usize, &Op)], turn: Turn) -> Result<(), DeviceError> {
        ops.chunk_by(|a, b| waits(a.2) == waits(b.2)).try_for_each(|run| {
            let mut all = || run.iter().try_for_each(|&op| self.watched(op, turn));
            // On a thread of the pool, an op's tasks start without a hand-over from outside it.
            if waits(run[0].2) { all() } else { rayon::scope(|_| all()) }
        })
    }

    fn watched(&mut self, op: (&Call, usize, &Op), turn: Turn) -> Result<(), DeviceError> {
        let Some(mut watch) = self.watch.take() else { return self.op(op, turn) };
        let site =
            Site { body: &self.body.clone(), call: op.0, index: op.1, slot: turn.slot, rank: self.rank };
        let outcome = watch.around(self, site, |this| this.op(op, turn));
        self.watch = Some(watch);
        outcome
    }

    fn op(&mut self, (call, index, op): (&Call, usize, &Op), turn: Turn) -> Result<(), DeviceError> {
        let (start, rank) = (Instant::now(), self.rank);
        let base = |base: BaseId| call.bindings[usize::from(base.0)].at(turn.slot, rank);
        if let Op::Collective(op) = op {
            for chunk in op.each_chunk() {
                self.collective((&chunk, None), call, |tensor: &Tensor| base(tensor.base) + tensor.offset)?;
            }
        } else if let Op::Splice(op) = op {
            let view = self.arena.viewer(&base);
            for (from, to) in op.copies() {
                from.map_or_else(|| view(&to).zero(), |from| elementwise::copy(view(&from), view(&to)));
            }
        } else if let Some(steps) = op.rounds().zip(op.routes()) {
            self.rounds(steps, op.formula(), call, base)?;
        } else {
            let bound = self.arena.bind(op, base);
            bound.and_then(|op| execute(&op, &turn.targets, rank, &self.peers)).map_err(|cause| {
                DeviceError::Failed(format!("{}, op {index} ({}): {cause}", call.unit, op.name()))
            })?;
        }
        if let Some(profile) = &mut self.profile {
            let (kernel, seconds) = (op.name().into(), start.elapsed().as_secs_f64());
            profile.push(Timing { routine: call.routine, op: index, part: 0, kernel, seconds });
        }
        Ok(())
    }

    fn rounds(
        &mut self,
        (Rounds { first, later, .. }, routes): (Rounds, Routes),
        activation: Option<&Formula>,
        call: &Call,
        base: impl Fn(BaseId) -> u64,
    ) -> Result<(), DeviceError> {
        let offset = |tensor: &Tensor| base(tensor.base) + tensor.offset;
        self.routed.enter(routes, call, offset);
        let queued = |this: &mut Self| Routed::get(this, |this| &mut this.routed, routes, offset);
        let round = |this: &mut Self, steps: &[RoundStep], round: u32| {
            steps.iter().try_for_each(|step| match step {
                RoundStep::Collective(one) => {
                    let queued = one.kind.is_routed().then(|| queued(this)).transpose()?;
                    let parts = queued.map(|queued| queued.parts(one, this.rank, round));
                    this.collective((one, parts.as_ref()), call, offset)
                }
                step => {
                    experts::step(
                        step,
                        (routes.dispatch, activation),
                        this.rank,
                        round as usize,
                        this.arena.viewer(&base),
                    );
                    Ok(())
                }
            })
        };
        round(self, &first, 0)?;
        let Some(steps) = later else { return Ok(()) };
        (1..queued(self)?.rounds()).try_for_each(|number| round(self, &steps, number))
    }
}

/// Each with its call, and its index there.
fn ops_of<'a>(body: &'a Body, calls: &'a [Call]) -> Vec<(&'a Call, usize, &'a Op)> {
    let of_call = |call: &'a Call| {
        let ops = body.routines[call.routine.0 as usize].ops.iter();
        ops.enumerate().map(move |(index, op)| (call, index, op))
    };
    calls.iter().flat_map(of_call).collect()
}

/// The ops in the order of a pair, and how many turns end with each.
fn in_turns<'a>(
    body: &'a Body,
    calls: &'a [Call],
    put_off: &PutOff,
) -> (Vec<(&'a Call, usize, &'a Op)>, Vec<usize>) {
    let (mut all, mut owed) = (Vec::new(), Vec::new());
    for (index, call) in calls.iter().enumerate() {
        let ops = ops_of(body, std::slice::from_ref(call));
        if put_off.includes(calls, index) {
            owed.extend(ops.iter().map(|&op| (op, usize::from(op.1 + 1 == ops.len()))));
            continue;
        }
        let routine = &body.routines[call.routine.0 as usize].ops;
        let mut ops = Vec::from_iter(ops.into_iter().zip(turn_ends(routine)));
        hoists(routine).for_each(|window| ops[window].rotate_left(1));
        for (op, ends) in ops {
            all.push((op, ends));
            (op.2.sends() && Lane::in_pair(routine, op.1) == Lane::Side).then(|| all.append(&mut owed));
        }
    }
    all.into_iter().unzip()
}

/// Whether an op waits for other ranks, which it must not do on a thread of the pool that they need.
fn waits(op: &Op) -> bool {
    matches!(op, Op::Collective(_) | Op::Ferry(_))
        || matches!(op, Op::Head(head) if !head.ranks.is_one())
        || matches!(op, Op::Experts(op) if !op.dispatch.ranks.is_one())
}

/// An all-gather in place.
fn gather(peers: &Peers, (group, rank): (&Group, u32), values: &mut [f32]) -> Checked {
    if group.size() == 1 {
        return Ok(());
    }
    let piece = values.len() / group.size() as usize;
    let own =
        Bytes::new(bytemuck::cast_slice(&values[group.index(rank) as usize * piece..][..piece]).to_vec());
    let parts = match peers {
        Peers::None => Err(DeviceError::alone()),
        Peers::Staged(link) => staged::exchange(link, group, "head", |_| own.clone()),
        Peers::Mirrored => Ok(vec![own; group.size() as usize]),
    };
    let parts = parts.map_err(|error| error.to_string())?;
    values.iter_mut().zip(parts.iter().flat_map(|part| floats(part))).for_each(|(to, from)| *to = from);
    Ok(())
}

fn execute(op: &Op<View>, targets: &[u32], rank: u32, peers: &Peers) -> Checked {
    match *op {
        Op::Zero { out } => out.zero(),
        Op::Dequantize { codec, x, out } => elementwise::dequantize(codec, x, out),
        Op::Copy { x, out } => elementwise::copy(x, out),
        Op::Add { a, b, out } => elementwise::add(a, b, out),
        Op::ColumnSum { x, out } => sums::column_sum(x, out),
        Op::Embed { ranks, ids, table, out } => sums::embed(ranks, rank, ids, table, out)?,
        Op::EmbedGrad { ranks, ids, order, dy, table } => {
            sums::embed_grad(ranks, rank, ids, order, dy, table)?
        }
        Op::Matmul(ref op) => matmul::matmul(op),
        Op::Norm(ref op) => norm::norm(op),
        Op::NormGrad(ref op) => norm::norm_grad(op),
        Op::Rope(ref op) => norm::rope(op)?,
        Op::RopeGrad(ref op) => norm::rope_grad(op)?,
        Op::Attention(ref op) => attention::forward(op, rank)?,
        Op::AttentionGrad(ref op) => attention::backward(op, rank)?,
        Op::Map(ref op) => formula::map(op, rank),
        Op::GatedMatmul { ref formula, x, weight, gate_up, out } => {
            product(gate_up, Factor::plain(x), Factor::transposed(weight), &[]);
            formula::plain(formula, &gate_up.halves(), &[out]);
        }
        Op::GatedMatmulGrad { ref formula, dy, weight, gate_up, dgate_up, out } => {
            product(out, Factor::plain(dy), Factor::plain(weight), &[]);
            let ([gate, up], [dgate, dup]) = (gate_up.halves(), dgate_up.halves());
            formula::plain(formula, &[gate, up, out], &[dgate, dup, out]);
        }
        Op::Head(ref op) => head::head(op, targets[op.depth as usize] as usize, rank, &mut |values| {
            gather(peers, (&op.ranks.into(), rank), values)
        })?,
        Op::SumSquares { copies, x, partials } => optimizer::sum_squares(copies, x, partials),
        Op::ClipScale { partials, max_norm, out } => optimizer::clip_scale(partials, max_norm, out),
        Op::Frame(ref op) => relay::frame(op),
        Op::Relay(ref op) => relay::relay(op, rank),
        Op::Muon(ref op) => muon::run(op, rank),
        Op::AdamW(ref op) => optimizer::adamw(op, rank),
        Op::Shuffle { how, parts, x, out } => elementwise::shuffle(how, parts, x, out),
        Op::Scale { factor, x, out } => elementwise::scale(factor, x, out),
        Op::Dropout { ref mask, x, out } => dropout::dropout(mask, rank, x, out),
        Op::Columns { first, spread: false, heads, x, out } => {
            let [x, out] = [x, out].map(|one| one.by_heads(heads));
            elementwise::copy(x.columns(first as usize..first as usize + out.cols()), out)
        }
        Op::Columns { first, spread: true, heads, x, out } => {
            let [x, out] = [x, out].map(|one| one.by_heads(heads));
            out.zero();
            elementwise::copy(x, out.columns(first as usize..first as usize + x.cols()));
        }
        Op::LatentHeads(ref op) => latent::heads(op)?,
        Op::Convolve(ref op) => convolve::convolve(op),
        Op::Delta(ref op) => delta::delta(op),
        Op::Decode(ref op) => decode::decode(op)?,
        Op::Fp8(ref op) => fp8::run(op, rank),
        Op::Routing(ref op) => routing::routing(op)?,
        Op::Piece { ranks, spread, x, out } => {
            let own =
                |count: usize| ranks.index(rank) as usize * count..(ranks.index(rank) as usize + 1) * count;
            if spread {
                out.zero();
                elementwise::copy(x, out.row_range(own(x.rows())));
            } else {
                elementwise::copy(x.row_range(own(out.rows())), out);
            }
        }
        Op::Collective(_) | Op::Experts(_) | Op::Ferry(_) | Op::Splice(_) => {
            unreachable!("the back end runs what has steps")
        }
    }
    Ok(())
}

impl Backend for CpuBackend {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DeviceError> {
        self.arena.range(offset, bytes.len() as u64)?.copy_from_slice(bytes);
        Ok(())
    }

    fn fill(&mut self, offset: u64, bytes: u64, value: u8) -> Result<(), DeviceError> {
        self.arena.range(offset, bytes)?.fill(value);
        Ok(())
    }

    fn take(&mut self, turn: Turn) -> Result<(), DeviceError> {
        let body = self.body.clone();
        let stage = stage_of(&body, self.rank)?;
        let (calls, mut done) = (stage.calls(turn.program, turn.chunk), 0);
        for one in Paging::of(&body.routines, stage, turn.program, calls).moves {
            self.calls(&calls[std::mem::replace(&mut done, one.before)..one.before], turn)?;
            one.ends(turn.slot).map_or(Ok(()), |(from, to)| self.arena.copy(from, to, one.bytes))?;
        }
        self.calls(&calls[done..], turn)
    }

    /// An op in which several turns end runs whole in the first of them.
    fn take_pair(&mut self, turns: [Turn; 2]) -> Result<(), DeviceError> {
        let body = self.body.clone();
        let stage = stage_of(&body, self.rank)?;
        let calls = turns.map(|turn| stage.calls(turn.program, turn.chunk));
        let put_off = PutOff::of(&body.routines);
        let [(forward, first), (backward, second)] = calls.map(|calls| in_turns(&body, calls, &put_off));
        let (all, mut ends) = ([forward, backward], [first, second].map(Vec::into_iter));
        let (mut left, mut ahead) = (all.each_ref().map(Vec::as_slice), [0; 2]);
        for side in stage.turns(turns.map(|turn| turn.chunk)) {
            if ahead[side] == 0 {
                let next = (1..).zip(ends[side].by_ref()).find(|&(_, ends)| ends > 0);
                let (count, ends) = next.unwrap_or((left[side].len(), 0));
                let (now, later) = left[side].split_at(count);
                self.ops(now, turns[side])?;
                (left[side], ahead[side]) = (later, ends);
            }
            ahead[side] = ahead[side].saturating_sub(1);
        }
        left.into_iter().zip(turns).try_for_each(|(ops, turn)| self.ops(ops, turn))
    }

    fn extend(&mut self, body: Arc<Body>) -> Result<(), DeviceError> {
        self.body = body;
        Ok(())
    }

    fn transfer(&mut self, transfer: Transfer) -> Result<(), DeviceError> {
        let Peers::Staged(link) = self.peers.clone() else { return Err(DeviceError::alone()) };
        staged::transfer(&link, self, transfer)
    }

    fn read(&mut self, offset: u64, bytes: u64) -> Result<Vec<u8>, DeviceError> {
        Ok(self.arena.range(offset, bytes)?.to_vec())
    }

    fn fetch(&mut self, offset: u64, bytes: u64) -> Result<(), DeviceError> {
        self.fetched.push(self.arena.range(offset, bytes)?.to_vec());
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Vec<u8>>, DeviceError> {
        Ok(std::mem::take(&mut self.fetched))
    }

    fn watch(&mut self, watch: Option<Watch>) -> Result<Option<Watch>, DeviceError> {
        Ok(std::mem::replace(&mut self.watch, watch))
    }

    fn offload(&mut self, saved: &[Range<u64>]) -> Result<(), DeviceError> {
        let stage = stage_of(&self.body, self.rank)?;
        let on_host = stage.arena_bytes..stage.arena_bytes + stage.host_bytes();
        self.arena.keep_only(&[saved, &[on_host]].concat())
    }

    fn reload(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    unsafe fn set_external(&mut self, external: &[ExternalBuffer]) -> Result<(), DeviceError> {
        self.arena.external = external.into();
        Ok(())
    }

    fn copy(&mut self, from: u64, to: u64, bytes: u64) -> Result<(), DeviceError> {
        self.arena.copy(from, to, bytes)
    }

    fn start_profile(&mut self) -> Result<(), DeviceError> {
        self.profile = Some(Vec::new());
        Ok(())
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>, DeviceError> {
        Ok(self.profile.take().unwrap_or_default())
    }
}
