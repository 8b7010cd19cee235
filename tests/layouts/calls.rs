//! Gradients added up over several calls are those of one call, under every loss and layout.

use libtest_mimic::Failed;
use shardwright::runtime::{Device, Example, Trainer};
use shardwright_plan::task::Seed;
use shardwright_runtime::PlanInternals;
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::Random;
use crate::{TOLERANCE, distance, hold, norm, trainer};

fn call(trainer: &mut Trainer, examples: &[Example]) -> Result<(), Failed> {
    let gradient =
        |example: &Example| example.tokens()[1..].iter().map(|id| (id % 3) as f32 * 0.01).collect::<Vec<_>>();
    match trainer.plan().body().task.seed {
        Seed::Caller => trainer.backward(examples, &examples.iter().map(gradient).collect::<Vec<_>>())?,
        _ => trainer.forward_backward(examples)?,
    };
    Ok(())
}

pub fn add_up(seed: u64) -> Result<(), Failed> {
    let trains = |seed| Some(Random::new(seed).case()).filter(|case| !case.source.contains("loss = none"));
    let case = (0..).find_map(|attempt| trains(seed + 1000 * attempt)).expect("the attempts have no end");
    let [mut once, mut often] =
        [(); 2].map(|()| trainer(&case.source, &case.parallel, seed, Device::Cpu).unwrap());
    let examples = with_inputs(once.plan(), case.steps.concat(), seed);
    call(&mut once, &examples)?;
    // Of unequal sizes, and with DPO's pairs whole.
    for part in [&examples[..2], &examples[2..2], &examples[2..4], &examples[4..]] {
        call(&mut often, part)?;
    }
    let names: Vec<_> = once.plan().parameters().filter(|own| own.trainable).map(|own| own.name).collect();
    let gradients = |trainer: &mut Trainer| -> Result<Vec<f32>, Failed> {
        Ok(names.iter().map(|name| trainer.gradient(name)).collect::<Result<Vec<_>, _>>()?.concat())
    };
    let (expected, before) = (gradients(&mut once)?, seed.is_multiple_of(2).then(|| gradients(&mut often)));
    let [whole, got] = [once.optimizer_step()?.grad_norm, often.optimizer_step()?.grad_norm];
    hold(&mut 0.0, "the gradient norm", got - whole, whole, TOLERANCE)?;
    let got = before.unwrap_or_else(|| gradients(&mut often))?;
    hold(&mut 0.0, "the gradient", distance(&got, &expected), norm(expected.into_iter()), TOLERANCE)?;

    // The moments hold the clipped gradients, and the next update shows them.
    let [expected, got] = [&mut once, &mut often].map(|trainer| -> Result<Vec<f32>, Failed> {
        let start = trainer.parameter(&names[names.len() - 1])?;
        call(trainer, &examples[..2])?;
        trainer.optimizer_step()?;
        Ok(trainer
            .parameter(&names[names.len() - 1])?
            .iter()
            .zip(start)
            .map(|(now, start)| now - start)
            .collect())
    });
    let (expected, got) = (expected?, got?);
    hold(
        &mut 0.0,
        "the next update",
        distance(&got, &expected),
        norm(expected.into_iter()),
        crate::CHANGE_TOLERANCE,
    )
}
