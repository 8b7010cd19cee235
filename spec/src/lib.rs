//! Shardwright's spec language: text to a checked model description and back, and the bridge to
//! Hugging Face's configs and tensor names. The crate opens no files.
//!
//! Each folder imports only those before it: `base`, `syntax`, `model`, `elaborate`, `check`, `print`, `family`.

mod base;
mod check;
mod elaborate;
mod family;
mod model;
mod print;
mod syntax;

/// Hugging Face's configs and tensor names.
pub mod hf {
    pub use crate::family::*;
}

pub use base::diagnostic::{Diagnostic, Diagnostics};
pub use base::limits;
pub use check::{parse, parse_families, parse_with};
pub use elaborate::{built_in_names, soft_cap};
pub use model::assertion::*;
pub use model::call::{Applied, BoundLayer, Call, Function};
pub use model::experts::*;
pub use model::family::Family;
pub use model::lora::{Lora, OUTPUT_WEIGHT};
pub use model::parameters::{Init, Owner, Parameter, ParameterKind};
pub use model::precision::*;
pub use model::role::*;
pub use model::rope::{LongRope, Rope, RopeScaling, RopeTable, Rotary, Yarn};
pub use model::select::{Layers, Selector};
pub use model::sharing::Carried;
pub use model::train::*;
pub use model::{
    Block, BlockId, Dropout, LmHead, Model, Mtp, Norm, NormKind, Positions, Pretrained, Spec, layer,
};
pub use print::{print, print_with_library};
pub use syntax::format::format_checked as format;
pub use syntax::include::Included;
pub use syntax::{Comparison, library};
