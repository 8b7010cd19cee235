//! FP32 plans against PyTorch, on the tiny models of tests/fixtures: log-probabilities, the loss, every
//! gradient and a few AdamW steps, in each layout. The CUDA cases are reported as ignored without a GPU.

mod fixture;
mod generation;

use anyhow::{Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use shardwright::runtime::{Device, Pass, Plan, Trainer, Update};
use shardwright_planner::{ComputeChoice, Error, Overrides};
use shardwright_runtime::PlanInternals;
use shardwright_spec::{Loss, Recompute, Spec};

use fixture::{Fixture, Tensors};

/// Relative L2 error, tensor by tensor.
const TOLERANCE: f64 = 1e-4;

/// Each fixture, and whether its loss has per-token weights.
const FIXTURES: &[(&str, bool)] = &[
    ("llama", false),
    ("mistral", false),
    ("qwen2", false),
    ("qwen3", false),
    ("gpt2", false),
    ("head_bias", false),
    ("z_loss", false),
    ("label_smoothing", false),
    ("soft_cap", false),
    ("partial_rope", false),
    ("token_weights", true),
    ("combined", true),
    ("mixtral", false),
    ("qwen2_moe", false),
    ("qwen3_moe", false),
    ("glm4_moe", false),
    ("aux_sequence", false),
    ("aux_batch", false),
    ("expert_bias", false),
    ("deepseek_v2", false),
    ("deepseek_v3", false),
    ("lora", false),
    ("lora_output", false),
    ("critic", false),
    ("critic_clipped", false),
    ("mtp", false),
    ("mtp_detached", false),
    ("ppo", false),
    ("grpo", false),
    ("dpo", false),
    ("custom", false),
    ("distill", false),
    ("squared_relu", false),
    ("trained_activation", false),
    ("gated_attention", false),
    ("sandwich", false),
    ("parallel", false),
    ("full_q_norm", false),
    ("geglu_experts", false),
    ("cispo", false),
    ("phi3", false),
    ("phi", false),
    ("olmo2", false),
    ("granite", false),
    ("smollm3", false),
    ("exaone4", false),
    ("gemma", false),
    ("gemma3_text", false),
    ("starcoder2", false),
    ("seed_oss", false),
    ("arcee", false),
    ("ministral", false),
    ("glm4_moe_lite", false),
    ("minimax_m2", false),
    ("olmoe", false),
    ("olmo3", false),
    ("gemma3", false),
    ("qwen3_next", false),
    ("qwen3_5_text", false),
    ("qwen3_5_moe", false),
    ("qwen3_5", false),
    ("qwen3_5_moe_text", false),
    ("gemma2", false),
    ("gemma4_text", false),
    ("gemma4", false),
    ("gemma4_small", false),
    ("gpt_oss", false),
    ("glm", false),
    ("glm4", false),
    ("ernie4_5", false),
    ("phi3_long", false),
    ("ministral3", false),
    ("mistral3", false),
    ("mistral_small3", false),
    ("llama4_text", false),
    ("llama4", false),
    ("granitemoe", false),
    ("granitemoeshared", false),
    ("granitemoehybrid", false),
    ("granite_dense_hybrid", false),
    ("nemotron_h", false),
    ("nemotron_latent", false),
    ("lfm2", false),
];

#[derive(Clone, Copy)]
struct Layout {
    fusion: bool,
    recompute: Recompute,
    /// The documents fill four rows.
    micro_batch: u64,
    /// The head has the least scratch that it can work with, and so takes several chunks.
    chunked: bool,
}

const LAYOUTS: [Layout; 6] = [
    Layout { fusion: true, recompute: Recompute::None, micro_batch: 4, chunked: true },
    Layout { fusion: false, recompute: Recompute::Full, micro_batch: 3, chunked: false },
    Layout { fusion: true, recompute: Recompute::Selective, micro_batch: 2, chunked: false },
    Layout { fusion: true, recompute: Recompute::Full, micro_batch: 1, chunked: false },
    Layout { fusion: false, recompute: Recompute::None, micro_batch: 1, chunked: false },
    Layout { fusion: false, recompute: Recompute::Selective, micro_batch: 4, chunked: true },
];

fn main() {
    let no_gpu = shardwright_runtime::cuda::describe_gpu().is_err();
    let mut trials = Vec::new();
    // Compiling kernels is most of a CUDA case's time, and the first two layouts have them all.
    for (label, device, layouts) in
        [("cpu", Device::Cpu, &LAYOUTS[..]), ("cuda", Device::Cuda, &LAYOUTS[..2])]
    {
        for &(name, weighted) in FIXTURES {
            let sampled = trial(format!("{label}::{name}::generation"), move || {
                generation::check(&Fixture::open(name, weighted)?, device)
            });
            trials.extend(
                (!name.starts_with("critic"))
                    .then(|| sampled.with_ignored_flag(device == Device::Cuda && no_gpu)),
            );
            for &layout in layouts {
                let fusion = if layout.fusion { "fused" } else { "unfused" };
                let title = format!("{label}::{name}::{fusion}_recompute_{}", layout.recompute.name());
                let trial = trial(title, move || check(&Fixture::open(name, weighted)?, layout, device));
                trials.push(trial.with_ignored_flag(device == Device::Cuda && no_gpu));
            }
        }
    }
    for name in ["qwen2", "qwen3", "lora", "head_bias"] {
        trials.push(trial(format!("cpu::{name}::generation_in_bf16"), move || {
            generation::in_bf16(&Fixture::open(name, false)?)
        }));
    }
    trials.push(trial("cpu::a_wrong_window_is_noticed".into(), a_wrong_window_is_noticed));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, move || test().map_err(|error| format!("{error:#}").into()))
}

