//! Gives the routed experts their ranks. Where those span a few nodes, a token chooses experts on nearly all of them. So each
//! node gets it once, from the rank of the same place in the sender's node, and returns one sum.

use shardwright_plan::op::{Collective, CollectiveKind, Experts};
use shardwright_plan::{Op, Span};

use super::Pass;
use crate::ir::{Home, Purpose, ValueId};

impl Pass<'_> {
    pub(super) fn add_experts(&mut self, label: &str, mut op: Experts<ValueId>) {
        let (size, sharing) = (self.experts.0.size * self.experts.1.size, self.experts.1.size);
        let nodes = self.context.expert_nodes(op.dispatch.top_k);
        let dispatch = &mut op.dispatch;
        (dispatch.ranks, dispatch.sharing, dispatch.nodes) =
            (Span::new(1, size / nodes.size), sharing, nodes);
        dispatch.experts /= u64::from(nodes.size);
        if nodes.is_one() {
            self.new.add(label, Purpose::Forward, Op::Experts(op));
            return;
        }
        let own = [op.x, op.choices, op.weights, op.out];
        let all = own.map(|value| {
            let (name, mut shape) =
                (format!("{}.nodes", self.new.value(value).name), self.new.shape(value).clone());
            shape.rows[0].size *= u64::from(nodes.size);
            self.new.source(name, Home::Temporary, shape)
        });
        [op.x, op.choices, op.weights, op.out] = all;
        let send = |kind, x, out| Op::Collective(Collective { kind, group: nodes.into(), x: Some(x), out });
        let gathers = [0, 1, 2].map(|at| send(CollectiveKind::AllGather, own[at], all[at]));
        for op in
            gathers.into_iter().chain([Op::Experts(op), send(CollectiveKind::ReduceScatter, all[3], own[3])])
        {
            self.new.add(label, Purpose::Forward, op);
        }
    }
}
