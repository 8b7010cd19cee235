//! A formula as a CUDA function. `prelude.cuh` has its operations.

use std::fmt::Write;

use shardwright_plan::formula::{Binary, Formula, Node, Term, Unary};
use shardwright_plan::{DType, Tensor};

use crate::base::kernels::float;

/// `Vec<OUTPUTS> name(float, ...)`. Where its results are rounded to BF16 or less, it takes the hardware's approximations.
pub fn function(name: &str, formula: &Formula, result: DType) -> String {
    let math = if result == DType::F32 { "Exact" } else { "Fast" };
    let parameters: Vec<_> = (0..formula.inputs).map(|input| format!("float in{input}")).collect();
    let mut text = format!("DEVICE Vec<{}> {name}({}) {{\n", formula.outputs.len(), parameters.join(", "));
    let term = |term: Term| format!("t{}", term.0);
    for (at, &node) in formula.nodes.iter().enumerate() {
        let value = match node {
            Node::Input(input) => format!("in{input}"),
            Node::Constant(value) => float(value),
            Node::Unary(Unary::Negate, x) => format!("-{}", term(x)),
            Node::Unary(Unary::Detach, x) => term(x),
            Node::Unary(op, x) => format!("{math}::{}({})", op.name(), term(x)),
            Node::Binary(op, a, b) => match (op, term(a), term(b)) {
                (Binary::Divide, a, b) => format!("{math}::divide({a}, {b})"),
                (Binary::Power, a, b) => format!("powf({a}, {b})"),
                (Binary::Min | Binary::Max, a, b) => format!("{math}::{}({a}, {b})", op.symbol()),
                (
                    Binary::Add
                    | Binary::Subtract
                    | Binary::Multiply
                    | Binary::Below
                    | Binary::AtMost
                    | Binary::Equal,
                    a,
                    b,
                ) => {
                    format!("{a} {} {b}", op.symbol())
                }
            },
            Node::Select(condition, a, b) => {
                format!("{} != 0.f ? {} : {}", term(condition), term(a), term(b))
            }
        };
        _ = writeln!(text, "  const float t{at} = {value};");
    }
    let results: Vec<_> = formula.outputs.iter().copied().map(term).collect();
    text + &format!("  return {{{{{}}}}};\n}}", results.join(", "))
}

/// The type that decides how exact a formula with these results must be.
pub fn widest<'a>(results: impl IntoIterator<Item = &'a Tensor>) -> DType {
    if results.into_iter().any(|result| result.dtype == DType::F32) { DType::F32 } else { DType::Bf16 }
}
