//! `generate`, the library's sampler, and the samples that `train` prints.

use serde_json::{Value, json};
use shardwright::runtime::{Example, Sample, Sampling, StopReason, Trainer};

use crate::jobs::Job;
use crate::support::{EOS, Folder, QWEN, assert_close, chat, lines, refused};

fn endless(max_tokens: usize) -> Sampling {
    Sampling {
        max_tokens: Some(max_tokens),
        stop_tokens: Some(Vec::new()),
        seed: Some(3),
        ..Sampling::default()
    }
}

/// Of `QWEN` with this attention, and rows of 640.
fn trainer(attention: &str, flags: &str) -> Trainer {
    let folder = Folder::new();
    folder
        .write("m.sw", QWEN.replace("gqa(heads = 4, kv_heads = 2, head_dim = 8, qk_norm = true)", attention));
    folder.ok(&format!("compile m.sw --seq 640 --micro-batch 1 {flags}"));
    folder.trainer("m.plan")
}

fn prompt(length: u32) -> Vec<u32> {
    (0..length).map(|at| (at * at + length) % 127).collect()
}

fn scores(trainer: &mut Trainer, prompt: &[u32], sample: &Sample) -> Vec<f32> {
    trainer
        .score(&[Example::new([prompt, &sample.tokens].concat())])
        .unwrap()
        .concat()
        .split_off(prompt.len() - 1)
}

#[test]
fn samples_follow_the_models_distribution() {
    const DRAWS: usize = 6000;
    let (mut trainer, prompt) = (trainer("mha(2)", "--precision fp32"), prompt(3));
    let each: Vec<_> = (0..130).map(|id| Example::new([&prompt[..], &[id]].concat())).collect();
    let logprobs: Vec<_> = trainer.score(&each).unwrap().iter().map(|own| f64::from(own[2])).collect();
    let mut order = Vec::from_iter(0..130);
    order.sort_by(|&a, &b| logprobs[b].total_cmp(&logprobs[a]));
    for (temperature, top_k, top_p) in [(1.0, 130, 1.0), (0.5, 20, 1.0), (2.0, 130, 0.3), (0.7, 40, 0.6)] {
        let mut weights: Vec<_> =
            order[..top_k].iter().map(|&id| (logprobs[id] / temperature).exp()).collect();
        let enough = top_p * weights.iter().sum::<f64>();
        weights.truncate(
            (1..top_k).find(|&count| weights[..count].iter().sum::<f64>() >= enough).unwrap_or(top_k),
        );
        let sampling = Sampling {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p,
            samples: DRAWS,
            ..endless(1)
        };
        let mut counts = [0.0; 130];
        for sample in trainer.generate(&[&prompt], &sampling, None).unwrap().concat() {
            counts[sample.tokens[0] as usize] += 1.0;
            assert_close(&[f64::from(sample.logprobs[0])], &[logprobs[sample.tokens[0] as usize]], 1e-5);
        }
        assert!(order[weights.len()..].iter().all(|&id| counts[id] == 0.0), "a token was not cut off");
        let expected = weights.iter().map(|weight| DRAWS as f64 * weight / weights.iter().sum::<f64>());
        let chi_squared: f64 =
            order.iter().zip(expected).map(|(&id, mean)| (counts[id] - mean).powi(2) / mean).sum();
        let freedom = weights.len() as f64 - 1.0;
        assert!(
            (chi_squared - freedom).abs() < 4.0 * (2.0 * freedom).sqrt(),
            "{chi_squared} with {freedom} degrees"
        );
    }
}

#[test]
fn a_sample_is_the_same_alone_and_among_255_others() {
    for (attention, flags) in [
        ("gqa(heads = 4, kv_heads = 2)", ""),
        ("gated_delta(2, key_dim = 8, value_dim = 8)", "--precision fp32"),
    ] {
        let mut trainer = trainer(attention, &format!("{flags} --sampler-memory 16MiB"));
        let prompts: Vec<_> = (0..128).map(|at| prompt(1 + (at * 37) % 50)).collect();
        let together = trainer.generate(&prompts, &Sampling { samples: 2, ..endless(8) }, None).unwrap();
        for at in [0, 1, 64, 127] {
            assert_eq!(
                trainer.generate(&prompts[at..=at], &endless(8), None).unwrap()[0][0],
                together[at][0]
            );
            assert_ne!(together[at][0].tokens, together[at][1].tokens);
        }
    }
}

#[test]
fn a_window_uses_its_pages_again_and_requests_wait_their_turn() {
    let mut trainer = trainer("gqa(heads = 4, kv_heads = 2, window = 21)", "--precision fp32");
    let prompts = [prompt(600), prompt(290), prompt(2)];
    let samples = trainer.generate(&prompts, &Sampling { samples: 150, ..endless(3) }, None).unwrap();
    for (prompt, own) in prompts.iter().zip(&samples) {
        assert_close(&own[149].logprobs, &scores(&mut trainer, prompt, &own[149]), 1e-5);
    }
    let long = trainer.generate(&prompts[2..], &endless(639), None).unwrap().concat();
    assert_close(&long[0].logprobs, &scores(&mut trainer, &prompts[2], &long[0]), 1e-5);
}

