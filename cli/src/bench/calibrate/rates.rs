//! A profile's rates, each from one bare kernel under load.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use shardwright_plan::DType::{Bf16, E4m3, F32};
use shardwright_plan::op::{AttentionShape, Matmul, Scales, Scaling};
use shardwright_plan::{Body, Op, Program};
use shardwright_planner::Shape;
use shardwright_planner::gpu::{Figure, Gpu};
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cuda::CudaBackend;

use crate::probe::Probe;

/// Far more than any cache holds.
const COPY_BYTES: u64 = 1 << 29;
const PLAIN_ATTENTION: Shape = Shape::Attention {
    gradient: false,
    queries: 4096,
    keys: 2048,
    heads: 16,
    head_dim: 128,
    value_dim: None,
};
/// Copies of an op in one graph, so that starting the graph counts for little.
const REPEATS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// Attention is in BF16, and its gradient comes after its forward pass.
    Kernel(Shape),
    /// In FP32, which never uses tensor cores.
    PlainAttention,
    /// Of so many bytes.
    Copy(u64),
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Work::Kernel(Shape::Attention { gradient, head_dim, .. }) => {
                write!(f, "attention{}, heads of {head_dim}", if gradient { " and its gradient" } else { "" })
            }
            Work::Kernel(Shape::Gemm { element_bytes, .. }) => {
                write!(f, "a GEMM of {} bits", 8 * element_bytes)
            }
            Work::Kernel(shape) => write!(f, "{shape:?}"),
            Work::PlainAttention => write!(f, "attention without tensor cores"),
            Work::Copy(bytes) => write!(f, "a copy of {bytes} bytes"),
        }
    }
}

/// `gpu` with the rates that `seconds` measures.
pub fn profile(mut gpu: Gpu, mut seconds: impl FnMut(Work) -> Result<f64>) -> Result<Gpu> {
    let rounded = |value: f64| Figure::Measured((1e2 * value).round() / 1e2);
    let rate = |shape: Shape, seconds: f64| rounded(shape.flops() / seconds / 1e12);
    let mut gemm =
        |bytes| seconds(Work::Kernel(Shape::square(bytes))).map(|took| rate(Shape::square(bytes), took));
    (gpu.bf16_gemm_tflops, gpu.fp32_gemm_tflops) = (gemm(2)?, gemm(4)?);
    gpu.fp8_gemm_tflops = gpu.fp8_gemm_tflops.filter(|_| gpu.target().fp8).map(|_| gemm(1)).transpose()?;
    gpu.memory_gb_per_s = rounded(2.0 * COPY_BYTES as f64 / seconds(Work::Copy(COPY_BYTES))? / 1e9);
    gpu.launch_us = rounded(1e6 * seconds(Work::Copy(256))?);
    gpu.plain_attention_tflops = rate(PLAIN_ATTENTION, seconds(Work::PlainAttention)?);

    // These are the rates of Hopper's kernels. Another card's `mma` kernels are sampled like any other.
    if gpu.target().wgmma {
        let mut attention = |head_dim| {
            let [forward, gradient] = [false, true].map(|gradient| Shape::attention(head_dim, gradient));
            let (alone, both) = (seconds(Work::Kernel(forward))?, seconds(Work::Kernel(gradient))?);
            ensure!(
                both > alone,
                "the GPU's speed changed while it was measured; is something else using it?"
            );
            Ok((rate(forward, alone), rate(gradient, both - alone)))
        };
        (gpu.attention_64_tflops, gpu.attention_grad_64_tflops) = attention(64)?;
        (gpu.attention_128_tflops, gpu.attention_grad_128_tflops) = attention(128)?;
    }
    Ok(Gpu::parse(&gpu.text())?)
}

/// The ops, and the rows and the length of their batch. Operands are random, since a GPU draws less power on zeros, and
/// then runs faster.
fn ops(probe: &mut Probe, work: Work) -> (Vec<Op>, u64, u64) {
    let (shape, attention_type) = match work {
        Work::Kernel(shape) => (shape, Bf16),
        Work::PlainAttention => (PLAIN_ATTENTION, F32),
        Work::Copy(bytes) => {
            let cols = (bytes / 4).min(4096);
            let (x, out) =
                (probe.normal(F32, bytes / 4 / cols, cols, 1.0), probe.blank(F32, bytes / 4 / cols, cols));
            return (vec![Op::Copy { x, out }], 1, 1);
        }
    };
    match shape {
        Shape::Gemm { element_bytes, m, n, k } => {
            let (dtype, out_type) = match element_bytes {
                1 => (E4m3, Bf16),
                2 => (Bf16, Bf16),
                _ => (F32, F32),
            };
            let [a_factors, b_factors] = [(); 2].map(|()| probe.floats(F32, 1, 1, std::iter::once(1.0)));
            let scales =
                Scales { scalings: [Scaling::Tensor; 2], fast: true, a_factors, b_factors, packed: None };
            let (a, b, out) =
                (probe.normal(dtype, m, k, 1.0), probe.normal(dtype, n, k, 1.0), probe.blank(out_type, m, n));
            let matmul = Matmul {
                a,
                b,
                transpose_a: false,
                transpose_b: true,
                bias: None,
                addend: None,
                scales: (dtype == E4m3).then_some(scales),
                accumulate: false,
                out,
            };
            (vec![Op::Matmul(matmul)], 1, m)
        }
        Shape::Attention { gradient, queries, keys, heads, head_dim, .. } => {
            let (scale, rows) = ((head_dim as f32).powf(-0.5), queries / keys);
            let shape = AttentionShape {
                heads,
                kv_heads: heads / 2,
                head_dim,
                scale,
                window: None,
                cap: None,
                folded: Default::default(),
            };
            let both = probe.attention(attention_type, shape, &vec![keys as u32; rows as usize], 1.0);
            (both[..1 + usize::from(gradient)].to_vec(), rows, keys)
        }
        Shape::Head { .. } | Shape::Experts { .. } | Shape::Stream { .. } => {
            unreachable!("steps measure these")
        }
    }
}

