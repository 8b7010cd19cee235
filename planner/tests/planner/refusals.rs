//! What cannot be compiled, and what the message says would work.

use shardwright_plan::Precision;
use shardwright_planner::{ComputeChoice, Error, Overrides, compile, compile_envelope};
use shardwright_spec::Recompute;

use crate::{GPT2, example, flags, parse, plan, qwen};

#[track_caller]
pub fn check(source: &str, overrides: Overrides, expected: &str) {
    let message = compile(&parse(source), &overrides).map(drop).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn what_is_not_built_is_refused_by_name() {
    let source = qwen("precision { attention.core = fp8(blockwise) }");
    check(&source, flags!(precision = ComputeChoice::Fp8), "(`layers.0.attention.core`) is not built yet");
    check(&qwen("cluster { gpu = \"mi300x\" }"), flags!(), "other vendors' accelerators");
}

#[test]
fn settings_out_of_range_say_what_would_work() {
    let source = qwen("");
    check(
        &source,
        flags!(gpu = "h100".into()),
        "there is no GPU `h100`; the choices are h100-80gb, h200, h800,",
    );
    check(&source, flags!(role = "judge".into()), "there is no role `judge`; the choices are actor");
    check(&source, flags!(tp = 0), "tp = 0; it must be at least 1");
    check(&source, flags!(zero = 4), "the ZeRO stage can be 0, 1, 2 or 3");
    check(&source, flags!(seq = 0), "seq = 0; it can be from 1 to");
    check(&source, flags!(micro_batch = u64::MAX), "it can be from 1 to 2147483647");
    check(&source, flags!(seq = 1 << 30, micro_batch = 2), "micro_batch can be up to 1");
    check(
        GPT2,
        flags!(seq = 17),
        "seq = 17 is longer than the model's table of learned positions; seq can be up to 16",
    );
    check(&source, flags!(precision = ComputeChoice::Fp32, state = Precision::Bf16), "set state = fp32");
}

#[test]
fn widths_that_the_kernels_cannot_take_are_refused() {
    let with = |from, to| qwen("").replace(from, to);
    check(&with("swiglu(64)", "swiglu(60)"), flags!(), "ffn = 60 in block `b` is not a multiple of 8");
    check(&with("swiglu(64)", "swiglu(60)"), flags!(), "it can be 56 or 64");
    check(&with("qk_norm", "head_dim = 520, qk_norm"), flags!(), "it can be up to 512");
    check(
        &with("hidden = 32", "hidden = 44").replace("qk_norm", "head_dim = 8, qk_norm"),
        flags!(),
        "hidden = 44 is not",
    );
}

#[test]
fn the_least_head_scratch_that_is_named_works() {
    let refusal = |bytes| compile(&parse(&qwen("")), &flags!(head_scratch_bytes = bytes)).err();
    let Some(Error::HeadScratch { least, .. }) = refusal(0) else { panic!("no scratch was accepted") };
    assert!(refusal(least).is_none() && refusal(least - 1).is_some());
}

#[test]
fn a_plan_that_does_not_fit_names_the_nearest_that_do() {
    let source = example("llama3-8b-8l");
    let asked = flags!(state = Precision::Fp32, micro_batch = 9, recompute = Recompute::None);
    check(
        &source,
        asked.clone(),
        "but one h100-80gb has 79.00 GiB; \
         it fits with micro_batch = 8, or with recompute = selective, or with state = bf16",
    );
    for nearest in [
        Overrides { micro_batch: Some(8), ..asked.clone() },
        Overrides { recompute: Some(Recompute::Selective), ..asked.clone() },
        Overrides { state: Some(Precision::Bf16), ..asked.clone() },
    ] {
        plan(&source, &nearest);
    }
    let small = Overrides { gpu: Some("a100-40gb".into()), micro_batch: Some(8), ..asked };
    check(&source, small.clone(), "it fits with recompute = full and state = bf16");
    check(&source.replace("* 8]", "* 32]"), small, "no micro-batch or recompute makes it fit");
    // The shortest rows, which the advice tries, do not suit blockwise FP8.
    check(&example("deepseek-v3"), flags!(), "but one h100-80gb has 79.00 GiB");
}

#[test]
fn sizes_beyond_64_bits_do_not_wrap_into_a_plan_that_fits() {
    let source = qwen("").replace("swiglu(64)", "swiglu(16777216)").replace("b * 2", "b * 128");
    check(&source, flags!(seq = 1 << 15, micro_batch = (1 << 16) - 1), "but one h100-80gb has 79.00 GiB");
}

#[test]
fn an_envelope_is_not_taken_on_trust() {
    let mut envelope = plan(&qwen(""), &flags!()).envelope;
    envelope.layout.recompute.pop();
    let message = compile_envelope(&envelope).unwrap_err().to_string();
    assert_eq!(message, "the layout sets recompute for 1 layers, and the model has 2");
    envelope.spec = "model".into();
    assert!(matches!(compile_envelope(&envelope), Err(Error::Spec(_))));
}