#[test]
fn requests_join_a_running_sampler_and_a_bad_one_harms_no_other() {
    let mut trainer = trainer("mha(2)", "--precision fp32");
    let expected = trainer.generate(&[prompt(5), prompt(40)], &endless(4), None).unwrap();
    let mut sampler = trainer.sampler(None).unwrap();
    assert_eq!(sampler.submit(&prompt(5), &endless(4)).unwrap(), 0);
    let mut drawn = sampler.step().unwrap();
    refused(sampler.submit(&[], &endless(4)), "the prompt has no token");
    refused(sampler.submit(&[130], &endless(4)), "the model's vocabulary has 130");
    refused(sampler.submit(&prompt(600), &endless(42)), "over the 641 that a row holds");
    refused(sampler.submit(&[1], &Sampling { top_p: f64::NAN, ..endless(1) }), "`top_p` is NaN");
    refused(sampler.submit(&[1], &Sampling { stop: vec!["a".into()], ..endless(1) }), "need a tokenizer");
    assert_eq!(sampler.submit(&prompt(40), &endless(4)).unwrap(), 1);
    while !sampler.is_idle() {
        drawn.extend(sampler.step().unwrap());
    }
    assert_eq!(Vec::from_iter(drawn.iter().map(|one| one.request)), [0, 0, 1, 0, 1, 0, 1, 1]);
    assert_eq!(Vec::from_iter(drawn.into_iter().filter_map(|one| one.finished)), expected.concat());
}

#[test]
fn generation_reads_the_present_weights_and_keeps_pending_gradients() {
    let (mut sampled, mut plain) = (trainer("mha(2)", "--lora 2"), trainer("mha(2)", "--lora 2"));
    let (examples, greedy) =
        ([Example::new([1, 2, 3, 4, 5, 6])], Sampling { temperature: Some(0.0), ..endless(3) });
    let before = sampled.generate(&[[1, 2]], &greedy, None).unwrap();
    for _ in 0..3 {
        assert_eq!(sampled.forward_backward(&examples).unwrap(), plain.forward_backward(&examples).unwrap());
        sampled.generate(&[prompt(50)], &endless(2), None).unwrap();
        assert_eq!(sampled.optimizer_step().unwrap(), plain.optimizer_step().unwrap());
    }
    let after = sampled.generate(&[[1, 2]], &greedy, None).unwrap();
    assert_ne!(after, before);
    assert_eq!(after, plain.generate(&[[1, 2]], &greedy, None).unwrap());

    let unseeded = Sampling { seed: None, ..endless(8) };
    let [first, second] = [0, 1].map(|_| sampled.generate(&[[1]], &unseeded, None).unwrap());
    assert_ne!(first, second);
    assert_eq!(first, plain.generate(&[[1]], &unseeded, None).unwrap());
    let stop = first[0][0].tokens[0];
    let mut fresh = trainer("mha(2)", "");
    let every = Sampling { stop_tokens: Some((0..130).collect()), ..endless(8) };
    let stopped = fresh.generate(&[[stop]], &every, None).unwrap().concat();
    assert_eq!((stopped[0].tokens.len(), stopped[0].stop_reason), (1, StopReason::Stop));
}

#[test]
fn every_format_of_a_prompt_gives_the_same_sample() {
    let folder = Folder::with_model();
    let (user, ids) = (json!([{ "role": "user", "content": "Hi" }]), [117, 58, 72, 105, EOS, 97, 58]);
    folder.write_lines(
        "p.jsonl",
        [
            json!({ "input_ids": ids }),
            json!({ "messages": user }),
            json!({ "prompt": user }),
            json!({ "instruction": "Hi" }),
            json!({ "prompt": "u:Hi</s>a:", "completion": "left off" }),
            json!({ "text": "u:Hi</s>a:" }),
            chat("Hi", "left off"),
        ],
    );
    let samples = lines(&folder.ok("generate base --data p.jsonl --max-tokens 9 --samples 2").stdout);
    assert!(
        samples.len() == 14 && samples.chunks(2).all(|own| own == &samples[..2]) && samples[0] != samples[1]
    );
    assert_eq!(folder.ok("generate base --prompt Hi --max-tokens 9").json(), samples[0]);
    assert_ne!(folder.ok("generate base --prompt Hi --max-tokens 9 --seed 1").json(), samples[0]);
    let ranks = "generate base --data p.jsonl --max-tokens 9 --samples 2 --precision fp32";
    let tokens = |text: &str| Vec::from_iter(lines(text).into_iter().map(|line| line["tokens"].clone()));
    let job = Job::start(&folder, 4, &format!("{ranks} --tp 2 --dp 2 --zero 3")).ok();
    assert_eq!(tokens(&job.stdout), tokens(&folder.ok(ranks).stdout));
}

