//! `shardwright export`: a checkpoint or a plan in another tool's format.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use shardwright_runtime::{Checkpoint, ExportOptions, ExportType, PlanInternals};

use crate::{files, terminal};

#[derive(clap::Args)]
pub struct Weights {
    /// A checkpoint, or the --out folder of a run
    #[arg(value_name = "DIR")]
    checkpoint: PathBuf,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Take the run's checkpoint with the lowest held-out loss, and not its latest
    #[arg(long)]
    best: bool,
    /// fp32, bf16 or fp16 [default: for a model, the type of the one that the run started from; else as trained]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<ExportType>,
    /// Where the base model of a LoRA run is now [default: where the run found it]
    #[arg(long, value_name = "DIR|ID")]
    base_model: Option<PathBuf>,
    /// Replace an earlier export
    #[arg(long)]
    force: bool,
}

#[derive(clap::Subcommand)]
pub enum Format {
    /// Write a folder that transformers loads, with any adapters merged
    Hf {
        #[command(flatten)]
        weights: Weights,
        /// Divide a larger model among files of this size, such as 500MB [default: 5GB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_shard_size: Option<u64>,
    },
    /// Write a run's LoRA adapters as a folder that PEFT loads
    Peft(Weights),
    /// Print the Megatron-LM arguments that train a plan's model in its layout
    Megatron {
        plan: PathBuf,
        /// Write a shell script that sets the environment that they need, and launches them
        #[arg(long)]
        script: bool,
        /// The file to write [default: standard output]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Replace the file if it holds something else
        #[arg(long, requires = "output")]
        force: bool,
    },
}

pub fn run(format: Format) -> Result<()> {
    match format {
        Format::Hf { weights, max_shard_size } => export(
            weights,
            max_shard_size.into_iter().fold(ExportOptions::hf(), ExportOptions::max_shard_bytes),
        ),
        Format::Peft(weights) => export(weights, ExportOptions::peft()),
        Format::Megatron { plan, script, output, force } => megatron(&plan, script, output, force),
    }
}

fn megatron(path: &Path, script: bool, output: Option<PathBuf>, force: bool) -> Result<()> {
    let plan = files::read_plan(path)?;
    let (spec, layout) =
        (shardwright_spec::parse("the plan's spec", &plan.envelope().spec)?, &plan.envelope().layout);
    let arguments = shardwright_planner::megatron::export(&spec, layout)?;
    arguments.notices.iter().for_each(terminal::notice);
    let text = if script { arguments.script(layout)? } else { arguments.line() + "\n" };
    if !script {
        let processes = terminal::counted(layout.gpus.into(), "GPU");
        let first: String = arguments.environment().map(|line| format!(" after `{line}`,")).collect();
        terminal::notice(format_args!(
            "run these on {processes},{first} with your own --tokenizer-type, data and --train-iters; --script writes the whole command"
        ));
    }
    let Some(output) = output else { return terminal::print(text.trim_end()) };
    files::keep_inputs(&output, [path])?;
    files::write(&output, text.as_bytes(), force)
}

fn export(args: Weights, options: ExportOptions) -> Result<()> {
    let options = args.dtype.into_iter().fold(options.force(args.force), ExportOptions::dtype);
    let options = args.base_model.into_iter().fold(options, ExportOptions::base_model);
    let checkpoint = checkpoint(&args.checkpoint, args.best)?;
    checkpoint.export(&args.output, &options)?.into_iter().for_each(terminal::notice);
    terminal::status(format_args!("wrote {} from step {}", args.output.display(), checkpoint.step()));
    Ok(())
}

/// A run's latest, or its best.
pub fn checkpoint(run: &Path, best: bool) -> Result<Checkpoint> {
    let latest = Checkpoint::open(run)?;
    if !best {
        return Ok(latest);
    }
    Checkpoint::best(run)?.with_context(|| {
        format!(
            "{}: --best needs the --out folder of a run with --eval-data; leave it out for step {}",
            run.display(),
            latest.step()
        )
    })
}

/// As transformers writes sizes: `5GB` is in powers of ten, and `5GiB` in powers of two.
pub fn size(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [
        ("", 1),
        ("b", 1),
        ("kb", 1000),
        ("mb", 1_000_000),
        ("gb", 1_000_000_000),
        ("kib", 1 << 10),
        ("mib", 1 << 20),
        ("gib", 1 << 30),
    ];
    let unit = units
        .into_iter()
        .find(|(name, _)| unit.eq_ignore_ascii_case(name))
        .map(|(_, bytes)| f64::from(bytes));
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| (number * unit) as u64);
    bytes.filter(|&bytes| bytes > 0).ok_or("give a size such as 5GB or 500MB".into())
}
