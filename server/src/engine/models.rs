//! The clients' models, which take turns on one plan.
//!
//! The plan has adapters of the largest rank on all that can have one. A model of a lower rank, or with fewer adapters, has
//! zeros in both matrices for the rest, which then get no gradient. Its larger `alpha / rank` is made up for by holding
//! both matrices `gain` times as large, and by changing the optimizer's settings to match.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::rc::Rc;

use shardwright_runtime::host_memory::Room;
use shardwright_runtime::random::Key;
use shardwright_runtime::{
    Checkpoint, Decay, Error, OptimizerState, ParameterInfo, RateSchedule, Result, TrainedWeights, Trainer,
};

use super::job::{Adam, Job, Lora, Outcome, Weights};
use super::losses;
use crate::base::limits::{COPIES, STEP_TOKENS};

/// A model's weights, gradients, moments and compute copy, in units of its `TrainedWeights`.
const LIVE_SIZE: u64 = 4;

struct Model {
    gain: f64,
    /// Outdated while the model is `Models::changed`.
    weights: Rc<TrainedWeights>,
    /// None while it is on the device, or fresh.
    optimizer: Option<OptimizerState>,
    /// Since its last update. None if it has had no pass.
    tokens: Option<usize>,
}

pub struct Models {
    pub trainer: Trainer,
    pub most_live: usize,
    most_copies: usize,
    live: BTreeMap<String, Model>,
    base: Rc<TrainedWeights>,
    /// Snapshots and saved weights, the last used at the end.
    copies: VecDeque<(Weights, Rc<TrainedWeights>)>,
    /// The weights on the device: a copy's, or else the only ones of a model that has changed.
    shown: Option<Rc<TrainedWeights>>,
    changed: Option<String>,
    /// The model whose optimizer is on the device. Without one, that is fresh.
    learner: Option<String>,
}

/// Each adapter's `A`.
fn first_matrices(trainer: &Trainer) -> Vec<ParameterInfo> {
    trainer.plan().parameters().filter(|parameter| parameter.name.ends_with(".lora_a.weight")).collect()
}

fn rank_of(first: &ParameterInfo) -> usize {
    first.shape[first.shape.len() - 2]
}

impl Lora {
    fn adapts(&self, parameter: &str) -> bool {
        match Vec::from_iter(parameter.split('.'))[..] {
            ["lm", ..] => self.train_unembed,
            [_, _, "mlp", ..] => self.train_mlp,
            _ => self.train_attn,
        }
    }
}

impl Models {
    pub fn new(mut trainer: Trainer) -> Result<Self> {
        trainer.set_dropout(false);
        trainer.set_schedule(RateSchedule {
            decay: Decay::Constant,
            warmup_steps: 0,
            total_steps: None,
            floor: 0.0,
        })?;
        let base = Rc::new(trainer.trained_weights()?);
        let room =
            Room::now().map_or(u64::MAX, |room| room.bytes / 4 / u64::from(trainer.plan().ranks().min(8)));
        let copies = u64::MAX - trainer.highest(u64::MAX - room / base.bytes().max(1))?;
        let [most_copies, most_live] =
            [copies, copies / LIVE_SIZE].map(|count| count.clamp(*COPIES.start(), *COPIES.end()) as usize);
        let (live, copies, shown) = (BTreeMap::new(), VecDeque::new(), Some(base.clone()));
        Ok(Models {
            trainer,
            most_live,
            most_copies,
            live,
            base,
            copies,
            shown,
            changed: None,
            learner: None,
        })
    }