fn body(work: Work, capability: u32, repeats: usize) -> Result<(Probe, Arc<Body>)> {
    let mut probe = Probe::for_capability(capability);
    probe.period = Some(1_000_003);
    let (ops, rows, seq) = ops(&mut probe, work);
    let body = probe.body(vec![ops; repeats].concat(), rows, seq)?;
    Ok((probe, body))
}

/// Those whose kernels take long to compile.
pub fn attention_bodies(capability: u32) -> Result<Vec<Arc<Body>>> {
    let of = |head_dim| Ok(body(Work::Kernel(Shape::attention(head_dim, true)), capability, 1)?.1);
    [64, 128].into_iter().filter(|_| shardwright_plan::Target::of(capability).wgmma).map(of).collect()
}

fn open(work: Work, capability: u32, repeats: usize) -> Result<CudaBackend> {
    let (probe, body) = body(work, capability, repeats)?;
    let mut gpu = CudaBackend::new(body, 0)?;
    probe.load(&mut gpu)?;
    Ok(gpu)
}

/// A back end with next to nothing in it. While it is open, others find the CUDA context ready.
pub fn idle(capability: u32) -> Result<CudaBackend> {
    open(Work::Copy(256), capability, 1)
}

/// Keeps the GPU busy for `load` seconds, so that it settles at its power limit.
pub fn on_gpu(work: Work, capability: u32, load: f64) -> Result<f64> {
    let repeats = match work {
        Work::Copy(..=4096) => 64 * REPEATS,
        Work::Kernel(Shape::Gemm { element_bytes: 4, .. }) | Work::PlainAttention => 1,
        Work::Kernel(_) | Work::Copy(_) => REPEATS,
    };
    let mut gpu = open(work, capability, repeats)?;
    let (began, mut times) = (Instant::now(), Vec::new());
    while times.len() < 4 || began.elapsed().as_secs_f64() < load {
        let start = Instant::now();
        gpu.run(Program::Forward, 0, 0)?;
        gpu.finish()?;
        times.push(start.elapsed().as_secs_f64() / repeats as f64);
    }
    Ok(settled(times))
}

/// The median of the later half.
pub fn settled(mut times: Vec<f64>) -> f64 {
    let mut later = times.split_off(times.len() / 2);
    later.sort_by(f64::total_cmp);
    later[later.len() / 2]
}

#[cfg(test)]
mod tests {
    use shardwright_plan::Batch;
    use shardwright_planner::{cost, gpu};

    use super::*;

    #[test]
    fn times_become_rates() {
        let card = |work| {
            Ok(match work {
                Work::Kernel(shape @ Shape::Attention { gradient: true, .. }) => {
                    0.4 * shape.flops() / 200e12 + shape.flops() / 250e12
                }
                Work::Kernel(shape @ Shape::Attention { .. }) => shape.flops() / 200e12,
                Work::Kernel(shape) => shape.flops() / 500e12,
                Work::PlainAttention => PLAIN_ATTENTION.flops() / 4e12,
                Work::Copy(bytes) => 2.0 * bytes as f64 / 1e12 + if bytes < 4096 { 3e-6 } else { 0.0 },
            })
        };
        let gpu = profile((*gpu::find("h200").unwrap()).clone(), card).unwrap();
        let measured = gpu.figures().into_iter().filter(|(_, figure)| figure.source() == "measured");
        let rounded: Vec<_> = measured.map(|(_, figure)| figure.held(0.0).round()).collect();
        assert_eq!(rounded, [500.0, 500.0, 500.0, 200.0, 200.0, 250.0, 250.0, 4.0, 1000.0, 3.0]);
    }

    #[test]
    fn the_ops_that_are_timed_do_the_work_that_is_counted() {
        let attention = |gradient| Shape::Attention {
            gradient,
            queries: 256,
            keys: 128,
            heads: 2,
            head_dim: 64,
            value_dim: None,
        };
        let gemm = |element_bytes| Shape::Gemm { element_bytes, m: 16, n: 32, k: 64 };
        for (work, flops) in [
            (Work::Kernel(gemm(2)), gemm(2).flops()),
            (Work::Kernel(gemm(1)), gemm(1).flops()),
            (Work::Kernel(attention(true)), attention(false).flops() + attention(true).flops()),
            (Work::Copy(256), 0.0),
        ] {
            let mut probe = Probe::for_capability(80);
            let (ops, rows, seq) = ops(&mut probe, work);
            let batch = Batch { seq, micro_batch: rows, global_batch: rows, vocab: 0 };
            assert_eq!(ops.iter().map(|op| cost(op, &batch).flops).sum::<f64>(), flops);
            assert_eq!(probe.body(ops, rows, seq).unwrap().cuda.capability, 80);
        }
    }
}
