//! The models that a command reads from: weights, an adapter and a tokenizer, with what the flags change in that.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use shardwright_driver::Plan;
use shardwright_runtime::{DataOptions, Dataset, ModelFolder, Notice, Tokenizer, TokenizerChanges, Trainer};
use shardwright_spec::Selector;

use crate::data_args::DataArgs;
use crate::source::Blueprint;
use crate::terminal::{self, counted};

pub struct Folders {
    pub weights: Option<ModelFolder>,
    adapter: Option<ModelFolder>,
    tokenizer: Option<ModelFolder>,
    changes: TokenizerChanges,
    /// Once something has needed it.
    loaded: OnceLock<Tokenizer>,
    /// Random weights still go with the model's own tokenizer.
    is_random: bool,
}

impl Folders {
    pub fn open(
        weights: Option<&Path>,
        adapter: Option<&Path>,
        reading: &DataArgs,
        is_random: bool,
    ) -> Result<Self> {
        let open = |source: Option<&Path>| source.map(ModelFolder::open).transpose();
        Ok(Self {
            weights: open(weights)?,
            adapter: open(adapter)?,
            tokenizer: open(reading.tokenizer.as_deref())?,
            changes: reading.tokenizer_changes()?,
            loaded: OnceLock::new(),
            is_random: is_random || weights.is_none(),
        })
    }

    /// That of `--tokenizer`, or else of the weights, with the template and the tokens that the flags give it.
    pub fn load_tokenizer(&self) -> Result<Option<Tokenizer>> {
        let Some(folder) = self.tokenizer.as_ref().or(self.weights.as_ref()) else {
            ensure!(
                self.changes.is_empty(),
                "--chat-template and --add-tokens change a tokenizer, and there is none; name it with --tokenizer"
            );
            return Ok(None);
        };
        if let Some(loaded) = self.loaded.get() {
            return Ok(Some(loaded.clone()));
        }
        let tokenizer = Tokenizer::load_with(folder, &self.changes)?;
        ensure!(tokenizer.is_some() || !self.needs_tokenizer(), "{folder}: the model has no tokenizer.json");
        Ok(tokenizer.inspect(|loaded| _ = self.loaded.set(loaded.clone())))
    }

    fn needs_tokenizer(&self) -> bool {
        self.tokenizer.is_some() || !self.changes.is_empty()
    }

    pub fn dataset(&self, path: &Path, plan: &Plan, options: DataOptions) -> Result<Dataset> {
        self.with_tokenizer(options, |options| Dataset::open(path, plan, options))
    }

    /// Opens the data once, since it may be long or come from a pipe. A fault in the weights' tokenizer matters only to
    /// data that cannot be read without it.
    pub fn with_tokenizer<T>(
        &self,
        options: DataOptions,
        open: impl FnOnce(DataOptions) -> shardwright_runtime::Result<T>,
    ) -> Result<T> {
        match self.load_tokenizer() {
            Ok(Some(tokenizer)) => Ok(open(options.tokenizer(tokenizer))?),
            Ok(None) => Ok(open(options)?),
            Err(fault) if self.needs_tokenizer() => Err(fault),
            Err(fault) => open(options).map_err(|_| fault),
        }
    }

    fn added_ids(&self) -> Result<Vec<u32>> {
        let changed = (!self.changes.is_empty()).then(|| self.load_tokenizer()).transpose()?.flatten();
        Ok(changed.map_or(Vec::new(), |tokenizer| tokenizer.added_ids().into()))
    }

    /// Gives the spec room for the tokens that the flags add. To be learned, their rows must train, even under LoRA.
    pub fn fit_vocabulary(&self, blueprint: &mut Blueprint, trains: bool) -> Result<()> {
        let added = self.added_ids()?;
        let Some(&last) = added.iter().max() else { return Ok(()) };
        let (is_fixed, spec) = (blueprint.plan.is_some(), &mut blueprint.spec);
        let (needed, tokens) = (u64::from(last) + 1, counted(added.len() as u64, "new token"));
        ensure!(
            !is_fixed || needed <= spec.model.vocab,
            "with {tokens} the vocabulary is {needed}, and the plan has {}; name the spec or the model in its place",
            spec.model.vocab
        );
        spec.model.vocab = spec.model.vocab.max(needed);
        let modules = if spec.model.lm_head.tied { &["embedding"][..] } else { &["embedding", "lm"] };
        for module in modules.iter().filter(|_| trains) {
            let is_frozen = |spec: &shardwright_spec::Spec| {
                let parameters = spec.model.parameters_with(&spec.model.heads());
                parameters
                    .iter()
                    .any(|one| one.name == format!("{module}.weight") && spec.treatment(one).frozen)
            };
            if is_frozen(spec)
                && !is_fixed
                && let Some(lora) = &mut spec.model.lora
            {
                lora.train.push(Selector { path: vec![module.to_string()], ..Selector::default() });
                terminal::notice(format_args!("`{module}` trains beside the adapters, to learn {tokens}"));
            }
            ensure!(
                !is_frozen(spec),
                "`{module}` is frozen, so {tokens} could never be learned; let it train"
            );
        }
        Ok(())
    }

    /// Has the trainer's checkpoints carry the tokenizer as it is used, and stop where the trained turns end.
    pub fn give_tokenizer(&self, trainer: &mut Trainer, has_chats: bool) -> Result<()> {
        // Loaded weights have brought their tokenizer's files along.
        let unloaded = self.weights.as_ref().filter(|_| self.is_random && self.loaded.get().is_some());
        self.tokenizer.as_ref().or(unloaded).map(|folder| trainer.set_tokenizer_files(folder)).transpose()?;
        let Some(tokenizer) = self.loaded.get() else { return Ok(()) };
        let stop_ids = if has_chats { tokenizer.stop_ids() } else { Vec::new() };
        trainer.set_tokenizer_changes(tokenizer.changed_files(), &stop_ids).context("the tokenizer")
    }

    pub fn is_random(&self) -> bool {
        self.is_random
    }

    /// Keeps the tokenizer.
    pub fn make_random(&mut self) {
        (self.is_random, self.adapter) = (true, None);
    }

    pub fn give_weights(&self, trainer: &mut Trainer, seed: u64) -> Result<()> {
        trainer.set_seed(seed);
        trainer.set_new_tokens(&self.added_ids()?)?;
        let mut notices = match self.weights.as_ref().filter(|_| !self.is_random) {
            Some(folder) => trainer.load_weights(folder)?,
            None => trainer.init_weights().map(|()| Vec::new())?,
        };
        if let Some(folder) = &self.adapter {
            let loaded = trainer.load_adapter(folder)?;
            notices.retain(|notice| match notice {
                Notice::NewAdapters => false,
                Notice::NewHead(head) => !loaded.iter().any(|name| name.starts_with(head)),
                _ => true,
            });
        }
        notices.into_iter().for_each(terminal::notice);
        Ok(())
    }

    pub fn notice_random_weights(&self, seed: u64) {
        if self.is_random {
            let why = if self.weights.is_none() { "there is no --weights, so " } else { "" };
            terminal::notice(format_args!("{why}the weights are random (seed {seed})"));
        }
    }
}
