//! Settles every choice: a flag wins over the spec, and the spec over a default. Then refuses what cannot be built.

pub mod base;
pub mod context;
mod field;
mod fp8;
pub mod heads;
pub mod owners;
mod parallel;

use shardwright_plan::{Layout, MAX_INDEX, Offload, Precision, Recompute};
use shardwright_spec::layer::Node;
use shardwright_spec::{self as spec, Choice, Head, Model, OUTPUT_WEIGHT, Parameter, Positions, Role, Spec};

pub use self::field::Field;
pub use self::fp8::precision;
pub use self::parallel::seq_multiple;
use crate::target::gpu;
use crate::{Context, Error};

/// Or the model's own context, if that is shorter.
const DEFAULT_SEQ: u64 = 2048;
/// The CUDA kernels move 16 bytes at a time, which is this many BF16 elements. FP32 plans keep the same rule, so
/// that any plan has an FP32 twin to be checked against.
pub const WIDTH_MULTIPLE: u64 = 8;
/// The widest head whose attention tiles fit in shared memory.
const MAX_HEAD_DIM: u64 = 512;
/// For a chunk that nobody sized. GEMMs of so many rows are near their best.
pub const CHUNK_TOKENS: u64 = 4096;
/// Each chunk has its own ops in the plan.
const MOST_TOKEN_CHUNKS: u64 = 256;
/// How the names of other vendors' accelerators start.
const FOREIGN: [&str; 9] = ["mi2", "mi3", "amd", "tpu", "gaudi", "intel", "trainium", "trn", "ascend"];

/// What the command line may say over the spec.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Overrides {
    pub role: Option<String>,
    pub gpus: Option<u32>,
    pub gpu: Option<String>,
    /// A profile that is not built in. It takes the place of any GPU that is named.
    pub gpu_profile: Option<gpu::Gpu>,
    pub tp: Option<u32>,
    pub sp: Option<bool>,
    pub pp: Option<u32>,
    pub vpp: Option<u32>,
    pub cp: Option<u32>,
    pub ep: Option<u32>,
    pub etp: Option<u32>,
    pub dp: Option<u32>,
    pub zero: Option<u8>,
    pub replicas: Option<u32>,
    pub zero_bubble: Option<bool>,
    pub overlap: Option<bool>,
    pub tp_chunks: Option<u32>,
    pub stage_layers: Option<Vec<u32>>,
    pub seq: Option<u64>,
    pub micro_batch: Option<u64>,
    pub global_batch: Option<u64>,
    /// For every layer, whatever the spec's rules.
    pub recompute: Option<spec::Recompute>,
    pub chunk_tokens: Option<u64>,
    pub offload: Option<Offload>,
    /// The most that a rank may keep in host memory.
    pub host_bytes: Option<u64>,
    pub precision: Option<ComputeChoice>,
    pub state: Option<Precision>,
    pub residual: Option<Precision>,
    pub head_scratch_bytes: Option<u64>,
    pub sampler_bytes: Option<u64>,
    pub fusion: Option<bool>,
    pub deterministic: bool,
    /// Left to a search, whatever the spec says.
    pub auto: Vec<Field>,
    /// Keeps to what Megatron-LM can express.
    pub megatron: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ComputeChoice {
    Fp32,
    Bf16,
    Fp8,
}

