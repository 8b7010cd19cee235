//! The arguments that describe the model.

use super::usual::{self, Attention, Mlp, Moe, Scoring};
use shardwright_plan::Layout;
use shardwright_spec::{Balance, BalanceOver, GroupScore, NormKind, Positions, Rope, RopeScaling, Spec};

use super::{Arguments, has_mtp};

/// Such as `[0]*3+[1]*58`.
fn pattern(layers: &[bool]) -> String {
    let runs = layers.chunk_by(PartialEq::eq).map(|run| format!("[{}]*{}", u8::from(run[0]), run.len()));
    runs.collect::<Vec<_>>().join("+")
}

/// The first, and whether there are others.
fn one<T: PartialEq>(mut values: impl Iterator<Item = T>) -> (Option<T>, bool) {
    let first = values.next();
    let varies = values.any(|value| Some(&value) != first.as_ref());
    (first, varies)
}

pub fn write(out: &mut Arguments, spec: &Spec, layout: &Layout) {
    let model = &usual::of(&spec.model);
    if usual::is_unusual(model) {
        out.refuse(true, "layers of the spec's own");
        return;
    }
    let blocks = || model.layers.iter().map(|&block| model.block(block));
    let (attention, varies) = one(blocks().map(|block| Attention { window: None, ..block.attention }));
    out.refuse(varies, "layers whose attention differs in more than its window");
    let (dense, varies) = one(blocks().map(|block| block.mlp).filter(|mlp| mlp.moe().is_none()));
    out.refuse(varies, "dense layers with different MLPs");
    let (moe, varies) = one(blocks().filter_map(|block| block.mlp.moe()));
    out.refuse(varies, "layers with different mixtures of experts");
    let (window, varies) = one(blocks().filter_map(|block| block.attention.window));
    out.refuse(varies, "windows of different sizes");
    let attention = attention.expect("a model has a layer");

    out.set("num-layers", model.layers.len());
    out.set("hidden-size", model.hidden);
    out.set("ffn-hidden-size", dense.unwrap_or(model.layer(0).mlp).ffn());
    out.set("vocab-size", model.vocab);
    out.maybe("make-vocab-size-divisible-by", model.lm_head.pad_multiple);
    out.flag("untie-embeddings-and-output-weights", !model.lm_head.tied);
    out.refuse(
        model.lm_head.bias || model.lm_head.logits.is_some(),
        "a bias or a soft cap in the output layer",
    );
    out.set("normalization", if model.norm.kind == NormKind::Rms { "RMSNorm" } else { "LayerNorm" });
    out.set("norm-epsilon", model.norm.eps);
    out.set("init-method-std", model.init_std);
    out.refuse(
        model.dropout.embedding != model.dropout.residual,
        "different rates of dropout for the embedding and the residuals",
    );
    out.set("hidden-dropout", model.dropout.residual);
    out.set("attention-dropout", model.dropout.attention);

    let bias = attention.output_bias;
    let uneven = blocks().any(|block| block.mlp.bias() != bias) || bias && !attention.qkv_bias;
    out.refuse(uneven, "biases in only some projections, unless in Q, K and V alone");
    out.flag("disable-bias-linear", !bias);
    out.flag("add-qkv-bias", attention.qkv_bias && !bias);
    if let Some(Mlp::Gelu { tanh, .. }) = dense {
        // Its fused kernel, which needs the bias, is the approximation.
        out.flag("no-bias-gelu-fusion", !tanh);
        out.refuse(tanh && !bias, "GELU's tanh approximation without a bias");
        out.refuse(moe.is_some(), "GELU layers beside SwiGLU experts");
    } else {
        out.flag("swiglu", true);
    }

    heads(out, &attention, model.norm.kind);
    if let Some(window) = window {
        let layers: Vec<_> = blocks().map(|block| block.attention.window.is_some()).collect();
        out.set("window-size", format!("{},0", window - 1));
        out.maybe("window-attn-skip-freq", layers.contains(&false).then(|| pattern(&layers)));
    }
    let mut longest = model.max_positions.unwrap_or(0).max(layout.seq);
    match &model.positions {
        Positions::Rope(own) => rope(out, own, &attention),
        Positions::None => out.set("position-embedding-type", "none"),
        Positions::Learned { count } => {
            out.set("position-embedding-type", "learned_absolute");
            longest = *count;
        }
    }
    out.set("max-position-embeddings", longest);
    if let Some(moe) = moe {
        let layers: Vec<_> = blocks().map(|block| block.mlp.moe().is_some()).collect();
        out.maybe("moe-layer-freq", layers.contains(&false).then(|| pattern(&layers)));
        experts(out, &moe);
    }
    if let Some(mtp) = has_mtp(spec, layout) {
        let (own, last) = (model.block(mtp.block), model.layer(model.layers.len() - 1));
        out.refuse(
            (own.attention, own.mlp) != (last.attention, last.mlp),
            "an MTP block unlike the last layer",
        );
        out.refuse(mtp.own_mask, "a mask of MTP's own");
        out.refuse(matches!(model.positions, Positions::Learned { .. }), "MTP with learned positions");
        out.set("mtp-num-layers", mtp.depth);
        out.set("mtp-loss-scaling-factor", mtp.weight);
        out.flag("mtp-detach-heads", mtp.detach);
    }
}

