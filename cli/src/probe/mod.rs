//! A body of one op over operands with given contents, for kernel tests and benchmarks.

mod recurrent;

use std::sync::Arc;

use float8::{F8E4M3, F8E5M2};
use half::bf16;
use shardwright_driver::Standalone;
use shardwright_plan::*;
use shardwright_runtime::backend::{Backend, DeviceError};

pub use self::recurrent::DeltaShape;

/// Lays out operands. Whatever is given no contents, the gaps between them too, is NaN.
#[derive(Default)]
pub struct Probe {
    operands: Standalone,
    contents: Vec<(u64, Vec<u8>)>,
    draws: u64,
    /// Hopper's, if none.
    capability: Option<u32>,
    pub deterministic: bool,
    /// Whether FP32 operands too hold only BF16's numbers, so that two probes can have the same.
    pub is_coarse: bool,
    /// Whether attention has sinks.
    pub sinks: bool,
    /// `normal` repeats its numbers after so many, which are faster to make.
    pub period: Option<u64>,
}

impl Probe {
    pub fn for_capability(capability: u32) -> Self {
        Probe { capability: Some(capability), ..Probe::default() }
    }

    pub fn blank(&mut self, dtype: DType, rows: u64, cols: u64) -> Tensor {
        self.operands.tensor(dtype, rows, cols)
    }

    pub fn floats(
        &mut self,
        dtype: DType,
        rows: u64,
        cols: u64,
        values: impl Iterator<Item = f32>,
    ) -> Tensor {
        let tensor = self.blank(dtype, rows, cols);
        let values = values.take(tensor.elements() as usize);
        let bytes = match dtype {
            DType::F32 if self.is_coarse => {
                values.flat_map(|value| bf16::from_f32(value).to_f32().to_le_bytes()).collect()
            }
            DType::F32 => values.flat_map(f32::to_le_bytes).collect(),
            DType::Bf16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            DType::E4m3 => values.map(|value| F8E4M3::from_f32(value).to_bits()).collect(),
            DType::E5m2 => values.map(|value| F8E5M2::from_f32(value).to_bits()).collect(),
            DType::I32 => values.flat_map(|value| (value as i32).to_le_bytes()).collect(),
        };
        self.contents.push((tensor.offset, bytes));
        tensor
    }

    /// A batch column of `rows` entries, of which the first are given.
    pub fn column(&mut self, rows: u64, values: &[u32]) -> Tensor {
        let tensor = self.blank(DType::I32, rows, 1);
        self.contents.push((tensor.offset, values.iter().flat_map(|value| value.to_le_bytes()).collect()));
        tensor
    }

    /// Endless numbers of about a normal distribution, new ones at each call.
    pub fn noise(&mut self, std: f32) -> impl Iterator<Item = f32> + use<> {
        self.draws += 1;
        let key = (self.draws as u32).wrapping_mul(0x2545_f491);
        (0..).map(move |index| (rounding_noise(key, index).iter().sum::<u32>() as f32 / 32768.0 - 3.0) * std)
    }

    /// Endless numbers below `limit`.
    pub fn ids(&mut self, limit: u64) -> impl Iterator<Item = u32> + use<> {
        self.noise(1.0)
            .map(move |value| ((u64::from(value.to_bits().wrapping_mul(0x9e37_79b9)) * limit) >> 32) as u32)
    }

    pub fn normal(&mut self, dtype: DType, rows: u64, cols: u64, std: f32) -> Tensor {
        let noise = self.noise(std).take(self.period.map_or(usize::MAX, |period| period as usize));
        self.cycling(dtype, rows, cols, noise)
    }

    /// As `floats`, but `values` start again when they end.
    pub fn cycling(
        &mut self,
        dtype: DType,
        rows: u64,
        cols: u64,
        values: impl Iterator<Item = f32>,
    ) -> Tensor {
        let tensor = self.floats(dtype, rows, cols, values);
        let ((_, bytes), all) =
            (self.contents.last_mut().expect("it has contents"), tensor.extent_bytes() as usize);
        while bytes.len() < all {
            bytes.extend_from_within(..bytes.len().min(all - bytes.len()));
        }
        tensor
    }

