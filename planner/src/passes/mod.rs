//! The passes, in order, for one kind of unit. Each result is checked, and can be printed.

pub mod attention;
pub mod autodiff;
pub mod decode;
pub mod exchange;
pub mod experts;
pub mod forward;
pub mod fp8;
pub mod fusion;
pub mod head;
pub mod lower;
pub mod memory;
pub mod precision;
pub mod reach;
pub mod recompute;
pub mod recurrent;
pub mod residual;
pub mod schedule;
pub mod sharding;
pub mod sizes;
pub mod storage;
pub mod token_chunks;
pub mod tp_chunks;

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwright_plan::{BaseRole, DType, Routine};

use crate::ir::Graph;
use crate::model::units::{Kind, UnitContent};
use crate::passes::lower::{Key, Lowering, Unbound};
use crate::passes::memory::Memory;
use crate::passes::precision::Policy;
use crate::passes::schedule::{Section, Timeline};
use crate::passes::storage::Storage;
use crate::passes::token_chunks::TokenChunks;
use crate::{Context, Error};

/// In the log, the graph as it is scheduled, in Graphviz's language.
pub const GRAPHVIZ: &str = "graphviz";

/// What one pass made of one kind of unit.
#[derive(Clone, Debug)]
pub struct Printed {
    pub kind: String,
    pub pass: &'static str,
    pub text: String,
}

pub type Routines = BTreeMap<Section, Unbound>;

pub struct Compiled {
    pub routines: Arc<Routines>,
    pub storage: Storage,
    /// The tensors under delayed scaling, each by its module's slot.
    pub delayed: Vec<(usize, fp8::TensorRole)>,
    /// Of an outline, whose routines have no ops: what to lower them from.
    source: Option<Arc<Placed>>,
    /// The bytes of each `Key::Own` that a routine has, which arenas ask for very often.
    own: Vec<(Section, Vec<(BaseRole, u64)>)>,
}

impl Compiled {
    fn new(routines: Arc<Routines>, storage: Storage, placed: &Placed) -> Self {
        let of_routine = |Unbound { routine, keys, .. }: &Unbound| {
            let bases = keys.iter().zip(&routine.bases).filter(|(key, _)| matches!(key, Key::Own(_)));
            bases.map(|(_, base)| (base.role, base.bytes)).collect()
        };
        let own = routines.iter().map(|(&section, unbound)| (section, of_routine(unbound))).collect();
        Compiled { routines, storage, delayed: placed.delayed.clone(), source: None, own }
    }

    /// With its ops, even from an outline. It must exist.
    pub fn routine(&self, section: Section) -> Unbound {
        let own = self.routines[&section].clone();
        let Some(placed) = &self.source else { return own };
        let Placed { graph, timeline, memory, .. } = &**placed;
        Lowering { graph, memory, storage: &self.storage }.routine(own, section, timeline)
    }

    /// The most that one of these routines needs of a base.
    pub fn bytes(&self, sections: &[Section], key: &Key) -> u64 {
        if let &Key::Own(role) = key {
            let bases = self.own.iter().filter(|own| sections.contains(&own.0)).flat_map(|own| &own.1);
            return bases.filter(|base| base.0 == role).map(|base| base.1).max().unwrap_or(0);
        }
        let routines = sections.iter().filter_map(|section| self.routines.get(section));
        routines.map(|routine| routine.bytes(key)).max().unwrap_or(0)
    }

    /// Its routines without their ops, which take nearly all of its memory.
    pub fn bases(&self) -> Arc<Routines> {
        let bare = |Unbound { routine, keys, .. }: &Unbound| {
            let (name, phase, bases) = (routine.name.clone(), routine.phase, routine.bases.clone());
            Unbound {
                routine: Routine { name, phase, bases, ops: Vec::new(), labels: Vec::new() },
                keys: keys.clone(),
                in_chunks: None,
            }
        };
        Arc::new(self.routines.iter().map(|(&section, unbound)| (section, bare(unbound))).collect())
    }

    /// Whether a router's loss reads the load of the whole step, which takes a forward pass to count.
    pub fn needs_step_load(&self) -> bool {
        let forward = self.routines.get(&Section::Forward);
        forward.is_some_and(|unbound| unbound.keys.iter().any(|key| matches!(key, Key::StepLoad(_))))
    }
}

/// A graph with its order and its memory. Only where its weights lie is still open.
pub struct Placed {
    graph: Graph,
    timeline: Timeline,
    memory: Memory,
    delayed: Vec<(usize, fp8::TensorRole)>,
}

impl Placed {
    pub fn storage(&self, context: &Context) -> Storage {
        Storage::of(context, &self.graph, Policy::of(context.layout))
    }

    /// `routines` are as from `Compiled::bases`.
    pub fn outline(self: Arc<Self>, storage: Storage, routines: Arc<Routines>) -> Compiled {
        let bare = Compiled::new(routines, storage, &self);
        Compiled { source: Some(self), ..bare }
    }
}

