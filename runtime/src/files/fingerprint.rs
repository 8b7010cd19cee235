//! Tells one model's weights from another's of the same shapes, without reading them whole.
//!
//! Fine-tuning moves nearly every number of a tensor that it trains, so a few runs of each tensor show it. Checkpoints
//! store fingerprints, so the rule must never change. It does not depend on how tensors are divided among files.

use rayon::prelude::*;
use safetensors::Dtype;
use sha2::{Digest, Sha256};

use super::tensors::{StoredTensor, TensorFiles};

/// Shared equally among the tensors, each of which gets at least one run.
const SAMPLE_BYTES: usize = 1 << 23;
const RUN_BYTES: usize = 1 << 12;

impl TensorFiles {
    fn all(&self) -> Vec<(&str, StoredTensor<'_>)> {
        self.names().filter_map(|name| Some((name, self.get(name)?))).collect()
    }

    pub(crate) fn fingerprint(&self) -> String {
        let tensors = self.all();
        let runs = (SAMPLE_BYTES / RUN_BYTES / tensors.len().max(1)).max(1);
        let digest = |(name, StoredTensor { shape, bytes, .. }): &(&str, StoredTensor)| {
            let mut hasher = Sha256::new_with_prefix(name);
            shape.iter().for_each(|&size| hasher.update((size as u64).to_le_bytes()));
            let stride = bytes.len().div_ceil(runs).max(RUN_BYTES);
            bytes.chunks(stride).for_each(|part| hasher.update(&part[..part.len().min(RUN_BYTES)]));
            hasher.finalize()
        };
        let digests: Vec<_> = tensors.par_iter().map(digest).collect();
        format!("{:.32x}", digests.iter().fold(Sha256::new(), Sha256::chain_update).finalize())
    }

    /// The type of most of the numbers. FP8 counts as BF16, which such models compute in.
    pub(crate) fn main_dtype(&self) -> Dtype {
        let tensors = self.all();
        let count = |dtype: &Dtype| -> usize {
            let of_type = |found: Dtype| found == *dtype || (found, *dtype) == (Dtype::F8_E4M3, Dtype::BF16);
            let chosen = tensors.iter().filter(|(_, tensor)| of_type(tensor.dtype));
            chosen.map(|(_, tensor)| tensor.shape.iter().product::<usize>()).sum()
        };
        [Dtype::F16, Dtype::BF16, Dtype::F32].into_iter().max_by_key(count).unwrap_or(Dtype::F32)
    }
}
