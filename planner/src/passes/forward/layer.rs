//! A spec's layer as ops, one node at a time.

use shardwright_plan::formula::{Binary, Formula, Unary};
use shardwright_plan::op::{self, Input, Map, NormKind, Over};
use shardwright_plan::{Column, Op};
use shardwright_spec::layer::{DimId, Layer, Node, Split, path};

use super::{Builder, leaf};
use crate::ir::{Axis, Dim, Home, Purpose, ValueId};
use crate::layout::WIDTH_MULTIPLE;

/// Query heads are the key heads times the group that shares each.
pub(super) fn dims(layer: &Layer, ids: &[DimId]) -> Vec<Dim> {
    let factors = |&id: &DimId| {
        let size = layer.dim(id).size;
        match layer.dim(id).split {
            _ if id == DimId::HIDDEN => vec![Axis::Hidden.of(size)],
            Split::Whole => vec![Axis::Whole.of(size)],
            Split::Width => vec![Axis::Width.of(size)],
            Split::Runs => vec![Axis::Runs.of(size)],
            Split::KeyHeads => vec![Axis::KvHeads.of(size)],
            Split::QueryHeads { kv_heads } => {
                vec![Axis::KvHeads.of(kv_heads), Axis::Group.of(size / kv_heads)]
            }
        }
    };
    ids.iter().flat_map(factors).collect()
}

fn norm_kind(kind: shardwright_spec::NormKind, offset: bool) -> NormKind {
    match kind {
        shardwright_spec::NormKind::Rms if offset => NormKind::OffsetRms,
        shardwright_spec::NormKind::Rms => NormKind::Rms,
        shardwright_spec::NormKind::Layer => NormKind::Layer,
    }
}

fn count(dims: &[Dim]) -> u64 {
    dims.iter().map(|dim| dim.size).product()
}

