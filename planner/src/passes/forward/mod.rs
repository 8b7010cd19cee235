//! The first pass: a unit's forward graph, in plain ops. It says nothing of types or fusion.

mod attention;
mod carried;
mod heads;
mod layer;
mod mixture;
mod recurrent;

use std::collections::BTreeMap;

use shardwright_plan::op::{Mask, Matmul};
use shardwright_plan::{BaseRole, Column, Op, Share, Span};
use shardwright_spec::{Lora, Model, Positions, Role};

use crate::Context;
use crate::ir::{Axis, Dim, Graph, Home, Purpose, Shape, ValueId};
use crate::layout::WIDTH_MULTIPLE;
use crate::layout::stored_vocab;
use crate::model::units::{Kind, UnitContent};

pub fn build(context: &Context, kind: &Kind) -> Graph {
    let model = &context.spec.model;
    let mut builder = Builder {
        graph: Graph::new(kind.slots.clone()),
        model,
        role: context.role(),
        carried: carried::places(context, kind),
        routers: 0,
        masks: 0,
        narrowed: BTreeMap::new(),
        depth: 0,
        seq: context.layout.seq,
        splits_widths: context.layout.tp > 1,
        tokens: Axis::Tokens.of(context.tokens()),
        hidden: Axis::Hidden.of(model.hidden),
        vocab: Axis::Vocab.of(stored_vocab(model)),
    };
    match kind.part {
        UnitContent::Embedding => builder.embedding(),
        UnitContent::Block(block) => {
            let x = builder.input();
            let y = builder.layer("", model.block(block).layer(), x);
            output(&mut builder.graph, y);
        }
        UnitContent::Head => builder.heads(context.mtp()),
    }
    builder.pass_on();
    builder.graph
}

/// The value of a batch column, which all the ops of a graph share.
pub fn column(graph: &mut Graph, column: Column, share: Share, shape: Shape) -> ValueId {
    let home = Home::Column(column, share);
    graph.find(&home).unwrap_or_else(|| graph.source(format!("{column:?}"), home, shape))
}

/// Makes a temporary the unit's output.
fn output(graph: &mut Graph, y: ValueId) {
    let value = graph.value_mut(y);
    (value.name, value.home) = ("y".into(), Home::Boundary(BaseRole::Output, 0));
}

struct Builder<'a> {
    graph: Graph,
    model: &'a Model,
    role: &'a Role,
    /// What comes in beside the residual stream, and what has yet to go out.
    carried: [carried::Places<'a>; 2],
    /// How many the graph has so far.
    routers: usize,
    masks: u32,
    /// By the adapter's `A` and its input.
    narrowed: BTreeMap<(String, ValueId), ValueId>,
    /// Above 0, the MTP module being built, counted from 1.
    depth: u32,
    seq: u64,
    splits_widths: bool,
    tokens: Dim,
    hidden: Dim,
    vocab: Dim,
}

