//! FP8 on the CPU: casts against PyTorch's, scales, and whole models under each recipe.

use half::bf16;
use shardwright::runtime::{Checkpoint, Device, Example, Plan, Trainer};
use shardwright_cli::probe::{Probe, relative_error, values};
use shardwright_plan::DType::{self, Bf16, E4m3, E5m2, F32};
use shardwright_plan::op::{Cast, CollectiveKind, Fp8, Quantized, Scaling, Source, fp8_max};
use shardwright_plan::{Access, Op, Phase, Program};
use shardwright_planner::{ComputeChoice, Overrides};
use shardwright_runtime::PlanInternals;
use shardwright_runtime::backend::Backend;
use shardwright_runtime::cpu::CpuBackend;
use shardwright_spec::Recompute;

/// The bytes and numbers that a 256 x 256 matrix becomes, and its factors. `amax` is for one scale.
fn quantise(
    x: impl Fn(u64) -> f32,
    dtype: DType,
    scaling: Scaling,
    amax: Option<f32>,
) -> (Vec<u8>, Vec<f32>, Vec<f32>) {
    let mut probe = Probe::default();
    let (x, out) = (probe.floats(Bf16, 256, 256, (0..).map(x)), probe.blank(dtype, 256, 256));
    let (amax, (rows, cols)) =
        (amax.map(|amax| probe.floats(F32, 1, 1, [amax].into_iter())), scaling.factors(256, 256));
    let (factors, power_of_two) = (probe.blank(F32, rows, cols), scaling == Scaling::Runs32);
    let plain = Some(Quantized { values: out, factors });
    let cast = Cast { scaling, power_of_two, amax, seen: None, plain, transposed: None };
    let op = Fp8::Quantize { source: Source::Matrix { x }, cast, recomputed: None };
    let mut cpu = CpuBackend::new(probe.body(vec![Op::Fp8(op)], 1, 1).unwrap(), 0).unwrap();
    probe.load(&mut cpu).unwrap();
    cpu.run(Program::Forward, 0, 0).unwrap();
    let image = cpu.read(0, probe.bytes()).unwrap();
    (image[out.offset as usize..][..1 << 16].to_vec(), values(&image, 0, &out), values(&image, 0, &factors))
}

#[test]
fn casts_are_pytorchs_in_range_and_saturate_beyond_it() {
    let every = |bits: u64| bf16::from_bits(bits as u16).to_f32();
    for (dtype, pytorch) in
        [E4m3, E5m2].into_iter().zip(include_bytes!("../fixtures/fp8_casts.bin").chunks(1 << 16))
    {
        let (bytes, numbers, factors) = quantise(every, dtype, Scaling::Tensor, Some(fp8_max(dtype)));
        assert_eq!(factors, [1.0]);
        for (at, x) in (0..1 << 16).map(every).enumerate() {
            match x.abs() <= fp8_max(dtype) {
                true => assert_eq!(bytes[at], pytorch[at], "{x} as {dtype}"),
                false if x.is_nan() => assert!(numbers[at].is_nan()),
                false => assert_eq!(numbers[at], fp8_max(dtype).copysign(x), "{x} as {dtype}"),
            }
        }
    }
}

