//! The causal convolution and its gradients, over strips of channels.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::op::Convolve;

use super::formula::Machine;
use super::memory::{View, piece};

const STRIP: usize = 32;

pub fn convolve(op: &Convolve<View>) {
    let channels = op.x.cols();
    (0..channels.div_ceil(STRIP)).into_par_iter().for_each(|at| strip(op, piece(at, STRIP, channels)));
}

fn strip(op: &Convolve<View>, channels: Range<usize>) {
    let (tokens, taps, width) = (op.x.rows(), op.weight.cols(), channels.len());
    let read = |all: View| {
        let mut values = vec![0.0; tokens * width];
        values.chunks_mut(width).enumerate().for_each(|(token, row)| all.load(token, channels.start, row));
        values
    };
    let x = read(op.x);
    let weights: Vec<_> =
        (0..taps * width).map(|at| op.weight.get(channels.start + at % width, at / width)).collect();
    // For each product: where its result, its input and its weight start.
    let products = || {
        (0..tokens).flat_map(move |token| {
            let reach = op.positions.index(token).min(token).min(taps - 1);
            (0..=reach).rev().map(move |back| [token, token - back, taps - 1 - back].map(|row| row * width))
        })
    };
    let add = |sum: &mut [f32], a: &[f32], b: &[f32]| {
        sum[..width].iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    };
    let (mut out, mut slopes) = (vec![0.0; x.len()], Vec::new());
    op.bias.inspect(|bias| out.chunks_mut(width).for_each(|row| bias.load(0, channels.start, row)));
    products().for_each(|[to, from, tap]| add(&mut out[to..], &x[from..], &weights[tap..]));
    Machine::new(&op.activation).transform(&mut out, &mut slopes);
    if let Some(dy) = op.dy {
        let dsums: Vec<_> = read(dy).iter().zip(slopes).map(|(dy, slope)| dy * slope).collect();
        out.fill(0.0);
        products().for_each(|[to, from, tap]| add(&mut out[from..], &dsums[to..], &weights[tap..]));
        for (at, dbias) in op.dbias.into_iter().flat_map(|dbias| (0..width).map(move |at| (at, dbias))) {
            let (channel, term) = (channels.start + at, dsums[at..].iter().step_by(width).sum::<f32>());
            dbias.store(0, channel, &[dbias.get(0, channel) + term]);
        }
        if let Some(dweight) = op.dweight {
            let mut terms = vec![0.0; weights.len()];
            products().for_each(|[to, from, tap]| add(&mut terms[tap..], &dsums[to..], &x[from..]));
            for (at, term) in terms.into_iter().enumerate() {
                let (channel, tap) = (channels.start + at % width, at / width);
                dweight.store(channel, tap, &[dweight.get(channel, tap) + term]);
            }
        }
    }
    out.chunks(width).enumerate().for_each(|(token, row)| op.out.store(token, channels.start, row));
}
