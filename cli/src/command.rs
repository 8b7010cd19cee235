//! The `shardwright` command. Exit status: 0 done, 1 the input was refused or the run failed, 2 bad usage;
//! 129, 130 or 143, a run saved and stopped on a signal.

use std::ffi::OsString;
use std::time::Instant;

use clap::{CommandFactory, Parser, Subcommand};

use crate::data_args::BadUsage;
use crate::{
    calibrate, check, compile, data, doctor, export, format, generate, import, job, library, score, search,
    serve, terminal, train, verify,
};

/// Compiles a language model's training step into a static plan, and runs it
#[derive(Parser)]
#[command(name = "shardwright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a spec from a Hugging Face model's config, or from Megatron-LM's arguments
    Import(import::Args),
    /// Check a spec, and summarise it
    Check(check::Args),
    /// Lay specs out in one style, keeping their comments
    Fmt(format::Args),
    /// List the functions, layers and losses that a spec can use, or print one to copy and change
    Library(library::Args),
    /// Compile a spec into a plan
    Compile(compile::CompileArgs),
    /// Rank the layouts that fit
    Search(search::Args),
    /// Show a plan's memory, time and kernels
    Explain(compile::ExplainArgs),
    /// Train a model, a spec or a plan, and save the result
    Train(Box<train::Args>),
    /// Show examples as the model will see them, with the trained tokens marked
    Data(data::Args),
    /// Print each example's log-probabilities
    Score(score::Args),
    /// Continue prompts, and print each sample
    Generate(Box<generate::Args>),
    /// Train and sample for clients of Tinker's and OpenAI's protocols
    Serve(Box<serve::Args>),
    /// Check a plan's gradients against the plain FP32 plan of the same model
    Verify(verify::Args),
    /// Write a checkpoint or a plan in another format
    #[command(subcommand)]
    Export(export::Format),
    /// Show which CUDA libraries were found, and how to get the rest
    Doctor(doctor::Args),
    /// Measure this machine's GPU, and write its profile
    Calibrate(calibrate::Args),
    /// Time the fused head, attention, a whole step or generation on the GPU, kernel by kernel
    Bench(crate::bench::BenchArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Returns the exit status. The first word is the program's name.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let started = Instant::now();
    let words: Vec<_> = words.into_iter().collect();
    let outcome = match Cli::parse_from(&words).command {
        Command::Import(args) => import::run(args),
        Command::Check(args) => check::run(args),
        Command::Fmt(args) => format::run(args),
        Command::Library(args) => library::run(args),
        Command::Compile(args) => compile::compile(args),
        Command::Search(args) => search::run(args),
        Command::Explain(args) => compile::explain(args),
        Command::Train(args) => train::run(*args, &words[2..], started, &Default::default()).map(drop),
        Command::Data(args) => data::run(args),
        Command::Score(args) => score::run(args),
        Command::Generate(args) => generate::run(*args),
        Command::Serve(args) => serve::run(*args),
        Command::Verify(args) => verify::run(args),
        Command::Export(format) => export::run(format),
        Command::Doctor(args) => doctor::run(args),
        Command::Calibrate(args) => calibrate::run(args),
        Command::Bench(args) => crate::bench::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardwright", &mut script);
            terminal::print(String::from_utf8_lossy(&script))
        }
    };
    job::leave(outcome.as_ref().err().filter(|error| !error.is::<train::Stopped>()));
    match outcome {
        Ok(()) => 0,
        Err(error) => match error.downcast_ref::<train::Stopped>() {
            Some(stopped) => stopped.exit_status(),
            None => {
                terminal::error(&error);
                if error.is::<BadUsage>() { 2 } else { 1 }
            }
        },
    }
}
