//! Each op's contract over the shapes and types of its operands.

use super::{Checked, Within, ensure, ranks};
use crate::ops::op::*;
use crate::{Codec, DType, Extent, HYPER_WIDTH, Tensor};

pub const FLOAT: &[DType] = &[DType::F32, DType::Bf16];
pub const F32: &[DType] = &[DType::F32];
pub const I32: &[DType] = &[DType::I32];
/// Far above any device's memory, and low enough that sums of offsets and sizes cannot wrap.
pub const MAX_BYTES: u64 = 1 << 56;

pub fn well_formed(name: &str, tensor: &Tensor) -> Checked {
    ensure!(tensor.rows > 0 && tensor.cols > 0, "`{name}` is empty");
    ensure!(tensor.stride >= tensor.cols, "`{name}` has a stride below its width");
    ensure!(
        tensor.offset.max(tensor.stride).max(tensor.extent_bytes()) <= MAX_BYTES,
        "`{name}` is too large"
    );
    Ok(())
}

pub fn is(name: &str, tensor: &Tensor, types: &[DType], rows: u64, cols: u64) -> Checked {
    let Tensor { dtype, rows: has_rows, cols: has_cols, .. } = *tensor;
    ensure!((has_rows, has_cols) == (rows, cols), "`{name}` is {has_rows} x {has_cols}, not {rows} x {cols}");
    ensure!(types.contains(&dtype), "`{name}` is {dtype}, not {}", types[0]);
    Ok(())
}

pub fn dense(name: &str, tensor: &Tensor, types: &[DType], rows: u64, cols: u64) -> Checked {
    ensure!(tensor.is_dense(), "`{name}` is not dense");
    is(name, tensor, types, rows, cols)
}

pub fn float(name: &str, tensor: &Tensor) -> Checked {
    is(name, tensor, FLOAT, tensor.rows, tensor.cols)
}

/// The first has a floating type, and all that are present have its type and shape.
pub fn alike(first: (&str, &Tensor), others: &[(&str, Option<&Tensor>)]) -> Checked {
    let Tensor { dtype, rows, cols, .. } = *first.1;
    float(first.0, first.1)?;
    others
        .iter()
        .try_for_each(|&(name, other)| other.map_or(Ok(()), |other| is(name, other, &[dtype], rows, cols)))
}

pub fn row(name: &str, tensor: Option<&Tensor>, dtype: DType, cols: u64) -> Checked {
    tensor.map_or(Ok(()), |tensor| is(name, tensor, &[dtype], 1, cols))
}

