//! From the heads' result columns on each rank to the report of a pass, and to each example's scores.

use std::collections::BTreeMap;

use shardwright_plan::Column::{self, *};
use shardwright_plan::task::Rule;

use crate::base::bytes::floats;
use crate::device::cpu::formula::{Machine, RUN};
use crate::execute::executor::Fetch;
use crate::execute::pack::{Objective, Packing, Target, Totals};
use crate::execute::ranks::Ranks;
use crate::{Example, Result};
use crate::{Notice, Pass, Scores};

/// The words of the columns that one rank fetched.
pub(super) struct Readings(Vec<(Fetch, BTreeMap<Column, Vec<f32>>)>);

/// A head's sums over its targets that count: the weighted loss, the hits, the divergence, and then the loss's metrics.
const OWN_SUMS: usize = 3;

fn metric_names<'a>(packing: &'a Packing) -> &'a [String] {
    packing.task.loss.as_ref().map_or(&[], |loss| &loss.metrics)
}

/// What a pass must fetch.
pub(super) fn columns(packing: &Packing) -> &'static [Column] {
    match (packing.objective, packing.task.rule) {
        (Objective::Score, _) => &[LogProb, Entropy, TopIds, TopLogProbs],
        (Objective::Loss | Objective::Upstream(_), Rule::CrossEntropy) => &[Loss, Correct],
        _ => &[Loss, Correct, LogProb, Entropy, Divergence],
    }
}

impl Readings {
    pub(super) fn new(fetches: Vec<Fetch>, fetched: &[Vec<u8>]) -> Self {
        let mut fetched = fetched.iter().map(|bytes| floats(bytes).collect());
        let read = |fetch: Fetch| {
            let columns = fetch.columns.iter().copied().zip(&mut fetched).collect();
            (fetch, columns)
        };
        Readings(fetches.into_iter().map(read).collect())
    }

    fn sums(&self, packing: &Packing) -> Vec<u8> {
        let width = OWN_SUMS + metric_names(packing).len();
        let mut sums = vec![0.0; width * packing.task.heads()];
        for (Fetch { depth, targets, .. }, columns) in
            self.0.iter().filter(|(_, columns)| columns.contains_key(&Loss))
        {
            let [loss, correct, score, entropy, divergence] = [Loss, Correct, LogProb, Entropy, Divergence]
                .map(|column| columns.get(&column))
                .map(|values| move |at: usize| values.map_or(0.0, |values| f64::from(values[at])));
            let (own, metrics) = sums[depth * width..][..width].split_at_mut(OWN_SUMS);
            let counted: Vec<_> =
                targets.iter().enumerate().filter_map(|(at, target)| Some((at, target.weight?))).collect();
            for &(at, weight) in &counted {
                let terms = [f64::from(weight) * loss(at), correct(at), divergence(at)];
                own.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
            let Some(loss) = packing.task.loss.as_ref().filter(|_| *depth == 0) else { continue };
            let mut machine = Machine::new(&loss.formula);
            for run in counted.chunks(RUN) {
                machine.run(run.len(), |input, out| {
                    for (out, &(at, _)) in out.iter_mut().zip(run) {
                        *out = match input {
                            0 => score(at) as f32,
                            1 => entropy(at) as f32,
                            _ => packing.input(&targets[at], input - 2),
                        };
                    }
                });
                for (metric, sum) in metrics.iter_mut().enumerate() {
                    *sum += machine.output(metric).iter().copied().map(f64::from).sum::<f64>();
                }
            }
        }
        bytemuck::cast_slice::<f64, _>(&sums).to_vec()
    }

    /// For each target of the trunk's head: its example, its index, and its entries of each of `wanted`.
    fn records(&self, rule: Rule, wanted: &[Column]) -> Vec<u8> {
        let mut words = Vec::new();
        for (fetch, columns) in
            self.0.iter().filter(|(fetch, columns)| fetch.depth == 0 && columns.contains_key(&wanted[0]))
        {
            for (at, &Target { example, index, .. }) in fetch.targets.iter().enumerate() {
                words.extend([example, index]);
                for column in wanted {
                    let width = rule.width(*column) as usize;
                    words.extend(columns[column][at * width..][..width].iter().map(|value| value.to_bits()));
                }
            }
        }
        bytemuck::cast_slice(&words).to_vec()
    }
}

pub(super) fn pass(ranks: &Ranks, packing: &Packing, readings: &[Readings]) -> Result<Pass> {
    let numbers =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word)).collect::<Vec<_>>();
    let total =
        ranks.combine("the loss", readings.iter().map(|own| own.sums(packing)).collect(), |parts| {
            let add = |sums: Vec<f64>, terms: Vec<f64>| {
                sums.iter().zip(terms).map(|(sum, term)| sum + term).collect()
            };
            bytemuck::cast_slice(&parts.iter().map(|part| numbers(part)).reduce(add).unwrap_or_default())
                .to_vec()
        })?;
    let total = numbers(&total);
    let means =
        total.chunks(OWN_SUMS + metric_names(packing).len()).zip(&packing.totals).map(|(sums, totals)| {
            let mut means: Vec<_> = sums.iter().map(|sum| sum / totals.targets.max(1) as f64).collect();
            means[0] = sums[0] / totals.denominator();
            means
        });
    let means: Vec<_> = means.collect();

    let [mut loss, accuracy, kl] = [0, 1, 2].map(|at| means[0][at]);
    if matches!(packing.objective, Objective::Upstream(_)) {
        loss = 0.0;
    }
    let mut metrics: BTreeMap<_, _> =
        metric_names(packing).iter().cloned().zip(means[0][OWN_SUMS..].iter().copied()).collect();
    metrics.extend(matches!(packing.task.rule, Rule::Distill { .. }).then(|| ("kl".to_string(), kl)));
    if let Some(mtp) = packing.task.mtp {
        for (at, name) in ["mtp_loss", "mtp_accuracy"].into_iter().enumerate() {
            let each = means[1..].iter().map(|means| means[at]);
            metrics.insert(name.into(), each.clone().sum::<f64>() / f64::from(mtp.depth.max(1)));
            metrics.extend(each.enumerate().map(|(module, value)| (format!("{name}_{module}"), value)));
        }
        loss += mtp.weight * metrics["mtp_loss"];
    }
    let notices = packing.totals.iter().all(|totals| totals.targets == 0).then_some(Notice::NoTargets);
    let Totals { tokens, targets, count } = packing.totals[0];
    Ok(Pass { loss, accuracy, tokens, targets, count, metrics, notices: notices.into_iter().collect() })
}