#[test]
fn zero_blocks_stay_zeros_and_a_block_that_is_not_finite_spoils_only_itself() {
    let single = |value| move |at| if at == 200 { value } else { 0.0 };
    let (_, numbers, factors) = quantise(single(1.0), E4m3, Scaling::Tiles, None);
    assert_eq!((numbers[200], numbers.iter().sum::<f32>()), (448.0, 448.0));
    assert_eq!(factors, [1.0, 1.0 / 448.0, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
    assert_eq!(quantise(|_| 0.0, E5m2, Scaling::Tensor, Some(0.0)).2, [1.0]);
    // 448 / 3 is rounded down to 128. The seventh run of row 0 holds the element.
    assert_eq!(quantise(single(3.0), E4m3, Scaling::Runs32, None).2[6 * 256], 1.0 / 128.0);
    assert!(quantise(single(1e-39), E4m3, Scaling::Runs128, None).2.iter().all(|factor| factor.is_normal()));
    for bad in [f32::INFINITY, f32::NAN] {
        let factors = quantise(single(bad), E4m3, Scaling::Runs128, None).2;
        assert_eq!((0..512).filter(|&at| factors[at].is_nan()).collect::<Vec<_>>(), [256]);
    }
}

fn compile(precision: &str, overrides: Overrides) -> anyhow::Result<shardwright_plan::Plan> {
    compile_with(136, precision, overrides)
}

fn compile_with(ffn: u64, precision: &str, overrides: Overrides) -> anyhow::Result<shardwright_plan::Plan> {
    let source = format!(
        "model m {{ vocab = 64, hidden = 160, layers = [b * 4]
           block b {{ attention = gqa(heads = 4, kv_heads = 2, qkv_bias = true), mlp = swiglu({ffn}) }} }}
         precision {{ {precision} }}
         train {{ seq = 36, optimizer = adamw(lr = 1e-4) }}"
    );
    Ok(shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source)?, &overrides)?)
}

fn trainer(precision: &str, overrides: Overrides) -> Trainer {
    trainer_of(compile(precision, overrides).unwrap())
}

fn trainer_of(plan: shardwright_plan::Plan) -> Trainer {
    let plan = Plan::from_compiled(plan).unwrap();
    let mut trainer = Trainer::simulated(&plan, Device::Cpu).unwrap();
    trainer.set_poison(true);
    trainer.init_weights().unwrap();
    trainer
}

fn examples() -> Vec<Example> {
    (1..5)
        .map(|seed| Example::new((0..37).map(|at| (at * at * seed + at / 3) % 64).collect::<Vec<u32>>()))
        .collect()
}

/// All gradients of the second step, which under delayed scaling is the first that has a history.
fn gradients(trainer: &mut Trainer) -> Vec<f32> {
    (0..2).for_each(|_| _ = trainer.step(&examples()).unwrap());
    let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
    names.iter().flat_map(|name| trainer.gradient(name).unwrap()).collect()
}

#[test]
fn each_recipe_is_near_bf16_under_any_layout_and_recompute_changes_no_bit() {
    let b200 = || Overrides { gpu: Some("b200".into()), ..Overrides::default() };
    let bf16 = gradients(&mut trainer("", b200()));
    for recipe in ["tensorwise", "delayed", "blockwise", "mxfp8"] {
        let run = |overrides| gradients(&mut trainer(&format!("default = fp8({recipe})"), overrides));
        let plain = run(b200());
        assert_eq!(run(Overrides { recompute: Some(Recompute::Full), ..b200() }), plain, "{recipe}");
        let split = Overrides {
            tp: Some(2),
            sp: Some(true),
            pp: Some(2),
            zero_bubble: Some(true),
            dp: Some(2),
            zero: Some(3),
            ..b200()
        };
        // Three bits of mantissa round by up to 6%, and two by 12%.
        for error in [relative_error(&plain, &bf16), relative_error(&run(split), &bf16)] {
            assert!((0.02..=0.25).contains(&error), "{recipe}: {error}");
        }
    }
}

#[test]
fn a_run_under_delayed_scaling_resumes_to_the_same_bits() {
    let (folder, precision) = (tempfile::tempdir().unwrap(), "default = fp8(delayed)");
    let mut unbroken = trainer(precision, Overrides::default());
    gradients(&mut unbroken);
    unbroken.save(folder.path(), None).unwrap();
    let mut resumed = trainer(precision, Overrides::default());
    resumed.resume(&Checkpoint::open(folder.path()).unwrap()).unwrap();
    // Scoring records no amax.
    resumed.score(&[Example::new([63; 30])]).unwrap();
    assert_eq!(gradients(&mut resumed), gradients(&mut unbroken));
}

