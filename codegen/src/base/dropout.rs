//! What a kernel needs for a mask of dropout: the constants and the last arguments that `dropout.cuh` names.

use serde_json::{Value, json};
use shardwright_plan::cuda::Arg;
use shardwright_plan::op::{DROPOUT_STEP, Mask};

use crate::base::kernels::{float, index, pointer};

/// False without a mask.
pub fn constants(mask: Option<&Mask>) -> Value {
    mask.map_or(false.into(), |mask| {
        let [slow, fast] = mask.ranks.map(|ranks| ranks.size);
        json!({
            "threshold": mask.threshold(), "gain": float(mask.gain()), "site": mask.site, "step": DROPOUT_STEP,
            "slow_ranks": slow, "fast_ranks": fast,
        })
    })
}

pub fn arguments(mask: Option<&Mask>) -> impl Iterator<Item = Arg> {
    mask.into_iter().flat_map(|mask| {
        [pointer(&mask.noise), pointer(&mask.key)].into_iter().chain(mask.ranks.into_iter().flat_map(index))
    })
}
