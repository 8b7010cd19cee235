//! A trainer with the model, the tokenizer and the defaults that `train` would give it, for a loop of the caller's.

use std::path::{Path, PathBuf};

use shardwright_driver::Plan;
use shardwright_plan::task::Seed;
use shardwright_runtime::{
    Checkpoint, Document, Drawn, Error, Example, ModelFolder, Notice, Pass, PlanInternals, Rendezvous,
    Sample, Sampling, Scores, Step, Steps, Trainer,
};

use super::error::{Result, require};
use super::keywords::{self, Keywords};
use super::reading::{Input, Purpose, Reading};
use super::{Evaluation, Export};
use crate::folders::Folders;
use crate::inputs::Inputs;
use crate::machine::{Machine, Picks};
use crate::source::Blueprint;
use crate::train::rate::{self, ScheduleArgs};
use crate::train::references::References;
use crate::train::{Args, sizes, start};
use crate::{data, terminal};

pub enum Model {
    /// Whatever `train` takes.
    Named(PathBuf),
    /// Its weights are loaded only once they are needed, since the caller may give others.
    Compiled(Plan),
}

/// An example's tokens, its labels, and any weights.
pub type Encoded = (Vec<u32>, Vec<i32>, Option<Vec<f32>>);

pub struct Session {
    trainer: Trainer,
    plan: Plan,
    args: Args,
    blueprint: Blueprint,
    folders: Folders,
    has_weights: bool,
    reading: Reading,
    /// Whether records with prompts were read for training; `None` until there is any record.
    has_chats: Option<bool>,
    references: References,
}

