//! What a command runs: a plan as it is, or a spec or a model, which is compiled on the way.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use shardwright_driver::Plan;
use shardwright_planner::Overrides;
use shardwright_runtime::{AdapterConfig, Checkpoint, CheckpointInternals, ModelFolder, PlanInternals};
use shardwright_spec::{Pretrained, Spec, hf};

use crate::machine::{Machine, Picks};
use crate::overrides::OverrideArgs;
use crate::{files, import};

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Plan,
    Spec,
    Config,
    /// A folder or a hub id, which has weights too: a model, a checkpoint or an adapter.
    Model,
}

impl Source {
    /// By the name's ending where that says, and otherwise by what is there.
    pub fn of(path: &Path) -> Self {
        let is_plan = || {
            let mut head = [0; files::PLAN_START.len()];
            // A pipe can be read only once.
            !path.is_file()
                || File::open(path)
                    .and_then(|mut file| file.read_exact(&mut head))
                    .is_ok_and(|()| head == files::PLAN_START)
        };
        match path.extension().and_then(|ending| ending.to_str()) {
            _ if path.is_dir() => Source::Model,
            Some("plan") => Source::Plan,
            Some("sw") => Source::Spec,
            Some("json") => Source::Config,
            _ if !path.exists() => Source::Model,
            _ if is_plan() => Source::Plan,
            _ => Source::Spec,
        }
    }
}

/// What a command compiles or opens, and the weights that go with it.
#[derive(Clone)]
pub struct Blueprint {
    pub source: Source,
    pub spec: Spec,
    pub flags: Overrides,
    /// If the source is a plan.
    pub plan: Option<Plan>,
    pub weights: Option<PathBuf>,
    pub adapter: Option<PathBuf>,
}

impl Blueprint {
    /// For a command that trains nothing: where nothing is frozen, `base` is for all the layers.
    pub fn freeze_for_base(&mut self) {
        let Spec { model, precision, train, .. } = &mut self.spec;
        if precision.base.is_some() && model.lora.is_none() && train.freeze.is_empty() {
            let layers = shardwright_spec::Selector {
                layers: Some(shardwright_spec::Layers::ALL),
                ..Default::default()
            };
            (train.freeze, train.muon, train.optimizer.eight_bit) = (vec![layers], None, false);
        }
    }

    /// `weights` and `adapter` are the flags'.
    pub fn open(
        path: &Path,
        flags: &OverrideArgs,
        weights: Option<&Path>,
        adapter: Option<&Path>,
    ) -> Result<Self> {
        let source = Source::of(path);
        let (mut weights, mut adapter) = (weights.map(PathBuf::from), adapter.map(PathBuf::from));
        let (mut spec, mut role) = match source {
            Source::Plan => {
                let blueprint = Self::of_plan(files::read_plan(path)?, flags, weights, adapter);
                return blueprint.with_context(|| path.display().to_string());
            }
            Source::Spec => (files::read_spec(path)?, None),
            Source::Config => (import::spec(path, flags.family.as_deref())?, None),
            Source::Model => {
                let mut model = path.to_owned();
                let folder = ModelFolder::open(path)?;
                // Asking for an adapter first would cost every model on the hub a request.
                if folder.config().is_err()
                    && let Some(config) = AdapterConfig::read(&folder)?
                {
                    ensure!(adapter.is_none(), "{folder} is an adapter itself; leave out --adapter");
                    let unnamed =
                        || format!("{folder}: the adapter names no base model; give it with --weights");
                    model = weights.clone().or(config.base_model.map(PathBuf::from)).with_context(unnamed)?;
                    adapter = Some(path.into());
                }
                let read = model_spec(&model, flags.family.as_deref());
                let base = || format!("the base model of {folder}; --weights names another");
                let read = if model == path { read } else { read.with_context(base) };
                weights.get_or_insert(model);
                read?
            }
        };
        if let Some(path) = adapter.as_ref().filter(|_| spec.model.lora.is_none())
            && let Some(config) = AdapterConfig::read(&ModelFolder::open(path)?)?
        {
            let lora = hf::lora(&spec.model, config.rank, config.alpha, config.dropout, &config.tensors);
            spec.model.lora = Some(lora.map_err(|cause| anyhow!("{}: {cause}", path.display()))?);
            role = role.or((config.is_critic && source != Source::Spec).then(|| "critic".into()));
        }
        let (spec, mut flags, _) = files::with_overrides(spec, path, flags)?;
        flags.role = flags.role.or(role);
        Ok(Self { source, spec, flags, plan: None, weights, adapter })
    }

    pub fn of_plan(
        plan: Plan,
        flags: &OverrideArgs,
        weights: Option<PathBuf>,
        adapter: Option<PathBuf>,
    ) -> Result<Self> {
        ensure!(
            *flags == OverrideArgs::default(),
            "a plan's layout, sizes and precision are fixed; give those flags to `compile`, or name the spec here"
        );
        let spec = shardwright_spec::parse("the plan's spec", &plan.envelope().spec)?;
        Ok(Self {
            source: Source::Plan,
            spec,
            flags: Overrides::default(),
            plan: Some(plan),
            weights,
            adapter,
        })
    }

    /// The weights that were named, or else those that the spec was made from.
    pub fn pretrained_weights(&self) -> Result<Option<PathBuf>> {
        let advice = "name them with --weights, or ask for --random-weights";
        match (&self.weights, &self.spec.model.pretrained) {
            (Some(weights), _) => Ok(Some(weights.clone())),
            (None, Pretrained::No) => Ok(None),
            (None, Pretrained::Yes) => bail!("the model has pretrained weights; {advice}"),
            (None, Pretrained::From(place)) => {
                let folder = ModelFolder::open(place);
                folder.with_context(|| format!("cannot open the model's pretrained weights; {advice}"))?;
                Ok(Some(place.into()))
            }
        }
    }

    pub fn compile(&self, machine: &Machine, picks: Picks) -> Result<Plan> {
        self.plan.clone().map_or_else(|| machine.compile(&self.spec, &self.flags, picks), Ok)
    }
}

/// What `compile` and `search` plan for, with the file of any GPU profile.
pub fn spec_to_plan(path: &Path, flags: &OverrideArgs) -> Result<(Spec, Overrides, Option<PathBuf>)> {
    if matches!(Source::of(path), Source::Spec | Source::Plan) {
        return files::read_spec_with(path, flags);
    }
    let Blueprint { mut spec, flags: overrides, weights, .. } = Blueprint::open(path, flags, None, None)?;
    if let Some(place) = weights {
        spec.model.pretrained = std::path::absolute(&place)
            .ok()
            .filter(|whole| whole.exists())
            .unwrap_or(place)
            .to_str()
            .map_or(Pretrained::Yes, Pretrained::of);
    }
    Ok((spec, overrides, flags.gpu.as_ref().map(PathBuf::from).filter(|name| files::is_profile(name))))
}

/// With the role that it was trained in. A checkpoint has its own spec, less the cluster that it ran on.
fn model_spec(model: &Path, family: Option<&Path>) -> Result<(Spec, Option<String>)> {
    let Some(checkpoint) = Checkpoint::find(model)? else { return Ok((import::spec(model, family)?, None)) };
    let spec = shardwright_spec::parse("the checkpoint's spec", checkpoint.spec())?;
    let spec = Spec { cluster: Default::default(), parallel: Default::default(), ..spec };
    Ok((spec, Some(checkpoint.envelope().layout.role.clone())))
}
