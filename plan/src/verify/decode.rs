//! The contracts of the ops of generation.

use super::maps::formula;
use super::shapes::{self, F32, FLOAT, I32, alike, dense, float, is, norm, row};
use super::{Checked, ensure};
use crate::ops::op::{Convolve, Decode, Delta, Draw, MAX_TOP, PAGE, RunPlace};
use crate::{DType, Op, Tensor};

pub fn check(op: &Decode) -> Checked {
    let runs = |places: &Tensor, x: &Tensor| dense("places", places, I32, x.rows, RunPlace::WORDS);
    match op {
        Decode::Attention { shape, places, reach, pages, q, k, v, sinks, cache, out } => {
            let (dtype, heads) = (&[v.dtype], shape.heads);
            let fits =
                heads > 0 && heads.is_multiple_of(shape.kv_heads) && v.cols.is_multiple_of(shape.kv_heads);
            ensure!(fits && shape.folded.is_one(), "its heads do not fit");
            float("v", v).and(runs(places, v))?;
            is("q", q, dtype, v.rows, heads.saturating_mul(shape.head_dim))?;
            is("k", k, dtype, v.rows, shape.kv_heads.saturating_mul(shape.head_dim))?;
            is("out", out, dtype, v.rows, heads.saturating_mul(v.cols / shape.kv_heads))?;
            sinks.iter().try_for_each(|sinks| is("sinks", sinks, FLOAT, v.rows, heads))?;
            dense("reach", reach, I32, v.rows, 1)?;
            dense("pages", pages, I32, pages.rows, pages.cols)?;
            let is_within =
                shape.kv_heads == 1 && v.cols <= k.cols && *v == k.columns(k.cols - v.cols, v.cols);
            let cols = if is_within && cache.cols == k.cols { k.cols } else { k.cols + v.cols };
            dense("cache", cache, dtype, cache.rows / PAGE * PAGE, cols)
        }
        Decode::Rotate { q, k } => {
            ensure!(q.is_like(k) && q.x.dtype == k.x.dtype, "its rotations are not alike");
            [q, k].into_iter().try_for_each(|op| shapes::check(&Op::Rope(op.clone())))
        }
        Decode::SplitNorm { eps, x, weight, bias, out, .. } => {
            is("x", x, F32, x.rows, weight.cols).and(is("out", out, &[DType::Bf16], x.rows, 2 * x.cols))?;
            norm(&out.columns(0, x.cols), weight, *eps, None)?;
            row("bias", bias.as_ref(), weight.dtype, weight.cols)
        }
        Decode::SplitProduct { x, weight, bias, out, activated } => {
            is("x", x, &[DType::Bf16], x.rows, 2 * weight.cols)?;
            dense("weight", weight, &[x.dtype], weight.rows, weight.cols)?;
            is("out", out, FLOAT, x.rows, weight.rows).and(row(
                "bias",
                bias.as_ref(),
                out.dtype,
                out.cols,
            ))?;
            let Some((formula, activated)) = activated.clone() else { return Ok(()) };
            ensure!(bias.is_none(), "`activated` comes with no `bias`");
            let x = x.columns(0, weight.cols);
            shapes::check(&Op::GatedMatmul { formula, x, weight: *weight, gate_up: *out, out: activated })
        }
        Decode::Absorb { heads, key_rows, values, x, weight, adapter, out } => {
            let (dtype, latent) = (&[x.dtype], weight.cols + adapter.map_or(0, |own| own.cols));
            let divides = *heads > 0 && [weight.rows, x.cols].iter().all(|size| size.is_multiple_of(*heads));
            ensure!(divides && *key_rows < weight.rows / heads, "its heads do not fit");
            let (given, value_rows) = (x.cols / heads, weight.rows / heads - key_rows);
            ensure!(if *values { given == latent } else { given >= *key_rows }, "`x` has heads of {given}");
            float("x", x).and(dense("weight", weight, dtype, weight.rows, weight.cols))?;
            adapter.iter().try_for_each(|own| dense("adapter", own, dtype, weight.rows, own.cols))?;
            is(
                "out",
                out,
                dtype,
                x.rows,
                heads * if *values { value_rows } else { given - key_rows + latent },
            )
        }
        Decode::Convolve { activation, places, x, weight, bias, cache, out } => {
            ensure!(weight.cols <= Convolve::MAX_TAPS, "it has {} taps", weight.cols);
            formula("activation", activation, 1, 2)?;
            alike(("x", x), &[("out", Some(out))]).and(runs(places, x))?;
            dense("weight", weight, &[x.dtype], x.cols, weight.cols)?;
            bias.iter().try_for_each(|bias| dense("bias", bias, &[x.dtype], 1, x.cols))?;
            dense("cache", cache, &[x.dtype], cache.rows, weight.elements())
        }
        Decode::Delta { key_dim, places, q, k, v, decay, beta, cache, out, .. } => {
            let fits = (1..=Delta::MAX_KEY_DIM).contains(key_dim) && k.cols.is_multiple_of(*key_dim);
            let heads = beta.cols;
            ensure!(
                fits && heads.is_multiple_of(k.cols / key_dim) && v.cols.is_multiple_of(heads),
                "its heads do not fit"
            );
            alike(("v", v), &[("out", Some(out))]).and(runs(places, v))?;
            is("k", k, &[v.dtype], v.rows, k.cols).and(alike(("k", k), &[("q", Some(q))]))?;
            is("decay", decay, FLOAT, v.rows, heads).and(is("beta", beta, FLOAT, v.rows, heads))?;
            dense("cache", cache, F32, cache.rows, v.cols.saturating_mul(*key_dim))
        }
        Decode::Sample { vocab, transform, draws, logits, out, .. } => {
            transform.iter().try_for_each(|transform| formula("transform", transform, 1, 2))?;
            dense("draws", draws, I32, out.rows, Draw::WORDS).and(dense("out", out, F32, out.rows, 2))?;
            all_logits(logits, *vocab, out.rows)
        }
        Decode::Top { vocab, counts, logits, out, .. } => {
            dense("counts", counts, I32, out.rows, 1).and(dense("out", out, F32, out.rows, 2 * MAX_TOP))?;
            all_logits(logits, *vocab, out.rows)
        }
    }
}

fn all_logits(logits: &Tensor, vocab: u64, places: u64) -> Checked {
    let parts = logits.rows / places;
    ensure!((1..=parts.saturating_mul(logits.cols).min(1 << 24)).contains(&vocab), "`vocab` is {vocab}");
    dense("logits", logits, F32, parts * places, logits.cols)
}
