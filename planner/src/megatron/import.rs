//! Megatron-LM's arguments to a spec with the same maths. Defaults are Megatron-LM's.

use super::usual::{self, Attention, Block, Latent, Mlp, Model, Moe, Scoring, SharedExpert};
use shardwright_spec::hf::Imported;
use shardwright_spec::{
    Balance, BalanceOver, BlockId, Choice, Diagnostics, Dropout, ExpertGroups, GroupScore, LmHead, Mtp, Norm,
    NormKind, Positions, Rope, RopeScaling, Rotary, Spec, Yarn, limits,
};

use super::words::Words;
use super::{NARROWER_OUTPUTS, padded_vocab, padding_notice, settings};
use crate::Error;

pub fn import(name: &str, text: &str) -> Result<Imported, Error> {
    let mut words =
        Words::of(text).ok_or_else(|| Error::Invalid("the argument list has an unclosed quote".into()))?;
    let padded = words.size("padded-vocab-size");
    let invalid = |found: Diagnostics| {
        let errors: Vec<_> = found.errors().iter().map(|error| error.message.as_str()).collect();
        Error::Invalid(format!("the arguments describe no valid model: {}", errors.join("; ")))
    };
    let mut spec = match usual::checked(&model(&mut words, name, padded)) {
        Ok(model) => Spec::new(model),
        Err(_) if !words.problems.is_empty() => return Err(Error::Invalid(words.problems.join("\n"))),
        Err(found) => return Err(invalid(found)),
    };
    settings::read(&mut words, &mut spec);
    departures(&mut words, &spec, padded);
    words.finish();
    if !words.problems.is_empty() {
        return Err(Error::Invalid(words.problems.join("\n")));
    }
    // The checker has the last word, so an imported spec meets every rule that a written one does.
    let spec = shardwright_spec::parse(name, &shardwright_spec::print(&spec)).map_err(invalid)?;
    Ok(Imported { spec, notices: words.notices })
}

/// States what the spec will do otherwise, and has no setting for.
fn departures(words: &mut Words, spec: &Spec, padded: Option<u64>) {
    let [packed, masked, restarted, ended] =
        ["dataloader-inter-document-masking", "reset-attention-mask", "reset-position-ids", "eod-mask-loss"]
            .map(|name| words.flag(name));
    let is_learned = matches!(spec.model.positions, Positions::Learned { .. });
    let stated = [
        (true, NARROWER_OUTPUTS),
        (!packed && !masked, "this run attends across the documents in a row, and Shardwright never does"),
        (
            !packed && masked,
            "Shardwright never attends across documents; Megatron-LM's fused causal attention does, despite --reset-attention-mask",
        ),
        (
            !packed && !restarted && is_learned,
            "this run counts positions from a row's start, and Shardwright from each document's",
        ),
        (
            !ended,
            "this run predicts each document's first token from the one before, and Shardwright never does",
        ),
    ];
    words.notices.extend(stated.into_iter().filter(|one| one.0).map(|one| one.1.into()));
    let tp = if let Choice::Fixed(tp) = spec.parallel.tp { tp } else { 1 };
    words.notices.extend(padding_notice(spec, padded.unwrap_or_else(|| padded_vocab(spec, tp))));
}

