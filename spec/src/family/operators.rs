//! The operators and functions of a family's expressions. Arithmetic on `none` gives `none`, which is not true, and
//! neither below nor above any number.

use shardwright_formula::Binary;

use crate::model::family::Expression;
use crate::syntax::Number;

pub(super) fn truth(value: &Expression) -> Result<bool, String> {
    match value.is("true") {
        false if !value.is("false") && !value.is_none() => Err(unfit(value, "true or false")),
        holds => Ok(holds),
    }
}

fn unfit(value: &Expression, needed: &str) -> String {
    match value.plain() {
        Expression::Word(word) if word != "true" && word != "false" => {
            format!("`{word}` is no key and no `let`")
        }
        _ => format!("{value} stands where {needed} is needed"),
    }
}

/// `None` if the name is no operator.
pub(super) fn apply(name: &str, operands: &[&Expression]) -> Option<Result<Expression, String>> {
    let arithmetic = [
        Binary::Add,
        Binary::Subtract,
        Binary::Multiply,
        Binary::Divide,
        Binary::Power,
        Binary::Min,
        Binary::Max,
    ];
    let operator = arithmetic.into_iter().find(|operator| operator.symbol() == name);
    let count = match name {
        "not" | "floor" => 1,
        "==" | "!=" | "<" | "<=" | ">" | ">=" | "divides" => 2,
        _ => operator.map(|_| 2)?,
    };
    Some(match operands {
        _ if operands.len() != count => Err(format!("`{name}` takes {count} values, not {}", operands.len())),
        [value] if name == "not" => truth(value).map(|holds| Expression::word(!holds)),
        [a, b] if name == "==" || name == "!=" => Ok(Expression::word(a.equals(b) == (name == "=="))),
        _ if operands.iter().any(|operand| operand.is_none()) => Ok(Expression::none()),
        _ => on_numbers(name, operator, operands),
    })
}

fn on_numbers(name: &str, operator: Option<Binary>, operands: &[&Expression]) -> Result<Expression, String> {
    let number = |value: &Expression| value.number().ok_or_else(|| unfit(value, "a number"));
    let (left, right) = (number(operands[0])?, number(operands[operands.len() - 1])?);
    if let Some(operator) = operator {
        let result = left.apply(operator, right).map(Expression::Number);
        return result.ok_or_else(|| format!("{left} {name} {right} is too large, or no number"));
    }
    let (a, b) = (left.real(), right.real());
    Ok(match name {
        "floor" => Expression::Number(Number::Whole(a.floor() as i64)),
        "divides" => Expression::word(b % a == 0.0),
        "<" => Expression::word(a < b),
        "<=" => Expression::word(a <= b),
        ">" => Expression::word(a > b),
        _ => Expression::word(a >= b),
    })
}
