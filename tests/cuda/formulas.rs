//! Formulas from a spec's text, and the op that applies one: each operation, repeated inputs, sums and padding.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Input, Map, Over, Padding, partial_rows};
use shardwright_plan::{Op, Span};
use shardwright_spec::Spec;

use crate::{Case, Cases};

pub const SWIGLU: &str = "silu(a) * b";
/// It is not zero at zero.
pub const OWN: &str = "softplus(a) * tanh(b) + cos(b) / 4";
const EVERY_OPERATION: &str = "abs(a) * exp(-b ^ 2) + expm1(tanh(a)) - log(2 + sin(b)) + log1p(a ^ 2) / sqrt(1 + b ^ 2) \
    + sigmoid(a) ^ normal_cdf(b) + min(a, cos(b)) * max(b, detach(a)) + if(a < b, a, -b) * (a <= 1) + (b == 0)";

fn spec(definitions: &str, mlp: &str, loss: &str) -> Spec {
    let model =
        format!("vocab = 8, hidden = 8, block only {{ attention = mha(1), mlp = {mlp} }}, layers = [only]");
    let role = format!(
        "role actor {{ heads = [{}], loss = {loss} }}",
        if loss.starts_with("value") { "value" } else { "lm" }
    );
    shardwright_spec::parse(
        "formula.sw",
        &format!("{definitions}\nmodel m {{ {model}, head value {{}} }}\n{role}"),
    )
    .unwrap()
}

/// Of `a` and `b`.
pub fn gated(text: &str) -> Formula {
    let spec = spec(&format!("fn own(a, b) = {text}"), "moe(2, top_k = 1, ffn = 8, activation = own)", "dpo");
    spec.model.layer(0).mixture().unwrap().activation.clone()
}

/// Of `a`.
pub fn single(text: &str) -> Formula {
    let spec = spec(&format!("fn own(a) = {text}"), "moe(2, top_k = 1, ffn = 8, router = own)", "dpo");
    spec.model.layer(0).mixture().unwrap().scores.clone().unwrap()
}

pub fn role(loss: &str) -> shardwright_spec::Role {
    spec("", "gelu(8)", loss).roles.remove(0)
}

pub fn add(cases: &mut Cases) {
    for dtype in [Bf16, F32] {
        cases.add(format!("formula::every_operation_{dtype}"), move |probe| {
            let inputs = [(); 3].map(|()| probe.normal(dtype, 301, 64, 1.5).columns(8, 40));
            let outputs = (0..3).map(|_| probe.blank(dtype, 301, 40)).collect();
            Case::new(
                dtype,
                [Op::Map(Map::plain(gated(EVERY_OPERATION).gradient(&[0, 1]), 40, inputs, outputs))],
            )
        });
    }
    // In whole vectors and not; with teams of a few threads, and of a block.
    for (dtype, runs, width) in [(Bf16, 6, 16), (F32, 5, 3), (Bf16, 1, 4104)] {
        cases.add_ranks(format!("formula::sums_{runs}x{width}"), 2, move |probe, _| {
            let (rows, cols) = (if width > 16 { 70 } else { 4300 }, runs * width);
            let [x, dy] =
                [(); 2].map(|()| Input { x: probe.normal(dtype, rows, cols, 1.0), is_leading: true });
            let of_run = Input { x: probe.normal(F32, rows, runs, 1.0), is_leading: true };
            let weight = Input { x: probe.normal(dtype, 1, width, 1.0), is_leading: false };
            let padding = Some(Padding { ranks: Span::new(1, 2), cols: cols + width });
            let ops = [(of_run, Over::Runs, rows, runs), (weight, Over::Rows, partial_rows(rows), cols)].map(
                |(other, over, down, across)| {
                    let (formula, outputs) = (
                        gated(OWN).gradient(&[0, 1]).with_outputs(&[0, 1]),
                        vec![probe.blank(dtype, rows, cols)],
                    );
                    let sums = vec![probe.blank(F32, down, across)];
                    Op::Map(Map { formula, cols, inputs: vec![x, other, dy], outputs, sums, over, padding })
                },
            );
            Case::new(dtype, ops)
        });
    }
}
