//! A program's list of calls. Each is bound to the arena as it is added, and waits for the other stream exactly where
//! both touch one of a bucket's tensors or one buffer.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashMap;
use shardwright_plan::{BaseRole, Binding, Call, Group, Program, Routine, RoutineId, Span, Stream};

use super::Site;
use crate::assemble::arena::buffer_turn;
use crate::assemble::muon::Round;
use crate::assemble::optimizer;
use crate::base::bytes::gcd;
use crate::passes::exchange::Exchange;
use crate::passes::lower::{Key, Unbound};
use crate::passes::schedule::Section;
use crate::passes::tp_chunks;

/// The body's routines. Kinds that differ only in other phases, and equal buckets, share theirs.
#[derive(Default)]
pub struct Routines {
    pub all: Vec<Routine>,
    /// As `Body::chunk_rows`, for the collectives of tensor parallelism.
    pub chunk_rows: Option<u64>,
    known: HashMap<Use, (RoutineId, Rc<[Key]>)>,
}

/// A kind of unit, a section, a bucket, and the bucket's copies or a round's members.
type Use = (usize, Section, usize, Group);

fn intern(all: &mut Vec<Routine>, Unbound { routine, keys, .. }: Unbound) -> (RoutineId, Rc<[Key]>) {
    let Routine { phase, bases, ops, labels, .. } = &routine;
    let same = |r: &Routine| (&r.phase, &r.bases, &r.ops, &r.labels) == (phase, bases, ops, labels);
    let index = all.iter().position(same).unwrap_or(all.len());
    all.extend((index == all.len()).then_some(routine));
    (RoutineId(index as u32), keys.into())
}

pub struct Calls<'a> {
    pub site: Site<'a>,
    program: Program,
    routines: &'a mut Routines,
    pub list: Vec<Call>,
    /// The last call to touch a stored bucket's tensor or one of the two buffers, on each stream.
    touched: HashMap<(BaseRole, usize, Stream), u32>,
    waited: BTreeMap<Stream, u32>,
}

impl<'a> Calls<'a> {
    pub fn new(site: Site<'a>, program: Program, routines: &'a mut Routines) -> Self {
        Calls {
            site,
            program,
            routines,
            list: Vec::new(),
            touched: HashMap::default(),
            waited: BTreeMap::new(),
        }
    }

    /// One of a unit's own routines, which must exist.
    pub fn compute(&mut self, unit: usize, section: Section) {
        let (Site { units, context, .. }, mut rows) = (self.site, None);
        self.cached(unit, section, (0, Group::default()), Stream::Compute, || {
            let mut own = units[unit].routine(section);
            if let Some((marked, count)) = own.in_chunks.take().filter(|_| !context.layout.overlap) {
                rows = tp_chunks::interleave(&mut own.routine, &marked, count);
            }
            own
        });
        self.routines.chunk_rows = rows.into_iter().chain(self.routines.chunk_rows).reduce(gcd);
    }

    /// One of the routines of a unit's bucket.
    pub fn bucket(&mut self, unit: usize, at: usize, section: Section) {
        let Site { chain, units, contents, .. } = self.site;
        let (owner, storage) = (&chain.kinds[chain.units[unit].kind].0, &units[unit].storage);
        let stored = &contents.buckets[contents.index[&(unit, at)]];
        let stream = match section {
            Section::Exchange(Exchange::Clear | Exchange::Dequantize) => Stream::Compute,
            Section::Exchange(_) => Stream::Communication,
            _ => Stream::Compute,
        };
        self.cached(unit, section, (at, stored.copies.clone()), stream, || match section {
            Section::Exchange(exchange) => exchange.routine(owner, at, &storage.buckets[at], &stored.copies),
            Section::Squares => optimizer::squares(owner, at, &storage.buckets[at], stored.copies.size()),
            _ => optimizer::update(owner, at, storage),
        });
    }

    /// A routine over the whole stage.
    pub fn whole(&mut self, section: Section, unbound: Unbound) {
        let (routine, keys) = intern(&mut self.routines.all, unbound);
        self.push(0, section, routine, keys.iter().map(|key| (0, key)), Stream::Compute);
        self.list.last_mut().expect("a call was pushed").unit = "model".into();
    }

