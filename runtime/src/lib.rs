//! Shardwright's runtime: runs a plan on the CPU or on CUDA. Its public face is `shardwright::runtime`.

// Each back end is built as `new(body: Arc<Body>, rank: u32) -> Result<Self, DeviceError>`.
#[doc(hidden)]
pub mod backend;
mod checkpoint;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod cuda;
mod data;
mod device;
mod dlpack;
mod error;
mod example;
mod executor;
mod export;
mod folder;
mod fused_head;
mod hf_tensors;
#[doc(hidden)]
pub mod link;
mod optimizer;
mod pack;
mod paths;
mod peft;
mod plan;
#[doc(hidden)]
pub mod random;
mod ranks;
mod rendezvous;
mod rows;
mod snapshot;
mod state;
#[doc(hidden)]
pub mod synthetic;
#[doc(hidden)]
pub mod text;
mod trainer;
mod vocabulary;
mod watch;
mod weights;

pub use checkpoint::{BaseModel, Checkpoint, OutputLock};
pub use data::{
    BadRecord, Batch, Batches, Coverage, DataCounts, DataOptions, DataPosition, Dataset, Document, Overlong,
    Projection, RecordReader, Steps, Survey, Tokenizer, TokenizerChanges,
};
pub use device::Device;
pub use dlpack::DlTensor;
pub use error::{Error, Result};
pub use example::{Example, IGNORE, TopTokens};
pub use export::{ExportOptions, ExportType};
pub use folder::ModelFolder;
pub use fused_head::{HeadCalls, HeadGradients, HeadRunner, HeadWeight};
pub use paths::keep_input;
pub use peft::AdapterConfig;
pub use plan::{Language, ParameterInfo, Plan};
pub use rendezvous::Rendezvous;
pub use shardwright_plan::{Decay, RateSchedule};
pub use trainer::{Notice, Pass, Scores, Step, Trainer, Update, Weight, WeightStream};