fn heads(out: &mut Arguments, attention: &Attention, norm: NormKind) {
    let normed = attention.qk_norm || attention.latent.is_some();
    out.set("num-attention-heads", attention.heads);
    out.flag("qk-layernorm", normed);
    out.refuse(normed && norm != NormKind::Rms, "RMS norms inside attention, in a model of LayerNorms");
    out.refuse(attention.scale.is_some(), "a softmax scale of the spec's own");
    let Some(latent) = attention.latent else {
        out.set("kv-channels", attention.head_dim);
        out.flag("group-query-attention", attention.kv_heads != attention.heads);
        return out.maybe(
            "num-query-groups",
            (attention.kv_heads != attention.heads).then_some(attention.kv_heads),
        );
    };
    out.flag("multi-latent-attention", true);
    out.maybe("q-lora-rank", latent.q_rank);
    out.set("kv-lora-rank", latent.kv_rank);
    out.set("qk-head-dim", attention.head_dim - latent.rope_dim);
    out.set("qk-pos-emb-head-dim", latent.rope_dim);
    out.set("v-head-dim", latent.value_dim);
    out.set("attention-latent-norm-epsilon", latent.eps);
    out.refuse(!latent.interleaved, "latent attention whose rotated pairs are not interleaved");
}

fn rope(out: &mut Arguments, rope: &Rope, attention: &Attention) {
    let (latent, yarn) = (attention.latent.is_some(), matches!(rope.scaling, RopeScaling::Yarn(_)));
    out.set("position-embedding-type", if yarn && !latent { "yarn" } else { "rope" });
    out.maybe("rope-type", latent.then_some(if yarn { "yarn" } else { "rope" }));
    // Latent attention's fused kernel is for YaRN alone.
    out.flag("no-rope-fusion", latent && !yarn);
    out.set("rotary-base", rope.theta);
    out.refuse(rope.theta.fract() != 0.0, "a RoPE base that is not whole");
    let (dims, width) = (rope.rotary_dims(attention.head_dim), attention.head_dim as f64);
    if !latent && dims != attention.head_dim {
        // It rounds the product down.
        let share = dims as f64 / width;
        out.set("rotary-percent", if (share * width) as u64 == dims { share } else { share.next_up() });
        out.refuse(yarn, "YaRN over part of a head");
    }
    match rope.scaling {
        RopeScaling::None => {}
        RopeScaling::Long(_) | RopeScaling::Proportional { .. } => {
            out.refuse(true, "LongRoPE, or proportional RoPE")
        }
        RopeScaling::Linear { factor } => {
            out.set("rotary-seq-len-interpolation-factor", factor);
            out.refuse(
                factor.fract() != 0.0 || latent,
                "linear RoPE scaling by a fraction, or in latent attention",
            );
        }
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions } => {
            out.flag("use-rope-scaling", true);
            out.set("rope-scaling-factor", factor);
            let usual = (low_freq_factor, high_freq_factor, original_positions) == (1.0, 4.0, 8192);
            out.refuse(!usual || latent, "Llama 3's RoPE scaling with other settings than Llama 3's");
        }
        RopeScaling::Yarn(yarn) => {
            let (mscale, all_dim) = yarn.mscale.unwrap_or((1.0, 0.0));
            out.set("rotary-scaling-factor", yarn.factor);
            out.set("mscale", mscale);
            out.set("mscale-all-dim", all_dim);
            out.refuse(yarn.attention_factor.is_some(), "YaRN's `attention_factor`");
            if latent {
                out.set("original-max-position-embeddings", yarn.original_positions);
                let usual = (yarn.beta_fast, yarn.beta_slow, yarn.truncate) == (32.0, 1.0, true);
                return out
                    .refuse(!usual, "YaRN's `beta_fast`, `beta_slow` or `truncate` in latent attention");
            }
            out.set("yarn-original-max-position-embeddings", yarn.original_positions);
            out.set("yarn-beta-fast", yarn.beta_fast);
            out.set("yarn-beta-slow", yarn.beta_slow);
            out.flag("no-yarn-correction-range-round-to-int", !yarn.truncate);
        }
    }
}

