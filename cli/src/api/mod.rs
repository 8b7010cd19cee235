//! The commands' work for a caller in the same process, such as the Python package. Flags come as keywords, and
//! nothing outlasts a call but what it returns.

mod error;
mod keywords;
mod reading;
mod session;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{anyhow, bail};
use shardwright_driver::Plan;
use shardwright_runtime::{ExportOptions, PlanInternals, Rendezvous};

use self::error::require;
pub use self::error::{Error, Result};
pub use self::keywords::{Keywords, with_keywords};
pub use self::reading::Input;
pub use self::session::{Encoded, Model, Session};
use crate::overrides::OverrideArgs;
use crate::source::Blueprint;
pub use crate::terminal::{collect_notices, notice};
pub use crate::train::Stop;
pub use crate::train::eval::Evaluation;
use crate::{export, import, terminal, train};

/// The plan that `compile` makes, of any source that `train` takes. If that is an adapter, the plan names its base
/// model, and the adapter's place comes with it.
pub fn compile(source: &Path, keywords: &Keywords) -> Result<(Plan, Option<PathBuf>)> {
    let flags: OverrideArgs = keywords::parse(keywords::words::<OverrideArgs>(keywords)?)?;
    let Blueprint { mut spec, flags, plan, weights, adapter, .. } =
        Blueprint::open(source, &flags, None, None)?;
    // A checkpoint's own spec names the model that its run started from.
    weights.iter().for_each(|weights| spec.model.pretrained = import::weights_of(weights));
    let plan = match plan {
        Some(plan) => plan,
        None => {
            Plan::from_compiled(shardwright_driver::compile(&spec, &flags).map_err(anyhow::Error::from)?)?
        }
    };
    Ok((plan, adapter.map(|adapter| adapter.canonicalize().unwrap_or(adapter))))
}

/// Runs `train`, and returns the run's folder. Data in `scratch` is the same run's if its file has the same name.
pub fn train(model: &Path, keywords: &Keywords, scratch: &str, stop: &Stop) -> Result<PathBuf> {
    let words = keywords::train_words(model, keywords)?;
    let mut args: train::Args = keywords::parse(words.clone())?;
    let processes = Rendezvous::from_env()?.map_or(1, |job| job.world_size());
    require(
        args.inputs.simulate || processes == 1,
        format!(
            "a launcher started {processes} processes, and `train` runs in one; have it start `shardwright train`, or \
         give each process a `Trainer` with a `job`"
        ),
    )?;
    args.inputs.is_alone = true;
    let lasting = |word: OsString| word.to_str().map(|text| text.replace(scratch, "").into()).unwrap_or(word);
    Ok(train::run(args, &words.into_iter().map(lasting).collect::<Vec<_>>(), Instant::now(), stop)?)
}

/// The choices of `export`.
pub struct Export {
    pub format: String,
    pub dtype: Option<String>,
    pub max_shard_size: Option<String>,
    pub base_model: Option<PathBuf>,
    pub force: bool,
}

impl Export {
    pub fn of_checkpoint(self, run: &Path, best: bool, folder: &Path) -> Result<()> {
        let notices = export::checkpoint(run, best)?.export(folder, &self.options()?)?;
        notices.into_iter().for_each(terminal::notice);
        Ok(())
    }

    fn options(self) -> anyhow::Result<ExportOptions> {
        let options = match (self.format.as_str(), self.max_shard_size) {
            ("hf", None) => ExportOptions::hf(),
            ("hf", Some(size)) => ExportOptions::hf()
                .max_shard_bytes(export::size(&size).map_err(|cause| anyhow!("`max_shard_size`: {cause}"))?),
            ("peft", None) => ExportOptions::peft(),
            ("peft", Some(_)) => bail!("PEFT reads one file; leave out `max_shard_size`"),
            (other, _) => bail!("there is no format `{other}`; use `hf` or `peft`"),
        };
        let dtype = self.dtype.map(|name| name.parse()).transpose()?;
        let options = dtype.into_iter().fold(options.force(self.force), ExportOptions::dtype);
        Ok(self.base_model.into_iter().fold(options, ExportOptions::base_model))
    }
}
