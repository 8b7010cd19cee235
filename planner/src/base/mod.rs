//! Errors, and arithmetic on sizes.

pub mod bytes;
pub mod error;
