//! Holds a plan against its GPU's memory, and chooses `recompute = auto`.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use shardwright_plan::{Category, Layout, Recompute};
use shardwright_spec::Spec;

use crate::assemble::advice;
use crate::base::bytes::human;
use crate::{CompileCache, Context, Draft, Error, layout};

/// Cuts the stages, and gives each one's `automatic` layers the least recompute with which it fits: selective for one
/// after another, then full. A stage that cannot fit gets full for all, for `check` to refuse. The draft is a sketch.
pub fn settle(
    cache: &CompileCache,
    context: &Context,
    automatic: &[usize],
) -> Result<(Layout, Draft), Error> {
    settle_some(cache, context, automatic, 0..context.layout.pp)
}

/// As `settle` for one stage, which is then all that the draft has. Not for Megatron-LM.
pub fn settle_stage(
    cache: &CompileCache,
    context: &Context,
    automatic: &[usize],
    stage: u32,
) -> Result<(Layout, Draft), Error> {
    settle_some(cache, context, automatic, stage..stage + 1)
}

fn settle_some(
    cache: &CompileCache,
    context: &Context,
    automatic: &[usize],
    stages: Range<u32>,
) -> Result<(Layout, Draft), Error> {
    let mut layout = Layout { stage_layers: cache.stage_layers(context)?, ..context.layout.clone() };
    let ladders = Ladder::of_stages(context, &layout.stage_layers, automatic).into_iter();
    let ladders = Vec::from_iter(ladders.skip(stages.start as usize).take(stages.len()));
    let room =
        context.gpu.memory_bytes.saturating_sub(crate::cost::reserve::reserve_bytes(context.spec, &layout));
    let mut try_steps = |steps: &[usize], earlier| {
        ladders.iter().zip(steps).for_each(|(ladder, &steps)| ladder.climb(steps, &mut layout.recompute));
        let draft = cache.sketch(&context.with(&layout), stages.clone(), earlier)?;
        let bytes = draft.stages.iter().map(|(_, arena)| arena.bytes());
        // Megatron-LM has one setting for all stages.
        let bytes: Vec<_> =
            if context.megatron { bytes.max().into_iter().collect() } else { bytes.collect() };
        Ok::<_, Error>((bytes, draft))
    };
    // All stages are searched at once, since none's memory depends on another's recompute.
    let mut tried = vec![0; ladders.len()];
    let (bytes, mut draft) = try_steps(&tried, None)?;
    let bracket = |bytes| Bracket { low: 0, high: 0, bytes: [bytes; 2] };
    let mut brackets: Vec<_> = bytes.into_iter().map(bracket).collect();
    // The first layer of each sort needs more scratch, so memory falls only within each of a ladder's ranges.
    for range in 0..2 {
        for (bracket, ladder) in brackets.iter_mut().zip(&ladders).filter(|(one, _)| one.bytes[1] > room) {
            ((bracket.low, bracket.high), bracket.bytes[0]) = (ladder.ranges()[range], bracket.bytes[1]);
        }
        let ends: Vec<_> = brackets.iter().map(|bracket| bracket.high).collect();
        if ends != tried {
            let bytes;
            ((bytes, draft), tried) = (try_steps(&ends, Some(draft))?, ends);
            brackets.iter_mut().zip(bytes).for_each(|(bracket, bytes)| bracket.bytes[1] = bytes);
        }
    }
    let (hopeless, mut round) = (brackets.iter().any(|bracket| bracket.bytes[1] > room), 0);
    while !hopeless && brackets.iter().any(|bracket| bracket.low < bracket.high) {
        tried = brackets.iter().map(|bracket| bracket.next(room, round < 3)).collect();
        let bytes;
        ((bytes, draft), round) = (try_steps(&tried, Some(draft))?, round + 1);
        for ((bracket, &steps), bytes) in brackets.iter_mut().zip(&tried).zip(bytes) {
            match bytes <= room {
                true => (bracket.high, bracket.bytes[1]) = (steps, bytes),
                false => (bracket.low, bracket.bytes[0]) = (steps + 1, bytes),
            }
        }
    }
    let ends: Vec<_> = brackets.iter().map(|bracket| bracket.high).collect();
    if ends != tried {
        (_, draft) = try_steps(&ends, Some(draft))?;
    }
    Ok((layout, draft))
}

/// The least steps that fit are from `low` to `high`.
struct Bracket {
    low: usize,
    high: usize,
    /// Just below `low`, and at `high`.
    bytes: [u64; 2],
}

impl Bracket {
    /// Each step frees about as much as the last, so a straight line mostly finds the answer at once.
    fn next(&self, room: u64, interpolate: bool) -> usize {
        let (&Bracket { low, high, .. }, [over, under]) = (self, self.bytes.map(|bytes| bytes as f64));
        if low == high || !interpolate {
            return (low + high) / 2;
        }
        let steps = ((over - room as f64) / (over - under) * (high - low + 1) as f64).ceil() as usize;
        low + steps.clamp(1, high - low) - 1
    }
}