/// Of a pass in which every token after the first was a target.
pub(super) fn scores(
    ranks: &Ranks,
    rule: Rule,
    examples: &[Example],
    readings: &[Readings],
) -> Result<Vec<Scores>> {
    let (has_entropy, top_k) = (
        rule.temperature().is_some(),
        if let Rule::LogProb { top_k, .. } = rule { top_k as usize } else { 0 },
    );
    let blank = |example: &Example| Scores {
        scores: vec![f32::NAN; example.places()],
        entropy: has_entropy.then(|| vec![f32::NAN; example.places()]),
        top: (top_k > 0).then(|| vec![Vec::new(); example.places()]),
    };
    let mut all: Vec<_> = examples.iter().map(blank).collect();
    let mut gather = |wanted: &[Column], take: &dyn Fn(&mut Scores, usize, &[f32])| {
        let parts = readings.iter().map(|own| own.records(rule, wanted)).collect();
        let bytes = ranks.combine("the scores", parts, |parts| {
            parts.iter().map(|part| &part[..]).collect::<Vec<_>>().concat()
        })?;
        let width = 2 + wanted.iter().map(|&column| rule.width(column) as usize).sum::<usize>();
        for record in bytes.chunks(4 * width).map(|record| floats(record).collect::<Vec<_>>()) {
            take(&mut all[record[0].to_bits() as usize], record[1].to_bits() as usize, &record[2..]);
        }
        Ok::<_, crate::Error>(())
    };
    gather(&[LogProb, Entropy][..1 + usize::from(has_entropy)], &|scores, index, values| {
        scores.scores[index] = values[0];
        scores.entropy.iter_mut().for_each(|entropy| entropy[index] = values[1]);
    })?;
    if top_k > 0 {
        gather(&[TopIds, TopLogProbs], &|scores, index, values| {
            let Some(top) = scores.top.as_mut().map(|top| &mut top[index]) else { return };
            let found = values[..top_k].iter().map(|id| id.to_bits()).zip(values[top_k..].iter().copied());
            top.extend(found.filter(|&(id, _)| id != u32::MAX));
            top.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            top.truncate(top_k);
        })?;
    }
    Ok(all)
}