/// The layout, and the layers whose recompute is `auto`; the layout has none for them, and defaults for all else that is.
pub fn resolve(spec: &Spec, flags: &Overrides) -> Result<(Layout, Vec<usize>), Error> {
    let (model, train, parallel) = (&spec.model, &spec.train, &spec.parallel);
    let named = |flag: Option<u32>, choice| match choice {
        Choice::Fixed(size) => flag.or(Some(u32::try_from(size).unwrap_or(u32::MAX))),
        Choice::Unnamed | Choice::Auto => flag,
    };
    let size = |flag, choice| named(flag, choice).unwrap_or(1);
    let (tp, pp, cp) =
        (size(flags.tp, parallel.tp), size(flags.pp, parallel.pp), size(flags.cp, parallel.cp));
    let (replica, dp) = (tp.saturating_mul(pp).saturating_mul(cp), named(flags.dp, parallel.dp));
    let gpus = named(flags.gpus, spec.cluster.gpus.map_or(Choice::Unnamed, Choice::Fixed))
        .unwrap_or(replica.saturating_mul(dp.unwrap_or(1)));
    let zero = named(flags.zero.map(u32::from), parallel.zero).unwrap_or(0);

    let learned = if let Positions::Learned { count } = model.positions { Some(count) } else { None };
    let default_seq = [learned, model.max_positions].into_iter().flatten().fold(DEFAULT_SEQ, u64::min);
    let micro_batch = flags.micro_batch.unwrap_or(match train.micro_batch {
        Choice::Fixed(rows) if !flags.auto.contains(&Field::MicroBatch) => rows,
        Choice::Fixed(_) | Choice::Unnamed | Choice::Auto => 1,
    });
    let asked: Vec<_> =
        (0..model.layers.len()).map(|at| flags.recompute.unwrap_or(spec.recompute(at))).collect();
    let fixed = |asked: spec::Recompute| match asked {
        spec::Recompute::None | spec::Recompute::Auto => Recompute::None,
        spec::Recompute::Selective => Recompute::Selective,
        spec::Recompute::Most => Recompute::Most,
        spec::Recompute::Full => Recompute::Full,
    };
    let dp = dp.unwrap_or((gpus / replica.max(1)).max(1));
    let narrow =
        |counts: &Vec<u64>| counts.iter().map(|&count| u32::try_from(count).unwrap_or(u32::MAX)).collect();
    let gpu = flags.gpu.as_deref().or(spec.cluster.gpu.as_deref()).unwrap_or(gpu::DEFAULT);
    let layout = Layout {
        role: flags.role.clone().unwrap_or_else(|| spec.default_role().name.clone()),
        gpu: flags.gpu_profile.as_ref().map_or(gpu, |profile| &profile.name).into(),
        gpu_profile: flags.gpu_profile.as_ref().map(gpu::Gpu::text),
        gpus,
        tp,
        sp: flags.sp.unwrap_or(parallel.sp == Choice::Fixed(true)),
        pp,
        vpp: size(flags.vpp, parallel.vpp),
        cp,
        ep: size(flags.ep, parallel.ep),
        etp: size(flags.etp, parallel.etp),
        dp,
        replicas: size(flags.replicas, parallel.replicas),
        zero_bubble: flags.zero_bubble.unwrap_or(parallel.zero_bubble == Choice::Fixed(true)),
        overlap: flags.overlap.unwrap_or(false),
        tp_chunks: flags.tp_chunks,
        stage_layers: flags
            .stage_layers
            .clone()
            .or(parallel.stage_layers.as_ref().map(narrow))
            .unwrap_or_default(),
        zero: u8::try_from(zero).unwrap_or(u8::MAX),
        seq: flags.seq.or(train.seq).unwrap_or(default_seq),
        micro_batch,
        global_batch: flags
            .global_batch
            .or(train.global_batch)
            .unwrap_or(micro_batch.saturating_mul(dp.into())),
        open_batch: flags.global_batch.or(train.global_batch).is_none(),
        recompute: asked.iter().copied().map(fixed).collect(),
        mtp_recompute: None,
        chunk_tokens: flags.chunk_tokens,
        offload: flags.offload.unwrap_or_default(),
        precision: match (flags.precision, spec.precision.default) {
            (Some(ComputeChoice::Fp32), _) | (None, spec::Compute::Fp32) => Precision::Fp32,
            (Some(ComputeChoice::Bf16 | ComputeChoice::Fp8), _)
            | (None, spec::Compute::Bf16 | spec::Compute::Fp8(_)) => Precision::Bf16,
        },
        fp8: flags
            .precision
            .map_or(spec.precision.names_fp8() && spec.precision.default != spec::Compute::Fp32, |asked| {
                asked == ComputeChoice::Fp8
            }),
        state: flags.state.unwrap_or(match spec.precision.state {
            spec::State::Fp32 => Precision::Fp32,
            spec::State::Bf16 => Precision::Bf16,
        }),
        fp32_residual: false,
        head_scratch_bytes: flags.head_scratch_bytes.unwrap_or(train.head_scratch_bytes),
        sampler_bytes: flags.sampler_bytes,
        fusion: flags.fusion.unwrap_or(true),
        deterministic: flags.deterministic,
    };
    let has_mtp = model.mtp.is_some()
        && spec.role(&layout.role).is_some_and(|role| role.heads.contains(&spec::Head::Mtp));
    let of_mtp = flags.recompute.or(train.recompute).map_or(Recompute::None, fixed);
    let is_narrow = layout.precision == Precision::Bf16;
    require(is_narrow || flags.residual != Some(Precision::Bf16), || {
        "--residual bf16 needs precision = bf16; in FP32 the residual stream is FP32 too".into()
    })?;
    // Such a loss compares a pass with scores that were taken before it, and their noise is its error.
    let compares = spec.role(&layout.role).is_some_and(|role| !role.loss.takes_dropout());
    let fp32_residual = is_narrow && flags.residual.map_or(compares, |asked| asked == Precision::Fp32);
    let layout = Layout { mtp_recompute: has_mtp.then_some(of_mtp), fp32_residual, ..layout };
    Ok((layout, (0..asked.len()).filter(|&at| asked[at] == spec::Recompute::Auto).collect()))
}

