//! The passes and updates that a caller asks for, and how one runs on the ranks.

use shardwright_plan::task::{Rule, Seed};
use shardwright_plan::{Column, Op, Program};

use super::dpo::Preferences;
use super::results::{self, Readings};
use super::{Gradients, Queue, Trainer};
use crate::PlanInternals;
use crate::base::random::Key;
use crate::base::report::check_bounds;
use crate::execute::executor::{Ending, Executor};
use crate::execute::pack::{Dropout, Objective, Packing, Upstream};
use crate::{Error, Example, Result};
use crate::{Pass, Scores, Step, Update};

/// What a pass does besides taking its loss.
#[derive(Clone, Copy)]
pub(super) struct Work {
    /// `Score` adds no gradients, and `Close` ends with an update.
    pub(super) ending: Ending,
    /// The examples of the step's earlier passes, whose masks come first. None for no dropout.
    pub(super) earlier: Option<u64>,
    /// What the sum of the trunk's losses is divided by for its gradients, in place of the pass's own count.
    pub(super) divisor: Option<u64>,
}

impl Work {
    /// That of a step's first pass.
    pub(super) fn first(ending: Ending) -> Self {
        Work { ending, earlier: Some(0), divisor: None }
    }
}

impl Trainer {
    /// [`Self::forward_backward`] and [`Self::optimizer_step`], with one wait for the device.
    pub fn step(&mut self, examples: &[Example]) -> Result<Step> {
        self.lr_at(self.steps + 1)?;
        let (pass, update) = if self.gradients == Gradients::Pending {
            (self.add("step", examples, Objective::Loss)?.0, self.apply()?)
        } else {
            let (pass, update, _) =
                self.run("step", examples, Objective::Loss, Work::first(Ending::Close))?;
            self.accumulation = Default::default();
            (pass, update.expect("a closing pass updates"))
        };
        check_bounds(&self.plan.body().task.bounds, Some(&pass), Some(update))?;
        Ok(Step { pass, update })
    }

    /// Adds the gradients of the role's loss over the examples. Any number of them will do: they are packed into as many
    /// micro-batches as they need. The report is of these examples alone.
    ///
    /// Several calls before [`Self::optimizer_step`] give the gradients of one call with all their examples.
    pub fn forward_backward(&mut self, examples: &[Example]) -> Result<Pass> {
        Ok(self.accumulate("forward_backward", examples, Objective::Loss)?.0)
    }

    /// As [`Self::forward_backward`], and also returns the pass's scores. Without dropout they are those of
    /// [`Self::score_fully`], bit for bit. The head then works on masked tokens too.
    pub fn forward_backward_scored(&mut self, examples: &[Example]) -> Result<(Pass, Vec<Scores>)> {
        self.accumulate("forward_backward_scored", examples, Objective::ScoredLoss)
    }

    /// Adds the gradients of a caller's own loss. `gradients` holds that loss's derivative by each number that
    /// [`Self::score`] returns for these examples. Masks, weights and the divisor play no part; a zero masks a token.
    /// An MTP head and routers add their own terms, and the report's loss is theirs alone.
    pub fn backward(&mut self, examples: &[Example], gradients: &[impl AsRef<[f32]>]) -> Result<Pass> {
        self.upstream(examples, Upstream { scores: &slices(gradients), entropies: None })
    }

    /// As [`Self::backward`], for a loss that also depends on the entropies of [`Self::score_fully`].
    pub fn backward_with_entropy(
        &mut self,
        examples: &[Example],
        gradients: &[impl AsRef<[f32]>],
        entropy_gradients: &[impl AsRef<[f32]>],
    ) -> Result<Pass> {
        if !self.plan.body().task.rule.columns().contains(&Column::EntropyWeight) {
            let cause = "this plan's head takes no gradient of the entropy; compile a role with `heads = [lm], loss = custom`";
            return Err(Error::Request(cause.into()));
        }
        self.upstream(
            examples,
            Upstream { scores: &slices(gradients), entropies: Some(&slices(entropy_gradients)) },
        )
    }

    fn upstream(&mut self, examples: &[Example], gradients: Upstream) -> Result<Pass> {
        let mut lists = gradients.entropies.into_iter().chain([gradients.scores]).map(<[_]>::len);
        if let Some(lists) = lists.find(|&lists| lists != examples.len()) {
            return Err(Error::Request(format!(
                "{lists} lists of gradients for {} examples",
                examples.len()
            )));
        }
        let mut ops = self.plan.body().routines.iter().flat_map(|routine| &routine.ops);
        if ops.any(|op| matches!(op, Op::Head(head) if head.z_loss != 0.0 || head.label_smoothing != 0.0)) {
            let cause = "this plan's z-loss or label smoothing would be mixed into your gradients; \
                         compile one without them";
            return Err(Error::Request(cause.into()));
        }
        let rule = self.plan.body().task.rule;
        if rule.inputs() > 0 || matches!(rule, Rule::Distill { .. }) {
            let cause = "this plan's head computes a loss of its own; compile a role with `loss = custom`";
            return Err(Error::Request(cause.into()));
        }
        Ok(self.accumulate("backward", examples, Objective::Upstream(gradients))?.0)
    }