    /// The `Position` and `Remaining` columns of documents of these lengths.
    pub fn documents(&mut self, lengths: &[u32]) -> (Tensor, Tensor) {
        let positions: Vec<u32> = lengths.iter().flat_map(|&length| 0..length).collect();
        let remaining: Vec<u32> = lengths.iter().flat_map(|&length| (0..length).rev()).collect();
        let tokens = positions.len() as u64;
        (self.column(tokens, &positions), self.column(tokens, &remaining))
    }

    /// Attention and its gradient over documents of these lengths, with Q, K and V as parts of one matrix.
    pub fn attention(
        &mut self,
        dtype: DType,
        shape: op::AttentionShape,
        lengths: &[u32],
        std: f32,
    ) -> [Op; 2] {
        self.attention_with_values(dtype, shape, shape.head_dim, lengths, std)
    }

    /// The same, where the heads of V have a width of their own.
    pub fn attention_with_values(
        &mut self,
        dtype: DType,
        shape: op::AttentionShape,
        value_dim: u64,
        lengths: &[u32],
        std: f32,
    ) -> [Op; 2] {
        let (positions, remaining) = self.documents(lengths);
        let (n, q_cols, kv_cols) =
            (positions.rows, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim);
        let (v_cols, out_cols) = (shape.kv_heads * value_dim, shape.heads * value_dim);
        let qkv = self.normal(dtype, n, q_cols + kv_cols + v_cols, std);
        let rows = n / u64::from(shape.folded.size);
        let (q, k, v) = (
            qkv.columns(0, q_cols).row_range(0, rows),
            qkv.columns(q_cols, kv_cols),
            qkv.columns(q_cols + kv_cols, v_cols),
        );
        let (out, dy) = (self.blank(dtype, rows, out_cols), self.normal(dtype, rows, out_cols, 1.0));
        let [stats, scratch] = [(); 2].map(|()| self.blank(DType::F32, shape.heads, op::stats_cols(rows)));
        let (dq, dkv) = (self.blank(DType::F32, rows, q_cols), self.blank(dtype, n, kv_cols + v_cols));
        let (dk, dv) = (dkv.columns(0, kv_cols), dkv.columns(kv_cols, v_cols));
        let shares = if dtype == DType::Bf16 { shape.shares(n) } else { 1 };
        let partial_kv = (shares > 1).then(|| self.blank(dtype, n, shares * dkv.cols));
        let sinks = self.sinks.then(|| self.normal(dtype, rows, shape.heads, 2.0));
        let gradient = op::AttentionGrad {
            shape,
            dropout: None,
            positions,
            remaining,
            q,
            k,
            v,
            out,
            stats,
            dy,
            dq,
            dk,
            dv,
            scratch,
            partial_kv,
            pairs: None,
            long: None,
            sinks: sinks.map(|sinks| [sinks, self.blank(dtype, rows, shape.heads)]),
        };
        [
            Op::Attention(op::Attention {
                long: None,
                shape,
                dropout: None,
                positions,
                q,
                k,
                v,
                sinks,
                out,
                stats,
            }),
            Op::AttentionGrad(gradient),
        ]
    }

    /// Gives attention's gradient its room for pairs, in rows of `seq` tokens, if its kernels have a use for that.
    pub fn add_pairs(&mut self, ops: &mut [Op], seq: u64) {
        let Some(Op::AttentionGrad(op)) = ops.last_mut() else { return };
        let shape = op.shape.pairs(op.k.rows, op.v.cols, seq);
        op.pairs = shape.map(|[rows, cols]| self.blank(op.k.dtype, rows, cols));
    }

    /// Gives both passes of attention their room for the library's part, in rows of `seq` tokens.
    pub fn add_long(&mut self, ops: &mut [Op], seq: u64) {
        for op in ops.iter_mut().filter(|op| op::LongAttention::suits(op, seq)) {
            let own = op::LongAttention::of(op, Tensor::dense(BaseId(0), 0, DType::F32, 1, 1), seq);
            if let Op::Attention(op::Attention { long, .. })
            | Op::AttentionGrad(op::AttentionGrad { long, .. }) = &mut *op
            {
                *long = own.map(|own| self.blank(DType::F32, 1, own.bytes / 4));
            }
        }
    }

