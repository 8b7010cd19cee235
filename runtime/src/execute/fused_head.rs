//! The fused head by itself, on a caller's tensors. It reads the weight and adds to its gradient where they lie. The hidden
//! states and their gradient pass through the arena a piece at a time, so that a call can have any number of tokens.

use std::sync::Arc;

use shardwright_plan::op::Head;
use shardwright_plan::{Body, Column, DType, Program, Tensor, VIEW_ALIGNMENT};

use crate::base::bytes::floats;
use crate::device::backend::ExternalBuffer;
use crate::execute::executor::Executor;
use crate::execute::ranks::Ranks;
use crate::{Device, DlTensor, Error, IGNORE, Rendezvous, Result, Scores};

/// Where the caller's hidden states and their gradient appear, far past any arena.
const CALLERS: [u64; 2] = [1 << 61, 1 << 62];

/// What a fused head's `backward` takes and gives, beyond a score.
#[derive(Debug)]
pub struct HeadGradients<'a> {
    /// The loss's derivative by each token's log-probability.
    pub logprobs: &'a [f32],
    /// And by its entropy.
    pub entropies: Option<&'a [f32]>,
    /// Like the hidden states, and overwritten. Where ranks share the vocabulary, it is this rank's term of a sum.
    pub hidden: DlTensor<'a>,
    /// FP32 in the weight's shape, and added to. None for a frozen weight, which saves a GEMM.
    pub weight: Option<DlTensor<'a>>,
}

/// The calls that a head has served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct HeadCalls {
    pub score: u64,
    pub backward: u64,
}

/// What a head is built for.
#[derive(Clone, Copy, Debug)]
pub struct HeadWeight {
    pub dtype: DType,
    pub rows: u64,
    pub hidden: u64,
    pub gpu: Option<u32>,
    pub ranks: u32,
}

impl HeadWeight {
    pub fn of(weight: &DlTensor, job: Option<&Rendezvous>) -> Result<Self> {
        let (&[rows, hidden], Some(dtype)) = (weight.shape(), weight.dtype()) else {
            return Err(Error::Request(
                "the weight must be a `[vocabulary, hidden]` matrix of FP32 or BF16".into(),
            ));
        };
        if rows * hidden == 0 || !rows.is_multiple_of(64) || !hidden.is_multiple_of(8) {
            return Err(Error::Request(format!(
                "the weight is [{rows}, {hidden}], and needs a multiple of 64 rows and of 8 columns; pad it, and give the true `vocab`"
            )));
        }
        let ranks = job.map_or(1, |job| job.world_size);
        Ok(Self { dtype, rows: rows as u64, hidden: hidden as u64, gpu: weight.gpu, ranks })
    }
}

/// Serves a fused head's calls.
pub struct HeadRunner {
    ranks: Ranks,
    op: Head,
    gpu: Option<u32>,
    calls: HeadCalls,
}

/// A checked call.
struct Request<'a> {
    program: Program,
    external: Vec<ExternalBuffer>,
    targets: &'a [i32],
    upstream: Option<(&'a [f32], Option<&'a [f32]>)>,
}

impl HeadRunner {
    /// In `body`, `Backward` is `op`, `InputGradient` is that with a frozen weight, and `Score` has no gradients. The
    /// weight and its gradient lie before the input, and all else after it.
    pub fn open(body: &Arc<Body>, op: Head, gpu: Option<u32>, job: Option<Rendezvous>) -> Result<Self> {
        let Head { rule, vocab, ref transform, chunk_rows, weight: Tensor { dtype, rows, cols, .. }, .. } =
            op;
        let subject = format!(
            "{dtype} [{rows}, {cols}] of {vocab} tokens, {rule:?}, {transform:?}, chunks of {chunk_rows}"
        );
        let device = gpu.map_or((Device::Cpu, 0), |gpu| (Device::Cuda, gpu));
        let mut ranks = Ranks::join(body, device, job, vec![("head".into(), subject)])?;
        ranks.each("open the head", |executor| executor.device(|device| device.vacate(op.x.offset)))?;
        Ok(Self { ranks, op, gpu, calls: HeadCalls::default() })
    }

