//! The page's drawings, as coordinates for its template. None grows with the number of ranks.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardwright_plan::{Body, Category, Mesh, Program, Work};

use super::page::duration;
use crate::base::bytes::human;
use crate::cost::time::{Event, Timeline};

const WIDTH: f64 = 1000.0;
const MEMORY_HEIGHT: f64 = 240.0;
/// Of all stages together, unless that leaves each too little.
const TIMELINE_HEIGHT: f64 = 420.0;
const SHOWN_NODE_GPUS: u32 = 16;

/// The first two nodes and the last, with each GPU's coordinates.
pub fn mesh(mesh: Mesh, node_gpus: u32) -> Value {
    let ranks = mesh.world().size;
    let nodes = ranks.div_ceil(node_gpus);
    let mut shown = vec![0, 1.min(nodes - 1), nodes - 1];
    shown.dedup();
    let axes = [("tp", mesh.tensor()), ("cp", mesh.context()), ("dp", mesh.data()), ("pp", mesh.pipeline())];
    let gpu = |rank: u32| {
        let places = axes.iter().filter(|(_, span)| !span.is_one());
        json!({ "rank": rank, "places": places.map(|(name, span)| format!("{name} {}", span.index(rank))).collect::<Vec<_>>() })
    };
    let node = |node: u32| {
        let all = node * node_gpus..ranks.min((node * node_gpus).saturating_add(node_gpus));
        let gpus: Vec<_> = all.clone().take(SHOWN_NODE_GPUS as usize).map(gpu).collect();
        json!({ "index": node, "more": all.len() - gpus.len(), "gpus": gpus })
    };
    json!({ "count": nodes, "nodes": shown.into_iter().map(node).collect::<Vec<_>>() })
}

fn ticks(seconds: f64) -> Vec<Value> {
    let tick = |at: u32| json!({ "x": WIDTH * f64::from(at) / 4.0, "text": if at == 0 { "0".into() } else { duration(seconds * f64::from(at) / 4.0) } });
    (0..=4).map(tick).collect()
}

/// A path for each kind of program, which is far smaller than an element for each run.
pub fn timeline(timeline: &Timeline) -> Value {
    let row = (TIMELINE_HEIGHT / timeline.stages.len() as f64).clamp(4.0, 28.0).floor();
    let mut paths = BTreeMap::<_, String>::new();
    for (stage, events) in timeline.stages.iter().enumerate() {
        for &Event { action, start, end } in events.iter().filter(|event| event.end > event.start) {
            let Work::Run(program) = action.work else { continue };
            let class = match program {
                Program::Forward | Program::Score => "forward",
                Program::Backward | Program::LastBackward | Program::InputGradient => "backward",
                Program::WeightGradient | Program::LastWeightGradient => "weight",
                Program::Prepare | Program::Reduce | Program::Update | Program::Decode => "update",
            };
            let [x, width] = [start, end - start].map(|seconds| WIDTH * seconds / timeline.seconds);
            let (width, height) = (if width > 4.0 { width - 0.8 } else { width }, (0.85 * row).floor());
            *paths.entry((class, action.chunk % 2 == 1)).or_default() +=
                &format!("M{x:.2} {}h{width:.2}v{height}h-{width:.2}z", row * stage as f64);
        }
    }
    let every = (14.0 / row).ceil() as usize;
    let labels = (0..timeline.stages.len())
        .step_by(every)
        .map(|stage| json!({ "stage": stage, "y": row * (stage as f64 + 0.43) + 4.0 }));
    let paths = paths.into_iter().map(|((class, odd), d)| json!({ "class": class, "odd": odd, "d": d }));
    json!({
        "height": row * timeline.stages.len() as f64, "paths": paths.collect::<Vec<_>>(),
        "labels": labels.collect::<Vec<_>>(), "ticks": ticks(timeline.seconds),
    })
}

/// The fullest stage's arena, stacked by category. A slot's activations are drawn as growing evenly through its
/// forward pass, and shrinking through its last program.
pub fn memory(body: &Body, timeline: &Timeline, gpu_bytes: u64) -> Value {
    let stages = body.stages.iter().enumerate().rev();
    let (index, stage) = stages.max_by_key(|(_, stage)| stage.arena_bytes).expect("a plan has a stage");
    let top = gpu_bytes.min(stage.arena_bytes.saturating_mul(4)).max(stage.arena_bytes) as f64;
    let y = |bytes: f64| MEMORY_HEIGHT * (1.0 - bytes / top);
    let mut parts = super::memory(stage, false);
    parts.sort_by_key(|part| part.category == Category::Activations);
    let (mut below, mut bands, mut live) = (0.0, Vec::new(), String::new());
    for part in parts {
        let bytes = part.bytes as f64;
        if part.category == Category::Activations {
            let (mut held, slot) = (0.0, bytes / f64::from(stage.slots));
            live = format!("M0 {:.1}", y(below));
            for event in &timeline.stages[index] {
                let change = match event.action.work {
                    Work::Run(Program::Forward) => slot,
                    Work::Run(Program::Backward | Program::LastBackward) => -slot,
                    Work::Run(Program::WeightGradient | Program::LastWeightGradient) => -slot,
                    _ => continue,
                };
                for (seconds, bytes) in [(event.start, held), (event.end, held + change)] {
                    live += &format!("L{:.1} {:.1}", WIDTH * seconds / timeline.seconds, y(below + bytes));
                }
                held += change;
            }
            live += "z";
        }
        let class = match part.category {
            Category::Batch | Category::Constants | Category::Control | Category::Workspace => json!("other"),
            Category::Staging => json!(Category::Gathered),
            category => json!(category),
        };
        let (name, size, height) =
            (part.category.to_string(), human(part.bytes), y(below) - y(below + bytes));
        below += bytes;
        bands.push(json!({ "class": class, "name": name, "size": size, "y": y(below), "height": height }));
    }
    let levels = [0.0, 0.5, 1.0].map(|share| json!({ "y": y(share * top), "text": if share == 0.0 { "0".into() } else { human((share * top) as u64) } }));
    json!({
        "stage": index, "bands": bands, "live": live, "levels": levels, "height": MEMORY_HEIGHT,
        "ticks": ticks(timeline.seconds), "reserve": human(body.cuda.reserve_bytes),
    })
}
