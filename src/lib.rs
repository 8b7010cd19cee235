//! Shardwright compiles a training step into a static plan, and runs it.

mod fused_head;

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
    pub use shardwright_driver::Plan;
    pub use shardwright_runtime::{
        AdapterConfig, BadRecord, BaseModel, Batch, Batches, Checkpoint, Coverage, DataCounts, DataOptions,
        DataPosition, Dataset, Decay, Device, DlTensor, Document, Drawn, Error, Example, ExportOptions,
        ExportType, HeadCalls, HeadGradients, IGNORE, ModelFolder, Notice, OptimizerState, OutputLock,
        Overlong, ParameterInfo, Pass, Projection, RateSchedule, RecordReader, Rendezvous, Result, Sample,
        Sampler, Sampling, Scores, Step, Steps, StopReason, Survey, Tokenizer, TokenizerChanges, TopTokens,
        TrainedWeights, Trainer, Update, Weight, WeightStream,
    };

    pub use crate::fused_head::{FusedHead, HeadOptions};
}