    pub fn calls(&self) -> HeadCalls {
        self.calls
    }

    pub fn call(
        &mut self,
        hidden: &DlTensor,
        weight: &DlTensor,
        targets: &[i32],
        gradients: Option<&HeadGradients>,
    ) -> Result<Scores> {
        let digest = || {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(bytemuck::cast_slice(targets));
            let lists = gradients
                .into_iter()
                .flat_map(|gradients| gradients.entropies.into_iter().chain([gradients.logprobs]));
            lists.for_each(|list| hasher.update(bytemuck::cast_slice(list)));
            hasher.finalize()
        };
        let what = if gradients.is_some() { "backward" } else { "score" };
        let request = self.check(hidden, weight, targets, gradients).map_err(Error::Request);
        let (request, op) = (self.ranks.agree(what, digest, request)?, &self.op);
        let scores = self.ranks.run(|executor| {
            // SAFETY: `check` held each tensor against what the op does to it, and the work ends below.
            let attached = executor.device(|device| unsafe { device.set_external(&request.external) });
            let scores = attached.and_then(|()| request.run(op, executor));
            if let Err(cause) = &scores {
                // What is queued must end while the caller's memory is there, and may be waiting for another rank.
                executor.link.iter().for_each(|link| link.fail(cause));
                let _ = executor.backend.finish();
            }
            // SAFETY: there are no external buffers.
            unsafe { executor.backend.set_external(&[]) }?;
            scores
        })?;
        self.ranks.agree("end the head", || 0, Ok(()))?;
        *if gradients.is_some() { &mut self.calls.backward } else { &mut self.calls.score } += 1;
        Ok(scores.into_iter().next().unwrap_or_default())
    }

    fn check<'a>(
        &self,
        hidden: &DlTensor,
        weight: &DlTensor,
        targets: &'a [i32],
        gradients: Option<&HeadGradients<'a>>,
    ) -> Result<Request<'a>, String> {
        let (op, tokens) = (&self.op, targets.len());
        if let Some(at) =
            targets.iter().position(|&id| id != IGNORE && !(0..op.vocab as i64).contains(&id.into()))
        {
            return Err(format!(
                "target {at} is {}, but the ids are 0 to {}, and -100 masks",
                targets[at],
                op.vocab - 1
            ));
        }
        let rows = |offset| Tensor { offset, rows: tokens as u64, ..op.x };
        let mut request = Request {
            program: Program::Score,
            external: vec![
                self.external("`hidden`", hidden, rows(CALLERS[0]))?,
                self.external("`weight`", weight, op.weight)?,
            ],
            targets,
            upstream: None,
        };
        let Some((given, own)) = gradients.zip(op.gradients.as_ref()) else { return Ok(request) };
        for (name, list) in given
            .entropies
            .map(|list| ("entropies", list))
            .into_iter()
            .chain([("log-probabilities", given.logprobs)])
        {
            if list.len() != tokens || !list.iter().all(|value| value.is_finite()) {
                return Err(format!(
                    "the gradient of the {name} must be {tokens} finite numbers, one for each target"
                ));
            }
        }
        let dweight = given
            .weight
            .as_ref()
            .zip(own.dweight)
            .map(|(tensor, like)| ("the gradient of `weight`", tensor, like));
        for (name, tensor, like) in
            [("the gradient of `hidden`", &given.hidden, rows(CALLERS[1]))].into_iter().chain(dweight)
        {
            let buffer = self.external(name, tensor, like)?;
            let meets = |other: &ExternalBuffer| {
                buffer.address < other.address + other.bytes && other.address < buffer.address + buffer.bytes
            };
            if !tensor.writable || request.external.iter().any(meets) {
                return Err(format!("{name} must be writable, and share no memory with the other tensors"));
            }
            request.external.push(buffer);
        }
        let program = if dweight.is_some() { Program::Backward } else { Program::InputGradient };
        Ok(Request { program, upstream: Some((given.logprobs, given.entropies)), ..request })
    }

    fn external(&self, name: &str, tensor: &DlTensor, like: Tensor) -> Result<ExternalBuffer, String> {
        let (shape, Tensor { dtype, rows, cols, offset, .. }) = (tensor.shape(), like);
        let sizes =
            shape.split_last().map(|(&cols, rows)| (rows.iter().product::<usize>() as u64, cols as u64));
        let place = |gpu: Option<u32>| gpu.map_or("the host".into(), |gpu| format!("GPU {gpu}"));
        let alignment = if self.gpu.is_some() { VIEW_ALIGNMENT } else { dtype.bytes() };
        let fault = match () {
            () if sizes != Some((rows, cols)) => {
                format!("has shape {shape:?}, and needs {rows} rows of {cols}")
            }
            () if tensor.dtype() != Some(dtype) => format!("must be {dtype}"),
            () if tensor.gpu != self.gpu => {
                format!("is on {}, and the head on {}", place(tensor.gpu), place(self.gpu))
            }
            () if !tensor.is_contiguous() || !tensor.address.is_multiple_of(alignment) => {
                format!("must be contiguous, and start at a multiple of {alignment} bytes")
            }
            () => {
                return Ok(ExternalBuffer {
                    offset,
                    bytes: rows * cols * dtype.bytes(),
                    address: tensor.address,
                });
            }
        };
        Err(format!("{name} {fault}"))
    }
}

