//! Joins the projections of one input into one GEMM, in the forward pass and in both gradients.
//! Each weight stays a parameter of its own: the joined value only asks that they lie end to end.

use shardwright_plan::op::Matmul;
use shardwright_plan::{Codec, Op, Span};
use shardwright_spec::Fp8;

use super::{sole_reader, sole_sum};
use crate::ir::{Axis, Dim, Graph, Home, OpId, Purpose, Shape, Value, ValueId};
use crate::layout::WIDTH_MULTIPLE;
use crate::passes::forward::leaf;

/// A weight's recipe, its codec, and whether it has Muon and short moments.
type Holding = (Option<Fp8>, Option<Codec>, [bool; 2]);

/// One projection, with those of its gradient ops that exist.
struct Member {
    /// The ranks that share its weight, how that is held and updated, and what its outputs are. Each class is joined apart.
    class: (Span, Holding, Option<Axis>),
    forward: (OpId, Matmul<ValueId>),
    input_gradient: Option<(OpId, Matmul<ValueId>)>,
    weight_gradient: Option<(OpId, Matmul<ValueId>)>,
    /// The op, the rows that it sums, and the gradient.
    bias_gradient: Option<(OpId, ValueId, ValueId)>,
}

impl Member {
    fn of(graph: &Graph, id: OpId) -> Option<Self> {
        let matmul = |id| if let Op::Matmul(op) = graph.peek(id) { Some((id, op.clone())) } else { None };
        let adder = |weight| {
            let Home::Weight(slots) = &graph.value(weight).home else { return None };
            graph.writers(graph.find(&Home::Gradient(slots.clone()))?).first().copied()
        };
        let (_, op) = matmul(id).filter(|_| graph.step(id).purpose == Purpose::Forward)?;
        let Home::Weight(slots) = &graph.value(op.b).home else { return None };
        let temporary = graph.value(op.out).home == Home::Temporary && graph.whole(op.out).is_none();
        (slots.len() == 1 && temporary && op.transpose_b && op.addend.is_none()).then_some(())?;
        let bias_gradient = op.bias.and_then(adder).and_then(|id| {
            let Op::ColumnSum { x, out } = graph.op(id) else { return None };
            Some((id, x, out))
        });
        let slot = &graph.slots[slots[0]];
        Some(Member {
            class: (
                slot.copies,
                (slot.fp8, slot.codec, [slot.muon, slot.short_moments]),
                graph.shape(op.out).cols.first().map(|dim| dim.axis),
            ),
            input_gradient: graph.readers(op.b).into_iter().filter(|&reader| reader != id).find_map(matmul),
            weight_gradient: adder(op.b).and_then(matmul),
            bias_gradient,
            forward: (id, op),
        })
    }

    /// Members are joined only if they agree in this, which covers their trainability.
    fn traits(&self) -> [bool; 4] {
        let Member { forward, input_gradient, weight_gradient, bias_gradient, class: _ } = self;
        [
            forward.1.bias.is_some(),
            input_gradient.is_some(),
            weight_gradient.is_some(),
            bias_gradient.is_some(),
        ]
    }

    fn output_gradient(&self) -> Option<ValueId> {
        let from_gemm = self.input_gradient.as_ref().or(self.weight_gradient.as_ref()).map(|(_, op)| op.a);
        from_gemm.or(self.bias_gradient.map(|(_, dy, _)| dy))
    }
}

pub fn projections(graph: &mut Graph, id: OpId) -> Option<()> {
    let first = Member::of(graph, id)?;
    let readers = graph.readers(first.forward.1.a);
    let mut members: Vec<_> = readers.into_iter().filter_map(|reader| Member::of(graph, reader)).collect();
    // Key heads that several ranks share are summed over those ranks, so they lie in another bucket than the queries.
    members.retain(|member| member.class == first.class && member.traits() == first.traits());
    // One that cannot be joined leaves the others to it.
    let mut gradients = Vec::new();
    members.retain(|member| {
        let aligned = graph.shape(member.forward.1.out).col_count().is_multiple_of(WIDTH_MULTIPLE);
        let summed = member.input_gradient.as_ref().is_none_or(|(_, op)| sole_sum(graph, op.out).is_some());
        let is_free = |dy: ValueId| {
            graph.value(dy).home == Home::Temporary && graph.whole(dy).is_none() && !gradients.contains(&dy)
        };
        let fits = aligned && summed && member.output_gradient().is_none_or(is_free);
        gradients.extend(member.output_gradient().filter(|_| fits));
        fits
    });
    (members.len() > 1).then_some(())?;

    let mut join = Join::new(graph, &members);
    join.forward(&members);
    if let Some(parts) = members.iter().map(Member::output_gradient).collect() {
        join.backward(&members, parts);
    }
    Some(())
}

struct Join<'a> {
    graph: &'a mut Graph,
    /// Such as `attention.qkv`.
    label: String,
    outputs: Vec<Dim>,
}

impl<'a> Join<'a> {
    fn new(graph: &'a mut Graph, members: &[Member]) -> Self {
        let labels: Vec<_> =
            members.iter().map(|member| graph.step(member.forward.0).label.as_str()).collect();
        let leaves: Vec<_> = labels.iter().map(|label| leaf(label)).collect();
        let separator = if leaves.iter().all(|leaf| leaf.len() == 1) { "" } else { "_" };
        let label = format!("{}{}", labels[0].strip_suffix(leaves[0]).unwrap_or(""), leaves.join(separator));
        let shapes: Vec<_> = members.iter().map(|member| graph.shape(member.forward.1.out)).collect();
        let outputs = if shapes.iter().all(|shape| shape == &shapes[0]) {
            [&[Axis::Stack.of(members.len() as u64)], &shapes[0].cols[..]].concat()
        } else {
            vec![Axis::Joined.of(shapes.iter().fold(0, |sum, shape| shape.col_count().saturating_add(sum)))]
        };
        Join { graph, label, outputs }
    }

