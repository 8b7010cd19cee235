//! Errors, arithmetic on sizes, and results that threads share.

pub mod bytes;
pub mod error;
pub mod memo;
