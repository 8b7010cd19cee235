//! `shardwright calibrate`: measures the local GPU, and a launcher's links, and writes its profile.

use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::bench::calibrate;
use anyhow::{Context, Result, ensure};
use shardwright_planner::gpu::{self, Gpu, Sample};
use shardwright_runtime::cuda::{describe_gpu, multiprocessors};

use crate::machine::built_in;
use crate::{files, rank, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// The profile to write, a .json file
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// The profile that gives what one GPU cannot measure: the links, the node's size and the peak
    /// [default: the built-in one that the GPU's name matches]
    #[arg(long, value_name = "NAME|FILE")]
    like: Option<String>,
    /// Write that profile without its samples, to edit by hand. This needs no GPU
    #[arg(long, requires = "like")]
    copy: bool,
    /// Under a launcher, measure only the links, and keep all else of the profile
    #[arg(long, conflicts_with_all = ["copy", "only"])]
    links: bool,
    /// Measure only the steps with this in their names, such as FP8, and keep all else of that profile
    #[arg(long, value_name = "TEXT", requires = "like", conflicts_with = "copy")]
    only: Option<String>,
    /// How long each of ten bare kernels and a dozen short steps keeps the GPU busy
    #[arg(long, value_name = "MS", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=60_000))]
    load: u32,
    /// Print each kernel's sample as it is measured
    #[arg(long, conflicts_with = "copy")]
    verbose: bool,
}

pub fn run(args: Args) -> Result<()> {
    let output = args.output.display();
    ensure!(
        files::is_profile(&args.output),
        "{output}: --gpu knows a profile by its ending; name a .json file"
    );
    files::keep_inputs(
        &args.output,
        args.like.as_deref().map(Path::new).filter(|like| files::is_profile(like)),
    )?;
    let job = rank::rendezvous()?.filter(|at| at.world_size() > 1 && !args.copy);
    ensure!(job.is_some() || !args.links, "--links needs a process for each GPU, as from torchrun or srun");
    files::keep_existing(&args.output, args.force)?;
    let like = args.like.as_deref().map(|name| match files::is_profile(Path::new(name)) {
        true => files::read_profile(Path::new(name)),
        false => Ok((*gpu::find(name)?).clone()),
    });
    let profile = match like.transpose()? {
        // Samples would outweigh the rates that are edited.
        Some(mut like) if args.copy => {
            like.samples.clear();
            like
        }
        like => {
            let mut gpu = like.map_or_else(built_in_profile, Ok)?;
            if job.is_some() {
                crate::bench::links::measure(&mut gpu, shardwright_runtime::Device::Cuda)?;
            }
            if args.links || !rank::leads() { gpu } else { measure(gpu, &args)? }
        }
    };
    if !rank::leads() {
        return Ok(());
    }
    files::write(&args.output, profile.file_text().as_bytes(), args.force)?;
    for (name, figure) in profile.figures() {
        terminal::status(format_args!("  {name:<28}{:>9.1}  {}", figure.held(1.0), figure.source()));
    }
    terminal::status(format_args!("wrote {output}; use it with --gpu {output}"));
    Ok(())
}

fn local_gpu() -> Result<(String, u32, u64)> {
    describe_gpu().context("calibrate needs a GPU; see `shardwright doctor`")
}

fn built_in_profile() -> Result<Gpu> {
    let (name, _, bytes) = local_gpu()?;
    let why = || format!("no built-in profile is of the {name}; name the nearest with --like");
    Ok((*gpu::find(built_in(&name, bytes).with_context(why)?)?).clone())
}

fn measure(mut gpu: Gpu, args: &Args) -> Result<Gpu> {
    let (name, capability, bytes) = local_gpu()?;
    let (began, load) = (Instant::now(), f64::from(args.load) / 1e3);
    let progress = |done: &str, samples: &[Sample]| {
        terminal::status(format_args!("{:>5.1} s  {done}", began.elapsed().as_secs_f64()));
        for sample in samples.iter().filter(|_| args.verbose) {
            terminal::status(format_args!("         {}", serde_json::json!(sample)));
        }
    };
    if let Some(part) = &args.only {
        ensure!(
            (gpu.capability, gpu.multiprocessors) == (capability, multiprocessors()?),
            "the profile {} is not of the {name}; leave out --only",
            gpu.name
        );
        return calibrate::again(gpu, part, load, &progress);
    }
    terminal::status(format_args!(
        "measuring the {name}; the peak, and any link that no launcher has, are those of {}",
        gpu.name
    ));
    (gpu.name, gpu.capability, gpu.memory_bytes) = (name, capability, bytes >> 30 << 30);
    gpu.multiprocessors = multiprocessors()?;
    calibrate::profile(gpu, load, &progress)
}
