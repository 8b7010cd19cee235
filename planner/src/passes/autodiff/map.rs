//! The gradient of a formula is a formula. An input that was repeated gets a sum.

use shardwright_plan::Op;
use shardwright_plan::formula::{Formula, Node};
use shardwright_plan::op::{Input, Map, Over, partial_rows};

use super::Tape;
use crate::ir::{Axis, Home, Shape, ValueId};

/// What an input's gradient is summed over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Summed {
    Rows,
    /// Runs, to so many columns.
    Runs(u64),
}

impl Tape<'_> {
    pub(super) fn map(&mut self, op: Map<ValueId>) -> Result<(), String> {
        let result = op.outputs.iter().chain(&op.sums).next().copied().ok_or("a formula has no result")?;
        let (dy, mut each, mut summed) = (self.total(result)?, Vec::new(), Vec::new());
        for (at, input) in op.inputs.iter().enumerate() {
            if !self.active.contains(&input.x) || !op.formula.passes_gradient(at) {
                continue;
            }
            let shape = self.graph.shape(input.x);
            match (shape.rows.is_empty(), shape.col_count()) {
                (true, _) => summed.push((Summed::Rows, at)),
                (false, cols) if cols < op.cols => summed.push((Summed::Runs(cols), at)),
                // What is only added has the result's own gradient.
                _ if shape == self.graph.shape(dy) && is_upstream(&op.formula.gradient(&[at])) => {
                    self.terms.entry(input.x).or_default().push((dy, self.label.clone()))
                }
                _ => each.push(at),
            }
        }
        summed.sort();
        let mut groups: Vec<_> = summed.chunk_by(|a, b| a.0 == b.0).collect();
        groups.extend((groups.is_empty() && !each.is_empty()).then_some(&[][..]));
        for group in groups {
            let sums: Vec<_> = group.iter().map(|&(_, at)| at).collect();
            let over = if matches!(group, [(Summed::Rows, _), ..]) { Over::Rows } else { Over::Runs };
            self.map_gradient(&op, dy, &std::mem::take(&mut each), &sums, over);
        }
        Ok(())
    }

    /// One op for the gradients of the inputs at `each` and at `sums`.
    fn map_gradient(&mut self, op: &Map<ValueId>, dy: ValueId, each: &[usize], sums: &[usize], over: Over) {
        let wanted = [each, sums].concat();
        let gradient = op.formula.gradient(&wanted).with_outputs(&Vec::from_iter(0..wanted.len()));
        let (formula, read) = gradient.without_idle_inputs();
        let inputs =
            read.iter().map(|&at| op.inputs.get(at).copied().unwrap_or(Input { x: dy, is_leading: true }));
        let (inputs, rows) = (inputs.collect(), partial_rows(self.graph.shape(dy).row_count()));
        let outputs = each.iter().map(|&at| self.term(op.inputs[at].x)).collect();
        let sum = |&at: &usize| match over {
            Over::Runs => self.term(op.inputs[at].x),
            Over::Rows => self.partials(op.inputs[at], rows, op.cols),
        };
        let results: Vec<_> = sums.iter().map(sum).collect();
        self.emit(Op::Map(Map { formula, inputs, outputs, sums: results.clone(), over, ..op.clone() }));
        for (&at, mut partials) in sums.iter().zip(results).filter(|_| over == Over::Rows) {
            let weight = op.inputs[at].x;
            if self.graph.shape(partials).cols != self.graph.shape(weight).cols {
                let (x, own) = (partials, self.graph.shape(weight).col_count());
                partials = self.partials(op.inputs[at], rows, own);
                let narrowed = Map::plain(Formula::identity(), op.cols, [x], Vec::new());
                self.emit(Op::Map(Map { sums: vec![partials], ..narrowed }));
            }
            let out = self.accumulator(weight).expect("only a trainable parameter is summed over rows");
            self.emit(Op::ColumnSum { x: partials, out });
        }
    }

    /// Room for `rows` of a parameter's terms, each of `cols`. Those of one that is repeated whole are more rows.
    fn partials(&mut self, Input { x, is_leading }: Input<ValueId>, rows: u64, cols: u64) -> ValueId {
        let own = self.graph.shape(x).clone();
        let shape = match is_leading && own.col_count() < cols {
            true => Shape::new(&[Axis::Partials.of(rows)], &[Axis::Scratch.of(cols)]),
            false => Shape::new(&[Axis::Partials.of(rows * (cols / own.col_count()))], &own.cols),
        };
        self.graph.source(format!("{}_partials", self.name(x)), Home::Temporary, shape)
    }
}

/// Whether a gradient's first result is the upstream gradient itself.
fn is_upstream(gradient: &Formula) -> bool {
    gradient.nodes[gradient.outputs[0].index()] == Node::Input(gradient.inputs as u32 - 1)
}