#[test]
fn the_first_and_last_layers_are_global_whatever_the_pipeline() {
    let precision = "default = fp8(blockwise), layers[..1] = bf16, layers[-1..] = bf16";
    let plan =
        compile(precision, Overrides { tp: Some(2), pp: Some(2), vpp: Some(2), ..Overrides::default() })
            .unwrap();
    let text = shardwright_planner::explain(&plan).to_string();
    let middle = text.split("layers[").find(|run| run.starts_with("1..3]")).unwrap();
    assert!(middle.contains("fp8(blockwise): attention.q"), "{text}");
    let body = plan.body;
    let mut gemms = std::collections::BTreeMap::<_, [usize; 2]>::new();
    let listings = body.stages.iter().flat_map(|stage| &stage.programs);
    for call in listings
        .filter(|listing| matches!(listing.program, Program::Forward | Program::Backward))
        .flat_map(|listing| &listing.calls)
    {
        for op in &body.routines[call.routine.0 as usize].ops {
            match op {
                Op::Matmul(op) => gemms.entry(&call.unit).or_default()[usize::from(op.scales.is_some())] += 1,
                Op::Collective(op) => assert_eq!(op.out.dtype, Bf16),
                _ => {}
            }
        }
    }
    // A BF16 layer has two more, with SwiGLU in their epilogues.
    assert_eq!(gemms.into_values().collect::<Vec<_>>(), [[10, 0], [0, 12], [0, 12], [10, 0]]);
}

#[test]
fn a_bucket_of_only_fp8_weights_verifies_under_each_sharding() {
    for (zero, sp) in (0..4).flat_map(|zero| [(zero, false), (zero, true)]) {
        let overrides =
            Overrides { tp: Some(2), sp: Some(sp), dp: Some(2), zero: Some(zero), ..Overrides::default() };
        let source = "model m { vocab = 64, hidden = 64, layers = [b * 2], block b { attention = mha(4), mlp = swiglu(64) } }
             precision { default = fp8(blockwise) }
             train { seq = 32 }";
        shardwright_driver::compile(&shardwright_spec::parse("m.sw", source).unwrap(), &overrides).unwrap();
    }
}

#[test]
fn deepseek_v3_compiles_with_its_mtp_head_for_2048_gpus() {
    let spec = shardwright_spec::parse("v3.sw", include_str!("../../examples/deepseek-v3.sw")).unwrap();
    let overrides = Overrides {
        gpus: Some(2048),
        tp: Some(2),
        sp: Some(true),
        pp: Some(16),
        ep: Some(64),
        zero: Some(1),
        recompute: Some(Recompute::Auto),
        ..Overrides::default()
    };
    let plan = shardwright_driver::compile(&spec, &overrides).unwrap();
    assert!(plan.envelope.layout.fp8 && plan.body.task.mtp.is_some());
}

/// The FP8 ops of a layer in a phase, each with where its FP8 results lie.
fn passes(plan: &shardwright_plan::Plan, phase: Phase) -> String {
    let routine =
        plan.body.routines.iter().find(|routine| routine.phase == phase && routine.name.starts_with("b/fp8"));
    let routine = routine.unwrap();
    let describe = |op: &Op| {
        let results = op
            .operands()
            .into_iter()
            .filter(|(_, access, out)| *access == Access::Write && out.dtype.bytes() == 1);
        let places = results.map(|(.., out)| format!(" {}", routine.bases[usize::from(out.base.0)].role));
        format!("{}{}", op.name(), places.collect::<String>())
    };
    routine.ops.iter().filter(|op| matches!(op, Op::Fp8(_))).map(describe).collect::<Vec<_>>().join(", ")
}

