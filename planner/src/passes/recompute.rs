//! Trades time for memory: the backward pass reads fresh copies of forward results, which then need not be saved.

use std::collections::BTreeMap;

use shardwright_plan::op::{Collective, CollectiveKind, Shuffle};
use shardwright_plan::{Access, Op, Recompute};

use crate::ir::{Axis, Graph, OpId, Purpose, ValueId};

/// Whatever the policy, with `regather` what was gathered from other ranks is gathered again rather than saved.
pub fn recompute(graph: &mut Graph, policy: Recompute, regather: bool) {
    let mut pass = Pass { graph, policy, regather, copies: BTreeMap::new() };
    for id in pass.graph.ops() {
        if pass.graph.step(id).purpose == Purpose::Backward {
            let old = pass.graph.op(id);
            let op =
                old.map(|_, access, &value| if access == Access::Read { pass.restore(value) } else { value });
            if op != old {
                pass.graph.replace(id, op);
            }
        }
    }
}

struct Pass<'a> {
    graph: &'a mut Graph,
    policy: Recompute,
    regather: bool,
    copies: BTreeMap<ValueId, ValueId>,
}

impl Pass<'_> {
    /// The value that the backward pass reads in place of `value`.
    fn restore(&mut self, value: ValueId) -> ValueId {
        if let Some(id) = self.repeated_origin(value).filter(|_| !self.copies.contains_key(&value)) {
            let op = self.graph.op(id).map(|_, access, &operand| match access {
                Access::Read => self.restore(operand),
                Access::Write | Access::Update | Access::Scratch => self.copy(operand),
            });
            let label = format!("{} (again)", self.graph.step(id).label);
            self.graph.add(label, Purpose::Recompute, op);
        }
        self.copies.get(&value).copied().unwrap_or(value)
    }

    fn copy(&mut self, value: ValueId) -> ValueId {
        let copy = self.graph.like(value, format!("{}*", self.graph.value(value).name));
        let parts: Vec<_> = self.graph.parts(value).into_iter().map(|part| self.copy(part)).collect();
        self.graph.split(copy, &parts);
        self.copies.insert(value, copy);
        copy
    }

    /// The forward op that gives `value`, if the policy runs it again.
    fn repeated_origin(&self, value: ValueId) -> Option<OpId> {
        // A value whose parts several ops write is saved.
        let is_joined = self.graph.writers(value).is_empty() && !self.graph.parts(value).is_empty();
        self.graph.origins(value).first().copied().filter(|&id| {
            !is_joined
                && self.graph.step(id).purpose == Purpose::Forward
                && match self.policy {
                    Recompute::None => self.regathers(id),
                    Recompute::Selective => self.regathers(id) || self.is_cheap(id),
                    Recompute::Most => self.regathers(id) || self.is_cheap(id) || self.leads_in(id),
                    Recompute::Full => true,
                }
        })
    }

    fn regathers(&self, id: OpId) -> bool {
        // What the experts gather has crossed the network.
        let routes = |value| {
            self.graph.readers(value).into_iter().any(|id| matches!(self.graph.peek(id), Op::Experts(_)))
        };
        self.regather
            && match self.graph.peek(id) {
                Op::Collective(Collective { kind: CollectiveKind::AllGather, out, .. }) => !routes(*out),
                // Attention saves its result with the halo.
                Op::Splice(op) => op.splits,
                op => matches!(op, Op::Shuffle { how: Shuffle::Unfold, .. }),
            }
    }

    /// Whether it is a product, or joins products, that does not return to the residual stream.
    fn leads_in(&self, id: OpId) -> bool {
        let op = self.graph.peek(id);
        let returns = |&(_, access, &value): &(_, Access, &ValueId)| {
            access != Access::Read && self.graph.shape(value).has(Axis::Hidden)
        };
        let is_product = matches!(op, Op::Matmul(_) | Op::GatedMatmul { .. });
        let joins = matches!(op, Op::Add { .. } | Op::Scale { .. } | Op::Columns { .. } | Op::LatentHeads(_));
        (is_product || joins) && !op.operands().iter().any(returns)
    }

    fn is_cheap(&self, id: OpId) -> bool {
        match self.graph.peek(id) {
            Op::Norm(norm) => norm.addend.is_none(),
            Op::Map(_)
            | Op::Copy { .. }
            | Op::Dropout { .. }
            | Op::Convolve(_)
            | Op::Splice(_)
            | Op::Frame(_) => true,
            // A plain rotation overwrites its input, which no gradient reads. Repeating it would save nothing.
            Op::Rope(rope) => rope.norm.is_some() || self.repeated_origin(rope.x).is_some(),
            // A sum follows a GEMM and takes the place of its result.
            Op::Add { .. }
            | Op::Collective(_)
            | Op::Shuffle { .. }
            | Op::Routing(_)
            | Op::Fp8(_)
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::LatentHeads(_)
            | Op::Delta(_)
            | Op::Relay(_)
            | Op::Ferry(_)
            | Op::Decode(_)
            | Op::Experts(_)
            | Op::Piece { .. }
            | Op::Matmul(_)
            | Op::GatedMatmul { .. }
            | Op::Attention(_)
            | Op::Embed { .. }
            | Op::Head(_)
            | Op::Zero { .. }
            | Op::ColumnSum { .. }
            | Op::EmbedGrad { .. }
            | Op::NormGrad(_)
            | Op::RopeGrad(_)
            | Op::AttentionGrad(_)
            | Op::GatedMatmulGrad { .. }
            | Op::Dequantize { .. }
            | Op::SumSquares { .. }
            | Op::ClipScale { .. }
            | Op::Muon(_)
            | Op::AdamW(_) => false,
        }
    }
}
