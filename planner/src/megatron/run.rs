//! The arguments that describe the run: its training, precision and layout.

use shardwright_plan::{Layout, Optimizer, Precision, Recompute};
use shardwright_spec::{Compute, Curve, Fp8Format, Head, ParameterKind, Pretrained, Recipe, Role, Spec};

use super::{Arguments, FP32_SCALES, NARROWER_OUTPUTS, has_mtp, padded_vocab, padding_notice};
use crate::target::gpu;

pub fn training(out: &mut Arguments, spec: &Spec, layout: &Layout) {
    let (train, adamw) = (&spec.train, spec.train.optimizer);
    let plain = spec.role(&layout.role).is_none_or(|role| role.loss == Role::actor().loss);
    out.refuse(!plain, "any loss but plain cross-entropy");
    out.refuse(spec.model.lora.is_some() || !train.freeze.is_empty(), "LoRA or frozen parameters");
    out.refuse(adamw.eight_bit, "moments in eight bits");
    out.refuse(train.muon.is_some(), "Muon");
    out.refuse(!train.groups.is_empty(), "optimizer groups");
    out.flag("calculate-per-token-loss", true);
    // A document sees only itself, and its last token predicts nothing. `--reset-attention-mask` gives a mask that
    // the fused causal kernels do not read.
    out.flag("dataloader-inter-document-masking", true);
    out.flag("eod-mask-loss", true);
    let is_new = spec.model.pretrained == Pretrained::No;
    let lr = adamw.lr.unwrap_or(if is_new { Optimizer::NEW_WEIGHTS_LR } else { Optimizer::FINE_TUNING_LR });
    let schedule = train.schedule.unwrap_or_default();
    out.notices.push(match is_new {
        true => NARROWER_OUTPUTS.into(),
        false => "the model is pretrained, and Megatron-LM starts from random weights unless it is given --pretrained-checkpoint".into(),
    });
    if !is_new && adamw.lr.is_none() && train.schedule.is_none() {
        out.notices.push(
            "the rate is constant: `train`'s warm-up and decay follow from the data, so name a `schedule` in the spec".into(),
        );
    }
    out.set("lr", lr);
    out.set("adam-beta1", adamw.betas.0);
    out.set("adam-beta2", adamw.betas.1);
    out.set("adam-eps", adamw.eps);
    out.set("weight-decay", adamw.weight_decay);
    out.set("clip-grad", train.clip.unwrap_or(0.0));
    let style = match schedule.curve {
        Curve::Constant => "constant",
        Curve::Linear => "linear",
        Curve::Cosine => "cosine",
        Curve::Wsd { .. } => "WSD",
    };
    out.set("lr-decay-style", style);
    if let Curve::Wsd { cooldown } = schedule.curve {
        let cooldown = cooldown.or(schedule.steps.map(|steps| steps.div_ceil(5)));
        out.refuse(cooldown.is_none(), "`wsd` without `cooldown` or `steps`");
        out.set("lr-wsd-decay-style", "linear");
        out.maybe("lr-wsd-decay-iters", cooldown);
    }
    out.maybe("lr-warmup-iters", Some(schedule.warmup).filter(|&steps| steps > 0));
    out.maybe("lr-decay-iters", schedule.steps);
    out.maybe("min-lr", Some(schedule.floor * lr).filter(|&rate| rate > 0.0));
    if spec.assertions != Default::default() {
        out.notices.push("Megatron-LM does not check the spec's assertions".into());
    }
}