#[test]
fn weights_are_quantised_once_a_step_and_producers_cast() {
    let plan = compile_with(128, "default = fp8(blockwise)", Overrides::default()).unwrap();
    assert_eq!(passes(&plan, Phase::Prepare), ["quantize quantized"; 4].join(", "));
    assert_eq!(
        passes(&plan, Phase::Forward),
        "measure, norm_fp8 scratch, quantize scratch, measure, norm_fp8 scratch, formula_fp8 scratch"
    );
    assert!(passes(&plan, Phase::InputGradient).contains("gated_grad_fp8 scratch deferred deferred"));
    // The last takes the room of a saved value that has died.
    assert_eq!(passes(&plan, Phase::WeightGradient), "norm_fp8 scratch, quantize scratch, norm_fp8 saved");

    let plan = compile_with(128, "default = fp8(tensorwise)", Overrides::default()).unwrap();
    assert!(passes(&plan, Phase::Forward).ends_with("norm_fp8 scratch, gated_matmul_fp8, quantize scratch"));
    assert!(passes(&plan, Phase::InputGradient).contains("matmul_fp8_measure, gated_grad_fp8"));
}

#[test]
fn llama_takes_less_memory_in_tensorwise_fp8_than_in_bf16() {
    let spec = shardwright_spec::parse("m.sw", include_str!("../../examples/llama3-8b-8l.sw")).unwrap();
    let [fp8, bf16] = [ComputeChoice::Fp8, ComputeChoice::Bf16].map(|precision| {
        let overrides = Overrides { precision: Some(precision), ..Overrides::default() };
        shardwright_planner::explain(&shardwright_driver::compile(&spec, &overrides).unwrap()).peak_bytes
    });
    assert!(fp8 < bf16, "{fp8} against {bf16}");
}

#[test]
fn an_input_that_is_not_made_again_is_saved_in_fp8() {
    let sharded = Overrides { dp: Some(2), zero: Some(3), ..Overrides::default() };
    let plan = compile_with(128, "default = fp8(delayed)", sharded).unwrap();
    assert_eq!(passes(&plan, Phase::Forward).matches("norm_fp8 scratch saved").count(), 2);
}

#[test]
fn fused_producers_are_near_bf16_with_and_without_the_gemms_epilogues() {
    let run = |precision: &str, gpu: &str| {
        let overrides = Overrides { gpu: Some(gpu.into()), ..Overrides::default() };
        gradients(&mut trainer_of(compile_with(128, precision, overrides).unwrap()))
    };
    let bf16 = run("", "h200");
    let runs =
        ["tensorwise", "delayed", "blockwise"].map(|recipe| run(&format!("default = fp8({recipe})"), "h200"));
    for error in runs.iter().map(|run| relative_error(run, &bf16)) {
        assert!((0.02..=0.25).contains(&error), "{error}");
    }
    assert_eq!(run("default = fp8(tensorwise)", "b200"), runs[0]);
}

/// One layer, in which every token takes both of its experts, so that rounding changes no choice.
#[test]
fn hoppers_large_products_spare_casts_and_change_no_bit() {
    let compile = |recipe: &str, gpu: &str| {
        let source = format!(
            "model m {{ vocab = 8192, hidden = 488, layers = [b], block b {{ attention = mha(1, head_dim = 64), mlp = swiglu(4096) }} }}
             precision {{ default = fp8({recipe}), lm = fp8({recipe}) }}
             train {{ seq = 124, micro_batch = 4 }}"
        );
        let overrides = Overrides { gpu: Some(gpu.into()), ..Overrides::default() };
        shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source).unwrap(), &overrides).unwrap()
    };
    for (recipe, phase, spared) in [
        ("tensorwise", Phase::WeightGradient, "transpose"),
        ("delayed", Phase::WeightGradient, "transpose"),
        ("blockwise", Phase::Forward, "formula_fp8"),
    ] {
        let plans = ["h200", "b200"].map(|gpu| compile(recipe, gpu));
        assert_eq!(
            plans.each_ref().map(|plan| passes(plan, phase).contains(spared)),
            [false, true],
            "{recipe}"
        );
        let is_in_place =
            |op: &Op| matches!(op, Op::Head(op) if op.fp8.as_ref().is_some_and(|fp8| fp8.in_place));
        let mut ops = plans[0].body.routines.iter().flat_map(|routine| &routine.ops);
        assert_eq!(ops.any(is_in_place), recipe != "blockwise");
        let [ours, usual] = plans.map(|plan| gradients(&mut trainer_of(plan)));
        assert!(ours == usual, "{recipe}: {}", relative_error(&ours, &usual));
    }
}

