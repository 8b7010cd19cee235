//! Packs examples, and drives the ranks' back ends through a plan's schedule.

pub mod amaxes;
pub mod background;
pub mod executor;
pub mod fused_head;
pub mod optimizer;
pub mod pack;
pub mod ranks;
pub mod snapshot;
pub mod state;
pub mod stopwatch;
