//! Puts a graph's ops in order and into phases. A recomputed op runs just before its first reader.
//! Weight gradients come last, but for those that can hide one of the backward pass's collectives. Under full recompute,
//! where there is none to hide, each comes as soon as it can and so frees its operands. Rows leave for the experts as soon as
//! they can, and what does not need them follows, such as a shared expert.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use shardwright_plan::{Access, Op, Phase, Recompute};

use crate::ir::{Graph, Home, OpId, Purpose};
use crate::passes::exchange::Exchange;

/// The routines of a unit, in the order of their calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Section {
    Prepare,
    Forward,
    Score,
    InputGradient,
    WeightGradient,
    Exchange(Exchange),
    Squares,
    Clip,
    Update,
    /// In place of `Update`, for several units at once.
    Muon,
}

impl Section {
    pub fn phase(self) -> Phase {
        match self {
            Section::Prepare => Phase::Prepare,
            Section::Forward | Section::Score => Phase::Forward,
            Section::InputGradient => Phase::InputGradient,
            Section::WeightGradient => Phase::WeightGradient,
            Section::Exchange(_) => Phase::Exchange,
            Section::Squares | Section::Clip | Section::Update | Section::Muon => Phase::Update,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Section::Prepare => "prepare",
            Section::Forward => "forward",
            Section::Score => "score",
            Section::InputGradient => "input_gradient",
            Section::WeightGradient => "weight_gradient",
            Section::Exchange(exchange) => exchange.name(),
            Section::Squares => "squares",
            Section::Clip => "clip",
            Section::Update => "update",
            Section::Muon => "muon",
        }
    }
}

/// Every op of a graph. An op's index is its time.
pub struct Timeline(pub Vec<(Section, OpId)>);

/// Where they are `delayed`, the weight gradients fill the pipeline's bubbles instead. With `chunked` tokens, they
/// stay beside the ops whose operands they share, and hide nothing.
pub fn schedule(graph: &Graph, delayed: bool, recompute: Recompute, chunked: bool) -> Timeline {
    let mut roots: Vec<_> =
        graph.ops().into_iter().filter_map(|id| Some((section(graph, id)?, id))).collect();
    roots.sort_by_key(|&(section, _)| section);
    let of = |wanted| roots.iter().filter(move |(section, _)| *section == wanted).map(|&(_, id)| id);
    let last_collective = of(Section::InputGradient)
        .rfind(|&id| is_collective(graph, id))
        .filter(|_| !(delayed || chunked && recompute >= Recompute::Most));
    let spare = of(Section::WeightGradient).filter(|&id| last_collective.is_some() && is_product(graph, id));
    let needs = HashMap::from_iter(graph.ops().into_iter().map(|id| (id, dependencies(graph, id))));
    let mut placer = Placer {
        graph,
        needs: &needs,
        timeline: Vec::new(),
        placed: HashSet::default(),
        spare: spare.collect(),
    };
    let is_eager = recompute >= Recompute::Most && !delayed && last_collective.is_none();
    let mut waiting = Vec::from_iter(of(Section::WeightGradient).filter(|_| is_eager));
    let mut routing = roots.iter().filter(|&&(_, id)| !chunked && routes(graph, id)).peekable();
    for &(section, id) in &roots {
        while let Some(&(_, first)) =
            routing.next_if(|&&(of, first)| of == section && placer.is_free(first, None))
        {
            placer.place(section, first);
            placer.fill(first, section, of(section));
        }
        if section == Section::InputGradient && is_product(graph, id) {
            placer.prefetch(id);
        }
        placer.place(section, id);
        if section == Section::InputGradient && is_collective(graph, id) && !sends_a_number(graph, id) {
            placer.hide(id, if Some(id) == last_collective { usize::MAX } else { 1 });
        }
        if section == Section::InputGradient {
            waiting.retain(|&id| placer.missing(id).map(|_| placer.place(section, id)).is_none());
        }
    }
    Timeline(placer.timeline)
}

fn is_collective(graph: &Graph, id: OpId) -> bool {
    matches!(graph.peek(id), Op::Collective(_))
}

