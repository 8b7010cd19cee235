//! A run's folder, and whether a command starts a run there or goes on with one. The same command always goes on.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use shardwright_runtime::{Checkpoint, OutputLock, Trainer};

use super::Args;
use super::blend::Data;
use super::events::Events;
use super::settings::Settings;
use crate::inputs::Setup;
use crate::source::Source;
use crate::{files, rank, terminal};

/// Holds the command's digest until the first checkpoint does, so that a restart knows the log for its own.
const STARTED: &str = ".shardwright-started";

pub struct Output {
    pub folder: PathBuf,
    /// The command's digest.
    pub command: String,
    pub checkpoint: Option<Checkpoint>,
    /// Whether the log and the events are this command's to continue or replace.
    owns_files: bool,
    /// In a job, the trainer takes it, so that all ranks hear of a refusal.
    _lock: Option<OutputLock>,
}

impl Output {
    /// `words` are the command's own, after `train`.
    pub fn open(args: &Args, words: &[OsString], setup: &Setup, data: &Data) -> Result<Self> {
        let command = digest(args, words, setup.blueprint.source)?;
        let above = args.resume_from.as_ref().map(|path| match path.parent() {
            Some(parent) if !parent.as_os_str().is_empty() => parent.to_owned(),
            _ => path.join(".."),
        });
        let default = || default_folder(&setup.blueprint.spec.model.name, &command, data);
        let folder = args.out.clone().or(above).unwrap_or_else(default);
        let is_resumed = args.resume || args.resume_from.is_some();
        let read = inputs(args, setup, data, is_resumed);
        files::keep_inputs(&folder, read.iter().map(PathBuf::as_path)).context("--out")?;

        let lock = (!setup.is_job()).then(|| OutputLock::take(&folder)).transpose()?;
        if lock.as_ref().is_some_and(|lock| !lock.is_enforced()) {
            terminal::notice("this file system has no locks, so nothing keeps a second run out of --out");
        }
        let checkpoint = to_resume(args, &folder, &command)?;
        let has_started = fs::read_to_string(folder.join(STARTED)).is_ok_and(|held| held == command);
        let owns_files = args.force || checkpoint.is_some() || has_started;
        let output = Self { folder, command, checkpoint, owns_files, _lock: lock };
        output.check_files(args, &inputs(args, setup, data, output.checkpoint.is_some()))?;
        Ok(output)
    }

    /// Rank 0 writes these, and opens them only once all ranks have started.
    fn check_files(&self, args: &Args, read: &[PathBuf]) -> Result<()> {
        let may_exist = self.owns_files || !rank::leads();
        let saved = self.checkpoint.as_ref().map(Checkpoint::path);
        for path in args.log.iter().chain(&args.tensorboard) {
            files::keep_inputs(path, read.iter().map(PathBuf::as_path))?;
        }
        if let Some(log) = &args.log {
            files::keep_inputs(log, saved)?;
            files::keep_existing(log, may_exist)?;
        }
        if let Some(folder) = &args.tensorboard {
            ensure!(
                may_exist || !Events::exist_in(folder),
                "{} holds another run's events; hide them with --force, or name another folder",
                folder.display()
            );
        }
        Ok(())
    }

    /// The folder that all ranks save into. Their commands may differ, as in a path, and so may their default folders.
    pub fn shared_folder(&self, args: &Args, trainer: &mut Trainer) -> Result<PathBuf> {
        let own = (self.folder.to_string_lossy(), self.checkpoint.as_ref().map(Checkpoint::step));
        let (folder, step): (String, Option<u64>) =
            serde_json::from_slice(&trainer.broadcast(serde_json::to_vec(&own)?)?)?;
        ensure!(
            step == own.1,
            "this rank and rank 0 do not find the same checkpoint; give all ranks one command, or --out {folder} --resume"
        );
        Ok(if args.out.is_none() && args.resume_from.is_none() { folder.into() } else { self.folder.clone() })
    }

