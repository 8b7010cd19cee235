//! The trainer's state from outside: loading, initialising and reading it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use shardwright_plan::{BaseRole, Category, Stage};

use super::{Gradients, Trainer};
use crate::Notice;
use crate::PlanInternals;
use crate::execute::state::{Assembly, Normals, Uploader, WEIGHT, assemble, initial_values};
use crate::files::names::is_companion;
use crate::weights::checkpoint::{Contents, Origin};
use crate::weights::companions::Companions;
use crate::weights::vocabulary::NewTokens;
use crate::weights::{peft, pretrained};
use crate::{Checkpoint, Error, ModelFolder, Result};

impl Trainer {
    /// Lets [`Self::load_weights`] and [`Self::resume`] take weights of the right shapes whose model has other maths than
    /// the plan's, such as another RoPE base. Otherwise they refuse, and name the differences.
    pub fn allow_model_change(&mut self) {
        self.loading.allow_change = true;
    }

    /// The folder or hub id that now has the base model of a LoRA checkpoint, for [`Self::load_weights`] and
    /// [`Self::resume`]. It must have the weights that the run started from.
    pub fn set_base_model(&mut self, place: impl Into<PathBuf>) {
        self.loading.base = Some(place.into());
    }

    /// Tokens that the weights of the next [`Self::load_weights`] do not know. The plan's vocabulary may then be larger
    /// than theirs. In the embedding and the output layer, these rows and any added ones start as the mean of the others.
    pub fn set_new_tokens(&mut self, ids: &[u32]) -> Result<()> {
        self.require_in_vocabulary(ids).map(|()| self.loading.new_tokens = NewTokens(ids.into()))
    }

    fn require_in_vocabulary(&self, ids: &[u32]) -> Result<()> {
        let vocab = self.plan.vocab();
        let outside = |id| {
            Error::Request(format!("token {id} is outside the plan's vocabulary of {vocab}; raise `vocab`"))
        };
        ids.iter().find(|&&id| id as usize >= vocab).map_or(Ok(()), |id| Err(outside(id)))
    }

    /// Starts a run from the weights of a Hugging Face model or a checkpoint, with a fresh optimizer.
    /// The model's tokenizer files go into later checkpoints. If the weights are refused, nothing changes.
    /// Their config or spec must have the plan's maths, unless [`Self::allow_model_change`] was called.
    ///
    /// They may be another role's. Heads that the plan lacks are passed over, and a value head, an MTP head or adapters that
    /// they lack start as in [`Self::init_weights`], with a notice.
    pub fn load_weights(&mut self, folder: &ModelFolder) -> Result<Vec<Notice>> {
        self.finish_save()?;
        let open = || Ok((folder.companions()?, folder.local().map(Checkpoint::find).transpose()?.flatten()));
        let (companions, checkpoint) = self.ranks.agree("load_weights", || 0, open())?;
        let (plan, loading) = (&self.plan, &self.loading);
        let (new, origin) = match checkpoint {
            Some(checkpoint) => checkpoint.restore(&mut self.ranks, plan, Contents::Weights, loading)?,
            None => {
                let unchecked = loading.allow_change || companions.config.is_empty();
                let differences =
                    if unchecked { Vec::new() } else { plan.differences_from_config(&companions.config) };
                pretrained::load(&mut self.ranks, plan, folder, &loading.new_tokens, differences)?
            }
        };
        self.output.inputs = folder.local().and_then(|path| path.canonicalize().ok()).into_iter().collect();
        if !new.is_empty() {
            let is_new = |name: &str| pretrained::optional_part(name).is_some_and(|head| new.contains(&head));
            self.initialise(is_new, None)?;
        }
        (self.companions, self.origin, self.loading.new_tokens) = (companions, origin, NewTokens::default());
        self.overrides.pretrained = true;
        let notice =
            |part| if part == pretrained::ADAPTERS { Notice::NewAdapters } else { Notice::NewHead(part) };
        self.start_run().map(|()| new.into_iter().map(notice).collect())
    }

    /// Starts a run from the present weights and a LoRA in PEFT's format, with a fresh optimizer. The spec's `lora` must
    /// have its rank, alpha and targets, and train the modules that it saves whole. If it is refused, nothing changes.
    ///
    /// Returns the names of the parameters that it replaced.
    pub fn load_adapter(&mut self, folder: &ModelFolder) -> Result<Vec<String>> {
        self.require_weights()?;
        self.finish_save()?;
        let loaded = peft::load(&mut self.ranks, self.plan.body(), folder)?;
        self.origin.inherited.retain(|name, _| !loaded.contains(name));
        self.output.inputs.extend(folder.local().and_then(|path| path.canonicalize().ok()));
        self.start_run().map(|()| loaded)
    }

    /// Starts a run from random weights. Each depends only on the seed, its parameter's name and its index.
    pub fn init_weights(&mut self) -> Result<()> {
        self.initialise(|_| true, None)?;
        self.overrides.pretrained = false;
        self.start_run()
    }