/// The comparison is sharp enough to see one more key in each query's window.
fn a_wrong_window_is_noticed() -> Result<()> {
    let mut fixture = Fixture::open("mistral", false)?;
    let source = shardwright_spec::print(&fixture.spec).replace("window = 21", "window = 22");
    fixture.spec = shardwright_spec::parse("mistral", &source)?;
    fixture.is_changed = true;
    let Err(error) = check(&fixture, LAYOUTS[0], Device::Cpu) else { bail!("it passed") };
    for tensor in ["logprobs: ", "k_proj.weight: "] {
        ensure!(error.to_string().contains(tensor), "{error}");
    }
    Ok(())
}

fn check(fixture: &Fixture, layout: Layout, device: Device) -> Result<()> {
    let mut trainer = Trainer::new(&compile(&fixture.spec, layout)?, device)?;
    trainer.set_poison(true);
    if fixture.is_changed {
        trainer.allow_model_change();
    }
    fixture.load_weights(&mut trainer)?;

    let scores = if trainer.plan().is_critic() { "values" } else { "logprobs" };
    let mut ours = Tensors::from([(scores.into(), trainer.score(&fixture.examples)?.concat())]);
    for index in 0..fixture.expected["losses"].len() {
        if fixture.expected.contains_key("entropies") {
            let entropies =
                trainer.score_fully(&fixture.examples)?.into_iter().flat_map(|example| example.entropy);
            ours.entry("entropies".into()).or_default().extend(entropies.flatten());
        }
        let (pass, update) = step(fixture, &mut trainer)?;
        if index == 0 {
            ours.extend(fixture.gradients(&mut trainer)?);
            ours.extend(
                fixture
                    .expected
                    .contains_key("accuracy")
                    .then(|| ("accuracy".into(), vec![pass.accuracy as f32])),
            );
        }
        let mut log = |name: &str, value: f64| ours.entry(name.into()).or_default().push(value as f32);
        for (name, &value) in &pass.metrics {
            match name.as_str() {
                "balance_loss" => log("balance_losses", value),
                "expert_load" if pass.metrics.contains_key("balance_loss") => log("expert_loads", value),
                name if fixture.expected.contains_key(name) => log(name, value),
                name if name.starts_with("mtp_loss_") => log("mtp_losses", value),
                name if name.starts_with("mtp_accuracy_") => log("mtp_accuracies", value),
                _ => {}
            }
        }
        log("losses", pass.loss);
        log("grad_norms", update.grad_norm);
    }
    ours.insert(format!("trained_{scores}"), trainer.score(&fixture.examples)?.concat());
    compare(&ours, &fixture.expected)
}

/// A caller's loss is that of `Custom` in objectives.py.
fn step(fixture: &Fixture, trainer: &mut Trainer) -> Result<(Pass, Update)> {
    if !matches!(fixture.spec.default_role().loss, Loss::Custom { .. }) {
        return Ok(trainer.step(&fixture.examples).map(|step| (step.pass, step.update))?);
    }
    let (mut gradients, mut loss) = (trainer.score(&fixture.examples)?, 0.0);
    let count = gradients.concat().len() as f32;
    for (score, weight) in gradients.iter_mut().flatten().zip(fixture.weights.concat()) {
        loss += f64::from(weight * *score * *score / count);
        *score *= 2.0 * weight / count;
    }
    let mut pass = trainer.backward(&fixture.examples, &gradients)?;
    pass.loss += loss;
    Ok((pass, trainer.optimizer_step()?))
}

fn compile(spec: &Spec, layout: Layout) -> Result<Plan> {
    let mut overrides = Overrides {
        seq: Some(160),
        micro_batch: Some(layout.micro_batch),
        global_batch: Some(12),
        precision: Some(ComputeChoice::Fp32),
        recompute: Some(layout.recompute),
        fusion: Some(layout.fusion),
        ..Overrides::default()
    };
    if layout.chunked {
        overrides.head_scratch_bytes = Some(1);
        let Err(Error::HeadScratch { least, .. }) = shardwright_planner::compile(spec, &overrides) else {
            bail!("the planner did not say how much scratch the head needs");
        };
        overrides.head_scratch_bytes = Some(least);
    }
    Ok(Plan::from_compiled(shardwright_driver::compile(spec, &overrides)?)?)
}

fn compare(ours: &Tensors, expected: &Tensors) -> Result<()> {
    let sizes = |tensors: &Tensors| -> Vec<_> {
        tensors.iter().map(|(name, values)| (name.clone(), values.len())).collect()
    };
    ensure!(sizes(ours) == sizes(expected), "we have {:?}; PyTorch has {:?}", sizes(ours), sizes(expected));
    let (mut worst, mut failures) = (0f64, String::new());
    for (name, values) in ours {
        let error = relative_error(values, &expected[name]);
        if error <= TOLERANCE {
            worst = worst.max(error);
        } else {
            failures += &format!("\n  {name}: {error:.2e}");
        }
    }
    ensure!(failures.is_empty(), "errors above {TOLERANCE:e}:{failures}");
    if std::env::args().any(|argument| argument == "--nocapture") {
        print!("worst error {worst:.1e} ");
    }
    Ok(())
}

fn relative_error(ours: &[f32], expected: &[f32]) -> f64 {
    let difference: f64 =
        ours.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    // An expert that no token chose has a gradient of exactly zero.
    if difference == 0.0 {
        return 0.0;
    }
    (difference / expected.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()).sqrt()
}
