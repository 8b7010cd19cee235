//! Puts a sampler together: divides the arena's idle memory among its passes, sequences and pages, and binds its calls.

use std::collections::{BTreeMap, BTreeSet};

use shardwright_plan::op::PAGE;
use shardwright_plan::{
    BaseRole, Binding, Body, Call, Feed, Layout, Listing, MAX_INDEX, Op, Phase, Pool, Program, RoutineId,
    Sampler, SamplerMemory, Span, Stream,
};

use crate::assemble::fit::first;
use crate::base::bytes::{Bump, human};
use crate::layout::seq_multiple;
use crate::passes::decode::{self, Caches};
use crate::passes::lower::{Key, Unbound};
use crate::passes::schedule::Section;
use crate::{Context, Draft, Error};

/// A pass takes the least of these sizes that holds its tokens. The last is also the most sequences at once.
const PLACES: [u64; 4] = [4, 16, 64, 256];

/// How many of `PLACES` there are passes for, and what the cache holds.
#[derive(Clone, Copy)]
struct Sizes {
    passes: usize,
    sequences: u64,
    pages: u64,
}

/// Where all lies, from the start of the idle memory.
struct Placed {
    /// For each size of pass, for each kind of unit.
    routines: Vec<Vec<Unbound>>,
    pools: Vec<Pool>,
    feeds: BTreeMap<Feed, u64>,
    /// The two buffers that pass a value from unit to unit.
    between: [u64; 2],
    scratch: u64,
    pass_bytes: u64,
    caches: BTreeMap<(usize, Key), u64>,
    bytes: u64,
}

pub struct Planner<'a> {
    context: &'a Context<'a>,
    draft: &'a Draft,
    places: Vec<u64>,
    /// As `Placed::routines`, before they have caches.
    plain: Vec<Vec<Unbound>>,
}

impl<'a> Planner<'a> {
    pub fn new(context: &'a Context, draft: &'a Draft) -> Result<Self, Error> {
        let not_built =
            |what: &str, instead| Err(Error::NotBuilt { what: format!("generation {what}"), instead });
        let own = context.layout;
        if crate::model::task::rule(context.role()).is_value() {
            return Err(Error::Invalid(
                "a value head writes no tokens; take a role with `heads = [lm]`".into(),
            ));
        } else if own.pp * own.vpp > 1 {
            return not_built("in a pipeline", "take tp or ep in its place");
        } else if own.fp8 {
            return not_built("in FP8", "give --precision bf16");
        }
        // Context-parallel ranks each hold the whole model, and so sample apart.
        let layout = Layout { sp: false, cp: 1, dp: own.dp * own.cp, ..own.clone() };
        let multiple = seq_multiple(&context.spec.model, &layout);
        let mut places = PLACES.map(|places| places.next_multiple_of(multiple)).to_vec();
        places.dedup();
        let pass = |&places: &u64| {
            let context = Context { places: Some(places), ..context.with(&layout) };
            let kinds = draft.chain.kinds.iter().zip(&draft.kinds);
            kinds.map(|((name, kind), own)| decode::forward(&context, name, kind, &own.storage)).collect()
        };
        let plain = places.iter().map(pass).collect::<Result<_, _>>()?;
        Ok(Planner { context, draft, places, plain })
    }

    fn sequence_pages(&self) -> u64 {
        self.context.layout.seq.div_ceil(PAGE)
    }

    /// The memory with which so many sequences of the full length run at once.
    pub fn bytes_for(&self, sequences: u64) -> u64 {
        let passes = self.places.len();
        let sequences = sequences.clamp(1, self.places[passes - 1]);
        let bytes = |pages| self.place(Sizes { passes, sequences, pages }).bytes;
        bytes(sequences * self.sequence_pages()).max(bytes(1).saturating_mul(2))
    }

    /// The passes take at most half of the room, the sequences' states half of the rest, and the pages what is left.
    fn sizes(&self, room: u64) -> Result<Sizes, Error> {
        let most = |limit: u64, room: u64, sizes: &dyn Fn(u64) -> Sizes| {
            let over = first(2..=limit, |count| Ok(self.place(sizes(count)).bytes > room))?;
            Ok::<_, Error>(sizes(over.map_or(limit, |over| over - 1)))
        };
        let least = Sizes { passes: 1, sequences: 1, pages: 1 };
        let sizes =
            most(self.places.len() as u64, room / 2, &|count| Sizes { passes: count as usize, ..least })?;
        let half = self.place(sizes).bytes.midpoint(room);
        let sizes = most(self.places[sizes.passes - 1], half, &|sequences| Sizes { sequences, ..sizes })?;
        let limit = (sizes.sequences * self.sequence_pages()).min(MAX_INDEX / PAGE);
        most(limit, room, &|pages| Sizes { pages, ..sizes })
    }