fn model(words: &mut Words, name: &str, padded: Option<u64>) -> Model {
    let (mut count, hidden) = (words.required("num-layers") as usize, words.required("hidden-size"));
    if count > limits::LAYERS {
        words.refuse("num-layers", &format!("can be up to {}", limits::LAYERS));
        count = 1;
    }
    let rms = words.word("normalization", &["LayerNorm", "RMSNorm"]) == "RMSNorm";
    let norm = Norm {
        kind: if rms { NormKind::Rms } else { NormKind::Layer },
        eps: words.number("norm-epsilon", 1e-5),
    };
    let (bias, swiglu, exact) =
        (!words.flag("disable-bias-linear"), words.flag("swiglu"), words.flag("no-bias-gelu-fusion"));
    let ffn =
        words.size("ffn-hidden-size").unwrap_or(if swiglu { 8 * hidden / 3 / 64 * 64 } else { 4 * hidden });
    let dense =
        if swiglu { Mlp::Swiglu { ffn, bias } } else { Mlp::Gelu { ffn, bias, tanh: bias && !exact } };
    let (attention, longest) = (attention(words, hidden, bias, norm), words.size("max-position-embeddings"));
    let moe = words.size("num-experts").map(|experts| mixture(words, experts, ffn));
    if moe.is_some() && (bias || !swiglu) {
        words.refuse("num-experts", "needs --swiglu and --disable-bias-linear");
    }
    let sparse = moe.and_then(|_| words.pattern("moe-layer-freq", count, |layer, every| layer % every == 0));
    let window = words.read("window-size", |text| {
        let (before, after) = text.trim_matches(['(', ')']).split_once(',')?;
        (after.trim() == "0").then_some(u64::from(before.trim().parse::<u32>().ok()?) + 1)
    });
    let windowed = window
        .and_then(|_| words.pattern("window-attn-skip-freq", count, |layer, every| (layer + 1) % every != 0));
    let (mut blocks, mut layers) = (Vec::<Block>::new(), Vec::new());
    for layer in 0..count {
        let moe = moe.filter(|_| sparse.as_ref().is_none_or(|layers| layers[layer]));
        let window = window.filter(|_| windowed.as_ref().is_none_or(|layers| layers[layer]));
        let name =
            [if moe.is_some() { "sparse" } else { "dense" }, if window.is_some() { "_window" } else { "" }]
                .concat();
        let at = blocks.iter().position(|block| block.name == name).unwrap_or(blocks.len());
        let block = Block {
            name,
            attention: Attention { window, ..attention },
            mlp: moe.map_or(dense, Mlp::Moe),
            is_unusual: false,
        };
        blocks.extend((at == blocks.len()).then_some(block));
        layers.push(BlockId(at));
    }
    let [hidden_dropout, attention_dropout] =
        ["hidden-dropout", "attention-dropout"].map(|name| words.number(name, 0.1));
    let dropout = Dropout {
        embedding: hidden_dropout,
        attention: attention_dropout,
        residual: hidden_dropout,
        value: 0.0,
    };
    let mtp = words.size("mtp-num-layers").map(|depth| Mtp {
        weight: words.number("mtp-loss-scaling-factor", Mtp::DEFAULT_WEIGHT),
        detach: words.flag("mtp-detach-heads"),
        ..Mtp::new(depth as usize, layers[count - 1])
    });
    let printable = name.chars().map(|c| if c == '"' || c == '\\' || c.is_control() { '_' } else { c });
    let positions = positions(words, longest, attention.latent.is_some());
    Model {
        name: printable.take(limits::NAME_BYTES / 4).collect(),
        family: None,
        vocab: words.size("vocab-size").or(padded).unwrap_or_else(|| {
            words.refuse("vocab-size", "is missing; add it, with the size of the tokenizer's vocabulary");
            1
        }),
        hidden,
        init_std: words.number("init-method-std", Model::DEFAULT_INIT_STD),
        max_positions: longest.filter(|_| !matches!(positions, Positions::Learned { .. })),
        positions,
        norm,
        own_norm: None,
        embedding: None,
        dropout,
        pretrained: Default::default(),
        blocks,
        layers,
        lm_head: LmHead {
            tied: !words.flag("untie-embeddings-and-output-weights"),
            pad_multiple: words.size("make-vocab-size-divisible-by"),
            ..LmHead::default()
        },
        value_head: false,
        mtp,
        lora: None,
    }
}

fn attention(words: &mut Words, hidden: u64, bias: bool, norm: Norm) -> Attention {
    let (heads, qk_norm) = (words.required("num-attention-heads"), words.flag("qk-layernorm"));
    let (head_dim, groups) =
        (words.size("kv-channels").unwrap_or(hidden / heads), words.size("num-query-groups"));
    if qk_norm && norm.kind != NormKind::Rms {
        words.refuse("qk-layernorm", "needs --normalization RMSNorm");
    }
    if words.flag("multi-latent-attention") {
        if !qk_norm || bias {
            words.refuse("multi-latent-attention", "needs --qk-layernorm and --disable-bias-linear");
        }
        let latent = Latent {
            q_rank: words.size("q-lora-rank"),
            kv_rank: words.size("kv-lora-rank").unwrap_or(32),
            rope_dim: words.size("qk-pos-emb-head-dim").unwrap_or(64),
            value_dim: words.size("v-head-dim").unwrap_or(128),
            interleaved: true,
            eps: words.number("attention-latent-norm-epsilon", norm.eps),
            // The checker derives it from the positions.
            score_gain: 1.0,
        };
        return latent.attention(heads, words.size("qk-head-dim").unwrap_or(128));
    }
    let kv_heads = if words.flag("group-query-attention") { groups.unwrap_or(1) } else { heads };
    let qkv_bias = words.flag("add-qkv-bias") || bias;
    Attention {
        heads,
        kv_heads,
        head_dim,
        qk_norm,
        qkv_bias,
        output_bias: bias,
        window: None,
        scale: None,
        latent: None,
    }
}