pub fn check(op: &Op) -> Checked {
    op.operands().into_iter().try_for_each(|(name, _, tensor)| well_formed(name, tensor))?;
    ranks::spans(op).into_iter().try_for_each(ranks::well_formed)?;
    match op {
        Op::Zero { out } => dense("out", out, &[out.dtype], out.rows, out.cols),
        Op::Copy { x, out } => float("x", x).and(is("out", out, FLOAT, x.rows, x.cols)),
        Op::Add { a, b, out } => {
            float("a", a).and(is("out", out, FLOAT, a.rows, a.cols))?;
            is("b", b, FLOAT, if b.rows == 1 { 1 } else { a.rows }, a.cols)
        }
        Op::ColumnSum { x, out } => float("x", x).and(is("out", out, FLOAT, 1, x.cols)),
        Op::Embed { ids, table, out, .. } => {
            float("out", out)?;
            dense("ids", ids, I32, out.rows, 1)?;
            dense("table", table, &[out.dtype], table.rows, out.cols)
        }
        Op::EmbedGrad { ids, order, dy, table, .. } => {
            float("dy", dy)?;
            dense("ids", ids, I32, dy.rows, 1)?;
            dense("order", order, I32, dy.rows, 1)?;
            dense("table", table, &[dy.dtype, DType::F32], table.rows, dy.cols)
        }
        Op::Matmul(op) => matmul(op),
        Op::Norm(op) => {
            let (gate, types) = (op.gate.as_ref().map(|own| &own.x), [op.weight.dtype, DType::F32]);
            alike(("out", &op.out), &[("addend", op.addend.as_ref()), ("gate", gate)])?;
            is("x", &op.x, &types, op.x.rows, op.x.cols)
                .and(is("out", &op.out, &types, op.x.rows, op.x.cols))?;
            if let Some(gate) = &op.gate {
                ensure!(op.bias.or(op.addend).is_none(), "`gate` comes with no `bias` or `addend`");
                super::maps::formula("gate", &gate.formula, 2, 1)?;
            }
            norm(&Tensor { dtype: op.weight.dtype, ..op.x }, &op.weight, op.eps, None)?;
            row("bias", op.bias.as_ref(), op.weight.dtype, op.weight.cols)
        }
        Op::NormGrad(op) => {
            alike(("dx", &op.dx), &[("addend", op.addend.as_ref())])?;
            for (name, own) in [("x", &op.x), ("dy", &op.dy)] {
                is(name, own, &[op.dx.dtype, DType::F32], op.dx.rows, op.dx.cols)?;
            }
            if let Some(GateGrad { formula, x, dx, out }) = &op.gate {
                ensure!(op.kind != NormKind::Layer, "a LayerNorm has no `gate`");
                alike(("dx", &op.dx), &[("gate", Some(x)), ("dgate", Some(dx)), ("out", out.as_ref())])?;
                super::maps::formula("gate", formula, 3, 2 + usize::from(out.is_some()))?;
            }
            norm(&op.dx, &op.weight, op.eps, op.partials.as_ref())
        }
        Op::Rope(op) => {
            alike(("x", &op.x), &[("out", Some(&op.out))])?;
            rope(&op.x, op.head_dim, &op.positions, &op.table)?;
            op.norm.as_ref().map_or(Ok(()), |fused| head_norm(&op.x, op.head_dim, fused, None))
        }
        Op::RopeGrad(op) => {
            alike(("dx", &op.dx), &[("x", op.x.as_ref())])?;
            is("dy", &op.dy, &[op.dx.dtype, DType::F32], op.dx.rows, op.dx.cols)?;
            rope(&op.dx, op.head_dim, &op.positions, &op.table)?;
            ensure!(op.x.is_some() == op.norm.is_some(), "`x` and `norm` come only together");
            ensure!(op.partials.is_none() || op.norm.is_some(), "`partials` needs `norm`");
            op.norm
                .as_ref()
                .map_or(Ok(()), |fused| head_norm(&op.dx, op.head_dim, fused, op.partials.as_ref()))
        }
        Op::Attention(op) => {
            op.dropout.iter().try_for_each(|own| mask(own, op.k.rows))?;
            attention(&op.shape, &op.positions, [&op.q, &op.k, &op.v, &op.out], &op.stats)?;
            op.sinks.iter().try_for_each(|sinks| is("sinks", sinks, FLOAT, op.q.rows, op.shape.heads))
        }
        Op::Dropout { mask: own, x, out } => mask(own, x.rows).and(alike(("x", x), &[("out", Some(out))])),
        Op::AttentionGrad(op) => {
            op.dropout.iter().try_for_each(|own| mask(own, op.k.rows))?;
            attention(&op.shape, &op.positions, [&op.q, &op.k, &op.v, &op.out], &op.stats)?;
            dense("remaining", &op.remaining, I32, op.k.rows, 1)?;
            alike(("out", &op.out), &[("dy", Some(&op.dy))])?;
            alike(("k", &op.k), &[("dk", Some(&op.dk))]).and(alike(("v", &op.v), &[("dv", Some(&op.dv))]))?;
            op.sinks
                .iter()
                .flatten()
                .try_for_each(|one| is("sinks", one, FLOAT, op.q.rows, op.shape.heads))?;
            dense("dq", &op.dq, F32, op.q.rows, op.q.cols)?;
            if let Some(partial_kv) = &op.partial_kv {
                let (shares, group) = (op.shares(), op.shape.heads / op.shape.kv_heads);
                ensure!(
                    group.is_multiple_of(shares),
                    "{shares} shares do not divide a group of {group} heads"
                );
                dense("partial_kv", partial_kv, &[op.k.dtype], op.k.rows, shares * (op.k.cols + op.v.cols))?;
            }
            if let Some(pairs) = &op.pairs {
                ensure!(op.dropout.is_none(), "it has both `pairs` and dropout");
                dense(
                    "pairs",
                    pairs,
                    &[op.k.dtype],
                    op.k.rows.div_ceil(128).saturating_mul(op.shape.heads),
                    pairs.cols,
                )?;
            }
            dense("scratch", &op.scratch, F32, op.stats.rows, op.stats.cols)
        }
        Op::Map(op) => super::maps::map(op),
        Op::GatedMatmul { formula, x, weight, gate_up, out } => {
            super::maps::formula("formula", formula, 2, 1)?;
            float("x", x)?;
            is("out", out, &[x.dtype], x.rows, out.cols)?;
            is("gate_up", gate_up, &[x.dtype], x.rows, 2 * out.cols)?;
            dense("weight", weight, &[x.dtype], 2 * out.cols, x.cols)
        }
        Op::GatedMatmulGrad { formula, dy, weight, gate_up, dgate_up, out } => {
            super::maps::formula("formula", formula, 3, 3)?;
            float("dy", dy)?;
            is("out", out, &[dy.dtype], dy.rows, out.cols)?;
            is("gate_up", gate_up, &[dy.dtype], dy.rows, 2 * out.cols)?;
            alike(("gate_up", gate_up), &[("dgate_up", Some(dgate_up))])?;
            dense("weight", weight, &[dy.dtype], dy.cols, out.cols)
        }
        Op::Head(op) => {
            super::heads::head(op)?;
            op.fp8.iter().try_for_each(|fp8| super::fp8::head(op, fp8))
        }
        Op::Dequantize { codec, x, out } => {
            ensure!(out.cols.is_multiple_of(Codec::BLOCK), "{} elements are not whole blocks", out.cols);
            dense("out", out, FLOAT, 1, out.cols).and(dense("x", x, I32, 1, codec.words(out.cols)))
        }
        Op::SumSquares { copies, x, partials } => {
            ensure!(*copies > 0, "`copies` is 0");
            dense("x", x, FLOAT, x.rows, x.cols).and(is("partials", partials, F32, 1, SQUARE_PARTIALS))
        }
        Op::ClipScale { partials, max_norm, out } => {
            dense("partials", partials, F32, partials.rows, partials.cols)?;
            is("max_norm", max_norm, F32, 1, 2).and(is("out", out, F32, 1, 2))
        }
        Op::AdamW(op) => adamw(op),
        Op::Muon(op) => super::muon::check(op),
        Op::Scale { factor, x, out } => {
            ensure!(factor.is_finite(), "`factor` is {factor}");
            alike(("x", x), &[("out", Some(out))])
        }
        Op::Columns { first, spread, heads, x, out } => {
            let has_heads = |heads: u64| {
                [x, out].iter().all(|one| heads > 0 && one.is_dense() && one.cols.is_multiple_of(heads))
            };
            ensure!(heads.is_none_or(has_heads), "its operands are not dense rows of heads");
            let [part, all] = if *spread { [x, out] } else { [out, x] }.map(|one| one.by_heads(*heads));
            ensure!(
                first.is_multiple_of(8) && first.saturating_add(part.cols) <= all.cols,
                "its columns are not an aligned range"
            );
            ensure!(!spread || out.is_dense(), "`out` is not dense");
            float("x", x).and(is("out", out, &[x.dtype], x.rows, out.cols))
        }
        Op::LatentHeads(op) => latent_heads(op),
        Op::Convolve(op) => super::recurrent::convolve(op),
        Op::Delta(op) => super::recurrent::delta(op),
        Op::Decode(op) => super::decode::check(op),
        Op::Fp8(op) => super::fp8::op(op),
        Op::Routing(op) => super::mixtures::routing(op),
        Op::Ferry(op) => super::mixtures::ferry(op),
        Op::Experts(op) => super::mixtures::experts(op),
        Op::Piece { ranks, spread, x, out } => {
            let (part, all) = if *spread { (x, out) } else { (out, x) };
            float("x", x).and(is(
                "out",
                all,
                &[part.dtype],
                part.rows.saturating_mul(ranks.size.into()),
                part.cols,
            ))
        }
        Op::Splice(op) => splice(op),
        Op::Frame(op) => super::recurrent::frame(op),
        Op::Relay(op) => super::recurrent::relay(op),
        Op::Collective(op) => collective(op),
        Op::Shuffle { how, parts, x, out } => shuffle(*how, (*parts).into(), x, out),
    }
}

