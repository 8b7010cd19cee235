//! From the heads' result columns on each rank to the report of a pass, and to each example's scores.

use std::collections::BTreeMap;

use shardwright_plan::Column::{self, *};
use shardwright_plan::task::{Policy, Rule};

use super::{Notice, Pass, Scores};
use crate::executor::{Fetch, floats};
use crate::pack::{Objective, Packing, Target, Totals};
use crate::ranks::Ranks;
use crate::{Example, Result};

/// The words of the columns that one rank fetched.
pub(super) struct Readings(Vec<(Fetch, BTreeMap<Column, Vec<f32>>)>);

/// Of a head's targets that count: the weighted loss, the hits, the clipped ones, the divergence and the entropy.
type Sums = [f64; 5];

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
        let mut sums = vec![Sums::default(); packing.task.heads()];
        for (Fetch { depth, targets, .. }, columns) in
            self.0.iter().filter(|(_, columns)| columns.contains_key(&Loss))
        {
            let [loss, correct, score, entropy, divergence] = [Loss, Correct, LogProb, Entropy, Divergence]
                .map(|column| columns.get(&column))
                .map(|values| move |at: usize| values.map_or(0.0, |values| values[at]));
            for (at, target) in targets.iter().enumerate() {
                let Some(weight) = target.weight else { continue };
                let (clipped, divergence) = match packing.task.rule {
                    Rule::Policy(policy) if *depth == 0 => {
                        let inputs @ [old, _, reference, _] = packing.inputs(target);
                        let other = if policy.kl == 0.0 { old } else { reference };
                        (policy.term(score(at), inputs).clipped, Policy::divergence(other - score(at)))
                    }
                    Rule::Value(Some(regression)) => {
                        (regression.term(score(at), packing.inputs(target)).clipped, 0.0)
                    }
                    _ => (false, divergence(at)),
                };
                let mut terms =
                    [loss(at), correct(at), clipped.into(), divergence, entropy(at)].map(f64::from);
                terms[0] *= f64::from(weight);
                sums[*depth].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        bytemuck::cast_slice(&sums).to_vec()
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
    let means = total.as_chunks().0.iter().zip(&packing.totals).map(|(sums, totals): (&Sums, _)| {
        let mut means = sums.map(|sum| sum / totals.targets.max(1) as f64);
        means[0] = sums[0] / totals.denominator();
        means
    });
    let means: Vec<_> = means.collect();

    let [mut loss, accuracy, clipped, kl, entropy] = means[0];
    if matches!(packing.objective, Objective::Upstream(_)) {
        loss = 0.0;
    }
    let own = match packing.task.rule {
        Rule::Policy(_) => vec![("clip_fraction", clipped), ("kl", kl), ("entropy", entropy)],
        Rule::Distill { .. } => vec![("kl", kl)],
        Rule::Value(Some(regression)) if regression.clip.is_some() => vec![("clip_fraction", clipped)],
        Rule::CrossEntropy | Rule::LogProb { .. } | Rule::Value(_) => Vec::new(),
    };
    let mut metrics: BTreeMap<String, f64> =
        own.into_iter().map(|(name, value)| (name.into(), value)).collect();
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
