//! Best-first search. Each step refines the entry with the least bound on its time: a shape into schedules and shardings,
//! their rough bounds into tight ones, those into compiled stages, and those into a played step. So a played step that comes
//! first is the fastest left.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::rc::Rc;

use shardwright_plan::Layout;
use shardwright_spec::Spec;

use super::bounds::{Bounds, Least, Sorts};
use super::figures::Table;
use super::space::{Point, Space};
use crate::assemble::draft::CompileCache;
use crate::assemble::{fit, link};
use crate::cost::time::{StageTimes, StepTime, Timer};
use crate::report::micro_batches;
use crate::{Context, Error, layout, megatron};

/// A layout that fits, with its stages cut and its recompute chosen.
pub struct Fitting {
    pub layout: Layout,
    pub peak_bytes: u64,
    pub host_bytes: u64,
    stages: Vec<StageTimes>,
}

/// The fastest of each mesh, in order.
pub type Best = Vec<(Rc<Fitting>, StepTime)>;

#[derive(Default)]
pub struct Found {
    pub best: Best,
    /// Of those that do not fit, the one with the least bound on its memory.
    pub leanest: Option<(f64, Point)>,
    /// Why the first layout that does not suit the model was refused.
    pub refusal: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Known {
    Shape,
    Rough,
    Tight,
    Stages,
    StepTime,
}

/// What searches of one spec share.
pub struct Searcher<'a> {
    spec: &'a Spec,
    /// Once some layout has passed every check. The others differ from it only in their sizes.
    cache: Option<CompileCache>,
    table: Table,
    timer: Timer,
    /// An error holds the bytes that the layout needs.
    compiled: BTreeMap<Point, Result<Rc<Fitting>, u64>>,
}

impl<'a> Searcher<'a> {
    pub fn new(spec: &'a Spec) -> Self {
        Searcher {
            spec,
            cache: None,
            table: Table::default(),
            timer: Timer::default(),
            compiled: BTreeMap::new(),
        }
    }

    /// The `top` fastest meshes; the wide space is searched only if nothing else fits.
    pub fn fastest(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        let found = self.run(space, top)?;
        if found.best.is_empty() { self.run(&space.widened(), top) } else { Ok(found) }
    }

    pub fn run(&mut self, space: &Space, top: usize) -> Result<Found, Error> {
        self.within(space, top, f64::INFINITY)
    }

    /// Of those that take at most so long.
    pub fn within(&mut self, space: &Space, top: usize, seconds: f64) -> Result<Found, Error> {
        let (mut found, mut settled, mut steps) = (Found::default(), BTreeSet::new(), BTreeMap::new());
        // Times are positive, so their bits are in their order.
        let mut open = BinaryHeap::new();
        let entry = |seconds: f64, known, point| Reverse((seconds.to_bits(), known, point));
        let (mut sorts, mut hopeless) = (None, Vec::new());
        for point in space.shapes() {
            let Some(all) = found.keep(self.bound(space, &mut sorts, point, Known::Shape))? else { continue };
            let least = |of: fn(&Least) -> f64, room| {
                all.iter().filter(|one| one.bytes <= room).map(of).min_by(f64::total_cmp)
            };
            match least(|one| one.seconds, space.memory_bytes as f64) {
                Some(seconds) => open.push(entry(seconds, Known::Shape, point)),
                None => hopeless.extend(least(|one| one.bytes, f64::INFINITY).map(|bytes| (bytes, point))),
            }
        }
        while let Some(Reverse((bound, known, point))) = open.pop().filter(|_| found.best.len() < top) {
            let bound = f64::from_bits(bound);
            match known {
                _ if bound > seconds => return Ok(found),
                _ if settled.contains(&point.mesh()) => {}
                Known::Shape | Known::Rough => {
                    let next = if known == Known::Shape { Known::Rough } else { Known::Tight };
                    for least in found.keep(self.bound(space, &mut sorts, point, next))?.into_iter().flatten()
                    {
                        match least.bytes <= space.memory_bytes as f64 {
                            true => open.push(entry(least.seconds.max(bound), next, least.point)),
                            false => found.too_large(least.bytes, least.point),
                        }
                    }
                }
                Known::Tight => match found.keep(self.compile(space, point))? {
                    Some(Ok(fitting)) => {
                        let (schedule, count) = timing(&fitting.layout);
                        open.push(entry(
                            Timer::least(schedule, &fitting.stages, count),
                            Known::Stages,
                            point,
                        ));
                    }
                    Some(Err(bytes)) => found.too_large(bytes as f64, point),
                    None => {}
                },
                Known::Stages => {
                    let fitting = self.compile(space, point)?.expect("it was found to fit");
                    let (schedule, count) = timing(&fitting.layout);
                    let step = self.timer.step(schedule, &fitting.stages, count);
                    open.push(entry(step.seconds, Known::StepTime, point));
                    steps.insert(point, (fitting, step));
                }
                Known::StepTime => {
                    settled.insert(point.mesh());
                    found.best.extend(steps.remove(&point));
                }
            }
        }
        // With nothing to show, the leanest layout is wanted.
        hopeless.sort_by(|a, b| a.0.total_cmp(&b.0));
        for (bytes, point) in hopeless {
            if !found.best.is_empty() || found.leanest.is_some_and(|(least, _)| least <= bytes) {
                break;
            }
            let all = found.keep(self.bound(space, &mut sorts, point, Known::Rough))?;
            all.into_iter().flatten().for_each(|least| found.too_large(least.bytes, least.point));
        }
        Ok(found)
    }