impl Request<'_> {
    fn run(&self, op: &Head, executor: &mut Executor) -> Result<Scores> {
        let (piece, row_bytes) = (op.x.rows as usize, op.x.cols * op.x.dtype.bytes());
        let (results, mut order) = ([Some(op.logprobs), op.extra(Column::Entropy)], Vec::new());
        for (first, targets) in (0..).step_by(piece).zip(self.targets.chunks(piece)) {
            let mut places: Vec<u32> =
                (0..targets.len() as u32).filter(|&at| targets[at as usize] != IGNORE).collect();
            places.sort_by_key(|&at| targets[at as usize]);
            let tokens: Vec<_> = places.iter().map(|&at| first + at as usize).collect();
            let (skipped, bytes) = (first as u64 * row_bytes, targets.len() as u64 * row_bytes);
            executor.device(|device| device.copy(CALLERS[0] + skipped, op.x.offset, bytes))?;
            executor.write(op.rows.offset, &places)?;
            executor
                .write(op.targets.offset, &tokens.iter().map(|&at| self.targets[at]).collect::<Vec<_>>())?;
            let gradients = self.upstream.zip(op.gradients.as_ref()).zip(op.extra(Column::EntropyWeight));
            if let Some((((logprobs, entropies), own), entropy_weights)) = gradients {
                let (weights, of_entropy): (Vec<_>, Vec<_>) =
                    tokens.iter().map(|&at| (-logprobs[at], entropies.map_or(0.0, |all| all[at]))).unzip();
                executor.write(own.weights.offset, &weights)?;
                executor.write(entropy_weights.offset, &of_entropy)?;
            }
            executor.device(|device| {
                device.run(self.program, 0, tokens.len() as u32)?;
                gradients
                    .iter()
                    .try_for_each(|((_, own), _)| device.copy(own.dx.offset, CALLERS[1] + skipped, bytes))?;
                results
                    .iter()
                    .flatten()
                    .try_for_each(|column| device.fetch(column.offset, 4 * tokens.len() as u64))
            })?;
            order.push(tokens);
        }
        let mut columns = [(); 2].map(|()| vec![0.0; self.targets.len()]);
        for (tokens, fetched) in order.iter().zip(executor.finish()?.chunks(2)) {
            for (column, bytes) in columns.iter_mut().zip(fetched) {
                tokens.iter().zip(floats(bytes)).for_each(|(&at, value)| column[at] = value);
            }
        }
        let [scores, entropy] = columns;
        Ok(Scores { scores, entropy: Some(entropy), top: None })
    }
}

impl std::fmt::Debug for HeadRunner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HeadRunner").field("calls", &self.calls).finish_non_exhaustive()
    }
}
