//! A mixture of experts: the router, its statistics, and the routed experts.

use shardwright_plan::formula::{Binary, Formula};
use shardwright_plan::op::{
    Dispatch, ExpertAdapters, ExpertGroups, Experts, Input, RouterRule, Routing, choice_cols, expert_cols,
    statistics_cols,
};
use shardwright_plan::task::Task;
use shardwright_plan::{Column, Op, Span};
use shardwright_spec::layer::path;
use shardwright_spec::{Balance, BalanceOver, GroupScore, Mixture};

use super::{Builder, matmul};
use crate::ir::{Axis, Home, Purpose, Shape, ValueId};
use crate::layout::WIDTH_MULTIPLE;
use crate::model::task;

impl Builder<'_> {
    pub(super) fn mixture(&mut self, module: &str, moe: &Mixture, x: ValueId, routed: ValueId) -> ValueId {
        let (choices, weights) = self.route(moe, routed);
        let weights = if moe.expert_scales { self.scaled(moe, choices, weights) } else { weights };
        let (x, weights) = if moe.weighs_input { self.weighed(module, x, weights) } else { (x, weights) };
        let (experts, width, hidden) =
            (Axis::Experts.of(moe.experts), Axis::ExpertFfn.of(moe.ffn), self.graph.shape(x).cols[0]);
        let name = |leaf: &str| path(module, leaf);
        let gate = self.optional_weight(&name("gate.weight"), &[experts, width], &[hidden]);
        let up = self.weight(&name("up.weight"), &[experts, width], &[hidden]);
        let down = self.weight(&name("down.weight"), &[experts, hidden], &[width]);
        let biases = moe
            .bias
            .then(|| ["gate.bias", "up.bias"].map(|leaf| self.weight(&name(leaf), &[experts], &[width])));
        let adapters =
            self.model.lora.as_ref().filter(|_| self.has_weight(&name("up.lora_a.weight"))).map(|lora| {
                let rank = Axis::Adapter.of(lora.rank.next_multiple_of(WIDTH_MULTIPLE));
                let matrices = [
                    ("up.lora_a", rank, hidden),
                    ("gate.lora_b", width, rank),
                    ("up.lora_b", width, rank),
                    ("down.lora_a", rank, width),
                    ("down.lora_b", hidden, rank),
                ]
                .map(|(leaf, rows, cols)| {
                    self.optional_weight(&(name(leaf) + ".weight"), &[experts, rows], &[cols])
                });
                ExpertAdapters { scale: lora.scale() as f32, matrices, gradients: [None; 5] }
            });
        // The sharding pass sets the ranks, and `experts::size` the capacity and the memory.
        let dispatch = Dispatch {
            experts: moe.experts,
            top_k: moe.top_k,
            ranks: Span::ONE,
            sharing: 1,
            nodes: Span::ONE,
            capacity: 0,
            pads: false,
        };
        let [saved, scratch] = ["saved", "round"]
            .map(|name| self.graph.source(name, Home::Temporary, Shape::new(&[], &[Axis::Scratch.of(0)])));
        let routed = self.apply(module, |out| {
            Op::Experts(Experts {
                dispatch,
                activation: moe.activation.clone(),
                x,
                choices,
                weights,
                gate,
                up,
                down,
                biases,
                adapters,
                saved,
                scratch,
                out,
                gradients: None,
                fp8: None,
                regathers: false,
            })
        });
        if !moe.bias {
            return routed;
        }
        // The last bias counts by each choice's weight, which is a product with a row for each expert.
        let (label, routes) = (name("down.bias"), Axis::Routes.of(expert_cols(moe.experts)));
        let (wide, bias) =
            (self.spread(&label, moe, choices, weights), self.weight(&label, &[routes], &[hidden]));
        let biases = self.apply(&label, |out| Op::Matmul(matmul(wide, bias, out)));
        self.sum(&label, "biased", biases, routed)
    }

    /// Each choice's weight in the column of its expert.
    fn spread(&mut self, label: &str, moe: &Mixture, choices: ValueId, narrow: ValueId) -> ValueId {
        let wide = self.per_token("spread", &[Axis::Routes.of(expert_cols(moe.experts))]);
        self.router(
            label,
            Routing::Spread { rule: rule(moe, false), gradient: false, choices, narrow, wide },
        );
        wide
    }

    /// Each weight times its expert's scale.
    fn scaled(&mut self, moe: &Mixture, choices: ValueId, weights: ValueId) -> ValueId {
        let label = path(&moe.router, "scales");
        let wide = self.spread(&label, moe, choices, weights);
        let scales = self.weight(&label, &[], &self.graph.shape(wide).cols.clone());
        let (wide, narrow) =
            (self.plain_formula(&label, product(), &[wide, scales]), self.graph.like(weights, "scaled"));
        self.router(
            &label,
            Routing::Spread { rule: rule(moe, false), gradient: true, choices, narrow, wide },
        );
        narrow
    }

    /// The input times the weight of its one choice, and weights of 1.
    fn weighed(&mut self, module: &str, x: ValueId, weights: ValueId) -> (ValueId, ValueId) {
        let (leading, choices) = (|x| Input { x, is_leading: true }, self.graph.shape(weights).cols.clone());
        let weight = self.formula(
            &path(module, "weight"),
            Formula::identity(),
            vec![leading(weights)],
            &choices,
            Some(&[]),
        );
        let one = Formula::of(1, |builder, _| vec![builder.constant(1.0)]);
        (
            self.plain_formula(&path(module, "weighed"), product(), &[x, weight]),
            self.plain_formula(&path(module, "ones"), one, &[weights]),
        )
    }

    /// Each token's choices and their weights.
    fn route(&mut self, moe: &Mixture, x: ValueId) -> (ValueId, ValueId) {
        let (rule, wide) = (rule(moe, self.role.trains()), Axis::Load.of(expert_cols(moe.experts)));
        let (label, routes) = (moe.router.as_str(), [Axis::Routes.of(wide.size)]);
        let mut logits = self.product(label, label, x, &routes);
        // A GEMM's own bias has its result's type, and the logits are FP32.
        if let Some(bias) = self.optional_weight(&path(label, "bias"), &[], &routes) {
            let sum = Formula::of(2, |builder, terms| vec![builder.binary(Binary::Add, terms[0], terms[1])]);
            logits = self.plain_formula(&path(label, "biased"), sum, &[logits, bias]);
        }
        let (balance, live) =
            (self.optional_weight(&path(label, "balance"), &[], &[wide]), self.column(Column::Live));
        let [choices, weights] = ["choices", "weights"]
            .map(|name| self.per_token(name, &[Axis::Choices.of(choice_cols(moe.top_k))]));
        let replay = (self.role.replay_routing && self.depth == 0).then(|| {
            let task = Task { replay: task::replay(self.model, self.role), ..Task::default() };
            let first = self.graph.source("first", Home::Replay(self.routers), Shape::new(&[], &[]));
            [self.wide_column(Column::Replay, task.width(Column::Replay)), first]
        });
        self.router(
            label,
            Routing::Route { rule: rule.clone(), logits, balance, replay, live, choices, weights },
        );

        let load = match moe.balance {
            Balance::Aux { per: BalanceOver::Sequence, .. } if rule.aux_loss != 0.0 => {
                let (positions, remaining) = (self.column(Column::Position), self.column(Column::Remaining));
                let out = self.per_token("load", &[wide]);
                self.router(
                    label,
                    Routing::DocumentLoad { rule: rule.clone(), choices, positions, remaining, out },
                );
                Some(out)
            }
            Balance::Aux { per: BalanceOver::Batch, .. } if rule.aux_loss != 0.0 => {
                Some(self.graph.source("load", Home::StepLoad(self.routers), Shape::new(&[], &[wide])))
            }
            Balance::Aux { .. } | Balance::Bias { .. } | Balance::None => None,
        };
        let all = Axis::Load.of(statistics_cols(moe.experts));
        let rows = self.per_token("tally", &[all]);
        self.router(label, Routing::Loss { rule, logits, choices, live, load, out: rows });
        let out = self.graph.source("statistics", Home::Statistics(self.routers), Shape::new(&[], &[all]));
        self.graph.add(label, Purpose::Forward, Op::ColumnSum { x: rows, out });
        self.routers += 1;
        (choices, weights)
    }

    fn router(&mut self, label: &str, op: Routing<ValueId>) {
        self.graph.add(label, Purpose::Forward, Op::Routing(op));
    }
}

fn product() -> Formula {
    Formula::of(2, |builder, factors| vec![builder.binary(Binary::Multiply, factors[0], factors[1])])
}

fn rule(moe: &Mixture, trains: bool) -> RouterRule {
    let groups = moe.groups.map(|groups| ExpertGroups {
        count: groups.count,
        top: groups.top,
        top_two: groups.score == GroupScore::TopTwo,
    });
    let aux_loss = if let Balance::Aux { weight, .. } = moe.balance { weight } else { 0.0 };
    let [aux_loss, z_loss] = [aux_loss, moe.z_loss].map(|weight| if trains { weight as f32 } else { 0.0 });
    RouterRule {
        experts: moe.experts,
        top_k: moe.top_k,
        scores: moe.scores.as_ref().map(|scores| scores.with_slopes(1)),
        groups,
        normalize: moe.normalize,
        scale: moe.scale as f32,
        aux_loss,
        z_loss,
    }
}
