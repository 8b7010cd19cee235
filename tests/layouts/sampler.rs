//! A random model generates under a random layout, between its steps, as on one device.

use libtest_mimic::Failed;
use shardwright::runtime::{Device, Example, Sampling};
use shardwright_planner::Overrides;

use crate::generate::Random;
use crate::{take_step, trainer};

pub fn equals_one_device(seed: u64, device: Device) -> Result<(), Failed> {
    let mut random = [Random::new, Random::with_layers, Random::hybrid][seed as usize % 3](seed);
    let mut cases = std::iter::repeat_with(|| random.case());
    let case = cases.find(|case| !case.source.contains("[value]")).expect("most have an output layer");
    // Rows of several pages, and a cache that makes some requests wait.
    let seq = case.single.seq.map(|seq| seq * 48u64.div_ceil(seq));
    let (source, sampler_bytes) = (case.source.replace("learned(", "learned(64 * "), Some(1 << 20));
    let single = Overrides { seq, sampler_bytes, ..case.single };
    let unstaged = Overrides { pp: None, vpp: None, zero_bubble: None, stage_layers: None, ..case.parallel };
    let parallel = Overrides { seq, sampler_bytes, ..unstaged };
    let context =
        |failure: Failed| format!("{}\n{parallel:?}\n{source}", failure.message().unwrap_or_default());
    let check = || {
        let (mut one, mut many) =
            (trainer(&source, &single, seed, Device::Cpu)?, trainer(&source, &parallel, seed, device)?);
        let text: Vec<_> =
            case.steps.iter().flatten().flat_map(Example::tokens).copied().cycle().take(80).collect();
        let prompts = [1, 17, 40, 5, 33].map(|length| &text[length..2 * length]);
        let sampling = Sampling {
            max_tokens: Some(4),
            samples: 2,
            seed: Some(seed),
            top_k: Some(9),
            prompt_logprobs: true,
            ..Sampling::default()
        };
        let expected = one.generate(&prompts, &sampling, None)?.concat();
        let got = many.generate(&prompts, &sampling, None)?.concat();
        let scored = prompts.iter().flat_map(|prompt| [prompt; 2]).zip(&got);
        let scored: Vec<_> =
            scored.map(|(prompt, sample)| Example::new([prompt, &sample.tokens[..]].concat())).collect();
        let scores = one.score(&shardwright_runtime::synthetic::with_inputs(one.plan(), scored, seed))?;
        let replays = source.contains("replay_routing = true");
        for ((expected, got), scores) in expected.into_iter().zip(got).zip(scores) {
            if expected.tokens != got.tokens {
                return Err(format!("it draws {:?}, and not {:?}", got.tokens, expected.tokens).into());
            }
            let [expected, got] =
                [expected, got].map(|own| [own.prompt_logprobs.unwrap_or_default(), own.logprobs].concat());
            for other in [&expected, &scores].into_iter().take(2 - usize::from(replays)) {
                let is_near =
                    other.len() == got.len() && other.iter().zip(&got).all(|(a, b)| (a - b).abs() <= 1e-4);
                is_near.then_some(()).ok_or_else(|| format!("it has {got:?}, and not {other:?}"))?;
            }
        }
        if source.contains("loss = none") {
            return Ok(());
        }
        let mut untouched = trainer(&source, &parallel, seed, device)?;
        let [own, expected] =
            [&mut many, &mut untouched].map(|one| take_step(one, &case.steps[0], seed, false));
        (own? == expected? || device == Device::Cuda)
            .then_some(())
            .ok_or("generation changes the next step".into())
    };
    Ok(check().map_err(context)?)
}
