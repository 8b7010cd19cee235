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

fn windows(ops: &[Op], starts: fn(&Op) -> bool) -> impl Iterator<Item = Range<usize>> {
    ops.iter().enumerate().filter(move |(_, op)| starts(op)).filter_map(|(start, first)| {
        let free = ops[start + 1..].iter().take_while(|op| !must_wait(op, first)).count();
        (free > 0).then(|| start..start + 1 + free)
    })
}

/// Operands in different bases never alias.
fn must_wait(op: &Op, collective: &Op) -> bool {
    let moved = collective.operands();
    matches!(op, Op::Collective(_) | Op::Experts(_) | Op::Ferry(_) | Op::Head(_))
        || op.operands().into_iter().any(|(_, access, tensor)| {
            moved.iter().any(|&(_, other_access, other)| {
                (access, other_access) != (Access::Read, Access::Read)
                    && tensor.base == other.base
                    && Footprint::of(0, tensor).overlaps(&Footprint::of(0, other))
            })
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::op::{Collective, CollectiveKind};
    use crate::{BaseId, DType, Group, Tensor};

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
}
