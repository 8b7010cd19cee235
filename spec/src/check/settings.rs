//! The `cluster` and `parallel` sections. Whether a layout suits the model and the
//! cluster is the planner's question, since flags may still change both.

use super::fields::{Section, Shape};
use super::value::Field;
use crate::base::diagnostic::near_miss;
use crate::base::limits;
use crate::syntax::Kind;
use crate::{Choice, Cluster, Model, Parallel};

const CLUSTER: Shape = Shape::of("cluster", &["gpus", "gpu"]);
const PARALLEL: Shape = Shape::of(
    "parallel",
    &["tp", "sp", "pp", "vpp", "cp", "ep", "etp", "dp", "zero", "replicas", "zero_bubble", "stage_layers"],
);

pub(super) fn cluster(section: Section<'_>) -> Cluster {
    let fields = section.fields(&CLUSTER);
    let gpu = fields.get("gpu").and_then(|field| match field.expr.kind {
        Kind::String(text) if !text.is_empty() => Some(text.into()),
        _ => field.must_be("a name in double quotes, such as \"h100-80gb\""),
    });
    Cluster { gpus: fields.get("gpus").and_then(Field::size), gpu }
}

pub(super) fn parallel(section: Section<'_>, model: Option<&Model>) -> Parallel {
    let fields = section.fields(&PARALLEL);
    let [tp, pp, vpp, cp, ep, etp, dp, replicas] = ["tp", "pp", "vpp", "cp", "ep", "etp", "dp", "replicas"]
        .map(|key| choice(fields.get(key), Field::size));
    let switch = [("true", Choice::Fixed(true)), ("false", Choice::Fixed(false)), ("auto", Choice::Auto)];
    let [sp, zero_bubble] = ["sp", "zero_bubble"]
        .map(|key| fields.get(key).and_then(|field| field.word(&switch, &[])).unwrap_or_default());
    let zero = choice(fields.get("zero"), |field| field.whole(0, 3));
    let stage_layers = fields.get("stage_layers").and_then(|field| stage_layers(field, model));
    Parallel { tp, sp, pp, vpp, cp, ep, etp, dp, zero, replicas, zero_bubble, stage_layers }
}

fn stage_layers(field: Field<'_>, model: Option<&Model>) -> Option<Vec<u64>> {
    let counts: Vec<_> =
        field.list()?.into_iter().map(|count| count.whole(0, limits::LAYERS as u64)).collect();
    let counts: Vec<u64> = counts.into_iter().collect::<Option<_>>()?;
    let (sum, layers) = (counts.iter().sum::<u64>(), model?.layers.len() as u64);
    if sum != layers {
        return field.must_be(&format!("counts that add up to the model's {layers} layers, not to {sum}"));
    }
    Some(counts)
}

pub(super) fn choice<'a>(field: Option<Field<'a>>, read: fn(Field<'a>) -> Option<u64>) -> Choice<u64> {
    let Some(field) = field else { return Choice::Unnamed };
    match field.expr.word() {
        Some("auto") => Choice::Auto,
        Some(word)
            if near_miss(word, &["auto"]).is_some()
                && !field.checker.constants.borrow().contains_key(word) =>
        {
            field.word(&[("auto", Choice::Auto)], &[]).unwrap_or_default()
        }
        _ => read(field).map_or(Choice::Unnamed, Choice::Fixed),
    }
}
