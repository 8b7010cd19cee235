//! Derived gradients against finite differences of the loss, on one device. Two layouts could share a wrong gradient.

use libtest_mimic::Failed;
use shardwright::runtime::{Device, Example, Trainer};
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::Random;
use crate::{norm, trainer};

/// Of a slope, relative to the gradient's norm.
const TOLERANCE: f64 = 2e-3;
/// The loss's relative rounding in FP32.
const ROUNDING: f64 = 3e-7;
/// Beside the layers' own parameters.
const OTHERS: usize = 3;

fn loss(trainer: &mut Trainer, examples: &[Example]) -> Result<f64, Failed> {
    trainer.discard_gradients();
    Ok(trainer.forward_backward(examples)?.loss)
}

pub fn agree(seed: u64) -> Result<(), Failed> {
    let mut random = Random::smooth(seed);
    let case = random.case();
    let mut trainer = trainer(&case.source, &case.single, seed, Device::Cpu)?;
    let examples = &with_inputs(trainer.plan(), case.steps[0].clone(), seed);
    let size = loss(&mut trainer, examples)?.abs();
    let all: Vec<_> = trainer.plan().parameters().filter(|one| one.trainable).map(|one| one.name).collect();
    // Every other gradient lies on the way to the first.
    let mut names = vec![all[0].clone()];
    names.extend((0..OTHERS).map(|_| all[random.below(all.len() as u32) as usize].clone()));
    names
        .extend(all.iter().filter(|name| name.ends_with("gain") || name.ends_with("scale")).take(6).cloned());
    let gradients = names.iter().map(|name| trainer.gradient(name)).collect::<Result<Vec<_>, _>>()?;
    for (name, gradient) in names.iter().zip(gradients) {
        // Along the gradient, and across it by as much.
        let (start, length) = (trainer.parameter(name)?, norm(gradient.iter().copied()));
        let across =
            |random: &mut Random| if random.flag() { 0.9 } else { -0.9 } / (gradient.len() as f64).sqrt();
        let direction: Vec<_> =
            gradient.iter().map(|&own| f64::from(own) / length.max(1e-30) + across(&mut random)).collect();
        let slope: f64 = gradient.iter().zip(&direction).map(|(&own, along)| f64::from(own) * along).sum();
        let mut found = Vec::new();
        // A long step meets the curvature, and a short one the rounding.
        for step in [2e-2, 4e-3, 8e-4, 1.6e-4] {
            let mut at = |step: f64| {
                let moved = start.iter().zip(&direction).map(|(&own, along)| own + (step * along) as f32);
                trainer.set_parameter(name, &moved.collect::<Vec<_>>())?;
                loss(&mut trainer, examples)
            };
            found.push((at(step)? - at(-step)?) / (2.0 * step));
            if (found[found.len() - 1] - slope).abs() <= TOLERANCE * length + ROUNDING * size / step.max(4e-3)
            {
                found.clear();
                break;
            }
        }
        if !found.is_empty() {
            return Err(format!(
                "the slope along {name} is {slope}, and differences give {found:?}\n{}",
                case.source
            )
            .into());
        }
        trainer.set_parameter(name, &start)?;
    }
    Ok(())
}
