//! The bridge to Hugging Face: `config.json` to a spec and back, and where each parameter lies in a
//! checkpoint. The meaning of every key is that of transformers 5.

mod carried;
mod config;
mod experts;
mod export;
mod import;
mod keys;
mod latent;
mod peft;
mod quantized;
mod rope;
mod routing;
mod tensors;
mod windows;

pub use carried::carried_keys;
pub use export::{ExportError, config, config_with, family};
pub use import::{ImportError, Imported, Problem, import};
pub use peft::{Adapter, adapter, lora};
pub use tensors::{EXPERT, IGNORED_SUFFIXES, Tensor, mtp_copies, naming, tensor, unused_prefixes};
