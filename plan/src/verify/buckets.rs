//! Follows buckets through a program. Weights are read whole, from their place or from a buffer that was gathered for
//! the unit; local gradients are cleared, added to, scattered and accumulated, once each.
//!
//! A plan does not say which buckets are a unit's. What shows a wrong one is that a unit's buffer must hold the same
//! bucket in all programs, and that a unit adds only to the gradients of buckets that it reads.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::calls::{address, routine};
use super::state::{Places, is_piece, is_whole};
use super::{Checked, Within, ensure};
use crate::ops::op::{Collective, CollectiveKind, Fp8, Source};
use crate::{BaseRole, Body, Call, Codec, DType, Group, Listing, Op, Phase, Program, Stage, Tensor};

/// What a call does to a bucket's state.
#[derive(Clone, PartialEq)]
pub enum Event {
    /// To these elements of its gradient.
    Add(Range<u64>),
    /// The gradient, over `shards`.
    Scatter,
    /// The rank's piece of it, over `copies`.
    Sum,
    /// The norm or the optimizer reads that piece.
    Use,
    /// The pieces of the weights that ops read, to all of `shards`.
    Publish,
}

/// By program and chunk: a call's index, the bucket's, and the event.
pub type Events = BTreeMap<(Program, u32), Vec<(usize, usize, Event)>>;

struct Buffer<'a> {
    end: u64,
    dtype: DType,
    unit: &'a str,
    holds: Contents,
}

enum Contents {
    Weights(usize),
    /// The rank's own piece of them, decoded.
    Piece(usize),
    /// The elements that were added to, and the group that it has been scattered over.
    Gradients(Vec<Range<u64>>, Option<Group>),
}

