//! The `lora` section.

use super::fields::{Section, Shape};
use super::selector::Scope;
use super::value::Field;
use crate::{Lora, Model};

const LORA: Shape = Shape::of("lora", &["rank", "alpha", "dropout", "targets", "train"]);

/// `model` has no adapters yet.
pub(super) fn lora(section: Section<'_>, model: Option<&Model>) -> Option<Lora> {
    let fields = section.fields(&LORA);
    let rank = fields.need("rank", "16").and_then(Field::size);
    let alpha = fields.get("alpha").and_then(Field::positive);
    let dropout = fields.get("dropout").and_then(Field::below_one).unwrap_or(0.0);
    let targets = fields.need("targets", "[attention, mlp]").and_then(|field| match field.list()? {
        targets if targets.is_empty() => field.must_be("a list of at least one selector"),
        targets => Some(targets),
    });
    let train = fields.get("train").and_then(Field::list).unwrap_or_default();
    let scope = Scope::new(model?);
    let train = train.into_iter().filter_map(|field| scope.selector(field)).collect();
    let scope = scope.with_output();
    let target = |field: Field<'_>| {
        let selector = scope.selector(field)?;
        if scope.matched(&selector).any(|parameter| selector.can_adapt(parameter)) {
            return Some(selector);
        }
        field.checker.refuse(|| {
            field.error("this selector matches no matrix that can take an adapter").help(
                "`lm` and a block's projections can, and its routed experts as a whole, as in `mlp.experts`; name others in `train`",
            )
        })
    };
    let targets: Vec<_> = targets?.into_iter().map(target).collect();
    let (rank, targets) = (rank?, targets.into_iter().collect::<Option<_>>()?);
    Some(Lora { rank, alpha: alpha.unwrap_or(rank as f64), dropout, targets, train })
}
