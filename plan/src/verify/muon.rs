//! Muon's operands, and the way of each direction: from all the ranks that hold a part of its matrix, and back to them.

use std::collections::BTreeMap;

use super::calls::address;
use super::shapes::{FLOAT, alike, dense, is, part};
use super::state::is_piece;
use super::{Checked, ensure, ranks};
use crate::ops::op::{Collective, CollectiveKind, Muon, ShardedSlice};
use crate::{Bucket, Call, DType, Group, HYPER_WIDTH, Home, Parameter, Span, Tensor};

pub fn check(op: &Muon) -> Checked {
    let like = |name, tensor: &Tensor, other: &Tensor| dense(name, tensor, FLOAT, other.rows, other.cols);
    let (own, hyper, clip, stack, state, other) = match op {
        Muon::Normalize { partials, x, out } => {
            dense("partials", partials, &[DType::F32], 1, partials.cols)?;
            return like("x", x, x).and(like("out", out, x));
        }
        Muon::Polynomial { gram, square, out } => {
            dense("square", square, &[DType::F32], square.cols, square.cols)?;
            return like("gram", gram, square)
                .and(like("out", out, square))
                .and(alike(("gram", gram), &[("out", Some(out))]));
        }
        Muon::Momentum { part, hyper, clip, gradient, momentum, stack, .. } => {
            (part, hyper, clip, stack, momentum, Some(gradient))
        }
        Muon::Apply { part, hyper, clip, stack, weight, compute } => {
            (part, hyper, clip, stack, weight, compute.as_ref())
        }
    };
    is("hyper", hyper, &[DType::F32], 1, HYPER_WIDTH).and(is("clip", clip, &[DType::F32], 1, 2))?;
    [state].into_iter().chain(other).try_for_each(|tensor| like("state", tensor, state))?;
    part(own, state)?;
    ensure!(own.slice.0.len() >= 2, "`part` is no matrix");
    let [matrices, rows, cols] = own.slice.stack();
    dense("stack", stack, FLOAT, matrices.saturating_mul(rows), cols)
}

/// What has happened to one parameter's direction.
struct Way<'a> {
    call: &'a Call,
    momentum: &'a Muon,
    summed: Vec<Span>,
    gathered: Vec<Span>,
}

/// By the address of each parameter's `Hyper`.
#[derive(Default)]
pub struct Directions<'a> {
    open: BTreeMap<u64, Way<'a>>,
    applied: BTreeMap<u64, (Way<'a>, &'a Muon)>,
}

impl<'a> Directions<'a> {
    pub fn step(&mut self, call: &'a Call, op: &'a Muon, clip_result: Option<u64>) -> Checked {
        let (Muon::Momentum { hyper, clip, .. } | Muon::Apply { hyper, clip, .. }) = op else {
            return Ok(());
        };
        ensure!(Some(address(call, clip)) == clip_result, "{} is updated unclipped", call.unit);
        let at = address(call, hyper);
        let is_due = !self.applied.contains_key(&at)
            && match (op, self.open.remove(&at)) {
                (Muon::Momentum { .. }, None) => self
                    .open
                    .insert(at, Way { call, momentum: op, summed: Vec::new(), gathered: Vec::new() })
                    .is_none(),
                (Muon::Apply { .. }, Some(way)) => {
                    std::ptr::eq(way.call, call) && self.applied.insert(at, (way, op)).is_none()
                }
                _ => false,
            };
        ensure!(is_due, "a weight of {} is updated twice, or without its momentum", call.unit);
        Ok(())
    }

    pub fn collective(&mut self, op: &Collective) {
        for way in self.open.values_mut() {
            let spans =
                if op.kind == CollectiveKind::AllGather { &mut way.gathered } else { &mut way.summed };
            spans.extend(&op.group.0);
        }
    }

    /// Whether the parameter was updated as the table of state says.
    pub fn take(&mut self, parameter: &Parameter, home: &Home, bucket: &Bucket) -> Option<()> {
        let (Way { call, momentum, summed, gathered }, apply) = self.applied.remove(&home.hyper?)?;
        let (
            Muon::Momentum { part, copies, gradient, momentum, stack, .. },
            Muon::Apply { part: applied, stack: read, weight, compute, .. },
        ) = (momentum, apply)
        else {
            return None;
        };
        let due = ShardedSlice { shards: bucket.shards, first: home.first, slice: parameter.slice.clone() };
        let holders = ranks::independent(due.slice.cuts().chain([due.shards]).chain(*copies)).ok()?;
        let operands = [weight].into_iter().chain(compute).chain([gradient, momentum]);
        let agrees = (part, applied, stack) == (&due, &due, read)
            && ranks::independent(*copies).ok()? == bucket.copies
            && [summed, gathered]
                .into_iter()
                .all(|spans| ranks::independent(spans).is_ok_and(|group: Group| group == holders))
            && compute.is_some() == bucket.compute.is_some()
            && operands
                .zip(bucket.places())
                .all(|(tensor, (_, place))| is_piece(call, tensor, bucket, place));
        agrees.then_some(())
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.applied.is_empty()
    }
}
