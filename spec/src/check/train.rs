//! The `train` section: batch sizes, the optimizer and its groups, the schedule and recompute.

use super::fields::{Entry, Fields, Section, Shape};
use super::selector;
use super::value::Field;
use crate::base::diagnostic::Diagnostic;
use crate::base::limits;
use crate::{AdamW, Choice, Curve, Decay, Group, Model, Positions, Recompute, Schedule, Train};

const TRAIN: Shape = Shape {
    name: "train",
    settings: &[
        "seq",
        "micro_batch",
        "global_batch",
        "optimizer",
        "clip",
        "schedule",
        "recompute",
        "head_scratch",
        "freeze",
    ],
    entries: &[Entry::NamedSection("group"), Entry::NamedValue("recompute")],
    later: &[],
};
const OPTIMIZERS: &[Shape] = &[
    Shape::of("adamw", &["lr", "betas", "eps", "weight_decay", "eight_bit"]),
    Shape::of("muon", &["lr", "betas", "eps", "weight_decay", "eight_bit", "momentum"]),
];
const SCHEDULES: &[Shape] = &[
    Shape::of("constant", &["warmup"]),
    Shape::of("linear", &["warmup", "steps", "floor"]),
    Shape::of("cosine", &["warmup", "steps", "floor"]),
    Shape::of("wsd", &["warmup", "steps", "cooldown", "floor"]),
];
const GROUP: Shape = Shape::of("group", &["lr_scale", "weight_decay"]);

/// Selectors are checked only if the model is sound.
pub(super) fn train(section: Section<'_>, model: Option<&Model>) -> Train {
    let (fields, default) = (section.fields(&TRAIN), Train::default());
    let (seq, micro_batch, global_batch) = batch(&fields, model);
    let scope = model.map(selector::Scope::new);
    let scope = scope.as_ref();
    let rules = fields.named_values("recompute").filter_map(|(label, field)| {
        let layers = scope.and_then(|scope| scope.only_layers(Field { expr: label, ..field }));
        layers.zip(recompute(field))
    });
    let freeze = fields.get("freeze").and_then(Field::list).unwrap_or_default();
    let (optimizer, muon) = fields.get("optimizer").and_then(optimizer).unwrap_or_default();
    Train {
        seq,
        micro_batch,
        global_batch,
        optimizer,
        muon,
        clip: fields
            .get("clip")
            .map_or(default.clip, |field| field.unless_none()?.real("above 0, or `none`", |clip| clip > 0.0)),
        schedule: fields.get("schedule").and_then(schedule),
        recompute: fields.get("recompute").and_then(recompute),
        recompute_rules: rules.collect(),
        head_scratch_bytes: fields
            .get("head_scratch")
            .and_then(Field::bytes)
            .unwrap_or(default.head_scratch_bytes),
        groups: fields.sections("group").map(|section| group(section, scope)).collect(),
        freeze: freeze.into_iter().filter_map(|field| scope?.selector(field)).collect(),
    }
}

fn batch(fields: &Fields<'_>, model: Option<&Model>) -> (Option<u64>, Choice<u64>, Option<u64>) {
    let size = |key| fields.get(key).and_then(Field::size);
    let sizes =
        (size("seq"), super::settings::choice(fields.get("micro_batch"), Field::size), size("global_batch"));
    if let (Some(field), Some(seq), Some(&Positions::Learned { count })) =
        (fields.get("seq"), sizes.0, model.map(|model| &model.positions))
        && seq > count
    {
        field.must_be::<()>(&format!("at most {count}, the number of learned positions, not {seq}"));
    }
    if let (Some(field), (_, Choice::Fixed(micro), Some(global))) = (fields.get("micro_batch"), sizes)
        && micro > global
    {
        field.must_be::<()>(&format!("at most global_batch = {global}, not {micro}"));
    }
    sizes
}

fn recompute(field: Field<'_>) -> Option<Recompute> {
    field.word(&Recompute::ALL.map(|recompute| (recompute.name(), recompute)), &[])
}

fn optimizer(field: Field<'_>) -> Option<(AdamW, Option<f64>)> {
    let (call, default) = (field.call(OPTIMIZERS, &[])?, AdamW::default());
    let betas = call.get("betas").and_then(|field| match field.list()?[..] {
        [first, second] => first.below_one().zip(second.below_one()),
        _ => field.must_be("two numbers, such as `[0.9, 0.95]`"),
    });
    let adamw = AdamW {
        lr: call.get("lr").and_then(Field::non_negative),
        betas: betas.unwrap_or(default.betas),
        eps: call.get("eps").and_then(Field::positive).unwrap_or(default.eps),
        weight_decay: call.get("weight_decay").and_then(Field::non_negative).unwrap_or(default.weight_decay),
        eight_bit: call.get("eight_bit").and_then(Field::flag).unwrap_or(false),
    };
    let momentum = || call.get("momentum").and_then(Field::below_one).unwrap_or(Train::MUON_MOMENTUM);
    Some((adamw, (call.shape.name == "muon").then(momentum)))
}

fn schedule(field: Field<'_>) -> Option<Schedule> {
    let call = field.call(SCHEDULES, &[])?;
    let warmup = call.get("warmup").and_then(|field| field.whole(0, limits::STEPS)).unwrap_or(0);
    let curve = match call.shape.name {
        "linear" => Curve::Linear,
        "cosine" => Curve::Cosine,
        "wsd" => {
            Curve::Wsd { cooldown: call.get("cooldown").and_then(|field| field.whole(1, limits::STEPS)) }
        }
        _ => return Some(Schedule { warmup, ..Schedule::default() }),
    };
    let steps = call.get("steps").and_then(|field| match field.whole(1, limits::STEPS)? {
        steps if steps <= warmup => {
            field.must_be(&format!("above warmup = {warmup}, since it counts the warm-up too"))
        }
        steps => Some(steps),
    });
    let floor = call.get("floor").and_then(|field| {
        field.real("a fraction of the peak rate, from 0 to 1", |floor| (0.0..=1.0).contains(&floor))
    });
    Some(Schedule { curve, warmup, steps, floor: floor.unwrap_or(0.0) })
}

fn group(section: Section<'_>, scope: Option<&selector::Scope<'_>>) -> Group {
    let (checker, fields) = (section.checker, section.fields(&GROUP));
    if section.items.is_empty() {
        checker.absent(|| {
            Diagnostic::new(section.span(), "this group sets nothing")
                .help("set `lr_scale` or `weight_decay`")
        });
    }
    let selectors =
        section.item.labels.iter().filter_map(|expr| scope?.selector(Field { checker, name: "group", expr }));
    Group {
        selectors: selectors.collect(),
        lr_scale: fields.get("lr_scale").and_then(Field::non_negative),
        decay: fields.get("weight_decay").and_then(|field| match field.expr.word() {
            Some("default") => Some(Decay::Default),
            _ => field.non_negative().map(Decay::Fixed),
        }),
    }
}