fn collective(op: &Collective) -> Checked {
    ranks::well_formed_group(&op.group)?;
    if op.chunks != 1 {
        let (chunks, x) = (u64::from(op.chunks), op.x.ok_or("it cannot run in place in chunks")?);
        let divides = |whole: &Tensor| whole.is_dense() && whole.rows.is_multiple_of(chunks);
        ensure!(
            (2..=Collective::MOST_CHUNKS).contains(&op.chunks) && divides(&x) && divides(&op.out),
            "its rows do not make {chunks} chunks"
        );
        return op.each_chunk().try_for_each(|chunk| collective(&chunk));
    }
    let (out, members) = (&op.out, u64::from(op.group.size()));
    ensure!(members > 1, "the group has one member");
    let moves_fp8 =
        matches!(op.kind, CollectiveKind::AllGather | CollectiveKind::AllToAll) && out.dtype.bytes() == 1;
    dense("out", out, if moves_fp8 { &[DType::E4m3, DType::E5m2] } else { FLOAT }, out.rows, out.cols)?;
    let (x, count) = (op.x.as_ref(), out.elements());
    let (whole, due) = match op.kind {
        CollectiveKind::AllReduce => (members, count),
        CollectiveKind::AllGather => (count, count / members),
        CollectiveKind::ReduceScatter => (x.map_or(count, Tensor::elements), count.saturating_mul(members)),
        CollectiveKind::AllToAll => (count, count),
        CollectiveKind::Shift { folded, .. } => {
            ensure!(members.is_multiple_of(folded.into()), "{folded} folds do not divide {members} members");
            let runs = Ring { folded, parts: op.group.size() / folded }.runs();
            ensure!(count.is_multiple_of(runs.into()), "{runs} runs do not divide {count} elements");
            (members, count)
        }
        CollectiveKind::Dispatch { .. } | CollectiveKind::Combine { .. } => {
            return Err("only experts route rows".into());
        }
    };
    ensure!(whole.is_multiple_of(members), "{members} members do not divide {whole} elements");
    let Some(x) = x else {
        ensure!(
            !matches!(op.kind, CollectiveKind::AllToAll | CollectiveKind::Shift { .. }),
            "it cannot run in place"
        );
        return Ok(());
    };
    dense("x", x, &[out.dtype], x.rows, x.cols)?;
    ensure!(x.elements() == due, "`x` has {} elements, not {due}", x.elements());
    Ok(())
}

