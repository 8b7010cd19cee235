//! The graph of one kind of unit. Ops and values are nodes, and each operand has an edge.
//! Every temporary is written once; which of them share memory is decided later, by `memory`.

mod check;
mod dot;
pub mod factors;
mod print;
mod signature;

use petgraph::Direction::{self, Incoming, Outgoing};
use petgraph::stable_graph::{NodeIndex, StableDiGraph};
use petgraph::visit::EdgeRef;
use shardwright_plan::op::Map;
use shardwright_plan::{Access, BaseId, BaseRole, Column, DType, Op, Share, Tensor};

pub use signature::{Axis, Dim, Shape, pattern};

use crate::model::units::Slot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(NodeIndex);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpId(NodeIndex);

/// Whose memory a value is.
#[derive(Clone, Debug, PartialEq)]
pub enum Home {
    Temporary,
    /// The unit's input or output, or the gradient of either, from this byte on. The residual stream comes first.
    Boundary(BaseRole, u64),
    Column(Column, Share),
    /// By its index in `Model::rope_tables`.
    RopeTable(usize),
    /// Of a unit's router, by its index: what forward passes add to, and the whole step's load, which the host writes.
    Statistics(usize),
    StepLoad(usize),
    /// Where a router's entries start in `Column::Replay`, which the host writes too.
    Replay(usize),
    /// The unit's `Mask::key`, which the host writes.
    DropoutKey,
    /// Of one of a unit's tensors under delayed scaling: the amax that the host gives, or the one that ops record.
    Amax {
        index: usize,
        given: bool,
    },
    /// One parameter, or several that lie end to end; as indices into `Graph::slots`.
    Weight(Vec<usize>),
    /// Their gradients, which ops add to.
    Gradient(Vec<usize>),
}

#[derive(Clone, Debug)]
pub struct Value {
    pub name: String,
    pub home: Home,
    /// None until the op that writes it is added.
    pub shape: Option<Shape>,
    /// None until the precision pass.
    pub dtype: Option<DType>,
}

/// Why an op is in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// Once a step, on weights.
    Prepare,
    Forward,
    /// The loss without gradients, which a training step skips.
    Score,
    Backward,
    /// A copy of a forward op, or a cast, that runs just before the first op that needs it.
    Recompute,
}

#[derive(Clone, Debug)]
pub struct OpNode {
    op: Op<ValueId>,
    pub label: String,
    pub purpose: Purpose,
    /// Ops run in this order, where their operands allow it.
    pub rank: u32,
}

