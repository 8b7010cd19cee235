//! What a search does to learn more of an entry.

use std::sync::Arc;

use shardwright_plan::Layout;
use shardwright_spec::Spec;

use super::bounds::{Bounds, Least};
use super::pipeline::Suspect;
use super::sorts::Sorts;
use super::space::{Point, Space};
use super::table::{self, Stop, Table};
use crate::assemble::draft::{CompileCache, Draft};
use crate::assemble::{fit, link};
use crate::base::memo::Memo;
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Known {
    Nothing,
    /// A shape's bound from its common sorts of unit.
    Glance,
    Shape,
    Rough,
    Tight,
    /// With one stage compiled, where that is worth it.
    Probed,
}

/// What refining an entry gives.
pub enum Refined {
    Bounds(Vec<Least>),
    /// The bytes that the layout needs.
    TooLarge(u64),
    Probed(f64),
    Step(Arc<Fitting>, StepTime),
}

/// An error holds the bytes that the layout needs.
pub type Outcome = Result<Arc<Fitting>, u64>;

pub type Compiled = Memo<Point, Result<Outcome, Error>>;

impl Known {
    pub fn next(self) -> Self {
        match self {
            Known::Nothing => Known::Glance,
            Known::Glance => Known::Shape,
            Known::Shape => Known::Rough,
            Known::Rough => Known::Tight,
            Known::Tight | Known::Probed => Known::Probed,
        }
    }
}

/// With the plainest schedule and no ZeRO.
pub fn shape(space: &Space, point: Point) -> Layout {
    let shape = Point { vpp: 1, zero_bubble: false, zero: 0, replicas: 1, ..point };
    Layout { stage_layers: Vec::new(), ..space.layout(shape) }
}

/// Refines the entries that need no stages.
pub struct Bounder<'a> {
    spec: &'a Spec,
    space: &'a Space,
    cache: &'a CompileCache,
    sorts: Sorts,
    common: Sorts,
}

impl<'a> Bounder<'a> {
    pub fn new(spec: &'a Spec, space: &'a Space, cache: &'a CompileCache) -> Self {
        let sorts = Sorts::of(space, &cache.plain);
        Bounder { spec, space, cache, common: sorts.common(), sorts }
    }

    pub fn all(&self, table: &mut Table, questions: &[(Point, Known)]) -> Vec<Result<Vec<Least>, Error>> {
        table.answer(
            questions,
            |table, &(point, wanted)| self.bound(table, point, wanted),
            |&(point, wanted), variants| {
                let layout = shape(self.space, point);
                let context = self.context(&layout).expect("its bounds were begun");
                // What a tight bound needs is mostly compiled next. The rest is not worth its memory.
                match wanted {
                    Known::Tight => table::measure_cached(&context, self.cache, variants),
                    _ => table::measure(&context, &self.cache.plain, variants),
                }
            },
        )
    }

    fn context<'b>(&'b self, layout: &'b Layout) -> Result<Context<'b>, Error> {
        drafting(self.spec, self.space, layout)
    }

    /// The bounds of a shape's shardings, of all its layouts, or of one layout.
    fn bound(&self, table: &Table, point: Point, wanted: Known) -> Result<Vec<Least>, Stop> {
        let (space, tight, layout) = (self.space, wanted == Known::Tight, shape(self.space, point));
        let context = self.context(&layout)?;
        let shardings = if tight { vec![point] } else { space.shardings(point) };
        let sorts = if wanted == Known::Glance { &self.common } else { &self.sorts };
        let mut bounds = Bounds::new((table, &self.cache.plain, sorts), &context, &shardings, tight)?;
        let any = bounds.of_any_schedule(&context);
        if wanted <= Known::Shape {
            return Ok(any);
        }
        // What cannot fit matters only if nothing does.
        let leanest = any.iter().map(|one| one.bytes).fold(f64::INFINITY, f64::min);
        let most = leanest.max(space.memory_bytes as f64);
        bounds.retain(|point| any.iter().any(|one| one.point == point && one.bytes <= most));
        let (mut all, mut refusal) = (Vec::new(), None);
        for point in if tight { vec![point] } else { space.schedules(point) } {
            let layout = space.layout(Point { zero: 0, replicas: 1, ..point });
            match layout::check_sizes(self.spec, &layout) {
                Ok(_) => all.extend(bounds.of_schedule(&context.with(&layout))?),
                Err(why) => _ = refusal.get_or_insert(why),
            }
        }
        refusal.filter(|_| all.is_empty()).map_or(Ok(all), |why| Err(why.into()))
    }
}

