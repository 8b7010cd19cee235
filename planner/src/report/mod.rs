//! What a verified plan will do, as data and as text. Memory is exact; every time is an estimate.

mod charts;
mod estimate;
mod page;
mod ranks;
mod reach;
mod text;
mod trace;
mod types;

use std::collections::BTreeMap;

use serde::Serialize;
use shardwright_plan::{Body, Category, Envelope, Layout, Op, Phase, Plan, SamplerMemory, Stage, Stream};

pub use self::estimate::{Estimate, micro_batches, token_flops};
pub use self::page::html;
pub use self::ranks::{Axis, StageReport};
pub use self::reach::LossReach;
pub use self::text::{recompute_runs, sizes};
pub use self::trace::{Launch, measured_trace, predicted_trace};
pub use self::types::{PlaceTypes, precision_map};
use crate::Traffic;
use crate::cost::time::{Prices, Spent, StageTimes, StepTime, Timer};
use crate::cost::{op, traffic};
use crate::passes::fusion::PATTERNS;
use crate::target::gpu::{self, Figure};

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub layout: Layout,
    pub parameters: u64,
    pub trainable_parameters: u64,
    /// Empty unless the plan has FP8.
    pub precision: Vec<PlaceTypes>,
    pub reach: Vec<LossReach>,
    /// The arena of the fullest rank.
    pub peak_bytes: u64,
    /// An estimate of what lies outside it.
    pub reserve_bytes: u64,
    /// None, and the times zero, if this version has no profile of the plan's GPU.
    pub gpu_memory_bytes: Option<u64>,
    pub memory: Vec<MemoryUse>,
    /// What the rank with the most of it keeps in pinned host memory.
    pub host_bytes: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub host_memory: Vec<MemoryUse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<SamplerMemory>,
    /// The arena of each pipeline stage.
    pub stage_bytes: Vec<u64>,
    pub mesh: Vec<Axis>,
    pub stages: Vec<StageReport>,
    /// What a rank of each stage sends in a step.
    pub traffic: Vec<Vec<Traffic>>,
    /// Of each data-parallel rank, in a step of `global_batch` rows.
    pub micro_batches: u64,
    /// Whether some of tp's collectives go in chunks.
    pub tp_in_chunks: bool,
    #[serde(flatten)]
    pub estimate: Estimate,
    /// What the times rest on.
    pub time_basis: String,
    /// What makes the plan slower than its layout suggests.
    pub notes: Vec<String>,
    /// The kernels of the compute stream, the slowest first.
    pub time: Vec<OpKindTime>,
    pub fusions: Vec<FusionUse>,
    pub routines: Vec<RoutineReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MemoryUse {
    pub category: Category,
    pub bytes: u64,
}