impl Builder<'_> {
    /// The result is a temporary of its own.
    pub(super) fn layer(&mut self, prefix: &str, layer: &Layer, x: ValueId) -> ValueId {
        let mut made: Vec<ValueId> = Vec::new();
        for value in &layer.values {
            let (name, own) = (path(prefix, &value.name), dims(layer, &value.dims));
            let at = |id: &shardwright_spec::layer::ValueId| made[id.0];
            made.push(match &value.node {
                Node::Input => x,
                Node::Parameter { .. } => self.weight(&name, &[], &own),
                Node::Position => self.column(Column::RealPosition),
                Node::Lookup => {
                    let (ids, table) = (
                        self.column(Column::Token),
                        self.weight(&path(&name, "weight"), &[self.vocab], &own),
                    );
                    self.apply(&name, |out| Op::Embed { ranks: shardwright_plan::Span::ONE, ids, table, out })
                }
                Node::Share { name, x } => {
                    self.share(name, at(x));
                    at(x)
                }
                Node::Shared { name } => self.shared(name, &own),
                Node::Linear { x, .. } => {
                    let first = self
                        .model
                        .lora
                        .as_ref()
                        .and_then(|_| self.model.joined(layer, &value.name).first().copied());
                    self.linear([&name, &path(prefix, first.unwrap_or(&value.name))], at(x), &own)
                }
                Node::Norm { kind, offset, eps, over, by_key_head, x } => {
                    let over = dims(layer, &value.dims[value.dims.len() - over..]);
                    self.norm(&name, at(x), (&over, *by_key_head), norm_kind(*kind, *offset), *eps)
                }
                Node::Rotate { rope, interleaved, x } => self.rotate(&name, rope, *interleaved, at(x)),
                Node::Attention { q, k, v, sinks, .. } => {
                    self.attention(layer, value, [q, k, v].map(at), sinks.as_ref().map(at))
                }
                Node::LatentAttention { rope, interleaved, q, keys_values, shared, .. } => {
                    let heads = self.latent_heads(
                        &name,
                        (rope, *interleaved),
                        [q, keys_values, shared].map(at),
                        &own,
                    );
                    self.attention(layer, value, heads, None)
                }
                Node::Convolve { taps, activation, x, .. } => self.convolve(&name, *taps, activation, at(x)),
                Node::Delta { corrects, operands } => {
                    self.delta(&name, *corrects, operands.each_ref().map(at))
                }
                Node::Take { first, x } => {
                    let out = self.per_token(leaf(&name), &own);
                    self.graph.add(
                        name,
                        Purpose::Forward,
                        Op::Columns { first: *first, spread: false, heads: None, x: at(x), out },
                    );
                    out
                }
                Node::Dropout { rate, x } => self.dropout(
                    name.trim_end_matches(".dropout"),
                    rate.unwrap_or(self.model.dropout.residual),
                    at(x),
                ),
                Node::Add([a, b]) => self.sum(&name, leaf(&name), at(a), at(b)),
                Node::Formula { formula, inputs, space } => {
                    let input =
                        |id| Input { x: at(id), is_leading: space.starts_with(&layer.value(*id).dims) };
                    let sums = value.is_sum().then_some(&own[..]);
                    self.formula(
                        &name,
                        formula.clone(),
                        inputs.iter().map(input).collect(),
                        &dims(layer, space),
                        sums,
                    )
                }
                Node::Mixture { mixture, x, routed } => self.mixture(&name, mixture, at(x), at(routed)),
            });
        }
        let y = made[layer.output().0];
        let is_own = y != x && self.graph.value(y).home == Home::Temporary;
        if is_own { y } else { self.apply(&path(prefix, "out"), |out| Op::Copy { x: y, out }) }
    }

    /// The model's norm, over the residual stream.
    pub(super) fn model_norm(&mut self, module: &str, x: ValueId) -> ValueId {
        match &self.model.own_norm {
            Some(own) => self.layer(module, &own.layer, x),
            None => self.norm(
                module,
                x,
                (&[self.hidden], false),
                norm_kind(self.model.norm.kind, false),
                self.model.norm.eps,
            ),
        }
    }

    /// Over each element of `space`. With `sums`, the result is added up over all but those of its dimensions.
    pub(super) fn formula(
        &mut self,
        label: &str,
        formula: Formula,
        inputs: Vec<Input<ValueId>>,
        space: &[Dim],
        sums: Option<&[Dim]>,
    ) -> ValueId {
        let cols = sums.map_or(space.into(), |kept| [kept, &[Axis::Sum.of(1)]].concat());
        let out = self.per_token(leaf(label), &cols);
        let (outputs, sums) = if sums.is_some() { (vec![], vec![out]) } else { (vec![out], vec![]) };
        let op = Map { formula, cols: count(space), inputs, outputs, sums, over: Over::Runs, padding: None };
        self.graph.add(label, Purpose::Forward, Op::Map(op));
        out
    }

    /// Of values that all have the first one's shape, or are one row of it.
    pub(super) fn plain_formula(&mut self, label: &str, formula: Formula, inputs: &[ValueId]) -> ValueId {
        let (space, inputs) = (self.graph.shape(inputs[0]).cols.clone(), inputs.iter());
        self.formula(label, formula, inputs.map(|&x| Input { x, is_leading: true }).collect(), &space, None)
    }

    /// The tuned kernel takes runs that lie on one rank, in whole vectors, and a bias only over a whole row. Others are formulas, whose sums get their
    /// collectives as any do.
    fn norm(
        &mut self,
        module: &str,
        x: ValueId,
        (over, by_key_head): (&[Dim], bool),
        kind: NormKind,
        eps: f64,
    ) -> ValueId {
        let weight = self.weight(&format!("{module}.weight"), &[], over);
        let bias = self.optional_weight(&format!("{module}.bias"), &[], over);
        let (space, eps) = (self.graph.shape(x).cols.clone(), eps as f32);
        let is_divided = self.splits_widths && over.iter().any(|dim| dim.axis.is_split());
        let kept = &space[..if by_key_head { 1 } else { space.len() - over.len() }];
        let run = count(&space) / count(kept);
        if run == count(over)
            && run.is_multiple_of(WIDTH_MULTIPLE)
            && !is_divided
            && (bias.is_none() || *over == space)
        {
            return self.apply(module, |out| {
                Op::Norm(op::Norm { kind, eps, x, weight, bias, addend: None, gate: None, out })
            });
        }
        let share = (1.0 / run as f64) as f32;
        let leading = |x| Input { x, is_leading: true };
        let mut inputs = vec![leading(x)];
        if bias.is_some() {
            let total = self.formula(
                &format!("{module}.sum"),
                Formula::identity(),
                inputs.clone(),
                &space,
                Some(kept),
            );
            inputs.push(leading(total));
        }
        let centred = Formula::of(inputs.len(), |builder, inputs| {
            let Some(&total) = inputs.get(1) else { return inputs.into() };
            let share = builder.constant(share);
            let mean = builder.binary(Binary::Multiply, total, share);
            vec![builder.binary(Binary::Subtract, inputs[0], mean)]
        });
        let squared = Formula::of(inputs.len(), |builder, inputs| {
            let x = builder.call(&centred, inputs)[0];
            vec![builder.binary(Binary::Multiply, x, x)]
        });
        let squares = self.formula(&format!("{module}.squares"), squared, inputs.clone(), &space, Some(kept));
        inputs.push(leading(squares));
        inputs.extend([weight].into_iter().chain(bias).map(|x| Input { x, is_leading: false }));
        let normed = Formula::of(inputs.len(), |builder, inputs| {
            let (x, rest) = (builder.call(&centred, inputs)[0], &inputs[centred.inputs..]);
            let [share, eps] = [share, eps].map(|value| builder.constant(value));
            let variance = builder.binary(Binary::Multiply, rest[0], share);
            let floored = builder.binary(Binary::Add, variance, eps);
            let deviation = builder.unary(Unary::Sqrt, floored);
            let unit = builder.binary(Binary::Divide, x, deviation);
            let offset = builder.constant(f32::from(kind == NormKind::OffsetRms));
            let weight = builder.binary(Binary::Add, rest[1], offset);
            let scaled = builder.binary(Binary::Multiply, unit, weight);
            vec![rest.get(2).map_or(scaled, |&bias| builder.binary(Binary::Add, scaled, bias))]
        });
        self.formula(module, normed, inputs, &space, None)
    }
}
