//! Shardwright's runtime: runs a plan on the CPU or on CUDA. Its public face is `shardwright::runtime`.
//!
//! A folder imports only those before it: `base`, `job`, `device`, `files`, `data`, `execute`, `weights`, `trainer`,
//! `generate`.

mod base;
mod data;
mod device;
mod execute;
mod files;
mod generate;
mod job;
mod trainer;
mod weights;

pub use base::error::{Error, Result};
pub use base::example::{Example, IGNORE, LIBRARY_COLUMNS, TopTokens};
pub use base::paths::keep_input;
pub use base::plan::{Language, ParameterInfo, Plan, PlanInternals};
pub use base::report::{Notice, Pass, Scores, Step, Update};
pub use base::{cache, host_memory, random, synthetic, text};
pub use data::{
    BadRecord, Batch, Batches, Coverage, DataCounts, DataOptions, DataPosition, Dataset, Document, Overlong,
    Projection, RecordReader, Steps, Survey, Tokenizer, TokenizerChanges,
};
pub use device::choice::Device;
pub use device::dlpack::DlTensor;
pub use device::{backend, cpu, cuda};
pub use execute::fused_head::{HeadCalls, HeadGradients, HeadRunner, HeadWeight};
pub use execute::stopwatch::Stopwatch;
pub use files::folder::ModelFolder;
pub use files::lock::OutputLock;
pub use generate::{Drawn, Sample, Sampler, SamplerInternals, Sampling, StopReason};
pub use job::link;
pub use job::rendezvous::Rendezvous;
pub use shardwright_plan::{Decay, RateSchedule};
pub use trainer::{
    ChosenExperts, OptimizerState, TrainedWeights, Trainer, TrainerInternals, Weight, WeightStream,
};
pub use weights::checkpoint::{BaseModel, Checkpoint, CheckpointInternals};
pub use weights::export::{ExportOptions, ExportType};
pub use weights::peft::AdapterConfig;