pub fn precision(out: &mut Arguments, spec: &Spec, layout: &Layout) {
    out.refuse(!layout.offload.is_none(), "state or activations in host memory");
    out.refuse(layout.chunk_tokens.is_some(), "chunks of tokens");
    out.refuse(layout.fp32_residual, "an FP32 residual stream; use --residual bf16");
    out.refuse(spec.precision.base.is_some(), "quantised frozen weights");
    out.refuse(layout.state == Precision::Bf16, "BF16 master weights; use --state fp32");
    if layout.precision == Precision::Fp32 {
        return;
    }
    out.flag("bf16", true);
    let (model, mtp) = (&spec.model, has_mtp(spec, layout));
    // The type of each layer's projections, and last of the MTP head's.
    let (mut types, mut mixed, mut delicate) = (vec![None; model.layers.len() + 1], false, false);
    for (module, compute) in crate::layout::precision(spec, layout)
        .map(model, if mtp.is_some() { &[Head::Lm, Head::Mtp] } else { &[Head::Lm] })
    {
        let recipe = if let Compute::Fp8(fp8) = compute { Some(fp8) } else { None };
        let never = ["attention.core", "mlp.router", "mlp.shared_gate"].contains(&module.local_name());
        match module.layer.or(module.depth.map(|_| model.layers.len())) {
            Some(at) if module.kind == ParameterKind::Matrix && !never => {
                mixed |= *types[at].get_or_insert(recipe) != recipe
            }
            _ => delicate |= recipe.is_some(),
        }
    }
    out.refuse(delicate, "FP8 in attention's core, a router or the output layer");
    let (mtp_type, layers) =
        (types.pop().flatten(), types.into_iter().map(Option::flatten).collect::<Vec<_>>());
    let Some(fp8) = layers.iter().copied().chain(mtp_type).flatten().next() else { return };
    let first = layers.iter().take_while(|layer| layer.is_none()).count();
    let last = layers[first..].iter().rev().take_while(|layer| layer.is_none()).count();
    let inner = layers[first..layers.len() - last].iter().any(|&layer| layer != Some(fp8));
    let other = mixed || inner || first == layers.len() || mtp_type.flatten().is_some_and(|own| own != fp8);
    out.refuse(
        other,
        "this precision map: it has one FP8 recipe for whole layers, and BF16 only in the first and last",
    );
    out.set("fp8-format", if fp8.gradients == Fp8Format::E5m2 { "hybrid" } else { "e4m3" });
    out.set("fp8-recipe", fp8.recipe.name());
    if let Recipe::Delayed { history, margin } = fp8.recipe {
        out.set("fp8-amax-history-len", history);
        out.set("fp8-amax-compute-algo", "max");
        out.set("fp8-margin", margin);
        out.refuse(first + last > 0 || mtp_type == Some(None), "BF16 layers under delayed scaling");
    }
    if fp8.recipe == (Recipe::Blockwise { power_of_two: false }) {
        out.variables.push((FP32_SCALES, Some("1")));
    } else if fp8.recipe == (Recipe::Blockwise { power_of_two: true }) {
        out.variables.push((FP32_SCALES, None));
    }
    if first + last > 0 {
        out.flag("first-last-layers-bf16", true);
        out.set("num-layers-at-start-in-bf16", first);
        out.set("num-layers-at-end-in-bf16", last);
    }
    out.flag("keep-mtp-in-bf16", mtp_type == Some(None));
    out.flag("fp8-param-gather", spec.precision.fp8_gather);
}

