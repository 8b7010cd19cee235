//! Constants, and the arithmetic of settings.

use std::collections::BTreeMap;

use shardwright_formula::Binary;

use super::Checker;
use super::fields::Fields;
use crate::base::diagnostic::{Diagnostic, near_miss};
use crate::syntax::{Expr, Kind, Number, RESERVED};

/// Each constant sees those above it; the rest of the spec sees them all.
pub(super) fn define_constants(checker: &Checker, top: &Fields<'_>) {
    let mut defined = BTreeMap::new();
    for (label, field) in top.named_values("const") {
        let Some(name) = checker.bare_name(label) else { continue };
        if RESERVED.contains(&name.text) {
            checker.report(|| {
                Diagnostic::new(name.span, format!("`{}` cannot be the name of a constant", name.text))
            });
        } else if let Some(first) = defined.get(name.text) {
            checker.twice(&format!("constant `{}`", name.text), &name.span, first);
        } else {
            checker.define(name.text, checker.number(field.expr));
            defined.insert(name.text, name.span);
        }
    }
}

impl Checker {
    /// Does nothing if the name is taken.
    pub fn define(&self, name: &str, value: Option<Number>) {
        self.constants.borrow_mut().entry(name.into()).or_insert(value);
    }

    pub fn number(&self, expr: &Expr<'_>) -> Option<Number> {
        let span = (expr.span.start, expr.span.end);
        if let Some(&known) = self.worked_out.borrow().get(&span) {
            return known;
        }
        let result = self.work_out(expr);
        if result.is_none() || matches!(expr.kind, Kind::Chain(..)) {
            self.worked_out.borrow_mut().insert(span, result);
        }
        result
    }

    fn work_out(&self, expr: &Expr<'_>) -> Option<Number> {
        let too_large = || self.refuse(|| Diagnostic::new(expr.span.clone(), "the result is too large"));
        match (&expr.kind, expr.word()) {
            (Kind::Number(number), _) => Some(*number),
            (_, Some(name)) => self.constant(name, expr),
            (Kind::Negate(operand), _) => {
                Number::Whole(0).apply(Binary::Subtract, self.number(operand)?).or_else(too_large)
            }
            (Kind::Power(sides), _) => {
                let [base, exponent] = sides.each_ref().map(|side| self.number(side));
                base?.apply(Binary::Power, exponent?).or_else(too_large)
            }
            (Kind::Chain(first, others), _) => {
                let mut result = self.number(first);
                for (operator, operand) in others {
                    result = match (result, self.number(operand)) {
                        (_, Some(right)) if *operator == '/' && right.real() == 0.0 => {
                            self.refuse(|| Diagnostic::new(operand.span.clone(), "division by zero"))
                        }
                        (Some(left), Some(right)) => {
                            left.apply(Number::operator(*operator), right).or_else(too_large)
                        }
                        _ => None,
                    };
                }
                result
            }
            _ => self.refuse(|| Diagnostic::new(expr.span.clone(), "expected a number")),
        }
    }

    fn constant(&self, name: &str, expr: &Expr<'_>) -> Option<Number> {
        let constants = self.constants.borrow();
        if let Some(&value) = constants.get(name) {
            return value;
        }
        self.absent(|| {
            let names: Vec<_> = constants.keys().map(String::as_str).collect();
            let help = match near_miss(name, &names) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("define it at the top of the spec: `const {name} = ...`"),
            };
            Diagnostic::new(expr.span.clone(), format!("there is no constant `{name}`")).help(help)
        });
        None
    }
}
