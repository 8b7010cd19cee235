//! A formula, and what can be told from its nodes.

use serde::{Deserialize, Serialize};

use crate::{Node, Term};

/// The most nodes that a plan's formula may have.
pub const MAX_NODES: usize = 1 << 14;

/// Each node reads only nodes before it. Back ends compute in FP32.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formula {
    pub inputs: usize,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Term>,
}

impl Formula {
    /// Whether a formula from a file can be run, with so many inputs and outputs.
    pub fn is_valid(&self, inputs: usize, outputs: usize) -> bool {
        let is_sound = |(at, node): (usize, &Node)| match *node {
            Node::Input(input) => (input as usize) < inputs,
            Node::Constant(value) => value.is_finite(),
            node => node.operands().iter().all(|term| term.index() < at),
        };
        (self.inputs, self.outputs.len()) == (inputs, outputs)
            && self.nodes.len() <= MAX_NODES
            && self.nodes.iter().enumerate().all(is_sound)
            && self.outputs.iter().all(|term| term.index() < self.nodes.len())
    }

    /// In FP64, for a few numbers.
    pub fn evaluate(&self, inputs: &[f64]) -> Vec<f64> {
        let mut values: Vec<f64> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let at = |term: Term| values[term.index()];
            values.push(match *node {
                Node::Input(input) => inputs[input as usize],
                Node::Constant(value) => value.into(),
                Node::Unary(op, x) => op.apply(at(x)),
                Node::Binary(op, a, b) => op.apply(at(a), at(b)),
                Node::Select(condition, a, b) => at(if at(condition) != 0.0 { a } else { b }),
            });
        }
        self.outputs.iter().map(|term| values[term.index()]).collect()
    }

    /// Whether all its outputs are 0 where all its inputs are, so that padding stays zero.
    pub fn keeps_zeros(&self) -> bool {
        self.evaluate(&vec![0.0; self.inputs]).iter().all(|&value| value == 0.0)
    }

    /// Whether an output is the constant 0.
    pub fn is_zero(&self, output: usize) -> bool {
        self.nodes[self.outputs[output].index()] == Node::Constant(0.0)
    }
}
