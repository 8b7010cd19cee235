//! What a search does to learn more of an entry.

use std::sync::Arc;

use shardwright_plan::Layout;
use shardwright_spec::Spec;

use super::bounds::{Bounds, Least};
use super::sorts::Sorts;
use super::space::{Point, Space};
use super::table::{self, Stop, Table};
use crate::assemble::draft::CompileCache;
use crate::assemble::{fit, link};
use crate::base::memo::Memo;
use crate::cost::time::{StageTimes, StepTime, Timer};
use crate::model::units::Chain;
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
    Shape,
    Rough,
    Tight,
    Stages,
    StepTime,
}

/// What refining an entry gives.
pub enum Refined {
    Bounds(Vec<Least>),
    /// The bytes that the layout needs.
    TooLarge(u64),
    Stages(f64),
    Step(Arc<Fitting>, StepTime),
}

/// An error holds the bytes that the layout needs.
pub type Outcome = Result<Arc<Fitting>, u64>;

/// With whether passes are paired.
pub type Compiled = Memo<(Point, bool), Result<Outcome, Error>>;

impl Known {
    pub fn next(self) -> Self {
        match self {
            Known::Shape => Known::Rough,
            Known::Rough => Known::Tight,
            Known::Tight => Known::Stages,
            Known::Stages | Known::StepTime => Known::StepTime,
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
    pub spec: &'a Spec,
    pub space: &'a Space,
    pub plain: &'a Chain,
    pub sorts: Sorts,
}

impl Bounder<'_> {
    pub fn all(&self, table: &mut Table, questions: &[(Point, Known)]) -> Vec<Result<Vec<Least>, Error>> {
        table.answer(
            questions,
            |table, &(point, wanted)| self.bound(table, point, wanted),
            |&(point, _), variants| {
                let layout = shape(self.space, point);
                table::measure(&self.context(&layout).expect("its bounds were begun"), self.plain, variants)
            },
        )
    }

    fn context<'b>(&'b self, layout: &'b Layout) -> Result<Context<'b>, Error> {
        Ok(Context {
            megatron: self.space.megatron,
            drafting: true,
            ..layout::check_sizes(self.spec, layout)?
        })
    }

    /// The bounds of a shape's shardings, of all its layouts, or of one layout.
    fn bound(&self, table: &Table, point: Point, wanted: Known) -> Result<Vec<Least>, Stop> {
        let (space, tight, layout) = (self.space, wanted == Known::Tight, shape(self.space, point));
        let context = self.context(&layout)?;
        let shardings = if tight { vec![point] } else { space.shardings(point) };
        let mut bounds = Bounds::new((table, self.plain, &self.sorts), &context, &shardings, tight)?;
        let any = bounds.of_any_schedule(&context);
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
    pub fn refine(&self, known: Known, point: Point) -> Result<Refined, Error> {
        let fitting = match self.compiled.get((point, self.space.base.overlap), || self.compile(point))? {
            Ok(fitting) => fitting,
            Err(bytes) => return Ok(Refined::TooLarge(bytes)),
        };
        let (schedule, count) = timing(&fitting.layout);
        Ok(match known {
            Known::Tight => Refined::Stages(Timer::least(schedule, &fitting.stages, count)),
            _ => Refined::Step(Arc::clone(&fitting), self.timer.step(schedule, &fitting.stages, count)),
        })
    }

    fn compile(&self, point: Point) -> Result<Outcome, Error> {
        let space = self.space;
        let asked = space.layout(point);
        let context =
            Context { megatron: space.megatron, drafting: true, ..layout::check_sizes(self.spec, &asked)? };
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
            let ((routines, stages), prices) = (link::stages(&context, &draft), context.prices());
            let alone: Vec<_> = routines.iter().map(|routine| prices.routine(routine)).collect();
            let counts = draft.kinds.iter().any(|kind| kind.needs_step_load());
            let stages = StageTimes::all(&prices, &stages, (&routines, &alone), counts);
            let host_bytes = draft.host_bytes();
            outcome = Ok(Arc::new(Fitting { stages, layout: layout.clone(), peak_bytes, host_bytes }));
        }
        Ok(outcome)
    }
}

fn timing(layout: &Layout) -> (shardwright_plan::Schedule, u64) {
    let &Layout { seq, micro_batch, global_batch, vpp, zero_bubble, overlap, dp, .. } = layout;
    let batch = shardwright_plan::Batch { seq, micro_batch, global_batch, vocab: 0 };
    (shardwright_plan::Schedule { chunks: vpp, zero_bubble, paired: overlap }, micro_batches(&batch, dp))
}
