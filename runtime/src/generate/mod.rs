//! Generation from a trainer's own weights, with continuous batching.

mod queue;
mod request;

use std::sync::Arc;

use shardwright_plan::op::{Draw, MAX_TOP, PAGE, RunPlace};
use shardwright_plan::task::MAX_HEADS;
use shardwright_plan::{Column, Feed, Program, Sampler as SamplerPlan, Share};

use self::queue::{Pass, Place, Queue};
use self::request::Request;
pub use self::request::{Drawn, Sample, Sampling, StopReason};
use crate::base::bytes::floats;
use crate::device::backend::{Backend, Turn};
use crate::execute::executor::Executor;
use crate::{Error, PlanInternals, Result, Tokenizer, Trainer, TrainerInternals};

/// Takes requests at any time, and gives their tokens as they come. Its cache lies where the trainer's activations do, so
/// it holds the trainer while it lasts. In a job, every rank makes the same calls.
pub struct Sampler<'a> {
    trainer: &'a mut Trainer,
    plan: Arc<SamplerPlan>,
    tokenizer: Option<Tokenizer>,
    end_ids: Vec<u32>,
    /// One for each group of ranks. Every process follows them all.
    queues: Vec<Queue>,
    requests: usize,
}

impl Trainer {
    /// The first call compiles the sampler. Gradients that await an update are kept. Text needs the `tokenizer`.
    pub fn sampler(&mut self, tokenizer: Option<&Tokenizer>) -> Result<Sampler<'_>> {
        let plan = self.sampler_plan()?;
        let mut end_ids = self.end_ids();
        end_ids
            .extend(tokenizer.iter().flat_map(|own| own.stop_ids().into_iter().chain(own.bos_and_eos()[1])));
        let (offset, bytes) = (plan.memory.offset, plan.memory.pass_bytes + plan.memory.cache_bytes);
        self.ranks.run(|executor| match executor.poison {
            true => executor.device(|device| device.fill(offset, bytes, 0xff)),
            false => Ok(()),
        })?;
        let queues = (0..plan.groups.size).map(|_| Queue::new(&plan)).collect();
        Ok(Sampler { trainer: self, plan, tokenizer: tokenizer.cloned(), end_ids, queues, requests: 0 })
    }

    /// The samples of each prompt, in order.
    pub fn generate(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        sampling: &Sampling,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Vec<Vec<Sample>>> {
        self.sampler(tokenizer)?.complete(prompts, sampling, |_| Ok(()))
    }
}

impl Sampler<'_> {
    /// Returns the request's number. It waits its turn if the cache is full. A refused request harms no other.
    pub fn submit(&mut self, prompt: &[u32], sampling: &Sampling) -> Result<usize> {
        let seed = sampling.seed.or_else(|| Some(self.trainer.next_seed()));
        let request = self.request(prompt, Sampling { seed, ..sampling.clone() });
        let digest = || crc32fast::hash(format!("{prompt:?} {sampling:?} {seed:?}").as_bytes());
        let (request, groups) = (self.trainer.ranks.agree("generate", digest, request)?, self.queues.len());
        self.queues[self.requests % groups].push(request);
        self.requests += 1;
        Ok(self.requests - 1)
    }

    /// Ends a request, whether it waits or runs, and frees its memory.
    pub fn cancel(&mut self, request: usize) {
        self.queues.iter_mut().for_each(|queue| queue.cancel(request));
    }

    /// As [`Trainer::broadcast`].
    pub fn broadcast(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.trainer.broadcast(bytes)
    }

    /// Refuses what [`Self::submit`] would, and starts nothing.
    pub fn check(&self, prompt: &[u32], sampling: &Sampling) -> Result<()> {
        self.request(prompt, sampling.clone()).map(drop)
    }

    fn request(&self, prompt: &[u32], mut sampling: Sampling) -> Result<Request> {
        let (index, plan) = (self.requests, self.trainer.plan());
        sampling.temperature.get_or_insert(plan.body().task.rule.score_temperature().into());
        sampling.stop_tokens.get_or_insert_with(|| self.end_ids.clone());
        let request = Request::new(index, prompt, sampling, plan, self.tokenizer.clone());
        let held = request.and_then(|request| self.queues[0].check(&request).map(|()| request));
        held.map_err(|cause| Error::Example { index, cause })
    }

    /// Whether any process of the job says so.
    pub fn any_rank(&mut self, says: bool) -> Result<bool> {
        Ok(self.trainer.highest(says.into())? > 0)
    }

    pub fn is_idle(&self) -> bool {
        self.queues.iter().all(Queue::is_idle)
    }

    /// Runs one pass. It may give no token, while it works on prompts.
    pub fn step(&mut self) -> Result<Vec<Drawn>> {
        let (plan, passes) = (&*self.plan, Vec::from_iter(self.queues.iter_mut().map(Queue::pass)));
        let Some(most @ 1..) = passes.iter().map(|pass| pass.places.len() as u64).max() else {
            return Ok(Vec::new());
        };
        let size = plan.places.partition_point(|&places| places < most);
        let top =
            passes.iter().flat_map(|pass| &pass.places).map(|place| place.top as usize).max().unwrap_or(0);
        let ranks = &mut self.trainer.ranks;
        let parts = ranks.run(|executor| {
            run(executor, plan, size, &passes[plan.groups.index(executor.rank) as usize], top)
        })?;
        let of_groups = |parts: &[Arc<Vec<u8>>]| {
            parts.iter().step_by(plan.body.mesh.tp as usize).flat_map(|part| part.to_vec()).collect()
        };
        let results: Vec<_> = floats(&ranks.combine("draw tokens", parts, of_groups)?).collect();
        let results = results.as_chunks().0.chunks(plan.places[size] as usize * (1 + top));
        let ended = self
            .queues
            .iter_mut()
            .zip(passes)
            .zip(results)
            .map(|((queue, pass), own)| queue.end(pass, own.chunks(1 + top)));
        Ok(ended.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Submits the prompts to an idle sampler, and returns the samples of each. `each` sees the tokens of every pass.
    pub fn complete<E: From<Error>>(
        &mut self,
        prompts: &[impl AsRef<[u32]>],
        sampling: &Sampling,
        mut each: impl FnMut(&[Drawn]) -> Result<(), E>,
    ) -> Result<Vec<Vec<Sample>>, E> {
        if !self.is_idle() {
            return Err(Error::Request("the sampler has requests left; step until it is idle".into()).into());
        }
        let first = self.requests;
        prompts.iter().try_for_each(|prompt| self.submit(prompt.as_ref(), sampling).map(drop))?;
        let mut samples = vec![vec![None; sampling.samples]; prompts.len()];
        while !self.is_idle() {
            let drawn = self.step()?;
            each(&drawn)?;
            drawn.into_iter().for_each(|one| samples[one.request - first][one.sample] = one.finished);
        }
        Ok(samples.into_iter().map(|own| own.into_iter().flatten().collect()).collect())
    }
}

/// What benchmarks need of a sampler, and `shardwright` does not export.
pub trait SamplerInternals {
    /// So that all of a batch's sequences reach a length together.
    fn take_prompts_first(&mut self);
    fn plan(&self) -> &SamplerPlan;
    fn backend(&mut self) -> &mut dyn Backend;
}

impl SamplerInternals for Sampler<'_> {
    fn take_prompts_first(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.prompts_first = true);
    }

    fn plan(&self) -> &SamplerPlan {
        &self.plan
    }

    fn backend(&mut self) -> &mut dyn Backend {
        self.trainer.backend()
    }
}