    /// The bounds of a shape's shardings, of all its layouts, or of one layout.
    fn bound(
        &mut self,
        space: &Space,
        sorts: &mut Option<Sorts>,
        point: Point,
        wanted: Known,
    ) -> Result<Vec<Least>, Error> {
        let (spec, tight) = (self.spec, wanted == Known::Tight);
        let shape = Point { vpp: 1, zero_bubble: false, zero: 0, replicas: 1, ..point };
        let layout = Layout { stage_layers: Vec::new(), ..space.layout(shape) };
        if self.cache.is_none() {
            self.cache = Some(CompileCache::new(&layout::check(spec, &layout)?));
        }
        let plain = &self.cache.as_ref().expect("it was just made").plain;
        let known = (&mut self.table, plain, &*sorts.get_or_insert_with(|| Sorts::of(space, plain)));
        let context =
            Context { megatron: space.megatron, drafting: true, ..layout::check_sizes(spec, &layout)? };
        let shardings = if tight { vec![point] } else { space.shardings(point) };
        let mut bounds = Bounds::new(known, &context, &shardings, tight)?;
        let any = bounds.of_any_schedule(&context)?;
        if wanted == Known::Shape {
            return Ok(any);
        }
        // What cannot fit matters only if nothing does.
        let leanest = any.iter().map(|one| one.bytes).fold(f64::INFINITY, f64::min);
        let most = leanest.max(space.memory_bytes as f64);
        bounds.retain(|point| any.iter().any(|one| one.point == point && one.bytes <= most));
        let (mut all, mut refusal) = (Vec::new(), None);
        for point in if tight { vec![point] } else { space.schedules(point) } {
            let layout = space.layout(Point { zero: 0, replicas: 1, ..point });
            match layout::check_sizes(spec, &layout) {
                Ok(_) => all.extend(bounds.of_schedule(&context.with(&layout))?),
                Err(why) => _ = refusal.get_or_insert(why),
            }
        }
        refusal.filter(|_| all.is_empty()).map_or(Ok(all), Err)
    }

    fn compile(&mut self, space: &Space, point: Point) -> Result<Result<Rc<Fitting>, u64>, Error> {
        if let Some(known) = self.compiled.get(&point) {
            return Ok(known.clone());
        }
        let asked = space.layout(point);
        let context =
            Context { megatron: space.megatron, drafting: true, ..layout::check(self.spec, &asked)? };
        if space.megatron {
            megatron::check_sizes(self.spec, &asked)?;
        }
        let cache = self.cache.as_mut().expect("a shape was bounded");
        let (layout, draft) = fit::settle(cache, &context, &space.automatic)?;
        let (context, peak_bytes) = (context.with(&layout), draft.fullest().1.bytes());
        let needed = peak_bytes.saturating_add(crate::cost::reserve::reserve_bytes(self.spec, &layout));
        let mut outcome = Err(needed);
        if needed <= context.gpu.memory_bytes {
            fit::check_host(&draft, space.host_bytes)?;
            if space.megatron {
                megatron::check_layout(self.spec, &layout)?;
            }
            let ((routines, stages), prices) = (link::stages(&context, &draft), context.prices());
            let alone: Vec<_> = routines.iter().map(|routine| prices.routine(routine)).collect();
            let counts = draft.kinds.iter().any(|kind| kind.needs_step_load());
            let stages = StageTimes::all(&prices, &stages, (&routines, &alone), counts);
            let host_bytes = draft.host_bytes();
            outcome = Ok(Rc::new(Fitting { stages, layout: layout.clone(), peak_bytes, host_bytes }));
        }
        Ok(self.compiled.entry(point).or_insert(outcome).clone())
    }
}

fn timing(layout: &Layout) -> (shardwright_plan::Schedule, u64) {
    let &Layout { seq, micro_batch, global_batch, vpp, zero_bubble, overlap, dp, .. } = layout;
    let batch = shardwright_plan::Batch { seq, micro_batch, global_batch, vocab: 0 };
    (shardwright_plan::Schedule { chunks: vpp, zero_bubble, paired: overlap }, micro_batches(&batch, dp))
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
