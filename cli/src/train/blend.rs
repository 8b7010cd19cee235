//! The values of `--data`: paths, which together are one data set, or `WEIGHT=PATH`, which are a blend.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use shardwright_driver::Plan;
use shardwright_runtime::{DataOptions, Dataset};

pub enum Data {
    Joined(Vec<PathBuf>),
    Blend(Vec<(f64, PathBuf)>),
}

impl Data {
    pub fn new(values: &[PathBuf]) -> Result<Self> {
        let blend: Vec<_> = values.iter().filter_map(|value| weighted(value)).collect();
        match values.iter().find(|value| weighted(value).is_none()) {
            None => Ok(Data::Blend(blend)),
            Some(_) if blend.is_empty() => Ok(Data::Joined(values.into())),
            Some(path) => {
                bail!("--data {0}: others have a weight; give this one too, as in 1={0}", path.display())
            }
        }
    }

    pub fn paths(&self) -> Vec<&Path> {
        match self {
            Data::Joined(paths) => paths.iter().map(PathBuf::as_path).collect(),
            Data::Blend(parts) => parts.iter().map(|(_, path)| path.as_path()).collect(),
        }
    }

    pub fn open(&self, plan: &Plan, options: DataOptions) -> shardwright_runtime::Result<Dataset> {
        match self {
            Data::Joined(paths) => Dataset::open_all(paths, plan, options),
            Data::Blend(parts) => Dataset::blend(parts, plan, options),
        }
    }
}

fn weighted(value: &Path) -> Option<(f64, PathBuf)> {
    let (weight, path) = value.to_str().filter(|_| !value.exists())?.split_once('=')?;
    Some((weight.parse().ok()?, path.into()))
}
