//! A plan up to the point where its size is known, and the work that drafts of one model share.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::assemble::arena::Arena;
use crate::assemble::{pipeline, stages};
use crate::model::units::{self, Chain, Kind};
use crate::passes::{self, Compiled, Printed};
use crate::{Context, Error};

pub struct Draft {
    pub chain: Chain,
    pub kinds: Vec<Rc<Compiled>>,
    pub stages: Vec<(stages::Contents, Arena)>,
}

impl Draft {
    pub fn of(context: &Context, log: Option<&mut Vec<Printed>>) -> Result<Self, Error> {
        CompileCache::new(context).draft(context, log)
    }

    pub fn units(&self) -> Vec<&Compiled> {
        self.chain.per_unit(&self.kinds).into_iter().map(Rc::as_ref).collect()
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

/// For layouts of one spec that differ only in their parallel sizes, micro-batch and recompute.
pub struct CompileCache {
    /// In one part, and without recompute.
    pub plain: Chain,
    /// By all that the passes read of those settings.
    compiled: BTreeMap<[u64; 10], Vec<(Kind, Rc<Compiled>)>>,
}

impl CompileCache {
    pub fn new(context: &Context) -> Self {
        CompileCache { plain: units::chain(context), compiled: BTreeMap::new() }
    }

    fn kinds(
        &mut self,
        context: &Context,
        chain: &Chain,
        mut log: Option<&mut Vec<Printed>>,
    ) -> Result<Vec<Rc<Compiled>>, Error> {
        let l = context.layout;
        let sizes = [l.tp, l.sp.into(), l.cp, l.dp, l.pp, l.ep, l.etp, l.zero.into(), l.replicas];
        let key = std::array::from_fn(|at| sizes.get(at).map_or(l.micro_batch, |&size| size.into()));
        let known = self.compiled.entry(key).or_default();
        let compile = |(name, kind): &(String, Kind)| {
            if let Some((_, compiled)) =
                known.iter().find(|(known, _)| known == kind).filter(|_| log.is_none())
            {
                return Ok(Rc::clone(compiled));
            }
            let compiled = Rc::new(passes::run(context, name, kind, log.as_deref_mut())?);
            known.push((kind.clone(), Rc::clone(&compiled)));
            Ok(compiled)
        };
        chain.kinds.iter().map(compile).collect()
    }

    /// The layout's, or else balanced by cost.
    pub fn stage_layers(&mut self, context: &Context) -> Result<Vec<u32>, Error> {
        if !context.layout.stage_layers.is_empty() || context.parts() == 1 {
            return Ok(context.layout.stage_layers.clone());
        }
        let (chain, prices) = (self.plain.cut(context, &[]), context.prices());
        let kinds = self.kinds(context, &chain, None)?;
        let seconds = kinds.iter().map(|kind| pipeline::seconds(&prices, kind));
        let seconds: Vec<_> =
            seconds.map(|[forward, input, weights]| pipeline::total([forward, input + weights])).collect();
        Ok(pipeline::balance(chain.per_unit(&seconds).into_iter().copied(), context.parts()))
    }

    pub fn draft(&mut self, context: &Context, log: Option<&mut Vec<Printed>>) -> Result<Draft, Error> {
        let stage_layers = self.stage_layers(context)?;
        let chain = self.plain.cut(context, &stage_layers);
        let mut draft = Draft { kinds: self.kinds(context, &chain, log)?, chain, stages: Vec::new() };
        let units = draft.units();
        let with_arena = |contents| {
            let arena = Arena::of(&contents, &units, context.layout);
            (contents, arena)
        };
        draft.stages = stages::contents(context, &draft.chain, &units).into_iter().map(with_arena).collect();
        Ok(draft)
    }
}
