//! The spec crate through its public API, as one test binary.

mod documents;
mod errors;
mod export;
mod families;
mod features;
mod fixtures;
mod import;
mod language;
mod layers;
mod limits;
mod own_families;
mod precision;
mod random;
mod rope;

use shardwright_spec::layer::Heads;
use shardwright_spec::{Model, RopeTable, Spec};

/// A valid model of four layers, with one line that a test may add to.
fn model_with(extra: &str) -> String {
    format!(
        "model m {{\n  vocab = 100\n  hidden = 64\n  block dense {{ attention = mha(4), mlp = swiglu(128) }}\n  \
         layers = [dense * 4]\n  {extra}\n}}\n"
    )
}

/// That model, followed by other sections.
fn spec_with(sections: &str) -> String {
    model_with("") + sections
}

#[track_caller]
fn parse(source: &str) -> Spec {
    shardwright_spec::parse("test.sw", source).unwrap()
}

/// Each error as `message; help`, one a line.
#[track_caller]
fn errors(source: &str) -> String {
    let found = shardwright_spec::parse("test.sw", source).unwrap_err();
    let lines = found.errors().iter().map(|error| match &error.help {
        Some(help) => format!("{}; {help}", error.message),
        None => error.message.clone(),
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn attention(model: &Model, layer: usize) -> Heads<'_> {
    model.layer(layer).layer().attentions().next().unwrap()
}

fn rope_table(model: &Model, layer: usize) -> RopeTable {
    let layer = model.layer(layer).layer();
    layer.values.iter().find_map(|value| layer.rope_table(value)).unwrap()
}

/// As the spec writes it.
fn mlp(model: &Model, layer: usize) -> String {
    model.layer(layer).part.call.get("mlp").unwrap().to_string()
}
