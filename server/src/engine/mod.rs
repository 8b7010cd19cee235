//! Runs jobs on the trainer, the oldest first. Samples of the same weights share a turn, which takes in new ones for as long
//! as nothing else waits. Every rank does the same, so nothing here may depend on the time.

pub mod job;
pub mod losses;
mod models;
pub mod queue;

use std::collections::BTreeMap;

use anyhow::Result;
use shardwright_runtime::{Error, Tokenizer, Trainer};

use self::job::{Job, Outcome, Weights};
use self::models::Models;
use self::queue::{Inbox, Queue};
use crate::base::refusal::Refusal;

pub struct Engine {
    models: Models,
    tokenizer: Option<Tokenizer>,
    inbox: Inbox,
}

/// A device that has failed ends the server. Any other error is its request's alone.
fn refusal(error: Error) -> Result<Refusal> {
    if matches!(error, Error::Device(_)) { Err(error.into()) } else { Ok(error.into()) }
}

impl Engine {
    pub fn new(mut trainer: Trainer, tokenizer: Option<Tokenizer>, leads: bool) -> Result<(Self, Queue)> {
        trainer.sampler(None)?;
        let (queue, inbox) = queue::open(leads, trainer.highest((!leads).into())? > 0);
        Ok((Engine { models: Models::new(trainer)?, tokenizer, inbox }, queue))
    }

    /// How many live models the host has room for.
    pub fn most_models(&self) -> usize {
        self.models.most_live
    }

    pub fn run(mut self) -> Result<()> {
        loop {
            self.inbox
                .collect(self.inbox.waiting.is_empty(), |bytes| self.models.trainer.broadcast(bytes))?;
            if let Some((_, Job::Sample { weights, .. })) = self.inbox.waiting.front() {
                self.sample(&weights.clone())?;
            } else if let Some((id, job)) = self.inbox.waiting.pop_front() {
                let outcome = match self.models.run(job) {
                    Ok(outcome) => Ok(outcome),
                    Err(error) => Err(refusal(error)?),
                };
                self.inbox.end(id, outcome);
            }
        }
    }

    fn sample(&mut self, weights: &Weights) -> Result<()> {
        let Engine { models, tokenizer, inbox } = self;
        let mut joining = inbox.take_samples(weights, false);
        let mut sampler = match models.show(weights).and_then(|()| models.trainer.sampler(tokenizer.as_ref()))
        {
            Ok(sampler) => sampler,
            Err(error) => {
                let cause = refusal(error)?;
                joining.into_iter().for_each(|(id, _)| inbox.end(id, Err(cause.clone())));
                return Ok(());
            }
        };
        // By the sampler's number: the job's, and its samples that have yet to end.
        let mut running = BTreeMap::new();
        loop {
            for (id, job) in joining {
                let Job::Sample { prompt, sampling, .. } = job else { unreachable!("only samples join") };
                match sampler.submit(&prompt, &sampling) {
                    Ok(request) => _ = running.insert(request, (id, sampling.samples)),
                    Err(error) => inbox.end(id, Err(refusal(error)?)),
                }
            }
            if running.is_empty() {
                return Ok(());
            }
            let tokens = match sampler.step() {
                Ok(tokens) => tokens,
                Err(error) => {
                    let cause = refusal(error)?;
                    running.into_values().for_each(|(id, _)| inbox.end(id, Err(cause.clone())));
                    return Ok(());
                }
            };
            for drawn in tokens {
                let (request, ends) = (drawn.request, drawn.finished.is_some());
                let (id, left) = running[&request];
                inbox.send(id, drawn);
                if ends && left == 1 {
                    running.remove(&request);
                    inbox.end(id, Ok(Outcome::default()));
                } else if ends {
                    running.insert(request, (id, left - 1));
                }
            }
            for cancelled in inbox.collect(false, |bytes| sampler.broadcast(bytes))? {
                if let Some((&request, _)) = running.iter().find(|(_, (id, _))| *id == cancelled) {
                    sampler.cancel(request);
                    running.remove(&request);
                }
            }
            joining = inbox.take_samples(weights, true);
        }
    }
}