fn splice(Splice { runs, splits, head, tail, whole }: &Splice) -> Checked {
    float("whole", whole)?;
    ensure!((1..=2).contains(runs), "`runs` is {runs}");
    let divides = [whole, tail].iter().all(|one| one.rows.is_multiple_of((*runs).into()));
    ensure!(divides && tail.rows < whole.rows, "`tail` is not a part of each of {runs} runs");
    ensure!(*splits || head.is_some() || whole.is_dense(), "`whole` is not dense");
    is("tail", tail, &[whole.dtype], tail.rows, whole.cols)?;
    head.iter().try_for_each(|head| is("head", head, &[whole.dtype], whole.rows - tail.rows, whole.cols))
}

fn shuffle(how: Shuffle, parts: u64, x: &Tensor, out: &Tensor) -> Checked {
    float("x", x)?;
    ensure!((1..=crate::MAX_RANKS).contains(&parts), "`parts` is {parts}");
    let (cut, blocks, rows, cols) = match how {
        Shuffle::Stack => (x.cols, parts, x.rows.saturating_mul(parts), x.cols / parts),
        Shuffle::Unstack => (x.rows, parts, x.rows / parts, x.cols.saturating_mul(parts)),
        Shuffle::Fold | Shuffle::Unfold => (x.rows, 2 * parts, x.rows, x.cols),
    };
    ensure!(cut.is_multiple_of(blocks), "{blocks} blocks do not divide {cut}");
    is("out", out, &[x.dtype], rows, cols)
}

