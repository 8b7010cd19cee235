//! The verifier, which runs when a plan is compiled and again when it is loaded. Once a body passes, no op leaves its
//! memory, every index in it is valid, and no rank waits for another for ever. Each check may rely on those before it.
//!
//! The text of a CUDA kernel is beyond it: a plan is a program, and its kernels are trusted as one.

mod buckets;
mod calls;
mod collectives;
mod decode;
mod flow;
mod fp8;
mod heads;
mod launches;
mod maps;
mod mixtures;
mod muon;
mod pairs;
mod pipeline;
mod ranks;
mod recurrent;
mod routine;
mod sampler;
mod shapes;
mod stage;
mod state;
mod streams;
mod sums;
mod update;

use std::fmt::Display;

use crate::{Body, MAX_RANKS, Op, Sampler, Stage};

/// The most tokens in a micro-batch, or rows in a table: the batch's columns are `i32`.
pub const MAX_INDEX: u64 = i32::MAX as u64;
/// A router's counts are F32, which holds whole numbers exactly up to here.
pub const MAX_ROUTED_TOKENS: u64 = 1 << 24;
/// A thread of the router holds a key for each.
pub const MAX_EXPERTS: u64 = 4096;
/// Every operand and each of its rows starts at a multiple of this many bytes, dense rows aside.
pub const VIEW_ALIGNMENT: u64 = 16;

/// The most parts, stages times chunks, of a pipeline. Checking the schedule costs their square.
const MAX_PARTS: u64 = 512;
/// The most ops in all programs, with a routine's counted at each call, since that is how they are checked.
const MAX_STEPS: usize = 1 << 22;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plan is invalid: {0}")]
pub struct VerifyError(String);

/// The error says where, from the outside in, and then what is wrong.
type Checked<T = ()> = Result<T, String>;

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+));
        }
    };
}
use ensure;

trait Within<T> {
    fn within(self, place: impl Display) -> Checked<T>;
}

impl<T> Within<T> for Checked<T> {
    fn within(self, place: impl Display) -> Checked<T> {
        self.map_err(|problem| format!("{place}: {problem}"))
    }
}

pub fn verify(body: &Body) -> Result<(), VerifyError> {
    check_body(body).map_err(VerifyError)
}

/// Of a sampler that was made from a body which has passed.
pub fn verify_sampler(sampler: &Sampler) -> Result<(), VerifyError> {
    sampler::check(sampler).within("the sampler").map_err(VerifyError)
}

/// Checks the shapes and types of one op's operands against its contract.
pub fn check_op(op: &Op) -> Result<(), VerifyError> {
    shapes::check(op).within(op.name()).map_err(VerifyError)
}

fn check_body(body: &Body) -> Checked {
    check_sizes(body)?;
    heads::check_task(body)?;
    for routine in &body.routines {
        routine::check(&body.mesh, routine).within(format_args!("routine {}", routine.name))?;
    }
    launches::check(body).within("CUDA table")?;
    state::check_table(body)?;
    let residents = state::residents(body);
    let reaches: Vec<_> = body.routines.iter().map(streams::Reach::of).collect();
    for_each_stage(body, |index, stage| {
        stage::check(body, index, stage)?;
        pipeline::check_ports(body, stage)?;
        state::check_places(body, index, stage, &residents[index as usize])?;
        calls::check(body, index, stage)?;
        pairs::check(body, stage)?;
        streams::check(body, stage, &reaches)
    })?;
    pipeline::check(body).within("the pipeline")?;
    collectives::check(body)?;
    let budget = flow::Budget::default();
    mixtures::routers(body)?;
    fp8::delayed(body)?;
    for_each_stage(body, |index, stage| {
        let (residents, events) = (&residents[index as usize], buckets::check(body, stage)?);
        update::check(body, stage, residents)?;
        sums::check(body, index, stage, residents, &events)?;
        flow::check(body, index, stage, &budget)
    })
}

fn for_each_stage(body: &Body, check: impl Fn(u32, &Stage) -> Checked) -> Checked {
    (0..)
        .zip(&body.stages)
        .try_for_each(|(index, stage)| check(index, stage).within(format_args!("stage {index}")))
}

fn check_sizes(body: &Body) -> Checked {
    let (mesh, batch, stages) = (&body.mesh, &body.batch, body.stages.len());
    ensure!(mesh.ranks() > 0, "the mesh has an axis of size 0");
    ensure!(mesh.ranks() <= MAX_RANKS, "the mesh has over {MAX_RANKS} ranks");
    ensure!(stages == mesh.pp as usize, "there are {stages} stages, and pp is {}", mesh.pp);
    let parts = u64::from(mesh.pp) * u64::from(body.schedule.chunks);
    ensure!((1..=MAX_PARTS).contains(&parts), "the pipeline has {parts} parts; it can have 1 to {MAX_PARTS}");
    let calls = body.stages.iter().flat_map(|stage| &stage.programs).flat_map(|listing| &listing.calls);
    let steps: usize = calls
        .filter_map(|call| body.routines.get(call.routine.0 as usize))
        .map(|routine| routine.ops.len())
        .sum();
    ensure!(steps <= MAX_STEPS, "the programs run {steps} ops; they can run {MAX_STEPS}");
    let sizes = [
        ("rows in a chunk", body.chunk_rows.unwrap_or(1)),
        ("tokens in a micro-batch", batch.seq.saturating_mul(batch.micro_batch)),
        ("rows in a step", batch.global_batch),
        ("tokens in the vocabulary", batch.vocab),
    ];
    for (name, size) in sizes {
        ensure!((1..=MAX_INDEX).contains(&size), "there are {size} {name}; there can be 1 to {MAX_INDEX}");
    }
    Ok(())
}
