//! The cost model and its profiles. Nothing here is timed.

use shardwright_plan::Precision;
use shardwright_planner::gpu::{self, Figure, Gpu, Sample};
use shardwright_planner::{Overrides, Report, Shape, compile_envelope, explain};

use crate::{example, flags, plan};

fn h100() -> Gpu {
    let mut profile = (*gpu::find("h100-80gb").unwrap()).clone();
    profile.samples.clear();
    profile
}

fn llama(overrides: Overrides) -> Report {
    explain(&plan(&example("llama3-8b-8l"), &Overrides { micro_batch: Some(1), ..overrides }))
}

#[test]
fn the_steps_of_docs_performance_are_predicted_within_five_percent() {
    for (name, state, measured) in [
        ("qwen3-0.6b", Precision::Bf16, 106_200.0),
        ("qwen3-0.6b", Precision::Fp32, 104_890.0),
        ("llama3.2-1b", Precision::Bf16, 73_220.0),
        ("llama3-8b-8l", Precision::Bf16, 44_080.0),
        ("qwen3-30b-a3b-4l", Precision::Bf16, 149_180.0),
    ] {
        let predicted = explain(&plan(&example(name), &flags!(state = state))).estimate.tokens_per_s;
        assert!((predicted / measured - 1.0).abs() <= 0.05, "{name}: {predicted} against {measured}");
    }
}

/// The H800 is the same chip, so the shares that cut a data sheet's peaks must follow the H100's measured rates.
#[test]
fn a_data_sheet_is_cut_to_what_the_h100_held() {
    let rates = |name| {
        let gpu = gpu::find(name).unwrap();
        let attention = [(64, false), (64, true), (128, false), (128, true)];
        let attention = attention.map(|(dim, gradient)| gpu.attention_rate(dim, gradient));
        [&[gpu.gemm_rate(1), gpu.gemm_rate(2), gpu.byte_rate()], &attention[..]].concat()
    };
    for (cut, held) in rates("h800").into_iter().zip(rates("h100-80gb")) {
        assert!((cut / held - 1.0).abs() <= 0.02, "{cut} against {held}");
    }
}

#[test]
fn mfu_counts_six_flops_for_each_weight_and_causal_attention() {
    let estimate = llama(flags!(recompute = shardwright_spec::Recompute::Full)).estimate;
    let weights = 8.0 * 4096.0 * (4096.0 * 2.0 + 1024.0 * 2.0 + 3.0 * 14336.0) + 128_256.0 * 4096.0;
    let token = 6.0 * weights + 8.0 * 12.0 * 2048.5 * 4096.0;
    assert!((estimate.mfu * 989.4e12 / estimate.tokens_per_s / token - 1.0).abs() <= 1e-12);
}

#[test]
fn a_step_is_its_kernels_its_exposed_communication_and_its_bubble() {
    let report = llama(flags!(tp = 2, pp = 2, dp = 4, zero = 3));
    let time = report.estimate;
    let kernels: f64 = report.time.iter().map(|kind| kind.seconds).sum();
    let parts = [kernels, time.exposed_communication_seconds, time.bubble_seconds];
    assert!(parts.iter().all(|&part| part > 0.02 * time.step_seconds), "{report}");
    assert!((parts.iter().sum::<f64>() / time.step_seconds - 1.0).abs() <= 1e-9, "{report}");
    let places: Vec<_> = report.mesh.iter().map(|axis| (axis.name, axis.place.as_str())).collect();
    assert_eq!(places, [("tp", "inside a node"), ("dp", "inside a node"), ("pp", "over the network")]);
}

#[test]
fn a_loss_over_the_steps_load_costs_a_forward_pass() {
    let source = example("mixtral-8x7b").replace("* 32]", "* 2]");
    let flags = flags!(pp = 2, global_batch = 4);
    let [twice, once] =
        [source.clone(), source.replace(", per = batch", "")].map(|one| explain(&plan(&one, &flags)));
    let forwards = |report: &Report| report.time.iter().find(|kind| kind.op == "experts").unwrap().count;
    assert_eq!([&twice, &once].map(forwards), [16, 8]);
    let kernels: f64 = twice.time.iter().map(|kind| kind.seconds).sum();
    assert!((kernels / twice.estimate.compute_seconds - 1.0).abs() <= 1e-9, "{twice}");
    assert!(twice.estimate.step_seconds >= 1.2 * once.estimate.step_seconds, "{twice}");
}

#[test]
fn a_collective_goes_at_the_rate_of_the_slowest_link_that_it_crosses() {
    let gb_per_s = |node_gpus| {
        let mut profile = h100();
        profile.node_gpus = node_gpus;
        let report = llama(flags!(dp = 8, gpu_profile = profile));
        let sum = &report.traffic[0][0];
        (sum.link, (sum.sent_bytes as f64 / sum.seconds / 1e10).round() * 10.0)
    };
    // Sums run beside the backward pass, on 16 blocks. Two ranks in a node have two adapters.
    assert_eq!([8, 2, 1].map(gb_per_s), [("node", 320.0), ("network", 90.0), ("network", 50.0)]);
}

#[test]
fn gradients_are_summed_mostly_under_the_backward_pass() {
    let report = llama(flags!(dp = 8));
    let (all, exposed) = (report.traffic[0][0].seconds, report.estimate.exposed_communication_seconds);
    assert!((0.1 * all..0.5 * all).contains(&exposed), "{exposed} of {all}");
}

