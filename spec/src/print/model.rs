//! Prints the `model` section, finding derived blocks and repeats in the layer list again.

use super::train::selectors;
use super::{Settings, list, real};
use crate::syntax::is_name;
use crate::{
    Attention, Balance, BalanceOver, Block, Dropout, GroupScore, Latent, Mlp, Model, Moe, NormKind,
    Positions, Pretrained, Rope, RopeScaling, Rotary, Scoring, Yarn,
};

pub(super) fn model(model: &Model) -> String {
    let norm = match model.norm.kind {
        NormKind::Rms => "rms",
        NormKind::Layer => "layer",
    };
    let (positions, max_positions) = match &model.positions {
        Positions::Rope(settings) => (rope(settings), model.max_positions),
        Positions::Learned { count } => (format!("learned({count})"), None),
        Positions::None => ("none".into(), model.max_positions),
    };
    let mut settings = Settings::default()
        .maybe("family", model.family.map(|family| family.name()))
        .maybe(
            "pretrained",
            match &model.pretrained {
                Pretrained::No => None,
                Pretrained::Yes => Some("true".into()),
                Pretrained::From(source) => Some(format!("\"{source}\"")),
            },
        )
        .set("vocab", model.vocab)
        .set("hidden", model.hidden)
        .real("init_std", model.init_std, Model::DEFAULT_INIT_STD)
        .set("positions", positions)
        .maybe("max_positions", max_positions)
        .set("norm", format!("{norm}(eps = {})", real(model.norm.eps)));
    if model.dropout != Dropout::default() {
        let rates = Dropout::NAMES.into_iter().zip(model.dropout.rates());
        let rates = rates.fold(Settings::default(), |rates, (key, rate)| rates.real(key, rate, 0.0));
        settings = settings.push(rates.section("dropout"));
    }
    for (index, block) in model.blocks.iter().enumerate() {
        settings = settings.push(self::block(block, model.blocks[..index].first(), model.hidden));
    }
    let lm = Settings::default()
        .set("tied", model.lm_head.tied)
        .flag("bias", model.lm_head.bias)
        .maybe("soft_cap", model.lm_head.soft_cap.map(real))
        .maybe("pad_multiple", model.lm_head.pad_multiple);
    settings = settings.set("layers", layers(model)).push(lm.section("head lm"));
    if let Some(mtp) = model.mtp {
        let head = Settings::default()
            .set("depth", mtp.depth)
            .set("block", &model.block(mtp.block).name)
            .set("weight", real(mtp.weight))
            .flag("detach", mtp.detach)
            .flag("own_mask", mtp.own_mask);
        settings = settings.push(head.section("head mtp"));
    }
    if model.value_head {
        settings = settings.push("head value {}".into());
    }
    let quote = if is_name(&model.name) { "" } else { "\"" };
    settings.section(&format!("model {quote}{}{quote}", model.name))
}

pub(super) fn lora(model: &Model) -> Settings {
    let Some(lora) = &model.lora else { return Settings::default() };
    Settings::default()
        .set("rank", lora.rank)
        .set("alpha", real(lora.alpha))
        .real("dropout", lora.dropout, 0.0)
        .set("targets", list(selectors(&lora.targets, model)))
        .maybe("train", (!lora.train.is_empty()).then(|| list(selectors(&lora.train, model))))
}

fn rope(rope: &Rope) -> String {
    let settings = Settings::default().set("theta", real(rope.theta));
    let settings = match rope.rotary {
        Rotary::Fraction(fraction) => settings.real("fraction", fraction, 1.0),
        Rotary::Dims(dims) => settings.set("dims", dims),
    };
    let stretch = |factor, original| {
        Settings::default().set("factor", real(factor)).set("original_positions", original)
    };
    let scaling = match rope.scaling {
        RopeScaling::None => None,
        RopeScaling::Linear { factor } => Some(format!("linear(factor = {})", real(factor))),
        RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_positions } => Some(
            stretch(factor, original_positions)
                .real("low_freq_factor", low_freq_factor, 1.0)
                .real("high_freq_factor", high_freq_factor, 4.0)
                .call("llama3"),
        ),
        RopeScaling::Yarn(yarn) => {
            let default = Yarn::new(yarn.factor, yarn.original_positions);
            let settings = stretch(yarn.factor, yarn.original_positions)
                .maybe("attention_factor", yarn.attention_factor.map(real))
                .maybe("mscale", yarn.mscale.map(|(mscale, _)| real(mscale)))
                .maybe("mscale_all_dim", yarn.mscale.map(|(_, all_dim)| real(all_dim)))
                .real("beta_fast", yarn.beta_fast, default.beta_fast)
                .real("beta_slow", yarn.beta_slow, default.beta_slow)
                .maybe("truncate", (!yarn.truncate).then_some(false));
            Some(settings.call("yarn"))
        }
    };
    settings.maybe("scaling", scaling).call("rope")
}

