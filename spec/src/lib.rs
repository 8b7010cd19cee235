//! Shardwright's spec language: text to a checked model description and back, and the bridge to
//! Hugging Face's configs and tensor names. The crate opens no files.

mod assertion;
mod check;
mod diagnostic;
mod difference;
mod experts;
mod format;
pub mod hf;
pub mod limits;
mod lora;
mod model;
mod parameters;
mod precision;
mod print;
mod role;
mod rope;
mod select;
mod syntax;
mod train;

pub use assertion::*;
pub use diagnostic::{Diagnostic, Diagnostics};
pub use experts::*;
pub use lora::Lora;
pub use model::*;
pub use parameters::{Init, Parameter, ParameterKind};
pub use precision::*;
pub use print::print;
pub use role::*;
pub use rope::{Rope, RopeScaling, RopeTable, Rotary, Yarn};
pub use select::{Layers, Selector};
pub use train::*;

/// Parses and checks a spec. `origin` is what messages call the text, usually its file's name.
pub fn parse(origin: &str, source: &str) -> Result<Spec, Diagnostics> {
    let source = within_limit(origin, source)?;
    check::check(syntax::parse(source)).map_err(|errors| Diagnostics::new(origin, source, errors))
}

/// The text in the one style, with its comments. Only its syntax must be right.
pub fn format(origin: &str, source: &str) -> Result<String, Diagnostics> {
    let source = within_limit(origin, source)?;
    let errors = syntax::parse(source).errors;
    if errors.is_empty() { Ok(format::format(source)) } else { Err(Diagnostics::new(origin, source, errors)) }
}

fn within_limit<'a>(origin: &str, source: &'a str) -> Result<&'a str, Diagnostics> {
    let source = source.strip_prefix('\u{feff}').unwrap_or(source);
    if source.len() > limits::SOURCE_BYTES {
        let message =
            format!("the spec is {} bytes long, and the limit is {}", source.len(), limits::SOURCE_BYTES);
        return Err(Diagnostics::new(origin, "", vec![Diagnostic::new(0..0, message)]));
    }
    Ok(source)
}