fn matmul(op: &Matmul) -> Checked {
    let (a, b, out) = (&op.a, &op.b, &op.out);
    let (rows, inner) = if op.transpose_a { (a.cols, a.rows) } else { (a.rows, a.cols) };
    let (b_rows, b_cols) = if op.transpose_b { (out.cols, inner) } else { (inner, out.cols) };
    if let Some(scales) = &op.scales {
        super::fp8::product(op, scales)?;
    } else {
        float("a", a)?;
        is("b", b, &[a.dtype], b_rows, b_cols)?;
        is("out", out, &[a.dtype, DType::F32], rows, out.cols)?;
    }
    ensure!(
        !op.accumulate || (op.bias.is_none() && op.addend.is_none()),
        "`accumulate` excludes `bias` and `addend`"
    );
    row("bias", op.bias.as_ref(), out.dtype, out.cols)?;
    alike(("out", out), &[("addend", op.addend.as_ref())])
}

pub fn norm(x: &Tensor, weight: &Tensor, eps: f32, partials: Option<&Tensor>) -> Checked {
    row("weight", Some(weight), x.dtype, weight.cols)?;
    ensure!(
        x.cols.is_multiple_of(weight.cols),
        "`weight`'s {} columns do not divide {}",
        weight.cols,
        x.cols
    );
    ensure!(eps.is_finite() && eps >= 0.0, "`eps` is {eps}");
    partials.map_or(Ok(()), |partials| dense("partials", partials, F32, partial_rows(x.rows), weight.cols))
}

fn head_norm(x: &Tensor, head_dim: u64, fused: &HeadNorm, partials: Option<&Tensor>) -> Checked {
    row("weight", Some(&fused.weight), x.dtype, head_dim).and(norm(x, &fused.weight, fused.eps, partials))
}

fn rope(x: &Tensor, head_dim: u64, positions: &Tensor, table: &Tensor) -> Checked {
    ensure!(x.cols.is_multiple_of(head_dim), "`head_dim` {head_dim} does not divide {} columns", x.cols);
    ensure!(
        table.cols.is_multiple_of(2) && head_dim.is_multiple_of(2) && table.cols <= head_dim,
        "`table` rotates {} of {head_dim}",
        table.cols
    );
    dense("positions", positions, I32, x.rows, 1).and(dense("table", table, F32, table.rows, table.cols))
}

fn latent_heads(op: &LatentHeads) -> Checked {
    let (q @ &Tensor { dtype, rows, .. }, turned) = (&op.q, op.table.cols);
    rope(q, op.head_dim, &op.positions, &op.table)?;
    let heads = q.cols / op.head_dim;
    ensure!(turned < op.head_dim && op.v.cols.is_multiple_of(heads), "its heads do not fit");
    alike(("q", q), &[("queries", Some(&op.queries)), ("k", Some(&op.k))])?;
    is("v", &op.v, &[dtype], rows, op.v.cols).and(is("shared", &op.shared, &[dtype], rows, turned))?;
    is("keys_values", &op.keys_values, &[dtype], rows, q.cols - heads * turned + op.v.cols)
}

