//! A report as one HTML page, with no script and nothing to fetch. The template escapes all that it is given.

use serde_json::{Value, json};
use shardwright_plan::{Layout, Plan, Precision};
use shardwright_spec::{Block, Spec};

use super::text::{recompute_runs, sizes};
use super::{Report, charts, explain, micro_batches, precision_map, times};
use crate::Error;
use crate::base::bytes::human;
use crate::cost::time::{Prices, Timer};
use crate::target::gpu;

const TEMPLATE: &str = include_str!("../../templates/explain.html.tera");
/// A longer step is drawn as one that just fills the pipeline.
const MICRO_BATCHES: u64 = 16;

pub fn html(plan: &Plan) -> Result<String, Error> {
    let (body, layout, report) = (&plan.body, &plan.envelope.layout, explain(plan));
    let (spec, gpu) = (shardwright_spec::parse("the plan's spec", &plan.envelope.spec)?, gpu::of(layout)?);
    let stages = times(body, &Prices::of(&gpu, body)).1;
    let asked = micro_batches(&body.batch, body.mesh.dp);
    let timeline = Timer::default().timeline(body.schedule, &stages, asked, MICRO_BATCHES);
    let (estimate, (sender, traffic)) = (report.estimate, report.busiest_traffic().unzip());
    let percent = |seconds: f64| format!("{:.1}%", 100.0 * seconds / estimate.step_seconds);
    let figures = gpu
        .figures()
        .into_iter()
        .map(|(name, figure)| json!([name, format!("{:.1}", figure.held(1.0)), figure.source()]));
    let traffic = traffic.into_iter().flatten().map(|row| {
        let (each, stream) =
            (human(row.sent_bytes / row.count.max(1)), if row.overlapped { "its own" } else { "compute" });
        json!([
            row.kind,
            row.axes,
            row.link,
            stream,
            count(row.ranks.into()),
            count(row.count),
            each,
            duration(row.seconds)
        ])
    });
    let stage_rows = report.stages.iter().enumerate().map(|(index, stage)| {
        let [compute, exposed, bubble] =
            [stage.compute_seconds, stage.exposed_communication_seconds, stage.bubble_seconds].map(percent);
        json!([
            index,
            stage.layer_text(),
            stage.recomputed_layers,
            stage.slots,
            human(stage.bytes),
            compute,
            exposed,
            bubble
        ])
    });
    let waits = [
        ("exposed communication", estimate.exposed_communication_seconds),
        ("pipeline bubble", estimate.bubble_seconds),
    ];
    let shares = report
        .time
        .iter()
        .map(|kind| (kind.op, kind.seconds))
        .chain(waits)
        .filter(|&(_, seconds)| seconds > 0.0);
    let values = json!({
        "name": spec.model.name, "role": layout.role, "gpu": layout.gpu, "gpus": count(layout.gpus.into()),
        "sizes": sizes(layout), "basis": report.time_basis, "notes": report.notes,
        "headline": [
            ["a step", duration(estimate.step_seconds)],
            ["tokens a second", count(estimate.tokens_per_s as u64)],
            ["MFU", format!("{:.1}%", 100.0 * estimate.mfu)],
            ["exposed communication", percent(estimate.exposed_communication_seconds)],
            ["pipeline bubble", percent(estimate.bubble_seconds)],
            [format!("of {}, on the fullest GPU", human(gpu.memory_bytes)), human(report.peak_bytes)],
        ],
        "facts": facts(&spec, &report),
        "layers": layers(&spec, layout),
        "axes": report.mesh,
        "mesh": charts::mesh(body.mesh, gpu.node_gpus),
        "memory": charts::memory(body, &timeline, gpu.memory_bytes),
        "timeline": charts::timeline(&timeline),
        "shown": timeline.micro_batches, "micro_batches": asked,
        "stages": stage_rows.collect::<Vec<_>>(),
        "shares": shares.map(|(name, seconds)| json!([name, duration(seconds), percent(seconds)])).collect::<Vec<_>>(),
        "sender": sender, "traffic": traffic.collect::<Vec<_>>(),
        "routines": routines(&report),
        "figures": figures.collect::<Vec<_>>(),
    });
    let page =
        tera::Context::from_value(values).and_then(|values| tera::Tera::one_off(TEMPLATE, &values, true));
    page.map_err(|why| Error::Internal { pass: "page", why: format!("{why:?}") })
}

