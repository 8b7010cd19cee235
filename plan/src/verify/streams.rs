//! Two calls on different streams that touch the same bytes, one of them writing, are ordered through `after`. Running a
//! program's calls in the order of their list therefore gives the same results, which the later checks rely on.

use std::collections::BTreeMap;
use std::ops::Range;

use super::calls::routine;
use super::{Checked, Within, ensure};
use crate::{Access, Body, Call, Listing, Op, Routine, Stage, Stream};

/// For each base, the bytes from the first that a routine reads to the last, and the same for writes.
pub struct Reach(Vec<[Range<u64>; 2]>);

impl Reach {
    pub fn of(routine: &Routine) -> Self {
        let mut bases = vec![[0..0, 0..0]; routine.bases.len()];
        for (_, access, tensor) in routine.ops.iter().flat_map(Op::operands) {
            let range = &mut bases[usize::from(tensor.base.0)][usize::from(access != Access::Read)];
            let start = if range.end == 0 { tensor.offset } else { range.start.min(tensor.offset) };
            *range = start..range.end.max(tensor.offset + tensor.extent_bytes());
        }
        Reach(bases)
    }

    /// What a call touches on any rank, and whether it writes that.
    fn of_call<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = (Range<u64>, bool)> + 'a {
        self.0.iter().zip(&call.bindings).flat_map(|(ranges, binding)| {
            let last = binding.piece.map_or(0, |(ranks, bytes)| u64::from(ranks.size - 1) * bytes);
            let used = ranges.iter().zip([false, true]).filter(|(range, _)| !range.is_empty());
            used.map(move |(range, writes)| {
                (binding.offset + range.start..binding.offset + last + range.end, writes)
            })
        })
    }
}

/// Disjoint ranges by their start: each one's end, and the last call to touch it.
#[derive(Default)]
struct Touched(BTreeMap<u64, (u64, u32)>);

impl Touched {
    fn overlapping(&self, range: &Range<u64>) -> Option<(u64, u64, u32)> {
        let (&start, &(end, call)) = self.0.range(..range.end).next_back()?;
        (end > range.start).then_some((start, end, call))
    }

    fn insert(&mut self, range: Range<u64>, call: u32) {
        while let Some((start, end, earlier)) = self.overlapping(&range) {
            self.0.remove(&start);
            let sides =
                [(start, range.start), (range.end, end)].into_iter().filter(|(start, end)| start < end);
            self.0.extend(sides.map(|(start, end)| (start, (end, earlier))));
        }
        self.0.insert(range.start, (range.end, call));
    }

    /// A call later than `ended` that touched the range. Those that have ended are forgotten.
    fn running(&mut self, range: &Range<u64>, ended: Option<u32>) -> Option<u32> {
        loop {
            let (start, _, call) = self.overlapping(range)?;
            if Some(call) > ended {
                return Some(call);
            }
            self.0.remove(&start);
        }
    }
}

pub fn check(body: &Body, stage: &Stage, reaches: &[Reach]) -> Checked {
    for Listing { program, calls, .. } in &stage.programs {
        // By stream: what it has read and written, and the last call of the other that it has waited for.
        let (mut touched, mut ended) = (<[[Touched; 2]; 2]>::default(), [None; 2]);
        let alone = calls.iter().all(|call| call.stream == Stream::Compute);
        for (index, call) in (0..).zip(calls) {
            let mut check = || {
                let (own, other) = if call.stream == Stream::Compute { (0, 1) } else { (1, 0) };
                if let Some(after) = call.after {
                    let sound = after < index && calls[after as usize].stream != call.stream;
                    ensure!(sound, "call {after} is not an earlier one on the other stream");
                }
                if alone {
                    return Ok(());
                }
                let has_gemm = || {
                    routine(body, call).ops.iter().any(|op| {
                        matches!(
                            op,
                            Op::Matmul(_) | Op::GatedMatmul { .. } | Op::GatedMatmulGrad { .. } | Op::Head(_)
                        )
                    })
                };
                ensure!(
                    call.stream == Stream::Compute || !has_gemm(),
                    "a GEMM is on the communication stream"
                );
                ended[own] = ended[own].max(call.after);
                for (range, writes) in reaches[call.routine.0 as usize].of_call(call) {
                    let conflicts = &mut touched[other][usize::from(!writes)..];
                    if let Some(rival) =
                        conflicts.iter_mut().find_map(|touched| touched.running(&range, ended[own]))
                    {
                        return Err(format!(
                            "it races for bytes {range:?} with call {rival}, of {}",
                            calls[rival as usize].unit
                        ));
                    }
                    touched[own][usize::from(writes)].insert(range, index);
                }
                Ok(())
            };
            check().within(format_args!("program {program}: {}", call.unit))?;
        }
    }
    Ok(())
}
