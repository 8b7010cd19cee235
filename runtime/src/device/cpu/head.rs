//! The fused head: for each chunk of targets, the logits, their loss and gradient in place, and two more products.
//! Logits stay in FP32, so a BF16 head fits half as many rows in its scratch at a time. Where ranks share the
//! vocabulary, each sums up its logits of a target in a `Summary`, and they exchange those.

use rayon::prelude::*;
use shardwright_plan::op::{HEAD_EXCHANGE, Head};
use shardwright_plan::task::Rule;
use shardwright_plan::{BaseId, DType, HeadScratch, HeadSize, Span, head_chunks};

use super::formula::Machine;
use super::fp8_head::Products;
use super::math::{add_to, combine, exp, larger, max, sum, update};
use super::matmul::{Factor, product};
use super::memory::{View, pieces};
use super::sums::{column_sum, embed, local_row};
use super::tile::Tile;
use super::{Checked, head_rules, value};

/// The logits that are summed in FP32 lanes before the total takes them.
const RUN: usize = 2048;

/// `gather` is an all-gather in place over the op's ranks.
pub fn head(
    op: &Head<View>,
    targets: usize,
    rank: u32,
    gather: &mut dyn FnMut(&mut [f32]) -> Checked,
) -> Checked {
    let (vocab, hidden, stored, dtype) = (op.vocab as usize, op.x.cols(), op.weight.rows(), op.x.dtype());
    if targets > op.x.rows() {
        return Err(format!("{targets} targets are more than the {} tokens", op.x.rows()));
    }
    op.rows.row_range(0..targets).check_indices("rows", op.x.rows())?;
    if let Some(gradients) = &op.gradients {
        gradients.dx.zero();
    }
    if op.rule.is_value() {
        value::head(op, targets);
        return Ok(());
    }
    op.targets.row_range(0..targets).check_indices("targets", vocab)?;

    let size = HeadSize {
        chunk_rows: op.chunk_rows,
        hidden: hidden as u64,
        stored_vocab: stored as u64,
        ranks: op.ranks.size,
        dtype,
    };
    let (layout, part) = (HeadScratch::at(BaseId(0), 0, size), op.ranks.index(rank));
    let chunk_rows = (op.chunk_rows * dtype.bytes() / DType::F32.bytes()) as usize;
    let held = vocab.saturating_sub(part as usize * stored).min(stored);
    let weight = op.weight.row_range(0..held);
    let bias = op.bias.filter(|_| held > 0).map(|bias| Tile::of(bias.columns(0..held)));
    let softmax = Softmax { op, part, bias };
    let (fp8, mut room) = (op.fp8.as_ref().map(|fp8| Products::of(op, fp8, &layout)), Tile::default());
    let chunks: Vec<_> = match fp8 {
        Some(_) => head_chunks(targets as u32, op.chunk_rows as u32)
            .map(|rows| rows.start as usize..rows.end as usize)
            .collect(),
        None => pieces(0..targets, chunk_rows).collect(),
    };
    for chunk in chunks {
        let x = op.scratch.carve(layout.x.offset, dtype, chunk.len(), hidden);
        embed(Span::ONE, 0, op.rows.row_range(chunk.clone()), op.x, x)?;
        let logits = match &fp8 {
            Some(fp8) => fp8.logits(chunk.len(), &mut room),
            None => op.scratch.carve(layout.logits.offset, DType::F32, chunk.len(), stored),
        };
        let logits = logits.columns(0..held);
        if held > 0 && fp8.is_none() {
            product(logits, Factor::plain(x), Factor::transposed(weight), &[]);
        }
        if op.rule != Rule::CrossEntropy {
            head_rules::apply(op, part, logits, chunk.start, &|z| softmax.prepare(z), gather)?;
        } else if op.ranks.is_one() {
            softmax.alone(logits, chunk.start);
        } else {
            softmax.together(logits, chunk.start, gather)?;
        }

        let Some(gradients) = op.gradients.as_ref().filter(|_| held > 0) else { continue };
        let dx = op.scratch.carve(layout.dx.offset, DType::F32, chunk.len(), hidden);
        match &fp8 {
            Some(fp8) => fp8.gradients(logits),
            None => product(dx, Factor::plain(logits), Factor::plain(weight), &[]),
        }
        let mut values = Tile::row(hidden);
        for (row, entry) in chunk.enumerate() {
            dx.load(row, 0, &mut values);
            gradients.dx.store(op.rows.index(entry), 0, &values);
        }
        if let Some(dweight) =
            gradients.dweight.filter(|_| fp8.is_none()).map(|dweight| dweight.row_range(0..held))
        {
            let x = x.columns(hidden - dweight.cols()..hidden);
            product(dweight, Factor::transposed(logits), Factor::plain(x), &[dweight]);
        }
        if let Some(dbias) = gradients.dbias {
            column_sum(logits, dbias.columns(0..held));
        }
    }
    Ok(())
}

pub(super) fn long_sum(x: &[f32]) -> f64 {
    x.chunks(RUN).map(|run| f64::from(sum(run))).sum()
}

/// All that a target's loss needs of some of its logits.
#[derive(Clone, Copy)]
struct Summary {
    /// The target's, or minus infinity if it is not among them.
    logit: f32,
    /// The largest of the others.
    rival: f32,
    /// The sum of `exp(z - top)`.
    total: f64,
    /// The sum of `z`, if the labels are smoothed.
    sum: f64,
}

type Packed = [f32; HEAD_EXCHANGE as usize];

impl Summary {
    const EMPTY: Summary =
        Summary { logit: f32::NEG_INFINITY, rival: f32::NEG_INFINITY, total: 0.0, sum: 0.0 };

    fn top(self) -> f32 {
        larger(self.rival, self.logit)
    }