    fn forward(&mut self, members: &[Member]) {
        let (ids, ops): (Vec<_>, Vec<_>) = members.iter().map(|member| member.forward.clone()).unzip();
        let mut parts: Vec<_> = ops.iter().map(|op| op.out).collect();
        for (part, &id) in parts.iter_mut().zip(&ids) {
            if self.graph.must_be_dense(*part) {
                let (x, out) = (self.graph.like(*part, self.graph.value(*part).name.clone()), *part);
                self.graph.value_mut(out).name += "_dense";
                self.graph.add_beside(id, Op::Copy { x, out });
                *part = x;
            }
        }
        let biases: Option<Vec<_>> = ops.iter().map(|op| op.bias).collect();
        let joined = Matmul {
            b: self.value("", ".weight", &ops.iter().map(|op| op.b).collect::<Vec<_>>()),
            bias: biases.map(|biases| self.value("", ".bias", &biases)),
            out: self.value("", "", &parts),
            ..ops[0].clone()
        };
        self.graph.split(joined.out, &parts);
        if let Some((id, op)) = &members[0].input_gradient {
            self.graph.substitute(*id, op.b, joined.b);
        }
        self.replace(&ids, "", Op::Matmul(joined));
    }

    fn backward(&mut self, members: &[Member], mut parts: Vec<ValueId>) {
        for part in &mut parts {
            if self.graph.must_be_dense(*part) {
                let (x, out) = (*part, self.graph.like(*part, self.graph.value(*part).name.clone()));
                self.graph.value_mut(x).name += "_dense";
                let copy = self.graph.add_beside(self.graph.writers(x)[0], Op::Copy { x, out });
                let suffix = format!(".{}", self.graph.value(out).name);
                self.graph.step_mut(copy).label += &suffix;
                *part = out;
            }
        }
        let dy = self.value("d", "", &parts);
        self.graph.join(&parts, dy);

        let ids: Vec<_> =
            members.iter().filter_map(|m| m.input_gradient.as_ref().map(|(id, _)| *id)).collect();
        for &id in ids.iter().skip(1) {
            self.drop_term(id);
        }
        if let Some(Op::Matmul(op)) = ids.first().map(|&id| self.graph.op(id)) {
            self.replace(&ids, "", Op::Matmul(Matmul { a: dy, ..op }));
        }

        let (ids, ops): (Vec<_>, Vec<_>) = members.iter().filter_map(|m| m.weight_gradient.clone()).unzip();
        if let Some(op) = ops.first() {
            let out = self.value("d", ".weight", &ops.iter().map(|op| op.out).collect::<Vec<_>>());
            self.replace(&ids, "", Op::Matmul(Matmul { a: dy, out, ..op.clone() }));
        }

        let sums = members.iter().filter_map(|member| member.bias_gradient);
        let (ids, gradients): (Vec<_>, Vec<_>) = sums.map(|(id, _, gradient)| (id, gradient)).unzip();
        if !ids.is_empty() {
            let out = self.value("d", ".bias", &gradients);
            self.replace(&ids, ".bias", Op::ColumnSum { x: dy, out });
        }
    }

    /// Takes a GEMM's result out of the sum that reads it: the joined GEMM will hold that term too.
    fn drop_term(&mut self, id: OpId) {
        let Op::Matmul(op) = self.graph.op(id) else { return };
        if let Some((sum, rest, total)) = sole_sum(self.graph, op.out) {
            if sole_reader(self.graph, rest).is_none() {
                return self.graph.replace(sum, Op::Copy { x: rest, out: total });
            }
            self.graph.remove(sum);
            self.graph.merge(rest, total);
        }
    }

    /// The value that holds `parts`: parameters end to end, and activations side by side.
    fn value(&mut self, prefix: &str, suffix: &str, parts: &[ValueId]) -> ValueId {
        let slots = parts.iter().flat_map(|&part| match &self.graph.value(part).home {
            Home::Weight(slots) | Home::Gradient(slots) => slots.clone(),
            Home::Temporary
            | Home::Boundary(..)
            | Home::Column(..)
            | Home::RopeTable(_)
            | Home::Statistics(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::DropoutKey
            | Home::Amax { .. } => Vec::new(),
        });
        let (first, shape) = (self.graph.value(parts[0]), self.graph.shape(parts[0]));
        let home = match first.home {
            Home::Weight(_) => Home::Weight(slots.collect()),
            Home::Gradient(_) => Home::Gradient(slots.collect()),
            Home::Temporary
            | Home::Boundary(..)
            | Home::Column(..)
            | Home::RopeTable(_)
            | Home::Statistics(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::DropoutKey
            | Home::Amax { .. } => Home::Temporary,
        };
        let shape = if home != Home::Temporary && !shape.rows.is_empty() {
            Shape::new(&self.outputs, &shape.cols)
        } else {
            Shape::new(&shape.rows, &self.outputs)
        };
        let name = format!("{prefix}{}{suffix}", leaf(&self.label));
        self.graph.add_value(Value { name, home, shape: Some(shape), dtype: first.dtype })
    }

    /// Puts `op` in the place of the first of `ids`, and drops the others.
    fn replace(&mut self, ids: &[OpId], suffix: &str, op: Op<ValueId>) {
        ids[1..].iter().for_each(|&id| self.graph.remove(id));
        self.graph.step_mut(ids[0]).label = format!("{}{suffix}", self.label);
        self.graph.replace(ids[0], op);
    }
}
