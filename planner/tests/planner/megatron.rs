//! Megatron-LM's arguments, out and in. `checks/megatron_arguments.py` holds them against Megatron's own checks.

use shardwright_plan::{Layout, Recompute as Layer};
use shardwright_planner::megatron::{export, import};
use shardwright_planner::{Overrides, search};
use shardwright_spec::{Choice, Compute, Fp8, Fp8Format, Recipe, Recompute, Spec};

use crate::{GPT2, example, flags, llama, parse, plan, qwen};

/// Any spec on one GPU, whether or not it would fit.
fn single(spec: &Spec) -> Layout {
    let recompute = vec![Layer::None; spec.model.layers.len()];
    Layout {
        recompute,
        seq: 16,
        fp8: spec.precision.names_fp8(),
        ..plan(&qwen(""), &flags!()).envelope.layout
    }
}

#[test]
fn each_family_comes_back_as_the_same_model_and_precision() {
    let names = [
        "qwen3-0.6b",
        "llama3.2-1b",
        "mixtral-8x7b",
        "qwen1.5-moe-a2.7b",
        "qwen3-30b-a3b",
        "glm-4.5-air",
        "deepseek-v3",
    ];
    for source in
        names.map(example).into_iter().chain([GPT2.into(), qwen("").replace("qk_norm = true", "window = 7")])
    {
        // Megatron-LM has one type for a whole layer.
        let mut ours = parse(&source.replace("mlp.experts = bf16", ""));
        (ours.roles, ours.model.lora, ours.precision.state) =
            (vec![ours.model.implied_role()], None, Default::default());
        (ours.train.groups, ours.train.freeze) = Default::default();
        ours.train.optimizer.lr.get_or_insert(1e-3);
        let layout = single(&ours);
        let theirs = import("m", &export(&ours, &layout).unwrap().script(&layout).unwrap()).unwrap().spec;
        let maths = |spec: &Spec| {
            let (model, heads) = (&spec.model, &spec.default_role().heads);
            let blocks: Vec<_> = model.blocks_with(heads).map(|block| block.mixture().cloned()).collect();
            let types: Vec<_> =
                spec.precision.map(model, heads).into_iter().map(|(_, compute)| compute).collect();
            (blocks, model.parameters_with(heads), model.norm, types, spec.train.optimizer)
        };
        assert!(maths(&theirs) == maths(&ours), "{source}\n{}", shardwright_spec::print(&theirs));
    }
}

#[test]
fn a_layout_comes_back_and_its_stages_are_quoted() {
    let source =
        llama("train { recompute layers[0] = full, recompute layers[3] = full }").replace("b * 2", "b * 4");
    let flags = flags!(
        tp = 2,
        sp = true,
        pp = 2,
        vpp = 2,
        stage_layers = vec![0, 3, 1, 0],
        dp = 2,
        zero = 1,
        global_batch = 8
    );
    let layout = plan(&source, &flags).envelope.layout;
    let line = export(&parse(&source), &layout).unwrap().line();
    assert!(line.ends_with("-layout 'E|t*3|t*1|L' --recompute-granularity full --recompute-method block --recompute-num-layers 1"), "{line}");
    let back = shardwright_spec::print(&import("m", &line).unwrap().spec);
    assert_eq!(plan(&back, &flags!(gpus = 8)).envelope.layout, layout);
}

#[test]
fn what_megatron_cannot_express_is_refused() {
    let refused = |source: &str, flags: Overrides, expected: &str| {
        let message = export(&parse(source), &plan(source, &flags).envelope.layout).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    };
    refused(&qwen(""), flags!(pp = 2, zero_bubble = true), "the zero-bubble schedule");
    refused(&qwen(""), flags!(dp = 2, global_batch = 3), "micro_batch * dp does not divide");
    refused(&qwen("train { recompute layers[1] = full }"), flags!(), "this recompute");
    refused(
        &qwen("train { freeze = [embedding] }").replace("tied = true", "soft_cap = 30"),
        flags!(),
        "output layer; nor LoRA or frozen",
    );
}

#[test]
fn a_search_for_megatron_keeps_to_it() {
    let spec = parse(&example("qwen3-0.6b"));
    let flags = Overrides {
        megatron: true,
        ..flags!(gpus = 4, micro_batch = 40, global_batch = 160, recompute = Recompute::Auto)
    };
    let found = search(&spec, &flags, 100).unwrap().candidates;
    assert!(found.iter().any(|one| one.layout.pp > 1 && one.layout.recompute.contains(&Layer::Full)));
    found.iter().for_each(|one| drop(export(&spec, &one.layout).unwrap()));
}