fn facts(spec: &Spec, report: &Report) -> Value {
    let (model, layout) = (&spec.model, &report.layout);
    let lower = |precision: Precision| format!("{precision:?}").to_lowercase();
    json!([
        [
            "Parameters",
            format!("{}, of which {} train", count(report.parameters), count(report.trainable_parameters))
        ],
        [
            "Shape",
            format!(
                "{} layers, hidden size {}, vocabulary {}",
                model.layers.len(),
                count(model.hidden),
                count(model.vocab)
            )
        ],
        [
            "StepTime",
            format!(
                "{} rows of {} tokens, {} at a time",
                count(layout.global_batch),
                count(layout.seq),
                layout.micro_batch
            )
        ],
        ["State", lower(layout.state)],
        ["Recompute", recompute_runs(&layout.recompute)],
    ])
}

/// The precision map: a row for the layers that agree in block and in each module's type.
fn layers(spec: &Spec, layout: &Layout) -> Vec<Value> {
    let (model, heads) = (&spec.model, spec.role(&layout.role).map_or(&[][..], |role| &role.heads));
    let mut rows = Vec::new();
    for place in precision_map(model, &crate::layout::precision(spec, layout), heads) {
        let (types, mut first) = (Vec::from_iter(&place.modules), place.layers.start);
        if place.layers.is_empty() {
            rows.push(json!({ "layers": "the rest", "block": "", "shape": "", "types": types }));
        }
        for run in model.layers[place.layers.clone()].chunk_by(PartialEq::eq) {
            let (block, last) = (model.block(run[0]), first + run.len() - 1);
            let layers = if first == last { first.to_string() } else { format!("{first}-{last}") };
            rows.push(
                json!({ "layers": layers, "block": block.name, "shape": shape(block), "types": types }),
            );
            first = last + 1;
        }
    }
    rows
}

/// As the spec sets it, on one line.
fn shape(block: &Block) -> String {
    let call = &block.part.call;
    let wiring = (call.name != shardwright_spec::library::WIRING).then(|| call.name.clone());
    let parts: Vec<_> =
        wiring.into_iter().chain(call.arguments.iter().map(|part| part.value.to_string())).collect();
    parts.join("; ").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Those that a step calls, the costliest first.
fn routines(report: &Report) -> Vec<Value> {
    let seconds = |routine: &super::RoutineReport| routine.ops.iter().map(|op| op.seconds).sum::<f64>();
    let mut routines: Vec<_> = report.routines.iter().filter(|routine| routine.calls > 0).collect();
    routines.sort_by(|a, b| (seconds(b) * b.calls as f64).total_cmp(&(seconds(a) * a.calls as f64)));
    let rows = routines.into_iter().map(|routine| {
        let ops = routine.ops.iter().map(|op| {
            let rate = if op.flops > 0.0 { format!("{:.0} TFLOP/s", op.flops / op.seconds / 1e12) } else { String::new() };
            json!([op.label, op.op, op.cuda.as_deref().unwrap_or_default(), duration(op.seconds), rate])
        });
        json!({ "name": routine.name, "calls": count(routine.calls), "time": duration(seconds(routine)), "ops": ops.collect::<Vec<_>>() })
    });
    rows.collect()
}

/// Such as `16,384`.
fn count(number: u64) -> String {
    let factors: Vec<_> = number.to_string().chars().collect();
    factors.rchunks(3).rev().map(String::from_iter).collect::<Vec<_>>().join(",")
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}
