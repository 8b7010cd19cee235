//! Reverse-mode differentiation of a forward graph. It adds only the ops that lead to a trainable parameter, or to
//! the unit's input if something below trains.

mod map;

use std::collections::{BTreeMap, BTreeSet};

use shardwright_plan::op::{
    AttentionGrad, Collective, CollectiveKind, Convolve, Delta, DeltaGradients, ExpertAdapters,
    ExpertGradients, Experts, Ferry, Fill, Frame, Head, HeadAdapter, HeadGradients, LatentHeads, Matmul,
    NormGrad, Relay, RelayGradients, RopeGrad, Routing, Splice,
};
use shardwright_plan::{Access, BaseRole, Column, Op};

use crate::ir::{Axis, Graph, Home, Purpose, Shape, ValueId};
use crate::passes::forward::{column, matmul};

pub fn differentiate(graph: &mut Graph, input_gradient: bool) -> Result<(), String> {
    let forward = graph.ops();
    let mut active: BTreeSet<_> = graph
        .values()
        .filter(|&value| match &graph.value(value).home {
            Home::Weight(slots) => slots.iter().any(|&slot| graph.slots[slot].trainable),
            Home::Boundary(role, _) => input_gradient && *role == BaseRole::Input,
            Home::Temporary
            | Home::Column(..)
            | Home::RopeTable(_)
            | Home::Statistics(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::DropoutKey
            | Home::Amax { .. }
            | Home::Gradient(_) => false,
        })
        .collect();
    let (mut needed, mut idle) = (Vec::new(), Vec::new());
    for id in forward {
        let op = graph.op(id);
        let joined = op.operands().into_iter().map(|(_, _, &value)| value);
        let joined: Vec<_> =
            joined.filter(|&value| graph.parts(value).iter().any(|part| active.contains(part))).collect();
        active.extend(joined);
        let passes = |field| graph.passes_gradient(id, field);
        if op
            .operands()
            .iter()
            .any(|&(field, access, value)| access == Access::Read && active.contains(value) && passes(field))
        {
            // No gradient passes through a router's choices or counts.
            let is_loss = matches!(op, Op::Routing(Routing::Loss { .. }));
            let results = op
                .operands()
                .into_iter()
                .filter(|&(field, access, _)| access == Access::Write && field != "choices" && !is_loss);
            active.extend(results.map(|(_, _, &value)| value));
            needed.push((graph.step(id).label.clone(), op));
        } else if let Op::Head(head) = op {
            idle.push((graph.step(id).label.clone(), head));
        }
    }
    // A head with nothing to train still reports its loss, beside those that train.
    for (label, head) in idle.into_iter().filter(|_| !needed.is_empty()) {
        let scratch = graph.like(head.scratch, "chunk");
        graph.add(label, Purpose::Backward, Op::Head(Head { scratch, ..head }));
    }

    let mut tape = Tape { graph, active, terms: BTreeMap::new(), label: String::new() };
    for (y, offset) in tape.graph.boundaries(BaseRole::Output) {
        if tape.active.contains(&y) {
            let dy = tape.term(y);
            tape.graph.value_mut(dy).home = Home::Boundary(BaseRole::OutputGradient, offset);
        }
    }
    for (label, op) in needed.into_iter().rev() {
        // A loss starts a chain. Any other result may have been read only where no gradient passes.
        let mut results = op.operands().into_iter().filter(|(_, access, _)| *access == Access::Write);
        if matches!(op, Op::Head(_) | Op::Routing(Routing::Loss { .. }))
            || results.any(|(.., value)| tape.terms.contains_key(value))
        {
            tape.label = label;
            tape.step(op)?;
        }
    }
    for (x, offset) in tape.graph.boundaries(BaseRole::Input).into_iter().filter(|_| input_gradient) {
        let dx = tape.input_gradient(x)?;
        tape.graph.value_mut(dx).home = Home::Boundary(BaseRole::InputGradient, offset);
    }
    Ok(())
}

struct Tape<'a> {
    graph: &'a mut Graph,
    /// The values that need a gradient.
    active: BTreeSet<ValueId>,
    /// For each value, what its readers have contributed to its gradient, and their labels.
    terms: BTreeMap<ValueId, Vec<(ValueId, String)>>,
    label: String,
}