    fn pack(self) -> Packed {
        [self.logit, self.rival, self.total as f32, self.sum as f32]
    }

    fn join(self, [logit, rival, total, sum]: Packed) -> Summary {
        let other = Summary { logit, rival, total: total.into(), sum: sum.into() };
        let top = f64::from(larger(self.top(), other.top()));
        let total = |part: Summary| {
            if part.total == 0.0 { 0.0 } else { part.total * (f64::from(part.top()) - top).exp() }
        };
        let (logit, rival) = (larger(self.logit, logit), larger(self.rival, rival));
        Summary { logit, rival, total: total(self) + total(other), sum: self.sum + other.sum }
    }
}

/// Turns a chunk's logits into its results and, if gradients are wanted, into their own gradient.
struct Softmax<'a> {
    op: &'a Head<View<'a>>,
    /// The rank's part of the vocabulary.
    part: u32,
    bias: Option<Tile>,
}

impl Softmax<'_> {
    fn alone(&self, logits: View, first: usize) {
        (0..logits.rows()).into_par_iter().for_each_init(tiles(logits), |[z, powers], row| {
            logits.load(row, 0, z);
            let slopes = self.prepare(z);
            self.finish(first + row, self.summarise(first + row, z, powers), &slopes, powers);
            if self.op.gradients.is_some() {
                logits.store(row, 0, powers);
            }
        });
    }

    fn together(&self, logits: View, first: usize, gather: &mut dyn FnMut(&mut [f32]) -> Checked) -> Checked {
        let (rows, part) = (logits.rows(), self.part as usize);
        let mut all = vec![Summary::EMPTY.pack(); self.op.ranks.size as usize * rows];
        if logits.cols() > 0 {
            let own = all[part * rows..][..rows].par_iter_mut().enumerate();
            own.for_each_init(tiles(logits), |[z, powers], (row, packed)| {
                logits.load(row, 0, z);
                self.prepare(z);
                *packed = self.summarise(first + row, z, powers).pack();
            });
        }
        gather(all.as_flattened_mut())?;
        (0..rows).into_par_iter().for_each_init(tiles(logits), |[z, powers], row| {
            let whole = all[row..].iter().step_by(rows).fold(Summary::EMPTY, |whole, &part| whole.join(part));
            let mut slopes = Vec::new();
            if self.op.gradients.is_some() {
                logits.load(row, 0, z);
                slopes = self.prepare(z);
                exponentials(powers, z, whole.top());
            }
            self.finish(first + row, whole, &slopes, powers);
            if self.op.gradients.is_some() {
                logits.store(row, 0, powers);
            }
        });
        Ok(())
    }

    fn target(&self, entry: usize) -> Option<usize> {
        local_row(self.op.targets.index(entry), self.part, self.op.weight.rows())
    }

    /// Gives `z` its bias and its transform. Returns the transform's slopes, if there is one.
    fn prepare(&self, z: &mut [f32]) -> Vec<f32> {
        if let Some(bias) = &self.bias {
            add_to(z, bias);
        }
        let mut slopes = Vec::new();
        self.op.transform.iter().for_each(|transform| Machine::new(transform).transform(z, &mut slopes));
        slopes
    }

    /// Leaves `exp(z - top)` in `powers`.
    fn summarise(&self, entry: usize, z: &[f32], powers: &mut [f32]) -> Summary {
        let (logit, rival) = match self.target(entry) {
            Some(target) => (z[target], larger(max(&z[..target]), max(&z[target + 1..]))),
            None => (f32::NEG_INFINITY, max(z)),
        };
        exponentials(powers, z, larger(rival, logit));
        let sum = if self.op.label_smoothing > 0.0 { long_sum(z) } else { 0.0 };
        Summary { logit, rival, total: long_sum(powers), sum }
    }

    /// Writes the results of one target. If gradients are wanted, `powers` ends as that of the logits.
    fn finish(&self, entry: usize, whole: Summary, slopes: &[f32], powers: &mut [f32]) {
        let (op, Summary { logit, rival, total, sum }, top) = (self.op, whole, whole.top());
        let (smoothing, z_loss, vocab) =
            (f64::from(op.label_smoothing), f64::from(op.z_loss), op.vocab as f64);
        let lse = f64::from(top) + total.ln();
        let logprob = f64::from(logit) - f64::from(top) - total.ln();
        let spread = if smoothing > 0.0 { f64::from(logit) - sum / vocab } else { 0.0 };
        op.logprobs.store(entry, 0, &[logprob as f32]);
        op.losses.store(entry, 0, &[(smoothing * spread + z_loss * lse * lse - logprob) as f32]);
        op.correct.store(entry, 0, &[f32::from(logit > rival)]);

        let Some(gradients) = &op.gradients else { return };
        let weight = f64::from(gradients.weights.get(entry, 0));
        let (scale, floor) = (weight * (1.0 + 2.0 * z_loss * lse) / total, weight * smoothing / vocab);
        let at_target = self
            .target(entry)
            .map(|target| (target, scale * f64::from(powers[target]) - floor - weight * (1.0 - smoothing)));
        let (scale, floor) = (scale as f32, floor as f32);
        update(powers, move |power| scale * power - floor);
        if let Some((target, gradient)) = at_target {
            powers[target] = gradient as f32;
        }
        combine(powers, slopes, |gradient, slope| gradient * slope);
    }
}

/// For a row of logits and its exponentials.
fn tiles(logits: View) -> impl Fn() -> [Vec<f32>; 2] + use<> {
    let cols = logits.cols();
    move || [vec![0.0; cols], vec![0.0; cols]]
}

fn exponentials(powers: &mut [f32], z: &[f32], top: f32) {
    combine(
        powers,
        z,
        #[inline(always)]
        move |_, z| exp(z - top),
    );
}
