//! The contracts of formulas, and of the op that applies one.

use super::shapes::{F32, FLOAT, dense, is};
use super::{Checked, ensure};
use crate::formula::Formula;
use crate::ops::op::{MAX_MAP_OPERANDS, Map, Over, partial_rows};

pub fn formula(name: &str, formula: &Formula, inputs: usize, outputs: usize) -> Checked {
    ensure!(formula.is_valid(inputs, outputs), "`{name}` is no formula from {inputs} numbers to {outputs}");
    Ok(())
}

pub fn map(op: &Map) -> Checked {
    let (rows, cols, results) = (op.rows(), op.cols, op.outputs.len() + op.sums.len());
    ensure!(
        [op.inputs.len(), results].iter().all(|count| (1..=MAX_MAP_OPERANDS).contains(count)),
        "it has no inputs or results, or more than {MAX_MAP_OPERANDS}"
    );
    ensure!(cols > 0 && rows.checked_mul(cols).is_some_and(|count| count < 1 << 48), "`cols` is {cols}");
    formula("formula", &op.formula, op.inputs.len(), results)?;
    for input in &op.inputs {
        ensure!(
            cols.is_multiple_of(input.x.cols),
            "an input's {} columns do not divide {cols}",
            input.x.cols
        );
        is("input", &input.x, FLOAT, if input.x.rows == 1 { 1 } else { rows }, input.x.cols)?;
    }
    op.outputs.iter().try_for_each(|out| is("output", out, FLOAT, rows, cols))?;
    op.sums.iter().try_for_each(|sum| match op.over {
        Over::Runs => {
            ensure!(cols.is_multiple_of(sum.cols), "a sum's {} columns do not divide {cols}", sum.cols);
            is("sum", sum, FLOAT, rows, op.sums[0].cols)
        }
        Over::Rows => {
            ensure!(sum.elements() == partial_rows(rows) * cols, "a sum has {} elements", sum.elements());
            dense("sum", sum, F32, sum.rows, sum.cols)
        }
    })
}