fn mask(mask: &crate::ops::op::Mask, tokens: u64) -> Checked {
    ensure!((0.0..1.0).contains(&mask.rate), "the rate of dropout is {}", mask.rate);
    dense("noise", &mask.noise, I32, tokens, 1).and(is("key", &mask.key, I32, 1, 1))
}

fn attention(
    shape: &AttentionShape,
    positions: &Tensor,
    [q, k, v, out]: [&Tensor; 4],
    stats: &Tensor,
) -> Checked {
    let AttentionShape { heads, kv_heads, head_dim, scale, cap, window, folded } = *shape;
    let keys = q.rows.saturating_mul(folded.size.into());
    ensure!(folded.is_one() || q.rows.is_multiple_of(2), "{} folded queries are not two blocks", q.rows);
    is("q", q, FLOAT, q.rows, heads.saturating_mul(head_dim))?;
    is("k", k, &[q.dtype], keys, kv_heads.saturating_mul(head_dim))?;
    ensure!(heads.is_multiple_of(kv_heads), "{kv_heads} key heads do not divide {heads} heads");
    ensure!(scale.is_finite(), "`scale` is {scale}");
    ensure!(cap.is_none_or(|cap| cap.is_normal() && cap > 0.0), "`cap` is {cap:?}");
    ensure!(window != Some(0), "`window` is 0");
    let value_dim = v.cols / kv_heads;
    is("v", v, &[q.dtype], keys, kv_heads * value_dim)?;
    is("out", out, &[q.dtype], q.rows, heads.saturating_mul(value_dim))?;
    dense("positions", positions, I32, keys, 1).and(dense("stats", stats, F32, heads, stats_cols(q.rows)))
}

/// For an op on `piece` of a bucket.
pub fn part(ShardedSlice { shards, first, slice }: &ShardedSlice, piece: &Tensor) -> Checked {
    ranks::tiles(slice).within("`part`")?;
    let (count, all) = (slice.elements(), piece.elements().saturating_mul(shards.size.into()));
    ensure!(
        first.saturating_add(count) <= all.min(MAX_BYTES),
        "`part` ends past its bucket's {all} elements"
    );
    ensure!(
        [*first, piece.elements()].iter().all(|count| count.is_multiple_of(8)),
        "`part` does not lie on multiples of 8 elements"
    );
    Ok(())
}

fn adamw(op: &AdamW) -> Checked {
    let Tensor { dtype, rows, cols, .. } = op.weight;
    is("hyper", &op.hyper, F32, 1, HYPER_WIDTH)?;
    is("clip", &op.clip, F32, 1, 2)?;
    dense("weight", &op.weight, FLOAT, rows, cols)?;
    op.part.as_ref().map_or(Ok(()), |own| part(own, &op.weight))?;
    dense("gradient", &op.gradient, FLOAT, rows, cols)?;
    let mut moments = (dtype, cols);
    if op.first_moment.dtype == DType::I32 {
        let row = op.part.as_ref().and_then(|part| Some((part.first, *part.slice.0.last()?)));
        let is_whole = |(first, row): (u64, Extent)| {
            [first, row.size, row.local, cols].iter().all(|size| size.is_multiple_of(Codec::BLOCK))
        };
        ensure!(rows == 1 && row.is_some_and(is_whole), "its rows are not whole blocks");
        moments = (DType::I32, Codec::Fp8.words(cols));
    }
    dense("first_moment", &op.first_moment, &[moments.0], rows, moments.1)?;
    dense("second_moment", &op.second_moment, &[moments.0], rows, moments.1)?;
    op.compute.as_ref().map_or(Ok(()), |compute| dense("compute", compute, FLOAT, rows, cols))
}