impl Tape<'_> {
    /// In a value of its own, which nothing else reads.
    fn input_gradient(&mut self, x: ValueId) -> Result<ValueId, String> {
        let total = self.terms.contains_key(&x).then(|| self.total(x)).transpose()?;
        let is_own = |&dx: &ValueId| {
            self.graph.value(dx).home == Home::Temporary
                && self.graph.readers(dx).is_empty()
                && self.graph.whole(dx).is_none()
        };
        Ok(total.filter(is_own).unwrap_or_else(|| {
            let out = self.graph.like(x, "dx");
            self.graph.add(
                "input",
                Purpose::Backward,
                total.map_or(Op::Zero { out }, |x| Op::Copy { x, out }),
            );
            out
        }))
    }

    /// The gradient goes straight to the rank's own ends, from the states' gradients of all ranks. That sends less than to
    /// transpose their gather would.
    fn relay(&mut self, op: Relay<ValueId>) -> Result<(), String> {
        let gather = self.graph.writers(op.ends).first().map(|&id| self.graph.op(id));
        let Some(Op::Collective(gather @ Collective { x: Some(own), .. })) = gather else {
            return Err(format!("{}: its ends are not gathered", self.label));
        };
        let shape = Shape::new(&self.graph.shape(op.ends).rows, &self.graph.shape(op.out).cols);
        let (dy, dstates) = (self.total(op.out)?, self.graph.source("dstates", Home::Temporary, shape));
        self.emit(Op::Collective(Collective { x: Some(dy), out: dstates, ..gather }));
        let (gradients, out) = (Some(RelayGradients { states: op.out, dstates }), self.term(own));
        self.emit(Op::Relay(Relay { out, gradients, ..op }));
        Ok(())
    }

    fn step(&mut self, op: Op<ValueId>) -> Result<(), String> {
        match op {
            Op::Add { a, b, out } => {
                let dy = self.total(out)?;
                for operand in [a, b] {
                    match self.accumulator(operand) {
                        Some(out) => self.emit(Op::ColumnSum { x: dy, out }),
                        None => self.terms.entry(operand).or_default().push((dy, self.label.clone())),
                    }
                }
            }
            Op::Embed { ranks, ids, table, out } => {
                let order = match self.graph.value(ids).home {
                    Home::Column(Column::Token, _) => Column::TokenOrder,
                    Home::Column(Column::Position, _) => Column::PositionOrder,
                    _ => return Err(format!("{}: the ids have no column that sorts them", self.label)),
                };
                let (order, dy) = (self.column(order, ids), self.total(out)?);
                if let Some(table) = self.accumulator(table) {
                    self.emit(Op::EmbedGrad { ranks, ids, order, dy, table });
                }
            }
            Op::Matmul(Matmul {
                a: x,
                b: weight,
                transpose_a: false,
                transpose_b,
                bias: None,
                addend: None,
                scales: None,
                accumulate: false,
                out,
            }) => {
                let dy = self.total(out)?;
                if self.active.contains(&x) {
                    let dx = self.term(x);
                    self.emit(Op::Matmul(Matmul { transpose_b: !transpose_b, ..matmul(dy, weight, dx) }));
                }
                if let Some(dw) = self.accumulator(weight) {
                    let [a, b] = if transpose_b { [dy, x] } else { [x, dy] };
                    self.emit(Op::Matmul(Matmul { transpose_a: true, accumulate: true, ..matmul(a, b, dw) }));
                }
            }
            Op::Norm(norm) => {
                let (dy, dw) = (self.total(norm.out)?, self.accumulator(norm.weight));
                let partials = dw.map(|_| self.graph.fresh(format!("{}_partials", self.name(norm.out))));
                let passes = self.passes("x");
                if dw.is_some() || (passes && self.active.contains(&norm.x)) {
                    let (kind, eps, x, weight) = (norm.kind, norm.eps, norm.x, norm.weight);
                    let dx = if passes { self.term(x) } else { self.graph.like(x, "unused") };
                    self.emit(Op::NormGrad(NormGrad {
                        kind,
                        eps,
                        x,
                        weight,
                        dy,
                        addend: None,
                        gate: None,
                        dx,
                        partials,
                    }));
                }
                if let Some((x, out)) = partials.zip(dw) {
                    self.emit(Op::ColumnSum { x, out });
                }
                if let Some(out) = norm.bias.and_then(|bias| self.accumulator(bias)) {
                    self.label += ".bias";
                    self.emit(Op::ColumnSum { x: dy, out });
                }
            }
            Op::Rope(rope) if rope.norm.is_none() => {
                let gradient = RopeGrad {
                    head_dim: rope.head_dim,
                    interleaved: rope.interleaved,
                    norm: None,
                    positions: rope.positions,
                    table: rope.table,
                    x: None,
                    dy: self.total(rope.out)?,
                    dx: self.term(rope.x),
                    partials: None,
                };
                self.emit(Op::RopeGrad(gradient));
            }
            Op::Attention(op) => {
                let gradient = AttentionGrad {
                    shape: op.shape,
                    dropout: op.dropout,
                    positions: op.positions,
                    remaining: self.column(Column::Remaining, op.positions),
                    q: op.q,
                    k: op.k,
                    v: op.v,
                    out: op.out,
                    stats: op.stats,
                    dy: self.total(op.out)?,
                    dq: self.term(op.q),
                    dk: self.term(op.k),
                    dv: self.term(op.v),
                    sinks: op.sinks.map(|sinks| [sinks, self.term(sinks)]),
                    scratch: self.graph.fresh("row_sums"),
                    partial_kv: None,
                    pairs: None,
                    long: None,
                };
                self.emit(Op::AttentionGrad(gradient));
            }
            Op::Decode(_) => unreachable!("a sampler's ops come after this pass"),
            Op::Convolve(op) => {
                let room = Shape::new(&[], &[Axis::Scratch.of(0)]);
                let (dweight, dbias) =
                    (self.accumulator(op.weight), op.bias.and_then(|bias| self.accumulator(bias)));
                let scratch = dweight.or(dbias).map(|_| self.graph.source("runs", Home::Temporary, room));
                let (dy, out) = (Some(self.total(op.out)?), self.term(op.x));
                self.emit(Op::Convolve(Convolve { dy, dweight, dbias, scratch, out, ..op }));
            }
            Op::Delta(op) => {
                let dy = self.total(op.out)?;
                let [dqueries, dkeys, out, ddecay, dbeta] =
                    [op.q, op.k, op.v, op.decay, op.beta].map(|x| self.term(x));
                let scratch = self.graph.like(op.saved, "states");
                let gradients = Some(DeltaGradients { dy, dqueries, dkeys, ddecay, dbeta, scratch });
                self.emit(Op::Delta(Delta { out, gradients, ..op }));
            }
            Op::Map(op) => self.map(op)?,
            // The loss starts the chain, and one op gives both it and its gradients.
            Op::Head(head) => {
                let weight = head.adapter.map_or(head.weight, |own| own.weight);
                let adapter = head.adapter.map(|own| HeadAdapter { dx: Some(self.term(own.x)), ..own });
                let gradients = HeadGradients {
                    weights: self.column(Column::TargetWeight, head.rows),
                    dx: self.term(head.x),
                    dweight: self.passes("weight").then(|| self.accumulator(weight)).flatten(),
                    dbias: head.bias.filter(|_| self.passes("bias")).and_then(|bias| self.accumulator(bias)),
                };
                let scratch = self.graph.like(head.scratch, "chunk");
                self.emit(Op::Head(Head { scratch, adapter, gradients: Some(gradients), ..head }));
            }
            Op::Collective(Collective { kind, group, x: Some(x), out, .. }) => {
                let kind = match kind {
                    CollectiveKind::AllGather => CollectiveKind::ReduceScatter,
                    CollectiveKind::ReduceScatter => CollectiveKind::AllGather,
                    CollectiveKind::Dispatch { grouped } => CollectiveKind::Combine { grouped },
                    CollectiveKind::Combine { grouped } => CollectiveKind::Dispatch { grouped },
                    CollectiveKind::Shift { folded, back } => CollectiveKind::Shift { folded, back: !back },
                    CollectiveKind::AllReduce | CollectiveKind::AllToAll => kind,
                };
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Collective(Collective::new(kind, group, Some(dy), dx)));
            }
            Op::Scale { factor, x, out } => {
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Scale { factor, x: dy, out: dx });
            }
            Op::Dropout { mask, x, out } => {
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Dropout { mask, x: dy, out: dx });
            }
            Op::Columns { first, spread, heads, x, out } => {
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Columns { first, spread: !spread, heads, x: dy, out: dx });
            }
            Op::LatentHeads(op) => {
                let [q, k, v] = [self.total(op.q)?, self.total(op.k)?, self.total(op.v)?];
                let [queries, keys_values, shared] =
                    [op.queries, op.keys_values, op.shared].map(|x| self.term(x));
                self.emit(Op::LatentHeads(LatentHeads {
                    transposed: true,
                    queries,
                    keys_values,
                    shared,
                    q,
                    k,
                    v,
                    ..op
                }));
            }
            Op::Routing(op) => self.router(op)?,
            Op::Experts(op) => {
                let [dgate, dup, ddown] =
                    [op.gate, Some(op.up), Some(op.down)].map(|weight| self.accumulator(weight?));
                let adapters = op.adapters.clone().map(|own| ExpertAdapters {
                    gradients: own.matrices.map(|one| self.accumulator(one?)),
                    ..own
                });
                let gradients = ExpertGradients {
                    dy: self.total(op.out)?,
                    dweights: self.term(op.weights),
                    dgate,
                    dup,
                    ddown,
                    dbiases: op.biases.map_or([None; 2], |both| both.map(|bias| self.accumulator(bias))),
                };
                let (out, scratch) = (self.term(op.x), self.graph.like(op.scratch, "round"));
                let activation = op.activation.gradient(&Vec::from_iter(0..op.activation.inputs));
                self.emit(Op::Experts(Experts {
                    activation,
                    adapters,
                    out,
                    scratch,
                    gradients: Some(gradients),
                    ..op
                }));
            }
            Op::Copy { x, out } => {
                let dy = self.total(out)?;
                self.terms.entry(x).or_default().push((dy, self.label.clone()));
            }
            Op::Piece { ranks, spread, x, out } => {
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Piece { ranks, spread: !spread, x: dy, out: dx });
            }
            Op::Splice(op @ Splice { splits: true, .. }) => {
                let (head, tail) = (op.head.map(|head| self.total(head)).transpose()?, self.total(op.tail)?);
                let whole = self.term(op.whole);
                self.emit(Op::Splice(Splice { splits: false, head, tail, whole, ..op }));
            }
            Op::Splice(op) => {
                let whole = self.total(op.whole)?;
                let (head, tail) = (op.head.map(|head| self.term(head)), self.term(op.tail));
                self.emit(Op::Splice(Splice { splits: true, head, tail, whole, ..op }));
            }
            Op::Frame(op) => {
                let mut parts = [None; 3];
                for (gradient, part) in parts.iter_mut().zip(op.parts) {
                    *gradient = part
                        .map(|part| if op.splits { self.total(part) } else { Ok(self.term(part)) })
                        .transpose()?;
                }
                let whole = if op.splits { self.term(op.whole) } else { self.total(op.whole)? };
                self.emit(Op::Frame(Frame { splits: !op.splits, fill: Fill::Zeros, parts, whole, ..op }));
            }
            Op::Ferry(op) => {
                let (x, out, scratch) =
                    (self.total(op.out)?, self.term(op.x), self.graph.like(op.scratch, "wires"));
                self.emit(Op::Ferry(Ferry { back: !op.back, choices: None, scratch, x, out, ..op }));
            }
            Op::Relay(op) => self.relay(op)?,
            Op::Shuffle { how, parts, x, out } => {
                let (dy, dx) = (self.total(out)?, self.term(x));
                self.emit(Op::Shuffle { how: how.inverse(), parts, x: dy, out: dx });
            }
            Op::Matmul(_)
            | Op::Fp8(_)
            | Op::Collective(_)
            | Op::Rope(_)
            | Op::Zero { .. }
            | Op::ColumnSum { .. }
            | Op::EmbedGrad { .. }
            | Op::NormGrad(_)
            | Op::RopeGrad(_)
            | Op::AttentionGrad(_)
            | Op::GatedMatmul { .. }
            | Op::GatedMatmulGrad { .. }
            | Op::Dequantize { .. }
            | Op::SumSquares { .. }
            | Op::ClipScale { .. }
            | Op::Muon(_)
            | Op::AdamW(_) => return Err(format!("{}: this {} has no gradient", self.label, op.name())),
        }
        Ok(())
    }

    fn router(&mut self, op: Routing<ValueId>) -> Result<(), String> {
        let gradient = match op {
            Routing::Route { rule, logits, choices, weights, .. } => Routing::RouteGrad {
                rule,
                logits,
                choices,
                dweights: self.total(weights)?,
                dlogits: self.term(logits),
            },
            Routing::Loss { ref rule, .. } if rule.aux_loss == 0.0 && rule.z_loss == 0.0 => return Ok(()),
            // A term of the loss, which starts a chain of its own.
            Routing::Loss { rule, logits, live, load, .. } => {
                Routing::LossGrad { rule, logits, live, load, dlogits: self.term(logits) }
            }
            Routing::Spread { rule, gradient, choices, narrow, wide } => {
                let (narrow, wide) = match gradient {
                    false => (self.term(narrow), self.total(wide)?),
                    true => (self.total(narrow)?, self.term(wide)),
                };
                Routing::Spread { rule, gradient: !gradient, choices, narrow, wide }
            }
            Routing::RouteGrad { .. } | Routing::DocumentLoad { .. } | Routing::LossGrad { .. } => {
                return Err(format!("{}: this {} has no gradient", self.label, op.name()));
            }
        };
        self.emit(Op::Routing(gradient));
        Ok(())
    }

    fn emit(&mut self, op: Op<ValueId>) {
        self.graph.add(self.label.clone(), Purpose::Backward, op);
    }

    /// Whether the current op's gradient goes on into an operand.
    fn passes(&self, field: &'static str) -> bool {
        !self.graph.detached.contains(&(self.label.clone(), field))
    }

    fn name(&self, value: ValueId) -> &str {
        &self.graph.value(value).name
    }

    /// A new contribution to the gradient of `value`, for the caller to write.
    fn term(&mut self, value: ValueId) -> ValueId {
        let term = self.graph.like(value, format!("d{}", self.name(value)));
        self.terms.entry(value).or_default().push((term, self.label.clone()));
        let parts: Vec<_> = self.graph.parts(value).into_iter().map(|part| self.term(part)).collect();
        self.graph.split(term, &parts);
        term
    }

    /// The gradient of `value`, once all its readers have contributed.
    fn total(&mut self, value: ValueId) -> Result<ValueId, String> {
        let name = format!("d{}", self.name(value));
        let terms = self.terms.remove(&value).unwrap_or_default();
        let (mut sum, label) = terms.first().cloned().ok_or_else(|| format!("nothing gives `{name}`"))?;
        for (index, &(b, _)) in terms.iter().enumerate().skip(1) {
            for (value, number) in [(sum, 2 * index - 1), (b, 2 * index)] {
                if self.name(value) == name {
                    self.graph.value_mut(value).name = format!("{name}.{number}");
                }
            }
            let out = self.graph.like(value, &name);
            self.graph.add(label.clone(), Purpose::Backward, Op::Add { a: sum, b, out });
            sum = out;
        }
        Ok(sum)
    }

    /// Where the gradient of a trainable weight is added. None for any other value.
    fn accumulator(&mut self, value: ValueId) -> Option<ValueId> {
        let Home::Weight(slots) = &self.graph.value(value).home else { return None };
        let (home, name) = (Home::Gradient(slots.clone()), format!("d{}", self.name(value)));
        let shape = self.graph.shape(value).clone();
        self.active
            .contains(&value)
            .then(|| self.graph.find(&home).unwrap_or_else(|| self.graph.source(name, home, shape)))
    }

    /// Over the same places as another column.
    fn column(&mut self, name: Column, beside: ValueId) -> ValueId {
        let Home::Column(_, share) = self.graph.value(beside).home else {
            unreachable!("the operand is a column")
        };
        let shape = self.graph.shape(beside).clone();
        column(self.graph, name, share, shape)
    }
}
