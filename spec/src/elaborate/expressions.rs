//! Works out expressions. Arithmetic on numbers gives a number, and on tensors a term of a formula.

use shardwright_formula::{Binary, Unary};

use super::Elaborator;
use super::graph::Tensor;
use super::value::{Kind, Value};
use crate::base::diagnostic::Span;
use crate::base::limits;
use crate::syntax::{self, Argument, Expr, Number};

/// Lists and calls that hold one another could otherwise double in each line.
const VALUE_PARTS: usize = 256;

impl<'a> Elaborator<'a> {
    pub fn evaluate(&mut self, expr: &'a Expr<'a>) -> Value<'a> {
        let (span, wrong) = (&expr.span, Kind::Wrong.at(&expr.span));
        if !self.spend(span) {
            return wrong;
        }
        if self.depth >= limits::EXPANSION_DEPTH {
            let message =
                format!("calls and brackets are nested more than {} deep here", limits::EXPANSION_DEPTH);
            return self.refuse(span, message, "").unwrap_or(wrong);
        }
        self.depth += 1;
        let value = self.work_out(expr).filter(|value| {
            let message = || format!("this has more than {VALUE_PARTS} parts");
            value.parts() <= VALUE_PARTS || self.refuse(span, message(), "").unwrap_or(false)
        });
        self.depth -= 1;
        value.unwrap_or(wrong)
    }

    /// Counts a step of expansion. False once there have been too many.
    pub(super) fn spend(&mut self, span: &Span) -> bool {
        if self.frames.is_empty() {
            return true;
        }
        self.expanded += 1;
        if self.expanded == limits::EXPANSION {
            let message =
                format!("the spec's definitions expand to more than {} expressions", limits::EXPANSION);
            self.refuse::<()>(span, message, "");
        }
        self.mistakes += usize::from(self.expanded > limits::EXPANSION);
        self.expanded < limits::EXPANSION
    }

    fn work_out(&mut self, expr: &'a Expr<'a>) -> Option<Value<'a>> {
        let span = &expr.span;
        match (&expr.kind, expr.word()) {
            (syntax::Kind::Number(number), _) => Some(Kind::Number(*number).at(span)),
            (_, Some(name)) => Some(self.look_up(name, span)),
            (syntax::Kind::Path(path), None) => self.refuse(
                span,
                format!("there is no `{:.60}` here", path.whole.text),
                "a name has no dots or indices",
            ),
            (syntax::Kind::String(_), _) => {
                self.refuse(span, "a string has no meaning here", "leave out the quotes")
            }
            (syntax::Kind::Bytes(..), _) => {
                self.refuse(span, "a size in bytes has no meaning here", "leave out the unit")
            }
            (syntax::Kind::List(elements), _) => {
                Some(Kind::List(elements.iter().map(|element| self.evaluate(element)).collect()).at(span))
            }
            (syntax::Kind::Call(name, arguments), _) if name.text == "if" => self.condition(arguments, span),
            (syntax::Kind::Call(name, arguments), _) => Some(self.call(name, arguments, span)),
            (syntax::Kind::Negate(operand), _) => {
                let operand = self.evaluate(operand);
                self.unary(Unary::Negate, &operand, span)
            }
            (syntax::Kind::Power(sides), _) => {
                let [base, exponent] = sides.each_ref().map(|side| self.evaluate(side));
                self.binary(Binary::Power, &base, &exponent, span)
            }
            (syntax::Kind::Compare(symbol, sides), _) => {
                let [left, right] = sides.each_ref().map(|side| self.evaluate(side));
                self.compare(symbol, &left, &right, span)
            }
            (syntax::Kind::Chain(first, others), _) => {
                let mut result = self.evaluate(first);
                for (operator, operand) in others {
                    let (right, span) = (self.evaluate(operand), first.span.start..operand.span.end);
                    let next = self.binary(Number::operator(*operator), &result, &right, &span);
                    result = next.unwrap_or(Kind::Wrong.at(&span));
                }
                Some(result)
            }
        }
    }

    /// A name that is nothing else is a word, such as `softmax`, or the name of a definition.
    pub(super) fn look_up(&mut self, name: &'a str, span: &Span) -> Value<'a> {
        let sees_constants = self.frames.last().is_none_or(|frame| !frame.is_library);
        if let Some(frame) = self.frames.last_mut() {
            if let Some(binding) = frame.bindings.iter_mut().rfind(|binding| binding.name == name) {
                binding.is_read = true;
                // What is wrong with a setting is shown where it was set, and with a tensor where it is used.
                let is_made_here = matches!(binding.value.kind, Kind::Tensor(_) | Kind::Dim(_));
                return if is_made_here {
                    binding.value.kind.clone().at(span)
                } else {
                    binding.value.clone()
                };
            }
            if let Some(known) = (name == "hidden").then(|| self.hidden()).or_else(|| self.score(name)) {
                return known.at(span);
            }
        }
        let size = |size: Option<u64>| size.map(|size| Number::Whole(size as i64));
        let constant = match (self.constants.get(name).filter(|_| sees_constants), name) {
            (Some(constant), _) => *constant,
            (None, "hidden") => size(self.trunk.hidden),
            (None, "vocab") if self.frames.is_empty() => size(self.trunk.vocab),
            (None, _) => return Value::word(name, span),
        };
        constant.map_or(Kind::Wrong.at(span), |number| Value {
            word: Some(name),
            ..Kind::Number(number).at(span)
        })
    }

    pub(super) fn unary(&mut self, op: Unary, x: &Value<'a>, span: &Span) -> Option<Value<'a>> {
        if let Kind::Tensor(tensor) = &x.kind {
            return self.combine([tensor.clone()], span, |builder, [x]| builder.unary(op, x));
        }
        let result = match self.number(x, "a number")? {
            number if op == Unary::Negate => Number::Whole(0).apply(Binary::Subtract, number),
            number => Some(op.apply(number.real())).filter(|real| real.is_finite()).map(Number::Real),
        };
        self.finite(result, span)
    }

    pub(super) fn binary(
        &mut self,
        op: Binary,
        a: &Value<'a>,
        b: &Value<'a>,
        span: &Span,
    ) -> Option<Value<'a>> {
        if op == Binary::Divide && matches!(b.kind, Kind::Number(number) if number.real() == 0.0) {
            return self.refuse(&b.span, "division by zero", "");
        }
        if let Some(sides) = self.tensors([a, b]) {
            return self.combine(sides?, span, |builder, [a, b]| builder.binary(op, a, b));
        }
        let (a, b) = (self.number(a, "a number"), self.number(b, "a number"));
        self.finite(a?.apply(op, b?), span)
    }

    fn finite(&mut self, result: Option<Number>, span: &Span) -> Option<Value<'a>> {
        let refusal = || self.refuse(span, "the result is too large, or no number", "");
        result.map(|number| Kind::Number(number).at(span)).or_else(refusal)
    }

    /// None if none of them is a tensor.
    fn tensors<const N: usize>(&mut self, values: [&Value<'a>; N]) -> Option<Option<[Tensor; N]>> {
        values.iter().find(|value| matches!(value.kind, Kind::Tensor(_)))?;
        let tensors: Option<Vec<_>> = values.map(|value| self.tensor(value)).into_iter().collect();
        Some(tensors.and_then(|tensors| tensors.try_into().ok()))
    }

    pub(super) fn compare(
        &mut self,
        symbol: &str,
        a: &Value<'a>,
        b: &Value<'a>,
        span: &Span,
    ) -> Option<Value<'a>> {
        let (op, a, b) = match symbol {
            "<" => (Binary::Below, a, b),
            "<=" => (Binary::AtMost, a, b),
            ">" => (Binary::Below, b, a),
            ">=" => (Binary::AtMost, b, a),
            _ => (Binary::Equal, a, b),
        };
        (!a.is_wrong() && !b.is_wrong()).then_some(())?;
        let is_word = |value: &Value| matches!(value.kind, Kind::Word);
        let has_tensor = a.holds_tensor() || b.holds_tensor();
        if op == Binary::Equal && (a.is_none() || b.is_none() || (!has_tensor && (is_word(a) || is_word(b))))
        {
            return Some(Value::flag((a.word == b.word) == (symbol == "=="), span));
        }
        let result = self.binary(op, a, b, span)?;
        match result.kind {
            Kind::Number(number) => Some(Value::flag((number.real() != 0.0) == (symbol != "!="), span)),
            _ if symbol == "!=" => {
                self.binary(Binary::Subtract, &Kind::Number(Number::Whole(1)).at(span), &result, span)
            }
            _ => Some(result),
        }
    }

    /// On a flag, only the branch that is taken is worked out.
    fn condition(&mut self, arguments: &'a [Argument<'a>], span: &Span) -> Option<Value<'a>> {
        let ([condition, yes, no], true) =
            (arguments, arguments.iter().all(|argument| argument.name.is_none()))
        else {
            return self.refuse(
                span,
                "`if` takes a condition and two values",
                "write `if(x > 0, x, 0)` or the like",
            );
        };
        let condition = self.evaluate(&condition.value);
        if !matches!(condition.kind, Kind::Tensor(_)) {
            let taken = if self.flag(&condition)? { yes } else { no };
            return Some(self.evaluate(&taken.value));
        }
        let [yes, no] = [yes, no].map(|branch| self.evaluate(&branch.value));
        let all = self.tensors([&condition, &yes, &no]).flatten()?;
        self.combine(all, span, |builder, [condition, yes, no]| builder.select(condition, yes, no))
    }
}
