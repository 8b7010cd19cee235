//! Layout never changes the answer: seeded random models under random layouts of up to 16 simulated ranks, against one
//! device, in FP32 and with dead memory filled with NaN. `SHARDWRIGHT_TEST_LAYOUTS` sets how many.
//! `cuda::*` has the ranks on a Hopper GPU, and is reported as ignored without one.

mod calls;
mod checkpoints;
mod generate;

use libtest_mimic::{Arguments, Failed, Trial};
use shardwright::runtime::{Device, Example, ParameterInfo, Pass, Plan, Scores, Trainer, Update};
use shardwright_plan::task::Seed;
use shardwright_planner::Overrides;
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::{Case, Random};

const QUICK: u64 = 60;
/// Adam turns rounding into whole steps, so later gradients are taken at slightly different weights. At this rate that
/// stays below the tolerance, and a weight that missed its update is still far above it.
const LR: f64 = 1e-4;
/// Relative L2 errors. Adam magnifies rounding, so the weights' change has a bound of its own.
const TOLERANCE: f64 = 1e-4;
const CHANGE_TOLERANCE: f64 = 1e-2;
/// Below this share of the whole gradient's norm, a tensor holds only rounding: a key bias has a true gradient of zero.
const VANISHING: f64 = 1e-6;
/// The same for one element, such as a key's bias where RoPE does not turn it. Adam gives that rounding a full step.
const VANISHING_ELEMENT: f64 = 1e-8;

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    norm(a.iter().zip(b).map(|(a, b)| a - b))
}

/// The largest so far.
#[derive(Default)]
struct Errors {
    values: f64,
    change: f64,
}

fn hold(
    worst: &mut f64,
    what: impl std::fmt::Display,
    difference: f64,
    reference: f64,
    bound: f64,
) -> Result<(), Failed> {
    let error = if difference == 0.0 { 0.0 } else { (difference / reference).abs() };
    *worst = worst.max(error);
    if error <= bound { Ok(()) } else { Err(format!("{what} is off by {error:.2e}").into()) }
}

fn trainer(source: &str, overrides: &Overrides, seed: u64, device: Device) -> Result<Trainer, Failed> {
    let plan = shardwright::compiler::compile(&shardwright_spec::parse("random.sw", source)?, overrides)?;
    let mut trainer = Trainer::simulated(&Plan::from_compiled(plan)?, device)?;
    trainer.set_poison(true);
    trainer.set_seed(seed);
    trainer.set_lr(LR)?;
    trainer.init_weights()?;
    // A bias that no score can outweigh sends all tokens to the same experts, and leaves the others empty.
    let balances: Vec<_> = trainer.plan().parameters().filter(|p| p.name.ends_with(".balance")).collect();
    for ParameterInfo { name, shape, .. } in balances.into_iter().step_by(2) {
        trainer
            .set_parameter(&name, &(0..shape[0]).map(|expert| -2.0 * expert as f32).collect::<Vec<_>>())?;
    }
    // An adapter's second matrix starts as zeros, which would leave its first without a gradient.
    let adapters: Vec<_> =
        trainer.plan().parameters().filter(|p| p.name.ends_with(".lora_b.weight")).collect();
    for ParameterInfo { name, shape, .. } in adapters {
        trainer.set_parameter(
            &name,
            &(0..shape[0] * shape[1]).map(|at| 0.1 * ((at * at) as f32).sin()).collect::<Vec<_>>(),
        )?;
    }
    Ok(trainer)
}

