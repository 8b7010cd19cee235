//! Under a random layout, Muon moves each matrix as its definition does, worked out here from the whole gradient.

use libtest_mimic::Failed;
use shardwright::runtime::Device;
use shardwright_runtime::PlanInternals;
use shardwright_runtime::synthetic::with_inputs;

use crate::generate::{Case, Random};
use crate::{CHANGE_TOLERANCE, TOLERANCE, distance, hold, norm, numbers, take_step, trainer};

const MOMENTUM: f64 = 0.8;
const DECAY: f64 = 0.5;

type Matrix = Vec<Vec<f64>>;

fn transposed(x: &Matrix) -> Matrix {
    (0..x[0].len()).map(|col| x.iter().map(|row| row[col]).collect()).collect()
}

fn product(a: &Matrix, b: &Matrix) -> Matrix {
    let columns = transposed(b);
    a.iter()
        .map(|row| columns.iter().map(|col| row.iter().zip(col).map(|(a, b)| a * b).sum()).collect())
        .collect()
}

fn orthogonal(values: &[f64], cols: usize) -> Vec<f64> {
    let size = values.iter().map(|value| value * value).sum::<f64>().sqrt().max(1e-7);
    let mut x: Matrix =
        values.chunks(cols).map(|row| row.iter().map(|value| value / size).collect()).collect();
    for _ in 0..5 {
        let gram = product(&transposed(&x), &x);
        let cubed = product(&x, &gram);
        let terms = cubed.concat().into_iter().zip(product(&cubed, &gram).concat());
        x.iter_mut()
            .flatten()
            .zip(terms)
            .for_each(|(x, (third, fifth))| *x = 3.4445 * *x - 4.775 * third + 2.0315 * fifth);
    }
    x.concat()
}

/// Unless none of its matrices trains.
pub fn chosen_in(case: Case) -> Result<Case, Failed> {
    let muon = format!("train {{ optimizer = muon(momentum = {MOMENTUM}, weight_decay = {DECAY}), clip");
    let source = case.source.replace("train { clip", &muon);
    let spec = shardwright_spec::parse("random.sw", &source)?;
    let parameters = spec.model.parameters_with(&spec.roles[0].heads);
    let suits =
        parameters.iter().any(|own| spec.train.momentum(own).is_some() && !spec.treatment(own).frozen);
    Ok(if suits { Case { source, ..case } } else { case })
}

pub fn follows_its_definition(seed: u64, device: Device) -> Result<(), Failed> {
    let random = [Random::new, Random::hybrid, Random::with_layers][seed as usize % 3];
    let mut cases = (0..).map(|attempt| chosen_in(random(seed + 100_000 * attempt).case()));
    let suits = |case: &Case| case.source.contains("muon") && !case.source.contains("loss = none");
    let case = cases.find(|case| case.as_ref().map_or(true, suits)).ok_or("there is no case")??;
    compare(&case, seed, device).map_err(|failure| {
        format!("{}\n{:?}\n{}", failure.message().unwrap_or_default(), case.parallel, case.source).into()
    })
}

fn compare(case: &Case, seed: u64, device: Device) -> Result<(), Failed> {
    let mut many = trainer(&case.source, &case.parallel, seed, device)?;
    many.set_lr(1e-2)?;
    let plan = many.plan().clone();
    let own =
        plan.body().state.parameters.iter().filter(|own| own.training.is_some_and(|own| own.muon.is_some()));
    let mut matrices = Vec::from_iter(own.map(|own| (own, vec![0.0; own.elements() as usize])));
    assert!(!matrices.is_empty());
    for examples in &case.steps {
        let before =
            matrices.iter().map(|(own, _)| many.parameter(&own.name)).collect::<Result<Vec<_>, _>>()?;
        let update = take_step(&mut many, examples, seed, false)?.update;
        let clip = plan.body().optimizer.clip.map_or(1.0, |clip| (clip / (update.grad_norm + 1e-6)).min(1.0));
        for ((own, momentum), before) in matrices.iter_mut().zip(before) {
            let &[.., rows, cols] = &own.shape()[..] else { return Err("it is no matrix".into()) };
            let direction = Vec::from_iter(momentum.iter_mut().zip(many.gradient(&own.name)?).map(
                |(momentum, gradient)| {
                    let fresh = (1.0 - MOMENTUM) * clip * f64::from(gradient);
                    *momentum = MOMENTUM * *momentum + fresh;
                    MOMENTUM * *momentum + fresh
                },
            ));
            let steps =
                direction.chunks((rows * cols) as usize).flat_map(|matrix| orthogonal(matrix, cols as usize));
            let size = 0.2 * (rows.max(cols) as f64).sqrt();
            let moved = |(&weight, step): (&f32, f64)| {
                (f64::from(weight) * (1.0 - update.lr * DECAY) - update.lr * size * step) as f32
            };
            let expected = Vec::from_iter(before.iter().zip(steps).map(moved));
            let error = distance(&many.parameter(&own.name)?, &expected);
            hold(
                &mut 0.0,
                format!("step {} of {}", update.step, own.name),
                error,
                distance(&expected, &before),
                CHANGE_TOLERANCE,
            )?;
        }
    }

    // A copy of a weight that missed its update shows in the scores.
    let mut one = trainer(&case.source, &case.single, seed, Device::Cpu)?;
    plan.parameters().try_for_each(|own| one.set_parameter(&own.name, &many.parameter(&own.name)?))?;
    let scored = with_inputs(&plan, case.steps[1].clone(), seed);
    let [expected, got] = [&mut one, &mut many].map(|trainer| trainer.score_fully(&scored).map(numbers));
    let ([(what, expected), ..], [(_, got), ..]) = (expected?, got?);
    hold(&mut 0.0, what, distance(&got, &expected), norm(expected.iter().copied()), TOLERANCE)
}