#[test]
fn an_export_has_what_megatron_needs_to_start_and_to_agree() {
    let check = |source: &str, flags: Overrides, expected: &str, present: bool| {
        let layout = plan(source, &flags).envelope.layout;
        let arguments = export(&parse(source), &layout).unwrap();
        let all = arguments.script(&layout).unwrap() + &arguments.notices.join("\n");
        assert_eq!(all.contains(expected), present, "{expected}\n{all}");
    };
    let (small, one) = (&example("qwen3-0.6b"), "\nexport CUDA_DEVICE_MAX_CONNECTIONS=1\n");
    check(small, flags!(tp = 2), one, true);
    check(small, flags!(cp = 2), one, true);
    check(small, flags!(dp = 2), one, false);
    check(small, flags!(tp = 2, gpu = "b200".into()), one, false);
    check(small, flags!(tp = 2, dp = 2, zero = 3), "\nunset CUDA_DEVICE_MAX_CONNECTIONS\n", true);
    check(small, flags!(tp = 4, pp = 3), "--nnodes 2 ", true);

    let latent = "model m { vocab = 64, hidden = 64, layers = [b], positions = rope()
      block b { attention = mla(heads = 2, kv_rank = 32), mlp = swiglu(64) } }";
    let yarn = latent.replace("rope()", "rope(scaling = yarn(4, original_positions = 4096))");
    check(latent, flags!(), "--no-rope-fusion", true);
    check(&yarn, flags!(), "--no-rope-fusion", false);

    let blockwise = format!("{small} precision {{ default = fp8(blockwise) }}");
    check(&blockwise, flags!(), "\nexport NVTE_FP8_BLOCK_SCALING_FP32_SCALES=1\n", true);
    check(small, flags!(), "--dataloader-inter-document-masking \\\n  --eod-mask-loss", true);
    check(small, flags!(), "init_std / sqrt(2 * layers)", true);
    check(small, flags!(tp = 2), "--padded-vocab-size 151936", true);
    check(&small.replace("151936", "1001"), flags!(tp = 2), "softmax is over 1024 padded rows", true);
    let pretrained = latent.replace("vocab", "pretrained = true, vocab");
    check(&pretrained, flags!(), "--lr 0.00002 ", true);
    check(&pretrained, flags!(), "random weights unless it is given --pretrained-checkpoint", true);
}

#[test]
fn an_import_honours_or_states_each_departure() {
    let states = |more: &str, notice: &str| {
        import("m", &format!("{SCRIPT} {more}")).unwrap().notices.iter().any(|own| own.contains(notice))
    };
    assert!(states("", "init_std / sqrt(2 * layers)"));
    assert!(states("--reset-attention-mask", "despite --reset-attention-mask"));
    for (notice, mended_by) in [
        ("across", "--dataloader-inter-document-masking"),
        ("counts positions", "--reset-position-ids"),
        ("first token", "--eod-mask-loss"),
        ("128 padded rows", "--padded-vocab-size 100"),
    ] {
        assert!(states("", notice) && !states(mended_by, notice), "{notice}");
    }
    for (before, power_of_two) in [("", true), ("export NVTE_FP8_BLOCK_SCALING_FP32_SCALES=1", false)] {
        let spec = import("m", &format!("{before}\n{SCRIPT} --fp8-format e4m3 --fp8-recipe blockwise"))
            .unwrap()
            .spec;
        let recipe = Recipe::Blockwise { power_of_two };
        assert_eq!(spec.precision.default, Compute::Fp8(Fp8 { recipe, gradients: Fp8Format::E4m3 }));
    }
}

const SCRIPT: &str = "# a comment\ntorchrun --nproc_per_node 8 pretrain_gpt.py \\\n  --num-layers 14 --hidden-size=64 \
    --num-attention-heads 4 --vocab-size 100 --max-position-embeddings 32 --bf16 --log-interval 1";

#[test]
fn a_command_is_read_with_megatrons_defaults() {
    let stages = |more: &str| {
        import("m", &format!("{SCRIPT} --pipeline-model-parallel-size 4 {more}")).unwrap().spec.parallel
    };
    let counted = stages(
        "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split --num-layers-per-virtual-pipeline-stage 2",
    );
    assert_eq!(
        (counted.vpp, counted.stage_layers.unwrap()),
        (Choice::Fixed(2), vec![1, 2, 2, 2, 2, 2, 2, 1])
    );
    assert_eq!(stages("--decoder-last-pipeline-num-layers 2").stage_layers.unwrap(), [4, 4, 4, 2]);
    assert_eq!(
        stages("--pipeline-model-parallel-layout 'Et*2|(tttt|)*2t*4,L'").stage_layers.unwrap(),
        [2, 4, 4, 4]
    );
    let imported = import("m", SCRIPT).unwrap();
    assert_eq!(
        imported.spec.model.parameter_count(),
        Some(132 * 64 + 14 * (12 * 64 * 64 + 13 * 64) + 2 * 64)
    );
    assert_eq!(imported.notices.last().unwrap(), "a spec has no place for --log-interval, --nproc-per-node");
}

#[test]
fn a_faulty_argument_is_refused_by_name() {
    for (more, expected) in [
        ("--squared-relu", "`--squared-relu` is not supported"),
        ("--seq-length $SEQ", "write the variable's value in its place"),
        ("--num-attention-heads 0", "`--num-attention-heads` cannot be `0`"),
        ("--num-layers 99999999", "can be up to"),
        ("--pipeline-model-parallel-size 4", "do not divide the layers"),
        ("--pipeline-model-parallel-layout (t*9999)*99999999999", "cannot be"),
        (
            "--swiglu --disable-bias-linear --num-experts 4 --moe-layer-freq __import__",
            "cannot be `__import__`",
        ),
        ("--save 'a", "unclosed quote"),
    ] {
        let message = import("m", &format!("{SCRIPT} {more}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