/// Such as an amax, which is not worth hiding.
fn sends_a_number(graph: &Graph, id: OpId) -> bool {
    matches!(graph.peek(id), Op::Collective(op) if op.x.is_some_and(|x| graph.shape(x).elements() == 1))
}

fn routes(graph: &Graph, id: OpId) -> bool {
    graph.peek(id).sends() && !is_collective(graph, id)
}

/// Whether they are a ferry, and the router's weights or their gradients that go the same way.
fn may_ride(graph: &Graph, id: OpId, ferry: OpId) -> bool {
    let [own, other] = [id, ferry].map(|id| graph.step(id));
    matches!((graph.peek(id), graph.peek(ferry)), (Op::Collective(op), Op::Ferry(ferry)) if op.group == ferry.nodes.into())
        && (own.purpose, &own.label) == (other.purpose, &other.label)
}

fn is_product(graph: &Graph, id: OpId) -> bool {
    matches!(graph.peek(id), Op::Matmul(_) | Op::GatedMatmulGrad { .. })
}

struct Placer<'a> {
    graph: &'a Graph,
    timeline: Vec<(Section, OpId)>,
    /// Each op's `dependencies`.
    needs: &'a HashMap<OpId, Vec<OpId>>,
    placed: HashSet<OpId>,
    /// The weight gradients' GEMMs that may yet move forward.
    spare: Vec<OpId>,
}

impl Placer<'_> {
    fn place(&mut self, section: Section, id: OpId) {
        if self.placed.insert(id) {
            self.needs[&id].iter().for_each(|&earlier| self.place(section, earlier));
            self.rider(id).into_iter().for_each(|rider| self.place(section, rider));
            self.timeline.push((section, id));
        }
    }

    /// What can go ahead of a ferry, with no op to wait for.
    fn rider(&self, ferry: OpId) -> Option<OpId> {
        matches!(self.graph.peek(ferry), Op::Ferry(_)).then_some(())?;
        let is_ready =
            |id| !self.placed.contains(id) && self.needs[id].iter().all(|one| self.placed.contains(one));
        self.needs.keys().filter(|&id| may_ride(self.graph, *id, ferry) && is_ready(id)).min().copied()
    }

    /// What `place` would add: the op, and then recomputed ones. None if it waits for any other.
    fn missing(&self, id: OpId) -> Option<Vec<OpId>> {
        let (mut found, mut next) = (vec![id], 0);
        while let Some(&op) = found.get(next) {
            for &earlier in &self.needs[&op] {
                if !self.placed.contains(&earlier) && !found.contains(&earlier) {
                    (self.graph.step(earlier).purpose == Purpose::Recompute).then(|| found.push(earlier))?;
                }
            }
            next += 1;
        }
        Some(found)
    }

    /// Starts to gather an operand of a weight gradient again, just before a GEMM that does not need it.
    fn prefetch(&mut self, product: OpId) {
        if self.spare.is_empty() {
            return;
        }
        self.needs[&product].iter().for_each(|&id| self.place(Section::InputGradient, id));
        let mut missing = self.spare.iter().filter_map(|&id| self.missing(id)).flatten();
        if let Some(gather) = missing.find(|&id| is_collective(self.graph, id)) {
            self.place(Section::InputGradient, gather);
        }
    }

    /// Whether an op can come now, with none before it that sends or that reads the result of `beside`.
    fn is_free(&self, id: OpId, beside: Option<OpId>) -> bool {
        let is_apart = |&op: &OpId| {
            let reads = beside.is_some_and(|beside| self.needs[&op].contains(&beside));
            !reads && (!self.graph.peek(op).sends() || op == id && beside.is_none())
        };
        self.missing(id).is_some_and(|ops| ops.iter().all(is_apart))
    }

    /// Follows an op that `routes` with those of its section's `ops` that are free, and with such weight gradients.
    fn fill(&mut self, routing: OpId, section: Section, ops: impl Iterator<Item = OpId>) {
        let (graph, spare) = (self.graph, self.spare.clone());
        // Nothing records what an update in place must follow.
        let updates = |id: OpId| {
            let operands = graph.peek(id).operands();
            operands
                .iter()
                .any(|&(_, access, &x)| access == Access::Update && graph.value(x).home == Home::Temporary)
        };
        for id in ops.chain(spare.into_iter().filter(|_| section == Section::InputGradient)) {
            if !self.placed.contains(&id) && !updates(id) && self.is_free(id, Some(routing)) {
                self.place(section, id);
            }
        }
        self.spare.retain(|id| !self.placed.contains(id));
    }

    /// Follows a collective with up to `count` weight gradients that need neither it nor another.
    fn hide(&mut self, collective: OpId, count: usize) {
        let free = |id: OpId| !is_collective(self.graph, id) && !self.needs[&id].contains(&collective);
        let ready =
            self.spare.iter().filter(|&&id| self.missing(id).is_some_and(|ops| ops.into_iter().all(free)));
        let ready: Vec<_> = ready.copied().take(count).collect();
        self.spare.retain(|id| !ready.contains(id));
        ready.into_iter().for_each(|id| self.place(Section::InputGradient, id));
    }
}

