//! What a spec claims about its training. A claim applies to each role that has its term or its metric, and in a
//! checked spec at least one has.

use crate::{Comparison, Model, Parameter, Selector, Term};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assertions {
    pub reaches: Vec<Reach>,
    pub bounds: Vec<Bound>,
}

/// The gradient of `term` reaches no trainable parameter outside `within`.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    pub term: Term,
    pub within: Vec<Selector>,
}

impl Reach {
    pub fn allows(&self, model: &Model, parameter: &Parameter) -> bool {
        self.within.iter().any(|selector| selector.matches(model, parameter))
    }
}

/// `metric comparison limit` holds at every step.
#[derive(Clone, Debug, PartialEq)]
pub struct Bound {
    /// One of [`crate::Role::metrics`].
    pub metric: String,
    pub comparison: Comparison,
    pub limit: f64,
}

impl Bound {
    /// False for NaN.
    pub fn holds(&self, value: f64) -> bool {
        self.comparison.holds(value, self.limit)
    }
}
