//! Moves a model between files and the ranks: pretrained weights, adapters, checkpoints and exports.

pub mod checkpoint;
pub mod companions;
pub mod export;
pub mod hf_tensors;
pub mod peft;
pub mod pretrained;
pub mod vocabulary;