fn positions(words: &mut Words, longest: Option<u64>, latent: bool) -> Positions {
    let mut kind = words.word("position-embedding-type", &["learned_absolute", "rope", "yarn", "none"]);
    if words.flag("use-rotary-position-embeddings") {
        kind = "rope";
    }
    words.flag("no-position-embedding");
    match kind {
        _ if latent => kind = words.word("rope-type", &["yarn", "rope"]),
        "none" => return Positions::None,
        "learned_absolute" => {
            return Positions::Learned {
                count: longest.unwrap_or_else(|| words.required("max-position-embeddings")),
            };
        }
        _ => _ = words.word("rope-type", &["rope"]),
    }
    let scaling = if kind == "yarn" {
        let original =
            if latent { "original-max-position-embeddings" } else { "yarn-original-max-position-embeddings" };
        let mscale = (words.number("mscale", 1.0), words.number("mscale-all-dim", 0.0));
        RopeScaling::Yarn(Yarn {
            factor: words.number("rotary-scaling-factor", 1.0),
            original_positions: words.size(original).unwrap_or(4096),
            attention_factor: None,
            mscale: Some(mscale).filter(|&pair| pair != (1.0, 0.0)),
            beta_fast: if latent { 32.0 } else { words.number("yarn-beta-fast", 32.0) },
            beta_slow: if latent { 1.0 } else { words.number("yarn-beta-slow", 1.0) },
            truncate: latent || !words.flag("no-yarn-correction-range-round-to-int"),
        })
    } else if words.flag("use-rope-scaling") {
        let factor = words.number("rope-scaling-factor", 8.0);
        RopeScaling::Llama3 { factor, low_freq_factor: 1.0, high_freq_factor: 4.0, original_positions: 8192 }
    } else {
        let factor = words.size("rotary-seq-len-interpolation-factor").filter(|&factor| factor > 1);
        factor.map_or(RopeScaling::None, |factor| RopeScaling::Linear { factor: factor as f64 })
    };
    let (theta, rotary) =
        (words.number("rotary-base", 10_000.0), Rotary::Fraction(words.number("rotary-percent", 1.0)));
    Positions::Rope(Rope { theta, rotary, scaling })
}

fn mixture(words: &mut Words, experts: u64, ffn: u64) -> Moe {
    let (top_k, ffn) =
        (words.size("moe-router-topk").unwrap_or(2), words.size("moe-ffn-hidden-size").unwrap_or(ffn));
    let sigmoid = words.word("moe-router-score-function", &["softmax", "sigmoid"]) == "sigmoid";
    let normalize = if words.flag("moe-router-pre-softmax") || sigmoid { sigmoid && top_k > 1 } else { true };
    let groups = words.size("moe-router-num-groups").map(|count| {
        let top = words.required("moe-router-group-topk");
        if !(top_k / top == 1 || top_k / top == 2 && (sigmoid || !normalize)) {
            words.refuse(
                "moe-router-group-topk",
                "scores a group by other than its best score or its best two",
            );
        }
        ExpertGroups {
            count,
            top,
            score: if top_k / top == 1 { GroupScore::Max } else { GroupScore::TopTwo },
        }
    });
    let kind = words
        .word("moe-router-load-balancing-type", &["aux_loss", "seq_aux_loss", "global_aux_loss", "none"]);
    let (weight, selection_bias) =
        (words.number("moe-aux-loss-coeff", 0.0), words.flag("moe-router-enable-expert-bias"));
    let (rate, aux) = (words.number("moe-router-bias-update-rate", 1e-3), weight > 0.0 && kind != "none");
    let balance = if selection_bias && rate > 0.0 {
        words.notices.extend(aux.then(|| {
            format!("a router has one kind of balance: the expert bias stays, and {kind} is left out")
        }));
        Balance::Bias { rate }
    } else if aux {
        words.notices.extend(
            (kind == "aux_loss")
                .then(|| "aux_loss is over each micro-batch, and the spec's over the step".into()),
        );
        Balance::Aux {
            weight,
            per: if kind == "seq_aux_loss" { BalanceOver::Sequence } else { BalanceOver::Batch },
        }
    } else {
        Balance::None
    };
    let shared = words.size("moe-shared-expert-intermediate-size");
    Moe {
        router: if sigmoid { Scoring::Sigmoid } else { Scoring::Softmax },
        groups,
        normalize,
        scale: words.number("moe-router-topk-scaling-factor", 1.0),
        shared: shared.map(|ffn| SharedExpert { ffn, gated: words.flag("moe-shared-expert-gate") }),
        selection_bias,
        balance,
        z_loss: words.number("moe-z-loss-coeff", 0.0),
        ..Moe::new(experts, top_k, ffn)
    }
}
