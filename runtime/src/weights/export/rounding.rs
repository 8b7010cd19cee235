//! Rounds tuned weights to a 16-bit type without undoing the tuning.
//!
//! The source's weights lie exactly on that type's values, and a short run moves most by under half the gap to the next.
//! The nearest value is then the old one, so rounding to it would take much of the run back.

use half::{bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;

use crate::base::random::Key;

/// Takes each value to one of its two neighbours in `dtype`, with odds that keep its mean. The choice depends only on the
/// tensor's name and the index. What the type holds exactly, or cannot hold, stays as it is.
pub(crate) fn round_unbiased(values: &mut [f32], dtype: Dtype, name: &str) {
    type Conversions = (fn(f32) -> u16, fn(u16) -> f32);
    let (narrow, widen): Conversions = match dtype {
        Dtype::BF16 => (|x| bf16::from_f32(x).to_bits(), |bits| bf16::from_bits(bits).to_f32()),
        Dtype::F16 => (|x| f16::from_f32(x).to_bits(), |bits| f16::from_bits(bits).to_f32()),
        _ => return,
    };
    let key = Key::new(0, name);
    values.par_iter_mut().enumerate().for_each(|(at, value)| {
        let bits = narrow(*value);
        let near = widen(bits);
        if near.is_finite() && near != *value {
            let far = widen(if value.abs() > near.abs() { bits + 1 } else { bits - 1 });
            let draw = (key.bits(at as u64) >> 40) as f32 / (1 << 24) as f32;
            *value = if draw < (*value - near) / (far - near) { far } else { near };
        }
    });
}
