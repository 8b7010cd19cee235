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

    /// A stage whose units have not changed since `earlier` keeps its arena.
    fn new(
        context: &Context,
        chain: Chain,
        kinds: Vec<Arc<Compiled>>,
        wanted: Range<u32>,
        mut earlier: Option<Draft>,
    ) -> Self {
        let mut draft = Draft { chain, kinds, stages: Vec::new() };
        let units = draft.units();
        let mut arenas =
            earlier.as_mut().map(|draft| std::mem::take(&mut draft.stages)).unwrap_or_default().into_iter();
        let before = earlier.as_ref().map(Draft::units).unwrap_or_default();
        let with_arena = |contents: stages::Contents| {
            let kept =
                arenas.next().filter(|_| contents.units().all(|at| std::ptr::eq(before[at], units[at])));
            let arena = kept.map_or_else(|| Arena::of(&contents, &units, context.layout), |(_, arena)| arena);
            (contents, arena)
        };
        let contents = stages::contents(context, &draft.chain, &units, wanted).into_iter();
        draft.stages = contents.map(with_arena).collect();
        draft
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
    /// These two have no ops, which take more to keep than to lower again.
    routines: Shared<(PlacedKey, Bases), Routines>,
    outlines: Shared<(PlacedKey, Sharing), Compiled>,
    /// As `pipeline::seconds`, with the GPUs and whether passes are paired.
    seconds: Memo<(FusedKey, Recompute, u32, bool), Result<f64, Error>>,
}

impl CompileCache {
    pub fn new(context: &Context) -> Self {
        let (fused, placed, routines, outlines, seconds) = Default::default();
        CompileCache { plain: units::chain(context), fused, placed, routines, outlines, seconds }
    }

    /// On all cores.
    pub fn clear(&self) {
        self.outlines.clear();
        self.routines.clear();
        self.placed.clear();
        self.fused.clear();
    }

    fn placed(
        &self,
        context: &Context,
        plain: usize,
        kind: &Kind,
        after: &mut Checkpoint,
    ) -> Result<Arc<Placed>, Error> {
        let key = placed_key(context, plain, kind);
        let sizes = key.0;
        self.placed.get(key, || {
            let fused = self.fused.get(sizes, || passes::fused(context, kind, after).map(Arc::new))?;
            passes::placed(context, kind, Graph::clone(&fused), after).map(Arc::new)
        })
    }

    /// `kind` is the plain chain's of that index, but for recompute and delay.
    pub fn kind(&self, context: &Context, plain: usize, name: &str, kind: &Kind) -> Result<Compiled, Error> {
        let after = &mut Checkpoint::new(context, name, None);
        passes::lowered(context, &*self.placed(context, plain, kind, after)?, after)
    }

    /// As `kind`, without ops.
    fn outline(
        &self,
        context: &Context,
        plain: usize,
        name: &str,
        kind: &Kind,
    ) -> Result<Arc<Compiled>, Error> {
        let key = || placed_key(context, plain, kind);
        self.outlines.get((key(), Sharing::of(context.layout)), || {
            let placed = self.placed(context, plain, kind, &mut Checkpoint::new(context, name, None))?;
            let storage = placed.storage(context);
            let lower = || Ok(self.kind(context, plain, name, kind)?.bases());
            let routines = self.routines.get((key(), Bases::of(&storage)), lower)?;
            Ok(Arc::new(placed.outline(storage, routines)))
        })
    }

    /// What `compile` makes of each of a chain's kinds, given its index in the plain chain.
    fn kinds(
        &self,
        chain: &Chain,
        mut compile: impl FnMut(usize, &str, &Kind) -> Result<Arc<Compiled>, Error>,
    ) -> Result<Vec<Arc<Compiled>>, Error> {
        let of_kind = |(index, (name, kind)): (usize, &(String, Kind))| {
            let unit = chain.units.iter().position(|unit| unit.kind == index).expect("a kind has a unit");
            compile(self.plain.units[unit].kind, name, kind)
        };
        chain.kinds.iter().enumerate().map(of_kind).collect()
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

    pub fn draft(&self, context: &Context, mut log: Option<&mut Vec<Printed>>) -> Result<Draft, Error> {
        let chain = self.plain.cut(context, &self.stage_layers(context)?);
        let kinds = self.kinds(&chain, |plain, name, kind| {
            let compiled = match log.as_deref_mut() {
                None => self.kind(context, plain, name, kind),
                log => passes::run(context, kind, &mut Checkpoint::new(context, name, log)),
            };
            compiled.map(Arc::new)
        })?;
        Ok(Draft::new(context, chain, kinds, 0..context.layout.pp, None))
    }

    /// A draft of only those stages, whose kinds are outlines. An `earlier` one differs only in recompute.
    pub fn sketch(
        &self,
        context: &Context,
        stages: Range<u32>,
        earlier: Option<Draft>,
    ) -> Result<Draft, Error> {
        let chain = self.plain.cut(context, &self.stage_layers(context)?);
        // Which weights need a buffer on the device follows from the ops.
        let kinds = self.kinds(&chain, |plain, name, kind| match context.layout.offload.is_none() {
            true => self.outline(context, plain, name, kind),
            false => self.kind(context, plain, name, kind).map(Arc::new),
        })?;
        Ok(Draft::new(context, chain, kinds, stages, earlier))
    }
}

fn placed_key(context: &Context, plain: usize, kind: &Kind) -> PlacedKey {
    ((plain, Sizes::of(context, kind)), kind.recompute, kind.delayed, WeightCasts::of(context, kind))
}
