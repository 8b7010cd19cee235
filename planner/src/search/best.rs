//! Best-first search. Each step refines the entries with the least bounds on their times: a shape into schedules and shardings,
//! their rough bounds into tight ones, and those into a played step. It ends when no bound is below the steps that lead.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use rayon::prelude::*;
use shardwright_spec::Spec;

use super::bounds::Least;
use super::leaders::{Leaders, Played};
use super::refine::{Bounder, Compiled, Known, Player, Refined, shape};
use super::space::{Point, Space};
use super::table::Table;
use crate::assemble::draft::CompileCache;
use crate::cost::time::Timer;
use crate::{Error, layout};

/// The most entries that are refined side by side. It does not depend on the threads, and so neither does any answer.
const BATCH: usize = 1024;
/// How far above the least bound theirs may be: to be bounded, and to be compiled. Some of that work turns out to be
/// needless, but threads wait for each other less often.
const REACH: [f64; 2] = [1.15, 1.05];
/// The shapes that cannot fit are looked through so many at a time.
const LEANEST_BATCH: usize = 128;

#[derive(Default)]
pub struct Found {
    /// The fastest of each mesh, in order.
    pub best: Vec<Played>,
    /// Whether some layout without pairs was seen to fit.
    pub fits_unpaired: bool,
    /// Of those that do not fit, the one with the least bound on its memory.
    pub leanest: Option<(f64, Point)>,
    /// Why the first layout that does not suit the model was refused.
    pub refusal: Option<Error>,
}

/// Times are positive, so their bits are in their order.
type Entry = (u64, Known, Point);

/// What searches of one spec share. A clone has its own table, so that its bounds do not depend on what runs beside it.
#[derive(Clone)]
pub struct Searcher<'a> {
    spec: &'a Spec,
    /// Once some layout has passed every check. The others differ from it only in their sizes.
    cache: Option<Arc<CompileCache>>,
    table: Table,
    timer: Arc<Timer>,
    compiled: Arc<Compiled>,
}

impl<'a> Searcher<'a> {
    pub fn new(spec: &'a Spec) -> Self {
        let (cache, table, timer, compiled) = Default::default();
        Searcher { spec, cache, table, timer, compiled }
    }

    /// Frees its memory on all cores.
    pub fn end(self) {
        self.cache.inspect(|cache| cache.clear());
    }

    /// The `top` fastest meshes; the wide space is searched only if nothing else fits.
    pub fn fastest(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        let found = self.run(space, top)?;
        if found.best.is_empty() { self.run(&space.widened(), top) } else { Ok(found) }
    }

    pub fn run(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        self.among(space, space.shapes(), top, Vec::new())
    }

