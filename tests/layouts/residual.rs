//! An FP32 residual stream under BF16, against one device in FP32.

use libtest_mimic::Failed;
use shardwright::runtime::{Device, Example};
use shardwright_plan::Precision;
use shardwright_planner::{ComputeChoice, Overrides};
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::Random;
use crate::{distance, norm, take_step, trainer};

/// The relative errors of the scores and of the whole gradient, with a BF16 stream and with an FP32 one.
fn errors(
    source: &str,
    [single, parallel]: [&Overrides; 2],
    examples: &[Example],
    seed: u64,
    device: Device,
) -> Result<[[f64; 2]; 2], Failed> {
    let results = |flags: &Overrides, device| {
        let mut own = trainer(source, flags, seed, device)?;
        let scores = own.score(&with_inputs(own.plan(), examples.to_vec(), seed))?.concat();
        let mut gradient = Vec::new();
        if !source.contains("loss = none") {
            take_step(&mut own, examples, seed, false)?;
            for parameter in Vec::from_iter(own.plan().parameters().filter(|own| own.trainable)) {
                gradient.extend(own.gradient(&parameter.name)?);
            }
        }
        Ok::<_, Failed>([scores, gradient])
    };
    let exact = results(single, Device::Cpu)?;
    let with = |residual| {
        let flags =
            Overrides { precision: Some(ComputeChoice::Bf16), residual: Some(residual), ..parallel.clone() };
        let got = results(&flags, device)?;
        Ok::<_, Failed>(
            [0, 1].map(|at| distance(&got[at], &exact[at]) / norm(exact[at].iter().copied()).max(1e-30)),
        )
    };
    Ok([with(Precision::Bf16)?, with(Precision::Fp32)?])
}

/// Rounding is a matter of luck in so small a model, and a value of the wrong type or place is not.
pub fn is_no_worse(seed: u64, device: Device) -> Result<(), Failed> {
    let case = [Random::new, Random::with_layers, Random::hybrid][seed as usize % 3](seed).case();
    // A router's choice or a clip that falls the other way changes the gradient by a step.
    let held = if ["moe(", "ppo(", "grpo("].iter().any(|word| case.source.contains(word)) { 1 } else { 2 };
    let verdict = match errors(&case.source, [&case.single, &case.parallel], &case.steps[1], seed, device) {
        Ok([narrow, wide]) if (0..held).all(|at| wide[at] <= 3.0 * narrow[at].max(1e-2)) => return Ok(()),
        Ok([narrow, wide]) => format!("its errors are {wide:?}, and {narrow:?} in BF16"),
        Err(failure) => failure.message().unwrap_or_default().into(),
    };
    Err(format!("{verdict}\n{:?}\n{}", case.parallel, case.source).into())
}

pub fn lowers_the_noise_of_a_deep_model(device: Device) -> Result<(), Failed> {
    let source = "model m { vocab = 64, hidden = 64, layers = [b * 24], block b { attention = mha(2), mlp = swiglu(64) } }";
    let flags = Overrides { seq: Some(128), precision: Some(ComputeChoice::Fp32), ..Overrides::default() };
    let examples = [Example::new(Vec::from_iter((0..129).map(|at| at * at / 7 % 64)))];
    let [narrow, wide] = errors(source, [&flags; 2], &examples, 0, device)?;
    (wide[0] < 0.7 * narrow[0])
        .then_some(())
        .ok_or(format!("its errors are {wide:?}, and {narrow:?} in BF16").into())
}
