//! A model and its role, as the passes take them.

pub mod task;
pub mod units;
