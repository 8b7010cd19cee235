//! The fused head alone, on random inputs whose logits have a standard deviation of 2.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use half::bf16;
use serde_json::{Value, json};
use shardwright_plan::DType::{self, Bf16, F32, I32};
use shardwright_plan::op::Head;
use shardwright_plan::{Column, HeadScratch, HeadSize, Op, Program, Tensor};
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cuda::CudaBackend;

use shardwright_spec::Role;

use super::kernels::{Table, time_probe};
use super::size;
use crate::probe::{Probe, relative_error, values};

/// For a role to stand beside.
const MODEL: &str = "layer copy() { out = x }
model m { vocab = 16_777_216, hidden = 8, block only { wiring = copy }, layers = [only] }
";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Loss {
    CrossEntropy,
    /// Clipped at 0.2, with a KL term of weight 0.04
    Grpo,
    Distill,
    /// A caller's gradients of the log-probabilities
    Custom,
    /// Forward only
    None,
}

#[derive(Args)]
pub struct HeadArgs {
    #[arg(long, value_enum, default_value_t = Loss::CrossEntropy)]
    loss: Loss,
    /// Take the loss from this spec's role, such as one that the spec defines
    #[arg(long, value_name = "FILE", conflicts_with_all = ["loss", "temperature", "entropy", "top_k", "cross_entropy"])]
    spec: Option<PathBuf>,
    /// That role [default: actor]
    #[arg(long, value_name = "NAME", requires = "spec")]
    role: Option<String>,
    /// Of any loss but cross-entropy [default: 1]
    #[arg(long)]
    temperature: Option<f32>,
    /// The weight of GRPO's entropy bonus [default: 0]
    #[arg(long)]
    entropy: Option<f32>,
    /// The teacher's tokens under `distill` [default: 512], or those to find under `none` [default: 0]
    #[arg(long, value_parser = size())]
    top_k: Option<u64>,
    /// The share of distillation that is cross-entropy [default: 0]
    #[arg(long)]
    cross_entropy: Option<f32>,
    #[arg(long, default_value_t = 16384, value_parser = size())]
    tokens: u64,
    #[arg(long, default_value_t = 1024, value_parser = size())]
    hidden: u64,
    /// A multiple of 64
    #[arg(long, default_value_t = 151_936, value_parser = size())]
    vocab: u64,
    /// The percentage of tokens that have no target
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u64).range(..100))]
    masked: u64,
    /// Leave out the weight's gradient
    #[arg(long)]
    frozen: bool,
    #[arg(long, default_value_t = 1024, value_parser = size())]
    scratch_mib: u64,
    /// Also give each gradient's relative L2 error against FP32
    #[arg(long)]
    errors: bool,
    #[command(flatten)]
    kernels: super::Kernels,
}

impl HeadArgs {
    fn role(&self) -> Result<Role> {
        let spec = match &self.spec {
            Some(path) => crate::files::read_spec(path)?,
            None => shardwright_spec::parse(
                "the flags",
                &format!("{MODEL}role actor {{ loss = {} }}", self.loss()?),
            )?,
        };
        let named = self
            .role
            .as_ref()
            .map(|name| spec.role(name).with_context(|| format!("the spec has no role `{name}`")));
        let role = named.unwrap_or(Ok(spec.default_role()))?;
        let rule = shardwright_planner::head_rule(role);
        ensure!(
            !rule.is_value(),
            "the role `{}` has a value head, and this times the output layer",
            role.name
        );
        ensure!(rule.top_k() <= self.vocab, "the top k is {}, which is more than --vocab", rule.top_k());
        ensure!(
            role.trains() || !(self.frozen || self.errors),
            "--frozen and --errors have no effect with this loss"
        );
        Ok(role.clone())
    }

    /// As a spec writes it.
    fn loss(&self) -> Result<String> {
        let HeadArgs { loss, temperature, entropy, top_k, cross_entropy, .. } = *self;
        for (flag, given, applies) in [
            ("temperature", temperature.is_some(), loss != Loss::CrossEntropy),
            ("entropy", entropy.is_some(), loss == Loss::Grpo),
            ("top-k", top_k.is_some(), matches!(loss, Loss::Distill | Loss::None)),
            ("cross-entropy", cross_entropy.is_some(), loss == Loss::Distill),
            ("frozen", self.frozen, loss != Loss::None),
            ("errors", self.errors, loss != Loss::None),
        ] {
            ensure!(applies || !given, "--{flag} has no effect with this --loss");
        }
        let (temperature, [entropy, cross_entropy]) =
            (temperature.unwrap_or(1.0), [entropy, cross_entropy].map(Option::unwrap_or_default));
        ensure!(
            temperature > 0.0 && entropy >= 0.0,
            "--temperature must be positive, and --entropy not negative"
        );
        ensure!((0.0..=1.0).contains(&cross_entropy), "--cross-entropy must be from 0 to 1");
        Ok(match (loss, top_k) {
            (Loss::CrossEntropy, _) => "cross_entropy".into(),
            (Loss::Grpo, _) => {
                format!("grpo(kl = 0.04, entropy = {entropy:?}, temperature = {temperature:?})")
            }
            (Loss::Distill, _) => {
                format!(
                    "distill({}, temperature = {temperature:?}, cross_entropy = {cross_entropy:?})",
                    top_k.unwrap_or(512)
                )
            }
            (Loss::Custom, _) => format!("custom({temperature:?})"),
            (Loss::None, Some(top_k)) => format!("none({temperature:?}, top_k = {top_k})"),
            (Loss::None, None) => format!("none({temperature:?})"),
        })
    }
}

