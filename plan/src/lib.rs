//! The plan: a whole training step as data, between the compiler that writes it and the runtime that runs it.

mod batch;
mod body;
pub mod cuda;
mod dropout;
mod envelope;
mod experts;
mod file;
mod fp8;
mod fp8_attention;
mod fp8_experts;
mod fp8_head;
mod head;
mod lanes;
mod latent;
mod mesh;
pub mod op;
mod operands;
mod overlap;
mod print;
pub mod rounds;
mod routing;
mod schedule;
mod slice;
mod state;
pub mod task;
mod tensor;
mod verify;

pub use batch::{Batch, Column, ColumnPlace, Share};
pub use body::{
    Base, BaseRole, Binding, Body, Call, Category, Constant, Listing, Phase, Port, Ports, Program, Region,
    Routine, RoutineId, Stage, Stream,
};
pub use envelope::{Envelope, Layout, Precision, Recompute};
pub use file::{BODY_VERSION, FileError, MAX_FILE_BYTES, Opened, Plan};
pub use head::{HEAD_ROW_MULTIPLE, HeadScratch, HeadSize, head_chunk_unit, head_chunks};
pub use lanes::{Channel, Lane, forks, spared_by_calls};
pub use mesh::{Group, MAX_RANKS, Mesh, Span};
pub use op::Op;
pub use operands::Access;
pub use overlap::overlaps;
pub use schedule::{Action, Flow, Schedule, Work};
pub use slice::{Extent, Run, Slice};
pub use state::{
    Adapters, BUCKET_MULTIPLE, Bucket, BucketTraining, Decay, HYPER_WIDTH, HfMapping, HfTensor, Home, Hyper,
    Init, Optimizer, Parameter, Peft, Place, RateSchedule, State, Training, is_adapter, rounding_noise,
};
pub use tensor::{ALIGNMENT, BaseId, DType, Tensor};
pub use verify::{MAX_EXPERTS, MAX_INDEX, MAX_ROUTED_TOKENS, VIEW_ALIGNMENT, VerifyError, check_op, verify};
