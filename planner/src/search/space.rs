//! The layouts that a search considers. docs/search.md lists the same rules.

use std::collections::BTreeSet;

use shardwright_plan::{Layout, Offload, Recompute};
use shardwright_spec::{self as spec, Choice, Head, Spec};

use crate::target::gpu;
use crate::target::gpu::Gpu;
use crate::{Error, Field, Overrides, layout};

/// Context parallelism is tried only as far as it leaves a rank this many of a row's tokens.
const LEAST_CONTEXT: u64 = 2048;
/// Rows are added to a micro-batch only up to this many tokens on a rank.
const MOST_TOKENS: u64 = 32768;
const MOST_CHUNKS: u32 = 8;
/// What a search takes a rank to have of host memory, unless it is told: a GPU's share of a node with 2 TiB.
const HOST_BYTES: u64 = 256 << 30;

impl Field {
    /// Whether a flag gives it, and what the spec says.
    fn given(self, spec: &Spec, flags: &Overrides) -> (bool, Choice<()>) {
        fn given<F, T>(flag: Option<F>, choice: Choice<T>) -> (bool, Choice<()>) {
            let choice = match choice {
                Choice::Unnamed => Choice::Unnamed,
                Choice::Auto => Choice::Auto,
                Choice::Fixed(_) => Choice::Fixed(()),
            };
            (flag.is_some(), choice)
        }
        let parallel = &spec.parallel;
        match self {
            Field::Tp => given(flags.tp, parallel.tp),
            Field::Sp => given(flags.sp, parallel.sp),
            Field::Cp => given(flags.cp, parallel.cp),
            Field::Pp => given(flags.pp, parallel.pp),
            Field::Vpp => given(flags.vpp, parallel.vpp),
            Field::ZeroBubble => given(flags.zero_bubble, parallel.zero_bubble),
            Field::Overlap => {
                given(flags.overlap, if flags.megatron { Choice::Fixed(()) } else { Choice::Unnamed })
            }
            Field::Ep => given(flags.ep, parallel.ep),
            Field::Etp => given(flags.etp, parallel.etp),
            Field::Dp => given(flags.dp, parallel.dp),
            Field::Zero => given(flags.zero, parallel.zero),
            Field::Replicas => given(flags.replicas, parallel.replicas),
            Field::MicroBatch => given(flags.micro_batch, spec.train.micro_batch),
            Field::ChunkTokens => given(flags.chunk_tokens, Choice::<()>::Unnamed),
            Field::Offload => given(flags.offload, Choice::<()>::Unnamed),
            Field::Recompute => {
                given(flags.recompute, spec.train.recompute.map_or(Choice::Unnamed, Choice::Fixed))
            }
        }
    }
}

/// A layout's settings but for recompute. Of two that take the same time, the lesser wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    pub tp: u32,
    pub cp: u32,
    pub pp: u32,
    pub ep: u32,
    pub etp: u32,
    pub dp: u32,
    pub sp: bool,
    pub micro_batch: u64,
    pub vpp: u32,
    pub zero_bubble: bool,
    pub zero: u8,
    pub replicas: u32,
    pub overlap: bool,
}

impl Point {
    pub fn of(layout: &Layout) -> Self {
        let &Layout { tp, cp, pp, ep, etp, dp, sp, micro_batch, vpp, zero_bubble, zero, replicas, .. } =
            layout;
        let overlap = layout.overlap;
        Point { tp, cp, pp, ep, etp, dp, sp, micro_batch, vpp, zero_bubble, zero, replicas, overlap }
    }

    pub fn mesh(&self) -> [u32; 5] {
        [self.tp, self.cp, self.pp, self.ep, self.etp]
    }
}

#[derive(Clone)]
pub struct Space {
    /// With all that is fixed, and no recompute in the `automatic` layers.
    pub base: Layout,
    pub free: BTreeSet<Field>,
    pub automatic: Vec<usize>,
    /// Those that were automatic, and have full recompute since their activations are offloaded.
    repeated: Vec<usize>,
    pub megatron: bool,
    /// Of a GPU.
    pub memory_bytes: u64,
    /// Of a rank.
    pub host_bytes: u64,
    /// Tensor parallelism may leave the node, and context parallelism goes as far as it can.
    wide: bool,
    pub node_gpus: u32,
    experts: u64,
}