fn mixture(precision: &str, overrides: Overrides) -> anyhow::Result<shardwright_plan::Plan> {
    mixture_of(2, precision, overrides)
}

fn mixture_of(experts: u32, precision: &str, overrides: Overrides) -> anyhow::Result<shardwright_plan::Plan> {
    let source = format!(
        "model m {{ vocab = 64, hidden = 128, layers = [b], head lm {{ tied = true }}
           block b {{ attention = gqa(heads = 4, kv_heads = 2), mlp = moe(experts = {experts}, top_k = {experts}, ffn = 128) }} }}
         precision {{ {precision} }}
         train {{ seq = 36, micro_batch = 4, optimizer = adamw(lr = 1e-4) }}"
    );
    Ok(shardwright_driver::compile(&shardwright_spec::parse("m.sw", &source)?, &overrides)?)
}

fn named_gradients(plan: shardwright_plan::Plan) -> Vec<(Vec<f32>, String)> {
    let mut trainer = trainer_of(plan);
    gradients(&mut trainer);
    let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
    names.into_iter().map(|name| (trainer.gradient(&name).unwrap(), name)).collect()
}

/// A second rounding of the rows and of their gradients would make the error of `mlp.experts.up` about a tenth larger.
#[test]
fn rows_that_travel_in_fp8_are_rounded_once() {
    let error = |recipe: &str, ep, node_gpus| {
        let mut profile = (*shardwright_planner::gpu::find("h100-80gb").unwrap()).clone();
        profile.node_gpus = node_gpus;
        let flags =
            Overrides { dp: Some(4), ep: Some(ep), gpu_profile: Some(profile), ..Overrides::default() };
        let run = |precision: &str| {
            let plan = mixture_of(4, precision, flags.clone()).unwrap();
            let mut ops = plan.body.routines.iter().flat_map(|routine| &routine.ops);
            assert_eq!(ops.any(|op| matches!(op, Op::Ferry(_))), node_gpus < ep);
            let all = named_gradients(plan).into_iter().filter(|(_, name)| name.contains("experts.up"));
            Vec::from_iter(all.flat_map(|(own, _)| own))
        };
        relative_error(&run(&format!("mlp.experts = fp8({recipe})")), &run(""))
    };
    // Other scales make each run's largest value exact, which is a gain of its own.
    for recipe in ["tensorwise", "delayed", "blockwise, power_of_two = true"] {
        let kept = error(recipe, 1, 4);
        for sent in [error(recipe, 4, 4), error(recipe, 4, 2)] {
            assert!(sent < 1.05 * kept, "{recipe}: {sent} against {kept}");
        }
    }
}

#[test]
fn experts_routers_and_the_output_layer_are_near_bf16_in_each_of_their_gradients() {
    let b200 = || Overrides { gpu: Some("b200".into()), ..Overrides::default() };
    let run = |precision: &str, overrides| named_gradients(mixture(precision, overrides).unwrap());
    let bf16 = run("", b200());
    let split =
        || Overrides { dp: Some(2), tp: Some(2), sp: Some(true), ep: Some(2), zero: Some(3), ..b200() };
    for recipe in ["tensorwise", "delayed", "blockwise", "mxfp8"] {
        for (module, own) in [("mlp.experts", "experts"), ("mlp.router", "router"), ("lm", "embedding")] {
            let precision = format!("{module} = fp8({recipe})");
            let plain = run(&precision, b200());
            assert_eq!(run(&precision, Overrides { recompute: Some(Recompute::Full), ..b200() }), plain);
            for ((got, name), (expected, _)) in
                [plain, run(&precision, split())].iter().flat_map(|run| run.iter().zip(&bf16))
            {
                let (error, least) =
                    (relative_error(got, expected), if name.contains(own) { 0.01 } else { 0.0 });
                assert!((least..=0.25).contains(&error), "{precision}: {name}: {error}");
            }
        }
    }
}