    /// Of the layouts of those shapes, and of `others`.
    pub fn among(
        &mut self,
        space: &Space,
        shapes: Vec<Point>,
        top: usize,
        others: Vec<Played>,
    ) -> Result<Found, Error> {
        let (mut found, mut shapes) = (Found::default(), shapes.into_iter().peekable());
        while let Some(&point) = shapes.peek().filter(|_| self.cache.is_none()) {
            let layout = shape(space, point);
            match found.keep(layout::check(self.spec, &layout))? {
                Some(context) => self.cache = Some(Arc::new(CompileCache::new(&context))),
                None => _ = shapes.next(),
            }
        }
        let Some(cache) = &self.cache else { return Ok(found) };
        let (spec, bounder) = (self.spec, Bounder::new(self.spec, space, cache));
        let player = Player { spec, space, cache, timer: &self.timer, compiled: &self.compiled };
        let (table, room) = (&mut self.table, space.memory_bytes as f64);

        let (mut leaders, mut suspects, mut hopeless) = (Leaders::new(top), BTreeMap::new(), Vec::new());
        others.into_iter().for_each(|played| leaders.add(played));
        let mut open = BinaryHeap::<Reverse<Entry>>::new();
        let shapes = Vec::from_iter(shapes);
        let mut batch = Vec::from_iter(shapes.iter().map(|&point| (0, Known::Nothing, point)));
        while !batch.is_empty() {
            let (rough, tight): (Vec<_>, Vec<_>) =
                batch.into_iter().partition(|entry| entry.1 < Known::Tight);
            let questions = Vec::from_iter(rough.iter().map(|&(_, known, point)| (point, known.next())));
            let play = |&(_, known, point): &Entry| match known {
                Known::Tight => player.probe(point, suspects[&point]),
                _ => player.play(point),
            };
            let (bounded, played): (_, Vec<_>) = rayon::join(
                || bounder.all(table, &questions),
                || tight.par_iter().with_max_len(1).map(play).collect(),
            );
            let refined = bounded.into_iter().map(|all| all.map(Refined::Bounds)).chain(played);
            for ((bound, known, point), refined) in rough.into_iter().chain(tight).zip(refined) {
                let (bound, next) = (f64::from_bits(bound), known.next());
                let mut push = |seconds: f64, known, point| {
                    let entry = Reverse((seconds.max(bound).to_bits(), known, point));
                    open.extend(leaders.admit(point, seconds).then_some(entry));
                };
                match found.keep(refined)? {
                    Some(Refined::Bounds(all)) if next <= Known::Shape => {
                        let fitting = all.iter().filter(|one| one.bytes <= room);
                        match fitting.map(|one| one.seconds).min_by(f64::total_cmp) {
                            Some(seconds) => push(seconds, next, point),
                            None => hopeless.push(point),
                        }
                    }
                    Some(Refined::Bounds(all)) => {
                        for Least { point, seconds, bytes, suspect } in all {
                            let is_probed = next == Known::Tight && suspect.is_none();
                            suspects.extend(suspect.map(|suspect| (point, suspect)));
                            match bytes <= room {
                                true => push(seconds, if is_probed { Known::Probed } else { next }, point),
                                false => found.too_large(bytes, point),
                            }
                        }
                    }
                    Some(Refined::TooLarge(bytes)) => found.too_large(bytes as f64, point),
                    Some(Refined::Probed(seconds)) => push(seconds, next, point),
                    Some(Refined::Step(fitting, step)) => {
                        debug_assert!(
                            bound <= step.seconds * (1.0 + 1e-9),
                            "{point:?}: {bound} s is no bound on {step:?}"
                        );
                        found.fits_unpaired |= !point.overlap;
                        leaders.add((fitting, step));
                    }
                    None => {}
                }
            }
            batch = next_batch(&mut open, &leaders);
        }
        found.best = leaders.ranked();
        if found.best.is_empty() {
            hopeless.sort();
            let shapes = shapes.into_iter().filter(|point| hopeless.binary_search(point).is_ok());
            found.find_leanest(&bounder, table, shapes)?;
        }
        Ok(found)
    }
}

/// Empty once no entry can win.
fn next_batch(open: &mut BinaryHeap<Reverse<Entry>>, leaders: &Leaders) -> Vec<Entry> {
    let (mut batch, mut waiting) = (Vec::<Entry>::new(), Vec::new());
    while let Some(Reverse(entry @ (bound, known, point))) = open.pop() {
        let (bound, least) =
            (f64::from_bits(bound), f64::from_bits(batch.first().map_or(bound, |one| one.0)));
        let [is_near, is_nearer] = REACH.map(|reach| bound <= reach * least && batch.len() < BATCH);
        if is_nearer || (is_near && known < Known::Tight) {
            batch.extend(leaders.admit(point, bound).then_some(entry));
            continue;
        }
        waiting.push(Reverse(entry));
        if !is_near {
            break;
        }
    }
    open.extend(waiting);
    batch
}

impl Found {
    /// Among shapes that cannot fit.
    fn find_leanest(
        &mut self,
        bounder: &Bounder,
        table: &mut Table,
        shapes: impl Iterator<Item = Point>,
    ) -> Result<(), Error> {
        let (questions, mut hopeless) =
            (Vec::from_iter(shapes.map(|point| (point, Known::Shape))), Vec::new());
        for (&(point, _), all) in questions.iter().zip(bounder.all(table, &questions)) {
            let bytes = self.keep(all)?.into_iter().flatten().map(|least| least.bytes);
            hopeless.extend(bytes.min_by(f64::total_cmp).map(|bytes| (bytes, point)));
        }
        hopeless.sort_by(|a, b| a.0.total_cmp(&b.0));
        for some in hopeless.chunks(LEANEST_BATCH) {
            let wanted = some.iter().filter(|one| self.leanest.is_none_or(|(least, _)| one.0 < least));
            for all in bounder.all(table, &Vec::from_iter(wanted.map(|one| (one.1, Known::Rough)))) {
                self.keep(all)?
                    .into_iter()
                    .flatten()
                    .for_each(|least| self.too_large(least.bytes, least.point));
            }
        }
        Ok(())
    }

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
