//! Finds the runs of ops that treat each token by itself. Such a run takes its tokens a chunk at a time, so a value that
//! lives only inside it, such as the MLP's activation under full recompute, needs room for one chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use shardwright_plan::op::partial_rows;
use shardwright_plan::{Access, Op, Tensor};

use crate::ir::{Axis, Dim, Graph, Home, OpId, ValueId};
use crate::passes::schedule::Timeline;

#[derive(Clone, Default)]
pub struct TokenChunks {
    runs: Vec<Run>,
    /// The most tokens in a chunk.
    size: u64,
}

#[derive(Clone)]
pub struct Run {
    pub times: Range<usize>,
    tokens: u64,
    /// With their parts.
    inner: BTreeSet<ValueId>,
}

/// A value's first dimension, if it follows from the tokens.
fn leading(graph: &Graph, value: ValueId) -> Option<Dim> {
    graph.shape(value).rows.first().copied().filter(|dim| matches!(dim.axis, Axis::Tokens | Axis::Partials))
}

/// Whether an op gives the same when it is run on each chunk in turn, and its tokens if it has any.
pub fn divisible(graph: &Graph, id: OpId) -> Option<Option<u64>> {
    let op = graph.op(id);
    let is_plain = matches!(
        op,
        Op::Matmul(_)
            | Op::GatedMatmul { .. }
            | Op::GatedMatmulGrad { .. }
            | Op::Norm(_)
            | Op::NormGrad(_)
            | Op::Map(_)
            | Op::Add { .. }
            | Op::Copy { .. }
            | Op::Scale { .. }
            | Op::Columns { .. }
            | Op::ColumnSum { .. }
    );
    let (mut tokens, mut has_rows) = (BTreeSet::new(), false);
    for (_, access, &value) in op.operands() {
        let is_sum = access == Access::Update && matches!(graph.value(value).home, Home::Gradient(_));
        let dim = leading(graph, value);
        (dim.is_some() || ((access == Access::Read || is_sum) && !graph.shape(value).has(Axis::Tokens)))
            .then_some(())?;
        has_rows |= dim.is_some();
        tokens.extend(dim.filter(|dim| dim.axis == Axis::Tokens).map(|dim| dim.size));
    }
    (is_plain && has_rows && tokens.len() <= 1).then(|| tokens.pop_first())
}

impl TokenChunks {
    pub fn of(graph: &Graph, timeline: &Timeline, size: Option<u64>) -> Self {
        let Some(size) = size else { return Self::default() };
        let mut uses = BTreeMap::<ValueId, Vec<usize>>::new();
        for (time, &(_, id)) in timeline.0.iter().enumerate() {
            for (_, _, &value) in graph.op(id).operands() {
                uses.entry(graph.whole(value).unwrap_or(value)).or_default().push(time);
            }
        }
        uses.retain(|&value, _| {
            graph.value(value).home == Home::Temporary && leading(graph, value).is_some()
        });
        let mut tokens: Vec<_> = timeline.0.iter().map(|&(_, id)| divisible(graph, id)).collect();
        loop {
            let mut runs = runs(timeline, &tokens);
            let mut torn = Vec::new();
            for (&value, times) in &uses {
                match runs.iter_mut().find(|run| times.iter().all(|time| run.times.contains(time))) {
                    Some(run) => run.inner.extend(graph.parts(value).into_iter().chain([value])),
                    // A chunk's partial sums must be added up before the next chunk's.
                    None if graph.shape(value).has(Axis::Partials) => torn.extend(times),
                    None => {}
                }
            }
            if torn.into_iter().filter_map(|&time: &usize| tokens[time].take()).count() == 0 {
                let saves = |run: &Run| run.inner.iter().any(|&value| graph.shape(value).has(Axis::Tokens));
                runs.retain(|run| run.tokens > size && saves(run));
                return TokenChunks { runs, size };
            }
        }
    }

    pub fn at(&self, time: usize) -> Option<&Run> {
        self.runs.iter().find(|run| run.times.contains(&time))
    }

    /// The tokens of each chunk.
    pub fn chunks(&self, run: &Run) -> impl Iterator<Item = Range<u64>> {
        let (size, tokens) = (self.size, run.tokens);
        (0..tokens).step_by(size as usize).map(move |start| start..tokens.min(start + size))
    }

    /// The rows that a value needs room for.
    pub fn rows(&self, graph: &Graph, value: ValueId) -> u64 {
        let run = self.runs.iter().find(|run| run.holds(value));
        run.and_then(|run| run.rows(graph, value, self.size)).unwrap_or(graph.shape(value).row_count())
    }
}

fn runs(timeline: &Timeline, tokens: &[Option<Option<u64>>]) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    for (time, own) in tokens.iter().enumerate().filter_map(|(time, own)| Some((time, (*own)?))) {
        let goes_on = |run: &&mut Run| {
            run.times.end == time
                && timeline.0[time - 1].0 == timeline.0[time].0
                && own.is_none_or(|own| own == run.tokens)
        };
        match runs.last_mut().filter(goes_on) {
            Some(run) => run.times.end += 1,
            None => {
                runs.extend(own.map(|tokens| Run { times: time..time + 1, tokens, inner: BTreeSet::new() }))
            }
        }
    }
    runs
}

impl Run {
    /// Whether a value lives only inside it.
    pub fn holds(&self, value: ValueId) -> bool {
        self.inner.contains(&value)
    }

    /// The rows of a value that so many tokens have.
    fn rows(&self, graph: &Graph, value: ValueId, tokens: u64) -> Option<u64> {
        let is_partial = leading(graph, value)?.axis == Axis::Partials;
        let [some, all] =
            [tokens, self.tokens].map(|count| if is_partial { partial_rows(count) } else { count });
        Some(graph.shape(value).row_count() / all * some)
    }

    /// The part of an operand that a chunk has.
    pub fn cut(&self, graph: &Graph, (value, whole): (ValueId, Tensor), chunk: &Range<u64>) -> Tensor {
        let Some(rows) = self.rows(graph, value, chunk.end - chunk.start) else { return whole };
        let first = self.rows(graph, value, chunk.start).filter(|_| !self.holds(value)).unwrap_or(0);
        Tensor { offset: whole.offset + first * whole.stride * whole.dtype.bytes(), rows, ..whole }
    }
}