#[test]
fn attention_is_near_bf16_in_each_gradient_and_rounds_alike_whatever_is_recomputed() {
    for attention in ["gqa(heads = 4, kv_heads = 2, qk_norm = true)", "mla(heads = 2, kv_rank = 32)"] {
        let run = |precision: &str, overrides| {
            let source = format!(
                "model m {{ vocab = 64, hidden = 128, layers = [b], block b {{ attention = {attention}, mlp = swiglu(64) }} }}
                 precision {{ {precision} }}
                 train {{ seq = 128, micro_batch = 4, optimizer = adamw(lr = 1e-4) }}"
            );
            let spec = shardwright_spec::parse("m.sw", &source).unwrap();
            named_gradients(shardwright_driver::compile(&spec, &overrides).unwrap())
        };
        let fp8 = |overrides| run("attention.core = fp8", overrides);
        let (bf16, plain) = (run("", Overrides::default()), fp8(Overrides::default()));
        for recompute in [Recompute::Selective, Recompute::Most, Recompute::Full] {
            assert_eq!(fp8(Overrides { recompute: Some(recompute), ..Overrides::default() }), plain);
        }
        let split = fp8(Overrides { tp: Some(2), cp: Some(2), ..Overrides::default() });
        for ((got, name), (expected, _)) in [plain, split].iter().flat_map(|run| run.iter().zip(&bf16)) {
            let (error, least) =
                (relative_error(got, expected), if name.contains("attention.q") { 0.01 } else { 0.0 });
            assert!((least..=0.1).contains(&error), "{attention}: {name}: {error}");
        }
    }
}

#[test]
fn the_fp8_gather_changes_no_bit_and_moves_no_bf16_matrix() {
    for (recipe, zero, dp) in [("tensorwise", 1, 4), ("delayed", 2, 2), ("blockwise", 3, 4)] {
        let overrides = || Overrides { dp: Some(dp), zero: Some(zero), ..Overrides::default() };
        let [usual, narrow] = ["default", "fp8"].map(|gather| {
            mixture(&format!("default = fp8({recipe}), gather = {gather}"), overrides()).unwrap()
        });
        let gathered = |plan: &shardwright_plan::Plan, dtype| {
            let ops = plan
                .body
                .routines
                .iter()
                .filter(|routine| routine.name.contains("fp8"))
                .flat_map(|routine| &routine.ops);
            let sizes = ops.filter_map(|op| match op {
                Op::Collective(op) if (op.kind, op.out.dtype) == (CollectiveKind::AllGather, dtype) => {
                    Some(op.out.elements())
                }
                _ => None,
            });
            sizes.max().unwrap_or(0)
        };
        // What is left in BF16 is the norms and the router.
        assert!(gathered(&usual, Bf16) >= 2 * 128 * 128 && gathered(&narrow, Bf16) <= 2048);
        assert_eq!((gathered(&usual, E4m3), gathered(&narrow, E4m3)), (0, 2 * 128 * 128));
        let first = |plan| {
            let mut trainer = trainer_of(plan);
            // The buckets differ, and with them the last bits of the norm.
            trainer.set_clip(1e9).unwrap();
            gradients(&mut trainer)
        };
        assert_eq!(first(narrow), first(usual), "{recipe}");
    }
}

/// The first step's loss and gradients, under `tp = 2`.
fn first_step(recipe: &str, overrides: Overrides) -> (f64, Vec<f32>) {
    let overrides = Overrides { tp: Some(2), seq: Some(48), ..overrides };
    let mut trainer = trainer(&format!("default = fp8({recipe})"), overrides);
    let loss = trainer.step(&examples()).unwrap().pass.loss;
    let names: Vec<_> = trainer.plan().parameters().map(|parameter| parameter.name).collect();
    (loss, names.iter().flat_map(|name| trainer.gradient(name).unwrap()).collect())
}

