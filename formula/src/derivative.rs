//! Derivatives, taken forwards from each input. A branch that is not chosen then never reaches the result, so
//! `if(x > 0, sqrt(x), 0)` has a finite gradient everywhere.

use std::collections::BTreeMap;

use crate::Binary::{self, *};
use crate::Unary::{self, *};
use crate::{Builder, Formula, Node, Term};

/// 1 / √(2π).
const NORMAL_PEAK: f32 = 0.398_942_3;

impl Formula {
    /// Whether a gradient passes from the first output to an input.
    pub fn passes_gradient(&self, input: usize) -> bool {
        let mut moves: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for &node in &self.nodes {
            let at = |term: Term| moves[term.index()];
            moves.push(match node {
                Node::Input(own) => own as usize == input,
                Node::Constant(_)
                | Node::Unary(Floor | Detach, _)
                | Node::Binary(Below | AtMost | Equal, ..) => false,
                Node::Unary(_, x) => at(x),
                Node::Binary(_, a, b) | Node::Select(_, a, b) => at(a) || at(b),
            });
        }
        moves[self.outputs[0].index()]
    }

    /// From its inputs, and then the gradient of its first output, to the gradients of the inputs that are `wanted`,
    /// and then that output again.
    pub fn gradient(&self, wanted: &[usize]) -> Formula {
        Formula::of(self.inputs + 1, |builder, inputs| {
            let (result, upstream) = (builder.call(self, inputs)[0], inputs[self.inputs]);
            let gradient = |&input: &usize| match builder.derivative(result, inputs[input]) {
                Some(slope) => builder.binary(Multiply, upstream, slope),
                None => builder.constant(0.0),
            };
            wanted.iter().map(gradient).chain([result]).collect()
        })
    }

    /// Its first output, and then that output's derivative by each of its first `count` inputs.
    pub fn with_slopes(&self, count: usize) -> Formula {
        Formula::of(self.inputs, |builder, inputs| {
            let result = builder.call(self, inputs)[0];
            let slope = |&input| builder.derivative(result, input).unwrap_or_else(|| builder.constant(0.0));
            [result].into_iter().chain(inputs[..count].iter().map(slope)).collect()
        })
    }
}

impl Builder {
    /// None where it is always 0.
    fn derivative(&mut self, result: Term, by: Term) -> Option<Term> {
        let mut slopes = BTreeMap::from([(by, self.constant(1.0))]);
        for term in self.reached(&[result], |_| false) {
            let of = |operand| slopes.get(&operand).copied();
            let slope = match self.node(term) {
                Node::Input(_) | Node::Constant(_) => None,
                Node::Unary(op, x) => of(x).and_then(|dx| self.unary_slope(op, x, term, dx)),
                Node::Binary(op, a, b) => self.binary_slope(op, [a, b], term, [of(a), of(b)]),
                Node::Select(condition, a, b) => self.choose(condition, [of(a), of(b)]),
            };
            slopes.extend(slope.map(|slope| (term, slope)));
        }
        slopes.get(&result).copied()
    }

    /// Of `y = op(x)`.
    fn unary_slope(&mut self, op: Unary, x: Term, y: Term, dx: Term) -> Option<Term> {
        let one = self.constant(1.0);
        let (factor, divides) = match op {
            Floor | Detach => return None,
            Negate => return Some(self.unary(Negate, dx)),
            Abs => {
                let zero = self.constant(0.0);
                let (above, below) = (self.binary(Below, zero, x), self.binary(Below, x, zero));
                (self.binary(Subtract, above, below), false)
            }
            Exp => (y, false),
            Expm1 => (self.binary(Add, y, one), false),
            Log => (x, true),
            Log1p => (self.binary(Add, x, one), true),
            Sqrt => (self.binary(Add, y, y), true),
            Tanh => {
                let square = self.times(y, y);
                (self.binary(Subtract, one, square), false)
            }
            Sigmoid => {
                let rest = self.binary(Subtract, one, y);
                (self.times(y, rest), false)
            }
            NormalCdf => {
                let (square, half, peak) =
                    (self.times(x, x), self.constant(-0.5), self.constant(NORMAL_PEAK));
                let exponent = self.times(half, square);
                let bell = self.unary(Exp, exponent);
                (self.times(peak, bell), false)
            }
            Sin => (self.unary(Cos, x), false),
            Cos => {
                let sine = self.unary(Sin, x);
                (self.unary(Negate, sine), false)
            }
        };
        Some(if divides { self.binary(Divide, dx, factor) } else { self.times(dx, factor) })
    }