#[test]
fn a_sample_ends_at_the_models_token_or_at_a_string() {
    let folder = Folder::with_model();
    let sample =
        |flags: &str| folder.ok(&format!("generate base --prompt Hi --max-tokens 1500 {flags}")).json();
    let (whole, count) = (sample(""), |line: &Value| line["tokens"].as_array().unwrap().len());
    assert_eq!((&whole["stop_reason"], &whole["tokens"][count(&whole) - 1]), (&json!("stop"), &json!(EOS)));
    let text = whole["text"].as_str().unwrap();
    assert!(!text.contains("</s>"));
    let at = text.as_bytes().windows(2).position(|pair| pair.iter().all(u8::is_ascii_alphabetic)).unwrap();
    let cut = sample(&format!("--stop {} --stop never", &text[at..at + 2]));
    assert_eq!((&cut["stop_reason"], &cut["text"]), (&json!("stop"), &json!(&text[..at])));
    let endless = sample("--stop-tokens");
    assert_eq!((&endless["stop_reason"], count(&endless)), (&json!("length"), 1500));
}

#[test]
fn what_cannot_be_generated_is_refused_before_any_line() {
    let folder = Folder::with_model();
    folder.write_lines("long.jsonl", [2, 4096, 2].map(|length| json!({ "input_ids": vec![1; length] })));
    folder.write("bad.jsonl", "{\"prompt\": \"a\"}\n{\"question\": \"b\"}\n");
    folder.write("notes.txt", "one\ntwo\n");
    for (flags, message) in [
        ("--data long.jsonl --max-tokens 2", "long.jsonl:2: a prompt of 4096 tokens and 2 more"),
        ("--data bad.jsonl", "bad.jsonl:2: expected `text`"),
        ("--data notes.txt", "for each prompt"),
        ("--prompt Hi --role critic", "a value head"),
        ("--prompt Hi --pp 2 --simulate", "generation in a pipeline is not built yet"),
        ("--prompt Hi --precision fp8", "generation in FP8 is not built yet"),
    ] {
        let outcome = folder.exits(1, &format!("generate base {flags}"));
        assert_eq!(outcome.says(message).stdout, "");
    }
    folder
        .ok("generate base --data bad.jsonl --max-tokens 1 --skip-bad-records")
        .says("passed over 1 bad record");
    folder.exits(2, "generate base");
}

#[test]
fn explain_states_the_samplers_memory_and_a_flag_raises_it() {
    let folder = Folder::with_plan();
    let explained = |plan: &str| folder.ok(&format!("explain {plan} --json")).json();
    folder.ok("compile m.sw -o more.plan --precision fp32 --seq 4096 --micro-batch 1 --recompute full --sampler-memory 64MiB");
    let (least, more) = (explained("m.plan"), explained("more.plan"));
    let used =
        |report: &Value| ["pass_bytes", "cache_bytes"].map(|key| report["generation"][key].as_u64().unwrap());
    for report in [&least, &more] {
        let end = report["generation"]["offset"].as_u64().unwrap() + used(report).iter().sum::<u64>();
        assert!(end <= report["peak_bytes"].as_u64().unwrap());
    }
    // Two layers keep 16 keys and 16 values of four bytes for each token.
    assert_eq!(used(&more)[1], more["generation"]["pools"][0]["pages"].as_u64().unwrap() * 16 * 2 * 32 * 4);
    assert!(used(&more).iter().sum::<u64>() > 63 << 20);
    assert!(folder.ok("explain more.plan").stdout.contains("256 sequences at once"));
}

#[test]
fn train_prints_samples_and_learns_as_it_would_have() {
    let folder = Folder::with_model();
    let train = "train base --data chats.jsonl --steps 5 --lr 0.01";
    folder.ok(&format!("{train} --out plain --log plain.jsonl"));
    let run = folder.ok(&format!(
        "{train} --out run --log log.jsonl --sample-data chats.jsonl --sample-every 2 --sample-tokens 4"
    ));
    assert_eq!(folder.column("log.jsonl", "loss"), folder.column("plain.jsonl", "loss"));
    let printed: Vec<_> = run.stderr.lines().filter_map(|line| line.split_once(", sample 1: ")).collect();
    assert_eq!(Vec::from_iter(printed.iter().map(|line| line.0)), ["step 0", "step 2", "step 4", "step 5"]);
    let last = lines(&folder.ok("generate run --data chats.jsonl --temperature 0 --max-tokens 4").stdout);
    assert_eq!(printed[3].1, format!("{:?}", last[0]["text"].as_str().unwrap()));
    folder.refused(
        &format!("{train} --out other --sample-data chats.jsonl --sample-tokens 9999"),
        "--sample-data: chats.jsonl:1",
    );
}
