//! A formula on each element, with sums over runs of columns or over rows.

use serde_json::{Value, json};
use shardwright_plan::cuda::{Arg, Launch};
use shardwright_plan::op::{Input, Map, Over, partial_rows};

use crate::Error;
use crate::base::formula::{function, widest};
use crate::base::kernels::{Kernels, Source, blocks, is_vectorised, pointer, view};

const THREADS: u64 = 256;

pub fn map(op: &Map, kernels: &mut Kernels) -> Result<Launch, Error> {
    let (rows, cols) = (op.rows(), op.cols);
    // The columns that one element of an input stands for.
    let run = |input: &Input| if input.is_leading || input.x.cols == 1 { cols / input.x.cols } else { 1 };
    let summed = op.sums.first().filter(|_| op.over == Over::Runs).map(|sum| cols / sum.cols);
    let in_vectors =
        |input: &Input| if run(input) == 1 { is_vectorised(&input.x) } else { run(input).is_multiple_of(8) };
    let is_aligned = op.inputs.iter().all(in_vectors) && op.outputs.iter().all(is_vectorised);
    let width = if is_aligned && summed.unwrap_or(cols).is_multiple_of(8) { 8 } else { 1 };
    let team = match summed {
        Some(run) => (run / width).next_power_of_two().min(THREADS),
        // A few columns would leave a few threads to wait for one row after another.
        None if !op.sums.is_empty() && cols <= 16 * width => {
            (rows / partial_rows(rows)).next_power_of_two().min(32)
        }
        None => 1,
    };
    let (mode, threads) = match summed {
        Some(run) => ("runs", rows * (cols / run) * team),
        None if op.sums.is_empty() => ("each", rows * cols / width),
        None => ("rows", partial_rows(rows) * cols / width * team),
    };
    let describe = |input: &Input| {
        let mut own = view(&input.x);
        (own["stride"], own["run"]) =
            (json!(if input.x.rows == 1 { 0 } else { input.x.stride }), json!(run(input)));
        own
    };
    let inputs = op.inputs.iter().map(|input| &input.x);
    let constants = json!({
        "mode": mode, "rows": rows, "cols": cols, "width": width, "run": summed, "team": team,
        "partial_rows": partial_rows(rows), "live": op.padding.map(|padding| padding.cols),
        "formula": function("formula", &op.formula, widest(op.outputs.iter().chain(inputs.clone().filter(|_| op.outputs.is_empty())))),
        "inputs": op.inputs.iter().map(describe).collect::<Vec<Value>>(),
        "outputs": op.outputs.iter().map(view).collect::<Vec<_>>(), "sums": op.sums.iter().map(view).collect::<Vec<_>>(),
    });
    let args = inputs.chain(&op.outputs).chain(&op.sums).map(pointer);
    let args = args.chain(op.padding.map(|padding| Arg::Index(padding.ranks))).collect();
    kernels.launch(
        Source::new("map", constants).named(&format!("formula_{mode}")),
        blocks(threads, THREADS)?,
        args,
    )
}