impl Session {
    pub fn open(model: Model, keywords: Keywords, job: Option<Rendezvous>) -> Result<Self> {
        let is_named = matches!(model, Model::Named(_));
        let args = arguments(if let Model::Named(path) = &model { path } else { "plan".as_ref() }, keywords)?;
        let inputs = &args.inputs;
        require(!inputs.simulate || job.is_none(), "simulated ranks share one process, and join no job")?;
        let (flags, weights, adapter) = (&inputs.overrides, inputs.weights.clone(), inputs.adapter.clone());
        let mut blueprint = match model {
            Model::Named(path) => Blueprint::open(&path, flags, weights.as_deref(), adapter.as_deref())?,
            Model::Compiled(plan) => Blueprint::of_plan(plan, flags, weights, adapter)?,
        };
        let folders = match is_named {
            true => inputs.folders(&blueprint)?,
            false => inputs.folders_with(blueprint.pretrained_weights().ok().flatten(), &blueprint)?,
        };
        require(
            folders.weights.is_some() || blueprint.adapter.is_none(),
            "an adapter needs its base model; name that with --weights",
        )?;
        if is_named {
            sizes::limit_micro_batch(&mut blueprint);
        }
        folders.fit_vocabulary(&mut blueprint, true)?;
        let machine = Machine::find(inputs.device, job.as_ref())?;
        let plan = blueprint.compile(&machine, Picks::Layout)?;
        inputs.reading.check_columns(&plan)?;
        if is_named && folders.weights.is_some() {
            start::check_positions(&args, &blueprint.spec.model, &plan, &folders)?;
        }

        let mut trainer = match job {
            Some(job) => Trainer::join(&plan, machine.device, job)?,
            None if inputs.simulate || plan.ranks() == 1 => Trainer::simulated(&plan, machine.device)?,
            None => {
                return Err(super::Error::Input(format!(
                    "the plan is for {} ranks; start a process for each and give it a `job`, or run them all in this \
                 one with `simulate=True`",
                    plan.ranks()
                )));
            }
        };
        trainer.set_seed(inputs.seed.unwrap_or(0));
        inputs.prepare_loading(&mut trainer);
        args.keep.into_iter().for_each(|checkpoints| trainer.set_keep(checkpoints));
        match args.steps.map(Steps::exactly) {
            Some(steps) => {
                rate::set(&mut trainer, &args, start::basis(&args, &blueprint, None, false, &folders), steps)?
            }
            None => rate::set_numbers(&mut trainer, &args)?,
        }

        let (reading, references) = Default::default();
        let mut session = Self {
            trainer,
            plan,
            args,
            blueprint,
            folders,
            has_weights: false,
            reading,
            has_chats: None,
            references,
        };
        if session.args.inputs.random_weights {
            session.init_weights()?;
        } else if is_named {
            let (loaded, mut notices) = terminal::collect_notices(|| session.loaded().map(drop));
            let asks_for_adapters = session.args.inputs.overrides.lora.is_some();
            notices.retain(|notice| !asks_for_adapters || *notice != Notice::NewAdapters.to_string());
            notices.into_iter().for_each(terminal::notice);
            loaded?;
        }
        Ok(session)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// For calls that need no weights.
    pub fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    /// With the model's own weights, if it has any and the caller gave no others.
    pub fn loaded(&mut self) -> Result<&mut Trainer> {
        if !self.has_weights && self.blueprint.pretrained_weights()?.is_some() {
            self.start_from(self.args.inputs.folders(&self.blueprint)?)?;
        }
        Ok(&mut self.trainer)
    }

    pub fn init_weights(&mut self) -> Result<()> {
        self.trainer.init_weights()?;
        self.folders.make_random();
        (self.has_weights, self.references) = (true, References::default());
        Ok(self.folders.give_tokenizer(&mut self.trainer, self.has_chats == Some(true))?)
    }

    pub fn load_weights(&mut self, model: &Path) -> Result<()> {
        self.start_from(Folders::open(Some(model), None, &self.args.inputs.reading, false)?)
    }

    pub fn load_adapter(&mut self, adapter: &Path) -> Result<Vec<String>> {
        let replaced = self.loaded()?.load_adapter(&ModelFolder::open(adapter)?)?;
        self.references = References::default();
        Ok(replaced)
    }

    /// DPO's reference scores stay, since they are those of the run's first weights.
    pub fn resume(&mut self, run: &Path) -> Result<()> {
        let checkpoint = Checkpoint::open(run)?;
        let folders = Folders::open(Some(checkpoint.path()), None, &self.args.inputs.reading, false)?;
        self.trainer.resume(&checkpoint)?;
        self.take_tokenizer(folders)
    }

    fn start_from(&mut self, folders: Folders) -> Result<()> {
        let seed = self.trainer.seed();
        folders.give_weights(&mut self.trainer, seed)?;
        self.references = References::default();
        self.take_tokenizer(folders)
    }

    /// Of the weights that were just loaded. It is read now, since a checkpoint may be gone by the first record.
    fn take_tokenizer(&mut self, folders: Folders) -> Result<()> {
        // A fault in it is the error of the first record that needs it.
        _ = folders.load_tokenizer();
        self.reading.change_tokenizer();
        self.trainer.set_tokenizer_changes(Default::default(), &[])?;
        (self.folders, self.has_weights) = (folders, true);
        Ok(self.folders.give_tokenizer(&mut self.trainer, self.has_chats == Some(true))?)
    }

    pub fn save(&mut self, folder: &Path, eval_loss: Option<f64>, force: bool) -> Result<()> {
        let trainer = self.loaded()?;
        eval_loss.into_iter().for_each(|loss| trainer.set_eval_loss(loss));
        force.then(|| trainer.prepare_output(folder, true)).transpose()?;
        Ok(trainer.save(folder, None)?)
    }

    pub fn export(&mut self, folder: &Path, export: Export) -> Result<()> {
        require(
            export.format != "hf" || export.base_model.is_none(),
            "a trainer holds all its weights, and needs no base model to merge; leave out `base_model`",
        )?;
        let options = export.options()?;
        self.loaded()?.export(folder, &options)?.into_iter().for_each(terminal::notice);
        Ok(())
    }

    pub fn encode(&mut self, inputs: Vec<Input>) -> Result<Vec<Encoded>> {
        let encoded = |one: &Example| (one.tokens().into(), data::labels(one), one.weights().map(Vec::from));
        Ok(self
            .read(inputs, Purpose::Encode)?
            .iter()
            .flat_map(|document| &document.pieces)
            .map(encoded)
            .collect())
    }

    /// As the command `data` prints them.
    pub fn show(&mut self, inputs: Vec<Input>) -> Result<String> {
        let (documents, tokenizer) =
            (self.documents(inputs, Purpose::Encode)?, self.folders.load_tokenizer()?);
        let shown =
            |document| Ok(data::shown(document, tokenizer.as_ref())?.trim_end_matches('\n').to_owned());
        Ok(documents.iter().map(shown).collect::<anyhow::Result<Vec<_>>>()?.join("\n"))
    }

    /// A result for each input, or two for a pair. The pieces of a text are joined.
    pub fn score(&mut self, inputs: Vec<Input>) -> Result<Vec<Scores>> {
        let documents = self.read(inputs, Purpose::Score)?;
        let counts = documents.iter().flat_map(|document| match document.is_pair {
            true => vec![document.pieces.len() / 2; 2],
            false => vec![document.pieces.len()],
        });
        let counts: Vec<_> = counts.collect();
        let mut scores =
            self.run(documents, |own, examples| Ok(own.trainer.score_fully(&examples)?))?.into_iter();
        let join = |mut whole: Scores, piece: Scores| {
            whole.scores.extend(piece.scores);
            whole.entropy.iter_mut().zip(piece.entropy).for_each(|(whole, piece)| whole.extend(piece));
            whole.top.iter_mut().zip(piece.top).for_each(|(whole, piece)| whole.extend(piece));
            whole
        };
        Ok(counts
            .into_iter()
            .map(|count| scores.by_ref().take(count).reduce(join).unwrap_or_default())
            .collect())
    }

    /// Each prompt's tokens, with its samples. `each` sees the tokens of every pass, and says whether to go on.
    pub fn generate(
        &mut self,
        inputs: Vec<Input>,
        sampling: &Sampling,
        mut each: impl FnMut(&[Drawn]) -> bool,
    ) -> Result<Vec<(Vec<u32>, Vec<Sample>)>> {
        self.loaded()?;
        let (documents, tokenizer) =
            (self.documents(inputs, Purpose::Prompt)?, self.folders.load_tokenizer()?);
        let prompts: Vec<_> = documents.iter().map(|one| one.pieces[0].tokens().to_vec()).collect();
        let each = |drawn: &[Drawn]| require(each(drawn), "generation was stopped");
        let samples = self.trainer.sampler(tokenizer.as_ref())?.complete(&prompts, sampling, each)?;
        Ok(prompts.into_iter().zip(samples).collect())
    }

    /// Keeps the present weights' scores of these pairs as DPO's reference.
    pub fn score_reference(&mut self, inputs: Vec<Input>) -> Result<()> {
        require(self.is_dpo(), "only a role with `loss = dpo` has a reference")?;
        require(
            self.trainer.steps() == 0,
            "the weights are no longer the reference's; call `score_reference` before the first step, or before `resume`",
        )?;
        let documents = self.read(inputs, Purpose::Train)?;
        self.run(documents, |own, examples| own.references.score(&mut own.trainer, &examples))
    }

    pub fn evaluate(&mut self, inputs: Vec<Input>) -> Result<Evaluation> {
        let evaluation = self.with_loss(inputs, Purpose::Evaluate, |trainer, plan, examples| {
            Evaluation::of(plan, None, |take| take(trainer, examples))
        })?;
        require(evaluation.targets > 0, "these examples have no unmasked target, so they have no loss")?;
        Ok(evaluation)
    }

    pub fn step(&mut self, inputs: Vec<Input>) -> Result<Step> {
        self.with_loss(inputs, Purpose::Train, |trainer, _, examples| Ok(trainer.step(&examples)?))
    }

    pub fn forward_backward(&mut self, inputs: Vec<Input>) -> Result<Pass> {
        self.with_loss(
            inputs,
            Purpose::Train,
            |trainer, _, examples| Ok(trainer.forward_backward(&examples)?),
        )
    }

    pub fn forward_backward_scored(&mut self, inputs: Vec<Input>) -> Result<(Pass, Vec<Scores>)> {
        self.with_loss(inputs, Purpose::TrainInOrder, |trainer, _, examples| {
            Ok(trainer.forward_backward_scored(&examples)?)
        })
    }

    pub fn backward(
        &mut self,
        inputs: Vec<Input>,
        scores: &[Vec<f32>],
        entropies: Option<&[Vec<f32>]>,
    ) -> Result<Pass> {
        let documents = self.read(inputs, Purpose::TrainInOrder)?;
        self.run(documents, |own, examples| {
            Ok(match entropies {
                None => own.trainer.backward(&examples, scores)?,
                Some(entropies) => own.trainer.backward_with_entropy(&examples, scores, entropies)?,
            })
        })
    }

    fn is_dpo(&self) -> bool {
        matches!(self.plan.body().task.seed, Seed::Dpo { .. })
    }

    fn documents(&mut self, inputs: Vec<Input>, purpose: Purpose) -> Result<Vec<Document>> {
        Ok(self.reading.documents(inputs, purpose, (&self.plan, &self.args.inputs.reading, &self.folders))?)
    }

    /// Also has checkpoints and exports stop where the turns that were read for training end.
    fn read(&mut self, inputs: Vec<Input>, purpose: Purpose) -> Result<Vec<Document>> {
        let may_train = !matches!(purpose, Purpose::Score | Purpose::Evaluate)
            && inputs.iter().any(|input| matches!(input, Input::Record(_)));
        let documents = self.documents(inputs, purpose)?;
        let has_chats = documents.iter().any(|document| document.has_prompt);
        if may_train && Some(has_chats) > self.has_chats {
            self.folders.give_tokenizer(&mut self.trainer, has_chats)?;
            self.has_chats = Some(has_chats);
        }
        Ok(documents)
    }

    /// An error names an example by the caller's index.
    fn run<T>(
        &mut self,
        documents: Vec<Document>,
        call: impl FnOnce(&mut Self, Vec<Example>) -> anyhow::Result<T>,
    ) -> Result<T> {
        self.loaded()?;
        let pieces =
            |(index, document): (usize, Document)| document.pieces.into_iter().map(move |one| (index, one));
        let (indices, examples): (Vec<_>, _) = documents.into_iter().enumerate().flat_map(pieces).unzip();
        call(self, examples).map_err(|mut error| {
            if let Some(Error::Example { index, .. }) = error.downcast_mut() {
                *index = indices[*index];
            }
            error.into()
        })
    }

    /// Gives DPO's pairs their reference scores first.
    fn with_loss<T>(
        &mut self,
        inputs: Vec<Input>,
        purpose: Purpose,
        call: impl FnOnce(&mut Trainer, &Plan, Vec<Example>) -> anyhow::Result<T>,
    ) -> Result<T> {
        let documents = self.read(inputs, purpose)?;
        self.run(documents, |own, mut examples| {
            if own.is_dpo() {
                let unscored = examples.iter().position(|example| own.references.lacks(example));
                if let Some(index) = unscored.filter(|_| own.trainer.steps() > 0) {
                    let cause = "the reference model has not scored this pair, and the weights have changed since; \
                                 give all pairs to `score_reference` before the first step, or before `resume`";
                    return Err(Error::Example { index, cause: cause.into() }.into());
                }
                own.references.score(&mut own.trainer, &examples)?;
                examples = own.references.attach(examples)?;
            }
            call(&mut own.trainer, &own.plan, examples)
        })
    }
}

/// Of `train`'s flags, a trainer takes those that concern neither the data's files nor the loop.
fn arguments(model: &Path, mut keywords: Keywords) -> Result<Args> {
    for keyword in keywords.keys().map(String::as_str).filter(|keyword| keywords::has::<Args>(keyword)) {
        let is_of_schedule = keywords::has::<ScheduleArgs>(keyword);
        require(
            !is_of_schedule || keywords.contains_key("steps"),
            format!("`{keyword}` shapes the rate over a run; give its length with `steps`"),
        )?;
        let is_of_model =
            keywords::has::<Inputs>(keyword) && !["timeout", "skip_bad_records"].contains(&keyword);
        require(
            is_of_schedule
                || is_of_model
                || ["steps", "lr", "weight_decay", "clip", "keep"].contains(&keyword),
            format!(
                "`{keyword}` is for `shardwright.train`, which runs a whole job; a trainer does not take it"
            ),
        )?;
    }
    // The flags that say how records are read need it.
    keywords.insert("data".into(), vec!["records".into()]);
    Ok(keywords::parse(keywords::train_words(model, &keywords)?)?)
}