/// A layout may come from a file, so nothing about it is taken on trust.
pub fn check<'a>(spec: &'a Spec, layout: &'a Layout) -> Result<Context<'a>, Error> {
    if FOREIGN.iter().any(|start| layout.gpu.to_lowercase().starts_with(start)) {
        let what = format!("support for other vendors' accelerators (`{}`)", layout.gpu);
        return Err(not_built(what, "plan for an NVIDIA GPU"));
    }
    let unknown = |what, name: &str, known| Error::Unknown { what, name: name.into(), known };
    gpu::of(layout)?;
    let role = spec.role(&layout.role).ok_or_else(|| {
        unknown("role", &layout.role, spec.roles.iter().map(|role| role.name.clone()).collect())
    })?;
    let context = check_sizes(spec, layout)?;
    check_widths(&spec.model)?;
    check_output_adapter(spec, role)?;
    base::check(spec, role, layout.fp8)?;
    let has_muon = |own: &Parameter| spec.train.momentum(own).is_some() && !spec.treatment(own).frozen;
    require(
        spec.train.muon.is_none()
            || !role.trains()
            || spec.model.parameters_with(&role.heads).iter().any(has_muon),
        || "muon updates the layers' matrices, and none of them trains; give --optimizer adamw".into(),
    )?;
    fp8::check(spec, layout, role, &context.gpu)?;
    require(layout.precision == Precision::Bf16 || layout.state == Precision::Fp32, || {
        "state = bf16 needs precision = bf16; with precision = fp32, set state = fp32".into()
    })?;
    let (given, layers) = (layout.recompute.len(), spec.model.layers.len());
    require(given == layers, || {
        format!("the layout sets recompute for {given} layers, and the model has {layers}")
    })?;
    Ok(context)
}

/// All that is left to check of a layout that differs from a sound one only in its sizes.
pub fn check_sizes<'a>(spec: &'a Spec, layout: &'a Layout) -> Result<Context<'a>, Error> {
    parallel::check(&spec.model, layout)?;
    check_batch(&spec.model, layout)?;
    Ok(Context { spec, layout, gpu: gpu::of(layout)?, megatron: false, drafting: false, places: None })
}

fn check_output_adapter(spec: &Spec, role: &Role) -> Result<(), Error> {
    let model = &spec.model;
    if !model.adapts_output() || !role.heads.contains(&Head::Lm) {
        return Ok(());
    }
    require(!role.heads.contains(&Head::Mtp), || {
        "an adapter on `lm` does not go with an MTP head; take a role with `heads = [lm]`".into()
    })?;
    let name = if model.lm_head.tied { "embedding.weight" } else { OUTPUT_WEIGHT };
    let is_frozen = model.parameters().iter().all(|own| own.name != name || spec.treatment(own).frozen);
    require(is_frozen || !role.trains(), || {
        format!("`{name}` trains, so it needs no adapter; take `lm` out of LoRA's `targets`")
    })
}