    fn accumulate(
        &mut self,
        what: &str,
        examples: &[Example],
        objective: Objective,
    ) -> Result<(Pass, Vec<Scores>)> {
        let (pass, scores) = self.add(what, examples, objective)?;
        check_bounds(&self.plan.body().task.bounds, Some(&pass), None).map(|()| (pass, scores))
    }

    /// The role's loss and metrics, from the forward pass alone and without dropout. It changes nothing, and gradients
    /// that await an update are kept.
    pub fn evaluate(&mut self, examples: &[Example]) -> Result<Pass> {
        let work = Work { earlier: None, ..Work::first(Ending::Score) };
        Ok(self.run("evaluate", examples, Objective::Loss, work)?.0)
    }

    /// As [`Self::evaluate`], and also returns the scores of the same pass.
    pub fn evaluate_scored(&mut self, examples: &[Example]) -> Result<(Pass, Vec<Scores>)> {
        let work = Work { earlier: None, ..Work::first(Ending::Score) };
        self.run("evaluate", examples, Objective::ScoredLoss, work).map(|(pass, _, scores)| (pass, scores))
    }

    pub(super) fn run(
        &mut self,
        what: &str,
        examples: &[Example],
        objective: Objective,
        work: Work,
    ) -> Result<(Pass, Option<Update>, Vec<Scores>)> {
        let lr = (work.ending == Ending::Close).then(|| self.lr_at(self.steps + 1)).transpose()?;
        let preferences = self.preferences(what, examples, objective)?;
        let gradients: Vec<_> =
            preferences.iter().flat_map(|pairs| &pairs.gradients).map(Vec::as_slice).collect();
        let upstream = Objective::Upstream(Upstream { scores: &gradients, entropies: None });
        let objective = if preferences.is_some() { upstream } else { objective };
        let (mut packing, prepare) = self.begin(what, examples, objective, work)?;
        let count = preferences.as_ref().map_or(packing.totals[0].count, Preferences::pairs);
        packing.share = work.divisor.map_or(1.0, |divisor| count.max(1) as f64 / divisor as f64);
        let (update, step) = (lr.map(|lr| self.update(lr, 1.0)), self.steps + 1);
        let outcomes = self.ranks.run(|executor| {
            prepare(executor)?;
            let fetches = executor.pass(&packing, work.ending, results::columns(&packing))?;
            update.iter().try_for_each(|update| update(executor))?;
            let fetched = executor.finish()?;
            Ok((Readings::new(fetches, &fetched), lr.map(|lr| Update::new(step, lr, &fetched))))
        })?;
        let (readings, updates): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();

        let mut pass = results::pass(&self.ranks, &packing, &readings)?;
        preferences.iter().for_each(|pairs| pairs.report(&mut pass));
        self.report_routers(&mut pass, work.ending != Ending::Score)?;
        updates[0].map_or(Ok(()), |update| self.end_update(update))?;
        let scores = match objective {
            Objective::ScoredLoss => results::scores(&self.ranks, packing.task.rule, examples, &readings)?,
            _ => preferences.as_ref().map_or(Vec::new(), |pairs| pairs.scores.clone()),
        };
        Ok((pass, updates[0], scores))
    }

    /// Refuses a pass that the role has no loss for. DPO's needs the examples' scores before any gradient.
    fn preferences(
        &mut self,
        what: &str,
        examples: &[Example],
        objective: Objective,
    ) -> Result<Option<Preferences>> {
        let body = self.plan.body();
        let refuse = |cause: String| Err(Error::Request(cause));
        match (body.task.seed, objective) {
            (Seed::None, _) => refuse(format!("the role `{}` has `loss = none`, so its plan only scores", self.plan.envelope().layout.role)),
            (_, Objective::Upstream(_)) | (Seed::TokenMean | Seed::SequenceMean | Seed::Sum, _) => Ok(None),
            (Seed::Caller, _) => refuse("the role has `loss = custom`; from the library, call `score` and then `backward` with your loss's gradients".into()),
            (Seed::Dpo { beta }, _) => {
                let checked = match examples.len() {
                    count if count.is_multiple_of(2) => Packing::new(&body.batch, &body.task, examples, objective, 1).map(drop),
                    count => Err(Error::Request(format!("`dpo` takes pairs of examples, the chosen one first, and there are {count}"))),
                };
                self.ranks.agree(what, || self.digest(examples, objective), checked)?;
                Ok(Some(Preferences::of(beta, examples, self.score_fully(examples)?)))
            }
        }
    }

    /// Clips the gradients that have been added up, and updates the weights, unless their norm is not finite.
    pub fn optimizer_step(&mut self) -> Result<Update> {
        let update = self.apply()?;
        check_bounds(&self.plan.body().task.bounds, None, Some(update)).map(|()| update)
    }