/// Layers in the order in which they take recompute, a rung at a time.
struct Ladder {
    rungs: Vec<Vec<usize>>,
    /// Megatron-LM's selective recompute is for all layers, and its full recompute for the first of each chunk.
    megatron: bool,
}

impl Ladder {
    fn of_stages(context: &Context, stage_layers: &[u32], automatic: &[usize]) -> Vec<Ladder> {
        let (all, megatron) = ([context.layout.recompute.len() as u32], context.megatron);
        let counts = if stage_layers.is_empty() { &all[..] } else { stage_layers };
        let mut stages =
            vec![BTreeMap::<_, Vec<_>>::new(); if megatron { 1 } else { context.layout.pp as usize }];
        let places =
            counts.iter().enumerate().flat_map(|(part, &count)| (0..count).map(move |at| (part, at, count)));
        for (layer, (part, at, count)) in
            places.enumerate().filter(|(layer, _)| automatic.binary_search(layer).is_ok())
        {
            // A stage's slots are as large as its longest chunk needs, so that one goes first.
            let (stage, rung) =
                (part % stages.len(), if megatron { (at, 0) } else { (u32::MAX - (count - at), part) });
            stages[stage].entry(rung).or_default().push(layer);
        }
        stages.into_iter().map(|rungs| Ladder { rungs: rungs.into_values().collect(), megatron }).collect()
    }

    /// The steps that end in selective recompute, and those that end in full.
    fn ranges(&self) -> [(usize, usize); 2] {
        match self.rungs.len() {
            0 => [(0, 0); 2],
            count => [(if self.megatron { count } else { 1 }, count), (count + 1, 2 * count)],
        }
    }

    fn climb(&self, steps: usize, layers: &mut [Recompute]) {
        let full = steps.saturating_sub(self.rungs.len());
        for (at, rung) in self.rungs.iter().enumerate() {
            let selective = at < steps && !(self.megatron && full > 0);
            let lighter = if selective { Recompute::Selective } else { Recompute::None };
            rung.iter().for_each(|&layer| layers[layer] = if at < full { Recompute::Full } else { lighter });
        }
    }
}

pub fn check(context: &Context, draft: &Draft) -> Result<(), Error> {
    if holds(context, draft) {
        return Ok(());
    }
    let (stage, arena) = draft.fullest();
    let mut groups = BTreeMap::<_, u64>::new();
    for region in arena.regions.iter().filter(|region| region.offset < arena.bytes()) {
        let group = match region.category {
            Category::Weights
            | Category::Quantized
            | Category::ComputeWeights
            | Category::Gradients
            | Category::Moments => "state",
            Category::Activations => "activations",
            Category::Scratch
            | Category::Gathered
            | Category::Staging
            | Category::Batch
            | Category::Constants
            | Category::Statistics
            | Category::Scales
            | Category::Control
            | Category::Workspace => "the rest",
        };
        *groups.entry(group).or_default() += region.bytes;
    }
    let groups: Vec<_> =
        groups.into_iter().map(|(group, bytes)| format!("{group} {}", human(bytes))).collect();
    Err(Error::DoesNotFit {
        who: if context.layout.pp > 1 { format!("stage {stage}") } else { "the plan".into() },
        gpu: context.gpu.name.clone(),
        arena: arena.bytes(),
        reserve: crate::cost::reserve::reserve_bytes(context.spec, context.layout),
        available: context.gpu.memory_bytes,
        breakdown: groups.join(", "),
        advice: advice::nearest(context)?,
    })
}

pub fn check_host(draft: &Draft, room: u64) -> Result<(), Error> {
    match draft.host_bytes() {
        bytes if bytes > room => Err(Error::Invalid(format!(
            "a rank keeps {} in host memory, of {}; offload less, or give --state bf16 or --optimizer adamw-8bit",
            human(bytes),
            human(room)
        ))),
        _ => Ok(()),
    }
}

pub fn holds(context: &Context, draft: &Draft) -> bool {
    draft
        .fullest()
        .1
        .bytes()
        .saturating_add(crate::cost::reserve::reserve_bytes(context.spec, context.layout))
        <= context.gpu.memory_bytes
}

/// False too for a layout that does not suit the model.
pub fn fits(spec: &Spec, layout: &Layout) -> Result<bool, Error> {
    let Ok(context) = layout::check(spec, layout) else { return Ok(false) };
    match Draft::of(&context, None) {
        Err(Error::Invalid(_)) => Ok(false),
        draft => Ok(holds(&context, &draft?)),
    }
}

/// The first number that passes a test which, once passed, stays so.
pub fn first(
    range: RangeInclusive<u64>,
    passes: impl Fn(u64) -> Result<bool, Error>,
) -> Result<Option<u64>, Error> {
    let (mut low, mut high) = range.into_inner();
    if low > high || !passes(high)? {
        return Ok(None);
    }
    while low < high {
        let middle = low + (high - low) / 2;
        if passes(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(Some(high))
}
