//! Which sequences run, and which of their tokens the next pass takes. Requests start in order, each once the cache has room
//! for all that it may need, so none is ever put back.
//!
//! The samples of a request share the whole pages of its prompt. A sequence that draws nothing computes and holds those.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use shardwright_plan::op::{self, Draw, RunPlace};
use shardwright_plan::{Counting, Feed, Pool, Sampler};

use super::request::{Drawn, Request, Sample};
use crate::{Error, Result, TopTokens};

const PAGE: usize = op::PAGE as usize;

pub(super) struct Place {
    pub(super) token: u32,
    /// The known tokens after it.
    pub(super) remaining: u32,
    pub(super) run: RunPlace,
    pub(super) draw: Draw,
    /// How many of its likeliest tokens are wanted.
    pub(super) top: u32,
}

#[derive(Default)]
pub(super) struct Pass {
    pub(super) places: Vec<Place>,
    /// Of the sequences that start in it: each one's row, and its pages in each pool.
    pub(super) tables: Vec<(u32, Vec<Vec<u32>>)>,
    /// Indices into `Queue::running`, and positions.
    runs: Vec<(usize, Range<usize>)>,
}

struct Sequence {
    request: Arc<Request>,
    /// None for the one that holds the shared pages.
    sample: Option<usize>,
    row: u32,
    /// The row whose states it goes on from.
    source: Option<u32>,
    tokens: Vec<u32>,
    /// The tokens that are in the cache.
    done: usize,
    /// For each pool, the pages that it took, and its table.
    taken: Vec<Vec<u32>>,
    tables: Vec<Vec<u32>>,
    has_started: bool,
    prompt_logprobs: Vec<f32>,
    logprobs: Vec<f32>,
    prompt_top: Vec<TopTokens>,
    top: Vec<TopTokens>,
}

struct Waiting {
    request: Arc<Request>,
    /// The tokens that its samples share.
    shared: usize,
    next: usize,
}

pub(super) struct Queue {
    pools: Vec<Pool>,
    sequences: usize,
    /// A sequence that grows past one of these takes other RoPE frequencies, and so starts again.
    limits: Vec<usize>,
    most_places: usize,
    free_rows: Vec<u32>,
    free_pages: Vec<Vec<u32>>,
    waiting: VecDeque<Waiting>,
    running: Vec<Sequence>,
    /// Whether no sequence draws while another has more than one token to take.
    pub(super) prompts_first: bool,
}

/// The pages for the positions of a range, which starts a page.
fn pages(pool: &Pool, positions: Range<usize>) -> usize {
    positions.len().div_ceil(PAGE).min(pool.ring as usize)
}

