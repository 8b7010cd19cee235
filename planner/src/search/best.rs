//! Best-first search. Each step refines the entries with the least bounds on their times: a shape into schedules and shardings,
//! their rough bounds into tight ones, those into compiled stages, and those into a played step. So a played step that comes
//! first is the fastest left.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::Arc;

use rayon::prelude::*;
use shardwright_spec::Spec;

use super::bounds::Least;
use super::refine::{Bounder, Compiled, Fitting, Known, Player, Refined, shape};
use super::sorts::Sorts;
use super::space::{Point, Space};
use super::table::Table;
use crate::assemble::draft::CompileCache;
use crate::cost::time::{StepTime, Timer};
use crate::{Error, layout};

/// The most entries that are refined side by side. It does not depend on the threads, and so neither does any answer.
const BATCH: usize = 128;
/// How far above the least bound theirs may be. Some of that work turns out to be needless.
const REACH: f64 = 1.02;

/// The fastest of each mesh, in order.
pub type Best = Vec<(Arc<Fitting>, StepTime)>;

#[derive(Default)]
pub struct Found {
    pub best: Best,
    /// Of those that do not fit, the one with the least bound on its memory.
    pub leanest: Option<(f64, Point)>,
    /// Why the first layout that does not suit the model was refused.
    pub refusal: Option<Error>,
}

/// Times are positive, so their bits are in their order.
type Entry = (u64, Known, Point);

/// What searches of one spec share.
pub struct Searcher<'a> {
    spec: &'a Spec,
    /// Once some layout has passed every check. The others differ from it only in their sizes.
    cache: Option<CompileCache>,
    table: Table,
    timer: Timer,
    compiled: Compiled,
}

impl<'a> Searcher<'a> {
    pub fn new(spec: &'a Spec) -> Self {
        let (cache, table, timer, compiled) = Default::default();
        Searcher { spec, cache, table, timer, compiled }
    }

    /// The `top` fastest meshes; the wide space is searched only if nothing else fits.
    pub fn fastest(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        let found = self.run(space, top)?;
        if found.best.is_empty() { self.run(&space.widened(), top) } else { Ok(found) }
    }

    pub fn run(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        self.against(space, top, Vec::new())
    }

