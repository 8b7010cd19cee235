//! The nodes that a formula is made of.

use serde::{Deserialize, Serialize};

use crate::{Binary, Unary};

/// An index into a formula's nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub u32);

impl Term {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    Input(u32),
    Constant(f32),
    Unary(Unary, Term),
    Binary(Binary, Term, Term),
    /// The second if the first is not 0, and otherwise the third.
    Select(Term, Term, Term),
}

impl Node {
    pub fn operands(self) -> Vec<Term> {
        match self {
            Node::Input(_) | Node::Constant(_) => vec![],
            Node::Unary(_, x) => vec![x],
            Node::Binary(_, a, b) => vec![a, b],
            Node::Select(condition, a, b) => vec![condition, a, b],
        }
    }

    pub(crate) fn map(self, f: impl Fn(Term) -> Term) -> Node {
        match self {
            Node::Input(_) | Node::Constant(_) => self,
            Node::Unary(op, x) => Node::Unary(op, f(x)),
            Node::Binary(op, a, b) => Node::Binary(op, f(a), f(b)),
            Node::Select(condition, a, b) => Node::Select(f(condition), f(a), f(b)),
        }
    }
}
