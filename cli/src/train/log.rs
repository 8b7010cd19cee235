//! The training log: a line of JSON for each step, written as the step ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};
use shardwright_driver::Plan;
use shardwright_runtime::backend::DeviceMemory;
use shardwright_runtime::{DataCounts, Step};

use crate::files;

#[derive(Serialize)]
pub struct Record {
    pub step: u64,
    pub loss: f64,
    pub grad_norm: f64,
    pub lr: f64,
    pub tokens: u64,
    pub targets: u64,
    /// A value head has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
    pub tokens_per_s: f64,
    pub elapsed_s: f64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skipped: bool,
    /// Those that are not zero.
    #[serde(flatten)]
    data_counts: BTreeMap<&'static str, u64>,
    /// The keys of the evaluation after the step; on step 1, also those of the one before it.
    #[serde(flatten)]
    pub evaluations: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arena_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    other_device_bytes: Option<u64>,
}

impl Record {
    /// `took` runs from the end of the step before, so it includes any wait for data.
    pub fn new(
        plan: &Plan,
        Step { pass, update, .. }: &Step,
        counts: DataCounts,
        took: Duration,
        elapsed: Duration,
    ) -> Self {
        let counts = [
            ("split_examples", counts.split),
            ("cut_examples", counts.cut),
            ("cut_tokens", counts.cut_tokens),
            ("empty_examples", counts.empty),
            ("shortened_examples", counts.shortened),
            ("too_long_examples", counts.too_long),
            ("untrained_examples", counts.untrained),
            ("bad_records", counts.skipped),
        ];
        Self {
            step: update.step,
            loss: pass.loss,
            grad_norm: update.grad_norm,
            lr: update.lr,
            tokens: pass.tokens,
            targets: pass.targets,
            accuracy: (!plan.is_critic()).then_some(pass.accuracy),
            metrics: pass.metrics.clone(),
            tokens_per_s: pass.tokens as f64 / took.as_secs_f64(),
            elapsed_s: elapsed.as_secs_f64(),
            skipped: update.skipped,
            data_counts: counts.into_iter().filter(|&(_, count)| count > 0).collect(),
            evaluations: Map::new(),
            arena_bytes: None,
            other_device_bytes: None,
        }
    }

    pub fn set_memory(&mut self, memory: Option<DeviceMemory>) {
        (self.arena_bytes, self.other_device_bytes) =
            memory.map(|memory| (memory.arena_bytes, memory.other_bytes)).unzip();
    }
}

pub struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// The bytes of a log that stay when its run goes on from `step`, whose loss was `loss`: all but the steps that were
    /// logged and never saved.
    pub fn kept_bytes(path: &Path, step: u64, loss: Option<f64>) -> Result<u64> {
        let Some(file) = File::open(path).ok().filter(|_| path.is_file()) else { return Ok(0) };
        let (mut reader, mut line) = (BufReader::new(file), Vec::new());
        let (mut read, mut kept, mut is_own) = (0, 0, true);
        while reader.read_until(b'\n', &mut line).with_context(|| path.display().to_string())? > 0 {
            let record: Value = serde_json::from_slice(&line).unwrap_or_default();
            let is_torn = !line.ends_with(b"\n") && line.starts_with(b"{");
            read += line.len() as u64;
            if !is_torn && record["step"].as_u64().is_none_or(|logged| logged <= step) {
                kept = read;
            }
            if record["step"] == step && record["skipped"] != true {
                is_own = loss.is_none_or(|loss| record["loss"] == loss);
            }
            line.clear();
        }
        ensure!(is_own, "{} is the log of another run; name another file", path.display());
        Ok(kept)
    }

    /// Goes on after the first `kept` bytes.
    pub fn open(path: &Path, kept: u64) -> Result<Self> {
        let open = || {
            let file = files::make_parent(path)
                .and_then(|_| File::options().create(true).append(true).open(path))?;
            if file.metadata()?.is_file() { file.set_len(kept).map(|()| file) } else { Ok(file) }
        };
        Ok(Self {
            path: path.into(),
            file: open().with_context(|| format!("cannot write {}", path.display()))?,
        })
    }

    /// One unbuffered write, so that a reader or a crash sees whole lines.
    pub fn write(&mut self, record: &Record) -> Result<()> {
        let line = serde_json::to_string(record)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }
}
