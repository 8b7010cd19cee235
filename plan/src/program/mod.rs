//! Routines, the calls that bind them to memory, and the state that they train.

pub mod body;
pub mod cuda;
pub mod lanes;
pub mod overlap;
pub mod paging;
pub mod pairs;
pub mod print;
pub mod put_off;
pub mod sampler;
pub mod schedule;
pub mod state;
