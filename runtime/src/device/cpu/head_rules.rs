//! The head's rules at a temperature: from a chunk's logits to its results and, in place, their gradient. Each rank sums up
//! its logits of a target in a `PartialSoftmax`, and they exchange those.

use rayon::prelude::*;
use shardwright_plan::Column;
use shardwright_plan::op::{Head, RULE_EXCHANGE};
use shardwright_plan::task::Rule;

use super::Checked;
use super::formula::Machine;
use super::head::long_sum;
use super::math::{combine, exp, larger, max};
use super::memory::View;

/// With `u = (z - top) / temperature`: the target's logit, or minus infinity; the largest of the others; and the sums of
/// `exp(u)`, of `u exp(u)`, of `exp(z - top)` and of `z` times the teacher's mass.
type PartialSoftmax = [f32; RULE_EXCHANGE as usize];

const EMPTY: PartialSoftmax = [f32::NEG_INFINITY, f32::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0];

/// A logit's gradient is `q (of.q + of.spread (log q + entropy)) + of.plain exp(z - top) - of.teacher p`, less `of.target`
/// at the target.
#[derive(Default)]
struct Factors {
    q: f32,
    spread: f32,
    plain: f32,
    teacher: f32,
    target: f32,
}

impl Factors {
    fn times(self, weight: f32) -> Self {
        let Factors { q, spread, plain, teacher, target } = self;
        let [q, spread, plain, teacher, target] = [q, spread, plain, teacher, target].map(|of| weight * of);
        Factors { q, spread, plain, teacher, target }
    }
}

struct Rows<'a> {
    op: &'a Head<View<'a>>,
    /// The id of the rank's first logit, and how many it has.
    first: usize,
    held: usize,
    /// One over the temperature.
    cold: f32,
}

/// A target's loss, and its slopes by the score and by the entropy; if the head has a loss of its own.
pub fn own_loss(op: &Head<View>, entry: usize, scores: [f32; 2]) -> Option<[f32; 3]> {
    let inputs = op.extra(Column::Inputs)?;
    let input = |at: usize| if at < 2 { scores[at] } else { inputs.get(entry, at - 2) };
    Some(Machine::new(op.loss.as_ref()?).apply(input))
}

/// `logits` are those of the entries from `start` on, before `prepare`, which returns any slopes of its own.
pub fn apply(
    op: &Head<View>,
    part: u32,
    logits: View,
    start: usize,
    prepare: &(dyn Fn(&mut [f32]) -> Vec<f32> + Sync),
    gather: &mut dyn FnMut(&mut [f32]) -> Checked,
) -> Checked {
    let (count, held, part) = (logits.rows(), logits.cols(), part as usize);
    let rows =
        Rows { op, first: part * op.weight.rows(), held, cold: 1.0 / op.rule.temperature().unwrap_or(1.0) };
    let (mut parts, tiles) =
        (vec![EMPTY; op.ranks.size as usize * count], || [vec![0.0; held], vec![0.0; held]]);
    if held > 0 {
        parts[part * count..][..count].par_iter_mut().enumerate().for_each_init(
            tiles,
            |[z, work], (row, own)| {
                logits.load(row, 0, z);
                prepare(z);
                *own = rows.summarise(start + row, z, work);
            },
        );
    }
    gather(parts.as_flattened_mut())?;
    (0..count).into_par_iter().for_each_init(tiles, |[z, gradient], row| {
        logits.load(row, 0, z);
        let slopes = prepare(z);
        rows.finish(start + row, parts[row..].iter().step_by(count), z, gradient);
        if op.gradients.is_some() {
            combine(gradient, &slopes, |sum, slope| slope * sum);
            logits.store(row, 0, gradient);
        }
    });
    Ok(())
}