fn numbers(all: Vec<Scores>) -> [(&'static str, Vec<f32>); 3] {
    // Two logits can swap places by rounding, so a top list is held by its sum of each id times its probability.
    let top = all.iter().flat_map(|scores| &scores.top).flatten();
    [
        ("the scores", all.iter().flat_map(|scores| scores.scores.clone()).collect()),
        ("the entropies", all.iter().flat_map(|scores| scores.entropy.clone()).flatten().collect()),
        (
            "the top tokens",
            top.map(|top| top.iter().map(|&(id, logprob)| id as f32 * logprob.exp()).sum()).collect(),
        ),
    ]
}

#[derive(Debug, PartialEq)]
struct Stepped {
    pass: Pass,
    update: Update,
}

/// Both ways to take a step: whole, and `apart`, as a pass whose gradients are summed later and whose scores must be
/// those of scoring, bit for bit, unless it has dropout.
fn take_step(trainer: &mut Trainer, examples: &[Example], seed: u64, apart: bool) -> Result<Stepped, Failed> {
    let examples = &with_inputs(trainer.plan(), examples.to_vec(), seed);
    let pass = if trainer.plan().body().task.seed == Seed::Caller {
        let gradient = |example: &Example| {
            example.tokens()[1..].iter().map(|id| (id % 3) as f32 * 0.01).collect::<Vec<_>>()
        };
        trainer.backward(examples, &examples.iter().map(gradient).collect::<Vec<_>>())?
    } else if apart {
        let (expected, (pass, scores)) =
            (trainer.score_fully(examples)?, trainer.forward_backward_scored(examples)?);
        let drops = trainer.plan().body().stages.iter().any(|stage| !stage.dropout_keys.is_empty());
        ((scores == expected) != drops).then_some(pass).ok_or("a training pass scores differently")?
    } else {
        return Ok(trainer.step(examples).map(|step| Stepped { pass: step.pass, update: step.update })?);
    };
    Ok(Stepped { pass, update: trainer.optimizer_step()? })
}

fn compare(case: &Case, seed: u64, device: Device) -> Result<Errors, Failed> {
    let (mut one, mut many) = (
        trainer(&case.source, &case.single, seed, Device::Cpu)?,
        trainer(&case.source, &case.parallel, seed, device)?,
    );
    let parameters: Vec<_> = one.plan().parameters().collect();
    let start =
        parameters.iter().map(|parameter| one.parameter(&parameter.name)).collect::<Result<Vec<_>, _>>()?;
    let mut errors = Errors::default();
    // For each element, the largest share of the whole gradient's norm that it has had.
    let mut largest: Vec<_> = start.iter().map(|values| vec![0.0; values.len()]).collect();
    let mut near = |what: String, difference, reference| {
        hold(&mut errors.values, what, difference, reference, TOLERANCE)
    };

    let scored = with_inputs(one.plan(), case.steps[1].clone(), seed);
    let [expected, got] = [&mut one, &mut many].map(|trainer| trainer.score_fully(&scored).map(numbers));
    for ((what, expected), (_, got)) in expected?.into_iter().zip(got?) {
        near(what.into(), distance(&got, &expected), norm(expected.into_iter()))?;
    }

    for (step, examples) in case.steps.iter().enumerate().filter(|_| !case.source.contains("loss = none")) {
        let expected = take_step(&mut one, examples, seed, false)?;
        let Stepped { pass, update } =
            take_step(&mut many, examples, seed, (seed + step as u64).is_multiple_of(3))?;
        assert_eq!((pass.tokens, pass.targets), (expected.pass.tokens, expected.pass.targets));
        let whole = expected.update.grad_norm;
        near(format!("the loss of step {step}"), pass.loss - expected.pass.loss, expected.pass.loss)?;
        near(format!("the accuracy of step {step}"), pass.accuracy - expected.pass.accuracy, 1.0)?;
        for (name, &value) in &expected.pass.metrics {
            near(format!("{name} of step {step}"), pass.metrics[name] - value, value)?;
        }
        near(format!("the gradient norm of step {step}"), update.grad_norm - whole, whole)?;
        for (ParameterInfo { name, .. }, largest) in
            parameters.iter().zip(&mut largest).filter(|(p, _)| p.trainable)
        {
            let (expected, got) = (one.gradient(name)?, many.gradient(name)?);
            let own = norm(expected.iter().copied());
            let vanishes = own < VANISHING * whole;
            largest
                .iter_mut()
                .zip(&expected)
                .for_each(|(most, &x)| *most = (f64::from(x.abs()) / whole).max(*most));
            near(
                format!("the gradient of {name} in step {step}"),
                distance(&got, &expected),
                if vanishes { whole } else { own },
            )?;
        }
    }
    for ((parameter, start), largest) in parameters.iter().zip(start).zip(largest) {
        let real = |values: Vec<f32>| -> Vec<_> {
            let only_rounding = |share: f64| share > 0.0 && share < VANISHING_ELEMENT;
            values
                .into_iter()
                .zip(&largest)
                .filter(|&(_, &share)| !only_rounding(share))
                .map(|(x, _)| x)
                .collect()
        };
        let [expected, got, start] =
            [one.parameter(&parameter.name)?, many.parameter(&parameter.name)?, start].map(real);
        let what = format!("the change of {}", parameter.name);
        hold(
            &mut errors.change,
            what,
            distance(&got, &expected),
            distance(&expected, &start),
            CHANGE_TOLERANCE,
        )?;
    }
    Ok(errors)
}

fn main() {
    let arguments = Arguments::from_args();
    let count =
        std::env::var("SHARDWRIGHT_TEST_LAYOUTS").map_or(QUICK, |count| count.parse().expect("a count"));
    let print = arguments.nocapture;
    let trial = |prefix: &str, seed, device| {
        Trial::test(format!("{prefix}_{seed:04}"), move || {
            let case = Random::new(seed).case();
            let errors = compare(&case, seed, device).map_err(|failure| {
                format!("{}\n{:?}\n{}", failure.message().unwrap_or_default(), case.parallel, case.source)
            })?;
            if print {
                println!("values {:.1e} change {:.1e}", errors.values, errors.change);
            }
            Ok(())
        })
    };
    let moves = |seed| Trial::test(format!("checkpoint_{seed:02}"), move || checkpoints::moves(seed));
    let calls = |seed| Trial::test(format!("calls_{seed:02}"), move || calls::add_up(seed));
    let no_gpu = !matches!(shardwright_runtime::cuda::describe_gpu(), Ok((_, 90, _)));
    let on_cpu = (0..count).map(|seed| trial("seed", seed, Device::Cpu));
    let on_gpu = (0..count).map(|seed| trial("cuda::layout", seed, Device::Cuda).with_ignored_flag(no_gpu));
    libtest_mimic::run(
        &arguments,
        on_cpu.chain(on_gpu).chain((0..20).map(moves)).chain((0..40).map(calls)).collect(),
    )
    .exit();
}