#[test]
fn tokens_are_cast_before_they_are_gathered_and_keep_their_bytes() {
    let sp = || Overrides { tp: Some(2), sp: Some(true), seq: Some(48), ..Overrides::default() };
    // Of a layer's six gathers. Scales by run leave the backward pass's in BF16.
    for (recipe, narrow) in [("tensorwise", 6), ("delayed", 6), ("blockwise", 2)] {
        let plan = compile(&format!("default = fp8({recipe})"), sp()).unwrap();
        let layer = plan.body.routines.iter().filter(|routine| routine.name.starts_with("b/fp8"));
        let sizes = layer.flat_map(|routine| &routine.ops).filter_map(|op| match op {
            Op::Collective(op) if (op.kind, op.out.rows) == (CollectiveKind::AllGather, 48) => {
                Some(op.out.dtype.bytes())
            }
            _ => None,
        });
        let mut sizes = Vec::from_iter(sizes);
        sizes.sort();
        assert_eq!(sizes, [vec![1; narrow], vec![2; 6 - narrow]].concat(), "{recipe}");
        // Without sp, each rank casts all of the tokens.
        assert_eq!(first_step(recipe, sp()).0, first_step(recipe, Overrides::default()).0, "{recipe}");
    }
}

#[test]
fn a_product_in_chunks_keeps_one_scale_for_all_its_tokens() {
    for (recipe, sp) in [("tensorwise", true), ("tensorwise", false), ("delayed", true)] {
        let [whole, cut] = [1, 3].map(|count| {
            first_step(recipe, Overrides { sp: Some(sp), tp_chunks: Some(count), ..Overrides::default() })
        });
        assert_eq!(cut.0, whole.0, "{recipe}");
        // The weights' gradients sum their tokens in another order.
        assert!(relative_error(&cut.1, &whole.1) < 1e-5, "{recipe}");
    }
}

#[test]
fn what_fp8_cannot_take_is_refused_and_never_run_in_bf16() {
    let refused = |precision, overrides, expected| {
        let message = compile(precision, overrides).map(drop).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    };
    refused("default = fp8(mxfp8)", Overrides::default(), "use fp8(blockwise)");
    refused(
        "default = fp8",
        Overrides { gpu: Some("a100-80gb".into()), ..Overrides::default() },
        "has no FP8",
    );
    refused(
        "default = fp8(blockwise)",
        Overrides { seq: Some(35), ..Overrides::default() },
        "a multiple of 4 tokens",
    );
    refused("attention.core = fp8(blockwise)", Overrides::default(), "`attention.core = fp8(tensorwise)`");
    refused("attention.core = fp8", Overrides::default(), "in multiples of 32");
    let b200 = Overrides { gpu: Some("b200".into()), ..Overrides::default() };
    refused("attention.core = fp8", b200, "plan for Hopper");
    refused(
        "default = fp8, lm = fp8, gather = fp8",
        Overrides::default(),
        "the FP8 gather of the output layer",
    );
    let sharded = || Overrides { dp: Some(2), zero: Some(1), ..Overrides::default() };
    refused("default = fp8(blockwise), gather = fp8", sharded(), "needs rows that are multiples of 128");
    refused(
        "default = fp8(mxfp8), gather = fp8",
        Overrides { gpu: Some("b200".into()), ..sharded() },
        "does not go with mxfp8",
    );
    for (precision, etp, expected) in [
        ("default = fp8", 2, "a rank's experts are 64 x 128; lower etp"),
        ("default = fp8, mlp.experts.up = bf16", 1, "need one precision"),
    ] {
        let overrides = Overrides { dp: Some(2), etp: Some(etp), ..Overrides::default() };
        let message = mixture(precision, overrides).map(drop).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let asked =
        compile("default = fp8", Overrides { precision: Some(ComputeChoice::Bf16), ..Overrides::default() });
    assert!(
        !asked
            .unwrap()
            .body
            .routines
            .iter()
            .flat_map(|routine| &routine.ops)
            .any(|op| matches!(op, Op::Fp8(_)))
    );
}
