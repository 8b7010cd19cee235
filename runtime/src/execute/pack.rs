//! Packs a step's examples into micro-batches, and derives the columns that `shardwright_plan::Column` describes.
//! Only the placing of examples precedes the first launch; each micro-batch's columns are made while the one before runs.

mod share;

use shardwright_plan::task::{Rule, Seed, Task};
use shardwright_plan::{Batch, Column};

use crate::base::random::Key;
use crate::base::rows::{RowFitter, balance};
use crate::{Error, Example, Result};

/// Which tokens are targets, and what each one's loss is multiplied by.
#[derive(Clone, Copy)]
pub(crate) enum Objective<'a> {
    /// The unmasked tokens, each by its weight over their count.
    Loss,
    /// As `Loss`, but masked tokens are targets of no weight, so that the head does just what it does for `Score`.
    ScoredLoss,
    /// Every token after the first, with no gradient.
    Score,
    /// Every token after the first whose score or entropy has a gradient other than zero here.
    Upstream(Upstream<'a>),
}

/// A loss's derivatives, for each example and each token after the first.
#[derive(Clone, Copy)]
pub(crate) struct Upstream<'a> {
    pub(crate) scores: &'a [&'a [f32]],
    pub(crate) entropies: Option<&'a [&'a [f32]]>,
}

impl Upstream<'_> {
    fn of(self, example: usize, index: usize) -> [f32; 2] {
        [self.scores[example][index], self.entropies.map_or(0.0, |entropies| entropies[example][index])]
    }
}

/// A step's examples, placed on the data-parallel ranks.
pub(crate) struct Packing<'a> {
    examples: &'a [Example],
    pub(crate) objective: Objective<'a>,
    pub(crate) task: Task,
    seq: usize,
    micro_batch: usize,
    /// The examples of each of each rank's rows.
    rows: Vec<Vec<Vec<usize>>>,
    pub(crate) micro_batches: usize,
    /// Each example's unmasked targets.
    unmasked: Vec<u64>,
    /// For the head of each depth.
    pub(crate) totals: Vec<Totals>,
    /// What the trunk's gradients are multiplied by.
    pub(crate) share: f64,
    /// None while nothing is dropped.
    pub(crate) dropout: Option<Dropout>,
}

/// What a pass's masks follow from.
#[derive(Clone, Copy)]
pub(crate) struct Dropout {
    /// The step's own.
    pub(crate) key: Key,
    /// The examples of the step's earlier passes.
    pub(crate) earlier: u64,
}

impl Dropout {
    /// Never 0, which turns a mask off.
    pub(crate) fn unit_key(self, unit: u32) -> u32 {
        (self.key.child(0).bits(unit.into()) as u32).max(1)
    }

    fn noise(self, example: usize, index: usize) -> u32 {
        self.key.child(1 + self.earlier + example as u64).bits(index as u64) as u32
    }
}

/// Over all ranks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// The places that examples fill, and the targets among them that count.
    pub(crate) tokens: u64,
    pub(crate) targets: u64,
    /// What the loss is a mean over: targets, or examples that have any. 1 for a sum.
    pub(crate) count: u64,
}

