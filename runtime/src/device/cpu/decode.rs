//! The ops of generation.

use std::ops::Range;

use rayon::prelude::*;
use shardwright_plan::op::{AttentionShape, Decode, Delta, Draw, Norm, PAGE, RunPlace};

use super::formula::Machine;
use super::math::{add_to, combine, dot, exp, max, sum, tanh, update};
use super::matmul::{Factor, product};
use super::memory::View;
use super::tile::Tile;
use super::{Checked, formula, norm};
use crate::base::random::Key;

fn words<const N: usize>(of: View, row: usize) -> [u32; N] {
    std::array::from_fn(|col| of.get(row, col).to_bits())
}

fn read(of: View, row: usize, cols: Range<usize>) -> Vec<f32> {
    let mut values = vec![0.0; cols.len()];
    of.load(row, cols.start, &mut values);
    values
}

fn head(index: usize, width: usize) -> Range<usize> {
    index * width..(index + 1) * width
}

/// The places of one sequence, its row of `cache`, and the row that it starts from.
struct Run {
    places: Range<usize>,
    sequence: usize,
    source: Option<usize>,
}

impl Run {
    fn all(places: View) -> Vec<Run> {
        let run = |at| {
            let RunPlace { sequence, source, length, .. } = RunPlace::of(words(places, at));
            let (sequence, source) = (sequence? as usize, source.map(|row| row as usize));
            (length > 0).then_some(Run { places: at..at + length as usize, sequence, source })
        };
        (0..places.rows()).filter_map(run).collect()
    }

    fn state(&self, cache: View, cols: Range<usize>) -> Vec<f32> {
        self.source.map_or_else(|| vec![0.0; cols.len()], |row| read(cache, row, cols.clone()))
    }
}

