//! From a scheduled graph to routines, whose operands are offsets from bases that `arena` binds for each unit.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use shardwright_plan::{
    Base, BaseId, BaseRole, Column, DType, Feed, Op, Routine, Share, Tensor, VIEW_ALIGNMENT,
};

use crate::ir::{Graph, Home, ValueId};
use crate::passes::memory::Memory;
use crate::passes::schedule::{Section, Timeline};
use crate::passes::storage::{Bucket, Storage};

/// What a base is to be bound to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// The calling unit's memory of that role.
    Own(BaseRole),
    /// All that a rank has of a tensor of one of the unit's buckets.
    State(BaseRole, usize),
    /// The rank's own piece of one that it has whole.
    Piece(BaseRole, usize),
    Column(Column, Share),
    RopeTable(usize),
    /// Of one of the unit's routers.
    Statistics(usize),
    StepLoad(usize),
    Replay(usize),
    Dropout,
    /// The unit's, under delayed scaling.
    Amaxes,
    /// A bucket's rows of `Hyper`.
    Hyper(usize),
    /// A bucket's sums of squares.
    Squares(usize),
    AllSquares,
    /// Their sum over buckets and ranks.
    SquareSum,
    AllGradients,
    MaxNorm,
    Clip,
    Feed(Feed),
    /// That of a sampler's op, by the op's index.
    Cache(usize),
}

/// By no more than tells a unit's keys apart.
impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let at = match *self {
            Key::State(_, at) | Key::Piece(_, at) | Key::Hyper(at) | Key::Squares(at) => at,
            _ => 0,
        };
        (std::mem::discriminant(self), self.role(), at).hash(state);
    }
}

impl Key {
    fn role(&self) -> BaseRole {
        match self {
            Key::Own(role) | Key::State(role, _) | Key::Piece(role, _) => *role,
            Key::Column(..) | Key::Feed(_) => BaseRole::Batch,
            Key::Cache(_) => BaseRole::Cache,
            Key::RopeTable(_) => BaseRole::Constants,
            Key::Hyper(_) | Key::Squares(_) | Key::AllSquares | Key::SquareSum | Key::MaxNorm | Key::Clip => {
                BaseRole::Control
            }
            Key::Statistics(_) | Key::StepLoad(_) | Key::Replay(_) | Key::Dropout => BaseRole::Statistics,
            Key::Amaxes => BaseRole::Scales,
            Key::AllGradients => BaseRole::Gradients,
        }
    }
}

pub fn amax_offset(index: usize, given: bool) -> u64 {
    VIEW_ALIGNMENT * (2 * index as u64 + u64::from(given))
}

/// A routine, and a key for each of its bases.
#[derive(Clone)]
pub struct Unbound {
    pub routine: Routine,
    pub keys: Vec<Key>,
    /// The collectives that `tp_chunks` has marked, and their count of chunks. They are whole until they are linked, and stay so in pairs.
    pub in_chunks: Option<(Vec<usize>, u32)>,
}

impl Unbound {
    pub fn new(owner: &str, section: Section) -> Self {
        let (name, phase) = (format!("{owner}.{}", section.name()), section.phase());
        let routine = Routine { name, phase, bases: Vec::new(), ops: Vec::new(), labels: Vec::new() };
        Unbound { routine, keys: Vec::new(), in_chunks: None }
    }

    /// The base for `key`, which grows to at least `bytes`.
    pub fn base(&mut self, key: Key, bytes: u64) -> BaseId {
        let index = self.keys.iter().position(|known| *known == key).unwrap_or_else(|| {
            self.routine.bases.push(Base { role: key.role(), bytes: 0 });
            self.keys.push(key);
            self.keys.len() - 1
        });
        let base = &mut self.routine.bases[index];
        base.bytes = base.bytes.max(bytes);
        BaseId(index as u16)
    }

    pub fn dense(&mut self, key: Key, offset: u64, dtype: DType, rows: u64, cols: u64) -> Tensor {
        let tensor = Tensor::dense(BaseId(0), offset, dtype, rows, cols);
        Tensor { base: self.base(key, offset.saturating_add(tensor.extent_bytes())), ..tensor }
    }

    /// A tensor of bucket `index` that the rank has whole.
    pub fn whole(&mut self, index: usize, bucket: &Bucket, role: BaseRole) -> Tensor {
        self.dense(Key::State(role, index), 0, bucket.dtype(role), 1, bucket.elements)
    }

    /// The rank's own piece of one.
    pub fn piece(&mut self, index: usize, bucket: &Bucket, role: BaseRole) -> Tensor {
        let all_it_has = bucket.shards.is_one() || bucket.is_sharded(role);
        let key = if all_it_has { Key::State(role, index) } else { Key::Piece(role, index) };
        match bucket.codec_of(role) {
            Some(codec) => self.dense(key, 0, DType::I32, 1, codec.words(bucket.piece_elements())),
            None => self.dense(key, 0, bucket.dtype(role), 1, bucket.piece_elements()),
        }
    }

