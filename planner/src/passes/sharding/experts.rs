//! Gives the routed experts their ranks. Where those span nodes, a token often chooses several experts on one. So each node that it
//! chose gets it once, from the rank of the same place in the sender's node, and returns one sum.

use shardwright_plan::op::{Collective, CollectiveKind, Experts, Ferry};
use shardwright_plan::{Op, Span};

use shardwright_spec::Mixture;

use super::Pass;
use crate::ir::{Home, Purpose, ValueId};
use crate::target::nodes::visited_share;

impl Pass<'_> {
    pub(super) fn add_experts(&mut self, label: &str, moe: &Mixture, mut op: Experts<ValueId>) {
        let (size, sharing) = (self.experts.0.size * self.experts.1.size, self.experts.1.size);
        let nodes = self.context.expert_nodes(moe);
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
        let gather = |at: usize| {
            let (kind, group) = (CollectiveKind::AllGather, nodes.into());
            Op::Collective(Collective::new(kind, group, Some(own[at]), all[at]))
        };
        let [saved, scratch, returning] =
            ["routes", "wires", "wires"].map(|name| self.new.like(op.scratch, name));
        let there = Ferry {
            nodes,
            experts: op.dispatch.experts,
            share: visited_share(moe, nodes.size) as f32,
            pads: false,
            back: false,
            format: None,
            choices: Some(op.choices),
            saved,
            scratch,
            x: own[0],
            out: all[0],
        };
        let back = Ferry { back: true, choices: None, scratch: returning, x: all[3], out: own[3], ..there };
        for op in [gather(1), gather(2), Op::Ferry(there), Op::Experts(op), Op::Ferry(back)] {
            self.new.add(label, Purpose::Forward, op);
        }
    }
}
