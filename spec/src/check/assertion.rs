//! The `assert` section. A claim that no role could break is an error.

use std::collections::BTreeSet;

use super::fields::{Entry, Section, Shape};
use super::selector::Scope;
use super::value::Field;
use crate::base::diagnostic::{Diagnostic, suggest};
use crate::syntax::Body;
use crate::{Assertions, Bound, Model, Reach, Role, Term};

const ASSERT: Shape =
    Shape { name: "assert", settings: &[], entries: &[Entry::NamedValue("reach")], later: &[] };

pub(super) fn assertions(section: Section<'_>, model: &Model, roles: &[Role]) -> Assertions {
    let checker = section.checker;
    let terms: Vec<_> = roles.iter().flat_map(|role| role.terms(model)).collect();
    let metrics: BTreeSet<_> = roles.iter().flat_map(|role| role.metrics(model)).collect();
    let metrics: Vec<_> = metrics.iter().map(String::as_str).collect();
    let (mut bounds, mut others) = (Vec::new(), Vec::new());
    for item in section.items {
        let key = &item.key.whole;
        let error = |message: String| Diagnostic::new(key.span.clone(), message);
        match &item.body {
            &Body::Bound(comparison, ref expr) if metrics.contains(&key.text) => {
                let limit = Field { checker, name: key.text, expr }.real("a number", |_| true);
                bounds.extend(limit.map(|limit| Bound { metric: key.text.into(), comparison, limit }));
            }
            Body::Bound(..) => checker.absent(|| {
                error(format!("no role logs `{:.60}`", key.text)).help(suggest(key.text, &metrics))
            }),
            Body::Value(_) if metrics.contains(&key.text) => {
                checker.report(|| error("a metric is bounded with `<`, `<=`, `>` or `>=`".into()))
            }
            Body::None | Body::Value(_) | Body::Section { .. } => others.push(item),
        }
    }
    let (fields, scope) = (checker.fields(&ASSERT, section.span(), others), Scope::new(model));
    let reaches = fields.named_values("reach").filter_map(|(label, field)| {
        let label = Field { expr: label, ..field };
        let term = label.word(&Term::ALL.map(|term| (term.name(), term)), &[])?;
        if !terms.contains(&term) {
            checker.absent(|| label.error(format!("no role has the `{}` loss", term.name())));
        }
        Some(Reach {
            term,
            within: field.list()?.into_iter().filter_map(|field| scope.selector(field)).collect(),
        })
    });
    Assertions { reaches: reaches.collect(), bounds }
}
