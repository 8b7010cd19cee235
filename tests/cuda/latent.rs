//! The small ops that latent attention and adapters need.

use shardwright_plan::DType::{Bf16, F32};
use shardwright_plan::Op;
use shardwright_plan::op::LatentHeads;

use crate::{Case, Cases};

const TOKENS: u64 = 150;
const HEADS: u64 = 3;

pub fn add(cases: &mut Cases) {
    for (dtype, interleaved, transposed) in [(Bf16, true, false), (F32, false, true)] {
        cases.add(format!("latent::heads_{dtype}"), move |probe| {
            let (positions, table) = (probe.documents(&[70, 80]).0, probe.normal(F32, 80, 64, 1.0));
            let [queries, q, k, keys_values, v] =
                [192, 192, 192, 256, 128].map(|width| probe.normal(dtype, TOKENS, HEADS * width, 1.0));
            let shared = probe.normal(dtype, TOKENS, 96, 1.0).columns(32, 64);
            let op = LatentHeads {
                head_dim: 192,
                interleaved,
                transposed,
                positions,
                table,
                queries,
                keys_values,
                shared,
                q,
                k,
                v,
            };
            Case::new(dtype, [Op::LatentHeads(op)])
        });
    }
    cases.add("latent::columns_and_scale", |probe| {
        let [x, spread, part, scaled] = [40, 40, 16, 16].map(|cols| probe.normal(Bf16, TOKENS, cols, 1.0));
        let columns = |spread, x, out| Op::Columns { first: 16, spread, heads: None, x, out };
        Case::new(
            Bf16,
            [
                columns(false, x, part),
                Op::Scale { factor: -1.7, x: part, out: scaled },
                columns(true, scaled, spread),
            ],
        )
    });
}
