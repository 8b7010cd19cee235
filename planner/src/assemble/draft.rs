//! A plan up to the point where its size is known, and the work that drafts of one model share.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shardwright_plan::{Layout, Recompute};

use crate::assemble::arena::Arena;
use crate::assemble::{pipeline, stages};
use crate::base::memo::Memo;
use crate::ir::Graph;
use crate::model::units::{self, Chain, Kind, Unit};
use crate::passes::sizes::{Bases, Sharing, Sizes, WeightCasts};
use crate::passes::{self, Checkpoint, Compiled, Placed, Printed, Routines};
use crate::{Context, Error};

pub struct Draft {
    pub chain: Chain,
    pub kinds: Vec<Arc<Compiled>>,
    pub stages: Vec<(stages::Contents, Arena)>,
}

impl Draft {
    pub fn of(context: &Context, log: Option<&mut Vec<Printed>>) -> Result<Self, Error> {
        CompileCache::new(context).draft(context, log)
    }

    pub fn units(&self) -> Vec<&Compiled> {
        self.chain.per_unit(&self.kinds).into_iter().map(Arc::as_ref).collect()
    }

    /// The most that a rank keeps in host memory.
    pub fn host_bytes(&self) -> u64 {
        self.stages.iter().map(|(_, arena)| arena.host_bytes).max().unwrap_or(0)
    }

    /// The stage that needs the most memory, the first of them, and its arena.
    pub fn fullest(&self) -> (usize, &Arena) {
        let arenas = self.stages.iter().map(|(_, arena)| arena).enumerate().rev();
        arenas.max_by_key(|(_, arena)| arena.bytes()).expect("a mesh has a stage")
    }
}

/// A kind of the plain chain at some sizes; then with its recompute, and whether its weight gradients are put off.
type FusedKey = (usize, Sizes);
type PlacedKey = (FusedKey, Recompute, bool, WeightCasts);
type Shared<K, V> = Memo<K, Result<Arc<V>, Error>>;

/// For layouts of one spec that differ only in their parallel sizes, micro-batch and recompute.
pub struct CompileCache {
    /// In one part, and without recompute.
    pub plain: Chain,
    fused: Shared<FusedKey, Graph>,
    placed: Shared<PlacedKey, Placed>,
    routines: Shared<(PlacedKey, Bases), Routines>,
    lowered: Shared<(PlacedKey, Sharing), Compiled>,
    /// As `pipeline::seconds`, with the GPUs and whether passes are paired.
    seconds: Memo<(FusedKey, Recompute, u32, bool), Result<f64, Error>>,
}

impl CompileCache {
    pub fn new(context: &Context) -> Self {
        let (fused, placed, routines, lowered, seconds) = Default::default();
        CompileCache { plain: units::chain(context), fused, placed, routines, lowered, seconds }
    }

    /// On all cores.
    pub fn clear(&self) {
        self.lowered.clear();
        self.routines.clear();
        self.placed.clear();
        self.fused.clear();
    }

    /// `kind` is the plain chain's of that index, but for recompute and delay.
    pub fn kind(
        &self,
        context: &Context,
        plain: usize,
        name: &str,
        kind: &Kind,
    ) -> Result<Arc<Compiled>, Error> {
        let (sizes, after) = ((plain, Sizes::of(context, kind)), &mut Checkpoint::new(context, name, None));
        let key = || (sizes, kind.recompute, kind.delayed, WeightCasts::of(context, kind));
        self.lowered.get((key(), Sharing::of(context.layout)), || {
            let placed = self.placed.get(key(), || {
                let fused = self.fused.get(sizes, || passes::fused(context, kind, after).map(Arc::new))?;
                passes::placed(context, kind, Graph::clone(&fused), after).map(Arc::new)
            })?;
            let storage = placed.storage(context);
            let lower = || passes::routines(&placed, &storage, after).map(Arc::new);
            let routines = self.routines.get((key(), Bases::of(&storage)), lower)?;
            Ok(Arc::new(placed.compiled(storage, routines)))
        })
    }

    fn kinds(
        &self,
        context: &Context,
        chain: &Chain,
        mut log: Option<&mut Vec<Printed>>,
    ) -> Result<Vec<Arc<Compiled>>, Error> {
        let compile = |(index, (name, kind)): (usize, &(String, Kind))| {
            if log.is_some() {
                let after = &mut Checkpoint::new(context, name, log.as_deref_mut());
                return passes::run(context, kind, after).map(Arc::new);
            }
            let unit = chain.units.iter().position(|unit| unit.kind == index).expect("a kind has a unit");
            self.kind(context, self.plain.units[unit].kind, name, kind)
        };
        chain.kinds.iter().enumerate().map(compile).collect()
    }

    /// The layout's, or else balanced by cost. That is without ZeRO, as a search's bounds are.
    pub fn stage_layers(&self, context: &Context) -> Result<Vec<u32>, Error> {
        if !context.layout.stage_layers.is_empty() || context.parts() == 1 {
            return Ok(context.layout.stage_layers.clone());
        }
        let plain = Layout { zero: 0, replicas: 1, ..context.layout.clone() };
        let context = &context.with(&plain);
        let (prices, mut known) = (context.prices(), BTreeMap::new());
        let of_unit = |unit: &Unit| {
            let ((name, kind), recompute) =
                (&self.plain.kinds[unit.kind], self.plain.recompute(unit, &plain));
            let price = || {
                let compiled = self.kind(context, unit.kind, name, &Kind { recompute, ..kind.clone() })?;
                Ok(pipeline::seconds(&prices, &compiled))
            };
            let key = || ((unit.kind, Sizes::of(context, kind)), recompute, plain.gpus, plain.overlap);
            known.entry((unit.kind, recompute)).or_insert_with(|| self.seconds.get(key(), price)).clone()
        };
        let seconds: Vec<_> = self.plain.units.iter().map(of_unit).collect::<Result<_, _>>()?;
        Ok(pipeline::balance(seconds.into_iter(), context.parts()))
    }

    pub fn draft(&self, context: &Context, log: Option<&mut Vec<Printed>>) -> Result<Draft, Error> {
        self.draft_stages(context, 0..context.layout.pp, log)
    }

    /// With only those stages.
    pub fn draft_stages(
        &self,
        context: &Context,
        wanted: Range<u32>,
        log: Option<&mut Vec<Printed>>,
    ) -> Result<Draft, Error> {
        let stage_layers = self.stage_layers(context)?;
        let chain = self.plain.cut(context, &stage_layers);
        let mut draft = Draft { kinds: self.kinds(context, &chain, log)?, chain, stages: Vec::new() };
        let units = draft.units();
        let with_arena = |contents| {
            let arena = Arena::of(&contents, &units, context.layout);
            (contents, arena)
        };
        let contents = stages::contents(context, &draft.chain, &units).into_iter();
        draft.stages = contents.skip(wanted.start as usize).take(wanted.len()).map(with_arena).collect();
        Ok(draft)
    }
}
