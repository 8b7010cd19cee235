//! What a plan costs in time, traffic and memory outside the arena.

pub mod op;
pub mod reserve;
pub mod time;
pub mod traffic;