pub fn sizes(out: &mut Arguments, spec: &Spec, layout: &Layout) {
    let &Layout { tp, cp, pp, vpp, dp, ep, etp, zero, replicas, seq, micro_batch, global_batch, .. } = layout;
    let model = super::usual::of(&spec.model);
    let blocks = || model.blocks_with(&[Head::Lm]);
    let sparse = blocks().any(|block| block.mlp.moe().is_some());
    // Otherwise the rows follow from the tokenizer, which may have fewer tokens than the model.
    let is_aligned = spec
        .model
        .vocab
        .is_multiple_of(spec.model.lm_head.pad_multiple.unwrap_or(8).saturating_mul(tp.into()));
    let vocab = if is_aligned { spec.model.vocab } else { padded_vocab(spec, tp.into()) };
    out.set("padded-vocab-size", vocab);
    out.notices.extend(padding_notice(spec, vocab));
    // Its FSDP refuses one connection. Before Blackwell, its tp and cp refuse any more.
    if zero > 1 {
        out.variables.push(("CUDA_DEVICE_MAX_CONNECTIONS", None));
    } else if tp * cp > 1 && !gpu::of(layout).is_ok_and(|gpu| gpu.capability >= 100) {
        out.variables.push(("CUDA_DEVICE_MAX_CONNECTIONS", Some("1")));
    }
    out.set("seq-length", seq);
    out.set("micro-batch-size", micro_batch);
    out.set("global-batch-size", global_batch);
    out.set("tensor-model-parallel-size", tp);
    out.flag("sequence-parallel", layout.sp && tp > 1);
    out.set("context-parallel-size", cp);
    out.set("pipeline-model-parallel-size", pp);
    out.maybe("expert-model-parallel-size", sparse.then_some(ep));
    out.maybe("expert-tensor-parallel-size", sparse.then_some(etp));
    out.flag("use-distributed-optimizer", zero > 0);
    if zero > 1 {
        out.flag("use-megatron-fsdp", true);
        out.set(
            "data-parallel-sharding-strategy",
            if zero == 2 { "optim_grads" } else { "optim_grads_params" },
        );
        out.set("ckpt-format", "fsdp_dtensor");
    }
    out.maybe("num-distributed-optimizer-instances", (replicas > 1).then_some(replicas));
    out.flag("overlap-grad-reduce", cp * dp > 1);
    out.flag("overlap-param-gather", cp * dp > 1 && zero > 0);

    let rows = micro_batch.saturating_mul(dp.into());
    let uneven = blocks().any(|block| match block.mlp.moe() {
        Some(moe) => {
            !moe.ffn.is_multiple_of(etp.into())
                || moe.shared.is_some_and(|shared| !shared.ffn.is_multiple_of(tp.into()))
        }
        None => !block.mlp.ffn().is_multiple_of(tp.into()),
    });
    out.refuse(uneven, "an MLP's width that tp, or for experts etp, does not divide");
    out.refuse(layout.tp_chunks > Some(1), "a count of chunks for tp; leave out --tp-chunks");
    out.refuse(layout.overlap, "paired passes; leave out --overlap");
    out.refuse(layout.zero_bubble, "the zero-bubble schedule; turn zero_bubble off");
    out.refuse(zero > 1 && pp > 1, "ZeRO 2 or 3 in a pipeline; use zero = 1");
    out.refuse(zero == 0 && spec.precision.fp8_gather, "an FP8 gather without ZeRO");
    out.refuse(sparse && tp > 1 && !layout.sp, "experts under tp without sp; turn sp on");
    out.refuse(cp > 1 && !seq.is_multiple_of(2 * u64::from(cp)), "a seq that 2 * cp does not divide");
    out.refuse(!global_batch.is_multiple_of(rows), "a global_batch that micro_batch * dp does not divide");
    let rounds = (global_batch / rows.max(1)).is_multiple_of(pp.into());
    out.refuse(vpp > 1 && !rounds, "interleaving with a number of micro-batches that pp does not divide");
    // It holds the count of BF16 layers at each end against a stage's share of the layers.
    if layout.fp8 && pp > 1 {
        let mut own = Arguments::default();
        precision(&mut own, spec, layout);
        let counts = own.words.windows(2).filter(|pair| pair[0].starts_with("--num-layers-at"));
        let most = counts.filter_map(|pair| pair[1].parse::<usize>().ok()).max();
        out.refuse(
            most > Some(spec.model.layers.len() / pp as usize),
            "more BF16 layers at one end than a stage has",
        );
    }
}

/// The layers of each part, and recompute.
pub fn stages(out: &mut Arguments, spec: &Spec, layout: &Layout) {
    let (layers, all) = (&layout.recompute, [layout.recompute.len() as u32]);
    let counts = if layout.stage_layers.is_empty() { &all[..] } else { &layout.stage_layers };
    if layout.pp > 1 {
        let parts: Vec<_> = counts
            .iter()
            .map(|&count| if count > 0 { format!("t*{count}") } else { String::new() })
            .collect();
        let mtp = "m".repeat(has_mtp(spec, layout).map_or(0, |mtp| mtp.depth));
        out.set("pipeline-model-parallel-layout", format!("E{}{mtp}L", parts.join("|")));
    }
    let places = || counts.iter().flat_map(|&count| 0..count).zip(layers);
    let first = places().filter(|(_, layer)| **layer == Recompute::Full).map(|(at, _)| at + 1).max();
    if layers.iter().all(|&layer| layer == Recompute::Selective) {
        out.set("recompute-granularity", "selective");
        out.set("recompute-modules", "layernorm");
        let sparse = spec.model.blocks_with(&[Head::Lm]).any(|block| block.mixture().is_some());
        out.words.extend(sparse.then(|| "moe_act".into()));
        out.refuse(
            out.words.iter().any(|word| word == "delayed"),
            "selective recompute under delayed scaling",
        );
        out.notices.push(
            "Megatron-LM's selective recompute keeps a dense MLP's activation, and so more memory".into(),
        );
    } else if layers.iter().any(|&layer| layer != Recompute::None) {
        let (first, every) = (first.unwrap_or(0), layers.iter().all(|&layer| layer == Recompute::Full));
        let same =
            places().all(|(at, &layer)| layer == if at < first { Recompute::Full } else { Recompute::None });
        out.refuse(!same, "this recompute: it is selective in all layers, or full in the first N of each part; --for megatron chooses so");
        out.set("recompute-granularity", "full");
        out.set("recompute-method", if every { "uniform" } else { "block" });
        out.set("recompute-num-layers", if every { 1 } else { first });
    }
}