impl Totals {
    /// What the sum of the weighted losses is divided by.
    pub(crate) fn denominator(self) -> f64 {
        self.count.max(1) as f64
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Target {
    id: u32,
    place: u32,
    /// Its example, and its index among that example's tokens after the first.
    pub(crate) example: u32,
    pub(crate) index: u32,
    /// Before the division by the denominator. None if it is only scored.
    pub(crate) weight: Option<f32>,
}

/// As the head of one depth sees it.
pub(crate) struct MicroBatch<'a> {
    packing: &'a Packing<'a>,
    token: Vec<u32>,
    position: Vec<u32>,
    remaining: Vec<u32>,
    live: Vec<u32>,
    noise: Vec<u32>,
    /// Each place's entries of `Column::Replay`; none for padding.
    routing: Vec<&'a [i32]>,
    /// Sorted by (id, place), as are the result columns.
    pub(crate) targets: Vec<Target>,
    /// What their weights are divided by.
    pub(crate) divisor: f64,
}

impl<'a> Packing<'a> {
    /// Checks every example before any of them can reach a kernel.
    pub(crate) fn new(
        batch: &Batch,
        task: &Task,
        examples: &'a [Example],
        objective: Objective<'a>,
        ranks: usize,
    ) -> Result<Self> {
        let (seq, micro_batch) = (batch.seq as usize, batch.micro_batch as usize);
        let mut fitter = RowFitter::new(seq);
        let (mut rows, mut costs) = (Vec::<Vec<usize>>::new(), Vec::new());
        let (mut unmasked, mut totals) = (Vec::new(), vec![Totals::default(); task.heads()]);
        let own_mask = task.mtp.is_some_and(|mtp| mtp.own_mask);
        for (index, example) in examples.iter().enumerate() {
            let refuse = |cause| Error::Example { index, cause };
            example.check(batch.vocab as usize).and(example.check_routing(task)).map_err(refuse)?;
            let places = example.places();
            if places > seq {
                let (count, most) = (places + 1, seq + 1);
                return Err(refuse(format!(
                    "{count} tokens, but seq = {seq} holds {most}; split it, or compile with a longer seq"
                )));
            }
            let labelled = |depth, own_mask| {
                (depth + 1..=places).filter(|&at| example.label(at, own_mask).is_some()).count() as u64
            };
            let count = labelled(0, false);
            unmasked.push(count);
            totals[0].tokens += places as u64;
            totals[0].targets += match objective {
                Objective::Loss | Objective::ScoredLoss => example
                    .check_names(task)
                    .and(example.check_inputs(task))
                    .map(|()| count)
                    .map_err(refuse)?,
                Objective::Score => places as u64,
                Objective::Upstream(gradients) => {
                    example.check_per_target("gradient", gradients.scores[index]).map_err(refuse)?;
                    if let Some(entropies) = gradients.entropies {
                        example.check_per_target("entropy gradient", entropies[index]).map_err(refuse)?;
                    }
                    (0..places).filter(|&at| gradients.of(index, at) != [0.0; 2]).count() as u64
                }
            };
            for (depth, totals) in
                totals.iter_mut().enumerate().skip(1).filter(|_| !matches!(objective, Objective::Score))
            {
                example.check_mtp_labels(task).map_err(refuse)?;
                totals.tokens += places.saturating_sub(depth) as u64;
                totals.targets += labelled(depth, own_mask);
            }
            if places == 0 {
                continue;
            }
            let row = fitter.place(places);
            rows.resize_with(fitter.rows(), Vec::new);
            costs.resize(fitter.rows(), 0);
            rows[row].push(index);
            // Shapes are static, so rows differ only in attention's work and the head's. The objective plays no part, so
            // that a token is scored in the place where it is trained.
            costs[row] += (places as u64).pow(2) / batch.seq + count;
        }
        totals.iter_mut().for_each(|totals| totals.count = totals.targets);
        match (objective, task.seed) {
            (Objective::Score | Objective::Upstream(_), _) | (_, Seed::Sum) => totals[0].count = 1,
            (_, Seed::SequenceMean) => {
                totals[0].count = unmasked.iter().filter(|&&count| count > 0).count() as u64
            }
            _ => {}
        }
        let (shares, micro_batches) = balance(&costs, ranks, micro_batch);
        let take = |share: Vec<usize>| share.into_iter().map(|row| std::mem::take(&mut rows[row])).collect();
        let rows = shares.into_iter().map(take).collect();
        Ok(Self {
            examples,
            objective,
            task: task.clone(),
            seq,
            micro_batch,
            rows,
            micro_batches,
            unmasked,
            totals,
            share: 1.0,
            dropout: None,
        })
    }

    /// For each place of `micro_batch` that holds a token: the place, the example, and the token's index in it.
    pub(crate) fn origins(
        &self,
        rank: usize,
        number: usize,
        depth: usize,
    ) -> impl Iterator<Item = (usize, usize, usize)> {
        let rows = self.rows[rank].iter().skip(number * self.micro_batch).take(self.micro_batch);
        rows.enumerate().flat_map(move |(row, examples)| {
            let starts = examples.iter().scan(row * self.seq, |next, &at| {
                Some((std::mem::replace(next, *next + self.examples[at].places()), at))
            });
            starts.flat_map(move |(start, at)| {
                (start..).zip(depth..self.examples[at].places()).map(move |(place, index)| (place, at, index))
            })
        })
    }

