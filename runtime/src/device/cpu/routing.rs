//! A mixture's router, a token at a time.

use rayon::prelude::*;
use shardwright_plan::op::{RouterRule, Routing};

use super::Checked;
use super::attention::documents;
use super::formula::Machine;
use super::memory::View;
use super::sums::rows_of;

fn row(view: View, at: usize) -> Vec<f32> {
    let mut values = vec![0.0; view.cols()];
    view.load(if view.rows() == 1 { 0 } else { at }, 0, &mut values);
    values
}

/// Stores a row, with `padding` after `values`.
fn put(view: View, at: usize, values: impl IntoIterator<Item = f32>, padding: f32) {
    let values: Vec<_> = values.into_iter().chain(std::iter::repeat(padding)).take(view.cols()).collect();
    view.store(at, 0, &values);
}

/// The experts that a token chose. Anything that is not an expert's index is none.
pub fn chosen(choices: View, token: usize, experts: u64) -> impl Iterator<Item = (usize, usize)> {
    let valid = move |(at, choice): (usize, f32)| {
        (0.0..experts as f32).contains(&choice).then_some((at, choice as usize))
    };
    row(choices, token).into_iter().enumerate().filter_map(valid)
}

/// One token's softmax over the experts, and its scores.
struct Scores {
    /// Of scores that are not the softmax.
    slopes: Option<Vec<f32>>,
    lse: f32,
    softmax: Vec<f32>,
    scores: Vec<f32>,
}

impl Scores {
    fn of(rule: &RouterRule, logits: View, token: usize) -> Self {
        Self::of_row(rule, &row(logits, token))
    }

    fn of_row(rule: &RouterRule, logits: &[f32]) -> Self {
        let logits = &logits[..rule.experts as usize];
        let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let powers: Vec<_> = logits.iter().map(|logit| libm::expf(logit - top)).collect();
        let total: f32 = powers.iter().sum();
        let softmax: Vec<_> = powers.iter().map(|power| power / total).collect();
        let Some(formula) = &rule.scores else {
            return Scores { slopes: None, lse: top + libm::logf(total), scores: softmax.clone(), softmax };
        };
        let (mut scores, mut slopes) = (logits.to_vec(), Vec::new());
        Machine::new(formula).transform(&mut scores, &mut slopes);
        Scores { slopes: Some(slopes), lse: top + libm::logf(total), softmax, scores }
    }

    /// From the scores' gradient to the logits'.
    fn backward(&self, dscores: &[f32]) -> Vec<f32> {
        if let Some(slopes) = &self.slopes {
            return slopes.iter().zip(dscores).map(|(slope, dscore)| slope * dscore).collect();
        }
        let terms = || self.scores.iter().zip(dscores);
        let mean: f32 = terms().map(|(score, dscore)| score * dscore).sum();
        terms().map(|(s, ds)| s * (ds - mean)).collect()
    }

    /// The sum of the scores, and the mean of `load` under them.
    fn weigh(&self, load: &[f32]) -> (f32, f32) {
        let total = self.scores.iter().sum::<f32>() + 1e-20;
        (total, self.scores.iter().zip(load).map(|(score, load)| score * load).sum::<f32>() / total)
    }
}

/// Closes and returns the largest of the open keys; of equals, the first. Some key is taken even if all are NaN.
fn take_best(keys: &[f32], open: &mut [bool]) -> usize {
    let best = (0..keys.len())
        .filter(|&at| open[at])
        .reduce(|best, at| if keys[at] > keys[best] { at } else { best });
    let best = best.expect("the verifier leaves enough to choose from");
    open[best] = false;
    best
}

fn choose(rule: &RouterRule, keys: &[f32]) -> Vec<usize> {
    let mut open = vec![rule.groups.is_none(); keys.len()];
    if let Some(groups) = rule.groups {
        let size = keys.len() / groups.count as usize;
        let score = |group: &[f32]| {
            let mut open = vec![true; size];
            (0..=usize::from(groups.top_two)).map(|_| group[take_best(group, &mut open)]).sum::<f32>()
        };
        let (scores, mut left) =
            (keys.chunks(size).map(score).collect::<Vec<_>>(), vec![true; groups.count as usize]);
        (0..groups.top).for_each(|_| open[take_best(&scores, &mut left) * size..][..size].fill(true));
    }
    (0..rule.top_k).map(|_| take_best(keys, &mut open)).collect()
}

fn replayed(rule: &RouterRule, [routing, first]: [View; 2], token: usize) -> Option<Vec<usize>> {
    let top_k = rule.top_k as usize;
    let given = routing.words(token).skip((first.get(0, 0) as usize).min(routing.cols() - top_k)).take(top_k);
    given.map(|expert| (u64::from(expert) < rule.experts).then_some(expert as usize)).collect()
}

