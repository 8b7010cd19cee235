//! A step's figures, which `explain` and `search` both give.

use serde::Serialize;
use shardwright_plan::{Batch, Layout};
use shardwright_spec::{Head, ParameterKind, Spec};

use crate::cost::time::StepTime;
use crate::target::gpu::Gpu;

/// The three parts of `step_seconds` are means over the stages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Estimate {
    pub step_seconds: f64,
    pub tokens_per_s: f64,
    /// The model's FLOPs, as a share of what the GPUs' BF16 peak would do in the step.
    pub mfu: f64,
    /// Recompute included.
    pub compute_seconds: f64,
    pub exposed_communication_seconds: f64,
    /// Waiting for other stages, and for transfers from them.
    pub bubble_seconds: f64,
}

impl Estimate {
    pub(crate) fn of(step: &StepTime, layout: &Layout, gpu: &Gpu, token_flops: f64) -> Self {
        let (mean, tokens_per_s) =
            (step.mean(), layout.global_batch as f64 * layout.seq as f64 / step.seconds);
        Estimate {
            step_seconds: step.seconds,
            tokens_per_s,
            mfu: tokens_per_s * token_flops / (f64::from(layout.gpus) * 1e12 * gpu.bf16_peak_tflops),
            compute_seconds: mean.compute,
            exposed_communication_seconds: mean.communication,
            bubble_seconds: if step.stages.len() > 1 { (step.seconds - mean.total()).max(0.0) } else { 0.0 },
        }
    }
}

/// Of each data-parallel rank, in a step of `global_batch` rows.
pub fn micro_batches(batch: &Batch, dp: u32) -> u64 {
    batch.global_batch.div_ceil(batch.micro_batch.saturating_mul(dp.into())).max(1)
}

/// What a token needs whatever the layout: the products with the matrices that it meets, causal attention's two, and
/// those of their gradients that training takes. Nothing is counted twice for being computed twice.
pub fn token_flops(spec: &Spec, layout: &Layout) -> f64 {
    let Some(role) = spec.role(&layout.role) else { return 0.0 };
    let model = &spec.model;
    let mtp = model.mtp.filter(|_| role.heads.contains(&Head::Mtp));
    let (mut flops, mut trains_below, mut embedding_trains) = (0.0, false, false);
    let output_passes = 1.0 + mtp.map_or(0.0, |mtp| mtp.depth as f64);
    for parameter in model.parameters_with(&role.heads) {
        let trains = role.trains() && !spec.treatment(&parameter).frozen;
        let block = parameter.block(model);
        let uses = match (parameter.shape.len(), block.and_then(|block| block.mixture())) {
            (3, Some(moe)) => moe.top_k as f64 / moe.experts as f64,
            _ if parameter.name == "lm.weight" => output_passes,
            _ => 1.0,
        };
        if matches!(parameter.kind, ParameterKind::Matrix | ParameterKind::Adapter) {
            let products = f64::from(1 + u8::from(trains_below) + u8::from(trains));
            flops += 2.0 * products * uses * parameter.elements().unwrap_or(u64::MAX) as f64;
        }
        let is_next = |(_, next): &(_, &str)| parameter.local_name().strip_suffix(".weight") == Some(next);
        for (attention, _) in block.into_iter().flat_map(|block| block.layer().cores()).filter(is_next) {
            let widths = attention.head_dim + attention.value_dim;
            let pairs =
                crate::cost::op::mean_keys(attention.scores.window, layout.seq) * attention.heads as f64;
            flops += 2.0 * pairs * widths as f64 * if trains_below { 3.0 } else { 1.0 };
        }
        embedding_trains |= trains && parameter.name == crate::model::units::EMBEDDING_WEIGHT;
        trains_below |= trains;
    }
    if model.lm_head.tied && role.heads.contains(&Head::Lm) {
        let products = f64::from(1 + u8::from(trains_below) + u8::from(embedding_trains));
        flops += 2.0 * products * output_passes * model.vocab as f64 * model.hidden as f64;
    }
    flops
}