impl Space {
    /// What is `auto` is free; with `unnamed`, so is all that nobody named.
    pub fn of(spec: &Spec, flags: &Overrides, unnamed: bool) -> Result<Self, Error> {
        let (mut base, mut automatic) = layout::resolve(spec, flags)?;
        let mut free = BTreeSet::new();
        for (field, name) in Field::NAMES {
            let (flagged, choice) = field.given(spec, flags);
            let asked = flags.auto.contains(&field);
            if flagged && asked {
                return Err(Error::Invalid(format!(
                    "--{name} is given, and --auto names it too; leave one out"
                )));
            }
            let auto = asked || (!flagged && choice == Choice::Auto);
            let sized = flags.gpus.is_some() || spec.cluster.gpus.is_some();
            if auto && !sized && matches!(field, Field::Tp | Field::Cp | Field::Pp | Field::Dp) {
                return Err(Error::Invalid(format!(
                    "{name} = auto needs the number of GPUs; give --gpus, or `gpus` in `cluster`"
                )));
            }
            if auto || (!flagged && choice == Choice::Unnamed && (unnamed || field == Field::Dp)) {
                free.insert(field);
            }
        }
        if free.contains(&Field::Recompute) {
            let ruled =
                |layer| spec.train.recompute_rules.iter().any(|(rule, _)| rule.contains(&spec.model, layer));
            let open = |&layer: &usize| !ruled(layer) || spec.recompute(layer) == spec::Recompute::Auto;
            automatic = (0..base.recompute.len()).filter(open).collect();
            automatic.iter().for_each(|&layer| base.recompute[layer] = Recompute::None);
        }
        let host_bytes =
            flags.host_bytes.unwrap_or(if flags.offload.is_some() { u64::MAX } else { HOST_BYTES });
        let mut space =
            Space { free, automatic, megatron: flags.megatron, host_bytes, ..Space::fixed(spec, base) };
        if space.is_open() && flags.global_batch.or(spec.train.global_batch).is_none() {
            // Candidates must do the same work, so the default is that of the most data-parallel one.
            let (Layout { gpus, tp, cp, pp, dp, micro_batch, .. }, free) = (&space.base, &space.free);
            let fixed = [(Field::Tp, tp), (Field::Cp, cp), (Field::Pp, pp)]
                .into_iter()
                .filter(|(field, _)| !free.contains(field));
            let most = fixed.fold(*gpus, |left, (_, size)| left / size.max(&1));
            let dp = if free.contains(&Field::Dp) { most.max(1) } else { *dp };
            space.base.global_batch = micro_batch.saturating_mul(dp.into());
        }
        Ok(space.offloading(space.base.offload))
    }

    fn fixed(spec: &Spec, base: Layout) -> Self {
        let mixtures = spec.model.blocks_with(&Head::ALL).filter_map(|block| block.mixture());
        // A GPU that is not known is refused with the layout.
        let (node_gpus, memory_bytes) =
            gpu::of(&base).as_deref().map_or((1, 0), |gpu: &Gpu| (gpu.node_gpus, gpu.memory_bytes));
        Space {
            base,
            free: BTreeSet::new(),
            automatic: Vec::new(),
            repeated: Vec::new(),
            megatron: false,
            memory_bytes,
            host_bytes: HOST_BYTES,
            wide: false,
            node_gpus,
            experts: mixtures.map(|moe| moe.experts).max().unwrap_or(1),
        }
    }

    /// A layout's ranks and batch, with every means of saving memory that leaves the answer alone.
    pub fn around(spec: &Spec, layout: &Layout) -> Self {
        let layers = layout.recompute.len();
        let base = Layout { recompute: vec![Recompute::None; layers], ..layout.clone() };
        let free = [Field::Recompute, Field::MicroBatch, Field::ChunkTokens, Field::Offload].into();
        Space { free, automatic: (0..layers).collect(), ..Space::fixed(spec, base) }
            .offloading(layout.offload)
    }