/// Refines the others.
pub struct Player<'a> {
    pub spec: &'a Spec,
    pub space: &'a Space,
    pub cache: &'a CompileCache,
    pub timer: &'a Timer,
    pub compiled: &'a Compiled,
}

impl Player<'_> {
    /// A bound from one of the layout's stages.
    pub fn probe(&self, point: Point, Suspect { stage, waits }: Suspect) -> Result<Refined, Error> {
        let asked = self.space.layout(point);
        let context = self.context(&asked)?;
        let (layout, draft) = fit::settle_stage(self.cache, &context, &self.space.automatic, stage)?;
        let (context, (schedule, count)) = (context.with(&layout), timing(&layout));
        // If it does not fit, all stages are needed to say by how much.
        Ok(Refined::Probed(match fit::holds(&context, &draft) {
            true => self.times(&context, &draft, stage)?[0].least(schedule, count, waits),
            false => 0.0,
        }))
    }

    pub fn play(&self, point: Point) -> Result<Refined, Error> {
        let fitting = match self.compiled.get(point, || self.compile(point))? {
            Ok(fitting) => fitting,
            Err(bytes) => return Ok(Refined::TooLarge(bytes)),
        };
        let (schedule, count) = timing(&fitting.layout);
        let step = self.timer.step(schedule, &fitting.stages, count);
        Ok(Refined::Step(fitting, step))
    }

    fn context<'b>(&'b self, layout: &'b Layout) -> Result<Context<'b>, Error> {
        drafting(self.spec, self.space, layout)
    }

    /// Of a draft's stages, which start at `first`.
    fn times(&self, context: &Context, draft: &Draft, first: u32) -> Result<Vec<StageTimes>, Error> {
        let ((routines, stages), prices) = (link::stages(context, draft)?, context.prices());
        let alone: Vec<_> = routines.iter().map(|routine| prices.routine(routine)).collect();
        let counts = draft.kinds.iter().any(|kind| kind.needs_step_load());
        Ok(StageTimes::starting_at(
            first,
            (&prices, &self.timer.orders),
            &stages,
            (&routines, &alone),
            counts,
        ))
    }

    fn compile(&self, point: Point) -> Result<Outcome, Error> {
        let space = self.space;
        let asked = space.layout(point);
        let context = self.context(&asked)?;
        if space.megatron {
            megatron::check_sizes(self.spec, &asked)?;
        }
        let (layout, draft) = fit::settle(self.cache, &context, &space.automatic)?;
        let (context, peak_bytes) = (context.with(&layout), draft.fullest().1.bytes());
        let needed = peak_bytes.saturating_add(crate::cost::reserve::reserve_bytes(self.spec, &layout));
        let mut outcome = Err(needed);
        if needed <= context.gpu.memory_bytes {
            fit::check_host(&draft, space.host_bytes)?;
            if space.megatron {
                megatron::check_layout(self.spec, &layout)?;
            }
            let (stages, host_bytes) = (self.times(&context, &draft, 0)?, draft.host_bytes());
            outcome = Ok(Arc::new(Fitting { stages, layout: layout.clone(), peak_bytes, host_bytes }));
        }
        Ok(outcome)
    }
}

fn drafting<'a>(spec: &'a Spec, space: &Space, layout: &'a Layout) -> Result<Context<'a>, Error> {
    Ok(Context { megatron: space.megatron, drafting: true, ..layout::check_sizes(spec, layout)? })
}

fn timing(layout: &Layout) -> (shardwright_plan::Schedule, u64) {
    let &Layout { seq, micro_batch, global_batch, vpp, zero_bubble, overlap, dp, .. } = layout;
    let batch = shardwright_plan::Batch { seq, micro_batch, global_batch, vocab: 0 };
    (shardwright_plan::Schedule { chunks: vpp, zero_bubble, paired: overlap }, micro_batches(&batch, dp))
}
