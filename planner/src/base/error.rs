//! Why a spec and its overrides give no plan. Each message says what would work.

use shardwright_plan::HEAD_ROW_MULTIPLE;
use shardwright_spec::Diagnostics;

use crate::base::bytes::human;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{what} is not built yet; {instead}")]
    NotBuilt { what: String, instead: &'static str },
    #[error("there is no {what} `{name}`; the choices are {}", .known.join(", "))]
    Unknown { what: &'static str, name: String, known: Vec<String> },
    /// A setting is out of range, or at odds with another or with the model.
    #[error("{0}")]
    Invalid(String),
    #[error(
        "a head scratch of {} is too small for one chunk of {HEAD_ROW_MULTIPLE} rows; \
         the least that works is {least} bytes ({})",
        human(*.budget), human(*.least)
    )]
    HeadScratch { budget: u64, least: u64 },
    #[error(
        "{who} needs {} ({}) and a reserve of {}, but one {gpu} has {}; {advice}",
        human(*.arena), .breakdown, human(*.reserve), human(*.available)
    )]
    DoesNotFit {
        who: String,
        gpu: String,
        arena: u64,
        reserve: u64,
        available: u64,
        breakdown: String,
        advice: String,
    },
    #[error("{0}")]
    NothingFits(String),
    #[error("Megatron-LM cannot express {}", .0.join("; nor "))]
    NotMegatron(Vec<String>),
    #[error(transparent)]
    Spec(#[from] Diagnostics),
    #[error("a fault in Shardwright, found after its {pass} pass: {why}; please report it with the spec")]
    Internal { pass: &'static str, why: String },
}
