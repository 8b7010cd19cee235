//! Makes an example fit a row of `seq` places.

use shardwright_plan::task::Task;

use crate::Example;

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
pub(super) fn answer_ends(example: &Example, task: &Task) -> Vec<usize> {
    let targets = targets(example, task);
    (1..=targets.len()).filter(|&end| targets[end - 1] && targets.get(end) != Some(&true)).collect()
}

/// The example as it is if it fits, or else without the tokens after its last target, if that is enough.
pub(super) fn whole(example: &Example, seq: usize, task: &Task) -> Option<Example> {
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
pub(super) fn split(example: &Example, seq: usize) -> Vec<Example> {
    let places = example.places();
    (0..places).step_by(seq).map(|start| example.slice(start..places.min(start + seq) + 1)).collect()
}
