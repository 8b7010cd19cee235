//! Joins the compiler to the runtime, which know nothing of each other.

mod compiler;
mod plan;
mod standalone;

pub use compiler::{Error, compile, compile_envelope, compile_sampler};
pub use plan::Plan;
pub use standalone::Standalone;
