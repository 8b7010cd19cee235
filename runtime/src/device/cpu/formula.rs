//! Runs a formula over a run of elements at a time, so that each operation is one vectorised loop.

use rayon::prelude::*;
use shardwright_plan::formula::{Binary, Formula, Node, Unary};
use shardwright_plan::op::{Input, Map, Over, partial_rows};

use super::elementwise::TASK;
use super::math::{add_to, exp, normal_cdf, sigmoid, sum, tanh, vectorised};
use super::memory::{View, piece, pieces};

/// The elements that pass through the first-level cache together.
pub const RUN: usize = 256;

pub struct Machine<'a> {
    formula: &'a Formula,
    /// One for each node.
    registers: Vec<[f32; RUN]>,
    len: usize,
}

impl<'a> Machine<'a> {
    pub fn new(formula: &'a Formula) -> Self {
        let register = |node: &Node| [if let Node::Constant(value) = *node { value } else { 0.0 }; RUN];
        Machine { formula, registers: formula.nodes.iter().map(register).collect(), len: 0 }
    }

    /// On `len` elements, up to `RUN`. `load` fills in those of an input.
    pub fn run(&mut self, len: usize, mut load: impl FnMut(usize, &mut [f32])) {
        self.len = len;
        for (at, &node) in self.formula.nodes.iter().enumerate() {
            let (before, after) = self.registers.split_at_mut(at);
            let (out, of) =
                (&mut after[0][..len], |term: shardwright_plan::formula::Term| &before[term.index()][..len]);
            match node {
                Node::Input(input) => load(input as usize, out),
                Node::Constant(_) => {}
                Node::Unary(op, x) => unary(op, of(x), out),
                Node::Binary(op, a, b) => binary(op, of(a), of(b), out),
                Node::Select(condition, a, b) => select([condition, a, b].map(of), out),
            }
        }
    }

    pub fn output(&self, output: usize) -> &[f32] {
        &self.registers[self.formula.outputs[output].index()][..self.len]
    }

    /// Each output takes the place of the input at its index.
    pub fn overwrite(&mut self, inputs: &mut [&mut [f32]]) {
        for start in (0..inputs[0].len()).step_by(RUN) {
            let run = start..inputs[0].len().min(start + RUN);
            self.run(run.len(), |at, out| out.copy_from_slice(&inputs[at][run.clone()]));
            for (at, own) in inputs.iter_mut().enumerate().take(self.formula.outputs.len()) {
                own[run.clone()].copy_from_slice(self.output(at));
            }
        }
    }

    /// On single numbers.
    pub fn apply<const N: usize>(&mut self, input: impl Fn(usize) -> f32) -> [f32; N] {
        self.run(1, |at, out| out[0] = input(at));
        std::array::from_fn(|output| self.output(output)[0])
    }

    /// For a formula of one number that also gives its slope: replaces each by its result.
    pub fn transform(&mut self, values: &mut [f32], slopes: &mut Vec<f32>) {
        slopes.clear();
        for run in values.chunks_mut(RUN) {
            self.run(run.len(), |_, out| out.copy_from_slice(run));
            run.copy_from_slice(self.output(0));
            slopes.extend(self.output(1));
        }
    }
}

macro_rules! each {
    ($out:ident, $inputs:expr, |$values:pat_param| $body:expr) => {
        vectorised! {
            for (out, $values) in $out.iter_mut().zip($inputs) {
                *out = $body;
            }
        }
    };
}

fn unary(op: Unary, x: &[f32], out: &mut [f32]) {
    match op {
        Unary::Negate => each!(out, x, |&x| -x),
        Unary::Abs => each!(out, x, |&x| x.abs()),
        Unary::Exp => each!(out, x, |&x| exp(x)),
        Unary::Sqrt => each!(out, x, |&x| x.sqrt()),
        Unary::Tanh => each!(out, x, |&x| tanh(x)),
        Unary::Sigmoid => each!(out, x, |&x| sigmoid(x)),
        Unary::NormalCdf => each!(out, x, |&x| normal_cdf(x)),
        Unary::Detach => out.copy_from_slice(x),
        Unary::Expm1 | Unary::Log | Unary::Log1p | Unary::Sin | Unary::Cos | Unary::Floor => {
            out.iter_mut().zip(x).for_each(|(out, &x)| *out = op.apply(x.into()) as f32)
        }
    }
}

