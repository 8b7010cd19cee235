//! The ops that take a value from one layout to another. Neighbouring factors that change alike share a collective.

use shardwright_plan::Op;
use shardwright_plan::op::{Collective, CollectiveKind, Shuffle};

use super::{Factor, Layout, On, Pass, Role, span};
use crate::ir::{Axis, Home, Purpose, ValueId};

#[derive(Clone, Copy, PartialEq)]
enum Move {
    Send(CollectiveKind),
    Arrange(Shuffle),
    /// The rank's own rows.
    Keep,
}

const TOKENS: On = On::Split(Axis::Tokens);

/// Collectives move whole rows, so columns are stacked on their way to other ranks.
fn steps(role: Role, from: On, to: On) -> Option<&'static [Move]> {
    use CollectiveKind::*;
    use Move::*;
    Some(match (from, to) {
        (TOKENS, On::Replicated) if role == Role::Folded => &[Send(AllGather), Arrange(Shuffle::Unfold)],
        (TOKENS, On::Replicated) => &[Send(AllGather)],
        (TOKENS, On::Split(_)) => &[Arrange(Shuffle::Stack), Send(AllToAll)],
        (On::Split(_), TOKENS) => &[Send(AllToAll), Arrange(Shuffle::Unstack)],
        (On::Replicated, TOKENS) if role == Role::Folded => &[Arrange(Shuffle::Fold), Keep],
        (On::Replicated, TOKENS) => &[Keep],
        (On::Partial, TOKENS) => &[Send(ReduceScatter)],
        (On::Partial, On::Replicated) => &[Send(AllReduce)],
        _ => return None,
    })
}

impl Pass<'_> {
    /// `made` is the rank's part of the old `value` in layout `from`.
    pub(super) fn change(
        &mut self,
        value: ValueId,
        mut made: ValueId,
        from: &Layout,
        to: &Layout,
    ) -> Result<ValueId, String> {
        // Context-parallel ranks come to their heads only by way of their tokens.
        let takes_heads = |at: usize| matches!((self.factors[at].role, from[at], to[at]), (Role::Context(heads), On::Replicated, On::Split(axis)) if axis == heads);
        if (0..from.len()).any(takes_heads) {
            let by_token = |(factor, &on): (&Factor, _)| {
                if matches!(factor.role, Role::Tensor(_)) { on } else { TOKENS }
            };
            let between = self.factors.iter().zip(from).map(by_token).collect();
            let made = self.change(value, made, from, &between)?;
            return self.change(value, made, &between, to);
        }
        // A rank's tokens stay one run if factors give them up from the fastest, and take them from the slowest.
        let (mut order, taking): (Vec<_>, Vec<_>) =
            (0..from.len()).filter(|&at| from[at] != to[at]).partition(|&at| from[at] == TOKENS);
        order.reverse();
        order.extend(taking);
        let old = self.old;
        let name = &old.value(value).name;
        let plan = |&at: &usize| {
            let steps = steps(self.factors[at].role, from[at], to[at]);
            Ok((at, steps.ok_or_else(|| format!("`{name}` cannot go from {:?} to {:?}", from[at], to[at]))?))
        };
        let moves = order.iter().map(plan).collect::<Result<Vec<_>, String>>()?;

        let label = old.writers(value).first().map_or(name, |&id| &old.step(id).label);
        let mut layout = from.clone();
        // Tensor parallelism takes the slower part of the heads, and the faster part of the tokens.
        let order = |at: usize| {
            [from[at], to[at]].iter().all(|on| matches!(on, On::Split(_)))
                && matches!(self.factors[at].role, Role::Tensor(_))
        };
        let runs = moves.chunk_by(|a, b| a.0.abs_diff(b.0) == 1 && a.1 == b.1 && order(a.0) == order(b.0));
        for run in Vec::from_iter(runs) {
            let ranks = span(run.iter().map(|&(at, _)| &self.factors[at]));
            let before = self.local(value, &layout);
            run.iter().for_each(|&(at, _)| layout[at] = to[at]);
            let after = self.local(value, &layout);
            for (index, &step) in run[0].1.iter().enumerate() {
                let resizes_next =
                    matches!(run[0].1.get(index + 1), Some(Move::Arrange(Shuffle::Unstack) | Move::Keep));
                let suffix = match step {
                    Move::Send(kind) => kind.name().to_string(),
                    Move::Keep => "piece".into(),
                    Move::Arrange(how) => format!("{how:?}").to_lowercase(),
                };
                let shape = if resizes_next { &before } else { &after };
                let out = self.new.source(format!("{name}.{suffix}"), Home::Temporary, shape.clone());
                let op = match step {
                    Move::Send(kind) => Op::Collective(Collective::new(kind, ranks.into(), Some(made), out)),
                    Move::Keep => Op::Piece { ranks, spread: false, x: made, out },
                    Move::Arrange(how) => Op::Shuffle { how, parts: ranks.size, x: made, out },
                };
                self.new.add(label.clone(), Purpose::Forward, op);
                made = out;
            }
        }
        Ok(made)
    }
}
