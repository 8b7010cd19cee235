//! The back ends, which run a plan's programs in one rank's arena.

pub mod backend;
pub mod choice;
pub mod cpu;
pub mod cuda;
pub mod dlpack;
pub mod mirror;
pub mod routed;
pub mod staged;
pub mod watch;
