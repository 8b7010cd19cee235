//! The `precision` section: its settings, and rules whose keys are selectors.

use super::fields::{Fields, Section, Shape};
use super::selector::Scope;
use super::value::Field;
use crate::base::diagnostic::{Diagnostic, near_miss};
use crate::model::precision::sets;
use crate::syntax::{Body, Item};
use crate::{Base, Compute, Fp8, Fp8Format, Model, Precision, Recipe, Selector, State};

const PRECISION: Shape = Shape::of("precision", &["default", "state", "gather", "base", "base_experts"]);
const COMPUTES: &[Shape] = &[
    Shape::of("bf16", &[]),
    Shape::of("fp32", &[]),
    Shape::of("fp8", &["recipe", "gradients", "history", "margin", "power_of_two"]),
];
const LONGEST_HISTORY: u64 = 1 << 16;
const LARGEST_MARGIN: u64 = 16;

pub(super) fn precision(section: Section<'_>, model: Option<&Model>) -> Precision {
    let checker = section.checker;
    let is_rule = |item: &&Item<'_>| {
        let setting = item.key.word().is_some_and(|word| near_miss(word, PRECISION.settings).is_some());
        !setting && item.labels.is_empty() && matches!(item.body, Body::Value(_))
    };
    let (rules, items): (Vec<_>, Vec<_>) = section.items.iter().partition(is_rule);
    let fields = checker.fields(&PRECISION, section.span(), items);
    let default = fields.get("default").and_then(compute).unwrap_or_default();
    let state = fields.get("state").and_then(|field| {
        match field.word(&[("fp32", State::Fp32), ("bf16", State::Bf16)], &[])? {
            State::Bf16 if default == Compute::Fp32 => checker.refuse(|| {
                field.error("BF16 state needs BF16 compute").help("set `default = bf16`, or `state = fp32`")
            }),
            state => Some(state),
        }
    });
    let scope = model.filter(|_| !rules.is_empty()).map(Scope::of_modules);
    let read: Vec<_> = rules.iter().filter_map(|item| rule(section, item, default, scope.as_ref())).collect();
    let sound = read.len() == rules.len();
    let mut precision = Precision {
        default,
        rules: read,
        state: state.unwrap_or_default(),
        fp8_gather: false,
        base: fields.get("base").and_then(|field| field.word(&Base::ALL, &[])),
        mxfp4_experts: fields
            .get("base_experts")
            .and_then(|field| field.word(&[("mxfp4", ())], &[]))
            .is_some(),
    };
    if let Some(field) = fields.get("gather") {
        precision.fp8_gather = field.word(&[("default", false), ("fp8", true)], &[]).unwrap_or(false);
        if precision.fp8_gather && sound && !precision.names_fp8() {
            field.has_no_effect::<()>("while no module is FP8");
        }
    }
    precision
}

fn rule(
    section: Section<'_>,
    item: &Item<'_>,
    default: Compute,
    scope: Option<&Scope<'_>>,
) -> Option<(Selector, Compute)> {
    let (checker, key) = (section.checker, &item.key.whole);
    let Body::Value(expr) = &item.body else { return None };
    let compute = compute(Field { checker, name: key.text, expr });
    let (scope, compute) = (scope?, compute?);
    let selector = scope.path(checker, &item.key)?;
    let (message, help) = if default == Compute::Fp32 || compute == Compute::Fp32 {
        (
            "FP32 is for the whole model, and does not mix with rules",
            "choose between `bf16` and `fp8`, or keep only `default = fp32`",
        )
    } else if !scope.matched(&selector).any(|module| sets(&selector, compute, module)) {
        (
            "this rule sets the precision of no module",
            "FP8 is for matrix products; `mlp.router`, `attention.core`, `lm` and `mtp` must be named",
        )
    } else {
        return Some((selector, compute));
    };
    checker.refuse(|| Diagnostic::new(key.span.clone(), message).help(help))
}

fn compute(field: Field<'_>) -> Option<Compute> {
    if field.expr.word() == Some("mxfp8") {
        return Some(Compute::Fp8(Fp8::new(Recipe::Mxfp8)));
    }
    let call = field.call(COMPUTES, &[])?;
    match call.shape.name {
        "bf16" => Some(Compute::Bf16),
        "fp32" => Some(Compute::Fp32),
        _ => fp8(&call).map(Compute::Fp8),
    }
}

fn fp8(call: &Fields<'_>) -> Option<Fp8> {
    let recipes = Recipe::ALL.map(|recipe| (recipe.name(), recipe));
    let recipe = call.get("recipe").map_or(Some(Recipe::Tensorwise), |field| field.word(&recipes, &[]))?;
    for (key, owner) in [("history", "delayed"), ("margin", "delayed"), ("power_of_two", "blockwise")] {
        if let Some(field) = call.get(key).filter(|_| recipe.name() != owner) {
            field.has_no_effect::<()>(&format!("outside the `{owner}` recipe"));
        }
    }
    let recipe = match recipe {
        Recipe::Delayed { history, margin } => Recipe::Delayed {
            history: call.get("history").and_then(|field| field.whole(1, LONGEST_HISTORY)).unwrap_or(history),
            margin: call.get("margin").and_then(|field| field.whole(0, LARGEST_MARGIN)).unwrap_or(margin),
        },
        Recipe::Blockwise { .. } => Recipe::Blockwise { power_of_two: call.flag("power_of_two") },
        Recipe::Tensorwise | Recipe::Mxfp8 => recipe,
    };
    let formats = [("e4m3", Fp8Format::E4m3), ("e5m2", Fp8Format::E5m2)];
    let gradients = call.get("gradients").and_then(|field| field.word(&formats, &[]));
    Some(Fp8 { recipe, gradients: gradients.unwrap_or(Fp8::new(recipe).gradients) })
}
