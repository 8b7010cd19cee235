//! Which of a routine's collectives run beside its computing. It follows from the operands alone, so that no plan can
//! ask for an overlap that races.

use std::ops::Range;

use crate::base::footprint::Footprint;
use crate::{Access, Op};

/// For each collective that has work to hide under: its own index, up to that of the first op that must wait for it.
/// That op touches its memory, or talks to other ranks itself; so the ranges are disjoint.
pub fn overlaps(ops: &[Op]) -> impl Iterator<Item = Range<usize>> {
    windows(ops, |op| matches!(op, Op::Collective(_)))
}

/// The same for ops that route rows. In a pair, the ops after one run while its first rows travel, as a shared expert's do.
pub fn hoists(ops: &[Op]) -> impl Iterator<Item = Range<usize>> {
    windows(ops, |op| op.sends() && !matches!(op, Op::Collective(_)))
        .filter(|window| ops[window.start + 1..window.end].iter().any(Op::is_long))
}

/// Whether an op is a collective that, in a pair, goes ahead of the ferry after it and on its lane, as the router's weights do. It ends no
/// turn, since the wait for the ferry is one for both.
pub fn rides(ops: &[Op], at: usize) -> bool {
    matches!(&ops[at..], [own @ Op::Collective(one), next @ Op::Ferry(ferry), ..]
        if one.group == ferry.nodes.into() && !clash(own, next))
}

fn windows(ops: &[Op], starts: fn(&Op) -> bool) -> impl Iterator<Item = Range<usize>> {
    (0..ops.len()).filter(move |&start| starts(&ops[start])).filter_map(|start| {
        let under_way = &ops[start.checked_sub(1).filter(|&at| rides(ops, at)).unwrap_or(start)..=start];
        let is_free = |op: &&Op| {
            !matches!(op, Op::Collective(_) | Op::Experts(_) | Op::Ferry(_) | Op::Head(_))
                && !under_way.iter().any(|other| clash(op, other))
        };
        let free = ops[start + 1..].iter().take_while(is_free).count();
        (free > 0).then(|| start..start + 1 + free)
    })
}

/// Whether one writes memory that the other touches. Operands in different bases never alias.
fn clash(op: &Op, other: &Op) -> bool {
    let others = other.operands();
    op.operands().into_iter().any(|(_, access, tensor)| {
        others.iter().any(|&(_, other_access, other)| {
            (access, other_access) != (Access::Read, Access::Read)
                && tensor.base == other.base
                && Footprint::of(0, tensor).overlaps(&Footprint::of(0, other))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::op::{Collective, CollectiveKind, Ferry};
    use crate::{BaseId, DType, Group, Span, Tensor};

    #[test]
    fn a_collective_runs_until_an_op_needs_its_memory() {
        let at = |index: u64| Tensor::dense(BaseId(0), 256 * index, DType::F32, 8, 8);
        let copy = |x, out| Op::Copy { x: at(x), out: at(out) };
        let (kind, group) = (CollectiveKind::AllToAll, Group::default());
        let exchange = Op::Collective(Collective::new(kind, group, Some(at(0)), at(1)));
        let end = |last: Op| overlaps(&[exchange.clone(), copy(2, 3), last]).map(|ops| ops.end).next();
        assert_eq!(end(copy(0, 2)), Some(3), "both only read the input");
        assert_eq!(end(copy(2, 0)), Some(2), "the input is overwritten");
        assert_eq!(end(copy(1, 2)), Some(2), "the result is read");
        assert_eq!(end(copy(2, 1)), Some(2), "the result is overwritten");
        assert_eq!(end(exchange.clone()), Some(2));
        assert_eq!(overlaps(&[exchange, copy(1, 2), copy(3, 4)]).count(), 0);
    }

    #[test]
    fn a_rider_is_under_way_until_its_ferry_has_arrived() {
        let (at, nodes) =
            (|index: u64| Tensor::dense(BaseId(0), 256 * index, DType::F32, 8, 8), Span::new(8, 2));
        let gather = |group: Span, out| {
            Op::Collective(Collective::new(CollectiveKind::AllGather, group.into(), Some(at(0)), at(out)))
        };
        let [saved, scratch, x, out] = [2, 3, 4, 5].map(at);
        let (experts, share, pads, back, format, choices) = (4, 0.5, false, false, None, None);
        let ferry =
            Op::Ferry(Ferry { nodes, experts, share, pads, back, format, choices, saved, scratch, x, out });
        assert!(rides(&[gather(nodes, 1), ferry.clone()], 0));
        assert!(!rides(&[gather(nodes, 4), ferry.clone()], 0), "the ferry reads its result");
        assert!(!rides(&[gather(Span::new(1, 2), 1), ferry.clone()], 0), "it is among other ranks");
        let copy = |x, out| Op::Copy { x: at(x), out: at(out) };
        let ops = [gather(nodes, 1), ferry, copy(0, 6), copy(1, 7)];
        assert!(windows(&ops, |op| matches!(op, Op::Ferry(_))).eq(Some(1..3)));
    }
}
