//! A formula applied to each element of a matrix.

use serde::{Deserialize, Serialize};

use crate::formula::Formula;
use crate::{Access, Span, Tensor};

pub const MAX_MAP_OPERANDS: usize = 10;
const INPUTS: [&str; MAX_MAP_OPERANDS] =
    ["in0", "in1", "in2", "in3", "in4", "in5", "in6", "in7", "in8", "in9"];
const OUTPUTS: [&str; MAX_MAP_OPERANDS] =
    ["out0", "out1", "out2", "out3", "out4", "out5", "out6", "out7", "out8", "out9"];
const SUMS: [&str; MAX_MAP_OPERANDS] =
    ["sum0", "sum1", "sum2", "sum3", "sum4", "sum5", "sum6", "sum7", "sum8", "sum9"];

/// The matrix has `cols` columns, and as many rows as the tallest input. The formula's first results go to `outputs`,
/// and the rest are added up into `sums`. Operands may have any floating types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Map<T = Tensor> {
    pub formula: Formula,
    pub cols: u64,
    pub inputs: Vec<Input<T>>,
    pub outputs: Vec<T>,
    pub sums: Vec<T>,
    pub over: Over,
    pub padding: Option<Padding>,
}

/// One row stands for all rows. Fewer columns, which divide the matrix's, are repeated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input<T = Tensor> {
    pub x: T,
    /// Each element stands for a run of neighbouring columns, and not for one column in each run.
    pub is_leading: bool,
}

/// What `sums` are taken over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Over {
    /// Equal runs of each row's columns, one for each column of the sums.
    Runs,
    /// Rows. A sum is dense F32, with the elements of `[partial_rows(rows), cols]` in any shape, and row `i` of that gets
    /// the rows that leave the remainder `i`.
    Rows,
}

/// Member `i` of `ranks` has columns `i Map::cols..` of a wider matrix. Results are 0 from that one's column `cols` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Padding {
    pub ranks: Span,
    pub cols: u64,
}

impl<T> Map<T> {
    /// Of operands that all have one shape.
    pub fn plain(formula: Formula, cols: u64, inputs: impl IntoIterator<Item = T>, outputs: Vec<T>) -> Self {
        let inputs = inputs.into_iter().map(|x| Input { x, is_leading: true }).collect();
        Map { formula, cols, inputs, outputs, sums: Vec::new(), over: Over::Runs, padding: None }
    }

    /// The place among `inputs` of an operand with this name.
    pub fn input_at(field: &str) -> Option<usize> {
        INPUTS.iter().position(|&name| name == field)
    }

    pub(crate) fn map<'a, U>(&'a self, mut f: impl FnMut(&'static str, Access, &'a T) -> U) -> Map<U> {
        let name = |names: [&'static str; MAX_MAP_OPERANDS], at: usize| names[at.min(MAX_MAP_OPERANDS - 1)];
        let inputs = self.inputs.iter().enumerate();
        let inputs = inputs.map(|(at, Input { x, is_leading })| Input {
            x: f(name(INPUTS, at), Access::Read, x),
            is_leading: *is_leading,
        });
        let inputs = inputs.collect();
        let [outputs, sums] = [(OUTPUTS, &self.outputs), (SUMS, &self.sums)].map(|(names, all)| {
            all.iter().enumerate().map(|(at, x)| f(name(names, at), Access::Write, x)).collect()
        });
        Map {
            formula: self.formula.clone(),
            cols: self.cols,
            inputs,
            outputs,
            sums,
            over: self.over,
            padding: self.padding,
        }
    }
}

/// Each output may take the place of the input at its index.
pub(crate) const IN_PLACE: [(&str, &str); 4] =
    [("out0", "in0"), ("out1", "in1"), ("out2", "in2"), ("out3", "in3")];

impl Map {
    pub fn rows(&self) -> u64 {
        self.inputs.iter().map(|input| input.x.rows).max().unwrap_or(0)
    }
}
