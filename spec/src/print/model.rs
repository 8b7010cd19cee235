//! Prints the `model` section, finding derived blocks and repeats in the layer list again.

use super::train::selectors;
use super::{Settings, list, real};
use crate::syntax::is_name;
use crate::syntax::library;
use crate::{Block, Dropout, Model, NormKind, Positions, Pretrained, Rope, RopeScaling, Rotary, Yarn};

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
        .maybe("family", model.family.as_ref().map(|family| family.name()))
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
        .real("init_std", model.init_std, <Model>::DEFAULT_INIT_STD)
        .set("positions", positions)
        .maybe("max_positions", max_positions)
        .set(
            "norm",
            model
                .own_norm
                .as_ref()
                .map_or(format!("{norm}(eps = {})", real(model.norm.eps)), |own| own.call.to_string()),
        )
        .maybe("embedding", model.embedding.as_ref().map(|part| &part.call));
    if model.dropout != Dropout::default() {
        let rates = Dropout::NAMES.into_iter().zip(model.dropout.rates());
        let rates = rates.fold(Settings::default(), |rates, (key, rate)| rates.real(key, rate, 0.0));
        settings = settings.push(rates.section("dropout"));
    }
    for (index, block) in model.blocks.iter().enumerate() {
        settings = settings.push(self::block(block, model.blocks[..index].first()));
    }
    let lm = Settings::default()
        .set("tied", model.lm_head.tied)
        .flag("bias", model.lm_head.bias)
        .maybe("logits", model.lm_head.logits.as_ref().map(|function| &function.call))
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

pub(crate) fn rope(rope: &Rope) -> String {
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
        RopeScaling::Long(ref own) => {
            let factors = |all: &[f64]| list(all.iter().copied().map(real).collect());
            let settings = Settings::default()
                .set("original_positions", own.original_positions)
                .real("attention_factor", own.attention_factor, 1.0)
                .set("short_factors", factors(&own.short_factors))
                .set("long_factors", factors(&own.long_factors));
            Some(settings.call("longrope"))
        }
        RopeScaling::Proportional { fraction } => {
            Some(format!("proportional(fraction = {})", real(fraction)))
        }
    };
    settings.maybe("scaling", scaling).call("rope")
}

/// As a change of the model's first block, if it shares a setting with that.
fn block(block: &Block, first: Option<&Block>) -> String {
    let call = &block.part.call;
    // The changes that lead from one call to another, if they are none or one.
    let changes = |name: &str, from: &crate::Call, to: &crate::Call| {
        let changed: Vec<_> =
            to.arguments.iter().filter(|one| from.get(&one.name) != Some(&one.value)).collect();
        let is_near = from.name == to.name
            && from.arguments.iter().all(|one| to.get(&one.name).is_some())
            && to.arguments.iter().all(|one| !one.name.is_empty())
            && changed.len() <= 1
            && changed.iter().all(|one| from.get(&one.name).is_none() || to.arguments.len() > 1);
        is_near
            .then(|| Vec::from_iter(changed.iter().map(|one| format!("{name}.{} = {}", one.name, one.value))))
    };
    let near = |base: &Block, name: &str| changes(name, base.part.call.get(name)?, call.get(name)?);
    let base = first.filter(|base| {
        let other = &base.part.call;
        other.name == call.name
            && other.arguments.iter().all(|one| call.get(&one.name).is_some())
            && call.arguments.iter().any(|one| near(base, &one.name).is_some())
    });
    let wiring = (base.is_none() && call.name != library::WIRING).then_some(&call.name);
    let settings =
        call.arguments.iter().fold(Settings::default().maybe("wiring", wiring), |settings, one| {
            match base.and_then(|base| near(base, &one.name)) {
                Some(changes) => changes.into_iter().fold(settings, Settings::push),
                None => settings.set(&one.name, &one.value),
            }
        });
    let base = base.map(|base| format!(" : {}", base.name)).unwrap_or_default();
    settings.section(&format!("block {}{base}", block.name))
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