fn block(block: &Block, first: Option<&Block>, hidden: u64) -> String {
    let but_for_window =
        |base: &Block| Attention { window: block.attention.window, ..base.attention } == block.attention;
    let base = first.filter(|base| but_for_window(base) || base.mlp == block.mlp);
    let mut settings = Settings::default();
    match base {
        Some(base) if base.attention == block.attention => {}
        Some(base) if but_for_window(base) => {
            settings = settings.set(
                "attention.window",
                block.attention.window.map_or("none".into(), |window| window.to_string()),
            );
        }
        _ => settings = settings.set("attention", attention(&block.attention, hidden)),
    }
    settings = settings.maybe("mlp", base.is_none_or(|base| base.mlp != block.mlp).then(|| mlp(block.mlp)));
    let base = base.map(|base| format!(" : {}", base.name)).unwrap_or_default();
    settings.section(&format!("block {}{base}", block.name))
}

fn attention(attention: &Attention, hidden: u64) -> String {
    if let Some(latent) = attention.latent {
        return Settings::default()
            .set("heads", attention.heads)
            .maybe("q_rank", latent.q_rank)
            .set("kv_rank", latent.kv_rank)
            .set("nope_dim", attention.head_dim - latent.rope_dim)
            .set("rope_dim", latent.rope_dim)
            .set("value_dim", latent.value_dim)
            .maybe("interleaved", (!latent.interleaved).then_some(false))
            .real("eps", latent.eps, Latent::DEFAULT_EPS)
            .maybe("window", attention.window)
            .maybe("scale", attention.scale.map(real))
            .call("mla");
    }
    let grouped = attention.kv_heads != attention.heads;
    Settings::default()
        .set("heads", attention.heads)
        .maybe("kv_heads", grouped.then_some(attention.kv_heads))
        .maybe(
            "head_dim",
            (attention.heads.checked_mul(attention.head_dim) != Some(hidden)).then_some(attention.head_dim),
        )
        .flag("qk_norm", attention.qk_norm)
        .flag("qkv_bias", attention.qkv_bias)
        .flag("output_bias", attention.output_bias)
        .maybe("window", attention.window)
        .maybe("scale", attention.scale.map(real))
        .call(if grouped { "gqa" } else { "mha" })
}

fn mlp(mlp: Mlp) -> String {
    let settings = Settings::default().push(mlp.ffn().to_string()).flag("bias", mlp.bias());
    match mlp {
        Mlp::Swiglu { .. } => settings.call("swiglu"),
        Mlp::Gelu { tanh, .. } => settings.flag("tanh", tanh).call("gelu"),
        Mlp::Moe(experts) => moe(experts),
    }
}

fn moe(moe: Moe) -> String {
    let balance = match moe.balance {
        Balance::None => None,
        Balance::Aux { weight, per: BalanceOver::Sequence } => Some(format!("aux({})", real(weight))),
        Balance::Aux { weight, per: BalanceOver::Batch } => {
            Some(format!("aux({}, per = batch)", real(weight)))
        }
        Balance::Bias { rate } => Some(format!("bias({})", real(rate))),
    };
    Settings::default()
        .set("experts", moe.experts)
        .set("top_k", moe.top_k)
        .set("ffn", moe.ffn)
        .maybe("router", (moe.router == Scoring::Sigmoid).then_some("sigmoid"))
        .maybe("groups", moe.groups.map(|groups| groups.count))
        .maybe("top_groups", moe.groups.map(|groups| groups.top))
        .maybe(
            "group_score",
            moe.groups.filter(|groups| groups.score == GroupScore::TopTwo).map(|_| "top_two"),
        )
        .flag("normalize", moe.normalize)
        .real("scale", moe.scale, 1.0)
        .maybe("shared_ffn", moe.shared.map(|shared| shared.ffn))
        .flag("shared_gate", moe.shared.is_some_and(|shared| shared.gated))
        .flag("selection_bias", moe.selection_bias)
        .maybe("balance", balance)
        .real("z_loss", moe.z_loss, 0.0)
        .real("capacity", moe.capacity, Moe::DEFAULT_CAPACITY)
        .call("moe")
}

fn layers(model: &Model) -> String {
    const LONGEST_PATTERN: usize = 8;
    let times = |text: &str, count: usize| if count == 1 { text.into() } else { format!("{text} * {count}") };
    let runs: Vec<String> =
        model.layers.chunk_by(|a, b| a == b).map(|run| times(&model.block(run[0]).name, run.len())).collect();
    let (mut rest, mut elements) = (runs.as_slice(), Vec::new());
    while let [first, ..] = rest {
        let repeats =
            |length: usize| rest.chunks(length).take_while(|chunk| *chunk == &rest[..length]).count();
        let patterns = (2..=LONGEST_PATTERN.min(rest.len())).rev().map(|length| (length, repeats(length)));
        let best = patterns.filter(|&(_, count)| count > 1).max_by_key(|&(length, count)| length * count);
        let (length, count) = best.unwrap_or((1, 1));
        elements.push(if count == 1 { first.clone() } else { times(&list(rest[..length].to_vec()), count) });
        rest = &rest[length * count..];
    }
    list(elements)
}
