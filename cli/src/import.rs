//! `shardwright import`: a Hugging Face config, or Megatron-LM's arguments, to a spec.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use shardwright_planner::megatron;
use shardwright_runtime::ModelFolder;
use shardwright_runtime::text::replace_non_finite;
use shardwright_spec::{Pretrained, Spec, hf};

use crate::{files, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A config.json, a model's folder, a hub id, or a file of Megatron-LM's arguments
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// A file with a family of your own, to read the config by
    #[arg(long, value_name = "FILE")]
    family: Option<PathBuf>,
    /// The spec to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the file if it holds something else
    #[arg(long, requires = "output")]
    force: bool,
}

pub fn run(Args { source, family, output, force }: Args) -> Result<()> {
    let text = shardwright_spec::print(&spec(&source, family.as_deref())?);
    let Some(output) = output else { return terminal::print(text) };
    files::keep_inputs(&output, [source.as_path()].into_iter().chain(family.as_deref()))?;
    files::write(&output, text.as_bytes(), force)?;
    terminal::status(format_args!("wrote {}", output.display()));
    Ok(())
}

pub fn spec(source: &Path, family: Option<&Path>) -> Result<Spec> {
    let families = files::read_families(family)?;
    let is_file =
        !source.is_dir() && (source.exists() || source.extension().is_some_and(|end| end == "json"));
    let config = if is_file { files::read_source(source)? } else { ModelFolder::open(source)?.config()? };
    let name = model_name(source, is_file).unwrap_or_else(|| "model".into());
    let imported = if is_file && megatron::is_argument_list(&config) {
        anyhow::ensure!(
            family.is_none(),
            "--family reads a config.json, and these are Megatron-LM's arguments"
        );
        megatron::import(&name, &config).map_err(anyhow::Error::from)
    } else {
        // As strings, Python's NaN and Infinity are refused by a key that needs a number, and harm no other.
        let config = replace_non_finite(&config, |word| format!("\"{word}\""));
        hf::import_as(&families, &name, &config).map_err(|error| with_lines(error, &config).into())
    };
    let mut imported = imported.with_context(|| source.display().to_string())?;
    imported.notices.iter().for_each(terminal::notice);
    if !is_file {
        imported.spec.model.pretrained = weights_of(source);
    }
    Ok(imported.spec)
}

/// Of a hub id or a folder. A folder that holds only a config is of a model that has yet to be trained.
pub fn weights_of(model: &Path) -> Pretrained {
    let named = |path: &Path| path.to_str().map_or(Pretrained::Yes, Pretrained::of);
    let Ok(folder) = model.canonicalize() else { return named(model) };
    let is_weights = |path: PathBuf| {
        path.extension().is_some_and(|ending| ending == "safetensors" || ending == "bin")
            || path.join("checkpoint.json").exists()
    };
    match folder.read_dir().into_iter().flatten().flatten().any(|entry| is_weights(entry.path())) {
        true => named(&folder),
        false => Pretrained::No,
    }
}

/// Adds the line of each refused key that is written just once.
fn with_lines(mut error: hf::ImportError, config: &str) -> hf::ImportError {
    if let hf::ImportError::Refused(problems) = &mut error {
        for problem in problems {
            let key = format!("\"{}\"", problem.key.rsplit('.').next().unwrap_or_default());
            if let Some((before, _)) = config.split_once(&key).filter(|(_, after)| !after.contains(&key)) {
                problem.reason += &format!(" (line {})", before.matches('\n').count() + 1);
            }
        }
    }
    error
}

/// The name of the repository, the folder or the file; for a `config.json`, that of its folder.
fn model_name(source: &Path, is_file: bool) -> Option<String> {
    let path = std::path::absolute(source).ok()?;
    let name = match is_file {
        true if path.ends_with("config.json") => path.parent()?.file_name(),
        true => path.file_stem(),
        false => path.file_name(),
    };
    Some(name?.to_string_lossy().into_owned())
}
