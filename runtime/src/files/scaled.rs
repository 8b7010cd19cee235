//! A model's tensor as numbers, where the file may hold it as E4M3 with a scale for each block of 128 x 128.

use float8::F8E4M3;
use safetensors::Dtype;

use super::tensors::{StoredTensor, TensorFiles};

const BLOCK: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Weight<'a> {
    pub(crate) stored: StoredTensor<'a>,
    scales: Option<StoredTensor<'a>>,
}

fn scales_name(name: &str) -> String {
    format!("{name}_scale_inv")
}

impl<'a> Weight<'a> {
    pub(crate) fn find(files: &'a TensorFiles, name: &str) -> Option<Self> {
        let stored = files.get(name)?;
        let scales = files.get(&scales_name(name)).filter(|_| stored.dtype == Dtype::F8_E4M3);
        Some(Self { stored, scales })
    }

    /// The file's tensors that it is made of.
    pub(crate) fn names(&self, name: &str) -> impl Iterator<Item = String> + use<> {
        [name.into()].into_iter().chain(self.scales.map(|_| scales_name(name)))
    }

    /// What keeps it from being read as a tensor of `shape`.
    pub(crate) fn fault(&self, name: &str, shape: &[usize]) -> Option<String> {
        match (self.stored.dtype, self.scales, shape) {
            (Dtype::F8_E4M3, None, _) => {
                Some(format!("`{name}` is FP8, and `{}` is missing", scales_name(name)))
            }
            (_, Some(scales), &[rows, cols]) if self.stored.shape == shape => {
                scales.fault(&scales_name(name), &[rows.div_ceil(BLOCK), cols.div_ceil(BLOCK)])
            }
            _ => self.stored.fault(name, shape),
        }
    }

    /// Fills `out` with the elements from `first` on.
    pub(crate) fn read(&self, mut first: usize, mut out: &mut [f32]) {
        let Some(scales) = self.scales else { return self.stored.read(first, out) };
        let cols = self.stored.shape[1];
        while !out.is_empty() {
            let (row, col, mut scale) = (first / cols, first % cols, [0.0]);
            scales.read(row / BLOCK * scales.shape[1] + col / BLOCK, &mut scale);
            let (run, rest) = out.split_at_mut(out.len().min(BLOCK - col % BLOCK).min(cols - col));
            for (x, &bits) in run.iter_mut().zip(&self.stored.bytes[first..]) {
                *x = F8E4M3::from_bits(bits).to_f32() * scale[0];
            }
            (first, out) = (first + run.len(), rest);
        }
    }
}
