//! The `shardwright` binary from end to end, on tiny models and with no network.

mod adapters;
mod compile;
mod critics;
mod data;
mod distillation;
mod documents;
mod dropout;
mod editing;
mod fp8;
mod fuzz;
mod interruptions;
mod jobs;
mod loss;
mod models;
mod mtp;
mod policies;
mod ranks;
mod released;
mod rollouts;
mod runs;
mod saved_input;
mod search;
mod sources;
mod support;
mod train;
mod verify;
