//! Renders CUDA C++ for the implementation that `select` gives each op of a plan.
//! Each primitive has a folder, with its templates beside its Rust.
//!
//! Only numbers and names of our own reach
//! the source, never text from a spec.

mod attention;
mod base;
mod elementwise;
mod experts;
mod fp8;
mod gemm;
mod head;
mod lower;
mod norm;
mod optimizer;
mod recurrent;

use shardwright_plan::{Body, Target};

use crate::base::kernels;
pub use base::kernels::Error;

/// Fills in the kernels and launches of `body.cuda`, for the compute capability that it names.
pub fn generate(body: &mut Body) -> Result<(), Error> {
    let (target, seq, deterministic) =
        (Target::of(body.cuda.capability), body.batch.seq, body.cuda.deterministic);
    let mut kernels = kernels::Kernels::new()?;
    let mut routines = Vec::new();
    for routine in &body.routines {
        let mut lowerings = Vec::new();
        for (op, label) in routine.ops.iter().zip(&routine.labels) {
            lowerings.push(
                lower::lower(op, kernels::Setting { target, seq, deterministic }, &mut kernels).map_err(
                    |error| match error {
                        Error::Unsupported { reason, .. } => {
                            Error::Unsupported { label: label.clone(), reason }
                        }
                        other @ Error::Template(_) => other,
                    },
                )?,
            );
        }
        routines.push(lowerings);
    }
    body.cuda.prelude = kernels::PRELUDE.into();
    body.cuda.kernels = kernels.finish();
    body.cuda.routines = routines;
    Ok(())
}
