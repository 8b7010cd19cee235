//! The bridge to Hugging Face: a `config.json` to a spec and back, and where each parameter lies in a checkpoint. All
//! of it follows from a [`Family`](crate::Family), which a file of the library or of the user's declares.

mod carried;
mod config;
mod difference;
mod evaluate;
mod export;
mod import;
mod keys;
mod operators;
mod peft;
mod quantized;
mod read;
mod rope;
mod tensors;
mod text;
mod wrapper;
mod write;

pub use carried::carried_keys;
pub use export::{ExportError, config, config_with, family, naming};
pub use import::{ImportError, Imported, Problem, families, import, import_as};
pub use peft::{Adapter, adapter, lora};
pub use tensors::{EXPERT, Tensor, mtp_copies, output_weight, tensor, unused_prefixes};
