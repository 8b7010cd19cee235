//! The plan: a whole training step as data, between the compiler that writes it and the runtime that runs it.
//!
//! Each folder imports only those before it: `base`, `ops`, `program`, `verify`, `file`.

mod base;
mod file;
mod ops;
mod program;
mod verify;

pub use base::batch::{Batch, Column, Counting, Share};
pub use base::footprint::Footprint;
pub use base::mesh::{Group, MAX_RANKS, Mesh, Span};
pub use base::slice::{Extent, Run, Slice};
pub use base::tensor::{ALIGNMENT, BaseId, DType, Tensor};
pub use file::envelope::{Envelope, Layout, Offload, Precision, Recompute};
pub use file::{BODY_VERSION, FileError, MAX_FILE_BYTES, Opened, Plan};
pub use ops::codec::Codec;
pub use ops::head::{HEAD_ROW_MULTIPLE, HeadScratch, HeadSize, head_chunk_unit, head_chunks};
pub use ops::op::Op;
pub use ops::operands::Access;
pub use ops::target::{Implementation, Target, select};
pub use ops::{op, rounds, task};
pub use program::body::{
    Base, BaseRole, Binding, Body, Call, Category, ColumnPlace, Constant, Listing, Phase, Port, Ports,
    Program, Region, Routine, RoutineId, Stage, Stream,
};
pub use program::cuda;
pub use program::lanes::{Channel, Lane, forks, lends, spared_by_calls};
pub use program::overlap::{hoists, overlaps, rides};
pub use program::paging::{Move, Paging, Usage, Way};
pub use program::pairs::{Pair, pauses, turn_ends};
pub use program::put_off::PutOff;
pub use program::sampler::{Feed, Pool, Sampler, SamplerMemory};
pub use program::schedule::{Action, Flow, Schedule, Work};
pub use program::state::{
    Adapters, BUCKET_MULTIPLE, Bucket, BucketTraining, Decay, HYPER_WIDTH, HfMapping, HfTensor, Home, Hyper,
    Init, Optimizer, Parameter, Peft, Place, RateSchedule, State, Training, is_adapter, rounding_noise,
};
pub use shardwright_formula as formula;
pub use verify::{
    MAX_EXPERTS, MAX_INDEX, MAX_ROUTED_TOKENS, VIEW_ALIGNMENT, VerifyError, check_op, verify, verify_sampler,
};