fn divisor(rule: &RouterRule, chosen_scores: impl Iterator<Item = f32>) -> f32 {
    if rule.normalize { chosen_scores.sum::<f32>() + 1e-20 } else { 1.0 }
}

fn weights_of(rule: &RouterRule, scores: &[f32], chosen: &[usize]) -> Vec<f32> {
    let divisor = divisor(rule, chosen.iter().map(|&expert| scores[expert]));
    chosen.iter().map(|&expert| rule.scale * scores[expert] / divisor).collect()
}

/// Those that `Routing::Route` gives a token which has chosen these experts.
pub fn route_weights(rule: &RouterRule, logits: &[f32], chosen: &[usize]) -> Vec<f32> {
    weights_of(rule, &Scores::of_row(rule, logits).scores, chosen)
}

pub fn routing(op: &Routing<View>) -> Checked {
    match *op {
        Routing::Route { ref rule, logits, balance, replay, live, choices, weights } => rows_of(logits)
            .for_each(|token| {
                let scores = Scores::of(rule, logits, token).scores;
                let mut keys = scores.clone();
                keys.iter_mut()
                    .zip(balance.into_iter().flat_map(|balance| row(balance, 0)))
                    .for_each(|(key, bias)| *key += bias);
                let chosen = match live.get(token, 0) > 0.0 {
                    true => replay
                        .and_then(|replay| replayed(rule, replay, token))
                        .unwrap_or_else(|| choose(rule, &keys)),
                    false => Vec::new(),
                };
                put(choices, token, chosen.iter().map(|&expert| expert as f32), -1.0);
                put(weights, token, weights_of(rule, &scores, &chosen), 0.0);
            }),
        Routing::RouteGrad { ref rule, logits, choices, dweights, dlogits } => {
            rows_of(logits).for_each(|token| {
                let (scores, dweights) = (Scores::of(rule, logits, token), row(dweights, token));
                let (chosen, s) = (chosen(choices, token, rule.experts).collect::<Vec<_>>(), &scores.scores);
                let divisor = divisor(rule, chosen.iter().map(|&(_, expert)| s[expert]));
                let mean = chosen.iter().map(|&(at, expert)| dweights[at] * s[expert]).sum::<f32>() / divisor;
                let mut dscores = vec![0.0; s.len()];
                for (at, expert) in chosen {
                    dscores[expert] =
                        rule.scale * (dweights[at] - if rule.normalize { mean } else { 0.0 }) / divisor;
                }
                put(dlogits, token, scores.backward(&dscores), 0.0);
            })
        }
        Routing::DocumentLoad { ref rule, choices, positions, out, .. } => {
            documents(positions)?.into_par_iter().for_each(|tokens| {
                let mut load = vec![0.0; out.cols()];
                tokens
                    .clone()
                    .flat_map(|token| chosen(choices, token, rule.experts))
                    .for_each(|(_, expert)| load[expert] += 1.0);
                let total = load.iter().sum::<f32>().max(1.0);
                load.iter_mut().for_each(|count| *count = *count * rule.experts as f32 / total);
                tokens.for_each(|token| out.store(token, 0, &load));
            })
        }
        Routing::Loss { ref rule, logits, choices, live, load, out } => rows_of(logits).for_each(|token| {
            let (scores, mut counts) = (Scores::of(rule, logits, token), vec![0.0; logits.cols()]);
            chosen(choices, token, rule.experts).for_each(|(_, expert)| counts[expert] = 1.0);
            let mean = load.map_or(0.0, |load| scores.weigh(&row(load, token)).1);
            counts.push(live.get(token, 0) * (rule.aux_loss * mean + rule.z_loss * scores.lse * scores.lse));
            put(out, token, counts, 0.0);
        }),
        Routing::LossGrad { ref rule, logits, live, load, dlogits } => rows_of(logits).for_each(|token| {
            let scores = Scores::of(rule, logits, token);
            let load = load.map_or(vec![0.0; logits.cols()], |load| row(load, token));
            let ((total, mean), live) = (scores.weigh(&load), live.get(token, 0));
            let dscores: Vec<_> = load.iter().map(|load| rule.aux_loss * (load - mean) / total).collect();
            let terms = scores.backward(&dscores).into_iter().zip(&scores.softmax);
            put(dlogits, token, terms.map(|(aux, p)| live * (aux + 2.0 * rule.z_loss * scores.lse * p)), 0.0);
        }),
        Routing::Spread { ref rule, gradient, choices, narrow, wide } => rows_of(wide).for_each(|token| {
            let (from, to) = if gradient { (wide, narrow) } else { (narrow, wide) };
            let (given, mut values) = (row(from, token), vec![0.0; to.cols()]);
            for (at, expert) in chosen(choices, token, rule.experts) {
                if gradient { values[at] = given[expert] } else { values[expert] += given[at] }
            }
            to.store(token, 0, &values);
        }),
    }
    Ok(())
}
