//! From a model's forward graph to one rank's. The named dimensions that an op touches decide what each factor of the
//! mesh splits; that gives each operand its layout; and collectives come only from changes of layout.
//!
//! Autodiff follows, and transposes each collective. So the gradient of a replicated value is a partial sum, and a
//! replicated parameter's is summed once a step, with the data-parallel ranks'.

mod experts;
mod halo;
mod moves;
mod relay;

use std::collections::BTreeMap;

use shardwright_plan::op::{Attention, Padding};
use shardwright_plan::{Access, BaseRole, Group, Op, Share, Span};
use shardwright_spec::Mixture;

use crate::Context;
use crate::ir::factors::{self, Factor, Role};
use crate::ir::{Axis, Dim, Graph, Home, OpId, Shape, ValueId, pattern};
use crate::layout::VOCAB_MULTIPLE;
use crate::layout::WIDTH_MULTIPLE;
use crate::model::units::Kind;
use crate::passes::forward;

/// How a value lies over one factor.
#[derive(Clone, Copy, Debug, PartialEq)]
enum On {
    Replicated,
    Split(Axis),
    Partial,
}

/// One for each factor.
type Layout = Vec<On>;

pub fn shard(context: &Context, kind: &Kind, graph: Graph) -> Result<Graph, String> {
    let model = &context.spec.model;
    let factors = factors::of(model, context.block(kind.part), context.mesh());
    if factors.is_empty() && context.expert_ranks().is_one() {
        return Ok(graph);
    }
    let mut pass = Pass {
        old: &graph,
        new: Graph::new(graph.slots.clone()),
        factors,
        sequence_parallel: context.layout.sp,
        experts: context.expert_ranks().factor(context.layout.etp),
        mixture: context.block(kind.part).and_then(|block| block.mixture()),
        context,
        made: BTreeMap::new(),
    };
    pass.new.detached.clone_from(&graph.detached);
    graph.ops().into_iter().try_for_each(|id| pass.op(id))?;
    for (y, offset) in graph.boundaries(BaseRole::Output) {
        let made = pass.operand(y, &pass.resting(offset))?;
        let (own, old) = (pass.new.value_mut(made), graph.value(y));
        (own.name, own.home) = (old.name.clone(), old.home.clone());
    }
    Ok(pass.new)
}

struct Pass<'a> {
    old: &'a Graph,
    new: Graph,
    factors: Vec<Factor>,
    sequence_parallel: bool,
    /// The ranks that split the experts, and those that split each one's width. They are the same ranks as the factors'.
    experts: (Span, Span),
    mixture: Option<&'a Mixture>,
    context: &'a Context<'a>,
    /// For each old value, the layouts in which a rank has it; first the one that it was made in.
    made: BTreeMap<ValueId, Vec<(Layout, ValueId)>>,
}

