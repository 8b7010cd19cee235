//! Latent attention's one op of its own, which puts the heads of queries, keys and values together.

use serde::{Deserialize, Serialize};

use crate::{Access, Tensor};

/// With `r = table.cols`, as in `Rope`, and `plain` the rest of a query's head:
///
/// - each head of `q` is that of `queries`, with its last `r` elements rotated;
/// - each head of `k` is the first `plain` elements of that of `keys_values`, then the token's `shared`, rotated;
/// - each head of `v` is the rest of that of `keys_values`.
///
/// Frequency `j` turns elements `2j` and `2j + 1` if `interleaved`, and else `j` and `j + r/2`. The op is linear, and
/// with `transposed` it is its own gradient: it reads `q`, `k` and `v`, and writes the other three.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LatentHeads<T = Tensor> {
    pub head_dim: u64,
    pub interleaved: bool,
    pub transposed: bool,
    pub positions: T,
    pub table: T,
    pub queries: T,
    pub keys_values: T,
    pub shared: T,
    pub q: T,
    pub k: T,
    pub v: T,
}

impl<T> LatentHeads<T> {
    pub(crate) fn map<'a, U>(
        &'a self,
        mut f: impl FnMut(&'static str, Access, &'a T) -> U,
    ) -> LatentHeads<U> {
        let (before, after) =
            if self.transposed { (Access::Write, Access::Read) } else { (Access::Read, Access::Write) };
        LatentHeads {
            head_dim: self.head_dim,
            interleaved: self.interleaved,
            transposed: self.transposed,
            positions: f("positions", Access::Read, &self.positions),
            table: f("table", Access::Read, &self.table),
            queries: f("queries", before, &self.queries),
            keys_values: f("keys_values", before, &self.keys_values),
            shared: f("shared", before, &self.shared),
            q: f("q", after, &self.q),
            k: f("k", after, &self.k),
            v: f("v", after, &self.v),
        }
    }
}
