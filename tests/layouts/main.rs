//! Layout never changes the answer: seeded random models under random layouts of up to 16 simulated ranks, against one
//! device, in FP32 and with dead memory filled with NaN. `SHARDWRIGHT_TEST_LAYOUTS` sets how many.
//! `cuda::*` has the ranks on a Hopper GPU, and is reported as ignored without one.

mod calls;
mod checkpoints;
mod differences;
mod generate;
mod layers;
mod muon;
mod rare;
mod residual;
mod sampler;

use libtest_mimic::{Arguments, Failed, Trial};
use shardwright::runtime::{Device, Example, ParameterInfo, Pass, Plan, Scores, Trainer, Update};
use shardwright_plan::task::Seed;
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::{Case, Random};

const QUICK: u64 = 36;
/// Seeds with elements whose first gradient cancels to rounding; see `Steps`.
const CANCELLING: [u64; 3] = [192, 549, 784];
/// Seeds of `layers`: one whose loss is sensitive to those elements, and a formula that is cut in two and then reads
/// its first half by two ways.
const DELICATE: [u64; 2] = [463, 1592];
const LR: f64 = 1e-4;
/// Relative L2 errors. The weights' change is far smaller than the weights that round it, and has a bound of its own.
const TOLERANCE: f64 = 1e-4;
const CHANGE_TOLERANCE: f64 = 1e-2;
/// Below this share of the whole gradient's norm, a tensor holds only rounding: a key bias has a true gradient of zero.
const VANISHING: f64 = 1e-6;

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
    /// How many gradients were held against `own_rounding`.
    cancelling: usize,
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
    let plan = shardwright_driver::compile(&shardwright_spec::parse("random.sw", source)?, overrides)?;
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
            &(0..shape.iter().product()).map(|at| 0.1 * ((at * at) as f32).sin()).collect::<Vec<_>>(),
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

/// AdamW's steps for one parameter without its decay, from the gradients that one side had.
///
/// It divides by the gradient's size, so an element whose gradient cancels to rounding, -2e-8 on one side and 3e-8 on
/// the other, takes a full step on each, in opposite directions. The change that is held is what these leave unexplained.
#[derive(Clone)]
struct Steps {
    moments: Vec<[f64; 2]>,
    change: Vec<f64>,
}

impl Steps {
    fn take(&mut self, gradient: &[f32], trainer: &Trainer, update: &Update) {
        let optimizer = &trainer.plan().body().optimizer;
        let scale = optimizer.clip.map_or(1.0, |clip| (clip / (update.grad_norm + 1e-6)).min(1.0));
        let betas = [optimizer.beta1, optimizer.beta2];
        for (([first, second], change), &own) in self.moments.iter_mut().zip(&mut self.change).zip(gradient) {
            let own = scale * f64::from(own);
            (*first, *second) = (
                betas[0] * *first + (1.0 - betas[0]) * own,
                betas[1] * *second + (1.0 - betas[1]) * own * own,
            );
            let [by_first, by_second] = betas.map(|beta| 1.0 - beta.powi(update.step as i32));
            *change -= update.lr * *first / by_first / ((*second / by_second).sqrt() + 1e-8);
        }
    }

    /// Gives `one` the weights of `many`, so that both take the next gradient at one point. `many` is never touched:
    /// a copy of a weight that missed its update must show there.
    fn follow(&mut self, name: &str, one: &mut Trainer, many: &mut Trainer) -> Result<(), Failed> {
        let (own, given) = (one.parameter(name)?, many.parameter(name)?);
        for ((change, own), &given) in self.change.iter_mut().zip(own).zip(&given) {
            *change += f64::from(given) - f64::from(own);
        }
        Ok(one.set_parameter(name, &given)?)
    }

    fn taken_back(&self, weights: Vec<f32>) -> Vec<f32> {
        weights
            .into_iter()
            .zip(&self.change)
            .map(|(weight, change)| (f64::from(weight) - change) as f32)
            .collect()
    }
}

