//! Has one plan's routers follow another's. Two precisions break a router's near ties in different ways, and a token that
//! goes to another expert changes gradients by far more than rounding does. So only plans that route alike can be compared.

use std::collections::BTreeMap;

use shardwright_plan::Share;

use super::Trainer;
use crate::device::watch::Watch;
use crate::device::watch::routers::{Choices, RouterWatch};
use crate::execute::pack::{Objective, Packing};
use crate::{Error, Example, PlanInternals, Result};

/// The experts of each token in a step, whatever the layout. By the router.
#[derive(Default)]
pub struct ChosenExperts(BTreeMap<String, OfRouter>);

#[derive(Default)]
struct OfRouter {
    depth: u32,
    /// Of a token's choices.
    width: usize,
    /// For each of the step's sweeps over its micro-batches, by the example and the token's index.
    sweeps: Vec<BTreeMap<(usize, usize), Vec<f32>>>,
}

impl Trainer {
    fn packing<'a>(&self, examples: &'a [Example]) -> Result<Packing<'a>> {
        let body = self.plan.body();
        Packing::new(&body.batch, &body.task, examples, Objective::Loss, body.mesh.dp as usize)
    }

    fn watching_routers<T>(
        &mut self,
        start: impl Fn() -> RouterWatch + Sync,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Vec<RouterWatch>)> {
        let (outcome, watches) = self.watching(|| Watch::Routers(start()), work)?;
        let of_routers = |watch| if let Some(Watch::Routers(own)) = watch { Some(own) } else { None };
        Ok((outcome, watches.into_iter().filter_map(of_routers).collect()))
    }

    pub(super) fn note_experts(&mut self, examples: &[Example]) -> Result<ChosenExperts> {
        let (body, mut all) = (self.plan.body().clone(), ChosenExperts::default());
        if body.routers.is_empty() {
            return Ok(all);
        }
        self.discard_gradients();
        let pass = |trainer: &mut Self| match trainer.forward_backward(examples) {
            Ok(_) | Err(Error::Bound { .. }) => Ok(()),
            Err(error) => Err(error),
        };
        let ((), watches) = self.watching_routers(RouterWatch::default, pass)?;
        self.discard_gradients();

        let parts =
            watches.iter().map(|watch| serde_json::to_vec(&watch.choices).expect("they are plain data"));
        let joined = self.ranks.combine("the routers' choices", parts.collect(), |parts| {
            parts.iter().flat_map(|part| part.iter().copied()).collect()
        })?;
        let (packing, places) = (self.packing(examples)?, body.batch.seq * body.batch.micro_batch);
        let of_ranks = serde_json::Deserializer::from_slice(&joined).into_iter::<BTreeMap<String, Choices>>();
        for (rank, routers) in (0..).zip(of_ranks) {
            let routers =
                routers.map_err(|why| Error::Job(format!("rank {rank}'s choices of experts: {why}")))?;
            for (name, Choices { share, passes }) in routers {
                let own = all.0.entry(name).or_default();
                let rows = BTreeMap::from_iter(share.places(places, rank).into_iter().flatten().zip(0..));
                for (at, choices) in passes.into_iter().enumerate() {
                    let (sweep, number) = (at / packing.micro_batches, at % packing.micro_batches);
                    (own.depth, own.width) = (share.depth, choices.len() / rows.len());
                    own.sweeps.resize_with(own.sweeps.len().max(sweep + 1), BTreeMap::new);
                    let origins =
                        packing.origins(body.mesh.data().index(rank) as usize, number, share.depth as usize);
                    own.sweeps[sweep].extend(origins.filter_map(|(place, example, index)| {
                        let row = rows.get(&(place as u64))?;
                        Some(((example, index), choices[row * own.width..][..own.width].to_vec()))
                    }));
                }
            }
        }
        Ok(all)
    }

    pub(super) fn follow_experts<T>(
        &mut self,
        (examples, chosen): (&[Example], &ChosenExperts),
        step: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Option<f64>)> {
        let body = self.plan.body().clone();
        if body.routers.is_empty() {
            return Ok((step(self)?, None));
        }
        if body.mesh.ranks() > 1 {
            return Err(Error::Request("only a plan for one device can follow another's routers".into()));
        }
        let (packing, places) = (self.packing(examples)?, (body.batch.seq * body.batch.micro_batch) as usize);
        let of_router = |OfRouter { depth, width, sweeps }: &OfRouter| {
            let of_pass = |sweep: &BTreeMap<_, Vec<f32>>, number| {
                let mut choices = vec![-1.0; places * width];
                for (place, example, index) in packing.origins(0, number, *depth as usize) {
                    let own = sweep.get(&(example, index)).into_iter().flatten();
                    choices[place * width..].iter_mut().zip(own).for_each(|(choice, &given)| *choice = given);
                }
                choices
            };
            let passes =
                sweeps.iter().flat_map(|sweep| (0..packing.micro_batches).map(move |number| (sweep, number)));
            Choices {
                share: Share::ALL,
                passes: passes.map(|(sweep, number)| of_pass(sweep, number)).collect(),
            }
        };
        let start = || RouterWatch {
            choices: chosen.0.iter().map(|(name, own)| (name.clone(), of_router(own))).collect(),
            followed: Some([0; 2]),
        };
        let (outcome, watches) = self.watching_routers(start, step)?;
        Ok((outcome, watches[0].followed.map(|[all, changed]| changed as f64 / all.max(1) as f64)))
    }
}
