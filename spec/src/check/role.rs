//! Roles: which heads a plan has, and the loss that trains them.

use super::fields::{Fields, Shape};
use super::value::Field;
use crate::base::limits;
use crate::elaborate::{CRITIC, Elaborator, Sort, Value};
use crate::syntax::Kind;
use crate::{Distill, Head, Loss, Model, Role};

const ROLE: Shape = Shape::of("role", &["heads", "loss", "replay_routing"]);
const LOSSES: &[Shape] = &[
    Shape::of("cross_entropy", &["z_loss", "label_smoothing"]),
    Shape::of("dpo", &["beta"]),
    Shape::of("distill", &["top_k", "temperature", "cross_entropy"]),
    Shape::of("custom", &["temperature"]),
    Shape::of("none", &["temperature", "top_k"]),
];

/// The losses that are no formula of one target's score.
pub(super) fn primitives() -> Vec<&'static str> {
    LOSSES.iter().map(|shape| shape.name).collect()
}

pub(super) fn roles<'a>(
    top: &Fields<'a>,
    model: Option<&Model>,
    elaborator: &mut Elaborator<'a>,
) -> Vec<Role> {
    let sections = top.named_sections("role", limits::ROLES);
    if sections.is_empty() {
        return vec![model.map_or_else(Role::actor, Model::implied_role)];
    }
    sections
        .iter()
        .filter_map(|(name, section)| role(name.text, &section.fields(&ROLE), model, elaborator))
        .collect()
}

fn role<'a>(
    name: &str,
    fields: &Fields<'a>,
    model: Option<&Model>,
    elaborator: &mut Elaborator<'a>,
) -> Option<Role> {
    let heads = fields.get("heads").map_or(Some(vec![Head::Lm]), |field| heads(field, model));
    let written = fields.get("loss").map(|field| (field, loss(field, model, elaborator)));
    let replay_routing = fields.flag("replay_routing");
    let dense = |model: &Model| model.blocks_with(&[]).all(|block| block.mixture().is_none());
    if let Some(field) = fields.get("replay_routing").filter(|_| replay_routing && model.is_some_and(dense)) {
        field.has_no_effect::<()>("in a model whose layers have no experts");
    }
    let heads = heads?;
    let Some((field, loss)) = written else {
        let loss = match heads[..] {
            [Head::Value] => elaborator.loss(&Value::word(CRITIC, &fields.span))?,
            _ => Role::actor().loss,
        };
        return Some(Role { name: name.into(), heads, loss, replay_routing });
    };
    let (loss, head) = (loss?, heads[0]);
    let trains = match loss {
        Loss::CrossEntropy { .. } | Loss::Dpo { .. } | Loss::Distill(_) => Head::Lm,
        Loss::Formula(ref loss) => loss.head,
        Loss::None { .. } if heads.contains(&Head::Mtp) => {
            return field.must_be("a loss that trains, since the `mtp` head does nothing else");
        }
        Loss::None { top_k: 1.., .. } if head == Head::Value => {
            return field.must_be("without `top_k`, since the value head ranks no tokens");
        }
        Loss::Custom { temperature } | Loss::None { temperature, .. } => {
            if head == Head::Value && temperature != 1.0 {
                return field.must_be("without a temperature, since the value head has no softmax");
            }
            head
        }
    };
    if trains != head {
        let (trains, head) = (trains.name(), head.name());
        return fields.checker.refuse(|| {
            field
                .error(format!("this loss trains the `{trains}` head, and the role has `{head}`"))
                .help(format!("set `heads = [{trains}]`, or change the loss"))
        });
    }
    Some(Role { name: name.into(), heads, loss, replay_routing })
}

fn heads(field: Field<'_>, model: Option<&Model>) -> Option<Vec<Head>> {
    let choices = Head::ALL.map(|head| (head.name(), head));
    let heads: Vec<_> = field.list()?.into_iter().map(|element| element.word(&choices, &[])).collect();
    let heads = match heads.into_iter().collect::<Option<Vec<_>>>()?[..] {
        [head @ (Head::Lm | Head::Value)] => vec![head],
        [Head::Lm, Head::Mtp] | [Head::Mtp, Head::Lm] => vec![Head::Lm, Head::Mtp],
        _ => return field.must_be("`[lm]`, `[lm, mtp]` or `[value]`"),
    };
    let Some(missing) = heads.iter().find(|head| model.is_some_and(|model| !model.heads().contains(head)))
    else {
        return Some(heads);
    };
    let name = missing.name();
    field.checker.absent(|| {
        field
            .error(format!("the model has no {name} head"))
            .help(format!("add `head {name} {{}}` to the model"))
    });
    None
}

fn loss<'a>(field: Field<'a>, model: Option<&Model>, elaborator: &mut Elaborator<'a>) -> Option<Loss> {
    let (defined, mut all) = (elaborator.definitions.names(Sort::Loss), primitives());
    let name = if let Kind::Call(name, _) = &field.expr.kind { Some(name.text) } else { field.expr.word() };
    if name.is_some_and(|name| defined.contains(&name)) {
        let call = elaborator.evaluate(field.expr).given_as(field.name);
        return elaborator.loss(&call);
    }
    all.extend(defined);
    field.choose(&all, &[])?;
    let call = field.call(LOSSES, &[])?;
    let vocab = model.map_or(limits::SIZE, |model| model.vocab);
    Some(match call.shape.name {
        "cross_entropy" => Loss::CrossEntropy {
            z_loss: call.get("z_loss").and_then(Field::non_negative).unwrap_or(0.0),
            label_smoothing: call.get("label_smoothing").and_then(Field::below_one).unwrap_or(0.0),
        },
        "dpo" => Loss::Dpo { beta: call.get("beta").and_then(Field::positive).unwrap_or(0.1) },
        "distill" => {
            let top_k = call.need("top_k", "64").and_then(|field| field.whole(1, vocab));
            let share = call
                .get("cross_entropy")
                .and_then(|field| field.real("from 0 to 1", |share| (0.0..=1.0).contains(&share)));
            Loss::Distill(Distill {
                temperature: temperature(&call),
                cross_entropy: share.unwrap_or(0.0),
                top_k: top_k?,
            })
        }
        "custom" => Loss::Custom { temperature: temperature(&call) },
        _ => Loss::None {
            temperature: temperature(&call),
            top_k: call.get("top_k").and_then(|field| field.whole(1, vocab)).unwrap_or(0),
        },
    })
}

fn temperature(call: &Fields<'_>) -> f64 {
    call.get("temperature").and_then(Field::positive).unwrap_or(1.0)
}
