//! Gradients over several calls, which equal those of one call although no call knows the step's counts.
//!
//! Where the loss has one divisor, every call uses the first call's, and the update corrects for it with one factor.
//! MTP heads and routers divide by counts of their own, which one factor cannot correct. There the later calls run only
//! their forward pass, for the report, and the whole step runs once its gradients are needed.

use shardwright_plan::Body;
use shardwright_plan::task::Seed;

use super::passes::{Work, slices};
use super::{Gradients, Trainer};
use crate::PlanInternals;
use crate::execute::executor::Ending;
use crate::execute::pack::{Objective, Upstream};
use crate::{Example, Result};
use crate::{Pass, Scores};

#[derive(Default)]
pub(super) struct Accumulation {
    /// Those of the calls for the role's loss.
    examples: Vec<Example>,
    /// The sum of those calls' counts, and what their gradients on the device are divided by instead.
    count: u64,
    divisor: Option<u64>,
    /// Those of the calls of `backward`, with the gradients of their scores and of their entropies.
    upstream: (Vec<Example>, Vec<Vec<f32>>, Vec<Vec<f32>>),
    /// The device lacks the gradients of some call.
    behind: bool,
}

impl Accumulation {
    /// What the gradients on the device have yet to be multiplied by.
    fn factor(&self) -> f32 {
        self.divisor.map_or(1.0, |divisor| (divisor as f64 / self.count.max(1) as f64) as f32)
    }

    fn keep(&mut self, examples: &[Example], objective: Objective, count: u64) {
        let Objective::Upstream(Upstream { scores, entropies }) = objective else {
            self.count += count;
            return self.examples.extend_from_slice(examples);
        };
        self.upstream.0.extend_from_slice(examples);
        self.upstream.1.extend(scores.iter().map(|own| own.to_vec()));
        let entropy = |at: usize| entropies.map_or(vec![0.0; scores[at].len()], |all| all[at].to_vec());
        self.upstream.2.extend((0..scores.len()).map(entropy));
    }
}

/// Delayed scaling counts too: it expects gradients of the size that earlier steps had.
fn has_one_divisor(body: &Body) -> bool {
    body.task.mtp.is_none()
        && body.delayed_scales.is_empty()
        && !body.routers.iter().any(|router| router.has_loss)
}

impl Trainer {
    pub(super) fn add(
        &mut self,
        what: &str,
        examples: &[Example],
        objective: Objective,
    ) -> Result<(Pass, Vec<Scores>)> {
        if self.gradients != Gradients::Pending {
            self.accumulation = Accumulation::default();
        }
        let (own, is_upstream) = (&self.accumulation, matches!(objective, Objective::Upstream(_)));
        let (earlier, others) = match is_upstream {
            true => (own.upstream.0.len(), own.examples.len()),
            false => (own.examples.len(), own.upstream.0.len()),
        };
        let behind = others > 0 || (earlier > 0 && !has_one_divisor(self.plan.body()));
        let ending = if behind { Ending::Score } else { Ending::Accumulate };
        let work = Work { ending, earlier: Some(earlier as u64), divisor: own.divisor };
        let (pass, _, scores) = self.run(what, examples, objective, work)?;

        let own = &mut self.accumulation;
        own.keep(examples, objective, pass.count);
        if self.plan.body().task.seed == Seed::Sum {
            own.count = 1;
        }
        own.behind = behind;
        if !is_upstream {
            own.divisor.get_or_insert(pass.count.max(1));
        }
        Ok((pass, scores))
    }

    /// Brings the device's gradients up to date, and returns what they have yet to be multiplied by.
    pub(super) fn settle_gradients(&mut self) -> Result<f32> {
        if self.gradients == Gradients::Pending && self.accumulation.behind {
            let mut own = std::mem::take(&mut self.accumulation);
            self.discard_gradients();
            let work = Work::first(Ending::Accumulate);
            let (examples, scores, entropies) = &own.upstream;
            if !own.examples.is_empty() {
                self.run("the whole step", &own.examples, Objective::Loss, work)?;
            }
            if !examples.is_empty() {
                let gradients = Upstream { scores: &slices(scores), entropies: Some(&slices(entropies)) };
                self.run("the whole step", examples, Objective::Upstream(gradients), work)?;
            }
            (own.behind, own.divisor) = (false, (!own.examples.is_empty()).then_some(own.count.max(1)));
            self.accumulation = own;
        }
        Ok(self.accumulation.factor())
    }
}
