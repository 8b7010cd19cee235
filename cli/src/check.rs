//! `shardwright check`: a spec's errors, or a summary of its model.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use shardwright_planner::precision_map;
use shardwright_spec::{Diagnostics, Head, ParameterKind, Spec};

use crate::{files, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The spec
    spec: PathBuf,
    /// Print the summary, or the errors, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let spec = files::read_spec(&args.spec);
    if let (Err(error), true) = (&spec, args.json) {
        terminal::print_json(&json!({ "errors": errors(error) }))?;
    }
    let spec = spec?;
    let Spec { model, roles, .. } = &spec;
    let parameters = model.parameter_count().context("the model has too many parameters to count")?;
    let active = model.active_parameter_count().context("the model has too many parameters to count")?;
    let mtp = model.parameter_count_with(&[Head::Lm, Head::Mtp]).map_or(0, |with| with - parameters);
    let all = model.parameters_with(&model.heads());
    let adapters = all.iter().filter(|parameter| parameter.kind == ParameterKind::Adapter);
    let adapters: u64 = adapters.filter_map(|adapter| adapter.elements()).sum();
    let precision = precision_map(model, &spec.precision, &model.heads());
    let roles: Vec<_> = roles.iter().map(|role| role.name.as_str()).collect();
    if args.json {
        return terminal::print_json(&json!({
            "model": model.name,
            "parameters": parameters,
            "active_parameters": active,
            "mtp_parameters": mtp,
            "adapter_parameters": adapters,
            "layers": model.layers.len(),
            "hidden": model.hidden,
            "vocab": model.vocab,
            "roles": roles,
            "precision": precision,
        }));
    }
    let runs = model.layers.chunk_by(PartialEq::eq);
    let runs: Vec<_> = runs.map(|run| format!("{} x {}", model.block(run[0]).name, run.len())).collect();
    let counts = [("active", active, parameters), ("mtp", mtp, 0), ("adapters", adapters, 0)];
    let counts = counts.iter().filter(|(_, count, usual)| count != usual);
    let counts: String = counts.map(|(name, count, _)| format!("\n  {name:<12}{count}")).collect();
    let mut map = String::new();
    if spec.precision.names_fp8() || !spec.precision.rules.is_empty() {
        map += "\nPrecision";
        map.extend(precision.iter().map(ToString::to_string));
    }
    terminal::print(format_args!(
        "Model {}\n  parameters  {parameters}{counts}\n  layers      {}\n  hidden      {}\n  vocab       {}\n  \
         roles       {}{map}",
        model.name,
        runs.join(", "),
        model.hidden,
        model.vocab,
        roles.join(", ")
    ))
}

fn errors(error: &anyhow::Error) -> Vec<Value> {
    let Some(diagnostics) = error.downcast_ref::<Diagnostics>() else {
        return vec![json!({ "message": format!("{error:#}") })];
    };
    let entry = |error| {
        let (line, column) = diagnostics.position(error);
        json!({ "file": diagnostics.origin(error), "line": line, "column": column, "message": error.message, "help": error.help })
    };
    diagnostics.errors().iter().map(entry).collect()
}
