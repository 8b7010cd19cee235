//! Lifetimes to offsets, for the temporaries of one graph. A result takes the place of an operand that dies with its
//! op, where `Op::may_alias` allows. A buffer's base follows from the phases that it spans.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use shardwright_plan::op::{Collective, CollectiveKind};
use shardwright_plan::{BaseRole, DType, Op};

use crate::base::bytes::align;
use crate::ir::{Graph, Home, OpId, ValueId};
use crate::passes::schedule::{Section, Timeline};
use crate::passes::token_chunks::TokenChunks;

/// The times of the first and the last op that touch something.
#[derive(Clone, Copy, Debug)]
struct Life {
    first: usize,
    last: usize,
}

impl Life {
    fn meets(self, other: Life) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    fn union(self, other: Life) -> Life {
        Life { first: self.first.min(other.first), last: self.last.max(other.last) }
    }
}

/// Where a temporary lies: in a base, as some columns of a dense matrix of `stride` columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct View {
    pub role: BaseRole,
    /// The bytes of the whole matrix.
    start: u64,
    pub end: u64,
    column: u64,
    pub stride: u64,
}

impl View {
    pub fn offset(&self, dtype: DType) -> u64 {
        self.start.saturating_add(self.column.saturating_mul(dtype.bytes()))
    }
}

pub struct Memory {
    pub views: HashMap<ValueId, View>,
    pub chunks: TokenChunks,
    /// Where the last value of each role ends.
    ends: BTreeMap<BaseRole, u64>,
}

/// A dense matrix, and the column at which each of its values starts.
struct Buffer {
    cols: u64,
    bytes: u64,
    values: BTreeMap<ValueId, u64>,
}

struct Analysis<'a> {
    graph: &'a Graph,
    /// Of the values that have no parts. Touching a whole touches each of its parts.
    lives: HashMap<ValueId, Life>,
    /// (time, result, operand): what may be the same view.
    aliases: Vec<(usize, ValueId, ValueId)>,
}

/// With `delayed`, other micro-batches run between the two gradient phases, so what passes between them is saved.
pub fn place(graph: &Graph, timeline: &Timeline, chunks: TokenChunks, delayed: bool) -> Memory {
    let analysis = Analysis::of(graph, timeline, &chunks);
    let mut buffers = analysis.buffers(&chunks);
    let members = buffers
        .iter()
        .enumerate()
        .flat_map(|(at, buffer)| buffer.values.keys().map(move |&value| (value, at)));
    let mut homes = HashMap::from_iter(members);
    for &(_, result, operand) in &analysis.aliases {
        analysis.try_in_place(&mut buffers, &mut homes, result, operand);
    }
    let sections = |life: Life| (timeline.0[life.first].0, timeline.0[life.last].0);
    let role = |life| match sections(life) {
        (first, last) if first == last => BaseRole::Scratch,
        (Section::Prepare, _) => BaseRole::Quantized,
        (Section::Forward, _) => BaseRole::Saved,
        _ if delayed => BaseRole::Saved,
        _ => BaseRole::Deferred,
    };
    let with_life = |buffer: Buffer| {
        let lives = buffer.values.keys().filter_map(|value| analysis.lives.get(value).copied());
        let life = lives.reduce(Life::union)?;
        Some((life, role(life), buffer))
    };
    let mut buffers: Vec<_> = buffers.into_iter().filter_map(with_life).collect();
    // Largest first, each in the lowest gap that is free for all its life.
    buffers.sort_by_key(|(_, role, buffer)| (*role != BaseRole::Saved, std::cmp::Reverse(buffer.bytes)));
    // A cast cannot work in place, so in FP8 the backward pass takes over the saved values' room as they die.
    let casts = timeline.0.iter().any(|&(_, id)| matches!(graph.peek(id), Op::Fp8(_)));
    let mut taken = BTreeMap::<BaseRole, Vec<(Life, Range<u64>)>>::new();
    let (mut views, mut ends) = (HashMap::default(), BTreeMap::<_, u64>::new());
    views.reserve(homes.len());
    for (life, own, buffer) in buffers {
        let gap = |role| {
            let mut start = 0u64;
            let others = taken.get(&role).map_or(&[][..], Vec::as_slice);
            for (_, range) in others.iter().filter(|other| other.0.meets(life)) {
                if range.start >= start.saturating_add(buffer.bytes) {
                    break;
                }
                start = start.max(align(range.end));
            }
            (role, start, start.saturating_add(buffer.bytes))
        };
        let saved = ends.get(&BaseRole::Saved).copied();
        let reused = (casts && sections(life).0 >= Section::InputGradient).then(|| gap(BaseRole::Saved));
        let (role, start, end) = reused.filter(|gap| Some(gap.2) <= saved).unwrap_or_else(|| gap(own));
        ends.entry(role).and_modify(|last| *last = end.max(*last)).or_insert(end);
        let stride = buffer.cols;
        let taken = taken.entry(role).or_default();
        taken.insert(taken.partition_point(|other| other.1.start < start), (life, start..end));
        let view = |(value, column)| (value, View { role, start, end, column, stride });
        views.extend(buffer.values.into_iter().map(view));
    }
    Memory { views, chunks, ends }
}

