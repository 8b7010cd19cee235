//! The whole compiler in one call: the planner, then the code generator, then the verifier.

use shardwright_plan::{Body, Envelope, Plan, Sampler};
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
pub fn migrate(envelope: &Envelope) -> Result<Plan, Error> {
    compile_envelope(&shardwright_planner::refit(envelope)?)
}

/// With every choice as it was made.
pub fn compile_envelope(envelope: &Envelope) -> Result<Plan, Error> {
    finish(shardwright_planner::compile_envelope(envelope)?)
}

/// Generation over a plan's arena.
pub fn compile_sampler(envelope: &Envelope, body: &Body) -> Result<Sampler, Error> {
    let mut sampler = shardwright_planner::compile_sampler(envelope, body)?;
    shardwright_codegen::generate_sampler(&mut sampler.body)?;
    shardwright_plan::verify_sampler(&sampler)?;
    Ok(sampler)
}

fn finish(mut plan: Plan) -> Result<Plan, Error> {
    shardwright_codegen::generate(&mut plan.body)?;
    shardwright_plan::verify(&plan.body)?;
    Ok(plan)
}
