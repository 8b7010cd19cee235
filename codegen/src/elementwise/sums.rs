//! Sums over rows into a parameter's gradient, in a fixed order.

use serde_json::json;
use shardwright_plan::cuda::{Arg, Blocks, Launch};
use shardwright_plan::{Span, Tensor};

use crate::Error;
use crate::base::kernels::{Kernels, Source, blocks, index, pointer, require_vectorised, vector_width, view};

/// With `chunked`, only the rows of the head's chunk count.
pub fn column_sum(x: &Tensor, out: &Tensor, chunked: bool, kernels: &mut Kernels) -> Result<Launch, Error> {
    // A short sum is all latency, and single elements spread it over more threads.
    let width = if x.rows <= 1024 { 1 } else { vector_width([x, out]) };
    // A team reads at least a 32-byte sector of each row, and more where there are blocks enough without it.
    let team = (32 / (width * x.dtype.bytes())).max((out.cols / (width * 512)).next_power_of_two()).min(32);
    let constants =
        json!({ "x": view(x), "out": view(out), "width": width, "team": team, "chunked": chunked });
    let args = [pointer(x), pointer(out)].into_iter().chain(chunked.then_some(Arg::ChunkRows)).collect();
    kernels.launch(Source::new("column_sum", constants).threads(512), blocks(out.cols, team * width)?, args)
}

/// With `factors`, the entries are those of the head's chunk: `ids` is in sorted order too, and each row is scaled.
pub fn sum_by_id(
    ranks: Span,
    ids: &Tensor,
    order: &Tensor,
    x: &Tensor,
    table: &Tensor,
    factors: Option<&Tensor>,
    kernels: &mut Kernels,
) -> Result<Launch, Error> {
    require_vectorised([x, table])?;
    let constants = json!({ "x": view(x), "table": view(table), "chunked": factors.is_some(), "parallel": !ranks.is_one() });
    let mut args: Vec<Arg> = [ids, order, x, table].map(pointer).into();
    args.extend(factors.into_iter().flat_map(|factors| [pointer(factors), Arg::ChunkStart, Arg::ChunkRows]));
    args.extend(index(ranks));
    let grid = if factors.is_some() { Blocks::PerChunkRows(1) } else { blocks(x.rows, 1)? };
    kernels.launch(Source::new("sum_by_id", constants).threads(128), grid, args)
}
