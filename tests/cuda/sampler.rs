//! Whole samplers in BF16, with each mixer: against the CPU, and the same bits in a pass of any size.

use libtest_mimic::{Failed, Trial};
use shardwright::runtime::{Device, Plan, Sampling, Trainer};
use shardwright_cli::probe::relative_error;
use shardwright_plan::Precision;
use shardwright_planner::Overrides;
use shardwright_runtime::PlanInternals;

const BLOCKS: [(&str, &str); 7] = [
    ("split", "attention = gqa(heads = 4, kv_heads = 2, head_dim = 64), mlp = swiglu(328)"),
    (
        "dense",
        "attention = gqa(heads = 8, kv_heads = 2, head_dim = 128, qk_norm = true), mlp = swiglu(328, bias = true)",
    ),
    // Every token takes all the experts, so that rounding changes no choice.
    (
        "sinks",
        "attention = sink_gqa(heads = 6, kv_heads = 2, head_dim = 24, window = 20), mlp = moe(experts = 2, top_k = 2, ffn = 64, bias = true)",
    ),
    ("wide", "attention = gqa(heads = 2, kv_heads = 1, head_dim = 512, cap = 2), mlp = gelu(64)"),
    ("latent", "attention = mla(heads = 4, kv_rank = 512), mlp = gelu(64)"),
    ("delta", "attention = gated_delta(key_heads = 2, value_heads = 4), mlp = swiglu(64)"),
    ("scan", "attention = mamba2(heads = 4, head_dim = 24, state = 40), mlp = swiglu(64)"),
];

fn plan(block: &str) -> anyhow::Result<Plan> {
    // At the wider, each product's terms are split among a cluster.
    let (hidden, deviation) = if block.contains("swiglu(328)") { (1096, 0.03) } else { (320, 0.06) };
    let source = format!(
        "model m {{ vocab = 3001, hidden = {hidden}, init_std = {deviation}, layers = [b * 2], block b {{ {block} }}, head lm {{ soft_cap = 9 }} }}
         role actor {{ loss = none }}{}",
        if block.contains("mla") { "\nlora { rank = 8, targets = [attention.kv_up, lm] }" } else { "" }
    );
    // These take their norms' results in two terms.
    let residual =
        ["head_dim = 64", "gated_delta"].iter().any(|own| block.contains(own)).then_some(Precision::Fp32);
    let overrides =
        Overrides { seq: Some(384), sampler_bytes: Some(400 << 20), residual, ..crate::cards::overrides() };
    Ok(Plan::from_compiled(shardwright_driver::compile(
        &shardwright_spec::parse("m.sw", &source)?,
        &overrides,
    )?)?)
}

fn compiles(block: &str) -> Result<(), Failed> {
    let plan = plan(block)?;
    let mut body = shardwright_driver::compile_sampler(plan.envelope(), plan.body())?.body;
    let mut own = body.cuda.kernels.split_off(plan.body().cuda.kernels.len());
    // The others differ only in their sizes.
    let mut seen = std::collections::BTreeSet::new();
    own.retain(|kernel| {
        seen.insert((kernel.entry.clone(), kernel.chained, kernel.source.contains("activated")))
    });
    body.cuda.kernels = own;
    crate::cards::compiles(&body)
}

fn runs(block: &str) -> Result<(), Failed> {
    let plan = plan(block)?;
    let [mut cpu, mut gpu] = [Trainer::new(&plan, Device::Cpu)?, Trainer::new(&plan, Device::Cuda)?];
    gpu.set_poison(true);
    for trainer in [&mut cpu, &mut gpu] {
        trainer.init_weights()?;
        // They start as zeros, which would hide them.
        for adapter in plan.parameters().filter(|own| own.name.ends_with(".lora_b.weight")) {
            let values = (0..adapter.shape.iter().product()).map(|at: usize| 0.1 * (at as f32).sin());
            trainer.set_parameter(&adapter.name, &Vec::from_iter(values))?;
        }
    }
    let prompt = |index: u32| {
        Vec::from_iter((0..[300, 1, 37, 18][index.min(3) as usize]).map(|at| (at * at + 7 * index) % 3001))
    };
    let prompts = Vec::from_iter((0..128).map(prompt));
    let sampling = Sampling {
        max_tokens: Some(24),
        samples: 2,
        seed: Some(5),
        top_k: Some(900),
        top_p: 0.9,
        prompt_logprobs: true,
        top_logprobs: 5,
        ..Sampling::default()
    };
    let together = gpu.generate(&prompts, &sampling, None)?;
    for (prompt, among) in prompts.iter().zip(&together).take(3) {
        let alone = gpu.generate(&[prompt], &Sampling { samples: 1, ..sampling.clone() }, None)?;
        (alone[0][0] == among[0]).then_some(()).ok_or("a sample depends on its batch")?;
        let whole = [&prompt[..], &among[1].tokens].concat();
        let given =
            cpu.generate(&[whole], &Sampling { max_tokens: Some(1), samples: 1, ..sampling.clone() }, None)?;
        let got = [among[1].prompt_logprobs.clone().unwrap_or_default(), among[1].logprobs.clone()].concat();
        let tops = |all: &[Vec<(u32, f32)>]| Vec::from_iter(all.concat().into_iter().map(|(_, own)| own));
        let got_tops = [tops(&among[1].prompt_top), tops(&among[1].top)].concat();
        let error = relative_error(&got, given[0][0].prompt_logprobs.as_deref().unwrap_or_default())
            .max(relative_error(&got_tops, &tops(&given[0][0].prompt_top)));
        (error <= crate::tolerance(shardwright_plan::DType::Bf16))
            .then_some(())
            .ok_or(format!("it is {error:.1e} from the CPU"))?;
    }
    Ok(())
}

pub fn trials(no_nvrtc: bool, no_gpu: bool) -> impl Iterator<Item = Trial> {
    BLOCKS.into_iter().flat_map(move |(name, block)| {
        [
            Trial::test(format!("compiles::sampler::{name}"), move || compiles(block))
                .with_ignored_flag(no_nvrtc),
            Trial::test(format!("runs::sampler::{name}"), move || runs(block)).with_ignored_flag(no_gpu),
        ]
    })
}