#[derive(Clone, Debug)]
enum Node {
    Value(Value),
    OpNode(Box<OpNode>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Edge {
    /// From a value to an op that reads it, or from an op to a value that it writes.
    Operand,
    /// Column range `i` of a wider value: from the whole if that is written, and to it if the parts are.
    UnitContent(usize),
}

#[derive(Clone, Debug)]
pub struct Graph {
    nodes: StableDiGraph<Node, Edge>,
    pub slots: Vec<Slot>,
    /// The operands that no gradient passes into: an op's label, and the field.
    pub detached: Vec<(String, &'static str)>,
    next_rank: u32,
}

impl Graph {
    pub fn new(slots: Vec<Slot>) -> Self {
        Graph { nodes: StableDiGraph::new(), slots, detached: Vec::new(), next_rank: 0 }
    }

    pub fn add_value(&mut self, value: Value) -> ValueId {
        ValueId(self.nodes.add_node(Node::Value(value)))
    }

    pub fn source(&mut self, name: impl Into<String>, home: Home, shape: Shape) -> ValueId {
        self.add_value(Value { name: name.into(), home, shape: Some(shape), dtype: None })
    }

    /// With the first byte of each.
    pub fn boundaries(&self, role: BaseRole) -> Vec<(ValueId, u64)> {
        let of_role = |value| match self.value(value).home {
            Home::Boundary(own, offset) if own == role => Some((value, offset)),
            _ => None,
        };
        self.values().filter_map(of_role).collect()
    }

    /// A temporary whose shape will follow from the signature of the op that writes it.
    pub fn fresh(&mut self, name: impl Into<String>) -> ValueId {
        self.add_value(Value { name: name.into(), home: Home::Temporary, shape: None, dtype: None })
    }

    /// A temporary with another value's shape and type.
    pub fn like(&mut self, other: ValueId, name: impl Into<String>) -> ValueId {
        self.add_value(Value { name: name.into(), home: Home::Temporary, ..self.value(other).clone() })
    }

    /// A temporary whose dimensions mean nothing.
    pub fn scratch(&mut self, name: &str, dtype: DType, rows: u64, cols: u64) -> ValueId {
        let shape = Some(Shape::new(&[Axis::Scratch.of(rows)], &[Axis::Scratch.of(cols)]));
        self.add_value(Value { name: name.into(), home: Home::Temporary, shape, dtype: Some(dtype) })
    }

    /// Adds an op after all others, and gives its results their shapes.
    pub fn add(&mut self, label: impl Into<String>, purpose: Purpose, op: Op<ValueId>) -> OpId {
        self.next_rank += 1;
        self.insert(OpNode { op, label: label.into(), purpose, rank: self.next_rank - 1 })
    }

    /// Adds an op that keeps another's label, purpose and place in the order.
    pub fn add_beside(&mut self, other: OpId, op: Op<ValueId>) -> OpId {
        let other = self.step(other);
        self.insert(OpNode { op, label: other.label.clone(), ..*other })
    }

    pub fn replace(&mut self, id: OpId, op: Op<ValueId>) {
        self.disconnect(id.0);
        self.step_mut(id).op = op;
        self.connect(id);
    }

    fn insert(&mut self, step: OpNode) -> OpId {
        let id = OpId(self.nodes.add_node(Node::OpNode(Box::new(step))));
        self.connect(id);
        id
    }

    fn connect(&mut self, id: OpId) {
        let mut operands = Vec::with_capacity(16);
        self.step(id).op.map(|_, access, &value| operands.push((access, value)));
        for &(access, value) in &operands {
            let (from, to) = if access == Access::Read { (value.0, id.0) } else { (id.0, value.0) };
            self.nodes.add_edge(from, to, Edge::Operand);
        }
        if operands.iter().all(|&(_, value)| self.value(value).shape.is_some()) {
            return;
        }
        // Operands that do not fit the signature are reported by `check`, which follows every pass.
        for (value, shape) in signature::infer(self, &self.step(id).op).unwrap_or_default() {
            self.value_mut(value).shape = Some(shape);
        }
    }

    pub fn remove(&mut self, id: OpId) {
        self.nodes.remove_node(id.0);
    }

    /// Puts `into` in the place of `old`, in every op.
    pub fn merge(&mut self, old: ValueId, into: ValueId) {
        for id in self.writers(old).into_iter().chain(self.readers(old)) {
            self.substitute(id, old, into);
        }
    }

    pub fn substitute(&mut self, id: OpId, old: ValueId, new: ValueId) {
        self.replace(id, self.step(id).op.map(|_, _, &value| if value == old { new } else { value }));
    }

    /// Makes `parts` the column ranges of `whole`, which an op writes.
    pub fn split(&mut self, whole: ValueId, parts: &[ValueId]) {
        for (index, part) in parts.iter().enumerate() {
            self.nodes.add_edge(whole.0, part.0, Edge::UnitContent(index));
        }
    }

    /// Makes `parts`, which ops write, the column ranges of `whole`.
    pub fn join(&mut self, parts: &[ValueId], whole: ValueId) {
        for (index, part) in parts.iter().enumerate() {
            self.nodes.add_edge(part.0, whole.0, Edge::UnitContent(index));
        }
    }

    /// Drops the values that no op uses. Parts go only if all those of their whole do.
    pub fn sweep(&mut self) {
        let used = |value: ValueId| self.nodes.neighbors_undirected(value.0).any(|node| self.is_op(node));
        let siblings = |value| self.whole(value).map(|whole| self.parts(whole)).unwrap_or_default();
        let idle = self.values().filter(|&value| !used(value));
        let unused: Vec<_> = idle.filter(|&value| !siblings(value).into_iter().any(used)).collect();
        for value in unused {
            self.nodes.remove_node(value.0);
        }
    }

    pub fn value(&self, id: ValueId) -> &Value {
        match &self.nodes[id.0] {
            Node::Value(value) => value,
            Node::OpNode(_) => unreachable!("a ValueId names a value"),
        }
    }

    pub fn value_mut(&mut self, id: ValueId) -> &mut Value {
        match &mut self.nodes[id.0] {
            Node::Value(value) => value,
            Node::OpNode(_) => unreachable!("a ValueId names a value"),
        }
    }

    pub fn step(&self, id: OpId) -> &OpNode {
        match &self.nodes[id.0] {
            Node::OpNode(step) => step,
            Node::Value(_) => unreachable!("an OpId names an op"),
        }
    }

    pub fn step_mut(&mut self, id: OpId) -> &mut OpNode {
        match &mut self.nodes[id.0] {
            Node::OpNode(step) => step,
            Node::Value(_) => unreachable!("an OpId names an op"),
        }
    }

    pub fn shape(&self, id: ValueId) -> &Shape {
        self.value(id).shape.as_ref().expect("a checked graph has every shape")
    }

    pub fn dtype(&self, id: ValueId) -> DType {
        self.value(id).dtype.expect("the precision pass gives every value a type")
    }

    pub fn op(&self, id: OpId) -> Op<ValueId> {
        self.peek(id).clone()
    }

    /// As `op`, without the copy.
    pub fn peek(&self, id: OpId) -> &Op<ValueId> {
        &self.step(id).op
    }

    /// The op over dense tensors of its operands' sizes and types.
    pub fn shaped(&self, id: OpId) -> Op {
        self.step(id).op.map(|_, _, &value| {
            let shape = self.shape(value);
            Tensor::dense(BaseId(0), 0, self.dtype(value), shape.row_count(), shape.col_count())
        })
    }

    /// As `shaped`, with a base for each value. Parts have that of their whole.
    pub fn apart(&self, id: OpId) -> Op {
        self.step(id).op.map(|_, _, &value| {
            let (shape, base) = (self.shape(value), self.whole(value).unwrap_or(value).0.index());
            Tensor::dense(BaseId(base as u16), 0, self.dtype(value), shape.row_count(), shape.col_count())
        })
    }

    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        self.nodes.node_indices().filter(|&node| matches!(self.nodes[node], Node::Value(_))).map(ValueId)
    }

    pub fn find(&self, home: &Home) -> Option<ValueId> {
        self.values().find(|&value| self.value(value).home == *home)
    }

    /// In order of rank.
    pub fn ops(&self) -> Vec<OpId> {
        let mut ops = Vec::with_capacity(self.nodes.node_count());
        ops.extend(self.nodes.node_indices().filter(|&node| self.is_op(node)).map(OpId));
        ops.sort_by_cached_key(|&id| self.step(id).rank);
        ops
    }

    pub fn readers(&self, value: ValueId) -> Vec<OpId> {
        self.ranked(self.nodes.neighbors_directed(value.0, Outgoing))
    }

    pub fn writers(&self, value: ValueId) -> Vec<OpId> {
        self.ranked(self.nodes.neighbors_directed(value.0, Incoming))
    }

    /// The ops whose results `value` holds: its writer, or those of its whole or its parts.
    pub fn origins(&self, value: ValueId) -> Vec<OpId> {
        let mut origins = self.writers(value);
        for (edge, node) in self.neighbours(value.0, Incoming) {
            if matches!(edge, Edge::UnitContent(_)) {
                origins.extend(self.writers(ValueId(node)));
            }
        }
        origins
    }

    /// The column ranges of a value, from left to right; none for most values.
    pub fn parts(&self, whole: ValueId) -> Vec<ValueId> {
        let mut parts: Vec<_> = self.part_edges(whole).collect();
        // A whole has an edge for each of its parts, and a part has just one.
        if parts.len() < 2 {
            parts.clear();
        }
        parts.sort();
        parts.into_iter().map(|(_, part)| part).collect()
    }

    pub fn whole(&self, part: ValueId) -> Option<ValueId> {
        let mut edges = self.part_edges(part);
        edges.next().filter(|_| edges.next().is_none()).map(|(_, whole)| whole)
    }

    /// The value whose two parts these are.
    pub fn halves_of(&self, left: ValueId, right: ValueId) -> Option<ValueId> {
        self.whole(left).filter(|&whole| self.parts(whole) == [left, right])
    }

    /// The op and its inputs, if it is a formula of values that all have one shape and type, which a tuned kernel can take.
    pub fn plain_map(&self, id: OpId) -> Option<(Map<ValueId>, Vec<ValueId>)> {
        let Op::Map(op) = self.peek(id) else { return None };
        let inputs: Vec<_> = op.inputs.iter().map(|input| input.x).collect();
        let first = *op.outputs.first()?;
        let is_alike = |&value: &ValueId| {
            self.shape(value) == self.shape(first) && self.dtype(value) == self.dtype(first)
        };
        let is_plain =
            op.sums.is_empty() && op.padding.is_none() && inputs.iter().chain(&op.outputs).all(is_alike);
        (is_plain && op.cols.is_multiple_of(8) && !self.shape(first).has(Axis::Sum))
            .then(|| (op.clone(), inputs))
    }

    /// Whether a gradient passes from an op into one of its operands.
    pub fn passes_gradient(&self, id: OpId, field: &'static str) -> bool {
        match (&self.step(id).op, Map::<()>::input_at(field)) {
            (Op::Map(op), Some(at)) => op.formula.passes_gradient(at),
            _ => !self.detached.contains(&(self.step(id).label.clone(), field)),
        }
    }

    /// Whether an op needs a value to be dense, so that it cannot be a part.
    pub fn must_be_dense(&self, value: ValueId) -> bool {
        self.writers(value).into_iter().chain(self.readers(value)).any(|id| match &self.step(id).op {
            Op::AttentionGrad(op) => op.dq == value,
            Op::Ferry(op) => value == if op.back { op.x } else { op.out },
            Op::Splice(op) => op.whole == value && !op.splits && op.head.is_none(),
            // Each head then counts as a row.
            Op::Columns { .. } if self.shape(value).cols.len() > 1 => true,
            Op::Columns { spread: true, .. } => self.writers(value).contains(&id),
            op => matches!(op, Op::Collective(_) | Op::Head(_) | Op::Zero { .. }),
        })
    }

    fn part_edges(&self, value: ValueId) -> impl Iterator<Item = (usize, ValueId)> {
        let part = |(edge, node)| match edge {
            Edge::UnitContent(index) => Some((index, ValueId(node))),
            Edge::Operand => None,
        };
        self.edges(value.0).filter_map(part)
    }

    fn edges(&self, node: NodeIndex) -> impl Iterator<Item = (Edge, NodeIndex)> {
        self.neighbours(node, Incoming).chain(self.neighbours(node, Outgoing))
    }

    fn neighbours(&self, node: NodeIndex, way: Direction) -> impl Iterator<Item = (Edge, NodeIndex)> {
        let edges = self.nodes.edges_directed(node, way);
        edges.map(move |e| (*e.weight(), if way == Incoming { e.source() } else { e.target() }))
    }

    fn ranked(&self, nodes: impl Iterator<Item = NodeIndex>) -> Vec<OpId> {
        let mut ops = Vec::from_iter(nodes.filter(|&node| self.is_op(node)).map(OpId));
        ops.sort_unstable_by_key(|&id| (self.step(id).rank, id));
        ops.dedup();
        ops
    }

    fn is_op(&self, node: NodeIndex) -> bool {
        matches!(self.nodes[node], Node::OpNode(_))
    }

    fn disconnect(&mut self, node: NodeIndex) {
        let edges = [Incoming, Outgoing].into_iter().flat_map(|way| self.nodes.edges_directed(node, way));
        for edge in edges.map(|edge| edge.id()).collect::<Vec<_>>() {
            self.nodes.remove_edge(edge);
        }
    }
}
