//! Prints the `train` section and its selectors.

use super::{Settings, list, real};
use crate::{AdamW, Choice, Curve, Decay, Layers, Model, Schedule, Selector, Spec, Train};

pub(super) fn train(spec: &Spec) -> Settings {
    let (train, model, default) = (&spec.train, &spec.model, Train::default());
    let mut settings = Settings::default()
        .maybe("seq", train.seq)
        .maybe(
            "micro_batch",
            match train.micro_batch {
                Choice::Unnamed => None,
                Choice::Auto => Some("auto".into()),
                Choice::Fixed(rows) => Some(rows.to_string()),
            },
        )
        .maybe("global_batch", train.global_batch)
        .maybe(
            "optimizer",
            (train.optimizer != default.optimizer || train.muon.is_some())
                .then(|| optimizer(train.optimizer, train.muon)),
        )
        .maybe("clip", (train.clip != default.clip).then(|| train.clip.map_or("none".into(), real)))
        .maybe("schedule", train.schedule.map(schedule))
        .maybe(
            "head_scratch",
            (train.head_scratch_bytes != default.head_scratch_bytes).then(|| bytes(train.head_scratch_bytes)),
        )
        .maybe("recompute", train.recompute.map(|recompute| recompute.name()));
    for &(rule, recompute) in &train.recompute_rules {
        settings = settings.set(&format!("recompute {}", layers(rule, model)), recompute.name());
    }
    for group in &train.groups {
        let decay = group.decay.map(|decay| match decay {
            Decay::Default => "default".into(),
            Decay::Fixed(decay) => real(decay),
        });
        let contents =
            Settings::default().maybe("lr_scale", group.lr_scale.map(real)).maybe("weight_decay", decay);
        settings = settings
            .push(contents.section(&format!("group {}", selectors(&group.selectors, model).join(", "))));
    }
    settings.maybe("freeze", (!train.freeze.is_empty()).then(|| list(selectors(&train.freeze, model))))
}

fn optimizer(adamw: AdamW, muon: Option<f64>) -> String {
    let default = AdamW::default();
    Settings::default()
        .maybe("lr", adamw.lr.map(real))
        .maybe(
            "betas",
            (adamw.betas != default.betas).then(|| list(vec![real(adamw.betas.0), real(adamw.betas.1)])),
        )
        .real("eps", adamw.eps, default.eps)
        .real("weight_decay", adamw.weight_decay, default.weight_decay)
        .maybe("eight_bit", adamw.eight_bit.then_some("true"))
        .real("momentum", muon.unwrap_or(Train::MUON_MOMENTUM), Train::MUON_MOMENTUM)
        .call(if muon.is_some() { "muon" } else { "adamw" })
}

fn schedule(schedule: Schedule) -> String {
    let name = match schedule.curve {
        Curve::Constant => "constant",
        Curve::Linear => "linear",
        Curve::Cosine => "cosine",
        Curve::Wsd { .. } => "wsd",
    };
    let cooldown = if let Curve::Wsd { cooldown } = schedule.curve { cooldown } else { None };
    Settings::default()
        .maybe("warmup", (schedule.warmup > 0).then_some(schedule.warmup))
        .maybe("steps", schedule.steps)
        .maybe("cooldown", cooldown)
        .real("floor", schedule.floor, 0.0)
        .call(name)
}

fn bytes(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(3);
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

pub(super) fn selectors(selectors: &[Selector], model: &Model) -> Vec<String> {
    selectors.iter().map(|one| selector(one, model)).collect()
}

pub(super) fn selector(selector: &Selector, model: &Model) -> String {
    let mut parts = Vec::from_iter(selector.layers.map(|selected| layers(selected, model)));
    parts.extend(selector.path.iter().cloned());
    parts.extend(selector.kind.map(|kind| kind.plural().into()));
    if parts.is_empty() { "all".into() } else { parts.join(".") }
}

fn layers(layers: Layers, model: &Model) -> String {
    let bound = |bound: Option<i64>| bound.map(|bound| bound.to_string()).unwrap_or_default();
    match layers {
        Layers::Range { start: None, end: None } => "layers".into(),
        Layers::Range { start, end } => format!("layers[{}..{}]", bound(start), bound(end)),
        Layers::Index(index) => format!("layers[{index}]"),
        Layers::Block(block) => format!("layers[{}]", model.block(block).name),
        Layers::Mtp(None) => "mtp".into(),
        Layers::Mtp(Some(depth)) => format!("mtp[{depth}]"),
    }
}