impl<'a> Analysis<'a> {
    fn of(graph: &'a Graph, timeline: &Timeline, chunks: &TokenChunks) -> Self {
        let mut analysis = Analysis { graph, lives: HashMap::default(), aliases: Vec::new() };
        for (time, &(_, id)) in timeline.0.iter().enumerate() {
            let op = graph.peek(id);
            let mut operands = op.operands();
            operands.retain(|&(_, _, &value)| graph.value(value).home == Home::Temporary);
            // A collective holds its operands for as long as other ops can run beside it.
            let apart = op.sends() && op.may_alias().is_empty();
            let mut life =
                Life { first: time, last: if apart { timeline.beside(graph, time) } else { time } };
            // In chunks, it also runs beside the GEMM that makes its tokens or takes them.
            if let Op::Collective(Collective { kind, chunks: 2.., .. }) = op {
                let is_here = |at: &usize| timeline.0.get(*at).is_some_and(|op| op.0 == timeline.0[time].0);
                match kind {
                    CollectiveKind::ReduceScatter => {
                        life.first = time.checked_sub(1).filter(is_here).unwrap_or(time)
                    }
                    _ => {
                        life.last = Some(life.last + 1).filter(|at| apart && is_here(at)).unwrap_or(life.last)
                    }
                }
            }
            // Every chunk of a run comes back to what lives outside it.
            let outside = |value| chunks.at(time).filter(|run| !run.holds(value));
            for &(_, _, &value) in &operands {
                let life = outside(value)
                    .map_or(life, |run| Life { first: run.times.start, last: run.times.end - 1 });
                for leaf in analysis.leaves(value) {
                    analysis.lives.entry(leaf).and_modify(|known| *known = known.union(life)).or_insert(life);
                }
            }
            let field = |name| operands.iter().find(|operand| operand.0 == name).map(|operand| *operand.2);
            let pairs =
                op.may_alias().iter().filter_map(|&(result, operand)| field(result).zip(field(operand)));
            let alike =
                |&(a, b): &(_, _)| graph.shape(a) == graph.shape(b) && graph.dtype(a) == graph.dtype(b);
            let pairs = pairs.filter(alike).filter(|&(a, b)| outside(a).or(outside(b)).is_none());
            analysis.aliases.extend(pairs.map(|(result, operand)| (time, result, operand)));
        }
        analysis
    }

    fn leaves(&self, value: ValueId) -> Vec<ValueId> {
        Some(self.graph.parts(value)).filter(|parts| !parts.is_empty()).unwrap_or_else(|| vec![value])
    }

    fn cols(&self, value: ValueId) -> u64 {
        self.graph.shape(value).col_count()
    }

    /// One for each temporary that is not a part of another.
    fn buffers(&self, chunks: &TokenChunks) -> Vec<Buffer> {
        let graph = self.graph;
        let roots =
            graph.values().filter(|&v| graph.value(v).home == Home::Temporary && graph.whole(v).is_none());
        let buffer = |root| {
            let (mut values, mut column) = (BTreeMap::from([(root, 0)]), 0u64);
            for part in graph.parts(root) {
                values.insert(part, column);
                column = column.saturating_add(self.cols(part));
            }
            let bytes = chunks
                .rows(graph, root)
                .saturating_mul(self.cols(root))
                .saturating_mul(graph.dtype(root).bytes());
            Buffer { cols: self.cols(root), bytes, values }
        };
        roots.map(buffer).collect()
    }

    /// Moves the narrower of two values' buffers into the wider, so that the two coincide, if nothing then clashes. That
    /// leaves it empty. `homes` has each value's buffer.
    fn try_in_place(
        &self,
        buffers: &mut [Buffer],
        homes: &mut HashMap<ValueId, usize>,
        a: ValueId,
        b: ValueId,
    ) -> Option<()> {
        let locate = |value| {
            let index = *homes.get(&value)?;
            Some((buffers[index].cols, index, buffers[index].values[&value]))
        };
        let (a, b) = (locate(a)?, locate(b)?);
        let ((narrow_cols, narrow, narrow_column), (wide_cols, wide, wide_column)) = (a.min(b), a.max(b));
        let shift = wide_column.checked_sub(narrow_column)?;
        (narrow != wide && shift.saturating_add(narrow_cols) <= wide_cols).then_some(())?;

        let (moved, staying) = (&buffers[narrow].values, &buffers[wide].values);
        let mut columns = staying.clone();
        columns.extend(moved.iter().map(|(&value, column)| (value, column + shift)));
        let strided = narrow_cols < wide_cols && moved.keys().any(|&value| self.graph.must_be_dense(value));
        let clash =
            |&a: &ValueId| staying.keys().any(|&b| self.clash(a, b, |value| columns.get(&value).copied()));
        (!strided && !moved.keys().any(clash)).then_some(())?;
        buffers[wide].values = columns;
        homes.extend(std::mem::take(&mut buffers[narrow].values).into_keys().map(|value| (value, wide)));
        Some(())
    }

