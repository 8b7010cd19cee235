//! The parts of a report that concern several ranks: the mesh's axes, and the pipeline's stages.

use std::ops::Range;

use serde::Serialize;
use shardwright_plan::{Body, Group, Layout, Recompute, Span};

use crate::cost::time::StepTime;
use crate::target::nodes::{Reach, reach};

#[derive(Clone, Debug, Serialize)]
pub struct Axis {
    pub name: &'static str,
    pub size: u32,
    /// How far apart its neighbouring ranks are.
    pub stride: u32,
    /// The nodes that one of its groups spans.
    pub nodes: u32,
    /// The same in words.
    pub place: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct StageReport {
    /// Of each chunk.
    pub layers: Vec<Range<u32>>,
    pub recomputed_layers: usize,
    pub bytes: u64,
    /// The most that it holds at once, each of one chunk of a micro-batch.
    pub slots: u32,
    pub compute_seconds: f64,
    pub exposed_communication_seconds: f64,
    pub bubble_seconds: f64,
}

/// Those with several ranks. The experts' two divide a stage's ranks in another way.
pub fn axes(body: &Body, layout: &Layout, node_gpus: Option<u32>) -> Vec<Axis> {
    let mesh = body.mesh;
    let spans = [
        ("tp", mesh.tensor()),
        ("cp", mesh.context()),
        ("dp", mesh.data()),
        ("pp", mesh.pipeline()),
        ("etp", Span::new(1, layout.etp)),
        ("ep", Span::new(layout.etp, layout.ep)),
    ];
    let axis = |(name, group): (_, Group)| {
        let Reach { local, nodes } = reach(&group, mesh.ranks(), node_gpus.unwrap_or(1));
        let place = match (local, nodes) {
            _ if node_gpus.is_none() => "on nodes of an unknown size".into(),
            (_, 1) => "inside a node".into(),
            (1, _) => "over the network".into(),
            _ => format!("over the network, {local} in each of {nodes} nodes"),
        };
        Some(Axis { name, size: group.size(), stride: group.0.first()?.stride, nodes, place })
    };
    spans.into_iter().map(|(name, span)| (name, span.into())).filter_map(axis).collect()
}

pub fn stages(body: &Body, layout: &Layout, step: &StepTime) -> Vec<StageReport> {
    let all = [layout.recompute.len() as u32];
    let counts = if layout.stage_layers.is_empty() { &all[..] } else { &layout.stage_layers };
    let parts: Vec<_> = (counts.iter())
        .scan(0u32, |end, &count| Some(std::mem::replace(end, end.saturating_add(count))..*end))
        .collect();
    let stages = body.stages.iter().enumerate().map(|(index, stage)| {
        let layers: Vec<_> = parts.iter().skip(index).step_by(body.stages.len()).cloned().collect();
        let own = layers.iter().filter_map(|run| layout.recompute.get(run.start as usize..run.end as usize));
        let spent = step.stages.get(index).copied().unwrap_or_default();
        StageReport {
            recomputed_layers: own.flatten().filter(|&&layer| layer != Recompute::None).count(),
            layers,
            bytes: stage.arena_bytes,
            slots: stage.slots,
            compute_seconds: spent.compute,
            exposed_communication_seconds: spent.communication,
            bubble_seconds: if body.stages.len() > 1 { (step.seconds - spent.total()).max(0.0) } else { 0.0 },
        }
    });
    stages.collect()
}

impl StageReport {
    /// Such as `0-3, 16`.
    pub fn layer_text(&self) -> String {
        let runs = self.layers.iter().map(|run| match run.len() {
            0 => "none".into(),
            1 => run.start.to_string(),
            _ => format!("{}-{}", run.start, run.end - 1),
        });
        runs.collect::<Vec<_>>().join(", ")
    }
}