/// How far one device's gradient moves when every weight is a last bit away from `weights`: the most of eight tries.
///
/// Some sums nearly cancel, such as a gain's before a norm. FP32 does not fix those to `TOLERANCE` even on one device.
fn own_rounding(
    case: &Case,
    seed: u64,
    (step, weights): (usize, &[Vec<f32>]),
    name: &str,
    expected: &[f32],
) -> Result<f64, Failed> {
    let (mut random, mut most) = (Random::new(seed), 0f64);
    for _ in 0..8 {
        let mut one = trainer(&case.source, &case.single, seed, Device::Cpu)?;
        // Dropout follows the count of steps.
        for examples in &case.steps[..step] {
            take_step(&mut one, examples, seed, false)?;
        }
        for (ParameterInfo { name, .. }, values) in
            Vec::from_iter(one.plan().parameters()).iter().zip(weights)
        {
            let nudged = |value: &f32| value * (1.0 + random.pick(&[-f32::EPSILON, f32::EPSILON]));
            one.set_parameter(name, &values.iter().map(nudged).collect::<Vec<_>>())?;
        }
        take_step(&mut one, &case.steps[step], seed, false)?;
        most = most.max(distance(&one.gradient(name)?, expected));
    }
    Ok(most)
}

fn compare(case: &Case, seed: u64, device: Device) -> Result<Errors, Failed> {
    let (mut one, mut many) = (
        trainer(&case.source, &case.single, seed, Device::Cpu)?,
        trainer(&case.source, &case.parallel, seed, device)?,
    );
    let parameters: Vec<_> = one.plan().parameters().collect();
    let weights =
        |of: &mut Trainer| parameters.iter().map(|p| of.parameter(&p.name)).collect::<Result<Vec<_>, _>>();
    let start = weights(&mut one)?;
    let mut errors = Errors::default();
    let none =
        |values: &Vec<f32>| Steps { moments: vec![[0.0; 2]; values.len()], change: vec![0.0; values.len()] };
    let mut steps: Vec<_> = start.iter().map(|values| [none(values), none(values)]).collect();
    let mut near = |what: String, difference, reference| {
        hold(&mut errors.values, what, difference, reference, TOLERANCE)
    };

    let scored = with_inputs(one.plan(), case.steps[1].clone(), seed);
    let [expected, got] = [&mut one, &mut many].map(|trainer| trainer.score_fully(&scored).map(numbers));
    for ((what, expected), (_, got)) in expected?.into_iter().zip(got?) {
        near(what.into(), distance(&got, &expected), norm(expected.into_iter()))?;
    }

    for (step, examples) in case.steps.iter().enumerate().filter(|_| !case.source.contains("loss = none")) {
        for (ParameterInfo { name, .. }, steps) in
            parameters.iter().zip(&mut steps).filter(|(p, _)| p.trainable && step > 0)
        {
            steps[0].follow(name, &mut one, &mut many)?;
        }
        let before = weights(&mut one)?;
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
        for (ParameterInfo { name, .. }, steps) in
            parameters.iter().zip(&mut steps).filter(|(p, _)| p.trainable)
        {
            let (own_update, expected, got) = (&expected.update, one.gradient(name)?, many.gradient(name)?);
            let own = norm(expected.iter().copied());
            let vanishes = own < VANISHING * whole;
            steps[0].take(&expected, &one, own_update);
            steps[1].take(&got, &many, &update);
            let (difference, size) = (distance(&got, &expected), if vanishes { whole } else { own });
            if difference > TOLERANCE * size
                && difference <= 2.0 * own_rounding(case, seed, (step, &before), name, &expected)?
            {
                errors.cancelling += 1;
                continue;
            }
            near(format!("the gradient of {name} in step {step}"), difference, size)?;
        }
    }
    for ((ParameterInfo { name, .. }, start), [of_one, of_many]) in parameters.iter().zip(start).zip(steps) {
        let (expected, got) = (one.parameter(name)?, many.parameter(name)?);
        // A gradient far below AdamW's epsilon moves a weight by less than its own rounding.
        let change = distance(&expected, &start).max(1e-5 * norm(start.into_iter()));
        let unexplained = distance(&of_many.taken_back(got), &of_one.taken_back(expected));
        hold(&mut errors.change, format!("the change of {name}"), unexplained, change, CHANGE_TOLERANCE)?;
    }
    Ok(errors)
}

