//! The graph of the layer in hand. Arithmetic on tensors only builds terms; they are stored, as one formula, when a
//! primitive reads them.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_formula::{self as formula, Binary, Builder, Formula, Term};

use super::Elaborator;
use super::value::{Kind, Value};
use crate::base::diagnostic::Span;
use crate::base::limits;
use crate::model::call::Applied;
use crate::model::layer::{self, Dim, DimId, Node, Split, ValueId, path};

/// A formula that would read more values than this, or have more operations, is cut in two.
const FUSED_INPUTS: usize = 8;
const FUSED_OPERATIONS: usize = 256;

#[derive(Clone)]
pub(super) struct Tensor {
    pub term: Term,
    pub dims: Vec<DimId>,
    pub is_per_token: bool,
    /// The stored values that it reads.
    reads: Vec<ValueId>,
    /// Counts a term as often as it is used.
    operations: usize,
}

/// Where a dimension's size was set, and its name in its layer.
pub(super) struct Origin {
    pub span: Span,
    pub name: String,
}

pub(super) struct Graph {
    /// In a layer, input `i` is value `i`.
    pub builder: Builder,
    pub dims: Vec<Dim>,
    pub origins: Vec<Origin>,
    /// Empty unless it is a layer's.
    pub values: Vec<layer::Value>,
    /// Where each value was made.
    pub spans: Vec<Span>,
    /// The setting that names the layer.
    pub site: Span,
    pub is_block: bool,
    pub applied: Vec<Applied>,
    stored: BTreeMap<Term, ValueId>,
    /// Each with whether a `let` gave it.
    labels: BTreeMap<Term, (String, bool)>,
}

impl Graph {
    /// For a function or a loss, whose inputs are single numbers.
    pub fn of_scalars() -> Self {
        Graph {
            builder: Builder::default(),
            dims: Vec::new(),
            origins: Vec::new(),
            values: Vec::new(),
            spans: Vec::new(),
            site: 0..0,
            is_block: false,
            applied: Vec::new(),
            stored: BTreeMap::new(),
            labels: BTreeMap::new(),
        }
    }

    pub fn of_layer(hidden: u64, is_block: bool, site: Span) -> Self {
        let mut graph = Graph { is_block, site: site.clone(), ..Graph::of_scalars() };
        graph.add_dim(&Kind::Wrong.at(&site), "hidden", hidden, Split::Whole);
        graph.push("x".into(), vec![DimId::HIDDEN], Node::Input, site);
        graph
    }

    pub fn is_layer(&self) -> bool {
        !self.values.is_empty()
    }

    pub fn input(&mut self) -> Tensor {
        self.read(ValueId(0))
    }

    pub fn scalar(&mut self, input: u32) -> Tensor {
        Tensor { term: self.builder.input(input), is_per_token: true, ..self.constant(0.0) }
    }

    pub fn constant(&mut self, value: f32) -> Tensor {
        let term = self.builder.constant(value);
        Tensor { term, dims: Vec::new(), is_per_token: false, reads: Vec::new(), operations: 0 }
    }

    pub fn read(&mut self, id: ValueId) -> Tensor {
        let (term, value) = (self.builder.input(id.0 as u32), &self.values[id.0]);
        let is_per_token = !matches!(value.node, Node::Parameter { .. });
        Tensor { term, dims: value.dims.clone(), is_per_token, reads: vec![id], operations: 0 }
    }

    pub fn add_dim(&mut self, size_from: &Value, name: &str, size: u64, split: Split) -> DimId {
        let (setting, in_vectors) = (size_from.key.unwrap_or(name).into(), split == Split::Width);
        self.dims.push(Dim { name: setting, size, split, in_vectors });
        self.origins.push(Origin { span: size_from.span.clone(), name: name.into() });
        DimId(self.dims.len() - 1)
    }

    pub fn size(&self, dim: DimId, hidden: Option<u64>) -> u64 {
        if dim == DimId::HIDDEN { hidden.unwrap_or(1) } else { self.dims[dim.0].size }
    }

    pub fn dim_name(&self, dim: DimId) -> &str {
        &self.origins[dim.0].name
    }

    pub fn describe(&self, dims: &[DimId]) -> String {
        let each = dims.iter().map(|&dim| format!("{} = {}", self.dim_name(dim), self.dims[dim.0].size));
        format!("[{}]", each.collect::<Vec<_>>().join(", "))
    }