    pub fn push(&mut self, label: &str, op: Op) {
        self.routine.ops.push(op);
        self.routine.labels.push(label.into());
    }

    /// Zero if the routine has no such base.
    pub fn bytes(&self, key: &Key) -> u64 {
        self.keys.iter().position(|known| known == key).map_or(0, |index| self.routine.bases[index].bytes)
    }
}

pub struct Lowering<'a> {
    pub graph: &'a Graph,
    pub memory: &'a Memory,
    pub storage: &'a Storage,
}

impl Lowering<'_> {
    pub fn routines(&self, owner: &str, timeline: &Timeline) -> BTreeMap<Section, Unbound> {
        let sections = BTreeSet::from_iter(timeline.0.iter().map(|&(section, _)| section));
        sections
            .into_iter()
            .map(|section| (section, self.routine(Unbound::new(owner, section), section, timeline)))
            .collect()
    }

    /// Adds a section's ops to a routine that has none.
    pub fn routine(&self, mut unbound: Unbound, section: Section, timeline: &Timeline) -> Unbound {
        let (routine, chunks, mut run_ops) = (&mut unbound, &self.memory.chunks, Vec::new());
        let own = timeline.0.iter().enumerate().filter(|(_, own)| own.0 == section);
        // Ops are large, and so slow to move as the list grows.
        routine.routine.ops.reserve_exact(own.clone().count());
        for (time, &(_, id)) in own {
            let (label, source) = (&self.graph.step(id).label, self.graph.peek(id));
            let mut op = source.map(|_, _, &value| self.tensor(routine, value));
            // Only now is it known how many heads a rank has.
            if let (Op::Columns { heads, .. }, Op::Columns { x, .. }) = (&mut op, source)
                && let shape = self.graph.shape(*x)
                && let [_, .., head] = &shape.cols[..]
            {
                *heads = Some(shape.col_count() / head.size);
            }
            if let Op::Collective(op) = &mut op
                && let count @ 2.. = std::mem::replace(&mut op.chunks, 1)
            {
                routine.in_chunks.get_or_insert((Vec::new(), count)).0.push(routine.routine.ops.len());
            }
            let Some(run) = chunks.at(time) else {
                routine.push(label, op);
                continue;
            };
            let mut values = source.operands().into_iter().map(|(.., &value)| value);
            run_ops
                .push((label, op.map(|_, _, &tensor| (values.next().expect("it is the same op"), tensor))));
            if time + 1 == run.times.end {
                let ops = std::mem::take(&mut run_ops);
                for (chunk, (label, op)) in
                    chunks.chunks(run).flat_map(|chunk| ops.iter().map(move |op| (chunk.clone(), op)))
                {
                    routine.push(label, op.map(|_, _, &operand| run.cut(self.graph, operand, &chunk)));
                }
            }
        }
        unbound
    }

    fn tensor(&self, routine: &mut Unbound, value: ValueId) -> Tensor {
        let (shape, dtype) = (self.graph.shape(value), self.graph.dtype(value));
        let (rows, cols) = (shape.row_count(), shape.col_count());
        let state = |role: fn(&Bucket) -> BaseRole, slots: &[usize]| {
            let (bucket, first) = self.storage.homes[&slots[0]];
            (Key::State(role(&self.storage.buckets[bucket]), bucket), first.saturating_mul(dtype.bytes()))
        };
        let (key, offset) = match &self.graph.value(value).home {
            Home::Temporary => {
                let view = self.memory.views[&value];
                let bytes =
                    if view.role == BaseRole::Scratch { view.end } else { self.memory.bytes(view.role) };
                let base = routine.base(Key::Own(view.role), bytes);
                return Tensor { base, offset: view.offset(dtype), dtype, rows, cols, stride: view.stride };
            }
            Home::Boundary(role, offset) => (Key::Own(*role), *offset),
            Home::Column(column, share) => (Key::Column(*column, *share), 0),
            Home::RopeTable(table) => (Key::RopeTable(*table), 0),
            Home::Statistics(router) => (Key::Statistics(*router), 0),
            Home::StepLoad(router) => (Key::StepLoad(*router), 0),
            Home::Replay(router) => (Key::Replay(*router), 0),
            Home::DropoutKey => (Key::Dropout, 0),
            Home::Amax { index, given } => (Key::Amaxes, amax_offset(*index, *given)),
            Home::Weight(slots) => match self.storage.homes[&slots[0]].0 {
                at if self.storage.buckets[at].gathers_fp8 => {
                    return routine.piece(at, &self.storage.buckets[at], self.storage.buckets[at].operand);
                }
                _ => state(Bucket::read_role, slots),
            },
            Home::Gradient(slots) => state(Bucket::added_role, slots),
        };
        routine.dense(key, offset, dtype, rows, cols)
    }
}
