//! Shardwright compiles a training step into a static plan, and runs it.

/// Loads a plan and runs it on the CPU or on CUDA.
///
/// ```no_run
/// use shardwright::runtime::{Device, Example, ModelFolder, Plan, Trainer};
///
/// let plan = Plan::load("model.plan")?;
/// let mut trainer = Trainer::new(&plan, Device::Cpu)?;
/// trainer.load_weights(&ModelFolder::open("openai-community/gpt2")?)?;
/// let step = trainer.step(&[Example::new([464, 3290, 318, 922])])?;
/// println!("loss {}", step.pass.loss);
/// # Ok::<(), shardwright::runtime::Error>(())
/// ```
pub mod runtime {
    pub use shardwright_runtime::{
        AdapterConfig, BadRecord, BaseModel, Batch, Batches, Checkpoint, Coverage, DataCounts, DataOptions,
        DataPosition, Dataset, Decay, Device, DlTensor, Document, Error, Example, ExportOptions, ExportType,
        HeadCalls, HeadGradients, IGNORE, ModelFolder, Notice, OutputLock, Overlong, ParameterInfo, Pass,
        Projection, RateSchedule, RecordReader, Rendezvous, Result, Scores, Step, Steps, Survey, Tokenizer,
        TokenizerChanges, TopTokens, Trainer, Update, Weight, WeightStream,
    };

    pub use crate::fused_head::{FusedHead, HeadOptions};
    pub use crate::plan::Plan;
}

#[doc(hidden)]
pub use shardwright_runtime::cuda::libraries::set_python_path;

#[doc(hidden)]
pub mod bench;
#[doc(hidden)]
pub mod compiler;
mod fused_head;
#[doc(hidden)]
pub mod library;
mod plan;
#[doc(hidden)]
pub mod probe;

// The command lives here, so that the Python package holds it too. Its modules use the library by name.
extern crate self as shardwright;

mod calibrate;
mod check;
#[doc(hidden)]
pub mod command;
mod compile;
mod data;
mod data_args;
mod doctor;
mod export;
mod files;
mod folders;
mod format;
mod import;
mod inputs;
mod job;
mod machine;
mod overrides;
mod score;
mod search;
mod source;
mod teacher;
mod terminal;
mod train;
mod verify;
