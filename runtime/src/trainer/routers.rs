//! The host's part of a mixture of experts: it adds up the routers' statistics over ranks, reports them, gives an
//! auxiliary loss the whole step's load, and moves the experts' biases.

use shardwright_plan::op::{Router, expert_cols, statistics_cols};
use shardwright_plan::{Body, Category};

use super::{Queue, Trainer};
use crate::Pass;
use crate::PlanInternals;
use crate::Result;
use crate::base::bytes::floats;
use crate::execute::executor::{Ending, Executor};
use crate::execute::pack::Packing;

/// One router's statistics over all ranks.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// The tokens that chose each expert.
    counts: Vec<f64>,
    loss: f64,
}

impl Tally {
    /// Each expert's count over the mean.
    fn load(&self) -> impl Iterator<Item = f64> {
        let total = self.counts.iter().sum::<f64>().max(1.0);
        self.counts.iter().map(move |count| count * self.counts.len() as f64 / total)
    }
}

fn of_stage(body: &Body, stage: u32) -> impl Iterator<Item = (usize, &Router)> {
    body.routers.iter().enumerate().filter(move |(_, router)| router.stage == stage)
}

impl Trainer {
    /// What each rank queues before a pass that takes the loss. A loss over the step's load needs that load before the first
    /// gradient, so it costs a forward pass here, after `start`.
    pub(super) fn ready_routers(
        &mut self,
        packing: &Packing,
        start: &(dyn Fn(&mut Executor) -> Result<()> + Sync),
    ) -> Result<impl Queue + use<>> {
        let mut tallies = Vec::new();
        if self.plan.body().routers.iter().any(|router| router.load.is_some()) {
            self.ranks.run(|executor| {
                start(executor)?;
                executor.fill(Category::Statistics, 0)?;
                executor.pass(packing, Ending::Count, &[])?;
                executor.finish()
            })?;
            tallies = self.tallies()?;
        }
        Ok(move |executor: &mut Executor| {
            executor.fill(Category::Statistics, 0)?;
            let body = executor.body.clone();
            let mut places =
                of_stage(&body, executor.stage).filter_map(|(at, router)| Some((at, router.load?)));
            places.try_for_each(|(at, offset)| {
                executor.write(offset, &tallies[at].load().map(|x| x as f32).collect::<Vec<_>>())
            })
        })
    }

    /// Adds the routers' part to the report of the pass that has just ended. If it `trained`, keeps their counts for the
    /// update.
    pub(super) fn report_routers(&mut self, pass: &mut Pass, trained: bool) -> Result<()> {
        let tallies = self.tallies()?;
        if !tallies.is_empty() {
            pass.metrics
                .insert("expert_load".into(), tallies.iter().flat_map(Tally::load).fold(0.0, f64::max));
            if self.plan.body().routers.iter().any(|router| router.has_loss) {
                let loss = tallies.iter().map(|tally| tally.loss).sum();
                pass.metrics.insert("balance_loss".into(), loss);
                pass.loss += loss;
            }
        }
        self.tallies.resize(tallies.len(), Tally::default());
        for (sum, tally) in self.tallies.iter_mut().zip(tallies).filter(|_| trained) {
            sum.counts.resize(tally.counts.len(), 0.0);
            sum.counts.iter_mut().zip(tally.counts).for_each(|(sum, count)| *sum += count);
        }
        Ok(())
    }

    /// After an update: each bias moves against its expert's load over all the step's passes.
    pub(super) fn balance_routers(&mut self) -> Result<()> {
        let body = self.plan.body().clone();
        for (router, tally) in body.routers.iter().zip(std::mem::take(&mut self.tallies)) {
            let Some((name, rate)) = &router.balance else { continue };
            let (mut biases, total) = (self.parameter(name)?, tally.counts.iter().sum::<f64>());
            for (bias, count) in biases.iter_mut().zip(&tally.counts) {
                *bias += rate * total.total_cmp(&(count * router.experts as f64)) as i8 as f32;
            }
            self.set_parameter(name, &biases)?;
        }
        Ok(())
    }

    fn tallies(&mut self) -> Result<Vec<Tally>> {
        let body = self.plan.body().clone();
        if body.routers.is_empty() {
            return Ok(Vec::new());
        }
        let parts = self.ranks.run(|executor| {
            for (_, router) in of_stage(&body, executor.stage) {
                executor
                    .device(|device| device.fetch(router.statistics, 4 * statistics_cols(router.experts)))?;
            }
            Ok(executor.finish()?.concat())
        })?;
        let words = |router: &Router| statistics_cols(router.experts) as usize;
        let sums = self.ranks.combine("the routers' statistics", parts, |parts| {
            let mut sums: Vec<_> = body.routers.iter().map(|router| vec![0.0; words(router)]).collect();
            for (rank, part) in (0..).zip(parts) {
                let mut values = floats(part);
                for (at, _) in of_stage(&body, body.mesh.pipeline().index(rank)) {
                    sums[at].iter_mut().zip(&mut values).for_each(|(sum, value)| *sum += f64::from(value));
                }
            }
            sums.into_iter().flatten().flat_map(f64::to_le_bytes).collect()
        })?;
        let mut sums = sums.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word));
        let tally = |router: &Router| {
            let row: Vec<_> = sums.by_ref().take(words(router)).collect();
            Tally {
                counts: row[..router.experts as usize].into(),
                loss: row[expert_cols(router.experts) as usize],
            }
        };
        Ok(body.routers.iter().map(tally).collect())
    }
}
