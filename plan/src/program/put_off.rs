//! In a pair, a layer's weight gradients wait until the next layer has started its first collective within a node, and run
//! beside that. A ferry has the other pass to cover it. Like `overlaps`, this follows from the operands alone.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Access, Call, Lane, Op, Phase, Routine, Stream, hoists};

/// For each base and whether it is written, all that lies between the first byte touched and the last.
type Touched = BTreeMap<(u16, bool), Range<u64>>;

fn touched(ops: &[Op]) -> Touched {
    let mut all = Touched::new();
    for (_, access, x) in ops.iter().flat_map(Op::operands).filter(|(.., x)| x.elements() > 0) {
        let end = x.offset.saturating_add(x.extent_bytes());
        let range = all.entry((x.base.0, access != Access::Read)).or_insert(x.offset..end);
        *range = range.start.min(x.offset)..range.end.max(end);
    }
    all
}

/// For each routine, what it touches if it can be put off, and what it touches up to its first op that `sends` on the side lane, with
/// the ops that are hoisted there.
pub struct PutOff(Vec<[Option<Touched>; 2]>);

impl PutOff {
    pub fn of(routines: &[Routine]) -> Self {
        let of_routine = |Routine { ops, phase, .. }: &Routine| {
            let first = (0..ops.len()).find(|&at| {
                ops[at].sends() && Lane::in_pair(ops, at) == Lane::Side || matches!(ops[at], Op::Head(_))
            });
            let whole = (*phase == Phase::WeightGradient && first.is_none()).then(|| touched(ops));
            let first = first.filter(|&at| *phase == Phase::InputGradient && ops[at].sends());
            let end = |at| hoists(ops).find(|window| window.start == at).map_or(at + 1, |window| window.end);
            [whole, first.map(|at| touched(&ops[..end(at)]))]
        };
        PutOff(routines.iter().map(of_routine).collect())
    }

    /// Whether a program's call of that index is.
    pub fn includes(&self, calls: &[Call], index: usize) -> bool {
        let [call, next, ..] = &calls[index..] else { return false };
        let ([Some(own), _], [_, Some(opening)]) =
            (&self.0[call.routine.0 as usize], &self.0[next.routine.0 as usize])
        else {
            return false;
        };
        let placed = |call: &Call, (&(base, writes), range): (&(u16, bool), &Range<u64>)| {
            let binding = call.bindings[usize::from(base)];
            (binding.offset + range.start..binding.offset + binding.span(range.end), writes)
        };
        let meets = |(a, writes): (Range<u64>, bool)| {
            let mut others = opening.iter().map(|one| placed(next, one));
            others.any(|(b, also_writes)| (writes || also_writes) && a.start < b.end && b.start < a.end)
        };
        [call.stream, next.stream] == [Stream::Compute; 2]
            && !own.iter().map(|one| placed(call, one)).any(meets)
            && calls[index..].iter().all(|later| later.after != Some(index as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::op::{Collective, CollectiveKind};
    use crate::{BaseId, Binding, DType, Group, RoutineId, Tensor};

    /// The weight gradient copies piece 0 to piece 1. The next layer's pieces lie `shift` further on.
    fn is_put_off([x, out]: [u64; 2], shift: u64, after: Option<u32>) -> bool {
        let at = |index: u64| Tensor::dense(BaseId(0), 256 * index, DType::F32, 8, 8);
        let (kind, group) = (CollectiveKind::AllToAll, Group::default());
        let routine =
            |phase, ops| Routine { name: String::new(), phase, bases: Vec::new(), ops, labels: Vec::new() };
        let next =
            vec![Op::Collective(Collective::new(kind, group, Some(at(x)), at(out))), Op::Zero { out: at(0) }];
        let routines = [
            routine(Phase::WeightGradient, vec![Op::Copy { x: at(0), out: at(1) }]),
            routine(Phase::InputGradient, next),
        ];
        let call = |routine, offset, stream, after| Call {
            routine: RoutineId(routine),
            unit: String::new(),
            bindings: vec![Binding::fixed(offset)],
            stream,
            after,
        };
        let calls = [
            call(0, 0, Stream::Compute, None),
            call(1, 256 * shift, Stream::Compute, None),
            call(1, 0, Stream::Communication, after),
        ];
        PutOff::of(&routines).includes(&calls, 0)
    }

    #[test]
    fn a_weight_gradient_passes_only_what_leaves_its_memory_alone() {
        assert!(is_put_off([0, 2], 0, None), "both only read piece 0");
        assert!(!is_put_off([2, 0], 0, None), "its operand is overwritten");
        assert!(!is_put_off([1, 2], 0, None), "its result is read");
        assert!(is_put_off([2, 0], 2, None) && !is_put_off([2, 0], 1, None), "places count, and not offsets");
        assert!(!is_put_off([0, 2], 0, Some(0)), "an exchange waits for it");
    }
}
