//! The step's two ends agree with the table of state: each gradient is zeroed, counted once in the norm over all ranks,
//! and applied once, and nothing else is updated.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::calls::{address, ops, routine};
use super::muon::Directions;
use super::state::{Places, Residents, is_piece};
use super::{Checked, Within, ensure, ranks};
use crate::ops::op::{AdamW, Collective, CollectiveKind, ShardedSlice};
use crate::{Access, BaseRole, Body, Bucket, Call, Home, Op, Parameter, Place, Program, Stage, Tensor};

fn bytes(call: &Call, tensor: &Tensor) -> Range<u64> {
    address(call, tensor)..address(call, tensor) + tensor.extent_bytes()
}

pub fn check(body: &Body, stage: &Stage, residents: &Residents) -> Checked {
    let mut zeroed = BTreeMap::new();
    for (call, op) in ops(body, stage, Program::Prepare, 0) {
        if let Op::Zero { out } = op {
            zeroed.insert(address(call, out), bytes(call, out).end);
        }
    }
    let mut norm = Norm {
        body,
        stage,
        places: Places::of(stage),
        counted: BTreeSet::new(),
        terms: BTreeMap::new(),
        taken: false,
    };
    let (mut updates, mut directions) = (BTreeMap::new(), Directions::default());
    for (call, op) in ops(body, stage, Program::Update, 0) {
        let is_scratch =
            |tensor: &Tensor| routine(body, call).bases[usize::from(tensor.base.0)].role == BaseRole::Scratch;
        match op {
            Op::Muon(op) => directions.step(call, op, norm.taken.then_some(stage.gradient_norm))?,
            Op::Collective(op) if is_scratch(&op.out) => {
                directions.collective(op);
                continue;
            }
            Op::SumSquares { partials, .. } if is_scratch(partials) => continue,
            _ => {}
        }
        norm.step(call, op).within("the gradient norm")?;
        if let Op::AdamW(op) = op {
            ensure!(
                norm.taken && address(call, &op.clip) == stage.gradient_norm,
                "{} is updated unclipped",
                call.unit
            );
            let earlier = updates.insert(address(call, &op.hyper), (call, op));
            ensure!(earlier.is_none(), "a weight of {} is updated twice", call.unit);
        }
    }

    for (parameter, home) in residents {
        let (name, bucket) = (&parameter.name, &stage.buckets[home.bucket as usize]);
        let (Some(training), Some(hyper)) = (bucket.training, home.hyper) else { continue };
        let Place { offset, dtype, .. } = training.gradient;
        let end = zeroed.range(..=offset).next_back().map_or(0, |(_, &end)| end);
        ensure!(
            offset + bucket.held(training.gradient, 0).end * dtype.bytes() <= end,
            "the gradient of {name} is not zeroed"
        );
        ensure!(norm.counted.contains(&(home.bucket as usize)), "the gradient of {name} is not in the norm");
        if training.second_moment.is_none() {
            let agrees = directions.take(parameter, home, bucket).is_some();
            ensure!(agrees, "the update of {name} is missing, or differs from the table of state");
            continue;
        }
        let (call, op) = updates.remove(&hyper).ok_or_else(|| format!("{name} is not updated"))?;
        ensure!(
            agrees(parameter, home, bucket, call, op),
            "the update of {name} differs from the table of state"
        );
    }
    ensure!(directions.is_empty(), "Muon updates a weight that is not its own");
    match updates.into_values().next() {
        Some((call, _)) => Err(format!("{} updates a weight that is not a trainable parameter", call.unit)),
        None => Ok(()),
    }
}

/// Follows sums of squares to the op that takes their root.
struct Norm<'a> {
    body: &'a Body,
    stage: &'a Stage,
    places: Places<'a>,
    counted: BTreeSet<usize>,
    /// By their first byte.
    terms: BTreeMap<u64, Term>,
    taken: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Term {
    OfRank,
    OfWorld,
    /// It has been added to another.
    Spent,
}