pub fn decode(op: &Decode<View>) -> Checked {
    match *op {
        Decode::Rotate { ref q, ref k } => norm::rope(q).and(norm::rope(k))?,
        Decode::SplitNorm { kind, eps, x, weight, bias, out } => {
            let (mut whole, [rounded, rest]) = (Tile::default(), out.halves());
            let out = whole.shape(x.rows(), x.cols()).view();
            norm::norm(&Norm { kind, eps, x, weight, bias, addend: None, gate: None, out });
            whole.store(rounded);
            combine(&mut whole, &Tile::of(rounded), |whole, rounded| whole - rounded);
            whole.store(rest);
        }
        Decode::SplitProduct { x, weight, bias, out, ref activated } => {
            let [mut whole, rest] = x.halves().map(Tile::of);
            add_to(&mut whole, &rest);
            product(out, Factor::plain(whole.view()), Factor::transposed(weight), bias.as_slice());
            activated.iter().for_each(|(own, activated)| formula::plain(own, &out.halves(), &[*activated]));
        }
        Decode::Attention { shape, places, reach, pages, q, k, v, sinks, cache, out } => {
            out.zero();
            Paged { places, pages, cache }.attend(&shape, reach, [q, k, v], sinks, out);
        }
        Decode::Convolve { ref activation, places, x, weight, bias, cache, out } => {
            out.zero();
            let (cols, taps) = (x.cols(), weight.cols());
            let weights = read(weight.flat(), 0, 0..cols * taps);
            Run::all(places).into_par_iter().for_each(|run| {
                let (mut inputs, mut machine) = (run.state(cache, 0..cols * taps), Machine::new(activation));
                for place in run.places.clone() {
                    inputs.drain(..cols);
                    inputs.extend(read(x, place, 0..cols));
                    let mut sums = bias.map_or(vec![0.0; cols], |bias| read(bias, 0, 0..cols));
                    for (tap, inputs) in inputs.chunks(cols).enumerate() {
                        let terms = inputs.iter().zip(weights[tap..].iter().step_by(taps));
                        sums.iter_mut().zip(terms).for_each(|(sum, (input, weight))| *sum += input * weight);
                    }
                    machine.transform(&mut sums, &mut Vec::new());
                    out.store(place, 0, &sums);
                }
                cache.store(run.sequence, 0, &inputs);
            });
        }
        Decode::Delta { key_dim, corrects, places, q, k, v, decay, beta, cache, out } => {
            out.zero();
            let (runs, heads, key_dim) = (Run::all(places), beta.cols(), key_dim as usize);
            let (value_dim, group) = (v.cols() / heads, heads / (k.cols() / key_dim));
            (0..runs.len() * heads).into_par_iter().for_each(|task| {
                let (run, index) = (&runs[task / heads], task % heads);
                let own = head(index, value_dim * key_dim);
                let mut state = run.state(cache, own.clone());
                for place in run.places.clone() {
                    let [query, key] = [(q, key_dim as f32), (k, 1.0)].map(|(x, more)| {
                        let mut x = read(x, place, head(index / group, key_dim));
                        let length = if corrects { ((dot(&x, &x) + Delta::EPS) * more).sqrt() } else { 1.0 };
                        update(&mut x, |x| x / length);
                        x
                    });
                    let (kept, strength) = (decay.get(place, index).exp(), beta.get(place, index));
                    update(&mut state, |x| x * kept);
                    let mut values = read(v, place, head(index, value_dim));
                    for (row, value) in state.chunks_mut(key_dim).zip(&mut values) {
                        let change = strength * (*value - if corrects { dot(row, &key) } else { 0.0 });
                        combine(row, &key, |x, key| x + change * key);
                        *value = dot(row, &query);
                    }
                    out.store(place, index * value_dim, &values);
                }
                cache.store(run.sequence, own.start, &state);
            });
        }
        Decode::Absorb { heads, key_rows, values, x, weight, adapter, out } => {
            let (heads, key_rows) = (heads as usize, key_rows as usize);
            (0..heads).into_par_iter().for_each(|index| {
                let whole = |row| {
                    [weight]
                        .into_iter()
                        .chain(adapter)
                        .flat_map(|own| read(own, row, 0..own.cols()))
                        .collect()
                };
                let rows = head(index, weight.rows() / heads);
                let rows =
                    if values { rows.start + key_rows..rows.end } else { rows.start..rows.start + key_rows };
                let rows: Vec<Vec<f32>> = rows.map(whole).collect();
                for place in 0..x.rows() {
                    let given = read(x, place, head(index, x.cols() / heads));
                    let result = if values {
                        rows.iter().map(|row| dot(row, &given)).collect()
                    } else {
                        let mut sums = vec![0.0; rows[0].len()];
                        rows.iter()
                            .zip(&given)
                            .for_each(|(row, x)| combine(&mut sums, row, |sum, own| sum + x * own));
                        [&given[key_rows..], &sums].concat()
                    };
                    out.store(place, index * result.len(), &result);
                }
            });
        }
        Decode::Sample { vocab, temperature, ref transform, draws, logits, out } => {
            (0..out.rows()).into_par_iter().for_each(|place| {
                let (draw, mut result) = (Draw::of(words(draws, place)), [0.0; 2]);
                if draw != Draw::None {
                    let mut z = whole(logits, vocab, place, out.rows());
                    if let Some(formula) = transform {
                        Machine::new(formula).transform(&mut z, &mut Vec::new());
                        let rows = (place..).step_by(out.rows());
                        rows.zip(z.chunks(logits.cols())).for_each(|(row, part)| logits.store(row, 0, part));
                    }
                    result = sample(draw, &z, temperature);
                }
                out.store(place, 0, &result);
            });
        }
        Decode::Top { vocab, temperature, counts, logits, out } => {
            (0..out.rows()).into_par_iter().for_each(|place| {
                let mut result = match words(counts, place) {
                    [0] => Vec::new(),
                    [count] => {
                        likeliest(&whole(logits, vocab, place, out.rows()), count as usize, temperature)
                    }
                };
                result.resize(out.cols(), 0.0);
                out.store(place, 0, &result);
            });
        }
    }
    Ok(())
}

struct Paged<'a> {
    places: View<'a>,
    pages: View<'a>,
    cache: View<'a>,
}

