//! `shardwright search`: the fastest layouts that fit.

use std::path::PathBuf;

use anyhow::Result;
use shardwright_plan::Envelope;

use crate::overrides::OverrideArgs;
use crate::{files, source, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A spec, a config.json, a model's folder, a checkpoint or a hub id
    #[arg(value_name = "MODEL")]
    spec: PathBuf,
    /// How many meshes to list
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    top: u16,
    /// Also write the plan of the fastest
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace that file if it holds something else
    #[arg(long, requires = "output")]
    force: bool,
    /// Print the candidates as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    overrides: OverrideArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (spec, overrides, profile) = source::spec_to_plan(&args.spec, &args.overrides)?;
    if let Some(output) = &args.output {
        files::keep_inputs(output, profile.as_deref().into_iter().chain([args.spec.as_path()]))?;
    }
    let ranking = shardwright_planner::search(&spec, &overrides, args.top.into())?;
    if let Some(output) = &args.output {
        let envelope =
            Envelope { spec: shardwright_spec::print(&spec), layout: ranking.candidates[0].layout.clone() };
        files::write(output, &shardwright_driver::compile_envelope(&envelope)?.to_bytes()?, args.force)?;
        terminal::status(format_args!("wrote {}", output.display()));
    }
    if args.json { terminal::print_json(&ranking) } else { terminal::print(ranking) }
}