    pub fn note_shape(&mut self, dims: &[DimId]) {
        if let [outer, _] = dims
            && let dim @ Dim { split: Split::Width, .. } = &mut self.dims[outer.0]
        {
            (dim.split, dim.in_vectors) = (Split::Runs, false);
        }
    }

    /// The first `let` names a term for good; until then, the outermost function does.
    pub fn label(&mut self, tensor: &Tensor, label: String, is_let: bool) {
        if self.labels.get(&tensor.term).is_none_or(|(_, was_let)| !was_let) {
            self.labels.insert(tensor.term, (label, is_let));
        }
    }

    pub fn push(&mut self, name: String, dims: Vec<DimId>, node: Node, span: Span) -> ValueId {
        self.values.push(layer::Value { name, dims, node });
        self.spans.push(span);
        ValueId(self.values.len() - 1)
    }

    fn value_of(&self, term: Term) -> Option<ValueId> {
        match self.builder.node(term) {
            formula::Node::Input(id) => Some(ValueId(id as usize)),
            _ => self.stored.get(&term).copied(),
        }
    }

    /// A value of this shape that a primitive can read as it is.
    fn plain(&self, term: Term, dims: &[DimId]) -> Option<ValueId> {
        self.value_of(term).filter(|id| {
            let value = &self.values[id.0];
            value.dims == dims
                && !value.is_sum()
                && !matches!(value.node, Node::Parameter { .. } | Node::Position)
        })
    }

    /// Whether it only adds up such values. The GEMMs that make them can then do that.
    fn is_addition(&self, term: Term, dims: &[DimId]) -> bool {
        self.plain(term, dims).is_some()
            || matches!(self.builder.node(term), formula::Node::Binary(Binary::Add, a, b)
                if self.is_addition(a, dims) && self.is_addition(b, dims))
    }

    pub fn formula(&self, tensor: &Tensor) -> Node {
        let leaves = |stops: &dyn Fn(Term) -> Option<ValueId>| {
            let reached = self.builder.reached(&[tensor.term], |term| stops(term).is_some());
            let found: BTreeMap<_, _> =
                reached.into_iter().filter_map(|term| Some((term, stops(term)?))).collect();
            (Vec::from_iter(BTreeSet::from_iter(found.values().copied())), found)
        };
        let (mut inputs, mut found) = leaves(&|term| self.value_of(term));
        if inputs.len() > FUSED_INPUTS {
            (inputs, found) =
                leaves(&|term| self.value_of(term).filter(|_| !self.stored.contains_key(&term)));
        }
        // A stored value may be reached twice: as the term that it was made of, and as an input.
        let of_terms = self.builder.extract(&Vec::from_iter(found.keys().copied()), &[tensor.term]);
        let formula = Formula::of(inputs.len(), |builder, own| {
            let each = found.values().map(|id| own[inputs.partition_point(|other| other < id)]);
            builder.call(&of_terms, &Vec::from_iter(each))
        });
        Node::Formula { formula, inputs, space: tensor.dims.clone() }
    }

    fn store(&mut self, tensor: &Tensor, label: &str, span: &Span) -> ValueId {
        if let Some(id) = self.plain(tensor.term, &tensor.dims) {
            return id;
        }
        let label = self.labels.get(&tensor.term).map_or(label, |(own, _)| own).to_string();
        let node = match self.builder.node(tensor.term) {
            formula::Node::Binary(Binary::Add, a, b) if self.is_addition(tensor.term, &tensor.dims) => {
                Node::Add([a, b].map(|term| self.store(&Tensor { term, ..tensor.clone() }, &label, span)))
            }
            _ => self.formula(tensor),
        };
        let id = self.push(label, tensor.dims.clone(), node, span.clone());
        if self.value_of(tensor.term).is_none() {
            self.stored.insert(tensor.term, id);
        }
        id
    }
}

impl<'a> Elaborator<'a> {
    /// What the statement in hand calls the values that it makes.
    pub(super) fn module(&self) -> String {
        self.frames.last().map_or(String::new(), |frame| path(&frame.prefix, frame.statement))
    }

    pub(super) fn store(&mut self, tensor: &Tensor, span: &Span) -> ValueId {
        let (label, span) = (path(&self.module(), "input"), self.shown(span));
        self.graph.store(tensor, &label, &span)
    }

