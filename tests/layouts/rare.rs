//! What few of the random layouts have, and a quick run must still meet.

use shardwright_plan::{Body, Op, Program, PutOff, hoists, rides};

use crate::generate::Random;

pub type Feature = fn(&Body) -> bool;

fn has_op(body: &Body, holds: fn(&Op) -> bool) -> bool {
    body.routines.iter().flat_map(|routine| &routine.ops).any(holds)
}

fn puts_off(body: &Body) -> bool {
    let (all, listings) = (PutOff::of(&body.routines), body.stages.iter().flat_map(|stage| &stage.programs));
    let mut backward = listings.filter(|listing| listing.program == Program::Backward);
    body.schedule.paired && backward.any(|one| (0..one.calls.len()).any(|at| all.includes(&one.calls, at)))
}

pub const FEATURES: [(&str, Feature); 7] = [
    ("put_off", puts_off),
    ("put_off_past_a_ferry", |body| puts_off(body) && has_op(body, |op| matches!(op, Op::Ferry(_)))),
    ("hoisted", |body| body.schedule.paired && body.routines.iter().any(|one| hoists(&one.ops).count() > 0)),
    ("ridden", |body| {
        body.schedule.paired
            && body.routines.iter().any(|one| (0..one.ops.len()).any(|at| rides(&one.ops, at)))
    }),
    ("grouped", |body| has_op(body, |op| matches!(op, Op::Experts(op) if op.dispatch.arrives_grouped()))),
    ("ungrouped", |body| {
        has_op(body, |op| matches!(op, Op::Experts(own) if op.sends() && !own.dispatch.arrives_grouped()))
    }),
    ("regathered", |body| has_op(body, |op| matches!(op, Op::Experts(op) if op.regathers))),
];

/// The first seed whose plan has it.
pub fn seed(has: Feature) -> u64 {
    let holds = |&seed: &u64| {
        let case = Random::new(seed).case();
        let spec = shardwright_spec::parse("random.sw", &case.source).expect("it is valid");
        has(&shardwright_planner::compile(&spec, &case.parallel).expect("it suits the model").body)
    };
    (0..2000).find(holds).expect("some random layout has it")
}
