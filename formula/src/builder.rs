//! Builds formulas. Equal terms are one node, and no simplification takes an input out of a term.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{Binary, Formula, Node, Term, Unary};

/// Whole powers up to this are products.
const MULTIPLIED_POWER: f32 = 8.0;

#[derive(Clone, Debug, Default)]
pub struct Builder {
    nodes: Vec<Node>,
    known: HashMap<[u32; 4], Term>,
}

fn key(node: Node) -> [u32; 4] {
    match node {
        Node::Input(input) => [0, input, 0, 0],
        Node::Constant(value) => [1, value.to_bits(), 0, 0],
        Node::Unary(op, x) => [2, op as u32, x.0, 0],
        Node::Binary(op @ (Binary::Add | Binary::Multiply), a, b) => [3, op as u32, a.min(b).0, a.max(b).0],
        Node::Binary(op, a, b) => [3, op as u32, a.0, b.0],
        Node::Select(condition, a, b) => [4, condition.0, a.0, b.0],
    }
}

impl Builder {
    pub fn node(&self, term: Term) -> Node {
        self.nodes[term.index()]
    }

    fn intern(&mut self, node: Node) -> Term {
        *self.known.entry(key(node)).or_insert_with(|| {
            self.nodes.push(node);
            Term(self.nodes.len() as u32 - 1)
        })
    }

    pub(crate) fn find(&self, node: Node) -> Option<Term> {
        self.known.get(&key(node)).copied()
    }

    pub fn input(&mut self, input: u32) -> Term {
        self.intern(Node::Input(input))
    }

    pub fn constant(&mut self, value: f32) -> Term {
        self.intern(Node::Constant(value))
    }

    fn number(&self, term: Term) -> Option<f32> {
        if let Node::Constant(value) = self.node(term) { Some(value) } else { None }
    }

    /// A result that FP32 cannot hold is left for the run to find.
    fn folded(&mut self, value: Option<f64>, node: Node) -> Term {
        let value = value.map(|value| value as f32).filter(|value| value.is_finite());
        self.intern(value.map_or(node, Node::Constant))
    }

    pub fn unary(&mut self, op: Unary, x: Term) -> Term {
        match (op, self.node(x)) {
            (Unary::Negate, Node::Unary(Unary::Negate, inner)) => inner,
            _ => self.folded(self.number(x).map(|x| op.apply(x.into())), Node::Unary(op, x)),
        }
    }

    pub fn binary(&mut self, op: Binary, a: Term, b: Term) -> Term {
        use Binary::*;
        match (op, self.number(a), self.number(b)) {
            (_, Some(left), Some(right)) => {
                self.folded(Some(op.apply(left.into(), right.into())), Node::Binary(op, a, b))
            }
            (Add | Subtract, _, Some(0.0)) | (Multiply | Divide | Power, _, Some(1.0)) => a,
            (Add, Some(0.0), _) | (Multiply, Some(1.0), _) => b,
            (Multiply, _, Some(-1.0)) => self.unary(Unary::Negate, a),
            (Multiply, Some(-1.0), _) => self.unary(Unary::Negate, b),
            (Power, _, Some(0.5)) => self.unary(Unary::Sqrt, a),
            (Power, _, Some(power)) if power == -0.5 || (power < 0.0 && is_multiplied(-power)) => {
                let (one, positive) = (self.constant(1.0), self.constant(-power));
                let divisor = self.binary(Power, a, positive);
                self.binary(Divide, one, divisor)
            }
            (Power, _, Some(power)) if is_multiplied(power) => {
                let [low, high] = [(power / 2.0).floor(), (power / 2.0).ceil()].map(|half| {
                    let half = self.constant(half);
                    self.binary(Power, a, half)
                });
                self.binary(Multiply, low, high)
            }
            _ => self.intern(Node::Binary(op, a, b)),
        }
    }

    pub fn select(&mut self, condition: Term, a: Term, b: Term) -> Term {
        self.intern(Node::Select(condition, a, b))
    }

    /// The outputs of another formula, on these inputs.
    pub fn call(&mut self, formula: &Formula, inputs: &[Term]) -> Vec<Term> {
        let mut terms: Vec<Term> = Vec::with_capacity(formula.nodes.len());
        for node in &formula.nodes {
            terms.push(match node.map(|term| terms[term.index()]) {
                Node::Input(input) => inputs[input as usize],
                node => self.intern(node),
            });
        }
        formula.outputs.iter().map(|term| terms[term.index()]).collect()
    }

    /// All the terms that `outputs` are made of, down to those at which it `stops`.
    pub fn reached(&self, outputs: &[Term], stops: impl Fn(Term) -> bool) -> BTreeSet<Term> {
        let (mut reached, mut open) = (BTreeSet::new(), outputs.to_vec());
        while let Some(term) = open.pop() {
            if reached.insert(term) && !stops(term) {
                open.extend(self.node(term).operands());
            }
        }
        reached
    }

    /// The formula from `inputs`, which may be any terms, to `outputs`. Its nodes are in the order in which the outputs
    /// need them, so it does not depend on what else was built.
    pub fn extract(&self, inputs: &[Term], outputs: &[Term]) -> Formula {
        let (mut nodes, mut places) = (Vec::new(), BTreeMap::<Term, Term>::new());
        let mut open: Vec<_> = outputs.iter().rev().copied().collect();
        while let Some(&term) = open.last() {
            let input = inputs.iter().position(|&input| input == term);
            let operands = if input.is_some() { Vec::new() } else { self.node(term).operands() };
            if let Some(&missing) = operands.iter().find(|operand| !places.contains_key(operand)) {
                open.push(missing);
                continue;
            }
            open.pop();
            if !places.contains_key(&term) {
                let own = || self.node(term).map(|operand| places[&operand]);
                nodes.push(input.map_or_else(own, |input| Node::Input(input as u32)));
                places.insert(term, Term(nodes.len() as u32 - 1));
            }
        }
        Formula { inputs: inputs.len(), nodes, outputs: outputs.iter().map(|term| places[term]).collect() }
    }
}

fn is_multiplied(power: f32) -> bool {
    power.fract() == 0.0 && (1.0..=MULTIPLIED_POWER).contains(&power)
}

impl Formula {
    /// `build` gets the inputs, and returns the outputs.
    pub fn of(inputs: usize, build: impl FnOnce(&mut Builder, &[Term]) -> Vec<Term>) -> Formula {
        let mut builder = Builder::default();
        let terms: Vec<_> = (0..inputs as u32).map(|input| builder.input(input)).collect();
        let outputs = build(&mut builder, &terms);
        builder.extract(&terms, &outputs)
    }

    pub fn identity() -> Formula {
        Formula::of(1, |_, inputs| inputs.into())
    }

    /// With only these outputs, in this order.
    pub fn with_outputs(&self, outputs: &[usize]) -> Formula {
        Formula::of(self.inputs, |builder, inputs| {
            let all = builder.call(self, inputs);
            outputs.iter().map(|&output| all[output]).collect()
        })
    }

    /// Without the inputs that it does not read; and the places that the others had.
    pub fn without_idle_inputs(&self) -> (Formula, Vec<usize>) {
        let read: Vec<_> =
            (0..self.inputs).filter(|&input| self.nodes.contains(&Node::Input(input as u32))).collect();
        let formula = Formula::of(read.len(), |builder, inputs| {
            let zero = builder.constant(0.0);
            let mut all = vec![zero; self.inputs];
            read.iter().zip(inputs).for_each(|(&place, &input)| all[place] = input);
            builder.call(self, &all)
        });
        (formula, read)
    }
}