    /// Computing a layer again is quicker than moving all that it saves to the host and back.
    fn offloading(&self, offload: Offload) -> Self {
        let mut space = self.clone();
        space.base.offload = offload;
        if offload.activations {
            space.repeated.append(&mut space.automatic);
            space.repeated.iter().for_each(|&layer| space.base.recompute[layer] = Recompute::Full);
        }
        space
    }

    /// What is tried where nothing fits: chunks of tokens, and with them each of the ways to use host memory.
    pub fn leaner(&self) -> Vec<Space> {
        let is_free = |field| self.free.contains(&field) && !self.megatron;
        let mut chunked = self.clone();
        let chunks = is_free(Field::ChunkTokens) && !self.base.fp8;
        chunked.base.chunk_tokens = self.base.chunk_tokens.or(chunks.then_some(layout::CHUNK_TOKENS));
        let states = [[false; 3], [true, false, false], [false, true, false], [true, true, false], [true; 3]];
        let all = states.into_iter().flat_map(|[optimizer, weights, gradients]| {
            [false, true].map(|activations| Offload { optimizer, activations, weights, gradients })
        });
        let offloading =
            all.skip(1).filter(|_| is_free(Field::Offload)).map(|parts| chunked.offloading(parts));
        chunks.then(|| chunked.clone()).into_iter().chain(offloading).collect()
    }

    /// What may be faster in the room that offloading has made: no chunks, less recompute, or both.
    pub fn richer(&self) -> Vec<Space> {
        let mut all = vec![self.clone()];
        let chose_chunks = self.free.contains(&Field::ChunkTokens) && self.base.chunk_tokens.is_some();
        if chose_chunks && !self.base.offload.is_none() {
            all.push(Space { base: Layout { chunk_tokens: None, ..self.base.clone() }, ..self.clone() });
        }
        for mut space in all.clone().into_iter().filter(|_| !self.repeated.is_empty()) {
            self.repeated.iter().for_each(|&layer| space.base.recompute[layer] = Recompute::Most);
            all.push(space);
        }
        all.split_off(1)
    }

    /// Whether there is more to choose than recompute, or than `dp` as the rest of the GPUs.
    pub fn is_open(&self) -> bool {
        self.free.iter().any(|field| !matches!(field, Field::Dp | Field::Recompute))
    }

    /// The `shapes` with paired passes, if that is for the search to choose.
    pub fn paired_shapes(&self) -> Vec<Point> {
        let shapes = if self.free.contains(&Field::Overlap) { self.shapes() } else { Vec::new() };
        shapes.into_iter().map(|point| Point { overlap: true, ..point }).collect()
    }

    pub fn widened(&self) -> Self {
        Space { wide: true, ..self.clone() }
    }

    pub fn layout(&self, point: Point) -> Layout {
        let Point { tp, cp, pp, ep, etp, dp, sp, micro_batch, vpp, zero_bubble, zero, replicas, .. } = point;
        let is_needed = |&size: &u64| {
            !self.free.contains(&Field::ChunkTokens)
                || micro_batch.saturating_mul(self.base.seq) / u64::from(cp.max(1)) > size
        };
        Layout {
            chunk_tokens: self.base.chunk_tokens.filter(is_needed),
            tp,
            cp,
            pp,
            ep,
            etp,
            dp,
            sp,
            micro_batch,
            vpp,
            zero_bubble,
            zero,
            replicas,
            overlap: point.overlap,
            ..self.base.clone()
        }
    }

    fn values<T>(&self, field: Field, fixed: T, tried: impl IntoIterator<Item = T>) -> Vec<T> {
        if self.free.contains(&field) { tried.into_iter().collect() } else { vec![fixed] }
    }

