//! The planner's entry points.

use shardwright_plan::{Body, Envelope, Layout, Plan, Sampler};
use shardwright_spec::Spec;

use crate::assemble::draft::{CompileCache, Draft};
use crate::assemble::{fit, link, sampler};
use crate::passes::reach;
use crate::{Context, Error, Overrides, Printed, Report, explain_parts, layout, megatron, passes, search};

/// Plans a training step. The body's CUDA table holds the GPU's figures, and no kernels yet.
pub fn compile(spec: &Spec, overrides: &Overrides) -> Result<Plan, Error> {
    let layout = choose_layout(spec, overrides)?;
    let body = body(spec, &layout, None)?;
    Ok(Plan { envelope: Envelope { spec: shardwright_spec::print_with_library(spec), layout }, body })
}

/// Plans again what an envelope describes, with every choice as it was made.
pub fn compile_envelope(envelope: &Envelope) -> Result<Plan, Error> {
    let spec = shardwright_spec::parse("the plan's spec", &envelope.spec)?;
    Ok(Plan { body: body(&spec, &envelope.layout, None)?, envelope: envelope.clone() })
}

/// An earlier version's envelope, for which this one may plan more memory. If it no longer fits, it takes more recompute; and
/// failing that smaller micro-batches, chunks of tokens or host memory.
pub fn refit(envelope: &Envelope) -> Result<Envelope, Error> {
    let spec = shardwright_spec::parse("the plan's spec", &envelope.spec)?;
    let context = Context { drafting: true, ..layout::check(&spec, &envelope.layout)? };
    let cache = CompileCache::new(&context);
    if fit::holds(&context, &cache.draft(&context, None)?) {
        return Ok(envelope.clone());
    }
    let space = search::Space::around(&spec, &envelope.layout);
    let (layout, draft) = fit::settle(&cache, &context.with(&space.base), &space.automatic)?;
    let layout =
        if fit::holds(&context.with(&layout), &draft) { layout } else { search::choose(&spec, &space)? };
    Ok(Envelope { layout, ..envelope.clone() })
}

/// Plans generation over the arena of an envelope's `body`.
pub fn compile_sampler(envelope: &Envelope, body: &Body) -> Result<Sampler, Error> {
    with_sampler(envelope, |planner| planner.link(body))
}

/// The `Layout::sampler_bytes` with which so many sequences of the plan's full length run at once.
pub fn sampler_bytes(envelope: &Envelope, sequences: u64) -> Result<u64, Error> {
    with_sampler(envelope, |planner| Ok(planner.bytes_for(sequences)))
}

/// The report, with the memory of the plan's sampler if it can have one.
pub fn explain_fully(envelope: &Envelope, body: &Body) -> Report {
    Report {
        generation: compile_sampler(envelope, body).ok().map(|own| own.memory),
        ..explain_parts(envelope, body)
    }
}

fn with_sampler<T>(
    envelope: &Envelope,
    work: impl FnOnce(sampler::Planner) -> Result<T, Error>,
) -> Result<T, Error> {
    let spec = shardwright_spec::parse("the plan's spec", &envelope.spec)?;
    let context = Context { drafting: true, ..layout::check(&spec, &envelope.layout)? };
    work(sampler::Planner::new(&context, &Draft::of(&context, None)?)?)
}

/// The parallel settings that the flags and the spec give, such as `tp 8, sp, dp 4`.
pub fn layout_name(spec: &Spec, overrides: &Overrides) -> Result<String, Error> {
    layout::resolve(spec, overrides).map(|(layout, _)| crate::report::sizes(&layout))
}

/// What each pass makes of each kind of unit, as text.
pub fn print_passes(spec: &Spec, overrides: &Overrides) -> Result<Vec<Printed>, Error> {
    let mut log = Vec::new();
    body(spec, &choose_layout(spec, overrides)?, Some(&mut log))?;
    log.retain(|printed| printed.pass != passes::GRAPHVIZ);
    Ok(log)
}

/// One rank's graph of each kind of unit, forward and backward, in Graphviz's language.
pub fn graphviz(envelope: &Envelope) -> Result<String, Error> {
    let (spec, mut log) = (shardwright_spec::parse("the plan's spec", &envelope.spec)?, Vec::new());
    Draft::of(&layout::check(&spec, &envelope.layout)?, Some(&mut log))?;
    let clusters = log.into_iter().filter(|printed| printed.pass == passes::GRAPHVIZ);
    let clusters: String = clusters.map(|printed| printed.text).collect();
    let style = "node [shape=box, style=filled, fontsize=11]\n  edge [fontsize=8]";
    Ok(format!("digraph plan {{\n  {style}\n{clusters}}}\n"))
}

fn choose_layout(spec: &Spec, overrides: &Overrides) -> Result<Layout, Error> {
    let space = search::Space::of(spec, overrides, false)?;
    if space.is_open() {
        return search::choose(spec, &space);
    }
    let context = Context { megatron: space.megatron, ..layout::check(spec, &space.base)? };
    let (layout, draft) = fit::settle(&CompileCache::new(&context), &context, &space.automatic)?;
    fit::check_host(&draft, space.host_bytes)?;
    if space.megatron {
        megatron::export(spec, &layout)?;
    }
    Ok(layout)
}

fn body(spec: &Spec, layout: &Layout, log: Option<&mut Vec<Printed>>) -> Result<Body, Error> {
    let context = layout::check(spec, layout)?;
    let draft = Draft::of(&context, log)?;
    reach::check(&context, &draft.chain)?;
    fit::check(&context, &draft)?;
    let body = link::link(&context, &draft)?;
    shardwright_plan::verify(&body).map_err(|why| Error::Internal { pass: "link", why: why.to_string() })?;
    Ok(body)
}