/// Totals over a step and its stages, but `seconds` is a mean over the stages.
#[derive(Clone, Debug, Default, Serialize)]
pub struct OpKindTime {
    pub op: &'static str,
    pub count: u64,
    pub flops: f64,
    pub bytes: f64,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct FusionUse {
    pub pattern: &'static str,
    pub description: &'static str,
    /// Each as `routine: label`.
    pub ops: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RoutineReport {
    pub name: String,
    pub phase: Phase,
    /// In a step.
    pub calls: u64,
    pub ops: Vec<OpReport>,
}

/// Figures for one call.
#[derive(Clone, Debug, Serialize)]
pub struct OpReport {
    pub label: String,
    pub op: &'static str,
    pub flops: f64,
    pub bytes: f64,
    pub seconds: f64,
    /// The implementation on CUDA, once the code generator has chosen it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cuda: Option<String>,
}

pub fn explain(plan: &Plan) -> Report {
    explain_parts(&plan.envelope, &plan.body)
}

pub fn explain_parts(envelope: &Envelope, body: &Body) -> Report {
    let layout = &envelope.layout;
    let gpu = gpu::of(layout).ok();
    let prices = gpu.as_deref().map(|gpu| Prices::of(gpu, body));
    let (prices, micro_batches) = (prices.as_ref(), micro_batches(&body.batch, body.mesh.dp));
    let step = prices.map_or_else(StepTime::default, |prices| {
        Timer::default().step(body.schedule, &times(body, prices).1, micro_batches)
    });
    let spec = shardwright_spec::parse("the plan's spec", &envelope.spec).ok();
    let token_flops = spec.as_ref().map_or(0.0, |spec| token_flops(spec, layout));
    let precision = spec.as_ref().filter(|_| layout.fp8).and_then(|spec| {
        Some(precision_map(
            &spec.model,
            &crate::layout::precision(spec, layout),
            &spec.role(&layout.role)?.heads,
        ))
    });
    let fullest = body.stages.iter().rev().max_by_key(|stage| stage.arena_bytes);
    let on_host = body.stages.iter().max_by_key(|stage| stage.host_bytes());
    let count = |trainable_only: bool| {
        let parameters = body.state.parameters.iter().filter(|p| !trainable_only || p.training.is_some());
        parameters.fold(0u64, |sum, parameter| sum.saturating_add(parameter.elements()))
    };
    Report {
        layout: Layout { gpu_profile: None, ..layout.clone() },
        parameters: count(false),
        trainable_parameters: count(true),
        precision: precision.unwrap_or_default(),
        reach: reach::losses(body),
        peak_bytes: fullest.map_or(0, |stage| stage.arena_bytes),
        reserve_bytes: body.cuda.reserve_bytes,
        gpu_memory_bytes: gpu.as_ref().map(|gpu| gpu.memory_bytes),
        memory: fullest.map(|stage| memory(stage, false)).unwrap_or_default(),
        host_bytes: on_host.map_or(0, Stage::host_bytes),
        host_memory: on_host.map(|stage| memory(stage, true)).unwrap_or_default(),
        stage_bytes: body.stages.iter().map(|stage| stage.arena_bytes).collect(),
        mesh: ranks::axes(body, layout, gpu.as_ref().map(|gpu| gpu.node_gpus)),
        stages: ranks::stages(body, layout, &step),
        traffic: (0..body.stages.len())
            .map(|stage| traffic::of(body, prices, stage, micro_batches))
            .collect(),
        micro_batches,
        tp_in_chunks: body.chunk_rows.is_some() && layout.chunk_tokens.is_none(),
        estimate: gpu
            .as_ref()
            .map_or_else(Estimate::default, |gpu| Estimate::of(&step, layout, gpu, token_flops)),
        time_basis: gpu
            .as_deref()
            .map_or("not estimated: the GPU has no profile".into(), |gpu| basis(gpu, layout)),
        notes: prices
            .and_then(|prices| slow_attention(body, prices))
            .into_iter()
            .chain(second_pass(body))
            .collect(),
        time: time_by_kind(body, prices, micro_batches),
        generation: None,
        fusions: fusions(body),
        routines: routines(body, prices, micro_batches),
    }
}

/// Of each routine, and of each stage.
fn times(body: &Body, prices: &Prices) -> (Vec<Spent>, Vec<StageTimes>) {
    let routines: Vec<_> = body.routines.iter().map(|routine| prices.routine(routine)).collect();
    let counts = traffic::forward_passes(body) > 1;
    let stages = StageTimes::all(prices, &body.stages, (&body.routines, &routines), counts);
    (routines, stages)
}

pub fn basis(gpu: &gpu::Gpu, layout: &Layout) -> String {
    let words = |figure| match figure {
        Figure::Measured(_) => "measurements",
        Figure::DataSheet(_) => "the data sheet",
        Figure::Assumed(_) => "assumed rates",
    };
    let slowest = if layout.gpus > gpu.node_gpus { gpu.network } else { gpu.node_link };
    let links = (layout.gpus > 1).then(|| format!(", and links from {}", words(slowest.gb_per_s)));
    format!("estimated: kernels from {}{}", words(gpu.bf16_gemm_tflops), links.unwrap_or_default())
}

fn slow_attention(body: &Body, prices: &Prices) -> Option<String> {
    let mut ops = body.routines.iter().flat_map(|routine| &routine.ops);
    ops.any(|op| {
        matches!(
            (op, prices.implementation(op)),
            (Op::Attention(_), shardwright_plan::Implementation::Plain(_))
        )
    })
    .then(|| {
        let rate = prices.gpu.plain_attention_tflops;
        format!(
            "this plan's attention uses no tensor cores, and is priced at {} TFLOP/s ({}); --ops says why",
            rate.held(0.1),
            rate.source()
        )
    })
}

fn second_pass(body: &Body) -> Option<String> {
    let note =
        "a step runs the forward pass twice, since `aux(per = batch)` needs the whole step's load first";
    (traffic::forward_passes(body) > 1).then(|| note.into())
}

impl Report {
    /// The stage whose ranks spend longest on sending, and what they send.
    fn busiest_traffic(&self) -> Option<(usize, &Vec<Traffic>)> {
        let seconds = |rows: &[Traffic]| rows.iter().map(|row| row.seconds).sum::<f64>();
        let stages = self.traffic.iter().enumerate().rev().filter(|(_, rows)| !rows.is_empty());
        stages.max_by(|a, b| seconds(a.1).total_cmp(&seconds(b.1)))
    }
}

fn memory(stage: &Stage, on_host: bool) -> Vec<MemoryUse> {
    let mut totals = BTreeMap::new();
    for region in stage.regions.iter().filter(|region| stage.is_on_host(region) == on_host) {
        *totals.entry(region.category).or_default() += region.bytes;
    }
    totals.into_iter().map(|(category, bytes)| MemoryUse { category, bytes }).collect()
}

/// How often each routine runs in a step on one of these streams, over all stages.
fn calls(body: &Body, streams: &[Stream], micro_batches: u64) -> Vec<u64> {
    let mut calls = vec![0u64; body.routines.len()];
    let all = (0..body.stages.len()).flat_map(|stage| traffic::step_calls(body, stage, micro_batches));
    for (call, runs) in all.filter(|(call, _)| streams.contains(&call.stream)) {
        calls[call.routine.0 as usize] += runs;
    }
    calls
}

fn routines(body: &Body, prices: Option<&Prices>, micro_batches: u64) -> Vec<RoutineReport> {
    let calls = calls(body, &[Stream::Compute, Stream::Communication], micro_batches);
    let reports = body.routines.iter().enumerate().map(|(index, routine)| {
        let ops = routine.ops.iter().zip(&routine.labels).enumerate().map(|(at, (op, label))| {
            let op::Cost { flops, bytes } = op::cost(op, &body.batch);
            let seconds = prices.map_or(0.0, |prices| prices.op(op).total());
            let cuda = body.cuda.routines.get(index).map(|lowerings| lowerings[at].summary.clone());
            OpReport { label: label.clone(), op: op.name(), flops, bytes, seconds, cuda }
        });
        RoutineReport {
            name: routine.name.clone(),
            phase: routine.phase,
            calls: calls[index],
            ops: ops.collect(),
        }
    });
    reports.collect()
}

fn time_by_kind(body: &Body, prices: Option<&Prices>, micro_batches: u64) -> Vec<OpKindTime> {
    let mut kinds = BTreeMap::new();
    let routines = body.routines.iter().zip(calls(body, &[Stream::Compute], micro_batches));
    for (routine, calls) in routines.filter(|&(_, calls)| calls > 0) {
        for op in routine.ops.iter().filter(|op| !matches!(op, Op::Collective(_))) {
            let kind =
                kinds.entry(op.name()).or_insert(OpKindTime { op: op.name(), ..OpKindTime::default() });
            let op::Cost { flops, bytes } = op::cost(op, &body.batch);
            let seconds = prices.map_or(0.0, |prices| prices.op(op).compute) / f64::from(body.mesh.pp);
            kind.count += calls;
            kind.flops += flops * calls as f64;
            kind.bytes += bytes * calls as f64;
            kind.seconds += seconds * calls as f64;
        }
    }
    let mut kinds: Vec<_> = kinds.into_values().collect();
    kinds.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    kinds
}

fn fusions(body: &Body) -> Vec<FusionUse> {
    let uses = PATTERNS.iter().map(|pattern| {
        let ops = body.routines.iter().flat_map(|routine| {
            let made =
                routine.ops.iter().zip(&routine.labels).filter(|(op, label)| (pattern.made)(op, label));
            made.map(|(_, label)| format!("{}: {label}", routine.name))
        });
        FusionUse { pattern: pattern.name, description: pattern.description, ops: ops.collect() }
    });
    uses.filter(|fusion| !fusion.ops.is_empty()).collect()
}