/// None for an op that goes with its first reader.
fn section(graph: &Graph, id: OpId) -> Option<Section> {
    let op = graph.peek(id);
    let adds_to_gradient =
        || op.operands().iter().any(|&(_, _, &value)| matches!(graph.value(value).home, Home::Gradient(_)));
    match graph.step(id).purpose {
        Purpose::Prepare => Some(Section::Prepare),
        Purpose::Forward => Some(Section::Forward),
        Purpose::Score => Some(Section::Score),
        Purpose::Backward if adds_to_gradient() && !op.gives_both_gradients() => {
            Some(Section::WeightGradient)
        }
        Purpose::Backward => Some(Section::InputGradient),
        Purpose::Recompute => None,
    }
}

pub fn dependencies(graph: &Graph, id: OpId) -> Vec<OpId> {
    let op = graph.peek(id);
    let reads = op.operands().into_iter().filter(|(_, access, _)| *access == Access::Read);
    reads.flat_map(|(_, _, &value)| graph.origins(value)).collect()
}

/// These ops, and all that they depend on.
pub fn needed_for(graph: &Graph, mut wanted: Vec<OpId>) -> BTreeSet<OpId> {
    let mut needed = BTreeSet::new();
    while let Some(id) = wanted.pop() {
        if needed.insert(id) {
            wanted.extend(dependencies(graph, id));
        }
    }
    needed
}

impl Timeline {
    /// The last op of the run after a collective at `time` that is independent of it, and holds no other but its ferry.
    pub fn beside(&self, graph: &Graph, time: usize) -> usize {
        let (section, collective) = self.0[time];
        if self.0.get(time + 1).is_some_and(|&(_, next)| may_ride(graph, collective, next)) {
            return self.beside(graph, time + 1);
        }
        let free = |&&(of, id): &&(Section, OpId)| {
            of == section && !graph.peek(id).sends() && !dependencies(graph, id).contains(&collective)
        };
        time + self.0[time + 1..].iter().take_while(free).count()
    }

    pub fn check(&self, graph: &Graph) -> Result<(), String> {
        let mut done = BTreeSet::new();
        for &(placed, id) in &self.0 {
            let label = &graph.step(id).label;
            let early = |due| (due, placed) == (Section::WeightGradient, Section::InputGradient);
            if section(graph, id).is_some_and(|due| due != placed && !early(due)) {
                return Err(format!("{label} is needed before its phase"));
            }
            if !dependencies(graph, id).iter().all(|earlier| done.contains(earlier)) {
                return Err(format!("{label} runs before an op whose result it reads"));
            }
            done.insert(id);
        }
        match graph.ops().into_iter().find(|id| !done.contains(id)) {
            Some(id) => Err(format!("{} never runs", graph.step(id).label)),
            None => Ok(()),
        }
    }

    /// One line an op, under the name of its section.
    pub fn print(&self, line: impl Fn(OpId) -> String) -> String {
        let sections = self.0.chunk_by(|a, b| a.0 == b.0);
        let lines =
            |ops: &[(Section, OpId)]| ops.iter().map(|&(_, id)| format!("  {}\n", line(id))).collect();
        sections.flat_map(|ops| [format!("{}:\n", ops[0].0.name()), lines(ops)]).collect()
    }
}