/// In three steps, each of which reads more of a layout than the last. `sizes` says what.
pub fn run(context: &Context, kind: &Kind, after: &mut Checkpoint) -> Result<Compiled, Error> {
    let graph = fused(context, kind, after)?;
    lowered(context, &placed(context, kind, graph, after)?, after)
}

pub fn placed(
    context: &Context,
    kind: &Kind,
    mut graph: Graph,
    after: &mut Checkpoint,
) -> Result<Placed, Error> {
    let name = after.kind;
    tp_chunks::mark(context, &mut graph);
    // The head's backward pass follows its forward at once, so what it gathered is not held for long.
    recompute::recompute(&mut graph, kind.recompute, kind.part != UnitContent::Head);
    after.graph("recompute", &graph)?;

    let delayed = fp8::quantise(context, &mut graph)?;
    after.graph("fp8", &graph)?;

    head::join_adapters(&mut graph);
    head::size_chunks(&mut graph, context.layout.head_scratch_bytes)?;
    if let Some(moe) = context.block(kind.part).and_then(|block| block.mixture()) {
        experts::size(&mut graph, moe.capacity, kind.recompute != shardwright_plan::Recompute::None);
    }
    recurrent::size(&mut graph, kind.recompute);
    attention::add_scratch(context, &mut graph);
    after.graph("chunks", &graph)?;

    after.pass(GRAPHVIZ, || Ok(()), || graph.graphviz(name))?;

    let timeline =
        schedule::schedule(&graph, kind.delayed, kind.recompute, context.layout.chunk_tokens.is_some());
    tp_chunks::choose(context, &mut graph, &timeline);
    let plain = |id| graph.line(id, |value| graph.value(value).name.clone());
    after.pass("schedule", || timeline.check(&graph), || timeline.print(plain))?;

    let chunks = TokenChunks::of(&graph, &timeline, context.layout.chunk_tokens);
    let memory = memory::place(&graph, &timeline, chunks, kind.delayed);
    after.pass(
        "memory",
        || memory.check(&graph, &timeline),
        || timeline.print(|id| memory.line(&graph, id)),
    )?;
    Ok(Placed { graph, timeline, memory, delayed })
}

pub fn lowered(context: &Context, placed: &Placed, after: &mut Checkpoint) -> Result<Compiled, Error> {
    let (Placed { graph, timeline, memory, .. }, storage) = (placed, placed.storage(context));
    let routines = Lowering { graph, memory, storage: &storage }.routines(after.kind, timeline);
    // The plan's own verifier checks the routines, once their bases are bound.
    after.pass(
        "lowering",
        || Ok(()),
        || routines.values().map(|unbound| unbound.routine.to_string()).collect(),
    )?;
    Ok(Compiled::new(Arc::new(routines), storage, placed))
}

/// The passes that a sampler's graph goes through too, so that it joins the same weights. They do not
/// depend on recompute, nor on whether weight gradients are put off.
pub fn fused(context: &Context, kind: &Kind, after: &mut Checkpoint) -> Result<Graph, Error> {
    let policy = Policy::of(context.layout);
    let graph = forward::build(context, kind);
    after.graph("graph", &graph)?;

    let mut graph = sharding::shard(context, kind, graph).map_err(|why| after.fault("sharding", &why))?;
    after.graph("sharding", &graph)?;
    storage::check_blocks(&graph)?;

    autodiff::differentiate(&mut graph, kind.input_gradient).map_err(|why| after.fault("autodiff", &why))?;
    after.graph("autodiff", &graph)?;

    precision::assign(&mut graph, policy, if kind.fp32_router { DType::F32 } else { policy.compute });
    after.graph("precision", &graph)?;

    if context.layout.fusion {
        fusion::fuse(&mut graph);
    }
    after.graph("fusion", &graph)?;

    if context.layout.fp32_residual {
        residual::widen(&mut graph, policy.compute);
        after.graph("residual", &graph)?;
    }
    Ok(graph)
}

/// Checks and logs what each pass makes of one kind of unit.
pub struct Checkpoint<'a> {
    kind: &'a str,
    checks: bool,
    log: Option<&'a mut Vec<Printed>>,
}

impl<'a> Checkpoint<'a> {
    pub fn new(context: &Context, kind: &'a str, log: Option<&'a mut Vec<Printed>>) -> Self {
        Checkpoint { kind, checks: !context.drafting, log }
    }

    fn fault(&self, pass: &'static str, why: &str) -> Error {
        Error::Internal { pass, why: format!("{}: {why}", self.kind) }
    }

    fn graph(&mut self, pass: &'static str, graph: &Graph) -> Result<(), Error> {
        self.pass(pass, || graph.check(), || graph.to_string())
    }

    fn pass(
        &mut self,
        pass: &'static str,
        check: impl FnOnce() -> Result<(), String>,
        text: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        if self.checks {
            check().map_err(|why| self.fault(pass, &why))?;
        }
        if let Some(log) = &mut self.log {
            log.push(Printed { kind: self.kind.into(), pass, text: text() });
        }
        Ok(())
    }
}