impl Norm<'_> {
    /// Spends the terms in a tensor, which must all be `due`.
    fn take(&mut self, call: &Call, tensor: &Tensor, due: Term) -> Checked {
        ensure!(tensor.is_dense(), "{} adds up only some columns", call.unit);
        for (_, term) in self.terms.range_mut(bytes(call, tensor)) {
            ensure!(
                *term == due,
                "{} takes squares that were counted already, or are of other ranks than due",
                call.unit
            );
            *term = Term::Spent;
        }
        Ok(())
    }

    fn step(&mut self, call: &Call, op: &Op) -> Checked {
        let world = self.body.mesh.world();
        let overwritten = op.operands().into_iter().filter(|(_, access, _)| *access == Access::Write);
        for (_, _, tensor) in overwritten {
            ensure!(
                self.terms.range(bytes(call, tensor)).next().is_none(),
                "{} overwrites squares",
                call.unit
            );
        }
        if let Op::SumSquares { copies, x, partials } = op {
            let (index, bucket, place) = self.places.find(call, x)?;
            let is_gradient = bucket.training.is_some_and(|training| training.gradient == place);
            ensure!(
                is_gradient && is_piece(call, x, bucket, place),
                "{} does not square the rank's piece of a gradient",
                call.unit
            );
            let holders = bucket.copies.size();
            ensure!(
                *copies == holders,
                "{holders} ranks hold bucket {index}, and each counts 1/{copies} of it"
            );
            ensure!(
                !self.taken && self.counted.insert(index),
                "bucket {index} is counted twice, or too late"
            );
            self.terms.insert(address(call, partials), Term::OfRank);
        } else if let Op::ColumnSum { x, out } = op {
            self.take(call, x, Term::OfRank)?;
            let earlier = self.terms.insert(address(call, out), Term::OfRank);
            ensure!(earlier.is_none_or(|term| term == Term::OfRank), "{} adds to a finished sum", call.unit);
        } else if let Op::Collective(Collective { kind, group, x, out, .. }) = op {
            // The others move buckets.
            if self.places.find(call, out).is_err() {
                let over_all = (*kind, x) == (CollectiveKind::AllReduce, &None) && *group == world.into();
                ensure!(over_all, "it is not summed in place over all ranks");
                self.take(call, out, Term::OfRank)?;
                self.terms.insert(address(call, out), Term::OfWorld);
            }
        } else if let Op::ClipScale { partials, max_norm, out } = op {
            let places = (address(call, max_norm), address(call, out));
            ensure!(
                places == (self.stage.max_norm, self.stage.gradient_norm),
                "clipping is not where the host looks for it"
            );
            self.take(call, partials, if world.is_one() { Term::OfRank } else { Term::OfWorld })?;
            ensure!(self.terms.values().all(|term| *term == Term::Spent), "some squares are left out");
            ensure!(!std::mem::replace(&mut self.taken, true), "it is taken twice");
        }
        Ok(())
    }
}

fn agrees(parameter: &Parameter, home: &Home, bucket: &Bucket, call: &Call, op: &AdamW) -> bool {
    let is_parameter = |tensor: &Tensor, place: Place| {
        (address(call, tensor), tensor.dtype)
            == (place.offset + home.first * place.dtype.bytes(), place.dtype)
            && call.bindings[usize::from(tensor.base.0)].piece.is_none()
            && (parameter.elements()..=parameter.slice.elements()).contains(&tensor.elements())
    };
    let lies_at = |(tensor, (_, place)): (&Tensor, (_, Place))| match op.part {
        Some(_) => is_piece(call, tensor, bucket, place),
        None => is_parameter(tensor, place),
    };
    let is_right_part = match &op.part {
        Some(ShardedSlice { shards, first, slice }) => {
            (*shards, *first, slice) == (bucket.shards, home.first, &parameter.slice)
        }
        None => ranks::slice_spans(&parameter.slice).chain([bucket.shards]).all(|span| span.is_one()),
    };
    let operands = [&op.weight].into_iter().chain(&op.compute).chain([
        &op.gradient,
        &op.first_moment,
        &op.second_moment,
    ]);
    is_right_part
        && op.compute.is_some() == bucket.compute.is_some()
        && operands.zip(bucket.places()).all(lies_at)
}
