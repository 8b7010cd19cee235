//! Whole plans: their programs, state, memory and report.

use shardwright_plan::{Category, DType, Op, Plan, Precision, Program, Recompute};
use shardwright_planner::{ComputeChoice, explain};
use shardwright_spec as spec;

use crate::{GPT2, example, flags, llama, plan, qwen};

const GIB: f64 = (1u64 << 30) as f64;

fn calls(plan: &Plan, program: Program) -> String {
    let calls = plan.body.stages[0].calls(program, 0).iter().map(|call| {
        let routine = &plan.body.routines[call.routine.0 as usize];
        format!("{}:{}", call.unit, routine.name.rsplit('.').next().unwrap())
    });
    calls.collect::<Vec<_>>().join(" ")
}

/// The types of a parameter's weight, its copy, its gradient and its moments, as far as it has them.
fn types(plan: &Plan, name: &str) -> String {
    let parameter = plan.body.state.parameters.iter().find(|parameter| parameter.name == name).unwrap();
    plan.body.stages[0].buckets[parameter.homes[0].bucket as usize]
        .places()
        .iter()
        .map(|(_, place)| place.dtype.to_string())
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn the_programs_visit_the_units_in_order() {
    let plan = plan(&qwen(""), &flags!());
    assert_eq!(calls(&plan, Program::Prepare), "model:prepare");
    assert_eq!(
        calls(&plan, Program::Forward),
        "embedding:forward layers.0:forward layers.1:forward head:forward"
    );
    assert_eq!(calls(&plan, Program::Score), "head:score");
    assert_eq!(
        calls(&plan, Program::Backward),
        "head:input_gradient head:weight_gradient layers.1:input_gradient layers.1:weight_gradient \
         layers.0:input_gradient layers.0:weight_gradient embedding:weight_gradient"
    );
    assert_eq!(
        calls(&plan, Program::Update),
        "embedding:squares layers.0:squares layers.1:squares head:squares model:clip \
         embedding:update layers.0:update layers.1:update head:update"
    );
}

#[test]
fn state_has_the_types_of_its_precision() {
    let source = llama("train { freeze = [layers[0]] }").replace("tied = false", "bias = true");
    let (fp32, mixed) = (plan(&source, &flags!(precision = ComputeChoice::Fp32)), plan(&source, &flags!()));
    let lean = plan(&source, &flags!(state = Precision::Bf16));
    assert_eq!(types(&fp32, "layers.1.mlp.up.weight"), "f32 f32 f32 f32");
    assert_eq!(types(&mixed, "layers.1.mlp.up.weight"), "f32 bf16 f32 f32 f32");
    assert_eq!(types(&mixed, "layers.0.mlp.up.weight"), "bf16");
    assert_eq!(types(&lean, "layers.1.mlp.up.weight"), "bf16 bf16 bf16 bf16");
    assert_eq!(types(&lean, "embedding.weight"), "bf16 bf16 bf16 bf16");
    // What the head adds to, once for each chunk, is summed in FP32.
    assert_eq!(types(&lean, "lm.weight"), "bf16 f32 bf16 bf16");
    assert_eq!(types(&lean, "lm.bias"), "bf16 f32 bf16 bf16");
    assert_eq!(
        types(&plan(GPT2, &flags!(state = Precision::Bf16)), "embedding.weight"),
        "bf16 f32 bf16 bf16"
    );
}

#[test]
fn joined_parameters_lie_end_to_end_in_one_bucket() {
    // Each bias has 96 bytes at most, so aligning them one by one would leave gaps.
    let plan = plan(&GPT2.replace("hidden = 32", "hidden = 24").replace("heads = 4", "heads = 3"), &flags!());
    for leaf in ["weight", "bias"] {
        let [q, k, v] = ["q", "k", "v"].map(|part| {
            let name = format!("layers.1.attention.{part}.{leaf}");
            plan.body.state.parameters.iter().find(|parameter| parameter.name == name).unwrap()
        });
        for (first, second) in [(q, k), (k, v)] {
            let [first_home, second_home] = [first.homes[0], second.homes[0]];
            assert_eq!(
                (first_home.bucket, first_home.first + first.elements()),
                (second_home.bucket, second_home.first)
            );
        }
    }
}

#[test]
fn frozen_layers_at_the_bottom_keep_no_activations_and_have_no_backward() {
    let activations = |layers: usize| {
        let source =
            llama("train { freeze = [embedding, layers] }").replace("b * 2", &format!("b * {layers}"));
        let plan = plan(&source, &flags!());
        assert_eq!(calls(&plan, Program::Backward), "head:input_gradient head:weight_gradient");
        plan.body.stages[0].regions_of(Category::Activations).map(|region| region.bytes).sum::<u64>()
    };
    // The final norm's input and output.
    assert_eq!([activations(1), activations(6)], [2 * 2048 * 32 * DType::Bf16.bytes(); 2]);
}

#[test]
fn the_vocabulary_is_padded_to_both_multiples_and_the_padding_is_not_scored() {
    for (multiple, stored) in [(1, 128), (48, 192), (100, 1600), (256, 256)] {
        let plan = plan(&qwen("").replace("tied = true", &format!("pad_multiple = {multiple}")), &flags!());
        let mut ops = plan.body.routines.iter().flat_map(|routine| &routine.ops);
        let head = ops.find_map(|op| if let Op::Head(head) = op { Some(head) } else { None }).unwrap();
        assert_eq!((head.vocab, head.weight.rows), (100, stored));
        assert_eq!(plan.body.state.parameters.last().unwrap().shape(), [100, 32]);
    }
}

#[test]
fn more_layers_add_no_routines() {
    let routines = |layers: &str| plan(&qwen("").replace("b * 2", layers), &flags!()).body.routines.len();
    assert_eq!(routines("b * 500"), routines("b"));
    // A layer that recomputes differs in its forward and its one backward routine, and shares its two update routines.
    assert_eq!(
        plan(&qwen("train { recompute layers[0] = full }"), &flags!()).body.routines.len(),
        routines("b") + 2
    );
}

#[test]
fn the_benchmark_models_stay_within_their_memory() {
    for (name, limit) in [("qwen3-0.6b", 23.5), ("llama3.2-1b", 27.5), ("llama3-8b-8l", 38.5)] {
        let flags =
            flags!(state = Precision::Bf16, seq = 4096, micro_batch = 4, recompute = spec::Recompute::None);
        let report = explain(&plan(&example(name), &flags));
        assert!(report.peak_bytes as f64 / GIB <= limit, "{name}\n{report}");
        assert_eq!(report.memory.iter().map(|part| part.bytes).sum::<u64>(), report.peak_bytes);
    }
}

#[test]
fn auto_takes_the_least_recompute_that_fits() {
    let source = example("qwen3-0.6b");
    let mut seen = Vec::new();
    for micro_batch in [4, 20, 40] {
        let plan = plan(&source, &flags!(micro_batch = micro_batch, recompute = spec::Recompute::Auto));
        let mut envelope = plan.envelope;
        let most = *envelope.layout.recompute.iter().max().unwrap();
        seen.push(most);
        // One step less, in the last layer that took one, no longer fits.
        let last = envelope.layout.recompute.iter_mut().rfind(|layer| **layer == most).unwrap();
        *last = if most == Recompute::Full { Recompute::Selective } else { Recompute::None };
        assert_eq!(shardwright_planner::compile_envelope(&envelope).is_ok(), most == Recompute::None);
    }
    assert_eq!(seen, [Recompute::None, Recompute::Selective, Recompute::Full]);
}

#[test]
fn a_step_costs_the_textbook_flops() {
    let report = explain(&plan(&llama(""), &flags!(seq = 16, micro_batch = 2, global_batch = 6)));
    let flops =
        |prefix| report.time.iter().filter(|kind| kind.op.contains(prefix)).map(|kind| kind.flops).sum();
    let (tokens, layers, matrices) = (96.0, 2.0, 32.0 * (32.0 + 16.0 + 16.0 + 32.0 + 3.0 * 64.0));
    // A query sees 8.5 keys on average, in 7 products over 32 elements.
    let expected = [
        6.0 * tokens * layers * matrices,
        2.0 * 7.0 * tokens * layers * 8.5 * 32.0,
        6.0 * tokens * 128.0 * 32.0,
    ];
    assert_eq!(["matmul", "attention", "head"].map::<_, f64>(flops), expected);
    assert_eq!(report.micro_batches, 3);
}

#[test]
fn explain_lists_the_fusions_and_the_flag_turns_them_off() {
    let fusions = |source: &str, fusion| {
        let report = explain(&plan(source, &flags!(fusion = fusion)));
        report.fusions.iter().map(|fusion| fusion.pattern).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(
        fusions(&qwen(""), true),
        "joined_projections residual residual_gradient late_rounding qk_norm_rope result_recomputed gated_matmul"
    );
    assert_eq!(
        fusions(&llama("").replace("swiglu(64)", "swiglu(64, bias = true)"), true),
        "bias joined_projections residual residual_gradient late_rounding result_recomputed"
    );
    assert_eq!(fusions(GPT2, true), "bias joined_projections residual residual_gradient result_recomputed");
    assert_eq!([fusions(&qwen(""), false), fusions(GPT2, false)], ["", ""]);
}

#[test]
fn a_flag_wins_over_the_spec_and_the_spec_over_a_default() {
    let batch = |source: &str, flags| {
        let batch = plan(source, &flags).body.batch;
        (batch.seq, batch.micro_batch, batch.global_batch)
    };
    assert_eq!(batch(&qwen(""), flags!()), (2048, 1, 1));
    assert_eq!(batch(GPT2, flags!(micro_batch = 3)), (16, 3, 3));
    assert_eq!(batch(&qwen("train { seq = 64, global_batch = 8 }"), flags!(seq = 32)), (32, 1, 8));
}