    fn cached(
        &mut self,
        unit: usize,
        section: Section,
        bucket: (usize, Group),
        stream: Stream,
        make: impl FnOnce() -> Unbound,
    ) {
        let Routines { all, known, .. } = &mut *self.routines;
        let key = (self.site.chain.units[unit].kind, section, bucket.0, bucket.1);
        let (routine, keys) = known.entry(key).or_insert_with(|| intern(all, make())).clone();
        self.push(unit, section, routine, keys.iter().map(|key| (unit, key)), stream);
    }

    pub fn round(&mut self, round: &Round) {
        let (chain, members, Routines { all, known, .. }) =
            (self.site.chain, &round.members, &mut *self.routines);
        let (unit, kind) = (members[0].unit, chain.units[members[0].unit].kind);
        let key = (kind, Section::Muon, members[0].bucket, Span::new(1, members.len() as u32).into());
        let (routine, keys) =
            known.entry(key).or_insert_with(|| intern(all, round.routine(&chain.kinds[kind].0))).clone();
        let of_member = |key| match key {
            Key::State(role, at) => (members[at].unit, Key::State(role, members[at].bucket)),
            Key::Piece(role, at) => (members[at].unit, Key::Piece(role, members[at].bucket)),
            Key::Hyper(at) => (members[at].unit, Key::Hyper(members[at].bucket)),
            key => (unit, key),
        };
        let keys = Vec::from_iter(keys.iter().cloned().map(of_member));
        self.push(unit, Section::Muon, routine, keys.iter().map(|(unit, key)| (*unit, key)), Stream::Compute);
    }

    /// Each key comes with the unit that it is of.
    fn push<'k>(
        &mut self,
        unit: usize,
        section: Section,
        routine: RoutineId,
        keys: impl Iterator<Item = (usize, &'k Key)> + Clone,
        stream: Stream,
    ) {
        let Site { context, chain, units, contents, arena, is_sketch } = self.site;
        let other = if stream == Stream::Compute { Stream::Communication } else { Stream::Compute };
        let mut after = None;
        for (unit, key) in keys.clone() {
            let (&Key::State(role, at) | &Key::Piece(role, at)) = key else { continue };
            let taken_in_turn = matches!(role, BaseRole::GatheredWeights | BaseRole::LocalGradients);
            let memory = if taken_in_turn { buffer_turn(unit) } else { contents.index[&(unit, at)] };
            after = after.max(self.touched.get(&(role, memory, other)).copied());
            self.touched.insert((role, memory, stream), self.list.len() as u32);
        }
        let after = after.filter(|&call| Some(&call) > self.waited.get(&stream));
        self.waited.extend(after.map(|call| (stream, call)));

        // A step's time depends on where things lie only in host memory, and where weight gradients may be put off.
        let puts_off =
            context.layout.overlap && (self.program, stream) == (Program::Backward, Stream::Compute);
        if is_sketch && !puts_off && context.layout.offload.is_none() {
            return self.list.push(Call {
                routine,
                unit: String::new(),
                bindings: Vec::new(),
                stream,
                after,
            });
        }
        let binding = |(unit, key): (usize, &Key)| match *key {
            Key::Piece(role, at) => {
                let bucket = &units[unit].storage.buckets[at];
                let piece = (bucket.shards, bucket.piece_elements() * bucket.dtype(role).bytes());
                Binding {
                    piece: Some(piece),
                    ..Binding::fixed(arena.offset(unit, section, &Key::State(role, at)))
                }
            }
            _ => arena.binding(arena.offset(unit, section, key)),
        };
        let mut bindings: Vec<_> = keys.clone().map(binding).collect();
        bindings.iter_mut().for_each(|binding| binding.offset = arena.apart(self.program, binding.offset));
        arena.stage(&self.routines.all[routine.0 as usize], keys, &mut bindings);
        let unit = if is_sketch { String::new() } else { chain.units[unit].name.clone() };
        self.list.push(Call { routine, unit, bindings, stream, after });
    }
}
