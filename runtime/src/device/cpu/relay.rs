//! The margins of a rank's runs of tokens, and the states that pass from run to run.

use shardwright_plan::op::{Fill, Frame, Relay};

use super::elementwise::copy;
use super::math::{add_to, update};
use super::matmul::{Factor, product};
use super::memory::View;
use super::tile::Tile;

pub fn frame(op: &Frame<View>) {
    let (runs, margin, heads) = (op.runs as usize, op.margin as usize, op.heads as usize);
    let (rows, width) = (op.whole.rows() / runs, op.whole.cols() / heads);
    if !op.splits {
        op.whole.zero();
    }
    for (run, head) in (0..runs).flat_map(|run| (0..heads).map(move |head| (run, head))) {
        let whole = op.whole.block(run * rows..(run + 1) * rows, head * width..(head + 1) * width);
        for at in (0..margin).filter(|_| !op.splits) {
            match op.fill {
                Fill::Zeros => {}
                Fill::Ones => whole.store(at, 0, &vec![1.0; width]),
                Fill::Diagonal { after, value } => {
                    whole.store(if after { rows - margin + at } else { at }, width - margin + at, &[value])
                }
            }
        }
        for (part, place) in op.parts.iter().zip([0..margin, margin..rows - margin, rows - margin..rows]) {
            let Some(part) = part else { continue };
            let (count, cols) = (place.len(), part.cols() / heads);
            let own = part.block(run * count..(run + 1) * count, head * cols..(head + 1) * cols);
            let within = whole.block(place, 0..cols);
            if op.splits { copy(within, own) } else { copy(own, within) }
        }
    }
}

pub fn relay(op: &Relay<View>, rank: u32) {
    let (key, heads, order, runs) =
        (op.key_dim as usize, op.heads as usize, op.ring().order(), op.ring().runs());
    let value = op.ends.cols() / heads - key;
    for (run, head) in (0..runs).flat_map(|run| (0..heads).map(move |head| (run, head))) {
        let of = |all, run| block(all, run as usize * key..(run as usize + 1) * key, head, heads);
        let ends = |run| [0..value, value..value + key].map(|cols| of(op.ends, run).columns(cols));
        let own = op.ranks.index(rank) * runs + run;
        let others = |run: &&u32| **run != own;
        let (out, [mut state, mut next]) = (of(op.out, run), <[Tile; 2]>::default());
        state.shape(key, value).fill(0.0);
        let Some(gradients) = op.gradients else {
            for [added, matrix] in order.iter().take_while(others).map(|&run| ends(run)) {
                product(
                    next.shape(key, value).view(),
                    Factor::plain(matrix),
                    Factor::plain(state.view()),
                    &[added],
                );
                update(&mut next, |x| op.scale * x);
                std::mem::swap(&mut state, &mut next);
            }
            state.store(out);
            continue;
        };
        // `state` is the gradient of a run's `E`.
        for &later in order.iter().rev().take_while(others) {
            product(
                next.shape(key, value).view(),
                Factor::transposed(ends(later)[1]),
                Factor::plain(state.view()),
                &[],
            );
            add_to(&mut next, &Tile::of(of(gradients.dstates, later)));
            update(&mut next, |x| op.scale * x);
            std::mem::swap(&mut state, &mut next);
        }
        let [of_added, of_matrix] = [0..value, value..value + key].map(|cols| out.columns(cols));
        state.store(of_added);
        product(
            of_matrix,
            Factor::plain(state.load(of_added).view()),
            Factor::transposed(of(gradients.states, run)),
            &[],
        );
    }
}

fn block(all: View, rows: std::ops::Range<usize>, head: usize, heads: usize) -> View {
    let width = all.cols() / heads;
    all.block(rows, head * width..(head + 1) * width)
}
