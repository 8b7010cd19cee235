//! Makes an example fit a row of `seq` places.

use shardwright_plan::task::Task;

use super::record::SIDES;
use super::{DataCounts, DataOptions, Limits, Overlong};
use crate::Example;

pub(super) fn single(
    example: Example,
    seq: usize,
    has_prompt: bool,
    options: &DataOptions,
    counts: &mut DataCounts,
) -> Vec<Example> {
    match options.overlong {
        _ if example.places() <= seq => vec![example],
        Overlong::Auto if has_prompt => {
            let kept = whole(&example, seq, &options.task).or_else(|| {
                let end = answer_ends(&example, &options.task).into_iter().rfind(|&end| end <= seq + 1)?;
                counts.shortened = 1;
                Some(example.slice(0..end))
            });
            counts.too_long = u64::from(kept.is_none());
            kept.into_iter().collect()
        }
        Overlong::Cut => vec![cut(example, seq, counts)],
        Overlong::Auto | Overlong::Split | Overlong::Refuse => {
            counts.split = 1;
            split(&example, seq)
        }
    }
}

/// Both sides, or neither.
pub(super) fn pair(
    sides: Vec<Example>,
    Limits { vocab, seq, .. }: Limits,
    options: &DataOptions,
    counts: &mut DataCounts,
) -> Result<Vec<Example>, String> {
    let mut kept = Vec::new();
    for (key, example) in SIDES.into_iter().zip(sides) {
        example.check(vocab).map_err(|cause| format!("`{key}`: {cause}"))?;
        match options.overlong {
            _ if (1..=seq).contains(&example.places()) => kept.push(example),
            Overlong::Auto if example.places() > seq => kept.extend(whole(&example, seq, &options.task)),
            Overlong::Cut if example.places() > seq => kept.push(cut(example, seq, counts)),
            _ => {
                let (count, longest) = (example.tokens().len(), seq + 1);
                return Err(format!(
                    "`{key}` has {count} tokens, and can have 2 to {longest}; a pair can be cut, but not split"
                ));
            }
        }
    }
    counts.too_long = u64::from(kept.len() < 2);
    Ok(if kept.len() < 2 { Vec::new() } else { kept })
}

fn cut(example: Example, seq: usize, counts: &mut DataCounts) -> Example {
    counts.cut += 1;
    counts.cut_tokens += (example.places() - seq) as u64;
    example.slice(0..seq + 1)
}

/// Whether each token is the target of some loss. An MTP head's own labels count where the trunk has none.
fn targets(example: &Example, task: &Task) -> Vec<bool> {
    let of = |own_mask| {
        (0..example.tokens().len()).map(|at| at > 0 && example.label(at, own_mask).is_some()).collect()
    };
    let trunk: Vec<_> = of(false);
    if task.mtp.is_some_and(|mtp| mtp.own_mask) && !trunk.contains(&true) { of(true) } else { trunk }
}

pub(super) fn has_target(example: &Example, task: &Task) -> bool {
    let own_mask = task.mtp.is_some_and(|mtp| mtp.own_mask);
    (1..example.tokens().len())
        .any(|at| example.label(at, false).is_some() || (own_mask && example.label(at, true).is_some()))
}

/// Whether a masked token stands between the first token and a target.
pub(super) fn masks_prompt(example: &Example, task: &Task) -> bool {
    example.labels().is_some() && targets(example, task).into_iter().skip(1).skip_while(|&is| is).any(|is| is)
}

/// The count of tokens up to the end of each run of targets.
fn answer_ends(example: &Example, task: &Task) -> Vec<usize> {
    let targets = targets(example, task);
    (1..=targets.len()).filter(|&end| targets[end - 1] && targets.get(end) != Some(&true)).collect()
}

/// The example as it is if it fits, or else without the tokens after its last target, if that is enough.
fn whole(example: &Example, seq: usize, task: &Task) -> Option<Example> {
    if example.places() <= seq {
        return Some(example.clone());
    }
    let own_mask = task.mtp.is_some_and(|mtp| mtp.own_mask);
    let is_target =
        |&at: &usize| example.label(at, false).is_some() || (own_mask && example.label(at, true).is_some());
    let last = (1..example.tokens().len()).rfind(is_target)?;
    (last <= seq).then(|| example.slice(0..last + 1))
}

/// Pieces that each start with the last token of the one before.
fn split(example: &Example, seq: usize) -> Vec<Example> {
    let places = example.places();
    (0..places).step_by(seq).map(|start| example.slice(start..places.min(start + seq) + 1)).collect()
}