    fn apply(&mut self) -> Result<Update> {
        if self.gradients != Gradients::Pending {
            return Err(Error::Request("there are no new gradients; call `forward_backward` first".into()));
        }
        let lr = self.lr_at(self.steps + 1)?;
        self.ranks.agree("optimizer_step", || self.digest(&[], Objective::Loss), Ok(()))?;
        let factor = self.settle_gradients()?;
        let (update, step) = (self.update(lr, factor), self.steps + 1);
        let updates = self.ranks.run(|executor| {
            executor.reduce()?;
            update(executor)?;
            Ok(Update::new(step, lr, &executor.finish()?))
        })?;
        self.end_update(updates[0])?;
        self.ranks.agree("end the update", || 0, Ok(updates[0]))
    }

    /// Drops the gradients that have been added up, without an update.
    pub fn discard_gradients(&mut self) {
        self.gradients = Gradients::Stale;
    }

    /// For each example, in order, the log-probability of each token after the first, masked or not; or a value head's
    /// value at the token before it. Where an
    /// unmasked label differs from its token, the label is scored. Gradients that await an update are kept.
    pub fn score(&mut self, examples: &[Example]) -> Result<Vec<Vec<f32>>> {
        Ok(self.score_fully(examples)?.into_iter().map(|example| example.scores).collect())
    }

    /// As [`Self::score`], with the entropies and the likeliest tokens where the role's head gives them.
    pub fn score_fully(&mut self, examples: &[Example]) -> Result<Vec<Scores>> {
        let work = Work { earlier: None, ..Work::first(Ending::Score) };
        let (packing, prepare) = self.begin("score", examples, Objective::Score, work)?;
        let readings = self.ranks.run(|executor| {
            prepare(executor)?;
            let fetches = executor.pass(&packing, Ending::Score, results::columns(&packing))?;
            Ok(Readings::new(fetches, &executor.finish()?))
        })?;
        results::scores(&self.ranks, packing.task.rule, examples, &readings)
    }

    /// Checks and places the examples before any device is touched. Also returns what each rank must queue first.
    fn begin<'a>(
        &mut self,
        what: &str,
        examples: &'a [Example],
        objective: Objective<'a>,
        work: Work,
    ) -> Result<(Packing<'a>, impl Queue + use<>)> {
        self.require_weights()?;
        let body = self.plan.body();
        let packing = Packing::new(&body.batch, &body.task, examples, objective, body.mesh.dp as usize);
        let mut packing = self.ranks.agree(what, || self.digest(examples, objective), packing)?;
        let drops = self.overrides.dropout != Some(false)
            && body.stages.iter().any(|stage| !stage.dropout_keys.is_empty());
        let key = Key::new(self.seed, "dropout").child(self.steps + 1);
        packing.dropout = work.earlier.filter(|_| drops).map(|earlier| Dropout { key, earlier });

        let trains = work.ending != Ending::Score;
        // Training starts its amaxes afresh, so that scoring between steps changes nothing.
        let restarts = trains && self.gradients == Gradients::Cleared && !body.delayed_scales.is_empty();
        let stale = restarts || matches!(self.gradients, Gradients::Stale | Gradients::Applied);
        if stale {
            self.gradients = Gradients::Cleared;
            self.tallies.clear();
        }
        if trains {
            self.gradients = Gradients::Pending;
        }
        let scales = self.give_scales();
        let start = move |executor: &mut Executor| {
            if stale { scales(executor).and_then(|()| executor.run(Program::Prepare)) } else { Ok(()) }
        };
        let has_loss = !matches!(objective, Objective::Score);
        let routers = has_loss.then(|| self.ready_routers(&packing, &start)).transpose()?;
        let prepare = move |executor: &mut Executor| {
            routers.iter().try_for_each(|ready| ready(executor))?;
            start(executor)
        };
        Ok((packing, prepare))
    }

    /// The gradients have yet to be multiplied by `factor`.
    fn update(&self, lr: f64, factor: f32) -> impl Queue + use<> {
        let (overrides, step, seed) = (self.overrides, self.steps + 1, self.seed);
        move |executor: &mut Executor| {
            let body = &executor.body;
            executor.update(
                overrides.hypers(body, executor.stage, lr, step, seed),
                [overrides.max_norm(body), factor],
            )
        }
    }

    /// All that the processes of a job must have in common for a pass or an update.
    fn digest(&self, examples: &[Example], objective: Objective) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(format!("{:?}", (self.steps, self.seed, self.overrides, self.gradients)).as_bytes());
        examples.iter().for_each(|example| example.digest(&mut hasher));
        if let Objective::Upstream(Upstream { scores, entropies }) = objective {
            scores
                .iter()
                .chain(entropies.into_iter().flatten())
                .for_each(|gradients| hasher.update(bytemuck::cast_slice(gradients)));
        }
        hasher.finalize()
    }
}

pub(super) fn slices(lists: &[impl AsRef<[f32]>]) -> Vec<&[f32]> {
    lists.iter().map(AsRef::as_ref).collect()
}