    /// At a `depth` above 0, each example has lost that many of its first tokens. Scoring leaves those depths empty.
    pub(crate) fn micro_batch(&self, rank: usize, number: usize, depth: usize) -> MicroBatch<'_> {
        let (places, totals) = (self.seq * self.micro_batch, self.totals[depth]);
        let (mut token, mut position, mut remaining) = (vec![0; places], vec![0; places], vec![0; places]);
        let (mut live, mut targets) = (vec![0; places], Vec::with_capacity(places));
        let (mut routing, mut noise) = (vec![&[][..]; places], vec![0; places]);
        for (place, at, index) in self.origins(rank, number, depth).filter(|_| totals.tokens > 0) {
            let example = &self.examples[at];
            (token[place], live[place]) = (example.tokens()[index], (1.0 / totals.tokens as f32).to_bits());
            (position[place], remaining[place]) =
                ((index - depth) as u32, (example.places() - 1 - index) as u32);
            routing[place] = example.routing(index..index + 1);
            noise[place] = self.dropout.map_or(0, |dropout| dropout.noise(at, index));
            let target = |(id, weight)| Target {
                id,
                place: place as u32,
                example: at as u32,
                index: index as u32,
                weight,
            };
            targets.extend(self.target(at, index, depth).map(target));
        }
        let ids: Vec<_> = targets.iter().map(|target| target.id).collect();
        let targets = sorted_order(&ids).into_iter().map(|at| targets[at as usize]).collect();
        let share =
            self.task.mtp.filter(|_| depth > 0).map_or(self.share, |mtp| mtp.weight / f64::from(mtp.depth));
        MicroBatch {
            packing: self,
            token,
            position,
            remaining,
            live,
            noise,
            routing,
            targets,
            divisor: totals.denominator() / share,
        }
    }

    /// The id and the weight of token `index + 1` of example `at`, if it is a target.
    fn target(&self, at: usize, index: usize, depth: usize) -> Option<(u32, Option<f32>)> {
        let example = &self.examples[at];
        let label = example.label(index + 1, depth > 0 && self.task.mtp.is_some_and(|mtp| mtp.own_mask));
        let weight = match self.objective {
            _ if depth > 0 => label.map(|_| Some(1.0))?,
            Objective::Loss | Objective::ScoredLoss if label.is_some() => {
                let among = if self.task.seed == Seed::SequenceMean { self.unmasked[at] as f32 } else { 1.0 };
                Some(example.weights().map_or(1.0, |weights| weights[index]) / among)
            }
            Objective::Loss => return None,
            Objective::ScoredLoss | Objective::Score => None,
            Objective::Upstream(gradients) if gradients.of(at, index) == [0.0; 2] => return None,
            Objective::Upstream(gradients) => Some(-gradients.scores[at][index]),
        };
        Some((label.unwrap_or(example.tokens()[index + 1]), weight))
    }

    /// One of a target's entries of `Column::Inputs`. It is 1 where the loss reads none.
    pub(crate) fn input(&self, target: &Target, at: usize) -> f32 {
        let name =
            self.task.loss.as_ref().and_then(|loss| loss.columns.get(at)).filter(|_| target.weight.is_some());
        let column = name.and_then(|name| self.examples[target.example as usize].column(name));
        column.map_or(1.0, |values| values[target.index as usize])
    }

    /// A target's entries of `Column::TeacherIds` or `Column::TeacherMass`.
    fn teacher(&self, target: &Target, column: Column, words: &mut Vec<u32>) {
        let Rule::Distill { temperature, top_k, .. } = self.task.rule else { return };
        let teacher = self.examples[target.example as usize].teacher().filter(|_| target.weight.is_some());
        let top = teacher
            .map_or(&[][..], |teacher| &teacher[target.index as usize])
            .iter()
            .filter(|(_, logprob)| logprob.is_finite());
        let (start, end) = (words.len(), words.len() + top_k as usize);
        if column == Column::TeacherIds {
            words.extend(top.map(|&(id, _)| id));
            return words.resize(end, i32::MAX as u32);
        }
        let most = top.clone().fold(f32::MIN, |most, &(_, logprob)| most.max(logprob));
        words.extend(top.map(|&(_, logprob)| ((logprob - most) / temperature).exp().to_bits()));
        let masses: &mut [f32] = bytemuck::cast_slice_mut(&mut words[start..]);
        let total: f64 = masses.iter().copied().map(f64::from).sum();
        masses.iter_mut().for_each(|mass| *mass /= total as f32);
        words.resize(end, 0);
    }
}

