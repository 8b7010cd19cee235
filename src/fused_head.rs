//! The library's fused head: the runtime's own, over a body of that one op.

use shardwright_driver::Standalone;
use shardwright_plan::cuda::Table;
use shardwright_plan::op::{Head, HeadGradients};
use shardwright_plan::task::Rule;
use shardwright_plan::{DType, HeadScratch, HeadSize, Op, Program, Span};
use shardwright_runtime::{
    self as runtime, DlTensor, Error, HeadCalls, HeadRunner, HeadWeight, Rendezvous, Result, Scores, cuda,
};

/// The tokens that pass through the arena at once.
const PIECE: u64 = 16384;

/// The settings of a [`FusedHead`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct HeadOptions {
    /// The tokens of all ranks, if the last rows are padding.
    pub vocab: Option<u64>,
    /// Divides the logits; 1 by default.
    pub temperature: f32,
    /// The logits become `cap tanh(z / cap)` first.
    pub soft_cap: Option<f32>,
    /// For a chunk of logits; 1 GiB by default.
    pub scratch_bytes: u64,
}

impl Default for HeadOptions {
    fn default() -> Self {
        Self { vocab: None, temperature: 1.0, soft_cap: None, scratch_bytes: 1 << 30 }
    }
}

/// An output layer and its softmax for a model that another library runs: log-probabilities, entropies and their
/// gradients, without the whole logits. Each call's work has ended when it returns.
///
/// ```
/// use shardwright::runtime::{DlTensor, FusedHead, HeadOptions};
///
/// let (hidden, weight) = (vec![0.0; 2 * 8], vec![0.5; 64 * 8]);
/// let (hidden, weight) = (DlTensor::new(&hidden, 8)?, DlTensor::new(&weight, 8)?);
/// let mut head = FusedHead::new(&weight, HeadOptions::default(), None)?;
/// let logprobs = head.score(&hidden, &weight, &[3, 60])?.scores;
/// assert!((logprobs[0] + 64f32.ln()).abs() < 1e-6);
/// # Ok::<(), shardwright::runtime::Error>(())
/// ```
#[derive(Debug)]
pub struct FusedHead(HeadRunner);

impl FusedHead {
    /// For weights of the shape, the type and the device of this one, which is not kept. In a `job`, the ranks have equal
    /// parts of the vocabulary in order, and make the same calls with the same hidden states and targets.
    pub fn new(weight: &DlTensor, options: HeadOptions, job: Option<Rendezvous>) -> Result<Self> {
        let weight = HeadWeight::of(weight, job.as_ref())?;
        let HeadOptions { vocab, temperature, soft_cap, .. } = options;
        let (mut positive, all) =
            (soft_cap.into_iter().chain([temperature]), weight.rows * u64::from(weight.ranks));
        if !positive.all(|number| number.is_normal() && number > 0.0) {
            return Err(Error::Request("the temperature and the soft cap must be positive numbers".into()));
        }
        if let Some(vocab) = vocab.filter(|vocab| !(1..=all).contains(vocab)) {
            return Err(Error::Request(format!(
                "`vocab` is {vocab}, and the weight has {all} rows over all ranks"
            )));
        }
        // The CPU reads no kernel, so any card's will do.
        let capability = weight.gpu.map_or(Ok(90), cuda::capability)?;
        let mut operands = Standalone::default();
        let trained = lay_out(&mut operands, weight, options)?;
        let frozen = trained.gradients.clone().map(|gradients| HeadGradients { dweight: None, ..gradients });
        let programs = [
            (Program::Backward, trained.gradients.clone()),
            (Program::InputGradient, frozen),
            (Program::Score, None),
        ]
        .map(|(program, gradients)| (program, vec![Op::Head(Head { gradients, ..trained.clone() })]));
        let mut body = operands
            .body(programs.into(), 1, PIECE, Table { capability, ..Table::default() })
            .map_err(|cause| Error::Request(cause.to_string()))?;
        body.mesh.tp = weight.ranks;
        HeadRunner::open(&body.into(), trained, weight.gpu, job).map(Self)
    }

    /// The log-probability of each row's target, and its entropy: one GEMM. `hidden` is contiguous, with any leading axes.
    /// A target of [`IGNORE`](runtime::IGNORE) costs nothing, and gets zeros.
    pub fn score(&mut self, hidden: &DlTensor, weight: &DlTensor, targets: &[i32]) -> Result<Scores> {
        self.0.call(hidden, weight, targets, None)
    }

    /// As [`Self::score`], bit for bit, and takes the gradients too: three GEMMs. A loss whose derivatives are known
    /// beforehand, such as cross-entropy, needs no other call.
    pub fn backward(
        &mut self,
        hidden: &DlTensor,
        weight: &DlTensor,
        targets: &[i32],
        gradients: runtime::HeadGradients,
    ) -> Result<Scores> {
        self.0.call(hidden, weight, targets, Some(&gradients))
    }

    pub fn calls(&self) -> HeadCalls {
        self.0.calls()
    }
}

fn lay_out(operands: &mut Standalone, weight: HeadWeight, options: HeadOptions) -> Result<Head> {
    let HeadWeight { dtype, rows: stored_vocab, hidden, ranks, .. } = weight;
    let all = HeadSize { chunk_rows: PIECE, hidden, stored_vocab, ranks, dtype };
    let chunk_rows = shardwright_planner::head_chunk_rows(all, options.scratch_bytes).map_err(|_| {
        let least = HeadScratch::bytes(HeadSize { chunk_rows: shardwright_plan::HEAD_ROW_MULTIPLE, ..all });
        Error::Request(format!(
            "`scratch_bytes` is {}, and the smallest chunk takes {least}",
            options.scratch_bytes
        ))
    })?;
    let [weight, dweight] = [dtype, DType::F32].map(|dtype| operands.tensor(dtype, stored_vocab, hidden));
    let [x, dx] = [(); 2].map(|()| operands.tensor(dtype, PIECE, hidden));
    let [rows, targets] = [(); 2].map(|()| operands.tensor(DType::I32, PIECE, 1));
    let [logprobs, losses, correct, weights, entropy, entropy_weights] =
        [(); 6].map(|()| operands.tensor(DType::F32, PIECE, 1));
    Ok(Head {
        fp8: None,
        adapter: None,
        rule: Rule::LogProb { temperature: options.temperature, top_k: 0 },
        depth: 0,
        ranks: if ranks == 1 { Span::ONE } else { Span::new(1, ranks) },
        vocab: options.vocab.unwrap_or(stored_vocab * u64::from(ranks)),
        chunk_rows,
        transform: options.soft_cap.map(|cap| shardwright_spec::soft_cap(cap.into()).formula.with_slopes(1)),
        loss: None,
        z_loss: 0.0,
        label_smoothing: 0.0,
        x,
        weight,
        bias: None,
        rows,
        targets,
        logprobs,
        losses,
        correct,
        extras: [Some(entropy), Some(entropy_weights), None, None],
        scratch: operands.tensor(DType::F32, 1, HeadScratch::bytes(HeadSize { chunk_rows, ..all }) / 4),
        gradients: Some(HeadGradients { weights, dx, dweight: Some(dweight), dbias: None }),
    })
}