    pub(super) fn add(
        &mut self,
        name: String,
        dims: Vec<DimId>,
        node: Node,
        span: &Span,
    ) -> Option<Value<'a>> {
        self.has_room()?;
        let id = self.graph.push(name, dims, node, self.shown(span));
        Some(Kind::Tensor(self.graph.read(id)).at(span))
    }

    pub(super) fn has_room(&mut self) -> Option<()> {
        if self.graph.values.len() < limits::LAYER_VALUES {
            return Some(());
        }
        let message = format!("this layer expands to more than {} stored values", limits::LAYER_VALUES);
        self.refuse(&self.graph.site.clone(), message, "")
    }

    /// A value that owns parameters, under the name of the statement in hand.
    pub(super) fn add_owner(&mut self, dims: Vec<DimId>, node: Node, span: &Span) -> Option<Value<'a>> {
        let name = self.module();
        if name.is_empty() && self.graph.is_block {
            return self.refuse(
                span,
                "this call owns parameters, and so needs a name",
                "give it a `let` of its own",
            );
        }
        if let Some(part) = name.split('.').find(|part| ["core", "lora_a", "lora_b"].contains(part)) {
            return self.refuse(
                span,
                format!("`{part}` is kept for the names of built-in modules"),
                "choose another name",
            );
        }
        if self.graph.values.iter().any(|value| value.name == name && value.node.owns_parameters()) {
            let help = "each call that owns parameters needs a `let` of its own, under a name of its own";
            return self.refuse(span, format!("two sets of parameters would be called `{name}`"), help);
        }
        self.add(name, dims, node, span)
    }

    /// One operation on each element. The shorter shapes must be the start of the longest, or a parameter's its end.
    pub(super) fn combine<const N: usize>(
        &mut self,
        mut operands: [Tensor; N],
        span: &Span,
        op: impl FnOnce(&mut Builder, [Term; N]) -> Term,
    ) -> Option<Value<'a>> {
        let dims = operands.iter().map(|operand| &operand.dims).max_by_key(|dims| dims.len())?.clone();
        let fits = |operand: &&Tensor| {
            dims.starts_with(&operand.dims) || (!operand.is_per_token && dims.ends_with(&operand.dims))
        };
        if let Some(odd) = operands.iter().find(|operand| !fits(operand)) {
            let [odd_text, text] = [&odd.dims, &dims].map(|dims| self.graph.describe(dims));
            let sizes = |dims: &[DimId]| Vec::from_iter(dims.iter().map(|dim| self.graph.dims[dim.0].size));
            let help = match sizes(&odd.dims) == sizes(&dims) {
                _ if sizes(&odd.dims) == [1] => "the shape of one number is `[]`",
                false if [&odd.dims, &dims].contains(&&vec![DimId::HIDDEN]) => {
                    "the residual stream is [hidden]; `linear(..., [hidden])` brings a value back to that"
                }
                true => {
                    "dimensions match by name and not by size; declare one with `dim`, and use it for both"
                }
                false => {
                    "one shape must be the start of the other, or a parameter's its end; `linear` changes a shape"
                }
            };
            return self.refuse(span, format!("the shapes {odd_text} and {text} do not match"), help);
        }
        let size = |operands: &[Tensor]| {
            let reads: BTreeSet<_> = operands.iter().flat_map(|operand| operand.reads.clone()).collect();
            (
                Vec::from_iter(reads),
                operands.iter().fold(1usize, |sum, operand| sum.saturating_add(operand.operations)),
            )
        };
        let is_large = |(reads, operations): &(Vec<ValueId>, usize)| {
            reads.len() > FUSED_INPUTS || *operations > FUSED_OPERATIONS
        };
        if self.graph.is_layer() && is_large(&size(&operands)) {
            for operand in
                operands.iter_mut().filter(|operand| operand.is_per_token && operand.operations > 0)
            {
                self.has_room()?;
                let id = self.store(operand, span);
                *operand = self.graph.read(id);
            }
            if is_large(&size(&operands)) {
                let message = format!(
                    "a formula of parameters alone has at most {FUSED_INPUTS} of them, and {FUSED_OPERATIONS} operations"
                );
                return self.refuse(span, message, "");
            }
        }
        let ((reads, operations), is_per_token) =
            (size(&operands), operands.iter().any(|operand| operand.is_per_token));
        let term = op(&mut self.graph.builder, operands.each_ref().map(|operand| operand.term));
        Some(Kind::Tensor(Tensor { term, dims, is_per_token, reads, operations }).at(span))
    }
}