impl Queue {
    pub(super) fn new(plan: &Sampler) -> Self {
        let (memory, all) = (&plan.memory, |count: u64| Vec::from_iter((0..count as u32).rev()));
        let limit = |(feed, _): &(Feed, u64)| match feed {
            Feed::Column(_, share) => match share.counting {
                Counting::Beyond(most) => Some(most as usize),
                _ => None,
            },
            _ => None,
        };
        Queue {
            pools: memory.pools.clone(),
            sequences: memory.sequences as usize,
            limits: plan.feeds.iter().filter_map(limit).collect(),
            most_places: plan.places.last().map_or(0, |&places| places as usize),
            free_rows: all(memory.sequences),
            free_pages: memory.pools.iter().map(|pool| all(pool.pages)).collect(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            prompts_first: false,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Whether the whole cache holds one sample, beside the tokens that it would share.
    fn holds(&self, request: &Request, shared: usize) -> bool {
        let needed = |pool| pages(pool, 0..shared) + pages(pool, shared..request.places());
        self.pools.iter().all(|pool| needed(pool) <= pool.pages as usize)
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), String> {
        let (needed, held) =
            (request.places(), self.pools.iter().map(|pool| pool.pages as usize * PAGE).max().unwrap_or(0));
        let cause = || {
            format!(
                "it needs a cache of {needed} tokens, and the plan's holds {held}; raise --sampler-memory"
            )
        };
        self.holds(request, 0).then_some(()).ok_or_else(cause)
    }

    pub(super) fn push(&mut self, request: Request) {
        let whole = (request.prompt.len() - 1) / PAGE * PAGE;
        let restarts =
            self.limits.iter().any(|limit| (request.prompt.len()..request.places()).contains(limit));
        let shares =
            request.sampling.samples > 1 && self.sequences > 1 && !restarts && self.holds(&request, whole);
        self.waiting.push_back(Waiting {
            request: request.into(),
            shared: if shares { whole } else { 0 },
            next: 0,
        });
    }

    fn holder(&self, request: &Request) -> Option<&Sequence> {
        self.running.iter().find(|one| one.sample.is_none() && one.request.id == request.id)
    }

    /// Starts the first sequence that waits, if there is room for it.
    fn admit(&mut self) -> Option<()> {
        let &Waiting { ref request, shared, next } = self.waiting.front()?;
        let (request, holder) =
            (request.clone(), self.holder(request).map(|one| (one.row, one.tables.clone())));
        let (sample, positions, known) = match holder {
            None if shared > 0 => (None, 0..shared, shared),
            _ => (Some(next), shared..request.places(), request.prompt.len()),
        };
        let counts: Vec<_> = self.pools.iter().map(|pool| pages(pool, positions.clone())).collect();
        let has_pages = self.free_pages.iter().zip(&counts).all(|(free, &count)| free.len() >= count);
        let row = self.free_rows.pop_if(|_| has_pages)?;
        let taken: Vec<_> = self
            .free_pages
            .iter_mut()
            .zip(counts)
            .map(|(free, count)| free.split_off(free.len() - count))
            .collect();
        let (source, mut tables) =
            holder.map_or((None, vec![Vec::new(); taken.len()]), |(row, tables)| (Some(row), tables));
        for (table, own) in tables.iter_mut().zip(&taken) {
            table.extend(own.iter().cycle().take(positions.len().div_ceil(PAGE)));
        }
        self.waiting[0].next += usize::from(sample.is_some());
        if self.waiting[0].next == request.sampling.samples {
            self.waiting.pop_front();
        }
        self.running.push(Sequence {
            tokens: request.prompt[..known].into(),
            done: positions.start,
            has_started: false,
            prompt_logprobs: Vec::new(),
            logprobs: Vec::new(),
            prompt_top: Vec::new(),
            top: Vec::new(),
            request,
            sample,
            row,
            source,
            taken,
            tables,
        });
        Some(())
    }

    /// A token of each sequence that is drawing, and then as much of the prompts as fits.
    pub(super) fn pass(&mut self) -> Pass {
        while self.admit().is_some() {}
        let (mut pass, mut order) = (Pass::default(), Vec::from_iter(0..self.running.len()));
        let has_prompt = |&at: &usize| self.running[at].done + 1 != self.running[at].tokens.len();
        order.sort_by_key(has_prompt);
        if self.prompts_first && order.iter().any(has_prompt) {
            order.retain(has_prompt);
        }
        for at in order {
            let Sequence { request, tokens, done, has_started, sample, .. } = &self.running[at];
            let holder = (!has_started && sample.is_some()).then(|| self.holder(request)).flatten();
            let positions = *done..tokens.len().min(done + self.most_places - pass.places.len());
            if positions.is_empty() || holder.is_some_and(|holder| holder.done < *done) {
                continue;
            }
            let known = holder.map(|holder| (holder.prompt_logprobs.clone(), holder.prompt_top.clone()));
            let own = &mut self.running[at];
            if let Some(known) = known {
                (own.prompt_logprobs, own.prompt_top) = known;
            }
            if !std::mem::replace(&mut own.has_started, true) {
                pass.tables.push((own.row, own.tables.clone()));
            }
            pass.places.extend(positions.clone().map(|position| own.place(position, &positions)));
            pass.runs.push((at, positions));
        }
        pass
    }

    /// For each of the pass's places, `results` has its token and then its likeliest, each with its log-probability.
    pub(super) fn end<'a>(
        &mut self,
        pass: Pass,
        results: impl Iterator<Item = &'a [[f32; 2]]>,
    ) -> Result<Vec<Drawn>> {
        let (mut results, mut drawn) = (pass.places.iter().zip(results), Vec::new());
        for (at, positions) in pass.runs {
            let own = &mut self.running[at];
            (own.done, own.source) = (positions.end, Some(own.row));
            for (place, result) in results.by_ref().take(positions.len()) {
                let ([token, logprob], top) = (result[0], &result[1..][..place.top as usize]);
                let top: TopTokens = top.iter().map(|&[token, logprob]| (token as u32, logprob)).collect();
                match place.draw {
                    Draw::None => {}
                    _ if logprob.is_nan() => {
                        return Err(Error::Request(
                            "a logit is not finite; check the weights for NaN or infinity".into(),
                        ));
                    }
                    Draw::Given(_) => {
                        own.prompt_logprobs.push(logprob);
                        own.prompt_top.extend((place.top > 0).then_some(top));
                    }
                    Draw::Random { .. } => {
                        if self.limits.contains(&own.tokens.len()) {
                            (own.done, own.source) = (0, None);
                        }
                        drawn.push(own.take(token as u32, logprob, top)?);
                    }
                }
            }
        }
        for ended in drawn.iter().filter(|one| one.finished.is_some()) {
            self.release(ended.request, |sample| sample == Some(ended.sample));
            let waits = self.waiting.front().is_some_and(|first| first.request.id == ended.request);
            if !waits
                && !self.running.iter().any(|one| one.request.id == ended.request && one.sample.is_some())
            {
                self.release(ended.request, |sample| sample.is_none());
            }
        }
        Ok(drawn)
    }

    pub(super) fn cancel(&mut self, request: usize) {
        self.waiting.retain(|one| one.request.id != request);
        self.release(request, |_| true);
    }

    fn release(&mut self, request: usize, ends: impl Fn(Option<usize>) -> bool) {
        for ended in self.running.extract_if(.., |one| one.request.id == request && ends(one.sample)) {
            self.free_rows.push(ended.row);
            self.free_pages.iter_mut().zip(ended.taken).for_each(|(free, own)| free.extend(own));
        }
    }
}

impl Sequence {
    fn place(&self, position: usize, run: &Range<usize>) -> Place {
        let (request, is_first) = (&self.request, position == run.start);
        let is_asked = request.sampling.prompt_logprobs && position >= self.prompt_logprobs.len();
        let draw = match (self.sample, request.prompt.get(position + 1)) {
            (_, Some(&next)) if is_asked => Draw::Given(next),
            (Some(sample), _) if position + 1 == self.tokens.len() => request.draw(sample, position),
            _ => Draw::None,
        };
        Place {
            token: self.tokens[position],
            remaining: (self.tokens.len().max(request.prompt.len()) - 1 - position) as u32,
            run: RunPlace {
                sequence: Some(self.row),
                position: position as u32,
                source: self.source.filter(|_| is_first),
                length: if is_first { run.len() as u32 } else { 0 },
            },
            top: if draw == Draw::None { 0 } else { request.sampling.top_logprobs as u32 },
            draw,
        }
    }

    fn take(&mut self, token: u32, logprob: f32, top: TopTokens) -> Result<Drawn> {
        self.top.extend((!top.is_empty()).then(|| top.clone()));
        self.tokens.push(token);
        self.logprobs.push(logprob);
        let request = &self.request;
        let finished = request.ending(&self.tokens)?.map(|(stop_reason, text)| Sample {
            tokens: self.tokens[request.prompt.len()..].into(),
            logprobs: std::mem::take(&mut self.logprobs),
            prompt_logprobs: request
                .sampling
                .prompt_logprobs
                .then(|| std::mem::take(&mut self.prompt_logprobs)),
            top: std::mem::take(&mut self.top),
            prompt_top: std::mem::take(&mut self.prompt_top),
            stop_reason,
            text,
        });
        Ok(Drawn { request: request.id, sample: self.sample.unwrap_or(0), token, logprob, top, finished })
    }
}