    /// With the best of another space among the candidates.
    pub fn against(&mut self, space: &Space, top: usize, others: Best) -> Result<Found, Error> {
        let (mut found, mut shapes) = (Found::default(), space.shapes().into_iter().peekable());
        while let Some(&point) = shapes.peek().filter(|_| self.cache.is_none()) {
            let layout = shape(space, point);
            match found.keep(layout::check(self.spec, &layout))? {
                Some(context) => self.cache = Some(CompileCache::new(&context)),
                None => _ = shapes.next(),
            }
        }
        let Some(cache) = &self.cache else { return Ok(found) };
        let (spec, sorts) = (self.spec, Sorts::of(space, &cache.plain));
        let bounder = Bounder { spec, space, plain: &cache.plain, sorts };
        let player = Player { spec, space, cache, timer: &self.timer, compiled: &self.compiled };
        let (table, room) = (&mut self.table, space.memory_bytes as f64);

        let (mut open, mut hopeless) = (BinaryHeap::<Reverse<Entry>>::new(), Vec::new());
        let entry = |seconds: f64, known, point| Reverse((seconds.to_bits(), known, point));
        let shapes = Vec::from_iter(shapes.map(|point| (point, Known::Shape)));
        for (&(point, _), all) in shapes.iter().zip(bounder.all(table, &shapes)) {
            let Some(all) = found.keep(all)? else { continue };
            let least = |of: fn(&Least) -> f64, room| {
                all.iter().filter(|one| one.bytes <= room).map(of).min_by(f64::total_cmp)
            };
            match least(|one| one.seconds, room) {
                Some(seconds) => open.push(entry(seconds, Known::Shape, point)),
                None => hopeless.extend(least(|one| one.bytes, f64::INFINITY).map(|bytes| (bytes, point))),
            }
        }
        let (mut settled, mut steps) = (BTreeSet::new(), BTreeMap::new());
        for (fitting, step) in others {
            let point = Point::of(&fitting.layout);
            open.push(entry(step.seconds, Known::StepTime, point));
            steps.insert((step.seconds.to_bits(), point), (fitting, step));
        }
        while let Some(&Reverse((least, known, point))) = open.peek().filter(|_| found.best.len() < top) {
            if known == Known::StepTime {
                open.pop();
                found.best.extend(steps.remove(&(least, point)).filter(|_| settled.insert(point.mesh())));
                continue;
            }
            let (most, mut batch) = ((REACH * f64::from_bits(least)).to_bits(), Vec::new());
            while let Some(&Reverse(next @ (bound, known, point))) = open.peek()
                && (batch.len() < BATCH && bound <= most && known != Known::StepTime)
            {
                open.pop();
                batch.extend((!settled.contains(&point.mesh())).then_some(next));
            }
            let (rough, tight): (Vec<_>, Vec<_>) =
                batch.into_iter().partition(|entry| entry.1 < Known::Tight);
            let questions = Vec::from_iter(rough.iter().map(|&(_, known, point)| (point, known.next())));
            let (bounded, played): (_, Vec<_>) = rayon::join(
                || bounder.all(table, &questions),
                || {
                    tight
                        .par_iter()
                        .with_max_len(1)
                        .map(|&(_, known, point)| player.refine(known, point))
                        .collect()
                },
            );
            cache.trim();
            let refined = bounded.into_iter().map(|all| all.map(Refined::Bounds)).chain(played);
            for ((bound, known, point), refined) in rough.into_iter().chain(tight).zip(refined) {
                let (bound, next) = (f64::from_bits(bound), known.next());
                match found.keep(refined)? {
                    Some(Refined::Bounds(all)) => {
                        for least in all {
                            match least.bytes <= room {
                                true => open.push(entry(least.seconds.max(bound), next, least.point)),
                                false => found.too_large(least.bytes, least.point),
                            }
                        }
                    }
                    Some(Refined::TooLarge(bytes)) => found.too_large(bytes as f64, point),
                    Some(Refined::Stages(seconds)) => open.push(entry(seconds.max(bound), next, point)),
                    Some(Refined::Step(fitting, step)) => {
                        debug_assert!(
                            bound <= step.seconds * (1.0 + 1e-9),
                            "{point:?}: {bound} s is no bound on {step:?}"
                        );
                        open.push(entry(step.seconds, next, point));
                        steps.entry((step.seconds.to_bits(), point)).or_insert((fitting, step));
                    }
                    None => {}
                }
            }
        }
        // With nothing to show, the leanest layout is wanted.
        hopeless.sort_by(|a, b| a.0.total_cmp(&b.0));
        for some in hopeless.chunks(BATCH) {
            let is_wanted =
                |bytes| found.best.is_empty() && found.leanest.is_none_or(|(least, _)| bytes < least);
            let wanted = some.iter().filter(|one| is_wanted(one.0)).map(|one| (one.1, Known::Rough));
            for all in bounder.all(table, &Vec::from_iter(wanted)) {
                found
                    .keep(all)?
                    .into_iter()
                    .flatten()
                    .for_each(|least| found.too_large(least.bytes, least.point));
            }
        }
        Ok(found)
    }
}

impl Found {
    /// A layout that is refused is passed over, but a fault of ours ends the search.
    fn keep<T>(&mut self, outcome: Result<T, Error>) -> Result<Option<T>, Error> {
        match outcome {
            Err(fault @ Error::Internal { .. }) => Err(fault),
            Err(refusal) => {
                self.refusal.get_or_insert(refusal);
                Ok(None)
            }
            Ok(value) => Ok(Some(value)),
        }
    }

    fn too_large(&mut self, bytes: f64, point: Point) {
        if self.leanest.is_none_or(|(least, _)| bytes < least) {
            self.leanest = Some((bytes, point));
        }
    }
}