    pub fn run(&mut self, job: Job) -> Result<Outcome> {
        match job {
            Job::Create { model, lora } => self.create(model, lora, |own, gain| own.draw(lora, gain))?,
            Job::Load { model, lora, folder, optimizer } => {
                self.create(model, lora, |own, _| own.load(&folder, optimizer))?
            }
            Job::Pass { model, data, loss, trains } => {
                let tokens = data.iter().map(|datum| datum.targets.len()).sum::<usize>();
                let tokens = tokens + self.model(&model)?.tokens.unwrap_or(0);
                if trains && tokens > STEP_TOKENS {
                    return Err(Error::Request(format!(
                        "a step has at most {STEP_TOKENS} tokens; call `optim_step`"
                    )));
                }
                self.activate(&model, trains)?;
                let outcome = losses::pass(&mut self.trainer, &data, loss, trains)?;
                if trains {
                    self.model(&model)?.tokens = Some(tokens);
                }
                return Ok(outcome);
            }
            Job::Step { model, adam } => return self.step(model, adam),
            Job::Save { model, folder, settings } => {
                self.activate(&model, true)?;
                self.copies.retain(|(of, _)| !matches!(of, Weights::Saved(other) if *other == folder));
                self.trainer.save_alone(&folder, settings)?;
            }
            Job::Snapshot { model, name } => {
                let weights = self.copy(&Weights::Current(model))?;
                self.keep(Weights::Snapshot(name), weights);
            }
            Job::Release { model } => {
                if self.learner.as_ref() == Some(&model) {
                    self.park()?;
                }
                self.changed.take_if(|changed| *changed == model);
                self.live.remove(&model);
            }
            Job::Sample { .. } | Job::Cancel(_) => unreachable!("the engine takes these itself"),
        }
        Ok(Outcome::default())
    }

    fn model(&mut self, name: &str) -> Result<&mut Model> {
        let unknown =
            || Error::Request(format!("the model {name} was not created, or its session has ended"));
        self.live.get_mut(name).ok_or_else(unknown)
    }

    /// `fill` puts its weights on the device, beside a fresh optimizer.
    fn create(
        &mut self,
        name: String,
        lora: Lora,
        fill: impl FnOnce(&mut Self, f64) -> Result<()>,
    ) -> Result<()> {
        let most = first_matrices(&self.trainer).first().map_or(0, rank_of);
        let rank = lora.rank;
        if !(1..=most).contains(&rank) {
            let cause = format!(
                "the rank is {rank}, and this server's adapters have from 1 to {most}; --lora sets that"
            );
            return Err(Error::Request(cause));
        }
        let gain = (most as f64 / rank as f64).sqrt();
        self.park()?;
        fill(self, gain)?;
        self.live
            .insert(name.clone(), Model { gain, weights: self.base.clone(), optimizer: None, tokens: None });
        (self.shown, self.changed, self.learner) = (None, Some(name.clone()), Some(name));
        Ok(())
    }

    /// As PEFT starts a LoRA.
    fn draw(&mut self, lora: Lora, gain: f64) -> Result<()> {
        let matrices = first_matrices(&self.trainer);
        let lacks_output = lora.train_unembed && !matrices.iter().any(|first| first.name.starts_with("lm."));
        if lacks_output || !matrices.iter().any(|first| lora.adapts(&first.name)) {
            return Err(Error::Request(match lacks_output {
                true => "the served spec's `lora` has no adapter on `lm`; give `train_unembed=False`".into(),
                false => "the LoRA would train nothing".into(),
            }));
        }
        self.show(&Weights::Base)?;
        self.shown = None;
        for first in matrices {
            let (key, inputs) =
                (Key::new(lora.seed.unwrap_or(0) as u64, &first.name), first.shape[first.shape.len() - 1]);
            let (rank, bound) =
                (if lora.adapts(&first.name) { lora.rank } else { 0 }, gain / (inputs as f64).sqrt());
            let value = |at: usize| {
                let (matrix, row) = (at / inputs / rank_of(&first), at / inputs % rank_of(&first));
                let unit = (key.bits(((matrix * rank + row) * inputs + at % inputs) as u64) >> 40) as f64
                    / f64::from(1 << 23);
                if row < rank { (bound * (unit - 1.0)) as f32 } else { 0.0 }
            };
            self.trainer
                .set_parameter(&first.name, &Vec::from_iter((0..first.shape.iter().product()).map(value)))?;
        }
        Ok(())
    }

    fn load(&mut self, folder: &Path, optimizer: bool) -> Result<()> {
        self.flush()?;
        // A rank that cannot open it must not leave the others waiting.
        let found = Checkpoint::open(folder);
        if self.trainer.highest(found.is_err().into())? > 0 {
            return Err(found.err().unwrap_or(Error::Request("a rank cannot open the checkpoint".into())));
        }
        self.shown = None;
        self.trainer.load_trained(&found?, optimizer)
    }