    pub fn mark_started(&self) -> Result<()> {
        let path = self.folder.join(STARTED);
        fs::write(&path, &self.command).with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn mark_saved(&self) {
        if rank::leads() {
            // It is there only for a run with a log or events, and does no harm if it stays.
            let _ = fs::remove_file(self.folder.join(STARTED));
        }
    }
}

/// All that the run reads. One that is resumed takes its weights from its own folder.
fn inputs(args: &Args, setup: &Setup, data: &Data, is_resumed: bool) -> Vec<PathBuf> {
    let (blueprint, inputs) = (&setup.blueprint, &args.inputs);
    let models = [&blueprint.weights, &blueprint.adapter, &inputs.base_model, &inputs.reading.tokenizer];
    let models = models.into_iter().flatten().chain([&inputs.plan]);
    let is_run = |path: &&PathBuf| is_resumed && Checkpoint::find(path).is_ok_and(|found| found.is_some());
    let data = data
        .paths()
        .into_iter()
        .chain(args.eval_data.as_deref())
        .chain(args.samples.sample_data.as_deref())
        .map(without_split);
    models.filter(|path| !is_run(path)).cloned().chain(data).collect()
}

/// The folder of `FOLDER:SPLIT`.
fn without_split(name: &Path) -> PathBuf {
    let folder = name.to_str().filter(|_| !name.exists()).and_then(|name| name.split_once(':'));
    folder.map_or(name.into(), |(folder, _)| folder.into())
}

/// Of all that makes it one run: the words, and the spec, plan or family that they name.
fn digest(args: &Args, words: &[OsString], source: Source) -> Result<String> {
    let mut hasher = Sha256::new();
    for word in words.iter().filter(|word| *word != "--resume" && *word != "--force") {
        hasher.update([word.as_encoded_bytes(), b"\0"].concat());
    }
    let path = &args.inputs.plan;
    if matches!(source, Source::Plan | Source::Config) && path.is_file() {
        hasher.update(fs::read(path).with_context(|| path.display().to_string())?);
    }
    let spec = Some(path).filter(|_| source == Source::Spec);
    for path in spec.into_iter().chain(&args.inputs.overrides.family).filter(|path| path.is_file()) {
        files::read_texts(path)?.iter().for_each(|text| hasher.update(text));
    }
    Ok(format!("{:.32x}", hasher.finalize()))
}

/// Data that has grown or shrunk gets a new folder.
fn default_folder(model: &str, command: &str, data: &Data) -> PathBuf {
    let mut hasher = Sha256::new_with_prefix(command);
    for path in data.paths().into_iter().map(without_split) {
        let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let files = inside.chain([path.clone()]).filter_map(|path| path.metadata().ok());
        let bytes: u64 = files.filter(|file| file.is_file()).map(|file| file.len()).sum();
        hasher.update(bytes.to_le_bytes());
    }
    Path::new("runs").join(format!("{}-{:.8x}", plain_name(model), hasher.finalize()))
}

/// A model's name, as part of a folder's.
pub fn plain_name(model: &str) -> String {
    let plain = |c: char| if c.is_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    model.trim_start_matches('.').chars().map(plain).take(48).collect()
}

fn to_resume(args: &Args, out: &Path, command: &str) -> Result<Option<Checkpoint>> {
    let is_own =
        |found: &Checkpoint| Settings::of(found).ok().flatten().is_some_and(|own| own.command == command);
    let latest = Checkpoint::find(out);
    let chosen = match (latest, &args.resume_from) {
        // `--force` and `--resume-from` are for a job's first start, and would undo its work at each restart.
        (Ok(Some(found)), _) if is_restart() && is_own(&found) => found,
        (_, Some(path)) => Checkpoint::open(path).context("--resume-from")?,
        (Ok(_), None) if args.force => return Ok(None),
        (latest, None) => match latest? {
            Some(found) if args.resume || is_own(&found) => found,
            Some(found) => bail!(
                "{} holds step {} of another command's run; go on from it with --resume, replace it with \
                 --force, or name another --out",
                out.display(),
                found.step()
            ),
            None if args.resume => bail!(
                "{}: there is no checkpoint to resume; name the run's folder with --out, or leave out --resume, \
                 and the command then serves both the first start and every restart",
                out.display()
            ),
            None => return Ok(None),
        },
    };
    let seed = chosen.seed();
    ensure!(
        args.inputs.seed.is_none_or(|given| given == seed),
        "{}: the saved run has seed {seed}; resume it with that seed, or without --seed",
        out.display()
    );
    Ok(Some(chosen))
}

/// Whether torchrun or Slurm has started this job again.
fn is_restart() -> bool {
    let count = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    ["TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"].into_iter().any(|name| count(name) > Some(0))
}
