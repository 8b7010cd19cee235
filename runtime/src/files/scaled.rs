//! A model's tensor as numbers, where the files may hold it quantised: as E4M3 with scales, or as MXFP4.

use float8::F8E4M3;
use safetensors::Dtype;

use super::tensors::{StoredTensor, TensorFiles};

const BLOCK: usize = 128;
/// The elements that share one of MXFP4's exponents, two to a byte.
const MX_RUN: usize = 32;
const MX_VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// After a weight's name. Both multiply, despite the first's name.
const FP8_SCALES: [&str; 2] = ["_scale_inv", "_scale"];
const MX_PARTS: [&str; 2] = ["_blocks", "_scales"];

#[derive(Clone, Copy)]
pub(crate) struct Weight<'a> {
    pub(crate) stored: StoredTensor<'a>,
    encoding: Encoding<'a>,
}

#[derive(Clone, Copy)]
enum Encoding<'a> {
    Plain,
    /// With the ending of their name: a scale for each block, each row, or the whole.
    Fp8(&'static str, StoredTensor<'a>),
    /// With the exponents. `[experts, out, in]`, which is the transpose of the same weight's plain form.
    Mxfp4(StoredTensor<'a>),
}

impl<'a> Weight<'a> {
    pub(crate) fn find(files: &'a TensorFiles, name: &str) -> Option<Self> {
        let part = |ending: &str| files.get(&format!("{name}{ending}"));
        let Some(stored) = files.get(name) else {
            return Some(Self { stored: part(MX_PARTS[0])?, encoding: Encoding::Mxfp4(part(MX_PARTS[1])?) });
        };
        let scaled = FP8_SCALES.into_iter().find_map(|ending| Some(Encoding::Fp8(ending, part(ending)?)));
        Some(Self {
            stored,
            encoding: scaled.filter(|_| stored.dtype == Dtype::F8_E4M3).unwrap_or(Encoding::Plain),
        })
    }

    /// The file's tensors that it is made of, or that only serve to run it quantised.
    pub(crate) fn names(&self, name: &str) -> Vec<String> {
        match self.encoding {
            Encoding::Plain => vec![name.into()],
            Encoding::Fp8(ending, _) => {
                let of_inputs = ["activation_scale", "input_scale_ub"]
                    .map(|leaf| format!("{}{leaf}", name.trim_end_matches("weight")));
                [name.into(), format!("{name}{ending}")].into_iter().chain(of_inputs).collect()
            }
            Encoding::Mxfp4(_) => MX_PARTS.map(|ending| format!("{name}{ending}")).into(),
        }
    }

    /// Whether `read` gives each matrix transposed.
    pub(crate) fn is_turned(&self) -> bool {
        matches!(self.encoding, Encoding::Mxfp4(_))
    }

    /// What keeps it from being read as a tensor of `shape`.
    pub(crate) fn fault(&self, name: &str, shape: &[usize]) -> Option<String> {
        match (self.encoding, shape) {
            (Encoding::Plain, _) if self.stored.dtype == Dtype::F8_E4M3 => {
                Some(format!("`{name}` is FP8, and `{name}{}` is missing", FP8_SCALES[0]))
            }
            (Encoding::Fp8(ending, scales), &[rows, cols]) if self.stored.shape == shape => {
                let blocks = [rows.div_ceil(BLOCK), cols.div_ceil(BLOCK)];
                let is_other = scales.shape == [rows, 1]
                    || scales.shape.iter().all(|&size| size == 1) && scales.shape.len() < 2;
                scales.fault(&format!("{name}{ending}"), if is_other { scales.shape } else { &blocks })
            }
            (Encoding::Mxfp4(exponents), _) => {
                let runs = if let &[experts, inputs, outputs] = shape {
                    vec![experts, outputs, inputs / MX_RUN]
                } else {
                    Vec::new()
                };
                let fits = [self.stored.dtype, exponents.dtype] == [Dtype::U8; 2]
                    && exponents.shape == runs
                    && self.stored.shape == [&runs[..], &[MX_RUN / 2]].concat()
                    && 2 * self.stored.bytes.len() == shape.iter().product::<usize>();
                (!fits).then(|| {
                    format!(
                        "`{name}{}` and its scales are not MXFP4 of {shape:?}, which the plan needs",
                        MX_PARTS[0]
                    )
                })
            }
            _ => self.stored.fault(name, shape),
        }
    }

    /// Fills `out` with the elements from `first` on.
    pub(crate) fn read(&self, mut first: usize, mut out: &mut [f32]) {
        let scales = match self.encoding {
            Encoding::Plain => return self.stored.read(first, out),
            Encoding::Fp8(_, scales) => scales,
            Encoding::Mxfp4(exponents) => {
                for (at, x) in (first..).zip(out) {
                    let bits = self.stored.bytes[at / 2] >> (at % 2 * 4);
                    let size = libm::ldexpf(
                        MX_VALUES[usize::from(bits & 7)],
                        i32::from(exponents.bytes[at / MX_RUN]) - 127,
                    );
                    *x = if bits & 8 == 0 { size } else { -size };
                }
                return;
            }
        };
        let (rows, cols) = (self.stored.shape[0], self.stored.shape[1]);
        let (height, width, across) = match *scales.shape {
            [down, 1] if down == rows => (1, cols, 1),
            [_, across] => (BLOCK, BLOCK, across),
            _ => (rows, cols, 1),
        };
        while !out.is_empty() {
            let (row, col, mut scale) = (first / cols, first % cols, [0.0]);
            scales.read(row / height * across + col / width, &mut scale);
            let (run, rest) = out.split_at_mut(out.len().min(width - col % width).min(cols - col));
            for (x, &bits) in run.iter_mut().zip(&self.stored.bytes[first..]) {
                *x = F8E4M3::from_bits(bits).to_f32() * scale[0];
            }
            (first, out) = (first + run.len(), rest);
        }
    }
}
