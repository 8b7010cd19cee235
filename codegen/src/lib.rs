//! Renders CUDA C++ for the implementation that `select` gives each op of a plan.
//! Each primitive has a folder, with its templates beside its Rust.
//!
//! Only numbers and names of our own reach
//! the source, never text from a spec.

mod attention;
mod base;
mod decode;
mod elementwise;
mod experts;
mod fp8;
mod gemm;
mod head;
mod lower;
mod norm;
mod optimizer;
mod recurrent;

use shardwright_plan::cuda::Lowering;
use shardwright_plan::{Body, Op, Routine, Target};

use crate::base::kernels::{self, Kernels, Setting};
pub use base::kernels::Error;

/// Fills in the kernels and launches of `body.cuda`, for the compute capability that it names.
pub fn generate(body: &mut Body) -> Result<(), Error> {
    body.cuda.prelude = kernels::PRELUDE.into();
    (body.cuda.kernels, body.cuda.routines) = Default::default();
    extend(body, |_, op, setting, kernels| lower::lower(op, setting, kernels))
}

/// Adds those of a sampler's routines, which follow the plan's own.
pub fn generate_sampler(body: &mut Body) -> Result<(), Error> {
    extend(body, |routine, op, setting, kernels| {
        kernels.chains = setting.target.wgmma;
        decode::lower(routine, op, setting.target, kernels)?
            .map_or_else(|| lower::lower(op, setting, kernels), Ok)
    })
}

fn extend(
    body: &mut Body,
    lower: fn(&Routine, &Op, Setting, &mut Kernels) -> Result<Lowering, Error>,
) -> Result<(), Error> {
    let (target, seq, deterministic) =
        (Target::of(body.cuda.capability), body.batch.seq, body.cuda.deterministic);
    let mut kernels = Kernels::after(std::mem::take(&mut body.cuda.kernels));
    let lending = body.lending_ops();
    for (index, routine) in body.routines.iter().enumerate().skip(body.cuda.routines.len()) {
        let lowering = |(at, (op, label)): (usize, (&Op, &String))| {
            lower(
                routine,
                op,
                Setting { target, seq, deterministic, lends: lending.contains(&(index, at)) },
                &mut kernels,
            )
            .map_err(|error| match error {
                Error::Unsupported { reason, .. } => Error::Unsupported { label: label.clone(), reason },
                other @ Error::Template(_) => other,
            })
        };
        body.cuda.routines.push(
            routine.ops.iter().zip(&routine.labels).enumerate().map(lowering).collect::<Result<_, _>>()?,
        );
    }
    body.cuda.kernels = kernels.finish();
    Ok(())
}
