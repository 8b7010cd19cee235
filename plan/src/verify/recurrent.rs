//! The contracts of the convolution and of the delta rule.

use super::maps::formula;
use super::shapes::{F32, FLOAT, I32, alike, dense, is};
use super::{Checked, ensure};
use crate::DType;
use crate::ops::op::{Convolve, Delta, Fill, Frame, Relay};

pub fn convolve(op: &Convolve) -> Checked {
    let (x, taps) = (&op.x, op.weight.cols);
    ensure!(taps <= Convolve::MAX_TAPS, "it has {taps} taps");
    formula("activation", &op.activation, 1, 2)?;
    alike(("x", x), &[("out", Some(&op.out)), ("dy", op.dy.as_ref())])?;
    dense("positions", &op.positions, I32, x.rows, 1)?;
    dense("weight", &op.weight, &[x.dtype], x.cols, taps)?;
    op.bias.iter().try_for_each(|bias| dense("bias", bias, &[x.dtype], 1, x.cols))?;
    ensure!(
        op.scratch.is_some() == op.dweight.or(op.dbias).is_some(),
        "`scratch` comes only with a gradient"
    );
    let Some(scratch) = &op.scratch else { return Ok(()) };
    ensure!(op.dy.is_some(), "a gradient needs `dy`");
    op.dweight.iter().try_for_each(|dweight| dense("dweight", dweight, FLOAT, x.cols, taps))?;
    op.dbias.iter().try_for_each(|dbias| dense("dbias", dbias, FLOAT, 1, x.cols))?;
    dense("scratch", scratch, F32, 1, op.scratch_elements())
}

pub fn delta(op: &Delta) -> Checked {
    let (tokens, heads, gradients) = (op.v.rows, op.heads(), op.gradients.as_ref());
    let fits = (1..=Delta::MAX_KEY_DIM).contains(&op.key_dim) && op.k.cols.is_multiple_of(op.key_dim);
    ensure!(
        fits && heads.is_multiple_of(op.key_heads()) && op.v.cols.is_multiple_of(heads),
        "its heads do not fit"
    );
    alike(("v", &op.v), &[("out", Some(&op.out)), ("dy", gradients.map(|own| &own.dy))])?;
    is("k", &op.k, &[op.v.dtype], tokens, op.k.cols)?;
    let [dqueries, dkeys] = [gradients.map(|own| &own.dqueries), gradients.map(|own| &own.dkeys)];
    alike(("k", &op.k), &[("q", Some(&op.q)), ("dqueries", dqueries), ("dkeys", dkeys)])?;
    let of_gates = gradients.into_iter().flat_map(|own| [("ddecay", &own.ddecay), ("dbeta", &own.dbeta)]);
    for (name, gate) in [("decay", &op.decay), ("beta", &op.beta)].into_iter().chain(of_gates) {
        is(name, gate, FLOAT, tokens, heads)?;
    }
    dense("positions", &op.positions, I32, tokens, 1)?;
    dense("remaining", &op.remaining, I32, tokens, 1)?;
    let [saved, scratch] =
        [op.memory().saved_bytes, op.memory().scratch_bytes].map(|bytes| bytes / DType::F32.bytes());
    dense("saved", &op.saved, F32, 1, saved)?;
    gradients.map_or(Ok(()), |own| dense("scratch", &own.scratch, F32, 1, scratch))
}

pub fn frame(op: &Frame) -> Checked {
    let (whole, runs) = (&op.whole, u64::from(op.runs));
    is("whole", whole, FLOAT, whole.rows, whole.cols)?;
    ensure!((1..=2).contains(&runs) && whole.rows.is_multiple_of(runs), "`runs` is {runs}");
    ensure!(
        op.margin > 0 && op.margin < whole.rows / runs / 2,
        "a run has no room for margins of {}",
        op.margin
    );
    ensure!(op.heads > 0 && whole.cols.is_multiple_of(op.heads), "its heads do not fit");
    let is_diagonal = matches!(op.fill, Fill::Diagonal { .. });
    ensure!(!is_diagonal || op.margin <= whole.cols / op.heads, "a head has no room for the diagonal");
    let (margins, names) = (runs * op.margin, Frame::<()>::PARTS);
    for ((part, name), rows) in op.parts.iter().zip(names).zip([margins, whole.rows - 2 * margins, margins]) {
        let Some(part) = part else { continue };
        ensure!(part.cols <= whole.cols && part.cols.is_multiple_of(op.heads), "`{name}` has other heads");
        is(name, part, &[whole.dtype], rows, part.cols)?;
    }
    Ok(())
}

pub fn relay(op: &Relay) -> Checked {
    let (ends, members) = (&op.ends, u64::from(op.ranks.size));
    super::ranks::well_formed(op.ranks)?;
    ensure!(op.folded > 0 && op.ranks.size.is_multiple_of(op.folded), "its fold does not divide its ranks");
    let fits = (1..=Delta::MAX_KEY_DIM).contains(&op.key_dim) && op.heads > 0;
    ensure!(
        fits && ends.cols.is_multiple_of(op.heads) && ends.cols / op.heads > op.key_dim,
        "its heads do not fit"
    );
    let (own, values) = (u64::from(op.ring().runs()) * op.key_dim, ends.cols - op.heads * op.key_dim);
    is("ends", ends, FLOAT, members * own, ends.cols)?;
    let Some(gradients) = &op.gradients else { return is("out", &op.out, &[ends.dtype], own, values) };
    is("states", &gradients.states, &[ends.dtype], own, values)?;
    is("dstates", &gradients.dstates, &[ends.dtype], members * own, values)?;
    is("out", &op.out, &[ends.dtype], own, ends.cols)
}
