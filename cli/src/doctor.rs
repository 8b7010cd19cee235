//! `shardwright doctor`: what this machine has of all that CUDA needs. Something missing is a finding, not a failure.

use anyhow::Result;
use serde_json::{Map, Value, json};
use shardwright_planner::human_bytes;
use shardwright_runtime::backend::DeviceError;
use shardwright_runtime::cache::Cache;
use shardwright_runtime::cuda::describe_gpu;
use shardwright_runtime::cuda::libraries::{self, Library};

use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

/// What was found, as a line and as JSON; or what to do about it.
type Finding = Result<(String, Value), String>;

fn library(found: Result<&Library, DeviceError>) -> Finding {
    let Library { path, version } = found.map_err(|why| why.to_string())?;
    let path = path.display().to_string();
    Ok((format!("{version}, {path}"), json!({ "version": version, "path": path })))
}

fn block_scales() -> Finding {
    libraries::cublas_lt().map_err(|_| "none without cuBLASLt")?;
    libraries::block_scales().map_err(|why| why.to_string())?;
    Ok(("cuBLASLt has the blockwise scales".into(), json!({})))
}

fn gpu() -> Finding {
    libraries::driver().map_err(|_| "none can be seen without the driver")?;
    let (name, capability, bytes) = describe_gpu().map_err(|why| why.to_string())?;
    let line = format!("{name}, sm_{capability}, {}", human_bytes(bytes));
    Ok((line, json!({ "name": name, "capability": capability, "memory_bytes": bytes })))
}

fn cache() -> Finding {
    let path = Cache::open().map_err(|why| why.to_string())?.folder().display().to_string();
    Ok((path.clone(), json!({ "path": path })))
}

pub fn run(args: Args) -> Result<()> {
    let findings = [
        ("driver", "Driver", library(libraries::driver())),
        ("nvrtc", "NVRTC", library(libraries::nvrtc())),
        ("cublas_lt", "cuBLASLt", library(libraries::cublas_lt())),
        ("blockwise_fp8", "FP8", block_scales()),
        ("nccl", "NCCL", library(libraries::nccl())),
        ("cudnn", "cuDNN", library(libraries::cudnn())),
        ("gpu", "GPU", gpu()),
        ("cache", "Kernel cache", cache()),
    ];
    let ready = findings
        .iter()
        .all(|(key, _, finding)| finding.is_ok() || ["blockwise_fp8", "nccl", "cudnn"].contains(key));
    let version = env!("CARGO_PKG_VERSION");
    if args.json {
        let mut report = Map::from_iter([("version".into(), version.into()), ("cuda".into(), ready.into())]);
        for (key, _, finding) in findings {
            report.insert(key.into(), finding.map_or_else(|why| json!({ "error": why }), |found| found.1));
        }
        return terminal::print_json(&report);
    }
    let mut text = format!("Shardwright {version}\n");
    for (_, title, finding) in findings {
        text += &format!("  {title:<14}{}\n", finding.map_or_else(|why| why, |found| found.0));
    }
    text +=
        if ready { "`--device cuda` is ready." } else { "`--device cuda` is not ready; `--device cpu` is." };
    terminal::print(text)
}
