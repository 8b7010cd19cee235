//! Shardwright's planner: a model description to a static training step.
//!
//! Each folder imports only those before it: `base`, `target`, `layout`, `model`, `ir`, `cost`, `passes`, `assemble`,
//! `report`, `megatron`, `search`, `compile`.

mod assemble;
mod base;
mod compile;
mod cost;
mod ir;
mod layout;
pub mod megatron;
mod model;
mod passes;
mod report;
mod search;
mod target;

/// GPU profiles.
pub mod gpu {
    pub use crate::cost::reserve::{communicator_bytes, reserve_bytes};
    pub use crate::target::gpu::*;
}

pub use base::bytes::human as human_bytes;
pub use base::error::Error;
pub use compile::{
    compile, compile_envelope, compile_sampler, explain_fully, graphviz, layout_name, print_passes, refit,
    sampler_bytes,
};
pub use cost::op::{Cost, cost, sent_bytes};
pub use cost::time::Prices;
pub use cost::traffic::Traffic;
pub use layout::{ComputeChoice, Field, Overrides};
pub use model::task::{head_loss, rule as head_rule};
pub use passes::Printed;
pub use passes::head::head_chunk_rows;
pub use report::{
    Axis, Estimate, FusionUse, Launch, LossReach, MemoryUse, OpKindTime, OpReport, PlaceTypes, Report,
    RoutineReport, StageReport, explain, explain_parts, html, measured_trace, precision_map, predicted_trace,
};
pub use search::{Candidate, Ranking, Rival, search};
pub use target::samples::Kernel;
pub use target::shapes::Shape;

use assemble::draft::{CompileCache, Draft};
use layout::context::Context;
