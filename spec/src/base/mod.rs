//! Errors in a spec, and the limits on what it may ask for.

pub mod diagnostic;
pub mod limits;