    /// Of `y = op(a, b)`.
    fn binary_slope(
        &mut self,
        op: Binary,
        [a, b]: [Term; 2],
        y: Term,
        [da, db]: [Option<Term>; 2],
    ) -> Option<Term> {
        da.or(db)?;
        match op {
            Below | AtMost | Equal => None,
            Add => self.plus(da, db),
            Subtract => self.minus(da, db),
            Multiply => {
                let terms = (da.map(|da| self.times(b, da)), db.map(|db| self.times(a, db)));
                self.plus(terms.0, terms.1)
            }
            Divide => {
                let lost = db.map(|db| self.times(y, db));
                self.minus(da, lost).map(|slope| self.binary(Divide, slope, b))
            }
            Power => {
                let by_base = da.map(|da| {
                    let one = self.constant(1.0);
                    let less = self.binary(Subtract, b, one);
                    let lower = self.binary(Power, a, less);
                    let factor = self.times(b, lower);
                    self.times(da, factor)
                });
                let by_exponent = db.map(|db| {
                    let (log, zero) = (self.unary(Log, a), self.constant(0.0));
                    // At a base of 0 the power stays 0, though the logarithm is infinite.
                    let (factor, is_flat) = (self.times(y, log), self.binary(Equal, a, zero));
                    let factor = self.select(is_flat, zero, factor);
                    self.times(db, factor)
                });
                self.plus(by_base, by_exponent)
            }
            Min | Max => {
                let takes_first = if op == Min { self.binary(Below, a, b) } else { self.binary(Below, b, a) };
                self.choose(takes_first, [da, db])
            }
        }
    }

    fn choose(&mut self, condition: Term, [a, b]: [Option<Term>; 2]) -> Option<Term> {
        a.or(b)?;
        let zero = self.constant(0.0);
        Some(self.select(condition, a.unwrap_or(zero), b.unwrap_or(zero)))
    }

    fn plus(&mut self, a: Option<Term>, b: Option<Term>) -> Option<Term> {
        a.zip(b).map(|(a, b)| self.binary(Add, a, b)).or(a).or(b)
    }

    fn minus(&mut self, a: Option<Term>, b: Option<Term>) -> Option<Term> {
        match (a, b) {
            (Some(a), Some(b)) => Some(self.binary(Subtract, a, b)),
            (None, Some(b)) => Some(self.unary(Negate, b)),
            (a, None) => a,
        }
    }

    /// `a (b c)` becomes `(a b) c` where `a b` is there already, as the forward pass's products often are.
    fn times(&mut self, a: Term, b: Term) -> Term {
        if let Node::Binary(Multiply, first, second) = self.node(b) {
            for (inner, outer) in [(first, second), (second, first)] {
                if let Some(known) = self.find(Node::Binary(Multiply, a, inner)) {
                    return self.binary(Multiply, known, outer);
                }
            }
        }
        self.binary(Multiply, a, b)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(formula: &Formula, at: &[f64]) {
        let slopes = formula.with_slopes(at.len()).evaluate(at);
        for (input, slope) in slopes[1..].iter().enumerate() {
            let moved = |by: f64| {
                let mut point = at.to_vec();
                point[input] += by;
                formula.evaluate(&point)[0]
            };
            let expected = (moved(1e-6) - moved(-1e-6)) / 2e-6;
            assert!((slope - expected).abs() < 1e-6, "{formula} at {at:?}: {slope}, not {expected}");
        }
    }

    #[test]
    fn each_derivative_is_the_finite_difference() {
        for op in Unary::FUNCTIONS.into_iter().filter(|&op| op != Detach).chain([Negate]) {
            check(&Formula::of(1, |builder, x| vec![builder.unary(op, x[0])]), &[0.7]);
        }
        for op in [Add, Subtract, Multiply, Divide, Power, Min, Max, Below, AtMost, Equal] {
            let formula = Formula::of(2, |builder, x| vec![builder.binary(op, x[0], x[1])]);
            [[0.7, 1.3], [1.3, 0.7]].iter().for_each(|at| check(&formula, at));
        }
        for power in [-3.0, -0.5, 0.5, 2.0, 2.5, 7.0, 9.0] {
            let formula = Formula::of(1, |builder, x| {
                let power = builder.constant(power);
                vec![builder.binary(Power, x[0], power)]
            });
            assert!((formula.evaluate(&[0.9])[0] - 0.9f64.powf(power.into())).abs() < 1e-12);
            check(&formula, &[0.9]);
        }
    }

    #[test]
    fn a_branch_that_is_not_taken_spoils_no_gradient() {
        let formula = Formula::of(1, |builder, x| {
            let zero = builder.constant(0.0);
            let (is_positive, root) = (builder.binary(Below, zero, x[0]), builder.unary(Sqrt, x[0]));
            vec![builder.select(is_positive, root, zero)]
        });
        assert_eq!(formula.gradient(&[0]).evaluate(&[-4.0, 3.0]), [0.0, 0.0]);
        assert_eq!(formula.gradient(&[0]).evaluate(&[4.0, 3.0]), [0.75, 2.0]);
    }

    #[test]
    fn a_gradient_uses_the_products_of_its_forward_pass() {
        let gated = Formula::of(2, |builder, x| {
            let open = builder.unary(Sigmoid, x[0]);
            let activated = builder.binary(Multiply, x[0], open);
            let fixed = builder.unary(Detach, x[1]);
            vec![builder.binary(Multiply, activated, fixed)]
        });
        assert_eq!([0, 1].map(|input| gated.passes_gradient(input)), [true, false]);
        assert_eq!(
            gated.gradient(&[0]).to_string(),
            "t1 = detach(b); t2 = sigmoid(a); t3 = a * t2; c * (t1 * (t2 + (t3 * (1 - t2)))), t3 * t1"
        );
    }
}