    pub(super) fn initialise(
        &mut self,
        chosen: impl Fn(&str) -> bool + Sync,
        drawn: Option<&Normals>,
    ) -> Result<()> {
        self.finish_save()?;
        self.ranks.agree("init_weights", || crc32fast::hash(&self.seed.to_le_bytes()), Ok(()))?;
        if self.plan.body().state.parameters.iter().all(|parameter| chosen(&parameter.name)) {
            (self.origin, self.output.inputs) = (Origin::default(), Vec::new());
        }
        self.ranks.each("make the weights", |executor| {
            let mut uploader = Uploader::default();
            self.plan.body().state.parameters.iter().filter(|parameter| chosen(&parameter.name)).try_for_each(
                |parameter| {
                    uploader.tensor(executor, parameter, WEIGHT, initial_values(parameter, self.seed, drawn))
                },
            )
        })?;
        Ok(())
    }

    /// Has later checkpoints carry this model's tokenizer files, in place of any that came with the weights.
    pub fn set_tokenizer_files(&mut self, folder: &ModelFolder) -> Result<()> {
        self.companions.take_tokenizer(folder.companions()?);
        Ok(())
    }

    /// Has later checkpoints and exports carry `files` in place of the tokenizer's files of those names, and add
    /// `stop_ids` to `eos_token_id` in `config.json` and `generation_config.json`. It holds whatever is loaded later.
    pub fn set_tokenizer_changes(
        &mut self,
        files: BTreeMap<String, Vec<u8>>,
        stop_ids: &[u32],
    ) -> Result<()> {
        if let Some(name) = files.keys().find(|name| !is_companion(name)) {
            return Err(Error::Request(format!(
                "`{name}` is not one of a tokenizer's files, such as tokenizer.json"
            )));
        }
        self.require_in_vocabulary(stop_ids)?;
        self.tokenizer_changes = Companions { files, stop_ids: stop_ids.into(), ..Companions::default() };
        Ok(())
    }

    /// What goes with the weights into a checkpoint or an export.
    pub(super) fn carried(&self) -> Companions {
        let (mut companions, changes) = (self.companions.clone(), self.tokenizer_changes.clone());
        companions.files.extend(changes.files);
        Companions { stop_ids: changes.stop_ids, ..companions }.for_plan(&self.plan)
    }

    pub(super) fn start_run(&mut self) -> Result<()> {
        self.ranks.each("start the run", |executor| {
            if self.has_weights {
                executor.fill(Category::Moments, 0)?;
            }
            executor.finish()
        })?;
        if self.has_weights {
            self.output.start_another_run();
            self.amaxes = Default::default();
        }
        self.overrides.ends_at_zero = false;
        (self.steps, self.has_weights, self.gradients) = (0, true, Gradients::Stale);
        Ok(())
    }

    /// A parameter's values, row-major.
    pub fn parameter(&mut self, name: &str) -> Result<Vec<f32>> {
        self.require_weights()?;
        let parameter = self.plan.parameter(name)?;
        assemble(&mut self.ranks, parameter, BaseRole::Weights, Assembly::Owned)
    }

    /// Replaces a parameter's values, and leaves its optimizer state.
    pub fn set_parameter(&mut self, name: &str, values: &[f32]) -> Result<()> {
        self.require_weights()?;
        self.settle_gradients()?;
        let parameter = &self.plan.parameter(name)?.clone();
        if values.len() as u64 != parameter.elements() {
            let (count, shape) = (values.len(), parameter.shape());
            return Err(Error::Request(format!("{count} values for `{name}`, whose shape is {shape:?}")));
        }
        self.ready_for_weights()?;
        self.ranks.agree(&format!("set {name}"), || crc32fast::hash(bytemuck::cast_slice(values)), Ok(()))?;
        self.origin.inherited.remove(name);
        let source = |first: usize, out: &mut [f32]| out.copy_from_slice(&values[first..][..out.len()]);
        self.ranks
            .each("set_parameter", |executor| Uploader::default().tensor(executor, parameter, WEIGHT, source))
            .map(drop)
    }

    /// Before a weight changes other than by an update.
    pub(super) fn ready_for_weights(&mut self) -> Result<()> {
        let is_quantised = |stage: &Stage| stage.regions_of(Category::Quantized).next().is_some();
        if self.gradients == Gradients::Pending && self.plan.body().stages.iter().any(is_quantised) {
            let cause =
                "FP8 weights are quantised once a step; call `optimizer_step` or `discard_gradients` first";
            return Err(Error::Request(cause.into()));
        }
        if self.gradients == Gradients::Cleared {
            self.gradients = Gradients::Stale;
        }
        Ok(())
    }

    /// A parameter's gradient, before clipping. After an update it can be read until the next pass.
    pub fn gradient(&mut self, name: &str) -> Result<Vec<f32>> {
        let parameter = self.plan.parameter(name)?;
        let frozen = || Error::Request(format!("`{name}` is frozen, and has no gradient"));
        parameter.training.ok_or_else(frozen)?;
        let how = match self.gradients {
            Gradients::Pending => Assembly::Summed,
            Gradients::Applied => Assembly::Owned,
            Gradients::Stale | Gradients::Cleared => {
                return Err(Error::Request("there are no gradients; call `forward_backward` first".into()));
            }
        };
        let (parameter, factor) = (parameter.clone(), self.settle_gradients()?);
        let gradient = assemble(&mut self.ranks, &parameter, BaseRole::Gradients, how)?;
        Ok(gradient.into_iter().map(|value| value * factor).collect())
    }
}
