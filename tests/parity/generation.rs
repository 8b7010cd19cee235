//! Each tiny model through its sampler: PyTorch's log-probabilities, a token at a time and from shared pages.

use anyhow::{Result, ensure};
use shardwright::runtime::{Device, Example, Plan, Sampling, Trainer};
use shardwright_plan::op::Decode;
use shardwright_plan::{Op, Precision};
use shardwright_planner::{ComputeChoice, Overrides};
use shardwright_runtime::PlanInternals;

use crate::fixture::Fixture;
use crate::{LAYOUTS, TOLERANCE, compile, relative_error};

const NEW_TOKENS: usize = 6;

pub fn check(fixture: &Fixture, device: Device) -> Result<()> {
    let mut trainer = Trainer::new(&compile(&fixture.spec, LAYOUTS[2])?, device)?;
    trainer.set_poison(true);
    fixture.load_weights(&mut trainer)?;
    let plain = Sampling {
        stop_tokens: Some(Vec::new()),
        seed: Some(1),
        prompt_logprobs: true,
        ..Sampling::default()
    };

    // The last token is given too, so it is a prompt's only where the row has room.
    let documents: Vec<_> = fixture.examples.iter().map(Example::tokens).collect();
    let (mut ours, mut theirs, mut expected) = (Vec::new(), Vec::new(), &fixture.expected["logprobs"][..]);
    for document in &documents {
        let own = expected.split_off(..document.len() - 1).expect("each token has one");
        let prompt = &document[..document.len().min(trainer.plan().seq())];
        let samples =
            trainer.generate(&[prompt], &Sampling { max_tokens: Some(1), ..plain.clone() }, None)?;
        ours.extend(samples[0][0].prompt_logprobs.iter().flatten());
        theirs.extend(&own[..prompt.len() - 1]);
    }
    let error = relative_error(&ours, &theirs);
    ensure!(error <= TOLERANCE, "the prompts are {error:.1e} from PyTorch");

    let prompts: Vec<_> = documents.iter().map(|tokens| &tokens[..tokens.len().div_ceil(2)]).collect();
    let sampling = Sampling { max_tokens: Some(NEW_TOKENS), samples: 2, top_logprobs: 3, ..plain };
    let together = trainer.generate(&prompts, &sampling, None)?;
    let longest = (0..prompts.len()).max_by_key(|&at| prompts[at].len()).unwrap_or(0);
    let alone = trainer.generate(&prompts[longest..=longest], &Sampling { samples: 1, ..sampling }, None)?;
    ensure!(alone[0][0] == together[longest][0], "a sample depends on its batch");
    for (prompt, sample) in prompts.iter().zip(&together).map(|(prompt, own)| (prompt, &own[1])) {
        let drawn = prompt[1..]
            .iter()
            .chain(&sample.tokens)
            .zip(sample.prompt_logprobs.iter().flatten().chain(&sample.logprobs));
        let tops = [&sample.prompt_top[..], &sample.top].concat();
        ensure!(tops.len() == prompt.len() - 1 + NEW_TOKENS, "some tokens lack their likeliest");
        for ((&token, &logprob), top) in drawn.zip(tops) {
            ensure!(top.len() == 3 && top.is_sorted_by(|a, b| a.1 >= b.1), "the likeliest are {top:?}");
            ensure!(top.contains(&(token, logprob)) || logprob <= top[2].1, "{top:?} lack token {token}");
        }
        // Under `longrope`, a longer document scores its earlier tokens differently.
        for count in [1, NEW_TOKENS] {
            let scores = trainer.score(&[Example::new([prompt, &sample.tokens[..count]].concat())])?.concat();
            let gap = (scores[scores.len() - 1] - sample.logprobs[count - 1]).abs();
            ensure!(gap <= 1e-5, "token {count} of a sample is {gap:.1e} from its score");
        }
    }
    Ok(())
}

/// With an FP32 residual stream, the head reads its norm in two terms, and the sampler is no further from FP32 than `score`.
pub fn in_bf16(fixture: &Fixture) -> Result<()> {
    let (precision, residual) = (Some(ComputeChoice::Bf16), Some(Precision::Fp32));
    let overrides = Overrides { precision, residual, sampler_bytes: Some(4 << 20), ..Overrides::default() };
    let plan = Plan::from_compiled(shardwright_driver::compile(&fixture.spec, &overrides)?)?;
    let sampler = shardwright_driver::compile_sampler(plan.envelope(), plan.body())?.body;
    let mut ops = sampler.routines.iter().flat_map(|routine| &routine.ops);
    let is_split = |op: &Op| matches!(op, Op::Decode(Decode::SplitProduct { activated: None, .. }));
    ensure!(ops.any(is_split), "the head's input is rounded");

    let mut trainer = Trainer::new(&plan, Device::Cpu)?;
    trainer.set_poison(true);
    fixture.load_weights(&mut trainer)?;
    let document = fixture.examples[0].tokens();
    let prompt = &document[..document.len().min(plan.seq())];
    let sampling = Sampling { max_tokens: Some(1), prompt_logprobs: true, ..Sampling::default() };
    let ours =
        trainer.generate(&[prompt], &sampling, None)?.concat().remove(0).prompt_logprobs.unwrap_or_default();
    let scores = trainer.score(&[Example::new(prompt.to_vec())])?.concat();
    let [error, of_scores] =
        [ours, scores].map(|own| relative_error(&own, &fixture.expected["logprobs"][..prompt.len() - 1]));
    ensure!(error <= of_scores, "the prompt is {error:.1e} from PyTorch, and its scores {of_scores:.1e}");
    Ok(())
}