fn check_batch(model: &Model, layout: &Layout) -> Result<(), Error> {
    let &Layout { seq, micro_batch, global_batch, .. } = layout;
    for (name, size) in [("seq", seq), ("micro_batch", micro_batch), ("global_batch", global_batch)] {
        require((1..=MAX_INDEX).contains(&size), || {
            format!("{name} = {size}; it can be from 1 to {MAX_INDEX}")
        })?;
    }
    require(seq * micro_batch <= MAX_INDEX, || {
        let most = MAX_INDEX / seq;
        format!(
            "a micro-batch has at most {MAX_INDEX} tokens; at seq = {seq}, micro_batch can be up to {most}"
        )
    })?;
    if let Some(size) = layout.chunk_tokens {
        let least = (seq * micro_batch).div_ceil(MOST_TOKEN_CHUNKS).next_multiple_of(WIDTH_MULTIPLE);
        require((least..=MAX_INDEX).contains(&size) && size.is_multiple_of(WIDTH_MULTIPLE), || {
            format!(
                "--chunk-tokens {size}; it can be a multiple of {WIDTH_MULTIPLE}, from {least} to {MAX_INDEX}"
            )
        })?;
        require(!layout.fp8, || "FP8's casts need all tokens at once; leave out --chunk-tokens".into())?;
    }
    if let Positions::Learned { count } = model.positions {
        require(seq <= count, || {
            format!(
                "seq = {seq} is longer than the model's table of learned positions; seq can be up to {count}"
            )
        })?;
    }
    let stored = stored_vocab(model);
    require(stored <= MAX_INDEX, || {
        format!(
            "the padded vocabulary has {stored} rows; lower `vocab` or its padding, to at most {MAX_INDEX}"
        )
    })
}

fn check_widths(model: &Model) -> Result<(), Error> {
    let multiple = |name: &str, place: &str, size: u64| {
        require(size.is_multiple_of(WIDTH_MULTIPLE), || {
            let above = size.saturating_add(WIDTH_MULTIPLE - size % WIDTH_MULTIPLE);
            let below = (size > WIDTH_MULTIPLE).then(|| format!("{} or ", size - size % WIDTH_MULTIPLE));
            format!(
                "{name} = {size}{place} is not a multiple of {WIDTH_MULTIPLE}, which the kernels' 16-byte accesses \
                 need; it can be {}{above}",
                below.unwrap_or_default()
            )
        })
    };
    multiple("hidden", "", model.hidden)?;
    let blocks = heads::blocks(model).map(|block| (format!(" in block `{}`", block.name), block.layer()));
    let others = [("norm", &model.own_norm), ("embedding", &model.embedding)].into_iter();
    for (place, layer) in
        blocks.chain(others.filter_map(|(key, part)| Some((format!(" in `{key}`"), &*part.as_ref()?.layer))))
    {
        for (name, size) in layer
            .attentions()
            .flat_map(|heads| [("head_dim", heads.head_dim), ("value_dim", heads.value_dim)])
        {
            require(size <= MAX_HEAD_DIM, || {
                format!(
                    "{name} = {size}{place} is too wide for the attention kernels; it can be up to {MAX_HEAD_DIM}"
                )
            })?;
        }
        // The smallest first, since the others may be sums of them.
        let mut dims: Vec<_> = layer.dims.iter().filter(|dim| dim.in_vectors).collect();
        dims.sort_by_key(|dim| dim.size);
        dims.into_iter().try_for_each(|dim| multiple(&dim.name, &place, dim.size))?;
        for value in &layer.values {
            match &value.node {
                Node::Take { first, .. } => multiple("first", &place, *first)?,
                Node::Mixture { mixture, .. } => multiple("ffn", &place, mixture.ffn)?,
                _ => {}
            }
        }
    }
    Ok(())
}

fn require(holds: bool, message: impl FnOnce() -> String) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Invalid(message())) }
}

fn not_built(what: impl Into<String>, instead: &'static str) -> Error {
    Error::NotBuilt { what: what.into(), instead }
}

/// The head's GEMMs need a multiple of this many rows.
pub const VOCAB_MULTIPLE: u64 = 64;

pub fn stored_vocab(model: &shardwright_spec::Model) -> u64 {
    let asked = model.lm_head.pad_multiple.unwrap_or(1).max(1);
    let multiple = asked.saturating_mul(VOCAB_MULTIPLE >> asked.trailing_zeros().min(VOCAB_MULTIPLE.ilog2()));
    model.vocab.div_ceil(multiple).saturating_mul(multiple)
}