impl Rows<'_> {
    fn local(&self, id: usize) -> Option<usize> {
        id.checked_sub(self.first).filter(|&col| col < self.held)
    }

    /// Each of the teacher's entries that has mass: its column, if the rank has it, and that mass.
    fn teacher(&self, entry: usize) -> impl Iterator<Item = (Option<usize>, f32)> {
        let columns = self.op.extra(Column::TeacherIds).zip(self.op.extra(Column::TeacherMass));
        let entries = columns.into_iter().flat_map(move |(ids, mass)| {
            ids.words(entry).enumerate().map(move |(at, id)| (self.local(id as usize), mass.get(entry, at)))
        });
        entries.filter(|&(_, mass)| mass > 0.0)
    }

    fn summarise(&self, entry: usize, z: &[f32], work: &mut [f32]) -> PartialSoftmax {
        let (logit, rival) = match self.local(self.op.targets.index(entry)) {
            Some(target) => (z[target], larger(max(&z[..target]), max(&z[target + 1..]))),
            None => (f32::NEG_INFINITY, max(z)),
        };
        let (top, cold) = (larger(logit, rival), self.cold);
        combine(
            work,
            z,
            #[inline(always)]
            move |_, z| exp((z - top) * cold),
        );
        let total = long_sum(work);
        combine(work, z, move |power, z| power * (z - top) * cold);
        let (moment, mut plain) = (long_sum(work), 0.0);
        if matches!(self.op.rule, Rule::Distill { .. }) {
            combine(
                work,
                z,
                #[inline(always)]
                move |_, z| exp(z - top),
            );
            plain = long_sum(work);
        }
        let teacher: f64 =
            self.teacher(entry).filter_map(|(col, mass)| Some(f64::from(mass) * f64::from(z[col?]))).sum();
        [logit, rival, total as f32, moment as f32, plain as f32, teacher as f32]
    }

    /// Writes the results of one target and, if it is wanted, the `gradient` of `z`.
    fn finish<'p>(
        &self,
        entry: usize,
        parts: impl Iterator<Item = &'p PartialSoftmax> + Clone,
        z: &[f32],
        gradient: &mut [f32],
    ) {
        let (op, cold) = (self.op, self.cold);
        let [logit, rival] =
            [0, 1].map(|at| parts.clone().fold(f32::NEG_INFINITY, |most, part| larger(most, part[at])));
        let (top, [mut total, mut moment, mut plain, mut teacher]) = (larger(logit, rival), [0.0; 4]);
        for part in parts.filter(|part| part[2] != 0.0).map(|part| part.map(f64::from)) {
            let by = part[0].max(part[1]) - f64::from(top);
            let cooled = by * f64::from(cold);
            total += cooled.exp() * part[2];
            moment += cooled.exp() * (part[3] + cooled * part[2]);
            (plain, teacher) = (plain + by.exp() * part[4], teacher + part[5]);
        }
        let (log_total, entropy) = (total.ln() as f32, (total.ln() - moment / total) as f32);
        let log_q = move |z: f32| (z - top) * cold - log_total;
        let put = |column: Option<View>, result: f32| {
            column.into_iter().for_each(|column| column.store(entry, 0, &[result]))
        };

        let (score, loss, of) = match (op.rule, own_loss(op, entry, [log_q(logit), entropy])) {
            (_, Some([loss, by_score, by_entropy])) => {
                let (q, spread) = (-by_score * cold, -by_entropy * cold);
                (log_q(logit), loss, Factors { q, target: q, spread, ..Factors::default() })
            }
            (Rule::Distill { temperature, cross_entropy: share, .. }, _) => {
                let masses = self.teacher(entry).map(|(_, mass)| f64::from(mass));
                let (mass, own) = masses.fold((0.0, 0.0), |(mass, own), p| (mass + p, own + p * p.ln()));
                let divergence =
                    (own - (teacher - mass * f64::from(top)) * f64::from(cold) + mass * total.ln()) as f32;
                put(op.extra(Column::Divergence), divergence);
                let (score, teacher) = (logit - top - plain.ln() as f32, (1.0 - share) * temperature);
                let of = Factors {
                    q: teacher * mass as f32,
                    spread: 0.0,
                    plain: share / plain as f32,
                    teacher,
                    target: share,
                };
                (score, teacher * temperature * divergence - share * score, of)
            }
            _ => (log_q(logit), -log_q(logit), Factors { q: cold, target: cold, ..Factors::default() }),
        };
        put(Some(op.logprobs), score);
        put(Some(op.losses), loss);
        put(Some(op.correct), f32::from(logit > rival));
        put(op.extra(Column::Entropy), entropy);
        if let Some((ids, logprobs)) = op.extra(Column::TopIds).zip(op.extra(Column::TopLogProbs)) {
            let best = likeliest(z, ids.cols());
            for at in 0..ids.cols() {
                ids.store(
                    entry,
                    at,
                    &[f32::from_bits(best.get(at).map_or(u32::MAX, |&col| (self.first + col) as u32))],
                );
                logprobs.store(entry, at, &[best.get(at).map_or(0.0, |&col| log_q(z[col]))]);
            }
        }

        let Some(weight) = op.gradients.as_ref().map(|gradients| gradients.weights.get(entry, 0)) else {
            return;
        };
        let of = match op.extra(Column::EntropyWeight).map(|column| column.get(entry, 0)) {
            None | Some(0.0) if weight == 0.0 => return gradient.fill(0.0),
            None => of.times(weight),
            Some(of_entropy) => Factors { spread: -of_entropy * cold, ..of.times(weight) },
        };
        combine(
            gradient,
            z,
            #[inline(always)]
            |_, z| exp(log_q(z)) * (of.q + of.spread * (log_q(z) + entropy)),
        );
        if of.plain != 0.0 {
            combine(
                gradient,
                z,
                #[inline(always)]
                |sum, z| sum + of.plain * exp(z - top),
            );
        }
        let teacher = self.teacher(entry).map(|(col, mass)| (col, of.teacher * mass));
        for (col, wanted) in teacher.chain([(self.local(op.targets.index(entry)), of.target)]) {
            col.into_iter().for_each(|col| gradient[col] -= wanted);
        }
    }
}

/// The columns of the `count` largest, in any order. Of equal ones the first is the larger.
fn likeliest(z: &[f32], count: usize) -> Vec<usize> {
    let mut cols: Vec<_> = (0..z.len()).collect();
    if count < cols.len() {
        cols.select_nth_unstable_by(count, |&a, &b| (z[b] + 0.0).total_cmp(&(z[a] + 0.0)).then(a.cmp(&b)));
        cols.truncate(count);
    }
    cols
}
