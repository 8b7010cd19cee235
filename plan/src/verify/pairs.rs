//! A forward pass and a backward pass that run together have short-lived memory of their own.

use std::ops::Range;

use super::calls::routine;
use super::stage::region_of;
use super::{Checked, ensure};
use crate::{Body, Category, Op, Program, Stage};

pub fn check(body: &Body, stage: &Stage) -> Checked {
    if !body.schedule.paired {
        return Ok(());
    }
    ensure!(!body.schedule.zero_bubble && stage.host_bytes() == 0, "its passes are paired, and cannot be");
    let mut ops = body.routines.iter().flat_map(|routine| &routine.ops);
    ensure!(
        !ops.any(|op| matches!(op, Op::Collective(op) if op.chunks > 1)),
        "its passes are paired, and a collective has chunks"
    );
    let used = |program| {
        let listings = stage.programs.iter().filter(|listing| listing.program == program);
        let bases = listings.flat_map(|listing| &listing.calls).flat_map(|call| {
            let bases = routine(body, call).bases.iter().zip(&call.bindings);
            bases.map(|(base, at)| at.offset..at.offset + at.span(base.bytes))
        });
        let is_shared = |range: &Range<u64>| {
            !range.is_empty()
                && region_of(stage, range.start, 1, &[Category::Scratch, Category::Gathered]).is_ok()
        };
        let mut ranges: Vec<_> = bases.filter(is_shared).collect();
        ranges.sort_by_key(|range| range.start);
        ranges
    };
    let mut sides = [Program::Forward, Program::Backward].map(|program| used(program).into_iter().peekable());
    while let [Some(forward), Some(backward)] = sides.each_mut().map(|side| side.peek().cloned()) {
        let apart = forward.end <= backward.start || backward.end <= forward.start;
        ensure!(
            apart,
            "a forward and a backward pass run together, and both use byte {}",
            forward.start.max(backward.start)
        );
        sides[usize::from(backward.end <= forward.start)].next();
    }
    Ok(())
}