struct Walk<'a> {
    body: &'a Body,
    stage: &'a Stage,
    places: Places<'a>,
    /// By unit and address, the bucket that is gathered there.
    gathered: BTreeMap<(&'a str, u64), usize>,
    read: BTreeSet<(&'a str, usize)>,
    added: BTreeSet<(&'a str, usize)>,
    /// Those of the running program, by their first byte.
    buffers: BTreeMap<u64, Buffer<'a>>,
    events: Vec<(usize, Event)>,
}

pub fn check(body: &Body, stage: &Stage) -> Checked<Events> {
    let (gathered, read, added, buffers) = Default::default();
    let mut walk =
        Walk { body, stage, places: Places::of(stage), gathered, read, added, buffers, events: Vec::new() };
    let mut all = Events::new();
    for Listing { program, chunk, calls } in &stage.programs {
        let events = all.entry((*program, *chunk)).or_default();
        for (index, call) in calls.iter().enumerate() {
            let routine = routine(body, call);
            for (op, label) in routine.ops.iter().zip(&routine.labels) {
                walk.step(call, op).within(format_args!("program {program}: {}: {label}", call.unit))?;
            }
            events.extend(walk.events.drain(..).map(|(bucket, event)| (index, bucket, event)));
        }
        walk.release(0..u64::MAX).within(format_args!("program {program}"))?;
    }
    match walk.added.difference(&walk.read).next() {
        Some((unit, bucket)) => {
            Err(format!("{unit} adds to the gradient of bucket {bucket}, which it never reads"))
        }
        None => Ok(all),
    }
}

impl<'a> Walk<'a> {
    fn role(&self, call: &Call, tensor: &Tensor) -> BaseRole {
        routine(self.body, call).bases[usize::from(tensor.base.0)].role
    }

    fn step(&mut self, call: &'a Call, op: &Op) -> Checked {
        match (routine(self.body, call).phase, op) {
            // An FP8 GEMM reads its weight only through this.
            (Phase::Prepare, Op::Fp8(Fp8::Quantize { source: Source::Matrix { x }, .. })) => {
                self.touch(call, x)
            }
            (
                Phase::Prepare,
                Op::Fp8(Fp8::MeasurePiece { shard, x, .. } | Fp8::QuantizePiece { shard, x, .. }),
            ) => {
                let (index, bucket, place) = self.places.find(call, x)?;
                ensure!(
                    (place, shard.shards) == (bucket.operand(), bucket.shards)
                        && is_piece(call, x, bucket, place),
                    "it is not on the rank's piece of bucket {index}"
                );
                self.read.insert((&call.unit, index));
                Ok(())
            }
            (Phase::Prepare, _) => Ok(()),
            (Phase::Update, Op::Collective(op))
                if matches!(self.role(call, &op.out), BaseRole::Control | BaseRole::Scratch) =>
            {
                Ok(())
            }
            (Phase::Update | Phase::Exchange, Op::Collective(op)) => self.collective(call, op),
            (Phase::Update, _) => {
                for (_, _, tensor) in op.operands() {
                    if self.role(call, tensor) == BaseRole::Gradients {
                        self.events.push((self.places.find(call, tensor)?.0, Event::Use));
                    }
                }
                Ok(())
            }
            (Phase::Exchange, Op::Zero { out }) if self.role(call, out) == BaseRole::LocalGradients => {
                self.fill(call, out, Contents::Gradients(Vec::new(), None))
            }
            (Phase::Exchange, Op::Add { a, b, out }) if a == out => self.accumulate(call, b, out),
            (Phase::Exchange, Op::Dequantize { codec, x, out }) => self.dequantize(call, *codec, x, out),
            (Phase::Exchange, _) => Err("it is no move of a bucket".into()),
            (Phase::Forward | Phase::InputGradient | Phase::WeightGradient, _) => op
                .operands()
                .into_iter()
                .try_for_each(|(name, _, tensor)| self.touch(call, tensor).within(format_args!("`{name}`"))),
        }
    }

    /// An operand of a unit's own op.
    fn touch(&mut self, call: &'a Call, tensor: &Tensor) -> Checked {
        let (role, start, unit) = (self.role(call, tensor), address(call, tensor), call.unit.as_str());
        let elements = |from: u64| {
            (start - from) / tensor.dtype.bytes()
                ..(start + tensor.extent_bytes() - from) / tensor.dtype.bytes()
        };
        if matches!(role, BaseRole::Weights | BaseRole::ComputeWeights | BaseRole::Gradients) {
            let (index, bucket, place) = self.places.find(call, tensor)?;
            ensure!(!place.sharded || bucket.shards.is_one(), "a rank has only a piece of bucket {index}");
            if role == BaseRole::Gradients {
                self.added.insert((unit, index));
                self.events.push((index, Event::Add(elements(place.offset))));
            } else {
                ensure!(
                    place == bucket.operand() && bucket.weight.codec.is_none(),
                    "it is not the copy of bucket {index} that ops read"
                );
                self.read.insert((unit, index));
            }
        } else if matches!(role, BaseRole::GatheredWeights | BaseRole::LocalGradients) {
            let found = self.buffers.range_mut(..=start).next_back().filter(|(_, buffer)| {
                (buffer.unit, buffer.dtype) == (unit, tensor.dtype)
                    && start + tensor.extent_bytes() <= buffer.end
            });
            match (role, found.map(|(&from, buffer)| (from, &mut buffer.holds))) {
                (BaseRole::GatheredWeights, Some((_, Contents::Weights(bucket)))) => {
                    _ = self.read.insert((unit, *bucket))
                }
                (BaseRole::LocalGradients, Some((from, Contents::Gradients(added, None)))) => {
                    added.push(elements(from))
                }
                (BaseRole::GatheredWeights, _) => {
                    return Err("it is not in weights that were gathered for the unit".into());
                }
                _ => {
                    return Err(
                        "it is not in gradients that were cleared for the unit and have yet to leave".into(),
                    );
                }
            }
        }
        Ok(())
    }

    fn release(&mut self, range: Range<u64>) -> Checked {
        while let Some((&start, buffer)) =
            self.buffers.range(..range.end).next_back().filter(|(_, buffer)| buffer.end > range.start)
        {
            ensure!(
                !matches!(buffer.holds, Contents::Gradients(..)),
                "the local gradients of {} are never accumulated",
                buffer.unit
            );
            self.buffers.remove(&start);
        }
        Ok(())
    }

    fn fill(&mut self, call: &'a Call, tensor: &Tensor, holds: Contents) -> Checked {
        ensure!(
            call.bindings[usize::from(tensor.base.0)].piece.is_none(),
            "only a piece of a buffer is filled"
        );
        let start = address(call, tensor);
        let end = start + tensor.extent_bytes();
        self.release(start..end)?;
        self.buffers.insert(start, Buffer { end, dtype: tensor.dtype, unit: &call.unit, holds });
        Ok(())
    }

    fn collective(&mut self, call: &'a Call, Collective { kind, group, x, out, .. }: &Collective) -> Checked {
        let (role, start) = (self.role(call, out), address(call, out));
        if (*kind, role, *x) == (CollectiveKind::ReduceScatter, BaseRole::LocalGradients, None) {
            let whole = call.bindings[usize::from(out.base.0)].piece.is_none();
            let found = self.buffers.get_mut(&start).filter(|buffer| {
                whole && (buffer.end, buffer.dtype) == (start + out.extent_bytes(), out.dtype)
            });
            let Some(Buffer { holds: Contents::Gradients(_, scattered @ None), .. }) = found else {
                return Err("it is not the whole of local gradients that have yet to be scattered".into());
            };
            *scattered = Some(group.clone());
            return Ok(());
        }
        if (*kind, role, *x) == (CollectiveKind::AllGather, BaseRole::GatheredWeights, None) {
            let Some(&Buffer { end, dtype, unit, holds: Contents::Piece(index) }) = self.buffers.get(&start)
            else {
                return Err("it is on no weights of which the rank has decoded its piece".into());
            };
            let fits = (end, dtype, unit) == (start + out.extent_bytes(), out.dtype, &call.unit);
            ensure!(
                fits && *group == self.stage.buckets[index].shards.into(),
                "it does not gather bucket {index}"
            );
            self.buffers.remove(&start);
            return self.fill(call, out, Contents::Weights(index));
        }
        let state = x.as_ref().unwrap_or(out);
        let (index, bucket, place) = self.places.find(call, state)?;
        let (shards, is_operand) =
            (Group::from(bucket.shards), place == bucket.operand() && bucket.weight.codec.is_none());
        let (event, due, whole) = match (kind, role, x) {
            (CollectiveKind::AllGather, BaseRole::GatheredWeights, Some(_)) if is_operand => {
                (None, &shards, false)
            }
            (CollectiveKind::AllGather, _, None) if is_operand => (Some(Event::Publish), &shards, true),
            (CollectiveKind::ReduceScatter, BaseRole::Gradients, None) => {
                (Some(Event::Scatter), &shards, true)
            }
            (CollectiveKind::AllReduce, BaseRole::Gradients, None) => {
                (Some(Event::Sum), &bucket.copies, false)
            }
            _ => return Err("it is no move of a bucket".into()),
        };
        ensure!(group == due, "its group is {group}, and that of bucket {index} is {due}");
        let (fits, part) = if whole {
            (is_whole(call, state, bucket, place), "whole")
        } else {
            (is_piece(call, state, bucket, place), "rank's piece")
        };
        ensure!(fits, "it is not on the {part} of bucket {index}");
        let Some(event) = event else {
            return self
                .keep_place(call, start, index)
                .and_then(|()| self.fill(call, out, Contents::Weights(index)));
        };
        self.events.push((index, event));
        Ok(())
    }

    fn keep_place(&mut self, call: &'a Call, start: u64, index: usize) -> Checked {
        let usual = *self.gathered.entry((&call.unit, start)).or_insert(index);
        ensure!(usual == index, "it gathers bucket {index} where the unit has had bucket {usual}");
        Ok(())
    }

    /// All that the rank has of a bucket, to its place in the unit's buffer.
    fn dequantize(&mut self, call: &'a Call, codec: Codec, x: &Tensor, out: &Tensor) -> Checked {
        let ((index, bucket, place), start) = (self.places.find(call, x)?, address(call, out));
        let is_all = address(call, x) == place.offset && call.bindings[usize::from(x.base.0)].piece.is_none();
        let buffer = crate::Place { offset: start, dtype: out.dtype, sharded: false, codec: None };
        ensure!(
            bucket.weight.codec == Some(codec) && is_all && is_piece(call, out, bucket, buffer),
            "it does not decode the rank's piece of bucket {index}"
        );
        ensure!(self.role(call, out) == BaseRole::GatheredWeights, "it is no move of a bucket");
        let end = start + bucket.elements * out.dtype.bytes();
        self.keep_place(call, start, index).and_then(|()| self.release(start..end))?;
        let holds = if bucket.shards.is_one() { Contents::Weights(index) } else { Contents::Piece(index) };
        self.buffers.insert(start, Buffer { end, dtype: out.dtype, unit: &call.unit, holds });
        Ok(())
    }

    fn accumulate(&mut self, call: &'a Call, local: &Tensor, out: &Tensor) -> Checked {
        let roles = [local, out].map(|tensor| self.role(call, tensor));
        ensure!(roles == [BaseRole::LocalGradients, BaseRole::Gradients], "it is no move of a bucket");
        let (index, bucket, place) = self.places.find(call, out)?;
        ensure!(
            place.sharded && is_piece(call, out, bucket, place),
            "it is not on the rank's piece of bucket {index}"
        );
        let start = address(call, local);
        let Some(Buffer { end, dtype, unit, holds: Contents::Gradients(added, Some(group)) }) =
            self.buffers.remove(&start)
        else {
            return Err("it adds local gradients that were not scattered, or were added before".into());
        };
        ensure!(
            group == bucket.shards.into(),
            "they were scattered over group {group}, not the shards of bucket {index}"
        );
        let buffer = crate::Place { offset: start, dtype, sharded: false, codec: None };
        ensure!(
            is_piece(call, local, bucket, buffer) && end - start == bucket.elements * dtype.bytes(),
            "it does not add the rank's piece of the local gradients"
        );
        self.added.insert((unit, index));
        self.events.extend(added.into_iter().map(|elements| (index, Event::Add(elements))));
        Ok(())
    }
}