impl Pass<'_> {
    /// What a factor splits in an op that touches no wide dimension.
    fn at_rest(&self, factor: &Factor) -> Option<Axis> {
        (self.sequence_parallel || !matches!(factor.role, Role::Tensor(_))).then_some(Axis::Tokens)
    }

    /// The layout of what passes between units, at that offset. Units divide heads in their own ways, and tokens alike.
    fn resting(&self, offset: u64) -> Layout {
        let axis = |factor| self.at_rest(factor).or((offset > 0).then_some(Axis::Tokens));
        self.factors.iter().map(|factor| axis(factor).map_or(On::Replicated, On::Split)).collect()
    }

    /// The dimension along which a factor's ranks divide an op's work. None if they all do the whole of it.
    fn cut(&self, op: &Op<ValueId>, factor: &Factor) -> Option<Axis> {
        let touches =
            |axis: &Axis| op.operands().iter().any(|(_, _, value)| self.old.shape(**value).has(*axis));
        match factor.role {
            _ if matches!(op, Op::Copy { out, .. } if matches!(self.old.value(*out).home, Home::Boundary(_, 1..))) => {
                Some(Axis::Tokens)
            }
            Role::Context(heads) if matches!(op, Op::Attention(_) | Op::Delta(_)) => Some(heads),
            Role::Tensor(heads)
                if op.operands().iter().any(|(.., value)| self.old.shape(**value).is_split()) =>
            {
                [heads, Axis::Width, Axis::Runs, Axis::Vocab].into_iter().find(touches)
            }
            // These need a document's tokens in order.
            _ if matches!(op, Op::Convolve(_) | Op::Delta(_)) => None,
            // Or every tensor-parallel rank would send the same tokens to the experts.
            Role::Tensor(_) if [Axis::Routes, Axis::Load, Axis::Choices].iter().any(touches) => {
                Some(Axis::Tokens)
            }
            Role::Folded | Role::Context(_) | Role::Tensor(_) => self.at_rest(factor),
        }
    }

    fn op(&mut self, id: OpId) -> Result<(), String> {
        let (op, step) = (self.old.op(id), self.old.step(id));
        let (halo, relays) = (self.halo(&op), self.relays(&op));
        let cut = |factor: &Factor| match factor.role {
            Role::Folded | Role::Context(_) if halo.is_some() || relays => Some(Axis::Tokens),
            _ => self.cut(&op, factor),
        };
        let cuts: Vec<_> = self.factors.iter().map(cut).collect();
        let mut operands = Vec::new();
        for (field, access, &value) in op.operands() {
            let (shape, temporary) = (self.old.shape(value), self.is_made_here(value));
            let keys = halo.is_none() && pattern(&op, field).is_some_and(|(rows, _)| rows == "U");
            let on = |cut: &Option<Axis>| match *cut {
                Some(Axis::Tokens) if keys => On::Replicated,
                Some(axis) if shape.has(axis) => On::Split(axis),
                Some(_) if access == Access::Write && temporary => On::Partial,
                _ => On::Replicated,
            };
            let layout: Layout = cuts.iter().map(on).collect();
            operands.push(if access == Access::Write && temporary {
                let (name, follows_tokens) =
                    (self.old.value(value).name.clone(), shape.has(Axis::PaddedTokens));
                let made = if follows_tokens {
                    self.new.fresh(name)
                } else {
                    self.new.source(name, Home::Temporary, self.local(value, &layout))
                };
                self.made.insert(value, vec![(layout, made)]);
                made
            } else {
                self.operand(value, &layout).map_err(|why| format!("{}: {why}", step.label))?
            });
        }
        let mut operands = operands.into_iter();
        let mut op = op.map(|_, _, _| operands.next().expect("`map` and `operands` agree"));
        self.localise(&mut op, &cuts);
        match (op, halo) {
            (Op::Experts(op), _) => {
                self.add_experts(&step.label, self.mixture.expect("the block has experts"), op)
            }
            (Op::Delta(op), _) if relays => self.add_relayed(&step.label, op),
            (op, Some(halo)) => self.add_with_halo(&step.label, op, halo),
            (op, None) => _ = self.new.add(step.label.clone(), step.purpose, op),
        }
        Ok(())
    }

    fn is_made_here(&self, value: ValueId) -> bool {
        matches!(self.old.value(value).home, Home::Temporary | Home::Boundary(BaseRole::Output, _))
    }

    /// Tells an op which part of the work is its rank's, where its operands do not.
    fn localise(&self, op: &mut Op<ValueId>, cuts: &[Option<Axis>]) {
        let over = |axis| {
            span(
                self.factors
                    .iter()
                    .zip(cuts)
                    .filter(|(_, cut)| **cut == Some(axis))
                    .map(|(factor, _)| factor),
            )
        };
        if let Op::Embed { ranks, .. } | Op::Head(shardwright_plan::op::Head { ranks, .. }) = op {
            *ranks = over(Axis::Vocab);
        }
        if let Op::Map(op) = op {
            let widths = || op.inputs.iter().map(|input| self.new.shape(input.x).col_count());
            let (cols, ranks) =
                (op.cols, [Axis::Width, Axis::Runs].map(over).into_iter().find(|ranks| !ranks.is_one()));
            op.cols = widths().max().unwrap_or(1);
            // Padding is zeros, and stays so by itself under most formulas.
            let keeps_zeros = || {
                let all = Vec::from_iter(0..op.inputs.len());
                op.sums.is_empty()
                    && widths().all(|width| width == op.cols)
                    && op.formula.gradient(&all).keeps_zeros()
            };
            let is_padded = |ranks: &Span| op.cols * u64::from(ranks.size) != cols && !keeps_zeros();
            op.padding = ranks.filter(is_padded).map(|ranks| Padding { ranks, cols });
        }
        if let Op::Attention(op) = op {
            let heads = |value| self.new.shape(value).col_count() / op.shape.head_dim;
            (op.shape.heads, op.shape.kv_heads) = (heads(op.q), heads(op.k));
            op.shape.folded = over(Axis::Tokens);
        }
        if let Op::Dropout { mask, .. } | Op::Attention(Attention { dropout: Some(mask), .. }) = op {
            // Tensor parallelism takes a run of the heads, and context parallelism a run of those.
            mask.ranks = [true, false].map(|tensor| {
                let splits = |(factor, cut): &(&Factor, &Option<Axis>)| {
                    matches!(factor.role, Role::Tensor(_)) == tensor
                        && cut.is_some_and(|axis| axis != Axis::Tokens)
                };
                span(self.factors.iter().zip(cuts).filter(splits).map(|(factor, _)| factor))
            });
        }
    }

    /// A rank's part of an old value, in the layout that a reader needs.
    fn operand(&mut self, value: ValueId, layout: &Layout) -> Result<ValueId, String> {
        if !self.made.contains_key(&value)
            && let Home::Boundary(BaseRole::Input, offset) = self.old.value(value).home
        {
            let first = self.source(value, &self.resting(offset));
            self.made.insert(value, vec![(self.resting(offset), first)]);
        }
        let known = self.made.get(&value).cloned().unwrap_or_default();
        if let Some((_, made)) = known.iter().find(|(made_in, _)| made_in == layout) {
            return Ok(*made);
        }
        let parts = self.old.parts(value);
        let made = match (known.first(), &self.old.value(value).home) {
            _ if !parts.is_empty() => {
                let parts =
                    parts.iter().map(|&part| self.operand(part, layout)).collect::<Result<Vec<_>, _>>()?;
                let whole = self.source(value, layout);
                self.new.join(&parts, whole);
                whole
            }
            (Some((from, first)), Home::Temporary | Home::Boundary(..)) => {
                self.change(value, *first, from, layout)?
            }
            (Some(_), Home::Weight(_)) => return Err("a weight is read in two layouts".into()),
            _ => self.source(value, layout),
        };
        self.made.entry(value).or_default().push((layout.clone(), made));
        Ok(made)
    }

    /// What no op makes is simply held in the layout that it is read in.
    fn source(&mut self, id: ValueId, layout: &Layout) -> ValueId {
        let (value, shape) = (self.old.value(id), self.local(id, layout));
        let having = |wanted: &dyn Fn(&Factor, On) -> bool| {
            span(
                self.factors
                    .iter()
                    .zip(layout)
                    .filter(|(factor, on)| wanted(factor, **on))
                    .map(|(factor, _)| factor),
            )
        };
        match &value.home {
            Home::Column(column, share) => {
                let tokens = |folded| {
                    having(&|factor, on| {
                        on == On::Split(Axis::Tokens) && (factor.role == Role::Folded) == folded
                    })
                };
                let share = Share { folded: tokens(true), parts: tokens(false), ..*share };
                return forward::column(&mut self.new, *column, share, shape);
            }
            Home::Weight(slots) if shape.has(Axis::Experts) => {
                for (at, dim) in shape.rows.iter().chain(&shape.cols).enumerate() {
                    let ranks = self.expert_ranks(dim.axis);
                    let extent = &mut self.new.slots[slots[0]].slice.0[at];
                    (extent.local, extent.ranks) = (dim.size, ranks);
                }
            }
            Home::Weight(slots) => {
                // A vector has only columns.
                let slot = &mut self.new.slots[slots[0]];
                for (extent, dims) in slot.slice.0.iter_mut().rev().zip([&shape.cols, &shape.rows]) {
                    extent.local = dims.iter().fold(1, |size, dim| size.saturating_mul(dim.size));
                    extent.ranks = having(&|_, on| dims.iter().any(|dim| on == On::Split(dim.axis)));
                }
                slot.copies =
                    having(&|factor, on| matches!(factor.role, Role::Tensor(_)) && on == On::Replicated);
            }
            Home::Temporary
            | Home::Boundary(..)
            | Home::RopeTable(_)
            | Home::Statistics(_)
            | Home::StepLoad(_)
            | Home::Replay(_)
            | Home::DropoutKey
            | Home::Amax { .. }
            | Home::Gradient(_) => {}
        }
        self.new.source(value.name.clone(), value.home.clone(), shape)
    }

    fn expert_ranks(&self, axis: Axis) -> Span {
        match axis {
            Axis::Experts => self.experts.0,
            Axis::ExpertFfn => self.experts.1,
            _ => Span::ONE,
        }
    }

    /// Widths that do not divide are padded. Padding stays zero, in values and in weights.
    fn local(&self, value: ValueId, layout: &Layout) -> Shape {
        let dim = |dim: &Dim| {
            let splitting = self.factors.iter().zip(layout).filter(|(_, on)| **on == On::Split(dim.axis));
            let ranks = splitting.map(|(factor, _)| factor.ranks).chain([self.expert_ranks(dim.axis)]);
            let size = dim.size.div_ceil(ranks.map(|ranks| u64::from(ranks.size)).product());
            dim.axis.of(size.next_multiple_of(match dim.axis {
                Axis::Vocab => VOCAB_MULTIPLE,
                Axis::Width | Axis::ExpertFfn => WIDTH_MULTIPLE,
                _ => 1,
            }))
        };
        let shape = self.old.shape(value);
        Shape { rows: shape.rows.iter().map(dim).collect(), cols: shape.cols.iter().map(dim).collect() }
    }
}

/// Neighbouring factors as one.
fn span<'a>(factors: impl IntoIterator<Item = &'a Factor>) -> Span {
    match Group::of(factors.into_iter().map(|factor| factor.ranks)).0[..] {
        [] => Span::ONE,
        [span] => span,
        _ => unreachable!("the factors that split one dimension are neighbours"),
    }
}
