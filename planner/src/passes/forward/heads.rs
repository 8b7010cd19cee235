//! The model's output end: the final norm, the trunk's head, and the chain of MTP modules with a head each.

use shardwright_plan::formula::{Formula, Unary};
use shardwright_plan::op::{self, SCALAR_COLS};
use shardwright_plan::task::Rule;
use shardwright_plan::{Column, Op, Span};
use shardwright_spec::{Loss, Mtp};

use super::Builder;
use crate::ir::{Axis, Home, Purpose, Shape, ValueId};
use crate::model::task;
use crate::model::units::EMBEDDING_WEIGHT;

impl Builder<'_> {
    pub(super) fn heads(&mut self, mtp: Option<Mtp>) {
        let x = self.input();
        let mut h = self.model_norm("norm", x);
        let rule = task::rule(self.role);
        if rule.is_value() {
            h = self.dropout("value", self.model.dropout.value, h);
        }
        self.head(rule, h);
        let Some(mtp) = mtp else { return };
        for depth in 1..=mtp.depth as u32 {
            self.depth = depth;
            let earlier = self.graph.ops().len();
            h = self.module(mtp, h);
            for id in self.graph.ops().split_off(earlier) {
                self.graph.step_mut(id).label = self.qualified(&self.graph.step(id).label);
            }
            if mtp.detach {
                let trunk = (depth == 1 && self.model.own_norm.is_none())
                    .then(|| (self.qualified("hidden_norm"), "x"));
                self.graph.detached.extend(trunk);
                for (label, field) in [("embedding", "table"), ("lm", "weight"), ("lm", "bias")] {
                    self.graph.detached.push((self.qualified(label), field));
                }
            }
        }
    }

    /// With the prefix of the MTP module that is being built, if any.
    pub(super) fn qualified(&self, name: &str) -> String {
        self.depth.checked_sub(1).map_or(name.into(), |module| format!("mtp.{module}.{name}"))
    }

    fn module(&mut self, mtp: Mtp, mut previous: ValueId) -> ValueId {
        let (hidden, ahead) = (self.hidden, self.embed_tokens());
        if mtp.detach && self.depth == 1 && self.model.own_norm.is_some() {
            let detached = Formula::of(1, |builder, x| vec![builder.unary(Unary::Detach, x[0])]);
            previous = self.plain_formula("detached", detached, &[previous]);
        }
        let parts =
            [("embedding_norm", ahead), ("hidden_norm", previous)].map(|(name, x)| self.model_norm(name, x));
        let both = self.graph.source(
            "both",
            Home::Temporary,
            Shape::new(&[self.tokens], &[Axis::Stack.of(2), hidden]),
        );
        self.graph.join(&parts, both);
        let merged = self.linear(["merge"; 2], both, &[hidden]);
        let y = self.layer("", self.model.block(mtp.block).layer(), merged);
        let h = self.model_norm("norm", y);
        self.head(Rule::CrossEntropy, h);
        h
    }

    fn head(&mut self, rule: Rule, x: ValueId) {
        let (z_loss, label_smoothing) = match self.role.loss {
            Loss::CrossEntropy { z_loss, label_smoothing } if self.depth == 0 => {
                (z_loss as f32, label_smoothing as f32)
            }
            _ => (0.0, 0.0),
        };
        let (model, lm) = (self.model, &self.model.lm_head);
        let adapter = model.lora.as_ref().filter(|_| self.has_weight("lm.lora_b.weight")).map(|lora| {
            let x = self.narrowed("lm", lora, x);
            let rank = self.graph.shape(x).cols.clone();
            op::HeadAdapter { x, weight: self.weight("lm.lora_b.weight", &[self.vocab], &rank), dx: None }
        });
        let (label, weight, outputs, vocab, transform) = match rule.is_value() {
            true => ("value", "value.weight", Axis::Scalar.of(SCALAR_COLS), 1, None),
            false => (
                "lm",
                if lm.tied { EMBEDDING_WEIGHT } else { "lm.weight" },
                self.vocab,
                self.model.vocab,
                lm.logits.as_ref().map(|function| function.formula.with_slopes(1)),
            ),
        };
        // The chunk and the scratch depend on types, so `head::size_chunks` sets them later.
        let head = op::Head {
            rule,
            depth: self.depth,
            ranks: Span::ONE,
            vocab,
            chunk_rows: 0,
            transform,
            loss: task::head_loss(self.role).filter(|_| self.depth == 0),
            z_loss,
            label_smoothing,
            x,
            weight: self.shared_weight(weight, &[outputs], &[self.hidden]).expect("the model has the head"),
            bias: self.shared_weight(&format!("{label}.bias"), &[], &[outputs]),
            rows: self.column(Column::TargetPlace),
            targets: self.column(Column::Target),
            logprobs: self.column(Column::LogProb),
            losses: self.column(Column::Loss),
            correct: self.column(Column::Correct),
            extras: std::array::from_fn(|at| {
                rule.columns().get(at).map(|&name| self.wide_column(name, rule.width(name)))
            }),
            scratch: self.graph.source("chunk", Home::Temporary, Shape::new(&[], &[Axis::Scratch.of(0)])),
            gradients: None,
            fp8: None,
            adapter,
        };
        self.graph.add(label, Purpose::Score, Op::Head(head));
    }
}
