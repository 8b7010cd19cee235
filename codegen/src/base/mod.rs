//! What every kernel is made with.

pub mod dropout;
pub mod formula;
pub mod kernels;