fn binary(op: Binary, a: &[f32], b: &[f32], out: &mut [f32]) {
    let pairs = a.iter().zip(b);
    match op {
        Binary::Add => each!(out, pairs, |(a, b)| a + b),
        Binary::Subtract => each!(out, pairs, |(a, b)| a - b),
        Binary::Multiply => each!(out, pairs, |(a, b)| a * b),
        Binary::Divide => each!(out, pairs, |(a, b)| a / b),
        Binary::Power => out.iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out = libm::powf(a, b)),
        Binary::Min => each!(out, pairs, |(&a, &b)| if a < b || a.is_nan() { a } else { b }),
        Binary::Max => each!(out, pairs, |(&a, &b)| if a > b || a.is_nan() { a } else { b }),
        Binary::Below => each!(out, pairs, |(a, b)| f32::from(a < b)),
        Binary::AtMost => each!(out, pairs, |(a, b)| f32::from(a <= b)),
        Binary::Equal => each!(out, pairs, |(a, b)| f32::from(a == b)),
    }
}

fn select([condition, a, b]: [&[f32]; 3], out: &mut [f32]) {
    each!(out, condition.iter().zip(a).zip(b), |((&condition, &a), &b)| if condition != 0.0 { a } else { b })
}

/// Of operands that all have one shape.
pub fn plain(formula: &Formula, inputs: &[View], outputs: &[View]) {
    map(&Map::plain(formula.clone(), inputs[0].cols() as u64, inputs.iter().copied(), outputs.into()), 0);
}

fn load(&Input { x, is_leading }: &Input<View>, cols: usize, (row, first): (usize, usize), out: &mut [f32]) {
    let (row, own) = (if x.rows() == 1 { 0 } else { row }, x.cols());
    if own == cols {
        x.prefetch(row, first + 2 * RUN, out.len());
        return x.load(row, first, out);
    }
    let (run, mut at) = (if is_leading || own == 1 { cols / own } else { own }, 0);
    while at < out.len() {
        let (col, len) = (first + at, (run - (first + at) % run).min(out.len() - at));
        match is_leading || own == 1 {
            true => out[at..at + len].fill(x.get(row, col / run)),
            false => x.load(row, col % own, &mut out[at..at + len]),
        }
        at += len;
    }
}

pub fn map(op: &Map<View>, rank: u32) {
    let (rows, cols) = (op.inputs.iter().map(|input| input.x.rows()).max().unwrap_or(0), op.cols as usize);
    let before = |padding: shardwright_plan::op::Padding| u64::from(padding.ranks.index(rank)) * op.cols;
    let live = op.padding.map_or(op.cols, |padding| padding.cols.saturating_sub(before(padding)).min(op.cols))
        as usize;
    // Adds a row's terms to `totals`, which has a row for each sum.
    let visit = |machine: &mut Machine, row: usize, totals: &mut [f32]| {
        for run in pieces(0..live, RUN) {
            machine.run(run.len(), |input, out| load(&op.inputs[input], cols, (row, run.start), out));
            op.outputs.iter().enumerate().for_each(|(at, out)| out.store(row, run.start, machine.output(at)));
            for (at, total) in totals.chunks_mut(cols).enumerate() {
                add_to(&mut total[run.clone()], machine.output(op.outputs.len() + at));
            }
        }
        for run in pieces(live..cols, RUN) {
            op.outputs.iter().for_each(|out| out.store(row, run.start, &[0.0; RUN][..run.len()]));
        }
    };
    let start = || (Machine::new(&op.formula), vec![0.0; op.sums.len() * cols]);
    if op.over == Over::Rows && !op.sums.is_empty() {
        let step = partial_rows(rows as u64) as usize;
        return (0..step).into_par_iter().for_each_init(start, |(machine, totals), first| {
            totals.fill(0.0);
            (first..rows).step_by(step).for_each(|row| visit(machine, row, totals));
            op.sums
                .iter()
                .zip(totals.chunks(cols))
                .for_each(|(out, total)| out.flat().store(0, first * cols, total));
        });
    }
    let task_rows = TASK.div_ceil(cols);
    (0..rows.div_ceil(task_rows)).into_par_iter().for_each_init(start, |(machine, totals), task| {
        for row in piece(task, task_rows, rows) {
            totals.fill(0.0);
            visit(machine, row, totals);
            for (out, terms) in op.sums.iter().zip(totals.chunks(cols)) {
                out.store(row, 0, &terms.chunks(cols / out.cols()).map(sum).collect::<Vec<_>>());
            }
        }
    });
}
