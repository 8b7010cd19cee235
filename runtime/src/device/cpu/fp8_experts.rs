//! The experts' steps in FP8. Rows are spread as a whole matrix, which is then cast as any other.

use std::ops::Range;

use shardwright_plan::Tensor;
use shardwright_plan::formula::Formula;
use shardwright_plan::op::{Cast, Dispatch, EXPERT_RUN, Fp8Step, Quantized, Rows, fp8_scale, spread};
use shardwright_plan::rounds::Grouped;

use super::experts::{NONE, activate, activate_grad, groups, index_at, named, put_index};
use super::fp8::{bf16_in, cast, magnitude, raise, widened};
use super::math::update;
use super::matmul::{Factor, product};
use super::memory::View;
use super::tile::Tile;

/// Each expert's rows, and where they lie when spread.
fn places(starts: View) -> Vec<[Range<usize>; 2]> {
    let place = |(expert, rows): (u64, Range<usize>)| {
        let first = spread(rows.start as u64, expert) as usize;
        [rows.clone(), first..first + rows.len()]
    };
    (0..).zip(groups(starts)).map(place).collect()
}

pub fn step<'a>(
    step: &Fp8Step,
    (dispatch, member): (Dispatch, usize),
    activation: Option<&Formula>,
    view: impl Fn(&Tensor) -> View<'a>,
) {
    match step {
        Fp8Step::Invert { index, picks } => {
            let [index, picks] = [index, picks].map(view);
            for row in 0..index.rows() {
                let places = (0..index.cols()).map(|col| index_at(index, row, col));
                places.filter(|&place| place != NONE).for_each(|place| put_index(picks, place, 0, row));
            }
        }
        Fp8Step::Send { index, copies, x, out } => {
            let ([index, x, out, factors], mut values) =
                ([index, x, &out.values, &out.factors].map(view), Tile::default());
            for row in 0..x.rows() {
                let cast = |run: &mut [f32]| {
                    let scale = fp8_scale(out.dtype(), f32::from_bits(magnitude(run)), true);
                    update(run, |value| value * scale);
                    1.0 / scale
                };
                values.load(x.row_range(row..row + 1));
                let own = Vec::from_iter(values.chunks_mut(EXPERT_RUN as usize).map(cast));
                for to in named(index, row, *copies, dispatch) {
                    out.store(to, 0, &values);
                    factors.store(to, 0, &own);
                }
            }
        }
        Fp8Step::Receive { counts, x, out } => {
            let ([counts, x, factors, out], mut tile) =
                ([counts, &x.values, &x.factors, out].map(view), Tile::default());
            for sender in 0..counts.rows() {
                let first = sender * dispatch.capacity as usize;
                for row in
                    first..first + (counts.get(sender, member) as usize).min(dispatch.capacity as usize)
                {
                    out.store(row, 0, arrived(&mut tile, x, Some(factors), row));
                }
            }
        }
        Fp8Step::Quantize { starts, rows, measures, casts } => {
            let casts: Vec<_> = casts.iter().map(|how| how.with(&view)).collect();
            quantize(
                &places(view(starts)),
                (rows, activation.expect("only experts cast")),
                *measures,
                &casts,
                view,
            )
        }
        Fp8Step::Product { form, starts, scalings, a, b, out } => {
            let widen =
                |x: &Quantized, side: usize| widened(view(&x.values), scalings[side], view(&x.factors));
            let (mut a, mut b) = (widen(a, 0), b.iter().map(|b| widen(b, 1)).collect::<Vec<_>>());
            let b: Vec<_> = b.iter_mut().map(Tile::view).collect();
            products(*form, &places(view(starts)), a.view(), &b, view(out));
        }
    }
}

/// A row's numbers. One that `Fp8Step::Send` made has factors.
fn arrived<'a>(tile: &'a mut Tile, x: View, factors: Option<View>, row: usize) -> &'a [f32] {
    tile.load(x.row_range(row..row + 1));
    for (run, values) in tile.chunks_mut(EXPERT_RUN as usize).enumerate() {
        let factor = factors.map_or(1.0, |factors| factors.get(row, run));
        update(values, |value| value * factor);
    }
    tile
}

fn quantize<'a>(
    places: &[[Range<usize>; 2]],
    (source, activation): (&Rows, &Formula),
    measures: bool,
    casts: &[Cast<View>],
    view: impl Fn(&Tensor) -> View<'a>,
) {
    let plain = casts[0].plain.expect("a product of rows reads each cast").values;
    let (height, cols, [first, second]) = (plain.rows(), plain.cols(), &mut <[Tile; 2]>::default());
    let results = [bf16_in(first, height, cols), bf16_in(second, height, cols / 2)];
    results.iter().for_each(|result| result.zero());
    let mut tile = Tile::default();
    for [rows, spread] in places.iter().filter(|[rows, _]| !rows.is_empty()) {
        let (own, [out, recomputed]) =
            (|all| view(all).row_range(rows.clone()), results.map(|all| all.row_range(spread.clone())));
        match source {
            Rows::Picked { x, factors, picks } => {
                let (x, factors, picks) = (view(x), factors.as_ref().map(&view), own(picks));
                for (row, from) in (0..rows.len()).map(|row| (row, picks.index(row))) {
                    out.store(row, 0, arrived(&mut tile, x, factors, from));
                }
            }
            Rows::Activate { gate_up, weights } => activate(activation, own(gate_up), own(weights), out),
            Rows::ActivateGrad { gate_up, weights, dy, dweights } => {
                tile.load(own(dy)).store(recomputed);
                activate_grad(activation, own(gate_up), own(weights), recomputed, out, own(dweights));
            }
        }
    }
    for (how, result) in casts.iter().zip(results) {
        how.amax.iter().filter(|_| measures).for_each(|&amax| raise(amax, result, 0.0));
        cast(how, result);
    }
}

fn products(form: Grouped, places: &[[Range<usize>; 2]], a: View, b: &[View], out: View) {
    let mut sum = Tile::default();
    for (expert, [rows, spread]) in
        places.iter().cloned().enumerate().filter(|(_, [rows, _])| !rows.is_empty())
    {
        let own = |all: usize| expert * all / places.len()..(expert + 1) * all / places.len();
        let multiply = |out, a, b, addend: Option<View>| {
            product(out, Factor::plain(a), Factor::transposed(b), addend.as_slice())
        };
        if form == Grouped::Weight {
            let out = out.row_range(own(out.rows()));
            multiply(out, a.columns(spread.clone()), b[0].columns(spread), Some(out));
            continue;
        }
        let (a, out) = (a.row_range(spread), out.row_range(rows));
        let part = |b: View<'_>| own(if form == Grouped::Forward { b.rows() } else { b.cols() });
        match *b {
            [b] if form == Grouped::Forward => multiply(out, a, b.row_range(part(b)), None),
            [b] => multiply(out, a, b.columns(part(b)), None),
            _ => {
                let (sum, [left, right]) = (sum.shape(out.rows(), out.cols()).view(), a.halves());
                product(sum, Factor::plain(left), Factor::transposed(b[0].columns(part(b[0]))), &[]);
                product(out, Factor::plain(right), Factor::transposed(b[1].columns(part(b[1]))), &[sum]);
            }
        }
    }
}