impl MicroBatch<'_> {
    /// The words of a column that the host writes; `None` for a result column.
    pub(crate) fn column(&self, column: Column) -> Option<Vec<u32>> {
        let targets = self.targets.iter();
        Some(match column {
            Column::Token => self.token.clone(),
            Column::Position => self.position.clone(),
            Column::Remaining => self.remaining.clone(),
            Column::RealPosition => {
                self.position.iter().map(|&position| (position as f32).to_bits()).collect()
            }
            Column::Live => self.live.clone(),
            Column::Noise => self.noise.clone(),
            Column::Replay => {
                let width = self.packing.task.width(column) as usize;
                let mut words = vec![u32::MAX; self.routing.len() * width];
                for (row, experts) in words.chunks_mut(width).zip(&self.routing) {
                    row[..experts.len()].copy_from_slice(bytemuck::cast_slice(experts));
                }
                words
            }
            Column::TokenOrder => sorted_order(&self.token),
            Column::PositionOrder => sorted_order(&self.position),
            Column::TargetPlace => targets.map(|target| target.place).collect(),
            Column::Target => targets.map(|target| target.id).collect(),
            Column::TargetWeight => targets
                .map(|target| ((f64::from(target.weight.unwrap_or(0.0)) / self.divisor) as f32).to_bits())
                .collect(),
            Column::Inputs => {
                let width = self.packing.task.rule.inputs() as usize;
                targets
                    .flat_map(|target| (0..width).map(move |at| self.packing.input(target, at).to_bits()))
                    .collect()
            }
            Column::EntropyWeight => match self.packing.objective {
                Objective::Upstream(gradients) => targets
                    .map(|target| gradients.of(target.example as usize, target.index as usize)[1].to_bits())
                    .collect(),
                Objective::Loss | Objective::ScoredLoss | Objective::Score => vec![0; targets.len()],
            },
            Column::TeacherIds | Column::TeacherMass => {
                let mut words = Vec::new();
                targets.for_each(|target| self.packing.teacher(target, column, &mut words));
                words
            }
            Column::LogProb
            | Column::Loss
            | Column::Correct
            | Column::Entropy
            | Column::Divergence
            | Column::TopIds
            | Column::TopLogProbs => return None,
        })
    }
}

