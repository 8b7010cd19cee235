//! The whole compiler in one call: the planner, then the code generator, then the verifier.

use shardwright_plan::{Envelope, Plan};
use shardwright_planner::Overrides;
use shardwright_spec::Spec;

/// Which part of the compiler refused.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Planner(#[from] shardwright_planner::Error),
    #[error(transparent)]
    Codegen(#[from] shardwright_codegen::Error),
    #[error(transparent)]
    Verifier(#[from] shardwright_plan::VerifyError),
}

pub fn compile(spec: &Spec, overrides: &Overrides) -> Result<Plan, Error> {
    finish(shardwright_planner::compile(spec, overrides)?)
}

/// A current plan from the envelope of an outdated one.
pub fn compile_envelope(envelope: &Envelope) -> Result<Plan, Error> {
    finish(shardwright_planner::compile_envelope(envelope)?)
}

fn finish(mut plan: Plan) -> Result<Plan, Error> {
    shardwright_codegen::generate(&mut plan.body)?;
    shardwright_plan::verify(&plan.body)?;
    Ok(plan)
}