impl Paged<'_> {
    /// The rows of a place's own token, and of those before it, backwards. None for an idle place.
    fn rows(&self, place: usize) -> impl Iterator<Item = usize> {
        let RunPlace { sequence, position, .. } = RunPlace::of(words(self.places, place));
        let (positions, page) = (0..sequence.map_or(0, |_| position as usize + 1), PAGE as usize);
        let first =
            move |at| self.pages.get(sequence.unwrap_or(0) as usize, at / page).to_bits() as usize * page;
        positions.rev().map(move |at| first(at) + at % page)
    }

    fn attend(
        &self,
        shape: &AttentionShape,
        reach: View,
        [q, k, v]: [View; 3],
        sinks: Option<View>,
        out: View,
    ) {
        let (kv_heads, key_dim) = (shape.kv_heads as usize, shape.head_dim as usize);
        let (group, value_dim) = (shape.heads as usize / kv_heads, v.cols() / kv_heads);
        for (place, row) in (0..v.rows()).filter_map(|place| Some((place, self.rows(place).next()?))) {
            let both = [read(k, place, 0..k.cols()), read(v, place, 0..v.cols())].concat();
            self.cache.store(row, 0, &both[..self.cache.cols()]);
        }
        (0..v.rows() * kv_heads).into_par_iter().for_each(|task| {
            let (place, kv) = (task / kv_heads, task % kv_heads);
            let seen =
                (reach.index(place) + 1).min(shape.window.map_or(usize::MAX, |window| window as usize));
            let rows: Vec<_> = self.rows(place).take(seen).collect();
            let [keys, values] =
                [(0, key_dim), (self.cache.cols() - v.cols(), value_dim)].map(|(first, width)| {
                    let mut all = vec![0.0; rows.len() * width];
                    all.chunks_mut(width)
                        .zip(&rows)
                        .for_each(|(to, &row)| self.cache.load(row, first + kv * width, to));
                    all
                });
            for index in head(kv, group).filter(|_| !rows.is_empty()) {
                let query = read(q, place, head(index, key_dim));
                let mut scores: Vec<_> =
                    keys.chunks(key_dim).map(|key| shape.scale * dot(&query, key)).collect();
                shape.cap.inspect(|&cap| update(&mut scores, |score| cap * tanh(score / cap)));
                scores.extend(sinks.map(|sinks| sinks.get(place, index)));
                let (most, mut result) = (max(&scores), vec![0.0; value_dim]);
                update(&mut scores, |score| exp(score - most));
                for (value, weight) in values.chunks(value_dim).zip(&scores) {
                    combine(&mut result, value, |sum, value| sum + weight * value);
                }
                let total = sum(&scores);
                update(&mut result, |sum| sum / total);
                out.store(place, index * value_dim, &result);
            }
        });
    }
}

/// A place's logits, from all parts of the vocabulary.
fn whole(logits: View, vocab: u64, place: usize, places: usize) -> Vec<f32> {
    let parts = (place..logits.rows()).step_by(places);
    parts.flat_map(|row| read(logits, row, 0..logits.cols())).take(vocab as usize).collect()
}

fn weights(z: &[f32], temperature: f32) -> Vec<f32> {
    let (mut weights, most) = (z.to_vec(), max(z));
    update(&mut weights, |z| exp((z - most) / temperature));
    weights
}

/// From a token to itself and its log-probability.
fn scorer(z: &[f32], temperature: f32) -> impl Fn(usize) -> [f32; 2] {
    let (most, total) = (max(z), sum(&weights(z, temperature)).ln());
    move |token| [token as f32, (z[token] - most) / temperature - total]
}

fn sample(draw: Draw, z: &[f32], scoring: f32) -> [f32; 2] {
    let most = max(z);
    scorer(z, scoring)(match draw {
        Draw::Random { temperature, top_k, top_p, key } if temperature > 0.0 => {
            race(&weights(z, temperature), top_k as usize, top_p, Key::of_bits(key))
        }
        Draw::Given(token) => token as usize,
        Draw::Random { .. } | Draw::None => z.iter().position(|&z| z == most).unwrap_or(0),
    })
}

fn likeliest(z: &[f32], count: usize, temperature: f32) -> Vec<f32> {
    let (mut tokens, count) = (Vec::from_iter(0..z.len()), count.min(z.len()));
    let order = |&a: &usize, &b: &usize| z[b].total_cmp(&z[a]).then(a.cmp(&b));
    tokens.select_nth_unstable_by(count - 1, order);
    tokens[..count].sort_unstable_by(order);
    tokens[..count].iter().copied().flat_map(scorer(z, temperature)).collect()
}

fn race(weights: &[f32], top_k: usize, top_p: f32, key: Key) -> usize {
    let held = |least: f32, counts: bool| {
        let mut kept = weights.to_vec();
        update(&mut kept, |own| f32::from(own >= least) * if counts { 1.0 } else { own });
        sum(&kept)
    };
    // The greatest bound that leaves enough, a bit at a time. No weight is above 1.
    let bound = |enough: f32, counts| {
        let raise = |bits: u32, bit: u32| {
            Some(bits | 1u32 << bit)
                .filter(|&more| held(f32::from_bits(more), counts) >= enough)
                .unwrap_or(bits)
        };
        f32::from_bits((0..30).rev().fold(0, raise))
    };
    let mut least = if top_k < weights.len() { bound(top_k as f32, true) } else { 0.0 };
    if top_p < 1.0 {
        least = least.max(bound((top_p * held(least, false)).max(1.0), false));
    }
    let mut best = (0.0, 0);
    for (token, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight >= least) {
        let u = (((key.bits(token as u64) >> 32) as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down());
        // The logarithm is above `u`, so most tokens lose without it.
        if weight > best.0 * u {
            let score = weight / -libm::log1pf(-u);
            best = if score > best.0 { (score, token) } else { best };
        }
    }
    best.1
}