impl Builder<'_> {
    fn embedding(&mut self) {
        let mut x = self.embed_tokens();
        if let Positions::Learned { count } = self.model.positions {
            let positions = self.embed("positions", Column::Position, Axis::Positions.of(count));
            x = self.sum("positions", "y", x, positions);
        }
        let x = self.dropout("embedding", self.model.dropout.embedding, x);
        output(&mut self.graph, x);
    }

    /// A token's row, after whatever the model does to that.
    fn embed_tokens(&mut self) -> ValueId {
        let x = self.embed("embedding", Column::Token, self.vocab);
        self.model.embedding.as_ref().map_or(x, |own| self.layer("embedding", &own.layer, x))
    }

    fn embed(&mut self, module: &str, column: Column, rows: Dim) -> ValueId {
        let (ids, table) = (
            self.column(column),
            self.shared_weight(&format!("{module}.weight"), &[rows], &[self.hidden])
                .expect("the model has the table"),
        );
        self.apply(module, |out| Op::Embed { ranks: Span::ONE, ids, table, out })
    }

    /// `first` is the module whose adapter's `A` this one takes, if it has none of its own.
    fn linear(&mut self, [module, first]: [&str; 2], x: ValueId, outputs: &[Dim]) -> ValueId {
        let mut y = self.product(module, module, x, outputs);
        let name = format!("{module}.bias");
        if let Some(bias) = self.optional_weight(&name, &[], outputs) {
            self.graph.value_mut(y).name += "_unbiased";
            y = self.sum(&name, leaf(module), y, bias);
        }
        let up = format!("{module}.lora_b");
        let Some(lora) = self.model.lora.as_ref().filter(|_| self.has_weight(&format!("{up}.weight"))) else {
            return y;
        };
        let scaled = self.narrowed(
            if self.has_weight(&format!("{module}.lora_a.weight")) { module } else { first },
            lora,
            x,
        );
        let change = self.product(&format!("{module}_b"), &up, scaled, outputs);
        self.sum(&up, &format!("{}_adapted", leaf(module)), y, change)
    }

    /// What an adapter's `B` reads.
    fn narrowed(&mut self, module: &str, lora: &Lora, x: ValueId) -> ValueId {
        let down = format!("{module}.lora_a");
        if let Some(&known) = self.narrowed.get(&(down.clone(), x)) {
            return known;
        }
        let (kept, rank) = (
            self.dropout(&down, lora.dropout, x),
            Axis::Adapter.of(lora.rank.next_multiple_of(WIDTH_MULTIPLE)),
        );
        let narrow = self.product(&format!("{module}_a"), &down, kept, &[rank]);
        let scaled = self.apply(&format!("{module}_scaled"), |out| Op::Scale {
            factor: lora.scale() as f32,
            x: narrow,
            out,
        });
        self.narrowed.insert((down, x), scaled);
        scaled
    }

    /// `x` itself where the role drops nothing.
    fn dropout(&mut self, module: &str, rate: f64, x: ValueId) -> ValueId {
        let Some(mask) = self.mask(rate) else { return x };
        let out = self.graph.fresh(format!("{}_dropped", self.graph.value(x).name));
        self.graph.add(format!("{module}.dropout"), Purpose::Forward, Op::Dropout { mask, x, out });
        out
    }

    fn mask(&mut self, rate: f64) -> Option<Mask<ValueId>> {
        (rate > 0.0 && self.role.loss.takes_dropout()).then(|| {
            let key = self.graph.find(&Home::DropoutKey);
            let key = key.unwrap_or_else(|| self.graph.source("key", Home::DropoutKey, Shape::new(&[], &[])));
            self.masks += 1;
            let (rate, noise) = ((rate as f32).min(1f32.next_down()), self.column(Column::Noise));
            Mask { rate, site: self.masks, ranks: [Span::ONE; 2], noise, key }
        })
    }

    fn product(&mut self, label: &str, module: &str, a: ValueId, outputs: &[Dim]) -> ValueId {
        let inputs = self.graph.shape(a).cols.clone();
        let b = self.weight(&format!("{module}.weight"), outputs, &inputs);
        self.apply(label, |out| Op::Matmul(Matmul { transpose_b: true, ..matmul(a, b, out) }))
    }

    fn has_weight(&self, name: &str) -> bool {
        self.graph.slots.iter().any(|slot| slot.name == self.qualified(name))
    }

    /// A temporary for an op whose signature does not give its shape.
    fn per_token(&mut self, name: &str, cols: &[Dim]) -> ValueId {
        self.graph.source(name, Home::Temporary, Shape::new(&[self.tokens], cols))
    }

    fn sum(&mut self, label: &str, name: &str, a: ValueId, b: ValueId) -> ValueId {
        let out = self.graph.fresh(name);
        self.graph.add(label, Purpose::Forward, Op::Add { a, b, out });
        out
    }

    fn apply(&mut self, label: &str, op: impl FnOnce(ValueId) -> Op<ValueId>) -> ValueId {
        let out = self.graph.fresh(leaf(label));
        self.graph.add(label, Purpose::Forward, op(out));
        out
    }

    fn weight(&mut self, name: &str, rows: &[Dim], cols: &[Dim]) -> ValueId {
        self.optional_weight(name, rows, cols).expect("the spec lists each parameter that its model uses")
    }

    fn optional_weight(&mut self, name: &str, rows: &[Dim], cols: &[Dim]) -> Option<ValueId> {
        self.stored_weight(&self.qualified(name), name, rows, cols)
    }

    /// MTP modules share the embedding and the output layer.
    fn shared_weight(&mut self, name: &str, rows: &[Dim], cols: &[Dim]) -> Option<ValueId> {
        self.stored_weight(name, name, rows, cols)
    }

    fn stored_weight(&mut self, slot: &str, name: &str, rows: &[Dim], cols: &[Dim]) -> Option<ValueId> {
        let home = Home::Weight(vec![self.graph.slots.iter().position(|own| own.name == slot)?]);
        let short = name.strip_prefix("attention.").or(name.strip_prefix("mlp.")).unwrap_or(name);
        Some(self.graph.find(&home).unwrap_or_else(|| self.graph.source(short, home, Shape::new(rows, cols))))
    }

    fn column(&mut self, name: Column) -> ValueId {
        self.wide_column(name, 1)
    }

    fn wide_column(&mut self, name: Column, width: u64) -> ValueId {
        let cols = Vec::from_iter((width > 1).then_some(Axis::Fields.of(width)));
        column(
            &mut self.graph,
            name,
            Share { depth: self.depth, ..Share::ALL },
            Shape::new(&[self.tokens], &cols),
        )
    }

    fn input(&mut self) -> ValueId {
        self.graph.source("x", Home::Boundary(BaseRole::Input, 0), Shape::new(&[self.tokens], &[self.hidden]))
    }
}

/// `out = a b`.
pub fn matmul(a: ValueId, b: ValueId, out: ValueId) -> Matmul<ValueId> {
    Matmul {
        a,
        b,
        transpose_a: false,
        transpose_b: false,
        bias: None,
        addend: None,
        scales: None,
        accumulate: false,
        out,
    }
}

/// The last part of a label: the name of its result.
pub fn leaf(label: &str) -> &str {
    label.rsplit('.').next().unwrap_or(label)
}