/// Returns each place's row of `Feed::Drawn`, and then the first `top` entries of its row of `Feed::Top`.
fn run(executor: &mut Executor, plan: &SamplerPlan, size: usize, pass: &Pass, top: usize) -> Result<Vec<u8>> {
    const IDLE: Place = Place { token: 0, remaining: 0, run: RunPlace::IDLE, draw: Draw::None, top: 0 };
    let (count, seq) = (plan.places[size], plan.body.batch.seq);
    let places = |share: Share, rank| {
        share
            .places(count, rank)
            .into_iter()
            .flatten()
            .map(|at| pass.places.get(at as usize).unwrap_or(&IDLE))
    };
    let (start, mut fed) = (plan.feeds[0].1, Vec::new());
    for &(feed, offset) in &plan.feeds {
        let all = places(Share::ALL, executor.rank);
        let words: Vec<u32> = match feed {
            Feed::Places => all.flat_map(|place| place.run.words()).collect(),
            Feed::Draws => all.flat_map(|place| place.draw.words()).collect(),
            Feed::Column(column, share) => {
                let entry = |&Place { token, remaining, run, .. }: &Place| match column {
                    Column::Token => Ok(token),
                    Column::Position => Ok(share.counting.apply(run.position, remaining, seq).0),
                    Column::RealPosition => Ok((run.position as f32).to_bits()),
                    Column::Live => Ok(f32::from(run.sequence.is_some()).to_bits()),
                    other => Err(Error::Plan(format!("generation has no column {other}"))),
                };
                places(share, executor.rank).map(entry).collect::<Result<_>>()?
            }
            Feed::Pages(window) => {
                let pool =
                    plan.memory.pools.iter().position(|pool| pool.window == window).expect("it has a pool");
                for (row, tables) in &pass.tables {
                    executor.write(offset + 4 * u64::from(*row) * seq.div_ceil(PAGE), &tables[pool])?;
                }
                continue;
            }
            Feed::TopCounts => all.map(|place| place.top).collect(),
            Feed::Drawn | Feed::Top => continue,
        };
        fed.resize((offset - start) as usize / 4, 0);
        fed.extend(words);
    }
    executor.write(start, &fed)?;
    let turn = Turn { program: Program::Decode, chunk: size as u32, slot: 0, targets: [0; MAX_HEADS] };
    executor.device(|device| device.take(turn))?;
    let mut read = |feed, entries: u64| {
        let &(_, offset) =
            plan.feeds.iter().find(|(own, _)| *own == feed).expect("a sampler has its results");
        executor.device(|device| device.read(offset, 8 * entries * count))
    };
    let drawn = read(Feed::Drawn, 1)?;
    if top == 0 {
        return Ok(drawn);
    }
    let likeliest = read(Feed::Top, MAX_TOP)?;
    let rows = drawn.chunks(8).zip(likeliest.chunks(8 * MAX_TOP as usize));
    Ok(rows.flat_map(|(drawn, likeliest)| [drawn, &likeliest[..8 * top]].concat()).collect())
}
