//! Cuts the layers into the pipeline's parts, so that the costliest part is as cheap as it can be. The embedding and the
//! head count towards the first and the last, which may have no layer at all.

use shardwright_plan::forks;

use crate::cost::time::Prices;
use crate::passes::Compiled;
use crate::passes::schedule::Section;

/// What a kind of unit counts for: its kernels, and the collectives that nothing can hide.
pub fn seconds(prices: &Prices, kind: &Compiled) -> f64 {
    let sections = [Section::Forward, Section::InputGradient, Section::WeightGradient];
    let of_routine = |ops: &[_]| {
        let forked = Vec::from_iter(forks(ops).map(|window| window.start));
        let spent = ops.iter().map(|op| prices.op(op)).enumerate();
        spent
            .map(
                |(at, own)| {
                    if prices.paired_lanes > 0 || forked.contains(&at) { own.compute } else { own.total() }
                },
            )
            .sum::<f64>()
    };
    sections
        .iter()
        .filter_map(|section| kind.routines.get(section))
        .map(|own| of_routine(&own.routine.ops))
        .sum()
}

/// The layers of each part, from the seconds of each unit.
pub fn balance(units: impl Iterator<Item = f64>, parts: usize) -> Vec<u32> {
    // In whole nanoseconds, so that sums are exact.
    let costs: Vec<_> = units.map(|seconds| (seconds * 1e9).clamp(1.0, 1e18) as u128).collect();
    let mut counts = cut(&costs, parts);
    counts[0] -= 1;
    *counts.last_mut().expect("there is a part") -= 1;
    counts
}

/// How many of `costs` go to each part, which gets one at least. Within the least bound, each takes the nearest to an
/// even share of what is left; a tie goes to the later parts, which hold fewer micro-batches.
fn cut(costs: &[u128], parts: usize) -> Vec<u32> {
    let mut sums = vec![0];
    costs.iter().for_each(|cost| sums.push(sums[sums.len() - 1] + cost));
    let (count, total) = (costs.len(), sums[costs.len()]);
    // Entry `k` is the earliest unit from which `k` parts reach the end.
    let sums = &sums;
    let starts = |bound: u128| {
        let before = move |&end: &usize| Some(sums.partition_point(|sum| sum + bound < sums[end]));
        std::iter::successors(Some(count), before).take(parts + 1)
    };
    let (largest, even) = (costs.iter().copied().max().unwrap_or(0), total.div_ceil(parts as u128));
    let (mut low, mut bound) = (largest.max(even), largest + even);
    while low < bound {
        let middle = (low + bound) / 2;
        // Only a bound that some run of units just reaches can be the least, so both ends move on to one.
        let (mut longest, mut next, mut end) = (0, u128::MAX, count);
        for start in starts(middle).skip(1) {
            longest = longest.max(sums[end] - sums[start]);
            next = next.min(start.checked_sub(1).map_or(next, |before| sums[end] - sums[before]));
            end = start;
        }
        if end == 0 { bound = longest } else { low = next }
    }
    let (starts, mut start) = (Vec::from_iter(starts(bound)), 0);
    let part = |later: usize| {
        let cost = |end: usize| sums[end] - sums[start];
        let ends = (starts[later].max(start + 1)..=count - later).take_while(|&end| cost(end) <= bound);
        // A head that costs more than an even share has a part to itself, and leaves the rest to the others.
        let alone = later > 0 && costs[count - 1] * (later as u128 + 1) > cost(count);
        let (left, among) = if alone { (cost(count - 1), later) } else { (cost(count), later + 1) };
        let end = ends.min_by_key(|&end| (cost(end) * among as u128).abs_diff(left));
        let end = end.expect("the bound leaves a cut");
        (end - std::mem::replace(&mut start, end)) as u32
    };
    (0..parts).rev().map(part).collect()
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn a_costly_head_gets_fewer_layers() {
        assert_eq!(cut(&[1, 10, 10, 10, 10, 10, 10, 10, 25], 3), [4, 3, 2]);
        assert_eq!(cut(&[1, 10, 10, 10, 90], 3), [2, 2, 1]);
        assert_eq!(cut(&[5; 7], 3), [2, 2, 3]);
        assert_eq!(cut(&[5, 1, 1], 3), [1, 1, 1]);
    }
}