/// The indices of `keys`, sorted by (key, index). A radix sort: two passes cover vocabularies up to 262,144.
fn sorted_order(keys: &[u32]) -> Vec<u32> {
    const BITS: u32 = 9;
    let width = u32::BITS - keys.iter().fold(0, |all, key| all | key).leading_zeros();
    let mut order: Vec<u32> = (0..keys.len() as u32).collect();
    let mut sorted = vec![0; keys.len()];
    for shift in (0..width).step_by(BITS as usize) {
        let digit = |key: u32| (key >> shift) as usize % (1 << BITS);
        let mut next = [0u32; 1 << BITS];
        keys.iter().for_each(|&key| next[digit(key)] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for &index in &order {
            let place = &mut next[digit(keys[index as usize])];
            sorted[*place as usize] = index;
            *place += 1;
        }
        std::mem::swap(&mut order, &mut sorted);
    }
    order
}

#[cfg(test)]
mod tests {
    use shardwright_plan::Share;

    use super::*;
    use crate::IGNORE;

    const BATCH: Batch = Batch { seq: 4, micro_batch: 2, global_batch: 2, vocab: 10 };

    #[test]
    fn columns_restart_at_each_document_and_padding_has_no_target() {
        let examples = [
            Example::new([5, 3, 9]),
            Example::new([7]),
            Example::new([2, 8, 3, 1]).with_labels([2, IGNORE, 3, 6]).with_weights([9.0, 2.5, 0.0]),
            Example::new([4, 1]),
        ];
        let packing = Packing::new(&BATCH, &Task::default(), &examples, Objective::Loss, 1).unwrap();
        assert_eq!((packing.micro_batches, packing.totals[0].tokens, packing.totals[0].targets), (1, 6, 5));
        let column = |column| packing.micro_batch(0, 0, 0).column(column).unwrap();
        assert_eq!(column(Column::Token), [5, 3, 0, 0, 2, 8, 3, 4]);
        assert_eq!(column(Column::Position), [0, 1, 0, 0, 0, 1, 2, 0]);
        assert_eq!(column(Column::Remaining), [1, 0, 0, 0, 2, 1, 0, 0]);
        assert_eq!(column(Column::TokenOrder), [2, 3, 4, 1, 6, 7, 0, 5]);
        assert_eq!(column(Column::PositionOrder), [0, 2, 3, 4, 7, 1, 5, 6]);
        assert_eq!(column(Column::Target), [1, 3, 3, 6, 9]);
        assert_eq!(column(Column::TargetPlace), [7, 0, 5, 6, 1]);
        assert_eq!(column(Column::TargetWeight), [0.2, 0.2, 0.5, 0.0, 0.2].map(f32::to_bits));
    }

    #[test]
    fn ranks_share_the_global_denominator_even_where_one_has_no_target() {
        let examples = [Example::new([1, 2, 3, 4, 5]), Example::new([1; 5]).with_labels([IGNORE; 5])];
        let weights = |rank| {
            let packing = Packing::new(&BATCH, &Task::default(), &examples, Objective::Loss, 3).unwrap();
            assert_eq!((packing.micro_batches, packing.totals[0].targets), (1, 4));
            packing.micro_batch(rank, 0, 0).column(Column::TargetWeight).unwrap()
        };
        assert_eq!([0, 1, 2].map(weights), [vec![0.25f32.to_bits(); 4], vec![], vec![]]);
    }

    #[test]
    fn labels_are_shifted_before_a_row_is_shared_out() {
        let (examples, batch) =
            ([Example::new([0, 1, 2, 3, 4, 5, 6, 7, 8])], Batch { seq: 8, micro_batch: 1, ..BATCH });
        let packing = Packing::new(&batch, &Task::default(), &examples, Objective::Loss, 1).unwrap();
        let whole = packing.micro_batch(0, 0, 0);
        let first = whole.share(Share { folded: shardwright_plan::Span::new(1, 2), ..Share::ALL }, 0);
        let columns = [Column::Token, Column::Position, Column::Target, Column::TargetPlace];
        let expected = [[0, 1, 6, 7], [0, 1, 6, 7], [1, 2, 7, 8], [0, 1, 2, 3]];
        assert_eq!(columns.map(|column| first.column(column).unwrap()), expected);
    }

    #[test]
    fn mtp_targets_stay_in_their_documents_on_both_sides_of_a_fold() {
        let examples = [Example::new([1, 2, 3]), Example::new([4, 5, 6, 7, 8])];
        let mtp = shardwright_plan::task::Mtp { depth: 1, weight: 1.0, own_mask: false };
        let (batch, task) =
            (Batch { seq: 8, micro_batch: 1, ..BATCH }, Task { mtp: Some(mtp), ..Task::default() });
        let packing = Packing::new(&batch, &task, &examples, Objective::Loss, 1).unwrap();
        let (whole, share) =
            (packing.micro_batch(0, 0, 1), Share { folded: shardwright_plan::Span::new(1, 2), ..Share::ALL });
        let columns = |rank| {
            [Column::Token, Column::Target, Column::TargetPlace]
                .map(|column| whole.share(share, rank).column(column).unwrap())
        };
        assert_eq!(packing.totals[1].targets, 1 + 3);
        assert_eq!(columns(0), [vec![2, 0, 0, 0], vec![3], vec![0]]);
        assert_eq!(columns(1), [vec![5, 6, 7, 0], vec![6, 7, 8], vec![0, 1, 2]]);
    }

    #[test]
    fn the_radix_sort_is_a_stable_sort() {
        for limit in [1, 7, 513, 151_936, 1 << 32] {
            let keys: Vec<_> = (0..2000).map(|at| (Key::new(limit, "").bits(at) % limit) as u32).collect();
            let mut expected: Vec<u32> = (0..2000).collect();
            expected.sort_by_key(|&at| keys[at as usize]);
            assert_eq!(sorted_order(&keys), expected);
        }
    }
}