    fn place(&self, Sizes { passes, sequences, pages }: Sizes) -> Placed {
        let seq = self.context.layout.seq;
        let ops = self.plain[0].iter().flat_map(|unbound| &unbound.routine.ops);
        let windows = ops
            .filter_map(|op| if let Op::Attention(op) = op { Some(decode::window(op, seq)) } else { None });
        let pool = |window: Option<u64>| {
            // A pass stores all its keys before it reads any.
            let ring =
                window.map_or(u64::MAX, |window| (window + self.places[passes - 1]).div_ceil(PAGE) + 1);
            let ring = ring.min(self.sequence_pages());
            Pool { window, ring, pages: pages.min(sequences * ring) }
        };
        let pools: Vec<_> = BTreeSet::from_iter(windows).into_iter().map(pool).collect();
        let caches = Caches { seq, sequences, pools: &pools };
        let routines: Vec<Vec<_>> = self.plain[..passes]
            .iter()
            .map(|kinds| kinds.iter().map(|plain| caches.give(plain)).collect())
            .collect();

        let (largest, mut bump) = (&routines[passes - 1], Bump::default());
        let most = |key: Key| routines.iter().flatten().map(|unbound| unbound.bytes(&key)).max().unwrap_or(0);
        let keys = largest.iter().flat_map(|unbound| &unbound.keys);
        let feeds = BTreeSet::from_iter(
            keys.filter_map(|key| if let Key::Feed(feed) = *key { Some(feed) } else { None }),
        );
        let feeds = feeds.into_iter().map(|feed| (feed, bump.take(most(Key::Feed(feed))))).collect();
        let between = [0, 1].map(|_| bump.take(most(Key::Own(BaseRole::Output))));
        let scratch = bump.take(most(Key::Own(BaseRole::Scratch)));
        let (pass_bytes, mut caches) = (bump.end(), BTreeMap::new());
        for (unit, unbound) in self.draft.chain.per_unit(largest).into_iter().enumerate() {
            let own = unbound.keys.iter().filter(|key| matches!(key, Key::Cache(_)));
            caches.extend(own.map(|key| ((unit, key.clone()), bump.take(unbound.bytes(key)))));
        }
        Placed { pools, feeds, between, scratch, pass_bytes, caches, bytes: bump.end(), routines }
    }

    /// Its new routines have no kernels yet.
    pub fn link(&self, trained: &Body) -> Result<Sampler, Error> {
        let (arena, stage) = (&self.draft.stages[0].1, &trained.stages[0]);
        if arena.regions != stage.regions {
            return Err(Error::Invalid(
                "another version laid this plan out; compile it again to generate".into(),
            ));
        }
        let room = arena.bytes() - arena.idle;
        let sizes = self.sizes(room)?;
        let placed = self.place(sizes);
        if placed.bytes > room {
            let advice = format!("give --sampler-memory {}MiB", self.bytes_for(1).div_ceil(1 << 20));
            return Err(Error::Invalid(format!(
                "the plan leaves {} to generation, which is too little; {advice}",
                human(room)
            )));
        }
        let mut body = trained.clone();
        for (chunk, kinds) in (0..).zip(&placed.routines) {
            let calls = self.calls(trained, &placed, kinds, body.routines.len());
            body.routines.extend(kinds.iter().map(|unbound| unbound.routine.clone()));
            body.stages[0].programs.push(Listing { program: Program::Decode, chunk, calls });
        }
        let Placed { feeds, pools, pass_bytes, bytes, .. } = placed;
        Ok(Sampler {
            places: self.places[..sizes.passes].into(),
            feeds: feeds.into_iter().map(|(feed, offset)| (feed, arena.idle + offset)).collect(),
            groups: Span::new(body.mesh.tp, body.mesh.cp * body.mesh.dp),
            memory: SamplerMemory {
                offset: arena.idle,
                pass_bytes,
                cache_bytes: bytes - pass_bytes,
                sequences: sizes.sequences,
                pools,
            },
            body,
        })
    }

    /// `kinds` will be the body's routines from `first` on. Under ZeRO 3, a unit's weights are gathered as for scoring.
    fn calls(&self, trained: &Body, placed: &Placed, kinds: &[Unbound], first: usize) -> Vec<Call> {
        let (arena, stage, mut calls) = (&self.draft.stages[0].1, &trained.stages[0], Vec::<Call>::new());
        let mut push = |call: Call| {
            let last = calls.last().filter(|last| last.stream != call.stream).map(|_| calls.len() as u32 - 1);
            calls.push(Call { after: last, ..call });
        };
        let scoring =
            [Program::Forward, Program::Score].into_iter().flat_map(|program| stage.calls(program, 0));
        let is_gather = |call: &&Call| trained.routines[call.routine.0 as usize].phase == Phase::Exchange;
        let gathers: Vec<_> = scoring.filter(is_gather).collect();
        for (index, unit) in self.draft.chain.units.iter().enumerate() {
            gathers.iter().filter(|call| call.unit == unit.name).for_each(|&call| push(call.clone()));
            let binding = |key: &Key| {
                Binding::fixed(match key {
                    Key::Own(BaseRole::Input) => arena.idle + placed.between[index % 2],
                    Key::Own(BaseRole::Output) => arena.idle + placed.between[1 - index % 2],
                    Key::Own(_) => arena.idle + placed.scratch,
                    Key::Feed(feed) => arena.idle + placed.feeds[feed],
                    Key::Cache(_) => arena.idle + placed.caches[&(index, key.clone())],
                    _ => arena.offset(index, Section::Forward, key),
                })
            };
            let Unbound { routine, keys, .. } = &kinds[unit.kind];
            let mut bindings: Vec<_> = keys.iter().map(binding).collect();
            arena.stage(routine, keys.iter().map(|key| (index, key)), &mut bindings);
            push(Call {
                routine: RoutineId((first + unit.kind) as u32),
                unit: unit.name.clone(),
                bindings,
                stream: Stream::Compute,
                after: None,
            });
        }
        calls
    }
}