/// Old log-probabilities lie around a typical one, and a teacher's tokens all over the vocabulary.
fn column(probe: &mut Probe, head: &Head, names: &[String], column: Column) -> Tensor {
    let (rows, width, vocab) = (head.x.rows, head.rule.width(column), head.vocab);
    match column {
        Column::Inputs => {
            let typical = -(vocab as f32).ln() - 2.0 / head.rule.temperature().unwrap_or(1.0).powi(2);
            let input =
                |(noise, name): (f32, &String)| if name.ends_with("logprobs") { typical } else { noise };
            let inputs = probe.noise(1.0).zip(names.iter().cycle()).map(input).chain(std::iter::repeat(1.0));
            probe.floats(F32, rows, width, inputs)
        }
        Column::TeacherIds => {
            let ids = probe.ids(vocab / width).zip((0..width).cycle());
            probe.floats(I32, rows, width, ids.map(|(id, at)| (at * (vocab / width) + u64::from(id)) as f32))
        }
        Column::TeacherMass => probe.cycling(F32, rows, width, std::iter::once(1.0 / width as f32)),
        _ => probe.cycling(column.dtype(), rows, width, std::iter::once(0.0)),
    }
}

/// The same BF16 values, whichever type holds them.
fn build(args: &HeadArgs, dtype: DType, budget: u64) -> Result<(Probe, Head, u32)> {
    let &HeadArgs { tokens, hidden, vocab, masked, .. } = args;
    let mut probe = args.kernels.probe()?;
    let [x, weight] = [(tokens, 1.0), (vocab, 2.0 / (hidden as f32).sqrt())].map(|(rows, std)| {
        // Drawing every element would take seconds. The period is prime, so rows still differ.
        let noise = probe.noise(std).take(4_000_037).map(|value| bf16::from_f32(value).to_f32());
        probe.cycling(dtype, rows, hidden, noise)
    });
    let targets = (tokens * (100 - masked)).div_ceil(100);
    let pairs = probe.ids(vocab).zip((0..targets).map(|index| (index * tokens / targets) as u32)).collect();
    let all = HeadSize { chunk_rows: tokens, hidden, stored_vocab: vocab, ranks: 1, dtype };
    let chunk_rows = shardwright_planner::head_chunk_rows(all, budget)?;
    let mut head = probe.head(x, weight, chunk_rows, pairs);
    let role = args.role()?;
    (head.rule, head.loss) = (shardwright_planner::head_rule(&role), shardwright_planner::head_loss(&role));
    let names = match role.loss {
        shardwright_spec::Loss::Formula(ref loss) => &loss.columns[..],
        shardwright_spec::Loss::CrossEntropy { z_loss, label_smoothing } => {
            (head.z_loss, head.label_smoothing) = (z_loss as f32, label_smoothing as f32);
            &[]
        }
        _ => &[],
    };
    for (at, &name) in head.rule.columns().iter().enumerate() {
        head.extras[at] = Some(column(&mut probe, &head, names, name));
    }
    head.gradients.take_if(|_| !role.trains());
    if args.frozen {
        head.gradients.iter_mut().for_each(|gradients| gradients.dweight = None);
    }
    Ok((probe, head, targets as u32))
}

/// Of one run from a zeroed weight gradient.
fn gradients(gpu: &mut CudaBackend, probe: &Probe, head: &Head, targets: u32) -> Result<Vec<Vec<f32>>> {
    probe.load(gpu)?;
    gpu.run(Program::Forward, 0, targets)?;
    let tensors =
        head.gradients.iter().flat_map(|gradients| [Some(gradients.dx), gradients.dweight]).flatten();
    tensors
        .map(|tensor: Tensor| {
            Ok(values(&gpu.read(tensor.offset, tensor.extent_bytes())?, tensor.offset, &tensor))
        })
        .collect()
}

pub fn run(args: &HeadArgs, repeats: u32) -> Result<(Value, Table)> {
    ensure!(
        args.vocab.is_multiple_of(64),
        "--vocab must be a multiple of 64, as a plan's stored vocabulary is"
    );
    let top_k = shardwright_planner::head_rule(&args.role()?).top_k();
    super::gpu_that_holds(&[args.tokens, top_k, 8])?;
    let device = super::gpu_that_holds(&[args.tokens + args.vocab, args.hidden, Bf16.bytes() + F32.bytes()])?;
    let (probe, head, targets) = build(args, Bf16, args.scratch_mib << 20)?;
    let body = probe.body(vec![Op::Head(head.clone())], 1, args.tokens)?;
    let mut gpu = CudaBackend::new(body.clone(), 0)?;
    probe.load(&mut gpu)?;
    let (ms, table) = time_probe(&mut gpu, &body, targets, repeats, args.masked == 0)?;
    let scratch_gib = HeadScratch::of(&head).bytes as f64 / f64::from(1 << 30);
    let mut figures =
        json!({ "device": device, "ms": ms, "chunk_rows": head.chunk_rows, "scratch_gib": scratch_gib });
    if args.errors {
        let got = gradients(&mut gpu, &probe, &head, targets)?;
        let (probe, head, targets) = build(args, F32, 4 << 30)?;
        let mut gpu = CudaBackend::new(probe.body(vec![Op::Head(head.clone())], 1, args.tokens)?, 0)?;
        for ((name, got), exact) in
            ["dx_err", "dw_err"].into_iter().zip(got).zip(gradients(&mut gpu, &probe, &head, targets)?)
        {
            figures[name] = relative_error(&got, &exact).into();
        }
    }
    Ok((figures, table))
}