    fn step(&mut self, name: String, adam: Adam) -> Result<Outcome> {
        let gain = self.model(&name)?.gain;
        // First as they were given, so that a refusal quotes them.
        for gain in [1.0, gain] {
            self.trainer.set_lr(adam.learning_rate * gain)?;
            self.trainer.set_betas([adam.beta1, adam.beta2])?;
            self.trainer.set_eps(adam.eps / gain)?;
            self.trainer.set_weight_decay(adam.weight_decay / gain)?;
            self.trainer.set_clip(adam.grad_clip_norm / gain)?;
        }
        if self.model(&name)?.tokens.take().is_none() {
            return Ok(Outcome::default());
        }
        self.activate(&name, true)?;
        (self.shown, self.changed) = (None, Some(name));
        let update = self.trainer.optimizer_step()?;
        if update.skipped {
            return Err(Error::Request(
                "the gradient is not finite, so it was dropped and no weight has changed".into(),
            ));
        }
        Ok(Outcome { grad_norm: Some(update.grad_norm * gain), ..Outcome::default() })
    }

    /// Puts a model's weights on the device, and perhaps its optimizer.
    fn activate(&mut self, name: &str, with_optimizer: bool) -> Result<()> {
        self.show(&Weights::Current(name.into()))?;
        if with_optimizer && self.learner.as_deref() != Some(name) {
            self.park()?;
            self.model(name)?.optimizer.take().map_or(Ok(()), |own| self.trainer.set_optimizer(own))?;
            self.learner = Some(name.into());
        }
        Ok(())
    }

    fn park(&mut self) -> Result<()> {
        let Some(name) = self.learner.take() else { return Ok(()) };
        self.model(&name)?.optimizer = Some(self.trainer.take_optimizer()?);
        Ok(())
    }

    /// Gives the host a copy of weights that only the device has.
    fn flush(&mut self) -> Result<()> {
        let Some(name) = self.changed.take() else { return Ok(()) };
        let weights = Rc::new(self.trainer.trained_weights()?);
        self.model(&name)?.weights = self.shown.insert(weights).clone();
        Ok(())
    }

    /// Puts these on the device.
    pub fn show(&mut self, weights: &Weights) -> Result<()> {
        if matches!(weights, Weights::Current(name) if self.changed.as_ref() == Some(name)) {
            return Ok(());
        }
        let copy = self.copy(weights)?;
        if !self.shown.as_ref().is_some_and(|shown| Rc::ptr_eq(shown, &copy)) {
            self.trainer.set_trained_weights(&copy)?;
            self.shown = Some(copy);
        }
        Ok(())
    }

    fn copy(&mut self, weights: &Weights) -> Result<Rc<TrainedWeights>> {
        self.flush()?;
        let kept = self.copies.iter().find(|(of, _)| of == weights).map(|(_, copy)| copy.clone());
        let copy = match (weights, kept) {
            (Weights::Base, _) => return Ok(self.base.clone()),
            (Weights::Current(name), _) => return Ok(self.model(name)?.weights.clone()),
            (_, Some(copy)) => copy,
            (Weights::Saved(folder), None) => {
                self.load(folder, false)?;
                self.shown.insert(self.trainer.trained_weights()?.into()).clone()
            }
            (Weights::Snapshot(_), None) => {
                return Err(Error::Request(format!(
                    "this sampler's weights are gone, since the server keeps the {} that were used last; \
                     weights that are saved under a name stay",
                    self.most_copies
                )));
            }
        };
        self.keep(weights.clone(), copy.clone());
        Ok(copy)
    }

    /// Saved weights give way first, since they can be read again.
    fn keep(&mut self, weights: Weights, copy: Rc<TrainedWeights>) {
        self.copies.retain(|(of, _)| *of != weights);
        self.copies.push_back((weights, copy));
        if self.copies.len() > self.most_copies {
            self.copies
                .remove(self.copies.iter().position(|(of, _)| matches!(of, Weights::Saved(_))).unwrap_or(0));
        }
    }
}