    /// Whether two values of one buffer need the same columns at the same time.
    fn clash(&self, a: ValueId, b: ValueId, column: impl Fn(ValueId) -> Option<u64>) -> bool {
        let (Some(&life_a), Some(&life_b)) = (self.lives.get(&a), self.lives.get(&b)) else { return false };
        let before = |a, b| column(a).map(|start| start.saturating_add(self.cols(a))) <= column(b);
        let hands_over = |old, old_life: Life, new, new_life: Life| {
            self.aliases.iter().any(|&(time, result, operand)| {
                (old_life.last, new_life.first) == (time, time)
                    && column(result) == column(operand)
                    && self.leaves(operand).contains(&old)
                    && self.leaves(result).contains(&new)
            })
        };
        life_a.meets(life_b)
            && !(before(a, b) || before(b, a))
            && !(hands_over(a, life_a, b, life_b) || hands_over(b, life_b, a, life_a))
    }
}

impl Memory {
    /// The size of a base that lasts from one phase to another.
    pub fn bytes(&self, role: BaseRole) -> u64 {
        self.ends.get(&role).copied().unwrap_or(0)
    }

    /// No two values that are live together share a byte, unless one op hands it from one to the other.
    pub fn check(&self, graph: &Graph, timeline: &Timeline) -> Result<(), String> {
        let analysis = Analysis::of(graph, timeline, &self.chunks);
        let lives = BTreeMap::from_iter(analysis.lives.clone());
        for (&a, &life_a) in &lives {
            let view = self.views.get(&a).ok_or_else(|| format!("`{}` has no place", graph.value(a).name))?;
            let matrix = |view: &View| (view.role, view.start, view.end, view.stride);
            let column =
                |value| self.views.get(&value).filter(|v| matrix(v) == matrix(view)).map(|v| v.column);
            for (&b, &life_b) in lives.range(..a) {
                let other = &self.views[&b];
                let overlap = view.role == other.role && view.start < other.end && other.start < view.end;
                let same_matrix = column(b).is_some();
                if overlap && life_a.meets(life_b) && (!same_matrix || analysis.clash(a, b, column)) {
                    return Err(format!("`{}` and `{}` overlap", graph.value(a).name, graph.value(b).name));
                }
            }
        }
        Ok(())
    }

    /// An op, with where each of its results lies.
    pub fn line(&self, graph: &Graph, id: OpId) -> String {
        graph.line(id, |value| match self.views.get(&value) {
            Some(view) => {
                format!("{}@{}+{}", graph.value(value).name, view.role, view.offset(graph.dtype(value)))
            }
            None => graph.value(value).name.clone(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::{Axis, Purpose, Shape};
    use crate::passes::precision::{Policy, assign};
    use crate::passes::schedule::schedule;

    /// `a = twice(x); b = twice(a); c = a + b; d = twice(c); e = twice(d)`, each of 256 bytes.
    fn chain() -> (Graph, Timeline, [ValueId; 5]) {
        let mut graph = Graph::new(Vec::new());
        let shape = Shape::new(&[Axis::Tokens.of(8)], &[Axis::Hidden.of(8)]);
        let x = graph.source("x", Home::Boundary(BaseRole::Input, 0), shape);
        let values @ [a, b, c, d, e] = ["a", "b", "c", "d", "e"].map(|name| graph.fresh(name));
        let twice = |x, out| Op::Scale { factor: 2.0, x, out };
        for op in [twice(x, a), twice(a, b), Op::Add { a, b, out: c }, twice(c, d), twice(d, e)] {
            graph.add("op", Purpose::Forward, op);
        }
        assign(&mut graph, Policy { compute: DType::F32, state: DType::F32 }, DType::F32);
        let timeline = schedule(&graph, false, shardwright_plan::Recompute::None, false);
        (graph, timeline, values)
    }

    #[test]
    fn a_sum_runs_in_place_and_dead_values_give_way() {
        let (graph, timeline, values) = chain();
        let memory = place(&graph, &timeline, TokenChunks::default(), false);
        let [a, b, c, d, e] = values.map(|value| memory.views[&value].start);
        assert_eq!((c, d, e), (a, b, a));
        assert_eq!(memory.bytes(BaseRole::Scratch), 512);
        assert_eq!(memory.check(&graph, &timeline), Ok(()));
    }

    #[test]
    fn the_check_finds_live_values_in_one_place() {
        let (graph, timeline, [a, b, c, d, _]) = chain();
        for (kept, moved, expected) in [(a, b, "`b` and `a` overlap"), (c, d, "`d` and `c` overlap")] {
            let mut memory = place(&graph, &timeline, TokenChunks::default(), false);
            memory.views.insert(moved, memory.views[&kept]);
            assert_eq!(memory.check(&graph, &timeline).unwrap_err(), expected);
        }
    }
}