#[test]
fn a_collective_overlaps_only_where_that_is_worth_the_room() {
    let overlapped = |tp| {
        let report = llama(flags!(tp = tp, sp = true));
        report.traffic[0]
            .iter()
            .filter(|row| row.overlapped && row.kind != "all_reduce")
            .map(|row| row.count)
            .sum::<u64>()
    };
    // The fewer the ranks, the longer their GEMMs and the less they send.
    assert!(overlapped(2) < overlapped(8), "{} and {}", overlapped(2), overlapped(8));
}

#[test]
fn the_order_of_launches_costs_where_two_streams_communicate() {
    let cost = |layout: Overrides| {
        let [ordered, free] = [false, true].map(|unordered_launches| {
            let mut profile = h100();
            profile.unordered_launches = unordered_launches;
            llama(Overrides { gpu_profile: Some(profile), ..layout.clone() }).estimate.step_seconds
        });
        ordered / free
    };
    assert_eq!([cost(flags!(dp = 8, zero = 3)), cost(flags!(pp = 4))], [1.0; 2]);
    assert!(cost(flags!(tp = 2, dp = 4, zero = 3)) > 1.0 && cost(flags!(tp = 2, pp = 4, vpp = 2)) > 1.0);
}

#[test]
fn a_sample_corrects_the_shapes_near_it() {
    let micros = |samples: Vec<Sample>, label: &str| {
        let mut profile = h100();
        profile.samples = samples;
        let routines = llama(flags!(gpu_profile = profile)).routines;
        let mut ops = routines.iter().flat_map(|routine| &routine.ops);
        1e6 * ops.find(|op| op.label == label).unwrap().seconds
    };
    let shape = Shape::Gemm { element_bytes: 2, m: 4096, n: 6144, k: 4096 };
    let with_sample = |label| micros(vec![Sample { kernel: None, shape, bytes: None, us: 900.0 }], label);
    assert!((with_sample("attention.qkv") - 900.0).abs() <= 1.0);
    assert_eq!(with_sample("attention_norm"), micros(Vec::new(), "attention_norm"));
}

#[test]
fn a_plan_carries_a_profile_that_is_not_built_in() {
    let mut profile = h100();
    (profile.name, profile.bf16_gemm_tflops) = ("ours".into(), Figure::Measured(341.0));
    let first = plan(&example("llama3-8b-8l"), &flags!(gpu_profile = profile));
    let again = explain(&compile_envelope(&first.envelope).unwrap());
    assert_eq!((again.layout.gpu.as_str(), again.estimate), ("ours", explain(&first).estimate));
    assert!(again.estimate.tokens_per_s <= 0.6 * 44_070.0);
}

#[test]
fn a_faulty_profile_is_refused() {
    for (from, to, expected) in [
        ("\"version\":1", "\"version\":2", "has version 2, and this Shardwright reads version 1"),
        ("shardwright-gpu", "other", "lacks \"format\""),
        ("\"node_gpus\":8", "\"node_gpus\":0", "has node_gpus = 0"),
        ("680.58", "-1", "has bf16_gemm_tflops = -1"),
        ("\"measured\"", "\"guessed\"", "expected one of `measured`, `data_sheet`, `assumed`"),
        ("launch_us", "lunch_us", "unknown field `lunch_us`"),
    ] {
        let message = Gpu::parse(&h100().text().replace(from, to)).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn paired_passes_hide_most_of_what_is_exposed() {
    for (name, flags) in [
        ("llama3-8b-8l", flags!(gpus = 8, tp = 8, sp = true, global_batch = 64)),
        (
            "qwen3-30b-a3b",
            flags!(
                gpus = 64,
                pp = 2,
                ep = 32,
                zero = 1,
                global_batch = 2048,
                seq = 4096,
                micro_batch = 1,
                recompute = shardwright_spec::Recompute::Full
            ),
        ),
    ] {
        let time = |overlap| {
            let flags = shardwright_planner::Overrides { overlap: Some(overlap), ..flags.clone() };
            shardwright_planner::explain(&plan(&crate::example(name), &flags)).estimate
        };
        let (alone, paired) = (time(false), time(true));
        assert!((paired.compute_seconds / alone.compute_seconds - 1.0).abs() < 0.02, "{name}");
        let hidden = alone.step_seconds - paired.step_seconds;
        assert!(
            hidden > 0.3 * alone.compute_seconds.min(alone.exposed_communication_seconds),
            "{name}: {alone:?} {paired:?}"
        );
        assert!(
            paired.step_seconds > alone.compute_seconds.max(0.8 * alone.exposed_communication_seconds),
            "{name}"
        );
    }
}

#[test]
fn tensor_parallel_collectives_go_in_chunks_only_where_that_is_quicker() {
    let time = |seq, tp_chunks| {
        let flags = flags!(gpus = 8, tp = 8, sp = true, seq = seq, global_batch = 8, micro_batch = 1);
        let plan =
            plan(&crate::example("llama3-8b-8l"), &shardwright_planner::Overrides { tp_chunks, ..flags });
        let report = shardwright_planner::explain(&plan);
        assert_eq!(report.tp_in_chunks, tp_chunks.map_or(seq == 8192, |count| count > 1));
        report.estimate.step_seconds
    };
    assert!(time(8192, None) < 0.99 * time(8192, Some(1)));
    assert!(time(512, None) == time(512, Some(1)) && time(512, None) < time(512, Some(4)));
}