fn experts(out: &mut Arguments, moe: &Moe) {
    let sigmoid = moe.router == Scoring::Sigmoid;
    out.set("num-experts", moe.experts);
    out.set("moe-router-topk", moe.top_k);
    out.set("moe-ffn-hidden-size", moe.ffn);
    out.set("moe-router-dtype", "fp32");
    out.set("moe-token-dispatcher-type", "alltoall");
    out.flag("moe-grouped-gemm", true);
    out.set("moe-router-score-function", if sigmoid { "sigmoid" } else { "softmax" });
    // A softmax over the chosen experts alone is the normalised one.
    out.flag("moe-router-pre-softmax", !sigmoid && !moe.normalize);
    out.refuse(moe.top_k == 1 && moe.normalize, "normalised weights with top_k = 1");
    out.refuse(sigmoid && moe.top_k > 1 && !moe.normalize, "a sigmoid router that does not normalise");
    out.maybe("moe-router-topk-scaling-factor", (moe.scale != 1.0).then_some(moe.scale));
    if let Some(groups) = moe.groups {
        out.set("moe-router-num-groups", groups.count);
        out.set("moe-router-group-topk", groups.top);
        let summed = if groups.score == GroupScore::Max { 1 } else { 2 };
        let same = moe.top_k / groups.top == summed && (sigmoid || !moe.normalize || summed == 1);
        out.refuse(
            !same,
            "this `group_score`: it scores a group by the sum of its best top_k / top_groups experts",
        );
    }
    if let Some(shared) = moe.shared {
        out.set("moe-shared-expert-intermediate-size", shared.ffn);
        out.flag("moe-shared-expert-gate", shared.gated);
    }
    let (kind, weight, rate) = match moe.balance {
        Balance::None => ("none", None, 0.0),
        Balance::Bias { rate } => ("none", None, rate),
        Balance::Aux { weight, per: BalanceOver::Sequence } => ("seq_aux_loss", Some(weight), 0.0),
        Balance::Aux { weight, per: BalanceOver::Batch } => ("global_aux_loss", Some(weight), 0.0),
    };
    out.set("moe-router-load-balancing-type", kind);
    out.maybe("moe-aux-loss-coeff", weight);
    out.flag("moe-router-enable-expert-bias", moe.selection_bias);
    out.maybe("moe-router-bias-update-rate", moe.selection_bias.then_some(rate));
    out.refuse(moe.selection_bias && !sigmoid, "a selection bias in a softmax router");
    out.maybe("moe-z-loss-coeff", (moe.z_loss > 0.0).then_some(moe.z_loss));
}