    /// A head without options over `x` and `weight`, for `(target, place)` pairs in any order.
    pub fn head(
        &mut self,
        x: Tensor,
        weight: Tensor,
        chunk_rows: u64,
        mut pairs: Vec<(u32, u32)>,
    ) -> op::Head {
        pairs.sort();
        let weights = std::iter::repeat(1.0 / pairs.len().max(1) as f32);
        let (targets, places): (Vec<u32>, Vec<u32>) = pairs.into_iter().unzip();
        let [logprobs, losses, correct] =
            [(); 3].map(|()| self.floats(DType::F32, x.rows, 1, std::iter::repeat(0.0)));
        let gradients = op::HeadGradients {
            weights: self.floats(DType::F32, x.rows, 1, weights),
            dx: self.blank(x.dtype, x.rows, x.cols),
            dweight: Some(self.cycling(DType::F32, weight.rows, weight.cols, std::iter::once(0.0))),
            dbias: None,
        };
        op::Head {
            rule: Default::default(),
            depth: 0,
            extras: [None; 4],
            ranks: Span::ONE,
            vocab: weight.rows,
            chunk_rows,
            transform: None,
            loss: None,
            z_loss: 0.0,
            label_smoothing: 0.0,
            x,
            weight,
            bias: None,
            rows: self.column(x.rows, &places),
            targets: self.column(x.rows, &targets),
            logprobs,
            losses,
            correct,
            fp8: None,
            adapter: None,
            scratch: self.blank(
                DType::F32,
                1,
                HeadScratch::bytes(HeadSize {
                    chunk_rows,
                    hidden: x.cols,
                    stored_vocab: weight.rows,
                    ranks: 1,
                    dtype: x.dtype,
                }) / 4,
            ),
            gradients: Some(gradients),
        }
    }

    /// The bytes that hold operands; the library's workspace follows them.
    pub fn bytes(&self) -> u64 {
        self.operands.bytes()
    }

    /// `Program::Forward` runs the ops over `rows` batch rows of `seq` tokens.
    pub fn body(&self, ops: Vec<Op>, rows: u64, seq: u64) -> anyhow::Result<Arc<Body>> {
        self.programs(vec![(Program::Forward, ops)], rows, seq).map(Arc::new)
    }

    pub fn programs(&self, lists: Vec<(Program, Vec<Op>)>, rows: u64, seq: u64) -> anyhow::Result<Body> {
        let (capability, deterministic) = (self.capability.unwrap_or(90), self.deterministic);
        Ok(self.operands.body(
            lists,
            rows,
            seq,
            cuda::Table { capability, deterministic, ..Default::default() },
        )?)
    }

    pub fn load(&self, backend: &mut dyn Backend) -> Result<(), DeviceError> {
        backend.fill(0, self.bytes(), 0xff)?;
        self.contents.iter().try_for_each(|(offset, bytes)| backend.write(*offset, bytes))
    }
}

/// A tensor's elements, out of an image of the arena that starts at `start`.
pub fn values(image: &[u8], start: u64, tensor: &Tensor) -> Vec<f32> {
    let size = tensor.dtype.bytes();
    let row = |row: u64| {
        &image[(tensor.offset - start + row * tensor.stride * size) as usize..]
            [..(tensor.cols * size) as usize]
    };
    let value = |bytes: &[u8]| match tensor.dtype {
        DType::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        DType::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        DType::E4m3 => F8E4M3::from_bits(bytes[0]).to_f32(),
        DType::E5m2 => F8E5M2::from_bits(bytes[0]).to_f32(),
        DType::I32 => i32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as f32,
    };
    (0..tensor.rows).flat_map(|index| row(index).chunks_exact(size as usize).map(value)).collect()
}

/// The L2 norm of the difference over that of `expected`; zero if they are equal.
pub fn relative_error(got: &[f32], expected: &[f32]) -> f64 {
    let norm = |values: &mut dyn Iterator<Item = f32>| {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    };
    let difference = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
    if difference == 0.0 { 0.0 } else { difference / norm(&mut expected.iter().copied()) }
}