fn main() {
    let arguments = Arguments::from_args();
    let count =
        std::env::var("SHARDWRIGHT_TEST_LAYOUTS").map_or(QUICK, |count| count.parse().expect("a count"));
    let print = arguments.nocapture;
    let trial = |prefix: &str, random: fn(u64) -> Random, seed, device| {
        Trial::test(format!("{prefix}_{seed:04}"), move || {
            let case = random(seed).case();
            let errors = compare(&case, seed, device).map_err(|failure| {
                format!("{}\n{:?}\n{}", failure.message().unwrap_or_default(), case.parallel, case.source)
            })?;
            if print {
                let Errors { values, change, cancelling } = errors;
                println!("values {values:.1e} change {change:.1e} cancelling {cancelling}");
            }
            Ok(())
        })
    };
    let moves = |seed| Trial::test(format!("checkpoint_{seed:02}"), move || checkpoints::moves(seed));
    let calls = |seed| Trial::test(format!("calls_{seed:02}"), move || calls::add_up(seed));
    let no_gpu = !matches!(shardwright_runtime::cuda::describe_gpu(), Ok((_, 90, _)));
    let mut trials = Vec::new();
    for seed in 0..count {
        trials.extend([
            trial("seed", Random::new, seed, Device::Cpu),
            trial("layers", Random::with_layers, seed, Device::Cpu),
            trial("hybrid", Random::hybrid, seed, Device::Cpu),
            trial("chunks", Random::with_tp_chunks, seed, Device::Cpu),
            trial("cuda::chunks", Random::with_tp_chunks, seed, Device::Cuda).with_ignored_flag(no_gpu),
            Trial::test(format!("differences_{seed:04}"), move || differences::agree(seed)),
            Trial::test(format!("sampler_{seed:04}"), move || sampler::equals_one_device(seed, Device::Cpu)),
            Trial::test(format!("cuda::sampler_{seed:04}"), move || {
                sampler::equals_one_device(seed, Device::Cuda)
            })
            .with_ignored_flag(no_gpu),
            trial("cuda::layout", Random::new, seed, Device::Cuda).with_ignored_flag(no_gpu),
            trial("cuda::hybrid", Random::hybrid, seed, Device::Cuda).with_ignored_flag(no_gpu),
            trial("cuda::layers", Random::with_layers, seed, Device::Cuda).with_ignored_flag(no_gpu),
        ]);
    }
    for seed in 0..count / 3 {
        let on = |prefix: &str, device| {
            Trial::test(format!("{prefix}_{seed:04}"), move || muon::follows_its_definition(seed, device))
        };
        trials.extend([on("muon", Device::Cpu), on("cuda::muon", Device::Cuda).with_ignored_flag(no_gpu)]);
        trials.extend([
            Trial::test(format!("residual_{seed:04}"), move || residual::is_no_worse(seed, Device::Cpu)),
            Trial::test(format!("cuda::residual_{seed:04}"), move || {
                residual::is_no_worse(seed, Device::Cuda)
            })
            .with_ignored_flag(no_gpu),
            trial("states", Random::with_states, seed, Device::Cpu),
            trial("cuda::states", Random::with_states, seed, Device::Cuda).with_ignored_flag(no_gpu),
            trial("halos", Random::with_halos, seed, Device::Cpu),
            trial("cuda::halos", Random::with_halos, seed, Device::Cuda).with_ignored_flag(no_gpu),
        ]);
    }
    let deep =
        |name: &str, device| Trial::test(name, move || residual::lowers_the_noise_of_a_deep_model(device));
    trials.extend([
        deep("residual_deep", Device::Cpu),
        deep("cuda::residual_deep", Device::Cuda).with_ignored_flag(no_gpu),
    ]);
    for (name, has) in rare::FEATURES {
        let on = |prefix: &str, device| {
            let check = move |seed| compare(&Random::new(seed).case(), seed, device).map(drop);
            Trial::test(format!("{prefix}_{name}"), move || check(rare::seed(has)))
        };
        trials.extend([on("rare", Device::Cpu), on("cuda::rare", Device::Cuda).with_ignored_flag(no_gpu)]);
    }
    let beyond = |seeds: &'static [u64]| seeds.iter().copied().filter(|&seed| seed >= count);
    trials.extend(beyond(&CANCELLING).map(|seed| trial("seed", Random::new, seed, Device::Cpu)));
    trials.extend(beyond(&DELICATE).map(|seed| trial("layers", Random::with_layers, seed, Device::Cpu)));
    trials.extend((0..20).map(moves).chain((0..40).map(calls)));
    libtest_mimic::run(&arguments, trials).exit();
}