    /// The settings that shape a unit's ops, each with the plainest schedule and no ZeRO. Not all suit the model.
    pub fn shapes(&self) -> Vec<Point> {
        let (base, mut points) = (&self.base, Vec::new());
        let divisors = |of: u32| {
            (1..=of.isqrt())
                .filter(move |&size| of.is_multiple_of(size))
                .flat_map(move |size| [size, of / size])
                .collect::<BTreeSet<_>>()
        };
        let near = divisors(base.gpus).into_iter().filter(|&tp| self.wide || tp <= self.node_gpus);
        for tp in self.values(Field::Tp, base.tp, near) {
            let long = |&cp: &u32| self.wide || cp == 1 || base.seq / u64::from(cp) >= LEAST_CONTEXT;
            let left = base.gpus / tp.max(1);
            for cp in self.values(Field::Cp, base.cp, divisors(left).into_iter().filter(long)) {
                let left = left / cp.max(1);
                for pp in self.values(Field::Pp, base.pp, divisors(left)) {
                    let dp = self.values(Field::Dp, base.dp, [left / pp.max(1)])[0];
                    let rows = base.global_batch / u64::from(dp.max(1));
                    let stage = base.gpus / pp.max(1);
                    let eps =
                        divisors(stage).into_iter().filter(|&ep| self.experts.is_multiple_of(ep.into()));
                    let etps = BTreeSet::from([1, if self.experts > 1 { tp } else { 1 }]);
                    let sizes = (0..16).map(|log| 1u64 << log).filter(|&size| {
                        size <= rows
                            && (size == 1
                                || size.saturating_mul(base.seq) / u64::from(cp.max(1)) <= MOST_TOKENS)
                    });
                    let (etps, sizes) = (
                        self.values(Field::Etp, base.etp, etps),
                        self.values(Field::MicroBatch, base.micro_batch, sizes),
                    );
                    let sps = self.values(Field::Sp, base.sp, BTreeSet::from([false, tp > 1]));
                    for ep in self.values(Field::Ep, base.ep, eps) {
                        for (&etp, &sp) in etps.iter().flat_map(|etp| sps.iter().map(move |sp| (etp, sp))) {
                            let (vpp, zero_bubble, zero, replicas) = (1, false, 0, 1);
                            let point = |&micro_batch| Point {
                                tp,
                                cp,
                                pp,
                                ep,
                                etp,
                                dp,
                                sp,
                                micro_batch,
                                vpp,
                                zero_bubble,
                                zero,
                                replicas,
                                overlap: base.overlap,
                            };
                            points.extend(sizes.iter().map(point));
                        }
                    }
                }
            }
        }
        points
    }

    pub fn schedules(&self, point: Point) -> Vec<Point> {
        let given = (self.base.stage_layers.len() as u32 / point.pp).max(1);
        let chunks = match point.pp {
            1 => 1..=1,
            _ if self.base.stage_layers.is_empty() => 1..=MOST_CHUNKS,
            _ => given..=given,
        };
        let delays = BTreeSet::from([false, point.pp > 1 && !self.megatron]);
        let delays = self.values(Field::ZeroBubble, self.base.zero_bubble, delays);
        let chunks = self.values(Field::Vpp, self.base.vpp, chunks).into_iter();
        chunks
            .flat_map(|vpp| delays.iter().map(move |&zero_bubble| Point { vpp, zero_bubble, ..point }))
            .collect()
    }

    /// Hybrid sharding is tried from ZeRO 2 on, with the shards in 1, 8 or 64 nodes.
    pub fn shardings(&self, point: Point) -> Vec<Point> {
        let (stage, mut points) = (point.tp * point.cp * point.dp, Vec::new());
        let sharded = point.cp * point.dp > 1 || point.tp > point.ep * point.etp && self.experts > 1;
        for zero in self.values(Field::Zero, self.base.zero, 0..=if sharded { 3 } else { 0 }) {
            let hybrid = zero >= 2 || zero == 1 && !self.free.contains(&Field::Zero);
            let counts =
                [1, 8, 64].map(|nodes: u32| stage / nodes.saturating_mul(self.node_gpus)).into_iter();
            let counts = counts.filter(|&count| {
                hybrid && count > 1 && point.dp.is_multiple_of(count) && count < point.cp * point.dp
            });
            let counts = self.values(Field::Replicas, self.base.replicas, counts.chain([1]));
            points.extend(counts.into_iter().map(|replicas| Point { zero, replicas, ..point }));
        }
        points
    }
}
